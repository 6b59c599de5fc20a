"""Reading an input by its indices, and keeping a file's uses of it consistent."""

from __future__ import annotations

from collections.abc import Sequence

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import expression_text
from attnspec.dsl import limits, values
from attnspec.dsl.source import Span
from attnspec.dsl.values import INTEGER, Value

_SLOTS = {ir.QUERY: ir.Slot("i"), ir.KEY: ir.Slot("j")}


def read(name: str, indices: Sequence[Value], span: Span) -> Value:
    if len(indices) > limits.INPUT_AXES:
        raise span.error(f"input '{name}' has more indices than the limit of {limits.INPUT_AXES}")
    for index in indices:
        if index.real:
            fix = "write '//' to divide, or look the index up in an input of integers"
            raise index.real.span.error(f"an index of input '{name}' must be an integer", fix)
    if len(indices) > 1 or indices[0].node not in (
        ir.QUERY,
        ir.KEY,
    ):  # else it is `x[i]`, however it is written
        indices = [values.arithmetic("+", x, values.integer(0), span) if x.is_chosen else x for x in indices]
    nodes = [index.node for index in indices]
    match [_SLOTS.get(node, node) if isinstance(node, ir.Var) else node for node in nodes]:
        case [ir.Slot(axis)] | [ir.Var("b"), ir.Slot(axis)]:
            return Value(INTEGER, ir.Lookup(name, axis))
        case bare:
            fault = next((index.fault for index in indices if index.fault), None)
            return values.above(INTEGER, ir.Element(name, tuple(bare)), *indices, fault=fault)


class Uses:
    """An input is a table of links, or else has one number of axes, throughout a file."""

    def __init__(self) -> None:
        self._first: dict[str, ir.Node] = {}

    def add(self, whole: ir.Node, span: Span) -> None:
        for node in ir.walk(whole):
            if not isinstance(node, ir.Links | ir.Lookup | ir.Element):
                continue
            name = node.table if isinstance(node, ir.Links) else node.name
            first = self._first.setdefault(name, node)
            if isinstance(first, ir.Links) != isinstance(node, ir.Links):
                message = f"input '{name}' is used both as a table of links and per token or by index"
                raise span.error(message, "declare two inputs")
            if _axes(first) != _axes(node):
                found = " and ".join(f"{_axes(each)} in '{expression_text(each)}'" for each in (first, node))
                fix = f"give it one index for each axis; '{name}[i]' is short for '{name}[b, i]'"
                raise span.error(f"input '{name}' has different numbers of axes: {found}", fix)


def _axes(node: ir.Node) -> int:
    return len(node.indices) if isinstance(node, ir.Element) else 2
