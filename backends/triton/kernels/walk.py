# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that all tiled kernels share: finding a program's tile, loading rows, and the loop over tiles.

As in FlashAttention, a **program** (a thread block) keeps one tile of tokens in registers and loops over
tiles of the other side. The side that it keeps is **held**, and the other is **streamed**. Forward and dQ
hold queries; dK and dV hold keys, which is called the **transpose**. One turn of the loop is a **visit**.

Unlike in FlashAttention, the host has listed the tiles to visit (`schedule.py`). The lists lie in one int32
`table`, where each program has a **record** whose words `fields.py` names. The terms there are:

- A **slot** is an index along a tensor's sequence axis. A **place** is an index into the order in which the
  plan lists a side's tokens, which may leave some out.
- A **run** is a stretch of consecutive streamed tiles. A tile is **full** if all its pairs are seen, and else
  an **edge**, which needs a mask (`edges.py`).
- A head's columns are held as a tuple of **pieces**, since a Triton tensor is a power of two wide.
- In forward and in decoding, keys may lie in **pages**. A loop then calls `find_pages` for the next tile, and
  `in_pages` gives each of that tile's rows an address of its own.

`walk` is the loop. Its body is an argument, so forward and backward share it. In all kernels, `V` is the
`Variant` that they are compiled for.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton import fields
from attnspec.backends.triton.covering import Walk


class Variant(NamedTuple):
    """The compile-time options of a kernel: all that it depends on beside dtypes and alignment."""

    dim: int  # the head size of Q and K
    dim_block: int  # the columns of a piece of the head; see `load_head`
    value_dim: int  # these two are the same for V
    value_block: int
    precision: str  # of `tl.dot` in float32: "ieee" or "tf32"
    dropout: bool
    linear: bool  # scores are a positive multiple of the products, as in plain attention
    hides: bool  # a score may be any number, and -inf hides its pair
    # A weight's exponent is one multiply-add. It is for tiles in 16 bits that can be done again with `exact`.
    fuses: bool
    fast_tanh: bool  # the softcap uses the hardware's approximate tanh
    exact_scale: bool  # the scale is a power of two, so a product with it needs no rounding
    # Where scores are not linear, the names of their functions in `scores.generated`.
    score: str = ""
    gradient: str = ""
    accumulate: str = ""
    tile: int = 0  # tokens in a program's held tile
    held: int = 0  # those that it holds at a time: all, unless it does the tile again
    streamed: int = 0  # tokens in a streamed tile
    walk: int = int(Walk.GATHERED)
    masked: bool = False  # the pass has a mask with a bit for each pair
    band_words: int = 0  # words that a token's packed bands take; 0 without bands
    overlaps: bool = False  # several of a query's intervals may reach one tile
    transpose: bool = False  # programs hold keys
    loads_values: bool = True  # else the values are the first pieces of the keys
    page_size: int = 0  # slots in a page of keys; 0 if K and V are plain tensors
    key_bits: int = 0  # where keys in pages are packed: see `packed.py`
    value_bits: int = 0
    copies: int = 1  # see `load_vector`
    exact: bool = False  # unseen pairs are left out of sums: a weight of 0 would let in their inf and NaN
    cuts: int = 1  # a tile of the schedule is this many times `streamed`; more than 1 only with `exact`
    # The rest is for a linked pass; `link_walk.py` defines the terms.
    linked: bool = False
    item_queries: int = 0  # an item has `item_queries * item_heads` rows, and some queries may be missing
    item_heads: int = 0
    intervals: int = 0  # of a query; 0 where a link is one key, which all the item's rows see
    lanes: int = 1  # places for one block in a streamed tile of keys; a power of two


class Pages(NamedTuple):
    """The table that says where each page of keys lies: the `BlockIds` or `Slabs` of `backends/interface.py`.

    For `BlockIds` an entry is an index along the first axis of K and V. For `Slabs` it is three numbers: the
    addresses of the page's keys and values, and the slots from one head to the next. The integers are from
    `encode_unspecialized`.
    """

    table: Tensor
    row_stride: int  # from one batch row's entries to the next's; 0 if rows share them
    field_stride: int  # between the three numbers of an entry of `Slabs`
    last: int  # the index of the last page, to which `BlockIds` are clamped
    places: Tensor | None  # of `Slabs`: each KV head's index among those that its pages hold


class TileLists(NamedTuple):
    """The work of one launch on planned passes. The integers are from `encode_unspecialized`."""

    table: Tensor  # the schedule's words
    at: int  # the word at which the launch's records start
    programs: int  # the number of those records
    parts: int  # buffers for the programs that share a tile (`results.py`), for one batch row
    sdpa_sum: Tensor | None = None  # of what SDPA's kernel has stored; if it is finite, that result stands
    pages: Pages | None = None


class Strided(NamedTuple):
    """A (batch, heads, slots, columns) tensor with the stride of each axis.

    All strides but the last are in bytes: Triton then knows just when rows are aligned for wide loads.
    """

    data: Tensor
    batch: int
    head: int
    slot: int
    column: int


class CallSizes(NamedTuple):
    """The number of query heads, and the lengths of Q and K in slots."""

    heads: int
    queries: int
    keys: int


class ProgramTile(NamedTuple):
    """Where a running program's held tile lies. The last three fields have an entry for each token."""

    table: tl.tensor  # a pointer to the schedule's words
    record: tl.tensor  # a pointer to this program's own
    copy: tl.tensor  # which of the batch rows that share the plan
    row: tl.tensor  # the batch row in the plan
    batch: tl.tensor  # the batch row in the tensors
    head: tl.tensor  # a query head, or in the transpose a KV head
    places: tl.tensor  # in the held order. A short tile repeats its last token, so it loads only real ones
    slots: tl.tensor
    real: tl.tensor  # false for those repeats


class SlotRows(NamedTuple):
    """Some slots of a tensor to load, which are at `first + slots`."""

    first: tl.tensor  # a scalar. Where `slots` stays the same in a loop, so do most terms of an address
    slots: tl.tensor
    valid: tl.tensor | None  # which of them exist; None if all do
    step: tl.tensor | None = None  # if `slots` are 0, step, 2 * step and so on


class Edge(NamedTuple):
    """What `edges.py` needs to tell which pairs of an edge tile are seen."""

    bounds: tl.tensor  # a pointer to each query's interval of keys, as (lo, hi)
    start: tl.tensor  # the streamed tile's first place
    stop: tl.tensor  # the place at which its run ends


class Visit(NamedTuple):
    """One tile of the streamed side, as the body of the loop gets it."""

    head: tl.tensor  # a query head
    rows: SlotRows
    seen: tl.tensor | None  # which pairs count; None on a full tile, and with an `edge`
    edge: Edge | None = None
    intervals: tl.tensor | None = None  # how many reach the edge; None for one
    entries: tuple[tl.tensor, ...] | None = None  # of the rows' pages, from `find_pages`


BYTES = tl.constexpr(tl.pointer_type(tl.int8))
# Backward reads these floats for each query; see `delta_kernel`. The compiler drops loads that are not used.
STATISTICS = tl.constexpr(4)


def encode_unspecialized(number: int) -> int:
    """Returns the number as an odd, negative one, which kernels read with `decode_unspecialized`.

    Inside a tuple, Triton would compile the kernel again for a 1 and for a multiple of 16.
    """
    return ~(2 * number)


@triton.jit
def decode_unspecialized(number):
    """Returns the number that the host gave to `encode_unspecialized`."""
    return ~number >> 1


@triton.jit
def row_pointers(tensor, batch, head, wanted, columns):
    """Returns pointers to those columns of some `SlotRows` of a `Strided` tensor."""
    start = tensor.data.to(BYTES) + batch.to(tl.int64) * tensor.batch + head.to(tl.int64) * tensor.head
    start += tl.cast(wanted.first, tl.int64) * tensor.slot
    if wanted.step is None:
        rows = start + wanted.slots.to(tl.int64)[:, None] * tensor.slot
    else:  # a thread's rows are multiples of 16 apart, so it needs registers for one offset only
        row, stride = tl.arange(0, wanted.slots.shape[0])[:, None], wanted.step.to(tl.int64) * tensor.slot
        rows = start + (row & ~15) * stride + (row & 15) * stride
    return rows.to(tensor.data.dtype) + columns.to(tl.int64) * tensor.column


@triton.jit
def load_rows(tensor, batch, head, wanted, DIM: tl.constexpr, BLOCK: tl.constexpr, START: tl.constexpr = 0):
    """Loads BLOCK columns, from START, of some `SlotRows` of a `Strided` tensor whose head size is DIM.

    Rows and columns that do not exist are zeros, and are not read.
    """
    columns = tl.arange(START, START + BLOCK)[None, :]
    pointers = row_pointers(tensor, batch, head, wanted, columns)
    if wanted.valid is not None:
        values = tl.load(pointers, wanted.valid[:, None] & (columns < DIM), 0.0)
    elif DIM < START + BLOCK:
        values = tl.load(pointers, columns < DIM, 0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def place_of_head(pages, kv_head):
    """Returns a KV head's index among the heads that its pages hold."""
    return kv_head if pages.places is None else tl.load(pages.places + kv_head)


@triton.jit
def find_pages(pages, row, slots, valid, PAGE_SIZE: tl.constexpr):
    """Loads the table's entry for each valid slot of a batch row, as a tuple of vectors."""
    page = (slots.to(tl.uint32) // PAGE_SIZE).to(tl.int32)  # a division with a sign takes longer
    entry = pages.table + row.to(tl.int64) * decode_unspecialized(pages.row_stride) + page
    entries = (tl.load(entry, valid, 0),)
    if pages.places is not None:
        stride = decode_unspecialized(pages.field_stride)
        entries += (tl.load(entry + stride, valid, 0), tl.load(entry + 2 * stride, valid, 0))  # type: ignore[assignment]
    return entries


@triton.jit
def in_pages(tensor, pages, entries, wanted, IS_VALUE: tl.constexpr, PAGE_SIZE: tl.constexpr):
    """Returns a `Strided` from which `load_rows` reads the wanted `SlotRows` of a K or V that lies in pages.

    Each of those rows has a base pointer of its own, so the strides of batch rows and slots are 0. The head
    to ask for is that of `place_of_head`.
    """
    if pages.places is None:
        page = tl.minimum(tl.maximum(entries[0], 0), decode_unspecialized(pages.last))
        start = tensor.data.to(BYTES) + page.to(tl.int64) * tensor.batch
        head_stride = tensor.head
    else:
        address = entries[1] if IS_VALUE else entries[0]
        start = tl.multiple_of(address.to(BYTES), 16)
        head_stride = entries[2][:, None] * tensor.slot
    in_page = (wanted.first + wanted.slots).to(tl.uint32) % PAGE_SIZE
    start += in_page.to(tl.int64) * tensor.slot
    return Strided(start.to(tensor.data.dtype)[:, None], 0, head_stride, 0, tensor.column)


@triton.jit
def load_vector(pointers, valid, V: tl.constexpr, other=0):
    """Loads one value for each token of a streamed tile, and `other` for those that do not exist.

    Of a vector with fewer entries than there are threads, Triton 3.6 has each thread fetch all that it will
    use. With as many copies as make an entry a thread, each fetches one.
    """
    if V.copies == 1:
        values = tl.load(pointers) if valid is None else tl.load(pointers, valid, other)
    else:
        pointers = tl.broadcast_to(pointers[None, :], (V.copies, V.streamed))
        values = tl.load(pointers) if valid is None else tl.load(pointers, valid[None, :], other)
        # Drop the copies again, half of them at a time.
        values = tl.trans(values)
        for halving in tl.static_range(4):
            if V.copies >> halving > 1:
                values, _ = tl.split(tl.reshape(values, (V.streamed, V.copies >> (halving + 1), 2)))
        values = tl.reshape(values, (V.streamed,))
    return values


@triton.constexpr_function
def piece_size(dim, block, start):
    """Returns the width of the piece that starts at column `start`: `block`, or less at the head's end."""
    return min(block, max(16, 1 << (dim - start - 1).bit_length()))


@triton.jit
def load_head(tensor, batch, head, wanted, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Loads whole rows as a tuple of pieces, each a power of two wide: BLOCK, or less for the last."""
    pieces = ()
    for start in tl.static_range(0, DIM, BLOCK):
        pieces += (load_rows(tensor, batch, head, wanted, DIM, piece_size(DIM, BLOCK, start), start),)  # type: ignore[assignment]
    return pieces


@triton.jit
def zero_head(ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Returns a float32 accumulator of zeros, in the same pieces as `load_head` gives."""
    pieces = ()
    for start in tl.static_range(0, DIM, BLOCK):
        pieces += (tl.full((ROWS, piece_size(DIM, BLOCK, start)), 0.0, tl.float32),)  # type: ignore[assignment]
    return pieces


@triton.jit
def scaled(pieces, factor):
    """Returns the pieces, each multiplied by the factor."""
    result = ()
    for piece in tl.static_range(len(pieces)):
        result += (pieces[piece] * factor,)
    return result


# Whether our functions, and Triton's own, run in its interpreter. They differ if TRITON_INTERPRET changed
# after Triton was imported, and then nothing runs.
INTERPRETED = not isinstance(load_rows, triton.JITFunction)
LIBRARY_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

# `repeat(count)` is `tl.range`. Triton 3.6's interpreter cannot turn a run-time value into a range's bound.
repeat = (
    (lambda count, **_: range(count if isinstance(count, int) else count.handle.data.item()))
    if INTERPRETED
    else tl.range
)

# Device code reads only those globals that are `constexpr`.
STRIDED = tl.constexpr(int(Walk.STRIDED))
LISTED = tl.constexpr(int(Walk.LISTED))
COMPILED = tl.constexpr(not INTERPRETED)
# Triton's cache on disk follows such globals, and not a module's attributes. `find_record` mentions this
# one, so that a change to `fields.py` compiles the kernels again.
_LAYOUT = tl.constexpr(str([(name, word) for name, word in vars(fields).items() if name.isupper()]))


@triton.jit
def has_work(lists):
    """Returns whether a launch has work to do. It has none if it follows SDPA's, whose result is finite."""
    wanted = True
    if lists.sdpa_sum is not None:
        wanted = not tl.abs(tl.load(lists.sdpa_sum)) < float("inf")
    return wanted


@triton.jit
def find_record(lists):
    """Returns a pointer to the running program's record, and which of the batch rows it runs for.

    Each record runs once for every batch row that shares the plan. The grid has one axis, the only one
    without a limit of 65,535.
    """
    tl.static_assert(_LAYOUT != "")
    programs = decode_unspecialized(lists.programs)
    record = lists.table + decode_unspecialized(lists.at) + (tl.program_id(0) % programs) * fields.WORDS
    return record, tl.program_id(0) // programs


@triton.jit
def start_program(lists, rows):
    """Reads the running program's record, and returns its `ProgramTile` for those `rows` of its tile."""
    table = lists.table
    record, copy = find_record(lists)
    row = tl.load(record + fields.ROW)
    count = tl.load(record + fields.HELD_COUNT)
    places = tl.load(record + fields.HELD_START) + tl.minimum(rows, count - 1)
    slots = tl.load(table + tl.load(record + fields.HELD_SLOTS) + places)
    head = tl.load(record + fields.HEAD)
    return ProgramTile(table, record, copy, row, row + copy, head, places, slots, rows < count)


@triton.jit
def walk(accumulate: tl.constexpr, state, context, pages, program, V: tl.constexpr):
    """Folds `state = accumulate(state, context, program, visit, V)` over the program's visits.

    Each kind of tile has a loop of its own, so that full tiles pay for no mask. `context` is whatever
    `accumulate` needs that stays the same. `pages` is None, or the streamed side's `Pages`.
    """
    if V.walk == LISTED:
        state = _walk_lists(accumulate, state, context, pages, program, V)
    elif V.exact:  # one loop to compile, for every kind of tile
        for kind in repeat(3 if V.overlaps else 2, disable_licm=True):
            field = fields.FULL_RUN + kind * (fields.EDGE_RUN - fields.FULL_RUN)
            state = _walk_tiles(accumulate, state, context, pages, program, field, V, True, V.overlaps)
    else:
        if not V.masked:
            state = _walk_tiles(accumulate, state, context, pages, program, fields.FULL_RUN, V, False, False)
        state = _walk_tiles(accumulate, state, context, pages, program, fields.EDGE_RUN, V, True, False)
        if V.overlaps:
            state = _walk_tiles(accumulate, state, context, pages, program, fields.OVERLAP_RUN, V, True, True)
    return state


@triton.jit
def _walk_tiles(
    accumulate: tl.constexpr,
    state,
    context,
    pages,
    program,
    field,
    V: tl.constexpr,
    EDGE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """Folds `accumulate` over one kind of tile: full ones, EDGE ones, or edges with OVERLAPS.

    The record's words from `field` on are the first run, the tiles of it to skip, and the number of visits. A
    run's words are its start, stop, first slot, bounds and number of intervals. In the transpose, each tile
    is visited once for every **member**: a query head that reads the program's KV head.
    """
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
    entries = None
    if V.page_size:
        entries = find_pages(pages, program.row, slot + slots, in_tile < stop - start, V.page_size)

    visits = tl.load(cursor + 2) * per_tile
    for visit in repeat(visits, num_stages=1 if V.exact else None, disable_licm=V.exact):
        rows = SlotRows(
            slot, slots, in_tile < stop - start if EDGE else None, step if V.walk == STRIDED else None
        )
        if EDGE:
            edge = Edge(table + bounds, start, stop)
            tile = Visit(head, rows, None, edge, intervals if OVERLAPS else None, entries)
        else:
            tile = Visit(head, rows, None, None, None, entries)
        state = accumulate(state, context, program, tile, V)

        # Find the next visit: the next member, else the run's next tile, else the next run.
        advance = V.streamed
        if V.transpose:
            member = tl.where(member + 1 == member_count, 0, member + 1)
            head = tl.load(members + member)
            advance = tl.where(member == 0, V.streamed, 0)
        ended = start + advance >= stop
        # A tile of the schedule takes `cuts` visits, even where the last of them are empty.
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
        if V.page_size:
            entries = find_pages(pages, program.row, slot + slots, in_tile < stop - start, V.page_size)
    return state


@triton.jit
def _gather_slots(slot_table, start, stop, table, chunks, chunk_bits, V: tl.constexpr, EDGE: tl.constexpr):
    """Looks up the slots of the streamed tile whose first place is `start`.

    An edge run of bands is not a stretch of places, but of a list of **chunks**, each of 2**chunk_bits
    consecutive places. Word `chunks` of the table starts the list of their first places.
    """
    places = start + tl.arange(0, V.streamed)
    valid = places < stop
    if EDGE and V.band_words > 0:
        chunk = places >> chunk_bits
        first = chunk << chunk_bits
        listed = tl.where(valid, chunks, 0) != 0 if V.exact else valid  # that loop takes the full runs too
        places += tl.load(table + chunks + chunk, listed, first) - first
    return tl.load(slot_table + places, valid, 0)


@triton.jit
def _walk_lists(accumulate: tl.constexpr, state, context, pages, program, V: tl.constexpr):
    """Folds `accumulate` over single pairs: in each visit, every held token takes the next of its list."""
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
            entries = None
            if V.page_size:
                entries = find_pages(pages, program.row, slots, valid, V.page_size)
            visit = Visit(head, SlotRows(0, slots, valid), valid[:, None], None, None, entries)
            state = accumulate(state, context, program, visit, V)
    return state
