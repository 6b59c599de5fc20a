"""One call to test, as a few numbers from which its arrays and tensors follow."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Layer

Padding = tuple[int, int, int]  # batch row, first slot, slot after the last
DocumentStart = tuple[int, int]  # batch row, slot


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
        inputs = synthetic_inputs(layer, self.batch, self.length, self.heads, self.kv_heads, self.seed)
        return {"attention_mask": self.attention_mask, "document_ids": self.document_ids, "inputs": inputs}

    def sequence(self, layer: Layer, row: int = 0) -> dict[str, Any]:
        """One batch row of `arrays`, as keywords for `attnspec.mask`, `block_mask` or `pairs`."""
        arrays = self.arrays(layer)

        def pick(array: Any, name: str = "") -> Any:
            shared = array is None or (name in layer.table_inputs and array.ndim == 2)
            return array if shared else array[row % len(array)]

        return {
            "attention_mask": pick(arrays["attention_mask"]),
            "document_ids": pick(arrays["document_ids"]),
            "inputs": {name: pick(array, name) for name, array in arrays["inputs"].items()},
        }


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
