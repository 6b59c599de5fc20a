import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import attnspec
from attnspec.backends.blocksparse import backend, tiles
from attnspec.backends.interface import Outputs, Problem, Scoring
from attnspec.compiler.batch import read_batch
from attnspec.compiler.plan import box_search
from attnspec.compiler.planner.build import Workload
from attnspec.testing import Case, cases, check_case, patterns

NUMBERS = ("mask", "values", "gradients")


def workload(text, n, **sizes):
    layer = attnspec.parse(text)[0]
    return Workload(layer, read_batch(layer, n, **sizes))


@settings(max_examples=40)
@given(patterns(), cases(max_length=160, dtypes=["float64", "float32", "bfloat16"], dropout=True))
def test_equals_the_reference(text, case):
    check_case("blocksparse", text, case, checks=NUMBERS)


@pytest.mark.parametrize(
    "text",
    [
        "global with sink_logits, alibi",
        "bidirectional; local(40) | global_tokens(3) | random(4)",
        "where(i * j % 7 == 1) with softcap=2",
        "bidirectional; where(abs(i // 36 - j // 36) <= 20 and abs(i % 36 - j % 36) <= 25) with alibi",
    ],
)
def test_rows_that_span_many_tiles_and_steps(text, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_STEP_SIZE", 2**17)
    case = Case(1300, batch=2, heads=2, padding=((1, 0, 77),), dtype="float64", dropout_p=0.1)
    check_case("blocksparse", text, case, checks=NUMBERS)


@pytest.mark.parametrize("chunks_per_token", [0, 24])
@pytest.mark.parametrize(
    "text",
    [
        "bidirectional; where(abs(i // 9 - j // 9) <= 2 and abs(i % 9 - j % 9) <= 1 + h) | global_tokens(1)",
        "where(abs(i * 7 % 31 - j * 7 % 31) < 9) & strided(2) with softcap=2, sink_logits",
    ],
)
def test_bands(text, chunks_per_token, monkeypatch):
    monkeypatch.setattr(box_search, "_CHUNKS_PER_TOKEN", chunks_per_token)
    check_case("blocksparse", text, Case(97, batch=2, heads=2, kv_heads=1, padding=((1, 0, 7),)))


def test_heads_that_fill_their_groups_unevenly():
    check_case("blocksparse", "where(h < 4) & strided(3) | local(4)", Case(40, heads=6, kv_heads=2))
    check_case("blocksparse", "local(4)", Case(20, heads=34, kv_heads=1), checks=NUMBERS)


@pytest.mark.parametrize(
    ("text", "waste"),
    [
        ("global", 1.15),
        ("local(1024) | sinks(4)", 1.3),
        ("local(128)", 2.0),
        ("local(256, dilation=8)", 1.7),
        ("fixed(128, 8)", 1.6),
        ("local(128) | strided(128)", 2.1),
        ("random(8)", 1.2),
        ("bidirectional; local(256) | global_tokens(4)", 1.6),
        ("bidirectional; where(i % 1000 == 7 or i == j)", 2.0),
        ("bidirectional; where(abs(i // 128 - j // 128) <= 6 and abs(i % 128 - j % 128) <= 6)", 2.2),
        ("where((i - j) % 1024 < 64)", 1.6),
    ],
)
def test_work_follows_the_pairs(text, waste):
    plan = workload(text, 8192).plan
    stacks = [stack for each in plan.passes for stack in tiles.tile(each, plan.batch).stacks]
    assert sum(stack.height * stack.width * stack.tiles.shape[1] for stack in stacks) <= waste * plan.pairs
    assert len(stacks) <= 40


@pytest.mark.parametrize(("text", "batch", "heads", "n"), [("global", 1, 2, 6000), ("local(8)", 3000, 64, 9)])
def test_steps_are_large_and_bounded(text, batch, heads, n):
    q = torch.empty(1, 1, 1, 16).expand(batch, heads, n, 16)
    problem = Problem(workload(text, n, heads=heads), q, q, q, Scoring(1.0))
    sizes = [math.prod(step.shape) for step in tiles.steps(problem)]
    assert max(sizes) <= tiles.CPU_STEP_SIZE
    assert np.mean(sizes) > tiles.CPU_STEP_SIZE / 16


def test_autocast_changes_nothing():
    work, scoring = workload("local(8)", 50), Scoring(0.25)
    q, k, v, grad = torch.randn(4, 1, 1, 50, 16)

    def results():
        out, lse = backend.forward(Problem(work, q, k, v, scoring), torch.float32)
        return (
            out,
            lse,
            *backend.backward(Problem(work, q, k, v, scoring), Outputs(out, lse, grad), q.dtype)[:4],
        )

    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = results()
    assert all(map(torch.equal, under_autocast, results()))


def test_half_precision_sums_in_float32():
    q, v = torch.zeros(1, 1, 1, 1).bfloat16(), torch.rand(1, 1, 5000, 1).bfloat16()
    out, _ = backend.forward(
        Problem(workload("global", 5000, queries=1), q, v, v, Scoring(1.0)), torch.float32
    )
    assert out.item() == pytest.approx(v.double().mean().item(), rel=1e-6)


def test_runs_on_a_device_that_holds_no_values():
    """So it never reads a tensor back, or mixes in one from the CPU."""
    work = workload("where(i * j % 7 == 1) | strided(5) | random(2) | where((i - j) % 50 < 20)", 200, heads=2)
    q = torch.empty(1, 2, 200, 8, device="meta")
    scoring = Scoring(1.0, 5.0, True, q.new_empty(2), 0.1, q.new_empty(1, dtype=torch.int64))
    problem = Problem(work, q, q, q, scoring)
    out, lse = backend.forward(problem, q.dtype)
    assert backend.backward(problem, Outputs(out, lse, out, lse.sum(-1)), q.dtype).k.shape == q.shape
