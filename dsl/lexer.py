"""Settles what the grammar's terminals leave open, between lark's lexer and its parser.

It decides which line ends close a statement, which `x` repeats a layer, and whether `grid` starts a
statement. It also checks brackets and the limits on a file's size, so that those errors come first.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import lark

from attnspec.dsl import hints, limits
from attnspec.dsl.syntax import DECLARATIONS, END, GRID, TIMES, Source, Span, Token

_CLOSERS = {"(": ")", "[": "]"}
_OPERANDS = frozenset({"NAME", "INTEGER", "DECIMAL", "RPAR", "RSQB"})  # these can end an item
_BEFORE_A_NUMBER = frozenset({*"=+-*/%", "**", "//", TIMES})
_JOINS_LINES = frozenset("&|,")
_DIRECTIONS = "bidirectional", "cross"

_REPEAT = re.compile(r"x([0-9][0-9_]*[km]?)?")
_GRID_STATEMENT = re.compile(r"grid[^\S\n]+[a-z_][a-z0-9_]*\s*=(?!=)", re.IGNORECASE)


class _Bracket(NamedTuple):
    """A bracket that is still open."""

    opener: Token
    joins_lines: bool  # false in a list of layers, where a line end separates two layers


def settle(source: Source, lexemes: Iterable[lark.Token]) -> list[Token]:
    """Returns the tokens for the parser, with exactly one END between statements and balanced brackets."""
    reader = _Reader(source)
    try:
        for lexeme in lexemes:
            reader.take(lexeme)
    except lark.UnexpectedCharacters as error:
        raise hints.unexpected_character(source, error.pos_in_stream or 0, reader.follows_number) from None
    return reader.finish()


class _Reader:
    """Takes lark's tokens one at a time, and collects those for the parser."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tokens: list[Token] = []
        self._brackets: list[_Bracket] = []
        self._pending_end: str | None = END  # the separator since the last token; the file starts after one
        self._item_start = 0  # the index of the first token of the statement, or of the layer in a list
        self._in_declaration = False
        self._layers = 0

    @property
    def follows_number(self) -> bool:
        return self._pending_end is None and self.tokens[-1].type in ("INTEGER", "DECIMAL")

    def take(self, lexeme: lark.Token) -> None:
        if lexeme.type == "_END":
            self._note_end(lexeme)
            return
        token = self._token(lexeme.type, lexeme, lexeme.start_pos or 0)
        if self._pending_end is not None and not self._runs_on(token):
            token = self._start_item(token)
        self._pending_end = None

        if token in _CLOSERS:
            self._open(token)
        elif token in _CLOSERS.values():
            self._close(token)
        elif self._is_repeat(token):
            token = self._split_repeat(token)
        elif token.type == "NAME" and len(token) > limits.NAME_LENGTH:
            raise token.span.error(f"a name is longer than the limit of {limits.NAME_LENGTH} characters")
        self.tokens.append(token)
        if len(self.tokens) - self._item_start > limits.STATEMENT_TOKENS:
            raise token.span.error(limits.TOO_LARGE)

    def finish(self) -> list[Token]:
        if self._brackets:
            opener = self._brackets[-1].opener
            raise opener.span.error(f"'{opener}' is never closed", f"add '{_CLOSERS[opener]}'")
        return [*self.tokens, self._token("$END", "", len(self.source.text))]

    def _token(self, kind: str, text: str, start: int) -> Token:
        token = Token(kind, text)
        token.span = Span(self.source, start, start + len(text))
        return token

    def _note_end(self, separator: str) -> None:
        """A semicolon always separates. A line end does not within most brackets."""
        if ";" in separator:
            self._pending_end = END
        elif self._pending_end is None and not (self._brackets and self._brackets[-1].joins_lines):
            self._pending_end = "\n"

    def _runs_on(self, token: Token) -> bool:
        """Returns whether the token belongs to the item before it, despite a separator between them."""
        if not self.tokens:
            return False
        last = self.tokens[-1]
        if last == "(" or token == ")":
            return True
        return self._pending_end != END and (last in _JOINS_LINES or token in _JOINS_LINES)

    def _start_item(self, token: Token) -> Token:
        """Ends the last statement, or layer of a list. Returns the first token of the next one."""
        if self.tokens:
            self.tokens.append(self._token("_END", END, token.span.start))
        self._item_start = len(self.tokens)
        if token == "grid" and _GRID_STATEMENT.match(self.source.text, token.span.start):
            token = self._token("GRID", GRID, token.span.start)
        is_declaration = token in DECLARATIONS or token == GRID
        if not self._brackets:
            self._in_declaration = is_declaration
        if not is_declaration and token not in _DIRECTIONS:
            self._layers += 1
        if self._layers > limits.LAYERS:
            raise token.span.error(limits.TOO_MANY_LAYERS)
        return token

    def _open(self, opener: Token) -> None:
        holds_a_value = bool(self.tokens) and (
            self.tokens[-1].type == "NAME" or self.tokens[-1] in _BEFORE_A_NUMBER
        )
        is_within_one = bool(self._brackets) and self._brackets[-1].joins_lines
        self._brackets.append(_Bracket(opener, self._in_declaration or holds_a_value or is_within_one))
        if len(self._brackets) > limits.NESTING:
            raise opener.span.error(limits.TOO_NESTED)

    def _close(self, closer: Token) -> None:
        if not self._brackets:
            raise closer.span.error(f"'{closer}' closes nothing", "remove it")
        opener = self._brackets.pop().opener
        if closer != _CLOSERS[opener]:
            raise closer.span.error(f"'{closer}' does not match '{opener}'", f"write '{_CLOSERS[opener]}'")

    def _is_repeat(self, token: Token) -> bool:
        """Anywhere but after a complete item, `x` and `x5` are ordinary names."""
        if not _REPEAT.fullmatch(token) or len(self.tokens) == self._item_start:
            return False
        return self.tokens[-1].type in _OPERANDS and self.tokens[self._item_start] != GRID

    def _split_repeat(self, token: Token) -> Token:
        """Returns the TIMES that `x` stands for. For `x5` it adds that, and returns the count."""
        times = self._token("_TIMES", TIMES, token.span.start)
        if token == "x":
            return times
        self.tokens.append(times)
        return self._token("INTEGER", token[1:], token.span.start + 1)
