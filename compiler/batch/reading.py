"""Which tokens a call holds, and where: padding, documents and inputs, checked and numbered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler import ir
from attnspec.compiler.batch.arrays import (
    pick_inputs,
    read_arrays,
    read_documents,
)
from attnspec.compiler.batch.links import (
    CallQueries,
    check_one_reading,
)
from attnspec.compiler.batch.tokens import (
    OWN_SLOT,
    Arrays,
    Batch,
    Ints,
    Tokens,
    number_tokens,
)
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer


def place_queries(layer: Layer, arrays: Arrays, keys: Tokens) -> tuple[Tokens, Tokens]:
    """The queries in their keys' documents, and the keys. A query with no keys at all is left out.

    Outside a `cross` file a query stands for one of its document's last tokens. If the queries are more than
    those, the first have negative positions, as in FlashAttention.
    """
    assert arrays.queries is not None
    if arrays.queries.ids is None and arrays.ids is not None and not layer.cross:
        own, start, stop = _by_slot(arrays.queries, keys, arrays)
    else:
        own = number_tokens(arrays.queries, arrays.rows)
        start, stop = _keys_of(own, arrays.queries, keys, arrays)
    token = start if layer.cross else stop - own.length + own.position
    kept = np.flatnonzero((start < stop) & ~(layer.causal & (token < start)))
    kept = kept[np.argsort(start[kept], kind="stable")]
    own, start, stop, early = own[kept], start[kept], stop[kept], np.minimum(token - start, 0)[kept]
    twins = keys[token[kept] - early]
    if layer.cross and (twins.document != keys.document[stop - 1]).any():
        raise ValueError(
            "document_ids gives a row several documents of keys: pass query_document_ids, to say which "
            "each query goes with"
        )
    if early.any():
        _check_negative_positions(layer)
    values = {**twins.values, **own.values, OWN_SLOT: own.slot}
    if layer.cross:
        queries = replace(own, document=twins.document, length=twins.length, values=values)
    else:
        position, ordinal = twins.position + early, twins.ordinal + early
        queries = replace(twins, slot=own.slot, position=position, ordinal=ordinal, values=values)
    return queries, replace(keys, values={**keys.values, OWN_SLOT: keys.slot})


def _by_slot(of_queries: Arrays, keys: Tokens, of_keys: Arrays) -> tuple[Tokens, Ints, Ints]:
    """Queries with no ids lie over the last slots, each in the document of the last real key up to there."""
    row, length = np.arange(of_keys.rows)[:, None], of_keys.length
    first, end = np.searchsorted(keys.row, row), np.searchsorted(keys.row, row, "right")
    slots = np.arange(length - of_queries.length, length)
    last = np.searchsorted(keys.row * length + keys.slot, row * length + slots, "right") - 1
    documents = np.append(keys.document, -1)[np.where(first < end, np.maximum(last, first), -1)]
    queries = number_tokens(replace(of_queries, ids=documents), of_keys.rows)
    own = documents[queries.row, queries.slot]
    return queries, np.searchsorted(keys.document, own), np.searchsorted(keys.document, own, "right")


def _keys_of(queries: Tokens, of_queries: Arrays, keys: Tokens, of_keys: Arrays) -> tuple[Ints, Ints]:
    """Where the keys that each query goes with start and stop: those of its id, or else of its row."""
    if of_queries.ids is None:
        return np.searchsorted(keys.row, queries.row), np.searchsorted(keys.row, queries.row, "right")
    if of_keys.ids is None:
        raise ValueError("got query_document_ids without document_ids, so no keys have those ids")
    _, query_runs = _runs(queries, of_queries.ids, "query_document_ids")
    starts, key_runs = _runs(keys, of_keys.ids, "document_ids")
    numbers = {run: number for number, run in enumerate(key_runs)}
    found = np.array([numbers.get(run, -1) for run in query_runs], np.int64)
    found = found[np.cumsum(queries.position == 0) - 1]
    ends = np.append(starts, len(keys))
    return ends[found], ends[found + 1] * (found >= 0)


def _runs(tokens: Tokens, ids: Ints, name: str) -> tuple[Ints, list[tuple[int, int]]]:
    """Each document's first token, and its row and id."""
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
    reads_queries = any("i" in names for axes in layer.input_axes.values() for names in axes)
    if (
        reads_queries
        or layer.grid
        or any(isinstance(x, ir.Links | ir.Random) for x in ir.walk(layer.predicate))
    ):
        raise ValueError(
            "a document has more queries than keys, so its first queries have negative positions, which "
            f"layer {layer.number} cannot read a grid, links or an input at. "
            "If queries and keys are two sequences, start the file with `cross`"
        )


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
    row_counts = {
        name: batch.tables[name].shape[2] for name in layer.inputs_for(Use.LINKS) if name in batch.tables
    }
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
