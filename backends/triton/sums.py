# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of a score's tables: sums of floats that do not depend on the order of their terms.

One run over the pairs finds the exponent of each entry's largest term. A second adds the terms as integers,
in units that follow from it. Both use atomics, but a maximum and a sum of integers have one result.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_EXPONENT = tl.constexpr(0x7F800000)  # the bits of a float32; all are set in inf and NaN
_ONE = tl.constexpr(0x3F800000)
# Between these, a power of two and its inverse are normal numbers.
_LEAST, _GREATEST = tl.constexpr(0x00800000), tl.constexpr(0x7E800000)


class Sums(NamedTuple):
    """Both tensors are contiguous, and shaped as the table."""

    exponents: Any
    totals: Any
    units: Any  # in the power of two at or below an entry's largest term; 0.0 in the first run


def empty_sums(table: Tensor) -> Sums:
    exponents, totals = (table.new_zeros(table.shape, dtype=dtype) for dtype in (torch.int32, torch.int64))
    return Sums(exponents, totals, 0.0)


def units_for(terms: int) -> float:
    """The most with which so many terms cannot overflow. Each is below 4 times its entry's power."""
    return 2.0 ** (61 - terms.bit_length())


def as_floats(sums: Sums) -> Tensor:
    """It overwrites the exponents."""
    values = sums.totals.float().div_(sums.units)
    values.masked_fill_(sums.exponents == _EXPONENT.value, torch.nan)
    return values.mul_(sums.exponents.clamp_(_LEAST.value, _GREATEST.value).view(torch.float32))


@triton.jit
def accumulate(sums, places, terms, counted, BY_DISTANCE: tl.constexpr):
    """Add the terms of the pairs that count. Those that share a place are summed first, if that is cheap."""
    terms = tl.where(counted, terms, 0.0)
    if places.shape[1] == 1 or places.shape[0] == 1:
        if places.shape[1] == 1:
            terms = tl.sum(terms, 1, keep_dims=True)
        if places.shape[0] == 1:
            terms = tl.sum(terms, 0, keep_dims=True)
        _add(sums, places, terms)
    else:
        last = tl.max(tl.where(terms != 0, places, 0))
        if tl.max(tl.where(terms != 0, last - places, 0)) == 0:
            _add(sums, last, tl.sum(terms))
        elif BY_DISTANCE:
            _add_diagonals(sums, places, terms, terms.shape[0], terms.shape[1])
        else:
            _add(sums, places, terms)


@triton.jit
def _add_diagonals(sums, places, terms, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Each row turns by its number, which makes diagonals columns. A term with another place goes alone."""
    turned = tl.arange(0, HEIGHT)[:, None] + tl.arange(0, WIDTH)[None, :]
    places, terms = tl.gather(places, turned % WIDTH, 1), tl.gather(terms, turned % WIDTH, 1)
    for lap in tl.static_range((HEIGHT + WIDTH - 2) // WIDTH + 1):
        wanted = (turned // WIDTH == lap) & (terms != 0)
        place = tl.max(tl.where(wanted, places, 0), 0)
        wanted &= places == place[None, :]
        _add(sums, place, tl.sum(tl.where(wanted, terms, 0.0), 0))
        terms = tl.where(wanted, 0.0, terms)
    if tl.max((terms != 0).to(tl.int32)) != 0:
        _add(sums, places, terms)


@triton.jit
def _add(sums, places, terms):
    # In the first run this may be out of date, and so too low: that costs an atomic.
    known = tl.load(sums.exponents + places, terms != 0, _EXPONENT, cache_modifier=".cg")
    if sums.units == 0:
        exponent = terms.to(tl.int32, bitcast=True) & _EXPONENT
        tl.atomic_max(sums.exponents + places, exponent, exponent > known, sem="relaxed")
    else:
        inverse = _ONE + (_ONE - tl.minimum(tl.maximum(known, _LEAST), _GREATEST))
        scaled = tl.where(known == _EXPONENT, 0.0, terms) * inverse.to(tl.float32, bitcast=True)
        whole = tl.floor(scaled * sums.units + 0.5).to(tl.int64)
        tl.atomic_add(sums.totals + places, whole, whole != 0, sem="relaxed")
