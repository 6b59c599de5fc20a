"""The assignment and the prediction, against dense masks. No ranks start here."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import attnspec
from attnspec.cli import build_app
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.planner import build_plan
from attnspec.sharding import predict
from attnspec.sharding.partition import Assignment, assign
from attnspec.testing import patterns
from attnspec.testing.case import Case

SPARSE_MASK = "where((i * j + j * j) % 101 == 1) & local(150)"


@given(st.integers(0, 300), st.integers(1, 9), st.sampled_from([1, 2, 8, 32]))
def test_every_token_has_one_rank_and_shares_are_equal(n, ranks, sweeps):
    assignment = Assignment(n, ranks, sweeps)
    owners = assignment.owners()
    assert len(owners) == n
    for rank, share in enumerate(np.array_split(np.arange(n), ranks)):
        assert assignment.positions(rank).tolist() == np.flatnonzero(owners == rank).tolist()
        assert len(assignment.positions(rank)) == len(share)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("local(1024) x6", "contiguous"),
        ("local(1024) | sinks(4)", "contiguous"),
        ("bidirectional; local(256); global", "contiguous"),
        ("local(1024) x5; global", "zigzag"),
        ("local(1024) x100; global", "zigzag"),
        ("local(128) | strided(128)", "zigzag"),
        ("model heads=8; local(64) | where(h >= 4)", "zigzag"),
    ],
)
def test_no_rank_has_over_a_tenth_more_than_the_mean_in_any_layer(text, name, ranks):
    predicted = predict(text, 32768, ranks)
    assert predicted.assignment.name == name
    assert max(layer.imbalance for layer in predicted.layers) <= 1.1


def test_a_fault_on_assumed_inputs_does_not_stop_the_assignment():
    assert assign(attnspec.parse("input x; where(i // x[i] > j); global"), 100, 2).name == "zigzag"


@settings(max_examples=80)
@given(patterns(), st.integers(1, 150), st.sampled_from([2, 3, 7, 70, 130]), st.booleans())
def test_the_counts_are_those_of_the_dense_mask(text, n, ranks, packed):
    check_counts(attnspec.parse(text)[0], n, ranks, packed)


@pytest.mark.parametrize("ranks", [3, 100])
def test_counts_through_a_bit_mask(ranks):
    layer = attnspec.parse(SPARSE_MASK)[0]
    assert any(each.mask for each in build_plan(layer, read_sequence(layer, 300)).passes)
    check_counts(layer, 300, ranks, packed=False)


def check_counts(layer, n, ranks, packed, seed=0):
    arrays = Case(n, heads=4, kv_heads=2, documents=((0, n // 3),) * packed, seed=seed).sequence(layer)
    del arrays["attention_mask"]
    predicted = predict(layer, n, ranks, heads=4, kv_heads=2, **arrays)
    masks = np.stack([attnspec.mask(layer, n, head=head, heads=4, **arrays) for head in range(4)])
    holds = predicted.assignment.owners() == np.arange(ranks)[:, None]
    fetched = (holds @ masks.reshape(2, 2, n, n).any(axis=1) & ~holds).mean(axis=0)
    assert predicted.pairs.tolist() == (holds @ masks.sum(axis=2).mean(axis=0)).tolist()
    assert predicted.received_keys.tolist() == fetched.sum(axis=1).tolist()
    assert predicted.sent_keys.tolist() == (holds @ fetched.sum(axis=0)).tolist()


def test_bytes_follow_from_the_sizes():
    predicted = predict("model heads=4, kv_heads=2, head_dim=8; local(11) x3", 200, 2)
    key, query = 2 * 2 * 8 * 2, 4 * (2 * 8 * 2 + 4)
    assert predicted.sent_bytes.tolist() == [3 * 10 * key, 0]
    assert predicted.memory_bytes.tolist() == [3 * 100 * (key + query) + 10 * key] * 2
    assert predict("local(11)", 200, 2).sent_bytes is None


def test_the_command_reaches_1024_ranks_and_16m_tokens_without_torch():
    command = ["cost", "-e", "local(1024) x5; global", "--seq", "16M", "--ranks", "1024", "--json"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attnspec", *command],
        capture_output=True,
        text=True,
        check=True,
    )
    assert " torch\n" not in done.stderr
    n, figures = 2**24, json.loads(done.stdout)["costs"][0]["context_parallel"]
    local, dense = figures["layers"][0], figures["layers"][5]
    assert local["received_keys"] == [1023] + [2046] * 1022 + [1023]
    assert dense["pairs"] == [n * (n + 1) // 2 // 1024] * 1024
    assert dense["received_keys"] == [n - 8192 * (rank + 2) for rank in range(1024)]
    assert max(figures["held_keys"]) == 3 * 16384


def test_an_estimate_for_random_is_close_and_says_that_it_is_one(monkeypatch):
    monkeypatch.setattr("attnspec.sharding.prediction.QUICK_DRAWS", 1000)
    text = "model heads=4, kv_heads=2; local(16) | random(1) x3"
    exact, rough = predict(text, 4096, 4), predict(text, 4096, 4, estimate=True)
    assert exact.exact and not rough.exact
    np.testing.assert_allclose(rough.sent_keys, exact.sent_keys, rtol=0.1)
    np.testing.assert_allclose(rough.held_keys, exact.held_keys, rtol=0.2)


def test_the_table_has_a_row_for_each_rank():
    command = ["cost", "-e", "model heads=2, head_dim=8; local(1025)", "--seq", "32k", "--ranks", "4"]
    lines = [line.split() for line in CliRunner().invoke(build_app(), command).stdout.splitlines()]
    assert [
        "rank",
        "1",
        "8,396,800",
        "1.02",
        "9,216",
        "1,024",
        "64",
        "KiB",
        "64",
        "KiB",
        "1.19",
        "MiB",
    ] in lines
    assert [line[1] for line in lines if line[:1] == ["rank"]] == list("0123")


@pytest.mark.parametrize(
    ("text", "ranks", "message"),
    [
        ("global; mamba", "2", "layer 1 is a mamba layer"),
        ("global; mixer(span=3)", "2", "layer 1 has a mixer"),
        ("global", "0", "1 or more"),
        ("global", "1M", "limit"),
    ],
)
def test_the_command_refuses(text, ranks, message):
    result = CliRunner().invoke(build_app(), ["cost", "-e", text, "--ranks", ranks])
    assert result.exit_code == 2
    assert message in result.output


def test_bytes_never_wrap_around():
    with pytest.raises(ValueError, match="64 bits"):
        predict("global", 64, 2, heads=4, head_dim=2**56)
