"""Reads a layer's cached keys, and drops those that its user picks, for `Cache.read` and `Cache.drop`.

KV heads share a table only while they keep the same keys. So a drop that treats them differently splits their
table, and each part gets memory of its own size. block_table.py defines the terms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attnspec.backends import interface as layout
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Bools, Ints, Tokens
from attnspec.runtime.cache.allocator import TableKeys
from attnspec.runtime.cache.block_table import BlockTable


def read(store: BlockTable) -> tuple[Tensor, Tensor, Tensor]:
    """Returns copies of the live keys and values, each in its column, and where there is one."""
    tables = store.contents.tables
    shape = store.batch_size, tables.heads.shape[1], store.length
    k = torch.zeros(*shape, tables.dim, dtype=tables.dtype, device=store.device)
    v = k.new_zeros(*shape, tables.value_dim)
    held = k.new_zeros(shape, dtype=torch.bool)
    for table, tokens in enumerate(store.live()):
        heads, tokens, keys, values = copy_out(store, table, store.table_heads[table], tokens)
        row, column, slot = to_device(np.stack([tokens.row, tokens.column, tokens.slot]), store.device)
        index = row, to_device(np.array(heads, np.int64), store.device)[:, None], column
        k[index], v[index] = (x[:, slot] for x in tables.unpacked(keys, values))
        held[index] = True
    return k, v, held


def copy_out(store: BlockTable, table: int, heads: list[int], tokens: Tokens) -> TableKeys:
    """Returns some of a table's tokens on some of its KV heads. A key that rows share is copied once."""
    slots, renumbered = np.unique(tokens.slot, return_inverse=True)
    keys, values = store.contents.tables.empty_rows(len(heads), len(slots))
    places = to_device(np.searchsorted(store.table_heads[table], heads), store.device)[:, None]
    for slab, picked, in_slab in store.contents.pool.by_slab(slots):
        index = places, to_device(in_slab, store.device)
        for target, source in (keys, slab.keys), (values, slab.values):
            if target is not None and source is not None:
                target[:, picked[0] : picked[-1] + 1] = source[index]
    return TableKeys(heads, replace(tokens, slot=renumbered), keys, values)


def without(store: BlockTable, unwanted: Bools) -> Callable[[], None]:
    """Returns a function that drops the keys which are marked in (batch, KV heads, columns)."""
    history = store.history()
    means = store.contents.tables.means
    parts: list[tuple[int, list[int], Tokens]] = []  # a table, those of its heads that stay alike, their keys
    for table, (heads, tokens) in enumerate(zip(store.table_heads, store.live(), strict=True)):
        alike: dict[bytes, list[int]] = {}
        for head in heads:
            alike.setdefault(unwanted[tokens.row, head, tokens.column].tobytes(), []).append(head)
        for marks, group in alike.items():
            kept = tokens[~np.frombuffer(marks, bool)]
            if not has_open_blocks(kept, history, [of_size.size for of_size in means]):
                raise ValueError(
                    "cannot drop a key of a block that is not complete, or that a rollback could reopen: "
                    "`top` has yet to take that block's mean"
                )
            parts.append((table, group, kept))
        if not heads:  # the tokens that may still look ahead
            parts.append((table, heads, tokens))
    if len(parts) == len(store.table_heads):
        return store.narrowed([tokens for _, _, tokens in parts])
    return store.refilled([copy_out(store, *part) for part in parts], history, means, store.length)


def has_open_blocks(tokens: Tokens, history: Ints, sizes: Sequence[int]) -> bool:
    """Returns whether a table lists every key from the first block on that may yet be completed.

    Kernels average a row's last `size` keys when such a block ends. `history` is as in `Contents`.
    """
    oldest = history[0]
    end = history[-1, :, layout.LAST_ORDINAL] + 1
    for size in sizes:
        start = oldest[:, layout.LAST_ORDINAL] + 1 - (oldest[:, layout.LAST_POSITION] + 1) % size
        counts = np.bincount(tokens.row[tokens.ordinal >= start[tokens.row]], minlength=len(end))
        if (counts != end - start).any():
            return False
    return True
