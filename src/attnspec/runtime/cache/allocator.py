"""The memory of one block table, and `compact`, which drops its dead keys and makes room for new ones.

Keys and values lie in a **pool** of slots. It grows and shrinks by **slabs**, each a whole number of pages,
so growing moves no key. A key is **dead** once `simplify/liveness.py` proves that no later query can see it.
`Contents` never change here: `compact` returns new ones. block_table.py defines the other terms.

Tensors are made outside inference mode, since otherwise they could not be written to outside it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import interface as layout
from attnspec.backends.interface import PAGE_SIZE, CacheTables, Means, statistics_dtype
from attnspec.backends.rounding import lie_in_packed_keys
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Bools, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify import liveness
from attnspec.runtime.batch import to_numpy

MAX_STEP = 64  # tokens; a longer call is a chunk
_LEAST_ROOM = 16
GROWING_ROOM = 64  # over all rows, once steps go on and no key has died: they will fill it
_OWN_SLAB = 128  # slots; a row that needs so many gets a slab that can be freed when the row ends


@stored.storable
class Slab(NamedTuple):
    """One allocation of pages, for the KV heads of one table."""

    table: int
    keys: Tensor  # (heads, slots, dim), as `CacheTables.empty_rows` makes them
    values: Tensor | None  # None: they are the keys' leading columns


class TableKeys(NamedTuple):
    """One table's keys outside any pool, as they are saved or moved. The tokens' slots number them."""

    heads: list[int]  # KV heads, ascending
    tokens: Tokens
    keys: Tensor  # (heads, slots, dim)
    values: Tensor | None  # as in a `Slab`


@stored.storable
class Pool:
    """Slabs, with their slots numbered through. Adding or freeing a slab makes another pool."""

    def __init__(self, slabs: Sequence[Slab]) -> None:
        self.slabs = tuple(slabs)
        self.sizes = np.array([slab.keys.shape[1] for slab in slabs], np.int64)
        self.starts = _starts(self.sizes)
        self.size = int(self.sizes.sum())

    def map(self, change: Callable[[Tensor], Tensor]) -> Pool:
        """Returns a pool of the changed tensors, which must keep their shapes."""
        pool = object.__new__(Pool)
        slabs = [Slab(table, change(k), None if v is None else change(v)) for table, k, v in self.slabs]
        vars(pool).update(vars(self), slabs=tuple(slabs))
        return pool

    def with_own_values(self, width: int) -> Pool:
        return Pool([slab._replace(values=slab.keys[..., :width].contiguous()) for slab in self.slabs])

    @property
    def nbytes(self) -> int:
        return sum(k.nbytes + (0 if v is None else v.nbytes) for _, k, v in self.slabs)

    def slot_tables(self) -> Ints:
        """Returns the table that each slot belongs to."""
        return np.repeat(np.array([slab.table for slab in self.slabs], np.int64), self.sizes)

    def pages(self) -> Ints:
        """Returns `CacheTables.pages`: each page's addresses, and the slots from one head to the next."""
        pages: list[list[int]] = [[], [], []]
        for _, keys, values in self.slabs:
            slots = keys.shape[1]
            for side, tensor in enumerate((keys, keys if values is None else values)):
                first, slot_bytes = tensor.data_ptr(), tensor.shape[2] * tensor.element_size()
                pages[side] += range(first, first + slots * slot_bytes, PAGE_SIZE * slot_bytes)
            pages[2] += [slots] * (slots // PAGE_SIZE)
        return np.array(pages, np.int64)

    def by_slab(self, slots: Ints) -> Iterator[tuple[Slab, Ints, Ints]]:
        """Yields the slots in groups: a slab, the group's indices in `slots`, and its places in the slab."""
        at_once = max(-(-len(slots) // 8), 512)  # copies go through a temporary, which is to be small
        slab_of = np.searchsorted(self.starts, slots, "right") - 1
        order = np.argsort(slab_of, kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(slab_of[order])) + 1):
            for start in range(0, len(run), at_once):
                picked = run[start : start + at_once]
                slab = slab_of[picked[0]]
                yield self.slabs[slab], picked, slots[picked] - self.starts[slab]

    def trimmed(self, is_used: Bools, wanted: Sequence[int]) -> tuple[Pool, Ints]:
        """Returns the pool without the slabs that have no slot in use, and each slot's new number, or -1.

        A table with far more free slots than `wanted[table]` has its emptiest slabs replaced by one full one.
        With an empty `wanted`, no key moves.
        """
        if not self.slabs:
            return self, np.zeros(0, np.int64)
        used = np.add.reduceat(is_used, self.starts, dtype=np.int64)  # of each slab's slots
        slab_tables = np.array([slab.table for slab in self.slabs])
        groups = [
            self._emptiest(np.flatnonzero((slab_tables == table) & (used > 0)), used, free_slots)
            for table, free_slots in enumerate(wanted)
        ]
        stays = used > 0
        for group in groups:
            stays[group] = False
        slabs = [self.slabs[number] for number in np.flatnonzero(stays)]
        is_kept = np.repeat(stays, self.sizes)
        renumbered = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
        size = int(is_kept.sum())
        for group in filter(len, groups):
            slots = np.flatnonzero(is_used & np.repeat(np.isin(np.arange(len(used)), group), self.sizes))
            renumbered[slots] = size + np.arange(len(slots))
            slabs.append(self._gathered(slots))
            size += slabs[-1].keys.shape[1]
        return Pool(slabs), renumbered

    def _emptiest(self, slabs: Ints, used: Ints, wanted: int) -> Ints:
        """Returns the slabs that hold the unwanted free slots, if these are worth moving keys for."""
        free = self.sizes[slabs] - used[slabs]
        excess = free.sum() - wanted
        if excess < _idle_slots(int(used[slabs].sum())):
            return slabs[:0]
        order = np.argsort(-free / self.sizes[slabs], kind="stable")
        return slabs[order[: np.searchsorted(np.cumsum(free[order]), excess) + 1]]

    def _gathered(self, slots: Ints) -> Slab:
        """Returns a new slab with copies of these slots, which ascend and are of one table."""
        table, keys, values = self.slabs[np.searchsorted(self.starts, slots[0], "right") - 1]
        size = int(_whole_pages(np.array(len(slots))))
        keys = keys.new_empty(len(keys), size, keys.shape[2])
        values = None if values is None else values.new_empty(len(keys), size, values.shape[2])
        for slab, picked, in_slab in self.by_slab(slots):
            places = to_device(in_slab, keys.device)
            for target, source in (keys, slab.keys), (values, slab.values):
                if target is not None and source is not None:
                    target[:, picked[0] : picked[-1] + 1] = source.index_select(1, places)
        return Slab(table, keys, values)


@stored.storable
class Needs:
    """What some layers need of the keys that they share. `readers` has each with its query heads."""

    def __init__(self, readers: Sequence[tuple[Layer, int]], kv_heads: int) -> None:
        classes = liveness.head_classes(readers, kv_heads)
        self._forms = list(classes)  # for each table, the predicates that read its keys
        self._ahead = liveness.ahead_forms(readers)
        self.table_heads = list(classes.values())
        if self._ahead:  # the tokens that may still look ahead have a last table, with no head
            self.table_heads.append([])
        specs = [item for layer, _ in readers for item in layer.input_specs.items()]
        names = {name for name, spec in specs if spec.is_per_token or Use.TOKEN in spec.uses}
        self.inputs = tuple(sorted(names))  # those that are kept beside each key
        self.block_sizes = liveness.block_sizes(readers)  # of the means that `top` chooses by

    def split(self, table_heads: Sequence[list[int]]) -> Needs:
        """Returns the same needs for other tables, each of which has some of the heads of one of these."""
        forms = {
            head: form for form, heads in zip(self._forms, self.table_heads, strict=False) for head in heads
        }
        needs = copy.copy(self)
        needs.table_heads = list(table_heads)
        needs._forms = [forms[heads[0]] for heads in table_heads if heads]
        return needs

    def alive(self, table: int, tokens: Tokens, last: Ints, min_length: int) -> Tokens:
        """Returns the table's tokens that may still be needed after a rollback to `min_length`.

        `last` is the history at that length.
        """
        position = last[:, layout.LAST_POSITION]
        is_in_last_document = tokens.ordinal >= (last[:, layout.LAST_ORDINAL] - position)[tokens.row]
        if not self.table_heads[table]:
            is_needed = liveness.may_look_ahead(self._ahead, tokens, position[tokens.row] + 1)
        elif self.keeps_every_key(table, int(tokens.position.max(initial=0)), len(tokens)):
            is_needed = is_in_last_document
        else:
            is_needed = liveness.may_be_seen(self._forms[table], tokens, position[tokens.row])
        stays = (tokens.column >= min_length) | (is_in_last_document & is_needed)
        return tokens if stays.all() else tokens[stays]

    def keeps_every_key(self, table: int, last_position: int, count: int) -> bool:
        """Returns whether it is known that none of a table's `count` keys dies before its document ends."""
        # The proof takes time in the positions, which a table that has dropped keys may have far more of.
        is_worth_it = last_position < count and not self.inputs
        return is_worth_it and liveness.keeps_every_key(self._forms[table], last_position.bit_length())


@dataclass(frozen=True, eq=False)
class Contents:
    """A pool, with the tables that tell kernels what is in it."""

    pool: Pool
    tables: CacheTables
    # (lengths, batch, 3): the ordinal, position and document id of each row's last real token, at each of the
    # last few lengths up to `tables.start`. A row with no token has -1, -1 and 0.
    history: Ints

    def __reduce__(self) -> tuple[Callable[..., Contents], tuple[object, ...]]:
        """Pickles clones, since sending a tensor to another process moves its memory."""
        clone = self._map(Tensor.clone)
        return stored.call, ("cache contents", clone.pool, clone.tables, clone.history)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Contents:
        values = {field.name: getattr(self.tables, field.name) for field in fields(self.tables)}
        changed: dict[str, Any] = {name: change(x) for name, x in values.items() if isinstance(x, Tensor)}
        means = tuple(Means(size, change(x), change(first)) for size, x, first in self.tables.means)
        return Contents(self.pool.map(change), replace(self.tables, means=means, **changed), self.history)


@torch.inference_mode(False)
def _restored(pool: Pool, tables: CacheTables, history: Ints) -> Contents:
    """Returns unpickled contents, with the addresses that their pages have now."""
    contents = Contents(pool, tables, history)._map(lambda x: x.clone() if x.is_inference() else x)
    pages = to_device(contents.pool.pages(), tables.pages.device)
    return replace(contents, tables=replace(contents.tables, pages=pages))


class Writes(NamedTuple):
    """Where one table's new tokens are to be copied."""

    row: Ints
    source: Ints  # the slot in the call's k and v
    slot: Ints  # in the pool


def lie_in_keys(v: Tensor, k: Tensor) -> bool:
    """Returns whether the values are a view of the keys' leading columns, as in latent attention."""
    if v.shape[3] >= k.shape[3] or v.data_ptr() != k.data_ptr():
        return False
    return all(size == 1 or a == b for size, a, b in zip(v.shape, v.stride(), k.stride(), strict=True))


def token_fields(tokens: Tokens, inputs: Sequence[str]) -> list[Ints]:
    """Returns the tokens' arrays in the order of `CacheTables.tokens`."""
    return [tokens.position, tokens.column, tokens.ordinal, *(tokens.values[name] for name in inputs)]


@torch.inference_mode(False)
def empty_contents(needs: Needs, k: Tensor, v: Tensor, bits: tuple[int, int]) -> Contents:
    """Returns contents with no token and no room, for keys and values like these, packed to those bits."""
    rows, kv_heads, _, dim = k.shape
    table_count = len(needs.table_heads)
    nothing = k.new_zeros(0, dtype=torch.int64)
    one_block = rows, kv_heads, 1, dim
    tables = CacheTables(
        dtype=k.dtype,
        dim=dim,
        value_dim=v.shape[3],
        values_in_keys=lie_in_keys(v, k) and lie_in_packed_keys(dim, v.shape[3], *bits),
        bits=bits,
        pages=nothing,
        heads=to_device(_places_of_heads(needs), k.device),
        tokens=nothing.view(layout.FIRST_INPUT + len(needs.inputs), 0),
        slots=nothing.view(table_count, rows, 0).int(),
        spare=nothing.view(table_count, rows, 0).int(),
        progress=nothing.new_zeros(1, rows, layout.FIRST_ENTRIES + table_count),
        start=0,
        length=nothing.new_zeros(1),
        means=tuple(
            Means(size, k.new_zeros(one_block, dtype=statistics_dtype(k.dtype)), nothing.new_zeros(rows))
            for size in needs.block_sizes
        ),
    )
    return Contents(Pool(()), tables, np.tile([-1, -1, 0], (1, rows, 1)))


@torch.inference_mode(False)
def laid_out_as(like: Contents) -> Contents:
    """Returns contents with copies of these tables, which have no means, and with slabs yet to fill."""
    pool = like.pool.map(torch.empty_like)
    old = like.tables
    written = {name: getattr(old, name).clone() for name in ("tokens", "slots", "progress", "length")}
    return Contents(
        pool, replace(old, pages=to_device(pool.pages(), old.pages.device), **written), like.history
    )


def _places_of_heads(needs: Needs) -> Ints:
    """Returns `CacheTables.heads`."""
    places = np.zeros((2, sum(map(len, needs.table_heads))), np.int64)
    for table, heads in enumerate(needs.table_heads):
        places[0, heads] = table
        places[1, heads] = np.arange(len(heads))
    return places


@torch.inference_mode(False)
def pooled(like: Contents, needs: Needs, parts: Sequence[TableKeys]) -> tuple[Contents, list[Tokens]]:
    """Returns contents whose pool has copies of these keys, and each table's tokens, for `compact`."""
    slabs, listed = [], []
    size = 0
    for table, (heads, tokens, keys, values) in enumerate(parts):
        listed.append(replace(tokens, slot=size + tokens.slot))
        count = keys.shape[1]
        if count:
            slab = _empty_slab(like.tables, table, len(heads), int(_whole_pages(np.array(count))))
            for target, source in (slab.keys, keys), (slab.values, values):
                if target is not None and source is not None:
                    target[:, :count] = source
            slabs.append(slab)
            size += slab.keys.shape[1]
    tables = replace(like.tables, heads=to_device(_places_of_heads(needs), like.tables.heads.device))
    return Contents(Pool(slabs), tables, like.history), listed


@torch.inference_mode(False)
def compact(
    old: Contents,
    needs: Needs,
    listed: Sequence[Tokens],
    history: Ints,
    means: Sequence[Means],
    length: int,
    room: int,
    may_move: bool = True,
) -> tuple[Contents, list[Writes]]:
    """Returns contents with the live ones of each table's `listed` tokens, and at least that `room`.

    They share slabs with `old`. A token that is not in the pool yet is listed with `-1 - source` for a slot,
    and the caller copies its key as its table's `Writes` say. `history` ends at `length`. Unless it
    `may_move`, every old key stays in its slab.
    """
    rows = history.shape[1]
    device = old.tables.length.device
    min_length = length + 1 - len(history)
    listed = [needs.alive(table, tokens, history[0], min_length) for table, tokens in enumerate(listed)]
    pool, slots, spare = _allocate(old, needs, listed, rows, room, may_move)
    room = spare.shape[2]

    entries = np.stack([np.bincount(tokens.row, minlength=rows) for tokens in listed])  # (tables, rows)
    slot_lists = np.zeros((len(listed), rows, int(entries.max()) + room), np.int32)
    if max(slot_lists.size, pool.size) >= 2**31:
        raise ValueError(f"a layer's cache lists at most {2**31 - 1:,} slots, over all rows and heads")
    slot_fields = np.zeros((len(old.tables.tokens), pool.size), np.int64)
    writes = []
    for table, (tokens, slot) in enumerate(zip(listed, slots, strict=True)):
        slot_lists[table][np.arange(slot_lists.shape[2]) < entries[table][:, None]] = slot
        for field, values in zip(slot_fields, token_fields(tokens, needs.inputs), strict=True):
            field[slot] = values
        is_new = tokens.slot < 0
        writes.append(Writes(tokens.row[is_new], -1 - tokens.slot[is_new], slot[is_new]))

    tables = replace(
        old.tables,
        pages=to_device(pool.pages(), device),
        tokens=to_device(slot_fields, device),
        slots=to_device(slot_lists, device),
    )
    return Contents(pool, _with_room(tables, spare, entries, history, means, length), history), writes


@torch.inference_mode(False)
def extend(
    old: Contents, needs: Needs, new: Tokens, history: Ints, means: Sequence[Means], length: int, room: int
) -> tuple[Contents, list[Writes]] | None:
    """Returns what `compact` would for the old tokens and the `new`, with no look at the old ones, or None.

    That is possible for the next chunk of one long prompt, if no key dies and no slot is idle. No step may
    have used the room.
    """
    tables = old.tables
    old_count = int(old.history[-1, 0, layout.LAST_ORDINAL]) + 1
    count = old_count + len(new)
    is_one_list = tables.slots.shape[:2] == (1, 1)
    ordinal, position, _ = history[-1, 0]
    is_one_document = ordinal == position == count - 1
    is_full = old.pool.size == old_count + tables.spare.shape[2]
    if not (is_one_list and is_one_document and is_full and needs.keeps_every_key(0, count - 1, count)):
        return None
    if tables.slots.shape[2] != old.pool.size:  # its user has dropped keys, and their slots are idle
        return None

    device = tables.length.device
    spare = to_numpy(tables.spare).ravel()
    missing = len(new) + max(room, _room_for(count)) - len(spare)
    sizes = [int(_whole_pages(np.array(missing)))] if missing > 0 else []
    added = Pool([_empty_slab(tables, 0, len(needs.table_heads[0]), size) for size in sizes])
    free = np.concatenate([spare, old.pool.size + np.arange(added.size)])
    slot, spare = np.split(free, [len(new)])
    tokens = torch.cat([tables.tokens, tables.tokens.new_zeros(len(tables.tokens), added.size)], 1)
    tokens[:, to_device(slot, device)] = to_device(np.stack(token_fields(new, needs.inputs)), device)
    # What follows a row's entries means nothing, so the spare slots can stand there.
    slots = torch.cat([tables.slots[..., :old_count], to_device(free[None, None], device, torch.int32)], 2)
    pages = torch.cat([tables.pages, to_device(added.pages(), device)], 1)
    tables = replace(tables, pages=pages, tokens=tokens, slots=slots)
    tables = _with_room(tables, spare[None, None], np.array([[count]]), history, means, length)
    return Contents(Pool(old.pool.slabs + added.slabs), tables, history), [Writes(new.row, new.slot, slot)]


def _with_room(
    tables: CacheTables, spare: Ints, entries: Ints, history: Ints, means: Sequence[Means], length: int
) -> CacheTables:
    """Returns the tables with a room that starts at `length`. `entries` is (tables, rows)."""
    device = tables.length.device
    _, rows, room = spare.shape
    progress = np.zeros((room + 1, rows, layout.FIRST_ENTRIES + len(entries)), np.int64)
    progress[0] = np.hstack([history[-1], entries.T])
    start_ordinals, end_ordinals = ordinals_with_means(history)
    return replace(
        tables,
        spare=to_device(spare.astype(np.int32), device),
        progress=to_device(progress, device),
        start=length,
        length=to_device(np.array([length]), device),
        means=tuple(resized_means(of_size, start_ordinals, end_ordinals + room) for of_size in means),
    )


def _allocate(
    old: Contents, needs: Needs, listed: Sequence[Tokens], rows: int, room: int, may_move: bool
) -> tuple[Pool, list[Ints], Ints]:
    """Returns a pool for the tokens, each table's slots in it, and spare ones: (tables, rows, >= room)."""
    is_used = np.zeros(old.pool.size, bool)
    for tokens in listed:
        is_used[tokens.slot[tokens.slot >= 0]] = True
    new_counts = [int((tokens.slot < 0).sum()) for tokens in listed]
    old_counts = np.bincount(old.pool.slot_tables()[is_used], minlength=len(listed))
    keys = int(np.dot(old_counts + new_counts, [len(heads) for heads in needs.table_heads]))
    room = max(room, _room_for(keys // (rows * old.tables.heads.shape[1])))

    # Give back the slabs that are not needed.
    wanted = [count + rows * room for count in new_counts] if may_move else []
    pool, renumbered = old.pool.trimmed(is_used, wanted)
    is_free = np.ones(pool.size, bool)
    is_free[renumbered[is_used]] = False
    slot_tables = pool.slot_tables()

    # New tokens take free slots first, and then those of new slabs. What is left of both is spare.
    slabs = list(pool.slabs)
    size = pool.size
    slots, spare = [], []
    for table, tokens in enumerate(listed):
        is_new = tokens.slot < 0
        free = np.flatnonzero(is_free & (slot_tables == table))
        reused, free = np.split(free, [new_counts[table]])
        sizes, fresh = _new_slabs(tokens.row[is_new][len(reused) :], rows * room - len(free))
        slabs += [_empty_slab(old.tables, table, len(needs.table_heads[table]), count) for count in sizes]
        slot = np.empty(len(tokens), np.int64)
        slot[~is_new] = renumbered[tokens.slot[~is_new]]
        slot[is_new] = np.concatenate([reused, size + fresh])
        slots.append(slot)
        spare.append(np.concatenate([free, size + np.delete(np.arange(sum(sizes)), fresh)]))
        size += sum(sizes)
    room = min(min(map(len, spare)) // rows, 2 * room)
    return Pool(slabs), slots, np.stack([free[: rows * room].reshape(rows, room) for free in spare])


def _new_slabs(rows: Ints, spare: int) -> tuple[list[int], Ints]:
    """Returns sizes of slabs for tokens in these ascending rows and for spare slots, and the tokens' slots.

    Row 1 has tokens enough for a slab of its own, and the others share the last:

    >>> sizes, slots = _new_slabs(np.repeat([0, 1, 2], [2, 130, 1]), spare=0)
    >>> sizes, slots[[0, 1, 2, 131, 132]].tolist()
    ([144, 16], [144, 145, 0, 129, 146])
    """
    counts = np.bincount(rows)
    has_own = counts >= _OWN_SLAB
    own_sizes = np.where(has_own, _whole_pages(counts), 0)
    shared = np.where(has_own, 0, counts)
    first_slots = np.where(has_own, _starts(own_sizes), own_sizes.sum() + _starts(shared))
    left_in_own = (own_sizes - counts)[has_own].sum()
    last_size = _whole_pages(shared.sum() + max(spare - left_in_own, 0))
    sizes = [size for size in (*own_sizes.tolist(), int(last_size)) if size]
    return sizes, (first_slots - _starts(counts))[rows] + np.arange(len(rows))


def ordinals_with_means(history: Ints) -> tuple[Ints, Ints]:
    """Returns for each row the start of the oldest document that a rollback could resume, and its own end."""
    start = history[0, :, layout.LAST_ORDINAL] - history[0, :, layout.LAST_POSITION]
    return start, history[-1, :, layout.LAST_ORDINAL] + 1


def blocks_between(size: int, start: Ints, end: Ints) -> tuple[Ints, int]:
    """Returns the number of each row's first block between those ordinals, and the most blocks in a row."""
    first = -(-start // size)
    return first, max(int(((end - 1) // size + 1 - first).max()), 1)


def resized_means(means: Means, start: Ints | None, end: Ints) -> Means:
    """Returns a copy for each row's blocks between those ordinals. With no `start`, it begins where it did.

    A block's number is its last token's ordinal, divided by the size. No two blocks of a row share one, so a
    call that fails or is rolled back leaves nothing to undo.
    """
    size = means.size
    device = means.values.device
    _, kv_heads, old_width, dim = means.values.shape
    old_first = to_numpy(means.first)
    first, width = blocks_between(size, old_first * size if start is None else start, end)
    sources = np.minimum((first - old_first)[:, None] + np.arange(width), old_width - 1)  # new ones: anything
    index = to_device(sources, device)[:, None, :, None].expand(-1, kv_heads, -1, dim)
    return Means(size, means.values.gather(2, index), to_device(first, device))


def most_slots(keys: Sequence[int], length: int) -> int:
    """Returns the most slots, room included, of a row of that length whose KV heads keep so many keys.

    It holds after a prompt and the single tokens that follow, if no head ever kept more keys than now.
    """
    room = _room_for(sum(keys) // len(keys))
    room = max(room, GROWING_ROOM) if min(keys) == length else room
    left_over = max(MAX_STEP - room, 0) + PAGE_SIZE  # of the room that a long step has asked for
    idle = [min(_idle_slots(count), left_over) if count < length else PAGE_SIZE for count in keys]
    return sum(keys) + room * len(keys) + sum(idle)


def _room_for(keys: int) -> int:
    """Returns the room for that many keys. It grows with them, as the time of a compaction does."""
    return max(_LEAST_ROOM, min(keys // 10, 64), keys // 64)


def _idle_slots(keys: int) -> int:
    """Returns the fewest free slots that are worth moving keys for, among that many."""
    return max(keys // 8, PAGE_SIZE)


def _empty_slab(tables: CacheTables, table: int, heads: int, slots: int) -> Slab:
    return Slab(table, *tables.empty_rows(heads, slots))


def _whole_pages(slots: Ints) -> Ints:
    return -(-slots // PAGE_SIZE) * PAGE_SIZE


def _starts(sizes: Ints) -> Ints:
    """Returns where each of these begins if they lie end to end: [2, 3, 1] gives [0, 2, 5]."""
    return np.cumsum(sizes) - sizes
