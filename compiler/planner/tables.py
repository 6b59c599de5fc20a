"""Finds the intervals of a condition that reads a table by the query and by the key, such as a block mask.

Neighbouring queries that read the same entries form a class, as do keys, and a pair of classes is tested
once. `branching.py` then takes the whole condition as a range (`atoms.py`).
"""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Tokens
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import MAX_TOTAL_LINKS, KeyIndex, atoms_of, is_opaque
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens

_FREE_TESTS = 2**22  # beyond those that the tables' own size pays for
_TESTS_AT_ONCE = 2**20
_FEW_RUNS = 16
_KEYS_PER_RUN = 32  # with more runs than that, a bit mask is smaller
_NARROW_GAP = 8  # keys. Many such gaps fill tiles well, which a bit mask then serves faster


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
    for part in set(sides_of(atom, axis)):
        values = on_tokens(part, tokens, index.batch.tables)
        changes[1:] |= values[1:] != values[:-1]
    return changes


def sides_of(node: ir.Node, axis: ir.Axis) -> Iterator[ir.Node]:
    """Yields the largest parts that read that side alone."""
    if ir.axes(node) == {axis}:
        yield node
    elif axis in ir.axes(node):
        for child in ir.children(node):
            yield from sides_of(child, axis)
