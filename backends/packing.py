"""Packs rows of K or V to fewer bits and unpacks them, in torch ops. rounding.py defines the format.

`pack` is `Backend.pack` for the backends without a kernel. `unpack` serves all, wherever a copy is wanted.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnspec.backends import rounding


def pack(x: Tensor, bits: int) -> Tensor:
    """Returns keys or values rounded to that many bits, as uint8 with each row's bytes on the last axis."""
    is_float16 = x.dtype == torch.float16
    # A tensor, since a GPU would divide by a plain number by multiplying with its inverse.
    most = x.new_full((), 2**bits - 1, dtype=torch.float32)
    mask = rounding.step_mask(bits)
    parts = []
    for start, width, _, code_bytes in rounding.groups(x.shape[-1], bits):
        numbers = x[..., start : start + width].float()
        is_valid = (numbers.abs() <= rounding.LARGEST).all(-1, keepdim=True)
        numbers = numbers.where(is_valid, 0)
        least = numbers.amin(-1, keepdim=True).clamp(max=0)
        greatest = numbers.amax(-1, keepdim=True).clamp(min=0)
        exact_step = ((greatest - least) / most).clamp(min=rounding.least_step(is_float16))
        step = ((exact_step.view(torch.int32) + mask) & ~mask).view(torch.float32)
        lowest = (least / step).round()
        multiples = (numbers / step).round_().clamp_(lowest, lowest + most)
        if is_float16:
            finite = (torch.full_like(step, rounding.FLOAT16_LARGEST) / step).floor()
            multiples.clamp_(-finite, finite)
        middle = lowest + 2 ** (bits - 1)
        codes = pad((multiples - middle).to(torch.int8), (0, code_bytes * 8 // bits - width))
        if bits == 4:
            codes = codes[..., :code_bytes] & 15 | codes[..., code_bytes:] << 4
        step_bits = (step.view(torch.int32) >> 16).where(is_valid, rounding.NAN_STEP)
        header = step_bits | (middle * step).view(torch.int32)
        parts += [header.contiguous().view(torch.uint8), codes.view(torch.uint8)]
    return torch.cat(parts, -1)


def unpack(rows: Tensor, bits: int, dim: int, dtype: torch.dtype) -> Tensor:
    """Returns the numbers of packed rows. With 0 bits they are not packed, and come back as they are."""
    if not bits:
        return rows
    x = rows.new_empty((*rows.shape[:-1], dim), dtype=dtype)
    for start, width, offset, code_bytes in rounding.groups(dim, bits):
        first_code = offset + rounding.HEADER_BYTES
        step, middle = rows[..., offset:first_code].contiguous().view(torch.bfloat16).float().split(1, -1)
        codes = rows[..., first_code : first_code + code_bytes].view(torch.int8)
        if bits == 4:
            codes = torch.cat([codes << 4, codes], -1) >> 4
        torch.addcmul(middle, codes[..., :width], step, out=x[..., start : start + width])
    return x
