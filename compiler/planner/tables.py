"""Conditions that read a table by the query and by the key, such as a block mask, as intervals.

Neighbouring queries that read the same entries form a class, as do keys. A pair of classes is tested once.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Tokens
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import KeyIndex, atoms_of, is_opaque
from attnspec.compiler.planner.links import MAX_TOTAL_LINKS
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens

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
