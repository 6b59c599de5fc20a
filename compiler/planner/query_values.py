"""Splits a pass by the values of its queries, for a condition whose query side takes only a few.

`j % (1 + i // 256) == 0` is opaque. But among the queries with one value of `1 + i // 256`, it is a filter of
the keys. So each value gets a pass of its own, and the condition is evaluated for each value and key.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import Intervals, shared_ranks
from attnspec.compiler.planner.tables import sides_of
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens
from attnspec.compiler.simplify.normalize import Sum

_MAX_STEPS = 2**31  # tests, times the size of their condition
_QUERIES_PER_VALUE = 16  # on average. With fewer, a bit mask is no more work
PAIRS_PER_PASS = 2**16  # likewise


def split_by_query(candidates: Pass, term: ir.Condition, batch: Batch, most: int) -> list[Pass] | None:
    """Returns passes with the pairs of a pass without a mask that meet the term. None if past `most`."""
    most = min(most, len(candidates.queries) // _QUERIES_PER_VALUE, candidates.pairs // PAIRS_PER_PASS)
    if not most or any(isinstance(node, ir.AnyLinks) for node in ir.walk(term)):
        return None
    for of_key, of_query in _as_equalities(term):
        value, count = _query_values(of_key, candidates, batch)
        if count <= most and count * len(candidates.keys) * sum(1 for _ in ir.walk(term)) <= _MAX_STEPS:
            by_value = np.split(np.argsort(value, kind="stable"), np.cumsum(np.bincount(value))[:-1])
            parts = (_equal(candidates, query, of_key, of_query, batch) for query in by_value)
            return [part for part in parts if len(part.queries)]
    return None


def _as_equalities(term: ir.Condition) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Yields ways to read the term as `a == b`, in which `b` does not read the key."""
    yield term, ir.TRUE
    match term:
        case ir.Compare("==", ir.Arith("%", dividend, period), ir.Const(0)) if "j" not in ir.axes(period):
            total = Sum.of(dividend)
            with_key = total.pick(lambda part: "j" in ir.axes(part))
            sides = with_key.expression(), (with_key - total).expression()
            yield ir.Arith("%", sides[0], period), ir.Arith("%", sides[1], period)
        case ir.Compare("==", left, right):
            yield from ((a, b) for a, b in ((left, right), (right, left)) if "j" not in ir.axes(b))


def _query_values(node: ir.Node, candidates: Pass, batch: Batch) -> tuple[Ints, int]:
    """Numbers the pass's queries by all that the node reads of them. Returns how many numbers there are."""
    queries = batch.queries[candidates.queries]
    read = {*sides_of(node, "i"), *({ir.LENGTH, ir.ROW} & set(ir.walk(node)))}
    value = np.zeros(len(queries), np.int64)
    count = 1
    for part in sorted(read, key=repr):
        rank, _, ranks = shared_ranks(on_tokens(part, queries, batch.tables).astype(np.int64), value[:0])
        value, _, count = shared_ranks(value * ranks + rank, value[:0])
    return value, count


def _equal(candidates: Pass, query: Ints, of_key: ir.Node, of_query: ir.Node, batch: Batch) -> Pass:
    """Returns the pairs of these queries on which the sides are equal. `of_key` is the same for them all."""
    intervals = Intervals(candidates.lo, candidates.hi)[query]
    tokens = candidates.queries[query]
    first_key = intervals.lo.min()
    keys = candidates.keys[first_key : intervals.hi.max()]
    pairs = Pairs(batch.queries, batch.keys, tokens[0], keys, batch.tables)
    key_value = np.broadcast_to(evaluate(of_key, pairs), len(keys))
    query_value = on_tokens(of_query, batch.queries[tokens], batch.tables)
    kept = np.flatnonzero(key_value if of_query == ir.TRUE else np.isin(key_value, query_value))
    keys = keys[kept]

    # Both sides are sorted into classes, by document and then by value.
    query_class, key_class, count = shared_ranks(
        query_value.astype(np.int64), key_value[kept].astype(np.int64)
    )
    query_class, key_class, count = shared_ranks(
        batch.queries.document[tokens] * count + query_class, batch.keys.document[keys] * count + key_class
    )
    small = np.min_scalar_type(count)  # numpy sorts 16-bit integers by radix
    query_order, key_order = (np.argsort(x.astype(small), kind="stable") for x in (query_class, key_class))
    places = ((key_class << 32) + first_key + kept)[key_order]
    ends = (np.searchsorted(places, (query_class << 32) + end) for end in (intervals.lo, intervals.hi))
    seen = Intervals.between(*ends)
    query_order = query_order[seen.occupied[query_order]]
    seen = seen[query_order]
    return replace(candidates, queries=tokens[query_order], keys=keys[key_order], lo=seen.lo, hi=seen.hi)
