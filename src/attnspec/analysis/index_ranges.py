"""Which pairs reach each part of a layer's pattern and score, and how far an index goes on them."""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.ir.rewriting import as_evaluated
from attnspec.compiler.layout import Layer
from attnspec.compiler.score.lowering import has_reals
from attnspec.compiler.simplify.bounds import Ranges, bounds, verdict

Guards = tuple[ir.Condition, ...]

_BOXES = 2**12  # up to this many are split again
_SPLIT = 4


def guarded_parts(layer: Layer, floating: Container[str]) -> Iterator[tuple[ir.Node, Guards]]:
    """Every node, with conditions that hold wherever it is evaluated. Real numbers guard nothing."""

    def walk(node: ir.Node, guards: Guards) -> Iterator[tuple[ir.Node, Guards]]:
        def also(test: ir.Condition) -> Guards:
            return guards if has_reals(test, floating) else (*guards, test)

        yield node, guards
        if isinstance(node, ir.Select):
            yield from walk(node.test, guards)
            yield from walk(node.then, also(node.test))
            yield from walk(node.otherwise, also(ir.Not(node.test)))
            return
        for child in ir.children(node):
            yield from walk(child, guards)
            if isinstance(node, ir.And | ir.Or) and isinstance(child, ir.Condition):
                guards = also(child if isinstance(node, ir.And) else ir.Not(child))

    yield from walk(layer.predicate, ())
    if layer.options.score is not None:
        yield from walk(as_evaluated(layer.options.score), (layer.predicate,))


def largest_index(index: ir.Expr, guards: Guards, length: int, known: Ranges) -> int:
    """At least its largest value where the guards hold, or -1 if they never do.

    Squares of pairs are split for as long as few of them may meet the guards.
    """
    corners, side = np.zeros((2, 1)), _SPLIT ** -(-max(length - 1, 0).bit_length() // 2)
    steps = np.indices((_SPLIT, _SPLIT)).reshape(2, 1, -1)
    while True:
        last = np.minimum(corners + side, length) - 1
        ranges = {**known, ir.QUERY: (corners[0], last[0]), ir.KEY: (corners[1], last[1])}
        live = verdict(ir.And(guards), ranges)[1] & (corners < length).all(axis=0)
        if side == 1 or live.sum() > _BOXES:
            return int(np.broadcast_to(bounds(index, ranges)[1], live.shape)[live].max(initial=-1))
        side //= _SPLIT
        corners = (corners[:, live, None] + side * steps).reshape(2, -1)
