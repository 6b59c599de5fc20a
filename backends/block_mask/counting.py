"""Counts how many pairs of a pass (see `compiler/plan/`) fall in each cell of a grid laid over the mask.

The cells are a block mask's tiles for `export.py`, and a picture's pixels for `analysis/density.py`. The work
follows the pass's intervals and the cells that they touch, not the pairs, unless the pass has a bit mask.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Ints
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import index_chunks

_CHUNK = 2**16  # entries of a temporary array, so that it stays in the processor's cache


class CellCounts(NamedTuple):
    """Some cells, and the pairs in each."""

    cell: Ints  # row × columns + column
    pairs: Ints


def count_pairs(one_pass: Pass, row_of_query: Ints, column_of_key: Ints, columns: int) -> CellCounts:
    """Returns the cells that the pass touches, ascending, given where each token of its batch lies."""
    counts = total([])
    for part in one_pass.without_bands():
        terms = _terms(part, row_of_query[part.queries], column_of_key[part.keys], columns)
        counts = total([counts, *(_summed(*term) for term in terms)])
    return counts


def total(parts: Iterable[CellCounts]) -> CellCounts:
    """Returns the sum of the counts, without the cells that hold nothing."""
    nothing = CellCounts(np.zeros(0, np.int64), np.zeros(0, np.int64))
    cells, pairs = zip(nothing, *parts, strict=True)
    return _summed(np.concatenate(cells), np.concatenate(pairs))


def _terms(one_pass: Pass, rows: Ints, key_columns: Ints, columns: int) -> Iterator[CellCounts]:
    """Yields counts, some negative, that add up to the pass's. The arrays follow the pass's own orders.

    A **segment** is a run of the pass's keys that lie in one column. Each interval is rounded outwards to
    whole segments, and what that added is taken back. With `key_columns` [0, 0, 0, 1, 1, 1], the interval
    [1, 5) counts 3 in each column, less 1 before its start and 1 after its end.
    """
    starts_segment = np.diff(key_columns, prepend=-1) != 0
    segment_of_key = np.cumsum(starts_segment) - 1
    edges = np.append(np.flatnonzero(starts_segment), len(key_columns))
    segment_column = key_columns[starts_segment]
    segment_size = np.diff(edges)
    for query, lo, hi in one_pass.exact_intervals(np.arange(len(one_pass.queries))):
        row = rows[query]
        first = segment_of_key[lo]
        last = segment_of_key[hi - 1]
        yield CellCounts(row * columns + segment_column[first], edges[first] - lo)
        yield CellCounts(row * columns + segment_column[last], hi - edges[last + 1])

        # Sweep along each row's segments, adding 1 where an interval opens and -1 where it closes.
        # From one such event to the next lies a stretch of segments that `depth` intervals cover.
        opens = row * len(edges) + first
        closes = row * len(edges) + last + 1
        events, change = _summed(np.concatenate([opens, closes]), np.repeat([1, -1], len(row)))
        depth = np.cumsum(change)[:-1]
        stretch_row, stretch_start = np.divmod(events[:-1], len(edges))
        stretch_length = np.where(depth > 0, np.diff(events), 0)
        for chunk in index_chunks(stretch_length, _CHUNK):
            lengths = stretch_length[chunk]
            # `spread_ranges` gives these segments too, but its lookups are slower than `repeat`.
            shift = stretch_start[chunk] + lengths - np.cumsum(lengths)
            segment = np.arange(lengths.sum()) + shift.repeat(lengths)
            cell = (stretch_row[chunk] * columns).repeat(lengths) + segment_column[segment]
            yield CellCounts(cell, depth[chunk].repeat(lengths) * segment_size[segment])


def _summed(ids: Ints, amounts: Ints) -> CellCounts:
    """Returns each distinct id, ascending, with the sum of its amounts, where that is not zero."""
    if not len(ids):
        return CellCounts(ids, amounts)
    lowest = ids.min()
    if ids.max() - lowest < 4 * len(ids):  # they lie close together, so there is no need to sort
        sums = np.bincount(ids - lowest, amounts)
        distinct = lowest + np.arange(len(sums))
    else:
        distinct, inverse = np.unique(ids, return_inverse=True)
        sums = np.bincount(inverse, amounts)
    return CellCounts(distinct[sums != 0], sums[sums != 0].astype(np.int64))
