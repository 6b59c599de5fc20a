# mypy: allow-untyped-defs, allow-incomplete-defs
"""The attention kernels of a decoding step, as in Flash-Decoding, on a paged cache.

A tile's rows are the heads of one query that share a KV head and see the same keys, so they share its loads
too. The keys that the query may see are its **candidates**: a few ranges, and then the blocks of each term of
links. `cached_keys.py` finds them, and defines `groups`, `links`, `conditions`, NAMES and `S`.

`decode_kernel` divides the candidates into equal **splits**, one for each program, and leaves each one's
output in `Parts`. `join_kernel` then joins those by their log-sum-exps. The online softmax is that of
`attention.py`, with its options `V`, and `REDO` for a result that is not finite. `decoding.py` launches both.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton.kernels.attention import attend, empty_softmax, is_final, normalise
from attnspec.backends.triton.kernels.cached_keys import (
    find_ranges,
    group_record,
    is_real,
    own_links,
    place_in_ranges,
    real_query,
    scan,
    slots_at,
    vector_sizes,
)
from attnspec.backends.triton.kernels.edges import NEG_INF
from attnspec.backends.triton.kernels.paged_cache import NO_ROOM, ORDINAL, query_field
from attnspec.backends.triton.kernels.results import (
    join,
    load_lse,
    load_matrix,
    store_head,
    store_lse,
    uniform_lse,
)
from attnspec.backends.triton.kernels.walk import (
    ProgramTile,
    SlotRows,
    Visit,
    decode_unspecialized,
    find_pages,
    load_head,
    place_of_head,
    repeat,
)

JOINED_PARTS = tl.constexpr(16)  # at a time
# A tile's record, of int32. Its heads are consecutive in `members`.
GROUP, KV_HEAD, FIRST_MEMBER, MEMBER_COUNT, TILE_WORDS = map(tl.constexpr, range(5))


class HeadTiles(NamedTuple):
    """A step's tiles of query heads, and how many programs each gets.

    The first tiles are long: they have many keys. The others have far fewer, and so fewer splits. The
    integers are from `encode_unspecialized`.
    """

    records: Tensor  # (tiles, TILE_WORDS)
    members: Tensor  # the query heads, tile by tile
    of_heads: Tensor  # each query head's tile
    heads: int
    long_tiles: int
    long_splits: int  # programs for each long tile, on one query
    short_splits: int


class Parts(NamedTuple):
    """The results of the programs: (batch, heads, tokens, long_splits), and then the head size or a pair."""

    outputs: Tensor
    lse: Tensor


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
    k,
    v,
    parts,
    NAMES: tl.constexpr,
    S: tl.constexpr,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Attends from one tile of one query's heads to one split of its candidates, and stores that part.

    The grid goes over tiles, then splits, then queries, so a row's queries are neighbours in it. `buffers` is
    scratch memory for `_attend_split`.
    """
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
        query_links = own_links(cache, new, links, record, group, query, S)
        ends = (total.to(tl.int64),)  # of each part's candidates
        for term in tl.static_range(len(query_links)):
            ends += (ends[term] + query_links[term][1].to(tl.int64) * query_links[term][2],)  # type: ignore[assignment]
        # Each split takes an equal share of the candidates, in whole tiles.
        share = (ends[len(query_links)] + splits * V.streamed - 1) // (splits * V.streamed) * V.streamed
        start, stop = (
            tl.minimum(split * share, ends[len(query_links)]),
            tl.minimum((split + 1) * share, ends[len(query_links)]),
        )

        rows, member_count = tl.arange(0, V.held), tl.load(tile + MEMBER_COUNT)
        head = tl.load(tiles.members + tl.load(tile + FIRST_MEMBER) + tl.minimum(rows, member_count - 1))
        zeros, place = tl.full((V.held,), 0, tl.int32), place_of_head(cache.pages, tl.load(tile + KV_HEAD))
        queries = load_head(
            q, query.row, head[:, None], SlotRows(number % tokens, zeros, None), V.dim, V.dim_block
        )
        program = ProgramTile(
            0, 0, 0, tl.full((), 0, tl.int32), query.row, place, 0, zeros + number, rows < member_count
        )
        context = (cache, program, sizes, weighting, queries, head, k, v)
        keys, span = (query, ranges, query_links, conditions, sizes), (start, stop, ends, buffers)
        output, lse = _attend_split(context, keys, span, NAMES, S, V)
        if V.hides and not is_final(output, V):  # only a score can hide a key that was loaded
            output, lse = _attend_split(context, keys, span, NAMES, S, REDO)
        part = (query.row.to(tl.int64) * decode_unspecialized(tiles.heads) + head) * tokens + number % tokens
        part = part * long_splits + split
        store_head(parts.outputs, part, program.real & (lse[0] != NEG_INF), output, V.value_dim)
        store_lse(parts.lse, part, program.real, lse)


@triton.jit
def _attend_split(context, keys, span, NAMES: tl.constexpr, S: tl.constexpr, V: tl.constexpr):
    """Returns the output and the log-sum-exp over a split's candidates.

    Where not all candidates are seen, they are tested first. The slots of those that pass are packed into the
    program's buffer, and are attended to whenever it fills, so that tiles are full.
    """
    start, stop, ends, buffers = span
    state = empty_softmax(V)
    if S.scanned == 0:
        # There are only ranges, with no condition. `keys` starts with the query and its ranges.
        source = (keys[0].listed, keys[1], stop.to(tl.int32))
        state = _attend_keys(state, context, source, start.to(tl.int32), V)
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
            source = ((buffer,), ((0, filled),), filled)
            state = _attend_keys(state, context, source, tl.full((), 0, tl.int32), V)
            tl.debug_barrier()
    # That item of the context is the weighting.
    return normalise(state, context[3], V)


@triton.jit
def _attend_keys(state, context, source, start, V: tl.constexpr):
    """Adds keys to the online softmax, a tile at a time, from the one numbered `start`.

    `source` is a list for `slots_at`, some ranges in it, and the number of the key among those to stop at.
    """
    cache, program, sizes, weighting, queries, head, k, v = context
    of_tiles = (sizes, weighting, queries, k, v, cache.pages, program.head)
    next_tile = _find(cache, program.batch, source, start, V)
    for _ in repeat(
        (source[2] - start + V.streamed - 1) // V.streamed,
        num_stages=1 if V.exact else None,
        disable_licm=V.exact,
    ):
        slots, valid, entries = next_tile
        visit = Visit(head[:, None], SlotRows(0, slots, valid), valid[None, :], None, None, entries)
        state = attend(state, of_tiles, program, visit, V)
        start += V.streamed
        # Find it now, since a load that waits for another costs a stage.
        next_tile = _find(cache, program.batch, source, start, V)
    return state


@triton.jit
def _find(cache, row, source, start, V: tl.constexpr):
    """Returns the slots of the tile of keys from `start`, which exist, and their pages' entries."""
    listed, ranges, stop = source
    numbers = start + tl.arange(0, V.streamed)
    valid = numbers < stop
    slots = slots_at(listed, place_in_ranges(ranges, numbers), valid)
    return slots, valid, find_pages(cache.pages, row, slots, valid, V.page_size)


@triton.jit
def join_kernel(cache, new, tiles, parts, sinks, out, lse, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Joins the parts of one head of one query, and the head's sink, into `out` and `lse`.

    Padding gives zeros, and a token that had no room in the cache gives NaN.
    """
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
    # The loop kept JOINED_PARTS results side by side. Join those into one.
    top = tl.max(joined[0], 0)
    weights = tl.exp((joined[0] - tl.where(top == NEG_INF, 0.0, top)) + joined[1])
    total = tl.sum(weights, 0)
    total = tl.where(ordinal == NO_ROOM, float("nan"), tl.where(total == 0.0, 1.0, total))
    columns = tl.arange(0, BLOCK)
    output = tl.sum(values * weights[:, None], 0) / total
    tl.store(out + index * DIM + columns, output.to(out.dtype.element_ty), columns < DIM)
    tl.store(lse + 2 * index, top)
    tl.store(lse + 2 * index + 1, tl.log(total))
