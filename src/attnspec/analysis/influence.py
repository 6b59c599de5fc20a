"""`attnspec.reach` and `path`: which tokens can influence a token through a stack of layers, and how.

At each layer, information stays at its token or takes one **hop**: from a key to a query that sees it on any
head. The search starts at the target token, with 0 hops, and runs from the last layer to the first. At each
layer, every key that a query with k hops sees gets at most k + 1. For `local(3) x2` and token 7:

    at the start    - - - - - - - 0
    after layer 1   - - - - - 1 1 0
    after layer 0   - - - 2 2 1 1 0

It reads intervals of keys from the layers' plans (`compiler/plan/`), and so never visits all the pairs.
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
    plans,
    raise_faults,
    same_pattern,
)
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import spread_ranges
from attnspec.dsl import as_layout

NEVER = -1  # the hops of a token that cannot influence the target
_NOT_YET = 2**14  # those of a token that the search has not reached; more than there can be layers

_Hops = NDArray[np.int16]


@stored.storable
class Hop(NamedTuple):
    """One step of a path: in that layer, `query` sees `key`."""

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
    parents: ArrayLike | None = None,
    heads: int | None = None,
) -> Ints:
    """Returns the fewest hops from each token to `query`, as (n,): 0 for itself, and -1 for never.

    Args:
        layout: The layers, or their text.
        n: The number of tokens.
        query: The token that is influenced, as a place in the sequence.
        inputs: The arrays that the patterns read, by name. A leading batch axis may be left out.
        document_ids: (n,). Each run of equal ids is a document, and nothing leaves its document.
        parents: (n,), in the place of `document_ids`: each token's parent in a tree, or -1.
        heads: The number of query heads, by default the file's. It is needed only where heads differ.

    Raises:
        ValueError: If the file is `cross`, `query` is out of range, an input is missing, the number of heads
            is needed and unknown, or the answer depends on what `top` chooses.

    >>> reach("local(3) x2", 8, 7).tolist()
    [-1, -1, -1, 2, 2, 1, 1, 0]
    """
    hops, _ = trace(as_layout(layout), TokenSequence(n, heads, inputs, document_ids, parents=parents), query)
    return hops


def path(
    layout: Layout | Layer | str,
    n: int,
    query: int,
    source: int,
    *,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    heads: int | None = None,
) -> list[Hop] | None:
    """Returns a shortest path from the token `source` to `query`, first layer first, or None if none exists.

    The other arguments and the errors are those of `reach`.

    >>> path("local(3) x2", 8, 7, source=3)
    [Hop(layer=0, key=3, query=5), Hop(layer=1, key=5, query=7)]
    """
    _, route = trace(
        as_layout(layout), TokenSequence(n, heads, inputs, document_ids, parents=parents), query, source
    )
    return route


def check_traceable(layout: Layout) -> None:
    """Raises ValueError for a `cross` file."""
    if layout.cross:
        raise ValueError("reach follows one sequence through the layers, and a `cross` file has two")


def trace(
    layout: Layout, sequence: TokenSequence, query: int, source: int | None = None
) -> tuple[Ints, list[Hop] | None]:
    """Returns the results of `reach` and of `path`, from one search. With no `source` the path is None."""
    check_traceable(layout)
    query = sequence.position("query", query)
    if source is not None:
        source = sequence.position("source", source)
    documents = sequence.batch(layout[0]).keys.document
    hops = np.where(documents == documents[query], _NOT_YET, NEVER).astype(np.int16)
    hops[query] = 0
    improvements = []
    for improvement in _search(layout, sequence, hops):
        if source is not None:  # they take memory, and only a path needs them
            improvements.append(improvement)
    fewest = np.where(hops == _NOT_YET, NEVER, hops).astype(np.int64)
    if source is None or fewest[source] == NEVER:
        return fewest, None

    # In reverse, the improvements run from the first layer to the last, and a layer's best comes first.
    route: list[Hop] = []
    token = source
    for number, keys, seen_by in reversed(improvements):
        if route and route[-1].layer == number:  # a layer gives one hop at most
            continue
        matches = np.flatnonzero(keys == token)
        if len(matches):
            route.append(Hop(number, token, int(seen_by[matches[0]])))
            token = route[-1].query
    return fewest, route


def mixed_pairs(layer: Layer) -> ir.Condition | None:
    """Returns the pairs that the layer's mixer joins without attention, or None if it has no mixer."""
    if not (layer.mixer or layer.is_mamba):
        return None
    span = layer.mixer.span if layer.mixer else None
    header = "" if layer.causal or layer.is_mamba else "bidirectional; "  # `mamba` only ever looks back
    return as_layout(header + (f"local({span})" if span else "global"))[0].predicate


def _search(layout: Layout, sequence: TokenSequence, hops: _Hops) -> Iterator[tuple[int, Ints, Ints]]:
    """Lowers `hops` in place. Yields a layer's number, keys that came nearer, and the query that saw each.

    A pattern is applied only to the queries that came nearer since it was last applied, so the many layers
    of a stack cost almost nothing once the hops have settled.
    """
    layout = _with_mixers_as_attention(layout)
    stand_ins = first_alike(layout)
    distinct = {layer.number: layer for layer in stand_ins}
    for layer in {layer.pattern: layer for layer in reversed(distinct.values())}.values():
        raise_faults(layer, sequence.batch(layer))  # the search itself may skip the queries that have one

    # Steps count the layers applied so far. The next three are by a stand-in's number.
    uses = Counter(layer.number for layer in stand_ins)
    kept_passes: dict[int, list[Pass]] = {}
    last_applied: dict[int, int] = {}
    last_improved = np.where(hops == 0, 0, -1).astype(np.int16)  # the step at which each token came nearer
    last_progress = 0  # the step at which any did
    for step, (layer, stand_in) in enumerate(zip(reversed(layout), reversed(stand_ins), strict=True), 1):
        since = last_applied.get(stand_in.number, 0)
        last_applied[stand_in.number] = step
        if last_progress < since:
            continue
        # A query can help only if some key in its sight is more than one hop farther than itself.
        only_looks_back = stand_in.causal and not stand_in.looks_ahead
        farthest_in_sight = np.maximum.accumulate(hops) if only_looks_back else hops.max()
        is_active = (last_improved >= since) & (hops + 1 < farthest_in_sight)
        if not is_active.any():
            continue
        batch = sequence.batch(stand_in)
        if uses[stand_in.number] > 1 and stand_in.number not in kept_passes:
            kept_passes[stand_in.number] = [part for plan in plans(stand_in, batch) for part in plan.passes]
        passes: Iterable[Pass] | None = kept_passes.get(stand_in.number)
        if passes is None:
            passes = _passes_of_queries(stand_in, batch, np.flatnonzero(is_active))
        for keys, seen_by in _one_hop(passes, is_active, hops):
            last_improved[keys] = step
            last_progress = step
            yield layer.number, keys, seen_by


def _with_mixers_as_attention(layout: Layout) -> Layout:
    """Returns the layout with each mixer's pairs added to its layer's pattern, so that all layers attend."""
    changed: dict[int, Layer] = {}  # by the old layer's `id`
    for group in same_pattern(layout, lambda layer: layer.mixer):
        first = group[0]
        mixed = mixed_pairs(first)
        if mixed is not None:
            pattern = ir.Or((*first.terms, mixed)) if first.attends else mixed
            causal = first.causal or first.is_mamba
            changed |= {id(layer): replace(layer, pattern=pattern, causal=causal) for layer in group}
    return Layout(tuple(changed.get(id(layer), layer) for layer in layout))


def _passes_of_queries(layer: Layer, batch: Batch, tokens: Ints) -> Iterator[Pass]:
    """Yields the passes of all heads for only those tokens as queries, numbered as in the whole batch."""
    for plan in plans(layer, replace(batch, queries=batch.keys[tokens])):
        for one_pass in plan.passes:
            yield replace(one_pass, queries=tokens[one_pass.queries].astype(np.int32))


def _one_hop(passes: Iterable[Pass], is_active: Bools, hops: _Hops) -> Iterator[tuple[Ints, Ints]]:
    """Applies one layer to its active queries. Yields keys that came nearer, and the query that saw each."""
    hops_before = hops.copy()  # what a layer brings to a token cannot go on in that same layer
    for whole in passes:
        for part in whole.without_bands(np.flatnonzero(is_active[whole.queries])):
            active = np.flatnonzero(is_active[part.queries])
            for query_hops, members in group_indices(hops_before[part.queries[active]]):
                for keys, seen_by in _keys_seen(part, active[members]):
                    is_nearer = hops[keys] > query_hops + 1
                    if is_nearer.any():
                        hops[keys[is_nearer]] = query_hops + 1
                        yield keys[is_nearer], seen_by[is_nearer].astype(np.int64)


def _keys_seen(one_pass: Pass, queries: Ints) -> Iterator[tuple[Ints, NDArray[np.int32]]]:
    """Yields the keys that any of these queries of the pass sees, and for each, one token that sees it."""
    for query, lo, hi in one_pass.exact_intervals(queries):
        # Sorted by their starts, each interval is cut down to the keys past all those before it.
        order = np.argsort(lo, kind="stable")
        ends = np.maximum.accumulate(hi[order])
        starts = np.maximum(lo[order], np.append(0, ends[:-1]))
        interval, place = spread_ranges(starts, ends)
        yield one_pass.keys[place].astype(np.int64), one_pass.queries[query[order]][interval]
