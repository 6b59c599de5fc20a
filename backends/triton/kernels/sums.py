# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of a score's tables: sums of floats that do not depend on the order of their terms.

A score such as `qk + table[h, i - j]` reads one entry of its table for many pairs, so many programs add to
that entry's gradient. Atomics on floats would round differently in each run. So a kernel runs twice over the
pairs. The first run finds the exponent of each entry's largest term. The second adds the terms as 64-bit
integers, in units that follow from it. Both use atomics, but a maximum and a sum of integers have one result.

For example, the terms 5.0 and 0.25 have the power 4. At 1,024 units to the power they are 1,280 and 64, and
their total of 1,344 stands for 1,344 / 1,024 * 4 = 5.25.

A **place** here is an entry's index in the flattened table. The functions that `generate.py` writes call
`accumulate`, and `launch.py` calls the three host functions.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_EXPONENT = tl.constexpr(0x7F800000)  # the bits of a float32; all are set in inf and NaN
_ONE = tl.constexpr(0x3F800000)  # the bits of 1.0
# Between these, a power of two and its inverse are normal numbers.
_LEAST = tl.constexpr(0x00800000)
_GREATEST = tl.constexpr(0x7E800000)


class Sums(NamedTuple):
    """One table's gradient in fixed point. Both tensors are contiguous, and shaped as the table."""

    exponents: Tensor  # int32: the bits of the float32 power of two at or below each entry's largest term
    totals: Tensor  # int64
    units: float  # how many make that power; 0.0 in the first run


def empty_sums(table: Tensor) -> Sums:
    """Returns the sums for a table's first run."""
    exponents = table.new_zeros(table.shape, dtype=torch.int32)
    totals = table.new_zeros(table.shape, dtype=torch.int64)
    return Sums(exponents, totals, 0.0)


def units_for(terms: int) -> float:
    """Returns the most units with which so many terms cannot overflow. Each is below 4 times its power."""
    return 2.0 ** (61 - terms.bit_length())


def as_floats(sums: Sums) -> Tensor:
    """Returns the float32 gradient, with NaN where a term was not finite. It overwrites the exponents."""
    values = sums.totals.float().div_(sums.units)
    values.masked_fill_(sums.exponents == _EXPONENT.value, torch.nan)
    return values.mul_(sums.exponents.clamp_(_LEAST.value, _GREATEST.value).view(torch.float32))


@triton.jit
def accumulate(sums, places, terms, counted, BY_DISTANCE: tl.constexpr):
    """Adds a tile's terms at their places, for the pairs that are `counted`.

    Terms that share a place are summed first, to spare atomics, where that is cheap: along an axis on which
    the places do not vary, over the whole tile if it has one place, or along diagonals if they go
    BY_DISTANCE, `i - j`.
    """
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
    """Adds the terms with one atomic for each diagonal of the tile.

    Each row is rotated by its number, which makes diagonals columns. A column then holds several diagonals,
    one for each `lap`. A term whose place is not its diagonal's is added alone.
    """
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
    """Raises the exponents at those places in the first run, and adds the terms as integers in the second."""
    # In the first run this may be out of date, and so too low: that costs an atomic.
    known = tl.load(sums.exponents + places, terms != 0, _EXPONENT, cache_modifier=".cg")
    if sums.units == 0:
        exponent = terms.to(tl.int32, bitcast=True) & _EXPONENT
        tl.atomic_max(sums.exponents + places, exponent, exponent > known, sem="relaxed")
    else:
        # The bits of 1 / power: its exponent is mirrored around that of 1.0.
        inverse = _ONE + (_ONE - tl.minimum(tl.maximum(known, _LEAST), _GREATEST))
        scaled = tl.where(known == _EXPONENT, 0.0, terms) * inverse.to(tl.float32, bitcast=True)
        whole = tl.floor(scaled * sums.units + 0.5).to(tl.int64)
        tl.atomic_add(sums.totals + places, whole, whole != 0, sem="relaxed")
