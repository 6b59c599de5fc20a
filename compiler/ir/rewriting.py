"""Changes to a predicate or a score that must still print as what it means.

Some nodes remember how they were written, such as `local(2 + h)`. A layer travels as text into the torch
op and into pickles, so such a node has to forget that text when anything inside it changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import top_text


def as_evaluated(score: Any) -> Any:
    return _biases_first(_with_real_powers(score))


def _with_real_powers(node: Any) -> Any:
    """`2 ** -h` is a decimal, as in Python. In a test, an index, `//` and `%` a power stays an integer."""
    match node:
        case ir.Condition() | ir.Element() | ir.Arith("//" | "%"):
            return node
        case ir.Arith("**", base, exponent) if not (isinstance(exponent, ir.Const) and exponent.value >= 0):
            return ir.Arith(
                "**", ir.Arith("*", ir.Decimal(1.0), _with_real_powers(base)), _with_real_powers(exponent)
            )
    return ir.map_children(node, _with_real_powers)


def _biases_first(node: Any) -> Any:
    """qk + a - b -> qk + (a - b), as does a + qk - b: large biases cancel before they round `qk` away."""
    match node := ir.map_children(node, _biases_first):
        case ir.Arith("+" | "-" as second, ir.Arith("+" | "-" as first, score, a), b):
            if first == "+" and ir.PRODUCT in ir.walk(a):
                score, a = a, score
            if [ir.PRODUCT in ir.walk(each) for each in (score, a, b)] == [True, False, False]:
                return ir.Arith(first, score, ir.Arith("+" if first == second else "-", a, b))
    return node


class LinkTerm(NamedTuple):
    links: ir.Links | ir.Random
    within: ir.Condition  # ranges only


class Split(NamedTuple):
    """A predicate as `fixed | links & within | …`."""

    fixed: ir.Condition
    terms: tuple[LinkTerm, ...]


def split_links(node: ir.Condition) -> Split:
    """Links stay in `fixed` if they stand under `~`, or under `&` with anything but ranges."""
    if isinstance(node, ir.Links | ir.Random):
        return Split(ir.FALSE, (LinkTerm(node, ir.TRUE),))
    if isinstance(node, ir.Or):
        parts = [split_links(term) for term in node.terms]
        if terms := tuple(dict.fromkeys(term for part in parts for term in part.terms)):
            return Split(ir.any_of(*(part.fixed for part in parts)), terms)
    if isinstance(node, ir.And):
        ranges, others = ([x for x in node.terms if _is_range(x) == kind] for kind in (True, False))
        if len(others) == 1 and (inner := split_links(others[0])).terms:
            terms = tuple(LinkTerm(links, ir.all_of(*ranges, within)) for links, within in inner.terms)
            return Split(ir.all_of(*ranges, inner.fixed), terms)
    return Split(node, ())


def _is_range(node: ir.Node) -> bool:
    """Whether the query and the key meet only in comparisons of sums, whose plan is linear in the length."""
    if len(ir.axes(node)) < 2:
        return True
    match node:
        case ir.Links() | ir.Random() | ir.Element() | ir.Arith("%" | "**"):
            return False
        case ir.Arith("*", left, right) if ir.axes(left) and ir.axes(right):
            return False
        case ir.Arith("//", _, divisor) if ir.axes(divisor):
            return False
    return all(map(_is_range, ir.children(node)))


def rewrite(node: Any, replacement: Callable[[ir.Node], ir.Node | None]) -> Any:
    """Returns the tree with `replacement(part)` for each outermost part for which that is not None."""
    if (new := replacement(node)) is not None:
        return new
    changed = ir.map_children(node, lambda child: rewrite(child, replacement))
    if changed == node:
        return node
    match changed:
        case ir.Named(body=body):
            return body
        case ir.Select():
            return replace(changed, text="")
        case ir.Top(count=count, block=block):
            return replace(changed, table=top_text(count, block))
    return changed
