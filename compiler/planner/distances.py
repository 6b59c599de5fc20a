"""Conditions that depend on `i - j` alone, such as many strides under a window.

However many atoms such a condition has, it is evaluated once for each distance. Where the distances that
pass are a few runs, it is a few intervals for each query.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Bools
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.simplify.evaluate import Pairs, evaluate
from attnspec.compiler.simplify.linear import Sum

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
