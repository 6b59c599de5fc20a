"""Settles the **residue**: the part of a condition that no structure accounts for, such as `i * j < 50000`.

`passes.py` hands over **candidates**, a pass whose pairs must still meet that condition. No pair outside
it is ever tested. There are four ways, best first:

- Bisection halves each query's interval until interval arithmetic decides it. That gives intervals if the
  keys that pass form a few runs.
- A condition whose query side takes few values is split by those (`query_values.py`).
- Within a box or a window, pairs are tested one by one, and those that pass are listed as intervals.
- The pass gets a bit mask. That has a bit for each candidate, so it is warned of and limited.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.ir import PatternError
from attnspec.compiler.plan import BitMask, Pass, Stencil
from attnspec.compiler.plan.intervals import Intervals, index_chunks, join_touching, spread_ranges
from attnspec.compiler.plan.passes import byte_range
from attnspec.compiler.planner.atoms import FEW_RUNS
from attnspec.compiler.planner.diagram import TooComplex
from attnspec.compiler.planner.query_values import split_by_query
from attnspec.compiler.planner.tables import table_entries
from attnspec.compiler.simplify.bounds import Range, verdict, widen
from attnspec.compiler.simplify.evaluate import Pairs, evaluate

MAX_MASKED_PAIRS = 2**30  # in one plan, over all its heads
MAX_MASK_STEPS = 2**35  # those pairs, times the size of their condition

_QUIET_PAIRS = 2**24  # a larger bit mask gets a warning
_MAX_LISTED_PAIRS = 2**28  # in boxes whose pairs are tested one by one
_MAX_LISTED_RUNS = 128  # a query, of the pairs that pass
_MAX_BY_VALUE = 2**11  # passes that splits by the query's value may make
_MAX_UNDECIDED = 48  # stretches a query, on average, before bisection gives up
_TRIAL_QUERIES = 32
_QUERIES_AT_ONCE = 4096
_PAIRS_AT_ONCE = 2**18
_LISTED_AT_ONCE = 2**22

# For cutting the empty tiles out of a bit mask.
_TILE = 64  # queries, and keys
_MAX_STRETCHES = 32  # of tiles in a row; each takes a pass
_WORTHWHILE = 0.75  # the cut must leave at most this share of the pairs
_BYTES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Residue:
    """A condition still to be applied to the pairs of a pass."""

    candidates: Pass
    condition: ir.Condition
    batch: Batch
    links: Mapping[Any, Intervals]  # for each `Links` and `Random` in the condition
    is_by_position: bool = True  # the pass has no mask, and the keys of each interval are in that order

    @property
    def may_be_intervals(self) -> bool:
        """Whether a quick trial of bisection, on the last queries, gives intervals."""
        count = len(self.candidates.queries)
        last = np.arange(max(count - _TRIAL_QUERIES, 0), count)
        return self.condition == ir.TRUE or (self.is_by_position and self._bisect(last) is not None)

    def as_intervals(self) -> list[Pass] | None:
        """Returns the exact pass by bisection, or None if that would take many intervals or many steps."""
        if self.condition == ir.TRUE:
            return [self.candidates]
        count = len(self.candidates.queries)
        chunks = []
        for stop in range(count, 0, -_QUERIES_AT_ONCE):  # late queries see most, so they give up soonest
            runs = self._bisect(np.arange(max(stop - _QUERIES_AT_ONCE, 0), stop))
            if runs is None:
                return None
            chunks.append(runs)
        return _with_runs(self.candidates, np.concatenate(chunks[::-1], axis=1))

    def by_query_value(self, most: int) -> list[Residue] | None:
        """Splits it by its queries' values, which settles the condition or one term of its `and`.

        Returns a residue for each value, or None if there would be more than `most`.
        """
        terms = self.condition.terms if isinstance(self.condition, ir.And) else (self.condition,)
        for settled in dict.fromkeys([terms, *zip(terms)]) if self.candidates.mask is None else ():
            parts = split_by_query(self.candidates, ir.all_of(*settled), self.batch, most)
            if parts is not None:
                rest = ir.all_of(*(term for term in terms if term not in settled))
                return [replace(self, candidates=part, condition=rest) for part in parts]
        return None

    def without_bands(self) -> Iterator[Residue]:
        """Yields the same pairs in passes with plain intervals, as a bit mask needs them."""
        if self.candidates.mask is None:
            yield self
            return
        for part in self.candidates.without_bands():
            order = np.argsort(part.lo[0], kind="stable")  # so that neighbours share their keys
            lo, hi = (np.ascontiguousarray(ends[:, order]) for ends in (part.lo, part.hi))
            yield replace(self, candidates=replace(part, queries=part.queries[order], lo=lo, hi=hi))

    def pair_by_pair(self) -> list[Pass] | None:
        """Returns the exact pass by testing each candidate, in whatever order the keys are.

        Returns None if the candidates are too many, or if those that pass are too scattered.
        """
        counts = self.candidates.keys_per_query()
        if counts.sum() > _MAX_LISTED_PAIRS:
            return None
        by_position = np.argsort(self.candidates.keys)
        place = np.argsort(by_position)
        chunks = []
        for queries in index_chunks(counts, _LISTED_AT_ONCE):
            seen = [np.zeros(0, np.int64)]  # a pair is its query in the high half, and its key's new place
            for query, lo, hi in self.candidates.exact_intervals(queries):
                index, key = spread_ranges(lo, hi)
                seen.append(((query[index] << 32) + place[key])[self._holds(query[index], key)])
            pairs = np.sort(np.concatenate(seen))
            key = pairs & 0xFFFFFFFF
            runs = join_touching(pairs >> 32, key, key + 1)
            if np.bincount(runs[0] - queries[0]).max(initial=0) > _MAX_LISTED_RUNS:
                return None
            chunks.append(runs)
        plain = replace(self.candidates, keys=self.candidates.keys[by_position], mask=None)
        return _with_runs(plain, np.concatenate(chunks, axis=1))

    def as_bits(self) -> Iterator[Pass]:
        """Yields exact passes with bit masks. Each has just one interval for a query."""
        for all_lo, all_hi in zip(self.candidates.lo, self.candidates.hi, strict=True):
            query = np.flatnonzero(all_lo < all_hi)
            if not len(query):  # as after a split by the query's value
                continue
            lo, hi = all_lo[query], all_hi[query]
            first, last = byte_range(lo, hi)
            bits = np.concatenate([*self._bytes(query, lo, hi, first, last)])
            if bits.any():
                mask = BitMask.packed(first, last, bits)
                queries = self.candidates.queries[query]
                yield from _without_empty_tiles(
                    replace(self.candidates, queries=queries, lo=lo[None], hi=hi[None], mask=mask)
                )

    def _bytes(self, query: Ints, lo: Ints, hi: Ints, first: Ints, last: Ints) -> Iterator[NDArray[np.uint8]]:
        """Yields each query's bytes from `first` up to `last`, evaluated a rectangle at a time.

        The queries are halved while their rectangle is large, or lies mostly outside their intervals.
        """
        start, stop = first.min(), last.max()
        area = 8 * (stop - start) * len(query)
        if len(query) > 1 and area > max(min(_PAIRS_AT_ONCE, 16 * (last - first).sum()), 2**14):
            for half in (slice(len(query) // 2), slice(len(query) // 2, None)):
                yield from self._bytes(query[half], lo[half], hi[half], first[half], last[half])
            return
        key, byte = np.arange(8 * start, 8 * stop), np.arange(start, stop)
        holds = self._holds(query[:, None], np.minimum(key, len(self.candidates.keys) - 1))
        packed = np.packbits(holds & (lo[:, None] <= key) & (key < hi[:, None]), axis=1, bitorder="little")
        yield packed[(first[:, None] <= byte) & (byte < last[:, None])]

    def _holds(self, query: Ints, key: Ints) -> Bools:
        """Returns the condition's value on pairs of places, which broadcast."""
        at = self.candidates.queries[query], self.candidates.keys[key]
        queries, keys, tables = self.batch.queries, self.batch.keys, self.batch.tables
        pairs = Pairs(queries, keys, *at, tables, lambda node: self.links[node].contains(*at))
        return np.broadcast_to(evaluate(self.condition, pairs), np.broadcast_shapes(query.shape, key.shape))

    def _bisect(self, queries: Ints) -> Ints | None:
        """Returns (query, lo, hi) for each run of keys on which the condition holds, in order, or None."""
        starts, ends = self.candidates.lo[:, queries], self.candidates.hi[:, queries]
        # Stretches of keys, as rows of (query, lo, hi). Each round accepts, drops or halves every one.
        undecided = np.stack([np.broadcast_to(queries, starts.shape), starts, ends])[:, starts < ends]
        allowed = undecided.shape[1] + _MAX_UNDECIDED * len(queries)
        accepted, steps = [], 0
        while undecided.size:
            steps += undecided.shape[1]
            if undecided.shape[1] > allowed or steps > 16 * allowed:
                return None
            is_pair = undecided[2] - undecided[1] == 1
            pairs, longer = undecided[:, is_pair], undecided[:, ~is_pair]
            accepted.append(pairs[:, self._holds(pairs[0], pairs[1])])
            answers = verdict(self.condition, self._ranges(*longer))
            surely, maybe = (np.broadcast_to(answer, longer.shape[1]) for answer in answers)
            accepted.append(longer[:, surely])
            query, lo, hi = longer[:, maybe & ~surely]
            undecided = np.concatenate([(query, lo, (lo + hi) // 2), (query, (lo + hi) // 2, hi)], axis=1)
        runs = np.concatenate(accepted, axis=1)
        runs = np.stack(join_touching(*runs[:, np.argsort((runs[0] << 32) + runs[1])]))
        most = np.bincount(runs[0] - queries[0]).max(initial=0)
        return runs if most <= max(FEW_RUNS, len(self.candidates.lo)) else None

    def _ranges(self, query: Ints, lo: Ints, hi: Ints) -> dict[ir.Expr, Range]:
        """Returns what interval arithmetic knows of the variables on each stretch of keys."""
        queries, keys = self.batch.queries, self.batch.keys
        token = self.candidates.queries[query]
        first, last = (keys.position[self.candidates.keys[end]].astype(float) for end in (lo, hi - 1))
        ranges: dict[ir.Expr, Range] = {ir.KEY: (first, last)}
        ranges[ir.QUERY] = (queries.position[token].astype(float),) * 2
        ranges[ir.LENGTH] = (queries.length[token].astype(float),) * 2
        pairs = Pairs(queries, keys, token, None, self.batch.tables)
        for node in self._of_queries:
            value = evaluate(node, pairs)
            ranges[node] = widen(value, value)
        return ranges

    @cached_property
    def _of_queries(self) -> set[ir.Expr]:
        """The condition's reads of inputs that the query alone settles, and its `b`."""
        reads: set[ir.Expr] = set()
        for node in ir.walk(self.condition):
            match node:
                case ir.Lookup() | ir.Element() | ir.Var("b") if "j" not in ir.axes(node):
                    reads.add(node)
        return reads


def _with_runs(candidates: Pass, runs: Ints) -> list[Pass]:
    """Returns the pass with the runs (query, lo, hi) for its intervals, or no pass if there are none."""
    kept, query = np.unique(runs[0], return_inverse=True)
    intervals = Intervals.collect(len(kept), query, runs[1], runs[2])
    queries = candidates.queries[kept]
    return [replace(candidates, queries=queries, lo=intervals.lo, hi=intervals.hi)] if len(kept) else []


class MaskLimit:
    """Counts the pairs that one plan's bit masks are to cover, and refuses too many before any is made.

    Pairs do not count where the caller's own tables are as large, as with a full mask.
    """

    def __init__(self, queries: int) -> None:
        self.queries = queries  # of all the heads that differ
        self.pairs = 0
        self.steps = 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forgets what was counted in the block, if that raises."""
        before = self.pairs, self.steps
        try:
            yield
        except TooComplex:
            self.pairs, self.steps = before
            raise

    def add(self, residue: Residue) -> None:
        """Counts a residue's candidates. Raises PatternError past a limit."""
        pairs = max(residue.candidates.pairs - table_entries(residue.condition, residue.batch), 0)
        self.pairs += pairs
        self.steps += pairs * sum(1 for _ in ir.walk(residue.condition))
        if self.pairs <= MAX_MASKED_PAIRS and self.steps <= MAX_MASK_STEPS:
            return
        limit = min(MAX_MASKED_PAIRS, MAX_MASK_STEPS * self.pairs // self.steps)
        # A power of two with some room to spare, since a range adds to the condition's size.
        keys = 1 << max((3 * limit // (4 * self.queries)).bit_length() - 1, 0)
        advice = f"Narrow it with a range, as in `local({keys}) & where(…)`"
        if not residue.is_by_position:
            advice = f"Make the box around it smaller: it may hold {keys:,} keys for each query"
        raise PatternError(
            f"this pattern needs a bit mask over at least {self.pairs:,} pairs, counted over all heads that "
            f"differ, and the limit for a condition of its size is {limit:,}: it is unstructured, or joins "
            f"too many strides and filters. {advice}"
        )

    def warn(self) -> None:
        if self.pairs > _QUIET_PAIRS:
            message = f"this pattern needs a bit mask over {self.pairs:,} pairs: see `attnspec explain`"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def resolve(residues: Iterable[Residue], limit: MaskLimit) -> Callable[[], list[Pass]]:
    """Returns a function that gives the exact passes. It is left only the bit masks to make."""
    passes: list[Pass] = []
    promising: list[Residue] = []
    masked: list[Residue] = []

    def mask(residue: Residue) -> None:
        if isinstance(residue.candidates.mask, Stencil):
            raise TooComplex  # the box around the window comes next
        limit.add(residue)
        masked.append(residue)

    spare_passes = _MAX_BY_VALUE
    for residue in residues:
        if residue.may_be_intervals:
            promising.append(residue)
        elif (by_value := residue.by_query_value(spare_passes)) is not None:
            spare_passes -= len(by_value)
            for part in by_value:
                if part.condition == ir.TRUE:
                    passes.append(part.candidates)
                else:
                    mask(part)
        elif not residue.is_by_position and (exact := residue.pair_by_pair()) is not None:
            passes += exact
        else:
            mask(residue)
    for residue in promising:  # last, so that a refusal comes before this slow work
        exact = residue.as_intervals()
        if exact is None:
            mask(residue)
        else:
            passes += exact
    return lambda: [
        *passes,
        *(part for boxed in masked for plain in boxed.without_bands() for part in plain.as_bits()),
    ]


def _without_empty_tiles(whole: Pass) -> Iterator[Pass]:
    """Yields a pass with a bit mask cut into passes that skip its empty tiles, if that saves enough.

    A row of tiles has a few stretches with any bit set. Pass `s` takes the `s`-th stretch of each row.
    """
    mask = whole.mask
    assert isinstance(mask, BitMask)
    count = len(whole.queries)
    rows = [_stretches(whole, mask, slice(first, first + _TILE)) for first in range(0, count, _TILE)]
    ends = np.zeros((max(map(len, rows)), 2, len(rows)), np.int64)
    for row, stretches in enumerate(rows):
        ends[: len(stretches), :, row] = stretches
    by_query = ends.repeat(_TILE, axis=2)[..., :count]
    all_lo, all_hi = np.clip(by_query, whole.lo[0], whole.hi[0]).swapaxes(0, 1)
    if (all_hi - all_lo).sum() > _WORTHWHILE * whole.masked_pairs:
        yield whole
        return
    for lo, hi in zip(all_lo, all_hi, strict=True):
        query = np.flatnonzero(lo < hi)
        first, last = byte_range(lo[query], hi[query])
        start = mask.offset[query] >> 3
        bits = [
            mask.bits[spread_ranges(start[some] + first[some], start[some] + last[some])[1]]
            for some in index_chunks(last - first, _BYTES_AT_ONCE)
        ]
        yield replace(
            whole,
            queries=whole.queries[query],
            lo=lo[None, query].astype(np.int32),
            hi=hi[None, query].astype(np.int32),
            mask=BitMask.packed(first, last, np.concatenate(bits)),
        )


def _stretches(whole: Pass, mask: BitMask, queries: slice) -> Ints:
    """Returns where those queries' runs of tiles start and end, (stretches, 2). The smallest gaps close."""
    query, byte = spread_ranges(*byte_range(whole.lo[0, queries], whole.hi[0, queries]))
    tiles = byte[mask.bits[(mask.offset[queries] >> 3)[query] + byte] != 0] * 8 // _TILE
    if not len(tiles):
        return np.zeros((0, 2), np.int64)
    tiles = np.flatnonzero(np.bincount(tiles - tiles.min())) + tiles.min()
    gaps = np.diff(tiles) - 1
    widest = np.argsort(-gaps, kind="stable")[: _MAX_STRETCHES - 1]
    cuts = np.sort(widest[gaps[widest] > 0])
    return np.stack([tiles[np.append(0, cuts + 1)], tiles[np.append(cuts, -1)] + 1], axis=1) * _TILE
