"""What a kernel needs to find a new query's keys in a KV cache by itself: ranges, conditions and links.

A plan (`compiler/plan`) lists tokens, so it would have to be made anew in every decoding step. A `StepPlan`
lists none. It covers the keys that a query sees by a few **ranges** of positions (`key_ranges.py`). If they
hold other keys too, a **condition** tells them apart, which the kernel runs as it does a score's program.
A cache keeps its keys in **tables**, each for the KV heads that keep the same tokens.

Where the ranges would hold many more keys than are seen, a **search** (`key_searches.py`) takes their place.
Kernels follow it as they do a term of links.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir, key_searches
from attnspec.compiler.batch import OWN_SLOT, Ints
from attnspec.compiler.batch.links import MAX_LINKS, seed_from_head
from attnspec.compiler.key_ranges import EVERYTHING, FIRST, Bound, KeyRanges, cover
from attnspec.compiler.key_searches import Found, Way
from attnspec.compiler.layout import Layer
from attnspec.compiler.program import Program
from attnspec.compiler.rewriting import split_links, with_any_links
from attnspec.compiler.score import Lowering, TableSpec, ranges_with_tables
from attnspec.compiler.simplify.bounds import Ranges
from attnspec.compiler.simplify.evaluate import block_on_head, constant_on_head
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.compiler.simplify.forms import Extents, with_shapes
from attnspec.compiler.simplify.normalize import normalize

_SLOT_IN_CALL = ir.Lookup(OWN_SLOT, "i")


class Linked(NamedTuple):
    """A term of links on some heads."""

    term: int  # a place in `StepPlan.terms`
    condition: int | None  # what a linked key must also meet
    block: int
    query_block: int
    links: int  # the most, of which a query may have fewer; 0 for a table
    seed: int = 0
    period: Bound = FIRST  # these two are a `Stride`'s
    through: Bound = FIRST


@dataclass(frozen=True, eq=False)
class Searched:
    """A term whose links are the candidates of a search."""

    way: Way
    offsets: Ints | None = None  # (1, heads or 1, 1, most): descending, and then -1
    screen: int | None = None  # the condition that the first key of a block must meet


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
    terms: tuple[ir.AnyLinks | Searched, ...]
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

    def number_of(condition: ir.Condition) -> int:
        return numbers.setdefault(condition, len(numbers))

    def group_of(condition: ir.Condition, around: KeyRanges, table: int) -> Group:
        return Group((), table, around.ranges, None if around.is_exact else number_of(condition))

    def check_of(unwanted: ir.Condition, head: int, table: int) -> Group:
        around = cover(on_head(unwanted, head), is_cut)
        if is_cut and around.ranges and not around.is_exact:
            around = key_searches.around_faults(on_head(unwanted, head))._replace(is_exact=False)
        return group_of(unwanted, around, table)

    positions = int(known[ir.QUERY][1])
    found: list[Found | None] = [None] * head_count
    searches: dict[Way, Searched] = {}
    block = 0
    if is_cut and key_searches.SCANNED < positions <= key_searches.MAX_POSITIONS:
        found, screen, block = _search(normal_form(fixed), on_head, head_count, positions)
        searches = _searches(found, None if screen == ir.FALSE else number_of(screen))

    groups: dict[Hashable, Group] = {}
    checks: dict[Hashable, Group] = {}
    for head, table in enumerate(heads.tables):
        linked = []
        likeness: list[Hashable] = [on_head(fixed, head)]  # what heads must share to be in one group
        for term, (links, within) in enumerate(terms):
            around = cover(on_head(within, head), is_cut)
            if not around.ranges:
                continue
            number = None if around == EVERYTHING else number_of(within)
            linked.append(_linked(term, number, links, layer.number, head))
            if linked[-1].links > MAX_LINKS:
                return None
            likeness += on_head(within, head), head // heads.sharing[term]
        around = cover(on_head(fixed, head), is_cut)
        if of_head := found[head]:
            around = of_head.ranges
            for term, way in enumerate(searches, len(terms)):
                linked += _candidates(way, of_head, term, number_of(fixed), block, positions)
        group = group_of(fixed, around, table)._replace(linked=tuple(linked))
        key = group, *likeness
        group = groups.get(key, group)
        groups[key] = group._replace(heads=(*group.heads, head))
        for unwanted, among in (faulty, table), (late, heads.ahead_table):
            check = check_of(unwanted, head, among)
            if check.ranges:
                checks.setdefault((among, on_head(unwanted, head)), check._replace(heads=(head,)))
    return StepPlan(
        tuple(groups.values()),
        tuple(checks.values()),
        tuple(_program(normal_form(condition), known, inputs) for condition in numbers),
        (*(term.links for term in terms), *searches.values()),
        layer.looks_ahead,
    )


def _search(
    fixed: ir.Condition, on_head: Callable[[ir.Condition, int], ir.Condition], heads: int, positions: int
) -> tuple[list[Found | None], ir.Condition, int]:
    """Returns how each head finds its keys, and one screen for them all, with the size of its blocks."""
    alternatives = key_searches.alternatives(fixed)
    block = key_searches.screen_block(fixed, positions)
    screens = [key_searches.screen(each, block) if block else ir.TRUE for each in alternatives]
    search = cache(partial(key_searches.search, screens=screens, positions=positions))
    found = [search(tuple(on_head(each, head) for each in alternatives)) for head in range(heads)]
    screened = sorted({number for of_head in found if of_head for number in of_head.screened})
    return found, ir.any_of(*(screens[number] for number in screened)), block or 0


def _searches(found: Sequence[Found | None], screen: int | None) -> dict[Way, Searched]:
    """Returns a term for each way that some head uses."""
    searches = []
    by_head: list[list[int]] = [of_head.offsets.tolist() if of_head else [] for of_head in found]
    if any(by_head):
        rows = by_head[:1] if by_head.count(by_head[0]) == len(by_head) else by_head
        width = max(map(len, rows))
        table = np.array([row + [-1] * (width - len(row)) for row in rows], np.int64)
        searches.append(Searched(Way.OFFSETS, offsets=table[None, :, None]))
    if any(of_head and of_head.stride for of_head in found):
        searches.append(Searched(Way.STRIDE))
    if screen is not None:
        searches.append(Searched(Way.SCREEN, screen=screen))
    return {search.way: search for search in searches}


def _candidates(
    way: Way, found: Found, term: int, condition: int, block: int, positions: int
) -> Iterator[Linked]:
    """Yields a search's term on one head, if that head uses it."""
    if way == Way.OFFSETS and len(found.offsets):
        yield Linked(term, condition, 1, 1, len(found.offsets))
    elif way == Way.STRIDE and found.stride:
        period, through, most = found.stride
        yield Linked(term, condition, 1, 1, most, period=period, through=through)
    elif way == Way.SCREEN and found.screened:
        yield Linked(term, condition, block, 1, positions // block + 1)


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
        return Linked(term, condition, block, block_on_head(links.query_block, head), links=0)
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
