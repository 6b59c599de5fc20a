"""Interval arithmetic: what a predicate can come to when its variables are known only within ranges.

With `i` from 10 to 20 and `j` from 0 to 5, `i - j` is from 5 to 20. So `i - j < 30` surely holds there, and
`i - j < 8` may. The compiler proves things in this way without looking at pairs: that a step cannot raise,
that a key is dead, or that a whole stretch of keys is seen.

Bounds are float64 scalars or arrays, exact up to 2**48 and widened beyond. Values past 64 bits saturate:
evaluating one is an error, so no pair depends on it.

>>> known = {ir.QUERY: (10.0, 20.0), ir.KEY: (0.0, 5.0)}
>>> distance = ir.Arith("-", ir.QUERY, ir.KEY)
>>> [float(end) for end in bounds(distance, known)]
[5.0, 20.0]
>>> [bool(answer) for answer in verdict(ir.Compare("<", distance, ir.Const(8)), known)]
[False, True]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec.compiler import ir

Numbers = Any  # a scalar, or an array for many cases at once; they broadcast
Range = tuple[Numbers, Numbers]  # lowest and highest, both included
Ranges = Mapping[ir.Expr, Range]  # for each variable and input; one that is left out may be any integer

ANY_INTEGER: Range = (-(2.0**63), 2.0**63)


def any_element(name: str) -> ir.Expr:
    """Returns the key that stands in `Ranges` for all the entries of an input."""
    return ir.Element(name, ())


def widen(low: Numbers, high: Numbers) -> Range:
    """Returns a range of integers as floats, rounded outward."""
    low, high = (np.minimum(np.maximum(end, -(2.0**64)), 2.0**64) for end in (low, high))
    return low - np.floor(np.abs(low) * 2.0**-48), high + np.floor(np.abs(high) * 2.0**-48)


def bounds(node: ir.Expr, known: Ranges) -> Range:
    """Returns a range that holds every value of an integer expression."""
    match node:
        case ir.Const(value):
            number = float(value)
            return (number, number) if abs(value) < 2**48 else widen(number, number)
        case ir.Abs(operand):
            return _magnitude(bounds(operand, known))
        case ir.Arith(op, left, right):
            return widen(*_arithmetic(op, bounds(left, known), bounds(right, known)))
        case ir.Select(test, then, otherwise):
            surely, maybe = verdict(test, known)
            yes = bounds(then, known)
            no = bounds(otherwise, known)
            either = np.minimum(yes[0], no[0]), np.maximum(yes[1], no[1])
            low, high = (np.where(surely, yes[end], np.where(maybe, either[end], no[end])) for end in (0, 1))
            return low, high
        case ir.Checked(index):
            return bounds(index, known)
        case ir.Element(name) if node not in known:
            return known.get(any_element(name), ANY_INTEGER)
    return known.get(node, ANY_INTEGER)


def may_overflow(node: ir.Arith | ir.Abs, known: Ranges) -> Numbers:
    """Returns whether the node's value may be outside 64 bits."""
    low, high = bounds(node, known)
    return (low <= -(2.0**63)) | (high >= 2.0**63)


def verdict(node: ir.Condition, known: Ranges) -> tuple[Numbers, Numbers]:
    """Returns whether the condition surely holds throughout the ranges, and whether it may hold somewhere."""
    match node:
        case ir.Truth(value):
            return np.bool_(value), np.bool_(value)
        case ir.Named(_, body):
            return verdict(body, known)
        case ir.Not(term):
            surely, maybe = verdict(term, known)
            return ~maybe, ~surely
        case ir.And(terms) | ir.Or(terms):
            join = np.logical_and if isinstance(node, ir.And) else np.logical_or
            surely = maybe = np.bool_(isinstance(node, ir.And))
            for term in terms:
                term_surely, term_maybe = verdict(term, known)
                surely = join(surely, term_surely)
                maybe = join(maybe, term_maybe)
            return surely, maybe
        case ir.Compare(op, left, right):
            return _compare(op, bounds(left, known), bounds(right, known))
        case ir.Overflows(operation):
            return np.False_, may_overflow(operation, known)
    return np.False_, np.True_  # links, of which nothing is known


class Boxes(NamedTuple):
    """Rectangles of pairs. Each array is (2, boxes), with `i` in row 0 and `j` in row 1."""

    first: NDArray[np.int64]
    last: NDArray[np.int64]  # included

    @staticmethod
    def of(queries: range, keys: range) -> Boxes:
        """Returns the one box of these positions, or no box if either range is empty."""
        corners = np.array([[[queries.start], [keys.start]], [[queries.stop - 1], [keys.stop - 1]]])
        return Boxes(*corners).keep(np.array([bool(queries and keys)]))

    @property
    def number(self) -> int:
        return self.first.shape[1]

    def keep(self, which: Numbers) -> Boxes:
        which = np.broadcast_to(which, self.number)
        return Boxes(self.first[:, which], self.last[:, which])

    def ranges(self, known: Ranges) -> Ranges:
        """Returns `known`, with the ranges of `i` and `j` in each box."""
        first, last = np.array(self, float)
        return {**known, ir.QUERY: (first[0], last[0]), ir.KEY: (first[1], last[1])}

    def halved(self, side: Numbers) -> Boxes:
        """Returns each box cut across `side`, 0 or 1, unless it has a single position there.

        The cut is at the roundest binary number, since that is where `//` and `%` tend to step.
        """
        is_cut = (np.arange(2)[:, None] == side) & (self.first < self.last)
        _, differing_bits = np.frexp(self.first ^ self.last)
        shift = np.maximum(differing_bits - 1, 0)
        cut = self.last >> shift << shift
        lower = Boxes(self.first, np.where(is_cut, cut - 1, self.last))
        upper = Boxes(np.where(is_cut, cut, self.first), self.last).keep(is_cut.any(axis=0))
        return Boxes(*np.concatenate([lower, upper], axis=2))


def refine_boxes(
    condition: ir.Condition, boxes: Boxes, known: Ranges, split: Callable[[Boxes], Boxes], limit: int
) -> Boxes:
    """Returns smaller boxes that hold every pair of `boxes` at which the condition holds.

    Boxes in which it cannot hold are dropped, and the rest are `split`, until they are more than `limit` or
    are single pairs. If no box is left, the condition holds nowhere.
    """
    while True:
        _, maybe = verdict(condition, boxes.ranges(known))
        boxes = boxes.keep(maybe)
        if boxes.number > limit or (boxes.first == boxes.last).all():
            return boxes
        boxes = split(boxes)


def _compare(op: ir.CompareOp, a: Range, b: Range) -> tuple[Numbers, Numbers]:
    """Returns the verdict on `a op b`."""
    if op in (">", ">="):
        a, b = b, a
    if op in ("==", "!="):
        surely = np.less_equal(a[1], b[0]) & np.less_equal(b[1], a[0])
        maybe = np.less_equal(a[0], b[1]) & np.less_equal(b[0], a[1])
        return (surely, maybe) if op == "==" else (~maybe, ~surely)
    before = np.less if op in ("<", ">") else np.less_equal
    return before(a[1], b[0]), before(a[0], b[1])


def _arithmetic(op: ir.ArithOp, a: Range, b: Range) -> Range:
    match op:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "*":
            return _corners(np.multiply, a, b)
        case "min" | "max":
            pick = np.minimum if op == "min" else np.maximum
            return pick(a[0], b[0]), pick(a[1], b[1])
        case "ilog":
            low, high = (np.frexp(np.maximum(end, 1))[1] - 1.0 for end in a)
            return low, high
    with np.errstate(all="ignore"):
        return {"//": _quotient, "%": _remainder, "**": _power}[op](a, b)


def _quotient(a: Range, b: Range) -> Range:
    low, high = _corners(lambda x, y: np.floor(np.divide(x, y)), a, b)
    # A divisor whose range holds 0 may be 1 or -1, which the corners miss.
    largest = _magnitude(a)[1]
    nonzero = (b[0] > 0) | (b[1] < 0)
    return np.where(nonzero, low, -largest), np.where(nonzero, high, largest)


def _remainder(a: Range, b: Range) -> Range:
    # Within one period of a known modulus, the remainder is the dividend less the period's start.
    first, last = (np.floor(np.divide(end, b[0])) * b[0] for end in a)
    one_period = (b[0] == b[1]) & (first == last) & (_magnitude(a)[1] < 2.0**48)
    # Otherwise it has the modulus's sign and is smaller, and it does not exceed a dividend of 0 or more.
    low = np.minimum(b[0] + 1, 0)
    high = np.minimum(np.maximum(b[1] - 1, 0), np.where(a[0] >= 0, a[1], np.inf))
    return np.where(one_period, a[0] - first, low), np.where(one_period, a[1] - last, high)


def _power(a: Range, b: Range) -> Range:
    exponent = np.maximum(b[0], 0), np.maximum(b[1], 0)  # a negative one raises
    low, high = map(np.rint, _corners(np.power, _magnitude(a), exponent))
    positive = (a[0] >= 0) | ((b[0] == b[1]) & (b[0] % 2 == 0))
    return np.where(positive, low, -high), high


def _magnitude(a: Range) -> Range:
    """Returns the range of `abs(a)`."""
    return np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])


def _corners(operation: Callable[[Numbers, Numbers], Numbers], a: Range, b: Range) -> Range:
    """Returns the range of an operation that is monotonic in each operand, from the four pairs of ends."""
    values = [operation(x, y) for x in a for y in b]
    return reduce(np.minimum, values), reduce(np.maximum, values)
