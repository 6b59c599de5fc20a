"""A pattern file as it was written: its tokens, and the tree that the parser makes.

Names are in lower case.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

import lark

from attnspec.dsl.source import Span

# The texts of tokens that can be written in several ways, or that only their place tells from a name.
END = ";"
TIMES = "×"
GRID = "GRID"
DECLARATIONS = ("layers", "model", "input", "let", "def")  # with GRID, the statements that are no layer


class Token(lark.Token):
    """A string in lower case. Its `type` is a terminal of the grammar."""

    span: Span


@dataclass(slots=True, eq=False)
class Syntax:
    span: Span


@dataclass(slots=True, eq=False)
class Number(Syntax):
    value: int | float


@dataclass(slots=True, eq=False)
class Name(Syntax):
    text: str


@dataclass(slots=True, eq=False)
class Setting(Syntax):
    """`key` or `key=value`: an option, a model's size, a parameter or an argument passed by name."""

    key: str
    value: Syntax | None


@dataclass(slots=True, eq=False)
class FunctionCall(Syntax):
    function: Name
    arguments: tuple[Syntax, ...]
    keywords: tuple[Setting, ...]


@dataclass(slots=True, eq=False)
class Lookup(Syntax):
    input: Name
    indices: tuple[Syntax, ...]


@dataclass(slots=True, eq=False)
class Unary(Syntax):
    operator: str
    operand: Syntax


@dataclass(slots=True, eq=False)
class Arithmetic(Syntax):
    """`a - b + c`, from the left. Chains stay flat, so that a long one needs no deep recursion."""

    operands: tuple[Syntax, ...]
    operators: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Comparison(Syntax):
    operands: tuple[Syntax, ...]
    operators: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Connective(Syntax):
    """Operands joined by one of `&`, `|`, `and` and `or`."""

    operator: str
    operands: tuple[Syntax, ...]


@dataclass(slots=True, eq=False)
class Conditional(Syntax):
    then: Syntax
    test: Syntax
    otherwise: Syntax


@dataclass(slots=True, eq=False)
class IntegerList(Syntax):
    """`(0, 3)`, for the right of `in`."""

    elements: tuple[Syntax, ...]


@dataclass(slots=True, eq=False)
class Item(Syntax):
    """`body with options xN`: a layer, or a `Group` of them."""

    body: Syntax
    options: tuple[Setting, ...]
    counts: tuple[Syntax, ...]


@dataclass(slots=True, eq=False)
class Group(Syntax):
    items: tuple[Item, ...]


@dataclass(slots=True, eq=False)
class LayerCount(Syntax):
    count: Syntax


@dataclass(slots=True, eq=False)
class ModelSizes(Syntax):
    sizes: tuple[Setting, ...]


@dataclass(slots=True, eq=False)
class GridSizes(Syntax):
    axes: tuple[Setting, ...]
    start: Syntax | None


@dataclass(slots=True, eq=False)
class Inputs(Syntax):
    names: tuple[Name, ...]


@dataclass(slots=True, eq=False)
class Definition(Syntax):
    """A `def`, or a `let`, whose `parameters` are None. The span is that of its name."""

    name: str
    parameters: tuple[Setting, ...] | None
    body: Syntax
    requirements: tuple[Syntax, ...] = ()
    required: list[str] = field(init=False)
    defaults: dict[str, Syntax] = field(init=False)

    def __post_init__(self) -> None:
        self.required = [each.key for each in self.parameters or () if each.value is None]
        self.defaults = {each.key: each.value for each in self.parameters or () if each.value is not None}


def names_in(node: Syntax) -> list[Name]:
    """The names that the node refers to, from left to right."""
    names, ends = node.span.source.references, (node.span.start, node.span.end)
    first, last = (bisect_left(names, end, key=lambda name: name.span.start) for end in ends)
    return names[first:last]


def path_to(name: Name, node: Syntax) -> Iterator[Syntax]:
    """The nodes from `node` down to the name within it, both included."""
    while node is not name:
        yield node
        values = (getattr(node, each.name) for each in fields(node))
        parts = (part for value in values for part in (value if type(value) is tuple else (value,)))
        node = next(part for part in parts if isinstance(part, Syntax) and name in names_in(part))
    yield name
