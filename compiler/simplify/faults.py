"""Where evaluating a predicate or a score would raise, as predicates themselves.

A **fault** is a division by zero, an index out of range, an overflow or the like. It counts only on pairs
that reach it: `j > 0 and i % j == 0` never raises. So a fault's predicate is its **guards**, which say that
the step is evaluated, and its **trigger**, which says that the step fails. The planner plans that predicate
like any other, and raises if it holds a pair. Kernels then need no checks.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.simplify.bounds import Ranges, may_overflow, verdict

OUT_OF_RANGE = "an index out of range"
NO_LOGARITHM = "the logarithm of a number below 1"

Guards = tuple[ir.Condition, ...]

_ZERO = ir.Const(0)


class Fault(NamedTuple):
    """A step that raises on some pairs."""

    cause: str  # for the message, as in "division by zero"
    operation: ir.Expr  # the part that the message quotes
    where: ir.Condition


def possible_faults(node: ir.Node, known: Ranges, floating: Container[str] | None = None) -> Iterator[Fault]:
    """Yields the faults that the ranges `known` cannot rule out, in the order of evaluation.

    For a score, `floating` names the real inputs. For a predicate it is None.

    >>> from attnspec import parse
    >>> from attnspec.compiler.printer import expression_text
    >>> pattern = parse("where(j < 5 or i % (j - 7) == 0)")[0].pattern
    >>> known = dict.fromkeys([ir.QUERY, ir.KEY], (0.0, 99.0))
    >>> [(fault.cause, expression_text(fault.where)) for fault in possible_faults(pattern, known)]
    [('division by zero', 'not j < 5 and j - 7 == 0')]
    """
    for part, guards in guarded_nodes(node, floating):
        for fault in own_faults(part, floating, known):
            _, may_trigger = verdict(fault.where, known)
            if may_trigger:
                yield fault._replace(where=ir.And((*guards, fault.where)))


def guarded_nodes(
    node: ir.Node, floating: Container[str] | None = None, guards: Guards = ()
) -> Iterator[tuple[ir.Node, Guards]]:
    """Yields every node, children first, with conditions that hold wherever it is evaluated."""
    if floating is not None and not ir.has_reals(node, floating):
        floating = None  # which spares the nodes below that search
    match node:
        case ir.And(terms) | ir.Or(terms):
            reached = guards
            for term in terms:
                yield from guarded_nodes(term, floating, reached)
                # `and` goes on after a true term, and `or` after a false one.
                reached = (*reached, _may_be(isinstance(node, ir.And), term, floating))
        case ir.Select(test, then, otherwise):
            yield from guarded_nodes(test, floating, guards)
            yield from guarded_nodes(then, floating, (*guards, _may_be(True, test, floating)))
            yield from guarded_nodes(otherwise, floating, (*guards, _may_be(False, test, floating)))
        case _:
            for child in ir.children(node):
                yield from guarded_nodes(child, floating, guards)
    yield node, guards


def _may_be(value: bool, test: ir.Condition, floating: Container[str] | None) -> ir.Condition:
    """Returns where the test may have that value. Reals are unknown before a kernel runs, so they may."""
    if floating is None or not ir.has_reals(test, floating):
        return test if value else ir.Not(test)
    match test:
        case ir.Not(term):
            return _may_be(not value, term, floating)
        case ir.And(terms) | ir.Or(terms):
            join = ir.And if isinstance(test, ir.And) == value else ir.Or
            return join(tuple(_may_be(value, term, floating) for term in terms))
    return ir.TRUE


def own_faults(node: ir.Node, floating: Container[str] | None, known: Ranges | None) -> Iterator[Fault]:
    """Yields each way in which the node's own step can fail. Each `where` is the trigger alone.

    Overflows are left out if `known` is None. An index counts once `with_shapes` has made it `Checked`.
    """
    match node:
        case ir.Arith() | ir.Abs() if floating is not None and ir.has_reals(node, floating):
            return  # real arithmetic gives inf or NaN, and never raises
        case ir.Arith("//" | "%", _, divisor):
            yield Fault("division by zero", node, ir.Compare("==", divisor, _ZERO))
        case ir.Arith("**", _, exponent):
            yield Fault("a negative power", node, ir.Compare("<", exponent, _ZERO))
        case ir.Arith("ilog", operand):
            yield Fault(NO_LOGARITHM, node, ir.Compare("<=", operand, _ZERO))
        case ir.Element(name, indices):
            for axis, checked in enumerate(indices):
                if isinstance(checked, ir.Checked):
                    index = checked.index
                    cause = f"{OUT_OF_RANGE} (axis {axis} of input '{name}' has size {checked.size})"
                    yield Fault(cause, index, ir.Compare("<", index, _ZERO))
                    yield Fault(cause, index, ir.Compare(">=", index, ir.Const(checked.size)))
        case ir.Top(block=block, count=count) | ir.Random(count, block, _):
            yield Fault("a block size below 1", block, ir.Compare("<=", block, _ZERO))
            yield Fault("a negative number of links", count, ir.Compare("<", count, _ZERO))
        case ir.Links(_, block, query_block):
            for size in (block, query_block):
                yield Fault("a block size below 1", size, ir.Compare("<=", size, _ZERO))
    if known is not None and isinstance(node, ir.Arith | ir.Abs) and can_overflow(node, known):
        yield Fault("overflow of 64 bits", node, ir.Overflows(node))


def can_overflow(node: ir.Node, known: Ranges) -> bool:
    """Returns whether the node's own last step may leave 64 bits."""
    match node:
        case ir.Arith("%" | "min" | "max"):
            return False
        case ir.Arith("//", _, ir.Const(divisor)) if divisor > 0:
            return False
        case ir.Arith() | ir.Abs():
            return bool(may_overflow(node, known))
    return False
