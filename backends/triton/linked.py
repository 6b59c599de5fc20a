"""Launches the kernels of a linked pass, in which each query's blocks of keys are chosen at run time.

The patterns `links`, `random` and `top` give each query a list of **links**, each a block of keys. The host
never reads them. Shapes alone decide the launches, so a new table of links causes no wait and no compiling.

A **row** is a query on a head, and an **item** is the few rows that share one list. A **span** is a few
consecutive blocks, and a **plane** is one KV head of one batch row. For each chunk of items,
`kernels/link_lists.py` makes the lists and sorts them into **buckets**, one for each block or span of each
plane. The attention kernels then follow them (`kernels/link_walk.py`), and add to the results so far.
`launch.py` calls this after the planned passes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.backends.links import BoundLinks
from attnspec.backends.links.tensors import DeviceLinks, head_groups, link_sizes
from attnspec.backends.triton import tuning
from attnspec.backends.triton.arguments import OPTIONS, CallArguments, grid, launch_tiles, strides
from attnspec.backends.triton.covering import Walk
from attnspec.backends.triton.kernels import link_lists, link_walk
from attnspec.backends.triton.kernels.link_lists import NO_LINK, WORDS, Sorted
from attnspec.backends.triton.kernels.link_walk import LinkLists, Total
from attnspec.backends.triton.kernels.results import MERGED_ROWS
from attnspec.backends.triton.kernels.walk import Pages, Strided, Variant, encode_unspecialized
from attnspec.backends.triton.link_tables import LinkTables, link_tables
from attnspec.backends.triton.tuning import Kernel, Shape, Tuning, padded
from attnspec.compiler.plan import Draws
from attnspec.compiler.planner.build import Workload

# The links in a chunk, and its keys where each must be tested. These bound the memory that lists take.
_LINKS_AT_ONCE = 2**24
_TESTS_AT_ONCE = 2**22
_DESCRIBED_ROWS = 256  # by one program
_MOST_ROWS = 128  # of an item
_MOST_SPAN = 64  # blocks, each with a bit of an int64


class ItemChunk(NamedTuple):
    """Consecutive items, with their lists on the device."""

    records: Tensor  # (items, link_lists.WORDS)
    ascending: Tensor  # (items, width): each one's blocks in order, and then `NO_LINK`
    links: Tensor  # the same, with `NO_LINK` in the place of repeats
    planes: int  # that the items reach


class LinkedLauncher:
    """Launches the kernels of one linked pass, for one call.

    Forward and dQ hold rows and stream keys, in one of three ways:

    - An item that fills enough of a tile walks over its own links.
    - Small items with large blocks go `by_blocks`: they are sorted by block, in one launch, or turn, for each
      link.
    - Else they are `listed`: each row walks over its own keys, with no tiles.

    dK and dV hold a span of keys, and stream the items that link to it.
    """

    def __init__(
        self,
        work: Workload,
        links: BoundLinks,
        q: Tensor,
        tunings: dict[Kernel, Tuning],
        arguments: CallArguments,
        pages: Pages | None,
    ) -> None:
        self.work = work
        self.links = links
        self.tunings = tunings
        self.arguments = arguments
        self.pages = pages
        self.device = q.device
        linked = links.pass_
        batch = work.batch

        self.groups = head_groups(linked.heads, links.sharing, _MOST_ROWS)  # (groups, an item's heads)
        heads = self.groups.shape[1]
        self.block, self.links_per_query = link_sizes(work, links)
        self.width = self.links_per_query  # of an item's list
        queries = min(_power_of_two(linked.query_block), _MOST_ROWS // _power_of_two(heads))  # of an item
        self.tests = None
        if linked.outside or links.earlier:
            # Kernels test only intervals. With other tests, the links become a list of keys for each query.
            self.tests = DeviceLinks(work, links, q.device)
            self.width *= self.block
            self.block = 1
            queries = 1
        self.rows = queries * heads  # of an item

        self.key_shape = _fitting(tunings["grad_kv"], max(self.block, _MOST_SPAN))
        self.span = max(min(self.key_shape.held, _MOST_SPAN) // self.block, 1)
        # Links are read in the pattern's own blocks. With tests, the kernels get blocks of one key.
        self.source_tables = self._tables(queries, linked.block)
        self.tables = self._tables(queries, 1) if self.tests else self.source_tables
        self.source_layout = self.source_tables.use()
        self.layout = self.tables.use()
        # A link from one query to one key is tested as the lists are made, so kernels need no intervals.
        self.is_tested = queries == 1 and (linked.block == 1 or self.tests is not None)
        self.queries = queries
        self.intervals = 0 if self.is_tested else self.tables.intervals
        self.words = link_walk.ROW_WORDS.value + 2 * self.intervals  # that describe a row
        self.items = len(q) // batch.rows * len(self.groups) * self.tables.units

        # The rows that a block of one KV head gets in a turn, if links fall evenly.
        kv_heads = len({head // arguments.group for head in linked.heads})
        all_rows = len(batch.queries) * len(linked.heads)
        self.per_block = all_rows // (kv_heads * self.tables.used_blocks)
        self.by_blocks = self.rows <= 16 and self.block >= 8 * self.rows and self.per_block >= 16
        self.listed = self.rows < 4 and not self.by_blocks
        # Whether one launch writes every row of the output and of dQ.
        self.is_complete = not self.by_blocks and all_rows == batch.rows * q.shape[1] * q.shape[2]

    @property
    def pairs(self) -> int:
        """The most pairs of a query and a key that the pass can have."""
        return self.items * self.rows * self.width * self.block

    def chunks(self) -> Iterator[ItemChunk]:
        """Makes the items' lists on the device, and yields them a chunk at a time."""
        at_once = _TESTS_AT_ONCE if self.tests else _LINKS_AT_ONCE
        step = max(at_once // max(self.width, self.rows * self.words), 1)
        for start in range(0, self.items, step):
            stop = min(start + step, self.items)
            records, ascending = self._read(start, stop - start)
            links = link_lists.without_repeats(ascending)
            if self.tests:
                keys = link_lists.allowed_keys(self.tests, records, links, self.source_layout, self.layout)
                links = ascending = keys.sort().values
            yield ItemChunk(records, ascending, links, self._plane(stop - 1) - self._plane(start) + 1)

    def over_rows(self, kernel: Kernel, chunk: ItemChunk, general: Variant, *rest: object) -> None:
        """Runs a kernel that holds rows, on a chunk: forward, dQ or the gradients of a score's tables.

        `general` is the call's compile-time options, and `rest` the kernel's arguments after Q, K and V.
        """
        choice = self.tunings[kernel]
        items = len(chunk.links)
        if self.by_blocks:
            shape = _fitting(choice, max(self.per_block // 2, 64))
            blocks = self.tables.spans * self.span
            order = link_lists.by_turns(chunk.records, chunk.links, blocks, chunk.planes)
            buckets = blocks * chunk.planes
            counts = None
        else:
            shape = choice.lists if self.listed else _fitting(choice, self.rows)
            order = None
            buckets = 0
            counts = (chunk.ascending != NO_LINK.value).sum(1, dtype=torch.int32)
        # A segment is `cut` items, and takes `tiles` programs. Each bucket starts one more segment.
        cut = max(shape.held // self.rows, 1) if self.listed or self.by_blocks else 1
        tiles = -(-cut * self.rows // shape.held)
        segments = -(-items // cut) + buckets
        variant = self._variant(general)._replace(
            walk=int(Walk.LISTED if self.listed else Walk.GATHERED),
            lanes=min(_power_of_two(self.block), shape.streamed),
        )
        for turn in range(self.width if self.by_blocks else 1):
            lists = self._lists(
                chunk, items, counts=counts, order=order, buckets=buckets, turn=turn, cut=cut, tiles=tiles
            )
            launch_tiles(kernel, segments * tiles, (lists, *self.arguments, *rest), variant, shape, choice)

    def over_keys(
        self, chunk: ItemChunk, general: Variant, inputs: tuple[Strided, Tensor], *outputs: Tensor
    ) -> None:
        """Adds a chunk's terms to `outputs`, which are dK and dV.

        `inputs` are the output's gradient and the queries' statistics.
        """
        choice = self.tunings["grad_kv"]
        shape = self.key_shape
        spans = self.tables.spans
        grad_out, statistics = inputs
        order = link_lists.by_spans(
            chunk.records, chunk.ascending, chunk.links, self.span, spans, chunk.planes
        )
        assert order.items is not None
        entries = order.items.numel()
        buckets = spans * chunk.planes
        tiles = -(-self.span * self.block // shape.held)  # for a span's keys

        # A span that most queries link to is shared out, `cut` entries to a program, so that it does not
        # run on after the others. Each cut leaves a part, which is added in afterwards.
        shortest = -(-choice.shortest_split * shape.streamed // self.rows)
        cut = min(max(-(-entries * tiles // (4 * choice.workers)), shortest), 2**20)
        cuts = -(-entries // cut)
        part_rows = cuts * tiles * shape.held
        totals = [Total(grad, grad, parts=grad.new_empty((part_rows, grad.shape[3]))) for grad in outputs]
        lists = self._lists(chunk, entries, order=order, buckets=buckets, cut=cut, tiles=tiles)
        arguments = lists, *self.arguments, grad_out, self._describe(chunk, statistics), *totals
        launch_tiles("grad_kv", (cuts + buckets) * tiles, arguments, self._variant(general), shape, choice)
        if cuts <= 1:
            return
        call = self.arguments
        rows = min(MERGED_ROWS.value, shape.held)
        for total in totals:
            dim = total.carry.shape[3]
            link_walk.linked_merge_kernel[grid(buckets * tiles * shape.held // rows)](
                *(lists, call.heads, call.group, call.q_length, call.k_length),
                *(shape.held, total, rows, dim, padded(dim)),
                num_warps=tuning.joining_warps(dim),
                **OPTIONS,
            )

    def _describe(self, chunk: ItemChunk, statistics: Tensor) -> Tensor:
        """Returns, for each of the chunk's rows, all that dK and dV need of it, side by side."""
        items = len(chunk.records)
        _, heads, q_length, _ = statistics.shape
        described = chunk.records.new_empty((items * self.rows, self.words))
        link_walk.linked_rows_kernel[grid(-(-len(described) // _DESCRIBED_ROWS))](
            *(self._lists(chunk, items), heads, q_length, items, statistics, described),
            *(self.queries, self.groups.shape[1], self.intervals, _DESCRIBED_ROWS),
            **OPTIONS,
        )
        return described

    def _variant(self, general: Variant) -> Variant:
        """Returns the call's compile-time options, with the form of this pass's items."""
        heads = self.groups.shape[1]
        return general._replace(
            linked=True, item_queries=self.queries, item_heads=heads, intervals=self.intervals
        )

    def _lists(
        self,
        chunk: ItemChunk,
        entries: int,
        *,
        counts: Tensor | None = None,
        order: Sorted | None = None,
        buckets: int = 0,
        turn: int = 0,
        cut: int = 1,
        tiles: int = 1,
    ) -> LinkLists:
        """Returns the argument that tells a kernel its work. Its fields explain the parameters."""
        numbers = self.width, self.block, self.span, self.tables.spans, entries, buckets, turn, cut, tiles
        order = order or Sorted(None, None, None)  # Triton 3.6 cannot compare a tuple that holds None
        tensors = self.layout, chunk.records, chunk.links, counts, order
        return LinkLists._make((*tensors, *map(encode_unspecialized, numbers), self.pages))

    def _read(self, start: int, items: int) -> tuple[Tensor, Tensor]:
        """Reads or draws the links of the items from `start`. Returns their records and sorted blocks."""
        heads = self.arguments.heads
        group = self.arguments.group
        table = self.links.table
        source = self.links.pass_.source
        records = torch.empty((items, WORDS.value), dtype=torch.int32, device=self.device)
        links = torch.empty((items, self.links_per_query), dtype=torch.int32, device=self.device)
        of_table: tuple[
            Tensor | int | None, ...
        ]  # it, its strides, and the query heads for each of its heads
        if table is None:
            of_table = None, 0, 0, 0, 0, 1
            links_at_once = padded(self.links_per_query)  # a draw must see all the earlier ones
        else:
            of_table = table, *strides(table), heads // table.shape[1]
            links_at_once = padded(min(self.links_per_query, 256))
        items_at_once = max(512 // links_at_once, 1)
        layer = source.layer if isinstance(source, Draws) else 0
        intervals = self.source_tables.intervals if self.is_tested and not self.tests else 0
        link_lists.links_kernel[grid(-(-items // items_at_once))](
            *(*of_table, self.links.first_row, layer, start, items, self.links_per_query),
            *(self.source_tables.units, *self.groups.shape, group, heads // group, self._plane(start)),
            *(self.source_layout, records, links, items_at_once, links_at_once, intervals),
            **OPTIONS,
        )
        return records, links.sort().values

    def _plane(self, item: int) -> int:
        """Returns an item's plane. Items are numbered by batch row, then group of heads, then queries."""
        copy, head_group = divmod(item // self.source_tables.units, len(self.groups))
        return int(copy * self.arguments.heads + self.groups[head_group, 0]) // self.arguments.group

    def _tables(self, queries: int, block: int) -> LinkTables:
        """Returns the tables for items of so many queries, and blocks of that size. They are built once."""
        links = self.links
        sizes = queries, block, self.span, self.device
        key = LinkTables, links.pass_, links.rows, links.sharing, *sizes
        return self.work.derive(key, lambda: link_tables(self.work.batch, links, self.groups, *sizes))


def _fitting(choice: Tuning, rows: int) -> Shape:
    """Returns the largest tile that so many rows fill more than half of, or else the smallest."""
    return next((shape for shape in choice.shapes if shape.held < 2 * rows), choice.shapes[-1])


def _power_of_two(size: int) -> int:
    """Returns the least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
