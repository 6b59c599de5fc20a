# mypy: allow-untyped-defs, allow-incomplete-defs
"""Decoding. A tile's rows are the heads of one query that share a KV head, so they share its loads too."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnspec.backends.triton.cache_kernels import (
    NO_ROOM,
    ORDINAL,
    find_pages,
    paged,
    place_of_head,
    query_field,
)
from attnspec.backends.triton.cached_keys import (
    find_ranges,
    group_record,
    is_real,
    own_links,
    place_in_ranges,
    real_query,
    scan,
    vector_sizes,
)
from attnspec.backends.triton.edges import NEG_INF
from attnspec.backends.triton.kernels import attend, empty_softmax, is_final, normalise
from attnspec.backends.triton.operations import decode_unspecialized
from attnspec.backends.triton.results import join, load_lse, load_matrix, store_head, store_lse, uniform_lse
from attnspec.backends.triton.walk import Program, Rows, Visit, load_head, repeat

JOINED_PARTS = tl.constexpr(16)
# A tile's record, of int32. Its heads are consecutive in `members`.
GROUP, KV_HEAD, FIRST_MEMBER, MEMBER_COUNT, TILE_WORDS = map(tl.constexpr, range(5))


class Tiles(NamedTuple):
    """The first tiles have many keys, and the others far fewer. Numbers are from `encode_unspecialized`."""

    records: Any
    members: Any
    of_heads: Any  # each query head's tile
    heads: Any
    long_tiles: Any
    long_splits: Any  # programs for each of those, on one query
    short_splits: Any


class Parts(NamedTuple):
    """The results of the programs: (batch, heads, tokens, long_splits), and then the head size or a pair."""

    outputs: Any
    lse: Any


@triton.jit
def decode_kernel(
    cache,
    new,
    groups,
    tiles,
    links,
    conditions,
    buffers,
    weighting,
    q,
    parts,
    VALUE_STRIDE: tl.constexpr,
    NAMES: tl.constexpr,
    S: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """One split of one query's candidates, on one tile. A row's queries are neighbours in the grid."""
    sizes, tokens = vector_sizes(cache, new), decode_unspecialized(new.tokens)
    number, index = tl.program_id(0) % sizes.queries, tl.program_id(0) // sizes.queries
    long_tiles, long_splits = decode_unspecialized(tiles.long_tiles), decode_unspecialized(tiles.long_splits)
    is_long = index < long_tiles * long_splits
    index -= tl.where(is_long, 0, long_tiles * long_splits)
    splits = tl.where(is_long, long_splits, decode_unspecialized(tiles.short_splits))
    tile, split = (
        tiles.records + (tl.where(is_long, 0, long_tiles) + index // splits) * TILE_WORDS,
        index % splits,
    )
    if is_real(cache, new, number):
        group = tl.load(tile + GROUP)
        record = group_record(groups, group, S)
        query = real_query(cache, new, record, number, S)
        ranges, total = find_ranges(cache, query, record, S)
        own = own_links(cache, new, links, record, group, query, S)
        ends = (total.to(tl.int64),)  # of each part's candidates
        for term in tl.static_range(len(own)):
            ends += (ends[term] + own[term][1].to(tl.int64) * own[term][2],)  # type: ignore[assignment]
        share = (ends[len(own)] + splits * V.streamed - 1) // (splits * V.streamed) * V.streamed
        start, stop = (
            tl.minimum(split * share, ends[len(own)]),
            tl.minimum((split + 1) * share, ends[len(own)]),
        )

        rows, member_count = tl.arange(0, V.held), tl.load(tile + MEMBER_COUNT)
        head = tl.load(tiles.members + tl.load(tile + FIRST_MEMBER) + tl.minimum(rows, member_count - 1))
        zeros, place = tl.full((V.held,), 0, tl.int32), place_of_head(cache, tl.load(tile + KV_HEAD))
        queries = load_head(
            q, query.row, head[:, None], Rows(number % tokens, zeros, None), V.dim, V.dim_block
        )
        program = Program(
            0, 0, 0, tl.full((), 0, tl.int32), query.row, place, 0, zeros + number, rows < member_count
        )
        context = (cache, program, sizes, weighting, q, queries, head)
        keys, span = (query, ranges, own, conditions, sizes), (start, stop, ends, buffers)
        output, lse = _attend_split(context, keys, span, VALUE_STRIDE, NAMES, S, V)
        if V.hides and not is_final(output, V):  # only a score can hide a key that was loaded
            output, lse = _attend_split(context, keys, span, VALUE_STRIDE, NAMES, S, REDO)
        part = (query.row.to(tl.int64) * decode_unspecialized(tiles.heads) + head) * tokens + number % tokens
        part = part * long_splits + split
        store_head(parts.outputs, part, program.real & (lse[0] != NEG_INF), output, V.value_dim)
        store_lse(parts.lse, part, program.real, lse)


@triton.jit
def _attend_split(
    context, keys, span, VALUE_STRIDE: tl.constexpr, NAMES: tl.constexpr, S: tl.constexpr, V: tl.constexpr
):
    """Where not all candidates are seen, those that are go through a buffer, so that tiles are full."""
    start, stop, ends, buffers = span
    state = empty_softmax(V)
    if S.scanned == 0:
        source = (keys[0].listed, keys[1], stop.to(tl.int32))
        state = _attend_keys(state, context, source, start.to(tl.int32), VALUE_STRIDE, V)
    else:
        buffer = buffers + tl.program_id(0).to(tl.int64) * tl.minimum(
            2 * S.scanned, decode_unspecialized(context[0].capacity)
        )
        while start < stop:
            filled = tl.full((), 0, tl.int32)
            for part in tl.static_range(len(ends)):
                first, last = 0 if part == 0 else ends[part - 1], tl.minimum(ends[part], stop)
                while (start < last) & (filled < S.scanned):
                    slots, seen = scan(keys, start - first, last - first, part, NAMES, S, V)
                    tl.store(buffer + filled + tl.cumsum(seen.to(tl.int32), 0) - 1, slots, seen)
                    filled += tl.sum(seen.to(tl.int32), 0)
                    start = tl.minimum(start + S.scanned, last)
            tl.debug_barrier()  # threads read what others have written
            source = (buffer, ((0, filled),), filled)
            state = _attend_keys(state, context, source, tl.full((), 0, tl.int32), VALUE_STRIDE, V)
            tl.debug_barrier()
    return normalise(state, context[3], V)


@triton.jit
def _attend_keys(state, context, source, start, VALUE_STRIDE: tl.constexpr, V: tl.constexpr):
    """`source` is a list of slots, some ranges in it, and how many keys of those to stop at."""
    cache, program, sizes, weighting, q, queries, head = context
    found = _find(cache, source, start, V)
    for _ in repeat(
        (source[2] - start + V.streamed - 1) // V.streamed,
        num_stages=1 if V.exact else None,
        disable_licm=V.exact,
    ):
        slots, valid, key_pages, value_pages, head_slots = found
        k = paged(key_pages, head_slots, program.head, slots, q.data.dtype, V.dim)
        v = paged(value_pages, head_slots, program.head, slots, q.data.dtype, VALUE_STRIDE)
        visit = Visit(head[:, None], Rows(0, slots, valid), valid[None, :])
        state = attend(state, (sizes, weighting, queries, k, v, program.head), program, visit, V)
        start += V.streamed
        found = _find(cache, source, start, V)  # now, since a load that waits for another costs a stage
    return state


@triton.jit
def _find(cache, source, start, V: tl.constexpr):
    listed, ranges, stop = source
    numbers = start + tl.arange(0, V.streamed)
    valid = numbers < stop
    slots = tl.load(listed + place_in_ranges(ranges, numbers), valid, 0)
    key_pages, value_pages, head_slots = find_pages(cache, slots, valid)
    return slots, valid, key_pages, value_pages, head_slots


@triton.jit
def join_kernel(cache, new, tiles, parts, sinks, out, lse, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """One head of one query, from its parts."""
    index, tokens, heads = (
        tl.program_id(0).to(tl.int64),
        decode_unspecialized(new.tokens),
        decode_unspecialized(tiles.heads),
    )
    head, depth = index // tokens % heads, decode_unspecialized(tiles.long_splits)
    ordinal = tl.load(query_field(cache, new, ORDINAL, index // tokens // heads * tokens + index % tokens))
    is_long = tl.load(tiles.of_heads + head) < decode_unspecialized(tiles.long_tiles)
    count = tl.where(ordinal < 0, 0, tl.where(is_long, depth, decode_unspecialized(tiles.short_splits)))
    tile = tl.arange(0, JOINED_PARTS)
    values = tl.full((JOINED_PARTS, BLOCK), 0.0, tl.float32)
    joined = uniform_lse(JOINED_PARTS, NEG_INF)
    if sinks is not None:
        joined = (tl.where(tile == 0, tl.load(sinks + head), NEG_INF), joined[1])
    for block in repeat((count + JOINED_PARTS - 1) // JOINED_PARTS):
        part = block * JOINED_PARTS + tile
        more_lse = load_lse(parts.lse, index * depth + part, part < count)
        more = load_matrix(parts.outputs, index * depth + part, more_lse[0] != NEG_INF, DIM, BLOCK)
        values, joined = join(values, joined, more, more_lse, True)
    top = tl.max(joined[0], 0)
    weights = tl.exp((joined[0] - tl.where(top == NEG_INF, 0.0, top)) + joined[1])
    total = tl.sum(weights, 0)
    total = tl.where(ordinal == NO_ROOM, float("nan"), tl.where(total == 0.0, 1.0, total))
    columns = tl.arange(0, BLOCK)
    output = tl.sum(values * weights[:, None], 0) / total
    tl.store(out + index * DIM + columns, output.to(out.dtype.element_ty), columns < DIM)
    tl.store(lse + 2 * index, top)
    tl.store(lse + 2 * index + 1, tl.log(total))
