# mypy: allow-untyped-defs, allow-incomplete-defs
"""Turns a call's links into lists on the device: read or drawn, cleaned, and sorted. The host never waits.

A **link** is a block of keys that a query attends to, from a table (`links`, `top`) or drawn (`random`). A
**unit** is a few consecutive queries that have the same links. An **item** is a unit on a group of heads that
share them too, in one batch row: so it has one list of blocks. A **span** is a few consecutive blocks.

`linked.py` calls `links_kernel` for the lists, and sorts each. `by_turns` and `by_spans` then invert them,
from the blocks of each item to the items of each block. The kernels' `link_walk.py` reads the results.
`link_tables.py` describes the `layout`, which is all that does not depend on the links.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.links.tensors import DeviceLinks
from attnspec.backends.triton.kernels.walk import repeat
from attnspec.backends.triton.link_tables import LinkLayout

NO_LINK = tl.constexpr(2**31 - 1)  # it sorts after every block
# An item's record: its first and last query, where its heads are, its row in the plan and in the tensors, and
# its plane: the number of its KV head among those of all the batch rows that share the plan.
FIRST, LAST, MEMBERS, ROW, BATCH, PLANE, WORDS = map(tl.constexpr, range(7))


class Sorted(NamedTuple):
    """Entries in the order of their buckets, for each turn.

    A bucket is a block or a span, in one plane. An entry is an item with one bucket that it links to. A turn
    is one launch. Where links are not sorted, all fields are None.
    """

    buckets: Tensor | None  # (turns, entries), ascending; `NO_LINK` for the unused
    items: Tensor | None  # (turns, entries)
    starts: Tensor | None  # (turns, buckets + 1): each bucket's first entry
    bits: Tensor | None = None  # which blocks of its span an entry links to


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
    """Writes the `records` and the `links` of `items` items, from the one numbered `start`.

    Items are numbered by batch row, then by which of the `groups` of `members` heads they are on, then by
    unit. Each reads `width` links from the user's `table`, in which `table_group` query heads share a head.
    Without a table they are drawn, all at once. A link is written as its block's number in the whole batch,
    or as `NO_LINK` if it is out of the unit's range.

    With INTERVALS, an item is one query and a block is one key, which is kept only if the query may see it.
    """
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    real = item < items
    number = tl.cast(start, tl.int64) + tl.minimum(item, items - 1)
    unit, first_member, copy = number % units, number // units % groups * members, number // units // groups
    # The unit's first and last query, batch row, row of links, range of links, and link 0's block.
    words = layout.units + 7 * unit
    row, head, table_row = (
        tl.load(words + 2),
        tl.load(layout.heads + first_member),
        tl.load(words + 3) - first_row,
    )
    record = records + item * WORDS
    tl.store(record + FIRST, tl.load(words), real)
    tl.store(record + LAST, tl.load(words + 1), real)
    tl.store(record + MEMBERS, first_member, real)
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
            linked = draw(seed, layer, head, table_row, blocks, count, width, LINKS)
        else:
            at = (row + copy) * batch_stride + (head // table_group).to(tl.int64) * head_stride
            at += table_row.to(tl.int64) * row_stride
            linked = tl.load(table + at[:, None] + link.to(tl.int64) * link_stride, wanted, -1)
        block = tl.where((lo <= linked) & (linked < hi), linked.to(tl.int32) + base, NO_LINK)
        if INTERVALS > 0:
            ends = layout.blocks + 2 * tl.where(block == NO_LINK, 0, block)
            key = tl.load(ends)
            bounds = intervals_at(layout.bounds + 2 * INTERVALS * tl.load(words), real, INTERVALS)
            block = tl.where((key < tl.load(ends + 1)) & in_intervals(bounds, key, 1), block, NO_LINK)
        tl.store(links + item[:, None] * width + link, block, wanted)


@triton.jit
def intervals_at(bounds, real, COUNT: tl.constexpr):
    """Loads COUNT intervals of keys, each as (start, length). They are empty where `real` is false."""
    intervals = ()
    for interval in tl.static_range(COUNT):
        intervals += ((tl.load(bounds + 2 * interval), tl.load(bounds + 2 * interval + 1, real, 0)),)  # type: ignore[assignment]
    return intervals


@triton.jit
def in_intervals(intervals, key, AXIS: tl.constexpr):
    """Returns whether each pair's key is in one of its query's intervals. AXIS is the keys' among the pairs.

    A key before an interval wraps around to a huge unsigned distance, so one comparison tests both ends.
    """
    seen = False
    for interval in tl.static_range(len(intervals)):
        lo, length = intervals[interval]
        seen |= (key - tl.expand_dims(lo, AXIS)).to(tl.uint32) < tl.expand_dims(length, AXIS).to(tl.uint32)
    return seen


@triton.jit
def draw(seed, layer, head, row, blocks, count, width, LINKS: tl.constexpr):
    """Draws `count` distinct blocks out of `blocks` for each seed, as (seeds, LINKS), padded with -1.

    This is Floyd's sampling: a pick that is already taken gives way to the top of its range. It must give the
    very links of `draw_links`, which all backends share.
    """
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
    """Returns the state of the hash, SplitMix64, after it takes in one more word."""
    x = state + (tl.cast(word, tl.int64).to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def without_repeats(ascending: Tensor) -> Tensor:
    """Returns sorted lists with `NO_LINK` for each repeat. Closing the holes would take a second sort."""
    links = ascending.clone()
    links[:, 1:].masked_fill_(ascending[:, 1:] == ascending[:, :-1], NO_LINK.value)
    return links


def allowed_keys(
    tests: DeviceLinks, records: Tensor, links: Tensor, coarse: LinkLayout, fine: LinkLayout
) -> Tensor:
    """Returns, for items of one query, the keys of their linked blocks that pass the tests.

    `links` are blocks of the layout `coarse`. The result's are blocks of `fine`, which have one key each.
    """
    batch, members, query = (records[:, word.value, None].long() for word in (BATCH, MEMBERS, FIRST))
    is_link = links != NO_LINK.value
    start, stop = coarse.blocks.view(-1, 2)[links * is_link].long().split(1, 2)
    key = start + torch.arange(tests.block_keys, device=links.device)
    is_real = ((key < stop) & is_link[..., None]).flatten(1)
    key = key.flatten(1) * is_real
    is_real &= tests.allows(batch, coarse.heads[members].long(), query, key)
    return fine.key_blocks[key].masked_fill_(~is_real, NO_LINK.value)


def by_turns(records: Tensor, links: Tensor, blocks: int, planes: int) -> Sorted:
    """Sorts the items by block. Turn `t` has each item's link `t`, so no query is written twice in it."""
    return Sorted(*_sort(_buckets(records, links, blocks).T.contiguous(), blocks * planes))


def by_spans(records: Tensor, ascending: Tensor, links: Tensor, span: int, spans: int, planes: int) -> Sorted:
    """Sorts the items by span, in one turn, with an entry for each span that an item links to.

    With spans of 4 blocks, the links [1, 2, 9] give an entry for span 0 with the bits 0b110, and one for span
    2 with 0b010. `links` is `ascending` without its repeats.
    """
    bits = None
    if span > 1:
        span_of_link = (ascending // span).masked_fill_(ascending == NO_LINK.value, NO_LINK.value)
        # Number the distinct spans of each list from 0, and gather each one's bits at its number.
        rank = (span_of_link.diff(dim=1, prepend=span_of_link[:, :1]) != 0).cumsum(1)
        shape = len(span_of_link), min(span_of_link.shape[1], spans + 1)
        bits = rank.new_zeros(shape).scatter_add_(1, rank, (links != NO_LINK.value).long() << (links % span))
        links = span_of_link.new_full(shape, NO_LINK.value).scatter_(1, rank, span_of_link)
    buckets, order, starts = _sort(_buckets(records, links, spans).view(1, -1), spans * planes)
    return Sorted(buckets, order // links.shape[1], starts, None if bits is None else bits.view(-1)[order])


def _buckets(records: Tensor, links: Tensor, per_plane: int) -> Tensor:
    """Returns each link's bucket: its block or span, counted on through the planes."""
    return torch.where(links == NO_LINK.value, links, links + records[:, PLANE.value, None] * per_plane)


def _sort(buckets: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each turn's buckets in order, where each came from, and where each of the `count` starts."""
    buckets, order = buckets.sort(stable=True)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=buckets.device).repeat(len(buckets), 1)
    return buckets, order.int(), torch.searchsorted(buckets, numbers, out_int32=True)
