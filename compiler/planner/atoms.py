"""What each indivisible part of a predicate is on a given batch: a range, filter, class, band or link."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import (
    MAX_TOKENS,
    Batch,
    Bools,
    CallQueries,
    Ints,
    TableNeeded,
    Tokens,
    head_links,
    table_rows,
)
from attnspec.compiler.ir import PatternError, random_links
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import Intervals, shared_ranks
from attnspec.compiler.simplify.evaluate import on_tokens

_MAX_FILTER_RUNS = 3  # a key filter with no more runs than this in any document counts as a range


@dataclass(frozen=True, eq=False)
class QueryFilter:
    passes: Bools


@dataclass(frozen=True, eq=False)
class KeyFilter:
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
    distinct: Ints
    rank: Ints


@dataclass(frozen=True, eq=False)
class Band:
    """Holds for the keys whose rank in the dimension is within the query's intervals."""

    dimension: Dimension
    ranks: Intervals


class Linked:
    """`links` or `random`: intervals too, but they differ by head and from one query to the next."""


class Opaque:
    """No structure that the planner knows."""


Atom = Intervals | QueryFilter | KeyFilter | SameClass | Band | Linked | Opaque


def atoms_of(node: ir.Condition, known: Container[ir.Condition] = ()) -> Iterator[ir.Condition]:
    """The parts of a normalised predicate, taking whatever is `known` or reads one side as a whole."""
    if node in known:
        yield node
    elif isinstance(node, ir.Not):
        yield from atoms_of(node.term, known)
    elif isinstance(node, ir.And | ir.Or) and len(ir.axes(node)) == 2:
        for term in node.terms:
            yield from atoms_of(term, known)
    elif not isinstance(node, ir.Truth):
        yield node


def is_opaque(atom: ir.Condition) -> bool:
    if isinstance(atom, ir.Links | ir.Random) or len(ir.axes(atom)) < 2:
        return False
    return not isinstance(atom, ir.Compare) or "i" in ir.axes(atom.left) or "j" in ir.axes(atom.right)


class KeyIndex:
    """The keys of a batch in their own order, searchable by document and by any value that rises in it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        queries, keys = batch.queries, batch.keys
        self.starts = np.searchsorted(keys.document, np.arange(queries.document[-1] + 2))
        self.whole = Intervals.between(self.starts[queries.document], self.starts[queries.document + 1])
        self._continues = keys.document[1:] == keys.document[:-1]
        self._dimensions: dict[ir.Expr, Dimension] = {}
        self._gapless = not ((np.diff(keys.position) != 1) & self._continues).any()

    def classify(self, node: ir.Condition) -> Atom:
        queries, keys, tables = self.batch.queries, self.batch.keys, self.batch.tables
        if is_opaque(node):
            return Opaque()
        if isinstance(node, ir.Links | ir.Random):
            return Linked()
        if "j" not in ir.axes(node):
            return self._query_filter(on_tokens(node, queries, tables).astype(bool))
        if "i" not in ir.axes(node):
            return self._key_filter(on_tokens(node, keys, tables).astype(bool))
        assert isinstance(node, ir.Compare)
        return self._join(node.op, node.left, on_tokens(node.right, queries, tables))

    def narrowed(self, intervals: Intervals, condition: ir.Condition) -> Intervals:
        """Cut to the ranges among the terms of a conjunction."""
        for term in condition.terms if isinstance(condition, ir.And) else ():
            node = term.term if isinstance(term, ir.Not) else term
            if isinstance(node, ir.Compare) and isinstance(atom := self.classify(node), Intervals):
                intervals &= atom if node is term else atom.complement(self.whole)
        return intervals

    def search(self, values: Ints, document: Ints, target: Any, side: Any = "left") -> Ints:
        """`searchsorted` within each document, for keys' `values` that never fall within one."""
        keys = self.batch.keys
        if self._gapless and np.may_share_memory(values, keys.position):
            start, end = self.starts[document], self.starts[document + 1]
            first = keys.position[np.minimum(start, len(keys) - 1)]
            ahead = np.minimum(np.maximum(target, -1), 2**62) - first + (side == "right")
            return start + np.minimum(np.maximum(ahead, 0), end - start)
        if values.min() < -(2**30) or values.max() > 2**30:
            ranks, values, _ = shared_ranks(np.ravel(target), values)
            target = ranks.reshape(np.shape(target))
        # One search serves all documents, once each is lifted above the one before.
        target = np.minimum(np.maximum(target, -(2**30) - 1), 2**31)
        return np.searchsorted((keys.document << 32) + values, (document << 32) + target, side)

    def _join(self, op: str, key_side: ir.Expr, query: Ints) -> Atom:
        queries, key = self.batch.queries, on_tokens(key_side, self.batch.keys, self.batch.tables)
        rising = not ((key[1:] < key[:-1]) & self._continues).any()
        if op == "==":
            if not rising or ((query[1:] < query[:-1]) & (np.diff(queries.document) == 0)).any():
                query, key, count = shared_ranks(query, key)
                small = np.min_scalar_type(count)  # a predicate may have dozens of these atoms
                return SameClass(query.astype(small), key.astype(small), count)
            return Intervals.between(
                *(self.search(key, queries.document, query, side) for side in ("left", "right"))
            )
        if rising:
            end = self.search(key, queries.document, query, "left" if op == "<" else "right")
            return Intervals.between(self.whole.lo, end)
        if not ((key[1:] > key[:-1]) & self._continues).any():  # ~ reverses the order, and cannot overflow
            start = self.search(~key, queries.document, ~query, "right" if op == "<" else "left")
            return Intervals.between(start, self.whole.hi)
        if key_side not in self._dimensions:
            ranked = np.unique(key, return_inverse=True)
            self._dimensions[key_side] = Dimension(expression_text(key_side), *ranked)
        dimension = self._dimensions[key_side]
        end = np.searchsorted(dimension.distinct, query, "left" if op == "<" else "right")
        return Band(dimension, Intervals.between(np.zeros_like(end), end))

    def _query_filter(self, passes: Bools) -> Atom:
        if passes.all():
            return self.whole
        return QueryFilter(passes) if passes.any() else Intervals(self.whole.lo, self.whole.lo)

    def _key_filter(self, passes: Bools) -> Atom:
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


MAX_TOTAL_LINKS = 2**26  # over all the queries of one head


def variant(node: ir.Links | ir.Random, batch: Batch, head: int) -> int:
    """Heads with the same number have the same links."""
    if isinstance(node, ir.Random):
        return head
    if node.table not in batch.tables:
        raise TableNeeded(node)
    return head * batch.tables[node.table].shape[1] // batch.heads


def link_intervals(node: ir.Links | ir.Random, layer: Layer, index: KeyIndex, head: int) -> Intervals:
    queries, tables = index.batch.queries, index.batch.tables
    if isinstance(node, ir.Links):
        table, rows_of = head_links(node, index.batch, head), on_tokens(node.query_block, queries, tables)
        row = table_rows(node, block_size(rows_of), table.shape[1], queries, CallQueries.of(index.batch))
    else:
        row = queries.position // block_size(on_tokens(node.block, queries, tables))
    opens_row = np.append(True, (np.diff(row) != 0) | (np.diff(queries.document) != 0))
    leaders, row = queries[opens_row], row[opens_row]
    size = block_size(on_tokens(node.block, leaders, tables))
    if isinstance(node, ir.Links):
        _check_total(table.shape[2], len(queries))
        blocks = table[leaders.row if len(table) > 1 else 0, row].T
    else:
        seed, available, count = draw_arguments(node, layer, leaders, tables)
        _check_total(int(count.max()), len(queries))
        blocks = random_links.draw(seed, layer.number, head, row, available, count)
    if not len(blocks):
        return Intervals(index.whole.lo, index.whole.lo)
    blocks = np.sort(np.clip(blocks, -1, MAX_TOKENS), axis=0)
    position = index.batch.keys.position
    lo, hi = (index.search(position, leaders.document, edge * size) for edge in (blocks, blocks + 1))
    lo[1:] = np.maximum(lo[1:], hi[:-1])  # a repeated block counts once
    return Intervals.between(lo, hi)[np.cumsum(opens_row) - 1]


def draw_arguments(
    node: ir.Random, layer: Layer, queries: Tokens, tables: Mapping[str, Ints]
) -> tuple[Ints, Ints, Ints]:
    """For each query: the seed, the blocks that it draws from, and how many of them it takes."""
    seed, count, size = (on_tokens(x, queries, tables) for x in (node.seed, node.count, node.block))
    available = (queries.position if layer.causal else queries.length - 1) // block_size(size) + 1
    seed = random_links.seed_from_head(seed, layer.number, node.first_head)
    return seed, available, np.clip(count, 0, available)


def _check_total(links: int, queries: int) -> None:
    if links * queries > MAX_TOTAL_LINKS:
        raise PatternError(
            f"{links:,} links for each of {queries:,} queries is past the limit of "
            f"{MAX_TOTAL_LINKS:,} links a head"
        )


def block_size(given: Ints) -> Ints:
    """A size below 1 is a fault, which is reported if a pair reaches it."""
    return np.clip(given, 1, MAX_TOKENS)
