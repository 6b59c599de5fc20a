"""Grids, `along` and `nearest`, against their definitions written out in Python."""

import itertools
import pickle

import numpy as np
import pytest

import attnspec
from attnspec import parse


def seen(text, n, **arguments):
    layout = parse(text)
    assert parse(str(layout)) == layout == pickle.loads(pickle.dumps(layout))
    return attnspec.mask(layout[0], n, **arguments)


def table(n, test):
    return np.array([[bool(test(i, j)) for j in range(n)] for i in range(n)])


def coordinates(n, shape, start):
    cells = [(-1,) * len(shape)] * start + list(np.ndindex(shape))
    return list(zip(*(cells + [(-1,) * len(shape)] * n)[:n], strict=True))


def nearest(i, j, n, w, d=1, s=1):
    size = len(range(i % d, n, d))
    first = min(max(min(i // d // s * s + s // 2, size - 1) - w // 2, 0), max(size - w, 0))
    return i % d == j % d and first <= j // d < first + w


def test_nearest():
    for n, w, d, s in itertools.product([1, 5, 12], [1, 3, 4], [1, 2, 3], [1, 2, 3]):
        if s <= w:
            found = seen(f"bidirectional; nearest({w}, dilation={d}, stride={s})", n)
            np.testing.assert_array_equal(found, table(n, lambda i, j: nearest(i, j, n, w, d, s)))  # noqa: B023


@pytest.mark.parametrize("n", [20, 62, 70])
@pytest.mark.parametrize("start", [0, 2])
def test_axes_and_along(n, start):
    t, y, x = coordinates(n, (3, 4, 5), start)
    cases = {
        "same(y) | same(x)": lambda i, j: y[i] == y[j] or x[i] == x[j],
        "where(t[i] < 0 or y[i] + 1 == x[j])": lambda i, j: t[i] < 0 or y[i] + 1 == x[j],
        "along(y, local(3)) & along(x, nearest(3))": lambda i, j: (
            min(y[i], y[j]) >= 0 and abs(y[i] - y[j]) <= 1 and nearest(x[i], x[j], 5, 3)
        ),
        "~along(x, where(i + j == n - 1))": lambda i, j: not (min(x[i], x[j]) >= 0 and x[i] + x[j] == 4),
        "along(t, causal & same(x))": lambda i, j: 0 <= t[j] <= t[i] and x[i] == x[j],
        "along(t, causal) & along(x, local(3))": lambda i, j: 0 <= t[j] <= t[i] and abs(x[i] - x[j]) <= 1,
        "along(x, chunked(3, shift=1))": lambda i, j: (
            min(x[i], x[j]) >= 0 and (x[i] - 1) // 3 == (x[j] - 1) // 3
        ),
        "where(clamp(x[i] - x[j], -1, 1) == 1)": lambda i, j: x[i] > x[j],
    }
    grid = f"grid t=3, y=4, x=5 from {start}"
    for text, test in cases.items():
        expected = table(n, test)
        np.testing.assert_array_equal(seen(f"bidirectional; {grid}; {text}", n), expected, text)
        np.testing.assert_array_equal(seen(f"{grid}; {text}", n), np.tril(expected), text)


@pytest.mark.parametrize(
    "text",
    [
        "let p = local(3); along(y, p) & along(x, p)",
        "def both(p) = along(y, p) & along(x, p); both(local(3))",
        "def both(p=local(3)) = along(y, p) & along(x, p); both()",
        "def on(axis, p) = along(axis, p); def both(p) = on(y, p) & on(x, p); let w = local(3); both(w)",
        "def same_as(p) = p; along(y, same_as(local(3))) & along(x, local(3 + 0 * layer))",
        "def mine(w) = local(w) if bidirectional else global; along(y, mine(3)) & along(x, mine(3))",
    ],
)
def test_a_named_pattern_is_read_as_bidirectional_inside_along(text):
    assert parse(f"grid y=4, x=5; {text}") == parse("grid y=4, x=5; along(y, local(3)) & along(x, local(3))")


def test_one_name_inside_along_and_outside():
    assert parse("grid x=9; let p = local(3); p | along(x, p) | p") == parse(
        "grid x=9; local(3) | along(x, local(3)) | local(3)"
    )


def test_along_an_input():
    t = [3, -1, 0, 7, 4, 4, -2, 2]
    found = seen("bidirectional; input t; along(t, local(3))", 8, inputs={"t": [t]})
    np.testing.assert_array_equal(
        found, table(8, lambda i, j: min(t[i], t[j]) >= 0 and abs(t[i] - t[j]) <= 1)
    )


def test_each_document_has_its_own_grid():
    text = "bidirectional; grid y=2, x=3 from 1; same(x)"
    packed = seen(text, 15, document_ids=[[0] * 7 + [1] * 8])
    np.testing.assert_array_equal(packed[:7, :7], seen(text, 7))
    np.testing.assert_array_equal(packed[7:, 7:], seen(text, 8))
    assert not packed[:7, 7:].any()


def test_sizes_are_constant_expressions():
    layout = parse(
        "let p = along(x2, nearest(3)); GRID x2=side // 2,\n x=side FROM x1; let side=8; let x1=1; p x2",
        side=6,
    )
    assert str(layout) == "grid x2=3, x=6 from 1\nalong(x2, nearest(3)) x2"


def test_a_coordinate_prints_as_it_is_written():
    assert str(parse("grid y=3, x=6 from 1; where(y[i] < 0 or -x[j] < y[j])")[0]).count("y[") == 2
