# mypy: allow-untyped-defs, allow-incomplete-defs
"""Decoding. A tile's rows are the heads of one query that share a KV head, so they share its loads too."""

import triton
import triton.language as tl

from attnspec.backends.triton import fields
from attnspec.backends.triton.kernels import attend, empty_softmax, is_final, normalise
from attnspec.backends.triton.results import NEG_INF, join, load_matrix, store_head
from attnspec.backends.triton.walk import Program, Rows, Sizes, Strided, Visit, bit_is_set, load_head, repeat

JOINED_PARTS = tl.constexpr(16)


@triton.jit(
    do_not_specialize=[
        *("at", "records", "splits", "depth", "first", "steps", "rows", "heads", "group"),
        *("q_length", "k_length", "pages", "page_bits"),
    ]
)
def decode_kernel(
    table,
    at,
    records,
    splits,
    depth,
    first,
    steps,
    rows,
    heads,
    group,
    q_length,
    k_length,
    pages,
    page_bits,
    weighting,
    q,
    addresses,
    parts,
    part_lse,
    SEARCH: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """One split of the keys that one query sees in one pass. `parts` is (batch, heads, steps, depth, dim)."""
    index = tl.program_id(0)
    step, index = index % steps, index // steps
    record, index = table + at + index % records * fields.DECODE_WORDS, index // records
    split, batch = index % splits, index // splits
    row = tl.where(rows == 1, 0, batch)

    kv_head, member_count = (
        tl.load(record + fields.DECODE_KV_HEAD),
        tl.load(record + fields.DECODE_MEMBER_COUNT),
    )
    tile = tl.arange(0, V.held)
    members = table + tl.load(record + fields.DECODE_MEMBERS) + 2 * tl.minimum(tile, member_count - 1)
    head, rank = tl.load(members), tl.load(members + 1)

    # The query's keys are numbered from 0, interval after interval.
    slot = first + step
    place = tl.load(
        table + tl.load(record + fields.DECODE_PLACES) + row * q_length + slot, slot < q_length, -1
    )
    intervals = tl.load(record + fields.DECODE_INTERVALS)
    bounds = table + tl.load(record + fields.DECODE_BOUNDS) + 2 * (intervals + 1) * place
    count = tl.load(bounds + 2 * intervals, place >= 0, 0)
    share = (count + splits * V.streamed - 1) // (splits * V.streamed) * V.streamed
    start = split * share
    stop = tl.minimum(start + share, count)

    zeros = tl.full((V.held,), 0, tl.int32)
    slots = zeros + tl.minimum(slot, q_length - 1)  # later slots are padding
    queries = load_head(q, batch, head[:, None], Rows(step, zeros, None), V.dim, V.dim_block)
    program = Program(table, record, 0, row, batch, kv_head, place, slots, tile < member_count)
    context = (Sizes(heads, q_length, k_length), weighting, q, queries, head, heads // group)
    keys = (bounds, intervals, start, stop, addresses, pages, page_bits)
    output, lse = _attend_keys(program, context, keys, SEARCH, V)
    if V.hides and not is_final(output, V):  # only a score can hide a key that was loaded
        output, lse = _attend_keys(program, context, keys, SEARCH, REDO)
    part = ((batch.to(tl.int64) * heads + head) * steps + step) * depth + rank * splits + split
    store_head(parts, part, program.real & (lse != NEG_INF), output, V.value_dim)
    tl.store(part_lse + part, lse, program.real)


@triton.jit
def _attend_keys(program, context, keys, SEARCH: tl.constexpr, V: tl.constexpr):
    sizes, weighting, q, queries, head, kv_heads = context
    bounds, intervals, start, stop, addresses, pages, page_bits = keys
    size = (1 << page_bits).to(tl.int64)
    found = _find(program, bounds, intervals, start, stop, addresses, pages, page_bits, SEARCH, V)
    state = empty_softmax(V)
    tiles = tl.maximum(stop - start + V.streamed - 1, 0) // V.streamed
    for _ in repeat(tiles, num_stages=1 if V.exact else None, disable_licm=V.exact):
        key_slots, valid, key_pages, value_pages = found
        k = _paged(q, key_pages, key_slots, page_bits, size, kv_heads, V.dim)
        v = _paged(q, value_pages, key_slots, page_bits, size, kv_heads, V.value_dim)
        visit = Visit(head[:, None], Rows(0, key_slots, valid), valid[None, :])
        state = attend(state, (sizes, weighting, queries, k, v, program.head), program, visit, V)
        start += V.streamed
        found = _find(program, bounds, intervals, start, stop, addresses, pages, page_bits, SEARCH, V)
    return normalise(state, 1.0, V)


@triton.jit
def _find(
    program,
    bounds,
    intervals,
    start,
    stop,
    addresses,
    pages,
    page_bits,
    SEARCH: tl.constexpr,
    V: tl.constexpr,
):
    """The slots and pages of a tile of the query's keys. It reads no other: they may not exist yet."""
    table, record = program.table, program.record
    number = start + tl.arange(0, V.streamed)
    valid = number < stop
    interval = tl.full((V.streamed,), 0, tl.int32)
    for bit in tl.static_range(SEARCH):  # the last interval that starts at or before each key
        probe = interval + (1 << (SEARCH - 1 - bit))
        wanted = valid & (probe < intervals)
        interval = tl.where(wanted & (tl.load(bounds + 2 * probe, wanted, 0) <= number), probe, interval)
    place = number + tl.load(bounds + 2 * interval + 1, valid, 0)
    if V.masked:
        bits = tl.load(record + fields.DECODE_MASK_BITS)
        offsets = (table + tl.load(record + fields.DECODE_MASK_OFFSETS)).to(tl.pointer_type(tl.int64))
        offset = tl.load(offsets + program.places, (bits != 0) & (start < stop), 0)
        tested = tl.where(valid, bits, 0) != 0
        valid &= ~tested | bit_is_set(table + bits, offset + place, tested)
    slots = tl.load(table + tl.load(record + fields.DECODE_SLOTS) + place, valid, 0)
    page = addresses + (slots >> page_bits)
    return slots, valid, tl.load(page, valid, 0), tl.load(page + pages, valid, 0)


@triton.jit
def _paged(q, page, slots, page_bits, size, kv_heads, DIM: tl.constexpr):
    """Each key's page as if it were a whole tensor that started at slot 0."""
    start = tl.multiple_of(page.to(q.data.dtype), 16) - (slots >> page_bits) * size * DIM
    return Strided(start[:, None], kv_heads * size * DIM, size * DIM, DIM, 1)


@triton.jit(do_not_specialize=["at", "splits", "depth", "steps", "heads"])
def join_kernel(
    table,
    at,
    splits,
    depth,
    steps,
    heads,
    parts,
    part_lse,
    sinks,
    out,
    lse,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One head of one query, from its parts. The table has each head's number of passes."""
    index = tl.program_id(0).to(tl.int64)
    head = index // steps % heads
    count = tl.load(table + at + head) * splits
    tile = tl.arange(0, JOINED_PARTS)
    values = tl.full((JOINED_PARTS, BLOCK), 0.0, tl.float32)
    totals = tl.full((JOINED_PARTS,), NEG_INF, tl.float32)
    if sinks is not None:
        totals = tl.where(tile == 0, tl.load(sinks + head), totals)
    for block in repeat((count + JOINED_PARTS - 1) // JOINED_PARTS):
        part = block * JOINED_PARTS + tile
        more_lse = tl.load(part_lse + index * depth + part, part < count, NEG_INF)
        more = load_matrix(parts, index * depth + part, more_lse != NEG_INF, DIM, BLOCK)
        values, totals = join(values, totals, more, more_lse, True)
    top = tl.max(totals, 0)
    weights = tl.exp(totals - tl.where(top == NEG_INF, 0.0, top))
    total = tl.sum(weights, 0)
    total = tl.where(total == 0.0, 1.0, total)
    columns = tl.arange(0, BLOCK)
    output = tl.sum(values * weights[:, None], 0) / total
    tl.store(out + index * DIM + columns, output.to(out.dtype.element_ty), columns < DIM)
    tl.store(lse + index, top + tl.log(total))
