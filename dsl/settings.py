"""Reads and checks the `KEY=VALUE` lists of `model` and `with`, for `layers.py`.

A key is a **size**, a field of `Model` such as `heads`, or an **option**, a field of `Options` such as
`softcap`. `model` takes sizes, and `with` takes both. An option without a value, such as `alibi`, is a flag.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields

from attnspec.compiler import ir
from attnspec.compiler.layout import Model, Options
from attnspec.dsl import hints, limits, syntax
from attnspec.dsl.evaluator import Evaluator
from attnspec.dsl.names import builtins
from attnspec.dsl.syntax import Setting, Span, Syntax, one_of
from attnspec.dsl.values import REAL_OPERATIONS

SIZES = tuple(field.name for field in fields(Model))


def check_keys(settings: Sequence[Setting], *records: type[Model] | type[Options]) -> None:
    """Raises unless each key is a field of the records, comes once, and has a value unless it is a flag."""
    what = "option" if Options in records else "model size"
    is_flag = {field.name: field.default is False for record in records for field in fields(record)}
    seen = set()
    for setting in settings:
        key = setting.key
        if key not in is_flag:
            is_layer = key in builtins() or key in ("mamba", "mixer")
            fix = hints.SEPARATE_LAYERS if is_layer and key != "sinks" else one_of(key, is_flag)
            raise setting.span.error(f"unknown {what} '{key}'", fix)
        if key in seen:
            raise setting.span.error(f"{what} '{key}' is given twice", "remove one")
        if is_flag[key] and setting.value:
            raise setting.span.error(f"'{key}' takes no value", f"write '{key}' alone, or leave it out")
        if not is_flag[key] and not setting.value:
            raise setting.span.error(f"'{key}' needs a value", f"write '{key}=...'")
        seen.add(key)


def checked_model(sizes: Mapping[str, int], settings: Sequence[Setting]) -> Model:
    """Returns a layer's sizes, if they fit together. Errors point at the last of `settings` that set one."""

    def span(*keys: str) -> Span:
        return next(setting.span for setting in reversed(settings) if setting.key in keys)

    model = Model(**sizes)
    if model.heads and model.heads > limits.HEADS:
        raise span("heads").error(f"more heads than the limit of {limits.HEADS:,}")
    if model.heads and model.kv_heads and model.heads % model.kv_heads:
        raise span("kv_heads").error(
            f"kv_heads must divide heads, but {model.kv_heads} does not divide {model.heads}"
        )
    return model


def read_size(setting: Setting, evaluator: Evaluator, layer: int | None) -> int:
    """Returns a size's value in that layer."""
    assert setting.value is not None
    return evaluator.constant(setting.value, setting.key, layer, least=0 if setting.key == "kv_from" else 1)


def read_option(setting: Setting, evaluator: Evaluator, layer: int | None) -> float | bool:
    """Returns an option's value in that layer: a finite number, or True for a flag. It reads no `score`."""
    value = _real(setting.value, evaluator, layer) if setting.value else True
    if not math.isfinite(value):
        raise setting.span.error(f"{setting.key} must be a finite number")
    if setting.key == "softcap" and value <= 0:
        raise setting.span.error(f"softcap must be above 0, but is {value:g}", "for no cap, leave it out")
    return value


def _real(node: Syntax, evaluator: Evaluator, layer: int | None, depth: int = 0) -> float:
    """Returns an option's value, where decimals and `/` are allowed too: `144 ** -0.5`."""
    if depth > limits.NESTING:
        raise node.span.error(limits.TOO_NESTED)
    if layer is not None:
        evaluator.charge(1)
    if isinstance(node, syntax.Number) and isinstance(node.value, float):
        return node.value
    if isinstance(node, syntax.Unary) and node.operator in ("+", "-"):
        value = _real(node.operand, evaluator, layer, depth + 1)
        return value if node.operator == "+" else -value
    if not isinstance(node, syntax.Arithmetic):
        number = evaluator.evaluate(node, layer).node
        if isinstance(number, ir.Decimal):
            return number.value
        return float(evaluator.constant(node, "an option", layer))
    value = _real(node.operands[0], evaluator, layer, depth + 1)
    for symbol, operand in zip(node.operators, node.operands[1:], strict=True):
        right = _real(operand, evaluator, layer, depth + 1)
        try:
            value = REAL_OPERATIONS[symbol](value, right)
        except (ZeroDivisionError, OverflowError, ValueError):
            raise node.span.error(f"{value:g} {symbol} {right:g} is not a finite number") from None
    return value
