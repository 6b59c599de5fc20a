"""A pattern file as it was written: places in its text, its tokens, and the tree that `parser.py` makes.

Every node has a `Span`, so that any later error can point into the user's text. Names are in lower case.
The tree knows no meanings: `evaluator.py` tells integers, conditions and patterns apart.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches

import lark

from attnspec.compiler.ir import PatternError

_EXCERPT_COLUMNS = 100

# The texts of tokens that can be written in several ways, or that only their place tells from a name.
END = ";"
TIMES = "×"
GRID = "GRID"
DECLARATIONS = ("layers", "model", "input", "let", "def")  # with GRID, the statements that are no layer


@dataclass(eq=False)
class Source:
    """A text whose lines end in "\\n", and what errors call it."""

    name: str
    text: str
    references: list[Name] = field(default_factory=list)  # each name that refers to something, in order


@dataclass
class Span:
    """The characters of a source from `start` up to `end`."""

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
        """Returns the span from the start of this one to the end of `last`."""
        return Span(self.source, self.start, last.end)

    def error(self, message: str, fix: str = "") -> PatternError:
        """Returns an error: `file:line:column: message`, the line, then carets under the span and the fix."""
        text = self.source.text
        column = self.start - (text.rfind("\n", 0, self.start) + 1)
        line = text[self.start - column :].partition("\n")[0]
        # Of a long line, only the part around the span is shown.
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
    """Returns a fix that names the closest known word, or "" where none is close."""
    closest = get_close_matches(word, list(known), n=1)
    return f"did you mean '{closest[0]}'?" if closest else ""


def one_of(word: str, known: Iterable[str]) -> str:
    """Returns a fix for a word that has to come from a short list."""
    known = list(known)
    return did_you_mean(word, known) or "expected one of: " + ", ".join(known)


def _printable(text: str) -> str:
    """Blanks out tabs, which would shift the carets, and control characters, which a terminal obeys."""
    return "".join(char if char.isprintable() else " " for char in text)


class Token(lark.Token):
    """A string in lower case. Its `type` is a terminal of the grammar."""

    span: Span


@dataclass(eq=False)
class Syntax:
    """Any node of the tree."""

    span: Span


@dataclass(eq=False)
class Number(Syntax):
    """A literal, such as `4k` or `0.5`."""

    value: int | float


@dataclass(eq=False)
class Name(Syntax):
    """A name, where it is defined or where it is used."""

    text: str


@dataclass(eq=False)
class Setting(Syntax):
    """`key` or `key=value`: an option, a model's size, a parameter or an argument passed by name."""

    key: str
    value: Syntax | None


@dataclass(eq=False)
class FunctionCall(Syntax):
    """`function(arguments, keywords)`."""

    function: Name
    arguments: tuple[Syntax, ...]
    keywords: tuple[Setting, ...]


@dataclass(eq=False)
class Subscript(Syntax):
    """`input[indices]`."""

    input: Name
    indices: tuple[Syntax, ...]


@dataclass(eq=False)
class Unary(Syntax):
    """One of `+`, `-`, `~` and `not`, and its operand."""

    operator: str
    operand: Syntax


@dataclass(eq=False)
class Arithmetic(Syntax):
    """`a - b + c`, from the left. Chains stay flat, so that a long one needs no deep recursion."""

    operands: tuple[Syntax, ...]
    operators: tuple[Token, ...]


@dataclass(eq=False)
class ComparisonChain(Syntax):
    """`a < b <= c`, which chains as in Python."""

    operands: tuple[Syntax, ...]
    operators: tuple[str, ...]


@dataclass(eq=False)
class Connective(Syntax):
    """Operands joined by one of `&`, `|`, `and` and `or`."""

    operator: str
    operands: tuple[Syntax, ...]


@dataclass(eq=False)
class Conditional(Syntax):
    """`then if test else otherwise`."""

    then: Syntax
    test: Syntax
    otherwise: Syntax


@dataclass(eq=False)
class IntegerList(Syntax):
    """`(0, 3)`, for the right of `in`."""

    elements: tuple[Syntax, ...]


@dataclass(eq=False)
class Item(Syntax):
    """`body with options xN`: a layer, or a `LayerList` of them."""

    body: Syntax
    options: tuple[Setting, ...]
    counts: tuple[Syntax, ...]


@dataclass(eq=False)
class LayerList(Syntax):
    """`(a; b)`: layers in parentheses."""

    items: tuple[Item, ...]


@dataclass(eq=False)
class LayerCount(Syntax):
    """The `layers` statement."""

    count: Syntax


@dataclass(eq=False)
class ModelSizes(Syntax):
    """The `model` statement."""

    sizes: tuple[Setting, ...]


@dataclass(eq=False)
class GridSizes(Syntax):
    """The `grid` statement."""

    axes: tuple[Setting, ...]
    start: Syntax | None


@dataclass(eq=False)
class Inputs(Syntax):
    """The `input` statement."""

    names: tuple[Name, ...]


@dataclass(eq=False)
class Definition(Syntax):
    """A `def`, or a `let`, whose `parameters` are None. The span is that of its name."""

    name: str
    parameters: tuple[Setting, ...] | None
    body: Syntax
    requirements: tuple[Syntax, ...] = ()

    def __post_init__(self) -> None:
        parameters = self.parameters or ()
        self.required = [parameter.key for parameter in parameters if parameter.value is None]
        self.defaults = {parameter.key: parameter.value for parameter in parameters if parameter.value}


def names_in(node: Syntax) -> list[Name]:
    """Returns the names that the node refers to, from left to right. It bisects, and walks no tree."""
    names = node.span.source.references
    first = bisect_left(names, node.span.start, key=lambda name: name.span.start)
    last = bisect_left(names, node.span.end, key=lambda name: name.span.start)
    return names[first:last]


def path_to(name: Name, node: Syntax) -> Iterator[Syntax]:
    """Yields the nodes from `node` down to the name within it, both included."""
    while node is not name:
        yield node
        values = vars(node).values()
        parts = (part for value in values for part in (value if type(value) is tuple else (value,)))
        node = next(part for part in parts if isinstance(part, Syntax) and name in names_in(part))
    yield name
