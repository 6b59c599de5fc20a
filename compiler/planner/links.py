"""`links` and `random` as intervals of keys: for analyses, and where kernels cannot follow them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import (
    MAX_TOKENS,
    Batch,
    CallQueries,
    Ints,
    TableNeeded,
    Tokens,
    head_links,
    table_rows,
)
from attnspec.compiler.ir import random_links
from attnspec.compiler.ir.errors import PatternError
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.simplify.evaluate import on_tokens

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
