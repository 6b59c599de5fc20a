"""Queries that are placed apart from the keys: in a `cross` file, or by a mask or ids of their own."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch.tokens import OWN_SLOT, Arrays, Ints, Tokens, number_tokens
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
