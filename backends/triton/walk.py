# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that all tiled kernels share: a program's tile, and its walk over the streamed side."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnspec.backends.triton import fields
from attnspec.backends.triton.covering import Walk


class Variant(NamedTuple):
    """All that a kernel is compiled for, beside its dtypes and the alignment of its tensors."""

    dim: int
    dim_block: int  # the columns of a piece of the head; see `load_head`
    value_dim: int
    value_block: int
    precision: str
    dropout: bool
    linear: bool  # scores are a positive multiple of the products
    hides: bool  # a score may be any number, and -inf hides its pair
    # A weight's exponent is one multiply-add. It is for tiles in 16 bits that can be done again with `exact`.
    fuses: bool
    fast_tanh: bool  # the softcap's is the hardware's
    exact_scale: bool  # it is a power of two, so a product with it needs no rounding
    # Where they are not linear, the names of their functions in `scores.generated`.
    score: str = ""
    gradient: str = ""
    accumulate: str = ""
    held: int = 0
    streamed: int = 0
    walk: int = int(Walk.GATHERED)
    masked: bool = False  # by bits
    band_words: int = 0
    overlaps: bool = False  # several intervals may reach a tile
    transpose: bool = False
    loads_values: bool = True  # else they are the first pieces of the keys
    copies: int = 1  # see `load_vector`
    exact: bool = False  # unseen pairs are left out of sums: a weight of 0 would let in their inf and NaN
    cuts: int = 1  # a tile of the schedule is this many times `streamed`; more than 1 only with `exact`


class Strided(NamedTuple):
    """All strides but the last are in bytes: Triton then knows just when rows are aligned for wide loads."""

    data: Any
    batch: Any
    head: Any
    slot: Any
    column: Any


class Sizes(NamedTuple):
    heads: Any
    queries: Any
    keys: Any


class Program(NamedTuple):
    table: Any
    record: Any
    copy: Any  # which of the batch rows that share the plan
    row: Any  # in the plan
    batch: Any  # in the tensors
    head: Any
    places: Any  # in the held order. A short tile repeats its last token, so it loads only real ones
    slots: Any
    real: Any  # false for those repeats


class Rows(NamedTuple):
    first: Any  # they are at `first + slots`; where `slots` stays the same, so do most terms of an address
    slots: Any
    valid: Any  # which of them exist; None if all do
    step: Any = None  # if `slots` are its multiples


class Edge(NamedTuple):
    """Where to find which pairs of an edge tile count."""

    bounds: Any
    start: Any
    stop: Any


class Visit(NamedTuple):
    """A tile of the streamed side."""

    head: Any  # a query head
    rows: Any
    seen: Any  # which pairs count; None on a full tile, and with an `edge`
    edge: Any = None
    intervals: Any = None  # that reach the edge; None for one


BYTES = tl.constexpr(tl.pointer_type(tl.int8))


@triton.jit
def load_rows(x, batch, head, at, DIM: tl.constexpr, BLOCK: tl.constexpr, START: tl.constexpr = 0):
    """Some `Rows` of a (batch, heads, length, DIM) tensor. Those that do not exist are zeros, unread."""
    columns = tl.arange(START, START + BLOCK)[None, :]
    start = x.data.to(BYTES) + batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head
    start += tl.cast(at.first, tl.int64) * x.slot
    if at.step is None:
        rows = start + at.slots.to(tl.int64)[:, None] * x.slot
    else:  # a thread's rows are multiples of 16 apart, so it needs registers for one offset only
        row, stride = tl.arange(0, at.slots.shape[0])[:, None], at.step.to(tl.int64) * x.slot
        rows = start + (row & ~15) * stride + (row & 15) * stride
    pointers = rows.to(x.data.dtype) + columns.to(tl.int64) * x.column
    if at.valid is not None:
        values = tl.load(pointers, at.valid[:, None] & (columns < DIM), 0.0)
    elif DIM < START + BLOCK:
        values = tl.load(pointers, columns < DIM, 0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def load_vector(pointers, valid, V: tl.constexpr, other=0):
    """A value for each token of a streamed tile, and `other` for those that do not exist.

    Of a vector with fewer entries than there are threads, Triton 3.6 has each thread fetch all that it will
    use. With as many copies as make an entry a thread, each fetches one.
    """
    if V.copies == 1:
        values = tl.load(pointers) if valid is None else tl.load(pointers, valid, other)
    else:
        pointers = tl.broadcast_to(pointers[None, :], (V.copies, V.streamed))
        values = tl.load(pointers) if valid is None else tl.load(pointers, valid[None, :], other)
        values = tl.trans(values)
        for halving in tl.static_range(4):
            if V.copies >> halving > 1:
                values, _ = tl.split(tl.reshape(values, (V.streamed, V.copies >> (halving + 1), 2)))
        values = tl.reshape(values, (V.streamed,))
    return values


@triton.constexpr_function
def _width(dim, block, start):
    return min(block, max(16, 1 << (dim - start - 1).bit_length()))


@triton.jit
def load_head(x, batch, head, at, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """The rows as a tuple of pieces, each a power of two wide: BLOCK, or less for the last."""
    pieces = ()
    for start in tl.static_range(0, DIM, BLOCK):
        pieces += (load_rows(x, batch, head, at, DIM, _width(DIM, BLOCK, start), start),)  # type: ignore[assignment]
    return pieces


@triton.jit
def zero_head(ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    pieces = ()
    for start in tl.static_range(0, DIM, BLOCK):
        pieces += (tl.full((ROWS, _width(DIM, BLOCK, start)), 0.0, tl.float32),)  # type: ignore[assignment]
    return pieces


@triton.jit
def scaled(pieces, factor):
    result = ()
    for piece in tl.static_range(len(pieces)):
        result += (pieces[piece] * factor,)
    return result


# They differ if TRITON_INTERPRET changed after Triton was imported, and then nothing runs.
INTERPRETED, LIBRARY_INTERPRETED = (not isinstance(each, triton.JITFunction) for each in (load_rows, tl.sum))

# Triton 3.6's interpreter cannot turn a run-time value into the bound of a `range`.
repeat = (
    (lambda count, **_: range(count if isinstance(count, int) else count.handle.data.item()))
    if INTERPRETED
    else tl.range
)

# Device code reads only those globals that are `constexpr`.
STRIDED, LISTED = tl.constexpr(int(Walk.STRIDED)), tl.constexpr(int(Walk.LISTED))
COMPILED = tl.constexpr(not INTERPRETED)
# Triton's cache on disk follows such globals, and not a module's attributes.
_LAYOUT = tl.constexpr(str([(name, word) for name, word in vars(fields).items() if name.isupper()]))


@triton.jit
def start_program(table, at, programs, rows):
    """The grid has one axis, the only one without a limit of 65,535. `rows` number tokens of the tile."""
    tl.static_assert(_LAYOUT != "")
    copy = tl.program_id(0) // programs
    record = table + at + (tl.program_id(0) % programs) * fields.WORDS
    row = tl.load(record + fields.ROW)
    count = tl.load(record + fields.HELD_COUNT)
    places = tl.load(record + fields.HELD_START) + tl.minimum(rows, count - 1)
    slots = tl.load(table + tl.load(record + fields.HELD_SLOTS) + places)
    head = tl.load(record + fields.HEAD)
    return Program(table, record, copy, row, row + copy, head, places, slots, rows < count)


@triton.jit
def walk(accumulate: tl.constexpr, state, context, program, V: tl.constexpr):
    """Fold `state = accumulate(state, context, program, visit, V)` over the program's visits."""
    if V.walk == LISTED:
        state = _walk_lists(accumulate, state, context, program, V)
    elif V.exact:  # one loop to compile, for every kind of tile
        for kind in repeat(3 if V.overlaps else 2, disable_licm=True):
            field = fields.FULL_RUN + kind * (fields.EDGE_RUN - fields.FULL_RUN)
            state = _walk_tiles(accumulate, state, context, program, field, V, True, V.overlaps)
    else:
        if not V.masked:
            state = _walk_tiles(accumulate, state, context, program, fields.FULL_RUN, V, False, False)
        state = _walk_tiles(accumulate, state, context, program, fields.EDGE_RUN, V, True, False)
        if V.overlaps:
            state = _walk_tiles(accumulate, state, context, program, fields.OVERLAP_RUN, V, True, True)
    return state


@triton.jit
def _walk_tiles(
    accumulate: tl.constexpr,
    state,
    context,
    program,
    field,
    V: tl.constexpr,
    EDGE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    # One flat loop over runs, tiles and heads, since the pipeline of loads drains at the end of every loop.
    # Each pass of it ends by finding the next tile: a load that waits for another costs a stage.
    table, record = program.table, program.record
    cursor = record + field
    run = tl.load(cursor)
    skipped = tl.load(cursor + 1) * V.streamed * V.cuts
    per_tile = V.cuts
    start = tl.load(table + run) + skipped
    stop = tl.load(table + run + 1)
    bounds = tl.load(table + run + 3)
    intervals = tl.load(table + run + 4)
    in_tile = tl.arange(0, V.streamed)
    head = program.head
    if V.walk == STRIDED:
        step = tl.load(record + fields.STEP)
        slot, slots = tl.load(table + run + 2) + skipped * step, in_tile * step
    else:
        slot = 0
        slot_table = table + tl.load(record + fields.STREAMED_SLOTS)
        chunk_bits = tl.load(record + fields.CHUNK_BITS)
        slots = _gather_slots(slot_table, start, stop, table, bounds, chunk_bits, V, EDGE)
    if V.transpose:
        members = table + tl.load(record + fields.MEMBERS)
        member_count = tl.load(record + fields.MEMBER_COUNT)
        member = 0
        head = tl.load(members)
        per_tile *= member_count

    visits = tl.load(cursor + 2) * per_tile
    for visit in repeat(visits, num_stages=1 if V.exact else None, disable_licm=V.exact):
        rows = Rows(
            slot, slots, in_tile < stop - start if EDGE else None, step if V.walk == STRIDED else None
        )
        if EDGE:
            tile = Visit(head, rows, None, Edge(table + bounds, start, stop), intervals if OVERLAPS else None)
        else:
            tile = Visit(head, rows, None)
        state = accumulate(state, context, program, tile, V)

        advance = V.streamed
        if V.transpose:
            member = tl.where(member + 1 == member_count, 0, member + 1)
            head = tl.load(members + member)
            advance = tl.where(member == 0, V.streamed, 0)
        ended = start + advance >= stop
        if V.cuts > 1:
            ended &= (visit + 1) % per_tile == 0
        run += tl.where(ended, fields.RUN_WORDS, 0)
        start = tl.load(table + run, ended, start + advance)
        stop = tl.load(table + run + 1, ended, stop)
        if EDGE:
            bounds = tl.load(table + run + 3, ended, bounds)
            if OVERLAPS:
                intervals = tl.load(table + run + 4, ended, intervals)
        if V.walk == STRIDED:
            slot = tl.load(table + run + 2, ended, slot + advance * step)
        else:
            slots = _gather_slots(slot_table, start, stop, table, bounds, chunk_bits, V, EDGE)
    return state


@triton.jit
def _gather_slots(slot_table, start, stop, table, chunks, chunk_bits, V: tl.constexpr, EDGE: tl.constexpr):
    places = start + tl.arange(0, V.streamed)
    valid = places < stop
    if EDGE and V.band_words > 0:
        chunk = places >> chunk_bits
        first = chunk << chunk_bits
        listed = tl.where(valid, chunks, 0) != 0 if V.exact else valid  # that loop takes the full runs too
        places += tl.load(table + chunks + chunk, listed, first) - first
    return tl.load(slot_table + places, valid, 0)


@triton.jit
def _walk_lists(accumulate: tl.constexpr, state, context, program, V: tl.constexpr):
    table, record = program.table, program.record
    bounds = table + tl.load(table + tl.load(record + fields.EDGE_RUN) + 3) + 2 * program.places
    first = tl.load(bounds) + tl.load(record + fields.EDGE_SKIP)
    stop = tl.load(bounds + 1)
    slot_table = table + tl.load(record + fields.STREAMED_SLOTS)
    members = table + tl.load(record + fields.MEMBERS)
    for member in repeat(tl.load(record + fields.MEMBER_COUNT)):
        head = tl.load(members + member)
        for link in repeat(tl.load(record + fields.EDGE_VISITS)):
            valid = first + link < stop
            slots = tl.load(slot_table + first + link, valid, 0)
            state = accumulate(state, context, program, Visit(head, Rows(0, slots, valid), valid[:, None]), V)
    return state
