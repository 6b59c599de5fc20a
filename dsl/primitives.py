"""The words and functions that the language cannot define for itself. `builtins.attn` defines the rest.

`evaluator.py` evaluates a call's arguments, and these functions make a `Value` (`values.py`) of them. Each
takes the `Span` at which its errors point. Beside the table `PRIMITIVES` there are reads of inputs, and
what only a score may hold: decimals, `qk` and the real functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.layout import Mixer
from attnspec.compiler.printer import top_text
from attnspec.dsl import checks, limits, values
from attnspec.dsl.syntax import Span
from attnspec.dsl.values import INPUT, INTEGER, MIXER, PATTERN, PendingError, Value

_SLOTS = {ir.QUERY: ir.Slot("i"), ir.KEY: ir.Slot("j")}

# The real functions, each with how it is folded on a constant.
FUNCTIONS: dict[str, Callable[[float], float]] = {
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "erf": math.erf,
}
_WHERE_DECIMALS_GO = "only options and scores take decimals"


class Argument(NamedTuple):
    """An evaluated argument, and where it was written."""

    value: Value
    span: Span


class Primitive(NamedTuple):
    """A function that is called as `build(span, *required, **optional)`. None stands for two or more."""

    build: Callable[..., Value]
    required: tuple[str, ...] | None
    optional: tuple[str, ...] = ()


def read_input(name: str, indices: Sequence[Value], span: Span) -> Value:
    """Returns `name[indices]`. `compiler/inputs.py` says what a bare index, such as `i` alone, means."""
    if len(indices) > limits.INPUT_AXES:
        raise span.error(f"input '{name}' has more indices than the limit of {limits.INPUT_AXES}")
    for index in indices:
        if index.real:
            fix = "write '//' to divide, or look the index up in an input of integers"
            raise index.real.span.error(f"an index of input '{name}' must be an integer", fix)
    is_per_token = len(indices) == 1 and indices[0].node in (ir.QUERY, ir.KEY)  # however it is written
    if not is_per_token:
        # `j if true else 0` is no bare index, and must not print as one: it becomes `j + 0`.
        zero = values.integer(0)
        indices = [
            values.arithmetic("+", index, zero, span) if index.is_chosen else index for index in indices
        ]
    nodes = [index.node for index in indices]
    match [_SLOTS.get(node, node) if isinstance(node, ir.Var) else node for node in nodes]:
        case [ir.Slot(axis)] | [ir.Var("b"), ir.Slot(axis)]:
            return Value(INTEGER, ir.Lookup(name, axis))
        case others:
            element = ir.Element(name, tuple(others))
            return values.above(INTEGER, element, *indices, fault=values.first_fault(indices))


def beside_mixer(terms: Sequence[Value], mixers: Sequence[Value], span: Span) -> Value:
    """Returns `terms | mixer`: a mixer whose only part is the pattern."""
    if len(mixers) > 1:
        raise span.error("a layer has at most one mixer", "add up their states in one")
    pattern = terms[0] if len(terms) == 1 else values.as_pattern(values.connect(ir.Or, terms))
    pattern.raise_fault()
    return Value(MIXER, mixers[0].node, pattern.size, pattern.depth, parts=(pattern,))


def decimal(number: float, span: Span) -> Value:
    """Returns a decimal that was written at `span`."""
    if math.isinf(number):
        raise span.error("this number is too large", "write 'inf' for infinity")
    fix = f"write {number:.20g}" if number.is_integer() else _WHERE_DECIMALS_GO
    return values.decimal(number, PendingError(span, f"expected an integer, but got {span.brief}", fix))


def hideable_word(name: str, span: Span) -> Value | None:
    """Returns the value of `b`, `inf`, `qk` or `mixer`, which a file's own names may hide; else None."""
    match name:
        case "b":
            return Value(INTEGER, ir.ROW)
        case "inf":
            return values.decimal(math.inf, PendingError(span, "'inf' is no integer", _WHERE_DECIMALS_GO))
        case "qk":
            why = PendingError(span, "'qk' has no value here", "only 'with score = ...' can use it")
            return Value(INTEGER, ir.PRODUCT, real=why)
        case "mixer":
            return _mixer(span)
    return None


def _where(span: Span, condition: Argument) -> Value:
    return values.as_pattern(checks.condition(*condition))


def _ahead(span: Span, pattern: Argument) -> Value:
    term = checks.inner_pattern(*pattern)
    return replace(values.above(PATTERN, ir.Ahead(term.node), term), ahead=span)


def _links(
    span: Span,
    table: Argument,
    block: Argument | None = None,
    query_block: Argument | None = None,
    by_slot: Argument | None = None,
) -> Value:
    name = checks.exactly(INPUT, *table).node
    block_size = _size("block", block, least=1, default=1)
    is_by_slot = checks.condition(*by_slot).constant if by_slot else False
    if by_slot and is_by_slot is None:
        raise by_slot.span.error("'by_slot' must be true or false")
    queries_a_row = values.integer(1) if is_by_slot else block_size
    if query_block:
        queries_a_row = _size("query_block", query_block, least=1)
        if is_by_slot and queries_a_row.constant != 1:
            fix = "remove 'query_block'"
            raise query_block.span.error("with 'by_slot' each query has a row of its own", fix)
    node = ir.Links(name, block_size.node, queries_a_row.node, bool(is_by_slot))
    return values.above(PATTERN, node, block_size, queries_a_row)


def _top(span: Span, k: Argument, block: Argument | None = None) -> Value:
    count = _size("k", k, least=0)
    size = _size("block", block, least=1, default=1)
    for node in (*ir.walk(count.node), *ir.walk(size.node)):
        if node in (ir.LENGTH, ir.ROW) or isinstance(node, ir.Element):
            fix = "they may use h and layer"
            raise span.error("the arguments of 'top' cannot depend on n, b or an input", fix)
    node = ir.Top(top_text(count.node, size.node), size.node, ir.Const(1), True, count.node)
    return values.above(PATTERN, node, count, size, values.integer(1))


def _random(
    span: Span,
    r: Argument,
    block: Argument | None = None,
    seed: Argument | None = None,
    first_head: Argument | None = None,
) -> Value:
    first = _size("first_head", first_head, least=0).constant
    if first is None:
        raise span.error("the argument 'first_head' of 'random' must be a constant")
    count = _size("r", r, least=0)
    size = _size("block", block, least=1, default=1)
    seed_value = _size("seed", seed, least=ir.INT64_MIN)
    node = ir.Random(count.node, size.node, seed_value.node, first)
    return values.above(PATTERN, node, count, size, seed_value)


def _size(name: str, argument: Argument | None, least: int, default: int = 0) -> Value:
    """Returns an argument of `links`, `random` or `top`, which is one number for a whole head."""
    if argument is None:
        return values.integer(default)
    value = checks.integer(*argument)
    value.require_integers()
    if value.size > limits.PATTERN_SIZE:
        raise argument.span.error(limits.TOO_LARGE)
    if ir.axes(value.node):
        raise argument.span.error(f"'{name}' cannot depend on i or j", "it may use h, n and layer")
    if value.constant is not None and value.constant < least:
        raise argument.span.error(f"'{name}' must be at least {least}, but is {value.constant}")
    return value


def _mixer(call: Span, /, **arguments: Argument) -> Value:
    """Returns `mixer(…)`: what stands in a layer in the place of attention, or beside it."""
    sizes = {
        key: checks.constant(*argument, f"'{key}'", least=1 if key == "span" else 0)
        for key, argument in arguments.items()
    }
    return Value(MIXER, Mixer(**sizes))


def _abs(span: Span, value: Argument) -> Value:
    return values.absolute(checks.integer(*value), span)


def _extreme(op: str, span: Span, *arguments: Argument) -> Value:
    """Returns the `min` or the `max` of two or more arguments."""
    operands = (checks.integer(*argument) for argument in arguments)
    return reduce(lambda left, right: values.arithmetic(op, left, right, span), operands)


def _function(name: Any, span: Span, value: Argument) -> Value:
    operand = checks.integer(*value)
    why = PendingError(span, f"'{name}' does not give an integer", _WHERE_DECIMALS_GO)
    return values.real_operation(ir.Function(name, operand.node), FUNCTIONS[name], operand, why=why)


def _log2(span: Span, value: Argument) -> Value:
    operand = checks.integer(*value)
    why = PendingError(span, "'log2' does not give an integer", "write 'ilog2' for its floor")
    natural = ir.Function("log", operand.node)
    return values.real_operation(
        ir.Arith("*", natural, ir.Decimal(1 / math.log(2))), math.log2, operand, why=why
    )


def _ilog2(span: Span, value: Argument) -> Value:
    operand = checks.integer(*value)
    if operand.real:
        raise value.span.error("'ilog2' takes an integer", "write 'log2' for a real number")
    return values.arithmetic("ilog", operand, values.integer(2), span)


def _is_input(span: Span, value: Argument) -> Value:
    return values.boolean(value.value.kind is INPUT)


PRIMITIVES = {
    "where": Primitive(_where, ("condition",)),
    "ahead": Primitive(_ahead, ("pattern",)),
    "links": Primitive(_links, ("table",), ("block", "query_block", "by_slot")),
    "top": Primitive(_top, ("k",), ("block",)),
    "random": Primitive(_random, ("r",), ("block", "seed", "first_head")),
    "mixer": Primitive(_mixer, (), tuple(vars(Mixer()))),
    "abs": Primitive(_abs, ("value",)),
    "min": Primitive(partial(_extreme, "min"), None),
    "max": Primitive(partial(_extreme, "max"), None),
    "log2": Primitive(_log2, ("value",)),
    "ilog2": Primitive(_ilog2, ("value",)),
    "is_input": Primitive(_is_input, ("value",)),
    **{name: Primitive(partial(_function, name), ("value",)) for name in FUNCTIONS},
}
