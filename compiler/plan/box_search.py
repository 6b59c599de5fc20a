"""The tokens that each tile of a pass with bands meets, found in a tree of bounding boxes.

A node of the tree is an aligned stretch of the streamed side's order. The search leaves a node as soon as a
tile misses all of it or sees all of it, so its work follows the edges of the boxes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan.bands import Bands
from attnspec.compiler.plan.intervals import Indices, join_touching, spread_ranges
from attnspec.compiler.plan.passes import Pass

_CHUNKS_PER_TOKEN = 24  # held; edges are cut as finely as this many chunks allow


class Stretches(NamedTuple):
    """Held tile `tile` meets the streamed side's places `start` to `stop`. Sorted."""

    tile: Ints
    start: Ints
    stop: Ints

    def joined(self) -> Stretches:
        return Stretches(*join_touching(*self))


class Found(NamedTuple):
    full: Stretches  # of whole streamed tiles, with every pair seen
    chunks: Stretches  # the rest that may hold a pair; only a document's last is short of `chunk_size`
    chunk_size: int  # divides a streamed tile


def whole_bands(part: Pass, batch: Batch) -> Bands:
    """Bands that alone tell which pairs of one document are seen: the intervals become a dimension."""
    bands, (lo,), (hi,) = part.mask, part.lo, part.hi
    assert isinstance(bands, Bands)
    edges = np.unique(np.concatenate([lo, hi]))
    document = batch.keys.document[part.keys]
    inner = edges[(edges > 0) & (edges < len(document))]
    if (document[inner] != document[inner - 1]).all():
        return bands
    value, first = (np.searchsorted(edges, places, "right") for places in (np.arange(len(document)), lo))
    pairs = (value, bands.value), (first, bands.lo), (first + 1, bands.hi)
    return Bands(*(np.vstack(pair, dtype=np.int32) for pair in pairs))


def search(part: Pass, batch: Batch, held_starts: Ints, streamed_size: int, transpose: bool = False) -> Found:
    """The held tiles start at those places, and keep documents apart. They hold keys if `transpose`."""
    bands = whole_bands(part, batch)
    queries = _Extents(bands.lo, bands.hi, bands.lo, bands.hi), batch.queries.document[part.queries]
    keys = _Extents(bands.value, bands.value + 1), batch.keys.document[part.keys]
    (held, held_document), (streamed, document) = (keys, queries) if transpose else (queries, keys)
    held = held.merged(held_starts)
    *levels, level = _tree(streamed, document, streamed_size)

    roots, wanted = document[level.bounds[:-1]], held_document[held_starts]
    tile = np.flatnonzero(np.isin(wanted, roots))
    node = np.searchsorted(roots, wanted[tile])
    full = []
    while True:
        near = _overlap(held, tile, level.extents, node)
        tile, node = tile[near], node[near]
        if level.size >= streamed_size:
            sides = (held, tile), (level.extents, node)
            whole = _covers(*sides[transpose], *sides[not transpose])
            whole &= (np.diff(level.bounds) % streamed_size == 0)[node]
            full.append(level.stretches(tile[whole], node[whole]))
            tile, node = tile[~whole], node[~whole]
        crowded = 2 * len(tile) > _CHUNKS_PER_TOKEN * len(held_document)
        if not levels or (crowded and level.size <= streamed_size):
            break
        parent, node = spread_ranges(level.children[node], level.children[node + 1])
        tile, level = tile[parent], levels.pop()

    tiles, start, stop = map(np.concatenate, zip(*full, strict=True))
    order = np.lexsort((start, tiles))
    in_order = Stretches(tiles[order], start[order], stop[order])
    return Found(in_order.joined(), level.stretches(tile, node), level.size)


class _Extents(NamedTuple):
    """(dimensions, groups of tokens): the box around each group, and the box that all its queries see."""

    lo: Indices
    hi: Indices
    shared_lo: Indices | None = None
    shared_hi: Indices | None = None

    def merged(self, starts: Ints) -> _Extents:
        ways = np.minimum, np.maximum, np.maximum, np.minimum
        given = ((way, ends) for way, ends in zip(ways, self, strict=True) if ends is not None)
        return _Extents(*(way.reduceat(ends, starts, axis=1) for way, ends in given))


class _Level(NamedTuple):
    size: int
    bounds: Ints  # node `a` holds places `bounds[a]` to `bounds[a + 1]`
    children: Ints  # and those nodes of the level below, likewise
    extents: _Extents

    def stretches(self, tile: Ints, node: Ints) -> Stretches:
        return Stretches(tile, self.bounds[node], self.bounds[node + 1])


def _tree(extents: _Extents, document: Ints, tile_size: int) -> list[_Level]:
    """From the leaves up, doubling. The last level has a node for each document."""
    bounds = np.arange(len(document) + 1)
    offset = np.append(bounds[:-1] - np.searchsorted(document, document), 0)
    size = tile_size // (tile_size & -tile_size)
    levels: list[_Level] = []
    while not levels or size <= tile_size or offset.any():
        children = np.flatnonzero(offset % size == 0)
        bounds, offset, extents = bounds[children], offset[children], extents.merged(children[:-1])
        levels.append(_Level(size, bounds, children, extents))
        size *= 2
    return levels


def _overlap(a: _Extents, of_a: Ints, b: _Extents, of_b: Ints) -> Bools:
    result = np.ones(len(of_a), bool)
    for a_lo, a_hi, b_lo, b_hi in zip(a.lo, a.hi, b.lo, b.hi, strict=True):
        result &= (a_lo[of_a] < b_hi[of_b]) & (b_lo[of_b] < a_hi[of_a])
    return result


def _covers(queries: _Extents, of_queries: Ints, keys: _Extents, of_keys: Ints) -> Bools:
    assert queries.shared_lo is not None and queries.shared_hi is not None
    result = np.ones(len(of_keys), bool)
    for lo, hi, key_lo, key_hi in zip(queries.shared_lo, queries.shared_hi, keys.lo, keys.hi, strict=True):
        result &= (lo[of_queries] <= key_lo[of_keys]) & (key_hi[of_keys] <= hi[of_queries])
    return result
