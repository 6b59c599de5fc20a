# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code for rows of K and V in 8 or 4 bits a number: packing them, and reading them where they lie.

`backends/rounding.py` defines the format, and its terms: a group of a row has a step, a middle and codes.
Rows are read and written as **words** of 32 bits. A word of codes has four bytes, and so with 4 bits four
numbers from each half of its group.
"""

import triton
import triton.language as tl

from attnspec.backends import rounding
from attnspec.backends.triton.kernels.walk import SlotRows, piece_size, row_pointers

_WORDS = tl.constexpr(tl.pointer_type(tl.int32))
_GROUP = tl.constexpr(rounding.GROUP)
_LARGEST = tl.constexpr(rounding.LARGEST)
_FLOAT16_LARGEST = tl.constexpr(rounding.FLOAT16_LARGEST)
_NAN_STEP = tl.constexpr(rounding.NAN_STEP)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a float32 no bits for a fraction


# These four repeat `rounding.groups`, since Triton lets its functions call no others.
@triton.constexpr_function
def _last_start(dim):
    """Returns the first column of a row's last group."""
    return max((dim - 64) // 128, 0) * 128


@triton.constexpr_function
def _group_start(dim, column):
    """Returns the first column of the group that has that one."""
    return min(column // 128 * 128, _last_start(dim))


@triton.constexpr_function
def _group_width(dim, start):
    return 128 if start < _last_start(dim) else dim - start


@triton.constexpr_function
def _code_bytes(width, bits):
    return -(-width * bits // 32) * 4


@triton.constexpr_function
def _power_of_two(count):
    return 1 << (count - 1).bit_length()


@triton.jit
def _group_words(tensor, batch, head, wanted, START: tl.constexpr, BITS: tl.constexpr):
    """Returns a column of pointers: in each of some packed rows, to the header of the group from START on."""
    offset = tl.full((1, 1), START // _GROUP * (4 + _GROUP * BITS // 8), tl.int32)
    return row_pointers(tensor, batch, head, wanted, offset).to(_WORDS)


@triton.jit
def load_packed(
    tensor,
    batch,
    head,
    wanted,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    START: tl.constexpr,
    BITS: tl.constexpr,
):
    """Does what `load_rows` does, for packed rows and in float32. The columns must lie in one group."""
    group_start: tl.constexpr = _group_start(DIM, START)
    code_bytes: tl.constexpr = _code_bytes(_group_width(DIM, group_start), BITS)
    rows: tl.constexpr = wanted.slots.shape[0]
    group = _group_words(tensor, batch, head, wanted, group_start, BITS)
    exists = tl.full((rows, 1), 1, tl.int1) if wanted.valid is None else wanted.valid[:, None]
    header = tl.load(group, exists, 0)
    step = (header << 16).to(tl.float32, bitcast=True)
    middle = (header & -65536).to(tl.float32, bitcast=True)

    # The first of each word's four columns, in the group. Those past its end read some other word.
    columns = START - group_start + 4 * tl.arange(0, BLOCK // 4)[None, :]
    words = tl.load(group + 1 + columns % code_bytes // 4, exists, 0)
    lowest_bit = 8 * tl.arange(0, 4)[None, None, :]
    if BITS == 4:
        lowest_bit = lowest_bit + tl.where(columns < code_bytes, 0, 4)[:, :, None]
    # Move each code to the top of its word, and then down again with its sign.
    codes = tl.reshape(words[:, :, None] << (32 - BITS - lowest_bit) >> (32 - BITS), (rows, BLOCK))
    numbers = codes.to(tl.float32) * step + middle
    if DIM < START + BLOCK:
        numbers = tl.where(tl.arange(START, START + BLOCK)[None, :] < DIM, numbers, 0.0)
    return numbers


@triton.jit
def load_packed_head(
    tensor,
    batch,
    head,
    wanted,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """Does what `load_head` does, for packed rows. BLOCK is at most a group's 128."""
    pieces = ()
    for start in tl.static_range(0, DIM, BLOCK):
        numbers = load_packed(tensor, batch, head, wanted, DIM, piece_size(DIM, BLOCK, start), start, BITS)
        pieces += (numbers.to(DTYPE),)  # type: ignore[assignment]
    return pieces


@triton.jit
def _round_to_whole(x):
    return (x + _ROUNDER) - _ROUNDER


@triton.jit
def store_packed(
    target, target_head, wanted, source, batch, head, rows, DIM: tl.constexpr, BITS: tl.constexpr
):
    """Packs some `rows` of a `Strided` source, and stores them in the `wanted` rows of the target."""
    for start in tl.static_range(0, _last_start(DIM) + 1, _GROUP):
        first_number = row_pointers(source, batch, head, rows, tl.full((1, 1), start, tl.int32))
        group = _group_words(target, batch, target_head, wanted, start, BITS)
        _store_group(
            group, first_number, source.column, wanted.valid[:, None], _group_width(DIM, start), BITS
        )


@triton.jit
def _store_group(group, first_number, column_stride, exists, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """Packs one group of some rows. The pointers and `exists` are columns, with an entry for each row."""
    is_float16: tl.constexpr = first_number.dtype.element_ty == tl.float16
    code_bytes: tl.constexpr = _code_bytes(WIDTH, BITS)
    places: tl.constexpr = _power_of_two(code_bytes * 8 // BITS)
    most: tl.constexpr = 2.0**BITS - 1
    mask: tl.constexpr = (1 << 23) - 1 if BITS == 8 else (1 << 20) - 1  # as `rounding.step_mask`

    # Load the numbers in the order of their codes: word by word, and in a word from its lowest bit.
    place = tl.arange(0, places)[None, :]
    byte = place * BITS // 8
    columns = byte + place % (8 // BITS) * code_bytes
    has_number = (byte < code_bytes) & (columns < WIDTH)
    numbers = tl.load(first_number + columns.to(tl.int64) * column_stride, exists & has_number, 0.0)
    numbers = numbers.to(tl.float32)
    is_valid = tl.min((tl.abs(numbers) <= _LARGEST).to(tl.int32), 1, keep_dims=True) > 0
    numbers = tl.where(is_valid, numbers, 0.0)

    least = tl.minimum(tl.min(numbers, 1, keep_dims=True), 0.0)
    span = tl.maximum(tl.max(numbers, 1, keep_dims=True), 0.0) - least
    exact_step = tl.div_rn(span, tl.full(span.shape, most, tl.float32))
    exact_step = tl.maximum(exact_step, 2.0**-21 if is_float16 else 2.0**-120)
    step_bits = (exact_step.to(tl.int32, bitcast=True) + mask) & (-mask - 1)
    step = step_bits.to(tl.float32, bitcast=True)
    lowest = _round_to_whole(tl.div_rn(least, step))
    multiples = _round_to_whole(tl.div_rn(numbers, tl.broadcast_to(step, numbers.shape)))
    multiples = tl.minimum(tl.maximum(multiples, lowest), lowest + most)
    if is_float16:
        finite = tl.floor(tl.div_rn(tl.full(span.shape, _FLOAT16_LARGEST, tl.float32), step))
        multiples = tl.minimum(tl.maximum(multiples, -finite), finite)
    middle = lowest + 2.0 ** (BITS - 1)

    header = tl.where(is_valid, step_bits >> 16, _NAN_STEP) | (middle * step).to(tl.int32, bitcast=True)
    tl.store(group, header, exists)
    codes = tl.where(has_number, (multiples - middle).to(tl.int32) & ((1 << BITS) - 1), 0)
    by_word = tl.reshape(codes << place * BITS % 32, (numbers.shape[0], places * BITS // 32, 32 // BITS))
    word = tl.arange(0, places * BITS // 32)[None, :]
    tl.store(group + 1 + word, tl.sum(by_word, 2), exists & (4 * word < code_bytes))


@triton.jit(do_not_specialize=["heads", "length"])
def pack_kernel(x, packed, heads, length, DIM: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr):
    """Packs ROWS rows of one head of `x` into `packed`. Both are `Strided`."""
    blocks = tl.cdiv(length, ROWS)
    plane = tl.program_id(0) // blocks
    slots = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    rows = SlotRows(0, slots, slots < length)
    store_packed(packed, plane % heads, rows, x, plane // heads, plane % heads, rows, DIM, BITS)
