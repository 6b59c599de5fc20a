"""Which tokens one layer's cache holds, and in which slots. Every change makes a new table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import MAX_TOKENS, Arrays, Bools, Ints, LastTokens, Tokens, number_tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.liveness import may_be_seen, may_look_ahead

NO_SLOT = -1

_DOCUMENT_ID = "#document"  # kept beside the inputs, under a name that none can have


class Writes(NamedTuple):
    """Where new tokens go: from `source` on the length axis to `slot`. `row` is None for all rows alike."""

    row: Ints | None
    source: Ints
    slot: Ints


@dataclass(frozen=True, eq=False)
class SlotTable:
    """A token has a slot while its key may be seen. It stays listed without one while it may look ahead,
    or is the one that the next token counts on from.
    """

    tokens: Tokens
    rows: int  # 1 while all rows of the batch are alike

    @staticmethod
    def empty(input_names: Iterable[str]) -> SlotTable:
        values = dict.fromkeys((*input_names, _DOCUMENT_ID), np.zeros((1, 0), np.int64))
        return SlotTable(number_tokens(Arrays(0, values=values), 1), 1)

    @property
    def stored(self) -> Tokens:
        return self.tokens[self.tokens.slot != NO_SLOT]

    def since(self, length: int) -> Tokens:
        """The tokens past the first `length` columns, in the slots of a tensor that starts there."""
        new = self.tokens[self.tokens.column >= length]
        return replace(new, slot=new.column - length)

    def before(self, length: int) -> SlotTable:
        kept = self.tokens.column < length
        return self if kept.all() else replace(self, tokens=self.tokens[kept])

    def reorder(self, indices: Ints) -> SlotTable:
        starts = np.searchsorted(self.tokens.row, np.arange(self.rows + 1))
        sizes = np.diff(starts)[indices]
        picked = np.arange(sizes.sum()) + np.repeat(starts[indices] - (np.cumsum(sizes) - sizes), sizes)
        tokens = replace(self.tokens[picked], row=np.repeat(np.arange(len(indices)), sizes))
        return replace(self, tokens=_number_documents(tokens), rows=len(indices))

    def extend(self, arrays: Arrays, length: int, first_slot: int) -> SlotTable:
        """With the arrays' real tokens after the first `length` columns, stored from `first_slot` on."""
        if length + arrays.length > MAX_TOKENS:
            raise ValueError(f"a cache counts at most {MAX_TOKENS:,} tokens")
        rows = max(self.rows, arrays.rows)
        old = self.tokens if rows == self.rows else self.reorder(np.zeros(rows, np.int64)).tokens
        at = _last_of_rows(old, np.ones(len(old), bool), rows)
        ordinal, position = (np.append(column, -1)[at] for column in (old.ordinal, old.position))
        last = LastTokens(ordinal, position, np.append(old.values[_DOCUMENT_ID], 0)[at])
        ids = last.id[:, None] if arrays.ids is None else arrays.ids
        values = {**arrays.values, _DOCUMENT_ID: ids}
        new = number_tokens(replace(arrays, values=values), rows, last)
        tokens = Tokens.concatenate(old, replace(new, slot=new.slot + first_slot, column=new.slot + length))
        if rows > 1:
            tokens = tokens[np.argsort(tokens.row, kind="stable")]
        return SlotTable(_number_documents(tokens), rows)

    def evict(self, layer: Layer, heads: int, min_length: int) -> SlotTable:
        """Without what is of no use to the last query before column `min_length`, or to any after it."""
        tokens, final = self.tokens, self.tokens.column < min_length
        last_final = _last_of_rows(tokens, final, self.rows)[tokens.row]
        current = tokens.document == tokens.document[last_final]
        seen = ~final | (current & may_be_seen(layer, tokens, tokens.position[last_final], heads))
        listed = ~final | (seen & (tokens.slot != NO_SLOT)) | (last_final == np.arange(len(tokens)))
        if layer.looks_ahead:
            listed |= current & may_look_ahead(layer, tokens, tokens.position[last_final] + 1, heads)
        if seen.all() and listed.all():
            return self
        return replace(self, tokens=replace(tokens, slot=np.where(seen, tokens.slot, NO_SLOT))[listed])

    def most_stored(self) -> int:
        return int(np.bincount(self.tokens.row[self.tokens.slot != NO_SLOT]).max(initial=0))

    def allocate(self, length: int, slots: int, page_size: int) -> tuple[SlotTable, int]:
        """Move the stored tokens past the first `length` columns to the lowest free slots of their rows.

        Also returns the slots to keep: whole pages, with at least `slots`.
        """
        stored = self.tokens.slot != NO_SLOT
        moving = stored & (self.tokens.column >= length)
        staying = self.tokens[stored & ~moving]
        capacity = -(-max(slots, int(staying.slot.max(initial=0)) + 1) // page_size) * page_size
        free = np.ones((self.rows, capacity), bool)
        free[staying.row, staying.slot] = False
        free_row, free_slot = np.nonzero(free)
        row, slot = self.tokens.row[moving], self.tokens.slot.copy()
        slot[moving] = free_slot[
            np.searchsorted(free_row, row) + np.arange(len(row)) - np.searchsorted(row, row)
        ]
        return replace(self, tokens=replace(self.tokens, slot=slot)), capacity

    def writes(self, length: int) -> Writes:
        """Where the tokens past the first `length` columns are to be written."""
        new = self.tokens[(self.tokens.slot != NO_SLOT) & (self.tokens.column >= length)]
        return Writes(new.row if self.rows > 1 else None, new.column - length, new.slot)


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
