"""Cuts a pass into tiles, for kernels that hold a tile of one side and stream the other past it.

A pass (`passes.py`) gives each query a few intervals of an order of keys; a **place** is an index into such
an order. The **held** side is the queries, or the keys in the transpose, which dK and dV use. A pair of tiles
is **full** if every pair in it is seen, so that it needs no mask, and else an **edge** if any is. Causal
attention on 8 tokens in tiles of 2:

                 keys 0-1   2-3   4-5   6-7
    queries 0-1      edge
            2-3      full  edge
            4-5      full  full  edge
            6-7      full  full  full  edge

Neighbouring tiles of one kind are listed as a **run**, so a tiling is about as large as its edges. A tile is
visited once, however many intervals reach it. With bands, what a held tile sees in part is gathered into a
list, so that its edge tiles are filled. Intervals too scattered for tiles become `Lists` of pairs instead.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch, Bools, Ints, Tokens
from attnspec.compiler.plan import box_search
from attnspec.compiler.plan.intervals import Indices, join_touching, spread, spread_ranges
from attnspec.compiler.plan.passes import Bands, Pass, Stencil

_SHORT = 16  # a longer interval fills enough of a tile, even alone
_EDGES_AT_ONCE = 2**20
_EXTRA_TILES = 1.25  # what evenly spaced slots are worth, and tiles that line up with blocks


@dataclass(frozen=True, eq=False)
class Tiles:
    """An order cut into pieces, and each piece into tiles. Only a piece's first and last may be short."""

    size: int
    bounds: Ints  # tile `t` holds places `bounds[t]` to `bounds[t + 1]`
    piece: Ints  # of each tile
    step: int  # from one slot of a piece to the next; 0 if they are not evenly spaced

    def __len__(self) -> int:
        return len(self.piece)


class Runs(NamedTuple):
    """Held tile `tile` meets the streamed side's places `start` to `stop`. Sorted."""

    tile: Ints
    start: Ints
    stop: Ints
    interval: Ints  # the first that reaches the run
    intervals: Ints  # how many there are from it to the last

    @staticmethod
    def of_one_interval(tile: Ints, start: Ints, stop: Ints) -> Runs:
        return Runs(tile, start, stop, np.zeros_like(tile), np.ones_like(tile))

    def visits(self, size: int) -> Ints:
        """Returns how many tiles of that size each run holds."""
        return -((self.start - self.stop) // size)


class Chunks(NamedTuple):
    """A list of the streamed side's places. Its item `p` is place `first[p // size] + p % size`."""

    size: int
    first: Ints


@dataclass(frozen=True, eq=False)
class Tiling:
    """The tiles of a pass, and which of them meet."""

    held: Tiles
    streamed: Tiles
    full: Runs  # whole tiles of the streamed side, with every pair seen
    edge: Runs  # the rest of the tiles that hold a pair
    # With bands, each held tile has one edge run, and it is a stretch of this list.
    chunks: Chunks | None = None

    @property
    def visits(self) -> int:
        """The number of pairs of tiles that a kernel multiplies."""
        return sum(int(runs.visits(self.streamed.size).sum()) for runs in (self.full, self.edge))


@dataclass(frozen=True, eq=False)
class Lists:
    """Pairs as a list for each token of the held side: `held[r]` meets `streamed[lo[r] : hi[r]]`."""

    held: Indices  # into the batch's tokens; by batch row, then the longest lists first
    streamed: Indices
    lo: Ints
    hi: Ints


def tile_pass(
    part: Pass, batch: Batch, held_size: int, streamed_size: int, transpose: bool = False
) -> Tiling:
    """Returns tiles that cover the pass's pairs. No tile holds two documents, and no run two pieces."""
    sides = (batch.queries, part.queries), (batch.keys, part.keys)
    (held_tokens, held_order), (streamed_tokens, streamed_order) = sides[::-1] if transpose else sides
    if isinstance(part.mask, Bands):
        held = cut(held_size, held_tokens.document[held_order])
        streamed = cut(streamed_size, streamed_tokens.document[streamed_order])
        return _tile_bands(part, batch, held, streamed, transpose)
    held = _cut_evenly(held_size, held_tokens, held_order)

    def against(streamed: Tiles) -> _Cells:
        return _transposed(_cells(part, streamed, held), held) if transpose else _cells(part, held, streamed)

    streamed = _cut_evenly(streamed_size, streamed_tokens, streamed_order)
    cells = against(streamed)
    if (streamed.piece[cells.start] != streamed.piece[cells.stop - 1]).any():  # a run spans two pieces
        streamed = cut(streamed_size, streamed_tokens.document[streamed_order])
        cells = against(streamed)

    # A short tile is an edge, and a run of its own unless it is the last of an edge run. So of each run,
    # the places from `lead` to `tail` are full, and those before and after are edges.
    start, second, stop = (streamed.bounds[at] for at in (cells.start, cells.start + 1, cells.stop))
    lead = np.where(second - start < streamed_size, second, start)
    is_full, first, last = np.unravel_index(cells.kind - 1, _kinds(part))
    tail = np.where(is_full, stop - (stop - lead) % streamed_size, lead)

    def runs(starts: list[Ints], stops: list[Ints]) -> Runs:
        start = np.stack(starts, axis=1)
        stop = np.stack(stops, axis=1)
        kept = np.nonzero(start < stop)
        cell = kept[0]
        order = np.argsort(cells.tile[cell], kind="stable")
        columns = cells.tile[cell], start[kept], stop[kept], first[cell], (last - first + 1)[cell]
        return Runs(*(column[order] for column in columns))

    return Tiling(held, streamed, runs([lead], [tail]), runs([start, tail], [lead, stop]))


def cut(size: int, group: Ints) -> Tiles:
    """Returns tiles over an order whose tokens are in these groups, such as documents. None holds two."""
    return _tiles(size, group[1:] != group[:-1])


def scattered(part: Pass) -> Bools:
    """Returns which intervals would leave tiles all but empty: short, and mostly apart from the next's."""
    lo, hi = part.lo, part.hi
    short = (lo < hi) & (hi - lo <= _SHORT) & (part.mask is None)
    apart = short[:, :-1] & ((lo[:, 1:] >= hi[:, :-1]) | (hi[:, 1:] <= lo[:, :-1]))
    return short & (2 * apart.sum(axis=1) > short.sum(axis=1))[:, None]


def without(part: Pass, dropped: Bools) -> Pass | None:
    """Returns the pass less some intervals, with the rest moved up so that those of one kind line up.

    Unlike a planned pass, it may have queries that see nothing.
    """
    kept = (part.lo < part.hi) & ~dropped
    if not kept.any():
        return None
    interval, query = np.nonzero(kept)
    rank = kept.cumsum(axis=0, dtype=np.int32)[interval, query] - 1
    lo, hi = np.full((2, rank.max() + 1, len(part.queries)), len(part.keys), np.int32)
    lo[rank, query], hi[rank, query] = part.lo[kept], part.hi[kept]
    return replace(part, lo=lo, hi=hi)


def list_pairs(part: Pass, batch: Batch, chosen: Bools, transpose: bool = False) -> Lists:
    """Returns the pairs of the chosen intervals, one by one. The pass has no mask."""
    query, interval = np.nonzero(chosen.T)
    source, key = spread_ranges(part.lo[interval, query], part.hi[interval, query])
    held = part.queries[query[source]]
    streamed = part.keys[key]
    if transpose:
        order = np.argsort(streamed, kind="stable")
        held, streamed = streamed[order], held[order]
    starts = np.flatnonzero(np.diff(held, prepend=-1))
    stops = np.append(starts[1:], len(held))
    row = (batch.keys if transpose else batch.queries).row[held[starts]]
    order = np.lexsort((starts - stops, row))
    return Lists(held[starts[order]], streamed, starts[order], stops[order])


def _tile_bands(part: Pass, batch: Batch, held: Tiles, streamed: Tiles, transpose: bool) -> Tiling:
    full, chunks, size = box_search.search(part, batch, held.bounds[:-1], streamed.size, transpose)
    # Each held tile's first and last chunk.
    first = np.flatnonzero(np.diff(chunks.tile, prepend=-1))
    last = np.flatnonzero(np.diff(chunks.tile, append=-1))
    edge = chunks.tile[first], first * size, last * size + chunks.stop[last] - chunks.start[last]
    runs = Runs.of_one_interval(*full), Runs.of_one_interval(*edge)
    return Tiling(held, streamed, *runs, Chunks(size, chunks.start))


class _Cells(NamedTuple):
    """Runs of one kind: tile `tile` meets the other side's tiles from `start` up to `stop`."""

    tile: Ints
    start: Ints
    stop: Ints
    kind: Ints  # 1 + an index into `_kinds`


def _kinds(part: Pass) -> tuple[int, int, int]:
    """Returns the shape of all kinds: full or not, by the first interval that reaches a run, by the last."""
    return 2, len(part.lo), len(part.lo)


def _cut_evenly(size: int, tokens: Tokens, order: Indices) -> Tiles:
    """Returns tiles that keep documents apart, with evenly spaced slots if that takes few more of them.

    A kernel then computes a tile's addresses, and need not gather them.
    """
    document = tokens.document[order]
    breaks = document[1:] != document[:-1]
    plain = _tiles(size, breaks)
    gaps = np.diff(tokens.slot[order])
    middle = len(gaps) // 2
    step = max(1, int(np.partition(gaps, middle)[middle])) if len(gaps) else 1  # the median gap
    breaks |= gaps != step
    # A pattern's blocks start at round positions, even in an order that leaves out the first few tokens.
    past_round = tokens.position[order[np.append(True, breaks)]] % size if step == 1 else 0
    for missing in past_round, 0:
        even = _tiles(size, breaks, step, missing)
        if len(even) <= _EXTRA_TILES * len(plain):
            return even
    return plain


def _tiles(size: int, breaks: Bools, step: int = 0, missing: Ints | int = 0) -> Tiles:
    """Returns the tiles of an order in which a piece ends at each break. Its first is short by `missing`."""
    starts = np.append(0, np.flatnonzero(breaks) + 1)
    stops = np.append(starts[1:], len(breaks) + 1)
    piece, rank = spread(-((starts - missing - stops) // size))
    bounds = np.maximum((starts - missing)[piece] + rank * size, starts[piece])
    return Tiles(size, np.append(bounds, stops[-1]), piece, step)


def _cells(part: Pass, queries: Tiles, keys: Tiles) -> _Cells:
    """Returns the runs of key tiles that each query tile meets, in time linear in the queries."""
    if isinstance(part.mask, Stencil):
        return _stencil_cells(part, queries, keys)
    # A place becomes twice its tile, plus one unless it starts the tile. That rounds either way by a shift.
    halves = np.append(np.repeat(2 * np.arange(len(keys), dtype=np.int32) + 1, np.diff(keys.bounds)), 0)
    halves[keys.bounds] = 2 * np.arange(len(keys) + 1)
    lo, hi = halves[part.lo], halves[part.hi]
    hi[part.lo >= part.hi] = 0

    # Neighbouring queries mostly reach the same tiles, so one stands for them all.
    differs = np.ones(lo.shape, bool)
    differs[:, 1:] = (lo[:, 1:] != lo[:, :-1]) | (hi[:, 1:] != hi[:, :-1])
    differs[:, queries.bounds[:-1]] = True
    at = np.flatnonzero(differs)
    alike = np.diff(at, append=lo.size)
    filled = hi.ravel()[at] > 0
    at, alike = at[filled], alike[filled]
    lo, hi = lo.ravel()[at], hi.ravel()[at]
    interval, query = np.divmod(at, len(part.queries))

    # One number line holds a stretch of `width` key tiles for each interval and each query tile.
    width = len(keys) + 1
    line = (interval * len(queries) + np.searchsorted(queries.bounds, query, "right") - 1) * width
    first_whole = (lo + 1) >> 1
    # The low half of the sum counts the queries that reach a tile; the high half those that cover it.
    start, stop, total = _sum_ranges(
        np.concatenate([line + (lo >> 1), line + first_whole]),
        np.concatenate([line + ((hi + 1) >> 1), line + np.maximum(hi >> 1, first_whole)]),
        np.concatenate([alike, alike << 32]),
    )

    # The intervals' ranges are laid over one another, and cut wherever one of them ends.
    interval, start = np.divmod(start, len(queries) * width)
    stop -= interval * len(queries) * width
    edges = np.unique(np.concatenate([start, stop]))
    source, piece = spread_ranges(np.searchsorted(edges, start), np.searchsorted(edges, stop))
    first, last = np.full(len(edges), len(part.lo)), np.full(len(edges), -1)
    np.minimum.at(first, piece, interval[source])
    np.maximum.at(last, piece, interval[source])
    at = np.flatnonzero(last >= 0)
    # A tile is full if all the queries of its query tile cover it.
    covered = np.bincount(piece, total[source] >> 32)[at] == np.diff(queries.bounds)[edges[at] // width]
    kind = 1 + np.ravel_multi_index((covered & (part.mask is None), first[at], last[at]), _kinds(part))
    start, stop, kind = _sum_ranges(edges[at], edges[at + 1], kind)
    tile = start // width
    return _Cells(tile, start - tile * width, stop - tile * width, kind)


def reached_keys(part: Pass, starts: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns (group, lo, hi): ranges of keys that hold all that each group of queries sees in a stencil.

    Groups start at those places. The ranges are sorted and apart, and tight if the pass is `in_number_order`.
    """
    stencil = part.mask
    assert isinstance(stencil, Stencil)
    first, last = (way.reduceat(stencil.offset, starts) for way in (np.maximum, np.minimum))
    least = np.minimum.reduceat(part.lo[0], starts)
    most = np.maximum.reduceat(part.hi[0], starts)
    # No key is left out between runs that are nearer than a group's first and last queries.
    is_gap = stencil.edges[2::2] - stencil.edges[1:-1:2] > np.median(first - last)
    edges = stencil.edges[np.concatenate([[True], is_gap.repeat(2), [True]])]
    ranges = []
    for group in np.array_split(np.arange(len(starts)), len(starts) * len(edges) // _EDGES_AT_ONCE + 1):
        lo, hi = (
            stencil.below.take(ends - offset[group, None], mode="clip").clip(
                least[group, None], most[group, None]
            )
            for ends, offset in ((edges[::2], first), (edges[1::2], last))
        )
        lo[:, 1:] = np.maximum(lo[:, 1:], hi[:, :-1])
        owner, run = np.nonzero(lo < hi)
        ranges.append(np.stack(join_touching(group[owner], lo[owner, run], hi[owner, run])))
    group, lo, hi = np.concatenate(ranges, axis=1)
    return group, lo, hi


def _stencil_cells(part: Pass, queries: Tiles, keys: Tiles) -> _Cells:
    """Returns what `_cells` does, for a pass with a stencil. All its tiles are edges."""
    tile, lo, hi = reached_keys(part, queries.bounds[:-1])
    start = np.searchsorted(keys.bounds, lo, "right") - 1
    stop = np.searchsorted(keys.bounds, hi)
    start[1:] = np.maximum(start[1:], stop[:-1] * (tile[1:] == tile[:-1]))  # a tile counts once
    tile, start, stop = join_touching(*(column[start < stop] for column in (tile, start, stop)))
    return _Cells(tile, start, stop, np.ones_like(tile))


def _transposed(cells: _Cells, keys: Tiles) -> _Cells:
    """Returns the runs of query tiles that each key tile meets, from those of the other direction.

    A key tile's runs start and stop where one query tile's runs differ from those of the one before.
    """
    width = len(keys) + 1
    line = cells.tile * width
    start, stop, change = _sum_ranges(
        np.concatenate([line + cells.start, line + width + cells.start]),
        np.concatenate([line + cells.stop, line + width + cells.stop]),
        np.concatenate([cells.kind, -cells.kind]),
    )
    source, point = spread_ranges(start, stop)
    line, column = np.divmod(point, width)
    order = np.argsort(column, kind="stable")
    line, column, kind = line[order], column[order], np.cumsum(change[source[order]])
    at = np.flatnonzero(kind)
    return _Cells(column[at], line[at], line[at + 1], kind[at])


def _sum_ranges(start: Ints, stop: Ints, weight: Ints) -> tuple[Ints, Ints, Ints]:
    """Adds up weighted ranges. Returns the longest ranges over which the sum has one value that is not 0.

    >>> [column.tolist() for column in _sum_ranges(np.array([0, 2]), np.array([4, 6]), np.array([1, 1]))]
    [[0, 2, 4], [2, 4, 6], [1, 2, 1]]
    """
    at = np.concatenate([start, stop])
    order = np.argsort(at, kind="stable")
    at, total = at[order], np.cumsum(np.concatenate([weight, -weight])[order])
    settled = np.append(at[1:] != at[:-1], True)
    at, total = at[settled], total[settled]
    changed = np.diff(total, prepend=0) != 0
    at, total = at[changed], total[changed]
    kept = np.flatnonzero(total)
    return at[kept], at[kept + 1], total[kept]
