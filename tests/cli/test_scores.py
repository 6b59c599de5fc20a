"""The commands on files with scores, and with inputs of more axes."""

import json

import numpy as np
import pytest

T5 = "input width, table; local(width[h]) with score = qk + table[h, clamp(i - j, 0, 127)]"


@pytest.fixture
def inputs(tmp_path):
    def write(**arrays):
        path = tmp_path / "inputs.json"
        path.write_text(json.dumps({name: np.asarray(x).tolist() for name, x in arrays.items()}))
        return "--inputs", path

    return write


@pytest.mark.parametrize("table", [{}, {"table": np.full((3, 128), 0.5)}])
def test_a_scores_inputs_may_be_given_or_not(cli, inputs, table, tmp_path):
    given = "-e", T5, "--seq", 8, *inputs(width=[1, 2, 8], **table)
    assert cli("cost", *given, "--json")["costs"][0]["pairs"] == (8 + 15 + 36) / 3
    assert cli("explain", *given, "--json")["plans"][0]["heads"] == 3
    assert cli("reach", *given, "--json")["reached"] == 8
    assert "23.4%, head 1" in cli("show", *given, "--head", 1).stdout
    cli("report", *given, "-o", tmp_path / "page.html")
    assert "qk + table[h, " in (tmp_path / "page.html").read_text()
    assert "missing inputs: width" in cli("cost", "-e", T5, *inputs(**table), status=2).stderr


@pytest.mark.parametrize(
    ("text", "shape", "length"),
    [
        ("where(x[b, i, j])", (20, 20), 20),
        ("where(x[b, i, 0] == x[b, j, 1])", (1, 20, 2), 20),
        ("where(x[b, h, i // 16, j // 8])", (2, 3, 7), 48),
    ],
)
def test_the_length_is_that_of_the_inputs(cli, inputs, text, shape, length):
    assert cli("reach", "-e", f"input x; {text}", *inputs(x=np.ones(shape, int)), "--json")["n"] == length


def test_compare_looks_past_the_widest_given_window(cli, inputs):
    found = cli("compare", "-e", T5, "-e", "global", *inputs(width=[9000, 5000]), "--json", status=1)
    assert found["layers"][0]["only_b"] == {"query": 5000, "key": 0, "head": 1}


@pytest.mark.parametrize(("factor", "differs"), [(2, False), (3, True)])
def test_compare_mentions_scores_that_differ(cli, factor, differs):
    output = cli(
        "compare", "-e", "global with score = qk * 2", "-e", f"full with score = qk * {factor}"
    ).stdout
    assert ("their scores differ" in output) == differs


@pytest.mark.parametrize(
    ("score", "line"),
    [
        ("qk + t[h, clamp(i - j, 0, 127)]", "the pair: 1; the distance: 4, reading t"),
        ("qk + t[b, h, i] - t[b, h, j]", "the pair: 2; the query: 1, reading t; the key: 1, reading t"),
        ("qk * exp(t[h]) + u[x[j]]", "the pair: 2; the key: 1, reading u, x; the head: 2, reading t"),
    ],
)
def test_explain_says_how_a_score_runs(cli, score, line):
    result = cli("explain", "-e", f"input t, u, x; local(4) with score = {score}", "--seq", 16)
    assert f"the score's operations vary with {line}\n" in result.stdout and not result.stderr
