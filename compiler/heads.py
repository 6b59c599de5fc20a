"""Rewrites a layer for a call that gets only some of its heads, as under tensor parallelism.

A file speaks of the whole model's heads, and a kernel counts those that it gets from 0. For a call with heads
4 to 7, `h` becomes `h + 4`, and `random` draws as those heads do:

>>> from attnspec import parse
>>> from attnspec.compiler.printer import pattern_text
>>> pattern_text(renumbered(parse("where(h == 5) | random(2)")[0].pattern, [4, 5, 6, 7]))
'where(h + 4 == 5) | random(2, first_head=4)'
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from attnspec.compiler import ir
from attnspec.compiler.layout import Layer
from attnspec.compiler.rewriting import rewrite

SLOPES = "attnspec_alibi_slopes"  # the input that `alibi_as_score` reads: (heads,)


def renumbered(
    tree: Any, heads: Sequence[int], read: Callable[[ir.Element], ir.Element] | None = None
) -> Any:
    """Returns a pattern or a score in which head `h` does what `heads[h]` did.

    `heads` rise, and any heads after them follow on without a gap. A bare `h` in an input's index stays, so
    that input must be cut to these heads. `read` may change each read of an input.
    """
    # Each run of heads without a gap has one offset, from its numbers here to those in the whole layer.
    starts = [0, *(h + 1 for h, (a, b) in enumerate(pairwise(heads)) if b != a + 1)]
    offsets = [heads[start] - start for start in starts]
    is_before = [ir.Compare("<", ir.HEAD, ir.Const(start)) for start in starts[1:]]

    offset: ir.Expr = ir.Const(offsets[-1])
    for test, earlier in zip(reversed(is_before), reversed(offsets[:-1]), strict=True):
        offset = ir.Select(test, ir.Const(earlier), offset)

    def change(node: ir.Node) -> ir.Node | None:
        if isinstance(node, ir.Element):
            indices = (index if index == ir.HEAD else rewrite(index, change) for index in node.indices)
            return replace(read(node) if read else node, indices=tuple(indices))
        if isinstance(node, ir.Random):
            drawn = ir.map_children(node, lambda argument: rewrite(argument, change))
            by_run = []
            for run, run_offset in enumerate(offsets):
                in_run = [*map(ir.negate, is_before[:run][-1:]), *is_before[run : run + 1]]
                by_run.append(ir.all_of(*in_run, replace(drawn, first_head=node.first_head + run_offset)))
            return ir.any_of(*by_run)
        if node == ir.HEAD and any(offsets):
            return ir.Arith("+", ir.HEAD, offset)
        return None

    return rewrite(tree, change)


def with_product(layer: Layer, product: ir.Expr, input_name: str) -> Layer:
    """Returns the layer with `product`, which reads that input, for the `qk` of its score."""
    score = ir.substitute(layer.options.score or ir.PRODUCT, ir.PRODUCT, product)
    return replace(layer, options=replace(layer.options, score=score), inputs=(*layer.inputs, input_name))


def alibi_as_score(layer: Layer) -> Layer:
    """Returns the layer with `qk - slopes[h] * abs(i - j)` in the place of `with alibi`, if it has that.

    This is for layers whose `h` or `i` is rewritten next: the built-in option would not follow them.
    """
    if not layer.options.alibi:
        return layer
    distance = ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))
    biased = ir.Arith("-", ir.PRODUCT, ir.Arith("*", ir.Element(SLOPES, (ir.HEAD,)), distance))
    return with_product(replace(layer, options=replace(layer.options, alibi=False)), biased, SLOPES)
