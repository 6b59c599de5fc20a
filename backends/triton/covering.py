"""Chooses the cheapest way to cover a pass's pairs: tiles of some shape, lists of single pairs, or both.

A **pass** (`compiler/plan/passes.py`) is a part of a pattern in which each query sees a few intervals of
keys. Tiles run on tensor cores, but also compute pairs that are not seen. Lists waste nothing, but each pair
costs far more. `compiler/plan/tiling.py` makes both, and this file weighs them by `tuning.py`'s costs.
`schedule.py` turns the covers into a kernel's tables.

A program keeps a tile of the **held** side, and the other is **streamed** past it, one **visit** for each
tile. Queries are held, or with `transpose` keys are, for dK and dV. A **run** is a stretch of streamed tiles,
which are **full**, with every pair seen, or else **edges**.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from attnspec.backends.triton.tuning import Shape, Tuning
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan import Bands, BitMask, Indices, Pass, Stencil
from attnspec.compiler.plan.box_search import whole_bands
from attnspec.compiler.plan.tiling import (
    Chunks,
    Runs,
    Tiles,
    Tiling,
    cut,
    list_pairs,
    scattered,
    tile_pass,
    without,
)

MAX_INTERVALS = 2**23  # that a stencil is written out as


class Walk(IntEnum):
    """How a program finds the streamed side's tokens."""

    STRIDED = 0  # a tile at a time, at evenly spaced slots
    GATHERED = 1  # a tile at a time, at slots from a table
    LISTED = 2  # each held token steps through a list of its own


@dataclass(frozen=True, eq=False)
class Cover:
    """Some of a pass's pairs, ready for a kernel."""

    heads: tuple[int, ...]
    shape: Shape
    walk: Walk
    held: Indices  # into the batch's tokens
    streamed: Indices
    tiles: Tiles  # of `held`
    step: int  # between the slots of `streamed`, if they are strided
    full: Runs
    edge: Runs
    lo: Indices | Ints  # (intervals, queries); for lists, (1, held tokens)
    hi: Indices | Ints
    mask: Bands | Stencil | BitMask | None = None  # bands replace `lo` and `hi`
    chunks: Chunks | None = None  # with bands, what the edge runs are stretches of

    @property
    def computed(self) -> int:
        """The number of pairs that a kernel works on for each head, seen or not."""
        visits = sum(int(runs.visits(self.shape.streamed).sum()) for runs in (self.full, self.edge))
        return visits * self.shape.held * self.shape.streamed


def cover(part: Pass, batch: Batch, tuning: Tuning, copies: int, transpose: bool) -> Iterator[Cover]:
    """Yields up to two covers, tiles and lists, that hold each of the pass's pairs once.

    `copies` batch rows will run each.
    """
    if isinstance(part.mask, Stencil):
        # Intervals can be listed, and are the cheaper to test on a tile. But each query has its own.
        fits = part.mask.runs * len(part.queries) <= MAX_INTERVALS
        part = part.in_number_order().without_stencil() if fits else part.in_number_order()
    listed = scattered(part)  # which of each query's intervals go into lists
    rest = without(part, listed) if listed.any() else part
    if rest:
        tiled, worth_it = _tiled(rest, batch, tuning, copies, transpose)
        if worth_it:
            yield tiled
        else:
            listed = part.lo < part.hi
    if listed.any():
        yield _listed(part, batch, listed, tuning.lists, transpose)


def _tiled(part: Pass, batch: Batch, tuning: Tuning, copies: int, transpose: bool) -> tuple[Cover, bool]:
    """Returns the cheapest cover by tiles, and whether it is to be used rather than lists."""
    pairs = part.masked_pairs or part.pairs
    tried: list[tuple[int, Shape, Tiling]] = []  # each with its cost
    is_simple = len(part.lo) == 1 and not isinstance(part.mask, BitMask | Stencil)
    shapes = tuning.shapes
    if tuning.widest and is_simple:
        shapes = (tuning.widest, *shapes[1:])
    for shape in shapes:
        if any(cost * shape.held * shape.streamed <= pairs * shape.cost for cost, _, _ in tried):
            break  # it would lose even if it wasted nothing
        tiling = tile_pass(part, batch, shape.held, shape.streamed, transpose)
        visits = tiling.visits
        tried.append((visits * shape.cost, shape, tiling))
        # A pass that the machine finishes in one go is not worth compiling another kernel for.
        small = visits * len(part.heads) * copies <= tuning.workers
        if small:
            break
    cost, shape, tiling = min(tried, key=lambda attempt: attempt[0])
    held, streamed = (part.keys, part.queries) if transpose else (part.queries, part.keys)
    step = tiling.streamed.step
    walk = Walk.STRIDED if step else Walk.GATHERED
    mask = whole_bands(part, batch) if isinstance(part.mask, Bands) else part.mask
    best = Cover(
        heads=part.heads,
        shape=shape,
        walk=walk,
        held=held,
        streamed=streamed,
        tiles=tiling.held,
        step=step,
        full=tiling.full,
        edge=tiling.edge,
        lo=part.lo,
        hi=part.hi,
        mask=mask,
        chunks=tiling.chunks,
    )
    needs_tiles = part.mask is not None  # lists take no mask
    return best, small or needs_tiles or cost <= 2 * pairs * tuning.listed_pair_cost


def _listed(part: Pass, batch: Batch, chosen: Bools, shape: Shape, transpose: bool) -> Cover:
    """Returns the cover that lists the pairs of the chosen intervals, with one list for each held token."""
    lists = list_pairs(part, batch, chosen, transpose)
    held_tokens = batch.keys if transpose else batch.queries
    tiles = cut(shape.held, held_tokens.row[lists.held])
    # A tile takes as many visits as its longest list has pairs, and that list is its first.
    longest = (lists.hi - lists.lo)[tiles.bounds[:-1]]
    return Cover(
        heads=part.heads,
        shape=shape,
        walk=Walk.LISTED,
        held=lists.held,
        streamed=lists.streamed,
        tiles=tiles,
        step=0,
        full=Runs(*np.zeros((5, 0), np.int64)),  # none
        edge=Runs.of_one_interval(np.arange(len(tiles)), np.zeros_like(longest), longest),
        lo=lists.lo[None],
        hi=lists.hi[None],
    )
