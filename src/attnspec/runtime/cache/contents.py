"""A pool with its tables, and how the host lays them out anew: without dead keys, and with spare slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import cache as layout
from attnspec.backends.cache import PAGE_SIZE, CacheTables, Means
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify import liveness
from attnspec.compiler.simplify.liveness import block_sizes
from attnspec.runtime.cache import means as block_means
from attnspec.runtime.cache.pool import Pool, Slab, idle_slots, slab_sizes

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
        means=tuple(block_means.no_means(size, k) for size in needs.block_sizes),
    )
    return Contents(Pool(()), tables, np.tile([-1, -1, 0], (1, len(k), 1)))


@torch.inference_mode(False)
def laid_out(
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
        means=tuple(block_means.resized(each, start, end) for each in means),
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
