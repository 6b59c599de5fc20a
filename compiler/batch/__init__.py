"""Which tokens a call holds, and where: padding, documents and inputs, checked and numbered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler.batch.arrays import (
    by_lower_case_name,
    check_input_names,
    integers,
    link_table,
    per_token,
    pick_inputs,
    read_arrays,
    read_documents,
    real_tokens,
    tells_rows_apart,
)
from attnspec.compiler.batch.links import (
    CallQueries,
    TableNeeded,
    check_link_table,
    check_one_reading,
    check_rows,
    has_call_rows,
    head_links,
    table_rows,
    with_links,
)
from attnspec.compiler.batch.queries import place_queries
from attnspec.compiler.batch.tokens import (
    MAX_TOKENS,
    OWN_SLOT,
    Arrays,
    Batch,
    Bools,
    Ints,
    LastTokens,
    Tokens,
    number_tokens,
)
from attnspec.compiler.layout import Layer

__all__ = [
    "MAX_TOKENS",
    "OWN_SLOT",
    "Arrays",
    "Batch",
    "Bools",
    "CallQueries",
    "Ints",
    "LastTokens",
    "TableNeeded",
    "Tokens",
    "by_lower_case_name",
    "check_input_names",
    "check_link_table",
    "check_one_reading",
    "check_rows",
    "has_call_rows",
    "head_links",
    "integers",
    "link_table",
    "number_tokens",
    "per_token",
    "pick_inputs",
    "read_arrays",
    "read_batch",
    "read_documents",
    "read_sequence",
    "real_tokens",
    "table_rows",
    "tells_rows_apart",
    "with_links",
]

_QUERY_NAMES = "query_mask", "query_document_ids"


def read_batch(
    layer: Layer,
    length: int,
    *,
    queries: int | None = None,
    heads: int = 1,
    batch_size: int = 1,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    **keywords: Any,
) -> Batch:
    """The tokens of a call with `length` keys. The other keywords are those of `read_arrays`.

    The queries are in its last slots, unless the file is `cross` or they have a mask or ids of their own.
    """
    count = length if queries is None else queries
    is_apart = layer.cross or query_mask is not None or query_document_ids is not None
    if count > length and not is_apart:
        raise ValueError(
            f"got {count} queries and {length} keys; there cannot be more queries than keys. "
            "If they are two sequences, start the file with `cross`"
        )
    own = (
        read_documents(count, batch_size, query_mask, query_document_ids, _QUERY_NAMES) if is_apart else None
    )
    arrays = read_arrays(
        layer, length, heads=heads, batch_size=batch_size, queries=count, own=own, **keywords
    )
    batch = _place_tokens(layer, arrays, count, heads)
    row_counts = {name: batch.tables[name].shape[2] for name in layer.table_inputs if name in batch.tables}
    all_queries = CallQueries(count, batch.extra_keys)
    check_one_reading(layer.table_readers, row_counts, all_queries, lambda: batch.queries)
    return batch


def _place_tokens(layer: Layer, arrays: Arrays, count: int, heads: int) -> Batch:
    """Numbers the keys, and places that many queries among them."""
    length = arrays.length
    keys = number_tokens(arrays, arrays.rows)
    if arrays.queries is not None:
        tokens, extra_keys = place_queries(layer, arrays, keys), 0 if layer.cross else length - count
        return Batch(*tokens, arrays.tables, arrays.rows, heads, range(count), extra_keys)
    if count == length:
        return Batch(keys, keys, arrays.tables, arrays.rows, heads)
    slots = range(length - count, length)
    if not layer.causal and arrays.real is not None and not arrays.real[:, slots.start :].all():
        raise ValueError(
            f"got {count} queries and {length} keys, and attention_mask has padding in the last {count} "
            "slots, where a bidirectional file's queries lie. If they are another sequence, start the file "
            f"with `cross`; else say which are real, as in query_mask=attention_mask[:, -{count}:]"
        )
    last = keys[keys.slot >= slots.start]
    last = replace(last, slot=last.slot - slots.start)
    return Batch(last, keys, arrays.tables, arrays.rows, heads, slots, slots.start)


def read_sequence(
    layer: Layer,
    length: int,
    *,
    queries: int | None = None,
    heads: int = 1,
    inputs: Mapping[str, ArrayLike] | None = None,
    **arrays: ArrayLike | None,
) -> Batch:
    """As `read_batch`, for one sequence whose arrays may leave out the batch axis."""

    def batched(array: Any, rank: int = 1) -> Any:
        return np.asarray(array)[None] if np.ndim(array) == rank else array

    ranks = {name: len(axes) - 1 if "b" in axes[0] else -1 for name, axes in layer.input_axes.items()}
    given = pick_inputs(layer, inputs)
    return read_batch(
        layer,
        length,
        queries=queries,
        heads=heads,
        **{name: batched(array) for name, array in arrays.items()},
        inputs={name: batched(array, ranks.get(name, 3)) for name, array in given.items()},
    )
