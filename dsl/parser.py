"""Text to syntax: lark parses by `grammar.lark`, and `_Builder` makes a node of `syntax` for each rule.

Between lark's lexer and its parser, `_Reader` settles what the grammar's terminals leave open: which line
ends close a statement, which `x` repeats a layer, and whether `grid` starts a statement. It also checks
brackets and the limits on a file's size, so that those errors come first.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import lark

from attnspec.dsl import hints, limits, syntax
from attnspec.dsl.syntax import DECLARATIONS, END, GRID, TIMES, Name, Setting, Source, Span, Syntax, Token

_CLOSERS = {"(": ")", "[": "]"}
_OPERANDS = frozenset({"NAME", "INTEGER", "DECIMAL", "RPAR", "RSQB"})  # these can end an item
_BEFORE_A_NUMBER = frozenset({*"=+-*/%", "**", "//", TIMES})  # a bracket after these holds no layers
_JOINS_LINES = frozenset("&|,")  # a line end next to one of these ends nothing
_DIRECTIONS = "bidirectional", "cross"

_SUFFIXES = {"k": 2**10, "m": 2**20}
_LONGEST_NUMBER = 400
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # str.lower can move offsets
_REPEAT = re.compile(r"x([0-9][0-9_]*[km]?)?")
_GRID_STATEMENT = re.compile(r"grid[^\S\n]+[a-z_][a-z0-9_]*\s*=(?!=)", re.IGNORECASE)


def parse_file(name: str, text: str) -> tuple[Span, tuple[Syntax, ...]]:
    """Returns where the file starts, and its statements. Errors call the text `name`."""
    source = _read_source(name, text)
    return Span(source, 0, 0), _parse(source, "file")


def parse_expression(name: str, text: str) -> Syntax:
    """Returns the syntax of one value, such as "4k" or "2 * w". Errors call the text `name`."""
    return _parse(_read_source(name, text), "expression")


def _read_source(name: str, text: str) -> Source:
    if len(text) > limits.TEXT_BYTES or len(text.encode(errors="replace")) > limits.TEXT_BYTES:
        raise Span(Source(name, text[:200]), 0, 0).error(limits.TOO_LONG)
    return Source(name, "\n".join(text.removeprefix("\ufeff").splitlines()))


@cache
def _lark() -> lark.Lark:
    starts = ["file", "expression"]
    return lark.Lark.open(
        "grammar.lark", __file__, parser="lalr", lexer="basic", start=starts, transformer=_Builder()
    )


def _parse(source: Source, rule: str) -> Any:
    """Feeds the parser one token at a time, so that an error's hint can look at those around it."""
    parser = _lark().parse_interactive(source.text.translate(_LOWER_CASE), start=rule)
    tokens = _Reader(source).read(parser.lexer_thread.lex(parser.parser_state))
    if len(tokens) == 1 and rule == "expression":
        raise Span(source, 0, 0).error("expected a value, but the text is empty")
    for index, token in enumerate(tokens):
        if token == "from" and "NAME" not in parser.choices():  # it is a keyword only where no name fits
            token.type = "_FROM"
        try:
            result = parser.feed_token(token)
        except lark.UnexpectedToken:
            raise hints.unexpected_token(tokens, index) from None
    return result


class _Bracket(NamedTuple):
    """A bracket that is still open."""

    opener: Token
    joins_lines: bool  # false in a list of layers, where a line end separates two layers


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

    def read(self, lexemes: Iterable[lark.Token]) -> list[Token]:
        """Returns the parser's tokens, with exactly one END between statements and balanced brackets."""
        try:
            for lexeme in lexemes:
                self._take(lexeme)
        except lark.UnexpectedCharacters as error:
            follows_number = self._pending_end is None and self.tokens[-1].type in ("INTEGER", "DECIMAL")
            raise hints.unexpected_character(self.source, error.pos_in_stream or 0, follows_number) from None
        if self._brackets:
            opener = self._brackets[-1].opener
            raise opener.span.error(f"'{opener}' is never closed", f"add '{_CLOSERS[opener]}'")
        return [*self.tokens, self._token("$END", "", len(self.source.text))]

    def _take(self, lexeme: lark.Token) -> None:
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
        """Notes an open bracket. Line ends within it are ignored, unless it may be a list of layers."""
        holds_a_value = bool(self.tokens) and (
            self.tokens[-1].type == "NAME" or self.tokens[-1] in _BEFORE_A_NUMBER
        )
        is_in_a_value = bool(self._brackets) and self._brackets[-1].joins_lines
        self._brackets.append(_Bracket(opener, self._in_declaration or holds_a_value or is_in_a_value))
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


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    """Has a method for each rule of the grammar, which gets the rule's parts. An absent `[part]` is None."""

    def file(self, *parts: Syntax) -> tuple[Syntax, ...]:
        return parts

    requirements = settings = parameters = file  # each of these rules is a plain list too

    def layer_count(self, keyword: Token, count: Syntax) -> Syntax:
        return syntax.LayerCount(_spanning(keyword, count), count)

    def model(self, keyword: Token, sizes: tuple[Setting, ...]) -> Syntax:
        return syntax.ModelSizes(_spanning(keyword, sizes[-1]), sizes)

    def grid(self, keyword: Token, axes: tuple[Setting, ...], start: Syntax | None) -> Syntax:
        return syntax.GridSizes(_spanning(keyword, start or axes[-1]), axes, start)

    def inputs(self, keyword: Token, *names: Name) -> Syntax:
        return syntax.Inputs(_spanning(keyword, names[-1]), names)

    def let(self, name: Name, body: Syntax) -> Syntax:
        return syntax.Definition(name.span, name.text, None, body)

    def definition(
        self,
        name: Name,
        parameters: tuple[Setting, ...] | None,
        body: Syntax,
        requirements: tuple[Syntax, ...] | None,
    ) -> Syntax:
        return syntax.Definition(name.span, name.text, parameters, body, requirements or ())

    def setting(self, name: Name, value: Syntax | None) -> Setting:
        return Setting(_spanning(name, value or name), name.text, value)

    def item(self, body: Syntax, options: tuple[Setting, ...] | None, *counts: Syntax) -> Syntax:
        options = options or ()
        last = (body, *options, *counts)[-1]
        return syntax.Item(_spanning(body, last), body, options, counts)

    def group(self, opener: Token, *rest: Any) -> Syntax:
        *items, closer = rest
        if len(items) > 1 or items[0].options or items[0].counts:
            return syntax.LayerList(_spanning(opener, closer), tuple(items))
        # These parentheses only hold an expression together, and an error about it should show them.
        body = items[0].body
        body.span = _spanning(opener, closer)
        return body

    def conditional(self, then: Syntax, test: Syntax, otherwise: Syntax) -> Syntax:
        return syntax.Conditional(_spanning(then, otherwise), then, test, otherwise)

    def union(self, *operands: Syntax) -> Syntax:
        return _connective("|", operands)

    def intersection(self, *operands: Syntax) -> Syntax:
        return _connective("&", operands)

    def disjunction(self, *operands: Syntax) -> Syntax:
        return _connective("or", operands)

    def conjunction(self, *operands: Syntax) -> Syntax:
        return _connective("and", operands)

    def unary(self, operator: Token, operand: Syntax) -> Syntax:
        span = _spanning(operator, operand)
        if operator == "-" and isinstance(operand, syntax.Number) and operand.value > 0:
            return syntax.Number(span, -operand.value)  # the least integer has no positive twin
        return syntax.Unary(span, str(operator), operand)

    def relation(self, *words: Token) -> str:
        return " ".join(words)

    def comparison(self, *parts: Any) -> Syntax:
        """The parts are operands with an operator between each two."""
        return syntax.ComparisonChain(_spanning(parts[0], parts[-1]), parts[::2], parts[1::2])

    def sum(self, *parts: Any) -> Syntax:
        """The parts are operands with an operator between each two."""
        return syntax.Arithmetic(_spanning(parts[0], parts[-1]), parts[::2], parts[1::2])

    product = power = sum

    def call(self, function: Name, *rest: Any) -> Syntax:
        *arguments, closer = rest
        keywords = tuple(argument for argument in arguments if isinstance(argument, Setting))
        positional = tuple(argument for argument in arguments if not isinstance(argument, Setting))
        if keywords and positional and positional[-1].span.start > keywords[0].span.start:
            late = positional[-1].span
            raise late.error("an argument without a name follows one with a name", "move it first")
        return syntax.FunctionCall(_spanning(function, closer), function, positional, keywords)

    def lookup(self, name: Name, *rest: Any) -> Syntax:
        *indices, closer = rest
        return syntax.Subscript(_spanning(name, closer), name, tuple(indices))

    def sequence(self, opener: Token, *rest: Any) -> Syntax:
        *elements, closer = rest
        return syntax.IntegerList(_spanning(opener, closer), tuple(elements))

    def name(self, token: Token) -> Name:
        return Name(token.span, str(token))

    def reference(self, token: Token) -> Name:
        name = self.name(token)
        token.span.source.references.append(name)
        return name

    def number(self, token: Token) -> Syntax:
        return syntax.Number(token.span, _number_value(str(token), token.span))


def _spanning(first: Token | Syntax, last: Token | Syntax) -> Span:
    return first.span.to(last.span)


def _connective(operator: str, operands: tuple[Syntax, ...]) -> Syntax:
    return syntax.Connective(_spanning(operands[0], operands[-1]), operator, operands)


def _number_value(text: str, span: Span) -> int | float:
    is_decimal = "." in text or "e" in text
    if len(text) > _LONGEST_NUMBER:
        raise span.error("this number does not fit in 64 bits")
    if not is_decimal and text[0] == "0" and text[1:2].isdigit():
        # Likely the tail of 1,024, which `window(1,024)` would take for a second argument.
        before = span.source.text[max(span.start - 30, 0) : span.start].rstrip(" ")
        head = before[len(before.rstrip("0123456789,")) :]
        fix = f"write {head.replace(',', '')}{text}, with no comma" if head.strip(",") else "remove the zero"
        raise span.error("a number cannot start with 0", fix)
    try:
        return float(text) if is_decimal else int(text.rstrip("km")) * _SUFFIXES.get(text[-1], 1)
    except ValueError:
        raise span.error(f"'{span.brief}' is not a number", "'_' stands between two digits") from None
