"""Tables of links: the shapes that they may have, and the row that each query reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch.tokens import OWN_SLOT, Batch, Ints, Tokens


class TableNeeded(ValueError):
    """The answer depends on links that come with a call, and the batch does not hold them."""

    def __init__(self, node: ir.Links) -> None:
        chosen = f"`{node.table}` chooses from a call's q and k"
        super().__init__(
            f"{chosen if isinstance(node, ir.Top) else f'input {node.table!r} is missing'}, "
            "and this needs the links"
        )


class CallQueries(NamedTuple):
    slots: int
    first: int  # the keys so far, less the queries; 0 in a `cross` file

    @staticmethod
    def of(batch: Batch) -> CallQueries:
        return CallQueries(len(batch.query_slots), batch.extra_keys)


def head_links(node: ir.Links, batch: Batch, head: int) -> Ints:
    """(rows or 1, table rows, links)"""
    if node.table not in batch.tables:
        raise TableNeeded(node)
    table = batch.tables[node.table]
    return table[:, head * table.shape[1] // batch.heads]


def with_links(batch: Batch, tables: Mapping[str, Ints], batch_size: int) -> Batch:
    """The batch with these tables too, of four axes. Its rows are set apart if a table tells them apart."""
    batch = replace(batch, tables={**batch.tables, **tables})
    if batch.rows == batch_size or all(len(table) == 1 for table in tables.values()):
        return batch
    documents = int(batch.keys.document.max(initial=0)) + 1

    def for_each_row(tokens: Tokens) -> Tokens:
        row, index = np.divmod(np.arange(batch_size * len(tokens)), max(len(tokens), 1))
        return replace(tokens[index], row=row, document=tokens.document[index] + row * documents)

    return replace(batch, queries=for_each_row(batch.queries), keys=for_each_row(batch.keys), rows=batch_size)


def table_rows(
    node: ir.Links, query_block: int | Ints, rows: int, queries: Tokens, call: CallQueries
) -> Ints:
    """The row of each query in a table of that many. Raises ValueError if they are too few."""
    if has_call_rows(node, query_block, rows, call):
        found = queries.values[OWN_SLOT] if OWN_SLOT in queries.values else queries.column - call.first
    else:
        found = queries.column if node.by_slot else queries.position // query_block
    check_rows(node, query_block, rows, int(found.max(initial=-1)) + 1, call)
    return found


def has_call_rows(node: ir.Links, query_block: int | Ints, rows: int, call: CallQueries) -> bool:
    """Whether a table of that many rows has one for each slot of the call's queries."""
    return rows == call.slots and (node.by_slot or bool(call.first and np.equal(query_block, 1).all()))


def check_rows(node: ir.Links, query_block: int | Ints, rows: int, needed: int, call: CallQueries) -> None:
    if rows < needed:
        or_queries = call.first and has_call_rows(node, query_block, call.slots, call)
        raise ValueError(
            f"input '{node.table}' has {rows} rows; expected at least {needed}"
            + (f", or one for each of the call's {call.slots} queries" if or_queries else "")
        )


def check_link_table(name: str, shape: Sequence[int], kind: str, batch_size: int, heads: int) -> None:
    """`kind` is the name of its dtype."""
    if kind == "bool":
        raise ValueError(
            f"input '{name}' has dtype bool; expected the numbers of the linked blocks, not a mask"
        )
    if not kind.startswith(("int", "uint")) and all(shape):
        raise ValueError(f"input '{name}' has dtype {kind}; expected integers")
    if len(shape) != 2 and (
        len(shape) != 4 or shape[0] not in (1, batch_size) or not shape[1] or heads % shape[1]
    ):
        raise ValueError(
            f"input '{name}' has shape {tuple(shape)}; expected a table of links, (rows, r) or "
            f"(batch, heads, rows, r) with a batch of 1 or {batch_size} and heads that divide {heads}"
        )
