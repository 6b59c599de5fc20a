"""Checks that a value is of the kind that its place needs, with the likely fix where it is not."""

from __future__ import annotations

from attnspec.compiler.ir.errors import PatternError
from attnspec.dsl import hints, values
from attnspec.dsl.source import Span
from attnspec.dsl.values import CONDITION, INPUT, INTEGER, LIST, MAMBA, MIXER, PATTERN, Kind, Value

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
    fix = _FIXES.get((expected, value.kind), "").format(value.node if value.kind is INPUT else span.brief)
    return span.error(f"expected {expected.value}, but got {value.kind.value}", fix)


def exactly(kind: Kind, value: Value, span: Span) -> Value:
    if value.kind is not kind:
        raise mismatch(kind, value, span)
    return value


def scalar(expected: Kind, value: Value, span: Span) -> Value:
    """An integer or a condition, as it is: Python takes either for the other."""
    if value.kind is not INTEGER and value.kind is not CONDITION:
        raise mismatch(expected, value, span)
    return value


def integer(value: Value, span: Span) -> Value:
    return value if value.kind is INTEGER else values.as_integer(scalar(INTEGER, value, span))


def condition(value: Value, span: Span) -> Value:
    return values.as_condition(scalar(CONDITION, value, span))


def inner_pattern(value: Value, span: Span) -> Value:
    """A pattern in any place but the outermost `|`."""
    if value.ahead:
        raise value.ahead.error(
            "'ahead' can only be a top-level '|' term of a layer",
            "move the rest inside it: 'local(8) | ahead(a & b)'",
        )
    return exactly(PATTERN, value, span)


def operand(operator: str, value: Value, span: Span) -> Value:
    """An operand of `&`, `|` or `~`, which take patterns, or of `and`, `or` or `not`, which do not."""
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
    """Refuse the arithmetic that people try on patterns: `a + b`, `5 * a`."""
    if {left.kind, right.kind} & {PATTERN, MAMBA, MIXER}:
        count = left.constant if left.kind is INTEGER else right.constant
        fixes = {
            "+": "write '|' for the pairs of either, or ';' for two layers",
            "-": "write '& ~' to leave pairs out",
            "*": f"write 'x{count}' after a layer to repeat it"
            if count
            else "write '&' for the pairs of both",
        }
        raise span.error(f"'{operator}' does not apply to patterns", fixes.get(operator, ""))
