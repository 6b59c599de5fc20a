"""Finds intervals for whole conditions that would be opaque, or too many, when taken atom by atom.

Each way evaluates the condition on far fewer cases than there are pairs. `branching.py` then takes the whole
condition as a single atom (`atoms.py`).

- `gather_offsets`: a window of any shape on a grid, such as a disc. It reads only the offsets between the
  query's coordinates and the key's, so it is evaluated once for each offset. Where the keys lie row by row,
  each row of the window is an interval. Where they do not, it is a band of the keys' numbers in that order.
- `gather_tables`: a table that is read by the query and by the key, such as a block mask. Neighbouring
  queries that read the same entries form a class, as do keys, and a pair of classes is tested once.
- `gather_distances`: a condition on `i - j` alone, such as many strides under a window. It is evaluated once
  for each distance, and each run of distances that pass is an interval.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Tokens
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import MAX_TOTAL_LINKS, Band, Dimension, KeyIndex, atoms_of, is_opaque
from attnspec.compiler.printer import expression_text
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens
from attnspec.compiler.simplify.normalize import Sum

# For tables.
_FREE_TESTS = 2**22  # beyond those that the tables' own size pays for
_TESTS_AT_ONCE = 2**20
_FEW_RUNS = 16
_KEYS_PER_RUN = 32  # with more runs than that, a bit mask is smaller
_NARROW_GAP = 8  # keys. Many such gaps fill tiles well, which a bit mask then serves faster

# For distances.
_MAX_RUNS = 32

# For offsets.
_MAX_OFFSETS = 2**24
_MAX_STRETCHES = 3  # of a document's keys, each in the grid's order: text, an image, more text
_MAX_BAND_ROWS = 64
_KEYS_PER_BAND_ROW = 256  # a row takes a pass, which costs about as much as testing this many keys

Coordinates = frozenset[ir.Expr]  # such as `x[j]` or `j % 14`: each as the key reads it


def gather_offsets(
    predicate: ir.Condition, index: KeyIndex
) -> tuple[ir.Condition, dict[ir.Condition, Intervals | Band]]:
    """Returns the predicate with each window that holds an opaque atom as one term, and those terms' keys."""
    windows: dict[ir.Condition, Intervals | Band] = {}

    def gather(node: ir.Condition, within: Intervals) -> ir.Condition:
        """`node` matters only `within` these keys, which tells how many rows of a band are worth it."""
        needed = _all_coordinates(atom for atom in atoms_of(node) if is_opaque(atom))
        if not needed or needed == {ir.KEY}:  # bisection does as well on positions
            return node
        if isinstance(node, ir.Not):
            return ir.Not(gather(node.term, within))
        join, terms = (type(node), node.terms) if isinstance(node, ir.And | ir.Or) else (ir.And, (node,))
        within = index.narrowed(within, node)
        mean_keys = (within.hi - within.lo).sum(axis=0).mean()
        affordable_rows = min(int(mean_keys / _KEYS_PER_BAND_ROW), _MAX_BAND_ROWS)
        # A disc on a video is in the keys' order only together with its window in time.
        wider = needed | (_all_coordinates(terms) - {ir.KEY})
        for axes, band_rows in (needed, 0), (wider, 0), (needed, affordable_rows):
            chosen = tuple(term for term in terms if (used := _coordinates(term)) and used <= axes)
            window = join(chosen)
            keys = _window_rows(window, index, band_rows) if any(map(is_opaque, atoms_of(window))) else None
            if keys is not None:
                windows[window] = keys
                return join((window, *(gather(term, within) for term in terms if term not in chosen)))
        return node if terms == (node,) else join(tuple(gather(term, within) for term in terms))

    return gather(predicate, index.whole), windows


def _all_coordinates(nodes: Iterable[ir.Node]) -> Coordinates:
    """Returns the coordinates of all those nodes that read nothing but offsets."""
    return frozenset().union(*filter(None, map(_coordinates, nodes)))


def _coordinates(node: ir.Node) -> Coordinates | None:
    """Returns the coordinates whose offsets the node reads, or None if it reads anything else."""
    match node:
        case ir.Compare(_, a, b):
            total = Sum.of(a) - Sum.of(b)
        case ir.Expr():
            total = Sum.of(node)
        case ir.And() | ir.Or() | ir.Not() | ir.Truth():
            return _union([*map(_coordinates, ir.children(node))])
        case _:
            return None
    mixed = total.pick(ir.is_mixed)
    of_key = total.pick(lambda term: ir.axes(term) == {"j"})
    # In an offset, each term of the key is matched by the same term of the query, negated.
    mirrored = Sum({ir.swap_sides(term): factor for term, factor in of_key.terms.items()})
    if (total - mixed - of_key + mirrored).terms:
        return None
    inner = (_coordinates(child) for term in mixed.terms for child in ir.children(term))
    return _union([frozenset(of_key.terms), *inner])


def _union(parts: list[Coordinates | None]) -> Coordinates | None:
    return None if None in parts else frozenset().union(*filter(None, parts))


def _window_rows(window: ir.Condition, index: KeyIndex, band_rows: int) -> Intervals | Band | None:
    """Returns each query's keys in a window, with an interval for each row of the window.

    Returns None if the offsets or the rows are too many. A band may have `band_rows` rows at most.
    """
    queries, keys, tables = index.batch.queries, index.batch.keys, index.batch.tables
    of_keys = {axis: on_tokens(axis, keys, tables) for axis in _coordinates(window) or ()}
    of_queries = {axis: on_tokens(ir.swap_sides(axis), queries, tables) for axis in of_keys}
    slowest_first = sorted(of_keys, key=lambda axis: (np.count_nonzero(np.diff(of_keys[axis])), repr(axis)))
    least = {axis: int(min(of_queries[axis].min(), of_keys[axis].min())) for axis in slowest_first}
    reach = {axis: int(max(of_queries[axis].max(), of_keys[axis].max())) - least[axis] for axis in least}
    count = prod(2 * most + 1 for most in reach.values())  # of offsets
    if count > _MAX_OFFSETS:
        return None

    # A token's coordinates become the digits of a number. A key's less a query's then tells all offsets.
    query_number = np.zeros(len(queries), np.int64)
    key_number = np.zeros(len(keys), np.int64)
    for axis, most in reach.items():
        query_number = query_number * (2 * most + 1) + of_queries[axis] - least[axis]
        key_number = key_number * (2 * most + 1) + of_keys[axis] - least[axis]
    # A stretch is a run of a document's keys in which the numbers rise.
    falls = np.cumsum(np.diff(key_number, prepend=0) < 0)
    stretch: Any = falls - falls[np.searchsorted(keys.document, keys.document)]
    as_band = stretch.max() >= _MAX_STRETCHES
    if as_band and not band_rows:
        return None
    # Where each row of the window starts and stops, as a difference of numbers.
    holds = _holds_at_offsets(window, reach, index)
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)) - count // 2
    rows = len(edges) // 2
    if rows * len(queries) > MAX_TOTAL_LINKS or (as_band and rows > band_rows):
        return None
    if as_band:
        name = " then ".join(map(expression_text, reach))
        numbers = Dimension(name, *np.unique(key_number, return_inverse=True))
        ranks = [np.searchsorted(numbers.distinct, query_number + edge) for edge in [*edges] or (0, 0)]
        return Band(numbers, Intervals.between(ranks[::2], ranks[1::2]).tidy())

    rising = key_number + stretch * 2 * count  # each stretch is lifted above the one before
    starts = [index.whole.lo[0]]
    stops = [index.whole.lo[0]]
    for shift in range(0, (stretch.max() + 1) * 2 * count, 2 * count):
        for row in edges.reshape(-1, 2):
            lo, hi = (index.search(rising, queries.document, query_number + shift + edge) for edge in row)
            if (lo < hi).any():
                starts.append(lo.astype(np.int32))
                stops.append(hi.astype(np.int32))
    return Intervals.between(starts, stops).tidy()


def _holds_at_offsets(window: ir.Condition, reach: dict[ir.Expr, int], index: KeyIndex) -> Bools:
    """Evaluates a window for a query at 0 and a key at each offset within reach, slowest axis first."""
    lattice = np.ix_(*(np.arange(-most, most + 1) for most in reach.values()))
    offsets = {str(axis): values for axis, values in enumerate(lattice)}
    replacements: dict[ir.Node, ir.Expr] = {ir.swap_sides(axis): ir.Const(0) for axis in reach}
    replacements |= {axis: ir.Lookup(name, "j") for axis, name in zip(reach, offsets, strict=True)}

    def on_offsets(node: ir.Node) -> ir.Node:
        return replacements.get(node) or ir.map_children(node, on_offsets)

    batch = index.batch
    pairs = Pairs(batch.queries, replace(batch.keys, values=offsets), 0, slice(None), batch.tables)
    return np.broadcast_to(evaluate(on_offsets(window), pairs), np.broadcast(*lattice).shape).ravel()


def gather_tables(
    predicate: ir.Condition, index: KeyIndex, known: Container[ir.Condition]
) -> dict[ir.Condition, Intervals]:
    """Returns the intervals of each opaque atom that reads a table by both sides, unless too many."""
    if not index.batch.tables:
        return {}
    within = index.narrowed(index.whole, predicate)  # a bit mask would test no more pairs than these
    pairs = int((within.hi - within.lo).sum(dtype=np.int64))
    by_atom = {
        atom: _table_intervals(atom, index, _FREE_TESTS + 4 * min(entries, pairs))
        for atom in dict.fromkeys(atoms_of(predicate, known))
        if atom not in known and is_opaque(atom) and (entries := table_entries(atom, index.batch))
    }
    return {atom: intervals for atom, intervals in by_atom.items() if intervals is not None}


def table_entries(condition: ir.Condition, batch: Batch) -> int:
    """Returns the size of the tables that it reads by both the query and the key, times the batch's rows."""
    names = {node.name for node in ir.find(condition, ir.Element) if ir.is_mixed(node)}
    return batch.rows * sum(batch.tables[name].size for name in names)


def _table_intervals(atom: ir.Condition, index: KeyIndex, most_tests: int) -> Intervals | None:
    """Tests the first query of each class against the first key of each. Returns None past a limit."""
    queries, keys, tables = index.batch.queries, index.batch.keys, index.batch.tables
    opens_class = _changes(atom, "i", queries, index)
    leaders = np.flatnonzero(opens_class)  # the first query of each class
    edges = np.flatnonzero(_changes(atom, "j", keys, index))  # the first key of each class
    first_edge = np.searchsorted(edges, index.starts)  # of each document
    if np.diff(first_edge)[queries.document[leaders]].sum() > most_tests:
        return None
    most_runs = max(_FEW_RUNS, int(np.diff(index.starts).max()) // _KEYS_PER_RUN)
    most_runs = min(most_runs, MAX_TOTAL_LINKS // len(queries))
    edges = np.append(edges, len(keys))
    runs = [np.zeros((3, 0), np.int64)]  # (leader, lo, hi)
    documents, starts = np.unique(queries.document[leaders], return_index=True)
    for document, start, stop in zip(documents, starts, [*starts[1:], len(leaders)], strict=True):
        cuts = edges[first_edge[document] : first_edge[document + 1] + 1]
        step = max(_TESTS_AT_ONCE // len(cuts), 1)
        for first in range(start, stop, step):
            some = leaders[first : min(first + step, stop), None]
            holds = np.zeros((len(some), len(cuts) + 1), bool)  # false at both ends, so that every run closes
            holds[:, 1:-1] = evaluate(atom, Pairs(queries, keys, some, cuts[:-1], tables))
            leader, cut = np.divmod(np.flatnonzero(holds[:, 1:] != holds[:, :-1]), len(cuts))
            if np.bincount(leader).max(initial=0) > 2 * most_runs:
                return None
            lo, hi = cuts[cut[::2]], cuts[cut[1::2]]
            narrow_gaps = np.count_nonzero((np.diff(leader[::2]) == 0) & (lo[1:] - hi[:-1] < _NARROW_GAP))
            if narrow_gaps > max(_FEW_RUNS * len(some), len(lo) // 2):
                return None
            runs.append(np.stack([first + leader[::2], lo, hi]))
    seen = Intervals.collect(len(leaders), *np.concatenate(runs, axis=1))
    whole = index.whole[leaders]  # empty intervals must lie within the document too
    clipped = (np.clip(ends, whole.lo, whole.hi) for ends in (seen.lo, seen.hi))
    return Intervals.between(*clipped)[np.cumsum(opens_class) - 1]


def _changes(atom: ir.Condition, axis: ir.Axis, tokens: Tokens, index: KeyIndex) -> Bools:
    """Returns where a token differs from the one before, in its document or in what the atom reads of it."""
    changes = np.diff(tokens.document, prepend=-1) != 0
    for part in set(_sides(atom, axis)):
        values = on_tokens(part, tokens, index.batch.tables)
        changes[1:] |= values[1:] != values[:-1]
    return changes


def _sides(node: ir.Node, axis: ir.Axis) -> Iterator[ir.Node]:
    """Yields the largest parts that read that side alone."""
    if ir.axes(node) == {axis}:
        yield node
    elif axis in ir.axes(node):
        for child in ir.children(node):
            yield from _sides(child, axis)


def gather_distances(
    predicate: ir.Condition, index: KeyIndex
) -> tuple[ir.Condition, dict[ir.Condition, Intervals]]:
    """Returns the predicate with conditions on `i - j` gathered into single terms, and their intervals."""
    queries, keys = index.batch.queries, index.batch.keys
    least = queries.position.min() - keys.position.max()
    most = queries.position.max() - keys.position.min()
    gathered: dict[ir.Condition, Intervals] = {}
    if most - least > 4 * len(keys):  # as in a cache that has dropped most keys
        return predicate, gathered
    # A query at each distance, against a key at 0.
    at_distances = replace(queries, position=np.arange(least, most + 1))
    at_zero = replace(keys, position=np.zeros(1, np.int64))
    pairs = Pairs(at_distances, at_zero, slice(None), 0, index.batch.tables)

    def gather(node: ir.Condition, outer: ir.Condition, outer_holds: Bools) -> ir.Condition:
        """`node` matters only where `outer` holds, which is at the distances `outer_holds`."""
        if isinstance(node, ir.Not):
            return ir.Not(gather(node.term, outer, outer_holds))
        if not isinstance(node, ir.And | ir.Or):
            return node
        join = ir.all_of if isinstance(node, ir.And) else ir.any_of
        terms = [term for term in node.terms if _by_distance(term)]
        others = [term for term in node.terms if term not in terms]
        if terms:
            whole = ir.And((outer, join(*terms)))
            holds = outer_holds & evaluate(join(*terms), pairs)
            # The farthest run comes first, so that keys ascend.
            edges = np.flatnonzero(np.diff(holds, prepend=False, append=False))[::-1] + least
            if 0 < len(edges) <= 2 * _MAX_RUNS:
                targets = (queries.position - (distance - 1) for distance in edges)
                ends = [index.search(keys.position, queries.document, at).astype(np.int32) for at in targets]
                gathered[whole] = Intervals.between(ends[::2], ends[1::2])
                terms = [whole]
            if isinstance(node, ir.And):
                outer, outer_holds = whole, holds
        return type(node)((*terms, *(gather(term, outer, outer_holds) for term in others)))

    return gather(predicate, ir.TRUE, np.ones(most - least + 1, bool)), gathered


def _by_distance(node: ir.Node) -> bool:
    """Returns whether moving the query and the key together leaves the node's value as it is."""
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
