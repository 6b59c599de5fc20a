"""Tokens to syntax, by recursive descent, with a stack for operators.

    file        statement (END statement)*
    statement   item | "layers" expression | "model" settings | "input" name ("," name)*
                | "grid" settings ["from" expression] | "let" name "=" expression
                | "def" name ["(" settings ")"] "=" expression ["requires" expression ("," expression)*]
    item        expression ["with" settings] (TIMES (number | name | group))*
    settings    name ["=" expression] ("," name ["=" expression])*
    expression  atoms, joined by the operators of `_INFIX` and `_PREFIX`
    atom        number | name | name "(" arguments ")" | name "[" expressions "]" | group
                | "(" expression "," expressions ")" | "[" expressions "]"
    group       "(" item (END item)* ")"

Integers, conditions and patterns share this grammar and the evaluator tells them apart, so a mistake such as
`local(4) + sinks(2)` parses, and gets a precise message.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from attnspec.compiler.ir.errors import PatternError
from attnspec.dsl import limits, syntax, syntax_hints
from attnspec.dsl.source import Source, Span
from attnspec.dsl.syntax import Item, Name, Setting, Syntax
from attnspec.dsl.tokens import END, GRID, TIMES, Tokens

_SUFFIXES = {"k": 2**10, "m": 2**20}
_LONGEST_NUMBER = 400

# Precedence, loosest first.
_IF, _UNION, _INTERSECTION, _COMPLEMENT, _OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER = range(
    1, 13
)
_PREFIX = {"~": _COMPLEMENT, "not": _NOT, "+": _SIGN, "-": _SIGN}
_INFIX = {
    "if": _IF,
    "else": _IF,
    "|": _UNION,
    "&": _INTERSECTION,
    "or": _OR,
    "and": _AND,
    "**": _POWER,
    **dict.fromkeys(["<", "<=", "==", "!=", ">=", ">", "in", "not"], _COMPARISON),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/", "//", "%"], _PRODUCT),
}

# Operators of one precedence that wait for their last operand: that precedence, their operands so far (none
# for a prefix), the operators, and the index of the first.
_Open = tuple[int, list[Syntax], list[str], int]
_Parsed = TypeVar("_Parsed")


def parse_file(name: str, text: str) -> tuple[Span, tuple[Syntax, ...]]:
    """Where the file starts, and its statements."""
    parser = _Parser(name, text)
    statements = parser.separated(parser.statement, END) if parser.texts[0] else ()
    parser.expect("")
    return Span(parser.source, 0, 0), statements


def parse_expression(name: str, text: str) -> Syntax:
    parser = _Parser(name, text)
    if not parser.texts[0]:
        raise Span(parser.source, 0, 0).error("expected a value, but the text is empty")
    expression = parser.expression()
    parser.expect("")
    return expression


class _Parser:
    def __init__(self, name: str, text: str) -> None:
        if len(text) > limits.TEXT_BYTES or len(text.encode(errors="replace")) > limits.TEXT_BYTES:
            raise Span(Source(name, text[:200]), 0, 0).error(limits.TOO_LONG)
        self.source = Source(name, "\n".join(text.removeprefix("\ufeff").splitlines()))
        self.tokens = Tokens(self.source)
        self.texts, self.starts = self.tokens.texts, self.tokens.starts
        self.at = 0
        self._numbers: dict[str, int | float] = {}

    def accept(self, text: str) -> bool:
        self.at += (found := self.texts[self.at] == text)
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self._unexpected()

    def separated(self, parse: Callable[[], _Parsed], separator: str = ",") -> tuple[_Parsed, ...]:
        found = [parse()]
        while self.accept(separator):
            found.append(parse())
        return tuple(found)

    def statement(self) -> Syntax:
        first = self.at
        if self.accept("let") or self.accept("def"):
            return self._definition(is_function=self.texts[first] == "def")
        if self.accept("layers"):
            count = self.expression()
            return syntax.LayerCount(self._since(first), count)
        if self.accept("model"):
            sizes = self.separated(self._setting)
            return syntax.ModelSizes(self._since(first), sizes)
        if self.accept(GRID):
            axes = self.separated(self._setting)
            start = self.expression() if self.accept("from") else None
            return syntax.GridSizes(self._since(first), axes, start)
        if self.accept("input"):
            names = self.separated(self._name)
            return syntax.Inputs(self._since(first), names)
        return self._item()

    def expression(self) -> Syntax:
        """Only brackets recurse, so a chain of operators may be of any length."""
        texts = self.texts
        stack: list[_Open] = [(0, [], [], 0)]
        while True:
            while level := _PREFIX.get(texts[self.at]):
                if level < min(stack[-1][0], _SIGN):
                    raise self._unexpected()
                stack.append((level, [], [texts[self.at]], self.at))
                self.at += 1
            node = self._atom()
            operator = texts[self.at]
            level = _INFIX.get(operator, 0)
            while stack[-1][0] > level:
                node = self._close(stack.pop(), node)
            if not level:
                return node
            open_level, operands, operators, _ = stack[-1]
            continues = open_level == level != _POWER
            if level == _IF:
                continues = continues and operators == ["if"]
                if continues != (operator == "else"):
                    raise self._unexpected()
            self.at += 1
            if operator == "not":
                self.expect("in")
                operator = "not in"
            if continues:
                operands.append(node)
                operators.append(operator)
            else:
                stack.append((level, [node], [operator], 0))

    def _close(self, waiting: _Open, last: Syntax) -> Syntax:
        level, operands, operators, first = waiting
        if not operands:
            span = Span(self.source, self.starts[first], last.span.end)
            if operators == ["-"] and isinstance(last, syntax.Number) and last.value > 0:
                return syntax.Number(span, -last.value)  # the least integer has no positive twin
            return syntax.Unary(span, operators[0], last)
        span = Span(self.source, operands[0].span.start, last.span.end)
        if level > _COMPARISON:
            return syntax.Arithmetic(span, (*operands, last), tuple(operators))
        if level == _COMPARISON:
            return syntax.Comparison(span, (*operands, last), tuple(operators))
        if level > _IF:
            return syntax.Connective(span, operators[0], (*operands, last))
        if operators == ["if"]:
            raise self._unexpected()
        return syntax.Conditional(span, operands[0], operands[1], last)

    def _atom(self) -> Syntax:
        first, text = self.at, self.texts[self.at]
        if text in self.tokens.numbers:
            return self._number()
        if text in self.tokens.names:
            name = self._reference()
            return self._applied(name, first) if self.texts[self.at] in ("(", "[") else name
        if text == "(":
            return self._group(may_be_list=True)
        self.expect("[")
        elements = self._elements()
        return syntax.IntegerList(self._since(first), elements)

    def _elements(self) -> tuple[Syntax, ...]:
        """One or more, after a square bracket."""
        if self.texts[self.at] == "]":
            raise self._unexpected()
        return self._until("]", self.expression)

    def _applied(self, name: Name, first: int) -> Syntax:
        if self.accept("["):
            indices = self._elements()
            return syntax.Lookup(self._since(first), name, indices)
        self.expect("(")
        arguments = self._until(")", self._argument)
        keywords = tuple([each for each in arguments if isinstance(each, Setting)])
        positional = tuple([each for each in arguments if not isinstance(each, Setting)])
        if keywords and positional and positional[-1].span.start > keywords[0].span.start:
            raise positional[-1].span.error(
                "an argument without a name follows one with a name", "move it first"
            )
        return syntax.FunctionCall(self._since(first), name, positional, keywords)

    def _group(self, may_be_list: bool) -> Syntax:
        first = self.at
        self.expect("(")
        body = self.expression()
        if self.accept(")"):
            body.span = self._since(first)
            return body
        if may_be_list and self.accept(","):
            elements = self._until(")", self.expression)
            return syntax.IntegerList(self._since(first), (body, *elements))
        items = [self._item(body)]
        while self.accept(END):
            items.append(self._item())
        self.expect(")")
        return syntax.Group(self._since(first), tuple(items))

    def _item(self, body: Syntax | None = None) -> Item:
        body = body or self.expression()
        options = self.separated(self._setting) if self.accept("with") else ()
        counts = []
        while self.accept(TIMES):
            if self.texts[self.at] in self.tokens.numbers:
                counts.append(self._number())
            else:
                counts.append(
                    self._group(may_be_list=False) if self.texts[self.at] == "(" else self._reference()
                )
        return Item(body.span.to(self.tokens.span(self.at - 1)), body, options, tuple(counts))

    def _definition(self, is_function: bool) -> Syntax:
        name = self._name()
        parameters = self._until(")", self._setting) if is_function and self.accept("(") else None
        self.expect("=")
        body = self.expression()
        requirements = self.separated(self.expression) if is_function and self.accept("requires") else ()
        return syntax.Definition(name.span, name.text, parameters, body, requirements)

    def _argument(self) -> Syntax:
        is_named = self.texts[self.at] in self.tokens.names and self.texts[self.at + 1] == "="
        return self._setting() if is_named else self.expression()

    def _setting(self) -> Setting:
        first, name = self.at, self._name()
        value = self.expression() if self.accept("=") else None
        return Setting(self._since(first), name.text, value)

    def _name(self) -> Name:
        text, start = self.texts[self.at], self.starts[self.at]
        if text not in self.tokens.names:
            raise self._unexpected()
        self.at += 1
        return Name(Span(self.source, start, start + len(text)), text)

    def _reference(self) -> Name:
        self.source.references.append(name := self._name())
        return name

    def _number(self) -> Syntax:
        text, start = self.texts[self.at], self.starts[self.at]
        span = Span(self.source, start, start + len(text))
        self.at += 1
        if text not in self._numbers:
            self._numbers[text] = _number_value(text, span)
        return syntax.Number(span, self._numbers[text])

    def _until(self, closer: str, parse: Callable[[], _Parsed]) -> tuple[_Parsed, ...]:
        """Any number of elements with commas between them, and perhaps one after them."""
        found = []
        while not self.accept(closer):
            found.append(parse())
            if self.texts[self.at] != closer:
                self.expect(",")
        return tuple(found)

    def _since(self, first: int) -> Span:
        return Span(self.source, self.starts[first], self.starts[self.at - 1] + len(self.texts[self.at - 1]))

    def _unexpected(self) -> PatternError:
        return syntax_hints.unexpected_token(self.tokens, self.at)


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
