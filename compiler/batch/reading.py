"""From a call's arrays to a `Batch`: the keys are numbered, and the queries are placed among them.

Mostly the queries are the keys themselves, or the last of them. They are **placed apart** in a `cross` file,
or when they have a mask or document ids of their own. Each is then matched to a document of keys.
`tokens.py` defines slots and positions, and `arrays.py` checks the arrays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler import ir
from attnspec.compiler.batch.arrays import pick_inputs, read_arrays, read_documents
from attnspec.compiler.batch.links import CallQueries, check_one_reading
from attnspec.compiler.batch.tokens import OWN_SLOT, Arrays, Batch, Ints, Tokens, number_tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer

_QUERY_NAMES = "query_mask", "query_document_ids"


def read_batch(
    layer: Layer,
    length: int,
    *,
    queries: int | None = None,
    heads: int = 1,
    batch_size: int = 1,
    for_kernels: bool = False,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Batch:
    """Returns the tokens of a call with `length` keys, and by default as many queries.

    `for_kernels` is as in `read_arrays`. Raises ValueError if an array does not fit.
    """
    query_count = length if queries is None else queries
    query_arrays = None
    if layer.cross or query_mask is not None or query_document_ids is not None:
        query_arrays = read_documents(query_count, batch_size, query_mask, query_document_ids, _QUERY_NAMES)
    elif query_count > length:
        raise ValueError(
            f"got {query_count} queries and {length} keys; there cannot be more queries than keys. "
            "If they are two sequences, start the file with `cross`"
        )
    arrays = read_arrays(
        layer,
        length,
        heads=heads,
        batch_size=batch_size,
        queries=query_count,
        query_arrays=query_arrays,
        for_kernels=for_kernels,
        attention_mask=attention_mask,
        document_ids=document_ids,
        inputs=inputs,
    )
    batch = _place_tokens(layer, arrays, query_count, heads)
    row_counts = {
        name: batch.tables[name].shape[2] for name in batch.tables.keys() & layer.inputs_for(Use.LINKS)
    }
    call = CallQueries(query_count, batch.extra_keys)
    check_one_reading(layer.table_readers, row_counts, call, lambda: batch.queries)
    return batch


def read_sequence(
    layer: Layer,
    length: int,
    *,
    queries: int | None = None,
    heads: int = 1,
    inputs: Mapping[str, ArrayLike] | None = None,
    **arrays: Any,
) -> Batch:
    """Returns `read_batch` of one sequence, whose masks, ids and inputs may leave out the batch axis."""

    def batched(array: ArrayLike, rank: int) -> ArrayLike:
        return np.asarray(array)[None] if np.ndim(array) == rank - 1 else array

    picked = pick_inputs(layer, inputs)
    for name, array in picked.items():
        spec = layer.input_specs[name]
        if spec.is_links:
            picked[name] = batched(array, 4)
        elif "b" in spec.axes[0]:
            picked[name] = batched(array, len(spec.axes))
    arrays = {name: batched(array, 2) for name, array in arrays.items()}
    return read_batch(layer, length, queries=queries, heads=heads, inputs=picked, **arrays)


def _place_tokens(layer: Layer, arrays: Arrays, count: int, heads: int) -> Batch:
    """Numbers the keys, and places `count` queries among them."""
    length = arrays.length
    keys = number_tokens(arrays, arrays.rows)
    if arrays.queries is not None:
        queries, keys = place_queries(layer, arrays, keys)
        extra_keys = 0 if layer.cross else length - count
        return Batch(queries, keys, arrays.tables, arrays.rows, heads, range(count), extra_keys)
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
    queries = replace(last, slot=last.slot - slots.start)
    return Batch(queries, keys, arrays.tables, arrays.rows, heads, slots, slots.start)


def place_queries(layer: Layer, arrays: Arrays, keys: Tokens) -> tuple[Tokens, Tokens]:
    """Returns queries that are placed apart, in their keys' documents, and the keys.

    Outside a `cross` file a document's queries stand for its last keys: 2 queries against 5 keys have
    positions 3 and 4. If they are more than the keys, the first have negative positions, as in
    FlashAttention. A query with no keys at all is left out.
    """
    assert arrays.queries is not None
    # Each query goes with `keys[start:stop]`.
    if arrays.queries.ids is None and arrays.ids is not None and not layer.cross:
        queries, start, stop = _by_slot(arrays.queries, keys, arrays)
    else:
        queries = number_tokens(arrays.queries, arrays.rows)
        start, stop = _keys_of(queries, arrays.queries, keys, arrays)

    # A query's twin is the key that it stands for, or else its document's first key.
    twin = start if layer.cross else stop - queries.length + queries.position
    before_first = np.minimum(twin - start, 0)  # its position, if that is negative
    kept = np.flatnonzero((start < stop) & ~(layer.causal & (before_first < 0)))
    kept = kept[np.argsort(start[kept], kind="stable")]
    queries = queries[kept]
    before_first = before_first[kept]
    twins = keys[twin[kept] - before_first]
    if layer.cross and (twins.document != keys.document[stop[kept] - 1]).any():
        raise ValueError(
            "document_ids gives a row several documents of keys: pass query_document_ids, to say which "
            "each query goes with"
        )
    if before_first.any():
        _check_negative_positions(layer)

    values = {**twins.values, **queries.values, OWN_SLOT: queries.slot}
    if layer.cross:
        placed = replace(queries, document=twins.document, length=twins.length, values=values)
    else:
        position = twins.position + before_first
        ordinal = twins.ordinal + before_first
        placed = replace(twins, slot=queries.slot, position=position, ordinal=ordinal, values=values)
    return placed, replace(keys, values={**keys.values, OWN_SLOT: keys.slot})


def _by_slot(of_queries: Arrays, keys: Tokens, of_keys: Arrays) -> tuple[Tokens, Ints, Ints]:
    """Returns queries that have no ids, and where their keys start and stop.

    They lie over the last slots, each in the document of the last real key up to its own slot.
    """
    length = of_keys.length
    row = np.arange(of_keys.rows)[:, None]
    row_start, row_stop = _span_of(row, keys.row)
    slots = np.arange(length - of_queries.length, length)
    last_key = np.searchsorted(keys.row * length + keys.slot, row * length + slots, "right") - 1
    # A row with no real key gets the document -1, which has none.
    last_key = np.where(row_start < row_stop, np.maximum(last_key, row_start), -1)
    documents = np.append(keys.document, -1)[last_key]
    queries = number_tokens(replace(of_queries, ids=documents), of_keys.rows)
    return queries, *_span_of(documents[queries.row, queries.slot], keys.document)


def _keys_of(queries: Tokens, of_queries: Arrays, keys: Tokens, of_keys: Arrays) -> tuple[Ints, Ints]:
    """Returns where the keys that each query goes with start and stop: those of its id, or of its row."""
    if of_queries.ids is None:
        return _span_of(queries.row, keys.row)
    if of_keys.ids is None:
        raise ValueError("got query_document_ids without document_ids, so no keys have those ids")
    _, query_runs = _runs(queries, of_queries.ids, "query_document_ids")
    starts, key_runs = _runs(keys, of_keys.ids, "document_ids")
    numbers = {run: number for number, run in enumerate(key_runs)}
    match_of_run = np.array([numbers.get(run, -1) for run in query_runs], np.int64)
    match = match_of_run[np.cumsum(queries.position == 0) - 1]
    edges = np.append(starts, len(keys))
    return edges[match], np.where(match >= 0, edges[match + 1], 0)


def _span_of(wanted: Ints, ascending: Ints) -> tuple[Ints, Ints]:
    """Returns where the entries that equal each wanted value start and stop."""
    return np.searchsorted(ascending, wanted), np.searchsorted(ascending, wanted, "right")


def _runs(tokens: Tokens, ids: Ints, name: str) -> tuple[Ints, list[tuple[int, int]]]:
    """Returns each document's first token, and its (row, id). Errors call the ids `name`."""
    starts = np.flatnonzero(tokens.position == 0)
    row = tokens.row[starts]
    runs = list(zip(row.tolist(), ids[row % len(ids), tokens.slot[starts]].tolist(), strict=True))
    if len(set(runs)) < len(runs):
        (row, repeated), _ = Counter(runs).most_common(1)[0]
        raise ValueError(
            f"{name} has id {repeated} in more than one run of row {row}; "
            "queries find their keys by id, so each must be one run"
        )
    return starts, runs


def _check_negative_positions(layer: Layer) -> None:
    """Raises ValueError if the layer would have to look something up at a query's position."""
    reads_queries = any("i" in names for axes in layer.input_axes.values() for names in axes)
    has_links = any(isinstance(node, ir.Links | ir.Random) for node in ir.walk(layer.predicate))
    if reads_queries or layer.grid or has_links:
        raise ValueError(
            "a document has more queries than keys, so its first queries have negative positions, which "
            f"layer {layer.number} cannot read a grid, links or an input at. "
            "If queries and keys are two sequences, start the file with `cross`"
        )
