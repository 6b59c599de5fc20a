"""Text at a limit parses and prints. Text past one is refused by that limit's name."""

import pickle

import pytest

from attnspec import PatternError, block_mask, cost, load, parse
from attnspec.dsl import limits


def chain(first, step, count, last):
    """Definitions 0 to `count`. In `step` and `last`, {k} is one's number and {p} the one before."""
    steps = [step.format(k=k, p=k - 1) for k in range(1, count + 1)]
    return "\n".join([first, *steps, last.format(k=count)])


def strides(count):
    return " | ".join(f"strided({k + 2})" for k in range(count))


def absolutes(count, last="where(a{k} > j)"):
    return chain("let a0 = i", "let a{k} = abs(a{p})", count, last)


WITHIN = {
    "text": "global #".ljust(2**20, "."),
    "parentheses": "(" * 99 + "local(4)" + ")" * 99,
    "lists": "(" * 100 + "global" + "; mamba)" * 100,
    "negations": "~(" * 99 + "local(4)" + ")" * 99,
    "layers": "(local(4) x99; global) x100",
    "cycled layers": "layers 10000; local(4); global; mamba",
    "heads": "model heads=4096; where(h < i)",
    "strides": strides(300),
    "long sum of constants": "local(" + "1 + " * 2000 + "1)",
    "deep sum": "where(" + "i + " * 118 + "j > 0)",
    "deep calls": absolutes(99),
    "long chain of lets": chain("let a0 = 1", "let a{k} = a{p} + 1", 1500, "local(a{k})"),
    "lets that double a constant": chain("let a0 = 1", "let a{k} = a{p} * a{p}", 100, "local(a{k})"),
    "unused defs that double": chain("def f0(a) = a", "def f{k}(a) = f{p}(a) + f{p}(a)", 100, "global"),
    "deep argument under deep calls": absolutes(95, "def f0(a) = sinks(a)\n")
    + chain("", "def f{k}(a) = f{p}(a)", 140, "f{k}(a95)"),
}

PAST = {
    "text": ("global #".ljust(2**20 + 1, "."), "1 MiB"),
    "text in bytes": ("global #" + "é" * 2**19, "1 MiB"),
    "name": ("input " + "a" * 101, "100 characters"),
    "number": ("local(" + "9" * 5000 + ")", "64 bits"),
    "parentheses": ("(" * 101 + "global" + ")" * 101, "nesting"),
    "unclosed parentheses": ("(" * 500_000, "nesting"),
    "negations": ("~" * 3000 + "global", "depth"),
    "powers": ("local(" + "1 ** " * 2000 + "1)", "depth"),
    "conditionals": ("global if h else " * 1000 + "global", "depth"),
    "signs in an option": ("global with scale=" + "-" * 2000 + "1", "nesting"),
    "deep sum": ("where(" + "i + " * 2000 + "j > 0)", "depth"),
    "deep `or` as a number": ("local(" + "h or " * 1000 + "1)", "depth"),
    "deep lets": (absolutes(200), "depth"),
    "deep lets of the layer": (chain("let a0 = layer", "let a{k} = a{p}", 1000, "sinks(a{k})"), "depth"),
    "deep defs": (chain("def f0(a) = a", "def f{k}(a) = f{p}(a)", 1000, "local(f{k}(1))"), "depth"),
    "nesting once printed": (absolutes(100), "nesting"),
    "repeat": ("global x1000000000", "10,000"),
    "nested repeats": ("((global x100) x100) x100", "10,000"),
    "one more layer": ("global x10000; mamba", "10,000"),
    "listed layers": ("global;" * 100_000, "10,000"),
    "cycled layers": ("layers 10001; global", "10,000"),
    "heads": ("model heads=1000M; where(h < i)", "4,096"),
    "strides": (strides(1500), "size"),
    "lets that double": (chain("let p0 = local(4)", "let p{k} = p{p} | ~p{p}", 60, "p{k}"), "size"),
    "unused lets that double": (chain("let a0 = i", "let a{k} = a{p} + a{p}", 60, "global"), "size"),
    "arguments that double": (
        chain("def f0(a) = a", "def f{k}(a) = f{p}(a + a)", 60, "sinks(f{k}(i))"),
        "size",
    ),
    "defs that double a constant": (
        chain("def f0(a) = a", "def f{k}(a) = f{p}(a) * f{p}(a)", 60, "local(f{k}(1))"),
        "100,000 steps",
    ),
    "text once printed": (
        chain(f"input {'a' * 100}; let p0 = where({'a' * 100}[i])", "let p{k} = p{p} | p{p}", 10, "")
        + "p10 | sinks(layer) x20",
        "1 MiB",
    ),
}


@pytest.mark.parametrize("case", WITHIN)
@pytest.mark.slow
def test_within_the_limits(case):
    layout = parse(WITHIN[case])
    assert parse(str(layout)) == layout == pickle.loads(pickle.dumps(layout))


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(case):
    text, limit = PAST[case]
    with pytest.raises(PatternError, match=limit) as caught:
        parse(text)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("function", [cost, block_mask])
def test_too_many_heads_in_a_call(function):
    with pytest.raises(ValueError, match=r"limit .*4,096"):
        function("where(h < i)", 8, heads=2**40)


def test_a_file_that_is_too_long(tmp_path):
    path = tmp_path / "long.attn"
    path.write_text("global #" + "é" * 2**19, encoding="utf-8")
    with pytest.raises(PatternError, match=r"long\.attn: .*1 MiB"):
        load(path)


def test_only_layers_that_use_their_number_add_to_the_work(monkeypatch):
    monkeypatch.setattr(limits, "STEPS_PER_FILE", 1000)
    assert len(parse("def f(a) = local(a); f(4) x1000")) == 1000
    with pytest.raises(PatternError, match="over all layers"):
        parse("local(layer + 1) x1000")


def test_a_printed_layout_needs_no_expansion(monkeypatch):
    layout = parse("def f(a) = local(a) | sinks(2); f(layer + 1) x50")
    monkeypatch.setattr(limits, "STEPS_PER_FILE", 0)
    assert parse(str(layout)) == layout
