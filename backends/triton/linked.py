"""The launches of a linked pass. Shapes alone decide them, so a new table costs the host nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec.backends.links import BoundLinks
from attnspec.backends.links.tensors import DeviceLinks, link_sizes
from attnspec.backends.links.tiles import head_groups
from attnspec.backends.triton import link_kernels, link_lists, tuning
from attnspec.backends.triton.arguments import OPTIONS, grid, launch_options, redone, strides
from attnspec.backends.triton.covering import Walk
from attnspec.backends.triton.link_kernels import Form, Lists, Total
from attnspec.backends.triton.link_lists import NO_LINK, WORDS, Sorted
from attnspec.backends.triton.link_tables import LinkTables, link_tables
from attnspec.backends.triton.operations import encode_unspecialized
from attnspec.backends.triton.results import MERGED_ROWS
from attnspec.backends.triton.tuning import Kernel, Shape, Tuning, padded
from attnspec.backends.triton.walk import Variant
from attnspec.compiler.plan import Draws
from attnspec.compiler.planner.build import Workload

_KERNELS = {
    "forward": link_kernels.linked_forward_kernel,
    "grad_q": link_kernels.linked_grad_q_kernel,
    "grad_kv": link_kernels.linked_grad_kv_kernel,
    "grad_tables": link_kernels.linked_grad_tables_kernel,
}
_LINKS_AT_ONCE, _TESTS_AT_ONCE = 2**24, 2**22
_DESCRIBED_ROWS = 256  # by one program
_MOST_ROWS = 128  # of an item
_MOST_SPAN = 64  # blocks, each with a bit of an int64


class Chunk(NamedTuple):
    """Consecutive items."""

    records: Tensor
    ascending: Tensor
    links: Tensor  # the same without repeats
    planes: int


class LinkedLauncher:
    """Forward and dQ hold rows and stream keys, in one of three ways:

    - an item that fills enough of a tile walks over its own links;
    - small items with large blocks are sorted by block, in a turn for each link;
    - else each row walks over its own keys, with no tiles.

    dK and dV hold a span of keys, and stream the items that link to it.
    """

    def __init__(
        self,
        work: Workload,
        links: BoundLinks,
        q: Tensor,
        tunings: dict[Kernel, Tuning],
        arguments: tuple[Any, ...],
    ) -> None:
        self.work, self.links, self.tunings, self.arguments = work, links, tunings, arguments
        self.device, each, batch = q.device, links.each, work.batch
        self.groups = head_groups(each.heads, links.sharing, _MOST_ROWS)
        heads = self.groups.shape[1]
        self.block, self.given = link_sizes(work, links)
        # Kernels test only intervals. With other tests, the links become a list of keys for each query.
        self.tests = DeviceLinks(work, links, q.device) if each.outside or links.earlier else None
        self.width = self.given * self.block if self.tests else self.given
        self.block = 1 if self.tests else self.block
        queries = (
            1 if self.tests else min(_power_of_two(each.query_block), _MOST_ROWS // _power_of_two(heads))
        )
        self.rows = queries * heads

        self.key_shape = _fitting(tunings["grad_kv"], max(self.block, _MOST_SPAN))
        self.span = max(min(self.key_shape.held, _MOST_SPAN) // self.block, 1)
        self.own = self._tables(queries, each.block)
        self.tables = self._tables(queries, 1) if self.tests else self.own
        self.own_layout, self.layout = self.own.use(), self.tables.use()
        self.is_tested = queries == 1 and (each.block == 1 or self.tests is not None)  # as the lists are made
        self.form = Form(
            queries, heads, 0 if self.is_tested else self.tables.intervals, _power_of_two(self.block)
        )
        self.words = link_kernels.ROW_WORDS.value + 2 * self.form.intervals  # that describe a row
        self.items = len(q) // batch.rows * len(self.groups) * self.tables.units

        # The rows that a block of one KV head gets in a turn, if links fall evenly.
        kv_heads = len({head // arguments[1] for head in each.heads})
        self.per_block = len(batch.queries) * len(each.heads) // (kv_heads * self.tables.used_blocks)
        self.by_blocks = self.rows <= 16 and self.block >= 8 * self.rows and self.per_block >= 16
        self.listed = self.rows < 4 and not self.by_blocks
        # Whether one launch writes every row of the output and of dQ.
        self.is_complete = (
            not self.by_blocks
            and len(batch.queries) * len(each.heads) == batch.rows * q.shape[1] * q.shape[2]
        )

    @property
    def pairs(self) -> int:
        """At most."""
        return self.items * self.rows * self.width * self.block

    def chunks(self) -> Iterator[Chunk]:
        step = max(
            (_TESTS_AT_ONCE if self.tests else _LINKS_AT_ONCE) // max(self.width, self.rows * self.words), 1
        )
        for start in range(0, self.items, step):
            stop = min(start + step, self.items)
            records, ascending = self._read(start, stop - start)
            links = link_lists.without_repeats(ascending)
            if self.tests:
                keys = link_lists.allowed_keys(self.tests, records, links, self.own_layout, self.layout)
                links = ascending = keys.sort().values
            yield Chunk(records, ascending, links, self._plane(stop - 1) - self._plane(start) + 1)

    def over_rows(self, kernel: Kernel, chunk: Chunk, general: Variant, *rest: Any) -> None:
        choice, items, counts, order, buckets = self.tunings[kernel], len(chunk.links), None, None, 0
        if self.by_blocks:
            shape, blocks = _fitting(choice, max(self.per_block // 2, 64)), self.tables.spans * self.span
            order, buckets = (
                link_lists.by_turns(chunk.records, chunk.links, blocks, chunk.planes),
                blocks * chunk.planes,
            )
        else:
            shape = choice.lists if self.listed else _fitting(choice, self.rows)
            counts = (chunk.ascending != NO_LINK.value).sum(1, dtype=torch.int32)
        cut = max(shape.held // self.rows, 1) if self.listed or self.by_blocks else 1
        tiles = -(-cut * self.rows // shape.held)
        variant = general._replace(
            walk=int(Walk.LISTED if self.listed else Walk.GATHERED), fuses=general.fuses and not self.listed
        )
        for turn in range(self.width if self.by_blocks else 1):
            lists = self._lists(chunk, counts, order, items, buckets, turn, cut, tiles)
            self._launch(kernel, (-(-items // cut) + buckets) * tiles, lists, shape, variant, rest)

    def over_keys(self, chunk: Chunk, general: Variant, inputs: tuple[Any, ...], *outputs: Tensor) -> None:
        choice, shape, spans = self.tunings["grad_kv"], self.key_shape, self.tables.spans
        grad_out, statistics = inputs
        order = link_lists.by_spans(*chunk[:3], self.span, spans, chunk.planes)
        entries, buckets = order.items.numel(), spans * chunk.planes
        tiles = -(-self.span * self.block // shape.held)
        # A span that most queries link to is shared out, so that it does not run on after the others.
        shortest = -(-choice.shortest_split * shape.streamed // self.rows)
        cut = min(max(-(-entries * tiles // (4 * choice.workers)), shortest), 2**20)
        cuts = -(-entries // cut)
        totals = [Total(x, x, None, x.new_empty((cuts * tiles * shape.held, x.shape[3]))) for x in outputs]
        lists = self._lists(chunk, None, order, entries, buckets, 0, cut, tiles)
        variant = general._replace(transpose=True)
        self._launch(
            "grad_kv",
            (cuts + buckets) * tiles,
            lists,
            shape,
            variant,
            (grad_out, self._describe(chunk, statistics), *totals),
        )
        rows = min(MERGED_ROWS.value, shape.held)
        for total in totals if cuts > 1 else ():
            dim = total.carry.shape[3]
            link_kernels.linked_merge_kernel[grid(buckets * tiles * shape.held // rows)](
                *(lists, *self.arguments[:4], shape.held, total, rows, dim, padded(dim)),
                num_warps=tuning.joining_warps(dim),
                **OPTIONS,
            )

    def _describe(self, chunk: Chunk, statistics: Tensor) -> Tensor:
        items = len(chunk.records)
        described = chunk.records.new_empty((items * self.rows, self.words))
        link_kernels.linked_rows_kernel[grid(-(-len(described) // _DESCRIBED_ROWS))](
            self._lists(chunk, None, None, items, 0, 0, 1, 1),
            *(
                *statistics.shape[1:3],
                items,
                statistics,
                described,
                self.form._replace(lanes=1),
                _DESCRIBED_ROWS,
            ),
            **OPTIONS,
        )
        return described

    def _launch(
        self,
        kernel: Kernel,
        programs: int,
        lists: Lists,
        shape: Shape,
        variant: Variant,
        rest: tuple[Any, ...],
    ) -> None:
        variant = variant._replace(held=shape.held, streamed=shape.streamed)
        form = self.form._replace(lanes=1 if variant.transpose else min(self.form.lanes, shape.streamed))
        is_exact = variant.walk == Walk.LISTED or kernel == "grad_tables"
        redo = None if is_exact else redone(variant, self.tunings[kernel].redo)
        # Triton 3.6 loses a stride of 1 in a tuple within a tuple, so the output's gradient goes by itself.
        tensors = rest if kernel == "forward" else (rest[0], rest[1:])
        _KERNELS[kernel][grid(programs)](
            lists, *self.arguments, *tensors, form, variant, redo, **launch_options(shape)
        )

    def _lists(self, chunk: Chunk, counts: Tensor | None, order: Sorted | None, *launch: int) -> Lists:
        numbers = self.width, self.block, self.span, self.tables.spans, *launch
        order = order or Sorted(None, None, None)  # Triton 3.6 cannot compare a tuple that holds None
        return Lists(
            self.layout, chunk.records, chunk.links, counts, order, *map(encode_unspecialized, numbers)
        )

    def _read(self, start: int, items: int) -> tuple[Tensor, Tensor]:
        """The items' records, and their blocks in order."""
        (heads, group), source, table = self.arguments[:2], self.links.each.source, self.links.table
        records, links = (
            torch.empty((items, size), dtype=torch.int32, device=self.device)
            for size in (WORDS.value, self.given)
        )
        width = padded(self.given if table is None else min(self.given, 256))
        rows = max(512 // width, 1)
        link_lists.links_kernel[grid(-(-items // rows))](
            *((None, 0, 0, 0, 0, 1) if table is None else (table, *strides(table), heads // table.shape[1])),
            *(
                self.links.first_row,
                source.layer if isinstance(source, Draws) else 0,
                start,
                items,
                self.given,
            ),
            *(self.own.units, *self.groups.shape, group, heads // group, self._plane(start)),
            *(
                self.own_layout,
                records,
                links,
                rows,
                width,
                self.own.intervals if self.is_tested and not self.tests else 0,
            ),
            **OPTIONS,
        )
        return records, links.sort().values

    def _plane(self, item: int) -> int:
        (heads, group), (copy, own) = self.arguments[:2], divmod(item // self.own.units, len(self.groups))
        return int(copy * heads + self.groups[own, 0]) // group

    def _tables(self, queries: int, block: int) -> LinkTables:
        links, sizes = self.links, (queries, block, self.span, self.device)
        key = LinkTables, links.each, links.rows, links.sharing, *sizes
        return self.work.derive(key, lambda: link_tables(self.work.batch, links, self.groups, *sizes))


def _fitting(choice: Tuning, rows: int) -> Shape:
    """The largest tile that so many rows fill more than half of, or else the smallest."""
    return next((shape for shape in choice.shapes if shape.held < 2 * rows), choice.shapes[-1])


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
