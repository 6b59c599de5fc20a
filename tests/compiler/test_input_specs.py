"""How a layer's inputs are described."""

import pytest

import attnspec
from attnspec.compiler.inputs import Use


@pytest.mark.parametrize(
    ("text", "uses", "is_planned", "is_per_token"),
    [
        ("same(x)", Use.TOKEN, True, True),
        ("where(x[h, j] > 0)", Use.INDEX, True, False),
        ("where(x[i] > x[b, j // 2])", Use.TOKEN | Use.INDEX, True, False),
        ("global with score = qk + x[j]", Use.SCORE, False, True),
        ("same(x) with score = qk + x[b, 0]", Use.TOKEN | Use.SCORE, True, False),
        ("local(2) | links(x)", Use.LINKS | Use.FOLLOWED_LINKS, False, False),
        ("~links(x)", Use.LINKS | Use.PLANNED_LINKS, True, False),
        ("links(x) | ~links(x, block=2)", Use.LINKS | Use.PLANNED_LINKS | Use.FOLLOWED_LINKS, True, False),
    ],
)
def test_each_way_to_read_an_input(text, uses, is_planned, is_per_token):
    specs = attnspec.parse(f"input x, unused; {text}")[0].input_specs
    assert list(specs) == ["x"]
    assert (specs["x"].uses, specs["x"].is_planned, specs["x"].is_per_token) == (
        uses,
        is_planned,
        is_per_token,
    )


def test_a_table_that_a_constant_settles_is_still_an_input():
    layer = attnspec.parse("input t, u; ~links(t) | links(u) | where(true)")[0]
    assert layer.inputs_for(Use.PATTERN) == ("t", "u") and not layer.inputs_for(Use.PLAN)


def test_names_are_sorted_as_exported_programs_have_them():
    layer = attnspec.parse("input z, m, a; same(z) | links(a) | top(2) with score = qk + m[h]")[0]
    assert layer.inputs_for(Use.ANY) == ("a", "m", "z")
