"""Plans: what the planner makes, and what kernels and analyses read.

A **plan** holds the pairs that a layer sees on one batch, as a few passes. A **pass** is an order of queries,
an order of keys, and a few intervals of that key order for each query. `strided(2)` on 5 tokens is one pass,
with the even tokens before the odd ones:

    place        0  1  2  3  4
    queries      0  2  4  1  3        and the keys likewise
    lo           0  0  0  3  3
    hi           1  2  3  4  5        so query 4, at place 2, sees keys[0:3]: 0, 2 and 4

>>> from attnspec import parse
>>> from attnspec.compiler.batch import read_batch
>>> from attnspec.compiler.planner import build_plan
>>> layer = parse("strided(2)")[0]
>>> (only,) = build_plan(layer, read_batch(layer, 5)).passes
>>> only.keys.tolist(), only.lo.tolist(), only.hi.tolist()
([0, 2, 4, 1, 3], [[0, 0, 0, 3, 3]], [[1, 2, 3, 4, 5]])

A **place** is an index into one of those orders. Where intervals are not enough, a pass has a mask too:
`Bands`, a `Stencil` or a `BitMask`. Keys that come with the call, as links, get a `LinkedPass`.
"""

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
from attnspec.compiler.plan.intervals import Indices, Intervals, index_chunks, shared_ranks, spread_ranges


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

    A window on an image is no interval in any one order of the keys, but it is a range of `y` and a range of
    `x`. Each such range is a **band**. Here are 9 keys on a 3 × 3 grid, and a query that sees 2 × 2 of them:

                 x=0 x=1 x=2
        y=0       0   1   2
        y=1       3  [4] [5]
        y=2       6  [7] [8]

    >>> y, x = np.divmod(np.arange(9), 3)
    >>> bands = Bands(value=np.array([y, x]), lo=np.array([[1], [1]]), hi=np.array([[3], [3]]))
    >>> np.flatnonzero(bands.test(0, np.arange(9))).tolist()
    [4, 5, 7, 8]

    Kernels test the bands on tiles that `box_search.py` finds. Analyses want plain intervals, so `pieces`
    cuts one band into aligned blocks, here `y == 1` and `y == 2`, and sorts each block's keys by the other:

    >>> pieces = bands.pieces(query=np.array([0]), lo=np.array([0]), hi=np.array([9]))
    >>> [piece.keys[piece.lo[0] : piece.hi[0]].tolist() for piece in pieces]
    [[4, 5], [7, 8]]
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


_BYTES_AT_ONCE = 2**18
_PAIRS_AT_ONCE = 2**21
_TRIAL_QUERIES = 16  # that `holds_a_pair` looks at first


def byte_range(lo: Ints | Indices, hi: Ints | Indices) -> tuple[Ints, Ints]:
    """Returns the bytes of a bit mask that hold the keys from `lo` up to `hi`: the first, and the end."""
    return lo.astype(np.int64) >> 3, (hi.astype(np.int64) + 7) >> 3


@stored.storable
@dataclass(frozen=True, eq=False)
class BitMask:
    """A bit for each pair within a pass's intervals: the last resort, for a pattern with no structure.

    Query `r` sees key `c` of its interval if bit `offset[r] + c` is set. A byte's low bit is first.
    """

    offset: Ints
    bits: NDArray[np.uint8]

    def test(self, query: Any, key: Any) -> Bools:
        """Returns each pair's bit, in numpy or torch. Outside the query's interval it means nothing."""
        at = (self.offset[query] + key).clip(0, 8 * len(self.bits) - 1)
        return (self.bits[at >> 3] >> (at & 7)) & 1 != 0

    def pairs(self, query: Ints, lo: Ints, hi: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Yields the set bits of these queries, whose intervals are `lo` and `hi`, as (query, key) arrays."""
        first, last = byte_range(lo, hi)
        for chunk in index_chunks(last - first, _BYTES_AT_ONCE):
            index, byte = spread_ranges(first[chunk], last[chunk])
            owner = query[chunk][index]
            bits = np.unpackbits(self.bits[(self.offset[owner] >> 3) + byte], bitorder="little")
            seen = np.flatnonzero(bits.view(bool))
            if len(seen):
                yield owner[seen >> 3], 8 * byte[seen >> 3] + (seen & 7)

    @staticmethod
    def packed(first: Ints, last: Ints, bits: NDArray[np.uint8]) -> BitMask:
        """Returns the mask whose `bits` hold each query's bytes from `first` up to `last`, end to end."""
        return BitMask(8 * (np.cumsum(last - first) - last), bits)

    @property
    def nbytes(self) -> int:
        return self.offset.nbytes + self.bits.nbytes


@stored.storable
@dataclass(frozen=True, eq=False)
class Stencil:
    """One shape that all queries share, such as a list of distances or a disc, whatever its size.

    Query `r` sees key `c` of its interval if bit `offset[r] + number[c]` is set, and the interval reaches no
    further than the bits do. The keys' numbers never fall, so each **run** of set bits is an interval of
    keys. Here queries 5 and 6 see the keys at distances 4, 1 and 0, of which key 2 is not listed:

    >>> stencil = Stencil.of(-np.array([5, 6]), np.array([0, 1, 3, 4, 5, 6]), np.array([-4, -3, -1, 1]))
    >>> stencil.places(np.arange(2), stencil.edges).T.tolist()
    [[1, 2, 3, 5], [2, 2, 4, 6]]
    """

    offset: Ints  # for each query
    number: Indices  # for each key, from 0
    edges: Indices  # where each run of set bits starts and stops, in turn
    bits: NDArray[np.uint8]  # a byte's low bit is first
    below: Indices  # for each number, and one more, how many keys have a lower one

    @staticmethod
    def of(offset: Ints, number: Ints, edges: Ints) -> Stencil:
        """Returns the stencil in which a pair is seen if `offset + number` is within one of these runs."""
        offset = offset - edges[0]
        edges = edges - edges[0]
        is_set = np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges))
        below = np.cumsum(np.bincount(number + 1), dtype=np.int32)
        bits = np.packbits(is_set, bitorder="little")
        return Stencil(offset, number.astype(np.int32), edges.astype(np.int32), bits, below)

    @property
    def runs(self) -> int:
        return len(self.edges) // 2

    def test(self, query: Any, key: Any) -> Bools:
        """Returns each pair's bit, in numpy or torch. Outside the query's interval it means nothing."""
        return BitMask(self.offset, self.bits).test(query, self.number[key])

    def places(self, query: Ints, bit: Indices) -> Indices:
        """Returns where some of the stencil's bits fall among the keys, for some queries: (bits, queries).

        Each entry is the place of the first key whose `offset + number` reaches that bit. With `edges` for
        the bits, the rows are the starts and ends of each query's intervals, in turn.
        """
        return self.below.take(bit[:, None] - self.offset[query], mode="clip")

    def count(self, lo: Indices, hi: Indices) -> Ints:
        """Returns how many keys each query sees within its interval."""
        bits_before = np.append(0, np.cumsum(np.unpackbits(self.bits, bitorder="little"), dtype=np.int64))
        first, last = (self.offset + self.number[end] for end in (lo, hi - 1))
        counts = bits_before[last + 1] - bits_before[first]  # if its keys have each number once
        gaps = np.append(0, np.cumsum(np.diff(self.number) != 1))
        others = np.flatnonzero(gaps[lo] != gaps[hi - 1])
        for some in self.chunks(others):
            ends = self.places(some, self.edges).clip(lo[some], hi[some])
            counts[some] = (ends[1::2] - ends[::2]).sum(axis=0)
        return counts

    def chunks(self, queries: Ints) -> list[Ints]:
        """Returns the queries in groups whose `places` take little memory."""
        return np.array_split(queries, len(queries) * len(self.edges) // _BYTES_AT_ONCE + 1)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())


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
    # It hides some keys of an interval. With a mask, a query has just one interval.
    mask: Bands | Stencil | BitMask | None = None
    order: str = "position"  # how the tokens were picked and sorted, for people

    def visible(self, query: Any, key: Any) -> Bools:
        """Returns whether each query sees each key. Both are places, and they broadcast."""
        seen = Intervals(self.lo, self.hi).contains(query, key)
        return seen if self.mask is None else seen & self.mask.test(query, key)

    def places(self, batch: Batch) -> tuple[Indices, Indices]:
        """Returns the place in this pass of each of the batch's queries, and of each key; -1 for none."""
        queries = np.full(len(batch.queries), -1, np.int32)
        queries[self.queries] = np.arange(len(self.queries))
        keys = np.full(len(batch.keys), -1, np.int32)
        keys[self.keys] = np.arange(len(self.keys))
        return queries, keys

    def exact_intervals(self, queries: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yields just what those queries see, mask or no mask, as arrays (query, lo, hi). None is empty.

        With a mask the work follows the pairs. `without_bands` avoids that for bands.
        """
        lo, hi = (ends[:, queries].astype(np.int64) for ends in (self.lo, self.hi))
        if isinstance(self.mask, Bands):
            for keys, owner, start, stop in self.mask.pieces(queries, lo[0], hi[0]):
                for chunk in index_chunks(stop - start, _PAIRS_AT_ONCE):
                    index, place = spread_ranges(start[chunk], stop[chunk])
                    yield owner[chunk][index], keys[place], keys[place] + 1
        elif isinstance(self.mask, Stencil):
            for some in self.mask.chunks(queries):
                ends = self.mask.places(some, self.mask.edges).clip(self.lo[0, some], self.hi[0, some])
                query, run = np.nonzero((ends[::2] < ends[1::2]).T)
                if len(query):
                    starts, stops = (end[run, query].astype(np.int64) for end in (ends[::2], ends[1::2]))
                    yield some[query], starts, stops
        elif self.mask is not None:
            yield from ((query, key, key + 1) for query, key in self.mask.pairs(queries, lo[0], hi[0]))
        elif (used := lo < hi).any():
            yield np.broadcast_to(queries, lo.shape)[used], lo[used], hi[used]

    def without_bands(self, queries: Ints | None = None) -> Iterator[Pass]:
        """Yields the same pairs, each once, in passes with no bands: a few for each bit of a band's width.

        They would make poor tiles, but they let an analysis read intervals alone. With `queries`, which
        are ascending places in this pass's order, the pairs of the other queries may be left out.
        """
        if not isinstance(self.mask, Bands):
            yield self
            return
        for keys, query, *ends in self._pieces(self.mask, queries):
            lo, hi = (end[None].astype(np.int32) for end in ends)
            yield replace(self, queries=self.queries[query], keys=self.keys[keys], lo=lo, hi=hi, mask=None)

    def in_number_order(self) -> Pass:
        """Returns a pass with a stencil with its queries in the order of their keys, row by row on a grid."""
        assert isinstance(self.mask, Stencil)
        order = np.lexsort((-self.mask.offset, self.lo[0]))
        lo, hi = (np.ascontiguousarray(ends[:, order]) for ends in (self.lo, self.hi))
        mask = replace(self.mask, offset=self.mask.offset[order])
        return replace(self, queries=self.queries[order], lo=lo, hi=hi, mask=mask)

    def without_stencil(self) -> Pass:
        """Returns the pairs of a pass with a stencil, with an interval for each run. It may have no query."""
        assert isinstance(self.mask, Stencil)
        ends = self.mask.places(np.arange(len(self.queries)), self.mask.edges).clip(self.lo, self.hi)
        intervals = Intervals(ends[::2], ends[1::2])
        query = np.flatnonzero(intervals.occupied)
        intervals = intervals[query].tidy() if len(query) else intervals[query]
        return replace(self, queries=self.queries[query], lo=intervals.lo, hi=intervals.hi, mask=None)

    def holds_a_pair(self) -> bool:
        """Returns whether any pair is seen. A few queries are tried first, since counting all is slow."""
        if self.mask is None:
            return True
        few = np.linspace(len(self.queries) - 1, 0, _TRIAL_QUERIES).astype(np.int64)
        seen = (self.visible(query, np.arange(self.lo[0, query], self.hi[0, query])) for query in few)
        return any(map(np.any, seen)) or self.pairs > 0

    def keys_per_query(self) -> Ints:
        """Returns how many keys each query sees."""
        if self.mask is None:
            return (self.hi - self.lo).sum(axis=0, dtype=np.int64)
        if isinstance(self.mask, Bands):
            counts = np.zeros(len(self.queries), np.int64)
            for piece in self._pieces(self.mask):
                counts[piece.query] += piece.hi - piece.lo
            return counts
        if isinstance(self.mask, Stencil):
            return self.mask.count(self.lo[0], self.hi[0])
        # Each query's bits start on a byte, and the bits between two queries' are clear.
        first_byte = (self.mask.offset + self.lo[0]) >> 3
        return np.add.reduceat(np.bitwise_count(self.mask.bits), first_byte, dtype=np.int64)

    @cached_property
    def pairs(self) -> int:
        """The number of pairs on each of its heads."""
        return int(self.keys_per_query().sum())

    @property
    def masked_pairs(self) -> int:
        """The number of pairs that its bit mask covers, set or not; 0 without one."""
        return int((self.hi - self.lo).sum(dtype=np.int64)) if isinstance(self.mask, BitMask) else 0

    @property
    def nbytes(self) -> int:
        arrays = self.queries, self.keys, self.lo, self.hi
        return sum(array.nbytes for array in arrays) + (self.mask.nbytes if self.mask else 0)

    def _pieces(self, bands: Bands, queries: Ints | None = None) -> Iterator[Piece]:
        """Yields `Bands.pieces` for the queries at those places, by default all."""
        queries = np.arange(len(self.queries)) if queries is None else queries
        return bands.pieces(queries, self.lo[0, queries], self.hi[0, queries])


class Draws(NamedTuple):
    """The arguments of `draw_links`, for each query. The row is `position // query_block`."""

    layer: int
    seed: Ints
    blocks: Ints
    links: Ints  # at most `blocks`


@dataclass(frozen=True, eq=False)
class LinkedPass:
    """A pass whose keys come with the call, from `links`, `random` or `top`. It holds no link itself.

    Each query has a row of links, from a table or drawn. Link `x` stands for the keys of its document with
    `position // block == x`. The query sees such a key, once, unless:

    - it is in none of the query's intervals, which are as in a `Pass`, but may all be empty;
    - or a pass of `outside` has the pair;
    - or a pass of `earlier` has it, leaving aside that one's own `earlier`.

    So no pair counts twice, and a new table needs no new plan. Queries and keys are all the batch's.

    Under `local(2) | links(t, block=2)`, query 6 has keys 5 and 6 from the window's pass, which leaves it
    keys 0 to 4 here. If its row of `t` is [0, 2], it is linked to keys 0, 1, 4 and 5, and sees 0, 1 and 4.

    >>> from attnspec import parse
    >>> from attnspec.compiler.batch import read_batch
    >>> from attnspec.compiler.planner.build import run_time_plan
    >>> layer = parse("input t; local(2) | links(t, block=2)")[0]
    >>> (linked,) = run_time_plan(layer, read_batch(layer, 7, for_kernels=True)).linked
    >>> [(int(lo), int(hi)) for lo, hi in zip(linked.lo[:, 6], linked.hi[:, 6]) if lo < hi]
    [(0, 5)]
    """

    heads: tuple[int, ...]  # ascending; the passes of `outside` and `earlier` cover them all
    source: ir.Links | Draws
    block: int
    query_block: int
    lo: Indices  # (intervals, queries), C order
    hi: Indices
    outside: tuple[Pass, ...]  # those that could not simply be cut out of the intervals
    earlier: tuple[LinkedPass, ...]  # of the terms before this one

    @property
    def nbytes(self) -> int:
        return self.lo.nbytes + self.hi.nbytes


@dataclass(frozen=True, eq=False)
class Plan:
    """Passes that hold each pair a head sees exactly once. Their results merge by log-sum-exp."""

    batch: Batch
    passes: tuple[Pass, ...]
    linked: tuple[LinkedPass, ...] = ()  # only in a plan for kernels
    may_raise: bool = False  # if so, each call's links decide whether the predicate raises

    @property
    def pairs(self) -> int:
        """The number of pairs in `passes`, over all the heads that were planned."""
        return sum(part.pairs * len(part.heads) for part in self.passes)

    @property
    def nbytes(self) -> int:
        outside = (part for linked in self.linked for part in linked.outside)
        parts: set[Pass | LinkedPass] = {*self.passes, *self.linked, *outside}
        return sum(part.nbytes for part in parts)
