"""A few intervals of keys for each query, closed under and, or and not; and helpers for arrays of ranges.

This is how the planner combines conditions such as `j <= i` and `j < 2` for all queries at once. An interval
runs from `lo` up to, and without, `hi`. Here query 0 has keys 0 to 2 less key 1, and query 1 keeps all its 5:

>>> whole = Intervals.between([0, 0], [3, 5])
>>> rest = Intervals.between([1, 5], [2, 5]).complement(whole)
>>> rest.lo.T.tolist(), rest.hi.T.tolist()
([[0, 2], [0, 5]], [[1, 3], [5, 5]])
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler.batch import Bools, Ints

Indices = NDArray[np.int32]

_MAX_PAIRWISE = 24  # past this many pairs of intervals, intersecting by a sort is less work


@dataclass(frozen=True, eq=False)
class Intervals:
    """Each query's intervals, with `lo[0] <= hi[0] <= lo[1] <= …`. Some may be empty."""

    lo: Indices  # (intervals, queries)
    hi: Indices

    @staticmethod
    def between(lo: ArrayLike, hi: ArrayLike) -> Intervals:
        """Returns the intervals with these ends, which are (queries,) or (intervals, queries)."""
        return Intervals(*(np.atleast_2d(end).astype(np.int32, copy=False) for end in (lo, hi)))

    @staticmethod
    def collect(queries: int, query: Ints, lo: Ints, hi: Ints) -> Intervals:
        """Returns each query's intervals, from a flat list of disjoint ones sorted by query and start."""
        rank = np.arange(len(query)) - np.searchsorted(query, query)
        ends = np.zeros((2, rank.max(initial=0) + 1, queries), np.int32)
        ends[:, rank, query] = lo, hi
        # A query with fewer than the most gets empty ones at the end of its last.
        last = np.maximum.accumulate(ends[1], axis=0)
        return Intervals(np.where(ends[0] < ends[1], ends[0], last), last)

    def __len__(self) -> int:
        return len(self.lo)

    def __getitem__(self, queries: Any) -> Intervals:
        return Intervals(self.lo.take(queries, axis=1), self.hi.take(queries, axis=1))

    def one_by_one(self) -> Iterator[Intervals]:
        """Yields the first interval of every query, then the second, and so on."""
        return (Intervals(lo[None], hi[None]) for lo, hi in zip(self.lo, self.hi, strict=True))

    @property
    def occupied(self) -> Bools:
        """Which queries have a key."""
        return np.logical_or.reduce(self.lo < self.hi)

    def __and__(self, other: Intervals) -> Intervals:
        if min(len(self), len(other)) > 2 and len(self) * len(other) > _MAX_PAIRWISE:
            return self._sweep(other)
        # Clip each interval of `other` to each of these, which keeps them ascending.
        start, stop = self.lo[:, None], self.hi[:, None]
        shape = (len(self) * len(other), self.lo.shape[1])
        lo, hi = (np.minimum(np.maximum(end, start), stop).reshape(shape) for end in (other.lo, other.hi))
        return Intervals(lo, hi).tidy()

    def complement(self, whole: Intervals) -> Intervals:
        """Returns what is left of `whole`, a single interval that holds all of these."""
        gaps = Intervals(np.concatenate([whole.lo, self.hi]), np.concatenate([self.lo, whole.hi]))
        return gaps._drop_unused()

    def union(self, other: Intervals, whole: Intervals) -> Intervals:
        """Returns the keys of either. `whole` is a single interval that holds both."""
        return (self.complement(whole) & other.complement(whole)).complement(whole).tidy()

    def contains(self, query: Any, key: Any) -> Bools:
        """Returns whether each key is in each query's intervals. The two broadcast. It runs in torch too."""
        inside = (self.lo[0][query] <= key) & (key < self.hi[0][query])
        for lo, hi in zip(self.lo[1:], self.hi[1:], strict=True):
            inside |= (lo[query] <= key) & (key < hi[query])
        return inside

    def tidy(self) -> Intervals:
        """Returns the same keys with touching intervals joined, if all queries then need fewer."""
        intervals = self._drop_unused()
        if len(intervals) == 1:
            return intervals
        filled = intervals.lo < intervals.hi
        opens = filled.copy()  # where one does not just go on from the one before
        reached = np.where(filled[0], intervals.hi[0], -1)
        for step in range(1, len(intervals)):
            opens[step] &= intervals.lo[step] != reached
            np.copyto(reached, intervals.hi[step], where=filled[step])
        needed = int(opens.sum(axis=0, dtype=np.int32).max())
        if needed == len(intervals):
            return intervals
        lo, hi = np.tile(intervals.hi[-1], (2, needed, 1))
        target = np.arange(lo.shape[1]) - lo.shape[1]  # each query's open interval, in the flat result
        for step in range(len(intervals)):
            target += opens[step] * lo.shape[1]
            lo.ravel()[target[opens[step]]] = intervals.lo[step][opens[step]]
            hi.ravel()[target[filled[step]]] = intervals.hi[step][filled[step]]
        return Intervals(lo, hi)

    def _drop_unused(self) -> Intervals:
        """Returns them without the intervals that are empty for every query. One always stays."""
        if len(self) == 1:
            return self
        used = np.logical_or.reduce(self.lo < self.hi, axis=1)
        used[0] |= not used.any()
        return self if used.all() else Intervals(self.lo[used], self.hi[used])

    def _sweep(self, other: Intervals) -> Intervals:
        """Intersects by sorting all ends: a stretch that has opened twice and not closed lies in both."""
        ends = np.concatenate([self.hi, other.hi, self.lo, other.lo]).T.astype(np.int64, order="C") * 2
        ends[:, len(self) + len(other) :] += 1  # the low bit marks a start, which sorts after an equal end
        ends.sort(axis=1)
        query, at = np.nonzero(np.cumsum((ends & 1) * 2 - 1, axis=1) == 2)
        both = Intervals.collect(len(ends), query, ends[query, at] >> 1, ends[query, at + 1] >> 1)
        # `collect` leaves a query with no interval at 0, which may be outside its document.
        return Intervals(np.maximum(both.lo, self.lo[0]), np.maximum(both.hi, self.lo[0]))


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Each index `counts[index]` times, and the number of each copy: [2, 1] gives [0, 0, 1], [0, 1, 0]."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def spread_ranges(lo: Ints | Indices, hi: Ints | Indices) -> tuple[Ints, Ints]:
    """Returns every number of every `range(lo, hi)`, as (the index of its range, the number)."""
    index, step = spread(hi - lo)
    return index, lo[index] + step


def join_touching(owner: Ints, lo: Ints, hi: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns sorted ranges, with those of one owner that touch made one."""
    opens = np.ones(len(owner) + 1, bool)
    opens[1:-1] = (owner[1:] != owner[:-1]) | (lo[1:] != hi[:-1])
    return owner[opens[:-1]], lo[opens[:-1]], hi[opens[1:]]


def index_chunks(sizes: Ints, about: int) -> list[Ints]:
    """Returns the indices of `sizes` in runs whose sizes add up to about that much, to bound memory."""
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(np.cumsum(sizes) // about)) + 1)


def shared_ranks(a: Ints, b: Ints) -> tuple[Ints, Ints, int]:
    """Returns each value's rank among the distinct values of both arrays, and how many of those there are."""
    ends = [int(end) for side in (a, b) if len(side) for end in (side.min(), side.max())]
    lowest, highest = min(ends), max(ends)
    if highest - lowest > 4 * (len(a) + len(b)):  # too spread out to count
        distinct, ranks = np.unique(np.concatenate([a, b]), return_inverse=True)
        return ranks[: len(a)], ranks[len(a) :], len(distinct)
    if lowest:
        a, b = a - lowest, b - lowest
    present = np.zeros(highest - lowest + 1, bool)
    present[a] = present[b] = True
    if present.all():
        return a, b, len(present)
    rank = np.cumsum(present) - 1
    return rank[a], rank[b], int(rank[-1]) + 1
