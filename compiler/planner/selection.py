"""The queries and keys of a pass that is being built: filtered, and split into classes.

A query may see only keys of its own **class**. At first the classes are the documents. An equality such as
`j % 8 == i % 8` splits them further, and a filter such as `x[j] != 0` drops tokens. `branching.py` narrows a
selection step by step. At last `arrange` sorts both sides by class, so that each query's keys lie together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.plan import Indices
from attnspec.compiler.plan.intervals import Intervals, shared_ranks

_PREFIXES = (2**12, 2**16)


@dataclass(frozen=True, eq=False)
class Side:
    """The queries or the keys that are selected, each with its class."""

    tokens: Indices  # indices into the batch's, ascending
    classes: Ints

    def keep(self, which: Bools) -> Side:
        return self if which.all() else Side(self.tokens[which], self.classes[which])

    @cached_property
    def by_class(self) -> Side | None:
        """The side sorted by class, or None if it is in that order already."""
        if (self.classes[1:] >= self.classes[:-1]).all():
            return None
        small = self.classes.max() < 2**16  # numpy sorts 16-bit integers by radix
        order = np.argsort(self.classes.astype(np.uint16) if small else self.classes, kind="stable")
        return Side(self.tokens[order], self.classes[order])


@dataclass(frozen=True, eq=False)
class Selection:
    """The pairs of a query and a key of one class. A class lies in one document, and rises with it."""

    queries: Side
    keys: Side
    untouched_keys: bool = False  # all the keys, with documents as their classes

    @staticmethod
    def of(batch: Batch) -> Selection:
        """Returns all the pairs of each document."""
        queries, keys = (
            Side(np.arange(len(side), dtype=np.int32), side.document) for side in (batch.queries, batch.keys)
        )
        return Selection(queries, keys, untouched_keys=True)

    def __bool__(self) -> bool:
        return len(self.queries.tokens) > 0 and len(self.keys.tokens) > 0

    def prefixes(self) -> Iterator[Selection]:
        """Yields its first tokens, more of them, then all. What shows on a few need not be sought on all."""
        for size in _PREFIXES:
            if 2 * size < max(len(self.queries.tokens), len(self.keys.tokens)):
                queries, keys = (
                    Side(side.tokens[:size], side.classes[:size]) for side in (self.queries, self.keys)
                )
                yield Selection(queries, keys)
        yield self

    def filter_queries(self, passes: Bools) -> Selection:
        return Selection(self.queries.keep(passes[self.queries.tokens]), self.keys, self.untouched_keys)

    def filter_keys(self, passes: Bools) -> Selection:
        return Selection(self.queries, self.keys.keep(passes[self.keys.tokens]))

    def equal(self, query_class: Ints, key_class: Ints, count: int) -> Selection:
        """Returns the pairs whose classes, below `count`, agree too. Tokens left with no partner are gone."""
        query, key, _ = shared_ranks(
            self.queries.classes * count + query_class[self.queries.tokens],
            self.keys.classes * count + key_class[self.keys.tokens],
        )
        return Selection(Side(self.queries.tokens, query), Side(self.keys.tokens, key)).paired()

    def paired(self) -> Selection:
        """Returns it without the tokens whose class is empty on the other side."""
        query, key = self.queries.classes, self.keys.classes
        total = max(query.max(initial=0), key.max(initial=0)) + 1
        shared = (np.bincount(query, minlength=total) > 0) & (np.bincount(key, minlength=total) > 0)
        return Selection(self.queries.keep(shared[query]), self.keys.keep(shared[key]))

    def all_equal(self, query_class: Ints, key_class: Ints) -> bool:
        """Returns whether those classes agree on every pair. It may miss that where a key has no query."""
        keys = key_class[self.keys.tokens]
        # Take the value of any one key of each class, and see that all of its keys and queries have that.
        of_class = np.full(max(self.queries.classes.max(), self.keys.classes.max()) + 1, -1)
        of_class[self.keys.classes] = keys
        partner = of_class[self.queries.classes]
        queries_agree = (partner == query_class[self.queries.tokens]) | (partner < 0)
        return bool((of_class[self.keys.classes] == keys).all() and queries_agree.all())

    def unequal(self, query_class: Ints, key_class: Ints, count: int) -> Iterator[Selection]:
        """Yields the pairs whose classes differ, as an equality for each bit that may be the first to."""
        for bit in reversed(range((count - 1).bit_length())):
            yield self.equal((query_class >> bit) ^ 1, key_class >> bit, (count >> bit) + 2)

    def arrange(self, intervals: Intervals) -> tuple[Indices, Indices, Intervals]:
        """Sorts both sides by class, and carries over intervals that were in the keys' own order.

        Returns the queries that see a key, the keys, and those queries' intervals.
        """
        queries = self.queries.by_class or self.queries
        keys = self.keys.by_class or self.keys
        if len(queries.tokens) < intervals.lo.shape[1] or queries is not self.queries:
            intervals = intervals[queries.tokens]
        if not self.untouched_keys:
            places = (keys.classes << 32) + keys.tokens
            base = queries.classes << 32
            intervals = Intervals.between(
                *(np.searchsorted(places, base + end) for end in (intervals.lo, intervals.hi))
            )
        occupied = intervals.occupied
        if occupied.all():
            return queries.tokens, keys.tokens, intervals.tidy()
        return queries.tokens[occupied], keys.tokens, intervals[np.flatnonzero(occupied)].tidy()
