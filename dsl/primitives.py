"""The functions that the language cannot define for itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import top_text
from attnspec.dsl import kinds, limits, scores, values
from attnspec.dsl.source import Span
from attnspec.dsl.values import INPUT, PATTERN, Value


class Argument(NamedTuple):
    value: Value
    span: Span


class Primitive(NamedTuple):
    """`build(span, *required, **optional)`. Where `required` is None, it takes two or more."""

    build: Callable[..., Value]
    required: tuple[str, ...] | None
    optional: tuple[str, ...] = ()


def _where(span: Span, condition: Argument) -> Value:
    return values.as_pattern(kinds.condition(*condition))


def _ahead(span: Span, pattern: Argument) -> Value:
    term = kinds.inner_pattern(*pattern)
    return replace(values.above(PATTERN, ir.Ahead(term.node), term), ahead=span)


def _links(
    span: Span,
    table: Argument,
    block: Argument | None = None,
    query_block: Argument | None = None,
    by_slot: Argument | None = None,
) -> Value:
    name = kinds.exactly(INPUT, *table).node
    columns = _size("block", block, least=1) if block else values.integer(1)
    has_slots = kinds.condition(*by_slot).constant if by_slot else False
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
    value = kinds.integer(*argument)
    value.require_integers()
    if value.size > limits.PATTERN_SIZE:
        raise argument.span.error(limits.TOO_LARGE)
    if ir.axes(value.node):
        raise argument.span.error(f"'{name}' cannot depend on i or j", "it may use h, n and layer")
    if value.constant is not None and value.constant < least:
        raise argument.span.error(f"'{name}' must be at least {least}, but is {value.constant}")
    return value


def _abs(span: Span, value: Argument) -> Value:
    return values.absolute(kinds.integer(*value), span)


def _extreme(op: str, span: Span, *arguments: Argument) -> Value:
    operands = (kinds.integer(*argument) for argument in arguments)
    return reduce(lambda left, right: values.arithmetic(op, left, right, span), operands)


def _function(name: str, span: Span, value: Argument) -> Value:
    return scores.function(name, kinds.integer(*value), span)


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
    **{name: Primitive(partial(_function, name), ("value",)) for name in scores.FUNCTIONS},
}
