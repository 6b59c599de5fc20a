# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that stores a tile's result, and joins it with the shares of other programs and launches.

Outputs join by their log-sum-exp and gradients by adding, always in the same order and with no atomics.
A log-sum-exp is a pair, as `backends.lse` describes: a tuple in registers, and two neighbours in memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnspec.backends.triton import fields
from attnspec.backends.triton.edges import NEG_INF
from attnspec.backends.triton.operations import decode_unspecialized
from attnspec.backends.triton.walk import repeat, start_program

MERGED_ROWS = tl.constexpr(16)


class Result(NamedTuple):
    """Tensors that are contiguous and of float32, but for `final`."""

    final: Any
    lse: Any  # None for a gradient
    sinks: Any
    carry: Any  # shaped as `final`: the result so far, for a later launch
    carry_lse: Any  # its top is -inf where `carry` holds nothing
    parts: Any  # (copies, parts, tile, dim): the shares of a tile that was split
    part_lse: Any
    trial: Any = None  # the sum of what another kernel left in `final`; if it is finite, that stands
    # Of `final`'s batch, head and slot, in rows and from `encode_unspecialized`; None if contiguous.
    row_strides: Any = None


class Extent(NamedTuple):
    heads: Any
    length: Any
    parts: Any
    tile: Any


@triton.jit
def is_wanted(result):
    wanted = True
    if result.trial is not None:
        wanted = not tl.abs(tl.load(result.trial)) < float("inf")
    return wanted


@triton.jit
def load_lse(pairs, index, wanted):
    """Loads some rows' log-sum-exps. A row that is not wanted counts as one that saw nothing."""
    return tl.load(pairs + 2 * index, wanted, NEG_INF), tl.load(pairs + 2 * index + 1, wanted, 0.0)


@triton.jit
def store_lse(pairs, index, wanted, lse):
    tl.store(pairs + 2 * index, lse[0], wanted)
    tl.store(pairs + 2 * index + 1, lse[1], wanted)


@triton.jit
def uniform_lse(ROWS: tl.constexpr, top):
    """Returns the log-sum-exp of rows whose only score is `top`."""
    return tl.full((ROWS,), top, tl.float32), tl.full((ROWS,), 0.0, tl.float32)


@triton.jit
def finish(result, extent, program, rows, values, lse, DIM: tl.constexpr):
    """Store a program's values, which are in pieces. For a gradient `lse` is zeros."""
    part = tl.load(program.record + fields.PART)
    if part < 0:
        for piece in tl.static_range(len(values)):
            _store_result(result, extent, program, values[piece], lse, DIM, piece * values[0].shape[1])
    else:
        index = _part_rows(extent, program, part, rows)
        store_head(result.parts, index, program.real, values, DIM)
        store_lse(result.part_lse, index, program.real, lse)


@triton.jit(do_not_specialize=["at", "programs", "parts", "heads", "length", "tile"])
def merge_kernel(
    table, at, programs, parts, heads, length, tile, result, DIM: tl.constexpr, BLOCK: tl.constexpr
):
    """Join the shares of each split tile. The grid's second axis goes over the tile's rows."""
    if is_wanted(result):
        _merge(table, at, programs, Extent(heads, length, parts, tile), result, DIM, BLOCK)


@triton.jit
def _merge(table, at, programs, extent, result, DIM: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(1) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    program = start_program(table, at, programs, rows)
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
    """The columns from START. Each piece reads the earlier log-sum-exp, so only the last may write it."""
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
    if result.row_strides is not None:
        index = program.slots.to(tl.int64) * decode_unspecialized(result.row_strides[2])
        index += program.head.to(tl.int64) * decode_unspecialized(result.row_strides[1])
        index += program.batch.to(tl.int64) * decode_unspecialized(result.row_strides[0])
    return index


@triton.jit
def _part_rows(extent, program, part, rows):
    return (program.copy.to(tl.int64) * extent.parts + part) * extent.tile + rows


@triton.jit
def load_matrix(matrix, index, wanted, DIM: tl.constexpr, BLOCK: tl.constexpr, START: tl.constexpr = 0):
    columns = tl.arange(START, START + BLOCK)[None, :]
    return tl.load(matrix + (index[:, None] * DIM + columns), wanted[:, None] & (columns < DIM), 0.0)


@triton.jit
def store_head(matrix, index, wanted, pieces, DIM: tl.constexpr):
    for piece in tl.static_range(len(pieces)):
        store_matrix(matrix, index, wanted, pieces[piece], DIM, piece * pieces[0].shape[1])


@triton.jit
def store_matrix(matrix, index, wanted, values, DIM: tl.constexpr, START: tl.constexpr):
    columns = tl.arange(START, START + values.shape[1])[None, :]
    pointers = matrix + (index[:, None] * DIM + columns)
    tl.store(pointers, values.to(matrix.dtype.element_ty), wanted[:, None] & (columns < DIM))
