"""Text to tokens. This also settles which line ends close a statement, and which `x` repeats a layer."""

from __future__ import annotations

import re
import string
from itertools import accumulate

from attnspec.dsl import limits
from attnspec.dsl.source import Source, Span

END, TIMES = ";", "×"
GRID = "GRID"  # the word `grid` where it starts that statement; anywhere else it is a name
DECLARATIONS = ("layers", "model", "input", "let", "def")  # the statements that are no layer

_KEYWORDS = frozenset({*DECLARATIONS, "requires", "with", "if", "else", "or", "and", "not", "in"})
_SYMBOLS = frozenset({*"<>=+-*/%,|&~×", "**", "//", "<=", ">=", "==", "!="})
_CLOSERS = {"(": ")", "[": "]"}
_BEFORE_A_NUMBER = frozenset({*"=+-*/%", "**", "//", TIMES})
_JOINS_LINES = frozenset("&|,")
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # str.lower can move offsets

_COMMENT = re.compile(r"#.*")
_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_INTEGER = re.compile(r"[0-9][0-9_]*[km]?")
_DECIMAL = r"(?:[0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)(?:e[+-]?[0-9]+)?|[0-9][0-9_]*e[+-]?[0-9]+"
_NUMBER = re.compile(f"{_DECIMAL}|{_INTEGER.pattern}")
_REPEAT = re.compile(f"x({_INTEGER.pattern})?")
_EXPONENT = re.compile(r"\^\s*[2-9]")
_GRID = re.compile(rf"grid[^\S\n]+{_NAME.pattern}\s*=(?!=)")
_TOKEN = re.compile(rf"({_NAME.pattern}|{_NUMBER.pattern}|\*\*|//|[<>=!]=|[;\n][;\s]*|[^\s\u200b\ufeff])")

_CHARACTER_FIXES = {
    "!": "write '~' before a pattern, and 'not' before a condition",
    "^": "there are no bitwise operators: write a bit with '//' and '%'",
    "?": "write 'a if condition else b'",
    ":": "write '=' to give a value; an input takes no slices, but one index for each axis",
    "\\": "a statement runs on where its line ends in '&', '|' or ','",
    "≤": "write '<='",
    "≥": "write '>='",
    "≠": "write '!='",
    **dict.fromkeys("−–—", "write '-'"),
    **dict.fromkeys("{}", "use parentheses"),
    **dict.fromkeys("\"'“”‘’`", "remove the quotes"),
}


class Tokens:
    """Tokens in lower case, with exactly one END between statements, and "" last. Brackets are balanced.

    A file may hold a million, so they are plain strings, and each distinct one is classified once.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        text = _COMMENT.sub(lambda comment: " " * len(comment[0]), source.text.translate(_LOWER_CASE))
        self._text = text
        pieces = _TOKEN.split(text)  # a gap, a token, a gap, …
        distinct = set(pieces[1::2])
        self.names = set(filter(_NAME.fullmatch, distinct)) - _KEYWORDS
        self.numbers = set(filter(_NUMBER.fullmatch, distinct))
        self.texts: list[str] = []
        self.starts: list[int] = []
        self._brackets: list[tuple[int, bool]] = []  # each open one's index, and whether lines run on in it
        self._in_declaration = False
        self._layers = self._item_start = 0
        self._read(pieces[1::2], list(accumulate(map(len, pieces)))[::2])
        self.texts.append("")
        self.starts.append(len(text))

    def span(self, index: int) -> Span:
        return Span(self.source, self.starts[index], self.starts[index] + len(self.texts[index]))

    def _read(self, texts: list[str], starts: list[int]) -> None:
        ordinary = {
            name for name in self.names if len(name) <= limits.NAME_LENGTH and not _REPEAT.fullmatch(name)
        }
        ordinary |= self.numbers | _SYMBOLS | _KEYWORDS | {GRID}
        end = END  # the line ends and semicolons since the last token
        for text, start in zip(texts, starts, strict=False):
            if text[0] in ";\n":
                if ";" in text or not (end or (self._brackets and self._brackets[-1][1])):
                    end = text
                continue
            if end:
                text = self._after_end(end, text, start)
                end = ""
            self.texts.append(text)
            self.starts.append(start)
            if text not in ordinary:
                self._check_last(text)
        self._check_item_length()
        if self._brackets:
            opener = self.span(self._brackets[-1][0])
            raise opener.error(f"'{opener.text}' is never closed", f"add '{_CLOSERS[opener.text]}'")

    def _after_end(self, end: str, text: str, start: int) -> str:
        """Keep an END between two statements, or between two layers of a list. Returns the next token."""
        if self.texts:
            joined = ";" not in end and (self.texts[-1] in _JOINS_LINES or text in _JOINS_LINES)
            if joined or self.texts[-1] == "(" or text == ")":
                return text
            self._check_item_length()
            self.texts.append(END)
            self.starts.append(start)
        self._item_start = len(self.texts)
        if text == "grid" and _GRID.match(self._text, start):
            text = GRID
        is_declaration = text in DECLARATIONS or text == GRID
        if not self._brackets:
            self._in_declaration = is_declaration
        self._layers += not is_declaration and text not in ("bidirectional", "cross")
        if self._layers > limits.LAYERS:
            raise Span(self.source, start, start + len(text)).error(limits.TOO_MANY_LAYERS)
        return text

    def _check_item_length(self) -> None:
        if len(self.texts) - self._item_start > limits.STATEMENT_TOKENS:
            raise self.span(self._item_start + limits.STATEMENT_TOKENS).error(limits.TOO_LARGE)

    def _check_last(self, text: str) -> None:
        """The last token is a bracket, a repeat or an error."""
        brackets, at = self._brackets, len(self.texts) - 1
        before = self.texts[at - 1] if at else ""
        if text in _CLOSERS:
            runs_on = self._in_declaration or before in self.names or before in _BEFORE_A_NUMBER
            brackets.append((at, runs_on or bool(brackets and brackets[-1][1])))
            if len(brackets) > limits.NESTING:
                raise self.span(at).error(limits.TOO_NESTED)
        elif text in (")", "]"):
            if not brackets:
                raise self.span(at).error(f"'{text}' closes nothing", "remove it")
            if text != _CLOSERS[opener := self.texts[brackets.pop()[0]]]:
                raise self.span(at).error(
                    f"'{text}' does not match '{opener}'", f"write '{_CLOSERS[opener]}'"
                )
        elif text not in self.names:
            is_power = text == "^" and (
                before in self.numbers or _EXPONENT.match(self._text, self.starts[at])
            )
            fix = "write '**' for a power" if is_power else _CHARACTER_FIXES.get(text, "")
            raise self.span(at).error(f"unexpected character {text!r}", fix)
        elif (
            _REPEAT.fullmatch(text)
            and (before in self.names or before in self.numbers or before in (")", "]"))
            and self.texts[self._item_start] != GRID
        ):
            self.texts[at] = TIMES  # anywhere but after a complete item, `x` and `x5` are ordinary names
            if count := text[1:]:
                self.numbers.add(count)
                self.texts.append(count)
                self.starts.append(self.starts[at] + 1)
        elif len(text) > limits.NAME_LENGTH:
            raise self.span(at).error(f"a name is longer than the limit of {limits.NAME_LENGTH} characters")
