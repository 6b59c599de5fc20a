"""Rewrites of a tree that are part of the language's meaning, so that the reference may share them.

`rewrite` changes parts of a tree and keeps it printable. `as_evaluated` says how a score is computed.
`split_links` says which links are followed at run time. Rewrites for speed are in `compiler/simplify`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.printer import top_text


def rewrite(node: Any, replacement: Callable[[ir.Node], ir.Node | None]) -> Any:
    """Returns the tree with `replacement(part)` for each outermost part for which that is not None.

    Some nodes remember how they were written, such as `local(2 + h)`. A layer travels as text into the torch
    op and into pickles, so such a node forgets that text when anything inside it changes.
    """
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


def as_evaluated(score: Any) -> ir.Expr:
    """Returns a score as every backend computes it, which differs in two ways from how it is written."""
    return _biases_first(_with_real_powers(score))


def _with_real_powers(node: ir.Expr) -> ir.Expr:
    """Makes `2 ** -h` a float, as in Python. In a condition, an index, `//` or `%`, it stays an integer."""
    match node:
        case ir.Condition() | ir.Element() | ir.Arith("//" | "%"):
            return node
        case ir.Arith("**", base, exponent) if not (isinstance(exponent, ir.Const) and exponent.value >= 0):
            real_base = ir.Arith("*", ir.Decimal(1.0), _with_real_powers(base))
            return ir.Arith("**", real_base, _with_real_powers(exponent))
    return ir.map_children(node, _with_real_powers)


def _biases_first(node: ir.Expr) -> ir.Expr:
    """Turns `qk + a - b` and `a + qk - b` into `qk + (a - b)`, or large biases would round `qk` away."""

    def has_qk(part: ir.Expr) -> bool:
        return ir.PRODUCT in ir.walk(part)

    node = ir.map_children(node, _biases_first)
    match node:
        case ir.Arith("+" | "-" as second, ir.Arith("+" | "-" as first, score, a), b):
            if first == "+" and has_qk(a):
                score, a = a, score
            if has_qk(score) and not has_qk(a) and not has_qk(b):
                return ir.Arith(first, score, ir.Arith("+" if first == second else "-", a, b))
    return node


class LinkTerm(NamedTuple):
    """The pairs that are linked, and that also meet a condition."""

    links: ir.AnyLinks
    within: ir.Condition  # ranges only, as `_is_range` defines them


class Split(NamedTuple):
    """A predicate as `fixed | links & within | …`. The fixed part is planned; the terms' links never are."""

    fixed: ir.Condition
    terms: tuple[LinkTerm, ...]


def split_links(node: ir.Condition) -> Split:
    """Takes out of a predicate the links that kernels can follow at run time.

    Links stay in the fixed part if they stand under `~`, or under `&` with anything but ranges.

    >>> from attnspec import parse
    >>> from attnspec.compiler.printer import pattern_text
    >>> fixed, (term,) = split_links(parse("input t; local(4) | links(t) & ~sinks(2)")[0].pattern)
    >>> [pattern_text(part) for part in (fixed, term.links, term.within)]
    ['local(4)', 'links(t)', '~sinks(2)']
    """
    if isinstance(node, ir.AnyLinks):
        return Split(ir.FALSE, (LinkTerm(node, ir.TRUE),))
    if isinstance(node, ir.Or):
        parts = [split_links(term) for term in node.terms]
        terms = tuple(dict.fromkeys(term for part in parts for term in part.terms))
        if terms:
            return Split(ir.any_of(*(part.fixed for part in parts)), terms)
    if isinstance(node, ir.And):
        ranges = [term for term in node.terms if _is_range(term)]
        others = [term for term in node.terms if not _is_range(term)]
        if len(others) == 1 and (inner := split_links(others[0])).terms:
            terms = tuple(LinkTerm(links, ir.all_of(*ranges, within)) for links, within in inner.terms)
            return Split(ir.all_of(*ranges, inner.fixed), terms)
    return Split(node, ())


def _is_range(node: ir.Node) -> bool:
    """Returns whether query and key meet only in comparisons of sums, whose plan is linear in the length."""
    if not ir.is_mixed(node):
        return True
    match node:
        case ir.Links() | ir.Random() | ir.Element() | ir.Arith("%" | "**"):
            return False
        case ir.Arith("*", left, right) if ir.axes(left) and ir.axes(right):
            return False
        case ir.Arith("//", _, divisor) if ir.axes(divisor):
            return False
    return all(map(_is_range, ir.children(node)))


def with_any_links(node: ir.Condition, value: bool) -> ir.Condition:
    """Returns the condition with each link set to the truth value that pushes the whole towards `value`."""
    match node:
        case ir.Links() | ir.Random():
            return ir.Truth(value)
        case ir.Not(term):
            return ir.Not(with_any_links(term, not value))
        case ir.And() | ir.Or() | ir.Named():
            return ir.map_children(node, lambda term: with_any_links(term, value))
    return node
