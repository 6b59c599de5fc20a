"""What a kernel needs to find a new query's keys in a cache by itself: ranges, conditions and links.

It depends on no token, so a decoding step has nothing to plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, OWN_SLOT
from attnspec.compiler.ir.random_links import MAX_LINKS, seed_from_head
from attnspec.compiler.ir.rewriting import split_links
from attnspec.compiler.layout import Layer
from attnspec.compiler.score import Table, ranges_with_tables
from attnspec.compiler.score.lowering import Lowering
from attnspec.compiler.score.program import Program
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.compiler.simplify.forms import Extents, with_shapes
from attnspec.compiler.simplify.normalize import Sum, normalize

MAX_RANGES = 4
_LARGEST_FACTOR = 2**30  # so that no bound leaves 64 bits
_FAR = 2**20  # of two bounds that cannot be compared, the one that is tighter at this position is kept


class Bound(NamedTuple):
    """`(i + shift) // divisor * factor + offset`, where `//` floors."""

    shift: int
    divisor: int
    factor: int
    offset: int

    def at(self, position: int) -> int:
        return (position + self.shift) // self.divisor * self.factor + self.offset


FIRST, BEYOND, PAST_QUERY = Bound(0, 1, 0, 0), Bound(0, 1, 0, 2**40), Bound(0, 1, 1, 1)


class Cover(NamedTuple):
    """Each range is from its first bound up to, and without, its second. They may overlap or be empty."""

    ranges: tuple[tuple[Bound, Bound], ...]
    is_exact: bool  # it holds no other keys


EVERYTHING, UNKNOWN = (Cover(((FIRST, BEYOND),), is_exact) for is_exact in (True, False))


def cover(node: ir.Condition, is_cut: bool, holds: bool = True) -> Cover:
    """Of the pairs on which a normal form `holds`. With `is_cut`, only those with `j <= i` count."""
    match node:
        case ir.Truth(value):
            return EVERYTHING if value == holds else Cover((), True)
        case ir.Not(term):
            return cover(term, is_cut, not holds)
        case ir.And(terms) | ir.Or(terms):
            first, *others = (cover(term, is_cut, holds) for term in terms)
            for other in others:
                first = (_both if isinstance(node, ir.And) == holds else _either)(first, other)
            return first
        case ir.Compare("<" | "<=" | "==" as op, left, right):
            start, end = _first_key(left, right, 0), _first_key(left, right, 1)
            if start is None or end is None:
                return UNKNOWN
            lo, hi = (start, end) if op == "==" else (FIRST, start if op == "<" else end)
            ranges = [(lo, hi)] if holds else [(FIRST, lo)] * (op == "==") + [(hi, BEYOND)]
            if is_cut:
                ranges = [(lo, BEYOND if hi == PAST_QUERY else hi) for lo, hi in ranges if lo != PAST_QUERY]
            return Cover(tuple(ranges), True)
    return UNKNOWN


def _first_key(key_side: ir.Expr, query_side: ir.Expr, more: int) -> Bound | None:
    """The least `j` whose side is at least the query's plus `more`."""
    key, query = _formula(key_side, ir.KEY), _formula(query_side, ir.QUERY)
    if key is None or query is None or key.factor != 1:
        return None
    offset = (query.offset + more - key.offset) * key.divisor - key.shift
    bound = Bound(query.shift, query.divisor, query.factor * key.divisor, offset)
    return bound if max(map(abs, bound[:3])) < _LARGEST_FACTOR and abs(offset) < 2**60 else None


def _formula(node: ir.Expr, position: ir.Var) -> Bound | None:
    total = Sum.of(node)
    match [*total.terms.items()]:
        case []:
            return Bound(0, 1, 0, total.constant)
        case [(term, factor)] if term == position:
            return Bound(0, 1, factor, total.constant)
        case [(ir.Arith("//", dividend, ir.Const(divisor)), factor)] if divisor > 0:
            inner = Sum.of(dividend)
            return (
                Bound(inner.constant, divisor, factor, total.constant)
                if inner.terms == {position: 1}
                else None
            )
    return None


def _either(a: Cover, b: Cover) -> Cover:
    ranges = tuple(dict.fromkeys(a.ranges + b.ranges))
    if EVERYTHING in (a, b):
        return EVERYTHING
    return Cover(ranges, a.is_exact and b.is_exact) if len(ranges) <= MAX_RANGES else UNKNOWN


def _both(a: Cover, b: Cover) -> Cover:
    if len(a.ranges) * len(b.ranges) > MAX_RANGES:
        return Cover(a.ranges, False)
    ranges, is_exact = [], a.is_exact and b.is_exact
    for one in a.ranges:
        for other in b.ranges:
            lows, highs = {one[0], other[0]} - {FIRST}, {one[1], other[1]} - {BEYOND}
            is_exact &= all(len({bound[:3] for bound in side}) < 2 for side in (lows, highs))
            ranges.append((max(lows, key=_far, default=FIRST), min(highs, key=_far, default=BEYOND)))
    return Cover(tuple(ranges), is_exact or not ranges)


def _far(bound: Bound) -> tuple[int, Bound]:
    return bound.at(_FAR), bound


_SLOT_IN_CALL = ir.Lookup(OWN_SLOT, "i")


class Linked(NamedTuple):
    """A term of links on some heads."""

    term: int
    condition: int | None  # what a linked key must also meet
    block: int
    query_block: int
    links: int  # to draw, or fewer if there are fewer blocks; 0 for a table
    seed: int


class Group(NamedTuple):
    """Heads that see the same keys: those in a range that meet the condition, and those that are linked."""

    heads: tuple[int, ...]
    table: int  # of the cache
    ranges: tuple[tuple[Bound, Bound], ...]
    condition: int | None  # a place in `StepPlan.conditions`; None if all the keys in a range are seen
    linked: tuple[Linked, ...] = ()


@dataclass(frozen=True, eq=False)
class StepPlan:
    """A query sees keys of its own document only, and unless it `looks_ahead`, none past itself."""

    groups: tuple[Group, ...]  # each head is in one
    # If one of these has a pair, on its first head, then the call may have to raise, and the host must look.
    checks: tuple[Group, ...]
    conditions: tuple[Program, ...]  # the `score` of each is 0 where it does not hold. They may read `h`
    terms: tuple[ir.Links | ir.Random, ...]
    looks_ahead: bool


class Heads(NamedTuple):
    tables: tuple[int, ...]  # the cache's table for each query head
    ahead_table: int  # the one with the queries that may still look ahead
    sharing: tuple[int, ...]  # for each term of links, how many heads in a row have the same


@lru_cache(maxsize=1024)
def plan_step(
    layer: Layer,
    heads: Heads,
    batch_size: int,
    tables: tuple[Table, ...],
    extents: Extents,
    inputs: tuple[str, ...],
    score_faults: tuple[ir.Condition, ...],
) -> StepPlan | None:
    """None if only the planner can follow the layer. `inputs` are those that the cache has for each token."""
    known = ranges_with_tables(extents, tables, batch_size, len(heads.tables))
    shapes, is_cut = {x.name: x.shape for x in tables}, not layer.looks_ahead
    predicate = with_shapes(layer.predicate, shapes, len(heads.tables), _SLOT_IN_CALL)
    fixed, terms = split_links(predicate)
    faults = [fault.where for fault in possible_faults(predicate, known)]
    faults += [ir.And((predicate, where)) for where in score_faults]
    faulty, late = ir.any_of(*(_with_any_links(x, True) for x in faults)), _late_keys(layer)
    conditions = [fixed, faulty, late, *(term.within for term in terms)]
    unknowable = ir.Links | ir.Random | ir.Overflows
    if any(isinstance(x, unknowable) for each in conditions for x in ir.walk(each)):
        return None
    if any(isinstance(x, ir.Element) for x in ir.walk(late)) or not all(_is_fixed(x.links) for x in terms):
        return None

    used: dict[ir.Condition, int] = {}
    forms: dict[ir.Condition, ir.Condition] = {}

    def on_head(condition: ir.Condition, head: int) -> ir.Condition:
        own = ir.substitute(condition, ir.HEAD, ir.Const(head))
        return forms[own] if own in forms else forms.setdefault(own, normalize(own, known))

    def group_of(condition: ir.Condition, head: int, table: int) -> Group:
        ranges, is_exact = cover(on_head(condition, head), is_cut)
        return Group((), table, ranges, None if is_exact else used.setdefault(condition, len(used)))

    groups: dict[Any, Group] = {}
    checks: dict[Any, Group] = {}
    for head, table in enumerate(heads.tables):
        linked, alike = [], [on_head(fixed, head)]
        for number, (links, within) in enumerate(terms):
            if (around := cover(on_head(within, head), is_cut)).ranges:
                sizes = _sizes(links, layer.number, head)
                if sizes[2] > MAX_LINKS:
                    return None
                condition = None if around == EVERYTHING else used.setdefault(within, len(used))
                linked.append(Linked(number, condition, *sizes))
                alike += [on_head(within, head), ir.Const(head // heads.sharing[number])]  # type: ignore[list-item]
        group = group_of(fixed, head, table)._replace(linked=tuple(linked))
        group = groups.get(key := (group, *alike), group)
        groups[key] = group._replace(heads=(*group.heads, head))
        for unwanted, among in (faulty, table), (late, heads.ahead_table):
            if (check := group_of(unwanted, head, among)).ranges:
                checks.setdefault((among, on_head(unwanted, head)), check._replace(heads=(head,)))
    programs = tuple(_program(normalize(condition, known), known, inputs) for condition in used)
    return StepPlan(
        (*groups.values(),), (*checks.values(),), programs, (*(x.links for x in terms),), not is_cut
    )


def _program(condition: ir.Condition, known: Any, inputs: Sequence[str]) -> Program:
    lowering = Lowering((), known, inputs)
    return lowering.program(lowering.real(ir.Select(condition, ir.Const(1), ir.Const(0))))


def _is_fixed(links: ir.Links | ir.Random) -> bool:
    """Whether the head alone settles its arguments."""
    return not any(x == ir.ROW or isinstance(x, ir.Element) for x in ir.walk(links))


def _sizes(links: ir.Links | ir.Random, layer: int, head: int) -> tuple[int, int, int, int]:
    """Those of `Linked`. One out of range is a fault, which a check finds."""

    def value(node: ir.Expr) -> int:
        return constant(ir.substitute(node, ir.HEAD, ir.Const(head)))

    rows_of = links.query_block if isinstance(links, ir.Links) else links.block
    block, query_block = (min(max(value(x), 1), MAX_TOKENS) for x in (links.block, rows_of))
    if isinstance(links, ir.Links):
        return block, query_block, 0, 0
    seed = seed_from_head(np.array([value(links.seed)]), layer, links.first_head)
    return block, query_block, max(value(links.count), 0), int(seed[0])


def _with_any_links(node: ir.Condition, value: bool) -> ir.Condition:
    """Has that value wherever the node has it with some links."""
    match node:
        case ir.Links() | ir.Random():
            return ir.Truth(value)
        case ir.Not(term):
            return ir.Not(_with_any_links(term, not value))
        case ir.And(terms) | ir.Or(terms):
            return type(node)(tuple(_with_any_links(term, value) for term in terms))
    return node


def _late_keys(layer: Layer) -> ir.Condition:
    """Where a token `j` of an earlier call would have seen the new token `i`, through `ahead`."""

    def swapped(node: Any) -> Any:
        match node:
            case ir.Var("i" | "j" as axis):
                return ir.KEY if axis == "i" else ir.QUERY
            case ir.Lookup(name, axis):
                return ir.Lookup(name, "j" if axis == "i" else "i")
        return ir.map_children(node, swapped)

    if not layer.looks_ahead:
        return ir.FALSE
    is_earlier = ir.Compare("<", ir.Slot("j"), ir.Arith("-", ir.Slot("i"), _SLOT_IN_CALL))
    return ir.And((is_earlier, swapped(layer.ahead_only.predicate)))
