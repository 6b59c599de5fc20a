"""Plans: what the planner makes, and what kernels and analyses read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec import stored
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan.bands import Bands, Piece
from attnspec.compiler.plan.intervals import Indices, Intervals, index_chunks, spread_ranges


class Draws(NamedTuple):
    """The arguments of `random_links.draw`, for each query. The row is `position // query_block`."""

    layer: int
    seed: Ints
    blocks: Ints
    links: Ints  # at most `blocks`


@dataclass(frozen=True, eq=False)
class LinkedPass:
    """Each query has a row of links, from a table or drawn. Link `x` stands for the keys of its document
    with `position // block == x`. The query sees such a key, once, unless:

    - it is in none of the query's intervals, which are as in a `Pass`, but may all be empty;
    - or a pass of `outside` has the pair;
    - or a pass of `earlier` has it, leaving aside that one's own `earlier`.

    Queries and keys are all those of the batch, in its order.
    """

    heads: tuple[int, ...]  # ascending; the passes of `outside` and `earlier` cover them all
    source: ir.Links | Draws
    block: int
    query_block: int
    lo: Indices  # (intervals, queries), C order
    hi: Indices
    outside: tuple[Pass, ...]
    earlier: tuple[LinkedPass, ...]

    @property
    def nbytes(self) -> int:
        return self.lo.nbytes + self.hi.nbytes


_BYTES_AT_ONCE = 2**18
_PAIRS_AT_ONCE = 2**21


@stored.storable
@dataclass(frozen=True, eq=False)
class BitMask:
    """Query `r` sees key `c` of its interval if bit `offset[r] + c` is set; a byte's low bit is first."""

    offset: Ints
    bits: NDArray[np.uint8]

    def test(self, query: Any, key: Any) -> Bools:
        """In numpy or in torch. For pairs outside the query's interval the result means nothing."""
        at = (self.offset[query] + key).clip(0, 8 * len(self.bits) - 1)
        return (self.bits[at >> 3] >> (at & 7)) & 1 != 0

    def pairs(self, query: Ints, lo: Ints, hi: Ints) -> Iterator[tuple[Ints, Ints]]:
        """The set bits of these queries, whose intervals are `lo` and `hi`, as chunks of (query, key)."""
        first, last = lo >> 3, (hi + 7) >> 3
        for chunk in index_chunks(last - first, _BYTES_AT_ONCE):
            index, byte = spread_ranges(first[chunk], last[chunk])
            owner = query[chunk][index]
            bits = np.unpackbits(self.bits[(self.offset[owner] >> 3) + byte], bitorder="little")
            if len(seen := np.flatnonzero(bits.view(bool))):
                yield owner[seen >> 3], 8 * byte[seen >> 3] + (seen & 7)

    @property
    def nbytes(self) -> int:
        return self.offset.nbytes + self.bits.nbytes


@stored.storable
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
    mask: Bands | BitMask | None = None  # hides some keys of an interval; with it a query has just one
    order: str = "position"  # how the tokens were picked and sorted, for people

    def visible(self, query: Any, key: Any) -> Bools:
        """Whether each query sees each key. Both are places in this pass's orders, and they broadcast."""
        seen = Intervals(self.lo, self.hi).contains(query, key)
        return seen if self.mask is None else seen & self.mask.test(query, key)

    def places(self, batch: Batch) -> tuple[Indices, Indices]:
        """For each of the batch's queries, and each of its keys, the place in this pass's order, or -1."""
        queries, keys = (np.full(len(side), -1, np.int32) for side in (batch.queries, batch.keys))
        queries[self.queries], keys[self.keys] = np.arange(len(self.queries)), np.arange(len(self.keys))
        return queries, keys

    def exact_intervals(self, queries: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Just what those queries see, mask or no mask, as chunks of (query, lo, hi). None is empty.

        With a mask the work follows the pairs. `without_bands` avoids that for bands.
        """
        lo, hi = (ends[:, queries].astype(np.int64) for ends in (self.lo, self.hi))
        if isinstance(self.mask, Bands):
            for keys, owner, start, stop in self.mask.pieces(queries, lo[0], hi[0]):
                for chunk in index_chunks(stop - start, _PAIRS_AT_ONCE):
                    index, place = spread_ranges(start[chunk], stop[chunk])
                    yield owner[chunk][index], keys[place], keys[place] + 1
        elif self.mask is not None:
            yield from ((query, key, key + 1) for query, key in self.mask.pairs(queries, lo[0], hi[0]))
        elif (used := lo < hi).any():
            yield np.broadcast_to(queries, lo.shape)[used], lo[used], hi[used]

    def without_bands(self, queries: Ints | None = None) -> Iterator[Pass]:
        """The same pairs, each once, in passes with no bands: a few for each bit of a band's width.

        They would make poor tiles, but they let an analysis read intervals alone. With `queries`, which
        are ascending places in this pass's order, the pairs of the other queries may be left out.
        """
        if not isinstance(self.mask, Bands):
            yield self
            return
        for keys, query, *ends in self._pieces(self.mask, queries):
            lo, hi = (end[None].astype(np.int32) for end in ends)
            yield replace(self, queries=self.queries[query], keys=self.keys[keys], lo=lo, hi=hi, mask=None)

    def keys_per_query(self) -> Ints:
        if self.mask is None:
            return (self.hi - self.lo).sum(axis=0, dtype=np.int64)
        if isinstance(self.mask, Bands):
            counts = np.zeros(len(self.queries), np.int64)
            for piece in self._pieces(self.mask):
                counts[piece.query] += piece.hi - piece.lo
            return counts
        # Each query's bits start on a byte, and the bits between two queries' are clear.
        first_byte = (self.mask.offset + self.lo[0]) >> 3
        return np.add.reduceat(np.bitwise_count(self.mask.bits), first_byte, dtype=np.int64)

    @cached_property
    def pairs(self) -> int:
        """Pairs on each of its heads."""
        return int(self.keys_per_query().sum())

    @property
    def masked_pairs(self) -> int:
        """Pairs that a bit mask covers."""
        return int((self.hi - self.lo).sum(dtype=np.int64)) if isinstance(self.mask, BitMask) else 0

    @property
    def nbytes(self) -> int:
        return sum(
            each.nbytes for each in (self.queries, self.keys, self.lo, self.hi, self.mask) if each is not None
        )

    def _pieces(self, bands: Bands, queries: Ints | None = None) -> Iterator[Piece]:
        queries = np.arange(len(self.queries)) if queries is None else queries
        return bands.pieces(queries, self.lo[0, queries], self.hi[0, queries])


@dataclass(frozen=True, eq=False)
class Plan:
    """Passes that hold each pair a head sees exactly once. Their results merge by log-sum-exp."""

    batch: Batch
    passes: tuple[Pass, ...]
    linked: tuple[LinkedPass, ...] = ()  # only in a plan for kernels
    may_raise: bool = False  # whether the predicate does on this batch depends on a call's links

    @property
    def pairs(self) -> int:
        """Pairs of `passes`, over all the heads that were planned."""
        return sum(each.pairs * len(each.heads) for each in self.passes)

    @property
    def nbytes(self) -> int:
        outside = (each for linked in self.linked for each in linked.outside)
        return sum(each.nbytes for each in {*self.passes, *outside}) + sum(x.nbytes for x in self.linked)
