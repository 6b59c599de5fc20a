"""Which tokens one layer's cache remembers, and in which slots. Every change makes a new ledger."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import MAX_TOKENS, Bools, Ints, Tokens, number_tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.liveness import may_be_seen, may_look_ahead

NO_SLOT = -1

# Kept beside the inputs, under names that no input can have.
_COLUMN, _DOCUMENT_ID = "#column", "#document"


class Moves(NamedTuple):
    """Where new tokens go: from `source` on the length axis to `slot`. `row` is None for all rows alike."""

    row: Ints | None
    source: Ints
    slot: Ints


@dataclass(frozen=True, eq=False)
class Columns:
    """What some consecutive tokens bring besides q, k and v. Arrays are (rows or 1, count)."""

    count: int
    real: Bools | None  # None: no padding
    ids: Ints | None
    values: Mapping[str, Ints]

    @property
    def arrays(self) -> tuple[Bools | Ints | None, ...]:
        return self.real, self.ids, *self.values.values()

    def repeat_last(self, count: int) -> Columns:
        """These columns, then the last one over and over until there are `count`."""
        pick = np.minimum(np.arange(count), self.count - 1)
        real = None if self.real is None else self.real[:, pick]
        ids = None if self.ids is None else self.ids[:, pick]
        return Columns(count, real, ids, {name: array[:, pick] for name, array in self.values.items()})

    def holds(self, other: Columns, start: int) -> bool:
        """Whether `other` is the same as these columns from `start` on."""
        if not 0 <= start <= self.count - other.count:
            return False
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            if mine is None or theirs is None:
                if mine is not theirs:
                    return False
            elif not (mine[:, start : start + other.count] == theirs).all():
                return False
        return True


@dataclass(frozen=True, eq=False)
class Ledger:
    """A token has a slot while its key may be seen. It stays listed without one while it may look ahead,
    or is the one that the next token counts on from.
    """

    tokens: Tokens
    rows: int  # 1 while all rows of the batch are alike
    has_documents: bool = False

    @staticmethod
    def empty(layer: Layer) -> Ledger:
        names = (*sorted(layer.token_inputs), _COLUMN, _DOCUMENT_ID)
        return Ledger(number_tokens((1, 0), None, None, dict.fromkeys(names, np.zeros((1, 0), np.int64))), 1)

    @property
    def column(self) -> Ints:
        """Each token's place among all that its row has brought, padding included."""
        return self.tokens.values[_COLUMN]

    @property
    def stored(self) -> Tokens:
        return self.tokens[self.tokens.slot != NO_SLOT]

    def since(self, length: int) -> Tokens:
        """The tokens past the first `length` columns, in the slots of a tensor that starts there."""
        new = self.tokens[self.column >= length]
        return replace(new, slot=new.values[_COLUMN] - length)

    def before(self, length: int) -> Ledger:
        kept = self.column < length
        return self if kept.all() else replace(self, tokens=self.tokens[kept])

    def reorder(self, indices: Ints) -> Ledger:
        starts = np.searchsorted(self.tokens.row, np.arange(self.rows + 1))
        sizes = np.diff(starts)[indices]
        picked = np.arange(sizes.sum()) + np.repeat(starts[indices] - (np.cumsum(sizes) - sizes), sizes)
        tokens = replace(self.tokens[picked], row=np.repeat(np.arange(len(indices)), sizes))
        return replace(self, tokens=_number_documents(tokens), rows=len(indices))

    def extend(self, columns: Columns, length: int, rows: int, first_slot: int) -> Ledger:
        """With the columns' real tokens added after the first `length`, stored from `first_slot` on."""
        if length + columns.count > MAX_TOKENS:
            raise ValueError(f"a cache counts at most {MAX_TOKENS:,} tokens")
        if columns.ids is not None and len(self.tokens) and not self.has_documents:
            raise ValueError("got document_ids, but the cached tokens came without: give them from the start")
        old = self.tokens if rows == self.rows else self.reorder(np.zeros(rows, np.int64)).tokens
        last = _last_of_rows(old, np.ones(len(old), bool), rows)
        ordinal, position, last_id = (
            np.append(array, -1)[last] for array in (old.ordinal, old.position, old.values[_DOCUMENT_ID])
        )
        ids = last_id[:, None] if columns.ids is None else columns.ids
        values = {**columns.values, _COLUMN: length + np.arange(columns.count)[None], _DOCUMENT_ID: ids}
        new = number_tokens((rows, columns.count), columns.real, columns.ids, values)
        continues = (new.position == new.ordinal) & (new.values[_DOCUMENT_ID] == last_id[new.row])
        new = replace(
            new,
            slot=new.slot + first_slot,
            ordinal=new.ordinal + ordinal[new.row] + 1,
            position=new.position + continues * (position[new.row] + 1),
        )
        tokens = Tokens.concatenate(old, new)
        if rows > 1:
            tokens = tokens[np.argsort(tokens.row, kind="stable")]
        return Ledger(_number_documents(tokens), rows, self.has_documents or columns.ids is not None)

    def evict(self, layer: Layer, heads: int, floor: int) -> Ledger:
        """Without what is of no use to the last query before `floor`, or to any that could follow it."""
        tokens, settled = self.tokens, self.column < floor
        anchor = _last_of_rows(tokens, settled, self.rows)[tokens.row]
        current = tokens.document == tokens.document[anchor]
        seen = ~settled | (current & may_be_seen(layer, tokens, tokens.position[anchor], heads))
        listed = ~settled | (seen & (tokens.slot != NO_SLOT)) | (anchor == np.arange(len(tokens)))
        if layer.looks_ahead:
            listed |= current & may_look_ahead(layer, tokens, tokens.position[anchor] + 1, heads)
        if seen.all() and listed.all():
            return self
        return replace(self, tokens=replace(tokens, slot=np.where(seen, tokens.slot, NO_SLOT))[listed])

    def fullest_row(self) -> int:
        return int(np.bincount(self.tokens.row[self.tokens.slot != NO_SLOT]).max(initial=0))

    def rehouse(self, length: int, room: int, page_size: int) -> tuple[Ledger, int]:
        """Move the stored tokens past the first `length` columns to the lowest free slots of their rows.

        Also returns the slots to keep: whole pages, with at least `room`.
        """
        stored = self.tokens.slot != NO_SLOT
        moving = stored & (self.column >= length)
        staying = self.tokens[stored & ~moving]
        capacity = -(-max(room, int(staying.slot.max(initial=0)) + 1) // page_size) * page_size
        free = np.ones((self.rows, capacity), bool)
        free[staying.row, staying.slot] = False
        free_row, free_slot = np.nonzero(free)
        row, slot = self.tokens.row[moving], self.tokens.slot.copy()
        slot[moving] = free_slot[
            np.searchsorted(free_row, row) + np.arange(len(row)) - np.searchsorted(row, row)
        ]
        return replace(self, tokens=replace(self.tokens, slot=slot)), capacity

    def moves(self, length: int) -> Moves:
        """Where the tokens past the first `length` columns are to be written."""
        new = self.tokens[(self.tokens.slot != NO_SLOT) & (self.column >= length)]
        return Moves(new.row if self.rows > 1 else None, new.values[_COLUMN] - length, new.slot)


def _last_of_rows(tokens: Tokens, among: Bools, rows: int) -> Ints:
    """The index of each row's last token among those, or -1."""
    last = np.full(rows, -1)
    at = np.flatnonzero(among)
    at = at[np.diff(tokens.row[at], append=rows) != 0]
    last[tokens.row[at]] = at
    return last


def _number_documents(tokens: Tokens) -> Tokens:
    start = (tokens.row << 32) + tokens.ordinal - tokens.position
    return replace(tokens, document=np.cumsum(np.diff(start, prepend=start[:1]) != 0))
