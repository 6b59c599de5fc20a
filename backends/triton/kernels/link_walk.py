# mypy: allow-untyped-defs, allow-incomplete-defs
"""How a program of a linked pass finds its tile, walks over its links, and stores its result.

The patterns `links`, `random` and `top` give each query a list of **links**, each a block of keys, which are
chosen at run time. The kernels of `attention.py` call this file for such a pass. It runs after the planned
passes, and joins their float32 results. `link_lists.py` makes the lists, and `linked.py` launches all.

- A **row** is a query on a head. An **item** is the few rows that share one list of links.
- A **span** is a few consecutive blocks. A **bucket** is a block or a span on one KV head of one batch row.
- An **entry** is an item, or where links are sorted, an item with one bucket that it links to.
- A **segment** is a few consecutive entries, of one bucket if they are sorted. One or more programs take it.

Forward and dQ hold a segment's rows, and stream the keys that they link to. dK and dV hold a span's keys, and
stream the rows of a segment that links to it. A linked key is seen only if it is also in one of the query's
**intervals**, which leave out the future and what other passes have covered.

`V` is the `Variant` that a kernel is compiled for (`walk.py`). `group` query heads share a KV head.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton.kernels.link_lists import (
    BATCH,
    FIRST,
    LAST,
    MEMBERS,
    NO_LINK,
    ROW,
    WORDS,
    Sorted,
    in_intervals,
    intervals_at,
)
from attnspec.backends.triton.kernels.results import (
    join,
    load_lse,
    load_matrix,
    store_head,
    store_lse,
    store_matrix,
)
from attnspec.backends.triton.kernels.scores import products
from attnspec.backends.triton.kernels.walk import (
    LISTED,
    STATISTICS,
    CallSizes,
    Pages,
    ProgramTile,
    SlotRows,
    Visit,
    decode_unspecialized,
    find_pages,
    load_head,
    repeat,
)
from attnspec.backends.triton.link_tables import LinkLayout

# How `linked_rows_kernel` describes a row. Its intervals follow.
_SLOT, _HEAD, _FIRST_STATISTIC = map(tl.constexpr, range(3))
ROW_WORDS = tl.constexpr(_FIRST_STATISTIC.value + STATISTICS.value)


class LinkLists(NamedTuple):
    """The work of one launch. The integers are from `encode_unspecialized`."""

    layout: LinkLayout
    records: Tensor  # (items, link_lists.WORDS)
    links: Tensor  # (items, width): blocks, or `NO_LINK`
    counts: Tensor | None  # of each item's links, up to the last that is used
    sorted: Sorted  # its fields are None where segments are consecutive items
    width: int
    block: int  # the most keys that a block has
    span: int  # blocks in a span
    spans: int  # on one KV head
    entries: int  # in a turn; items, if they are not sorted
    buckets: int
    turn: int  # where forward and dQ go by sorted blocks, launch `t` takes each item's link `t`
    cut: int  # entries in a segment, at most
    tiles: int  # programs for a segment
    pages: Pages | None


class Total(NamedTuple):
    """A result that a launch adds to. Its tensors are contiguous, and of float32 but for `final`."""

    carry: Tensor  # the result so far
    final: Tensor  # where the new one goes; it may be `carry`
    lse: Tensor | None = None  # None for a gradient
    parts: Tensor | None = None  # of dK or dV: (cuts, tiles, tile, dim)


class Held(NamedTuple):
    """What a held tile has beside its `ProgramTile`. The last two fields are for rows of a linked pass."""

    index: tl.tensor  # each token's row in a contiguous result
    kv_head: tl.tensor
    links: tl.tensor  # a pointer to the list: one for the tile, or in a LISTED walk one for each row
    count: tl.tensor  # the length of that list, or of those


@triton.jit
def _segment(lists, number):
    """Returns the first entry, the end and the bucket of the segment with that number.

    Sorted entries are cut at each multiple of `cut` and at each new bucket. Segments that start at such a
    multiple, within a bucket, are numbered first: they are the long ones. One for each bucket follows. So
    with a cut of 4, buckets of entries 0-5 and 6-7 give the segments: empty, 4-5, then 0-3, 6-7.
    """
    entries, cut = decode_unspecialized(lists.entries), decode_unspecialized(lists.cut)
    cuts = (entries + cut - 1) // cut
    bucket = number - cuts
    if lists.sorted.items is None:
        start = number * cut
        stop = tl.minimum(start + cut, entries)
    else:
        turn, is_cut = decode_unspecialized(lists.turn), number < cuts
        bucket = tl.load(lists.sorted.buckets + turn * entries + number * cut, is_cut, bucket)
        starts = lists.sorted.starts + turn.to(tl.int64) * (decode_unspecialized(lists.buckets) + 1) + bucket
        first, last = tl.load(starts, bucket != NO_LINK, 0), tl.load(starts + 1, bucket != NO_LINK, 0)
        start = tl.where(is_cut, number * cut, first)
        stop = tl.where(is_cut & (start == first), start, tl.minimum(last, (start // cut + 1) * cut))
        start, stop = turn * entries + start, turn * entries + stop
    return start, stop, bucket


@triton.jit
def _item(lists, entry):
    """Returns the item of an entry."""
    return entry if lists.sorted.items is None else tl.load(lists.sorted.items + entry)


@triton.jit
def _rows(lists, start, stop, rows, QUERIES: tl.constexpr, HEADS: tl.constexpr):
    """Returns, for those rows of a segment, the entry, the query, the head, and whether the row exists.

    A row that does not exist repeats one that does.
    """
    size: tl.constexpr = QUERIES * HEADS
    entry = tl.minimum(start + rows // size, stop - 1)
    record = lists.records + _item(lists, entry) * WORDS
    query, real = tl.load(record + FIRST) + rows % size // HEADS, rows < (stop - start) * size
    if QUERIES > 1:
        last = tl.load(record + LAST)
        query, real = tl.minimum(query, last), real & (query <= last)
    return entry, query, tl.load(lists.layout.heads + tl.load(record + MEMBERS) + rows % HEADS), real


@triton.jit
def _add_to(total, index, real, values, lse, DIM: tl.constexpr):
    """Joins the values, which are in pieces of columns, with rows `index` of a `Total`, and stores them."""
    earlier_lse = lse if total.lse is None else load_lse(total.lse, index, real)
    for piece in tl.static_range(len(values)):
        earlier = load_matrix(
            total.carry, index, real, DIM, values[piece].shape[1], piece * values[0].shape[1]
        )
        joined, joined_lse = join(values[piece], lse, earlier, earlier_lse, total.lse is not None)
        tl.debug_barrier()  # other threads overwrite what this one has read
        store_matrix(total.final, index, real, joined, DIM, piece * values[0].shape[1])
    if total.lse is not None:
        store_lse(total.lse, index, real, joined_lse)


@triton.jit
def find_tile(lists, V: tl.constexpr):
    """Returns the running program's segment, its tile's first row or key in that, and whether it has one.

    The segment is its range of entries, and then its span's range of keys, for dK and dV.
    """
    tiles = decode_unspecialized(lists.tiles)
    start, stop, bucket = _segment(lists, tl.program_id(0) // tiles)
    first = tl.program_id(0) % tiles * V.held
    key, end = 0, 0
    if V.transpose:
        key, end = _span_keys(lists, bucket, start < stop)
    count = end - key if V.transpose else (stop - start) * (V.item_queries * V.item_heads)
    return (start, stop, key, end), first, first < count


@triton.jit
def start_tile(lists, segment, rows, sizes, group, V: tl.constexpr):
    """Returns the `ProgramTile` and the `Held` for some of a segment's rows, or for dK and dV of its keys."""
    if V.transpose:
        program, held = _hold_keys(lists, segment, rows, sizes, group)
    else:
        program, held = _hold_rows(lists, segment, rows, sizes, group, V)
    return program, held


@triton.jit
def store(total, values, lse, lists, program, held, rows, DIM: tl.constexpr, V: tl.constexpr):
    """Joins a tile's values with a `Total`, and stores them.

    Of dK and dV, only a bucket's first segment does so. The others leave parts for `linked_merge_kernel`.
    """
    is_part = False
    if V.transpose:
        tiles = decode_unspecialized(lists.tiles)
        number = (tl.program_id(0) // tiles).to(tl.int64)
        # Such a segment starts within its bucket; see `_segment`.
        is_part = number * decode_unspecialized(lists.cut) < decode_unspecialized(lists.entries)
    if V.transpose and is_part:
        store_head(total.parts, number * tiles * V.tile + rows, program.real, values, DIM)
    else:
        _add_to(total, held.index, program.real, values, lse, DIM)


@triton.jit
def _hold_rows(lists, segment, rows, sizes, group, V: tl.constexpr):
    """Returns the `ProgramTile` and the `Held` for a tile of a segment's rows."""
    start, stop = segment[0], segment[1]
    entry, query, head, real = _rows(lists, start, stop, rows, V.item_queries, V.item_heads)
    item = _item(lists, entry if V.walk == LISTED else start)
    record, slots = lists.records + item * WORDS, tl.load(lists.layout.query_slots + query)
    batch, kv_head = tl.load(record + BATCH), tl.load(lists.layout.heads + tl.load(record + MEMBERS)) // group
    index = (batch.to(tl.int64) * sizes.heads + head) * sizes.queries + slots
    if V.walk == LISTED:
        batch, kv_head = batch[:, None], kv_head[:, None]
    links = lists.links + item * decode_unspecialized(lists.width) + decode_unspecialized(lists.turn)
    count = tl.load(lists.counts + item) if lists.sorted.items is None else tl.full((), 1, tl.int32)
    program = ProgramTile(0, record, 0, tl.load(record + ROW), batch, head[:, None], query, slots, real)
    return program, Held(index, kv_head, links, count)


@triton.jit
def walk_keys(accumulate: tl.constexpr, state, context, lists, program, held, V: tl.constexpr):
    """Folds `state = accumulate(state, context, program, visit, V)` over the keys that the rows link to.

    A streamed tile has several small blocks, each in `lanes` places, or one of the `steps` of a large one.
    """
    lanes: tl.constexpr = min(V.lanes, V.streamed)
    steps = (decode_unspecialized(lists.block) + lanes - 1) // lanes
    count = tl.max(held.count, 0) if V.walk == LISTED else held.count
    intervals = intervals_at(
        lists.layout.bounds + 2 * V.intervals * program.places, program.real, V.intervals
    )
    key, slots = _find_keys(lists, held, 0, 0, lanes, V)
    entries = None
    if V.page_size:
        entries = find_pages(lists.pages, program.row, slots, key >= 0, V.page_size)
    link, step = 0, 0
    visits = (count + V.streamed // lanes - 1) // (V.streamed // lanes) * steps
    for _ in repeat(visits, num_stages=1 if V.exact else None, disable_licm=V.exact):
        keys, valid = key[:, None] if V.walk == LISTED else key[None, :], key >= 0
        if V.intervals == 0:
            seen = tl.broadcast_to(keys >= 0, (V.held, V.streamed))
        else:
            seen = in_intervals(intervals, keys, 1)
        if V.walk == LISTED:  # a key that is not seen is not loaded
            valid = tl.reshape(seen, key.shape)
        visit = Visit(program.head, SlotRows(0, slots, valid), seen, None, None, entries)
        state = accumulate(state, context, program, visit, V)
        link += tl.where(step + 1 == steps, V.streamed // lanes, 0)
        step = tl.where(step + 1 == steps, 0, step + 1)
        key, slots = _find_keys(lists, held, link, step, lanes, V)
        if V.page_size:
            entries = find_pages(lists.pages, program.row, slots, key >= 0, V.page_size)
    return state


@triton.jit
def _find_keys(lists, held, link, step, LANES: tl.constexpr, V: tl.constexpr):
    """Returns the keys of the streamed tile at that link and step: their numbers, or -1, and their slots."""
    place = tl.arange(0, V.streamed)
    if V.streamed > LANES:
        link += place // LANES
    block = tl.load(held.links + link, link < held.count, NO_LINK)
    if V.intervals == 0:  # the number does not matter, which spares a load that another would wait for
        key = tl.where(block == NO_LINK, -1, 0)
        slots = tl.load(lists.layout.block_slots + block, key >= 0, 0)
    else:
        ends = lists.layout.blocks + 2 * tl.where(block == NO_LINK, 0, block)
        key = tl.load(ends) + step * LANES + place % LANES
        key = tl.where((block != NO_LINK) & (key < tl.load(ends + 1)), key, -1)
        slots = tl.load(lists.layout.key_slots + key, key >= 0, 0)
    return key, slots


@triton.jit(do_not_specialize=["heads", "q_length", "items"])
def linked_rows_kernel(
    lists,
    heads,
    q_length,
    items,
    statistics,
    described,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    INTERVALS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Gathers into `described` all that dK and dV need of each row: slot, head, statistics and intervals.

    In their loop, the chain of loads that finds these would spill registers. An item has
    QUERIES * HEADS rows.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    item, query, head, real = _rows(lists, 0, items, rows, QUERIES, HEADS)
    slots, wanted = tl.load(lists.layout.query_slots + query), rows < items * (QUERIES * HEADS)
    index = (tl.load(lists.records + item * WORDS + BATCH).to(tl.int64) * heads + head) * q_length + slots
    words = described + rows * (ROW_WORDS + 2 * INTERVALS)
    tl.store(words + _SLOT, slots, wanted)
    tl.store(words + _HEAD, head, wanted)
    for number in tl.static_range(STATISTICS):
        statistic = tl.load(statistics + index * STATISTICS + number)
        tl.store(words + _FIRST_STATISTIC + number, statistic.to(tl.int32, bitcast=True), wanted)
    intervals = intervals_at(lists.layout.bounds + 2 * INTERVALS * query, real, INTERVALS)
    for interval in tl.static_range(len(intervals)):
        tl.store(words + ROW_WORDS + 2 * interval, intervals[interval][0], wanted)
        tl.store(words + ROW_WORDS + 2 * interval + 1, intervals[interval][1], wanted)


@triton.jit
def _find_rows(lists, described, start, count, visit, V: tl.constexpr):
    """Returns a tile of a segment's `count` rows: entries, offsets in `described`, slots and heads."""
    size: tl.constexpr = V.item_queries * V.item_heads
    rows = (visit * V.streamed + tl.arange(0, V.streamed)).to(tl.uint32)
    entry = start + tl.minimum((rows // size).to(tl.int32), count // size - 1)
    offsets = (_item(lists, entry) * size + (rows % size).to(tl.int32)) * (ROW_WORDS + 2 * V.intervals)
    return entry, offsets, tl.load(described + offsets + _SLOT), tl.load(described + offsets + _HEAD)


@triton.jit
def _load_statistics(words):
    """Loads the statistics of described rows, shaped to broadcast over the held keys."""
    statistics = ()
    for number in tl.static_range(STATISTICS):
        statistic = tl.load(words + _FIRST_STATISTIC + number).to(tl.float32, bitcast=True)
        statistics += (statistic[None, :],)
    return statistics


@triton.jit
def _span_keys(lists, bucket, wanted):
    """Returns the first key of a bucket's span and the end of its keys, or zeros if it is not wanted."""
    span = decode_unspecialized(lists.span)
    ends = lists.layout.blocks + 2 * span * (bucket % decode_unspecialized(lists.spans))
    return tl.load(ends, wanted, 0), tl.load(ends + 2 * span - 1, wanted, 0)


@triton.jit
def _hold_keys(lists, segment, rows, sizes, group):
    """Returns the `ProgramTile` and the `Held` for a tile of a span's keys."""
    start, _, first, end = segment
    record, key = lists.records + _item(lists, start) * WORDS, tl.minimum(first + rows, end - 1)
    batch, head = tl.load(record + BATCH), tl.load(lists.layout.heads + tl.load(record + MEMBERS)) // group
    slots = tl.load(lists.layout.key_slots + key)
    program = ProgramTile(0, record, 0, tl.load(record + ROW), batch, head, key, slots, first + rows < end)
    index = (batch.to(tl.int64) * (sizes.heads // group) + head) * sizes.keys + slots
    return program, Held(index, head, 0, 0)


@triton.jit
def walk_rows(accumulate: tl.constexpr, state, context, lists, segment, program, V: tl.constexpr):
    """Folds `accumulate`, which adds a tile of queries to the sums for dK and dV, over a segment's rows."""
    described, sizes, weighting, keys, values, q, grad_out = context
    start, stop = segment[0], segment[1]
    if lists.sorted.bits is not None:
        # An entry may link to only some of the span's blocks. Each key has the bit of its own block.
        bit = tl.load(lists.layout.key_blocks + program.places) % decode_unspecialized(lists.span)
        bit = (tl.full((V.held,), 1, tl.int64) << bit.to(tl.int64))[:, None]
    count = (stop - start) * (V.item_queries * V.item_heads)
    entry, offsets, slots, head = _find_rows(lists, described, start, count, 0, V)
    # It is never 0. Unless ptxas knows that, it may serialise the loop's wgmma.
    visits = tl.maximum((count + V.streamed - 1) // V.streamed, 1)
    for number in repeat(visits, num_stages=1 if V.exact else None, disable_licm=V.exact):
        real = number * V.streamed + tl.arange(0, V.streamed) < count
        seen = True
        if V.intervals > 0:
            seen = in_intervals(
                intervals_at(described + offsets + ROW_WORDS, real, V.intervals), program.places[:, None], 0
            )
        if lists.sorted.bits is not None:
            seen &= (tl.load(lists.sorted.bits + entry, real, 0)[None, :] & bit) != 0
        visit = Visit(head[None, :], SlotRows(0, slots, None), seen)
        queries = load_head(q, program.batch, head[:, None], visit.rows, V.dim, V.dim_block)
        gradients = load_head(grad_out, program.batch, head[:, None], visit.rows, V.value_dim, V.value_block)
        streamed = (queries, gradients, _load_statistics(described + offsets))
        dots = products(keys, queries, V), products(values, gradients, V)
        state = accumulate(state, dots, streamed, weighting, sizes, program, visit, V)
        entry, offsets, slots, head = _find_rows(lists, described, start, count, number + 1, V)
    return state


@triton.jit(do_not_specialize=["heads", "group", "q_length", "k_length", "tile"])
def linked_merge_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    tile,
    total,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Adds a bucket's parts to dK or dV, in order. A program takes ROWS keys of its span."""
    cut, size = decode_unspecialized(lists.cut), decode_unspecialized(lists.tiles) * tile
    bucket, rows = (
        tl.program_id(0) // (size // ROWS),
        tl.program_id(0) % (size // ROWS) * ROWS + tl.arange(0, ROWS),
    )
    start, stop = tl.load(lists.sorted.starts + bucket), tl.load(lists.sorted.starts + bucket + 1)
    parts = (stop - 1) // cut - start // cut
    first, end = _span_keys(lists, bucket, parts > 0)
    if first < end:
        sizes = CallSizes(heads, q_length, k_length)
        program, held = _hold_keys(lists, (start, stop, first, end), rows, sizes, group)
        values = tl.full((ROWS, BLOCK), 0.0, tl.float32)
        for part in repeat(parts):
            at = (start // cut + 1 + part).to(tl.int64) * size + rows
            values += load_matrix(total.parts, at, program.real, DIM, BLOCK)
        _add_to(total, held.index, program.real, (values,), (0.0, 0.0), DIM)
