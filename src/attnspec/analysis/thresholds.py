"""The sizes at which a pattern changes its behaviour, and lengths and numbers of heads that show them.

`local(1024)` looks just like `global` on 1,000 tokens. So whatever picks a length for the user, as `verify`,
`check`, `compare` and the pictures do, asks here for one that passes the pattern's windows and strides.
"""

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
    """Returns enough heads to show how they differ: the file's, or more than any that the pattern names."""
    if ir.HEAD not in ir.walk(layer.predicate):
        return 2 if layer.uses_random else 1
    tests = ir.find(layer.predicate, ir.Compare)
    head_tests = (test for test in tests if reads_head(test) and not ir.axes(test))
    past_named = [head + 2 for test in head_tests for head in _sizes(test)]
    return min(layer.model.heads or max([4, *past_named]), MAX_HEADS)


@lru_cache(maxsize=256)
def constants(layer: Layer) -> tuple[int, ...]:
    """Returns the sizes above 1 that positions are measured against on any head, ascending.

    >>> from attnspec import parse
    >>> constants(parse("strided(100) | where(j // 64 < 3)")[0])
    (3, 64, 100, 192)
    """
    sizes: set[int] = {layer.grid.end} if layer.grid else set()
    for head in range(representative_heads(layer)):
        for node in ir.walk(ir.at_head(layer.predicate, head)):
            tests_positions = isinstance(node, ir.Compare) and {ir.QUERY, ir.KEY} & set(ir.walk(node))
            if tests_positions or isinstance(node, ir.AnyLinks):
                sizes.update(_sizes(node))
            if isinstance(node, ir.Top):  # up to this length it takes every block
                sizes.add(abs((constant(node.count) + 1) * constant(node.block)))
    return tuple(sorted(sizes - {0, 1}))


def length_past_bounds(layer: Layer, heads: int) -> int:
    """Returns a power of two by which each comparison that can go both ways at all has been able to.

    This finds what no single constant shows, as in `i // 1k // 1k > 2`.
    """
    lengths = 2.0 ** np.arange(_LONGEST_EXPONENT + 1)  # all are tried at once
    ranges: Ranges = {
        ir.QUERY: (0, lengths - 1),
        ir.KEY: (0, lengths - 1),
        ir.HEAD: (0, heads - 1),
        ir.LENGTH: (1, lengths),
    }
    longest = 1
    for test in set(ir.find(layer.predicate, ir.Compare)):
        always_holds, may_hold = verdict(test, ranges)
        goes_both_ways = np.not_equal(always_holds, may_hold)
        longest = max(longest, int(lengths[goes_both_ways.argmax()]))
    return longest


def grid_length(layers: Iterable[Layer]) -> int | None:
    """Returns the length that fills the layers' grids, or None if none has one."""
    return max((layer.grid.end for layer in layers if layer.grid), default=None)


def representative_length(layers: Layout | list[Layer], shortest: int, inputs: Inputs | None = None) -> int:
    """Returns the grid's length, or a power of two that holds each window, chunk and stride four times."""
    if length := grid_length(layers):
        return length
    distinct = [group[0] for group in same_pattern(layers) if group[0].attends]
    if inputs:
        distinct = [replace(layer, pattern=_at_largest(layer.pattern, inputs)) for layer in distinct]
    sizes = [size for layer in distinct for size in constants(layer)]
    for layer in distinct:
        for node in ir.walk(layer.predicate):
            if isinstance(node, ir.AnyLinks) and isinstance(node.block, ir.Const):
                sizes.append(8 * node.block.value)  # or a few links would fill a row of a few blocks
    power_of_two = 1 << (max([1, *sizes]) - 1).bit_length()
    return min(max(4 * power_of_two, shortest), _LONGEST_DEFAULT)


def _at_largest(node: Any, inputs: Inputs) -> Any:
    """Returns the tree with an input's largest entry in the place of a read such as `width[h]`."""
    if isinstance(node, ir.Element) and node.name in inputs and not ir.axes(node):
        table = np.asarray(inputs[node.name])
        return ir.Const(min(int(table.max(initial=0)), ir.INT64_MAX)) if table.dtype.kind in "biu" else node
    return ir.map_children(node, lambda child: _at_largest(child, inputs))


def _sizes(node: ir.Node) -> Iterator[int]:
    """Yields the value of each largest constant part, and the 192 that a test such as `j // 64 < 3` means."""
    if _is_constant(node):
        yield abs(constant(node))
        return
    for child in ir.children(node):
        yield from _sizes(child)
    if isinstance(node, ir.Compare):
        divisors = [part.right for part in ir.find(node, ir.Arith) if part.op == "//"]
        for bound in filter(_is_constant, (node.left, node.right)):
            for divisor in filter(_is_constant, divisors):
                yield abs(constant(bound) * constant(divisor))


def _is_constant(node: ir.Node) -> bool:
    """Returns whether the node is a number that reads no token, head or input."""
    variable = ir.Var | ir.Slot | ir.Lookup | ir.Element | ir.AnyLinks
    return isinstance(node, ir.Expr) and not ir.contains(node, variable)
