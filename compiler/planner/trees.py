"""Makes a batch of trees into a few plain batches, so that no other rule of the planner knows of trees.

`compiler/batch/trees.py` cuts trees into chains, each at a level. The positions of a chain count up as those
of a document do. So each level is a batch of its own: a document has one chain's tokens for keys, and all
their descendants for queries. A query's **limit** is the position at which its path leaves that chain, and
`ON_PATH` hides the keys after it. For a prompt `p` with the answers `a` and `b`:

    level 0    keys     p  p  b  b              level 1    keys     a
               queries  p  p  b  b  a                      queries  a
               limit    0  1  2  3  1                      limit    2

`joined` then makes the levels' passes into passes of the whole batch.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import NODE, Batch, Ints, Tokens
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import Indices, shared_ranks

LIMIT = "#limit"  # a key of `Tokens.values`, for the queries of a level
ON_PATH = ir.Compare("<=", ir.KEY, ir.Lookup(LIMIT, "i"))


@dataclass(frozen=True, eq=False)
class Levels:
    """A batch's trees, level by level. Levels without a query or a key are left out."""

    query_order: Indices  # the batch's queries, depth first
    key_order: Indices
    batches: list[Batch]
    places: list[
        tuple[Indices, Indices]
    ]  # for each level, where its queries and its keys are in those two orders

    @staticmethod
    def of(batch: Batch) -> Levels:
        """Returns the levels of a batch whose queries and keys are any of its trees' tokens."""
        queries, keys, forest = batch.queries, batch.keys, batch.keys.forest
        assert forest is not None
        key_order = _depth_first(keys)
        query_order = key_order if queries is keys else _depth_first(queries)
        key_nodes = keys.values[NODE][key_order]
        key_levels = forest.level[key_nodes]
        leaving = queries.values[NODE][query_order]  # the last node of each path that no level has had yet
        query_levels = forest.level[leaving]
        batches, places = [], []
        for level in range(query_levels.max(initial=-1), -1, -1):
            query_places = np.flatnonzero(query_levels >= level)
            key_places = np.flatnonzero(key_levels == level)
            last = leaving[query_places]
            chain = forest.chain[last]
            leaving[query_places] = forest.parent[chain]
            if not len(key_places):
                continue
            some_queries = queries[query_order[query_places]]
            some_keys = keys[key_order[key_places]]
            # Rows that are laid out alike may share their nodes, so a chain goes with its row.
            of_queries, of_keys, _ = shared_ranks(
                some_queries.row * len(forest.chain) + chain,
                some_keys.row * len(forest.chain) + forest.chain[key_nodes[key_places]],
            )
            values = {**some_queries.values, LIMIT: forest.depth[last] + _first_position(some_queries)}
            some_queries = replace(some_queries, document=of_queries, values=values, forest=None)
            some_keys = replace(some_keys, document=of_keys, forest=None)
            batches.append(replace(batch, queries=some_queries, keys=some_keys))
            places.append((query_places.astype(np.int32), key_places.astype(np.int32)))
        return Levels(query_order, key_order, batches[::-1], places[::-1])

    def joined(self, passes_by_level: Iterable[Sequence[Pass]]) -> list[Pass]:
        """Returns each level's passes as passes of the whole batch.

        Those that keep the tokens' order become one, with the intervals of all levels, so that a kernel goes
        along a whole path without storing and merging its results at each fork.
        """
        apart = []
        alike: dict[Hashable, list[Pass]] = defaultdict(list)
        for (query_places, key_places), passes in zip(self.places, passes_by_level, strict=True):
            counts: Counter[Hashable] = Counter()  # so that no two of one level are joined
            for part in passes:
                placed = replace(part, queries=query_places[part.queries], keys=key_places[part.keys])
                if part.mask is None and _ascend(part.queries) and _ascend(part.keys):
                    kind = part.heads, part.order
                    counts[kind] += 1
                    alike[kind, counts[kind]].append(placed)
                else:
                    apart.append(placed)
        return [
            replace(part, queries=self.query_order[part.queries], keys=self.key_order[part.keys])
            for part in (*map(_as_one, alike.values()), *apart)
        ]


def _depth_first(tokens: Tokens) -> Indices:
    return np.argsort((tokens.row << 32) + tokens.values[NODE], kind="stable").astype(np.int32)


def _first_position(tokens: Tokens) -> Ints:
    """Returns the position of each token's root. It is 0, unless the tree follows cached tokens."""
    assert tokens.forest is not None
    return tokens.position - tokens.forest.depth[tokens.values[NODE]]


def _ascend(places: Indices) -> bool:
    return bool((places[1:] > places[:-1]).all())


def _as_one(parts: list[Pass]) -> Pass:
    """Returns one pass for those of several levels, top level first, whose tokens all ascend."""
    if len(parts) == 1:
        return parts[0]
    queries, query_rank = _union([part.queries for part in parts])
    keys, key_rank = _union([part.keys for part in parts])

    runs = []  # for each interval of each part: where it goes in the flat result, and its ends
    used = np.zeros(len(queries), np.int64)
    reached = np.zeros(len(queries), np.int32)
    for part in parts:
        query_places, key_places = query_rank[part.queries], key_rank[part.keys]
        for lo, hi in zip(part.lo, part.hi, strict=True):
            is_filled = lo < hi
            query = query_places[is_filled]
            start = key_places[lo[is_filled]]
            stop = start + (hi - lo)[is_filled]
            runs.append((used[query] * len(queries) + query, start, stop))
            used[query] += 1
            reached[query] = stop
    # A query with fewer intervals than the most gets empty ones at the end of its last.
    all_lo, all_hi = np.tile(reached, (2, used.max(), 1))
    for flat_index, start, stop in runs:
        all_lo.ravel()[flat_index] = start
        all_hi.ravel()[flat_index] = stop
    return replace(parts[0], queries=queries, keys=keys, lo=all_lo, hi=all_hi)


def _union(ascending: list[Indices]) -> tuple[Indices, Ints]:
    """Returns all the places that these arrays have, ascending, and a table of each one's rank among them."""
    is_listed = np.zeros(max(places[-1] for places in ascending) + 1, bool)
    for places in ascending:
        is_listed[places] = True
    return np.flatnonzero(is_listed).astype(np.int32), np.cumsum(is_listed) - 1
