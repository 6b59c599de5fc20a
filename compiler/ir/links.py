"""Which of a predicate's links are followed at run time, and so are never planned."""

from __future__ import annotations

from typing import NamedTuple

from attnspec.compiler import ir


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
