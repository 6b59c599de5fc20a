"""Builds a `Layout` from a file's statements.

First lists and repeats are unrolled into the layers that the file **lists**, and those are cycled up to the
count that `layers` asks for. Then `evaluator.py` gives each its pattern and its settings. Layers that read
alike share one tree, which is evaluated once.

A **setting** is a `KEY=VALUE`. It is a **size**, a field of `Model` such as `heads`, or an **option**, a
field of `Options` such as `softcap`. `model` takes sizes, and `with` takes both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import accumulate, cycle
from typing import Any

from attnspec.compiler import ir, printer
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout, Mixer, Model, Options
from attnspec.compiler.rewriting import split_links
from attnspec.dsl import checks, grids, hints, limits, syntax
from attnspec.dsl.evaluator import Evaluator
from attnspec.dsl.names import Names, builtins, length_in_causal_file
from attnspec.dsl.syntax import Item, Setting, Span, Syntax, one_of
from attnspec.dsl.values import MAMBA, MIXER, PATTERN, REAL_OPERATIONS, Value

_SIZES = tuple(vars(Model()))
_DEEPEST_PRINTED_LIST = limits.LAYERS.bit_length()  # each level at least doubles the layers
_LONGEST_PRINTED_LINE = 1000  # characters, leaving aside a pattern and a score
_HEADER_LINES = 4  # `bidirectional`, `model`, `grid` and `layers`

_Body = tuple[ir.Condition | None, Mixer | None]  # what a layer's statement says before its `with`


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
    """Returns the layout of a file's statements. Errors about the whole file point at `start`.

    `overrides` replace the bodies of `let`s, and `count` the `layers` statement. The layers numbered in
    `without_attention` become `mixer`, and the listed ones are cycled over the rest.
    """
    items = [statement for statement in statements if isinstance(statement, Item)]
    # `bidirectional` and `cross` parse as a first layer that is one word, with no options or repeats.
    first = items[0] if items and items[0].span == items[0].body.span else None
    opening = first.body.text if first and isinstance(first.body, syntax.Name) else ""
    names = Names(statements, overrides, opening)
    items = items if names.causal else items[1:]
    for statement in statements:
        if not isinstance(statement, syntax.Definition) and (names.causal or statement is not first):
            names.used_by(statement)  # raises for an unknown name
    evaluator = Evaluator(names)
    models = (statement for statement in statements if isinstance(statement, syntax.ModelSizes))
    reader = _LayerReader(names, evaluator, [size for model in models for size in model.sizes])

    listed = _unroll(items, (), evaluator, names)
    if not listed:
        raise start.error("the file has no layers", "add one, such as 'local(1024)'")
    is_asked_for = bool(count)  # by a model or an argument, and not by the file
    count = count or _stated_count(statements, evaluator) or len(listed)
    if count < len(listed):
        limit = f"the {count} that it is used for" if is_asked_for else f"'layers {count}'"
        message = f"the file lists {len(listed)} layers, which is more than {limit}"
        raise items[0].span.to(items[-1].span).error(message, "list one period, which is cycled")

    check_room(len(listed), count, without_attention)

    period = cycle(listed)
    entries = [None if number in without_attention else next(period) for number in range(count)]
    layout = Layout(tuple(reader.read(entry, number) for number, entry in enumerate(entries)))
    if count > 1:  # a single layer may be the text of one from a longer file
        _check_kv_owners(layout, entries)
    reader.check_printable(layout, start)
    return layout


def check_room(listed: int, count: int, without_attention: Collection[int]) -> None:
    """Raises PatternError if more layers are listed than the model has with attention."""
    room = count - len(without_attention)
    if listed > room:
        raise PatternError(
            f"the pattern lists {listed} attention layers, but only {room} of the model's {count} layers "
            "have attention: list one period of those"
        )


def _check_kv_owners(layout: Layout, entries: Sequence[_Listed | None]) -> None:
    """Raises at the first layer whose `kv_from` names no layer with keys of its own."""
    for layer, entry in zip(layout, entries, strict=True):
        if entry is None:
            continue
        try:
            layout.kv_owner(layer)
        except ValueError as error:
            raise entry.body.span.error(str(error)) from None


def _check_tops(layer: Layer, span: Span) -> None:
    """Raises if a `top` stands where kernels cannot follow it. Its choices can never be planned."""
    if misplaced := Layer(0, split_links(layer.predicate).fixed).tops:
        raise span.error(
            f"'{misplaced[0].table}' can only be a top-level '|' term, alone or under '&' with ranges",
            "such as 'local(512) | top(2, block=64) & ~sinks(64)'",
        )


def _is_word(node: Syntax, word: str) -> bool:
    return isinstance(node, syntax.Name) and node.text == word


def _has_no_attention(body: Syntax, names: Names) -> bool:
    """Returns whether a layer is written as just `mamba`, `mixer` or `mixer(…)`."""
    word = body.function if isinstance(body, syntax.FunctionCall) else body
    return _is_word(body, "mamba") or (_is_word(word, "mixer") and "mixer" not in names.own)


def _unroll(
    items: Sequence[Item], outer: tuple[Setting, ...], evaluator: Evaluator, names: Names
) -> list[_Listed]:
    """Returns the layers that the items list, with repeats written out. `outer` options go to all of them."""
    listed: list[_Listed] = []
    for item in items:
        if _is_word(item.body, "bidirectional"):
            message = "'bidirectional' stands alone, once, before the first layer"
            raise item.span.error(message, "move it there")
        options = item.options + outer
        _check_keys(options, Options, Model)
        if isinstance(item.body, syntax.LayerList):
            unit = _unroll(item.body.items, options, evaluator, names)
        else:
            unit = [_Listed(item.body, options)]
        scoring = [option for option in item.options if option.key not in _SIZES]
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
    """Returns the number in the `layers` statement, if there is one."""
    stated = [statement for statement in statements if isinstance(statement, syntax.LayerCount)]
    if not stated:
        return None
    if len(stated) > 1:
        raise stated[1].span.error("'layers' is given twice", "remove one")
    count = evaluator.constant(stated[0].count, "the number of layers", least=1)
    if count > limits.LAYERS:
        raise stated[0].span.error(limits.TOO_MANY_LAYERS)
    return count


class _LayerReader:
    """Evaluates listed layers: once each, or once for each number where they use `layer`."""

    def __init__(self, names: Names, evaluator: Evaluator, sizes: Sequence[Setting]) -> None:
        """`sizes` are the settings of the `model` statement."""
        _check_keys(sizes, Model)
        self._names = names
        self._evaluator = evaluator
        self._model_settings = sizes
        model = Model(**{size.key: self._setting(size, None) for size in sizes})
        # A layer without attention, with all that the file's layers have in common.
        self._blank = Layer(
            number=0,
            pattern=None,
            causal=names.causal,
            inputs=tuple(names.inputs),
            model=model,
            grid=evaluator.grid,
            cross=names.cross,
            mixer=Mixer(),
        )
        self._uses_layer = cache(lambda node: not names.per_layer.isdisjoint(names.used_by(node)))
        self._settled: dict[Syntax, Any] = {}  # the values of nodes that do not use `layer`
        self._by_source: dict[str, _Body] = {}  # by the text as it was written
        self._by_text: dict[str, Any] = {}  # patterns and scores, by the text as it prints
        self._text_length = 0  # of all those
        self._deepest = 0  # of their trees
        self._first_reads: dict[str, ir.Node] = {}  # of each input

    def read(self, entry: _Listed | None, number: int) -> Layer:
        """Returns the layer of that number. One that the file does not list is a `mixer`."""
        if entry is None:
            return replace(self._blank, number=number)
        pattern, mixer = self._once(entry.body, number, self._body)
        sizes = {}
        options = {}
        for setting in entry.options:
            if setting.key in _SIZES:
                sizes[setting.key] = self._once(setting, number, self._setting)
            elif pattern is not None:
                options[setting.key] = self._once(setting, number, self._setting)
        model = replace(self._blank.model, **sizes) if sizes else self._blank.model
        _check_heads(model, (*self._model_settings, *entry.options))
        return replace(
            self._blank, number=number, pattern=pattern, options=Options(**options), model=model, mixer=mixer
        )

    def check_printable(self, layout: Layout, start: Span) -> None:
        """Raises if the layout's own text would be past a limit, since a layout travels as that text."""
        lines = _HEADER_LINES + len(layout.inputs) + len(layout)
        longest_line = _LONGEST_PRINTED_LINE + 2 * max(map(len, self._by_text), default=0)
        is_shallow = self._deepest + _DEEPEST_PRINTED_LIST < limits.NESTING
        if is_shallow and lines * longest_line <= limits.TEXT_BYTES:
            return  # printing is slow, and would find nothing
        text = str(layout)
        if len(text) > limits.TEXT_BYTES:
            raise start.error(f"once names expand, {limits.TOO_LONG}")
        if max(accumulate((char in "([") - (char in ")]") for char in text)) > limits.NESTING:
            raise start.error(f"once names expand, {limits.TOO_NESTED}")

    def _once(self, node: Any, number: int, read: Callable[[Any, int | None], Any]) -> Any:
        """Returns `read(node, number)` if the node uses `layer`. Else it is `read(node, None)`, done once."""
        if self._uses_layer(node):
            return read(node, number)
        if node not in self._settled:
            self._settled[node] = read(node, None)
        return self._settled[node]

    def _body(self, body: Syntax, number: int | None) -> _Body:
        """Returns `_evaluate`, done once for all the bodies that are written alike and do not use `layer`."""
        if number is not None:
            return self._evaluate(body, number)
        if body.span.text not in self._by_source:
            self._by_source[body.span.text] = self._evaluate(body, None)
        return self._by_source[body.span.text]

    def _evaluate(self, body: Syntax, number: int | None) -> _Body:
        """Evaluates and checks a layer's body. `number` is None unless the body uses `layer`."""
        value = self._evaluator.evaluate(body, number)
        mixer = value.node if value.kind is MIXER else None
        if value.kind is MAMBA or (mixer and not value.parts):
            return None, mixer
        value = checks.exactly(PATTERN, value.parts[0] if mixer else value, body.span)
        # Printing counts as work, unless the text is no longer than what was written.
        if number is not None or not self._names.definitions.keys().isdisjoint(self._names.used_by(body)):
            self._evaluator.charge(value.size)
        return self._shared(value, printer.pattern_text(value.node), body.span), mixer

    def _setting(self, setting: Setting, number: int | None) -> Any:
        """Returns a setting's value: True for a flag, an integer for a size, a score, or a finite number."""
        key, node = setting.key, setting.value
        if node is None:
            return True
        if key in _SIZES:
            return self._evaluator.constant(node, key, number, least=0 if key == "kv_from" else 1)
        if key in ("key_bits", "value_bits"):
            bits = self._evaluator.constant(node, key, number)
            if bits not in (8, 4):
                raise setting.span.error(
                    f"{key} must be 8 or 4, but is {bits}", "to round nothing, leave it out"
                )
            return bits
        if key == "score":
            score = self._evaluator.score(node, number)
            self._evaluator.charge(score.size)
            return self._shared(score, printer.expression_text(score.node), node.span)
        value = _real(node, self._evaluator, number)
        if not math.isfinite(value):
            raise setting.span.error(f"{key} must be a finite number")
        if key == "softcap" and value <= 0:
            raise setting.span.error(f"softcap must be above 0, but is {value:g}", "for no cap, leave it out")
        return value

    def _shared(self, value: Value, text: str, span: Span) -> Any:
        """Returns the file's one copy of the pattern or score that prints as `text`. A new one is checked."""
        if text in self._by_text:
            return self._by_text[text]
        tree = self._by_text[text] = value.node
        self._deepest = max(self._deepest, value.depth)
        if not self._names.causal:
            grids.check_window_is_whole(tree, span)
        elif ir.LENGTH in ir.walk(tree):
            raise length_in_causal_file(span, "put 'n' and 'nearest' inside 'along'")
        if self._names.inputs:
            self._check_reads(tree, span)
        self._text_length += len(text)
        if self._text_length > limits.TEXT_BYTES:
            raise span.error(f"once names expand, {limits.TOO_LONG}")
        if ir.contains(tree, ir.Top):
            _check_tops(Layer(0, tree, self._names.causal), span)
        return tree

    def _check_reads(self, tree: ir.Node, span: Span) -> None:
        """Checks that each input is a table of links, or else has one number of axes, throughout the file."""
        for node in ir.walk(tree):
            if not isinstance(node, ir.Links | ir.Lookup | ir.Element):
                continue
            name = node.table if isinstance(node, ir.Links) else node.name
            first = self._first_reads.setdefault(name, node)
            if isinstance(first, ir.Links) != isinstance(node, ir.Links):
                message = f"input '{name}' is used both as a table of links and per token or by index"
                raise span.error(message, "declare two inputs")
            if _rank(first) != _rank(node):
                counts = (f"{_rank(read)} in '{printer.expression_text(read)}'" for read in (first, node))
                fix = f"give it one index for each axis; '{name}[i]' is short for '{name}[b, i]'"
                raise span.error(f"input '{name}' has different numbers of axes: {' and '.join(counts)}", fix)


def _rank(read: ir.Node) -> int:
    """Returns how many axes an input has, going by one read of it."""
    return len(read.indices) if isinstance(read, ir.Element) else 2


def _check_keys(settings: Sequence[Setting], *records: type[Model] | type[Options]) -> None:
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


def _check_heads(model: Model, settings: Sequence[Setting]) -> None:
    """Raises unless a layer's numbers of heads fit. Errors point at the last of `settings` that set one."""
    spans = {setting.key: setting.span for setting in settings}
    if model.heads and model.heads > limits.HEADS:
        raise spans["heads"].error(f"more heads than the limit of {limits.HEADS:,}")
    if model.heads and model.kv_heads and model.heads % model.kv_heads:
        message = f"kv_heads must divide heads, but {model.kv_heads} does not divide {model.heads}"
        raise spans["kv_heads"].error(message)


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
