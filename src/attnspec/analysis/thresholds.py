"""The sizes at which a pattern changes its behaviour, and lengths and head counts that show them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from attnspec.analysis.sequence import Inputs, reads_head, same_pattern
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.simplify.bounds import Ranges, verdict
from attnspec.compiler.simplify.evaluate import constant

MAX_HEADS = 128
_LONGEST_DEFAULT = 2**20
_LONGEST_EXPONENT = 31


def representative_heads(layer: Layer) -> int:
    """Enough heads to pass every head that the pattern names."""
    if ir.HEAD not in ir.walk(layer.predicate):
        return 2 if layer.uses_random else 1
    tests = (node for node in ir.walk(layer.predicate) if isinstance(node, ir.Compare))
    named = [size for test in tests if reads_head(test) and not ir.axes(test) for size in _sizes(test)]
    return min(layer.model.heads or max([4, *(size + 2 for size in named)]), MAX_HEADS)


@lru_cache(maxsize=256)
def constants(layer: Layer) -> tuple[int, ...]:
    """The sizes that positions are measured against, on any head, ascending."""
    found: set[int] = {layer.grid.end} if layer.grid else set()
    for head in range(representative_heads(layer)):
        for node in ir.walk(ir.substitute(layer.predicate, ir.HEAD, ir.Const(head))):
            on_positions = isinstance(node, ir.Compare) and {ir.QUERY, ir.KEY} & set(ir.walk(node))
            if on_positions or isinstance(node, ir.Links | ir.Random):
                found.update(_sizes(node))
            if isinstance(node, ir.Top):  # up to here it takes every block
                found.add(abs((constant(node.count) + 1) * constant(node.block)))
    return tuple(sorted(found - {0, 1}))


def length_past_bounds(layer: Layer, heads: int) -> int:
    """A length by which each comparison that changes at all has done so, such as `i // 1k // 1k > 2`."""
    lengths = 2.0 ** np.arange(_LONGEST_EXPONENT + 1)
    known: Ranges = {
        ir.QUERY: (0, lengths - 1),
        ir.KEY: (0, lengths - 1),
        ir.HEAD: (0, heads - 1),
        ir.LENGTH: (1, lengths),
    }
    tests = (node for node in ir.walk(layer.predicate) if isinstance(node, ir.Compare))
    changes = (np.not_equal(*verdict(test, known)) for test in dict.fromkeys(tests))
    return max((int(lengths[each.argmax()]) for each in changes), default=1)


def grid_length(layers: Iterable[Layer]) -> int | None:
    """The length that fills their grids, if any has one."""
    return max((layer.grid.end for layer in layers if layer.grid), default=None)


def representative_length(layers: Layout | list[Layer], shortest: int, inputs: Inputs | None = None) -> int:
    """The grid's, or a power of two that holds each window, chunk and stride about four times."""
    if length := grid_length(layers):
        return length
    distinct = [first for first, *_ in same_pattern(layers) if first.attends]
    if inputs:
        distinct = [replace(layer, pattern=_at_largest(layer.pattern, inputs)) for layer in distinct]
    sizes = [size for layer in distinct for size in constants(layer)]
    # A few links fill a row of a few blocks, so those need many more.
    links = (x for layer in distinct for x in ir.walk(layer.predicate) if isinstance(x, ir.Links | ir.Random))
    sizes += [8 * link.block.value for link in links if isinstance(link.block, ir.Const)]
    largest = max([1, *sizes])
    return min(max(4 << (largest - 1).bit_length(), shortest), _LONGEST_DEFAULT)


def _at_largest(node: Any, inputs: Inputs) -> Any:
    """With the largest entry of `width` in the place of `width[h]`."""
    if isinstance(node, ir.Element) and node.name in inputs and not ir.axes(node):
        table = np.asarray(inputs[node.name])
        return ir.Const(min(int(table.max(initial=0)), ir.INT64_MAX)) if table.dtype.kind in "biu" else node
    return ir.map_children(node, lambda child: _at_largest(child, inputs))


def _sizes(node: ir.Node) -> Iterator[int]:
    """The values of the largest constant parts, and what `j // 64 < 3` measures: 192."""
    if _is_constant(node):
        yield abs(constant(node))
        return
    for child in ir.children(node):
        yield from _sizes(child)
    if isinstance(node, ir.Compare):
        blocks = [x.right for x in ir.walk(node) if isinstance(x, ir.Arith) and x.op == "//"]
        for count in filter(_is_constant, (node.left, node.right)):
            yield from (abs(constant(count) * constant(block)) for block in blocks if _is_constant(block))


def _is_constant(node: ir.Node) -> bool:
    variable = ir.Var | ir.Slot | ir.Lookup | ir.Element | ir.Links | ir.Random
    return isinstance(node, ir.Expr) and not any(isinstance(part, variable) for part in ir.walk(node))
