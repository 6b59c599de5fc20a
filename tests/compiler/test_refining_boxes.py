"""Boxes of pairs, refined by interval arithmetic, against Python's own arithmetic."""

import pytest

import attnspec
from attnspec.compiler.simplify.bounds import Boxes, refine_boxes

QUERIES, KEYS = range(3, 41), range(5, 27)


def pairs_in(boxes):
    corners = zip(*boxes.first.tolist(), *boxes.last.tolist(), strict=True)
    return sorted((i, j) for a, b, c, d in corners for i in range(a, c + 1) for j in range(b, d + 1))


@pytest.mark.parametrize("limit", [4, 10_000])
@pytest.mark.parametrize("text", ["0 <= i - j < 5", "i * j % 7 == 3", "i // 8 == j // 8", "i + j < 8"])
def test_no_pair_is_lost_and_none_is_listed_twice(text, limit):
    condition = attnspec.parse(f"where({text})")[0].pattern
    boxes = refine_boxes(
        condition, Boxes.of(QUERIES, KEYS), {}, lambda boxes: boxes.halved(0).halved(1), limit
    )
    got, expected = pairs_in(boxes), [(i, j) for i in QUERIES for j in KEYS if eval(text)]
    assert len(set(got)) == len(got) and set(got) >= set(expected)
    assert got == expected or boxes.number > limit
