"""Plans as dense counts, to hold against masks."""

import numpy as np

import attnspec
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.planner import build_plan


def plan_of(text, n, heads=1, **arrays):
    layer = attnspec.parse(text)[0]
    return build_plan(layer, read_sequence(layer, n, heads=heads, **arrays))


def times_covered(plan, queries, keys):
    """(rows, heads, query slots, key slots): how many passes hold each pair. Checks each pass's promises."""
    batch = plan.batch
    counts = np.zeros((batch.rows, batch.heads, queries, keys), int)
    for each in plan.passes:
        own_queries, own_keys = batch.queries[each.queries], batch.keys[each.keys]
        ends = np.stack([each.lo, each.hi], axis=1).reshape(-1, len(each.queries))
        assert (np.diff(ends, axis=0) >= 0).all() and ends.min() >= 0 and ends.max() <= len(each.keys)
        assert (each.lo < each.hi).any(axis=0).all()
        assert all(x.dtype == np.int32 and x.flags.c_contiguous for x in (each.lo, each.hi))
        for order, tokens in ((each.queries, own_queries), (each.keys, own_keys)):
            assert len(set(order)) == len(order) and (np.diff(tokens.document) >= 0).all()
        seen = each.visible(np.arange(len(each.queries))[:, None], np.arange(len(each.keys)))
        assert seen.any() and (seen.sum(axis=1) == each.keys_per_query()).all()
        query, key = np.nonzero(seen)
        assert (own_queries.document[query] == own_keys.document[key]).all()
        for head in each.heads:
            counts[own_queries.row[query], head, own_queries.slot[query], own_keys.slot[key]] += 1
    return counts
