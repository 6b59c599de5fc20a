"""The functions that the language cannot define for itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import expression_text, top_text
from attnspec.compiler.layout import Mixer
from attnspec.dsl import checks, limits, values
from attnspec.dsl.syntax import Span
from attnspec.dsl.values import INPUT, INTEGER, MIXER, PATTERN, PendingError, Value

_SLOTS = {ir.QUERY: ir.Slot("i"), ir.KEY: ir.Slot("j")}


def read(name: str, indices: Sequence[Value], span: Span) -> Value:
    if len(indices) > limits.INPUT_AXES:
        raise span.error(f"input '{name}' has more indices than the limit of {limits.INPUT_AXES}")
    for index in indices:
        if index.real:
            fix = "write '//' to divide, or look the index up in an input of integers"
            raise index.real.span.error(f"an index of input '{name}' must be an integer", fix)
    if len(indices) > 1 or indices[0].node not in (
        ir.QUERY,
        ir.KEY,
    ):  # else it is `x[i]`, however it is written
        indices = [values.arithmetic("+", x, values.integer(0), span) if x.is_chosen else x for x in indices]
    nodes = [index.node for index in indices]
    match [_SLOTS.get(node, node) if isinstance(node, ir.Var) else node for node in nodes]:
        case [ir.Slot(axis)] | [ir.Var("b"), ir.Slot(axis)]:
            return Value(INTEGER, ir.Lookup(name, axis))
        case bare:
            fault = next((index.fault for index in indices if index.fault), None)
            return values.above(INTEGER, ir.Element(name, tuple(bare)), *indices, fault=fault)


class Uses:
    """An input is a table of links, or else has one number of axes, throughout a file."""

    def __init__(self) -> None:
        self._first: dict[str, ir.Node] = {}

    def add(self, whole: ir.Node, span: Span) -> None:
        for node in ir.walk(whole):
            if not isinstance(node, ir.Links | ir.Lookup | ir.Element):
                continue
            name = node.table if isinstance(node, ir.Links) else node.name
            first = self._first.setdefault(name, node)
            if isinstance(first, ir.Links) != isinstance(node, ir.Links):
                message = f"input '{name}' is used both as a table of links and per token or by index"
                raise span.error(message, "declare two inputs")
            if _axes(first) != _axes(node):
                found = " and ".join(f"{_axes(each)} in '{expression_text(each)}'" for each in (first, node))
                fix = f"give it one index for each axis; '{name}[i]' is short for '{name}[b, i]'"
                raise span.error(f"input '{name}' has different numbers of axes: {found}", fix)


def _axes(node: ir.Node) -> int:
    return len(node.indices) if isinstance(node, ir.Element) else 2


PARAMETERS = tuple(field.name for field in fields(Mixer))


def mixer(**arguments: tuple[Value, Span]) -> Value:
    sizes = {}
    for key, (argument, place) in arguments.items():
        value, least = checks.integer(argument, place), int(key == "span")
        value.raise_fault()
        value.require_integers()
        if value.constant is None:
            raise place.error(f"'{key}' must be a constant", "it cannot use i, j, h, n or an input")
        if value.constant < least:
            raise place.error(f"'{key}' must be at least {least}, but is {value.constant}")
        sizes[key] = value.constant
    return Value(MIXER, Mixer(**sizes))


def beside(terms: Sequence[Value], mixers: Sequence[Value], span: Span) -> Value:
    """`PATTERN | mixer`. The pattern is the value's only part."""
    if len(mixers) > 1:
        raise span.error("a layer has at most one mixer", "add up their states in one")
    pattern = terms[0] if len(terms) == 1 else values.as_pattern(values.connect(ir.Or, terms))
    pattern.raise_fault()
    return Value(MIXER, mixers[0].node, pattern.size, pattern.depth, parts=(pattern,))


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


class Argument(NamedTuple):
    value: Value
    span: Span


class Primitive(NamedTuple):
    """`build(span, *required, **optional)`. Where `required` is None, it takes two or more."""

    build: Callable[..., Value]
    required: tuple[str, ...] | None
    optional: tuple[str, ...] = ()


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
    columns = _size("block", block, least=1) if block else values.integer(1)
    has_slots = checks.condition(*by_slot).constant if by_slot else False
    if by_slot and has_slots is None:
        raise by_slot.span.error("'by_slot' must be true or false")
    rows = values.integer(1) if has_slots else columns
    rows = _size("query_block", query_block, least=1) if query_block else rows
    if query_block and has_slots and rows.constant != 1:
        raise query_block.span.error("with 'by_slot' each query has a row of its own", "remove 'query_block'")
    return values.above(PATTERN, ir.Links(name, columns.node, rows.node, bool(has_slots)), columns, rows)


def _top(span: Span, k: Argument, block: Argument | None = None) -> Value:
    count, size = _size("k", k, least=0), _size("block", block, least=1) if block else values.integer(1)
    for node in (*ir.walk(count.node), *ir.walk(size.node)):
        if node in (ir.LENGTH, ir.ROW) or isinstance(node, ir.Element):
            raise span.error(
                "the arguments of 'top' cannot depend on n, b or an input", "they may use h and layer"
            )
    node = ir.Top(top_text(count.node, size.node), size.node, ir.Const(1), True, count.node)
    return values.above(PATTERN, node, count, size, values.integer(1))


def _random(
    span: Span,
    r: Argument,
    block: Argument | None = None,
    seed: Argument | None = None,
    first_head: Argument | None = None,
) -> Value:
    first = _size("first_head", first_head, least=0).node if first_head else ir.Const(0)
    if not isinstance(first, ir.Const):
        raise span.error("the argument 'first_head' of 'random' must be a constant")
    sizes = (
        _size("r", r, least=0),
        _size("block", block, least=1) if block else values.integer(1),
        _size("seed", seed, least=ir.INT64_MIN) if seed else values.integer(0),
    )
    count, size, seed_value = (each.node for each in sizes)
    return values.above(PATTERN, ir.Random(count, size, seed_value, first.value), *sizes)


def _size(name: str, argument: Argument, least: int) -> Value:
    """An argument of `links`, `random` or `top`, which is one number for a whole head."""
    value = checks.integer(*argument)
    value.require_integers()
    if value.size > limits.PATTERN_SIZE:
        raise argument.span.error(limits.TOO_LARGE)
    if ir.axes(value.node):
        raise argument.span.error(f"'{name}' cannot depend on i or j", "it may use h, n and layer")
    if value.constant is not None and value.constant < least:
        raise argument.span.error(f"'{name}' must be at least {least}, but is {value.constant}")
    return value


def _abs(span: Span, value: Argument) -> Value:
    return values.absolute(checks.integer(*value), span)


def _extreme(op: str, span: Span, *arguments: Argument) -> Value:
    operands = (checks.integer(*argument) for argument in arguments)
    return reduce(lambda left, right: values.arithmetic(op, left, right, span), operands)


def _function(name: str, span: Span, value: Argument) -> Value:
    return function(name, checks.integer(*value), span)


def _is_input(span: Span, value: Argument) -> Value:
    return values.boolean(value.value.kind is INPUT)


PRIMITIVES = {
    "where": Primitive(_where, ("condition",)),
    "ahead": Primitive(_ahead, ("pattern",)),
    "links": Primitive(_links, ("table",), ("block", "query_block", "by_slot")),
    "top": Primitive(_top, ("k",), ("block",)),
    "random": Primitive(_random, ("r",), ("block", "seed", "first_head")),
    "abs": Primitive(_abs, ("value",)),
    "min": Primitive(partial(_extreme, "min"), None),
    "max": Primitive(partial(_extreme, "max"), None),
    "is_input": Primitive(_is_input, ("value",)),
    **{name: Primitive(partial(_function, name), ("value",)) for name in FUNCTIONS},
}
