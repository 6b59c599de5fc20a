"""Grids and `along`. They expand into arithmetic on positions, so the planner has no case for them.

`grid y=4, x=8` says that the tokens lie row by row on an image. Then `x[i]` stands for `i % 8` and `y[i]` for
`i // 8`, and both are -1 outside the grid. `along(x, local(3))` is `local(3)` with those coordinates in the
place of `i` and `j`, for the pairs inside the grid. An input may serve as the coordinate too.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from attnspec.compiler import ir
from attnspec.compiler.layout import Grid
from attnspec.compiler.printer import pattern_text
from attnspec.dsl import limits, values
from attnspec.dsl.syntax import GridSizes, Span
from attnspec.dsl.values import PATTERN, Value


def read_grid(statement: GridSizes, constant: Callable[..., int]) -> Grid:
    """Returns the grid of a `grid` statement. `constant` is `Evaluator.constant`."""
    if len(statement.axes) > limits.GRID_AXES:
        raise statement.span.error(f"a grid has more axes than the limit of {limits.GRID_AXES}")
    shape = []
    for axis in statement.axes:
        if axis.value is None:
            raise axis.span.error(f"axis '{axis.key}' needs a size", f"write '{axis.key}=SIZE'")
        shape.append(constant(axis.value, f"the size of axis '{axis.key}'", least=1))
    start = constant(statement.start, "a grid's start", least=0) if statement.start else 0
    grid = Grid(tuple(axis.key for axis in statement.axes), tuple(shape), start)
    if grid.end > limits.GRID_END:
        raise statement.span.error(f"the grid ends past the limit of {limits.GRID_END:,} tokens")
    return grid


def along(name: str, pattern: ir.Condition, grid: Grid | None, span: Span) -> Value:
    """Returns `along(name, pattern)`, where the name is an axis of the grid or an input."""
    check_window_is_whole(pattern, span)
    if ir.contains(pattern, ir.AnyLinks):
        fix = "their rows count tokens: give them a block of one frame or one row, outside 'along'"
        raise span.error("'links', 'random' and 'top' cannot stand inside 'along'", fix)
    inside: list[ir.Condition] = []
    replacements: dict[ir.Node, ir.Expr] = {}
    if grid and name in grid.axes:
        replacements[ir.LENGTH] = ir.Const(grid.shape[grid.axes.index(name)])
        for position in (ir.QUERY, ir.KEY):
            inside += _inside(grid, position)
            replacements[position] = _coordinate(grid, name, position)
    elif ir.LENGTH in ir.walk(pattern):
        fix = "'n' and 'nearest' need an axis of a 'grid'"
        raise span.error(f"input '{name}' has no size, so 'n' has no value along it", fix)
    else:
        for position, lookup in ((ir.QUERY, ir.Lookup(name, "i")), (ir.KEY, ir.Lookup(name, "j"))):
            inside.append(ir.Compare(">=", lookup, ir.Const(0)))
            replacements[position] = lookup

    def on_coordinates(node: Any) -> Any:
        if isinstance(node, ir.Named):
            return on_coordinates(node.body)
        if isinstance(node, ir.Var):
            return replacements.get(node, node)
        return ir.map_children(node, on_coordinates)

    body = ir.And((*inside, on_coordinates(pattern)))
    return values.measured(PATTERN, ir.Named(f"along({name}, {pattern_text(pattern)})", body))


def expand_axes(value: Value, grid: Grid) -> Value:
    """Returns the pattern or score with arithmetic in the place of each `y[i]` and `y[j]`."""

    def expand(node: Any) -> Any:
        if not (isinstance(node, ir.Lookup) and node.name in grid.axes):
            return ir.map_children(node, expand)
        position = ir.Var(node.axis)
        test = ir.all_of(*_inside(grid, position))
        coordinate = _coordinate(grid, node.name, position)
        return ir.Select(test, coordinate, ir.Const(-1), f"{node.name}[{node.axis}]")

    return values.measured(value.kind, expand(value.node))


def check_window_is_whole(pattern: ir.Condition, span: Span) -> None:
    """Refuses `causal` with `local` in a pattern that is read as bidirectional, where `local` is centred."""
    called = {node.call.partition("(")[0] for node in ir.find(pattern, ir.Named)}
    if {"causal", "local"} <= called:
        raise span.error(
            "'causal' with 'local' in a bidirectional layer or in one 'along' would halve the window",
            "write 'window(w - 1, 0)' for w keys up to the query",
        )


def _inside(grid: Grid, position: ir.Var) -> list[ir.Condition]:
    """Returns the conditions for a token to lie on the grid."""
    started = [ir.Compare(">=", position, ir.Const(grid.start))] if grid.start else []
    return [*started, ir.Compare("<", position, ir.Const(grid.end))]


def _coordinate(grid: Grid, axis: str, position: ir.Expr) -> ir.Expr:
    """Returns a coordinate of a token on the grid. The slowest has no `%`, so a cache sees old frames die."""
    index = grid.axes.index(axis)
    if grid.start:
        position = ir.Arith("-", position, ir.Const(grid.start))
    stride = prod(grid.shape[index + 1 :])
    if stride > 1:
        position = ir.Arith("//", position, ir.Const(stride))
    return ir.Arith("%", position, ir.Const(grid.shape[index])) if index else position
