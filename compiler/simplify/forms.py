"""A layer's predicate on one head, in normal form, with the faults that are still to be ruled out."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, OWN_SLOT, Batch
from attnspec.compiler.inputs import Use, covers_queries
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import Range, Ranges, any_element, widen
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.faults import Fault, possible_faults
from attnspec.compiler.simplify.normalize import normalize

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
    if not layer.inputs_for(Use.INDEX):
        return node
    axes, queries = layer.input_axes, len(batch.query_slots)
    shapes = {
        name: [
            QUERIES_ONLY if covers_queries(names, size, queries) else size
            for names, size in zip(axes[name], batch.tables[name].shape, strict=True)
        ]
        for name in layer.inputs_for(Use.INDEX)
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


_COUNTERS = ir.QUERY, ir.KEY, ir.ROW, ir.Slot("i"), ir.Slot("j")
_ANY_POSITION: Ranges = dict.fromkeys((*_COUNTERS, ir.HEAD), (0.0, float(MAX_TOKENS))) | {
    ir.LENGTH: (1.0, float(MAX_TOKENS))
}


class Form(NamedTuple):
    predicate: ir.Condition
    faults: tuple[Fault, ...]


@lru_cache(maxsize=1024)
def identity(layer: Layer) -> Hashable:
    """Layers with the same identity have the same plan on any batch."""
    predicate = layer.predicate
    # In normal form, a read that can fail may be gone, and an index may look bare.
    if not layer.inputs_for(Use.INDEX) and not any(possible_faults(predicate, _ANY_POSITION)):
        predicate = normalize(predicate, _ANY_POSITION)
    return predicate, (layer.number, layer.causal) if layer.uses_random else layer.tops and (layer.causal,)


def head_forms(layer: Layer, heads: int) -> list[ir.Condition]:
    """The normal form of the layer's predicate on each head."""
    predicate = layer.predicate
    if ir.HEAD not in ir.walk(predicate):
        return [form_of(predicate, 0, _ANY_EXTENT).predicate] * heads
    return [form_of(predicate, head, _ANY_EXTENT).predicate for head in range(heads)]


Extents = tuple[tuple[str, int, int], ...]  # "" stands for positions

_ANY_EXTENT: Extents = (("", 0, MAX_TOKENS),)


def extents_of(batch: Batch, position_bits: int = 16) -> Extents:
    """The range of positions and of each input, rounded outward so that similar batches share their work."""
    sides = (batch.queries, batch.keys)
    largest = max(
        int(x.max(initial=batch.rows)) for side in sides for x in (side.length, side.position, side.column)
    )
    earliest = int(batch.queries.position.min(initial=0))
    reach = 1 << max(largest.bit_length(), earliest.bit_length(), position_bits)
    extents = [("", -reach if earliest < 0 else 0, reach)]
    arrays = {name: [side.values[name] for side in sides] for name in batch.keys.values}
    for name, each in (arrays | {name: [table] for name, table in batch.tables.items()}).items():
        lowest, highest = min(int(x.min(initial=0)) for x in each), max(int(x.max(initial=0)) for x in each)
        reach = 1 << max(lowest.bit_length(), highest.bit_length(), 16)
        extents.append((name, -reach if lowest < 0 else 0, reach))
    return tuple(extents)


def ranges_of(extents: Extents) -> dict[ir.Expr, Range]:
    known: dict[ir.Expr, Range] = {}
    for name, low, high in extents:
        variables = (ir.Lookup(name, "i"), ir.Lookup(name, "j"), any_element(name)) if name else _COUNTERS
        known |= dict.fromkeys(variables, widen(float(low), float(high)))
    known[ir.LENGTH] = (1.0, known[ir.QUERY][1])
    return known


@lru_cache(maxsize=4096)
def form_of(predicate: ir.Condition, head: int, extents: Extents) -> Form:
    known = ranges_of(extents)
    predicate = ir.substitute(predicate, ir.HEAD, ir.Const(head))
    faults = (
        fault._replace(where=normalize(fault.where, known)) for fault in possible_faults(predicate, known)
    )
    return Form(normalize(predicate, known), tuple(faults))
