# mypy: allow-untyped-defs, allow-incomplete-defs
"""A call's links as lists on the device: read or drawn, cleaned, and sorted by block. Nothing here waits.

An item is a unit of queries on a group of heads, in one batch row. It has one list of blocks.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.links.tensors import DeviceLinks
from attnspec.backends.triton.link_tables import Layout
from attnspec.backends.triton.walk import repeat

NO_LINK = tl.constexpr(2**31 - 1)
# An item's record: its first and last query, where its heads are, its row in the plan and in the tensors, and
# its plane: the number of its KV head among those of all the batch rows that share the plan.
FIRST, LAST, MEMBERS, ROW, BATCH, PLANE, WORDS = map(tl.constexpr, range(7))


class Sorted(NamedTuple):
    """Entries by bucket, for each turn. A bucket is a block or a span, in one plane."""

    buckets: Any  # (turns, entries), ascending; `NO_LINK` for the unused
    items: Any
    starts: Any  # (turns, buckets + 1)
    bits: Any = None  # which blocks of its span an entry links to


@triton.jit(
    do_not_specialize=[
        *("table", "batch_stride", "head_stride", "row_stride", "link_stride", "table_group", "first_row"),
        *(
            "layer",
            "start",
            "items",
            "width",
            "units",
            "groups",
            "members",
            "group",
            "kv_heads",
            "first_plane",
        ),
    ]
)
def links_kernel(
    table,
    batch_stride,
    head_stride,
    row_stride,
    link_stride,
    table_group,
    first_row,
    layer,
    start,
    items,
    width,
    units,
    groups,
    members,
    group,
    kv_heads,
    first_plane,
    layout,
    records,
    links,
    ITEMS: tl.constexpr,
    LINKS: tl.constexpr,
    INTERVALS: tl.constexpr,
):
    """The records and blocks of the items from `start`. Without a table they are drawn, all at once.

    With INTERVALS, an item is one query and a block is one key, which is kept only if the query may see it.
    """
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    real = item < items
    number = tl.cast(start, tl.int64) + tl.minimum(item, items - 1)
    unit, own, copy = number % units, number // units % groups * members, number // units // groups
    words = layout.units + 7 * unit
    row, head, table_row = tl.load(words + 2), tl.load(layout.heads + own), tl.load(words + 3) - first_row
    record = records + item * WORDS
    tl.store(record + FIRST, tl.load(words), real)
    tl.store(record + LAST, tl.load(words + 1), real)
    tl.store(record + MEMBERS, own, real)
    tl.store(record + ROW, row, real)
    tl.store(record + BATCH, row + copy, real)
    tl.store(record + PLANE, copy * kv_heads + head // group - first_plane, real)

    lo, hi, base = tl.load(words + 4)[:, None], tl.load(words + 5)[:, None], tl.load(words + 6)[:, None]
    for part in repeat((width + LINKS - 1) // LINKS):
        link = part * LINKS + tl.arange(0, LINKS)[None, :]
        wanted = real[:, None] & (link < width)
        if table is None:
            draws = layout.draws + 3 * unit
            seed, blocks, count = tl.load(draws), tl.load(draws + 1), tl.load(draws + 2)
            found = draw(seed, layer, head, table_row, blocks, count, width, LINKS)
        else:
            at = (row + copy) * batch_stride + (head // table_group).to(tl.int64) * head_stride
            at += table_row.to(tl.int64) * row_stride
            found = tl.load(table + at[:, None] + link.to(tl.int64) * link_stride, wanted, -1)
        block = tl.where((lo <= found) & (found < hi), found.to(tl.int32) + base, NO_LINK)
        if INTERVALS > 0:
            ends = layout.blocks + 2 * tl.where(block == NO_LINK, 0, block)
            key = tl.load(ends)
            bounds = intervals_at(layout.bounds + 2 * INTERVALS * tl.load(words), real, INTERVALS)
            block = tl.where((key < tl.load(ends + 1)) & in_intervals(bounds, key, 1), block, NO_LINK)
        tl.store(links + item[:, None] * width + link, block, wanted)


@triton.jit
def intervals_at(bounds, real, COUNT: tl.constexpr):
    """Each start and length. They are empty where `real` is false."""
    found = ()
    for interval in tl.static_range(COUNT):
        found += ((tl.load(bounds + 2 * interval), tl.load(bounds + 2 * interval + 1, real, 0)),)  # type: ignore[assignment]
    return found


@triton.jit
def in_intervals(intervals, key, AXIS: tl.constexpr):
    """AXIS is the keys' among the pairs."""
    seen = False
    for interval in tl.static_range(len(intervals)):
        lo, length = intervals[interval]
        seen |= (key - tl.expand_dims(lo, AXIS)).to(tl.uint32) < tl.expand_dims(length, AXIS).to(tl.uint32)
    return seen


@triton.jit
def draw(seed, layer, head, row, blocks, count, width, LINKS: tl.constexpr):
    """`random_links.draw`, with a row of links for each seed."""
    state = _absorb(_absorb(_absorb(_absorb(tl.full(seed.shape, 0, tl.uint64), seed), layer), head), row)
    chosen = tl.full((seed.shape[0], LINKS), -1, tl.int32)
    for step in repeat(width):
        top = blocks - count + step
        pick = (_absorb(state, step) % (top + 1).to(tl.uint64)).to(tl.int32)
        is_taken = tl.max((chosen == pick[:, None]).to(tl.int32), 1) != 0
        pick = tl.where(step < count, tl.where(is_taken, top.to(tl.int32), pick), -1)
        chosen = tl.where(tl.arange(0, LINKS)[None, :] == step, pick[:, None], chosen)
    return chosen


@triton.jit
def _absorb(state, word):
    x = state + (tl.cast(word, tl.int64).to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def without_repeats(ascending: Tensor) -> Tensor:
    """A repeat leaves a hole: closing it would take a second sort."""
    links = ascending.clone()
    links[:, 1:].masked_fill_(ascending[:, 1:] == ascending[:, :-1], NO_LINK.value)
    return links


def allowed_keys(tests: DeviceLinks, records: Tensor, links: Tensor, coarse: Layout, fine: Layout) -> Tensor:
    """For items of one query: the keys of their blocks that pass the tests, as `fine`'s blocks of one key."""
    batch, members, query = (records[:, word.value, None].long() for word in (BATCH, MEMBERS, FIRST))
    is_link = links != NO_LINK.value
    start, stop = coarse.blocks.view(-1, 2)[links * is_link].long().split(1, 2)
    key = start + torch.arange(tests.block_keys, device=links.device)
    is_real = ((key < stop) & is_link[..., None]).flatten(1)
    key = key.flatten(1) * is_real
    is_real &= tests.allows(batch, coarse.heads[members].long(), query, key)
    return fine.key_blocks[key].masked_fill_(~is_real, NO_LINK.value)


def by_turns(records: Tensor, links: Tensor, blocks: int, planes: int) -> Sorted:
    """Turn `t` has each item's link `t`, so no two of its entries write to one query."""
    return Sorted(*_sort(_buckets(records, links, blocks).T.contiguous(), blocks * planes))


def by_spans(records: Tensor, ascending: Tensor, links: Tensor, span: int, spans: int, planes: int) -> Sorted:
    """One turn, with an entry for each span that an item links to."""
    bits = None
    if span > 1:
        own = (ascending // span).masked_fill_(ascending == NO_LINK.value, NO_LINK.value)
        rank = (own.diff(dim=1, prepend=own[:, :1]) != 0).cumsum(1)
        shape = len(own), min(own.shape[1], spans + 1)
        bits = rank.new_zeros(shape).scatter_add_(1, rank, (links != NO_LINK.value).long() << (links % span))
        links = own.new_full(shape, NO_LINK.value).scatter_(1, rank, own)
    buckets, order, starts = _sort(_buckets(records, links, spans).view(1, -1), spans * planes)
    return Sorted(buckets, order // links.shape[1], starts, None if bits is None else bits.view(-1)[order])


def _buckets(records: Tensor, links: Tensor, per_plane: int) -> Tensor:
    return torch.where(links == NO_LINK.value, links, links + records[:, PLANE.value, None] * per_plane)


def _sort(buckets: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    buckets, order = buckets.sort(stable=True)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=buckets.device).repeat(len(buckets), 1)
    return buckets, order.int(), torch.searchsorted(buckets, numbers, out_int32=True)
