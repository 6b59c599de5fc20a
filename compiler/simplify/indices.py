"""Indices once the inputs' shapes are known: bare ones as arithmetic, and the others with their limits."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT, Batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.shapes import covers_queries
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.faults import possible_faults

QUERIES_ONLY = -1  # in a shape: an axis that `covers_queries`

_VARIABLES = ir.Var, ir.Slot, ir.Lookup


def with_shapes(node: Any, shapes: Mapping[str, Sequence[int]], heads: int, own_slot: ir.Expr) -> Any:
    """The node with each `Element` read at plain integers.

    An axis that is `QUERIES_ONLY` is read at `own_slot`.
    """

    def plain(index: ir.Expr, size: int) -> ir.Expr:
        match ir.bare_name(index):
            case "":
                return ir.Checked(with_shapes(index, shapes, heads, own_slot), size)
            case "b" | "h" if size == 1:
                return ir.Const(0)
            case "h" if size != heads:
                return ir.Arith("//", index, ir.Const(heads // size))
            case "i" if size == QUERIES_ONLY:
                return own_slot
        return index

    if isinstance(node, ir.Element):
        return ir.Element(node.name, tuple(map(plain, node.indices, shapes[node.name])))
    return ir.map_children(node, lambda child: with_shapes(child, shapes, heads, own_slot))


def on_batch(node: Any, layer: Layer, batch: Batch) -> Any:
    """For a part of the layer's pattern."""
    if not layer.indexed_inputs:
        return node
    axes, queries = layer.input_axes, len(batch.query_slots)
    shapes = {
        name: [
            QUERIES_ONLY if covers_queries(names, size, queries) else size
            for names, size in zip(axes[name], batch.tables[name].shape, strict=True)
        ]
        for name in layer.indexed_inputs
    }
    slot = slot_in_call(batch.queries.values, ir.Const(batch.query_slots.start))
    return with_shapes(node, shapes, batch.heads, slot)


def slot_in_call(values: Container[str], first_query: ir.Expr) -> ir.Expr:
    """A query's slot among the call's queries, in a batch whose tokens have those values."""
    return ir.Lookup(OWN_SLOT, "i") if OWN_SLOT in values else ir.Arith("-", ir.Slot("i"), first_query)


def on_head(node: Any, batch: Batch, head: int) -> Any:
    """After `on_batch`. An entry that the head alone picks becomes its value, as if it were written there."""
    if node == ir.HEAD:
        return ir.Const(head)
    node = ir.map_children(node, lambda child: on_head(child, batch, head))
    is_fixed = isinstance(node, ir.Element) and not any(isinstance(x, _VARIABLES) for x in ir.walk(node))
    return ir.Const(constant(node, batch.tables)) if is_fixed and not any(possible_faults(node, {})) else node
