import json

import numpy as np
import pytest

from attnspec.backends import registry

SMALL = "--seq", 300, "--heads", 2, "--kv-heads", 1, "--head-dim", 8


@pytest.fixture
def wrong_backend(monkeypatch):
    blocksparse = registry.load("blocksparse")
    forward = blocksparse.forward
    monkeypatch.setattr(blocksparse, "forward", lambda *arguments: [1.01 * x for x in forward(*arguments)])


def test_explain_counts(cli):
    (plan,) = cli("explain", "-e", "local(1024) x2; mamba", "--seq", "32k", "--json")["plans"]
    assert (plan["layers"], plan["pairs_needed"]) == ([0, 1], 33_030_656)
    assert plan["pairs_computed"] == (17 * 512 - 136) * 64**2


def test_explain_shows_orders_and_bit_masks(cli):
    said = cli("explain", "-e", "local(16) | strided(16); where(i * j % 7 == 0)", "--seq", "1k").stdout
    assert "% 16" in said and said.count("warning: bit masks") == 1


def test_explain_describes_bands_and_tritons_schedule(cli):
    text = "bidirectional; grid y=128, x=128; along(y, nearest(13)) & along(x, nearest(13))"
    (plan,) = cli("explain", "-e", text, "--seq", "16k", "--json")["plans"]
    # 8×8 queries see 20×20 keys, which fill 7 tiles of 64. At an edge they see 14×20, and at a corner 14×14.
    assert plan["pairs_computed_by_triton"] == (14**2 * 7 + 4 * 14 * 5 + 4 * 4) * 64**2
    said = cli("explain", "-e", text, "--seq", "16k").stdout
    assert "bands of j % 128; 2-D boxes" in said and "H100: 6,832,128, 2.47× those needed" in said
    assert "warning" not in said


def test_explain_averages_over_heads(cli):
    arguments = "explain", "-e", "where(h == 0) | random(1)", "--seq", 12, "--heads", 3
    assert cli(*arguments, "--json")["plans"][0]["pairs_needed"] == (78 + 12 + 12) / 3
    assert "(mean of 3 heads): 34," in cli(*arguments).stdout


@pytest.mark.parametrize("suffix", [".json", ".npz"])
def test_inputs_from_a_file(cli, tmp_path, suffix):
    arrays = {"X": [0, 0, 1, 1, 1, 1], "document_ids": [0, 0, 0, 0, 1, 1], "t": [[0]] * 6}
    path = tmp_path / f"inputs{suffix}"
    np.savez(path, **arrays) if suffix == ".npz" else path.write_text(json.dumps(arrays), "utf-8-sig")
    arguments = "-e", "input x; input t; same(x); links(t)", "--seq", 6, "--inputs", path, "--json"
    assert [plan["pairs_needed"] for plan in cli("explain", *arguments)["plans"]] == [9, 6]
    assert cli("run", *arguments)["ok"]


def test_run_takes_each_distinct_layer_once(cli):
    result = cli("run", "-e", "local(16) x2; mamba; global with sink_logits", *SMALL, "--json")
    assert [run["layers"] for run in result["runs"]] == [[0, 1], [3]]
    assert all(0 < run["error"] < run["allowed"] and run["dense_seconds"] > 0 for run in result["runs"])


def test_run_says_that_inputs_are_made_up(cli):
    result = cli("run", "-e", "input hub; local(4) | global_tokens(hub)", *SMALL, "--dtype", "bfloat16")
    assert "made up: hub" in result.stderr and result.stdout.splitlines()[-1] == "ok"


def test_run_sizes_default_to_the_files(cli):
    result = cli("run", "-e", "model heads=6, kv_heads=2, head_dim=24; global", "--seq", 9, "--json")
    assert (result["heads"], result["kv_heads"], result["head_dim"]) == (6, 2, 24)


def test_run_finds_a_difference(cli, wrong_backend):
    assert "FAILED" in cli("run", "-e", "local(4)", *SMALL, "--backend", "blocksparse", status=1).stdout


def test_verify(cli):
    said = cli("verify", "-e", "local(4)", "--backend", "cpu", "--examples", 2, "--seed", 7).stdout
    assert "gradients" in said and said.endswith("cases passed (seed 7)\n")


def test_verify_finds_a_difference(cli, wrong_backend):
    arguments = "verify", "-e", "local(4)", "--backend", "blocksparse", "--examples", 1
    assert cli(*arguments, "--json", status=1)["failures"][0]["case"]["length"] == 1
    assert "check_case('blocksparse', layer, Case(length=1)" in cli(*arguments, status=1).stdout
