"""Finds the tokens that each tile of a pass with bands meets, in a tree of bounding boxes.

With bands (`passes.py`) a key is a point and a query is a box. A kernel **holds** a tile of one side, and
**streams** the other side past it (`tiling.py`). A node of the tree is an aligned stretch of the streamed
side's order, with the box around its tokens. The search leaves a node as soon as a tile misses all of it or
sees all of it, so its work follows the edges of the boxes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan.intervals import Indices, join_touching, spread_ranges
from attnspec.compiler.plan.passes import Bands, Pass

_CHUNKS_PER_TOKEN = 24  # edges are cut as finely as this many chunks for each held token allow


class Stretches(NamedTuple):
    """Held tile `tile` meets the streamed side's places `start` to `stop`. Sorted."""

    tile: Ints
    start: Ints
    stop: Ints

    def joined(self) -> Stretches:
        """Returns them with those of one tile that touch made one."""
        return Stretches(*join_touching(*self))


class TileHits(NamedTuple):
    """What the held tiles meet of the streamed side."""

    full: Stretches  # of whole streamed tiles, with every pair seen
    chunks: Stretches  # the rest that may hold a pair; only a document's last is short of `chunk_size`
    chunk_size: int  # divides a streamed tile


def whole_bands(part: Pass, batch: Batch) -> Bands:
    """Returns bands that alone tell which pairs of a document are seen, without the pass's intervals."""
    bands = part.mask
    assert isinstance(bands, Bands)
    edges = np.unique(np.concatenate([part.lo[0], part.hi[0]]))
    document = batch.keys.document[part.keys]
    inner = edges[(edges > 0) & (edges < len(document))]
    if (document[inner] != document[inner - 1]).all():  # each interval is a whole document
        return bands
    # The intervals become one more dimension, in which a key's value is the number of its interval.
    of_key = np.searchsorted(edges, np.arange(len(document)), "right")
    of_query = np.searchsorted(edges, part.lo[0], "right")
    stacks = (of_key, bands.value), (of_query, bands.lo), (of_query + 1, bands.hi)
    return Bands(*(np.vstack(stack, dtype=np.int32) for stack in stacks))


def search(
    part: Pass, batch: Batch, held_starts: Ints, streamed_size: int, transpose: bool = False
) -> TileHits:
    """Returns what each held tile meets. Those start at the places `held_starts`, and keep documents apart.

    They hold queries, or keys if `transpose`.
    """
    bands = whole_bands(part, batch)
    queries = _Extents(bands.lo, bands.hi, bands.lo, bands.hi), batch.queries.document[part.queries]
    keys = _Extents(bands.value, bands.value + 1), batch.keys.document[part.keys]
    (held, held_document), (streamed, document) = (keys, queries) if transpose else (queries, keys)
    held = held.merged(held_starts)
    *levels, level = _tree(streamed, document, streamed_size)

    # All tiles descend together, as pairs of (tile, node). Each starts at its document's root.
    roots = document[level.bounds[:-1]]
    wanted = held_document[held_starts]
    tile = np.flatnonzero(np.isin(wanted, roots))
    node = np.searchsorted(roots, wanted[tile])
    full = []
    while True:
        near = _overlap(held, tile, level.extents, node)
        tile, node = tile[near], node[near]
        if level.size >= streamed_size:
            if transpose:
                whole = _covers(level.extents, node, held, tile)
            else:
                whole = _covers(held, tile, level.extents, node)
            whole &= (np.diff(level.bounds) % streamed_size == 0)[node]  # a short tile is an edge
            full.append(level.stretches(tile[whole], node[whole]))
            tile, node = tile[~whole], node[~whole]
        crowded = 2 * len(tile) > _CHUNKS_PER_TOKEN * len(held_document)
        if not levels or (crowded and level.size <= streamed_size):
            break
        parent, node = spread_ranges(level.children[node], level.children[node + 1])
        tile = tile[parent]
        level = levels.pop()

    tiles, start, stop = map(np.concatenate, zip(*full, strict=True))
    order = np.lexsort((start, tiles))
    in_order = Stretches(tiles[order], start[order], stop[order])
    return TileHits(in_order.joined(), level.stretches(tile, node), level.size)


class _Extents(NamedTuple):
    """The box around each group of tokens, and the box that all its queries see: (dimensions, groups)."""

    lo: Indices
    hi: Indices
    shared_lo: Indices | None = None
    shared_hi: Indices | None = None

    def merged(self, starts: Ints) -> _Extents:
        """Returns the extents of larger groups, which start at these."""
        ways = np.minimum, np.maximum, np.maximum, np.minimum
        present = ((way, ends) for way, ends in zip(ways, self, strict=True) if ends is not None)
        return _Extents(*(way.reduceat(ends, starts, axis=1) for way, ends in present))


class _Level(NamedTuple):
    """The nodes of the tree that hold up to `size` tokens each."""

    size: int
    bounds: Ints  # node `a` holds places `bounds[a]` to `bounds[a + 1]`
    children: Ints  # and those nodes of the level below, likewise
    extents: _Extents

    def stretches(self, tile: Ints, node: Ints) -> Stretches:
        return Stretches(tile, self.bounds[node], self.bounds[node + 1])


def _tree(extents: _Extents, document: Ints, tile_size: int) -> list[_Level]:
    """Returns the levels from the leaves up, doubling in size. The last has a node for each document."""
    bounds = np.arange(len(document) + 1)
    offset = np.append(bounds[:-1] - np.searchsorted(document, document), 0)  # within its document
    size = tile_size // (tile_size & -tile_size)  # its odd part, so that doubling reaches it
    levels: list[_Level] = []
    while not levels or size <= tile_size or offset.any():
        children = np.flatnonzero(offset % size == 0)
        bounds = bounds[children]
        offset = offset[children]
        extents = extents.merged(children[:-1])
        levels.append(_Level(size, bounds, children, extents))
        size *= 2
    return levels


def _overlap(a: _Extents, of_a: Ints, b: _Extents, of_b: Ints) -> Bools:
    """Returns whether the boxes of each two groups meet."""
    result = np.ones(len(of_a), bool)
    for a_lo, a_hi, b_lo, b_hi in zip(a.lo, a.hi, b.lo, b.hi, strict=True):
        result &= (a_lo[of_a] < b_hi[of_b]) & (b_lo[of_b] < a_hi[of_a])
    return result


def _covers(queries: _Extents, of_queries: Ints, keys: _Extents, of_keys: Ints) -> Bools:
    """Returns whether every query of each group sees every key of its partner."""
    assert queries.shared_lo is not None and queries.shared_hi is not None
    result = np.ones(len(of_keys), bool)
    for lo, hi, key_lo, key_hi in zip(queries.shared_lo, queries.shared_hi, keys.lo, keys.hi, strict=True):
        result &= (lo[of_queries] <= key_lo[of_keys]) & (key_hi[of_keys] <= hi[of_queries])
    return result
