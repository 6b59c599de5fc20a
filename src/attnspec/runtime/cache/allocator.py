"""A pool with its tables, and how the host lays them out anew: without dead keys, and with spare slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import cache as layout
from attnspec.backends.cache import PAGE_SIZE, CacheTables, Means
from attnspec.backends.interface import statistics_dtype
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Bools, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify import liveness
from attnspec.compiler.simplify.liveness import block_sizes
from attnspec.runtime.batch import to_numpy

_OWN_SLAB = 128  # slots; a row that needs so many gets a slab that can be freed when the row ends


@stored.storable
class Slab(NamedTuple):
    """Pages for the KV heads of one table."""

    table: int
    keys: Tensor  # (heads, slots, dim)
    values: Tensor | None  # None: they are the keys' leading columns


@stored.storable
class Pool:
    """Slots are numbered through the slabs. Adding or freeing one makes another pool."""

    def __init__(self, slabs: Sequence[Slab]) -> None:
        self.slabs = tuple(slabs)
        self.sizes = np.array([slab.keys.shape[1] for slab in slabs], np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.size = int(self.sizes.sum())

    def map(self, change: Callable[[Tensor], Tensor]) -> Pool:
        return Pool([Slab(table, change(k), None if v is None else change(v)) for table, k, v in self.slabs])

    @property
    def nbytes(self) -> int:
        return sum(k.nbytes + (0 if v is None else v.nbytes) for _, k, v in self.slabs)

    def tables(self) -> Ints:
        """Each slot's."""
        return np.repeat(np.array([slab.table for slab in self.slabs], np.int64), self.sizes)

    def pages(self) -> Ints:
        """As in `CacheTables`."""
        columns = [
            (k.data_ptr(), v.data_ptr(), k.shape[2] * k.element_size(), v.shape[2] * v.element_size())
            for k, v in ((x.keys, x.keys if x.values is None else x.values) for x in self.slabs)
        ]
        slab = np.repeat(np.arange(len(self.slabs)), self.sizes // PAGE_SIZE)
        own, slot = np.array(columns, np.int64).reshape(-1, 4)[slab].T, np.arange(0, self.size, PAGE_SIZE)
        return np.vstack([own[:2] + own[2:] * (slot - self.starts[slab]), self.sizes[slab]])

    def trimmed(self, is_used: Bools, wanted: Sequence[int] | None) -> tuple[Pool, Ints]:
        """Less the slabs with no slot in use, and each slot's new number, or -1.

        If a table has far more free slots than are `wanted`, the keys of its emptiest slabs move to one.
        """
        if not self.slabs:
            return self, np.zeros(0, np.int64)
        used, tables = np.add.reduceat(is_used, self.starts, dtype=np.int64), self.tables()[self.starts]
        groups = [
            self._emptiest(np.flatnonzero((tables == x) & (used > 0)), used, n)
            for x, n in enumerate(wanted or ())
        ]
        stays = used > 0
        for group in groups:
            stays[group] = False
        slabs, is_kept = (
            [x for x, kept in zip(self.slabs, stays, strict=True) if kept],
            np.repeat(stays, self.sizes),
        )
        renumbered, size = np.where(is_kept, np.cumsum(is_kept) - 1, -1), int(is_kept.sum())
        for group in filter(len, groups):
            slots = np.flatnonzero(is_used & np.repeat(np.isin(np.arange(len(used)), group), self.sizes))
            renumbered[slots] = size + np.arange(len(slots))
            slabs.append(self._gathered(slots))
            size += slabs[-1].keys.shape[1]
        return Pool(slabs), renumbered

    def _emptiest(self, slabs: Ints, used: Ints, wanted: int) -> Ints:
        """Those that hold the free slots which are not wanted, if these are worth moving keys for."""
        free = self.sizes[slabs] - used[slabs]
        excess = free.sum() - wanted
        if excess < idle_slots(int(used[slabs].sum())):
            return slabs[:0]
        order = np.argsort(-free / self.sizes[slabs], kind="stable")
        return slabs[order[: np.searchsorted(np.cumsum(free[order]), excess) + 1]]

    def _gathered(self, slots: Ints) -> Slab:
        table, keys, values = self.slabs[np.searchsorted(self.starts, slots[0], "right") - 1]
        size = int(_whole_pages(np.array(len(slots))))
        keys = keys.new_empty(len(keys), size, keys.shape[2])
        values = None if values is None else values.new_empty(len(keys), size, values.shape[2])
        for slab, some, at in self.by_slab(slots):
            places = to_device(at, keys.device)
            for target, source in (keys, slab.keys), (values, slab.values):
                if target is not None and source is not None:
                    target[:, some[0] : some[-1] + 1] = source.index_select(1, places)
        return Slab(table, keys, values)

    def with_own_values(self, value_dim: int) -> Pool:
        return Pool([slab._replace(values=slab.keys[..., :value_dim].contiguous()) for slab in self.slabs])

    def by_slab(self, slots: Ints) -> Iterator[tuple[Slab, Ints, Ints]]:
        """Some of the slots that lie in one slab: their places in `slots`, and in the slab."""
        at_once = max(-(-len(slots) // 8), 512)  # copies go through a temporary, which is to be small
        number = np.searchsorted(self.starts, slots, "right") - 1
        order = np.argsort(number, kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(number[order])) + 1):
            for start in range(0, len(run), at_once):
                some = run[start : start + at_once]
                yield self.slabs[number[some[0]]], some, slots[some] - self.starts[number[some[0]]]


def idle_slots(keys: int) -> int:
    """Fewer free slots than this are not worth moving keys for."""
    return max(keys // 8, PAGE_SIZE)


def slab_sizes(rows: Ints, more: int) -> tuple[list[int], Ints]:
    """New slabs for a token in each of these rows, which ascend, and for `more` spare slots.

    Also gives each token's slot among them.
    """
    counts = np.bincount(rows)
    has_own = counts >= _OWN_SLAB
    own_sizes = _whole_pages(counts) * has_own
    shared = counts * ~has_own
    first = np.where(has_own, np.cumsum(own_sizes) - own_sizes, own_sizes.sum() + np.cumsum(shared) - shared)
    rest = shared.sum() + max(more - (own_sizes - counts)[has_own].sum(), 0)
    sizes = [*own_sizes[has_own].tolist(), int(_whole_pages(rest))]
    return [size for size in sizes if size], (first - np.cumsum(counts) + counts)[rows] + np.arange(len(rows))


def _whole_pages(slots: Ints) -> Ints:
    return -(-slots // PAGE_SIZE) * PAGE_SIZE


def no_means(size: int, k: Tensor) -> Means:
    values = k.new_zeros((*k.shape[:2], 1, k.shape[3]), dtype=statistics_dtype(k.dtype))
    return Means(size, values, k.new_zeros(len(k), dtype=torch.int64))


def resized(means: Means, start: Ints | None, end: Ints) -> Means:
    """A copy for each row's blocks between those ordinals. With no `start`, it begins where it did."""
    size, old, device = means.size, to_numpy(means.first), means.values.device
    first = old if start is None else -(-start // size)
    width = max(int(((end - 1) // size + 1 - first).max()), 1)
    at = to_device(np.minimum((first - old)[:, None] + np.arange(width), means.values.shape[2] - 1), device)
    values = means.values.gather(
        2, at[:, None, :, None].expand(-1, means.values.shape[1], -1, means.values.shape[3])
    )
    return Means(size, values, to_device(first, device))


MAX_STEP = 64  # tokens
_LEAST_ROOM = 16


@stored.storable
class Needs:
    """What some layers need of the keys that they share. `readers` has each with its query heads."""

    def __init__(self, readers: Sequence[tuple[Layer, int]], kv_heads: int) -> None:
        classes = liveness.head_classes(readers, kv_heads)
        self._forms, self._ahead = [*classes], liveness.ahead_forms(readers)
        # The tokens that may still look ahead have a last table, with no head.
        self.table_heads = [*classes.values(), *([[]] if self._ahead else [])]
        specs = [item for layer, _ in readers for item in layer.input_specs.items()]
        self.inputs = tuple(
            sorted({name for name, spec in specs if spec.is_per_token or Use.TOKEN in spec.uses})
        )
        self.block_sizes = block_sizes(readers)

    def alive(self, table: int, tokens: Tokens, last: Ints, min_length: int) -> Tokens:
        """Less what is of no use to each row's `last` token before column `min_length`, or to later ones."""
        position = last[tokens.row, layout.LAST_POSITION]
        is_current = tokens.ordinal >= last[tokens.row, layout.LAST_ORDINAL] - position
        if self.table_heads[table]:
            is_needed = liveness.may_be_seen(self._forms[table], tokens, position)
        else:
            is_needed = liveness.may_look_ahead(self._ahead, tokens, position + 1)
        stays = (tokens.column >= min_length) | (is_current & is_needed)
        return tokens if stays.all() else tokens[stays]


@dataclass(frozen=True, eq=False)
class Contents:
    pool: Pool
    tables: CacheTables
    # (columns, batch, 3): `progress` of the last real token, for the columns up to `tables.start`
    history: Ints

    def __reduce__(self) -> tuple[Callable[..., Contents], tuple[Any, ...]]:
        """As clones: sending a tensor to another process moves its memory."""
        clone = self._map(Tensor.clone)
        return stored.call, ("cache contents", clone.pool, clone.tables, clone.history)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Contents:
        given = {each.name: getattr(self.tables, each.name) for each in fields(self.tables)}
        changed: dict[str, Any] = {name: change(x) for name, x in given.items() if isinstance(x, Tensor)}
        means = tuple(Means(size, change(x), change(first)) for size, x, first in self.tables.means)
        return Contents(self.pool.map(change), replace(self.tables, means=means, **changed), self.history)


@torch.inference_mode(False)
def _restored(pool: Pool, tables: CacheTables, history: Ints) -> Contents:
    own = Contents(pool, tables, history)._map(lambda x: x.clone() if x.is_inference() else x)
    pages = to_device(own.pool.pages(), tables.pages.device)
    return replace(own, tables=replace(own.tables, pages=pages))


class Writes(NamedTuple):
    """One table's new tokens."""

    row: Ints
    source: Ints  # the slot in the call
    slot: Ints  # in the pool


def lie_in_keys(v: Tensor, k: Tensor) -> bool:
    """Whether the values are a view of the keys' leading columns, as in latent attention."""
    if v.shape[3] >= k.shape[3] or v.data_ptr() != k.data_ptr():
        return False
    return all(size == 1 or a == b for size, a, b in zip(v.shape, v.stride(), k.stride(), strict=True))


def token_fields(tokens: Tokens, inputs: Sequence[str]) -> list[Ints]:
    """In the order of `CacheTables.tokens`."""
    return [tokens.position, tokens.column, tokens.ordinal, *(tokens.values[name] for name in inputs)]


@torch.inference_mode(False)  # such tensors could not be written to outside it
def no_contents(needs: Needs, k: Tensor, v: Tensor) -> Contents:
    heads, count = np.zeros((2, k.shape[1]), np.int64), len(needs.table_heads)
    for table, own in enumerate(needs.table_heads):
        heads[0, own], heads[1, own] = table, np.arange(len(own))
    nothing = k.new_zeros(0, dtype=torch.int64)
    tables = CacheTables(
        dtype=k.dtype,
        dim=k.shape[3],
        value_dim=v.shape[3],
        values_in_keys=lie_in_keys(v, k),
        pages=nothing,
        heads=to_device(heads, k.device),
        tokens=nothing.view(layout.FIRST_INPUT + len(needs.inputs), 0),
        slots=nothing.view(count, len(k), 0).int(),
        spare=nothing.view(count, len(k), 0).int(),
        progress=nothing.new_zeros(1, len(k), layout.FIRST_ENTRIES + count),
        start=0,
        length=nothing.new_zeros(1),
        means=tuple(no_means(size, k) for size in needs.block_sizes),
    )
    return Contents(Pool(()), tables, np.tile([-1, -1, 0], (1, len(k), 1)))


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
    """New contents with at least that room. `old` does not change, and shares its slabs with them.

    A new token is listed with `-1 - source` for a slot. `history` ends at column `length`.
    """
    rows, device = history.shape[1], old.tables.length.device
    listed = [needs.alive(table, x, history[0], length + 1 - len(history)) for table, x in enumerate(listed)]
    pool, slots, spare = _allocated(old, needs, listed, rows, room, may_move)
    room = spare.shape[2]
    entries = np.stack([np.bincount(tokens.row, minlength=rows) for tokens in listed])
    lists = np.zeros((len(listed), rows, int(entries.max()) + room), np.int32)
    if max(lists.size, pool.size) >= 2**31:
        raise ValueError(f"a layer's cache lists at most {2**31 - 1:,} slots, over all rows and heads")
    columns, writes = np.zeros((len(old.tables.tokens), pool.size), np.int64), []
    for own, counts, tokens, slot in zip(lists, entries, listed, slots, strict=True):
        own[np.arange(own.shape[1]) < counts[:, None]] = slot
        for column, values in zip(columns, token_fields(tokens, needs.inputs), strict=True):
            column[slot] = values
        is_new = tokens.slot < 0
        writes.append(Writes(tokens.row[is_new], -1 - tokens.slot[is_new], slot[is_new]))
    progress = np.zeros((room + 1, rows, old.tables.progress.shape[2]), np.int64)
    progress[0] = np.hstack([history[-1], entries.T])
    start = history[0, :, layout.LAST_ORDINAL] - history[0, :, layout.LAST_POSITION]
    end = history[-1, :, layout.LAST_ORDINAL] + 1 + room
    tables = replace(
        old.tables,
        pages=to_device(pool.pages(), device),
        tokens=to_device(columns, device),
        slots=to_device(lists, device),
        spare=to_device(spare.astype(np.int32), device),
        progress=to_device(progress, device),
        start=length,
        length=to_device(np.array([length]), device),
        means=tuple(resized(each, start, end) for each in means),
    )
    return Contents(pool, tables, history), writes


def _allocated(
    old: Contents, needs: Needs, listed: Sequence[Tokens], rows: int, room: int, may_move: bool
) -> tuple[Pool, list[Ints], Ints]:
    """A pool for these tokens, each table's slots in it, and the spare ones: (tables, rows, room or more)."""
    is_used = np.zeros(old.pool.size, bool)
    for tokens in listed:
        is_used[tokens.slot[tokens.slot >= 0]] = True
    table_of = old.pool.tables()
    new_counts = [int((tokens.slot < 0).sum()) for tokens in listed]
    keys = sum(
        len(heads) * (int((is_used & (table_of == table)).sum()) + new_counts[table])
        for table, heads in enumerate(needs.table_heads)
    )
    room = max(room, _room_for(keys // (rows * old.tables.heads.shape[1])))
    pool, renumbered = old.pool.trimmed(is_used, [x + rows * room for x in new_counts] if may_move else None)
    used, table_of, is_used = renumbered[is_used], pool.tables(), np.zeros(pool.size, bool)
    is_used[used], renumbered = True, np.append(renumbered, -1)

    slabs, size, slots, spare = [*pool.slabs], pool.size, [], []
    for table, tokens in enumerate(listed):
        new, free = np.flatnonzero(tokens.slot < 0), np.flatnonzero(~is_used & (table_of == table))
        reused, free = free[: len(new)], free[len(new) :]
        sizes, fresh = slab_sizes(tokens.row[new[len(reused) :]], rows * room - len(free))
        slabs += [_empty_slab(old.tables, table, len(needs.table_heads[table]), count) for count in sizes]
        slots.append(renumbered[np.maximum(tokens.slot, -1)])
        slots[-1][new] = np.concatenate([reused, size + fresh])
        spare.append(np.concatenate([free, size + np.delete(np.arange(sum(sizes)), fresh)]))
        size += sum(sizes)
    room = min(min(map(len, spare)) // rows, 2 * room)
    return Pool(slabs), slots, np.stack([each[: rows * room].reshape(rows, room) for each in spare])


def most_slots(keys: Sequence[int], length: int) -> int:
    """At most, for one row of that length whose KV heads keep so many keys each: with the spare room.

    It holds after a prompt and the single tokens that follow, if no head ever kept more keys than now.
    """
    room = _room_for(sum(keys) // len(keys))
    left_over = max(MAX_STEP - room, 0) + PAGE_SIZE  # of the room that a long step has asked for
    return sum(x + room + (min(idle_slots(x), left_over) if x < length else PAGE_SIZE) for x in keys)


def _room_for(keys: int) -> int:
    """Laying out takes time in the number of keys, so a share of them to spare keeps a step's cost even."""
    return max(_LEAST_ROOM, min(keys // 10, 64), keys // 64)


def _empty_slab(tables: CacheTables, table: int, heads: int, slots: int) -> Slab:
    keys = torch.empty(heads, slots, tables.dim, dtype=tables.dtype, device=tables.length.device)
    values = None if tables.values_in_keys else keys.new_empty(heads, slots, tables.value_dim)
    return Slab(table, keys, values)
