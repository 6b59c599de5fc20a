"""Finds what each indivisible condition of a predicate, an **atom**, is on a given batch.

The predicate is in normal form (`simplify/normalize.py`), so a comparison reads `key side OP query side`.
The values on the batch decide its kind, and not the way it was written:

    Intervals      j <= i - 4            the key side only rises or only falls, so a search finds the keys
    QueryFilter    x[i] != 0             it reads the query alone
    KeyFilter      j % 128 >= 120        it reads the key alone
    SameClass      j % 8 == i % 8        an equality, whose keys lie together once they are sorted
    Band           x[j] <= x[i] + 3      the key side goes up and down
    Window         ok[i - j]             it reads only offsets; `windows.py` finds these
    LinkAtom       links(t)              a few blocks of keys for each query
    Opaque         i * j < 50000         none of these

`branching.py` combines the atoms into passes. Links are read here only for analyses, and where kernels cannot
follow them at run time.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Bools, Ints, Tokens
from attnspec.compiler.batch.links import CallQueries, draw_links, head_links, seed_from_head, table_rows
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import Intervals, shared_ranks
from attnspec.compiler.planner.trees import LIMIT, ON_PATH, Levels
from attnspec.compiler.printer import expression_text
from attnspec.compiler.simplify.evaluate import on_tokens

_MAX_FILTER_RUNS = 3  # a key filter with no more runs than this in any document counts as a range

FEW_RUNS = 16  # so many intervals for each query are better than a mask
LEAST_FILLED = 0.2  # of a tile. With less, kernels take its keys singly
MAX_TOTAL_LINKS = 2**26  # over all the queries of one head


@dataclass(frozen=True, eq=False)
class QueryFilter:
    """Holds on all the pairs of the queries that pass."""

    passes: Bools


@dataclass(frozen=True, eq=False)
class KeyFilter:
    """Holds on all the pairs of the keys that pass."""

    passes: Bools


@dataclass(frozen=True, eq=False)
class SameClass:
    """Holds where the query's class is the key's. Classes are below `count`."""

    query: Ints
    key: Ints
    count: int


@dataclass(frozen=True, eq=False)
class Dimension:
    """A key side that goes up and down, such as a coordinate. Each key's value is held as its rank."""

    name: str
    distinct: Ints  # its values, ascending
    rank: Ints  # for each key, an index into those


@dataclass(frozen=True, eq=False)
class Band:
    """Holds for the keys whose rank in the dimension is within the query's intervals."""

    dimension: Dimension
    ranks: Intervals


@dataclass(frozen=True, eq=False)
class Window:
    """Holds where the key's number less the query's, from 0 up to `size`, lies in one of some runs."""

    query: Ints
    key: Ints
    edges: Ints  # where each run starts and stops, in turn
    size: int
    points: Ints  # the queries' coordinates, (axes, queries)
    run_lengths: Ints  # along each axis, on average

    @property
    def is_flat(self) -> bool:
        """Whether it has one axis only, as a condition on the distance has."""
        return len(self.points) == 1

    @property
    def offsets(self) -> int:
        """The number of offsets at which it holds."""
        return int((self.edges[1::2] - self.edges[::2]).sum())

    @property
    def is_scattered(self) -> bool:
        """Whether it has one axis, and too few of the offsets within its reach to fill tiles."""
        return self.is_flat and self.offsets < LEAST_FILLED * (self.edges[-1] - self.edges[0])

    @property
    def dilation(self) -> int:
        """The greatest step that divides the distances between all its offsets, if it has one axis."""
        starts = self.edges[::2]
        is_dilated = self.is_flat and self.offsets == len(starts) > 1
        return int(np.gcd.reduce(starts - starts[0])) if is_dilated else 1

    def undilated(self) -> tuple[SameClass, Window]:
        """Returns an equality and a window with less between its offsets, which together are this one."""
        step = self.dilation
        query, query_class = np.divmod(self.query + self.edges[0], step)
        key, key_class = np.divmod(self.key, step)
        starts = (self.edges[::2] - self.edges[0]) // step
        window = replace(self, query=query, key=key, edges=np.setxor1d(starts, starts + 1))
        return SameClass(query_class, key_class, step), window

    def opposite(self) -> Window:
        return replace(self, edges=np.setxor1d(self.edges, [0, self.size]))


class LinkAtom:
    """`links` or `random`: intervals too, but they differ by head and from one query to the next."""


class Opaque:
    """No structure that the planner knows."""


Atom = Intervals | QueryFilter | KeyFilter | SameClass | Band | Window | LinkAtom | Opaque


def atoms_of(node: ir.Condition, known: Container[ir.Condition] = ()) -> Iterator[ir.Condition]:
    """Yields the atoms of a normal form. A part that is `known`, or that reads one side only, is one atom."""
    if node in known:
        yield node
    elif isinstance(node, ir.Not):
        yield from atoms_of(node.term, known)
    elif isinstance(node, ir.And | ir.Or) and ir.is_mixed(node):
        for term in node.terms:
            yield from atoms_of(term, known)
    elif not isinstance(node, ir.Truth):
        yield node


def is_opaque(atom: ir.Condition) -> bool:
    """Returns whether the atom reads both the query and the key, and could not be solved for the key."""
    if isinstance(atom, ir.AnyLinks) or not ir.is_mixed(atom):
        return False
    return not isinstance(atom, ir.Compare) or "i" in ir.axes(atom.left) or "j" in ir.axes(atom.right)


class KeyIndex:
    """The keys of a batch in their own order, searchable by document and by any value that rises in it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        queries, keys = batch.queries, batch.keys
        # Each document's first key, and for each query all the keys of its document.
        self.starts = np.searchsorted(keys.document, np.arange(queries.document[-1] + 2))
        self.whole = Intervals.between(self.starts[queries.document], self.starts[queries.document + 1])
        self._continues = keys.document[1:] == keys.document[:-1]  # the next key is of the same document
        self._dimensions: dict[ir.Expr, Dimension] = {}
        self._gapless = not ((np.diff(keys.position) != 1) & self._continues).any()
        # What a pair must meet besides the predicate. It matters in one level of a tree (`trees.py`).
        self.on_path: ir.Condition = ON_PATH if LIMIT in queries.values else ir.TRUE

    @cached_property
    def levels(self) -> tuple[Levels, list[KeyIndex]]:
        """The levels of a batch of trees, and an index for each."""
        levels = Levels.of(self.batch)
        return levels, [*map(KeyIndex, levels.batches)]

    def classify(self, node: ir.Condition) -> Atom:
        """Returns what an atom is on this batch."""
        queries, keys, tables = self.batch.queries, self.batch.keys, self.batch.tables
        if is_opaque(node):
            return Opaque()
        if isinstance(node, ir.AnyLinks):
            return LinkAtom()
        if "j" not in ir.axes(node):
            return self._query_filter(on_tokens(node, queries, tables).astype(bool))
        if "i" not in ir.axes(node):
            return self._key_filter(on_tokens(node, keys, tables).astype(bool))
        assert isinstance(node, ir.Compare)
        return self._join(node.op, node.left, on_tokens(node.right, queries, tables))

    def narrowed(self, intervals: Intervals, condition: ir.Condition) -> Intervals:
        """Returns the intervals cut to those terms of an `And` that are intervals too."""
        for term in condition.terms if isinstance(condition, ir.And) else ():
            node = term.term if isinstance(term, ir.Not) else term
            atom = self.classify(node) if isinstance(node, ir.Compare) else None
            if isinstance(atom, Intervals):
                intervals &= atom if node is term else atom.complement(self.whole)
        return intervals

    def rises(self, values: Ints) -> bool:
        """Returns whether these values of the keys never fall within a document."""
        return not ((values[1:] < values[:-1]) & self._continues).any()

    def search(
        self, values: Ints, document: Ints, target: Ints, side: Literal["left", "right"] = "left"
    ) -> Ints:
        """Returns `searchsorted` within each document, for keys' `values` that never fall within one."""
        keys = self.batch.keys
        if self._gapless and np.may_share_memory(values, keys.position):  # a subtraction will do
            start, end = self.starts[document], self.starts[document + 1]
            first = keys.position[np.minimum(start, len(keys) - 1)]
            ahead = np.minimum(np.maximum(target, -1), 2**62) - first + (side == "right")
            return start + np.minimum(np.maximum(ahead, 0), end - start)
        if values.min() < -(2**30) or values.max() > 2**30:  # ranks fit beside the document in 64 bits
            ranks, values, _ = shared_ranks(np.ravel(target), values)
            target = ranks.reshape(np.shape(target))
        # One search serves all documents, once each is lifted above the one before.
        target = np.minimum(np.maximum(target, -(2**30) - 1), 2**31)
        return np.searchsorted((keys.document << 32) + values, (document << 32) + target, side)

    def _join(self, op: str, key_side: ir.Expr, query: Ints) -> Atom:
        """Classifies `key_side op query`, given each query's value. `op` is "==", "<" or "<="."""
        document, position = self.batch.queries.document, self.batch.queries.position
        key = on_tokens(key_side, self.batch.keys, self.batch.tables)
        keys_rise = self.rises(key)
        if op == "==":
            goes_on = (np.diff(document) == 0) & (np.diff(position) > 0)  # in a tree, positions also fall
            if keys_rise and not ((query[1:] < query[:-1]) & goes_on).any():
                start = self.search(key, document, query, "left")
                return Intervals.between(start, self.search(key, document, query, "right"))
            query, key, count = shared_ranks(query, key)
            small = np.min_scalar_type(count)  # a predicate may have dozens of these atoms
            return SameClass(query.astype(small), key.astype(small), count)
        if keys_rise:
            end = self.search(key, document, query, "left" if op == "<" else "right")
            return Intervals.between(self.whole.lo, end)
        if self.rises(~key):  # ~ reverses the order, and cannot overflow
            start = self.search(~key, document, ~query, "right" if op == "<" else "left")
            return Intervals.between(start, self.whole.hi)
        if key_side not in self._dimensions:
            ranked = np.unique(key, return_inverse=True)
            self._dimensions[key_side] = Dimension(expression_text(key_side), *ranked)
        dimension = self._dimensions[key_side]
        end = np.searchsorted(dimension.distinct, query, "left" if op == "<" else "right")
        return Band(dimension, Intervals.between(np.zeros_like(end), end))

    def _query_filter(self, passes: Bools) -> Atom:
        """Returns a filter, or plain intervals if all the queries pass or none does."""
        if passes.all():
            return self.whole
        return QueryFilter(passes) if passes.any() else Intervals(self.whole.lo, self.whole.lo)

    def _key_filter(self, passes: Bools) -> Atom:
        """Returns the keys that pass as intervals if they are a few runs, as `j < 4` is, else as a filter."""
        joined = passes[1:] & passes[:-1] & self._continues
        lo = np.flatnonzero(passes & ~np.append(False, joined))
        hi = np.flatnonzero(passes & ~np.append(joined, False)) + 1
        first_run = np.searchsorted(lo, self.starts)
        most = max(int(np.diff(first_run).max()), 1)
        if most > _MAX_FILTER_RUNS:
            return KeyFilter(passes)
        run = np.minimum(first_run[:-1] + np.arange(most)[:, None], len(lo))
        # Runs of later documents collapse onto this document's end.
        ends = (np.minimum(np.append(end, len(passes))[run], self.starts[1:]) for end in (lo, hi))
        return Intervals.between(*ends)[self.batch.queries.document]


def link_intervals(node: ir.AnyLinks, layer: Layer, index: KeyIndex, head: int) -> Intervals:
    """Returns each query's linked keys on that head, with an interval for each link."""
    queries, tables = index.batch.queries, index.batch.tables
    if isinstance(node, ir.Links):
        table = head_links(node, index.batch, head)
        query_block = block_size(node.query_block, queries, tables)
        row = table_rows(node, query_block, table.shape[1], queries, CallQueries.of(index.batch))
    else:
        row = queries.position // block_size(node.block, queries, tables)
    # Neighbouring queries with the same row have the same links, so the first of them leads for all.
    opens_row = np.append(True, (np.diff(row) != 0) | (np.diff(queries.document) != 0))
    leaders = queries[opens_row]
    row = row[opens_row]
    if isinstance(node, ir.Links):
        _check_total(table.shape[2], len(queries))
        blocks = table[leaders.row if len(table) > 1 else 0, row].T
    else:
        seed, available, count = draw_arguments(node, layer, leaders, tables)
        _check_total(int(count.max()), len(queries))
        blocks = draw_links(seed, layer.number, head, row, available, count)
    if not len(blocks):
        return Intervals(index.whole.lo, index.whole.lo)
    blocks = np.sort(np.clip(blocks, -1, MAX_TOKENS), axis=0)
    size = block_size(node.block, leaders, tables)
    position = index.batch.keys.position
    lo, hi = (index.search(position, leaders.document, edge * size) for edge in (blocks, blocks + 1))
    lo[1:] = np.maximum(lo[1:], hi[:-1])  # a repeated block counts once
    return Intervals.between(lo, hi)[np.cumsum(opens_row) - 1]


def draw_arguments(
    node: ir.Random, layer: Layer, queries: Tokens, tables: Mapping[str, Ints]
) -> tuple[Ints, Ints, Ints]:
    """Returns each query's seed, the number of blocks that it draws from, and how many of them it takes."""
    seed = seed_from_head(on_tokens(node.seed, queries, tables), layer.number, node.first_head)
    last_key = queries.position if layer.causal else queries.length - 1
    available = last_key // block_size(node.block, queries, tables) + 1
    return seed, available, np.clip(on_tokens(node.count, queries, tables), 0, available)


def _check_total(links: int, queries: int) -> None:
    if links * queries > MAX_TOTAL_LINKS:
        raise PatternError(
            f"{links:,} links for each of {queries:,} queries is past the limit of "
            f"{MAX_TOTAL_LINKS:,} links a head"
        )


def block_size(size: ir.Expr, queries: Tokens, tables: Mapping[str, Ints]) -> Ints:
    """Returns a block's size for each query. One below 1 is clamped: it is reported as a fault."""
    return np.clip(on_tokens(size, queries, tables), 1, MAX_TOKENS)
