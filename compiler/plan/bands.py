"""Bands: the mask of a pass in which each key is a point, and each query sees a box.

A window on an image is no interval in any one order of the keys, but it is a range of `y` and a range of `x`.
Each such range is a **band**. Here are 9 keys on a 3 × 3 grid, and one query that sees a 2 × 2 box of them:

             x=0 x=1 x=2
    y=0       0   1   2
    y=1       3  [4] [5]
    y=2       6  [7] [8]

>>> y, x = np.divmod(np.arange(9), 3)
>>> bands = Bands(value=np.array([y, x]), lo=np.array([[1], [1]]), hi=np.array([[3], [3]]))
>>> np.flatnonzero(bands.test(0, np.arange(9))).tolist()
[4, 5, 7, 8]

Kernels test the bands on tiles that `box_search.py` finds. Analyses want plain intervals, so `pieces` cuts
one band into aligned blocks, here `y == 1` and `y == 2`, and sorts the keys of each block by the other band:

>>> pieces = bands.pieces(query=np.array([0]), lo=np.array([0]), hi=np.array([9]))
>>> [piece.keys[piece.lo[0] : piece.hi[0]].tolist() for piece in pieces]
[[4, 5], [7, 8]]

`passes.py` defines passes, and `planner/passes.py` makes those with bands.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from attnspec import stored
from attnspec.compiler.batch import Ints
from attnspec.compiler.plan.intervals import Indices, shared_ranks


class Piece(NamedTuple):
    """Pairs as intervals: each `query` sees `keys[lo:hi]`. Queries keep their order, once each."""

    keys: Ints
    query: Ints
    lo: Ints
    hi: Ints


@stored.storable
@dataclass(frozen=True, eq=False)
class Bands:
    """Query `r` sees key `c` of its interval if `lo[d, r] <= value[d, c] < hi[d, r]` for every `d`.

    So a key is a point, and a query is a box. There are at least two dimensions, nothing is negative, and
    the intervals of two queries are the same or apart. The pass's orders are those of a k-d tree: tokens
    between two multiples of 16, 32, 64 or 128, counted from their document's first, lie close together.
    """

    value: Indices  # (dimensions, keys), C order
    lo: Indices  # (dimensions, queries)
    hi: Indices

    def test(self, query: Any, key: Any) -> Any:
        """Returns whether each key is in each query's box. It runs on torch's tensors too."""
        inside: Any = True
        for value, lo, hi in zip(self.value, self.lo, self.hi, strict=True):
            inside &= (lo[query] <= value[key]) & (value[key] < hi[query])
        return inside

    def pieces(self, query: Ints, lo: Ints, hi: Ints) -> Iterator[Piece]:
        """Yields what these queries see within their intervals `lo` and `hi`, each pair once.

        This is a range tree: the work is that of a sort for each piece, however many pairs there are.
        """
        if not len(query):
            return
        edges = np.unique(np.concatenate([lo, hi]))
        keys = np.arange(edges[0], edges[-1])
        widths = (self.hi[:, query] - self.lo[:, query]).max(axis=1)
        # The intervals of two queries are the same or apart, so each is a class.
        query_class = np.searchsorted(edges, lo, "right")
        key_class = np.searchsorted(edges, keys, "right")
        # The widest band comes last, where it costs one search however wide it is.
        yield from self._pieces(query, keys, query_class, key_class, np.argsort(widths).tolist())

    def _pieces(
        self, query: Ints, keys: Ints, query_class: Ints, key_class: Ints, dimensions: list[int]
    ) -> Iterator[Piece]:
        """Yields the pairs whose classes agree, and that lie within the bands of these dimensions."""
        first, *others = dimensions
        value = self.value[first, keys]
        lo = self.lo[first, query]
        hi = self.hi[first, query]
        if not others:  # sort the keys by class and then by value, and search for each range
            places = (key_class << 32) + value
            order = np.argsort(places)
            places = places[order]
            lo, hi = (np.searchsorted(places, (query_class << 32) + end) for end in (lo, hi))
            if (seen := lo < hi).any():
                yield Piece(keys[order], query[seen], lo[seen], hi[seen])
            return
        # To lie in an aligned block is an equality, `value >> shift == block`, which refines the classes.
        for shift, owner, block in aligned_blocks(lo, hi):
            count = int(max(value.max() >> shift, block.max())) + 1
            of_query, of_key, _ = shared_ranks(
                query_class[owner] * count + block, key_class * count + (value >> shift)
            )
            needed = np.bincount(of_query, minlength=of_key.max() + 1)[of_key] > 0
            if needed.any():
                yield from self._pieces(query[owner], keys[needed], of_query, of_key[needed], others)

    @property
    def nbytes(self) -> int:
        return self.value.nbytes + self.lo.nbytes + self.hi.nbytes


def aligned_blocks(lo: Any, hi: Any) -> Iterator[tuple[int, Ints, Ints]]:
    """Yields each range as the fewest blocks of `2**shift` values: (shift, index of the range, block).

    A range has at most one block of a size at each end. They come apart, so no index is listed twice.
    The range from 3 up to 8 is block 3 of size 1, and block 1 of size 4:

    >>> [(shift, block.tolist()) for shift, _, block in aligned_blocks(np.array([3]), np.array([8]))]
    [(0, [3]), (2, [1])]
    """
    for shift in range(32):
        unfinished = lo < hi
        if not unfinished.any():
            return
        for end, block in (lo, lo), (hi, hi - 1):
            owner = np.flatnonzero(unfinished & (end & 1 == 1))  # an odd end is no edge of a larger block
            if len(owner):
                yield shift, owner, block[owner]
        lo, hi = (lo + 1) >> 1, hi >> 1
