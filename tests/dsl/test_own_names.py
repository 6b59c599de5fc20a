"""A file's own names hide the built-in ones, so that no new built-in breaks a stored file."""

import pytest

from attnspec import parse
from attnspec.compiler.inputs import Use
from attnspec.dsl.names import builtins
from attnspec.dsl.primitives import PRIMITIVES

NAMES = sorted(
    {*builtins(), *PRIMITIVES, "along", "grid", "from", "b", "qk", "top", "cross", "mixer"} - {"window"}
)


@pytest.mark.parametrize("name", NAMES)
def test_any_kind_of_own_name_wins(name):
    expected = parse("window(3, 0) x2")
    assert parse(f"let {name} = 3; window({name}, 0) x2") == expected
    assert parse(f"let {name} = window(3, 0)\n{name} x2") == expected
    assert parse(f"def {name}(w) = window(w, 0)\n{name}(3)\n{name} (3)") == expected
    assert parse(f"def f({name}) = window({name}, 0); f(3) x2") == expected
    if name not in ("where", "min", "max"):
        layout = parse(f"input {name}; where({name}[i] > 0) | window(3, 0)")
        assert layout[0].inputs_for(Use.TOKEN) == (name,)
        assert parse(str(layout)) == layout


@pytest.mark.parametrize(
    ("own", "text"),
    [
        ("def chunked(c) = global", "fixed(8, 2)"),
        ("let clamp = 1; let min = 2; let _first = 3", "nearest(3)"),
        ("let abs = 1; let dilation = 5; let where = 0", "local(8)"),
        ("let global = 1", "full"),
        ("let k = 7; let is_input = 0", "global_tokens(2)"),
    ],
)
def test_built_in_bodies_keep_their_own_names(own, text):
    assert parse(f"bidirectional; {own}; {text}") == parse(f"bidirectional; {text}")


def test_a_built_in_prints_by_a_name_that_no_input_hides():
    layout = parse("input global; full & same(global)")
    assert parse(str(layout)) == layout
