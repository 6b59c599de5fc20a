"""Cuts a pass into tiles for the `blocksparse` backend's batched matrix products. It needs numpy only.

A pass (`compiler/plan`) gives each query a few intervals of keys. A block is a few consecutive queries of
one batch row. Its keys are the union of their intervals with the gaps closed, so a tile holds no key that
lies between two windows. All blocks' keys, laid end to end, are the key list; a tile is a block and a
range of it. The list is stored as runs, never key by key. A block that sees keys 0 to 3 and 90 to 99 has
two runs, and 14 places in the list.

With bands, a block's keys are those in the box around its queries; the ones that all of them see are
first.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan import Bands, Pass, box_search
from attnspec.compiler.plan.tiling import cut

HEIGHTS = (128, 32, 8, 1)  # each divides the one before
MAX_WIDTH = 512
_BOX_HEIGHTS = (128, 32, 16)  # a pass with bands has compact blocks of these
_BOX_WIDTH = 16

# What gathering one key, and merging one query's result, cost beside computing one pair.
_KEY_COST, _QUERY_COST = 16, 32


class TileStack(NamedTuple):
    """Tiles that are padded to one shape."""

    height: int
    width: int
    masked: bool  # False: every pair is seen, and nothing is padded
    tiles: Ints  # (4, tiles): the first and last query, and the first and last place in the key list


@dataclass(frozen=True, eq=False)
class Tiling:
    """A pass's tiles, and its key list.

    Place `p` of that list is key `p + run_shift[r]`, for the first run `r` with `p < run_end[r]`.
    """

    stacks: tuple[TileStack, ...]
    run_end: Ints
    run_shift: Ints


class _Runs(NamedTuple):
    """Ranges of keys from `lo` up to `hi`, each for one block."""

    block: Ints
    lo: Ints
    hi: Ints

    def keys_per_block(self, blocks: int) -> Ints:
        return np.bincount(self.block, self.hi - self.lo, blocks).astype(np.int64)


class _Blocks(NamedTuple):
    first_query: Ints
    height: Ints
    runs: _Runs
    shared: Ints | None = None  # with bands: how many of a block's first keys all its queries see


def tile(pass_: Pass, batch: Batch) -> Tiling:
    """Returns tiles that hold each of the pass's pairs once."""
    blocks = _box_blocks if isinstance(pass_.mask, Bands) else _interval_blocks
    first_query, heights, runs, shared = blocks(pass_, batch)
    last_query = np.append(first_query[1:], len(pass_.queries)) - 1
    run_end = np.cumsum(runs.hi - runs.lo)
    run_shift = runs.hi - run_end

    keys = runs.keys_per_block(len(first_query))
    pieces = -(-keys // MAX_WIDTH)
    block = np.repeat(np.arange(len(keys)), pieces)
    piece = np.arange(len(block)) - (np.cumsum(pieces) - pieces)[block]
    block_end = np.cumsum(keys)
    first = (block_end - keys)[block] + piece * MAX_WIDTH
    last = np.minimum(first + MAX_WIDTH, block_end[block]) - 1

    height = heights[block]
    full = np.zeros(len(block), bool) if shared is None else last < (block_end - keys + shared)[block]
    if pass_.mask is None:
        first_key, last_key = (at + run_shift[np.searchsorted(run_end, at, "right")] for at in (first, last))
        for lo, hi in zip(pass_.lo, pass_.hi, strict=True):
            common_lo, common_hi = np.maximum.reduceat(lo, first_query), np.minimum.reduceat(hi, first_query)
            full |= (common_lo[block] <= first_key) & (last_key < common_hi[block])
        full |= height == 1
    tiles = np.stack([first_query[block], last_query[block], first, last])
    return Tiling(_stacks(tiles, height, full), run_end, run_shift)


def _interval_blocks(pass_: Pass, batch: Batch) -> _Blocks:
    """Returns the blocks of a pass without bands, each of the height that costs least there."""
    batch_row = batch.queries.row[pass_.queries]
    rank = np.arange(len(batch_row)) - np.searchsorted(batch_row, batch_row)
    heights = _cheapest_heights(pass_, rank)
    starts_block = rank % heights == 0
    return _Blocks(np.flatnonzero(starts_block), heights[starts_block], _union(pass_, starts_block))


def _box_blocks(pass_: Pass, batch: Batch) -> _Blocks:
    """Returns the blocks of a pass with bands, of one height: the tallest that costs no more than the
    next.
    """
    tried: list[tuple[int, _Blocks]] = []
    for height in _BOX_HEIGHTS:
        first_query = cut(height, batch.queries.document[pass_.queries]).bounds[:-1]
        full, chunks, _ = box_search.search(pass_, batch, first_query, _BOX_WIDTH)
        both = np.concatenate([full, chunks.joined()], axis=1)
        runs = _Runs(*both[:, np.argsort(both[0], kind="stable")])
        cost = int(_cost(runs.keys_per_block(len(first_query)), height).sum())
        shared = _Runs(*full).keys_per_block(len(first_query))
        tried.append((cost, _Blocks(first_query, np.full_like(first_query, height), runs, shared)))
        if cost > min(other for other, _ in tried):
            break
    return min(tried, key=lambda attempt: attempt[0])[1]


def _cost(keys: Ints, height: int) -> Ints:
    """Returns the work of blocks with so many keys, in units of one pair."""
    return keys * (height + _KEY_COST) + -(-keys // MAX_WIDTH) * height * _QUERY_COST


def _cheapest_heights(pass_: Pass, rank: Ints) -> Ints:
    """Each query's block height: tall where neighbours share keys, and down to 1 where they scatter."""
    tallest = np.cumsum(rank % HEIGHTS[0] == 0) - 1
    costs = []
    for height in HEIGHTS:
        starts_block = rank % height == 0
        keys = _union(pass_, starts_block).keys_per_block(int(starts_block.sum()))
        costs.append(np.bincount(tallest[starts_block], _cost(keys, height)))
    return np.array(HEIGHTS)[np.argmin(costs, axis=0)][tallest]


def _union(pass_: Pass, starts_block: Bools) -> _Runs:
    """The keys of each block, as ascending runs that do not touch."""
    stride = len(pass_.keys) + 1  # puts each block's intervals past those of the block before
    base = (np.cumsum(starts_block) - 1) * stride
    used = pass_.lo < pass_.hi
    lo, hi = (np.sort((bound + base)[used], kind="stable") for bound in (pass_.lo, pass_.hi))
    gap = lo[1:] > hi[:-1]  # as many intervals have ended as have begun
    lo, hi = lo[np.append(True, gap)], hi[np.append(gap, True)]
    block = lo // stride
    return _Runs(block, lo - block * stride, hi - block * stride)


def _stacks(tiles: Ints, height: Ints, full: Bools) -> tuple[TileStack, ...]:
    """Sorts tiles into stacks of about one size. `full` marks those in which every pair is seen."""
    rows, keys = tiles[1] - tiles[0] + 1, tiles[3] - tiles[2] + 1
    width_class = np.ceil(2 * np.log2(np.maximum(keys, 4))).astype(np.int64)  # pads by √2 at most
    kind = (height * 64 + width_class) * 2 + (full & (rows == height) & (keys == MAX_WIDTH))
    order = np.argsort(kind, kind="stable")
    stacks = []
    for members in np.split(order, np.flatnonzero(np.diff(kind[order])) + 1):
        tall, wide = int(rows[members].max()), int(keys[members].max())
        exact = full[members] & (rows[members] == tall) & (keys[members] == wide)
        stacks.append(TileStack(tall, wide, not exact.all(), tiles[:, members]))
    return tuple(stacks)
