"""`links` and `random` as intervals of keys."""

from __future__ import annotations

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Ints
from attnspec.compiler.ir import random_links
from attnspec.compiler.ir.errors import PatternError
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.simplify.evaluate import on_tokens

MAX_TOTAL_LINKS = 2**26  # over all the queries of one head


def variant(node: ir.Links | ir.Random, batch: Batch, head: int) -> int:
    """Heads with the same number have the same links."""
    return head * batch.tables[node.table].shape[1] // batch.heads if isinstance(node, ir.Links) else head


def link_intervals(node: ir.Links | ir.Random, layer: Layer, index: KeyIndex, head: int) -> Intervals:
    queries, tables = index.batch.queries, index.batch.tables
    rows_of = node.query_block if isinstance(node, ir.Links) else node.block
    row = queries.position // _size(on_tokens(rows_of, queries, tables))
    opens_row = np.append(True, (np.diff(row) != 0) | (np.diff(queries.document) != 0))
    leaders, row = queries[opens_row], row[opens_row]
    size = _size(on_tokens(node.block, leaders, tables))
    if isinstance(node, ir.Links):
        table = index.batch.table(node.table, head)
        if row.max() >= table.shape[1]:
            raise ValueError(
                f"input '{node.table}' has {table.shape[1]} rows; expected at least {row.max() + 1}"
            )
        _check_total(table.shape[2], len(queries))
        blocks = table[leaders.row if len(table) > 1 else 0, row].T
    else:
        available = row + 1 if layer.causal else -(-leaders.length // size)
        count = np.maximum(on_tokens(node.count, leaders, tables), 0)
        _check_total(int(np.minimum(count, available).max()), len(queries))
        seed = on_tokens(node.seed, leaders, tables)
        blocks = random_links.draw(seed, layer.number, head, row, available, count)
    if not len(blocks):
        return Intervals(index.whole.lo, index.whole.lo)
    blocks = np.sort(np.clip(blocks, -1, MAX_TOKENS), axis=0)
    position = index.batch.keys.position
    lo, hi = (index.search(position, leaders.document, edge * size) for edge in (blocks, blocks + 1))
    lo[1:] = np.maximum(lo[1:], hi[:-1])  # a repeated block counts once
    return Intervals.between(lo, hi)[np.cumsum(opens_row) - 1]


def _check_total(links: int, queries: int) -> None:
    if links * queries > MAX_TOTAL_LINKS:
        raise PatternError(
            f"{links:,} links for each of {queries:,} queries is past the limit of "
            f"{MAX_TOTAL_LINKS:,} links a head"
        )


def _size(given: Ints) -> Ints:
    """A size below 1 is a fault, which is reported if a pair reaches it."""
    return np.clip(given, 1, MAX_TOKENS)
