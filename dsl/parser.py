"""Text to syntax: lark parses by `grammar.lark`, and `_Builder` makes a node of `syntax` for each rule."""

from __future__ import annotations

import string
from functools import cache
from typing import Any

import lark

from attnspec.dsl import hints, lexer, limits, syntax
from attnspec.dsl.syntax import Item, Name, Setting, Source, Span, Syntax, Token

_SUFFIXES = {"k": 2**10, "m": 2**20}
_LONGEST_NUMBER = 400
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # str.lower can move offsets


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
    tokens = lexer.settle(source, parser.lexer_thread.lex(parser.parser_state))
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


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    """Has a method for each rule of the grammar, which gets the rule's parts. An absent `[part]` is None."""

    def file(self, *statements: Syntax) -> tuple[Syntax, ...]:
        return statements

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

    def requirements(self, *conditions: Syntax) -> tuple[Syntax, ...]:
        return conditions

    def settings(self, *settings: Setting) -> tuple[Setting, ...]:
        return settings

    parameters = settings

    def setting(self, name: Name, value: Syntax | None) -> Setting:
        return Setting(_spanning(name, value or name), name.text, value)

    def item(self, body: Syntax, options: tuple[Setting, ...] | None, *counts: Syntax) -> Item:
        options = options or ()
        last = (body, *options, *counts)[-1]
        return Item(_spanning(body, last), body, options, counts)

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
        return syntax.Arithmetic(_spanning(parts[0], parts[-1]), parts[::2], tuple(map(str, parts[1::2])))

    product = power = sum

    def call(self, function: Name, *rest: Any) -> Syntax:
        *arguments, closer = rest
        keywords = tuple(argument for argument in arguments if isinstance(argument, Setting))
        positional = tuple(argument for argument in arguments if not isinstance(argument, Setting))
        if keywords and positional and positional[-1].span.start > keywords[0].span.start:
            raise positional[-1].span.error(
                "an argument without a name follows one with a name", "move it first"
            )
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
