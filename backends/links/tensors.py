"""Follows a linked pass in torch ops, on any device, and never waits for that device.

A linked pass shows each query the blocks of keys that its row of links names, less the pairs that other
passes have. `DeviceLinks` gives those blocks, their keys, and the test of a pair; `tiles.py` builds tiles
from them.

`row`, `head`, `query` and `key` are int64 tensors that broadcast: the batch row, the query head, and
tokens of the workload's batch.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.links.binding import BoundLinks
from attnspec.backends.upload import Table
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Draws, Pass
from attnspec.compiler.planner.build import Workload

_LOW_BITS = 2**32 - 1


def on_device(work: Workload, key: Hashable, make: Any, device: torch.device) -> Tensor:
    """The array that `make()` gives, kept with the workload and while a stream or graph reads it."""

    def upload() -> Table:
        with torch.inference_mode(False):
            return Table(torch.from_numpy(np.array(make(), order="C")), device)

    return work.derive((on_device, key, device), upload).use()


def link_sizes(work: Workload, links: BoundLinks) -> tuple[int, int]:
    """The most keys that a block has, and the links in a row."""
    pass_, block_keys = links.each, min(links.each.block, _positions(work))
    if isinstance(pass_.source, Draws):
        return block_keys, int(work.derive((pass_, "count"), pass_.source.links.max))
    assert links.table is not None
    return block_keys, links.table.shape[3]


def _positions(work: Workload) -> int:
    return int(work.derive("positions", lambda: work.batch.keys.position.max() + 1))


class DeviceLinks:
    """One linked pass with its table, and the plan's arrays on a device."""

    def __init__(self, work: Workload, links: BoundLinks, device: torch.device) -> None:
        self.work, self.links, self.each, self.device = work, links, links.each, device
        self.earlier = [DeviceLinks(work, earlier, device) for earlier in links.earlier]
        keys = work.batch.keys
        self.document = self._array("document", lambda: work.batch.queries.document)
        self.places = self._array("places", lambda: (keys.document << 32) + keys.position)
        self.block_keys, self.given = link_sizes(work, links)
        self.no_block = -(-_positions(work) // self.each.block)  # the first number that no document has
        self.width = min(self.given, self.no_block)

    def blocks(self, row: Tensor, head: Tensor, query: Tensor) -> Tensor:
        """A new last axis of `width`: each query's distinct blocks, ascending, then `no_block`."""
        table, rows = self.links.table, self.links.rows
        number = self._array(rows, lambda: rows.of_query)[query] - self.links.first_row
        if table is None:
            blocks = self._drawn(head, query, number)
        else:
            blocks = table[
                row * (len(table) > 1), head * table.shape[1] // self.work.batch.heads, number
            ].long()
        blocks = blocks.masked_fill((blocks < 0) | (blocks > self.no_block), self.no_block).sort().values
        if table is not None:
            blocks[..., 1:].masked_fill_(blocks[..., 1:] == blocks[..., :-1], self.no_block)
            blocks = blocks.sort().values[..., : self.width]
        return blocks

    def keys_of(self, query: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        """Where that block of the query's document starts and ends among the keys."""
        base = self.document[query] << 32
        ends = (((block + step) * self.each.block).clamp(max=_LOW_BITS) for step in (0, 1))
        lo, hi = (torch.searchsorted(self.places, (base + end).contiguous()) for end in ends)
        return lo, hi

    def allows(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether the pass has each pair, given that it is linked. The last axis is that of `key` alone."""
        allowed = self._is_open(query, key)
        for earlier in self.earlier:
            blocks = earlier.blocks(row[..., 0], head[..., 0], query[..., 0]).expand(*allowed.shape[:-1], -1)
            own = ((self.places[key] & _LOW_BITS) // earlier.each.block).expand(allowed.shape).contiguous()
            at = torch.searchsorted(blocks.contiguous(), own).clamp_(max=earlier.width - 1)
            allowed &= ~((blocks.gather(-1, at) == own) & earlier._is_open(query, key))
        return allowed

    def _is_open(self, query: Tensor, key: Tensor) -> Tensor:
        is_open = self._in_intervals(self.each, query, key)
        for pass_ in self.each.outside:
            is_open &= ~self._holds(pass_, query, key)
        return is_open

    def _in_intervals(self, pass_: Any, query: Tensor, key: Tensor) -> Tensor:
        lows, highs = (
            self._array((pass_, "lo"), lambda: pass_.lo),
            self._array((pass_, "hi"), lambda: pass_.hi),
        )
        inside = (lows[0, query] <= key) & (key < highs[0, query])
        for lo, hi in zip(lows[1:], highs[1:], strict=True):
            inside |= (lo[query] <= key) & (key < hi[query])
        return inside

    def _holds(self, pass_: Pass, query: Tensor, key: Tensor) -> Tensor:
        query = self._array((pass_, "queries"), lambda: pass_.places(self.work.batch)[0])[query].long()
        key = self._array((pass_, "keys"), lambda: pass_.places(self.work.batch)[1])[key].long()
        holds = (query >= 0) & self._in_intervals(pass_, query, key)
        if (mask := pass_.mask) is None:
            return holds
        arrays: Any = (
            self._array((pass_, "mask", x.name), lambda: getattr(mask, x.name))  # noqa: B023
            for x in fields(mask)
        )
        return holds & torch.as_tensor(type(mask)(*arrays).test(query, key))

    def _drawn(self, head: Tensor, query: Tensor, number: Tensor) -> Tensor:
        """`draw_links`, in signed integers that wrap."""
        draws = self.each.source
        assert isinstance(draws, Draws)
        seed, blocks, count = self._array((self.each, "draws"), lambda: draws[1:])[:, query]
        state = torch.zeros_like(seed)
        for word in seed, torch.full_like(seed, draws.layer), head, number:
            state = _absorb(state, word)
        chosen = state.new_empty((*state.shape, self.given))
        for step in range(self.given):
            top, word = blocks - count + step, _absorb(state, torch.full_like(seed, step))
            pick = (_shifted(word, 32) % (top + 1) * (2**32 % (top + 1)) + (word & _LOW_BITS)) % (top + 1)
            is_taken = (chosen[..., :step] == pick[..., None]).any(-1)
            chosen[..., step] = torch.where(is_taken, top, pick).masked_fill_(step >= count, -1)
        return chosen

    def _array(self, key: Hashable, make: Any) -> Tensor:
        return on_device(self.work, key, make, self.device)


def _absorb(state: Tensor, word: Tensor) -> Tensor:
    """Returns SplitMix64's hash of a state and a word, as `draw_links` uses it, in signed integers."""
    x = state + (word + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Returns `x >> bits` as for an unsigned integer."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


_MAX_GROUP = 16  # query heads in a tile
_MAX_WIDTH = 512
_HEIGHT = 32  # queries and heads in a tile of one block
_LEAST_BLOCK = 8  # for such tiles


class LinkTiles(NamedTuple):
    """Some tiles: where each pair is, and whether it is seen.

    Each field broadcasts to (tiles, heads of a KV head, height, width). Even unseen pairs are of real
    tokens.
    """

    row: Tensor
    head: Tensor
    query: Tensor
    key: Tensor
    seen: Tensor


def head_groups(heads: tuple[int, ...], sharing: int, most: int = _MAX_GROUP) -> Ints:
    """Returns the heads in rows of equal length, each row with one `head // sharing`.

    >>> head_groups((0, 1, 4, 5), sharing=4).tolist()
    [[0, 1], [4, 5]]
    """
    array = np.array(heads, np.int64)
    common = int(np.gcd.reduce(np.bincount(array // sharing)))
    return array.reshape(-1, max(size for size in range(1, min(most, common) + 1) if common % size == 0))


def link_tiles(links: DeviceLinks, batch_size: int, dims: int, budget: int) -> Iterator[LinkTiles]:
    """Yields tiles that hold each of the pass's pairs once.

    Each yield has about `budget` scores and gathered numbers, where a token has `dims` of the latter.
    """
    work, linked, device = links.work, links.each, links.device
    sharing, queries = links.links.sharing, len(work.batch.queries)
    groups = on_device(work, (linked, sharing), lambda: head_groups(linked.heads, sharing), device)
    rows = on_device(work, "row", lambda: work.batch.queries.row, device)
    last_keys = on_device(work, "last keys", lambda: _last_keys(work.batch), device)
    total = (batch_size if work.batch.rows == 1 else 1) * len(groups) * queries
    height = min(_HEIGHT // groups.shape[1], queries * links.width // links.no_block)
    by_blocks = links.block_keys >= _LEAST_BLOCK and height > 2
    at_once = max(budget // max(links.given, 1), 1)
    for start in range(0, total if links.width else 0, at_once):
        unit = torch.arange(start, min(start + at_once, total), device=device)
        plane, query = unit // queries, unit % queries
        row, heads = plane // len(groups) + rows[query], groups[plane % len(groups)]
        lo, hi = links.keys_of(query[:, None], links.blocks(row, heads[:, 0], query))
        if by_blocks:
            blocks = (len(unit) // queries + 2) * _count_blocks(links)
            owners, lo, hi, is_real = _by_blocks(plane, lo, hi, height, len(work.batch.keys), blocks)
        else:
            owners, is_real = torch.arange(len(unit), device=device)[:, None], torch.ones_like(lo[:, :1]) > 0
        keys = lo.shape[1] * links.block_keys
        lanes, width = heads.shape[1] * owners.shape[1], min(keys, _MAX_WIDTH)
        count = max(budget // (lanes * width + (lanes + width) * dims), 1)
        for first in range(0, len(owners), count):
            some = slice(first, first + count)
            owner = owners[some]
            where = (
                row[owner[:, :1, None, None]],
                heads[owner[:, 0], :, None, None],
                query[owner[:, None, :, None]],
            )
            for column in range(0, keys, width):
                place = torch.arange(column, min(column + width, keys), device=device)
                key = (lo[some, place // links.block_keys] + place % links.block_keys)[:, None, None]
                seen = (key < hi[some, None, None, place // links.block_keys]) & is_real[some, None, :, None]
                # A spare place repeats a key of the query's own batch row: other rows' padding may hold NaN.
                key = key.clamp_(max=last_keys[where[2][:, :, :1]])
                seen &= links.allows(where[0], where[1][:, :1], where[2], key)
                yield LinkTiles(*where, key, seen)


def _last_keys(batch: Batch) -> Ints:
    """Returns the last key of each query's document."""
    return np.maximum(np.searchsorted(batch.keys.document, batch.queries.document, "right") - 1, 0)


def _count_blocks(links: DeviceLinks) -> int:
    """Returns how many blocks of keys the batch has, over all its documents."""
    keys, size = links.work.batch.keys, links.each.block

    def count() -> np.int64:
        return 1 + ((np.diff(keys.document) != 0) | (np.diff(keys.position // size) != 0)).sum()

    return int(links.work.derive((_count_blocks, size), count))


def _by_blocks(
    plane: Tensor, lo: Tensor, hi: Tensor, height: int, keys: int, blocks: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tiles of `height` rows of `lo` that have one block: those rows, its ends, and which rows are not spare.

    The rows link to at most `blocks` blocks, which bounds the tiles where counting them would wait.
    """
    unused = torch.iinfo(torch.int64).max
    block, order = (plane[:, None] * keys + lo).masked_fill_(lo == hi, unused).flatten().sort(stable=True)
    entry = torch.arange(len(block), device=block.device)
    opens = ((entry - torch.searchsorted(block, block)) % height == 0) & (block != unused)
    most = int(opens.sum()) if opens.is_cpu else len(block) // height + min(blocks, len(block))
    first = torch.searchsorted(opens.cumsum(0), torch.arange(1, most + 1, device=block.device))[:, None]
    members = first + torch.arange(height, device=block.device)
    first, listed = first.clamp(max=len(block) - 1), members.clamp(max=len(block) - 1)
    is_real = (members == listed) & (block[listed] == block[first])
    owners = order[torch.where(is_real, listed, first)] // lo.shape[1]
    return owners, lo.flatten()[order[first]], hi.flatten()[order[first]], is_real
