"""Where evaluating a predicate would raise, as predicates themselves, so that the planner can find out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.simplify.bounds import Ranges, may_overflow, verdict

OUT_OF_RANGE = "an index out of range"


class Fault(NamedTuple):
    cause: str
    operation: ir.Expr
    where: ir.Condition


def possible_faults(node: ir.Node, known: Ranges, reached: tuple[ir.Condition, ...] = ()) -> Iterator[Fault]:
    """The faults that `known` cannot rule out, in the order of evaluation, short circuits respected."""
    match node:
        case ir.And(terms) | ir.Or(terms):
            for term in terms:
                yield from possible_faults(term, known, reached)
                reached = (*reached, term if isinstance(node, ir.And) else ir.Not(term))
            return
        case ir.Select(test, then, otherwise):
            yield from possible_faults(test, known, reached)
            yield from possible_faults(then, known, (*reached, test))
            yield from possible_faults(otherwise, known, (*reached, ir.Not(test)))
            return
    for child in ir.children(node):
        yield from possible_faults(child, known, reached)
    for cause, operation, trigger in _triggers(node, known):
        if verdict(trigger, known)[1]:
            yield Fault(cause, operation, ir.And((*reached, trigger)))


def _triggers(node: ir.Node, known: Ranges) -> Iterator[tuple[str, ir.Expr, ir.Condition]]:
    zero = ir.Const(0)
    match node:
        case ir.Arith("//" | "%", _, divisor):
            yield "division by zero", node, ir.Compare("==", divisor, zero)
        case ir.Arith("**", _, exponent):
            yield "a negative power", node, ir.Compare("<", exponent, zero)
        case ir.Element(name, indices):
            for axis, each in enumerate(indices):
                if isinstance(each, ir.Checked):
                    cause = f"{OUT_OF_RANGE} (axis {axis} of input '{name}' has size {each.size})"
                    yield cause, each.index, ir.Compare("<", each.index, zero)
                    yield cause, each.index, ir.Compare(">=", each.index, ir.Const(each.size))
        case ir.Top(block=block, count=count):
            yield "a block size below 1", block, ir.Compare("<=", block, zero)
            yield "a negative number of links", count, ir.Compare("<", count, zero)
        case ir.Links(_, block, query_block):
            for size in (block, query_block):
                yield "a block size below 1", size, ir.Compare("<=", size, zero)
        case ir.Random(count, block, _):
            yield "a block size below 1", block, ir.Compare("<=", block, zero)
            yield "a negative number of links", count, ir.Compare("<", count, zero)
    if can_overflow(node, known):
        assert isinstance(node, ir.Arith | ir.Abs)
        yield "overflow of 64 bits", node, ir.Overflows(node)


def can_overflow(node: ir.Node, known: Ranges) -> bool:
    """Whether the node's own last step may leave 64 bits."""
    match node:
        case ir.Arith("%" | "min" | "max"):
            return False
        case ir.Arith("//", _, ir.Const(divisor)) if divisor > 0:
            return False
        case ir.Arith() | ir.Abs():
            return bool(may_overflow(node, known))
    return False
