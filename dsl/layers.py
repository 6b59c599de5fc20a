"""Statements to a layout: repeats and cycling, then each layer's pattern and options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from typing import Any

from attnspec.compiler import ir
from attnspec.compiler.ir import PatternError, printer
from attnspec.compiler.ir.rewriting import split_links
from attnspec.compiler.layout import Layer, Layout, Mixer, Model, Options
from attnspec.dsl import checks, grids, limits, primitives, settings, syntax
from attnspec.dsl.evaluator import Evaluator
from attnspec.dsl.names import Names, length_in_causal_file, own_names
from attnspec.dsl.syntax import Item, Setting, Span, Syntax
from attnspec.dsl.values import MAMBA, MIXER, PATTERN, Value

_DEEPEST_PRINTED_LIST = limits.LAYERS.bit_length()  # each level at least doubles the layers
_LONGEST_PRINTED_SETTINGS = 580

# A pattern (None without attention), shared with every equal one; a mixer; and the length of their text.
_Pattern = tuple[ir.Condition | None, Mixer | None, int]


@dataclass(frozen=True, eq=False)
class _Listed:
    """A layer as it is listed, with the options of the lists around it."""

    body: Syntax
    options: tuple[Setting, ...]


def build_layout(
    start: Span,
    statements: Sequence[Syntax],
    overrides: Mapping[str, Syntax],
    count: int | None,
    without_attention: Collection[int] = (),
) -> Layout:
    """`overrides` replace the bodies of lets, and `count` the `layers` statement. See also `cycled`."""
    items = [statement for statement in statements if isinstance(statement, Item)]
    first = items[0] if items and items[0].span == items[0].body.span else None
    cross = first is not None and _is_word(first.body, "cross") and "cross" not in own_names(statements)
    causal = not (cross or (first is not None and _is_word(first.body, "bidirectional")))
    items = items if causal else items[1:]

    names = Names(statements, overrides, causal)
    for statement in statements:
        if not isinstance(statement, syntax.Definition) and (causal or statement is not first):
            names.used_by(statement)
    evaluator = Evaluator(names)
    sizes = [size for each in statements if isinstance(each, syntax.ModelSizes) for size in each.sizes]
    settings.check_keys(sizes, Model)
    reader = _LayerReader(names, evaluator, sizes)

    listed = _unroll(items, (), evaluator, names)
    if not listed:
        raise start.error("the file has no layers", "add one, such as 'local(1024)'")
    count = count or _stated_count(statements, evaluator) or len(listed)
    if count < len(listed):
        message = f"the file lists {len(listed)} layers, which is more than 'layers {count}'"
        raise items[0].span.to(items[-1].span).error(message, "list one period: 'layers' cycles it")

    check_room(len(listed), count, without_attention)

    declared, period = tuple(names.inputs), cycle(listed)
    entries = [None if number in without_attention else next(period) for number in range(count)]
    layers = []
    for number, entry in enumerate(entries):
        pattern, mixer, options, model = reader.read(entry, number) if entry else reader.blank()
        layers.append(Layer(number, pattern, causal, options, declared, model, evaluator.grid, cross, mixer))
    layout = Layout(tuple(layers))
    if count > 1:  # a single layer may be the text of one from a longer file
        _check_kv_owners(layout, entries)
    reader.check_printable(layout, start)
    return layout


def check_room(listed: int, count: int, without_attention: Collection[int]) -> None:
    if listed > (room := count - len(without_attention)):
        raise PatternError(
            f"the pattern lists {listed} attention layers, but only {room} of the model's {count} layers "
            "have attention: list one period of those"
        )


def _check_kv_owners(layout: Layout, entries: Sequence[_Listed | None]) -> None:
    for layer, entry in zip(layout, entries, strict=True):
        if entry is None:
            continue
        try:
            layout.kv_owner(layer)
        except ValueError as error:
            raise entry.body.span.error(str(error)) from None


def _check_tops(layer: Layer, span: Span) -> None:
    if misplaced := Layer(0, split_links(layer.predicate).fixed).tops:
        raise span.error(
            f"'{misplaced[0].table}' can only be a top-level '|' term, alone or under '&' with ranges",
            "such as 'local(512) | top(2, block=64) & ~sinks(64)'",
        )


def _is_word(node: Syntax, word: str) -> bool:
    return isinstance(node, syntax.Name) and node.text == word


def _has_no_attention(body: Syntax, names: Names) -> bool:
    word = body.function if isinstance(body, syntax.FunctionCall) else body
    return _is_word(body, "mamba") or (_is_word(word, "mixer") and "mixer" not in names.own)


def _unroll(
    items: Sequence[Item], outer: tuple[Setting, ...], evaluator: Evaluator, names: Names
) -> list[_Listed]:
    listed: list[_Listed] = []
    for item in items:
        if _is_word(item.body, "bidirectional"):
            raise item.span.error(
                "'bidirectional' stands alone, once, before the first layer", "move it there"
            )
        options = item.options + outer
        settings.check_keys(options, Options, Model)
        if isinstance(item.body, syntax.Group):
            unit = _unroll(item.body.items, options, evaluator, names)
        else:
            unit = [_Listed(item.body, options)]
        scoring = [each for each in item.options if each.key not in settings.SIZES]
        if scoring and all(_has_no_attention(entry.body, names) for entry in unit):
            kind = "mamba" if _is_word(unit[0].body, "mamba") else "mixer"
            raise scoring[0].span.error(f"a {kind} layer has no attention, so it takes no options")
        repeats = 1
        for count in item.counts:
            if isinstance(item.body, syntax.Number):
                fix = f"write 'LAYER x{item.body.span.brief}'"
                raise item.span.error("the count comes after the layer", fix)
            repeats *= evaluator.constant(count, "a repeat count", least=1)
            if repeats > limits.LAYERS:
                break
        if len(listed) + len(unit) * repeats > limits.LAYERS:
            raise item.span.error(limits.TOO_MANY_LAYERS)
        listed += unit * repeats
    return listed


def _stated_count(statements: Sequence[Syntax], evaluator: Evaluator) -> int | None:
    given = [statement for statement in statements if isinstance(statement, syntax.LayerCount)]
    if not given:
        return None
    if len(given) > 1:
        raise given[1].span.error("'layers' is given twice", "remove one")
    count = evaluator.constant(given[0].count, "the number of layers", least=1)
    if count > limits.LAYERS:
        raise given[0].span.error(limits.TOO_MANY_LAYERS)
    return count


def _nesting(text: str) -> int:
    return max(accumulate((char in "([") - (char in ")]") for char in text))


class _LayerReader:
    """Evaluates listed layers: once each, or once for each number where they use `layer`."""

    def __init__(self, names: Names, evaluator: Evaluator, sizes: Sequence[Setting]) -> None:
        self._names = names
        self._evaluator = evaluator
        self._model_settings = sizes
        self._model_sizes = {each.key: self._size(each, None) for each in sizes}
        self._settled: dict[Syntax, Any] = {}
        self._per_layer: set[Syntax] = set()
        self._by_source: dict[str, _Pattern] = {}
        self._by_text: dict[str, ir.Condition] = {}
        self._scores: dict[str, ir.Expr] = {}
        self._uses = primitives.Uses()
        self._distinct_length = self._total_length = self._deepest = 0

    def read(self, entry: _Listed, number: int) -> tuple[ir.Condition | None, Mixer | None, Options, Model]:
        pattern, mixer, length = self._once(entry.body, number, self._pattern)
        self._total_length += length + _LONGEST_PRINTED_SETTINGS
        sizes = dict(self._model_sizes)
        options: dict[str, Any] = {}
        for each in entry.options:
            if each.key in settings.SIZES:
                sizes[each.key] = self._once(each, number, self._size)
            elif pattern is not None and each.key == "score":
                options[each.key], length = self._once(each, number, self._score)
                self._total_length += length
            elif pattern is not None:
                options[each.key] = self._once(each, number, self._option)
        model = settings.checked_model(sizes, (*self._model_settings, *entry.options))
        return pattern, mixer, Options(**options), model

    def blank(self) -> tuple[None, Mixer, Options, Model]:
        """A layer that the file does not list."""
        return None, Mixer(), Options(), Model(**self._model_sizes)

    def check_printable(self, layout: Layout, start: Span) -> None:
        """A layout travels as its text, so that text has to be within the limits too."""
        header = sum(len(f"input {name}\n") for name in layout.inputs) + len(str(layout.grid)) + 400
        may_be_long = header + self._total_length > limits.TEXT_BYTES
        if may_be_long or self._deepest + _DEEPEST_PRINTED_LIST >= limits.NESTING:
            text = str(layout)
            if len(text) > limits.TEXT_BYTES:
                raise start.error(f"once names expand, {limits.TOO_LONG}")
            if _nesting(text) > limits.NESTING:
                raise start.error(f"once names expand, {limits.TOO_NESTED}")

    def _once(self, node: Any, number: int, read: Callable[[Any, int | None], Any]) -> Any:
        """`read(node, None)`, kept for later layers, unless the node uses `layer`."""
        if node not in self._settled and node not in self._per_layer:
            if self._names.per_layer.isdisjoint(self._names.used_by(node)):
                self._settled[node] = read(node, None)
            else:
                self._per_layer.add(node)
        return self._settled[node] if node in self._settled else read(node, number)

    def _size(self, setting: Setting, number: int | None) -> int:
        return settings.read_size(setting, self._evaluator, number)

    def _option(self, setting: Setting, number: int | None) -> float | bool:
        return settings.read_option(setting, self._evaluator, number)

    def _score(self, setting: Setting, number: int | None) -> tuple[ir.Expr, int]:
        """Shared with every equal one, and with the length of its text."""
        assert setting.value is not None
        value = self._evaluator.score(setting.value, number)
        self._evaluator.charge(value.size)
        text = printer.expression_text(value.node)
        if text not in self._scores:
            self._scores[text] = value.node
            self._check(value, text, setting.value.span)
        return self._scores[text], len(text)

    def _pattern(self, body: Syntax, number: int | None) -> _Pattern:
        if number is not None:
            return self._evaluate(body, number)
        if body.span.text not in self._by_source:
            self._by_source[body.span.text] = self._evaluate(body, None)
        return self._by_source[body.span.text]

    def _evaluate(self, body: Syntax, number: int | None) -> _Pattern:
        value = self._evaluator.evaluate(body, number)
        if value.kind is MAMBA:
            return None, None, len("mamba")
        mixer = value.node if value.kind is MIXER else None
        if mixer and not value.parts:
            return None, mixer, len(str(mixer))
        value = value.parts[0] if mixer else value
        checks.exactly(PATTERN, value, body.span)
        if number is not None or not self._names.definitions.keys().isdisjoint(self._names.used_by(body)):
            self._evaluator.charge(value.size)
        text = printer.pattern_text(value.node)
        if text not in self._by_text:
            self._by_text[text] = value.node
            self._check(value, text, body.span)
            if "top(" in text:
                _check_tops(Layer(0, value.node, self._names.causal), body.span)
        return self._by_text[text], mixer, len(text) + len(f" | {mixer}" if mixer else "")

    def _check(self, value: Value, text: str, span: Span) -> None:
        """A pattern or a score that the file has not had before."""
        if not self._names.causal:
            grids.check_window_is_whole(value.node, span)
        elif ir.LENGTH in ir.walk(value.node):
            raise length_in_causal_file(span, "put 'n' and 'nearest' inside 'along'")
        if self._names.inputs:
            self._uses.add(value.node, span)
        self._deepest = max(self._deepest, value.depth)
        self._distinct_length += len(text)
        if self._distinct_length > limits.TEXT_BYTES:
            raise span.error(f"once names expand, {limits.TOO_LONG}")
