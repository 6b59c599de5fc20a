"""The analyses on a tree, against masks of its paths alone."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import attnspec
from attnspec.cli import build_app
from attnspec.sharding import predict

TREE = attnspec.prefix_tree([[*range(9), *range(20, 31)], [*range(9), 40, 41], [*range(4), *range(50, 58)]])
PARENTS = TREE.parents[0].numpy()
N = len(PARENTS)


def by_paths(text):
    seen = np.zeros((N, N), bool)
    for path in TREE.paths:
        seen[np.ix_(path, path)] = attnspec.mask(text, len(path))
    return seen


@pytest.mark.parametrize("text", ["global", "local(3) | strided(4)", "fixed(4, 1)", "local(2) | random(2)"])
def test_pairs(text):
    seen, tree = by_paths(text), {"parents": PARENTS, "heads": 1}
    assert (attnspec.mask(text, N, **tree) == seen).all()
    assert (attnspec.block_mask(text, N, 4, **tree).to_dense() == seen).all()
    total = attnspec.cost(text, N, **tree)
    assert attnspec.pairs(text, N, **tree) == total.pairs == seen.sum()
    assert total.all_global.pairs == by_paths("global").sum()
    assert total.cache_tokens == attnspec.cost(text, len(TREE.paths[-1]), heads=1).cache_tokens
    assert predict(text, N, 2, **tree).pairs.sum() == seen.sum()


def test_reach():
    seen = by_paths("local(3)")
    assert (
        (attnspec.reach("local(3) x5", N, N - 1, parents=PARENTS) >= 0) == np.linalg.matrix_power(seen, 5)[-1]
    ).all()


def test_compare():
    assert attnspec.compare("local(20)", "global", N, parents=PARENTS).relation == "equal"
    assert attnspec.compare("local(19)", "global", N, parents=PARENTS).witness == (19, 0)


def test_the_commands_take_a_tree_from_a_file(tmp_path):
    file = tmp_path / "tree.json"
    file.write_text(json.dumps({"parents": PARENTS.tolist()}))

    def run(command, text, *more):
        result = CliRunner().invoke(build_app(), [command, "-e", text, "--inputs", str(file), *more])
        assert result.exit_code == 0, result.output
        return result.output

    text = "local(3) | random(1)"
    pairs = by_paths(text).sum()
    assert (
        json.loads(run("cost", text, "--heads", "1", "--ranks", "2", "--json"))["costs"][0]["pairs"] == pairs
    )
    assert json.loads(run("explain", text, "--heads", "1", "--json"))["plans"][0]["pairs_needed"] == pairs
    assert json.loads(run("reach", "global", "--json"))["reached"] == len(TREE.paths[-1])
    assert json.loads(run("run", text, "--seq", str(N), "--json"))["ok"]
    assert f"{by_paths('global').mean():.1%}" in run("show", "global")
    # A pattern's own input of that name is no tree.
    own = json.loads(run("cost", "input parents; where(parents[j] < 99)", "--json"))
    assert own["costs"][0]["pairs"] == N * (N + 1) // 2
