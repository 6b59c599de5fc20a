"""A layer's predicate on one head, in normal form, with the faults that are still to be ruled out."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import Range, Ranges, widen
from attnspec.compiler.simplify.faults import Fault, possible_faults
from attnspec.compiler.simplify.normalize import normalize

_ANY_POSITION: Ranges = dict.fromkeys((ir.QUERY, ir.KEY, ir.HEAD), (0.0, float(MAX_TOKENS))) | {
    ir.LENGTH: (1.0, float(MAX_TOKENS))
}


class Form(NamedTuple):
    predicate: ir.Condition
    faults: tuple[Fault, ...]


@lru_cache(maxsize=1024)
def identity(layer: Layer) -> Hashable:
    """Layers with the same identity have the same plan on any batch."""
    predicate = layer.predicate
    if not any(possible_faults(predicate, _ANY_POSITION)):
        predicate = normalize(predicate, _ANY_POSITION)
    return predicate, (layer.number, layer.causal) if layer.uses_random else None


def head_predicates(layer: Layer, heads: int) -> set[ir.Condition]:
    """The distinct normal forms of the layer's predicate over its heads."""
    each_head = range(heads if layer.depends_on_head else 1)
    return {form_of(layer.predicate, head, _ANY_EXTENT).predicate for head in each_head}


Extents = tuple[tuple[str, int, int], ...]  # "" stands for positions

_ANY_EXTENT: Extents = (("", 0, MAX_TOKENS),)


def extents_of(batch: Batch) -> Extents:
    """The range of positions and of each input, rounded outward so that similar batches share their work."""
    sides = (batch.queries, batch.keys)
    largest = max(max(int(side.length.max()), int(side.position.max())) for side in sides)
    extents = [("", 0, 1 << max(largest.bit_length(), 16))]
    for name in batch.keys.values:
        lowest = min(int(side.values[name].min()) for side in sides)
        highest = max(int(side.values[name].max()) for side in sides)
        reach = 1 << max(lowest.bit_length(), highest.bit_length(), 16)
        extents.append((name, -reach if lowest < 0 else 0, reach))
    return tuple(extents)


@lru_cache(maxsize=4096)
def form_of(predicate: ir.Condition, head: int, extents: Extents) -> Form:
    known: dict[ir.Expr, Range] = {}
    for name, low, high in extents:
        variables = (ir.Lookup(name, "i"), ir.Lookup(name, "j")) if name else (ir.QUERY, ir.KEY)
        known |= dict.fromkeys(variables, widen(float(low), float(high)))
    known[ir.LENGTH] = (1.0, known[ir.QUERY][1])
    predicate = ir.substitute(predicate, ir.HEAD, ir.Const(head))
    faults = (
        fault._replace(where=normalize(fault.where, known)) for fault in possible_faults(predicate, known)
    )
    return Form(normalize(predicate, known), tuple(faults))
