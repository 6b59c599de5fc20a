from pathlib import Path

import pytest

from attnspec.analysis import lint

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.attn"))


def test_lists_the_layers(cli):
    lines = [line.split() for line in cli("check", "-e", "(local(4) x2; mamba) x2").stdout.splitlines()]
    assert lines[0] == ["6", "causal", "layers"]
    assert lines[-2:] == [["0-1,", "3-4", "4", "local(4)"], ["2,", "5", "2", "mamba"]]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_are_clean(cli, path):
    assert cli("check", path, "--json")["warnings"] == []


@pytest.mark.parametrize(
    "text",
    [
        "window(3, 0)",
        "local(100k) | sinks(4)",
        "local(8, dilation=2) | fixed(16, 2)",
        "global | ahead(window(0, 4) & sinks(9))",
        "bidirectional; window(3, 4) | global_tokens(2)",
        "input x; local(2) | where(x[j] > 1000)",
        "local(4) | where(h == 11)",
        "local(4) | strided(97) & sinks(5000)",
        "local(4) | where(i // 64 // 64 // 8 > 2)",
        "local(4) | strided(31) & strided(37) & strided(41)",
        "local(4) | where(i % 61 == 60 and i % 59 == 58 and i % 53 == 52)",
        # The test of a choice is no term, even where one branch holds the other.
        "local(8) if h == 0 else global",
        "sinks(4) | local(16) if h in (0, 2) else sinks(4) | local(8) if h == 1 else local(4)",
        "sinks(2) | (local(16) if h > 0 and i > 40 else local(8))",
        # Made-up inputs leave these queries empty or these terms idle, but real ones need not.
        "input picks; links(picks, by_slot=true)",
        "input picks; links(picks, block=64) & local(4k)",
        "input picks, dropped; links(picks) & ~links(dropped)",
        "input picks; local(4) | links(picks) & where(i == 9 and j == 0)",
        "input x, y; where(x[j] == 5 and y[i] == 7)",
        "input time; where(time[j] + 1000 < time[i] * 2)",
    ],
)
def test_no_false_alarm(cli, text):
    assert cli("check", "-e", text, "--json")["warnings"] == []


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("where(j < i - 3)", "empty", "i = 0, 1, 2, 3"),
        ("where(i < 5000)", "empty", "i = 5000, 5001"),
        ("where(h < 2) & local(4)", "empty", "some heads, such as 2"),
        ("input picks; links(picks) & where(j < i - 1)", "empty", "2 of"),
        ("input time; where(time[j] < time[i])", "empty", "1 of"),
        ("input x; ~same(x)", "empty", "1 of"),
        ("input picks; global | links(picks)", "no effect", "`links(picks)`"),
        ("global | local(4)", "no effect", "`local(4)`"),
        ("local(4) | where(i - j < 4)", "no effect", "`where(i - j < 4)`"),
        ("strided(8) | strided(16)", "no effect", "`strided(16)`"),
        ("local(4) & local(9)", "no effect", "`local(9)`"),
        ("local(4) & local(9) if h == 0 else global", "no effect", "`local(9)`"),
        ("global if h == 0 else local(8) | local(4)", "no effect", "`local(4)`"),
        ("local(8) | (local(4) if h == 0 else global)", "no effect", "`where(h == 0) & local(4)`"),
        ("local(4) | ahead(where(j < i))", "no effect", "`ahead("),
        ("local(4) | where(j == i + 1)", "cut", "all of `where(j == i + 1)`"),
        ("window(3, 4)", "cut", "part of `window(3, 4)`"),
        ("local(8) | global_tokens(4)", "cut", "part of `global_tokens(4)`"),
        ("where(abs(i - j) <= 4)", "cut", "part of `where(abs"),
        ("where(i * j % 7 == 0)", "bit mask", "bit mask"),
        ("local(1M) | sinks(4)", "unchecked", "not checked"),
        ("local(4) | where(i // 1k // 1k > 2)", "unchecked", "--seq"),
    ],
)
@pytest.mark.slow
def test_warns(cli, text, kind, words):
    (warning,) = cli("check", "-e", text, "--json")["warnings"]
    assert warning["kind"] == kind and words in warning["message"]
    assert f"warning: layer 0: {warning['message']}" in cli("check", "-e", text).stdout


def test_at_a_given_length(cli):
    def warnings(seq):
        return cli("check", "-e", "local(600k) | sinks(4)", "--seq", seq, "--json")["warnings"]

    assert [each["message"] for each in warnings("8k")] == ["`sinks(4)` has no effect at 8,192 tokens"]
    assert warnings("700k") == []


def test_a_large_bit_mask_is_not_made_again_for_every_term(cli, monkeypatch):
    def kinds(text):
        return [warning["kind"] for warning in cli("check", "-e", text, "--json")["warnings"]]

    masked = "local(8) | local(4) | where(i * j % 7 == 0)"
    assert kinds(masked) == ["no effect", "bit mask"]
    monkeypatch.setattr(lint, "MAX_MASK_STEPS", 1000)
    assert kinds(masked) == ["unchecked", "bit mask"]
    assert kinds("local(8) | local(4) | sinks(2)") == ["no effect"]
