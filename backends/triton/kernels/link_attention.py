# mypy: allow-untyped-defs, allow-incomplete-defs
"""The forward and backward kernels of a linked pass, whose blocks of keys are chosen at run time.

The patterns `links`, `random` and `top` give each query a list of **links**, each a block of keys. These
kernels run after those of the planned passes, and join their float32 results. Each tile's arithmetic is that
of `attention.py`; only the finding of tiles differs. `link_lists.py` makes the lists, and `linked.py`
launches all.

- A **row** is a query on a head. An **item** is the few rows that share one list of links.
- A **span** is a few consecutive blocks. A **bucket** is a block or a span on one KV head of one batch row.
- An **entry** is an item, or where links are sorted, an item with one bucket that it links to.
- A **segment** is a few consecutive entries, of one bucket if they are sorted. One or more programs take it.

Forward and dQ hold a segment's rows, and stream the keys that they link to. dK and dV hold a span's keys, and
stream the rows of a segment that links to it. A linked key is seen only if it is also in one of the query's
**intervals**, which leave out the future and what other passes have covered.

`F` is the `Form` that a kernel is compiled for. `V` is its `Variant` (`walk.py`), and `REDO` the slower one
for a tile whose result is not finite. `group` query heads share a KV head.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton.kernels.attention import (
    STATISTICS,
    add_grad_kv,
    add_grad_q,
    add_grad_tables,
    attend,
    empty_softmax,
    hold_queries,
    is_final,
    normalise,
)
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
from attnspec.backends.triton.kernels.operations import decode_unspecialized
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
    CallSizes,
    ProgramTile,
    SlotRows,
    Visit,
    load_head,
    repeat,
    scaled,
    zero_head,
)
from attnspec.backends.triton.link_tables import LinkLayout

# Triton would compile again when one of these is 1, or a multiple of 16.
_COUNTS = ["heads", "group", "q_length", "k_length"]
# How `linked_rows_kernel` describes a row. Its intervals follow.
_SLOT, _HEAD, _FIRST_STATISTIC = map(tl.constexpr, range(3))
ROW_WORDS = tl.constexpr(_FIRST_STATISTIC.value + STATISTICS.value)


class Form(NamedTuple):
    """What these kernels are compiled for beside a `Variant`."""

    queries: int  # an item has `queries * heads` rows, and some queries may be missing
    heads: int
    intervals: int  # 0 where a link is one key, which all the item's rows see
    lanes: int  # places for one block in a streamed tile of keys; a power of two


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


class Total(NamedTuple):
    """A result that a launch adds to. Its tensors are contiguous, and of float32 but for `final`."""

    carry: Tensor  # the result so far
    final: Tensor  # where the new one goes; it may be `carry`
    lse: Tensor | None = None  # None for a gradient
    parts: Tensor | None = None  # of dK or dV: (cuts, tiles, tile, dim)


class _Held(NamedTuple):
    """What a tile of rows has beside its `ProgramTile`."""

    index: tl.tensor  # each row's, in the log-sum-exp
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
def _rows(lists, start, stop, rows, F: tl.constexpr):
    """Returns, for those rows of a segment, the entry, the query, the head, and whether the row exists.

    A row that does not exist repeats one that does.
    """
    size: tl.constexpr = F.queries * F.heads
    entry = tl.minimum(start + rows // size, stop - 1)
    record = lists.records + _item(lists, entry) * WORDS
    query, real = tl.load(record + FIRST) + rows % size // F.heads, rows < (stop - start) * size
    if F.queries > 1:
        last = tl.load(record + LAST)
        query, real = tl.minimum(query, last), real & (query <= last)
    return entry, query, tl.load(lists.layout.heads + tl.load(record + MEMBERS) + rows % F.heads), real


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
def _run(body: tl.constexpr, lists, arguments, F: tl.constexpr, V: tl.constexpr, REDO: tl.constexpr):
    """Runs `body` on the program's tile, if it has one, and again with exact sums if that is not finite.

    `body` returns whether it stored its result. It gets the segment as its range of entries, and then its
    span's range of keys, for dK and dV.
    """
    tiles = decode_unspecialized(lists.tiles)
    start, stop, bucket = _segment(lists, tl.program_id(0) // tiles)
    first = tl.program_id(0) % tiles * V.held
    key, end = 0, 0
    if V.transpose:
        key, end = _span_keys(lists, bucket, start < stop)
    segment = (start, stop, key, end)
    if first < (end - key if V.transpose else (stop - start) * (F.queries * F.heads)):
        stored = body(lists, segment, first + tl.arange(0, V.held), arguments, F, V)
        if REDO is not None and not stored:
            for block in repeat(V.held // REDO.held, disable_licm=True):
                some_rows = first + block * REDO.held + tl.arange(0, REDO.held)
                body(lists, segment, some_rows, arguments, F, REDO)


@triton.jit
def _hold_rows(lists, segment, rows, sizes, group, F: tl.constexpr, V: tl.constexpr):
    """Returns the `ProgramTile` and the `_Held` for a tile of a segment's rows."""
    start, stop = segment[0], segment[1]
    entry, query, head, real = _rows(lists, start, stop, rows, F)
    item = _item(lists, entry if V.walk == LISTED else start)
    record, slots = lists.records + item * WORDS, tl.load(lists.layout.query_slots + query)
    batch, kv_head = tl.load(record + BATCH), tl.load(lists.layout.heads + tl.load(record + MEMBERS)) // group
    index = (batch.to(tl.int64) * sizes.heads + head) * sizes.queries + slots
    if V.walk == LISTED:
        batch, kv_head = batch[:, None], kv_head[:, None]
    links = lists.links + item * decode_unspecialized(lists.width) + decode_unspecialized(lists.turn)
    count = tl.load(lists.counts + item) if lists.sorted.items is None else tl.full((), 1, tl.int32)
    program = ProgramTile(0, record, 0, tl.load(record + ROW), batch, head[:, None], query, slots, real)
    return program, _Held(index, kv_head, links, count)


@triton.jit
def _walk_links(
    accumulate: tl.constexpr, state, context, program, held, lists, F: tl.constexpr, V: tl.constexpr
):
    """Folds `state = accumulate(state, context, program, visit, V)` over the keys that the rows link to.

    A streamed tile has several small blocks, each in `lanes` places, or one of the `steps` of a large one.
    """
    lanes: tl.constexpr = min(F.lanes, V.streamed)
    steps = (decode_unspecialized(lists.block) + lanes - 1) // lanes
    count = tl.max(held.count, 0) if V.walk == LISTED else held.count
    intervals = intervals_at(
        lists.layout.bounds + 2 * F.intervals * program.places, program.real, F.intervals
    )
    key, slots = _find_keys(lists, held, 0, 0, lanes, F, V)
    link, step = 0, 0
    visits = (count + V.streamed // lanes - 1) // (V.streamed // lanes) * steps
    for _ in repeat(visits, num_stages=1 if V.exact else None, disable_licm=V.exact):
        keys, valid = key[:, None] if V.walk == LISTED else key[None, :], key >= 0
        if F.intervals == 0:
            seen = tl.broadcast_to(keys >= 0, (V.held, V.streamed))
        else:
            seen = in_intervals(intervals, keys, 1)
        if V.walk == LISTED:  # a key that is not seen is not loaded
            valid = tl.reshape(seen, key.shape)
        state = accumulate(state, context, program, Visit(program.head, SlotRows(0, slots, valid), seen), V)
        link += tl.where(step + 1 == steps, V.streamed // lanes, 0)
        step = tl.where(step + 1 == steps, 0, step + 1)
        key, slots = _find_keys(lists, held, link, step, lanes, F, V)
    return state


@triton.jit
def _find_keys(lists, held, link, step, LANES: tl.constexpr, F: tl.constexpr, V: tl.constexpr):
    """Returns the keys of the streamed tile at that link and step: their numbers, or -1, and their slots."""
    place = tl.arange(0, V.streamed)
    if V.streamed > LANES:
        link += place // LANES
    block = tl.load(held.links + link, link < held.count, NO_LINK)
    if F.intervals == 0:  # the number does not matter, which spares a load that another would wait for
        key = tl.where(block == NO_LINK, -1, 0)
        slots = tl.load(lists.layout.block_slots + block, key >= 0, 0)
    else:
        ends = lists.layout.blocks + 2 * tl.where(block == NO_LINK, 0, block)
        key = tl.load(ends) + step * LANES + place % LANES
        key = tl.where((block != NO_LINK) & (key < tl.load(ends + 1)), key, -1)
        slots = tl.load(lists.layout.key_slots + key, key >= 0, 0)
    return key, slots


@triton.jit(do_not_specialize=_COUNTS)
def linked_forward_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    total,
    F: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Attends from one tile of rows to their linked keys, and joins the output with `total`."""
    _run(
        _forward, lists, (CallSizes(heads, q_length, k_length), group, weighting, q, k, v, total), F, V, REDO
    )


@triton.jit
def _forward(lists, segment, rows, arguments, F: tl.constexpr, V: tl.constexpr):
    """Attends from those rows, stores the result if it is final, and returns whether it was."""
    sizes, group, weighting, q, k, v, total = arguments
    program, held = _hold_rows(lists, segment, rows, sizes, group, F, V)
    queries = load_head(q, program.batch, program.head, SlotRows(0, program.slots, None), V.dim, V.dim_block)
    context = (sizes, weighting, queries, k, v, held.kv_head)
    state = _walk_links(attend, empty_softmax(V), context, program, held, lists, F, V)
    output, lse = normalise(state, weighting, V)
    final = is_final(output, V)
    if final:
        _add_to(total, held.index, program.real, output, lse, V.value_dim)
    return final


@triton.jit(do_not_specialize=_COUNTS)
def linked_grad_q_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    grad_out,
    rest,
    F: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Adds one tile of rows' links to dQ. `rest` is the queries' statistics, and dQ's `Total`."""
    _run(
        _grad_q,
        lists,
        (CallSizes(heads, q_length, k_length), group, weighting, q, k, v, grad_out, rest),
        F,
        V,
        REDO,
    )


@triton.jit
def _grad_q(lists, segment, rows, arguments, F: tl.constexpr, V: tl.constexpr):
    """Sums dQ for those rows, stores it if it is final, and returns whether it was."""
    sizes, group, weighting, q, k, v, grad_out, rest = arguments
    statistics, grad_q = rest
    program, held = _hold_rows(lists, segment, rows, sizes, group, F, V)
    queries = hold_queries(program, held.index, q, grad_out, statistics, V)
    context = (sizes, weighting, queries, k, v, held.kv_head)
    total = _walk_links(
        add_grad_q, zero_head(V.held, V.dim, V.dim_block), context, program, held, lists, F, V
    )
    final = is_final(total, V)
    if final:
        _add_to(grad_q, held.index, program.real, scaled(total, weighting.scale), (0.0, 0.0), V.dim)
    return final


@triton.jit(do_not_specialize=_COUNTS)
def linked_grad_tables_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    grad_out,
    rest,
    F: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Adds one tile of rows' terms to the gradients of the score's tables, as `sums.py` describes.

    `rest` is the queries' statistics, and each table's `Sums`.
    """
    _run(
        _grad_tables,
        lists,
        (CallSizes(heads, q_length, k_length), group, weighting, q, k, v, grad_out, rest),
        F,
        V,
        REDO,
    )


@triton.jit
def _grad_tables(lists, segment, rows, arguments, F: tl.constexpr, V: tl.constexpr):
    """Adds those rows' terms. What it returns is a dummy, since nothing is done again."""
    sizes, group, weighting, q, k, v, grad_out, rest = arguments
    statistics, sums = rest
    program, held = _hold_rows(lists, segment, rows, sizes, group, F, V)
    queries = hold_queries(program, held.index, q, grad_out, statistics, V)
    context = (sizes, weighting, queries, k, v, held.kv_head, sums)
    return _walk_links(add_grad_tables, tl.full((), 0, tl.int32), context, program, held, lists, F, V)


@triton.jit(do_not_specialize=["heads", "q_length", "items"])
def linked_rows_kernel(
    lists, heads, q_length, items, statistics, described, F: tl.constexpr, ROWS: tl.constexpr
):
    """Gathers into `described` all that dK and dV need of each row: slot, head, statistics and intervals.

    In their loop, the chain of loads that finds these would spill registers.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    item, query, head, real = _rows(lists, 0, items, rows, F)
    slots, wanted = tl.load(lists.layout.query_slots + query), rows < items * (F.queries * F.heads)
    index = (tl.load(lists.records + item * WORDS + BATCH).to(tl.int64) * heads + head) * q_length + slots
    words = described + rows * (ROW_WORDS + 2 * F.intervals)
    tl.store(words + _SLOT, slots, wanted)
    tl.store(words + _HEAD, head, wanted)
    for number in tl.static_range(STATISTICS):
        statistic = tl.load(statistics + index * STATISTICS + number)
        tl.store(words + _FIRST_STATISTIC + number, statistic.to(tl.int32, bitcast=True), wanted)
    intervals = intervals_at(lists.layout.bounds + 2 * F.intervals * query, real, F.intervals)
    for interval in tl.static_range(len(intervals)):
        tl.store(words + ROW_WORDS + 2 * interval, intervals[interval][0], wanted)
        tl.store(words + ROW_WORDS + 2 * interval + 1, intervals[interval][1], wanted)


@triton.jit
def _find_rows(lists, described, start, count, visit, F: tl.constexpr, V: tl.constexpr):
    """Returns a tile of a segment's `count` rows: entries, offsets in `described`, slots and heads."""
    size: tl.constexpr = F.queries * F.heads
    rows = (visit * V.streamed + tl.arange(0, V.streamed)).to(tl.uint32)
    entry = start + tl.minimum((rows // size).to(tl.int32), count // size - 1)
    offsets = (_item(lists, entry) * size + (rows % size).to(tl.int32)) * (ROW_WORDS + 2 * F.intervals)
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
    """Returns the `ProgramTile` for a tile of a span's keys, and each key's row in dK and dV."""
    start, _, first, end = segment
    record, key = lists.records + _item(lists, start) * WORDS, tl.minimum(first + rows, end - 1)
    batch, head = tl.load(record + BATCH), tl.load(lists.layout.heads + tl.load(record + MEMBERS)) // group
    slots = tl.load(lists.layout.key_slots + key)
    program = ProgramTile(0, record, 0, tl.load(record + ROW), batch, head, key, slots, first + rows < end)
    return program, (batch.to(tl.int64) * (sizes.heads // group) + head) * sizes.keys + slots


@triton.jit(do_not_specialize=_COUNTS)
def linked_grad_kv_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    grad_out,
    rest,
    F: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Sums dK and dV for one tile of a span's keys, over the rows of one segment.

    A bucket's first segment adds to the result. The others leave parts for `linked_merge_kernel`. `rest` is
    what `linked_rows_kernel` wrote, and the `Total`s of dK and dV.
    """
    sizes, tile = CallSizes(heads, q_length, k_length), tl.full((), V.held, tl.int32)
    # Triton 3.6 forgets the strides of 1 that come before a tuple's last plain tensor.
    _run(_grad_kv, lists, (tile, sizes, group, weighting, q, k, v, grad_out, rest), F, V, REDO)


@triton.jit
def _grad_kv(lists, segment, rows, arguments, F: tl.constexpr, V: tl.constexpr):
    """Sums dK and dV for those keys, stores them if they are final, and returns whether they were."""
    tile, sizes, group, weighting, q, k, v, grad_out, rest = arguments
    described, grad_k, grad_v = rest
    start, stop = segment[0], segment[1]
    program, index = _hold_keys(lists, segment, rows, sizes, group)
    keys = load_head(k, program.batch, program.head, SlotRows(0, program.slots, None), V.dim, V.dim_block)
    values = load_head(
        v, program.batch, program.head, SlotRows(0, program.slots, None), V.value_dim, V.value_block
    )
    if lists.sorted.bits is not None:
        # An entry may link to only some of the span's blocks. Each key has the bit of its own block.
        bit = tl.load(lists.layout.key_blocks + program.places) % decode_unspecialized(lists.span)
        bit = (tl.full((V.held,), 1, tl.int64) << bit.to(tl.int64))[:, None]
    state = (zero_head(V.held, V.dim, V.dim_block), zero_head(V.held, V.value_dim, V.value_block))
    count = (stop - start) * (F.queries * F.heads)
    entry, offsets, slots, head = _find_rows(lists, described, start, count, 0, F, V)
    # It is never 0. Unless ptxas knows that, it may serialise the loop's wgmma.
    visits = tl.maximum((count + V.streamed - 1) // V.streamed, 1)
    for number in repeat(visits, num_stages=1 if V.exact else None, disable_licm=V.exact):
        real = number * V.streamed + tl.arange(0, V.streamed) < count
        seen = True
        if F.intervals > 0:
            seen = in_intervals(
                intervals_at(described + offsets + ROW_WORDS, real, F.intervals), program.places[:, None], 0
            )
        if lists.sorted.bits is not None:
            seen &= (tl.load(lists.sorted.bits + entry, real, 0)[None, :] & bit) != 0
        visit = Visit(head[None, :], SlotRows(0, slots, None), seen)
        queries = load_head(q, program.batch, head[:, None], visit.rows, V.dim, V.dim_block)
        gradients = load_head(grad_out, program.batch, head[:, None], visit.rows, V.value_dim, V.value_block)
        streamed = (queries, gradients, _load_statistics(described + offsets))
        dots = products(keys, queries, V), products(values, gradients, V)
        state = add_grad_kv(state, dots, streamed, weighting, sizes, program, visit, V)
        entry, offsets, slots, head = _find_rows(lists, described, start, count, number + 1, F, V)

    final = is_final(state[0], V) & is_final(state[1], V)
    if final:
        key_total, value_total = scaled(state[0], weighting.scale), scaled(state[1], weighting.gain)
        number, tiles = (
            tl.program_id(0) // decode_unspecialized(lists.tiles),
            decode_unspecialized(lists.tiles),
        )
        if number.to(tl.int64) * decode_unspecialized(lists.cut) < decode_unspecialized(lists.entries):
            # The segment starts within its bucket; see `_segment`.
            part = number.to(tl.int64) * tiles * tile + rows
            store_head(grad_k.parts, part, program.real, key_total, V.dim)
            store_head(grad_v.parts, part, program.real, value_total, V.value_dim)
        else:
            _add_to(grad_k, index, program.real, key_total, (0.0, 0.0), V.dim)
            _add_to(grad_v, index, program.real, value_total, (0.0, 0.0), V.value_dim)
    return final


@triton.jit(do_not_specialize=[*_COUNTS, "tile"])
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
        program, index = _hold_keys(lists, (start, stop, first, end), rows, sizes, group)
        values = tl.full((ROWS, BLOCK), 0.0, tl.float32)
        for part in repeat(parts):
            at = (start // cut + 1 + part).to(tl.int64) * size + rows
            values += load_matrix(total.parts, at, program.real, DIM, BLOCK)
        _add_to(total, index, program.real, (values,), (0.0, 0.0), DIM)
