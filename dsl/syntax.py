"""A pattern file as it was written: its tokens, and the tree that the parser makes.

Names are in lower case.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

import lark

from attnspec.compiler.ir import PatternError

_EXCERPT_COLUMNS = 100


@dataclass(slots=True, eq=False)
class Source:
    """A text whose lines end in "\\n", and what errors call it."""

    name: str
    text: str
    references: list[Any] = field(
        default_factory=list
    )  # each `syntax.Name` that refers to something, in order


@dataclass(slots=True)
class Span:
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def brief(self) -> str:
        """The text on one short line, to quote in a message."""
        text = _printable(" ".join(self.text.split()))
        return text if len(text) <= 60 else text[:57] + "..."

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    def to(self, last: Span) -> Span:
        return Span(self.source, self.start, last.end)

    def find_after(self, text: str) -> Span:
        start = self.source.text.index(text, self.end)
        return Span(self.source, start, start + len(text))

    def error(self, message: str, fix: str = "") -> PatternError:
        """`file:line:column: message`, then the line, then carets under the span and the fix."""
        text = self.source.text
        column = self.start - (text.rfind("\n", 0, self.start) + 1)
        line = text[self.start - column :].partition("\n")[0]
        skipped = column - _EXCERPT_COLUMNS // 2 if column > _EXCERPT_COLUMNS * 3 // 4 else 0
        shown = _printable(line[skipped : skipped + _EXCERPT_COLUMNS])
        carets = "^" * max(1, min(self.end - self.start, len(shown) - (column - skipped)))
        before = "..." if skipped else ""
        after = "..." if len(line) > skipped + _EXCERPT_COLUMNS else ""
        return PatternError(
            f"{self.source.name}:{self.line}:{column + 1}: {message}\n"
            f"  {before}{shown}{after}\n"
            f"  {' ' * (len(before) + column - skipped)}{carets} {fix}".rstrip()
        )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A fix that names the closest known word, or "" where none is close."""
    closest = get_close_matches(word, list(known), n=1)
    return f"did you mean '{closest[0]}'?" if closest else ""


def one_of(word: str, known: Iterable[str]) -> str:
    """A fix for a word that has to come from a short list."""
    known = list(known)
    return did_you_mean(word, known) or "expected one of: " + ", ".join(known)


def _printable(text: str) -> str:
    """Tabs would shift the carets, and control characters would reach the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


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
