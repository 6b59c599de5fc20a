"""Follows a linked pass in torch ops, on any device, and never waits for that device.

A linked pass shows each query the blocks of keys that its row of links names, less the pairs that other
passes have. `DeviceLinks` gives those blocks, their keys, and the test of a pair. `link_tiles` builds tiles
from them, for the `blocksparse` backend and for counting FLOPs.

`row`, `head`, `query` and `key` are int64 tensors that broadcast: the batch row, the query head, and
tokens of the workload's batch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from attnspec.backends.links.binding import BoundLinks
from attnspec.backends.upload import Table
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Draws, Pass
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.build import Workload

_LOW_BITS = 2**32 - 1
_MAX_GROUP = 16  # query heads in a tile
_MAX_WIDTH = 512  # keys in a tile
_SHARED_TILE_HEIGHT = 32  # queries times heads, in a tile whose queries share one block
_LEAST_SHARED_BLOCK = 8  # keys; smaller blocks are not worth sharing


def on_device(work: Workload, key: Hashable, make: Callable[[], ArrayLike], device: torch.device) -> Tensor:
    """Returns the array `make()` on the device. It is copied once, and kept with the workload under `key`."""

    def upload() -> Table:
        with torch.inference_mode(False):
            return Table(torch.from_numpy(np.array(make(), order="C")), device)

    return work.derive((on_device, key, device), upload).use()


def pass_in_tensors(pass_: Pass, move: Callable[[NDArray[Any]], Any]) -> Pass:
    """Returns the pass with its intervals and mask as `move` gives them, so that `visible` runs in torch."""
    mask = pass_.mask
    if mask is not None:
        mask = type(mask)(*(move(getattr(mask, field.name)) for field in fields(mask)))
    return replace(pass_, lo=move(pass_.lo), hi=move(pass_.hi), mask=mask)


def link_sizes(work: Workload, links: BoundLinks) -> tuple[int, int]:
    """Returns the most keys that a block has, and the most links that a query has."""
    pass_ = links.pass_
    block_keys = min(pass_.block, _longest_document(work))
    if isinstance(pass_.source, Draws):
        return block_keys, int(work.derive((pass_, "count"), pass_.source.links.max))
    assert links.table is not None
    return block_keys, links.table.shape[3]


def _longest_document(work: Workload) -> int:
    return int(work.derive(_longest_document, lambda: work.batch.keys.position.max() + 1))


class DeviceLinks:
    """One linked pass with its table, and the plan's arrays on a device."""

    def __init__(self, work: Workload, links: BoundLinks, device: torch.device) -> None:
        self.work = work
        self.bound = links
        self.pass_ = links.pass_
        self.device = device
        self.earlier = [DeviceLinks(work, earlier, device) for earlier in links.earlier]
        keys = work.batch.keys
        self._query_documents = self.array("document", lambda: work.batch.queries.document)
        # Each key's document and position in one number. These ascend, so they can be searched.
        self._key_codes = self.array("key codes", lambda: (keys.document << 32) + keys.position)
        self.block_keys, self.links_per_query = link_sizes(work, links)
        self.no_block = -(-_longest_document(work) // self.pass_.block)  # the first that no document has
        self.most_blocks = min(self.links_per_query, self.no_block)  # distinct ones, for a query

    def array(self, key: Hashable, make: Callable[[], ArrayLike]) -> Tensor:
        """Returns the array `make()` on the device, as `on_device` does."""
        return on_device(self.work, key, make, self.device)

    def blocks(self, row: Tensor, head: Tensor, query: Tensor) -> Tensor:
        """Returns each query's distinct blocks on a new last axis: ascending, then `no_block` as padding."""
        table = self.bound.table
        table_row = self._move(self.bound.rows.of_query)[query] - self.bound.first_row
        if table is None:
            blocks = self._draw(head, query, table_row)
        else:
            table_head = head * table.shape[1] // self.work.batch.heads
            blocks = table[row * (table.shape[0] > 1), table_head, table_row].long()
        blocks = blocks.masked_fill((blocks < 0) | (blocks > self.no_block), self.no_block).sort().values
        if table is None:  # drawn links never repeat
            return blocks
        blocks[..., 1:].masked_fill_(blocks[..., 1:] == blocks[..., :-1], self.no_block)
        return blocks.sort().values[..., : self.most_blocks]

    def keys_of(self, query: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        """Returns where that block of the query's document starts and ends among the keys."""
        document = self._query_documents[query] << 32

        def first_key(number: Tensor) -> Tensor:
            position = (number * self.pass_.block).clamp(max=_LOW_BITS)
            return torch.searchsorted(self._key_codes, (document + position).contiguous())

        return first_key(block), first_key(block + 1)

    def allows(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Returns whether the pass has each pair, given that it is linked. Only `key` has a last axis."""
        allowed = self._is_open(query, key)
        for earlier in self.earlier:  # a pair that an earlier term links to is that term's
            blocks = earlier.blocks(row[..., 0], head[..., 0], query[..., 0]).expand(*allowed.shape[:-1], -1)
            position = self._key_codes[key] & _LOW_BITS
            key_block = (position // earlier.pass_.block).expand(allowed.shape).contiguous()
            at = torch.searchsorted(blocks.contiguous(), key_block).clamp_(max=earlier.most_blocks - 1)
            allowed &= ~((blocks.gather(-1, at) == key_block) & earlier._is_open(query, key))
        return allowed

    def _is_open(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns whether a link could show each pair: it is in the intervals, and in no pass `outside`."""
        is_open: Any = Intervals(self._move(self.pass_.lo), self._move(self.pass_.hi)).contains(query, key)
        for pass_ in self.pass_.outside:
            is_open &= ~self._is_in(pass_, query, key)
        return is_open

    def _is_in(self, pass_: Pass, query: Tensor, key: Tensor) -> Tensor:
        """Returns whether a planned pass has each pair. A token that it lacks has the place -1."""
        query_place = self.array((pass_, "queries"), lambda: pass_.places(self.work.batch)[0])[query].long()
        key_place = self.array((pass_, "keys"), lambda: pass_.places(self.work.batch)[1])[key].long()
        seen: Any = pass_in_tensors(pass_, self._move).visible(query_place, key_place)
        return seen & (query_place >= 0)

    def _draw(self, head: Tensor, query: Tensor, table_row: Tensor) -> Tensor:
        """Returns the links that `draw_links` would, by Floyd's sampling, in signed integers that wrap."""
        draws = self.pass_.source
        assert isinstance(draws, Draws)
        seed, blocks, count = self.array((self.pass_, "draws"), lambda: draws[1:])[:, query]
        state = torch.zeros_like(seed)
        for word in seed, torch.full_like(seed, draws.layer), head, table_row:
            state = _absorb(state, word)
        chosen = state.new_empty((*state.shape, self.links_per_query))
        for step in range(self.links_per_query):
            choices = blocks - count + step + 1
            word = _absorb(state, torch.full_like(seed, step))
            # The unsigned word modulo `choices`, from its two halves.
            pick = (_shifted(word, 32) % choices * (2**32 % choices) + (word & _LOW_BITS)) % choices
            is_taken = (chosen[..., :step] == pick[..., None]).any(-1)
            chosen[..., step] = torch.where(is_taken, choices - 1, pick).masked_fill_(step >= count, -1)
        return chosen

    def _move(self, array: NDArray[Any]) -> Any:
        """Returns an array that the workload owns, on the device. It lives as long, so its id names it."""
        return self.array(id(array), lambda: array)


def _absorb(state: Tensor, word: Tensor) -> Tensor:
    """Returns SplitMix64's hash of a state and a word, as `draw_links` uses it, in signed integers."""
    x = state + (word + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Returns `x >> bits` as for an unsigned integer."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


class LinkTiles(NamedTuple):
    """Some tiles: where each pair is, and whether it is seen.

    Each field broadcasts to (tiles, heads of a KV head, height, width). Even unseen pairs are of real tokens.
    """

    row: Tensor
    head: Tensor
    query: Tensor
    key: Tensor
    seen: Tensor


class _Strips(NamedTuple):
    """Strips of pairs, from which tiles are cut. A strip is some units by all the keys of some blocks."""

    units: Tensor  # (strips, height)
    is_real: Tensor  # (strips, height): False where a unit only pads its strip
    lo: Tensor  # (strips, blocks): where each block starts among the keys
    hi: Tensor  # and where it ends


def head_groups(heads: tuple[int, ...], sharing: int, most: int = _MAX_GROUP) -> Ints:
    """Returns the heads in rows of one length up to `most`, each row with one `head // sharing`.

    >>> head_groups((0, 1, 4, 5), sharing=4).tolist()
    [[0, 1], [4, 5]]
    """
    array = np.array(heads, np.int64)
    common = int(np.gcd.reduce(np.bincount(array // sharing)))
    return array.reshape(-1, max(size for size in range(1, min(most, common) + 1) if common % size == 0))


def link_tiles(links: DeviceLinks, batch_size: int, dims: int, budget: int) -> Iterator[LinkTiles]:
    """Yields tiles that hold each of the pass's pairs once.

    Each yield has about `budget` scores and gathered numbers, where a token has `dims` of the latter.

    A **unit** is one query in one **plane**, which is a group of heads in a batch row. Where blocks are large
    and often linked to, a tile is one block with several units, so that its keys are gathered once. Else it
    is one unit with all its keys.
    """
    batch = links.work.batch
    queries = len(batch.queries)
    sharing = links.bound.sharing
    groups = links.array((links.pass_, sharing), lambda: head_groups(links.pass_.heads, sharing))
    batch_rows = links.array("row", lambda: batch.queries.row)
    copies = batch_size if batch.rows == 1 else 1  # one planned row may stand for all
    units = copies * len(groups) * queries if links.most_blocks else 0
    queries_per_block = queries * links.most_blocks // links.no_block
    height = min(_SHARED_TILE_HEIGHT // groups.shape[1], queries_per_block)
    units_at_once = max(budget // max(links.links_per_query, 1), 1)
    for start in range(0, units, units_at_once):
        unit = torch.arange(start, min(start + units_at_once, units), device=links.device)
        plane = unit // queries
        query = unit % queries
        row = plane // len(groups) + batch_rows[query]
        heads = groups[plane % len(groups)]
        lo, hi = links.keys_of(query[:, None], links.blocks(row, heads[:, 0], query))
        if links.block_keys >= _LEAST_SHARED_BLOCK and height > 2:
            strips = _strips_by_block(links, plane, lo, hi, height)
        else:
            strips = _Strips(unit[:, None] - start, torch.ones_like(lo[:, :1], dtype=torch.bool), lo, hi)
        yield from _cut_strips(links, strips, row, heads, query, dims, budget)


def _strips_by_block(links: DeviceLinks, plane: Tensor, lo: Tensor, hi: Tensor, height: int) -> _Strips:
    """Returns strips of one block, each with up to `height` units of one plane that link to it.

    `lo` and `hi` are (units, links): the keys of each link. An entry is one link of one unit.
    """
    batch = links.work.batch
    unused = torch.iinfo(torch.int64).max  # sorts last
    block = (plane[:, None] * len(batch.keys) + lo).masked_fill_(lo == hi, unused)
    block, order = block.flatten().sort(stable=True)
    entries = len(block)
    rank_in_block = torch.arange(entries, device=links.device) - torch.searchsorted(block, block)
    opens_strip = (rank_in_block % height == 0) & (block != unused)
    if opens_strip.is_cpu:
        count = int(opens_strip.sum())
    else:  # counting would wait for the device. Each block of each plane leaves at most one short strip
        planes = len(plane) // len(batch.queries) + 2
        count = entries // height + min(planes * _count_blocks(links), entries)
    strip_number = torch.arange(1, count + 1, device=links.device)[:, None]
    first = torch.searchsorted(opens_strip.cumsum(0), strip_number)
    members = first + torch.arange(height, device=links.device)
    first = first.clamp(max=entries - 1)
    listed = members.clamp(max=entries - 1)
    is_real = (members == listed) & (block[listed] == block[first])
    units = order[torch.where(is_real, listed, first)] // lo.shape[1]
    return _Strips(units, is_real, lo.flatten()[order[first]], hi.flatten()[order[first]])


def _cut_strips(
    links: DeviceLinks, strips: _Strips, row: Tensor, heads: Tensor, query: Tensor, dims: int, budget: int
) -> Iterator[LinkTiles]:
    """Yields the strips' tiles. `row`, `heads` and `query` have an entry for each unit."""
    last_keys = links.array("last keys", lambda: _last_keys(links.work.batch))
    keys = strips.lo.shape[1] * links.block_keys
    width = min(keys, _MAX_WIDTH)
    lanes = heads.shape[1] * strips.units.shape[1]
    at_once = max(budget // (lanes * width + (lanes + width) * dims), 1)
    for first in range(0, len(strips.units), at_once):
        units, is_real, lo, hi = (field[first : first + at_once] for field in strips)
        tile_row = row[units[:, :1, None, None]]
        tile_heads = heads[units[:, 0], :, None, None]
        tile_query = query[units[:, None, :, None]]
        for column in range(0, keys, width):
            place = torch.arange(column, min(column + width, keys), device=links.device)
            block = place // links.block_keys
            key = lo[:, None, None, block] + place % links.block_keys
            seen = (key < hi[:, None, None, block]) & is_real[:, None, :, None]
            # A spare place repeats a key of the query's own batch row: other rows' padding may hold NaN.
            key.clamp_(max=last_keys[tile_query[:, :, :1]])
            seen &= links.allows(tile_row, tile_heads[:, :1], tile_query, key)
            yield LinkTiles(tile_row, tile_heads, tile_query, key, seen)


def _last_keys(batch: Batch) -> Ints:
    """Returns the last key of each query's document."""
    return np.maximum(np.searchsorted(batch.keys.document, batch.queries.document, "right") - 1, 0)


def _count_blocks(links: DeviceLinks) -> int:
    """Returns how many blocks of keys the batch has, over all its documents."""
    keys = links.work.batch.keys
    size = links.pass_.block

    def count() -> np.int64:
        return 1 + ((np.diff(keys.document) != 0) | (np.diff(keys.position // size) != 0)).sum()

    return int(links.work.derive((_count_blocks, size), count))
