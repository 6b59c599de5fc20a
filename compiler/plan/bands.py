"""Band joins: each of a few values of a key must lie in a range that the query gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from attnspec import stored
from attnspec.compiler.batch import Ints
from attnspec.compiler.plan.intervals import Indices, shared_ranks


class Piece(NamedTuple):
    """Each `query` sees `keys[lo:hi]`. The queries keep their order, and none is listed twice."""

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
        """Only indexing and operators, so that it runs on tensors too."""
        inside: Any = True
        for value, lo, hi in zip(self.value, self.lo, self.hi, strict=True):
            inside &= (lo[query] <= value[key]) & (value[key] < hi[query])
        return inside

    def pieces(self, query: Ints, lo: Ints, hi: Ints) -> Iterator[Piece]:
        """What these queries see within their intervals `lo` and `hi`, as plain intervals, each pair once.

        This is a range tree: the work is that of a sort for each piece, however many pairs there are.
        """
        if not len(query):
            return
        edges = np.unique(np.concatenate([lo, hi]))
        keys = np.arange(edges[0], edges[-1])
        widths = (self.hi[:, query] - self.lo[:, query]).max(axis=1)
        query_class, key_class = (np.searchsorted(edges, places, "right") for places in (lo, keys))
        yield from self._pieces(query, keys, query_class, key_class, np.argsort(widths).tolist())

    def _pieces(
        self, query: Ints, keys: Ints, query_class: Ints, key_class: Ints, dimensions: list[int]
    ) -> Iterator[Piece]:
        first, *others = dimensions
        value, lo, hi = self.value[first, keys], self.lo[first, query], self.hi[first, query]
        if not others:
            places = (key_class << 32) + value
            order = np.argsort(places)
            places = places[order]
            lo, hi = (np.searchsorted(places, (query_class << 32) + end) for end in (lo, hi))
            if (seen := lo < hi).any():
                yield Piece(keys[order], query[seen], lo[seen], hi[seen])
            return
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
    """Each range as the fewest blocks of `2**shift` values: (shift, index of the range, block).

    A range has at most one block of a size at each end. They come apart, so no index is listed twice.
    """
    for shift in range(32):
        if not (unfinished := lo < hi).any():
            return
        for end, block in (lo, lo), (hi, hi - 1):
            if len(owner := np.flatnonzero(unfinished & (end & 1 == 1))):
                yield shift, owner, block[owner]
        lo, hi = (lo + 1) >> 1, hi >> 1
