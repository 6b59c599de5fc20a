"""The IR under construction: what an expression stands for, and the operations that combine such values.

`evaluator.py` turns each expression into a `Value`: a tree of `compiler/ir.py`, with what the parser must
know of it. Constants are folded, and nothing that could raise is dropped. An error such as `1 // 0` is not
raised at once but kept **pending**, since a short circuit above it may never evaluate it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.simplify.faults import NO_LOGARITHM
from attnspec.dsl.syntax import Span


class Kind(Enum):
    """What an expression stands for. Each value is how a message names that kind."""

    INTEGER = "an integer"
    CONDITION = "a condition"
    PATTERN = "a pattern"
    INPUT = "an input"
    LIST = "a list of integers"
    MAMBA = "a mamba layer"
    MIXER = "a mixer"


INTEGER, CONDITION, PATTERN, INPUT, LIST, MAMBA, MIXER = Kind


class PendingError(NamedTuple):
    """An error that is raised only if the value comes to be used in a way that meets it."""

    span: Span
    message: str
    fix: str = ""


@dataclass(eq=False)
class Value:
    """What an expression stands for. Values are shared, so none changes once it is returned."""

    kind: Kind
    node: Any  # the IR, an input's name or a `Mixer`
    size: int = 1  # the tree's nodes; this and its depth are limited
    depth: int = 1
    # An error that evaluating the node is certain to meet. A short circuit above may yet avoid it.
    fault: PendingError | None = None
    # The terms of an `And` or an `Or`, the elements of a sequence, or the pattern beside a mixer.
    parts: tuple[Value, ...] = ()
    # A condition's value as an integer, where that is not just 0 or 1: `i or 5`.
    number: Value | None = None
    # The `ahead` call among a pattern's terms.
    ahead: Span | None = None
    # The node's value, where it is an integer or a truth value.
    constant: int | None = None
    # If it holds what only a score may, such as a decimal: the error for using it anywhere else.
    real: PendingError | None = None
    # It is one of several that a constant chose among, so it is no bare index even if it is `j`.
    is_chosen: bool = False

    def as_kind(self, kind: Kind, number: Value | None = None) -> Value:
        """Returns the same tree as a value of that kind."""
        if kind is self.kind and number is self.number:
            return self
        return replace(self, kind=kind, number=number)

    def raise_fault(self) -> None:
        """Raises the pending error, unless this is a number that a score could yet take, as `2 ** -1` is."""
        if self.kind is PATTERN:
            self.require_integers()
        elif self.fault and self.fault.message != _NEGATIVE_POWER:
            raise self.fault.span.error(self.fault.message, self.fault.fix)

    def require_integers(self) -> None:
        """Raises any pending error, and refuses what only a score may hold."""
        if error := self.real or self.fault:
            raise error.span.error(error.message, error.fix)


TRUE, FALSE = (Value(CONDITION, truth, constant=truth.value) for truth in (ir.TRUE, ir.FALSE))

_NUMBERS = ir.Const, ir.Decimal
_OVERFLOW = "integer overflow: the result does not fit in 64 bits"
_NEGATIVE_POWER = "a negative power is not an integer"
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    # Past 64, a power overflows whatever the base, or depends on the exponent's parity alone.
    "**": lambda base, exponent: base ** min(exponent, 64 + exponent % 2),
    "ilog": lambda x, _: x.bit_length() - 1,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
REAL_OPERATIONS = _OPERATIONS | {"/": operator.truediv, "**": math.pow}


def fits(value: int) -> bool:
    """Returns whether an integer fits in 64 bits."""
    return ir.INT64_MIN <= value <= ir.INT64_MAX


@lru_cache(maxsize=1024)
def integer(value: int) -> Value:
    return Value(INTEGER, ir.Const(value), constant=value)


def boolean(value: bool) -> Value:
    return TRUE if value else FALSE


def above(kind: Kind, node: Any, *children: Value, fault: PendingError | None = None) -> Value:
    """Returns the value of a node whose children are these."""
    size = depth = 0
    real = None
    for child in children:
        size += child.size
        real = real or child.real
        depth = max(depth, child.depth)
    return Value(kind, node, size + 1, depth + 1, fault, real=real)


def decimal(value: float, why: PendingError | None) -> Value:
    """Returns a real constant. `why` is the error for using it outside a score."""
    return Value(INTEGER, ir.Decimal(value), real=why)


def real_operation(
    node: ir.Expr, operation: Callable[..., float], *operands: Value, why: PendingError | None = None
) -> Value:
    """Returns a node of real arithmetic, folded by `operation` if that gives a number that can be written."""
    whole = above(INTEGER, node, *operands, fault=first_fault(operands))
    whole.real = whole.real or why
    if all(isinstance(operand.node, _NUMBERS) for operand in operands):
        numbers = [float(operand.node.value) for operand in operands]
        with suppress(ArithmeticError, ValueError):
            result = operation(*numbers)
            if math.isfinite(result) or (math.isinf(result) and math.inf in numbers):
                return decimal(result, whole.real)
    return whole


def first_fault(operands: Iterable[Value]) -> PendingError | None:
    """Returns the pending error that evaluating the operands in order would meet, if any."""
    return next((operand.fault for operand in operands if operand.fault), None)


def measured(kind: Kind, node: ir.Node) -> Value:
    """Returns the value of a tree that was made without these functions, with its size and depth counted."""
    return above(kind, node, *(measured(kind, child) for child in ir.children(node)))


def as_integer(value: Value) -> Value:
    """Returns an integer as it is, and a condition as the number that Python would take it for."""
    if value.kind is INTEGER:
        return value
    return value.number or select(value, integer(1), integer(0))


def as_condition(value: Value) -> Value:
    """Returns an integer `x` as `x != 0`, and any other value as it is."""
    return compare("!=", value, integer(0)) if value.kind is INTEGER else value


def as_pattern(value: Value) -> Value:
    return as_condition(value).as_kind(PATTERN)


def arithmetic(op: Any, left: Value, right: Value, span: Span) -> Value:
    """Returns `left op right`, folded if both are constants. `span` is where its errors point."""
    if op == "/" or left.real or right.real:
        why = PendingError(span, "'/' does not give an integer", "write '//'")
        return real_operation(ir.Arith(op, left.node, right.node), REAL_OPERATIONS[op], left, right, why=why)
    a, b = left.constant, right.constant
    problem = None
    if op in ("//", "%") and b == 0:
        problem = "division by zero"
    elif op == "**" and b is not None and b < 0:
        problem = _NEGATIVE_POWER
    elif op == "ilog" and a is not None and a < 1:
        problem = NO_LOGARITHM
    elif a is not None and b is not None:
        if fits(result := _OPERATIONS[op](a, b)):
            return integer(result)
        problem = _OVERFLOW
    fault = left.fault or right.fault or (PendingError(span, problem) if problem else None)
    return above(INTEGER, ir.Arith(op, left.node, right.node), left, right, fault=fault)


def absolute(operand: Value, span: Span) -> Value:
    if operand.real:
        return real_operation(ir.Abs(operand.node), abs, operand)
    if operand.constant is not None and fits(abs(operand.constant)):
        return integer(abs(operand.constant))
    fault = operand.fault if operand.constant is None else PendingError(span, _OVERFLOW)
    return above(INTEGER, ir.Abs(operand.node), operand, fault=fault)


def compare(op: Any, left: Value, right: Value) -> Value:
    if isinstance(left.node, _NUMBERS) and isinstance(right.node, _NUMBERS):
        return boolean(_OPERATIONS[op](left.node.value, right.node.value))
    node = ir.Compare(op, left.node, right.node)
    return above(CONDITION, node, left, right, fault=left.fault or right.fault)


def chosen(value: Value) -> Value:
    """Returns the branch that a constant chose. As an index, it is then not bare even if it is `j`."""
    return replace(value, is_chosen=True) if isinstance(value.node, ir.Var) else value


def select(test: Value, then: Value, otherwise: Value) -> Value:
    """Returns `then if test else otherwise`, of integers."""
    if test.constant is not None:
        return chosen(then if test.constant else otherwise)
    node = ir.Select(test.node, then.node, otherwise.node)
    return above(INTEGER, node, test, then, otherwise, fault=test.fault)


def choose(test: Value, then: Value, otherwise: Value) -> Value:
    """Returns `then if test else otherwise`, of conditions or of patterns."""
    branches = connect(ir.And, (test, then)), connect(ir.And, (negate(test), otherwise))
    return connect(ir.Or, branches).as_kind(then.kind)


def negate(term: Value) -> Value:
    if term.constant is not None:
        return boolean(not term.constant).as_kind(term.kind)
    return above(term.kind, ir.Not(term.node), term, fault=term.fault)


def connect(connective: type[ir.And] | type[ir.Or], terms: Iterable[Value]) -> Value:
    """Returns a flat `And` or `Or`, less neutral constants and the terms after a constant that settles it."""
    neutral = connective is ir.And
    kept: list[Value] = []
    settled = False
    for term in terms:
        for part in term.parts if isinstance(term.node, connective) else (term,):
            # `ahead` is about other pairs than the terms beside it, so none of them settles it.
            if part.ahead or not (settled or part.constant == neutral):
                kept.append(part)
                settled = settled or part.constant is not None
    if len(kept) <= 1:
        return (kept[0] if kept else boolean(neutral)).as_kind(CONDITION)
    whole = above(CONDITION, connective(tuple([part.node for part in kept])), *kept, fault=kept[0].fault)
    whole.parts = tuple(kept)
    whole.ahead = next((part.ahead for part in kept if part.ahead), None)
    return whole


def short_circuit(connective: type[ir.And] | type[ir.Or], operands: list[Value]) -> Value:
    """Returns Python's `and` or `or`, whose value as an integer is that of the operand that settles it."""
    tests = [as_condition(operand) for operand in operands]
    whole = connect(connective, tests)
    if all(operand.kind is CONDITION and not operand.number for operand in operands):
        return whole
    number = as_integer(operands[-1])
    for operand, test in zip(operands[-2::-1], tests[-2::-1], strict=True):
        if connective is ir.And:
            number = select(test, number, integer(0))
        else:
            number = select(test, as_integer(operand), number)
    return whole.as_kind(CONDITION, number)
