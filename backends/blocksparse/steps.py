"""Walks a plan's tiles for the `blocksparse` backend, a bounded number at a time.

A tile is some queries by some keys: `tiles.py` cuts them from a planned pass, and
`backends/links/tiles.py` from links that come with the call. A head group is one batch row and KV head,
with the query heads that share it. A step is some tiles on some head groups, as the rows of q and k to
gather and the pairs to hide. Its tensors broadcast to (tiles, groups, query heads of a group, height,
width).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnspec.backends.blocksparse.tiles import tile
from attnspec.backends.interface import Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import DeviceLinks, on_device
from attnspec.backends.links.tiles import head_groups, link_tiles
from attnspec.compiler.plan import Bands, BitMask, Pass, Plan
from attnspec.compiler.planner.build import Workload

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
