"""`attnspec run` on files with scores and indexed inputs."""

import numpy as np
import pytest

from attnspec.backends import registry
from tests.cli.conftest import cli  # noqa: F401

TEXT = "input w, t, g; local(w[h]) with score = qk + t[h, i - j] + g[b, h, j]"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_made_up_inputs(cli, dtype):  # noqa: F811
    (run,) = cli("run", "-e", TEXT, "--seq", 90, "--kv-heads", 2, "--dtype", dtype, "--json")["runs"]
    assert 0 < run["error"] < run["allowed"] < 0.1


@pytest.mark.parametrize(
    ("text", "queries"),
    [
        ("cross; input a, t; where(a[i] != j) with score = qk + t[h, i, j]", 70),
        ("cross; global", 5),
        (TEXT, 5),
    ],
)
def test_a_number_of_queries(cli, text, queries):  # noqa: F811
    found = cli("run", "-e", text, "--seq", 30, "--queries", queries, "--json")
    assert found["ok"] and found["queries"] == found["runs"][0]["rows"] == queries


def test_given_inputs_set_the_heads(cli, tmp_path, monkeypatch):  # noqa: F811
    rng, path = np.random.default_rng(0), tmp_path / "inputs.npz"
    np.savez(path, w=[2, 5, 9], t=rng.normal(size=(3, 9)), g=rng.normal(size=(3, 30)))
    arguments = "run", "-e", TEXT, "--seq", 30, "--inputs", path, "--backend", "cpu", "--json"
    assert cli(*arguments)["heads"] == 3

    right = registry.load("cpu").forward

    def forward(problem, dtype):
        scoring = problem.scoring
        return right(problem._replace(scoring=scoring._replace(score=None, inputs={})), dtype)

    monkeypatch.setattr(registry.load("cpu"), "forward", forward)
    assert not cli(*arguments, status=1)["ok"]


def test_a_score_that_is_nan_is_not_called_right(cli):  # noqa: F811
    assert (
        "cannot be compared" in cli("run", "-e", "global with score = log(qk)", "--seq", 50, status=2).stderr
    )
