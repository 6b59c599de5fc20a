"""One call to test, as a few numbers from which its arrays and tensors follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import InputAxes, Layer

Padding = tuple[int, int, int]  # batch row, first slot, slot after the last
DocumentStart = tuple[int, int]  # batch row, slot

_MAX_ENTRIES = 2**23  # of one input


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

    def __repr__(self) -> str:
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def query_count(self) -> int:
        return self.length if self.queries is None else self.queries

    @property
    def first_query(self) -> int:
        """The slot of the first query, among the keys."""
        return self.length - self.query_count

    @property
    def attention_mask(self) -> Bools | None:
        return mask_without(self.padding, self.batch, self.length)

    @property
    def document_ids(self) -> Ints | None:
        return ids_from(self.documents, self.batch, self.length)

    def arrays(self, layer: Layer) -> dict[str, Any]:
        """`attention_mask`, `document_ids` and `inputs` in numpy, as keywords for a batched call."""
        sizes = self.batch, self.length, self.heads, self.kv_heads
        inputs = synthetic_inputs(
            layer, *sizes, self.seed, scores=True, queries=self.queries, max_entries=_MAX_ENTRIES
        )
        return {"attention_mask": self.attention_mask, "document_ids": self.document_ids, "inputs": inputs}

    def sequence(self, layer: Layer, row: int = 0) -> dict[str, Any]:
        """One batch row of `arrays`, as keywords for `attnspec.mask`, `block_mask` or `pairs`."""
        arrays, axes = self.arrays(layer), layer.input_axes
        inputs = inputs_at(layer, arrays.pop("inputs"), self.length, [row % self.batch], slice(None))
        for name, x in inputs.items():
            has_batch_axis = axes[name][0] == {"b"} if name in axes else x.ndim == 4
            inputs[name] = x[0] if has_batch_axis else x
        return {name: x if x is None else x[row % len(x)] for name, x in arrays.items()} | {"inputs": inputs}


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


def inputs_at(layer: Layer, inputs: dict[str, Any], length: int, rows: Any, slots: Any) -> dict[str, Any]:
    """The inputs for some batch rows and slots. An axis that any other index reads stays whole."""
    picked, all_axes = {}, layer.input_axes
    for name, x in inputs.items():
        for axis, names in enumerate(all_axes.get(name) or [frozenset("b")] * (x.ndim == 4)):
            before = (slice(None),) * axis
            if names == {"b"} and x.shape[axis] > 1:
                x = x[*before, rows]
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
    if not starts:
        return None
    changes = np.zeros((batch, length), np.int64)
    for row, slot in starts:
        changes[row, slot] = 1
    return changes.cumsum(axis=1) % 3  # an id that comes back still starts a new document
