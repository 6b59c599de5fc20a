"""Which keys and values one layer holds, and where. Layers that read them through `kv_from` share it.

Terms, here and in the rest of the cache:

- A **column** counts all the tokens that a row has brought, padding included; `length` is the next one.
- An **ordinal** counts a row's real tokens, and a **position** those of one document.
- A **slot** is a place for one token's key and value in the pool of allocator.py.
- A **table** lists each row's slots, for those KV heads whose patterns keep the same keys.
- The **room** is the columns for which each row has a spare slot ready.

Steps fill the room and change the tables on the device (`backends/interface.py` describes those). When it
runs out, the host reads the tables and compacts them: it drops the keys that have died, and makes new room.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import interface as layout
from attnspec.backends.interface import CacheTables, Means
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Ints, Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import spread_ranges
from attnspec.runtime.batch import to_numpy
from attnspec.runtime.cache.allocator import (
    GROWING_ROOM,
    Contents,
    Needs,
    Pool,
    TableKeys,
    Writes,
    compact,
    empty_contents,
    extend,
    laid_out_as,
    pooled,
)
from attnspec.runtime.call import Call
from attnspec.runtime.tracing import is_capturing

_RETIRED = 2**62  # the length in tables that a CUDA graph may still point to: no step has room there


class Copy(NamedTuple):
    """Some of a call's keys, and where in one slab they go. Its values go likewise."""

    slab: int
    places: Tensor
    source: tuple[Any, ...]  # an index of k


@stored.storable
class BlockTable:
    """The cached tokens of the layers that read one set of keys.

    Methods such as `filled` do all that can fail, and return a function that makes the change.
    """

    def __init__(self, readers: Sequence[tuple[Layer, int]], k: Tensor, v: Tensor) -> None:
        """`readers` are the layers, each with its number of query heads. k and v only give the sizes."""
        self.heads = {layer.number: heads for layer, heads in readers}
        self._needs = Needs(readers, k.shape[1])
        self.table_heads = self._needs.table_heads
        self.inputs = self._needs.inputs
        self.contents = empty_contents(self._needs, k, v, readers[0][0].options.bits)
        self.input_bits = dict.fromkeys(self.inputs, 0)  # enough for each input's values so far
        self.taken: dict[int, int] = {}  # the tokens of this step, for each layer that has had them
        self._step: SharedStep
        self.has_had_arrays = False  # a mask or ids, in any call
        self._length = 0
        self._min_length = 0
        self._depth = 0  # the tokens that may be rolled back, as of the last call
        self._reserved = 0  # the column up to which steps were promised room
        self._is_captured = False  # whether a CUDA graph points to the tables
        self._retired: list[Tensor] = []  # the lengths of earlier tables that a graph points to

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state without its ties to CUDA graphs."""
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
        return self.contents.pool.nbytes + sum(means.values.nbytes for means in self.contents.tables.means)

    @property
    def length(self) -> int:
        """The columns so far."""
        if self._is_captured:
            self._catch_up_with_replays()
        return self._length

    @property
    def min_length(self) -> int:
        """The least length that it can be rolled back to."""
        if self._is_captured:
            self._catch_up_with_replays()
        return self._min_length

    def _catch_up_with_replays(self) -> None:
        """Reads the length from the device. Once a step is in a CUDA graph, only the device knows it."""
        counter = self.contents.tables.length
        if is_capturing(counter):
            return
        self._length = int(counter)
        if self._length > self.end_of_room:
            raise ValueError(
                "a CUDA graph was replayed past the room that cache.reserve made, and gave NaN: "
                "start a new cache"
            )
        self._min_length = max(self._min_length, self._length - self._depth)

    @property
    def end_of_room(self) -> int:
        """The length that steps can reach with no help from the host."""
        return self.contents.tables.start + len(self.contents.tables.progress) - 1

    @property
    def end_of_slots(self) -> int:
        """The length at which the spare slots run out: `end_of_room`, before `keep_to_reserved` cuts that."""
        return self.contents.tables.start + self.contents.tables.spare.shape[2]

    def has_room(self, tokens: int) -> bool:
        return self.contents.tables.start <= self.length <= self.end_of_room - tokens

    def make_room(self, tokens: int) -> None:
        """Compacts the tables, with room for at least that many tokens and for all that were reserved."""
        listed = self.listed()
        if all(len(of_table) == self.batch_size * self.length for of_table in listed):
            tokens = max(tokens, GROWING_ROOM // self.batch_size)
        self.narrowed(listed, tokens)()

    def narrowed(self, listed: Sequence[Tokens], room: int = 0) -> Callable[[], None]:
        """Returns a function that keeps only the live ones of these tokens, with at least that room."""
        old = self.contents
        room = max(room, self._reserved - self.length)
        new, _ = compact(old, self._needs, listed, self.history(), old.tables.means, self.length, room)
        return lambda: self._replace_contents(new)

    def can_split_into(self, table_heads: Sequence[list[int]]) -> bool:
        """Returns whether tables with these heads could take the place of the present ones."""
        with_heads = [heads for heads in table_heads if heads]
        are_parts = all(
            any(heads == [head for head in whole if head in heads] for whole in self.table_heads)
            for heads in with_heads
        )
        return are_parts and table_heads == with_heads + [heads for heads in self.table_heads if not heads]

    def refilled(
        self, parts: Sequence[TableKeys], history: Ints, means: Sequence[Means], length: int
    ) -> Callable[[], None]:
        """Returns a function that replaces all the cached keys by those of `parts`. Only it changes anything.

        Each part becomes a table, so KV heads that shared one before may now have their own.
        """
        needs = self._needs.split([part.heads for part in parts])
        contents, listed = pooled(self.contents, needs, parts)
        new, _ = compact(contents, needs, listed, history, means, length, self._reserved - length)

        def change() -> None:
            self._replace_contents(new)
            self._needs = needs
            self.table_heads = needs.table_heads
            self._length = length
            self._min_length = length + 1 - len(history)

        return change

    def reserve(self, tokens: int) -> None:
        """Makes room for that many more tokens, which later compactions keep."""
        if not self.has_room(tokens):
            self.make_room(tokens)
        self._reserved = max(self._reserved, self.length + tokens)

    def keep_to_reserved(self) -> None:
        """Cuts the room down to what was reserved, before a CUDA graph is captured.

        Inputs are checked only at the capture, against all the room. They need cover no more than that.
        """
        tables = self.contents.tables
        if not self._is_captured and tables.start <= self._length < self._reserved < self.end_of_room:
            progress = tables.progress[: self._reserved - tables.start + 1]
            self.contents = replace(self.contents, tables=replace(tables, progress=progress))

    def is_last_reader(self) -> bool:
        """Returns whether only one layer has yet to take this step: the one that is being called."""
        return len(self.taken) + 1 == len(self.heads)

    def join_step(self, call: Call, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Checks a call of one of several readers, and returns all their inputs so far in this step."""
        if not self.taken:
            self._step = SharedStep(call)
        return self._step.join(call, inputs)

    def advance(self, tokens: int, depth: int) -> None:
        """Counts tokens whose keys have been stored. The last `depth` tokens can be rolled back."""
        counter = self.contents.tables.length
        self._depth = depth
        self._length += tokens
        if is_capturing(counter):
            self._is_captured = True
            counter.add_(tokens)
        else:
            self._min_length = max(self._min_length, self._length - depth)
            counter.fill_(self._length)

    def rollback(self, tokens: int) -> None:
        self._length = self.length - tokens
        tables = self.contents.tables
        if self._is_captured and self._length < tables.start:  # the graph has no room for those columns
            with torch.inference_mode(False):
                tables = replace(tables, length=tables.length.clone())
            self._replace_contents(replace(self.contents, tables=tables))
        tables.length.fill_(self._length)

    def has_ended_much(self, tokens: int) -> bool:
        """Returns whether a step of that many tokens has ended documents that fill much of the pool."""
        tables = self.contents.tables
        first = self._length - tables.start
        progress = to_numpy(tables.progress)[[first, first + tokens]]  # before the step, and after it
        in_ended_documents = progress[..., layout.LAST_ORDINAL] - progress[..., layout.LAST_POSITION]
        before, after = in_ended_documents.sum(1)
        return after - before > max(self.contents.pool.size // 8, 64)

    def history(self) -> Ints:
        """Returns each row's last real token, as in `Contents.history`, from `min_length` to `length`."""
        length = self.length
        tables = self.contents.tables
        on_host = self.contents.history
        steps = max(length - tables.start, 0)
        on_device = to_numpy(tables.progress[1 : steps + 1, :, : layout.FIRST_ENTRIES])
        first = tables.start + 1 - len(on_host)
        return np.concatenate([on_host, on_device])[self._min_length - first : length + 1 - first]

    def listed(self) -> list[Tokens]:
        """Returns each table's tokens, read from the device. Their documents have `document_labels`."""
        length = self.length
        tables = self.contents.tables
        entries = to_numpy(tables.progress[max(length - tables.start, 0), :, layout.FIRST_ENTRIES :]).T
        fields = to_numpy(tables.tokens)
        by_table = []
        for slots, counts in zip(to_numpy(tables.slots), entries, strict=True):
            slot = slots[np.arange(slots.shape[1]) < counts[:, None]].astype(np.int64)
            row = np.repeat(np.arange(len(counts)), counts)
            position, column, ordinal, *values = fields.take(slot, 1)
            inputs = dict(zip(self.inputs, values, strict=True))
            documents = document_labels(row, ordinal, position)
            # Causal patterns do not read a document's length, so the position stands in for it.
            tokens = Tokens(row, slot, ordinal, documents, position, position, column, inputs)
            if length < tables.start:  # it was rolled back past the last compaction
                tokens = tokens[column < length]
            by_table.append(tokens)
        return by_table

    def live(self) -> list[Tokens]:
        """Returns those of `listed` that may still be needed. The others only wait for a compaction."""
        oldest = self.history()[0]
        return [self._needs.alive(table, x, oldest, self.min_length) for table, x in enumerate(self.listed())]

    def read(self, table: int, slots: Ints, k: Tensor, v: Tensor | None = None) -> None:
        """Copies a table's slots, which are (rows, count), to that table's heads of k and v."""
        heads = to_device(np.array(self.table_heads[table], np.int64), k.device)[:, None]
        for slab, picked, in_slab in self.contents.pool.by_slab(slots.ravel()):
            row, place, slot = to_device(np.stack([*np.divmod(picked, slots.shape[1]), in_slab]), k.device)
            values = None if slab.values is None or v is None else slab.values.index_select(1, slot)
            keys, values = self.contents.tables.unpacked(slab.keys.index_select(1, slot), values)
            k[row, heads, place] = keys
            if v is not None:
                v[row, heads, place] = values

    def take_values_apart(self) -> None:
        """Gives the values memory of their own, where so far they were the keys' leading columns."""
        old = self.contents
        with torch.inference_mode(False):
            pool = old.pool.with_own_values(old.tables.listed.v.shape[3])
            pages = to_device(pool.pages(), self.device)
            tables = replace(old.tables, values_in_keys=False, pages=pages, length=old.tables.length.clone())
        self._replace_contents(Contents(pool, tables, old.history))

    def reordered(self, indices: Ints) -> Callable[[], None]:
        """Returns a function that makes row `r` what row `indices[r]` was. No key is copied."""
        old = self.contents
        tables = old.tables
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
        history = self.history()[:, indices]
        room = self._reserved - self.length
        new, _ = compact(old, self._needs, listed, history, means, self.length, room, may_move=False)
        return lambda: self._replace_contents(new)

    def filled(
        self, listed: Sequence[Tokens], history: Ints, means: Sequence[Means], k: Tensor, v: Tensor, end: int
    ) -> Callable[[], None]:
        """Returns a function that replaces the contents by the listed tokens, as `compact` takes them.

        The new ones' keys and values are in k and v, as they are stored, and `end` is the length with them.
        """
        room = self._reserved - end
        return self._writing(*compact(self.contents, self._needs, listed, history, means, end, room), k, v)

    def extended(
        self, new: Tokens, history: Ints, means: Sequence[Means], k: Tensor, v: Tensor, end: int
    ) -> Callable[[], None] | None:
        """Returns what `filled` would for the old tokens and the `new`, or None if `extend` cannot serve."""
        if not self.length or self.length != self.contents.tables.start:
            return None
        laid_out = extend(self.contents, self._needs, new, history, means, end, self._reserved - end)
        return None if laid_out is None else self._writing(*laid_out, k, v)

    def _writing(
        self, contents: Contents, writes: Sequence[Writes], k: Tensor, v: Tensor
    ) -> Callable[[], None]:
        """Returns a function that takes these contents, with their new keys and values from k and v."""
        old_slabs = {id(slab.keys) for slab in self.contents.pool.slabs}
        # A new slab is filled at once. An old one's free slots may hold keys that die only with this change.
        waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        for number, places, index in self._copies(contents.pool, writes):
            slab = contents.pool.slabs[number]
            for target, of_call in (slab.keys, k), (slab.values, v):
                if target is None:
                    continue
                if id(slab.keys) in old_slabs:
                    waiting.append((target, places, of_call[index]))
                else:
                    target.index_copy_(1, places, of_call[index])

        def change() -> None:
            for target, places, vectors in waiting:
                target.index_copy_(1, places, vectors)
            self._replace_contents(contents)

        return change

    def _copies(self, pool: Pool, writes: Sequence[Writes]) -> Iterator[Copy]:
        """Yields the copies that make each table's writes."""
        numbers = {id(slab): number for number, slab in enumerate(pool.slabs)}
        for kv_heads, (row, source, slots) in zip(self.table_heads, writes, strict=True):
            if not kv_heads:
                continue
            heads = to_device(np.array(kv_heads, np.int64), self.device)[:, None]
            for slab, picked, in_slab in pool.by_slab(slots):
                rows, sources, places = to_device(
                    np.stack([row[picked], source[picked], in_slab]), self.device
                )
                index: tuple[Any, ...] = rows, heads, sources
                first, last = picked[[0, -1]]
                is_run = row[first] == row[last] and source[last] - source[first] == len(picked) - 1
                if is_run and len(heads) == self.contents.tables.heads.shape[1]:  # a view spares a copy
                    index = int(row[first]), slice(None), slice(int(source[first]), int(source[last]) + 1)
                yield Copy(numbers[id(slab)], places, index)

    def for_equal_layer(self, number: int, k: Tensor, v: Tensor) -> BlockTable:
        """Returns the block table of another layer, after a first call like the only one that this has had.

        Working out where keys go takes far longer than attending to a short prompt, so equal layers do it
        once.
        """
        derived = self.contents.tables.derived
        if Copy not in derived:
            writes = [Writes(tokens.row, tokens.column, tokens.slot) for tokens in self.listed()]
            derived[Copy] = list(self._copies(self.contents.pool, writes))
        other = object.__new__(BlockTable)
        vars(other).update(vars(self), taken={}, _retired=[], contents=laid_out_as(self.contents))
        other.heads = dict.fromkeys([number], *self.heads.values())
        for slab, places, index in derived[Copy]:
            _, keys, values = other.contents.pool.slabs[slab]
            assert values is not None
            keys.index_copy_(1, places, k[index])
            values.index_copy_(1, places, v[index])
        return other

    def _move_rows(self, moved: Contents) -> None:
        """Takes contents that differ from the present ones only in the order of their rows."""
        tables = self.contents.tables
        if self._is_captured:  # the graph has these tensors' addresses
            for old, new in zip(_tensors_with_rows(tables), _tensors_with_rows(moved.tables), strict=True):
                old.copy_(new)
            moved = replace(moved, tables=tables)
        self.contents = moved

    def _replace_contents(self, contents: Contents) -> None:
        """Takes new contents. A CUDA graph that points to the old ones finds no room there from now on."""
        if self._is_captured:
            self._retired.append(self.contents.tables.length)
            self._is_captured = False
            self._retired[-1].fill_(_RETIRED)
        self.contents = contents


@stored.storable
class SharedStep:
    """One step of layers that share their keys. The last one stores them for all, so all must bring the same.

    Values are compared on the CPU only: elsewhere that would be a synchronisation.
    """

    def __init__(self, first: Call) -> None:
        self._number = first.pattern.layer.number
        self._count = first.k.shape[2]
        self._first = {name: x if x is None else x.clone() for name, x in _compared_tensors(first).items()}
        self._inputs: dict[str, Tensor] = {}

    def join(self, call: Call, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Raises unless the call is like the first. Returns its inputs together with the earlier calls'."""
        for name, tensor in _compared_tensors(call).items():
            if call.k.shape[2] != self._count or _differ(tensor, self._first[name]):
                raise ValueError(
                    f"layer {call.pattern.layer.number} shares its keys with layer {self._number}, and got "
                    f"another {name}. With kv_from, pass both the same k, v, attention_mask and document_ids"
                )
        self._inputs.update({name: tensor.clone() for name, tensor in inputs.items()})
        return self._inputs


def _compared_tensors(call: Call) -> dict[str, Tensor | None]:
    """Returns what sharers must agree on. Of k and v, the last token stands for all."""
    return {
        "k": call.k.detach()[:, :, -1],
        "v": call.v.detach()[:, :, -1],
        "attention_mask": call.batch.attention_mask,
        "document_ids": call.batch.document_ids,
    }


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    """Returns whether they are known to differ. One row equals its copies, and NaN equals NaN."""
    if a is None or b is None:
        return a is not b
    if a.shape[1:] != b.shape[1:]:
        return True
    return a.is_cpu and b.is_cpu and not bool(((a == b) | (a.isnan() & b.isnan())).all())


def document_labels(row: Ints, ordinal: Ints, position: Ints) -> Ints:
    """Returns a label for each token's document, from its row and first ordinal. They rise, with gaps."""
    return (row << 32) + ordinal - position


def _tensors_with_rows(tables: CacheTables) -> list[Tensor]:
    """Returns the tensors that a reordering of the rows changes."""
    tensors = [tables.slots, tables.progress]
    for means in tables.means:
        tensors += [means.values, means.first]
    return tensors


def _take_rows(tokens: Tokens, indices: Ints, rows: int) -> Tokens:
    """Returns the tokens with row `r` as row `indices[r]` was, of that many rows."""
    starts = np.searchsorted(tokens.row, np.arange(rows + 1))
    row, picked = spread_ranges(starts[indices], starts[indices + 1])
    return replace(tokens[picked], row=row)
