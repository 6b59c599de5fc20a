"""Builds the arrays of a linked pass that do not depend on its links: its queries and its blocks of keys.

In a **linked pass** (`links`, `random`, `top`), each query has a row of **links**, which are chosen at run
time. Link `x` stands for the **block** of keys in the query's document with `position // block == x`. The
query sees those of them that are also in one of its **intervals** of keys.

A **unit** is a few consecutive queries that have one row of links. Blocks are numbered through the whole
batch, and a **span** is a few consecutive ones in one document. `linked.py` builds these tables once for each
batch, and the kernels for links read them as a `LinkLayout`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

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


class LinkLayout(NamedTuple):
    """The arrays on the device, of int32. Queries and keys are numbered among the batch's real tokens."""

    # (units, 7): first query, last query, batch row, row of links, first link, end link, link 0's block
    units: Tensor
    draws: Tensor  # (units, 3) of int64: the seed, the blocks to draw from, and how many to take
    heads: Tensor  # (groups, heads): those of a group have one KV head and the same links
    query_slots: Tensor  # each query's index along Q's sequence axis
    bounds: Tensor  # (queries, intervals, 2): where an interval of keys starts, and its length
    blocks: Tensor  # (blocks, 2): where each starts and stops among the keys
    block_slots: Tensor  # of each block's first key
    key_slots: Tensor
    key_blocks: Tensor  # each key's block


@dataclass(frozen=True, eq=False)
class LinkTables:
    """A `LinkLayout` packed into one table, with the sizes that the host needs for its launches."""

    table: Table
    places: tuple[slice, ...]  # the table's words for each field of `LinkLayout`
    units: int
    spans: int
    intervals: int
    used_blocks: int  # that have keys

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def use(self) -> LinkLayout:
        """Returns the arrays, as views of the table on the device."""
        words = self.table.use()
        units, draws, *others = (words[place] for place in self.places)
        return LinkLayout(units, draws.view(torch.int64), *others)


def link_tables(
    batch: Batch, links: BoundLinks, groups: Ints, unit: int, block: int, span: int, device: torch.device
) -> LinkTables:
    """Builds and uploads a linked pass's tables. `groups` is `LinkLayout.heads`.

    A unit has at most `unit` queries, a block has `block` positions, and a span has `span` blocks.
    """
    linked = links.pass_
    queries = batch.queries
    keys = batch.keys
    link_row = links.rows.of_query

    # Cut each run of queries that have one document and one row of links into units.
    runs = np.flatnonzero(np.append(True, (np.diff(link_row) != 0) | (np.diff(queries.document) != 0)))
    run, rank = spread(-(-np.diff(runs, append=len(link_row)) // unit))
    first = runs[run] + unit * rank
    last = np.append(first[1:], len(link_row)) - 1
    document = queries.document[first]

    # A unit's allowed keys lie in the links from `lo` up to `hi`. `linked.lo` and `linked.hi` count keys.
    is_used = linked.lo < linked.hi
    first_key = np.minimum.reduceat(np.where(is_used, linked.lo, len(keys) - 1).min(axis=0), first)
    end_key = np.maximum.reduceat(np.where(is_used, linked.hi, 0).max(axis=0), first)
    sees_any = end_key > 0
    lo = np.where(sees_any, keys.position[first_key] // block, 0)
    hi = np.where(sees_any, keys.position[end_key - 1] // block + 1, 0)

    # Only such blocks get a number: in each document, those from `least` to `most`, padded to whole spans.
    least, most = np.zeros((2, max(keys.document[-1], document[-1]) + 1), np.int64)
    np.maximum.at(most, document, hi)
    least[:] = most
    np.minimum.at(least, document[hi > 0], lo[hi > 0])
    counts = -(-(most - least) // span) * span
    base = np.cumsum(counts) - counts - least  # link `x` of document `d` is block `base[d] + x`

    # Find each block's first and last keys, by a search for (document, position) as one integer.
    owner, rank = spread(counts)
    ends = np.minimum((least[owner] + rank + np.arange(2)[:, None]) * block, _LOW_BITS)
    blocks = np.searchsorted((keys.document << 32) + keys.position, (owner.astype(np.int64) << 32) + ends)

    draws = np.zeros(1)  # never read, where a table gives the links
    if isinstance(linked.source, Draws):
        draws = np.stack([of_queries[first] for of_queries in linked.source[1:]], axis=1)
    bounds = _bounds(linked)
    arrays = {
        "units": np.stack([first, last, queries.row[first], link_row[first], lo, hi, base[document]], axis=1),
        "draws": draws,
        "heads": groups,
        "query_slots": queries.slot,
        "bounds": bounds,
        "blocks": blocks.T,
        "block_slots": keys.slot.take(blocks[0], mode="clip"),
        "key_slots": keys.slot,
        "key_blocks": keys.position // block + base[keys.document],
    }
    packer = Packer()
    places = []
    for name in LinkLayout._fields:
        dtype = np.dtype(np.int64 if name == "draws" else np.int32)
        start = packer.add(arrays[name], dtype)
        places.append(slice(start, start + arrays[name].size * dtype.itemsize // 4))
    return LinkTables(
        table=packer.upload(device),
        places=tuple(places),
        units=len(first),
        spans=len(owner) // span,
        intervals=bounds.shape[1],
        used_blocks=int((blocks[0] < blocks[1]).sum()),
    )


def _bounds(linked: LinkedPass) -> Ints:
    """Returns `LinkLayout.bounds`. Empty intervals go last, and those that no query needs are cut."""
    lengths = np.maximum(linked.hi - linked.lo, 0)
    order = np.argsort(lengths == 0, axis=0, kind="stable")[: np.count_nonzero(lengths, axis=0).max()]
    return np.stack([np.take_along_axis(x, order, 0).T for x in (linked.lo, lengths)], axis=2)
