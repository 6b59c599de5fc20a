"""The keys and values of one layer, and of those that read them: what is kept, and where.

Steps change the tables on the device. Now and then the host reads them, drops the keys that have died, and
lays them out anew with more spare slots.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import cache as layout
from attnspec.backends.cache import CacheTables, Means
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Arrays, Ints, LastTokens, Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import spread_ranges
from attnspec.runtime.batch import to_numpy
from attnspec.runtime.cache.allocator import Contents, Needs, compact, no_contents
from attnspec.runtime.call import Call
from attnspec.runtime.tracing import is_capturing


class SharedStep:
    """Values are compared on the CPU only: elsewhere that would be a synchronisation."""

    def __init__(self, first: Call) -> None:
        self._number, self._count = first.pattern.layer.number, first.k.shape[2]
        self._first = {name: x if x is None else x.clone() for name, x in _compared(first).items()}
        self._inputs: dict[str, Tensor] = {}

    def join(self, call: Call, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, x in _compared(call).items():
            if call.k.shape[2] != self._count or _differ(x, self._first[name]):
                raise ValueError(
                    f"layer {call.pattern.layer.number} shares its keys with layer {self._number}, and got "
                    f"another {name}. With kv_from, pass both the same k, v, attention_mask and document_ids"
                )
        self._inputs.update({name: x.clone() for name, x in inputs.items()})
        return self._inputs


def _compared(call: Call) -> dict[str, Tensor | None]:
    k, v = (x.detach()[:, :, -1] for x in (call.k, call.v))
    return {
        "k": k,
        "v": v,
        "attention_mask": call.batch.attention_mask,
        "document_ids": call.batch.document_ids,
    }


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is not b
    if a.shape[1:] != b.shape[1:]:
        return True
    return a.is_cpu and b.is_cpu and not bool(((a == b) | (a != a) & (b != b)).all())


_RETIRED = 2**62  # the length in tables that a CUDA graph may still point to: no step has room there


@stored.storable
class BlockTable:
    """Nothing that is in use changes until `is_writing` is set."""

    has_had_arrays = True  # a mask or ids, in any call; the pickles of earlier releases do not say

    def __init__(self, readers: Sequence[tuple[Layer, int]], k: Tensor, v: Tensor) -> None:
        """`readers` are the layers, each with its query heads."""
        self.heads = {layer.number: heads for layer, heads in readers}
        self._needs = Needs(readers, k.shape[1])
        self.table_heads, self.inputs = self._needs.table_heads, self._needs.inputs
        self.contents = no_contents(self._needs, k, v)
        self.input_bits = dict.fromkeys(self.inputs, 0)  # enough for each input's values
        self.taken: dict[int, int] = {}  # the tokens of this step, for each layer that has had them
        self._step: SharedStep
        self.is_writing = False
        self.has_had_arrays = False
        self._length = self._min_length = self._depth = 0
        self._reserved = 0  # the column up to which steps were promised room
        self._is_captured = False
        self._retired: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_length": self.length,
            "_min_length": self.min_length,
            "_is_captured": False,
            "_retired": [],
        }

    @property
    def device(self) -> torch.device:
        return self.contents.tables.length.device

    @property
    def batch_size(self) -> int:
        return self.contents.history.shape[1]

    @property
    def nbytes(self) -> int:
        return self.contents.pool.nbytes + sum(each.values.nbytes for each in self.contents.tables.means)

    @property
    def length(self) -> int:
        """Once a step is in a CUDA graph, only the device knows it."""
        if self._is_captured and not is_capturing(self.contents.tables.length):
            self._length = int(self.contents.tables.length)
            if self._length > self.end_of_room:
                raise ValueError(
                    "a CUDA graph was replayed past the room that cache.reserve made, and gave NaN: "
                    "start a new cache"
                )
            self._min_length = max(self._min_length, self._length - self._depth)
        return self._length

    @property
    def min_length(self) -> int:
        self.length  # noqa: B018 (replays move both)
        return self._min_length

    @property
    def end_of_room(self) -> int:
        return self.contents.tables.start + len(self.contents.tables.progress) - 1

    @property
    def end_of_slots(self) -> int:
        """The end of the room, but that a capture does not change it."""
        return self.contents.tables.start + self.contents.tables.spare.shape[2]

    def reserve(self, tokens: int) -> None:
        if not self.has_room(tokens):
            self.make_room(tokens)
        self._reserved = max(self._reserved, self.length + tokens)

    def keep_to_reserved(self) -> None:
        """Before a capture. Inputs are checked only then, and need cover no more than was reserved."""
        tables = self.contents.tables
        if not self._is_captured and tables.start <= self._length < self._reserved < self.end_of_room:
            progress = tables.progress[: self._reserved - tables.start + 1]
            self.contents = replace(self.contents, tables=replace(tables, progress=progress))

    def has_room(self, tokens: int) -> bool:
        return self.contents.tables.start <= self.length <= self.end_of_room - tokens

    def join_step(self, call: Call, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For a store that layers share: all their inputs so far in this step."""
        if not self.taken:
            self._step = SharedStep(call)
        return self._step.join(call, inputs)

    def advance(self, tokens: int, depth: int) -> None:
        """After a step, or a chunk that `add` has stored."""
        self.is_writing, self._depth, counter = True, depth, self.contents.tables.length
        self._length += tokens
        if is_capturing(counter):
            self._is_captured = True
            counter.add_(tokens)
        else:
            self._min_length = max(self._min_length, self._length - depth)
            counter.fill_(self._length)

    def rollback(self, tokens: int) -> None:
        self._length = self.length - tokens
        counter = self.contents.tables.length
        if self._is_captured and self._length < self.contents.tables.start:
            with torch.inference_mode(False):
                tables = replace(self.contents.tables, length=counter.clone())
            self._commit(replace(self.contents, tables=tables))
        self.contents.tables.length.fill_(self._length)

    def has_ended_much(self, tokens: int) -> bool:
        """Whether a step of that many has ended documents that fill much of the pool. It reads the device."""
        tables = self.contents.tables
        ends = to_numpy(tables.progress)[self._length - tables.start :: tokens][:2]
        before, after = (ends[..., layout.LAST_ORDINAL] - ends[..., layout.LAST_POSITION]).sum(1)
        return after - before > max(self.contents.pool.size // 8, 64)

    def history(self) -> Ints:
        """That of `Contents`, for the columns from `min_length` to `length`."""
        length, start, before = self.length, self.contents.tables.start, self.contents.history
        since = to_numpy(
            self.contents.tables.progress[1 : max(length - start, 0) + 1, :, : layout.FIRST_ENTRIES]
        )
        first = start + 1 - len(before)
        return np.concatenate([before, since])[self._min_length - first : length + 1 - first]

    def last_tokens(self) -> LastTokens:
        return LastTokens(*self.history()[-1].T)

    def listed(self) -> list[Tokens]:
        """Each table's tokens. Documents have distinct labels that rise, but not in steps of 1."""
        length, tables = self.length, self.contents.tables
        entries = to_numpy(tables.progress[max(length - tables.start, 0), :, layout.FIRST_ENTRIES :]).T
        columns, found = to_numpy(tables.tokens), []
        for slots, counts in zip(to_numpy(tables.slots), entries, strict=True):
            slot = slots[np.arange(slots.shape[1]) < counts[:, None]].astype(np.int64)
            row = np.repeat(np.arange(len(counts)), counts)
            position, column, ordinal, *values = columns.take(slot, 1)
            inputs = dict(zip(self.inputs, values, strict=True))
            documents = document_labels(row, ordinal, position)
            tokens = Tokens(row, slot, ordinal, documents, position, position, column, inputs)
            found.append(tokens if length >= tables.start else tokens[column < length])
        return found

    def read(self, table: int, tokens: Tokens, places: Ints, k: Tensor, v: Tensor | None) -> None:
        """Copy that table's heads of those tokens to their rows of k and v, at those places."""
        heads = to_device(np.array(self.table_heads[table], np.int64), k.device)[:, None]
        for slab, some, at in self.contents.pool.by_slab(tokens.slot):
            row, place, slot = to_device(np.stack([tokens.row[some], places[some], at]), k.device)
            k[row, heads, place] = keys = slab.keys.index_select(1, slot)
            if v is not None:
                v[row, heads, place] = (
                    keys[..., : v.shape[3]] if slab.values is None else slab.values.index_select(1, slot)
                )

    def make_room(self, tokens: int) -> None:
        old, listed, history = self.contents, self.listed(), self.history()
        room = max(tokens, self._reserved - self.length)
        self._commit(compact(old, self._needs, listed, history, old.tables.means, self.length, room)[0])

    def take_values_apart(self) -> None:
        """For values that are no longer a view of their keys."""
        old = self.contents
        with torch.inference_mode(False):
            pool = old.pool.with_own_values(old.tables.value_dim)
            pages, length = to_device(pool.pages(), self.device), old.tables.length.clone()
        self._commit(
            Contents(pool, replace(old.tables, values_in_keys=False, pages=pages, length=length), old.history)
        )

    def reordered(self, indices: Ints) -> Callable[[], None]:
        """A function that reorders the rows. It allocates nothing, and no key is copied."""
        old, tables = self.contents, self.contents.tables
        with torch.inference_mode(False):
            rows = to_device(indices, self.device)
            means = tuple(Means(size, values[rows], first[rows]) for size, values, first in tables.means)
            # Among steps, each row goes on with its own spare slots. Right after a chunk much may be freed.
            if len(indices) == self.batch_size and (self.length > tables.start or self._is_captured):
                moved = replace(
                    tables, slots=tables.slots[:, rows], progress=tables.progress[:, rows], means=means
                )
                return lambda: self._move_rows(Contents(old.pool, moved, old.history[:, indices]))
        listed = [_take_rows(tokens, indices, self.batch_size) for tokens in self.listed()]
        history, room = self.history()[:, indices], self._reserved - self.length
        contents = compact(old, self._needs, listed, history, means, self.length, room, may_move=False)[0]
        return lambda: self._commit(contents)

    def add(
        self,
        listed: list[Tokens],
        new: Tokens,
        arrays: Arrays,
        means: Sequence[Means],
        k: Tensor,
        v: Tensor,
        depth: int,
    ) -> None:
        """Store what stays alive of a chunk. The slots of `new` are those of k and v."""
        history = _with_columns(self.history(), new, arrays)[-depth - 1 :]
        new = replace(new, slot=-1 - new.slot)
        listed = [Tokens.concatenate(tokens, new) for tokens in listed]
        listed = [x[np.argsort(x.row, kind="stable")] if self.batch_size > 1 else x for x in listed]
        end = self.length + arrays.length
        contents, writes = compact(
            self.contents, self._needs, listed, history, means, end, self._reserved - end
        )
        in_use = {id(slab.keys) for slab in self.contents.pool.slabs}
        waiting: list[tuple[Tensor, Tensor, Tensor]] = []  # to go over keys that have only now died
        for heads, (row, source, slots) in zip(self.table_heads, writes, strict=True):
            head = to_device(np.array(heads, np.int64), k.device)[:, None]
            for slab, some, at in contents.pool.by_slab(slots) if heads else ():
                rows, sources, places = to_device(np.stack([row[some], source[some], at]), k.device)
                for target, x in (slab.keys, k), (slab.values, v):
                    if target is not None and id(slab.keys) in in_use:
                        waiting.append((target, places, x[rows, head, sources]))
                    elif target is not None:
                        target.index_copy_(1, places, x[rows, head, sources])
        self.is_writing = True
        for target, places, x in waiting:
            target.index_copy_(1, places, x)
        self._commit(contents)

    def _move_rows(self, moved: Contents) -> None:
        tables = self.contents.tables
        if self._is_captured:  # the graph has these tensors' addresses
            for old, new in zip(_by_row(tables), _by_row(moved.tables), strict=True):
                old.copy_(new)
            moved = replace(moved, tables=tables)
        self.contents = moved

    def _commit(self, contents: Contents) -> None:
        if self._is_captured:
            self._retired.append(self.contents.tables.length)
            self._is_captured = False
            self._retired[-1].fill_(_RETIRED)
        self.contents = contents


def document_labels(row: Ints, ordinal: Ints, position: Ints) -> Ints:
    return (row << 32) + ordinal - position


def _by_row(tables: CacheTables) -> list[Tensor]:
    return [tables.slots, tables.progress, *(x for _, values, first in tables.means for x in (values, first))]


def _take_rows(tokens: Tokens, indices: Ints, rows: int) -> Tokens:
    starts = np.searchsorted(tokens.row, np.arange(rows + 1))
    row, picked = spread_ranges(starts[indices], starts[indices + 1])
    return replace(tokens[picked], row=row)


def _with_columns(history: Ints, new: Tokens, arrays: Arrays) -> Ints:
    rows = history.shape[1]
    ids = history[-1, :, layout.LAST_ID, None] if arrays.ids is None else arrays.ids
    ids = np.broadcast_to(ids, (rows, arrays.length))[new.row, new.slot]
    states = np.vstack([history[-1], np.stack([new.ordinal, new.position, ids], 1)])
    latest = np.tile(np.arange(rows), (arrays.length, 1))
    latest[new.slot, new.row] = rows + np.arange(len(new))
    return np.concatenate([history, states[np.maximum.accumulate(latest)]])
