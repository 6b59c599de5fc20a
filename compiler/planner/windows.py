"""Finds the **windows** of a predicate: the parts that read only offsets between a query and a key.

`ok[i - j]` reads the distance, and a disc reads the offsets in `y` and in `x`. Such a part has the same shape
around every query. So it is evaluated once for each offset, and not for each pair. `branching.py` then takes
it as a single atom, a `Window`, and `stencils.py` makes its passes.

A token's coordinates become the digits of one **number**, so that a key's number less a query's tells all
the offsets. On a grid of 4 × 4, with numbers `7 * y + x`, a cross is three **runs** of such differences:

              x: -1   0   1
    y: -1            -7           [-7, -6)
        0        -1   0   1       [-1,  2)
        1             7           [ 7,  8)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import cast

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import FEW_RUNS, KeyIndex, Window, atoms_of, is_opaque
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens
from attnspec.compiler.simplify.normalize import Sum

_MAX_OFFSETS = 2**24
_OFFSETS_AT_ONCE = 2**20

Coordinates = frozenset[ir.Expr]  # such as `j`, `x[j]` or `j % 14`: each as the key reads it
Windows = dict[ir.Condition, Intervals | Window]


def gather_windows(
    predicate: ir.Condition, index: KeyIndex, is_wanted: Callable[[ir.Condition], bool] = is_opaque
) -> tuple[ir.Condition, Windows]:
    """Returns the predicate with each window as one term, and what those terms are on the batch.

    A window is worth making if it has an atom that `is_wanted`, or too many to be combined one by one.
    """
    windows: Windows = {}
    atoms = [atom for atom in dict.fromkeys(atoms_of(predicate)) if ir.is_mixed(atom)]
    if len(atoms) <= FEW_RUNS and not any(map(is_wanted, atoms)):
        return predicate, windows

    def gather(node: ir.Condition) -> ir.Condition:
        if isinstance(node, ir.Not):
            return ir.Not(gather(node.term))
        if isinstance(node, ir.Or) and ir.is_mixed(node):
            node = _with_guards_outside(node)
        join, terms = (type(node), node.terms) if isinstance(node, ir.And | ir.Or) else (ir.And, (node,))
        by_offsets = {term: cast(ir.Condition, _without_congruences(term)) for term in terms}
        reads = {term: used for term in terms if (used := _coordinates(by_offsets[term]))}
        wanted = [used for term, used in reads.items() if any(map(is_wanted, atoms_of(term)))]
        by_distance = {atom for term in reads if reads[term] == {ir.KEY} for atom in atoms_of(term)}
        if len(by_distance) > FEW_RUNS:
            wanted.append(frozenset({ir.KEY}))
        for axes in _choices(wanted, reads.values()):
            chosen = tuple(term for term, used in reads.items() if used <= axes)
            window = _window(join(tuple(by_offsets[term] for term in chosen)), index)
            if window is not None:
                windows[join(chosen)] = window
                others = tuple(term for term in terms if term not in chosen)
                return join((join(chosen), gather(join(others)))) if others else join(chosen)
        return node if terms == (node,) or not ir.is_mixed(node) else join(tuple(map(gather, terms)))

    gathered = gather(predicate)
    return gathered if windows else predicate, windows


def reads_distance_only(node: ir.Condition) -> bool:
    """Returns whether moving the query and the key together leaves the condition's value as it is."""
    return not _of_document(node) and _coordinates(_without_congruences(node)) == {ir.KEY}


def _of_document(node: ir.Node) -> list[ir.Var]:
    """Returns which of `b` and `n` the node reads. A window has a shape of its own for each value of them."""
    return [variable for variable in (ir.ROW, ir.LENGTH) if variable in ir.walk(node)]


def _choices(wanted: Sequence[Coordinates], all_read: Iterable[Coordinates]) -> Iterator[Coordinates]:
    """Yields the coordinates that a window may take, best first. Positions mix with no others."""
    on_grid = [used for used in wanted if ir.KEY not in used]
    # A disc on a video takes its window in time along, or that would be left to a test of each pair.
    wider = [used for used in all_read if on_grid and ir.KEY not in used]
    unions = (frozenset().union(*some) for some in (wider, on_grid))
    yield from filter(None, dict.fromkeys([*unions, *wanted]))


def _without_congruences(node: ir.Node) -> ir.Node:
    """Returns the node with each `a % m == b % m` as `(a - b) % m == 0`, which reads an offset."""
    match node:
        case ir.Compare("==", ir.Arith("%", a, ir.Const(period) as m), ir.Arith("%", b, n)) if (
            m == n and period > 0
        ):
            return ir.Compare("==", ir.Arith("%", ir.Arith("-", a, b), m), ir.Const(0))
    return ir.map_children(node, _without_congruences)


def _with_guards_outside(node: ir.Or) -> ir.Condition:
    """Returns `g & a | g & b` as `g & (a | b)`, where `g` reads one side only, as "on the grid" does."""
    by_guards: dict[tuple[ir.Condition, ...], list[ir.Condition]] = {}
    for term in node.terms:
        parts = term.terms if isinstance(term, ir.And) else (term,)
        guards = tuple(part for part in parts if not ir.is_mixed(part))
        by_guards.setdefault(guards, []).append(ir.all_of(*filter(ir.is_mixed, parts)))
    return ir.any_of(*(ir.all_of(*guards, ir.any_of(*terms)) for guards, terms in by_guards.items()))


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
    if (total - mixed - of_key + mirrored).pick(lambda term: bool(ir.axes(term))).terms:
        return None
    inner = (_coordinates(child) for term in mixed.terms for child in ir.children(term))
    return _union([frozenset(of_key.terms), *inner])


def _union(parts: list[Coordinates | None]) -> Coordinates | None:
    return None if None in parts else frozenset().union(*filter(None, parts))


def _window(condition: ir.Condition, index: KeyIndex) -> Intervals | Window | None:
    """Returns what a condition on offsets is on the batch, or None if there are too many offsets."""
    queries, keys, tables = index.batch.queries, index.batch.keys, index.batch.tables
    of_keys = {axis: on_tokens(axis, keys, tables) for axis in _coordinates(condition) or ()}
    of_queries = {axis: on_tokens(ir.swap_sides(axis), queries, tables) for axis in of_keys}
    stand_ins = _distinct_axes(of_keys, of_queries)
    offsets = {
        axis: range(
            int(of_keys[axis].min()) - int(of_queries[axis].max()),
            int(of_keys[axis].max()) - int(of_queries[axis].min()) + 1,
        )
        for axis in stand_ins.values()
    }
    shape = np.zeros(len(queries), np.int64)  # of the window, for each query
    for variable in _of_document(condition):
        shape = (shape << 32) + on_tokens(variable, queries, tables)
    leaders = np.zeros(1, np.int64)  # a query with each shape
    if shape.any():
        _, leaders, shape = np.unique(shape, return_index=True, return_inverse=True)
    count = len(leaders) * prod(along.stop - along.start for along in offsets.values())
    is_in_range = all(along.start > -(2**62) and along.stop < 2**62 for along in offsets.values())
    if count > min(_MAX_OFFSETS, 4 * len(queries) * len(keys)) or not is_in_range:
        return None

    # A key's number less a query's is the index of their offsets in `holds`.
    query_number = -shape
    key_number = np.zeros(len(keys), np.int64)
    for axis, along in offsets.items():
        query_number = query_number * len(along) + (of_queries[axis] - of_queries[axis].max())
        key_number = key_number * len(along) + (of_keys[axis] - of_keys[axis].min())
    on_offsets = _on_offsets(condition, stand_ins)
    holds = np.stack([_holds_at_offsets(on_offsets, offsets, int(query), index) for query in leaders])
    edges = np.flatnonzero(np.diff(holds.ravel(), prepend=False, append=False))
    if not len(edges):
        return Intervals(index.whole.lo, index.whole.lo)
    if len(offsets) == 1 and len(edges) <= 2 * FEW_RUNS and index.rises(key_number):
        ends = [index.search(key_number, queries.document, query_number + edge) for edge in edges]
        return Intervals.between(ends[::2], ends[1::2]).tidy()
    points = np.stack([of_queries[axis] - of_queries[axis].min() for axis in offsets])
    return Window(query_number, key_number, edges, count, points, _mean_run_lengths(holds))


def _distinct_axes(of_keys: dict[ir.Expr, Ints], of_queries: dict[ir.Expr, Ints]) -> dict[ir.Expr, ir.Expr]:
    """Returns each axis, slowest first, with the first that has its values, as `x[j]` may for `x[j] % 64`."""
    axes = sorted(of_keys, key=lambda axis: (np.count_nonzero(np.diff(of_keys[axis])), repr(axis)))

    def are_equal(a: ir.Expr, b: ir.Expr) -> bool:
        return a == b or all(np.array_equal(side[a], side[b]) for side in (of_keys, of_queries))

    return {axis: next(other for other in axes if are_equal(axis, other)) for axis in axes}


def _on_offsets(condition: ir.Condition, stand_ins: dict[ir.Expr, ir.Expr]) -> ir.Node:
    """Returns the condition with the query at 0, and with an input of the key's for each distinct axis."""
    replacements: dict[ir.Node, ir.Expr] = {ir.swap_sides(axis): ir.Const(0) for axis in stand_ins}
    replacements |= {axis: ir.Lookup(repr(stand_in), "j") for axis, stand_in in stand_ins.items()}

    def replaced(node: ir.Node) -> ir.Node:
        return replacements.get(node) or ir.map_children(node, replaced)

    return replaced(condition)


def _holds_at_offsets(
    condition: ir.Node, offsets: dict[ir.Expr, range], query: int, index: KeyIndex
) -> Bools:
    """Evaluates a condition `_on_offsets` for that query, with an axis for each offset."""
    names = [*map(repr, offsets)]
    batch = index.batch
    slowest, *others = (np.arange(along.start, along.stop) for along in offsets.values())
    holds = np.empty([*map(len, offsets.values())], bool)
    step = max(_OFFSETS_AT_ONCE // holds[0].size, 1)
    for first in range(0, len(holds), step):
        values = dict(zip(names, np.ix_(slowest[first : first + step], *others), strict=True))
        pairs = Pairs(batch.queries, replace(batch.keys, values=values), query, slice(None), batch.tables)
        holds[first : first + step] = evaluate(condition, pairs)
    return holds


def _mean_run_lengths(holds: Bools) -> Ints:
    """Returns, for each axis but that of the shapes, how many offsets in a row hold along it, on average."""
    edges = (np.diff(holds, axis=axis, prepend=False, append=False) for axis in range(1, holds.ndim))
    return 2 * np.count_nonzero(holds) // np.array([*map(np.count_nonzero, edges)])
