"""Cuts a pass down to a window (`windows.py`), which gives passes with a `Stencil` or with few intervals.

A stencil needs the keys' numbers to rise within each query's interval. So the keys are cut into
**stretches** in which they do, such as documents, and each stretch's numbers are lifted above the last's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Indices, Pass, Stencil
from attnspec.compiler.plan.intervals import Intervals, shared_ranks
from attnspec.compiler.planner.atoms import FEW_RUNS, LEAST_FILLED, Window
from attnspec.compiler.planner.diagram import TooComplex
from attnspec.compiler.planner.kd_order import kd_order

# Each stretch in a query's interval takes a pass. There may be more of them if they are long, as frames are.
_FEW_STRETCHES = 3
_MAX_STRETCHES = 64
_LONG_STRETCH = 128
_MAX_NUMBER = 2**24  # a stencil has a table with an entry for each

# Runs that lie this near each other are a cluster, which is worth tiles if it fills enough of them.
_NEAR = 16
_TILE = 32


def within_window(candidates: Pass, window: Window, batch: Batch) -> Iterator[Pass]:
    """Yields passes with just those pairs of a pass without a mask that the window has.

    Raises TooComplex if the keys cannot be put in the order of their numbers.
    """
    candidates, stretch = _in_stretches(candidates, window, batch)
    number = window.key[candidates.keys]
    lifted = np.append(0, np.cumsum(np.where(np.diff(stretch), 1, np.diff(number))))
    if lifted[-1] > _MAX_NUMBER:
        raise TooComplex
    starts = np.append(np.flatnonzero(np.diff(stretch, prepend=-1)), len(stretch))
    lift = (lifted - number)[starts[:-1]]

    for all_lo, all_hi in zip(candidates.lo, candidates.hi, strict=True):
        query = np.flatnonzero(all_lo < all_hi)
        if len(query) and not window.is_flat:
            query = query[_tile_order(candidates.queries[query], stretch[all_lo[query]], window, batch)]
        at = stretch[all_lo[query]]  # each query's first stretch, then its second, and so on
        while len(query):
            lo = np.maximum(all_lo[query], starts[at])
            hi = np.minimum(all_hi[query], starts[at + 1])
            tokens = candidates.queries[query]
            offset = -(window.query[tokens] + lift[at])
            edges = _cut(window.edges, (offset + lifted[lo]).min(), (offset + lifted[hi - 1]).max() + 1)
            one_interval = replace(candidates, queries=tokens, lo=lo[None], hi=hi[None])
            for some_edges in _clustered(edges) if window.is_flat else [edges]:
                if len(some_edges):
                    yield from _passes(one_interval, Stencil.of(offset, lifted, some_edges), window)
            goes_on = hi < all_hi[query]
            query, at = query[goes_on], at[goes_on] + 1


def _in_stretches(candidates: Pass, window: Window, batch: Batch) -> tuple[Pass, Ints]:
    """Returns the pass, with its keys sorted by number if that is needed, and each key's stretch."""
    lo, hi = (ends[candidates.lo < candidates.hi] for ends in (candidates.lo, candidates.hi))
    tried = []
    for keys in _key_orders(candidates, window, batch):
        number = window.key[keys]
        stretch = np.append(0, np.cumsum(number[1:] < number[:-1]))
        most = int((stretch[hi - 1] - stretch[lo]).max()) + 1
        tried.append((most, keys, stretch))
        if most == 1:
            break
    most, keys, stretch = min(tried, key=lambda attempt: attempt[0])
    if most > min(max((hi - lo).max() // _LONG_STRETCH, _FEW_STRETCHES), _MAX_STRETCHES):
        raise TooComplex
    return replace(candidates, keys=keys), stretch


def _key_orders(candidates: Pass, window: Window, batch: Batch) -> Iterator[Indices]:
    """Yields the keys as they are, and then sorted by number between the ends of intervals and documents."""
    keys = candidates.keys
    yield keys
    is_end = np.zeros(len(keys) + 1, bool)
    is_end[1:-1] = np.diff(batch.keys.document[keys])
    is_end[candidates.lo] = is_end[candidates.hi] = True
    yield keys[np.argsort((np.cumsum(is_end[:-1]) << 32) + window.key[keys], kind="stable")]


def _tile_order(queries: Indices, stretch: Ints, window: Window, batch: Batch) -> Ints:
    """Returns an order in which the queries of a tile lie close, and their keys start in one stretch."""
    document = batch.queries.document[queries]
    classes, _, _ = shared_ranks((document << 32) + stretch, stretch[:0])
    widths = np.broadcast_to(window.run_lengths[:, None], (len(window.points), len(queries)))
    return kd_order(window.points[:, queries], widths, classes, document)


def _cut(edges: Ints, start: int, stop: int) -> Ints:
    """Returns the edges of what the runs have from `start` up to `stop`."""
    runs = edges.clip(start, stop).reshape(-1, 2)
    return runs[runs[:, 0] < runs[:, 1]].ravel()


def _clustered(edges: Ints) -> list[Ints]:
    """Returns the runs that would fill tiles, and the scattered ones, which kernels take singly."""
    runs = edges.reshape(-1, 2)
    if len(runs) <= 1:
        return [edges]
    opens = np.append(True, runs[1:, 0] - runs[:-1, 1] > _NEAR)
    cluster = np.cumsum(opens) - 1
    span = runs[np.roll(opens, -1), 1] - runs[opens, 0]
    fills_tiles = np.bincount(cluster, runs[:, 1] - runs[:, 0]) >= LEAST_FILLED * (span + _TILE)
    return [runs[fills_tiles[cluster]].ravel(), runs[~fills_tiles[cluster]].ravel()]


def _passes(candidates: Pass, stencil: Stencil, window: Window) -> Iterator[Pass]:
    """Yields the pass with that stencil, or with intervals in its place, unless it has no pair."""
    everyone = np.arange(len(candidates.queries))
    lo, hi = stencil.places(everyone, stencil.edges[[0, -1]]).clip(candidates.lo, candidates.hi)
    query = np.flatnonzero(lo < hi)
    if not len(query):
        return
    ends = Intervals.between(lo[query], hi[query])
    mask = replace(stencil, offset=stencil.offset[query])
    part = replace(candidates, queries=candidates.queries[query], lo=ends.lo, hi=ends.hi, mask=mask)
    if window.is_flat:
        part = part.in_number_order()
        part = part.without_stencil() if stencil.runs <= FEW_RUNS else part
    if len(part.queries) and part.holds_a_pair():
        yield part
