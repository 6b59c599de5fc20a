"""What a kernel needs to find a new query's keys in a KV cache by itself: ranges, conditions and links.

A plan (`compiler/plan`) lists tokens, so it would have to be made anew in every decoding step. A `StepPlan`
lists none. It covers the keys that a query sees by a few **ranges** of positions, as formulas of the query's
own position. If they hold other keys too, a **condition** tells them apart, which the kernel runs as it does
a score's program. A cache keeps its keys in **tables**, each for the KV heads that keep the same tokens.

`sinks(4) | local(100)` is two exact ranges. With `& strided(2)`, they would need a condition too:

>>> from attnspec import parse
>>> from attnspec.compiler.simplify.forms import head_forms
>>> (form,) = head_forms(parse("sinks(4) | local(100)")[0], heads=1)
>>> ranges, is_exact = cover(form, is_cut=True)
>>> sorted((lo.at(500), min(hi.at(500), 501)) for lo, hi in ranges), is_exact
([(0, 4), (401, 501)], True)
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT, Ints
from attnspec.compiler.batch.links import MAX_LINKS, seed_from_head
from attnspec.compiler.layout import Layer
from attnspec.compiler.program import Program
from attnspec.compiler.rewriting import split_links, with_any_links
from attnspec.compiler.score import Lowering, TableSpec, ranges_with_tables
from attnspec.compiler.simplify.bounds import Ranges
from attnspec.compiler.simplify.evaluate import block_on_head, constant_on_head
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.compiler.simplify.forms import Extents, head_forms, with_shapes
from attnspec.compiler.simplify.normalize import Sum, normalize

MAX_RANGES = 4
_LARGEST_FACTOR = 2**30  # so that no bound leaves 64 bits
_FAR = 2**20  # of two bounds that cannot be compared, the one that is tighter at this position is kept

_SLOT_IN_CALL = ir.Lookup(OWN_SLOT, "i")


class Bound(NamedTuple):
    """One end of a range: `(i + shift) // divisor * factor + offset`, where `//` floors."""

    shift: int
    divisor: int
    factor: int
    offset: int

    def at(self, position: int) -> int:
        return (position + self.shift) // self.divisor * self.factor + self.offset


FIRST = Bound(0, 1, 0, 0)
BEYOND = Bound(0, 1, 0, 2**40)  # past any position
PAST_QUERY = Bound(0, 1, 1, 1)  # i + 1


class KeyRanges(NamedTuple):
    """Ranges that cover a query's keys. Each excludes its second bound. They may overlap or be empty."""

    ranges: tuple[tuple[Bound, Bound], ...]
    is_exact: bool  # they hold no other keys


EVERYTHING = KeyRanges(((FIRST, BEYOND),), is_exact=True)
UNKNOWN = KeyRanges(((FIRST, BEYOND),), is_exact=False)


class Linked(NamedTuple):
    """A term of links on some heads."""

    term: int  # a place in `StepPlan.terms`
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
    """How every decoding step of a layer finds its keys.

    A query sees keys of its own document only, and unless it `looks_ahead`, none past itself.
    """

    groups: tuple[Group, ...]  # each head is in one
    # If one of these has a pair, on its first head, then the call may have to raise, and the host must look.
    checks: tuple[Group, ...]
    conditions: tuple[Program, ...]  # the `score` of each is 0 where it does not hold. They may read `h`
    terms: tuple[ir.AnyLinks, ...]
    looks_ahead: bool


class Heads(NamedTuple):
    """How a layer's query heads map to the cache's tables and to the tables of links."""

    tables: tuple[int, ...]  # the cache's table for each query head
    ahead_table: int  # the cache's table of the tokens that may still look ahead
    sharing: tuple[int, ...]  # for each term of links, how many consecutive heads share their links


@lru_cache(maxsize=1024)
def plan_step(
    layer: Layer,
    heads: Heads,
    batch_size: int,
    tables: tuple[TableSpec, ...],
    extents: Extents,
    inputs: tuple[str, ...],
    score_faults: tuple[ir.Condition, ...],
) -> StepPlan | None:
    """Returns the layer's plan for steps within the extents, or None if only the planner can follow it.

    `tables` are the inputs that it reads by index, not the cache's tables. `inputs` are those that the cache
    has for each token. `score_faults` say where its score would raise.
    """
    head_count = len(heads.tables)
    known = ranges_with_tables(extents, tables, batch_size, head_count)
    shapes = {table.name: table.shape for table in tables}
    predicate = with_shapes(layer.predicate, shapes, head_count, _SLOT_IN_CALL)
    fixed, terms = split_links(predicate)
    faults = [fault.where for fault in possible_faults(predicate, known)]
    faults += [ir.And((predicate, where)) for where in score_faults]
    faulty = ir.any_of(*(with_any_links(where, True) for where in faults))
    late = _late_keys(layer)
    conditions = fixed, faulty, late, *(term.within for term in terms)
    if any(ir.contains(condition, ir.AnyLinks | ir.Overflows) for condition in conditions):
        return None  # no instruction computes those
    if ir.contains(late, ir.Element) or not all(_is_fixed(term.links) for term in terms):
        return None

    is_cut = not layer.looks_ahead
    numbers: dict[ir.Condition, int] = {}  # of the conditions that need a program
    normal_form = cache(partial(normalize, known=known))

    def on_head(condition: ir.Condition, head: int) -> ir.Condition:
        return normal_form(ir.at_head(condition, head))

    def group_of(condition: ir.Condition, head: int, table: int) -> Group:
        ranges, is_exact = cover(on_head(condition, head), is_cut)
        return Group((), table, ranges, None if is_exact else numbers.setdefault(condition, len(numbers)))

    groups: dict[Hashable, Group] = {}
    checks: dict[Hashable, Group] = {}
    for head, table in enumerate(heads.tables):
        linked = []
        likeness: list[Hashable] = [on_head(fixed, head)]  # what heads must share to be in one group
        for term, (links, within) in enumerate(terms):
            around = cover(on_head(within, head), is_cut)
            if not around.ranges:
                continue
            number = None if around == EVERYTHING else numbers.setdefault(within, len(numbers))
            linked.append(_linked(term, number, links, layer.number, head))
            if linked[-1].links > MAX_LINKS:
                return None
            likeness += on_head(within, head), head // heads.sharing[term]
        group = group_of(fixed, head, table)._replace(linked=tuple(linked))
        key = group, *likeness
        group = groups.get(key, group)
        groups[key] = group._replace(heads=(*group.heads, head))
        for unwanted, among in (faulty, table), (late, heads.ahead_table):
            check = group_of(unwanted, head, among)
            if check.ranges:
                checks.setdefault((among, on_head(unwanted, head)), check._replace(heads=(head,)))
    return StepPlan(
        tuple(groups.values()),
        tuple(checks.values()),
        tuple(_program(normal_form(condition), known, inputs) for condition in numbers),
        tuple(term.links for term in terms),
        layer.looks_ahead,
    )


def _program(condition: ir.Condition, known: Ranges, inputs: Sequence[str]) -> Program:
    """Returns a program whose score is 1 where the condition holds, and else 0."""
    lowering = Lowering((), known, inputs)
    return lowering.program(lowering.real(ir.Select(condition, ir.Const(1), ir.Const(0))))


def _is_fixed(links: ir.AnyLinks) -> bool:
    """Returns whether the head alone settles its arguments."""
    return ir.ROW not in ir.walk(links) and not ir.contains(links, ir.Element)


def _linked(term: int, condition: int | None, links: ir.AnyLinks, layer: int, head: int) -> Linked:
    """Returns a term with its arguments on that head. One out of range is clamped: a check reports it."""
    block = block_on_head(links.block, head)
    if isinstance(links, ir.Links):
        return Linked(term, condition, block, block_on_head(links.query_block, head), links=0, seed=0)
    count = max(constant_on_head(links.count, head), 0)
    (seed,) = seed_from_head(np.array([constant_on_head(links.seed, head)]), layer, links.first_head)
    return Linked(term, condition, block, block, count, int(seed))


def _late_keys(layer: Layer) -> ir.Condition:
    """Returns where a token `j` of an earlier call would have seen the new token `i`, through `ahead`.

    Its output has been returned already, so such a pair is an error.
    """
    if not layer.looks_ahead:
        return ir.FALSE
    is_earlier = ir.Compare("<", ir.Slot("j"), ir.Arith("-", ir.Slot("i"), _SLOT_IN_CALL))
    return ir.And((is_earlier, ir.swap_sides(layer.ahead_only.predicate)))


def reach(layer: Layer, heads: int, first: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Returns ranges around the keys that a document's last queries need, those from `first` up to its `end`.

    The results `lo` and `hi` are (documents, ranges). A document's ranges ascend and do not overlap.

    >>> from attnspec import parse
    >>> lo, hi = reach(parse("sinks(4) | local(100)")[0], 1, np.array([500]), np.array([510]))
    >>> lo.tolist(), hi.tolist()
    ([[0, 401]], [[4, 510]])
    """
    # A bound only rises or only falls with the query's position.
    shift, divisor, factor, offset = np.moveaxis(_all_ranges(layer, heads), 2, 0)
    at_first, at_last = ((x[:, None, None] + shift) // divisor * factor + offset for x in (first, end - 1))
    lo = np.minimum(at_first, at_last)[..., 0].clip(0, end[:, None])
    hi = np.maximum(at_first, at_last)[..., 1].clip(lo, end[:, None])
    # With starts and ends sorted apart the union is the same, and a range can overlap only the one before.
    lo.sort()
    hi.sort()
    lo[:, 1:] = np.maximum(lo[:, 1:], hi[:, :-1])
    return lo, hi


@lru_cache(maxsize=1024)
def _all_ranges(layer: Layer, heads: int) -> Ints:
    """Returns the ranges of all heads, as (ranges, 2, 4). `top` needs every key, for the blocks' means."""
    is_cut = layer.causal and not layer.looks_ahead
    covers = [UNKNOWN] if layer.tops else [cover(form, is_cut) for form in set(head_forms(layer, heads))]
    return np.array([*{ends for of_head in covers for ends in of_head.ranges}] or [(FIRST, FIRST)], np.int64)


def cover(node: ir.Condition, is_cut: bool, holds: bool = True) -> KeyRanges:
    """Returns ranges around the keys at which a normal form has the value `holds`.

    With `is_cut`, the kernel stops at the query anyway, so `j <= i` is taken as always true.
    """
    match node:
        case ir.Truth(value):
            return EVERYTHING if value == holds else KeyRanges((), True)
        case ir.Not(term):
            return cover(term, is_cut, not holds)
        case ir.And(terms) | ir.Or(terms):
            join = _both if isinstance(node, ir.And) == holds else _either
            return reduce(join, (cover(term, is_cut, holds) for term in terms))
        case ir.Compare("<" | "<=" | "==" as op, left, right):
            first_equal = _first_key(left, right, 0)
            first_above = _first_key(left, right, 1)
            if first_equal is None or first_above is None:
                return UNKNOWN
            lo = first_equal if op == "==" else FIRST
            hi = first_equal if op == "<" else first_above
            outside = [(FIRST, lo), (hi, BEYOND)] if op == "==" else [(hi, BEYOND)]
            ranges = [(lo, hi)] if holds else outside
            if is_cut:
                ranges = [(lo, BEYOND if hi == PAST_QUERY else hi) for lo, hi in ranges if lo != PAST_QUERY]
            return KeyRanges(tuple(ranges), True)
    return UNKNOWN


def _first_key(key_side: ir.Expr, query_side: ir.Expr, more: int) -> Bound | None:
    """Returns the least `j` with `key_side >= query_side + more`, or None if no `Bound` can say it."""
    key, query = _formula(key_side, ir.KEY), _formula(query_side, ir.QUERY)
    if key is None or query is None or key.factor != 1:
        return None
    offset = (query.offset + more - key.offset) * key.divisor - key.shift
    bound = Bound(query.shift, query.divisor, query.factor * key.divisor, offset)
    return bound if max(map(abs, bound[:3])) < _LARGEST_FACTOR and abs(offset) < 2**60 else None


def _formula(node: ir.Expr, position: ir.Var) -> Bound | None:
    """Returns the node as a `Bound` of that position, or None if it has another form."""
    total = Sum.of(node)
    match [*total.terms.items()]:
        case []:
            return Bound(0, 1, 0, total.constant)
        case [(term, factor)] if term == position:
            return Bound(0, 1, factor, total.constant)
        case [(ir.Arith("//", dividend, ir.Const(divisor)), factor)] if divisor > 0:
            inner = Sum.of(dividend)
            if inner.terms == {position: 1}:
                return Bound(inner.constant, divisor, factor, total.constant)
    return None


def _either(a: KeyRanges, b: KeyRanges) -> KeyRanges:
    """Returns ranges around the union."""
    ranges = tuple(dict.fromkeys(a.ranges + b.ranges))
    if EVERYTHING in (a, b):
        return EVERYTHING
    return KeyRanges(ranges, a.is_exact and b.is_exact) if len(ranges) <= MAX_RANGES else UNKNOWN


def _both(a: KeyRanges, b: KeyRanges) -> KeyRanges:
    """Returns ranges around the intersection."""
    if len(a.ranges) * len(b.ranges) > MAX_RANGES:
        return KeyRanges(a.ranges, False)
    ranges = []
    is_exact = a.is_exact and b.is_exact
    for a_lo, a_hi in a.ranges:
        for b_lo, b_hi in b.ranges:
            lows = {a_lo, b_lo} - {FIRST}
            highs = {a_hi, b_hi} - {BEYOND}
            # One of two bounds is the tighter at every position only if they differ in offset alone.
            is_exact &= all(len({bound._replace(offset=0) for bound in side}) < 2 for side in (lows, highs))
            ranges.append((max(lows, key=_far, default=FIRST), min(highs, key=_far, default=BEYOND)))
    return KeyRanges(tuple(ranges), is_exact or not ranges)


def _far(bound: Bound) -> tuple[int, Bound]:
    """Returns a sort key that orders bounds by their values for a very late query."""
    return bound.at(_FAR), bound
