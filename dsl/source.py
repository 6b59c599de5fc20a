"""Places in a pattern's text, and errors that point at them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from attnspec.compiler.ir.errors import PatternError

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
