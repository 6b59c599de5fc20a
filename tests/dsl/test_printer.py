import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnspec import Layout, PatternError, parse
from attnspec.compiler import ir
from attnspec.compiler.printer import expression_text
from tests.dsl import texts


@pytest.mark.parametrize(
    "text",
    [
        "(local(1024) x5; global) x8",
        "layers 26\nlocal(512) x5\nglobal",
        "sinks(1)\n((local(2); mamba) x3; global) x2",
        "bidirectional\nmodel heads=4, head_dim=8\nrandom(2, seed=-1)",
        "input t\nlinks(t, block=4, query_block=2)",
        "local(4, dilation=h + 1) with softcap=50, scale=1e-05, alibi, sink_logits x2",
        "global with scale=0",
        "~(local(4) | sinks(1)) & where(h < 4 and (i < 2 or not j < 2)) | ahead(~chunked(2))",
        "where((-2) ** i - (j - -3) * -(h + 1) < (i if h == 0 else 2) ** 2 ** j)",
        "where(i > -9223372036854775808)",
    ],
)
def test_a_tidy_file_prints_as_it_is(text):
    assert str(parse(text)) == text


def test_names_expand_and_arguments_fold():
    assert str(parse("let w = 128; def f(a) = local(2 * a) | FULL; f(w)")[0]) == "local(256) | global"


def test_a_lone_layer_prints_without_its_number():
    layer = parse("local(2 ** layer) x4")[3]
    assert parse(str(Layout((layer,))))[0].pattern == layer.pattern


def test_nodes_that_only_the_compiler_makes():
    product = ir.Arith("*", ir.QUERY, ir.KEY)
    node = ir.Or((ir.And(()), ir.Or(()), ir.And((ir.Overflows(product),))))
    assert expression_text(node) == "true or false or overflows(i * j)"


def test_random_files_round_trip():
    rng = random.Random(0)
    for _ in range(200):
        text = texts.file(rng)
        try:
            layout = parse(text)
        except PatternError as error:
            assert "division by zero" in str(error), text
        else:
            assert parse(str(layout)) == layout, text


@given(
    st.lists(st.sampled_from(["global", "mamba", "local(2)"]), min_size=1, max_size=12), st.integers(0, 40)
)
def test_any_order_of_layers_round_trips(period, extra):
    layout = parse(f"layers {len(period) + extra};" + ";".join(period))
    assert parse(str(layout)) == layout


@pytest.mark.parametrize(
    "text",
    [
        "global if h == 0 else sinks(4) | local(8) if h < 4 and b == 0 or h == 7 else local(2) x3",
        "local(2) & strided(2) if not h == 1 else where(j < 3) with softcap=5",
        "input w\n~local(2) if w[h] != 0 else local(3) & sinks(2)",
    ],
)
def test_a_choice_by_head_prints_as_one(text):
    assert str(parse(text)) == text


def test_choices_round_trip_wherever_they_stand():
    tests = "h == 0", "not h < 2", "h > 0 and b == 0", "h in (1, 3)", "i < 4"
    parts = "global", "where(j < 2)", "where(h == 0) & local(3)", "(local(2) if h == 0 else sinks(1))"
    for test, a, b, rest in itertools.product(tests, parts, parts, ("", " | mixer", " & local(9)")):
        layout = parse(f"({a} if {test} else {b}){rest}")
        assert parse(str(layout)) == layout
