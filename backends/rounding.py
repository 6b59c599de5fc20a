"""What `key_bits` and `value_bits` mean: how a row of K or V is rounded, and how it lies in a cache.

It needs no torch. `rounded` is the reference, which every backend must equal bit for bit.

A row's numbers are rounded in **groups** of 128. Fewer than 64 that are left over join the last group. A
group's numbers become whole multiples of its **step**, out of 2**bits multiples in a row that include 0. The
step has so few significant bits that every result is exact in bfloat16, float16 and float32. So attending to
packed rows and attending to their rounded copies are the same.

A **packed** row is its groups one after another. Each is two bfloat16, the step and the **middle**, and then
signed **codes** of `bits` each, padded with zeros to a multiple of 4 bytes. A number is
`code * step + middle`. With `n` bytes of codes, number `c` is in byte `c % n`: with 4 bits, in its low half
if `c < n`, and else in its high half.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

GROUP = 128
HEADER_BYTES = 4
LARGEST = 2.0**120  # a group with a larger number, or with NaN, becomes all NaN
NAN_STEP = 0x7FC0  # the bits of such a group's step
FLOAT16_LARGEST = 65504.0


class Group(NamedTuple):
    """Adjacent numbers of one key or value that are rounded together, to levels the same distance apart."""

    start: int
    width: int
    offset: int  # of its header in a packed row, in bytes
    code_bytes: int


def groups(dim: int, bits: int) -> list[Group]:
    """Returns the groups of a row of that size.

    >>> groups(150, 8)
    [Group(start=0, width=150, offset=0, code_bytes=152)]
    >>> groups(192, 4)[1]
    Group(start=128, width=64, offset=68, code_bytes=32)
    """
    count = max((dim + GROUP // 2) // GROUP, 1)
    widths = [GROUP] * (count - 1) + [dim - GROUP * (count - 1)]
    stride = HEADER_BYTES + GROUP * bits // 8
    return [Group(n * GROUP, width, n * stride, -(-width * bits // 32) * 4) for n, width in enumerate(widths)]


def stored_width(dim: int, bits: int) -> int:
    """Returns the bytes of a packed row: 68 for 64 numbers of 8 bits. With 0 bits it is `dim` itself."""
    if not bits:
        return dim
    last = groups(dim, bits)[-1]
    return last.offset + HEADER_BYTES + last.code_bytes


def lie_in_packed_keys(dim: int, value_dim: int, key_bits: int, value_bits: int) -> bool:
    """Returns whether values that are their keys' leading columns are still so once both are rounded."""
    if key_bits != value_bits or not key_bits:
        return key_bits == value_bits
    of_values = groups(value_dim, value_bits)
    return groups(dim, key_bits)[: len(of_values)] == of_values


def step_mask(bits: int) -> int:
    """Returns the low bits of a float32 that a step leaves 0. It keeps 1 significant bit, or 4 for 4 bits."""
    return 2 ** (23 if bits == 8 else 20) - 1


def least_step(is_float16: bool) -> float:
    """Returns the smallest step, whose multiples the dtype can still hold."""
    return 2.0**-21 if is_float16 else 2.0**-120


@np.errstate(all="ignore")
def rounded(x: NDArray[np.floating], bits: int, is_float16: bool = False) -> NDArray[np.float64]:
    """Returns the rows along the last axis as a layer with those bits attends to them.

    The arithmetic is in float32, and ties go to the even multiple. Here the step is 0.21875, or 14/64:

    >>> rounded(np.array([-1.0, 0.0, 0.3, 2.1]), 4).tolist()
    [-1.09375, 0.0, 0.21875, 2.1875]
    """
    result = np.empty(x.shape)
    most = np.float32(2**bits - 1)
    for start, width, _, _ in groups(x.shape[-1], bits):
        numbers = x[..., start : start + width].astype(np.float32)
        least = numbers.min(-1, keepdims=True, initial=0)
        greatest = numbers.max(-1, keepdims=True, initial=0)
        fraction, exponent = np.frexp(
            np.maximum((greatest - least) / most, np.float32(least_step(is_float16)))
        )
        digits = 1 if bits == 8 else 4
        step = np.ldexp(np.ceil(fraction * 2**digits), exponent - digits)
        lowest = np.rint(least / step)
        multiples = np.clip(np.rint(numbers / step), lowest, lowest + most)
        if is_float16:
            finite = np.floor(np.float32(FLOAT16_LARGEST) / step)
            multiples = np.clip(multiples, -finite, finite)
        is_valid = (np.abs(numbers) <= LARGEST).all(-1, keepdims=True)
        result[..., start : start + width] = np.where(is_valid, multiples * step + 0.0, np.nan)
    return result
