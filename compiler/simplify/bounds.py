"""Interval arithmetic: what a predicate can come to when its variables are known only within ranges.

Bounds are float64 scalars or arrays, exact up to 2**48 and widened beyond. Values past 64 bits saturate:
evaluating one is an error, so no pair depends on it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from attnspec.compiler import ir

Range = tuple[Any, Any]  # lowest and highest, both included
Ranges = Mapping[ir.Expr, Range]  # for each variable and input

ANY_INTEGER: Range = (-(2.0**63), 2.0**63)


def any_element(name: str) -> ir.Expr:
    """Stands in `Ranges` for all the entries of an input."""
    return ir.Element(name, ())


def widen(low: Any, high: Any) -> Range:
    """A range of integers as floats, rounded outward."""
    low, high = (np.minimum(np.maximum(end, -(2.0**64)), 2.0**64) for end in (low, high))
    return low - np.floor(np.abs(low) * 2.0**-48), high + np.floor(np.abs(high) * 2.0**-48)


def bounds(node: ir.Expr, known: Ranges) -> Range:
    match node:
        case ir.Const(value):
            return (float(value),) * 2 if abs(value) < 2**48 else widen(float(value), float(value))
        case ir.Abs(operand):
            return _magnitude(bounds(operand, known))
        case ir.Arith(op, left, right):
            return widen(*_arithmetic(op, bounds(left, known), bounds(right, known)))
        case ir.Select(test, then, otherwise):
            surely, maybe = verdict(test, known)
            yes, no = bounds(then, known), bounds(otherwise, known)
            either = np.minimum(yes[0], no[0]), np.maximum(yes[1], no[1])
            low, high = (np.where(surely, yes[end], np.where(maybe, either[end], no[end])) for end in (0, 1))
            return low, high
        case ir.Checked(index):
            return bounds(index, known)
        case ir.Element(name) if node not in known:
            return known.get(any_element(name), ANY_INTEGER)
    return known.get(node, ANY_INTEGER)


def may_overflow(node: ir.Arith | ir.Abs, known: Ranges) -> Any:
    low, high = bounds(node, known)
    return (low <= -(2.0**63)) | (high >= 2.0**63)


def verdict(node: ir.Condition, known: Ranges) -> tuple[Any, Any]:
    """Whether the condition surely holds throughout the ranges, and whether it may hold somewhere."""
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
                surely, maybe = join(surely, term_surely), join(maybe, term_maybe)
            return surely, maybe
        case ir.Compare(op, left, right):
            return _compare(op, bounds(left, known), bounds(right, known))
        case ir.Overflows(operation):
            return np.False_, may_overflow(operation, known)
    return np.False_, np.True_


def _compare(op: ir.CompareOp, a: Range, b: Range) -> tuple[Any, Any]:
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
    with np.errstate(all="ignore"):
        return {"//": _quotient, "%": _remainder, "**": _power}[op](a, b)


def _quotient(a: Range, b: Range) -> Range:
    low, high = _corners(lambda x, y: np.floor(np.divide(x, y)), a, b)
    largest = _magnitude(a)[1]
    nonzero = (b[0] > 0) | (b[1] < 0)
    return np.where(nonzero, low, -largest), np.where(nonzero, high, largest)


def _remainder(a: Range, b: Range) -> Range:
    first, last = (np.floor(np.divide(end, b[0])) * b[0] for end in a)  # where each end's period starts
    one_period = (b[0] == b[1]) & (first == last) & (_magnitude(a)[1] < 2.0**48)
    high = np.minimum(np.maximum(b[1] - 1, 0), np.where(a[0] >= 0, a[1], np.inf))
    return np.where(one_period, a[0] - first, np.minimum(b[0] + 1, 0)), np.where(
        one_period, a[1] - last, high
    )


def _power(a: Range, b: Range) -> Range:
    exponent = np.maximum(b[0], 0), np.maximum(b[1], 0)
    low, high = map(np.rint, _corners(np.power, _magnitude(a), exponent))
    positive = (a[0] >= 0) | ((b[0] == b[1]) & (b[0] % 2 == 0))
    return np.where(positive, low, -high), high


def _magnitude(a: Range) -> Range:
    return np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])


def _corners(operation: Any, a: Range, b: Range) -> Range:
    values = [operation(x, y) for x in a for y in b]
    return reduce(np.minimum, values), reduce(np.maximum, values)
