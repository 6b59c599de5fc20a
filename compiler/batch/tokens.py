"""A call's real tokens with their numbers, and the one place that numbers them.

A row of a batch may hold padding, and several documents packed end to end. A token then has several numbers.
Here is a row of 8 with two documents, `a` and `b`, and padding, `_`. The last 3 are the call's queries:

    token               _  a  a  a  _  b  b  b
    attention_mask      0  1  1  1  0  1  1  1
    document_ids        7  7  7  7  7  9  9  9

    column              0  1  2  3  4  5  6  7    its place in the whole row, padding included
    ordinal                0  1  2     3  4  5    how many real tokens of its row come before it
    position               0  1  2     0  1  2    the same within its document: a pattern's `i` or `j`
    length                 3  3  3     3  3  3    the real tokens of its document: a pattern's `n`
    slot, as a key         1  2  3     5  6  7    its index in the tensor that stores it, here k
    slot, as a query                   0  1  2    and here q

A slot differs from the column wherever a tensor holds only part of the row: a short q, a KV cache that has
dropped keys, or one rank's share. Padding is not listed at all, so nothing after this needs to test for it.

With `parents` in place of `document_ids`, a position is a depth in a tree (`trees.py`). All of a row's trees
then count as one document, whose tokens keep the order of their slots.

>>> mask, ids = np.array([[0, 1, 1, 1, 0, 1, 1, 1]]) == 1, np.array([[7, 7, 7, 7, 7, 9, 9, 9]])
>>> tokens = number_tokens(Arrays(8, mask, ids), rows=1)
>>> tokens.column.tolist(), tokens.ordinal.tolist(), tokens.position.tolist()
([1, 2, 3, 5, 6, 7], [0, 1, 2, 3, 4, 5], [0, 1, 2, 0, 1, 2])
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec import stored
from attnspec.compiler.batch.trees import ROOT, Forest

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

MAX_TOKENS = 2**31 - 1  # plans index tokens with 32 bits
# A key of `Tokens.values`, for queries that are placed apart from the keys (see `reading.py`). It holds their
# slots in the call's whole q. No input can have this name.
OWN_SLOT = "#slot"
NODE = "#node"  # likewise, for the tokens of trees: each one's number in `Tokens.forest`


@stored.storable
@dataclass(frozen=True, eq=False)
class Tokens:
    """Real tokens, sorted by document and then by position. Each array is int64 with one entry a token."""

    row: Ints  # index on the batch axis
    slot: Ints  # index on the length axis of the tensor that stores the token
    ordinal: Ints  # how many real tokens of its row come before it; dropout hashes this
    document: Ints  # rises through the whole batch, so no two rows share one
    position: Ints  # `i` or `j`
    length: Ints  # `n`
    column: Ints  # its slot in the whole sequence, which a bare `i` or `j` reads an input at
    values: Mapping[str, Ints]  # per-token inputs
    forest: Forest | None = None  # the whole of the trees that these are tokens of

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, index: Any) -> Tokens:
        """Returns the tokens that a slice, mask or index array picks."""
        numbers = (array[index] for array in self._numbers)
        values = {name: array[index] for name, array in self.values.items()}
        return Tokens(*numbers, values=values, forest=self.forest)  # type: ignore[misc]

    @staticmethod
    def concatenate(*parts: Tokens) -> Tokens:
        """Returns the tokens of all the parts, in that order."""
        numbers: Any = map(np.concatenate, zip(*(part._numbers for part in parts), strict=True))
        values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
        return Tokens(*numbers, values=values)  # type: ignore[misc]

    @property
    def _numbers(self) -> tuple[Ints, ...]:
        """The fields before `values`, in order."""
        return self.row, self.slot, self.ordinal, self.document, self.position, self.length, self.column

    @property
    def nbytes(self) -> int:
        # Several fields may share one array.
        arrays = {id(array): array for array in (*self._numbers, *self.values.values())}
        return sum(array.nbytes for array in arrays.values()) + (self.forest.nbytes if self.forest else 0)


@stored.storable
@dataclass(frozen=True, eq=False)
class Batch:
    """The queries and keys to join. Either may be any subset of the tokens, stored in any slots."""

    queries: Tokens
    keys: Tokens
    # The inputs that are not per token, in their own dtype. A table of links has four axes:
    # (batch or 1, heads or a divisor, table rows, links).
    tables: Mapping[str, Ints]
    rows: int  # of the batch; 1 if all are laid out alike, and then only the first is listed
    heads: int  # query heads
    query_slots: range = range(0)  # of the call's queries, if they are not just its keys
    extra_keys: int = 0  # slots of keys so far, less those of the call's queries; 0 in a `cross` file

    @property
    def nbytes(self) -> int:
        of_queries = 0 if self.queries is self.keys else self.queries.nbytes
        return self.keys.nbytes + of_queries + sum(table.nbytes for table in self.tables.values())


@dataclass(frozen=True, eq=False)
class Arrays:
    """A call's arrays besides q, k and v, checked but not yet numbered. Each is (batch or 1, length)."""

    length: int
    real: Bools | None = None  # None: no padding
    ids: Ints | None = None  # of documents
    values: Mapping[str, Ints] = field(default_factory=dict)  # per-token inputs
    tables: Mapping[str, Ints] = field(default_factory=dict)  # as in `Batch`
    table_rows: int = 1  # the batch size, if `b` or a table tells the rows apart
    queries: Arrays | None = None  # of queries that are placed apart from the keys
    parents: Ints | None = None  # in the place of `ids`

    @property
    def per_token(self) -> tuple[Bools | Ints | None, ...]:
        """All the arrays with an entry for each token."""
        return self.real, self.ids, self.parents, *self.values.values()

    @property
    def rows(self) -> int:
        """The batch size, or 1 if all rows of the batch are alike."""
        of_queries = self.queries.per_token if self.queries else ()
        for array in (*self.per_token, *of_queries):
            if array is not None and len(array) != 1:
                return len(array)
        return self.table_rows


class LastTokens(NamedTuple):
    """The last real token of each row so far. A row with none has an ordinal and a position of -1."""

    ordinal: Ints
    position: Ints
    id: Ints  # its entry of `document_ids`

    def after_each_slot(self, arrays: Arrays, tokens: Tokens) -> LastTokens:
        """Returns the last real tokens after each slot of a call, as arrays of (rows, length).

        `tokens` are those of `arrays`, numbered on from these. Padding repeats the entry before it:

        >>> last = LastTokens(ordinal=np.array([4]), position=np.array([2]), id=np.array([7]))
        >>> arrays = Arrays(4, real=np.array([[0, 1, 0, 1]]) == 1, ids=np.array([[0, 7, 0, 9]]))
        >>> last.after_each_slot(arrays, number_tokens(arrays, 1, last)).position.tolist()
        [[2, 3, 3, 0]]
        """
        rows = len(self.id)
        ids = self.id[:, None] if arrays.ids is None else arrays.ids
        token_ids = np.broadcast_to(ids, (rows, arrays.length))[tokens.row, tokens.slot]
        # Each row's old last token, then the new tokens. A later token of a row has a higher index here.
        entries = np.concatenate([np.array(self), [tokens.ordinal, tokens.position, token_ids]], 1)
        index = np.repeat(np.arange(rows)[:, None], arrays.length, 1)
        index[tokens.row, tokens.slot] = rows + np.arange(len(tokens))
        return LastTokens(*entries.take(np.maximum.accumulate(index, 1), 1))


def number_tokens(arrays: Arrays, rows: int, after: LastTokens | None = None) -> Tokens:
    """Returns the real tokens of that many rows. A row's start, or a change of id, starts a document.

    With `after`, each row's ordinals and positions go on from that token; `length` counts new tokens only.
    """
    length = arrays.length
    real = arrays.real
    ids = arrays.ids
    shape = rows, length
    if length < 0 or rows * length > MAX_TOKENS:
        raise ValueError(f"got {rows} × {length:,} tokens; expected between 0 and {MAX_TOKENS:,} in all")
    if real is None:
        row = np.repeat(np.arange(rows), length)
        slot = np.tile(np.arange(length), rows)
        ordinal = slot
    else:
        row, slot = map(np.ascontiguousarray, np.nonzero(np.broadcast_to(real, shape)))
        ordinal = np.arange(len(row)) - np.searchsorted(row, np.arange(rows))[row]

    def at_tokens(array: Ints) -> Ints:
        whole = np.broadcast_to(array, shape)
        return whole.ravel() if real is None else whole[row, slot]

    starts_document = ordinal == 0
    if ids is not None:
        token_ids = at_tokens(ids)
        starts_document[1:] |= token_ids[1:] != token_ids[:-1]
    starts = np.flatnonzero(starts_document)
    sizes = np.diff(starts, append=len(row))
    position = ordinal if ids is None else np.arange(len(row)) - np.repeat(starts, sizes)
    document = row if ids is None else np.repeat(np.arange(len(starts)), sizes)
    if after is not None:
        # Only a row's first new document can go on from its last old one.
        continues = (position == ordinal) & (ids is None or token_ids == after.id[row])
        position = position + continues * (after.position[row] + 1)
        ordinal = ordinal + after.ordinal[row] + 1
    token_values = {name: at_tokens(array) for name, array in arrays.values.items()}
    tokens = Tokens(row, slot, ordinal, document, position, np.repeat(sizes, sizes), slot, token_values)
    return tokens if arrays.parents is None else _in_trees(tokens, at_tokens(arrays.parents), length, after)


def _in_trees(tokens: Tokens, parent_slots: Ints, length: int, after: LastTokens | None) -> Tokens:
    """Returns tokens of rows of that length, with their depths for positions. Roots follow `after`."""
    row_start = tokens.row * length
    token_at = np.empty(row_start.max(initial=0) + length, np.int64)
    token_at[row_start + tokens.slot] = np.arange(len(tokens))
    forest, node = Forest.of(np.where(parent_slots == ROOT, ROOT, token_at[row_start + parent_slots]))
    depth = forest.depth[node]
    in_trees = replace(tokens, position=depth, values={**tokens.values, NODE: node}, forest=forest)
    if after is None:
        return in_trees
    # A cache finds a token's document by `ordinal - position`, so here ordinals count along the path too.
    ordinal, position = (last[tokens.row] + 1 + depth for last in (after.ordinal, after.position))
    return replace(in_trees, ordinal=ordinal, position=position)
