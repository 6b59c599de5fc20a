"""One call to test, as a few numbers from which its arrays and tensors follow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from attnspec.analysis.sequence import has_row_per_query, table_uses
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.inputs import InputAxes
from attnspec.compiler.layout import Layer

Padding = tuple[int, int, int]  # batch row, first slot, slot after the last
DocumentStart = tuple[int, int]  # batch row, slot
QueryDocument = tuple[int, int, int]  # batch row, first slot, which of the row's documents of keys, from 0

_MAX_ENTRIES = 2**23  # of one input
_IDS = 3  # an id that comes back still starts a new document


class Pair(NamedTuple):
    """The slots of a document's real queries and keys. Either may have none."""

    row: int
    queries: Ints
    keys: Ints


@dataclass(frozen=True, repr=False)
class Case:
    """The shapes and layout of a call. Its `repr` is the code that makes it again."""

    length: int
    queries: int | None = None  # None: as many as keys
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 16
    value_dim: int = 16
    dtype: str = "float32"
    padding: tuple[Padding, ...] = ()
    documents: tuple[DocumentStart, ...] = ()  # where a document starts, besides slot 0
    dropout_p: float = 0.0
    strided: bool = False  # tensors are views that are not contiguous
    seed: int = 0  # of the tensors and the pattern's inputs
    query_padding: tuple[Padding, ...] | None = None  # None: no `query_mask`
    query_documents: tuple[QueryDocument, ...] = ()  # each runs to the next; others have no keys

    def __repr__(self) -> str:
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def query_count(self) -> int:
        return self.length if self.queries is None else self.queries

    @property
    def longest(self) -> int:
        return max(self.length, self.query_count)

    @property
    def has_own_queries(self) -> bool:
        """Whether they have a mask or ids of their own."""
        return self.query_padding is not None or bool(self.query_documents)

    def is_apart(self, layer: Layer) -> bool:
        """Whether the queries are placed apart from the keys, and not in their last slots."""
        return layer.cross or self.has_own_queries

    @property
    def first_query(self) -> int:
        """The slot of the first query among the keys, if they are not apart."""
        return self.length - self.query_count

    @property
    def attention_mask(self) -> Bools | None:
        return mask_without(self.padding, self.batch, self.length)

    @property
    def document_ids(self) -> Ints | None:
        if self.query_documents:
            return _distinct_id(_numbers(self.documents, self.batch, self.length))
        return ids_from(self.documents, self.batch, self.length)

    @property
    def query_mask(self) -> Bools | None:
        if self.query_padding is None:
            return None
        return mask_without((*self.query_padding, (0, 0, 0)), self.batch, self.query_count)

    @property
    def query_document_ids(self) -> Ints | None:
        numbers = np.full((self.batch, self.query_count), -1)
        for row, slot, number in sorted(self.query_documents):
            numbers[row, slot:] = number
        return _distinct_id(numbers) if self.query_documents else None

    def for_layer(self, layer: Layer) -> Case:
        """The nearest case that the layer takes."""
        case = replace(self, queries=None) if shares_an_axis(layer) else self
        if layer.cross and case.documents and not case.query_documents:
            # Documents of queries start at the same share of the row as those of keys.
            starts = sorted({*case.documents, *((row, 0) for row in range(case.batch))})
            runs = [
                (row, slot * case.query_count // case.length, at - starts.index((row, 0)))
                for at, (row, slot) in enumerate(starts)
            ]
            case = replace(case, query_documents=tuple(runs))
        if case.query_count > case.length and not case.is_apart(layer):
            case = replace(case, query_padding=())
        # These cannot be read at a negative position, so such queries become padding.
        is_read = layer.input_specs or layer.grid or layer.uses_random or layer.tops
        for row, slots in case.surplus(layer) if is_read else ():
            span = row, int(slots[0]), int(slots[-1]) + 1
            case = replace(case, query_padding=(*(case.query_padding or ()), span))
        return case

    def needs_query_mask(self, layer: Layer) -> bool:
        """Whether it pads a bidirectional layer's few queries, which `attention_mask` alone may not."""
        is_padded = any(stop > max(start, self.first_query) for _, start, stop in self.padding)
        return is_padded and self.first_query > 0 and not (layer.causal or self.is_apart(layer))

    def surplus(self, layer: Layer) -> list[tuple[int, Ints]]:
        """The rows and slots of a bidirectional layer's queries that come before their document's keys."""
        pairs = () if layer.causal or layer.cross or not self.has_own_queries else self.pairs(layer)
        return [(row, own[: -len(keys)]) for row, own, keys in pairs if len(own) > len(keys) > 0]

    def pairs(self, layer: Layer) -> Iterator[Pair]:
        """Which queries go with which keys. It shares no code with the compiler, so that it can check it."""
        numbers = _numbers(self.documents, self.batch, self.length)
        ids, query_ids = self.document_ids, self.query_document_ids
        masks = self.attention_mask, self.query_mask
        for row in range(self.batch):
            keys, own = (
                np.arange(count) if mask is None else np.flatnonzero(mask[row])
                for mask, count in zip(masks, (self.length, self.query_count), strict=True)
            )
            if not self.is_apart(layer):
                own = keys[keys >= self.first_query] - self.first_query
            if ids is not None and query_ids is not None:
                for each in np.union1d(ids[row], query_ids[row]):
                    yield Pair(row, own[query_ids[row, own] == each], keys[ids[row, keys] == each])
                continue
            # Queries lie over the last slots. A document has those from its first key on, the first the rest.
            first, *later = np.split(keys, np.flatnonzero(np.diff(numbers[row, keys]) % _IDS) + 1)
            for document in later[::-1]:
                is_in = own + self.length - self.query_count >= document[0]
                yield Pair(row, own[is_in], document)
                own = own[~is_in]
            yield Pair(row, own, first)

    def arrays(self, layer: Layer) -> dict[str, Any]:
        """The masks, ids and `inputs` in numpy, as keywords for a batched call of `for_layer(layer)`."""
        case = self.for_layer(layer)
        real, query_mask = case.attention_mask, case.query_mask
        if real is not None and case.needs_query_mask(layer):
            query_mask = real[:, case.first_query :]
        own = {"query_mask": query_mask, "query_document_ids": case.query_document_ids}
        arrays = {"attention_mask": real, "document_ids": case.document_ids, "inputs": case._inputs(layer)}
        return arrays | {name: x for name, x in own.items() if x is not None}

    def _inputs(self, layer: Layer) -> dict[str, Any]:
        anywhere = self.has_own_queries and not layer.cross  # any token may be a query
        sizes = self.batch, self.length, self.heads, self.kv_heads, self.seed
        queries = None if anywhere else self.queries
        inputs = synthetic_inputs(layer, *sizes, scores=True, queries=queries, max_entries=_MAX_ENTRIES)
        for name, axes in layer.input_axes.items() if anywhere and self.seed % 2 else ():
            for axis in (axis for axis, names in enumerate(axes) if names == {"i"}):
                inputs[name] = inputs[name].take(range(self.query_count), axis, mode="wrap")
        for name, uses in table_uses([layer]).items() if anywhere and self.seed % 2 else ():
            if has_row_per_query(uses):
                inputs[name] = inputs[name].take(range(self.query_count), -2, mode="wrap")
        # Beside padding or documents, only a table that is read by slot may have a row for each query.
        is_plain = not (self.padding or self.documents or self.has_own_queries)
        for name, uses in table_uses([layer]).items():
            is_by_query = inputs[name].shape[-2] == self.query_count != self.length
            if is_by_query and not (is_plain or layer.cross or all(use.by_slot for use in uses)):
                inputs[name] = inputs[name].take(range(self.longest + 1), -2, mode="wrap")
        return inputs

    def rows_of_queries(self, layer: Layer, table: Any, by_slot: bool) -> Any:
        """(batch, heads, queries, links): each query's row of a table whose `query_block` is 1."""
        table = table[None, None] if table.ndim == 2 else table
        rows = np.tile(np.arange(self.query_count), (self.batch, 1))
        if table.shape[2] != self.query_count or not (by_slot or (self.first_query and not layer.cross)):
            rows[:] = 0
            for row, own, keys in self.pairs(layer):
                if layer.cross:
                    rows[row, own] = own if by_slot else np.arange(len(own))
                elif count := min(len(own), len(keys)):
                    rows[row, own[-count:]] = (keys if by_slot else np.arange(len(keys)))[-count:]
        return np.take_along_axis(table, rows[:, None, :, None], 2)

    def sequence(self, layer: Layer, row: int = 0) -> dict[str, Any]:
        """One batch row of `arrays`, as keywords for `attnspec.mask`, `block_mask` or `pairs`."""
        arrays, axes, whole = self.arrays(layer), layer.input_axes, slice(None)
        if not self.has_own_queries:
            arrays.pop("query_mask", None)
        own = whole if self.is_apart(layer) else None
        inputs = inputs_at(layer, arrays.pop("inputs"), self.length, [row % self.batch], whole, own)
        for name, x in inputs.items():
            has_batch_axis = axes[name][0] == {"b"} if name in axes else x.ndim == 4
            inputs[name] = x[0] if has_batch_axis else x
        return {name: x if x is None else x[row % len(x)] for name, x in arrays.items()} | {"inputs": inputs}


def shares_an_axis(layer: Layer) -> bool:
    """Whether it is `cross` and reads an axis by both `i` and `j`, so that it needs as many of each."""
    return layer.cross and any(names >= {"i", "j"} for axes in layer.input_axes.values() for names in axes)


def token_axes(axes: InputAxes) -> list[int]:
    """Those that only a bare `i` or `j` reads. Their entries can move with the tokens."""
    return [axis for axis, names in enumerate(axes) if names <= {"i", "j"}]


def axis_length(layer: Layer, inputs: Mapping[str, Any], indices: str) -> int | None:
    """Of the longest axis under one of those bare indices, if above 1. The batch axis may be left out."""
    sizes = (
        size
        for name, axes in layer.input_axes.items()
        for names, size in zip(axes[::-1], np.shape(inputs.get(name, 0))[::-1], strict=False)
        if size > 1 and not names.isdisjoint(indices)
    )
    return max(sizes, default=None)


def inputs_at(
    layer: Layer,
    inputs: dict[str, Any],
    length: int,
    rows: Any,
    slots: Any,
    queries: Any = None,
    count: int | None = None,
) -> dict[str, Any]:
    """The inputs for some batch rows and slots. An axis that any other index reads stays whole.

    Queries that are apart have `queries` for their slots, of `count` in all.
    """
    picked, all_axes = {}, layer.input_axes
    for name, x in inputs.items():
        for axis, names in enumerate(all_axes.get(name) or [frozenset("b")] * (x.ndim == 4)):
            before = (slice(None),) * axis
            if names == {"b"} and x.shape[axis] > 1:
                x = x[*before, rows]
            elif queries is not None and names == {"i"} and count in (None, x.shape[axis]):
                x = x[*before, queries]
            elif names <= {"i", "j"}:  # which may have entries for the last queries only
                x = x[*before, np.maximum(np.arange(length)[slots] - (length - x.shape[axis]), 0)]
        picked[name] = x
    return picked


def mask_without(padding: tuple[Padding, ...], batch: int, length: int) -> Bools | None:
    if not padding:
        return None
    real = np.ones((batch, length), bool)
    for row, start, stop in padding:
        real[row, start:stop] = False
    return real


def ids_from(starts: tuple[DocumentStart, ...], batch: int, length: int) -> Ints | None:
    return _numbers(starts, batch, length) % _IDS if starts else None


def _numbers(starts: tuple[DocumentStart, ...], batch: int, length: int) -> Ints:
    changes = np.zeros((batch, length), np.int64)
    for row, slot in starts:
        changes[row, slot] = 1
    return changes.cumsum(axis=1)


def _distinct_id(numbers: Ints) -> Ints:
    """In no order."""
    return np.where(numbers % 2, -numbers, numbers)
