"""Matching a call's arguments to parameters."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from attnspec.compiler.ir.errors import PatternError
from attnspec.compiler.layout import Options
from attnspec.dsl.source import one_of
from attnspec.dsl.syntax import FunctionCall, Syntax

_THOUSANDS = re.compile(r"\d{1,3}(, ?\d{3})+")


def match_arguments(
    call: FunctionCall, required: Sequence[str], optional: Collection[str]
) -> dict[str, Syntax]:
    """The argument of each parameter that has one. An optional parameter is passed by name only."""
    name = call.function.text
    if len(call.arguments) > len(required):
        raise _too_many(call, required, optional)
    arguments = dict(zip(required, call.arguments, strict=False))
    if len(arguments) == len(required) and not call.keywords:
        return arguments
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
    name, extra = call.function.text, call.arguments[len(required)]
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
    return len(call.arguments) > 2 or call.arguments[0].span.text == call.arguments[1].span.text


def _window_fix(call: FunctionCall) -> str:
    sizes = [argument.span.brief for argument in call.arguments[-3:]]
    windows = zip("tyx"[-len(sizes) :], sizes, strict=True)
    terms = " & ".join(f"along({axis}, {call.function.text}({size}))" for axis, size in windows)
    return f"on a 'grid', write '{terms}'"


def not_callable(call: FunctionCall, hides: bool) -> PatternError:
    """`hides` is whether the name is the file's own."""
    name = call.function.text
    fix = "remove the parentheses"
    if hides:
        fix += f", or rename the file's own '{name}', which hides any built-in one"
    elif name in ("global", "full") and call.arguments:
        count = call.arguments[0].span.brief
        fix = f"did you mean 'global_tokens({count})', or '{name} x{count}'?"
    return call.span.error(f"'{name}' takes no arguments", fix)
