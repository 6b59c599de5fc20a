"""Text to syntax, with lark."""

from __future__ import annotations

import string
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from attnspec.dsl import limits, syntax, syntax_hints, tokens
from attnspec.dsl.source import Source, Span
from attnspec.dsl.syntax import Name, Setting, Syntax
from attnspec.dsl.tokens import Word

_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # str.lower can move offsets
_SUFFIXES = {"k": 2**10, "m": 2**20}
_LONGEST_NUMBER = 400


def parse_file(name: str, text: str) -> tuple[Span, tuple[Syntax, ...]]:
    """Where the file starts, and its statements."""
    source = _source(name, text)
    return Span(source, 0, 0), _parse(source, "file")


def parse_expression(name: str, text: str) -> Syntax:
    return _parse(_source(name, text), "expression")


def _source(name: str, text: str) -> Source:
    if len(text) > limits.TEXT_BYTES or len(text.encode(errors="replace")) > limits.TEXT_BYTES:
        raise Span(Source(name, text[:200]), 0, 0).error(limits.TOO_LONG)
    return Source(name, "\n".join(text.removeprefix("\ufeff").splitlines()))


def _parse(source: Source, start: str) -> Any:
    words = tokens.settle(_lex(source))
    if not words and start != "file":
        raise Span(source, 0, 0).error("expected a value, but the text is empty")
    parser = _lark().parse_interactive(start=start)
    index = 0
    try:
        for word in words:
            token = Token(word.kind, word.text)
            token.value = word
            parser.feed_token(token)
            index += 1
        return parser.feed_eof()
    except UnexpectedToken:
        raise syntax_hints.unexpected_word(words, index) from None


def _lex(source: Source) -> Iterator[Word]:
    try:
        for token in _lark().lex(source.text.translate(_LOWER_CASE)):
            start = token.start_pos or 0
            yield Word(token.type, token.value, Span(source, start, start + len(token)))
    except UnexpectedCharacters as error:
        start = error.pos_in_stream or 0
        raise syntax_hints.unexpected_character(Span(source, start, start + 1)) from None


@cache
def _lark() -> Lark:
    """Threads share it: a parse keeps its state to itself."""
    grammar = files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", start=["file", "expression"], transformer=_Builder())


def _number(word: Word) -> int | float:
    text, span = word.text, word.span
    if len(text) > _LONGEST_NUMBER:
        raise span.error("this number does not fit in 64 bits")
    if word.kind == "INTEGER" and text[0] == "0" and text[1:2].isdigit():
        # Likely the tail of 1,024, which `window(1,024)` would take for a second argument.
        before = span.source.text[max(span.start - 30, 0) : span.start].rstrip(" ")
        head = before[len(before.rstrip("0123456789,")) :]
        fix = f"write {head.replace(',', '')}{text}, with no comma" if head.strip(",") else "remove the zero"
        raise span.error("a number cannot start with 0", fix)
    try:
        if word.kind == "DECIMAL":
            return float(text)
        return int(text.rstrip("km")) * _SUFFIXES.get(text[-1], 1)
    except ValueError:
        raise span.error(f"'{span.brief}' is not a number", "'_' stands between two digits") from None


def _connective(operator: str) -> Any:
    def build(self: object, *operands: Syntax) -> Syntax:
        return syntax.Connective(operands[0].span.to(operands[-1].span), operator, operands)

    return build


@v_args(inline=True)
class _Builder(Transformer[Token, Any]):
    """One method for each rule of the grammar. A token's `value` is its `Word`."""

    def _collect(self, *parts: Syntax) -> tuple[Syntax, ...]:
        return parts

    file = parameters = requirements = settings = _collect
    union, intersection = _connective("|"), _connective("&")
    disjunction, conjunction = _connective("or"), _connective("and")

    def layer_count(self, keyword: Token, count: Syntax) -> Syntax:
        return syntax.LayerCount(keyword.value.span.to(count.span), count)

    def model(self, sizes: tuple[Setting, ...]) -> Syntax:
        return syntax.ModelSizes(sizes[0].span, sizes)

    def inputs(self, *names: Name) -> Syntax:
        return syntax.Inputs(names[0].span, names)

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

    def setting(self, name: Name, value: Syntax | None) -> Syntax:
        return Setting(name.span.to((value or name).span), name.text, value)

    def item(self, body: Syntax, options: tuple[Setting, ...] | None, *counts: Syntax) -> Syntax:
        last = (body, *(options or ()), *counts)[-1]
        return syntax.Item(body.span.to(last.span), body, options or (), counts)

    def group(self, opener: Token, *rest: Any) -> Syntax:
        *items, closer = rest
        span = opener.value.span.to(closer.value.span)
        if len(items) == 1 and not items[0].options and not items[0].counts:
            return replace(items[0].body, span=span)
        return syntax.Group(span, tuple(items))

    def conditional(self, then: Syntax, test: Syntax, otherwise: Syntax) -> Syntax:
        return syntax.Conditional(then.span.to(otherwise.span), then, test, otherwise)

    def unary(self, operator: Token, operand: Syntax) -> Syntax:
        span = operator.value.span.to(operand.span)
        if operator == "-" and isinstance(operand, syntax.Number) and operand.value > 0:
            return syntax.Number(span, -operand.value)  # the least integer has no positive twin
        return syntax.Unary(span, str(operator), operand)

    def relation(self, *parts: Token) -> Name:
        return Name(parts[0].value.span.to(parts[-1].value.span), " ".join(parts))

    def comparison(self, *parts: Any) -> Syntax:
        return syntax.Comparison(parts[0].span.to(parts[-1].span), parts[::2], parts[1::2])

    def sum(self, *parts: Any) -> Syntax:
        operators = tuple(map(self.name, parts[1::2]))
        return syntax.Arithmetic(parts[0].span.to(parts[-1].span), parts[::2], operators)

    product = power = sum

    def call(self, function: Name, *rest: Any) -> Syntax:
        *arguments, closer = rest
        keywords = tuple(argument for argument in arguments if isinstance(argument, Setting))
        positional = tuple(argument for argument in arguments if not isinstance(argument, Setting))
        if keywords and positional and positional[-1].span.start > keywords[0].span.start:
            raise positional[-1].span.error(
                "an argument without a name follows one with a name", "move it first"
            )
        return syntax.FunctionCall(function.span.to(closer.value.span), function, positional, keywords)

    def lookup(self, name: Name, index: Syntax, closer: Token) -> Syntax:
        return syntax.Lookup(name.span.to(closer.value.span), name, index)

    def sequence(self, opener: Token, *rest: Any) -> Syntax:
        *elements, closer = rest
        return syntax.IntegerList(opener.value.span.to(closer.value.span), tuple(elements))

    def name(self, token: Token) -> Name:
        return Name(token.value.span, str(token))

    def number(self, token: Token) -> Syntax:
        return syntax.Number(token.value.span, _number(token.value))
