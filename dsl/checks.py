"""Checks that a value is of the kind that its place needs, and that a call's arguments fit its function.

The grammar lets any expression stand anywhere, so `evaluator.py` calls these as it goes. Each error comes
with the likely fix. `values.py` defines the kinds: integer, condition, pattern and the rest.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Options
from attnspec.dsl import hints, values
from attnspec.dsl.syntax import FunctionCall, Span, Syntax, one_of
from attnspec.dsl.values import CONDITION, INPUT, INTEGER, LIST, MAMBA, MIXER, PATTERN, Kind, Value

_THOUSANDS = re.compile(r"\d{1,3}(, ?\d{3})+")  # a number such as 1,024, which parses as two arguments
# By the kind that is expected and the kind that came. `{}` is the text that was written.
_FIXES = {
    (PATTERN, CONDITION): "write 'where({})'",
    (PATTERN, INTEGER): "write a pattern, such as 'local({})'",
    (PATTERN, INPUT): "write 'same({0})', 'global_tokens({0})' or 'links({0})'",
    (PATTERN, LIST): hints.SEPARATE_LAYERS + ", inside parentheses",
    (PATTERN, MAMBA): "it is a whole layer: " + hints.SEPARATE_LAYERS,
    (PATTERN, MIXER): "it is a whole layer, or a top-level '|' term of one",
    (CONDITION, PATTERN): "patterns combine with '&', '|' and '~', outside 'where'",
    (CONDITION, INPUT): "write '{0}[i]' or '{0}[j]'",
    (INTEGER, INPUT): "write '{0}[i]' or '{0}[j]'; for a single number, '{0}[0]'",
    (INPUT, INTEGER): "declare one with 'input NAME', or an axis with 'grid NAME=SIZE'",
    (LIST, CONDITION): "write a list, such as '(0, 3)'",
}
_WORDS = {"&": "and", "|": "or", "~": "not"}
_SYMBOLS = {word: symbol for symbol, word in _WORDS.items()}


def mismatch(expected: Kind, value: Value, span: Span) -> PatternError:
    """Returns the error for a value of the wrong kind."""
    fix = _FIXES.get((expected, value.kind), "").format(value.node if value.kind is INPUT else span.brief)
    return span.error(f"expected {expected.value}, but got {value.kind.value}", fix)


def exactly(kind: Kind, value: Value, span: Span) -> Value:
    """Returns the value, which must be of that kind."""
    if value.kind is not kind:
        raise mismatch(kind, value, span)
    return value


def scalar(expected: Kind, value: Value, span: Span) -> Value:
    """Returns an integer or a condition as it is, since Python takes either for the other."""
    if value.kind not in (INTEGER, CONDITION):
        raise mismatch(expected, value, span)
    return value


def integer(value: Value, span: Span) -> Value:
    """Returns the value as an integer. A condition counts as one, as in Python."""
    return values.as_integer(scalar(INTEGER, value, span))


def condition(value: Value, span: Span) -> Value:
    """Returns the value as a condition. An integer holds unless it is 0."""
    return values.as_condition(scalar(CONDITION, value, span))


def inner_pattern(value: Value, span: Span) -> Value:
    """Returns a pattern that stands anywhere but in the outermost `|`, and so may hold no `ahead`."""
    if value.ahead:
        raise value.ahead.error(
            "'ahead' can only be a top-level '|' term of a layer",
            "move the rest inside it: 'local(8) | ahead(a & b)'",
        )
    return exactly(PATTERN, value, span)


def operand(operator: str, value: Value, span: Span) -> Value:
    """Returns an operand: a pattern for `&`, `|` and `~`, and a condition for `and`, `or` and `not`."""
    if operator in _SYMBOLS:
        if value.kind is PATTERN:
            raise span.error(f"'{operator}' takes conditions, not patterns", f"write '{_SYMBOLS[operator]}'")
        return scalar(CONDITION, value, span)
    if value.kind is CONDITION:
        fix = f"write '{_WORDS[operator]}' in a condition, or make a pattern: 'where({span.brief})'"
        raise span.error(f"'{operator}' takes patterns, not conditions", fix)
    if value.kind is INTEGER:
        raise span.error(f"'{operator}' takes patterns, not integers", "there are no bitwise operators")
    return exactly(PATTERN, value, span) if operator == "|" else inner_pattern(value, span)


def check_arithmetic(operator: str, left: Value, right: Value, span: Span) -> None:
    """Refuses the arithmetic that people try on patterns: `a + b`, `5 * a`."""
    if {left.kind, right.kind} & {PATTERN, MAMBA, MIXER}:
        fixes = {
            "+": "write '|' for the pairs of either, or ';' for two layers",
            "-": "write '& ~' to leave pairs out",
            "*": "write '&' for the pairs of both",
        }
        count = left.constant if left.kind is INTEGER else right.constant
        if count:
            fixes["*"] = f"write 'x{count}' after a layer to repeat it"
        raise span.error(f"'{operator}' does not apply to patterns", fixes.get(operator, ""))


def constant(value: Value, span: Span, what: str, least: int | None = None) -> int:
    """Returns a value that must be an integer known before any call. Errors call it `what`."""
    value = integer(value, span)
    value.raise_fault()
    value.require_integers()
    if value.constant is None:
        raise span.error(f"{what} must be a constant", "it cannot use i, j, h, n or an input")
    if least is not None and value.constant < least:
        raise span.error(f"{what} must be at least {least}, but is {value.constant}")
    return value.constant


def match_arguments(
    call: FunctionCall, required: Sequence[str], optional: Collection[str]
) -> dict[str, Syntax]:
    """Returns the argument of each parameter that has one. An optional parameter is passed by name only."""
    name = call.function.text
    if len(call.arguments) > len(required):
        raise _too_many(call, required, optional)
    arguments = dict(zip(required, call.arguments, strict=False))
    known = dict.fromkeys([*required, *optional])
    for keyword in call.keywords:
        if keyword.key not in known:
            fix = one_of(keyword.key, known) if known else "it takes no arguments"
            if name == "where":
                fix = "write '==' to compare"
            elif keyword.key in vars(Options()):
                fix = f"an option follows the pattern: '{name}(...) with {keyword.key}'"
            raise keyword.span.error(f"'{name}' has no parameter '{keyword.key}'", fix)
        if keyword.key in arguments:
            raise keyword.span.error(f"'{keyword.key}' is given twice", "remove one")
        assert keyword.value is not None  # the grammar's `name = expression`
        arguments[keyword.key] = keyword.value
    if missing := [parameter for parameter in required if parameter not in arguments]:
        message = f"'{name}' is missing its argument '{missing[0]}'"
        raise call.span.error(message, f"write '{name}({', '.join(required)})'")
    return arguments


def _too_many(call: FunctionCall, required: Sequence[str], optional: Collection[str]) -> PatternError:
    """Returns the error for too many arguments by position, with a guess at what was meant."""
    name = call.function.text
    extra = call.arguments[len(required)]
    written = call.arguments[max(len(required) - 1, 0)].span.to(call.arguments[-1].span)
    fix = f"write '{name}({', '.join(required)})'"
    if _THOUSANDS.fullmatch(written.text):
        fix = f"did you mean {re.sub('[, ]', '', written.brief)}? A number takes no commas"
    elif name == "where":
        fix = "join conditions with 'and' or 'or'; to choose a number, write 'a if condition else b'"
    elif optional:
        fix = f"a parameter with a default is passed by name: '{next(iter(optional))}={extra.span.brief}'"
        if len(required) == 1 and name in ("local", "nearest", "chunked"):
            fix = _window_fix(call) if _is_like_a_shape(call) else f"{fix}; {_window_fix(call)}"
    takes = f"{len(required)} argument{'' if len(required) == 1 else 's'}"
    return written.error(f"'{name}' takes {takes} by position, but got {len(call.arguments)}", fix)


def _is_like_a_shape(call: FunctionCall) -> bool:
    """Returns whether the arguments look like the sides of a window, as in `local(7, 7)`."""
    return len(call.arguments) > 2 or call.arguments[0].span.text == call.arguments[1].span.text


def _window_fix(call: FunctionCall) -> str:
    sizes = [argument.span.brief for argument in call.arguments[-3:]]
    windows = zip("tyx"[-len(sizes) :], sizes, strict=True)
    terms = " & ".join(f"along({axis}, {call.function.text}({size}))" for axis, size in windows)
    return f"on a 'grid', write '{terms}'"


def not_callable(call: FunctionCall, hides: bool) -> PatternError:
    """Returns the error for a call of what is no function. `hides` is whether the name is the file's own."""
    name = call.function.text
    fix = "remove the parentheses"
    if hides:
        fix += f", or rename the file's own '{name}', which hides any built-in one"
    elif name in ("global", "full") and call.arguments:
        count = call.arguments[0].span.brief
        fix = f"did you mean 'global_tokens({count})', or '{name} x{count}'?"
    return call.span.error(f"'{name}' takes no arguments", fix)
