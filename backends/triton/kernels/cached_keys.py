# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that finds the cached keys that a new query sees, in a decoding step.

The cache lists each batch row's slots, oldest first, and may have dropped some keys. A **place** is an index
into that list. A token's **position** counts from the start of its document, and its **ordinal** from that of
its row. `paged_cache.py` describes `cache` and `new`, and the `number` of a new token. In a tree, a
query's places go on past the row's list, with those of its own path.

The step's plan (`compiler/decode.py`) has **groups** of query heads that see the same keys. A group's keys
come in **parts**. Part 0 is a few **ranges** of positions, such as a window and sinks. Each later part is a
**term** of `links`, `random`, `top` or a search, whose **links** are blocks of keys. A part may also have a
**condition** that each key must meet: a generated function, whose name is in NAMES.

A query's **candidates** are numbered from 0: those in its ranges, then a whole block for each link of each
term. `decode_attention.py` shares them among programs. `S` is the `Search` that a kernel is compiled for.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton.kernels.link_lists import draw
from attnspec.backends.triton.kernels.operations import floor_divide
from attnspec.backends.triton.kernels.paged_cache import (
    COLUMN,
    ORDINAL,
    POSITION,
    key_field,
    listed_slots,
    query_field,
)
from attnspec.backends.triton.kernels.scores import generated
from attnspec.backends.triton.kernels.walk import (
    CallSizes,
    ProgramTile,
    SlotRows,
    Visit,
    decode_unspecialized,
    repeat,
)
from attnspec.compiler.key_ranges import MAX_RANGES
from attnspec.compiler.key_searches import Way

# A group's record, of int64: its table, its first head, the two `Bound`s of each range, then its terms.
_BOUNDS = tl.constexpr(2 * MAX_RANGES)
TABLE, HEAD, FIRST_BOUND, FIRST_TERM = map(tl.constexpr, (0, 1, 2, 2 + 8 * MAX_RANGES))
# A term has no block on a group that does not follow it.
BLOCK, QUERY_BLOCK, LINKS, SEED, PERIOD, THROUGH, TERM_WORDS = map(tl.constexpr, (0, 1, 2, 3, 4, 8, 12))
BY_LINKS, BY_OFFSETS, BY_STRIDE, BY_SCREEN = (tl.constexpr(int(way)) for way in Way)
_NO_LINK = tl.constexpr(2**63 - 1)


class Search(NamedTuple):
    """The compile-time options of the search for keys."""

    ranges: int  # the most that a group has
    terms: int  # of links
    ahead: int  # the tokens of a row, padded, if a query may see later ones; else 0
    scanned: int = 0  # candidates that are tested at a time; 0 if all of them are seen


class CachedLinks(NamedTuple):
    """A term's lists, one for each group and query. A link is a range of places, as `lo << 32 | hi`."""

    lists: Tensor  # ascending, with repeats
    counts: Tensor  # of the links in each list
    width: int  # of `lists`, from `encode_unspecialized`


class Query(NamedTuple):
    """What the search knows of one new token, on one group of heads."""

    number: tl.tensor  # among the step's tokens
    row: tl.tensor  # of the batch
    head: tl.tensor  # any of its group's
    position: tl.tensor
    document: tl.tensor  # the ordinal of its document's first token
    end: tl.tensor  # of the positions that it may see
    listed: tuple  # its row's slots, as `slots_at` takes them
    entries: tl.tensor  # how many places it has


@triton.jit
def group_record(groups, group, S: tl.constexpr):
    """Returns a pointer to a group's record."""
    return groups + group * (FIRST_TERM + S.terms * TERM_WORDS)


@triton.jit
def is_real(cache, new, number):
    """Returns whether a new token is neither padding nor without room in the cache."""
    return tl.load(query_field(cache, new, ORDINAL, number)) >= 0


@triton.jit
def vector_sizes(cache, new):
    """Returns the `CallSizes` by which a generated function finds the fields of new and cached tokens."""
    return CallSizes(
        0,
        decode_unspecialized(cache.batch) * decode_unspecialized(new.tokens),
        decode_unspecialized(cache.pool_slots),
    )


@triton.jit
def real_query(cache, new, record, number, S: tl.constexpr):
    """Returns the `Query` for a new token that is real, on the group that has this record."""
    tokens, table = decode_unspecialized(new.tokens), tl.load(record + TABLE)
    row, position = number // tokens, tl.load(query_field(cache, new, POSITION, number))
    document, end = tl.load(query_field(cache, new, ORDINAL, number)) - position, position + 1
    if S.ahead > 0:
        token = tl.arange(0, S.ahead)
        positions = tl.load(query_field(cache, new, POSITION, row * tokens + token), token < tokens, 0)
        ordinals = tl.load(query_field(cache, new, ORDINAL, row * tokens + token), token < tokens, -1)
        end = tl.max(tl.where(ordinals - positions == document, positions, 0), 0) + 1
    entries = tl.load(new.entries + table * decode_unspecialized(cache.batch) + row).to(tl.int32)
    head = tl.load(record + HEAD).to(tl.int32)
    listed = (listed_slots(cache, table, row),)
    if new.paths is not None:
        path = new.paths + number.to(tl.int64) * (1 + tokens)
        listed += (entries, path + 1)  # type: ignore[assignment]
        entries += tl.load(path)
    return Query(number, row, head, position, document, end, listed, entries)


@triton.jit
def slots_at(listed, places, wanted):
    """Loads the slots at those places of a list.

    `listed` has a pointer to the list. In a tree, its length and a pointer to the query's path follow.
    """
    if len(listed) > 1:
        depth = places - listed[1]
        places = tl.where(
            depth >= 0, listed[1] + tl.load(listed[2] + depth, wanted & (depth >= 0), 0), places
        )
    return tl.load(listed[0] + places, wanted, 0)


@triton.jit
def _ordinals(cache, query, places, wanted):
    """Loads the ordinals of the keys at those places of the query's row."""
    return tl.load(key_field(cache, ORDINAL) + slots_at(query.listed, places, wanted), wanted, 0)


@triton.jit
def _clamp(x, most):
    return tl.minimum(tl.maximum(x, 0), most)


@triton.jit
def _places(cache, query, positions):
    """Returns, for each position, the place of the first key at or after it, by a binary search.

    Ordinals ascend, which bounds a place from either end of the row. A bound is exact if no key is missing on
    its side, so the search tries those two first, and has nothing to do in a row without gaps.
    """
    ordinals, count = query.document + _clamp(positions, query.end), query.entries
    lo = _clamp(count - 1 - (_ordinals(cache, query, count - 1, count > 0) - ordinals), count).to(tl.int32)
    hi = _clamp(ordinals - _ordinals(cache, query, 0, count > 0), count).to(tl.int32)
    tries = tl.full((), 0, tl.int32)
    while tl.max(hi - lo, 0) > 0:
        probe = tl.where(tries == 0, lo, tl.where(tries == 1, hi - 1, lo + (hi - lo) // 2))
        is_open = lo < hi
        is_before = _ordinals(cache, query, probe, is_open) < ordinals
        lo, hi = tl.where(is_open & is_before, probe + 1, lo), tl.where(is_open & ~is_before, probe, hi)
        tries += 1
    return lo


@triton.jit
def _bound_at(bound, query):
    """Returns the position that a `Bound` of four words a, b, c, d stands for: `(i + a) // b * c + d`."""
    quotient = floor_divide(query.position + tl.load(bound), tl.load(bound + 1))
    return quotient * tl.load(bound + 2) + tl.load(bound + 3)


@triton.jit
def find_ranges(cache, query, record, S: tl.constexpr):
    """Returns the query's ranges as (first place, size), trimmed so that none overlap, and their total."""
    lane = tl.arange(0, _BOUNDS)
    places = _places(cache, query, _bound_at(record + FIRST_BOUND + 4 * lane, query))
    count: tl.constexpr = S.ranges  # Triton 3.6 takes no field as the bound
    ends = ()
    for end in tl.static_range(2 * count):
        ends += (tl.sum(tl.where(lane == end, places, 0), 0),)  # type: ignore[assignment]
    ranges, total = (), tl.full((), 0, tl.int32)
    for this in tl.static_range(count):
        first = ends[2 * this]  # type: ignore[var-annotated]
        for other in tl.static_range(count):
            if other != this:  # of two that overlap, the one that starts later gives way
                is_earlier = ends[2 * other] < ends[2 * this] + (other < this)
                first = tl.where(is_earlier, tl.maximum(first, ends[2 * other + 1]), first)
        size = tl.maximum(ends[2 * this + 1] - first, 0)
        ranges += ((first, size),)  # type: ignore[assignment]
        total += size
    return ranges, total


@triton.jit
def place_in_ranges(ranges, candidates):
    """Returns the places of candidates, which are numbered through the ranges one after another.

    With the ranges (0, 2) and (10, 3), candidates 0 to 4 are at places 0, 1, 10, 11 and 12.
    """
    places = ranges[0][0] + candidates
    for number in tl.static_range(1, len(ranges)):
        candidates -= ranges[number - 1][1]
        places = tl.where(candidates >= 0, ranges[number][0] + candidates, places)
    return places


@triton.jit
def own_links(cache, new, links, record, group, query, S: tl.constexpr):
    """Returns, for each term: a pointer to the query's list, its length, and the candidates of one link."""
    by_term = ()
    at = (
        group.to(tl.int64) * decode_unspecialized(cache.batch) * decode_unspecialized(new.tokens)
        + query.number
    )
    terms: tl.constexpr = S.terms
    for term in tl.static_range(terms):
        block = tl.minimum(tl.load(record + FIRST_TERM + term * TERM_WORDS + BLOCK), query.entries).to(
            tl.int32
        )
        query_list = links[term].lists + at * decode_unspecialized(links[term].width)
        by_term += ((query_list, tl.load(links[term].counts + at), block),)  # type: ignore[assignment]
    return by_term


@triton.jit
def _is_linked(term_links, places):
    """Returns whether each place lies in a link of one term, by a binary search of the query's list."""
    links, count = term_links[0], term_links[1]
    last = tl.full(places.shape, 0, tl.int32)  # the last link that starts at or before each place
    left = count
    while left > 1:
        last = tl.where(tl.load(links + last + left // 2) >> 32 <= places, last + left // 2, last)
        left -= left // 2
    link = tl.load(links + last, last < count, 0)
    return (link >> 32 <= places) & (places < link.to(tl.int32))


@triton.jit
def _meets(keys, slots, wanted, PART: tl.constexpr, NAMES: tl.constexpr, V: tl.constexpr):
    """Returns which of the wanted keys meet a part's condition. One without a name always holds."""
    query, conditions, sizes = keys[0], keys[3], keys[4]
    if NAMES[PART] != "":
        query_number, dots = (
            tl.full((1,), 0, tl.int32) + query.number,
            tl.full((1, slots.shape[0]), 0, tl.float32),
        )
        # A condition is generated as a score is, so it is called on a tile of one query.
        program = ProgramTile(0, 0, 0, tl.full((), 0, tl.int32), query.row, query.head, 0, query_number, 0)
        visit = Visit(query.head, SlotRows(0, slots, wanted), None)
        holds = getattr(generated, NAMES[PART])(dots, conditions[PART], sizes, program, visit, V)
        wanted &= tl.reshape(holds, slots.shape) != 0
    return wanted


@triton.jit
def scan(keys, start, stop, PART: tl.constexpr, NAMES: tl.constexpr, S: tl.constexpr, V: tl.constexpr):
    """Returns the slots of up to `S.scanned` candidates of one part, from `start`, and which of them count.

    Candidates are numbered within their part. A key counts only in the first part that has it. `keys` is the
    `Query`, its ranges, its `own_links`, each part's arguments for its condition, and the `vector_sizes`.
    """
    query, ranges, links = keys[0], keys[1], keys[2]
    lane = tl.arange(0, S.scanned)
    valid = lane < tl.minimum(stop - start, S.scanned).to(tl.int32)
    if PART == 0:
        places = place_in_ranges(ranges, start.to(tl.int32) + lane)
    else:
        query_list, _, block = links[PART - 1]
        offset = (start % block).to(tl.int32) + lane
        number = (start // block).to(tl.int32) + offset // block
        link = tl.load(query_list + number, valid, 0)
        places = (link >> 32).to(tl.int32) + offset % block
        # Leave out places past the link's end, and a link that repeats the one before.
        valid &= (places < link.to(tl.int32)) & (
            link != tl.load(query_list + number - 1, valid & (number > 0), 0)
        )
    slots = slots_at(query.listed, places, valid)
    seen = _meets(keys, slots, valid, PART, NAMES, V)
    for part in tl.static_range(PART):
        if part == 0:
            is_in_part = places < 0
            for range_number in tl.static_range(len(ranges)):
                is_in_part |= (ranges[range_number][0] <= places) & (
                    places - ranges[range_number][0] < ranges[range_number][1]
                )
        else:
            is_in_part = _is_linked(links[part - 1], places)
        seen &= ~_meets(keys, slots, seen & is_in_part, part, NAMES, V)
    return slots, seen


@triton.jit(do_not_specialize=["first_check", "splits"])
def check_kernel(
    cache,
    new,
    groups,
    first_check,
    splits,
    condition,
    found,
    NAMES: tl.constexpr,
    S: tl.constexpr,
    V: tl.constexpr,
):
    """Sets `found` if a query has a pair in one of some consecutive checks.

    A check has a record as a group does, but its pairs are those on which the pattern may have to raise, so
    that the host must look. `splits` programs share the candidates of each query and check.
    """
    sizes, index = vector_sizes(cache, new), tl.program_id(0)
    split, number = index % splits, index // splits % sizes.queries
    record = group_record(groups, first_check + index // splits // sizes.queries, S)
    if is_real(cache, new, number):
        query = real_query(cache, new, record, number, S)
        ranges, total = find_ranges(cache, query, record, S)
        start = split.to(tl.int64) * S.scanned
        while start < total:
            _, seen = scan((query, ranges, 0, (condition,), sizes), start, total, 0, NAMES, S, V)
            tl.store(found, 1, tl.max(seen.to(tl.int32), 0) != 0)
            start += splits * S.scanned


@triton.jit(do_not_specialize=["term", "layer", "rows", "call_rows", "by_slot", "sharing"])
def cached_links_kernel(
    cache,
    new,
    groups,
    term,
    layer,
    table,
    rows,
    call_rows,
    by_slot,
    sharing,
    links,
    found,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
    WAY: tl.constexpr,
    screen,
    NAMES: tl.constexpr,
    V: tl.constexpr,
):
    """Writes one query's list of links for one term, on one group, as ranges of places. It is not yet sorted.

    The blocks come from the user's `table`, a tensor with its four strides, which has `rows` rows and a head
    for every `sharing` query heads. `BoundStep` says which row a query reads; `found` is set if that one is
    missing. Without a table the links are drawn, all at once.

    That is unless WAY is one of the searches of `compiler/key_searches.py`. Offsets come as a table of one
    row. The last three arguments are the condition of a screen, and else None.
    """
    queries, width = (
        decode_unspecialized(cache.batch) * decode_unspecialized(new.tokens),
        decode_unspecialized(links.width),
    )
    number, record = tl.program_id(0) % queries, group_record(groups, tl.program_id(0) // queries, S)
    words = record + FIRST_TERM + term * TERM_WORDS
    block, query_block = tl.load(words + BLOCK), tl.load(words + QUERY_BLOCK)
    count = tl.full((), 0, tl.int32)
    if is_real(cache, new, number) & (block > 0):
        query = real_query(cache, new, record, number, S)
        row = query.position // query_block
        if WAY == BY_OFFSETS:
            row *= 0
        elif table is not None:
            row = tl.where(by_slot != 0, tl.load(query_field(cache, new, COLUMN, number)), row)
            in_call = tl.load(query_field(cache, new, decode_unspecialized(cache.fields), number))
            row = tl.where((rows == call_rows) & ((by_slot != 0) | (query_block == 1)), in_call, row)
            tl.store(found, 1, row >= rows)
        for part in repeat((width + WIDTH - 1) // WIDTH):
            link = part * WIDTH + tl.arange(0, WIDTH)
            if WAY == BY_SCREEN:
                blocks = link
            elif WAY == BY_STRIDE:
                period, through = _bound_at(words + PERIOD, query), _bound_at(words + THROUGH, query)
                blocks = through + (link - floor_divide(through, period)) * period
            elif table is None:
                seed, drawn = (
                    tl.load(words + SEED + tl.arange(0, 1)),
                    tl.minimum(tl.load(words + LINKS), row + 1),
                )
                blocks = tl.reshape(
                    draw(seed, layer, query.head, row, row + 1, drawn, width, WIDTH), (WIDTH,)
                )
            else:
                at = query.row.to(tl.int64) * decode_unspecialized(table[1]) + row * decode_unspecialized(
                    table[3]
                )
                at += (query.head // sharing).to(tl.int64) * decode_unspecialized(table[2])
                at += link.to(tl.int64) * decode_unspecialized(table[4])
                blocks = tl.load(table[0] + at, link < tl.where(row < rows, width, 0), -1)
                if WAY == BY_OFFSETS:
                    blocks = tl.where(blocks < 0, -1, query.position - blocks)
            exists = (blocks >= 0) & (blocks <= (query.end - 1) // block)
            positions = tl.where(exists, blocks, -1).to(tl.int64) * block
            lo, hi = _places(cache, query, positions), _places(cache, query, positions + block)
            if WAY == BY_SCREEN:
                keys = (query, 0, 0, (screen,), vector_sizes(cache, new))
                hi = tl.where(_meets(keys, slots_at(query.listed, lo, lo < hi), lo < hi, 0, NAMES, V), hi, lo)
            query_list = links.lists + tl.program_id(0).to(tl.int64) * width
            tl.store(query_list + link, tl.where(lo < hi, lo.to(tl.int64) << 32 | hi, _NO_LINK), link < width)
            count += tl.sum((lo < hi).to(tl.int32), 0)
    tl.store(links.counts + tl.program_id(0), count)
