"""`mixer`: what stands in a layer in the place of attention, or beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields

from attnspec.compiler import ir
from attnspec.compiler.layout import Mixer
from attnspec.dsl import kinds, values
from attnspec.dsl.source import Span
from attnspec.dsl.values import MIXER, Value

PARAMETERS = tuple(field.name for field in fields(Mixer))


def mixer(**arguments: tuple[Value, Span]) -> Value:
    sizes = {}
    for key, (argument, place) in arguments.items():
        value, least = kinds.integer(argument, place), int(key == "span")
        value.raise_fault()
        value.require_integers()
        if value.constant is None:
            raise place.error(f"'{key}' must be a constant", "it cannot use i, j, h, n or an input")
        if value.constant < least:
            raise place.error(f"'{key}' must be at least {least}, but is {value.constant}")
        sizes[key] = value.constant
    return Value(MIXER, Mixer(**sizes))


def beside(terms: Sequence[Value], mixers: Sequence[Value], span: Span) -> Value:
    """`PATTERN | mixer`. The pattern is the value's only part."""
    if len(mixers) > 1:
        raise span.error("a layer has at most one mixer", "add up their states in one")
    pattern = terms[0] if len(terms) == 1 else values.as_pattern(values.connect(ir.Or, terms))
    pattern.raise_fault()
    return Value(MIXER, mixers[0].node, pattern.size, pattern.depth, parts=(pattern,))
