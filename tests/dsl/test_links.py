"""`top`, and `links` by slot."""

import numpy as np
import pytest

import attnspec
from attnspec import PatternError, parse
from attnspec.compiler import ir
from attnspec.compiler.inputs import Use


def seen(text, keys, **keywords):
    """With q = 1 and keys of one channel, so that a block's product is its mean. V is one-hot."""
    k = np.array(keys, float).reshape(1, 1, -1, 1)
    out = attnspec.reference(text, np.ones_like(k), k, np.eye(len(keys))[None, None], **keywords)
    return [np.flatnonzero(row).tolist() for row in out[0, 0]]


def test_top_takes_the_best_whole_blocks_before_its_own():
    keys = [5, -5, 1, 1, 0, 2, 9, 9, 0]  # means of 0, 1, 1 and 9
    assert seen("top(1, block=2)", keys) == [[], [], [0, 1], [0, 1], *[[2, 3]] * 4, [6, 7]]
    assert seen("top(2)", keys[:4]) == [[], [0], [0, 1], [0, 2]]
    assert seen("top(0)", keys[:3]) == [[], [], []]


def test_a_range_cuts_what_was_chosen_and_not_what_may_be():
    assert seen("top(1) & ~sinks(1)", [9, 1, 2]) == [[], [], []]


def test_without_causality_it_takes_from_all_blocks():
    assert seen("bidirectional; top(1, block=2)", [1, 1, 2, 2, 3]) == [[4]] * 5


def test_each_document_has_its_own_blocks():
    assert seen("top(1, block=2)", [9, 9, 9, 1, 1, 0], document_ids=[[0, 0, 0, 1, 1, 1]])[5] == [3, 4]


def test_by_slot_gives_each_document_rows_of_its_own():
    given = {"document_ids": [[0, 0, 1, 1]], "inputs": {"t": [[0], [0], [-1], [1]]}}
    assert seen("input t; links(t, by_slot=true)", [0] * 4, **given) == [[0], [0], [], [3]]
    assert seen("input t; links(t, by_slot=false)", [0] * 4, **given) == [[0], [0], [2], [2]]


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("top(k=2, block=1)", "top(2)"),
        ("chunked(1k) | top(1 + 1, block=1k)", "chunked(1024) | top(2, block=1024)"),
        ("top(h + 1, block=4) & ~sinks(4)", "top(h + 1, block=4) & ~sinks(4)"),
        ("top(layer + 3)", "top(3)"),
        ("links(t, block=4, by_slot=true)", "links(t, block=4, by_slot=true)"),
        ("links(t, query_block=1, by_slot=true)", "links(t, by_slot=true)"),
        ("links(t, by_slot=false)", "links(t)"),
    ],
)
def test_printing_and_parsing_back(text, printed):
    layout = parse(f"input t; {text}")
    assert str(layout[0]) == printed and parse(str(layout)) == layout


def test_top_is_no_input():
    layer = parse("top(2, block=4) | top(2, block=4) & local(9) | top(3)")[0]
    assert not layer.inputs_for(Use.PATTERN) and [node.count for node in layer.tops] == [
        ir.Const(2),
        ir.Const(3),
    ]


MISPLACED = "can only be a top-level '|' term"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("~top(2)", MISPLACED),
        ("top(2) & top(3)", MISPLACED),
        ("top(2) & random(3)", MISPLACED),
        ("(local(4) | top(2)) & strided(3)", MISPLACED),
        ("def f(k) = top(k); local(9) & ~f(2)", MISPLACED),
        ("let p = ~top(2); p", MISPLACED),
        ("grid y=4, x=4; along(x, top(2))", "cannot stand inside 'along'"),
        ("bidirectional; top(n // 4)", "cannot depend on n, b or an input"),
        ("input w; top(2, block=w[h])", "cannot depend on n, b or an input"),
        ("top(-1)", "'k'"),
        ("top(2, block=0)", "'block'"),
        ("input t; links(t, query_block=2, by_slot=true)", "remove 'query_block'"),
        ("input t; links(t, by_slot=h > 0)", "must be true or false"),
    ],
)
def test_errors(text, words):
    with pytest.raises(PatternError) as caught:
        parse(text)
    assert words in str(caught.value) and str(caught.value).startswith("<pattern>:1:")


@pytest.mark.parametrize("own", ["def top(k) = sinks(k); ~top(2)", "let top = 2; ~sinks(top)"])
def test_a_files_own_top_may_stand_anywhere(own):
    assert parse(own) == parse("~sinks(2)")
