"""Lengths and rows where bugs are likely: beside the pattern's constants, and at the edges of tiles."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from attnspec.analysis import thresholds
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Layer
from attnspec.testing.case import Case

TILE_EDGES = (16, 32, 64, 128, 256, 512)
PAST = 3  # `local(w)` holds the constant w - 1, and hides a key from w + 1 tokens on
MAX_CONSTANT = 2**18  # larger ones are not tested

_CONSTANTS_TESTED = 6
_ALL_ROWS = 2**17  # pairs up to which the reference takes every row
_RANDOM_ROWS = 24
_SAMPLED_PAIRS = 2**23


@lru_cache(maxsize=256)
def _with_scores_tests(layer: Layer) -> Layer:
    """Its pattern also holds the places where its score turns: tests, clamps, `//` and `%`."""
    if (score := layer.options.score) is None or layer.pattern is None:
        return layer
    tests = []
    for node in ir.walk(score):
        if isinstance(node, ir.Arith) and node.op in ("min", "max", "//", "%"):
            node = ir.Compare("<", node.left, node.right)
        if isinstance(node, ir.Compare) and not ir.has_reals(node, ()):
            tests.append(node)
    return replace(layer, pattern=ir.Or((*layer.terms, *tests)))


def constants(layer: Layer) -> tuple[int, ...]:
    """The sizes that its pattern or its score measures positions against, ascending."""
    return thresholds.constants(_with_scores_tests(layer))


def tested_heads(layer: Layer) -> int:
    """Enough to pass every head that its pattern or its score names."""
    in_score = layer.options.score is not None and ir.HEAD in ir.walk(layer.options.score)
    return max(thresholds.representative_heads(_with_scores_tests(layer)), 2 if in_score else 1)


def tested_constants(layer: Layer) -> list[int]:
    """Those up to MAX_CONSTANT: all of a few, or the smallest and the largest of many."""
    within = [size for size in constants(layer) if size <= MAX_CONSTANT]
    return sorted({*within[:2], *within[2 - _CONSTANTS_TESTED :]})


def boundary_lengths(layer: Layer) -> list[int]:
    beside = {size + step for size in (*tested_constants(layer), *TILE_EDGES) for step in (-1, 0, 1)}
    past = {length for size in tested_constants(layer) for length in (size + 2, size + PAST, 2 * size + PAST)}
    return sorted({1, 2} | beside | past)


def is_sampled(case: Case) -> bool:
    return case.query_count * case.length > _ALL_ROWS


def sampled_rows(layer: Layer, case: Case) -> Ints:
    """Indices of queries: all of them if that is quick, or else the ends, the edges and some at random."""
    count = case.query_count
    if not is_sampled(case):
        return np.arange(count)
    first, padding, documents = case.first_query, case.padding, [run[1] for run in case.documents]
    if case.is_apart(layer):
        first, padding, documents = 0, case.query_padding or (), [run[1] for run in case.query_documents]
    starts = [0, *(stop for _, _, stop in padding), *documents]
    edges = np.add.outer(starts, [0, 128, *tested_constants(layer)]).ravel()
    slots = np.append(np.add.outer(edges, [-1, 0, 1]), first + count - np.arange(1, 9))
    rng = np.random.default_rng(case.seed)
    rows = np.append(slots - first, rng.integers(count, size=_RANDOM_ROWS))
    rows = rng.permutation(np.unique(rows[(rows >= 0) & (rows < count)]))
    return np.union1d(rows[: max(_SAMPLED_PAIRS // case.length, 7)], count - 1)
