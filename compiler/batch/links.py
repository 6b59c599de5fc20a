"""Each query's links: its row of a table that comes with the call, or a row that `random` draws.

`links(t, block=64)` shows a query the blocks of 64 keys that its row of the input `t` lists. That row is:

- by position: `i // query_block`, so that every document starts again at row 0;
- with `by_slot=true`: the query's column, so that every token has a row of its own.

A call whose queries are only the last tokens, as in decoding, may pass just their rows in place of the whole
table. These are **call rows**. `tokens.py` defines positions, columns and slots.

The links of `random` come from a hash of the seed, the layer, the head and the row, so every backend draws
the same ones and nothing is stored. Trained models depend on every bit of that; docs/reference/links.md
states it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler import ir
from attnspec.compiler.batch.tokens import OWN_SLOT, Batch, Ints, Tokens

MAX_LINKS = 1024  # a row; sampling takes time in the square of this

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class TableNeeded(ValueError):
    """The answer depends on links that come with a call, and the batch does not hold them."""

    def __init__(self, node: ir.Links) -> None:
        if isinstance(node, ir.Top):
            cause = f"`{node.table}` chooses from a call's q and k"
        else:
            cause = f"input {node.table!r} is missing"
        super().__init__(f"{cause}, and this needs the links")


class CallQueries(NamedTuple):
    """Where all of a call's queries lie, even if a batch lists only some of them."""

    slots: int  # the length of q
    first: int  # the column of its first slot: the keys so far, less the queries; 0 in a `cross` file

    @staticmethod
    def of(batch: Batch) -> CallQueries:
        return CallQueries(len(batch.query_slots), batch.extra_keys)

    def slots_of(self, queries: Tokens) -> Ints:
        """Returns the slot of each of these queries in the call's q."""
        return queries.values.get(OWN_SLOT, queries.column - self.first)


def table_head(node: ir.Links, batch: Batch, head: int) -> int:
    """Returns the head of the node's table that a query head reads. Raises TableNeeded without the table."""
    if node.table not in batch.tables:
        raise TableNeeded(node)
    return head * batch.tables[node.table].shape[1] // batch.heads


def head_links(node: ir.Links, batch: Batch, head: int) -> Ints:
    """Returns one query head's part of the node's table: (batch or 1, table rows, links)."""
    part = table_head(node, batch, head)
    return batch.tables[node.table][:, part]


def with_links(batch: Batch, tables: Mapping[str, Ints], batch_size: int) -> Batch:
    """Returns the batch with these tables too, which have four axes.

    If it listed one row for all and a table tells the rows apart, it now lists the tokens of every row.
    """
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
    """Returns each query's row in a table of that many. Raises ValueError if they are too few."""
    if has_call_rows(node, query_block, rows, call):
        row = call.slots_of(queries)
    else:
        row = queries.column if node.by_slot else queries.position // query_block
    check_rows(node, query_block, rows, int(row.max(initial=-1)) + 1, call)
    return row


def has_call_rows(node: ir.Links, query_block: int | Ints, rows: int, call: CallQueries) -> bool:
    """Returns whether a table of that many rows has one for each slot of the call's queries."""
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
    slot = call.slots_of(queries)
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
    """Raises ValueError if the table has fewer rows than `needed`."""
    if rows < needed:
        or_queries = call.first and has_call_rows(node, query_block, call.slots, call)
        raise ValueError(
            f"input '{node.table}' has {rows} rows; expected at least {needed}"
            + (f", or one for each of the call's {call.slots} queries" if or_queries else "")
        )


def check_link_table(name: str, shape: Sequence[int], dtype: str, batch_size: int, heads: int) -> None:
    """Raises ValueError unless a table of links may have that shape, and the dtype of that name."""
    if dtype == "bool":
        raise ValueError(
            f"input '{name}' has dtype bool; expected the numbers of the linked blocks, not a mask"
        )
    if not dtype.startswith(("int", "uint")) and all(shape):
        raise ValueError(f"input '{name}' has dtype {dtype}; expected integers")
    fits_call = len(shape) == 4 and shape[0] in (1, batch_size) and shape[1] > 0 and heads % shape[1] == 0
    if len(shape) != 2 and not fits_call:
        raise ValueError(
            f"input '{name}' has shape {tuple(shape)}; expected a table of links, (rows, r) or "
            f"(batch, heads, rows, r) with a batch of 1 or {batch_size} and heads that divide {heads}"
        )


def draw_links(seed: ArrayLike, layer: int, head: int, row: Ints, blocks: Ints, count: ArrayLike) -> Ints:
    """Returns min(count, blocks) distinct numbers below `blocks` for each row: (links, rows), -1 for none."""
    count = np.minimum(count, blocks)
    links = int(count.max(initial=0))
    check_link_count(links)
    state = np.zeros(1, np.uint64)
    for word in (seed, layer, head, row):
        state = _absorb(state, word)
    chosen = np.empty((links, len(row)), np.int64)
    # Floyd's sampling: pick from 0 to `top`, which rises by one a step, and take `top` in place of a repeat.
    for step in range(links):
        top = blocks - count + step
        pick = (_absorb(state, step) % (top + 1).astype(np.uint64)).astype(np.int64)
        taken = (chosen[:step] == pick).any(axis=0)
        chosen[step] = np.where(step < count, np.where(taken, top, pick), -1)
    return chosen


def seed_from_head(seed: Ints, layer: int, first_head: int) -> Ints:
    """Returns the seeds under which head `h` draws what head `first_head + h` draws under the given ones.

    A head's number is added to the hash of the seed and the layer, in steps of `_GAMMA`. So this adds
    `first_head` steps to that hash and runs it backwards, and no kernel needs to know of a first head.
    """
    if not first_head:
        return seed
    state = _absorb(_absorb(np.zeros(1, np.uint64), seed), layer)
    state = state + np.array([first_head], np.uint64) * _GAMMA
    state = _unmix(state) - np.array([layer + 1], np.uint64) * _GAMMA
    return (_unmix(state) * _inverse(_GAMMA) - np.uint64(1)).astype(np.int64)


def check_link_count(links: int) -> None:
    """Raises PatternError if that is too many links for a row."""
    if links > MAX_LINKS:
        raise ir.PatternError(f"random would draw {links:,} links a row; the limit is {MAX_LINKS:,}")


def _absorb(state: NDArray[np.uint64], word: ArrayLike) -> NDArray[np.uint64]:
    """Returns SplitMix64's output number `word`, counting from 0, for the seed `state`."""
    x = state + (np.atleast_1d(np.asarray(word, np.int64)).astype(np.uint64) + np.uint64(1)) * _GAMMA
    x = (x ^ (x >> np.uint64(30))) * _MULTIPLIERS[0]
    x = (x ^ (x >> np.uint64(27))) * _MULTIPLIERS[1]
    return x ^ (x >> np.uint64(31))


def _unmix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns the sum `state + (word + 1) * _GAMMA` from which `_absorb` made `x`, by undoing its steps."""
    x = _undo_shift(x, 31) * _inverse(_MULTIPLIERS[1])
    x = _undo_shift(x, 27) * _inverse(_MULTIPLIERS[0])
    return _undo_shift(x, 30)


def _undo_shift(x: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
    """Returns the inverse of `x ^ (x >> bits)`, for 22 bits or more."""
    return x ^ (x >> np.uint64(bits)) ^ (x >> np.uint64(2 * bits))


def _inverse(odd: np.uint64) -> np.uint64:
    """Returns the number whose product with this one is 1, modulo 2**64."""
    return np.uint64(pow(int(odd), -1, 2**64))
