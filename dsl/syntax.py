"""A pattern file as it was written. Names are in lower case."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from attnspec.dsl.source import Span


@dataclass(frozen=True, eq=False)
class Syntax:
    span: Span


@dataclass(frozen=True, eq=False)
class Number(Syntax):
    value: int | float


@dataclass(frozen=True, eq=False)
class Name(Syntax):
    text: str


@dataclass(frozen=True, eq=False)
class Setting(Syntax):
    """`key` or `key=value`: an option, a model's size, a parameter or an argument passed by name."""

    key: str
    value: Syntax | None


@dataclass(frozen=True, eq=False)
class FunctionCall(Syntax):
    function: Name
    arguments: tuple[Syntax, ...]
    keywords: tuple[Setting, ...]


@dataclass(frozen=True, eq=False)
class Lookup(Syntax):
    input: Name
    index: Syntax


@dataclass(frozen=True, eq=False)
class Unary(Syntax):
    operator: str
    operand: Syntax


@dataclass(frozen=True, eq=False)
class Arithmetic(Syntax):
    """`a - b + c`, from the left. Chains stay flat, so that a long one needs no deep recursion."""

    operands: tuple[Syntax, ...]
    operators: tuple[Name, ...]


@dataclass(frozen=True, eq=False)
class Comparison(Syntax):
    operands: tuple[Syntax, ...]
    operators: tuple[Name, ...]


@dataclass(frozen=True, eq=False)
class Connective(Syntax):
    """Operands joined by one of `&`, `|`, `and` and `or`."""

    operator: str
    operands: tuple[Syntax, ...]


@dataclass(frozen=True, eq=False)
class Conditional(Syntax):
    then: Syntax
    test: Syntax
    otherwise: Syntax


@dataclass(frozen=True, eq=False)
class IntegerList(Syntax):
    """`(0, 3)`, for the right of `in`."""

    elements: tuple[Syntax, ...]


@dataclass(frozen=True, eq=False)
class Item(Syntax):
    """`body with options xN`: a layer, or a `Group` of them."""

    body: Syntax
    options: tuple[Setting, ...]
    counts: tuple[Syntax, ...]


@dataclass(frozen=True, eq=False)
class Group(Syntax):
    items: tuple[Item, ...]


@dataclass(frozen=True, eq=False)
class LayerCount(Syntax):
    count: Syntax


@dataclass(frozen=True, eq=False)
class ModelSizes(Syntax):
    sizes: tuple[Setting, ...]


@dataclass(frozen=True, eq=False)
class Inputs(Syntax):
    names: tuple[Name, ...]


@dataclass(frozen=True, eq=False)
class Definition(Syntax):
    """A `def`, or a `let`, whose `parameters` are None. The span is that of its name."""

    name: str
    parameters: tuple[Setting, ...] | None
    body: Syntax
    requirements: tuple[Syntax, ...] = ()


def names_in(node: Syntax) -> Iterator[Name]:
    """The names that the node refers to, from left to right."""
    stack = [node]
    while stack:
        node = stack.pop()
        if isinstance(node, Name):
            yield node
        elif isinstance(node, Arithmetic | Comparison):
            stack.extend(reversed(node.operands))
        else:
            for value in reversed(vars(node).values()):
                if isinstance(value, Syntax):
                    stack.append(value)
                elif type(value) is tuple:
                    stack.extend(reversed(value))
