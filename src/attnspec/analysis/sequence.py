"""The one sequence that an analysis looks at, and each layer's plan on it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints, Tokens, read_sequence
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass, Plan
from attnspec.compiler.planner import build_plan
from attnspec.dsl import limits

Inputs = Mapping[str, ArrayLike]

_LINKED_QUERIES = 2**18  # over all the heads of one plan


class TokenSequence:
    """`n` tokens with their documents and inputs. It has no padding, so a token's index is its slot."""

    def __init__(
        self,
        n: int,
        heads: int | None = None,
        inputs: Inputs | None = None,
        document_ids: ArrayLike | None = None,
    ) -> None:
        self.n = operator.index(n)
        self.heads = None if heads is None else positive("heads", heads)
        if self.heads and self.heads > limits.HEADS:
            raise ValueError(f"heads is {heads:,}; the limit is {limits.HEADS:,}")
        self.inputs = inputs
        self.document_ids = document_ids
        self._batches: dict[Hashable, Batch] = {}

    def batch(self, layer: Layer) -> Batch:
        """With all of the layer's heads, or one where they are all alike."""
        in_tables = heads_in_tables(layer, self.inputs)
        if not layer.depends_on_head and in_tables == 1:
            return self._read(layer, 1)
        known = self.heads or layer.model.heads
        if layer.depends_on_head and not known:
            raise ValueError(
                f"layer {layer.number} differs from head to head, and the number of heads is unknown: "
                "pass heads= (--heads on the command line), or add `model heads=N` to the file"
            )
        return self._read(layer, known or in_tables)

    def head_batch(self, layer: Layer, head: int) -> Batch:
        """A batch on which to plan that head alone, which needs no count of the others."""
        in_tables = heads_in_tables(layer, self.inputs)
        known = self.heads or layer.model.heads or (in_tables if in_tables > 1 else None)
        if not 0 <= operator.index(head) < (known or limits.HEADS):
            raise ValueError(f"head is {head}; expected a number from 0 to {(known or limits.HEADS) - 1}")
        return self._read(layer, known or head + 1)

    def tokens(self, layer: Layer) -> Tokens:
        return self.batch(layer).keys

    def position(self, name: str, value: int) -> int:
        if not 0 <= operator.index(value) < self.n:
            raise ValueError(f"{name} is {value:,}; expected one of the {self.n:,} positions from 0")
        return operator.index(value)

    def _read(self, layer: Layer, heads: int) -> Batch:
        key = layer.inputs, layer.token_inputs, layer.table_inputs, heads
        if key not in self._batches:
            self._batches[key] = read_sequence(
                layer, self.n, heads=heads, document_ids=self.document_ids, inputs=self.inputs
            )
        return self._batches[key]


def heads_in_tables(layer: Layer, inputs: Inputs | None) -> int:
    """The longest head axis among the layer's tables of links."""
    given = inputs.items() if isinstance(inputs, Mapping) else ()
    shapes = [np.shape(table) for name, table in given if str(name).lower() in layer.table_inputs]
    return max([1, *(shape[-3] for shape in shapes if len(shape) > 2)])


def plans(layer: Layer, batch: Batch) -> Iterator[Plan]:
    """Plans that cover all heads between them. With `random` each head takes much memory of its own."""
    step = max(_LINKED_QUERIES // max(len(batch.queries), 1), 1) if layer.uses_random else batch.heads
    for start in range(0, batch.heads, step):
        yield build_plan(layer, batch, range(batch.heads)[start : start + step])


def passes(layer: Layer, batch: Batch, queries: Ints | None = None) -> Iterator[Pass]:
    """The passes of all heads, for those tokens as queries. Their orders index all the batch's tokens."""
    for plan in plans(layer, batch if queries is None else replace(batch, queries=batch.keys[queries])):
        for each in plan.passes:
            yield each if queries is None else replace(each, queries=queries[each.queries].astype(np.int32))


def seeing(layer: Layer, pairs: ir.Condition) -> Layer:
    """A layer that sees exactly `pairs`, and in which `random` draws what it does in `layer`."""
    if layer.causal and layer.uses_random:
        return replace(layer, pattern=ir.Or((pairs, ir.Ahead(pairs))))
    return replace(layer, pattern=pairs, causal=False)


def raise_faults(layer: Layer, batch: Batch, heads: list[int] | None = None) -> None:
    """Raise what the layer's whole plan would for a division by zero or the like, without making it."""
    build_plan(replace(layer, pattern=ir.And((layer.predicate, ir.FALSE)), causal=False), batch, heads)


def positive(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name} is {value}; expected 1 or more")
    return operator.index(value)
