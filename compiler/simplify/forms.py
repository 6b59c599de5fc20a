"""Fits a layer's predicate to one batch and one head, and brings it into normal form.

The planner takes three steps. `on_batch` makes each index of an input a plain integer, once the shapes are
known. `on_head` fills in what the head settles. `form_of` normalises (`normalize.py`), and lists the faults
that are left to rule out (`faults.py`). That last step is slow, so it is cached by **extents**: the ranges of
a batch's positions and inputs, rounded outward so that similar batches have the same.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, OWN_SLOT, Batch
from attnspec.compiler.inputs import Use, covers_queries
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import Range, any_element, widen
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.faults import Fault, possible_faults
from attnspec.compiler.simplify.normalize import normalize

Extents = tuple[tuple[str, int, int], ...]  # an input's name, its least and its greatest; "" for positions

QUERIES_ONLY = -1  # in a shape: an axis with entries for the call's queries alone

_COUNTERS = ir.QUERY, ir.KEY, ir.ROW, ir.Slot("i"), ir.Slot("j")  # they share the positions' extent
_ANY_EXTENT: Extents = (("", 0, MAX_TOKENS),)


def on_batch(node: ir.AnyNode, layer: Layer, batch: Batch) -> ir.AnyNode:
    """Returns a part of the layer's pattern `with_shapes` of the batch's inputs."""
    queries = len(batch.query_slots)
    shapes = {}
    for name in layer.inputs_for(Use.INDEX):
        axes = zip(layer.input_specs[name].axes, batch.tables[name].shape, strict=True)
        shapes[name] = [
            QUERIES_ONLY if covers_queries(names, size, queries) else size for names, size in axes
        ]
    if not shapes:
        return node
    slot = slot_in_call(batch.queries.values, ir.Const(batch.query_slots.start))
    return with_shapes(node, shapes, batch.heads, slot)


def with_shapes(node: Any, shapes: Mapping[str, Sequence[int]], heads: int, query_slot: ir.Expr) -> Any:
    """Returns the node with each `Element` read at plain integers, for inputs of these shapes.

    With 8 heads and a shape of (2, 100), `t[h, i - j]` becomes `t[h // 4, Checked(i - j, 100)]`. An axis that
    is `QUERIES_ONLY` is read at `query_slot`.
    """

    def plain(index: ir.Expr, size: int) -> ir.Expr:
        match ir.bare_name(index):
            case "":
                return ir.Checked(with_shapes(index, shapes, heads, query_slot), size)
            case "b" | "h" if size == 1:
                return ir.Const(0)
            case "h" if size != heads:
                return ir.Arith("//", index, ir.Const(heads // size))
            case "i" if size == QUERIES_ONLY:
                return query_slot
        return index

    if isinstance(node, ir.Element):
        return ir.Element(node.name, tuple(map(plain, node.indices, shapes[node.name])))
    return ir.map_children(node, lambda child: with_shapes(child, shapes, heads, query_slot))


def slot_in_call(values: Container[str], first_query: ir.Expr) -> ir.Expr:
    """Returns the expression for a query's slot in q, in a batch whose tokens have values of those names."""
    return ir.Lookup(OWN_SLOT, "i") if OWN_SLOT in values else ir.Arith("-", ir.Slot("i"), first_query)


def on_head(node: Any, batch: Batch, head: int) -> Any:
    """Returns a node from `on_batch` with numbers for `h`, and for each entry that the head alone picks.

    So `local(w[h])` is planned as if the window were written there.
    """
    if node == ir.HEAD:
        return ir.Const(head)
    node = ir.map_children(node, lambda child: on_head(child, batch, head))
    if not isinstance(node, ir.Element):
        return node
    is_fixed = not ir.contains(node, ir.Var | ir.Slot | ir.Lookup)
    if is_fixed and not any(possible_faults(node, {})):
        return ir.Const(constant(node, batch.tables))
    return node


class NormalForm(NamedTuple):
    """A predicate on one head, and where it may raise. Both are normalised."""

    predicate: ir.Condition
    faults: tuple[Fault, ...]


@lru_cache(maxsize=4096)
def form_of(predicate: ir.Condition, head: int, extents: Extents) -> NormalForm:
    """Returns the predicate's normal form on that head, for any batch within the extents."""
    known = ranges_of(extents)
    predicate = ir.at_head(predicate, head)
    faults = possible_faults(predicate, known)
    normalized = tuple(fault._replace(where=normalize(fault.where, known)) for fault in faults)
    return NormalForm(normalize(predicate, known), normalized)


def head_forms(layer: Layer, heads: int) -> list[ir.Condition]:
    """Returns the layer's predicate in normal form on each head, for any batch."""
    predicate = layer.predicate
    if ir.HEAD not in ir.walk(predicate):
        return [form_of(predicate, 0, _ANY_EXTENT).predicate] * heads
    return [form_of(predicate, head, _ANY_EXTENT).predicate for head in range(heads)]


@lru_cache(maxsize=1024)
def identity(layer: Layer) -> Hashable:
    """Returns a key that two layers share only if they have the same plan on any batch."""
    predicate = layer.predicate
    known = ranges_of(_ANY_EXTENT)
    known[ir.HEAD] = known[ir.QUERY]
    # In normal form, a read that can fail may be gone, and an index may look bare.
    if not layer.inputs_for(Use.INDEX) and not any(possible_faults(predicate, known)):
        predicate = normalize(predicate, known)
    # What `random` and `top` choose depends on more than the predicate.
    if layer.uses_random:
        return predicate, (layer.number, layer.causal)
    return predicate, (layer.causal,) if layer.tops else ()


def extents_of(batch: Batch, position_bits: int = 16) -> Extents:
    """Returns the range of positions and of each input, rounded outward to powers of two."""
    sides = (batch.queries, batch.keys)
    counters = (array for side in sides for array in (side.length, side.position, side.column))
    largest = max(int(array.max(initial=batch.rows)) for array in counters)
    extents = [("", *_rounded(int(batch.queries.position.min(initial=0)), largest, position_bits))]
    inputs = {name: [side.values[name] for side in sides] for name in batch.keys.values}
    inputs |= {name: [table] for name, table in batch.tables.items()}
    for name, arrays in inputs.items():
        lowest = min(int(array.min(initial=0)) for array in arrays)
        highest = max(int(array.max(initial=0)) for array in arrays)
        extents.append((name, *_rounded(lowest, highest, least_bits=16)))
    return tuple(extents)


def _rounded(lowest: int, highest: int, least_bits: int) -> tuple[int, int]:
    """Returns a range around these that ends at a power of two, and starts at 0 or at that power negated."""
    reach = 1 << max(lowest.bit_length(), highest.bit_length(), least_bits)
    return -reach if lowest < 0 else 0, reach


def ranges_of(extents: Extents) -> dict[ir.Expr, Range]:
    """Returns the extents as interval arithmetic takes them."""
    known: dict[ir.Expr, Range] = {}
    for name, low, high in extents:
        variables = (ir.Lookup(name, "i"), ir.Lookup(name, "j"), any_element(name)) if name else _COUNTERS
        known |= dict.fromkeys(variables, widen(float(low), float(high)))
    known[ir.LENGTH] = (1.0, known[ir.QUERY][1])
    return known
