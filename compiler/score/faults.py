"""Where a score would raise: at an index out of range, or in its integer arithmetic."""

from __future__ import annotations

from collections.abc import Container, Iterator

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.score.expression import has_reals
from attnspec.compiler.simplify.bounds import Ranges
from attnspec.compiler.simplify.faults import Fault, possible_faults


def refuse_floating_indices(score: ir.Expr, floating: Container[str]) -> None:
    for node in ir.walk(score):
        for index in node.indices if isinstance(node, ir.Element) else ():
            reads = (part.name for part in ir.walk(index) if isinstance(part, ir.Lookup | ir.Element))
            if name := next((name for name in reads if name in floating), None):
                raise ValueError(
                    f"input '{name}' is floating point; expected integers, since index "
                    f"`{expression_text(index)}` of `{expression_text(node)}` reads it"
                )


def score_faults(
    node: ir.Node, floating: Container[str], known: Ranges, reached: tuple[ir.Condition, ...] = ()
) -> Iterator[Fault]:
    """As `possible_faults`. Real numbers are not known before the kernel runs, so they guard nothing."""
    match node:
        case _ if isinstance(node, ir.Element) or not has_reals(node, floating):
            yield from possible_faults(node, known, reached)
        case ir.And(terms) | ir.Or(terms):
            for term in terms:
                yield from score_faults(term, floating, known, reached)
                reached = (*reached, _may_be(isinstance(node, ir.And), term, floating))
        case ir.Select(test, then, otherwise):
            yield from score_faults(test, floating, known, reached)
            for value, branch in (True, then), (False, otherwise):
                yield from score_faults(branch, floating, known, (*reached, _may_be(value, test, floating)))
        case _:
            for child in ir.children(node):
                yield from score_faults(child, floating, known, reached)


def _may_be(value: bool, test: ir.Condition, floating: Container[str]) -> ir.Condition:
    """Where the test has that value for some real numbers."""
    match test:
        case _ if not has_reals(test, floating):
            return test if value else ir.Not(test)
        case ir.Not(term):
            return _may_be(not value, term, floating)
        case ir.And(terms) | ir.Or(terms):
            join = ir.And if isinstance(test, ir.And) == value else ir.Or
            return join(tuple(_may_be(value, term, floating) for term in terms))
    return ir.TRUE
