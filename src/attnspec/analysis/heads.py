"""How many heads an analysis takes a layer to have, when there are no tensors to tell."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler import ir
from attnspec.compiler.layout import Layer
from attnspec.dsl import limits

Inputs = Mapping[str, ArrayLike]


def distinct_heads(layer: Layer, heads: int | None, inputs: Inputs | None) -> int:
    """All of the layer's heads, or 1 where they are alike."""
    count = head_count(layer, heads, inputs)
    is_named = layer.uses_random or (layer.pattern is not None and reads_head(layer.pattern))
    if not is_named and _heads_in_tables(layer, inputs) == 1:
        return 1
    if count is None:
        raise ValueError(
            f"layer {layer.number} differs from head to head, and the number of heads is unknown: "
            "pass heads= (--heads on the command line), or add `model heads=N` to the file"
        )
    return count


def heads_around(layer: Layer, head: int, heads: int | None, inputs: Inputs | None) -> int:
    """The heads of a batch on which `head` alone is looked at. That needs no count of the others."""
    count = head_count(layer, heads, inputs)
    if not 0 <= operator.index(head) < (count or limits.HEADS):
        raise ValueError(f"head is {head}; expected a number from 0 to {(count or limits.HEADS) - 1}")
    return count or head + 1


def check_heads(heads: int | None) -> int | None:
    if heads is not None and not 1 <= operator.index(heads) <= limits.HEADS:
        raise ValueError(f"heads is {heads:,}; expected 1 or more, and the limit is {limits.HEADS:,}")
    return heads and operator.index(heads)


def reads_head(node: ir.Node) -> bool:
    """Other than as a bare index, where the input's shape says whether heads differ."""
    bare = ir.HEAD if isinstance(node, ir.Element) else None
    return node == ir.HEAD or any(child != bare and reads_head(child) for child in ir.children(node))


def head_count(layer: Layer, heads: int | None, inputs: Inputs | None) -> int | None:
    """The caller's, or else the file's, or else that of an input's head axis."""
    in_tables = _heads_in_tables(layer, inputs)
    return check_heads(heads) or layer.model.heads or (in_tables if in_tables > 1 else None)


def _heads_in_tables(layer: Layer, inputs: Inputs | None) -> int:
    given = inputs.items() if isinstance(inputs, Mapping) else ()
    # Axes count from the last, since the batch axis may be left out.
    head_axes = {name: [-3] for name in layer.table_inputs}
    for name, axes in layer.input_axes.items():
        if name in layer.indexed_inputs:
            head_axes[name] = [at - len(axes) for at, names in enumerate(axes) if "h" in names]
    sizes = [
        np.shape(table)[axis]
        for name, table in given
        for axis in head_axes.get(str(name).lower(), ())
        if -axis <= np.ndim(table)
    ]
    return max([1, *sizes])
