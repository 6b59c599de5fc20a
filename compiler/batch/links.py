"""Tables of links: the shapes that they may have, and the row that each query reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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


def check_one_reading(
    readers: Sequence[ir.Links],
    row_counts: Mapping[str, int],
    call: CallQueries,
    queries: Callable[[], Tokens],
) -> None:
    """Raises ValueError if the rows of a table could count from the text's start or from the call's.

    A table with a row for each of the call's queries stands for the last rows of a whole one. Were that
    unclear, the result would depend on how a text is cut into calls. `queries` gives all of the call's.
    """
    for node in readers:
        rows = row_counts.get(node.table)
        if not rows:  # as where an analysis has no table; a query that reads an empty one raises
            continue
        if node.by_slot and rows != call.slots:
            # A whole table covers the padding too, and so is longer than any later call.
            check_rows(node, 1, rows, call.first + call.slots, call)
        may_be_by_query = not isinstance(node.query_block, ir.Const) or node.query_block.value == 1
        if not node.by_slot and may_be_by_query and call.first and rows == call.slots:
            _check_own_rows(node.table, queries(), call)


def _check_own_rows(name: str, queries: Tokens, call: CallQueries) -> None:
    """Checks a table that is read by position, and has as many rows as a later call has queries."""
    slot = queries.values.get(OWN_SLOT, queries.column - call.first)
    if (queries.position == slot).all():
        return  # each query reads the same row either way
    could_be_whole = queries.position.max() < call.slots
    if could_be_whole or (queries.position != call.first + slot).any():
        raise ValueError(
            f"input '{name}' has as many rows as the call has queries, {call.slots}, and with padding or "
            f"documents it is unclear which row is whose. For a row for each token, write `links({name}, "
            "by_slot=true)`. For a row for each position, pass the whole table, with a spare row if it has "
            f"just {call.slots}"
        )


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
