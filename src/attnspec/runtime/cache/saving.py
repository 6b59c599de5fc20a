"""What a saved cache holds of a block table, and the checks that it must pass before a kernel may see it.

A file has the live keys with their tokens' numbers, and nothing of how they lay in memory. Loading lays them
out anew. The names below are the format: to change one, raise `files.VERSION`, and go on reading the old.
block_table.py defines the terms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.backends import interface as layout
from attnspec.backends.interface import Means, statistics_dtype
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import MAX_TOKENS, Ints, Tokens
from attnspec.compiler.layout import Layer
from attnspec.dsl.limits import HEADS
from attnspec.runtime.cache.allocator import (
    TableKeys,
    blocks_between,
    ordinals_with_means,
    resized_means,
    token_fields,
)
from attnspec.runtime.cache.block_table import BlockTable, document_labels
from attnspec.runtime.cache.decode import bits_of
from attnspec.runtime.cache.editing import copy_out, has_open_blocks
from attnspec.runtime.cache.files import require

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MAX_DIM = 2**16  # of a head. A table with no key could claim any


def describe(store: BlockTable) -> dict[str, Any]:
    """Returns a block table as the data of a file."""
    tables = store.contents.tables
    history = store.history()
    parts = (copy_out(store, table, store.table_heads[table], x) for table, x in enumerate(store.live()))
    return {
        "query_heads": store.heads,  # by the number of each layer that reads the keys
        "length": store.length,
        "history": history,
        "dtype": tables.dtype,
        "dims": [tables.dim, tables.value_dim],
        "has_had_arrays": store.has_had_arrays,
        "tables": (
            {
                "heads": heads,
                "tokens": np.stack([tokens.row, tokens.slot, *token_fields(tokens, store.inputs)]),
                "keys": keys,
                "values": values,
            }
            for heads, tokens, keys, values in parts
        ),
        "means": [resized_means(means, *ordinals_with_means(history)).values for means in tables.means],
    }


def restore(saved: Mapping[str, Any], layers: Sequence[Layer]) -> BlockTable:
    """Returns the block table that `describe` gave this data for. `layers` are those that read it."""
    length, history = saved["length"], saved["history"]
    _check_history(history, length)
    kv_heads = sorted(head for table in saved["tables"] for head in table["heads"])
    require(kv_heads and kv_heads == [*range(len(kv_heads))], "its tables do not have each KV head once")
    readers = [(layer, saved["query_heads"][layer.number]) for layer in layers]
    for _, heads in readers:
        require(0 < heads <= HEADS and heads % len(kv_heads) == 0, f"it has {heads} query heads")

    # One token of each row shows a new block table its sizes.
    first = saved["tables"][0]
    dim, value_dim = saved["dims"]
    require(0 < min(dim, value_dim) <= max(dim, value_dim) <= _MAX_DIM, "a head's size is out of range")
    require(saved["dtype"] in _DTYPES, f"its keys are of {saved['dtype']}")
    rows = history.shape[1], len(kv_heads), -1, -1
    k = first["keys"].new_empty(1, dim, dtype=saved["dtype"])
    v = k[:, :value_dim] if first["values"] is None else k.new_empty(1, value_dim)
    store = BlockTable(readers, k[None, None].expand(rows), v[None, None].expand(rows))

    parts = [_table_keys(table, store, history, length) for table in saved["tables"]]
    require(store.can_split_into([part.heads for part in parts]), "its tables do not fit the pattern")
    for name in store.inputs:
        values = np.concatenate([part.tokens.values[name] for part in parts])
        store.input_bits[name] = bits_of(values.min(initial=0), values.max(initial=0))
    store.has_had_arrays = bool(saved["has_had_arrays"])
    store.refilled(parts, history, _means(saved["means"], store, history), length)()
    return store


def _check_history(history: Ints, length: int) -> None:
    """Raises unless each row's last token, at the last few lengths, is one that tokens could have led to."""
    require(isinstance(length, int) and 0 <= length <= MAX_TOKENS, f"its length is {length}")
    require(history.dtype == np.int64 and history.shape[2:] == (3,), "its history has another form")
    require(history.size and len(history) <= length + 1, "its history has another length")
    ordinal = history[..., layout.LAST_ORDINAL]
    position = history[..., layout.LAST_POSITION]
    lengths = np.arange(length + 1 - len(history), length + 1)[:, None]
    is_in_range = (np.minimum(ordinal, 0) <= position) & (position <= ordinal)
    require((is_in_range & (ordinal >= -1) & (ordinal < lengths)).all(), "a row's last token is out of range")
    new_tokens = np.diff(ordinal, axis=0)
    goes_on = np.diff(position, axis=0) == new_tokens
    starts_document = (new_tokens == 1) & (position[1:] == 0)
    require((np.isin(new_tokens, (0, 1)) & (goes_on | starts_document)).all(), "its history skips tokens")


def _table_keys(saved: Mapping[str, Any], store: BlockTable, history: Ints, length: int) -> TableKeys:
    """Returns one table of the file, checked against the empty `store` that is to hold it."""
    tables = store.contents.tables
    heads, fields, keys, values = saved["heads"], saved["tokens"], saved["keys"], saved["values"]
    slots = keys.shape[1]
    require((values is None) == tables.values_in_keys, "only some of its tables have values")
    for x, like in (keys, tables.listed.k), (values, tables.listed.v):
        wanted = (len(heads), slots, like.shape[3]), like.dtype, store.device
        require(x is None or (x.shape, x.dtype, x.device) == wanted, "its keys and values differ in form")
    has_form = fields.dtype == np.int64 and fields.ndim == 2 and len(fields) == 2 + len(tables.tokens)
    require(has_form and slots <= fields.shape[1], "a table's tokens have another form")

    row, slot, position, column, ordinal, *inputs = fields
    require(((slot >= 0) & (slot < slots)).all(), "a table lists a key that is not there")
    require(((row >= 0) & (row < store.batch_size)).all(), "a table lists a row that is not there")
    last_ordinal, last_position, _ = history[-1, row].T
    is_in_range = (position >= 0) & (position <= ordinal) & (ordinal <= column) & (column < length)
    is_before_last = (ordinal <= last_ordinal) & (ordinal - position <= last_ordinal - last_position)
    require((is_in_range & is_before_last).all(), "a token's numbers are out of range")
    documents = document_labels(row, ordinal, position)
    rises = (np.diff(row) > 0) | ((np.diff(ordinal) > 0) & (np.diff(column) > 0))
    require((rises & (np.diff(documents) >= 0)).all(), "a table's tokens are out of order")
    of_slots = np.zeros((len(fields) - 2, slots), np.int64)
    of_slots[:, slot] = fields[2:]
    require((of_slots[:, slot] == fields[2:]).all(), "two different tokens have one key")

    named = dict(zip(store.inputs, inputs, strict=True))
    tokens = Tokens(row, slot, ordinal, documents, position, position, column, named)
    sizes = [means.size for means in tables.means] if heads else []
    require(has_open_blocks(tokens, history, sizes), "it lacks keys that `top` needs")
    return TableKeys(heads, tokens, keys, values)


def _means(saved: Sequence[Tensor], store: BlockTable, history: Ints) -> list[Means]:
    """Returns the mean keys for `top`, checked against the empty `store` that is to hold them."""
    tables = store.contents.tables
    require(len(saved) == len(tables.means), "its mean keys do not fit the pattern")
    means = []
    for values, (size, _, _) in zip(saved, tables.means, strict=True):
        first, width = blocks_between(size, *ordinals_with_means(history))
        shape = store.batch_size, tables.heads.shape[1], width, tables.dim
        wanted = shape, statistics_dtype(tables.dtype), store.device
        require((values.shape, values.dtype, values.device) == wanted, "its mean keys have another form")
        means.append(Means(size, values, to_device(first, store.device)))
    return means
