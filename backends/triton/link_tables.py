"""What kernels need of a linked pass that no table changes: its rows of queries and its blocks of keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.links import BoundLinks
from attnspec.backends.triton.tables import Packer
from attnspec.backends.upload import Table
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Draws, LinkedPass
from attnspec.compiler.plan.tiling import spread

_LOW_BITS = 2**32 - 1


class Layout(NamedTuple):
    """Tensors of int32. A unit is a few consecutive queries that have one row of links."""

    units: Any  # (units, 7): first and last query, batch row, row of links, range of links, link 0's block
    draws: Any  # (units, 3) of int64: the seed, the blocks to draw from, and how many to take
    heads: Any  # (groups, heads): those of a group have one KV head and the same links
    query_slots: Any
    bounds: Any  # (queries, intervals, 2): where an interval of keys starts, and its length
    blocks: Any  # (blocks, 2): where each starts and stops among the keys
    block_slots: Any  # of each block's first key
    key_slots: Any
    key_blocks: Any


@dataclass(frozen=True, eq=False)
class LinkTables:
    """Blocks are numbered through the whole batch. A span is a few of them, and lies in one document."""

    table: Table
    places: tuple[slice, ...]
    units: int
    spans: int
    intervals: int
    used_blocks: int  # that have keys

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def use(self) -> Layout:
        words = self.table.use()
        found: list[Tensor] = [words[place] for place in self.places]
        return Layout(found[0], found[1].view(torch.int64), *found[2:])


def link_tables(
    batch: Batch, links: BoundLinks, groups: Ints, unit: int, block: int, span: int, device: torch.device
) -> LinkTables:
    """A unit has at most `unit` queries, a block has `block` positions, and a span has `span` blocks."""
    each, queries, keys, row = links.each, batch.queries, batch.keys, links.rows.of_query
    runs = np.flatnonzero(np.append(True, (np.diff(row) != 0) | (np.diff(queries.document) != 0)))
    run, rank = spread(-(-np.diff(runs, append=len(row)) // unit))
    first = runs[run] + unit * rank
    last, document = np.append(first[1:], len(row)) - 1, queries.document[first]

    # Only the blocks between a unit's first and last allowed keys count, and only such blocks get a number.
    is_used = each.lo < each.hi
    lo = np.minimum.reduceat(np.where(is_used, each.lo, len(keys) - 1).min(axis=0), first)
    hi = np.maximum.reduceat(np.where(is_used, each.hi, 0).max(axis=0), first)
    lo, hi = (
        np.where(hi > 0, x, 0) for x in (keys.position[lo] // block, keys.position[hi - 1] // block + 1)
    )
    least, most = np.zeros((2, max(keys.document[-1], document[-1]) + 1), np.int64)
    np.maximum.at(most, document, hi)
    least[:] = most
    np.minimum.at(least, document[hi > 0], lo[hi > 0])
    counts = -(-(most - least) // span) * span
    base = np.cumsum(counts) - counts - least
    owner, rank = spread(counts)
    ends = np.minimum((least[owner] + rank + np.arange(2)[:, None]) * block, _LOW_BITS)
    blocks = np.searchsorted((keys.document << 32) + keys.position, (owner.astype(np.int64) << 32) + ends)

    bounds = _bounds(each)
    arrays = Layout(
        np.stack([first, last, queries.row[first], row[first], lo, hi, base[document]], axis=1),
        np.stack([x[first] for x in each.source[1:]], axis=1)
        if isinstance(each.source, Draws)
        else np.zeros(1),
        groups,
        queries.slot,
        bounds,
        blocks.T,
        keys.slot.take(blocks[0], mode="clip"),
        keys.slot,
        keys.position // block + base[keys.document],
    )
    packer, places = Packer(), []
    for name, array in arrays._asdict().items():
        start = packer.add(array, np.int64 if name == "draws" else np.int32)
        places.append(slice(start, start + array.size * (1 + (name == "draws"))))
    sizes = len(first), len(owner) // span, bounds.shape[1], int((blocks[0] < blocks[1]).sum())
    return LinkTables(packer.upload(device), tuple(places), *sizes)


def _bounds(each: LinkedPass) -> Ints:
    """Each query's empty intervals go last, and those that no query needs are dropped."""
    lengths = np.maximum(each.hi - each.lo, 0)
    order = np.argsort(lengths == 0, axis=0, kind="stable")[: np.count_nonzero(lengths, axis=0).max()]
    return np.stack([np.take_along_axis(x, order, 0).T for x in (each.lo, lengths)], axis=2)
