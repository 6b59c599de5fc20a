"""How far information travels: at each layer it stays at its token, or takes one hop on any head.

The search runs from the last layer to the first. A layer is applied only to the queries whose count of
hops has fallen since the same pattern was last applied, so a stack that has settled costs almost nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec import stored
from attnspec.analysis.sequence import (
    Inputs,
    TokenSequence,
    first_alike,
    group_indices,
    passes,
    raise_faults,
    same_pattern,
)
from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import spread_ranges
from attnspec.dsl import as_layout

NEVER = -1
_NOT_YET = 2**14  # more hops than there can be layers

_Hops = NDArray[np.int16]


@stored.storable
class Hop(NamedTuple):
    """In that layer, `query` sees `key`."""

    layer: int
    key: int
    query: int


def reach(
    layout: Layout | Layer | str,
    n: int,
    query: int,
    *,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    heads: int | None = None,
) -> Ints:
    """The fewest hops from each token to `query`: 0 for itself, and -1 for one that cannot influence it."""
    return trace(as_layout(layout), TokenSequence(n, heads, inputs, document_ids), query)[0]


def path(
    layout: Layout | Layer | str,
    n: int,
    query: int,
    source: int,
    *,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    heads: int | None = None,
) -> list[Hop] | None:
    """A shortest path from `source` to `query`, first layer first, or None if there is none."""
    return trace(as_layout(layout), TokenSequence(n, heads, inputs, document_ids), query, source)[1]


def check_traceable(layout: Layout) -> None:
    if layout.cross:
        raise ValueError("reach follows one sequence through the layers, and a `cross` file has two")


def trace(
    layout: Layout, sequence: TokenSequence, query: int, source: int | None = None
) -> tuple[Ints, list[Hop] | None]:
    """What `reach` and `path` give, from one search."""
    check_traceable(layout)
    query = sequence.position("query", query)
    source = None if source is None else sequence.position("source", source)
    tokens = sequence.tokens(layout[0])
    hops = np.where(tokens.document == tokens.document[query], _NOT_YET, NEVER).astype(np.int16)
    hops[query] = 0
    improvements = [found for found in _search(layout, sequence, hops) if source is not None]
    fewest = np.where(hops == _NOT_YET, NEVER, hops).astype(np.int64)
    if source is None or fewest[source] == NEVER:
        return fewest, None
    route: list[Hop] = []
    for number, keys, seen_by in reversed(improvements):  # within a layer, the last improvement is the best
        if not (route and route[-1].layer == number) and len(at := np.flatnonzero(keys == source)):
            route.append(Hop(number, source, int(seen_by[at[0]])))
            source = route[-1].query
    return fewest, route


def _search(layout: Layout, sequence: TokenSequence, hops: _Hops) -> Iterator[tuple[int, Ints, Ints]]:
    """Lower `hops` in place. Yields a layer's number, keys that came nearer, and the query that saw each."""
    layout = _as_attention(layout)
    firsts = first_alike(layout)
    uses = Counter(first.number for first in firsts)
    attending = {first.number: first for first in firsts}
    for layer in {layer.pattern: layer for layer in reversed(attending.values())}.values():
        raise_faults(layer, sequence.batch(layer))
    kept: dict[int, list[Pass]] = {}
    applied: dict[int, int] = {}
    changed = np.where(hops == 0, 0, -1).astype(np.int16)  # the step after which each token last came nearer
    latest = 0
    for step, (own, first) in enumerate(zip(reversed(layout), reversed(firsts), strict=True), start=1):
        since, applied[first.number] = applied.get(first.number, 0), step
        if latest < since:
            continue
        layer = attending[first.number]
        farthest = np.maximum.accumulate(hops) if layer.causal and not layer.looks_ahead else hops.max()
        active = (changed >= since) & (hops + 1 < farthest)
        if not active.any():
            continue
        if uses[first.number] == 1:
            plan: Iterable[Pass] = passes(layer, sequence.batch(layer), np.flatnonzero(active))
        elif first.number in kept:
            plan = kept[first.number]
        else:
            plan = kept[first.number] = [*passes(layer, sequence.batch(layer))]
        for keys, seen_by in _one_hop(plan, active, hops):
            changed[keys] = latest = step
            yield own.number, keys, seen_by


def mixed_pairs(layer: Layer) -> ir.Condition | None:
    """The pairs that a layer joins without attention, if it has a mixer. `mamba` only looks back."""
    if not (layer.mixer or layer.is_mamba):
        return None
    span = layer.mixer.span if layer.mixer else None
    header = "" if layer.causal or layer.is_mamba else "bidirectional; "
    return as_layout(header + (f"local({span})" if span else "global"))[0].predicate


def _as_attention(layout: Layout) -> Layout:
    """With each mixer's pairs among those of its layer's pattern."""
    changed: dict[int, Layer] = {}
    for group in same_pattern(layout, lambda layer: layer.mixer):
        first = group[0]
        if (mixed := mixed_pairs(first)) is not None:
            pattern = ir.Or((*first.terms, mixed)) if first.attends else mixed
            causal = first.causal or first.is_mamba
            changed |= {id(x): replace(x, pattern=pattern, causal=causal) for x in group}
    return Layout(tuple(changed.get(id(layer), layer) for layer in layout))


def _one_hop(plan: Iterable[Pass], active: Bools, hops: _Hops) -> Iterator[tuple[Ints, Ints]]:
    before = hops.copy()  # what a layer brings to a token cannot go on in that same layer
    plain = (part for each in plan for part in each.without_bands(np.flatnonzero(active[each.queries])))
    for each in plain:
        places = np.flatnonzero(active[each.queries])
        for count, members in group_indices(before[each.queries[places]]):
            for query, lo, hi in each.exact_intervals(places[members]):
                # Sorted by their starts, each interval is left with the keys past all those before it.
                order = np.argsort(lo, kind="stable")
                ends = np.maximum.accumulate(hi[order])
                owner, place = spread_ranges(np.maximum(lo[order], np.append(0, ends[:-1])), ends)
                keys = each.keys[place].astype(np.int64)
                nearer = hops[keys] > count + 1
                if nearer.any():
                    hops[keys[nearer]] = count + 1
                    yield keys[nearer], each.queries[query[order[owner[nearer]]]].astype(np.int64)
