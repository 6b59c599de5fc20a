"""A few ranges of positions around the keys that a query sees, as formulas of the query's own position."""

from __future__ import annotations

from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.simplify.linear import Sum

MAX_RANGES = 4
_LARGEST_FACTOR = 2**30  # so that no bound leaves 64 bits
_FAR = 2**20  # of two bounds that cannot be compared, the one that is tighter at this position is kept


class Bound(NamedTuple):
    """`(i + shift) // divisor * factor + offset`, where `//` floors."""

    shift: int
    divisor: int
    factor: int
    offset: int

    def at(self, position: int) -> int:
        return (position + self.shift) // self.divisor * self.factor + self.offset


FIRST, BEYOND, PAST_QUERY = Bound(0, 1, 0, 0), Bound(0, 1, 0, 2**40), Bound(0, 1, 1, 1)


class Cover(NamedTuple):
    """Each range is from its first bound up to, and without, its second. They may overlap or be empty."""

    ranges: tuple[tuple[Bound, Bound], ...]
    is_exact: bool  # it holds no other keys


EVERYTHING, UNKNOWN = (Cover(((FIRST, BEYOND),), is_exact) for is_exact in (True, False))


def cover(node: ir.Condition, is_cut: bool, holds: bool = True) -> Cover:
    """Of the pairs on which a normal form `holds`. With `is_cut`, only those with `j <= i` count."""
    match node:
        case ir.Truth(value):
            return EVERYTHING if value == holds else Cover((), True)
        case ir.Not(term):
            return cover(term, is_cut, not holds)
        case ir.And(terms) | ir.Or(terms):
            first, *others = (cover(term, is_cut, holds) for term in terms)
            for other in others:
                first = (_both if isinstance(node, ir.And) == holds else _either)(first, other)
            return first
        case ir.Compare("<" | "<=" | "==" as op, left, right):
            start, end = _first_key(left, right, 0), _first_key(left, right, 1)
            if start is None or end is None:
                return UNKNOWN
            lo, hi = (start, end) if op == "==" else (FIRST, start if op == "<" else end)
            ranges = [(lo, hi)] if holds else [(FIRST, lo)] * (op == "==") + [(hi, BEYOND)]
            if is_cut:
                ranges = [(lo, BEYOND if hi == PAST_QUERY else hi) for lo, hi in ranges if lo != PAST_QUERY]
            return Cover(tuple(ranges), True)
    return UNKNOWN


def _first_key(key_side: ir.Expr, query_side: ir.Expr, more: int) -> Bound | None:
    """The least `j` whose side is at least the query's plus `more`."""
    key, query = _formula(key_side, ir.KEY), _formula(query_side, ir.QUERY)
    if key is None or query is None or key.factor != 1:
        return None
    offset = (query.offset + more - key.offset) * key.divisor - key.shift
    bound = Bound(query.shift, query.divisor, query.factor * key.divisor, offset)
    return bound if max(map(abs, bound[:3])) < _LARGEST_FACTOR and abs(offset) < 2**60 else None


def _formula(node: ir.Expr, position: ir.Var) -> Bound | None:
    total = Sum.of(node)
    match [*total.terms.items()]:
        case []:
            return Bound(0, 1, 0, total.constant)
        case [(term, factor)] if term == position:
            return Bound(0, 1, factor, total.constant)
        case [(ir.Arith("//", dividend, ir.Const(divisor)), factor)] if divisor > 0:
            inner = Sum.of(dividend)
            return (
                Bound(inner.constant, divisor, factor, total.constant)
                if inner.terms == {position: 1}
                else None
            )
    return None


def _either(a: Cover, b: Cover) -> Cover:
    ranges = tuple(dict.fromkeys(a.ranges + b.ranges))
    if EVERYTHING in (a, b):
        return EVERYTHING
    return Cover(ranges, a.is_exact and b.is_exact) if len(ranges) <= MAX_RANGES else UNKNOWN


def _both(a: Cover, b: Cover) -> Cover:
    if len(a.ranges) * len(b.ranges) > MAX_RANGES:
        return Cover(a.ranges, False)
    ranges, is_exact = [], a.is_exact and b.is_exact
    for one in a.ranges:
        for other in b.ranges:
            lows, highs = {one[0], other[0]} - {FIRST}, {one[1], other[1]} - {BEYOND}
            is_exact &= all(len({bound[:3] for bound in side}) < 2 for side in (lows, highs))
            ranges.append((max(lows, key=_far, default=FIRST), min(highs, key=_far, default=BEYOND)))
    return Cover(tuple(ranges), is_exact or not ranges)


def _far(bound: Bound) -> tuple[int, Bound]:
    return bound.at(_FAR), bound
