"""What a score may hold and a pattern may not: decimals, `qk` and the real functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from attnspec.compiler import ir
from attnspec.dsl import values
from attnspec.dsl.source import Span
from attnspec.dsl.values import INTEGER, PendingError, Value

FUNCTIONS: dict[str, Callable[[float], float]] = {
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}

_WHERE_DECIMALS_GO = "only options and scores take decimals"


def decimal(number: float, span: Span) -> Value:
    if math.isinf(number):
        raise span.error("this number is too large", "write 'inf' for infinity")
    fix = f"write {number:.20g}" if number.is_integer() else _WHERE_DECIMALS_GO
    return values.decimal(number, PendingError(span, f"expected an integer, but got {span.brief}", fix))


def word(name: str, span: Span) -> Value | None:
    """The value of a word that a file's own name would hide."""
    match name:
        case "b":
            return Value(INTEGER, ir.ROW)
        case "inf":
            return values.decimal(math.inf, PendingError(span, "'inf' is no integer", _WHERE_DECIMALS_GO))
        case "qk":
            why = PendingError(span, "'qk' has no value here", "only 'with score = ...' can use it")
            return Value(INTEGER, ir.PRODUCT, real=why)
    return None


def function(name: Any, operand: Value, span: Span) -> Value:
    why = PendingError(span, f"'{name}' does not give an integer", _WHERE_DECIMALS_GO)
    return values.real_operation(ir.Function(name, operand.node), FUNCTIONS[name], operand, why=why)
