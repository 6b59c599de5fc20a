"""Which pairs reach each part of a layer's pattern and score, and how far an index goes on them."""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.ir.rewriting import as_evaluated
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import Boxes, Ranges, bounds, refine_boxes
from attnspec.compiler.simplify.faults import Guards, guarded_nodes

_BOXES = 2**12  # up to this many are split again


def guarded_parts(layer: Layer, floating: Container[str]) -> Iterator[tuple[ir.Node, Guards]]:
    """Yields every node of the pattern and the score, with conditions that hold wherever it is evaluated."""
    yield from guarded_nodes(layer.predicate)
    if layer.options.score is not None:
        yield from guarded_nodes(as_evaluated(layer.options.score), floating, (layer.predicate,))


def largest_index(index: ir.Expr, guards: Guards, length: int, known: Ranges) -> int:
    """Returns at least the index's largest value where the guards hold, or -1 if they never do."""

    def in_sixteen(boxes: Boxes) -> Boxes:
        return boxes.halved(0).halved(0).halved(1).halved(1)

    boxes = refine_boxes(ir.And(guards), Boxes.of(range(length), range(length)), known, in_sixteen, _BOXES)
    _, highest = bounds(index, boxes.ranges(known))
    return int(np.broadcast_to(highest, boxes.number).max(initial=-1))
