"""Plans: what the planner makes, and what kernels and analyses read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.compiler.batch import Batch, Bools, Ints

Indices = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class BitMask:
    """Query `r` sees key `c` of its interval if bit `offset[r] + c` is set; a byte's low bit is first."""

    offset: Ints
    bits: NDArray[np.uint8]

    def test(self, query: Any, key: Any) -> Bools:
        """For pairs outside the query's interval the result means nothing."""
        at = np.clip(self.offset[query] + key, 0, 8 * len(self.bits) - 1)
        return (self.bits[at >> 3] >> (at & 7)) & 1 != 0


@dataclass(frozen=True, eq=False)
class Pass:
    """An order of queries, an order of keys, and a few intervals of that key order for each query.

    Query `r` sees key `c` when `lo[s, r] <= c < hi[s, r]` for some `s`. A query's intervals ascend,
    `lo[0] <= hi[0] <= lo[1] <= …`, and some may be empty, but not all. Both orders keep each document
    together, documents ascending, and no interval leaves its document. No token is listed twice.
    A key may be listed that no query sees.
    """

    heads: tuple[int, ...]  # the query heads that it covers, ascending
    queries: Indices  # into `batch.queries`
    keys: Indices  # into `batch.keys`
    lo: Indices  # (intervals, queries), C order
    hi: Indices
    mask: BitMask | None = None  # with a mask there is one interval a query
    order: str = "position"  # how the tokens were picked and sorted, for people

    def visible(self, query: Any, key: Any) -> Bools:
        """Whether each query sees each key. Both are places in this pass's orders, and they broadcast."""
        seen = np.zeros(np.broadcast_shapes(np.shape(query), np.shape(key)), bool)
        for lo, hi in zip(self.lo, self.hi, strict=True):
            seen |= (lo[query] <= key) & (key < hi[query])
        return seen if self.mask is None else seen & self.mask.test(query, key)

    def keys_per_query(self) -> Ints:
        if self.mask is None:
            return (self.hi - self.lo).sum(axis=0, dtype=np.int64)
        # Each query's bits start on a byte, and the bits between two queries' are clear.
        first_byte = (self.mask.offset + self.lo[0]) >> 3
        return np.add.reduceat(np.bitwise_count(self.mask.bits), first_byte, dtype=np.int64)

    @property
    def pairs(self) -> int:
        """Pairs on each of its heads."""
        return int(self.keys_per_query().sum())

    @property
    def nbytes(self) -> int:
        mask = () if self.mask is None else (self.mask.offset, self.mask.bits)
        return sum(array.nbytes for array in (self.queries, self.keys, self.lo, self.hi, *mask))


@dataclass(frozen=True, eq=False)
class Plan:
    """Passes that hold each pair a head sees exactly once. Their results merge by log-sum-exp."""

    batch: Batch
    passes: tuple[Pass, ...]

    @property
    def pairs(self) -> int:
        """Pairs over all the heads that were planned."""
        return sum(each.pairs * len(each.heads) for each in self.passes)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.passes)
