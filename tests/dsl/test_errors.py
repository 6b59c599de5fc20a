"""Bad text gets a PatternError that says where, why, and what was likely meant."""

import pickle
import random
import re

import pytest

from attnspec import PatternError, parse
from tests.dsl import texts


def message(text):
    with pytest.raises(PatternError) as caught:
        parse(text)
    return str(caught.value)


def test_the_form_of_an_error():
    assert message("# Gemma\r\n\r\n\tlocl(1024) x5; global").splitlines() == [
        "<pattern>:3:2: unknown pattern 'locl'",
        "   locl(1024) x5; global",
        "   ^^^^ did you mean 'local'?",
    ]


def test_a_long_line_is_cut_around_the_carets():
    _, line, carets = message("global | " * 500 + "locl(4)" + " | global" * 500).splitlines()
    assert len(line) < 120
    assert line[carets.index("^") :].startswith("locl(4)")


@pytest.mark.parametrize("text", ["where(i # i / 2\n  / 2)", "where(global # a + b\n  + full)"])
def test_the_carets_mark_an_operator_and_not_the_same_sign_in_a_comment(text):
    place, _, carets = message(text).splitlines()
    assert place.startswith("<pattern>:2:3:")
    assert carets.count("^") == 1


def test_control_characters_stay_out_of_the_terminal():
    assert "\x1b" not in message("local(4) \x1b[2J")


def test_an_error_can_be_pickled():
    with pytest.raises(PatternError) as caught:
        parse("local")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


# The text, the part of it that the carets mark, and words of the message.
MISTAKES = [
    ("local(1,024)", "024", "write 1024"),
    ("window(1,024)", "024", "write 1024"),
    ("local(8,192)", "8,192", "8192"),
    ("local(8, 2)", "8, 2", "dilation=2"),
    ("local 1024", "1024", "local(1024)"),
    ("local[4]", "local[4]", "local(4)"),
    ("local", "local", "local(w)"),
    ("local()", "local()", "missing its argument 'w'"),
    ("local(4, dilaton=2)", "dilaton=2", "'dilation'"),
    ("local(4, w=2)", "w=2", "twice"),
    ("window(left=4, 2)", "2", "follows one with a name"),
    ("local(4.0)", "4.0", "write 4"),
    ("local(4 k)", "k", "suffix"),
    ("local(1__0)", "1__0", "not a number"),
    ("local(2^4)", "^", "'**'"),
    ("local(4", "(", "never closed"),
    ("local(4))", ")", "closes nothing"),
    ("local(4]", "]", "does not match"),
    ("global(4)", "global(4)", "global_tokens(4)"),
    ("sliding_window(4)", "sliding_window", "'local'"),
    ("local(4) + sinks(2)", "+", "'|'"),
    ("local(4) && sinks(2)", "&", "write '&'"),
    ("local(4) || sinks(2)", "|", "write '|'"),
    ("local(4) and sinks(2)", "local(4)", "write '&'"),
    ("not local(4)", "local(4)", "write '~'"),
    ("local(4) global", "global", "';'"),
    ("local(4) // a window", "window", "'#'"),
    ("h < 4 & local(4)", "h < 4", "where(h < 4)"),
    ("i - j < 4", "i - j < 4", "where(i - j < 4)"),
    ("where(i < 4 | j < 4)", "i < 4", "write 'or'"),
    ("where(i = j)", "i = j", "'=='"),
    ("where(i % 2 = 0)", "=", "'=='"),
    ("where(i => j)", ">", "'>='"),
    ("where(i / 2 == j)", "/", "'//'"),
    ("where(x[i])", "x", "input x"),
    ("input x; where(x > 0)", "x", "x[i]"),
    ("input x; local(x)", "local(x)", "'x[i]'"),
    ("grid x=4; where(x[i + 1])", "x[i + 1]", "i or j only"),
    ("input x; where(x[i] < x[h])", "where(x[i] < x[h])", "2 in 'x[i]' and 1 in 'x[h]'"),
    ("input x; where(x[h][i])", "[", "all its indices at once"),
    ("input x; where(x[0,0,0,0,0,0,0,0,0])", "x[0,0,0,0,0,0,0,0,0]", "limit of 8"),
    ("input x; global with score = x[i / 2]", "/", "an index of input 'x' must be an integer"),
    ("where(qk > 0)", "qk", "only 'with score"),
    ("let width = 0.5; local(width)", "local(width)", "requires w >= 1"),
    ("let width = 2.5; local(width)", "2.5", "only options and scores"),
    ("local(4) if exp(i) < 9 else global", "exp(i)", "does not give an integer"),
    ("global with score = qk * n", "n", "causal file"),
    ("global with score = score + 1", "score", "'qk' is the score so far"),
    ("global with score = relu(qk)", "relu", "unknown function"),
    ("global with score = local(4)", "local(4)", "but got a pattern"),
    ("global with score = 1e999", "1e999", "write 'inf'"),
    ("global with score += 1", "+", "write 'score = qk + ...'"),
    ("input x; links(x) | same(x)", "links(x) | same(x)", "both"),
    ("same(4)", "same(4)", "expected an input"),
    # Layers
    ("5x local(8)", "(", "local(8) x5"),
    ("5x global", "5x global", "x5"),
    ("5 * local(8)", "*", "x5"),
    ("local(8) 5", "5", "x5"),
    ("local(8) x0", "0", "at least 1"),
    ("local(8) x layer", "layer", "no value here"),
    ("local(8) x h", "h", "constant"),
    ("local(8), global", ",", "';'"),
    ("(local(8), global) x2", "(local(8), global)", "';'"),
    ("(local(8); global) | sinks(2)", "(local(8); global)", "got layers"),
    ("mamba | global", "mamba", "whole layer"),
    ("layers 2; global x3", "global x3", "lists 3 layers"),
    ("layers 2; layers 2; global", "layers 2", "twice"),
    ("layer 4; global", "4", "'layers'"),
    ("global; bidirectional", "bidirectional", "before the first layer"),
    ("let w = 4", "l", "no layers"),
    # Options and sizes
    ("global x3 with alibi", "with", "before the repeat"),
    ("global with alibi, alibi", "alibi", "twice"),
    ("(global with scale=1; global) with scale=1", "scale=1", "twice"),
    ("global with softcap 50", "50", "softcap=50"),
    ("global with softcap", "softcap", "needs a value"),
    ("global with alibi=0", "alibi=0", "takes no value"),
    ("global with softcap=0", "softcap=0", "above 0"),
    ("global with scale=1e999", "scale=1e999", "finite"),
    ("global with scale=(-1) ** 0.5", "(-1) ** 0.5", "finite"),
    ("mamba with alibi", "alibi", "no options"),
    ("model head=4; global", "head=4", "'heads'"),
    ("model heads=0; global", "0", "at least 1"),
    ("model heads=4, kv_heads=3; global", "kv_heads=3", "divide"),
    # Names
    ("w = 4; local(w)", "=", "let w ="),
    ("let f(a) = local(a)", "(", "def f("),
    ("let w = 1; input W; global", "W", "twice"),
    ("let N = 4; global", "N", "built in"),
    ("def f(H) = local(H); global", "H", "built in"),
    ("input where; global", "where", "built in"),
    ("def local(w) = local(w + 1); global", "local", "hides the built-in"),
    ("let sinks = 4; sinks(sinks)", "sinks(sinks)", "hides"),
    ("local(7, 7)", "7, 7", "'along(y, local(7)) & along(x, local(7))'"),
    ("nearest(5, 7, 9)", "5, 7, 9", "'along(t, nearest(5)) & along(y, nearest(7)) & along(x, nearest(9))'"),
    ("where(i ^ j == 1)", "^", "no bitwise operators"),
    ("where(i ^ 2 > j)", "^", "'**'"),
    ("where(log2(i) > j)", "log2(i)", "'ilog2'"),
    ("where(log10(i) > j)", "log10", "unknown function 'log10'"),
    ("where(ilog2(0) > j)", "ilog2(0)", "below 1"),
    ("global with score = ilog2(qk)", "qk", "'log2'"),
    ("where(i >> 3 == j)", ">", "'// 2 ** 3'"),
    ("local(mn(3, 4))", "mn", "did you mean 'min'"),
    ("ahead(locl(3))", "locl", "unknown pattern"),
    ("where(_first(i, 9, 3, 1) > j)", "_first", "unknown function"),
    ("along(y, local(3))", "y", "unknown axis"),
    ("grid y=4, x=4; along((y, x), global)", "(y, x)", "one axis"),
    ("grid 14, 14; global", "14", "'grid y=14, x=14'"),
    ("grid y=4 x=4; global", "x", "separate axes"),
    ("grid y=4, x; global", "x", "needs a size"),
    ("grid h=4, w=4; global", "h=4", "query head"),
    ("grid y=4, y=5; global", "y=5", "twice"),
    ("grid y=4; grid x=4; global", "grid x=4", "twice"),
    ("grid y=0; global", "0", "at least 1"),
    ("grid y=4 from -1; global", "-1", "at least 0"),
    ("grid y=i; global", "i", "constant"),
    ("grid y=layer + 1; global", "layer", "no value here"),
    ("grid y=1M, x=1M; global", "grid y=1M, x=1M", "limit"),
    ("grid y=4; nearest(3)", "nearest(3)", "inside 'along'"),
    ("grid y=4; where(j < n)", "where(j < n)", "causal file"),
    ("grid y=4; links(y)", "y", "an axis"),
    ("grid y=4; along(y, random(2))", "along(y, random(2))", "inside 'along'"),
    ("grid y=4; along(y, ahead(global))", "ahead(global)", "ahead(along("),
    ("grid y=4, x=4; along(y, along(x, global))", "along(x, global)", "'&'"),
    ("grid y=4; along(y, causal & local(3))", "along(y, causal & local(3))", "halve"),
    ("bidirectional; input t; along(t, nearest(3))", "along(t, nearest(3))", "no size"),
    ("bidirectional; nearest(3, stride=4)", "nearest(3, stride=4)", "stride <= w"),
    ("let layers = 4; global", "layers", "another name"),
    ("def f(a) = locl(a); global", "locl", "'local'"),
    ("def f(a) = g(a); def g(a) = f(a); global", "f", "recursion"),
    ("def f(a) = local(a) requires a % 2 == 0; f(3)", "f(3)", "a is 3"),
    # Meaning
    ("global; local(0)", "local(0)", "w >= 1"),
    ("local(4, dilation=0)", "local(4, dilation=0)", "dilation >= 1"),
    ("strided(layer) x2", "strided(layer)", "layer 0"),
    ("def f(a) = chunked(a); f(-1)", "chunked(a)", "c is -1"),
    ("window(-1, 0)", "window(-1, 0)", "left >= 0"),
    ("random(2, block=0)", "0", "at least 1"),
    ("random(i // 2)", "i // 2", "cannot depend"),
    ("where(j > n - 4)", "n", "causal file"),
    ("bidirectional; causal & local(4)", "causal & local(4)", "window("),
    ("bidirectional; ahead(global)", "ahead(global)", "causal files"),
    ("where(true) & ahead(global)", "ahead(global)", "top-level"),
    ("~(global | ahead(global))", "ahead(global)", "top-level"),
    ("ahead(ahead(global))", "ahead(global)", "top-level"),
    ("ahead(global) if h else global", "ahead(global)", "top-level"),
    ("local(4 // 0)", "4 // 0", "division by zero"),
    ("where(i % 0 == 1)", "i % 0", "division by zero"),
    ("local(2 ** -1)", "2 ** -1", "negative power"),
    ("local(2 ** 10 ** 10)", "2 ** 10 ** 10", "64 bits"),
    ("local(9223372036854775808)", "9223372036854775808", "64 bits"),
    ("local(abs(-2 ** 62 * 2))", "abs(-2 ** 62 * 2)", "64 bits"),
    ("local(2 ** 62, dilation=4)", "local(2 ** 62, dilation=4)", "64 bits"),
]


@pytest.mark.parametrize(("text", "marked", "words"), MISTAKES, ids=[text for text, *_ in MISTAKES])
def test_mistakes(text, marked, words):
    headline, line, carets = message(text).splitlines()
    assert line[slice(*re.search(r"\^+", carets).span())] == marked
    assert words in headline + carets


def test_damaged_text_gives_a_layout_or_a_pattern_error():
    rng = random.Random(0)
    samples = [*texts.EXAMPLES, *(texts.file(rng) for _ in range(15)), *(text for text, *_ in MISTAKES)]
    split = [texts.words(text) for text in samples]
    spare = [word for words in split for word in words] + ["\0", "é", "\ud800", "9" * 5000, "0x1f", "1e", "."]
    outcomes = set()
    for _ in range(2000):
        try:
            layout = parse(texts.damaged(rng, rng.choice(split), spare))
        except PatternError:
            outcomes.add("refused")
        else:
            assert parse(str(layout)) == layout
            outcomes.add("parsed")
    assert outcomes == {"parsed", "refused"}
