"""Cuts a plan into tiles for the `blocksparse` backend, and hands them out a bounded number at a time.

A pass (`compiler/plan`) gives each query a few intervals of keys. A **block** is a few consecutive queries of
one batch row. Its keys are the union of their intervals, laid end to end, so that none between two windows is
computed. All blocks' keys in a row are the **key list**, and a **tile** is a block by a range of that list.
The list is stored as runs, never key by key: a block that sees keys 0 to 3 and 90 to 99 has two runs, and 14
places in the list. With bands, a block's keys are those in the box around its queries.

Tiles of about one size form a **stack**, which one batched matrix product can take. A **step** is some tiles
of a stack, on some **head groups**: each is one batch row and KV head, with the query heads that share it.
`tile` does the cutting, in numpy, and `steps` the rest. Linked passes are cut by `backends/links/tensors.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnspec.backends.interface import Problem
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import DeviceLinks, head_groups, link_tiles, on_device, pass_in_tensors
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan import Bands, Pass, Stencil, box_search
from attnspec.compiler.plan.intervals import spread
from attnspec.compiler.plan.tiling import cut, reached_keys

# Elements in a step's scores and gathered rows: about a CPU's cache, and enough to fill a GPU.
CPU_STEP_SIZE = 2**20
_DEVICE_STEP_SIZE = 2**25

_HEIGHTS = (128, 32, 8, 1)  # of a block, in queries; each divides the one before
_MAX_RUNS = 2**24  # of a stencil, over all blocks
_MAX_WIDTH = 512  # of a tile, in keys
_BOX_HEIGHTS = (128, 32, 16)  # a pass with bands has compact blocks of these
_BOX_WIDTH = 16

# What gathering one key, and merging one query's result, cost beside computing one pair.
_KEY_COST = 16
_QUERY_COST = 32


class TileStep(NamedTuple):
    """Some tiles on some head groups. All but the first two fields broadcast to `shape`."""

    query_rows: Tensor  # flat, into q seen as (batch × heads × queries, dim)
    key_rows: Tensor  # flat, into k or v seen likewise
    batch_row: Tensor
    head: Tensor
    query: Tensor  # into the batch's queries
    key: Tensor  # into the batch's keys
    hidden: Tensor | None  # the pairs to leave out

    @property
    def shape(self) -> tuple[int, ...]:
        """(tiles, head groups, query heads of a group, height, width)."""
        return self.query.shape[0], *self.head.shape[1:3], self.query.shape[3], self.key.shape[4]


def steps(problem: Problem) -> Iterator[TileStep]:
    """Yields steps that hold each pair of the workload once."""
    work, q, k, v, scoring, _ = problem
    batch_size, heads, queries, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    per_kv_head = heads // kv_heads
    dims = dim + value_dim  # numbers that are gathered for a token
    budget = CPU_STEP_SIZE if q.is_cpu else _DEVICE_STEP_SIZE
    query_slots = on_device(work, "query slots", lambda: work.batch.queries.slot, q.device)
    key_slots = on_device(work, "key slots", lambda: work.batch.keys.slot, q.device)

    def step(row: Tensor, head: Tensor, query: Tensor, key: Tensor, hidden: Tensor | None) -> TileStep:
        query_rows = (row * heads + head) * queries + query_slots[query]
        key_rows = (row * kv_heads + head[:, :, :1] // per_kv_head) * keys + key_slots[key]
        return TileStep(query_rows.flatten(), key_rows.flatten(), row, head, query, key, hidden)

    def tiled(pass_: Pass) -> _TiledPass:
        key = _TiledPass, pass_, per_kv_head, q.device
        return work.derive(key, lambda: _TiledPass(pass_, work.batch, per_kv_head, q.device))

    copies = batch_size if work.batch.rows == 1 else 1  # batch rows that share each tile
    for pass_ in work.plan.passes:
        if len(pass_.queries):
            yield from (step(*tiles) for tiles in tiled(pass_).walk(copies, dims, budget))
    for links in bind_links(work, q, k, scoring):
        for linked in link_tiles(DeviceLinks(work, links, q.device), batch_size, dims, budget):
            row, head, query, key, seen = (field[:, None] for field in linked)  # each has one head group
            yield step(row, head, query, key, ~seen)


class _TiledPass:
    """A pass and its tiles, in tensors on a device."""

    def __init__(self, pass_: Pass, batch: Batch, per_kv_head: int, device: torch.device) -> None:
        self.nbytes = 0

        def move(array: NDArray[Any]) -> Any:
            self.nbytes += array.nbytes
            return torch.tensor(np.ascontiguousarray(array), device=device)

        if isinstance(pass_.mask, Stencil):
            pass_ = pass_.in_number_order()
        tiles = tile(pass_, batch)
        self._pass = pass_in_tensors(pass_, move)
        self._heads = move(head_groups(pass_.heads, per_kv_head))  # (KV heads, query heads of one)
        self._queries = move(pass_.queries)
        self._keys = move(pass_.keys)
        self._batch_rows = move(batch.queries.row[pass_.queries])
        self._run_end = move(tiles.run_end)
        self._run_shift = move(tiles.run_shift)
        self._stacks = [(stack, move(stack.tiles)) for stack in tiles.stacks]

    def walk(
        self, copies: int, dims: int, budget: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]]:
        """Yields each step's batch rows, heads, queries, keys and hidden pairs."""
        groups, group_size = self._heads.shape
        all_heads = self._heads.repeat(copies, 1).view(1, -1, group_size, 1, 1)
        all_copies = torch.arange(copies * groups, device=all_heads.device).view(1, -1, 1, 1, 1) // groups
        for stack, all_tiles in self._stacks:
            lanes = group_size * stack.height
            size = lanes * stack.width + (lanes + stack.width) * dims  # of one tile on one head group
            groups_at_once = min(max(budget // size, 1), copies * groups)
            some_groups = [
                *zip(all_copies.split(groups_at_once, 1), all_heads.split(groups_at_once, 1), strict=True)
            ]
            for tiles in all_tiles.split(max(budget // (size * groups_at_once), 1), dim=1):
                query, key, hidden = self._places(stack, tiles)
                row = self._batch_rows[query[:, :, :, :1]]
                tokens = self._queries[query], self._keys[key]
                for copy, head in some_groups:
                    yield copy + row, head, *tokens, hidden

    def _places(self, stack: TileStack, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the tiles' queries and keys as places in the pass's orders, and the hidden pairs.

        A small tile is padded with its last query and key, so no slot outside the plan is ever read.
        """
        first_query, last_query, first_listed, last_listed = tiles.view(4, -1, 1, 1, 1, 1)
        down = first_query + torch.arange(stack.height, device=tiles.device)[:, None]
        along = first_listed + torch.arange(stack.width, device=tiles.device)
        query = down.minimum(last_query)
        listed = along.minimum(last_listed)
        key = listed + self._run_shift[torch.searchsorted(self._run_end, listed, right=True)]
        if not stack.masked:
            return query, key, None
        is_padding = along > last_listed
        if stack.height == 1 and self._pass.mask is None:  # a block has no keys but its one query's
            return query, key, is_padding
        seen: Any = self._pass.visible(query, key.masked_fill(is_padding, -1).int())  # no interval holds -1
        seen &= down <= last_query
        return query, key, ~seen


class TileStack(NamedTuple):
    """Tiles that are padded to one shape."""

    height: int
    width: int
    masked: bool  # False: every pair is seen, and nothing is padded
    tiles: Ints  # (4, tiles): the first and last query, and the first and last place in the key list


class PassTiles(NamedTuple):
    """A pass's tiles, and its key list.

    Place `p` of that list is key `p + run_shift[r]`, for the first run `r` with `p < run_end[r]`.
    """

    stacks: list[TileStack]
    run_end: Ints
    run_shift: Ints


class _Runs(NamedTuple):
    """Ranges of keys from `lo` up to `hi`, each for one block."""

    block: Ints
    lo: Ints
    hi: Ints

    def keys_per_block(self, blocks: int) -> Ints:
        return np.bincount(self.block, self.hi - self.lo, blocks).astype(np.int64)


class _QueryBlocks(NamedTuple):
    """A pass's blocks, with their keys."""

    first_query: Ints
    height: Ints  # the last block of a batch row may have fewer queries
    runs: _Runs
    shared: Ints  # how many of a block's first keys are known to be seen by all its queries


def tile(pass_: Pass, batch: Batch) -> PassTiles:
    """Returns tiles that hold each of the pass's pairs once."""
    make_blocks = _box_blocks if isinstance(pass_.mask, Bands) else _interval_blocks
    first_query, heights, runs, shared = make_blocks(pass_, batch)
    last_query = np.append(first_query[1:], len(pass_.queries)) - 1
    run_end = np.cumsum(runs.hi - runs.lo)
    run_shift = runs.hi - run_end

    # Cut each block's part of the key list into tiles, which reach from the place `first` to `last`.
    keys = runs.keys_per_block(len(first_query))
    block, piece = spread(-(-keys // _MAX_WIDTH))
    block_start = (np.cumsum(keys) - keys)[block]
    first = block_start + piece * _MAX_WIDTH
    last = np.minimum(first + _MAX_WIDTH, block_start + keys[block]) - 1

    # A tile is full if all its pairs are seen, as they are if it lies within one interval of every query.
    height = heights[block]
    is_full = last < block_start + shared[block]
    if pass_.mask is None:
        first_key, last_key = (at + run_shift[np.searchsorted(run_end, at, "right")] for at in (first, last))
        for lo, hi in zip(pass_.lo, pass_.hi, strict=True):
            common_lo = np.maximum.reduceat(lo, first_query)[block]
            common_hi = np.minimum.reduceat(hi, first_query)[block]
            is_full |= (common_lo <= first_key) & (last_key < common_hi)
        is_full |= height == 1
    tiles = np.stack([first_query[block], last_query[block], first, last])
    return PassTiles(_stacks(tiles, height, is_full), run_end, run_shift)


def _interval_blocks(pass_: Pass, batch: Batch) -> _QueryBlocks:
    """Returns the blocks of a pass without bands: tall where neighbours share keys, and else down to 1."""
    batch_row = batch.queries.row[pass_.queries]
    rank = np.arange(len(batch_row)) - np.searchsorted(batch_row, batch_row)  # within the batch row
    # Each stretch of the greatest height is cut into the blocks that cost least there.
    stretch = np.cumsum(rank % _HEIGHTS[0] == 0) - 1
    costs = []
    runs = pass_.mask.runs if isinstance(pass_.mask, Stencil) else 1
    tried = [height for height in _HEIGHTS if runs * len(rank) <= _MAX_RUNS * height] or _HEIGHTS[:1]
    for height in tried:
        starts_block = rank % height == 0
        keys = _union(pass_, starts_block).keys_per_block(int(starts_block.sum()))
        costs.append(np.bincount(stretch[starts_block], _cost(keys, height)))
    heights = np.array(tried)[np.argmin(costs, axis=0)][stretch]
    starts_block = rank % heights == 0
    first_query = np.flatnonzero(starts_block)
    return _QueryBlocks(
        first_query, heights[first_query], _union(pass_, starts_block), np.zeros_like(first_query)
    )


def _box_blocks(pass_: Pass, batch: Batch) -> _QueryBlocks:
    """Returns the blocks of a pass with bands. All have one height, which is lowered until the cost rises."""
    attempts: list[_QueryBlocks] = []
    costs: list[int] = []
    for height in _BOX_HEIGHTS:
        first_query = cut(height, batch.queries.document[pass_.queries]).bounds[:-1]
        full, chunks, _ = box_search.search(pass_, batch, first_query, _BOX_WIDTH)
        both = np.concatenate([full, chunks.joined()], axis=1)
        runs = _Runs(*both[:, np.argsort(both[0], kind="stable")])  # a block's full runs stay first
        shared = _Runs(*full).keys_per_block(len(first_query))
        attempts.append(_QueryBlocks(first_query, np.full_like(first_query, height), runs, shared))
        costs.append(int(_cost(runs.keys_per_block(len(first_query)), height).sum()))
        if costs[-1] > min(costs):
            break
    return attempts[np.argmin(costs)]


def _cost(keys: Ints, height: int) -> Ints:
    """Returns the work of blocks with so many keys, in units of one pair."""
    return keys * (height + _KEY_COST) + -(-keys // _MAX_WIDTH) * height * _QUERY_COST


def _union(pass_: Pass, starts_block: Bools) -> _Runs:
    """Returns the keys of each block, as ascending runs that do not touch."""
    if isinstance(pass_.mask, Stencil):
        return _Runs(*reached_keys(pass_, np.flatnonzero(starts_block)))
    stride = len(pass_.keys) + 1  # puts each block's intervals past those of the block before
    base = (np.cumsum(starts_block) - 1) * stride
    is_used = pass_.lo < pass_.hi
    lo, hi = (np.sort((bound + base)[is_used], kind="stable") for bound in (pass_.lo, pass_.hi))
    is_gap = lo[1:] > hi[:-1]  # as many intervals have ended as have begun
    lo = lo[np.append(True, is_gap)]
    hi = hi[np.append(is_gap, True)]
    block = lo // stride
    return _Runs(block, lo - block * stride, hi - block * stride)


def _stacks(tiles: Ints, height: Ints, is_full: Bools) -> list[TileStack]:
    """Sorts tiles into stacks of about one size. Those that need no mask get stacks of their own."""
    queries = tiles[1] - tiles[0] + 1
    keys = tiles[3] - tiles[2] + 1
    width_class = np.ceil(2 * np.log2(np.maximum(keys, 4))).astype(np.int64)  # below 64; pads by √2 at most
    is_whole = is_full & (queries == height) & (keys == _MAX_WIDTH)
    kind = (height * 64 + width_class) * 2 + is_whole
    order = np.argsort(kind, kind="stable")
    stacks = []
    for members in np.split(order, np.flatnonzero(np.diff(kind[order])) + 1):
        tallest = int(queries[members].max())
        widest = int(keys[members].max())
        needs_no_mask = is_full[members] & (queries[members] == tallest) & (keys[members] == widest)
        stacks.append(TileStack(tallest, widest, not needs_no_mask.all(), tiles[:, members]))
    return stacks
