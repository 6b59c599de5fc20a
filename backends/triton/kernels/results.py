# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that stores a tile's result, and joins it with the shares of other programs and launches.

A result is the attention output, dQ, dK or dV. A program may have only a share of it, for two reasons:

- A tile with a long loop is split among several programs, as in Flash-Decoding. Each leaves a **part** in a
  buffer, and `merge_kernel` joins them.
- A pattern may need several launches for the same tokens. Each leaves the result so far in a float32
  **carry**, which the next joins with its own.

The program's record (`fields.py`) says which applies. Outputs join by their log-sum-exp and gradients by
adding, always in the same order and with no atomics. A log-sum-exp is a pair, the top score and the log of
the total (`backends/lse.py`): a tuple in registers, and two neighbours in memory. Values come as a
tuple of **pieces**, each with some of the head's columns. `walk.py` defines `program`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton import fields
from attnspec.backends.triton.kernels.edges import NEG_INF
from attnspec.backends.triton.kernels.walk import decode_unspecialized, has_work, repeat, start_program

MERGED_ROWS = tl.constexpr(16)  # by one program of `merge_kernel`


class Result(NamedTuple):
    """Where one result of a kernel goes. Its tensors are contiguous and of float32, but for `final`."""

    final: Tensor  # what the caller gets
    lse: Tensor | None  # None for a gradient
    sinks: Tensor | None  # a logit for each head, which takes weight and has no value
    carry: Tensor  # shaped as `final`: the result so far, for a later launch
    carry_lse: Tensor  # its top is -inf where `carry` holds nothing
    parts: Tensor  # (copies, parts, tile, dim): the shares of a tile that was split
    part_lse: Tensor
    # Of `final`'s batch, head and slot, in rows and from `encode_unspecialized`; None if contiguous.
    row_strides: tuple[int, ...] | None = None


class Extent(NamedTuple):
    """The sizes that locate a row in a `Result`'s tensors."""

    heads: int  # of the held side
    length: int  # its slots
    parts: int  # of the launch, for one batch row
    tile: int  # rows in a part


@triton.jit
def load_lse(pairs, index, wanted):
    """Loads some rows' log-sum-exps. A row that is not wanted counts as one that saw nothing."""
    return tl.load(pairs + 2 * index, wanted, NEG_INF), tl.load(pairs + 2 * index + 1, wanted, 0.0)


@triton.jit
def store_lse(pairs, index, wanted, lse):
    """Stores the wanted rows' log-sum-exps."""
    tl.store(pairs + 2 * index, lse[0], wanted)
    tl.store(pairs + 2 * index + 1, lse[1], wanted)


@triton.jit
def uniform_lse(ROWS: tl.constexpr, top):
    """Returns the log-sum-exp of rows whose only score is `top`."""
    return tl.full((ROWS,), top, tl.float32), tl.full((ROWS,), 0.0, tl.float32)


@triton.jit
def finish(result, extent, program, rows, values, lse, DIM: tl.constexpr):
    """Stores a program's values: as the result, or as a part if it shares its tile.

    For a gradient, `lse` is zeros.
    """
    part = tl.load(program.record + fields.PART)
    if part < 0:
        for piece in tl.static_range(len(values)):
            _store_result(result, extent, program, values[piece], lse, DIM, piece * values[0].shape[1])
    else:
        index = _part_rows(extent, program, part, rows)
        store_head(result.parts, index, program.real, values, DIM)
        store_lse(result.part_lse, index, program.real, lse)


@triton.jit(do_not_specialize=["heads", "length", "tile"])
def merge_kernel(lists, heads, length, tile, result, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Joins the parts of one split tile, and stores the result. The grid's second axis goes over its rows."""
    if has_work(lists):
        _merge(lists, Extent(heads, length, decode_unspecialized(lists.parts), tile), result, DIM, BLOCK)


@triton.jit
def _merge(lists, extent, result, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Joins and stores MERGED_ROWS rows of a split tile, whose parts are consecutive."""
    rows = tl.program_id(1) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    program = start_program(lists, rows)
    first = tl.load(program.record + fields.PART)
    values = tl.full((MERGED_ROWS, BLOCK), 0.0, tl.float32)
    lse = uniform_lse(MERGED_ROWS, NEG_INF)
    for part in repeat(tl.load(program.record + fields.PART_COUNT)):
        index = _part_rows(extent, program, first + part, rows)
        share = load_matrix(result.parts, index, program.real, DIM, BLOCK)
        share_lse = load_lse(result.part_lse, index, program.real)
        values, lse = join(values, lse, share, share_lse, result.lse is not None)
    _store_result(result, extent, program, values, lse, DIM, 0)


@triton.jit
def join(values, lse, more, more_lse, SOFTMAX: tl.constexpr):
    """Returns the values and the log-sum-exp of two shares together.

    With SOFTMAX they are normalised outputs, and each is weighted by its share of the total. Else they are
    gradients, and are added.
    """
    top, log_total = tl.maximum(lse[0], more_lse[0], tl.PropagateNan.ALL), lse[1]
    if SOFTMAX:
        shift = tl.where(top == NEG_INF, 0.0, top)
        weight = tl.exp((lse[0] - shift) + lse[1])
        more_weight = tl.exp((more_lse[0] - shift) + more_lse[1])
        total = tl.where(weight + more_weight == 0.0, 1.0, weight + more_weight)
        values = values * (weight / total)[:, None] + more * (more_weight / total)[:, None]
        log_total = tl.log(total)
    else:
        values += more
    return values, (top, log_total)


@triton.jit
def _store_result(result, extent, program, values, lse, DIM: tl.constexpr, START: tl.constexpr):
    """Stores the result's columns from START, joined with the carry of earlier launches or with the sink.

    Each piece reads the earlier log-sum-exp, so only the last may write it. The sink counts once: in the
    first launch that reaches the row.
    """
    last: tl.constexpr = START + values.shape[1] >= DIM
    index = (program.batch.to(tl.int64) * extent.heads + program.head) * extent.length + program.slots
    sink = NEG_INF
    if result.sinks is not None:
        sink = tl.load(result.sinks + program.head)
    if tl.load(program.record + fields.RESUMES) != 0:
        earlier_top, earlier_log_total = load_lse(result.carry_lse, index, program.real)
        resumed = earlier_top != NEG_INF
        earlier_lse = (tl.where(resumed, earlier_top, sink), tl.where(resumed, earlier_log_total, 0.0))
        earlier = load_matrix(result.carry, index, resumed, DIM, values.shape[1], START)
        values, lse = join(values, lse, earlier, earlier_lse, result.lse is not None)
        tl.debug_barrier()  # other threads overwrite what this one has read
    elif result.sinks is not None:
        values, lse = join(values, lse, 0.0, (sink, 0.0), True)

    # Even with more to come: the later launch may leave out this head or this token.
    store_matrix(result.final, _final_rows(result, program, index), program.real, values, DIM, START)
    if last and result.lse is not None:
        store_lse(result.lse, index, program.real, lse)
    if tl.load(program.record + fields.CONTINUES) != 0:
        store_matrix(result.carry, index, program.real, values, DIM, START)
        if last:
            store_lse(result.carry_lse, index, program.real, lse)


@triton.jit
def _final_rows(result, program, index):
    """Returns the held tokens' rows in `result.final`. They are `index` if that is contiguous."""
    if result.row_strides is not None:
        index = program.slots.to(tl.int64) * decode_unspecialized(result.row_strides[2])
        index += program.head.to(tl.int64) * decode_unspecialized(result.row_strides[1])
        index += program.batch.to(tl.int64) * decode_unspecialized(result.row_strides[0])
    return index


@triton.jit
def _part_rows(extent, program, part, rows):
    """Returns where those rows of a part lie in `Result.parts`."""
    return (program.copy.to(tl.int64) * extent.parts + part) * extent.tile + rows


@triton.jit
def load_matrix(matrix, index, wanted, DIM: tl.constexpr, BLOCK: tl.constexpr, START: tl.constexpr = 0):
    """Loads BLOCK columns, from START, of rows `index` of a contiguous matrix. Unwanted rows are zeros."""
    columns = tl.arange(START, START + BLOCK)[None, :]
    return tl.load(matrix + (index[:, None] * DIM + columns), wanted[:, None] & (columns < DIM), 0.0)


@triton.jit
def store_head(matrix, index, wanted, pieces, DIM: tl.constexpr):
    """Stores whole rows, which are in pieces, as rows `index` of a contiguous matrix of DIM columns."""
    for piece in tl.static_range(len(pieces)):
        store_matrix(matrix, index, wanted, pieces[piece], DIM, piece * pieces[0].shape[1])


@triton.jit
def store_matrix(matrix, index, wanted, values, DIM: tl.constexpr, START: tl.constexpr):
    """Stores the columns from START of the wanted rows, rounded to the matrix's dtype."""
    columns = tl.arange(START, START + values.shape[1])[None, :]
    pointers = matrix + (index[:, None] * DIM + columns)
    tl.store(pointers, values.to(matrix.dtype.element_ty), wanted[:, None] & (columns < DIM))
