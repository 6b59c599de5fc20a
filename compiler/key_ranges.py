"""Covers the keys that a query sees by a few **ranges** of positions, as formulas of the query's own.

`sinks(4) | local(100)` is two exact ranges. With `& strided(2)`, they would hold other keys too:

>>> from attnspec import parse
>>> from attnspec.compiler.simplify.forms import head_forms
>>> (form,) = head_forms(parse("sinks(4) | local(100)")[0], heads=1)
>>> ranges, is_exact = cover(form, is_cut=True)
>>> sorted((lo.at(500), min(hi.at(500), 501)) for lo, hi in ranges), is_exact
([(0, 4), (401, 501)], True)
"""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.forms import head_forms
from attnspec.compiler.simplify.normalize import Sum

MAX_RANGES = 4
_LARGEST_FACTOR = 2**30  # so that no bound leaves 64 bits
_FAR = 2**20  # of two bounds that cannot be compared, the one that is tighter at this position is kept


class Bound(NamedTuple):
    """One end of a range: `(i + shift) // divisor * factor + offset`, where `//` floors."""

    shift: int
    divisor: int
    factor: int
    offset: int

    def at(self, position: Any) -> Any:
        return (position + self.shift) // self.divisor * self.factor + self.offset


FIRST = Bound(0, 1, 0, 0)
BEYOND = Bound(0, 1, 0, 2**40)  # past any position
PAST_QUERY = Bound(0, 1, 1, 1)  # i + 1


class KeyRanges(NamedTuple):
    """Ranges that cover a query's keys. Each excludes its second bound. They may overlap or be empty."""

    ranges: tuple[tuple[Bound, Bound], ...]
    is_exact: bool  # they hold no other keys


EVERYTHING = KeyRanges(((FIRST, BEYOND),), is_exact=True)
UNKNOWN = KeyRanges(((FIRST, BEYOND),), is_exact=False)


def reach(layer: Layer, heads: int, first: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Returns ranges around the keys that a document's last queries need, those from `first` up to its `end`.

    The results `lo` and `hi` are (documents, ranges). A document's ranges ascend and do not overlap.

    >>> from attnspec import parse
    >>> lo, hi = reach(parse("sinks(4) | local(100)")[0], 1, np.array([500]), np.array([510]))
    >>> lo.tolist(), hi.tolist()
    ([[0, 401]], [[4, 510]])
    """
    # A bound only rises or only falls with the query's position.
    shift, divisor, factor, offset = np.moveaxis(_all_ranges(layer, heads), 2, 0)
    at_first, at_last = ((x[:, None, None] + shift) // divisor * factor + offset for x in (first, end - 1))
    lo = np.minimum(at_first, at_last)[..., 0].clip(0, end[:, None])
    hi = np.maximum(at_first, at_last)[..., 1].clip(lo, end[:, None])
    # With starts and ends sorted apart the union is the same, and a range can overlap only the one before.
    lo.sort()
    hi.sort()
    lo[:, 1:] = np.maximum(lo[:, 1:], hi[:, :-1])
    return lo, hi


@lru_cache(maxsize=1024)
def _all_ranges(layer: Layer, heads: int) -> Ints:
    """Returns the ranges of all heads, as (ranges, 2, 4). `top` needs every key, for the blocks' means."""
    is_cut = layer.causal and not layer.looks_ahead
    covers = [UNKNOWN] if layer.tops else [cover(form, is_cut) for form in set(head_forms(layer, heads))]
    return np.array([*{ends for of_head in covers for ends in of_head.ranges}] or [(FIRST, FIRST)], np.int64)


def cover(node: ir.Condition, is_cut: bool, holds: bool = True) -> KeyRanges:
    """Returns ranges around the keys at which a normal form has the value `holds`.

    With `is_cut`, the kernel stops at the query anyway, so `j <= i` is taken as always true.
    """
    match node:
        case ir.Truth(value):
            return EVERYTHING if value == holds else KeyRanges((), True)
        case ir.Not(term):
            return cover(term, is_cut, not holds)
        case ir.And(terms) | ir.Or(terms):
            join = _both if isinstance(node, ir.And) == holds else either
            return reduce(join, (cover(term, is_cut, holds) for term in terms))
        case ir.Compare("<" | "<=" | "==" as op, left, right):
            first_equal = _first_key(left, right, 0)
            first_above = _first_key(left, right, 1)
            if first_equal is None or first_above is None:
                return UNKNOWN
            lo = first_equal if op == "==" else FIRST
            hi = first_equal if op == "<" else first_above
            outside = [(FIRST, lo), (hi, BEYOND)] if op == "==" else [(hi, BEYOND)]
            ranges = [(lo, hi)] if holds else outside
            if is_cut:
                ranges = [(lo, BEYOND if hi == PAST_QUERY else hi) for lo, hi in ranges if lo != PAST_QUERY]
            return KeyRanges(tuple(ranges), True)
    return UNKNOWN


def _first_key(key_side: ir.Expr, query_side: ir.Expr, more: int) -> Bound | None:
    """Returns the least `j` with `key_side >= query_side + more`, or None if no `Bound` can say it."""
    key, query = as_bound(key_side, ir.KEY), as_bound(query_side, ir.QUERY)
    if key is None or query is None or key.factor != 1:
        return None
    offset = (query.offset + more - key.offset) * key.divisor - key.shift
    bound = Bound(query.shift, query.divisor, query.factor * key.divisor, offset)
    return bound if max(map(abs, bound[:3])) < _LARGEST_FACTOR and abs(offset) < 2**60 else None


def as_bound(node: ir.Expr, position: ir.Var) -> Bound | None:
    """Returns the node as a `Bound` of that position, or None if it has another form."""
    total = Sum.of(node)
    match [*total.terms.items()]:
        case []:
            return Bound(0, 1, 0, total.constant)
        case [(term, factor)] if term == position:
            return Bound(0, 1, factor, total.constant)
        case [(ir.Arith("//", dividend, ir.Const(divisor)), factor)] if divisor > 0:
            inner = Sum.of(dividend)
            if inner.terms == {position: 1}:
                return Bound(inner.constant, divisor, factor, total.constant)
    return None


def either(a: KeyRanges, b: KeyRanges) -> KeyRanges:
    """Returns ranges around the union."""
    ranges = tuple(dict.fromkeys(a.ranges + b.ranges))
    if EVERYTHING in (a, b):
        return EVERYTHING
    return KeyRanges(ranges, a.is_exact and b.is_exact) if len(ranges) <= MAX_RANGES else UNKNOWN


def _both(a: KeyRanges, b: KeyRanges) -> KeyRanges:
    """Returns ranges around the intersection."""
    if len(a.ranges) * len(b.ranges) > MAX_RANGES:
        return KeyRanges(a.ranges, False)
    ranges = []
    is_exact = a.is_exact and b.is_exact
    for a_lo, a_hi in a.ranges:
        for b_lo, b_hi in b.ranges:
            lows = {a_lo, b_lo} - {FIRST}
            highs = {a_hi, b_hi} - {BEYOND}
            # One of two bounds is the tighter at every position only if they differ in offset alone.
            is_exact &= all(len({bound._replace(offset=0) for bound in side}) < 2 for side in (lows, highs))
            ranges.append((max(lows, key=_far, default=FIRST), min(highs, key=_far, default=BEYOND)))
    return KeyRanges(tuple(ranges), is_exact or not ranges)


def _far(bound: Bound) -> tuple[int, Bound]:
    """Returns a sort key that orders bounds by their values for a very late query."""
    return bound.at(_FAR), bound
