"""How many pairs of a plan fall in each square tile of the mask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import index_chunks, spread

_CHUNK = 2**20


class TileCounts(NamedTuple):
    tile: Ints  # tile row × tiles in a row + tile column
    pairs: Ints


def count_pairs(each: Pass, batch: Batch, block: int, side: int) -> TileCounts:
    """The tiles that a pass touches, ascending. The work follows the tiles, or a bit mask's pairs."""
    tile_row, tile_column = batch.queries.slot // block, batch.keys.slot // block
    counts = total([])
    for plain in each.without_bands():
        parts = _count(plain, tile_row[plain.queries], tile_column[plain.keys], side)
        counts = total([counts, *(_summed(*part) for part in parts)])
    return counts


def total(parts: Iterable[TileCounts]) -> TileCounts:
    """The sum, without the tiles that hold nothing."""
    nothing = TileCounts(np.zeros(0, np.int64), np.zeros(0, np.int64))
    return _summed(*map(np.concatenate, zip(nothing, *parts, strict=True)))


def _count(each: Pass, tile_row: Ints, tile_column: Ints, side: int) -> Iterator[TileCounts]:
    # A segment is a stretch of the key order within one tile column. Each interval is rounded outwards
    # to segments, and what that added is taken back.
    starts_segment = np.diff(tile_column, prepend=-1) != 0
    segment = np.cumsum(starts_segment) - 1
    edges = np.append(np.flatnonzero(starts_segment), len(segment))
    column, size = tile_column[starts_segment], np.diff(edges)
    for query, lo, hi in each.exact_intervals(np.arange(len(each.queries))):
        row = tile_row[query]
        first, last = segment[lo], segment[hi - 1]
        yield TileCounts(row * side + column[first], edges[first] - lo)
        yield TileCounts(row * side + column[last], hi - edges[last + 1])

        # Along each tile row, how many of its intervals cover each stretch of segments.
        ends = np.concatenate([row * len(edges) + first, row * len(edges) + last + 1])
        at, change = _summed(ends, np.repeat([1, -1], len(row)))
        depth = np.cumsum(change)[:-1]
        stretch_row, stretch_start = np.divmod(at[:-1], len(edges))
        for stretch, step in _enumerated(np.diff(at) * (depth > 0)):
            covered = stretch_start[stretch] + step
            yield TileCounts(stretch_row[stretch] * side + column[covered], depth[stretch] * size[covered])


def _enumerated(sizes: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Each (index, step) with `step < sizes[index]`, in chunks."""
    for indices in index_chunks(sizes, _CHUNK):
        owner, step = spread(sizes[indices])
        yield indices[owner], step


def _summed(ids: Ints, amounts: Ints) -> TileCounts:
    """Each distinct id, ascending, with the sum of its amounts where that is not zero."""
    if not len(ids):
        return TileCounts(ids, amounts)
    lowest = ids.min()
    if ids.max() - lowest < 4 * len(ids):  # close together: no need to sort
        sums = np.bincount(ids - lowest, amounts)
        distinct = lowest + np.arange(len(sums))
    else:
        distinct, inverse = np.unique(ids, return_inverse=True)
        sums = np.bincount(inverse, amounts)
    return TileCounts(distinct[sums != 0], sums[sums != 0].astype(np.int64))
