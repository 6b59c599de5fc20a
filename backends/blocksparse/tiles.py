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

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnspec.backends.interface import Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import DeviceLinks, head_groups, link_tiles, on_device
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan import Bands, BitMask, Pass, Plan, box_search
from attnspec.compiler.plan.tiling import cut
from attnspec.compiler.planner.build import Workload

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


# Elements in a step's scores and gathered rows: about a CPU's cache, and enough to fill a GPU.
CPU_STEP_SIZE, DEVICE_STEP_SIZE = 2**20, 2**25


class Step(NamedTuple):
    """Some tiles on some head groups. The fields after `hidden` tell dropout and scores where each pair
    is.
    """

    query_rows: Tensor  # flat, into q seen as (batch × heads × queries, dim)
    key_rows: Tensor  # flat, into k or v seen likewise
    hidden: Tensor | None  # the pairs to leave out
    batch_row: Tensor
    head: Tensor
    query_ordinal: Tensor
    key_position: Tensor
    query_token: Tensor  # into the batch's queries
    key_token: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        tiles, _, _, height, _ = self.query_token.shape
        return tiles, *self.head.shape[1:3], height, self.key_position.shape[-1]


def steps(work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Iterator[Step]:
    """Yields steps that hold each pair of the workload once."""
    budget = CPU_STEP_SIZE if q.device.type == "cpu" else DEVICE_STEP_SIZE
    yield from _planned_steps(work, q, k, v, budget)
    for links in bind_links(work, q, k, scoring):
        yield from _linked_steps(DeviceLinks(work, links, q.device), q, v, budget)


def _linked_steps(links: DeviceLinks, q: Tensor, v: Tensor, budget: int) -> Iterator[Step]:
    """Yields the steps of one linked pass. `budget` is the number of elements in a step."""
    (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = q.shape, v.shape
    work = links.work
    query_tokens = work.batch.queries
    key_tokens = work.batch.keys
    query_columns = on_device(
        work, (Step, "queries"), lambda: (query_tokens.slot, query_tokens.ordinal), q.device
    )
    key_columns = on_device(work, (Step, "keys"), lambda: (key_tokens.slot, key_tokens.position), q.device)
    for tiles in link_tiles(links, batch, dim + value_dim, budget):
        row, head, query, key, seen = (field[:, None] for field in tiles)
        (query_slot, ordinal), (key_slot, position) = query_columns[:, query], key_columns[:, key]
        query_rows = (row * heads + head) * queries + query_slot
        key_rows = (row * kv_heads + head[:, :, :1] // (heads // kv_heads)) * keys + key_slot
        yield Step(query_rows.flatten(), key_rows.flatten(), ~seen, row, head, ordinal, position, query, key)


def _planned_steps(work: Workload, q: Tensor, k: Tensor, v: Tensor, budget: int) -> Iterator[Step]:
    """Yields the steps of the plan's fixed passes. `budget` is the number of elements in a step."""
    (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = q.shape, v.shape
    per_kv_head = heads // kv_heads
    tiled = work.derive((__name__, k.device, per_kv_head), lambda: _Tiled(work.plan, per_kv_head, k.device))
    copies = batch if work.batch.rows == 1 else 1  # batch rows that share each tile
    for pass_ in tiled.passes:
        groups, group_size = pass_.heads.shape
        group_heads = pass_.heads.repeat(copies, 1).view(1, -1, group_size, 1, 1)
        group_rows = torch.arange(copies * groups, device=q.device).view(1, -1, 1, 1, 1) // groups
        for height, width, masked, tiles in pass_.stacks:
            size = group_size * height * width + (group_size * height + width) * (dim + value_dim)
            groups_at_once = min(max(budget // size, 1), copies * groups)
            for some_tiles in tiles.split(max(budget // (size * groups_at_once), 1), dim=1):
                query, key, hidden = pass_.places(some_tiles, height, width, masked)
                tile_row, query_slot, ordinal, query_token = pass_.queries[:, query]
                key_slot, key_position, key_token = pass_.keys[:, key]
                some_groups = zip(
                    group_rows.split(groups_at_once, 1), group_heads.split(groups_at_once, 1), strict=True
                )
                for group_row, head in some_groups:
                    row = group_row + tile_row[:, :, :, :1]
                    query_rows = (row * heads + head) * queries + query_slot
                    key_rows = (row * kv_heads + head[:, :, :1] // per_kv_head) * keys + key_slot
                    where = row, head, ordinal, key_position, query_token, key_token
                    yield Step(query_rows.flatten(), key_rows.flatten(), hidden, *where)


@dataclass(frozen=True, eq=False)
class _TiledPass:
    """A pass and its `Tiling`, in tensors on a device."""

    heads: Tensor  # (groups, query heads of one KV head)
    queries: Tensor  # (4, queries): batch row, slot, ordinal, token
    keys: Tensor  # (3, keys): slot, position, token
    lo: Tensor
    hi: Tensor
    mask: Bands | BitMask | None  # of tensors
    run_end: Tensor
    run_shift: Tensor
    stacks: list[tuple[int, int, bool, Tensor]]

    def places(self, tiles: Tensor, height: int, width: int, masked: bool) -> tuple[Tensor, Tensor, Any]:
        """The tiles' queries and keys in the pass's orders, and the hidden pairs.

        A small tile repeats its last query and key, so no slot outside the plan is ever read.
        """
        first_query, last_query, first, last = tiles.view(4, -1, 1, 1, 1, 1)
        down = first_query + torch.arange(height, device=tiles.device)[:, None]
        along = first + torch.arange(width, device=tiles.device)
        query, listed = down.minimum(last_query), along.minimum(last)
        key = listed + self.run_shift[torch.searchsorted(self.run_end, listed, right=True)]
        if not masked:
            return query, key, None
        hidden = along > last
        if height > 1 or isinstance(self.mask, Bands):  # else a block has no keys but its one query's
            unpadded = key.masked_fill(hidden, -1).int()
            lows, highs = self.lo[:, query], self.hi[:, query].masked_fill(down > last_query, 0)
            hidden = (unpadded < lows[0]) | (unpadded >= highs[0])
            for lo, hi in zip(lows[1:], highs[1:], strict=True):
                hidden &= (unpadded < lo) | (unpadded >= hi)
        if self.mask is not None:
            hidden |= ~self.mask.test(query, key)
        return query, key, hidden


class _Tiled:
    """A plan's tiles and tokens, on a device."""

    def __init__(self, plan: Plan, per_kv_head: int, device: torch.device) -> None:
        self.nbytes = 0

        def move(array: NDArray[Any]) -> Any:
            self.nbytes += array.nbytes
            return torch.tensor(array, device=device)

        def tiled(pass_: Pass) -> _TiledPass:
            queries, keys, mask = plan.batch.queries, plan.batch.keys, pass_.mask
            query_columns = queries.row, queries.slot, queries.ordinal, np.arange(len(queries))
            tiling = tile(pass_, plan.batch)
            return _TiledPass(
                move(head_groups(pass_.heads, per_kv_head)),
                move(np.stack([column[pass_.queries] for column in query_columns])),
                move(np.stack([keys.slot[pass_.keys], keys.position[pass_.keys], pass_.keys])),
                move(pass_.lo),
                move(pass_.hi),
                None if mask is None else type(mask)(*(move(getattr(mask, x.name)) for x in fields(mask))),
                move(tiling.run_end),
                move(tiling.run_shift),
                [(*shape, move(np.ascontiguousarray(tiles))) for *shape, tiles in tiling.stacks],  # type: ignore[misc]
            )

        self.passes = [tiled(pass_) for pass_ in plan.passes if len(pass_.queries)]
