"""How many heads an analysis takes a layer to have, when there are no tensors to tell."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler.layout import Layer
from attnspec.dsl import limits

Inputs = Mapping[str, ArrayLike]


def distinct_heads(layer: Layer, heads: int | None, inputs: Inputs | None) -> int:
    """All of the layer's heads, or 1 where they are alike."""
    count = _head_count(layer, heads, inputs)
    if not layer.depends_on_head and _heads_in_tables(layer, inputs) == 1:
        return 1
    if count is None:
        raise ValueError(
            f"layer {layer.number} differs from head to head, and the number of heads is unknown: "
            "pass heads= (--heads on the command line), or add `model heads=N` to the file"
        )
    return count


def heads_around(layer: Layer, head: int, heads: int | None, inputs: Inputs | None) -> int:
    """The heads of a batch on which `head` alone is looked at. That needs no count of the others."""
    count = _head_count(layer, heads, inputs)
    if not 0 <= operator.index(head) < (count or limits.HEADS):
        raise ValueError(f"head is {head}; expected a number from 0 to {(count or limits.HEADS) - 1}")
    return count or head + 1


def check_heads(heads: int | None) -> int | None:
    if heads is not None and not 1 <= operator.index(heads) <= limits.HEADS:
        raise ValueError(f"heads is {heads:,}; expected 1 or more, and the limit is {limits.HEADS:,}")
    return heads and operator.index(heads)


def _head_count(layer: Layer, heads: int | None, inputs: Inputs | None) -> int | None:
    """The caller's, or else the file's, or else that of a table of links."""
    in_tables = _heads_in_tables(layer, inputs)
    return check_heads(heads) or layer.model.heads or (in_tables if in_tables > 1 else None)


def _heads_in_tables(layer: Layer, inputs: Inputs | None) -> int:
    given = inputs.items() if isinstance(inputs, Mapping) else ()
    shapes = [np.shape(table) for name, table in given if str(name).lower() in layer.table_inputs]
    return max([1, *(shape[-3] for shape in shapes if len(shape) > 2)])
