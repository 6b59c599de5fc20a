# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code for those instructions of a score that take more than one expression.

A score is the user's formula for a pair's logit, such as `qk + table[h, i - j]`. `generate.py` writes it as a
Triton function, which calls the ones here by name. Every value has two axes, (held tokens, streamed tokens),
and a size of 1 along any that it does not vary on. `walk.py` defines those sides, `program`, `visit` and `V`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.triton.kernels.scores import INFINITY, LOG2_E, of_tokens
from attnspec.backends.triton.kernels.walk import COMPILED, LISTED, decode_unspecialized

_PIPELINED_VECTORS = tl.constexpr(2)  # each takes a little shared memory


class Input(NamedTuple):
    """A table that a score reads. Its numbers are from `encode_unspecialized`."""

    data: Tensor
    lasts: tuple[int, ...]  # each axis's last index
    strides: tuple[int, ...]  # in bytes


@triton.jit
def spread(number, DTYPE: tl.constexpr):
    """Returns a scalar as a (1, 1) tensor of that dtype."""
    return tl.full((1, 1), 0, DTYPE) + tl.cast(number, DTYPE)


@triton.jit
def vector(start, program, visit, NUMBER: tl.constexpr, HELD: tl.constexpr, V: tl.constexpr):
    """Loads each HELD, or else streamed, token's entry in a vector that goes by slot, such as its position.

    NUMBER is the vector's among its side's. Only the first few are prefetched, to spare shared memory.
    """
    if NUMBER < _PIPELINED_VECTORS:
        values = of_tokens(start, program, visit, HELD, V)
    else:
        slots = program.slots if HELD else visit.rows.first + visit.rows.slots
        if not HELD and visit.rows.valid is not None:
            slots = tl.where(visit.rows.valid, slots, 0)
        addresses = (start + slots).to(tl.int64)
        addresses = addresses[:, None] if HELD or V.walk == LISTED else addresses[None, :]
        values = read(addresses, start.dtype.element_ty)
    return values


@triton.jit
def like_pairs(values, dots):
    """Returns the values unchanged, but in the registers of the threads that have their pairs' products.

    Left to itself, Triton may compute a long expression elsewhere and move it through shared memory.
    The test is always true, which LLVM finds out only after that has been decided.
    """
    return tl.where(dots.to(tl.int32, bitcast=True) & 1 < 2, values, tl.full((1, 1), 0, values.dtype))


@triton.jit
def clamped(table, AXIS: tl.constexpr, index):
    """Returns the index, clamped into that axis of an `Input`. Pairs that are not seen may have any index."""
    return tl.maximum(tl.minimum(index, decode_unspecialized(table.lasts[AXIS])), 0)


@triton.jit
def offset(table, AXIS: tl.constexpr, index):
    """Returns the bytes from an `Input`'s start to the clamped index along that axis."""
    return clamped(table, AXIS, index).to(tl.int64) * decode_unspecialized(table.strides[AXIS]).to(tl.int64)


@triton.jit
def read(addresses, DTYPE: tl.constexpr):
    """Loads from integer addresses, each thread for its own pairs, in a way that Triton takes for arithmetic.

    With `tl.load`, a tile of entries would pass through shared memory, in as many buffers as K has.
    """
    if not COMPILED:
        bits = tl.load(addresses.to(tl.pointer_type(DTYPE)))
    elif DTYPE.primitive_bitwidth == 8:  # a register has 16 bits at least
        bits = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=h,l", [addresses], tl.int16, True, 1)
        bits = bits.to(tl.int8)
    elif DTYPE.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [addresses], tl.int16, True, 1)
    elif DTYPE.primitive_bitwidth == 32:
        bits = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1)
    else:
        bits = tl.inline_asm_elementwise("ld.global.nc.b64 $0, [$1];", "=l,l", [addresses], tl.int64, True, 1)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def floor_divide(a, b):
    """Returns `a // b` rounded down, as in Python, where Triton's rounds toward zero.

    It never divides by 0, which gives `a`, nor by -1, which could overflow.
    """
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    rest = a % divisor
    return tl.where(b == -1, -a, a // divisor - ((rest != 0) & ((rest ^ divisor) < 0)).to(a.dtype))


@triton.jit
def whole_power(base, exponent):
    """Returns `base ** exponent` for integers, by repeated squaring. The exponent is not negative."""
    exponent = tl.where(exponent > 63, 62 + (exponent & 1), exponent)  # then only -1, 0 and 1 fit
    power = tl.full((1, 1), 1, base.dtype)
    for bit in tl.static_range(6):
        power *= tl.where((exponent >> bit) & 1 != 0, base, 1)
        base *= base
    return power


@triton.jit
def real_power(base, exponent):
    """Returns `base ** exponent` for floats. A finite negative base needs a whole exponent, or gives NaN."""
    size = tl.abs(base)
    power = tl.where((exponent == 0) | (size == 1), 1.0, tl.exp2(exponent * tl.log2(size)))
    signed = tl.where(tl.floor(exponent * 0.5) * 2 == exponent, power, -power)
    rooted = tl.where(size == INFINITY, power, float("nan"))
    return tl.where(base < 0, tl.where(tl.floor(exponent) == exponent, signed, rooted), power)


@triton.jit
def tanh(x):
    """Returns tanh to float32's last digits: by its series near zero, where a large cap puts all scores."""
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1.0 - decay) / (1.0 + decay)
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, near, tl.where(x < 0, -far, far))


@triton.jit
def fast_tanh(x):
    """Returns tanh in one instruction, within 2**-11. Plain PyTorch rounds a score in 16 bits by as much."""
    if not COMPILED:
        result = tanh(x)
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result
