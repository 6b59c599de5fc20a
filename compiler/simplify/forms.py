"""A layer's predicate on one head, in normal form, with the faults that are still to be ruled out."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import Range, Ranges, any_element, widen
from attnspec.compiler.simplify.faults import Fault, possible_faults
from attnspec.compiler.simplify.normalize import normalize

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
    if not layer.indexed_inputs and not any(possible_faults(predicate, _ANY_POSITION)):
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
