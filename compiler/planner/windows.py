"""Windows of any shape on a grid: discs, or a width that shrinks with the distance in time.

Such a condition reads only the offsets between the query's coordinates and the key's, so it is evaluated once
for each offset. Where the keys lie row by row, each row of the window is then an interval for each query.
Where they do not, each row is a band of the keys' numbers in that order.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Tokens
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import MAX_TOTAL_LINKS, Band, Dimension, KeyIndex, atoms_of, is_opaque
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens
from attnspec.compiler.simplify.normalize import Sum

_FREE_TESTS = 2**22  # beyond those that the tables' own size pays for
_TESTS_AT_ONCE = 2**20
_FEW_RUNS = 16
_KEYS_PER_RUN = 32  # with more runs than that, a bit mask is smaller
_NARROW_GAP = 8  # keys. Many such gaps fill tiles well, which a bit mask then serves faster


def gather_tables(
    predicate: ir.Condition, index: KeyIndex, known: Container[ir.Condition]
) -> dict[ir.Condition, Intervals]:
    """The intervals of each such atom, unless they would be too many."""
    if not index.batch.tables:
        return {}
    within = index.narrowed(index.whole, predicate)  # a bit mask would test no more pairs than these
    pairs = int((within.hi - within.lo).sum(dtype=np.int64))
    found = {
        atom: _intervals(atom, index, _FREE_TESTS + 4 * min(entries, pairs))
        for atom in dict.fromkeys(atoms_of(predicate, known))
        if atom not in known and is_opaque(atom) and (entries := table_entries(atom, index.batch))
    }
    return {atom: intervals for atom, intervals in found.items() if intervals is not None}


def table_entries(condition: ir.Condition, batch: Batch) -> int:
    """In the tables that it reads by both the query and the key, once for each row of the batch."""
    names = {x.name for x in ir.walk(condition) if isinstance(x, ir.Element) and len(ir.axes(x)) == 2}
    return batch.rows * sum(batch.tables[name].size for name in names)


def _intervals(atom: ir.Condition, index: KeyIndex, most_tests: int) -> Intervals | None:
    queries, keys, tables = index.batch.queries, index.batch.keys, index.batch.tables
    opens_class = _changes(atom, "i", queries, index)
    leaders, edges = np.flatnonzero(opens_class), np.flatnonzero(_changes(atom, "j", keys, index))
    first_edge = np.searchsorted(edges, index.starts)
    if np.diff(first_edge)[queries.document[leaders]].sum() > most_tests:
        return None
    most_runs = max(_FEW_RUNS, int(np.diff(index.starts).max()) // _KEYS_PER_RUN)
    most_runs = min(most_runs, MAX_TOTAL_LINKS // len(queries))
    edges = np.append(edges, len(keys))
    runs = [np.zeros((3, 0), np.int64)]
    documents, starts = np.unique(queries.document[leaders], return_index=True)
    for document, start, stop in zip(documents, starts, [*starts[1:], len(leaders)], strict=True):
        own = edges[first_edge[document] : first_edge[document + 1] + 1]
        step = max(_TESTS_AT_ONCE // len(own), 1)
        for first in range(start, stop, step):
            some = leaders[first : min(first + step, stop), None]
            holds = np.zeros((len(some), len(own) + 1), bool)
            holds[:, 1:-1] = evaluate(atom, Pairs(queries, keys, some, own[:-1], tables))
            leader, edge = np.divmod(np.flatnonzero(holds[:, 1:] != holds[:, :-1]), len(own))
            if np.bincount(leader).max(initial=0) > 2 * most_runs:
                return None
            lo, hi = own[edge[::2]], own[edge[1::2]]
            narrow = np.count_nonzero((np.diff(leader[::2]) == 0) & (lo[1:] - hi[:-1] < _NARROW_GAP))
            if narrow > max(_FEW_RUNS * len(some), len(lo) // 2):
                return None
            runs.append(np.stack([first + leader[::2], lo, hi]))
    found = Intervals.collect(len(leaders), *np.concatenate(runs, axis=1))
    within = (
        np.clip(ends, index.whole.lo[:, leaders], index.whole.hi[:, leaders]) for ends in (found.lo, found.hi)
    )
    return Intervals.between(*within)[np.cumsum(opens_class) - 1]


def _changes(atom: ir.Condition, axis: ir.Axis, tokens: Tokens, index: KeyIndex) -> Bools:
    """Where a token differs from the one before, in its document or in what the atom reads of it."""
    changes = np.diff(tokens.document, prepend=-1) != 0
    for part in set(_sides(atom, axis)):
        values = on_tokens(part, tokens, index.batch.tables)
        changes[1:] |= values[1:] != values[:-1]
    return changes


def _sides(node: ir.Node, axis: ir.Axis) -> Iterator[ir.Node]:
    """The largest parts that read that side alone."""
    if ir.axes(node) == {axis}:
        yield node
    elif axis in ir.axes(node):
        for child in ir.children(node):
            yield from _sides(child, axis)


_MAX_RUNS = 32


def gather_distances(
    predicate: ir.Condition, index: KeyIndex
) -> tuple[ir.Condition, dict[ir.Condition, Intervals]]:
    """The predicate with such conditions gathered into single terms, and the intervals of those terms."""
    queries, keys = index.batch.queries, index.batch.keys
    least, most = queries.position.min() - keys.position.max(), queries.position.max() - keys.position.min()
    found: dict[ir.Condition, Intervals] = {}
    if most - least > 4 * len(keys):  # as in a cache that has dropped most keys
        return predicate, found
    # Queries at these positions, each against a key at 0.
    distances = replace(queries, position=np.arange(least, most + 1))
    at_zero = Pairs(
        distances, replace(keys, position=np.zeros(1, np.int64)), slice(None), 0, index.batch.tables
    )

    def gather(node: ir.Condition, outer: ir.Condition, outer_holds: Bools) -> ir.Condition:
        """`node` matters only where `outer` holds."""
        if isinstance(node, ir.Not):
            return ir.Not(gather(node.term, outer, outer_holds))
        if not isinstance(node, ir.And | ir.Or):
            return node
        join = ir.all_of if isinstance(node, ir.And) else ir.any_of
        own = [term for term in node.terms if _by_distance(term)]
        others = [term for term in node.terms if term not in own]
        if own:
            whole, holds = ir.And((outer, join(*own))), outer_holds & evaluate(join(*own), at_zero)
            edges = np.flatnonzero(np.diff(holds, prepend=False, append=False))[::-1] + least
            if 0 < len(edges) <= 2 * _MAX_RUNS:
                ends = [
                    index.search(keys.position, queries.document, queries.position - (d - 1)).astype(np.int32)
                    for d in edges
                ]
                found[whole], own = Intervals.between(ends[::2], ends[1::2]), [whole]
            if isinstance(node, ir.And):
                outer, outer_holds = whole, holds
        return type(node)((*own, *(gather(term, outer, outer_holds) for term in others)))

    return gather(predicate, ir.TRUE, np.ones(most - least + 1, bool)), found


def _by_distance(node: ir.Node) -> bool:
    """Whether moving the query and the key together leaves the node's value as it is."""
    match node:
        case ir.Compare("==", ir.Arith("%", a, ir.Const() as m), ir.Arith("%", b, other)) if m == other:
            return _sum_by_distance(Sum.of(a) - Sum.of(b))
        case ir.Compare(_, a, b):
            return _sum_by_distance(Sum.of(a) - Sum.of(b))
        case ir.Var() | ir.Slot() | ir.Lookup() | ir.Links() | ir.Random() | ir.Overflows():
            return False
        case ir.Arith("+" | "-"):
            return _sum_by_distance(Sum.of(node))
    return all(map(_by_distance, ir.children(node)))


def _sum_by_distance(total: Sum) -> bool:
    terms = dict(total.terms)
    return terms.pop(ir.QUERY, 0) + terms.pop(ir.KEY, 0) == 0 and all(map(_by_distance, terms))


_MAX_OFFSETS = 2**24
_MAX_STRETCHES = 3  # of a document's keys, each in the grid's order: text, an image, more text
_MAX_BAND_ROWS = 64
_KEYS_PER_BAND_ROW = 256  # a row takes a pass, which costs about as much as testing this many keys

Coordinates = frozenset[ir.Expr]  # each as the key reads it


def gather_offsets(
    predicate: ir.Condition, index: KeyIndex
) -> tuple[ir.Condition, dict[ir.Condition, Intervals | Band]]:
    """The predicate with each such window that holds an opaque atom as one term, and those terms' keys."""
    found: dict[ir.Condition, Intervals | Band] = {}

    def gather(node: ir.Condition, within: Intervals) -> ir.Condition:
        needed = _union([_coordinates(atom) or frozenset() for atom in atoms_of(node) if is_opaque(atom)])
        if not needed or needed == {ir.KEY}:  # bisection does as well on positions
            return node
        if isinstance(node, ir.Not):
            return ir.Not(gather(node.term, within))
        kind, terms = (type(node), node.terms) if isinstance(node, ir.And | ir.Or) else (ir.And, (node,))
        within = index.narrowed(within, node)
        rows = min(int((within.hi - within.lo).sum(axis=0).mean() / _KEYS_PER_BAND_ROW), _MAX_BAND_ROWS)
        # A disc on a video is in the keys' order only together with its window in time.
        wider = _union([_coordinates(term) or frozenset() for term in terms]) or frozenset()
        for axes, most in (needed, 0), (needed | (wider - {ir.KEY}), 0), (needed, rows):
            own = tuple(term for term in terms if (used := _coordinates(term)) and used <= axes)
            window = kind(own)
            if any(map(is_opaque, atoms_of(window))) and (seen := _rows(window, index, most)) is not None:
                found[window] = seen
                return kind((window, *(gather(term, within) for term in terms if term not in own)))
        return node if terms == (node,) else kind(tuple(gather(term, within) for term in terms))

    return gather(predicate, index.whole), found


def _coordinates(node: ir.Node) -> Coordinates | None:
    """What the node reads offsets of. None if it reads anything else."""
    match node:
        case ir.Compare(_, a, b):
            total = Sum.of(a) - Sum.of(b)
        case ir.Expr():
            total = Sum.of(node)
        case ir.And() | ir.Or() | ir.Not() | ir.Truth():
            return _union([*map(_coordinates, ir.children(node))])
        case _:
            return None
    mixed = total.pick(lambda term: len(ir.axes(term)) == 2)
    of_key = total.pick(lambda term: ir.axes(term) == {"j"})
    if (total - mixed - of_key + Sum({_of_query(term): each for term, each in of_key.terms.items()})).terms:
        return None
    inner = (_coordinates(child) for term in mixed.terms for child in ir.children(term))
    return _union([frozenset(of_key.terms), *inner])


def _union(parts: list[Coordinates | None]) -> Coordinates | None:
    return None if None in parts else frozenset().union(*filter(None, parts))


def _of_query(node: Any) -> Any:
    if isinstance(node, ir.Lookup | ir.Slot):
        return replace(node, axis="i")
    if isinstance(node, ir.Select):
        node = replace(node, text=node.text.replace("[j]", "[i]"))
    return ir.QUERY if node == ir.KEY else ir.map_children(node, _of_query)


def _rows(window: ir.Condition, index: KeyIndex, band_rows: int) -> Intervals | Band | None:
    """None if the offsets or the rows are too many, or the rows of a band would be over `band_rows`."""
    queries, keys, tables = index.batch.queries, index.batch.keys, index.batch.tables
    values = {
        each: (on_tokens(_of_query(each), queries, tables), on_tokens(each, keys, tables))
        for each in _coordinates(window) or ()
    }
    slowest_first = sorted(values, key=lambda each: (np.count_nonzero(np.diff(values[each][1])), repr(each)))
    least = {each: int(min(map(np.min, sides))) for each, sides in values.items()}
    reach = {each: int(max(map(np.max, values[each]))) - least[each] for each in slowest_first}
    if (count := prod(2 * each + 1 for each in reach.values())) > _MAX_OFFSETS:
        return None

    # With these digits, a key's number less a query's tells all their offsets.
    query_number, key_number = np.zeros(len(queries), np.int64), np.zeros(len(keys), np.int64)
    for each, most in reach.items():
        query_number = query_number * (2 * most + 1) + values[each][0] - least[each]
        key_number = key_number * (2 * most + 1) + values[each][1] - least[each]
    falls = np.cumsum(np.diff(key_number, prepend=0) < 0)
    stretch: Any = falls - falls[np.searchsorted(keys.document, keys.document)]
    as_band = stretch.max() >= _MAX_STRETCHES
    if as_band and not band_rows:
        return None
    edges = np.flatnonzero(np.diff(_holds(window, reach, index), prepend=False, append=False)) - count // 2
    if len(edges) // 2 * len(queries) > MAX_TOTAL_LINKS or (as_band and len(edges) // 2 > band_rows):
        return None
    if as_band:
        name = " then ".join(map(expression_text, reach))
        numbers = Dimension(name, *np.unique(key_number, return_inverse=True))
        ranks = [np.searchsorted(numbers.distinct, query_number + edge) for edge in [*edges] or (0, 0)]
        return Band(numbers, Intervals.between(ranks[::2], ranks[1::2]).tidy())

    rising = key_number + stretch * 2 * count
    ends = [index.whole.lo[0]] * 2
    for shift in range(0, (stretch.max() + 1) * 2 * count, 2 * count):
        found = (
            index.search(rising, queries.document, query_number + shift + edge).astype(np.int32)
            for edge in edges
        )
        ends += (end for lo, hi in zip(found, found, strict=True) if (lo < hi).any() for end in (lo, hi))
    return Intervals.between(ends[::2], ends[1::2]).tidy()


def _holds(window: ir.Condition, reach: dict[ir.Expr, int], index: KeyIndex) -> Bools:
    """For a query at 0 and a key at each offset within that reach, in the order of their numbers."""
    lattice = np.ix_(*(np.arange(-most, most + 1) for most in reach.values()))
    offsets = {str(axis): values for axis, values in enumerate(lattice)}
    replacements: dict[ir.Node, ir.Expr] = {_of_query(each): ir.Const(0) for each in reach}
    replacements |= {each: ir.Lookup(name, "j") for each, name in zip(reach, offsets, strict=True)}

    def on_offsets(node: ir.Node) -> ir.Node:
        return replacements.get(node) or ir.map_children(node, on_offsets)

    batch = index.batch
    pairs = Pairs(batch.queries, replace(batch.keys, values=offsets), 0, slice(None), batch.tables)
    return np.broadcast_to(evaluate(on_offsets(window), pairs), np.broadcast(*lattice).shape).ravel()
