"""Follows a linked pass in torch ops, on any device, and never waits for that device.

A linked pass shows each query the blocks of keys that its row of links names, less the pairs that other
passes have. `DeviceLinks` gives those blocks, their keys, and the test of a pair; `tiles.py` builds tiles
from them.

`row`, `head`, `query` and `key` are int64 tensors that broadcast: the batch row, the query head, and
tokens of the workload's batch.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.links.binding import BoundLinks
from attnspec.backends.upload import Table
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
