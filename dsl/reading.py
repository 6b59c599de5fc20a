"""The language's entry points: reading a pattern's text or file, and fitting it to a number of layers.

Each gives a `Layout` (`compiler/layout.py`): a file's layers as plain data. The work is done by `parser.py`
and then `layers.py`.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import cycle
from typing import SupportsIndex

from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout, Mixer, Options
from attnspec.dsl import hints, limits, parser, values
from attnspec.dsl.evaluator import Evaluator
from attnspec.dsl.layers import build_layout, check_room
from attnspec.dsl.names import Names


def parse(text: str, /, **lets: SupportsIndex | str) -> Layout:
    """Returns the layers that a pattern's text describes.

    Args:
        text: The text of a pattern file, as docs/reference/language.md defines it. For a path, use `load`.
        **lets: Each replaces the file's `let` of that name, with an integer or an expression such as "4k".

    Raises:
        PatternError: The text is malformed or past a limit, or it has no such `let`.
        TypeError: `text` is no string.

    >>> layout = parse("let w = 128; local(w) x5; global", w=64)
    >>> len(layout), str(layout[0])
    (6, 'local(64)')
    """
    if isinstance(text, os.PathLike) or (isinstance(text, str) and hints.looks_like_path(text)):
        raise PatternError(f"expected a pattern, but got the path {os.fspath(text)!r}: {hints.PATH_FIX}")
    if not isinstance(text, str):
        raise TypeError(f"expected a pattern's text, but got {type(text).__name__}")
    return _read("<pattern>", text, _as_texts(lets))


def load(path: str | os.PathLike[str], /, **lets: SupportsIndex | str) -> Layout:
    """Returns the layers that a pattern file describes.

    Args:
        path: A file of UTF-8 text, of at most 1 MiB.
        **lets: Each replaces the file's `let` of that name, as in `parse`.

    Raises:
        PatternError: The file is malformed, is not UTF-8 or is past a limit, or it has no such `let`.
        OSError: The file cannot be read.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "window.attn")
    ...     _ = path.write_text("let w = 128; local(w)")
    ...     print(load(path, w="4k"))
    local(4096)
    """
    name = os.fspath(path)
    with open(name, "rb") as file:
        data = file.read(limits.TEXT_BYTES + 1)
    if len(data) > limits.TEXT_BYTES:
        raise PatternError(f"{name}: {limits.TOO_LONG}")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PatternError(
            f"{name}: not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from None
    return _read(name, text, _as_texts(lets))


def parse_number(text: str) -> int:
    """Returns an integer that is written as in the language: "4k", "1M", "32_768" or "2 ** 15"."""
    node = parser.parse_expression("<number>", text)
    names = Names((), {}, opening="bidirectional")
    names.used_by(node)  # raises for an unknown name
    return Evaluator(names).constant(node, "a number")


def as_layout(pattern: Layout | Layer | str) -> Layout:
    """Returns whatever a public function takes as its pattern, as a layout. A lone layer keeps its number."""
    if isinstance(pattern, Layout):
        return pattern
    if isinstance(pattern, Layer):
        return Layout((pattern,))
    if isinstance(pattern, str | os.PathLike):
        return _parse_cached(pattern)
    raise TypeError(f"expected a Layout, a Layer or a pattern's text, but got {type(pattern).__name__}")


def as_layer(pattern: Layout | Layer | str) -> Layer:
    """Returns the one attention layer of a pattern. Raises PatternError if it has more, or no attention."""
    layout = as_layout(pattern)
    if len(layout) != 1:
        raise PatternError(
            f"expected one layer, but got {len(layout)}: pick one, as in attnspec.parse(text)[0]"
        )
    if not layout[0].attends:
        raise PatternError(f"layer {layout[0].number} is {layout[0].kind}: it has no attention pattern")
    return layout[0]


def cycled(
    pattern: Layout | Layer | str, layers: SupportsIndex, *, without_attention: Collection[int] = ()
) -> Layout:
    """Returns the file as if it said `layers N`, in place of any such statement of its own.

    The layers numbered in `without_attention` become `mixer`, and the file is cycled over the rest.
    """
    count = operator.index(layers)
    if not 1 <= count <= limits.LAYERS:
        raise PatternError(f"layers must be from 1 to the limit of {limits.LAYERS:,}, but is {count}")
    layout = as_layout(pattern)
    if layout.source:  # read it anew, since `layer` takes other values
        return _read(*layout.source, count, without_attention)
    if count < len(layout):
        raise PatternError(f"the layout has {len(layout)} layers, which is more than layers={count}")
    check_room(len(layout), count, without_attention)
    listed = cycle(layout)
    blank = replace(layout[0], pattern=None, options=Options(), mixer=Mixer())
    chosen = (blank if number in without_attention else next(listed) for number in range(count))
    return Layout(tuple(replace(layer, number=number) for number, layer in enumerate(chosen)))


def restore_layer(text: str, number: int) -> Layer:
    """Returns a layer that was pickled as a file of its own."""
    return replace(as_layout(text)[0], number=number)


_parse_cached = lru_cache(maxsize=256)(parse)


def _read(
    name: str,
    text: str,
    lets: tuple[tuple[str, str], ...],
    count: int | None = None,
    without_attention: Collection[int] = (),
) -> Layout:
    """Parses a text that errors call `name`. The last two arguments are those of `cycled`."""
    start, statements = parser.parse_file(name, text)
    overrides = {key: parser.parse_expression(f"<value of {key}>", value) for key, value in lets}
    layout = build_layout(start, statements, overrides, count, without_attention)
    return layout if without_attention else replace(layout, source=(name, text, lets))


def _as_texts(lets: Mapping[str, SupportsIndex | str]) -> tuple[tuple[str, str], ...]:
    """Returns each replaced `let` as its name in lower case and the text of its value."""
    texts: dict[str, str] = {}
    for key, value in lets.items():
        if key.lower() in texts:
            raise PatternError(f"{key.lower()!r} is set twice: letter case does not count")
        texts[key.lower()] = _override_text(key, value)
    return tuple(texts.items())


def _override_text(key: str, value: SupportsIndex | str) -> str:
    if isinstance(value, str):
        return value
    try:
        number = operator.index(value)
    except TypeError:
        raise PatternError(
            f"cannot set {key!r} to {value!r}: expected an integer or an expression's text"
        ) from None
    if not values.fits(number):
        raise PatternError(f"cannot set {key!r}: the number does not fit in 64 bits")
    return str(int(number))


def to_model(
    pattern: Layout | Layer | str, attends: Sequence[bool], causal: bool, name: str, cross: bool = False
) -> Layout:
    """Returns the file, cycled to the layers of the model `name`. `attends` says which have attention.

    A file that lists only attention layers is cycled over those, and the others become `mixer`. `hf.apply`
    and the commands' `--model` share this rule. Raises ValueError if the file cannot be that model's.
    """
    layout = as_layout(pattern)
    if layout.cross and not cross:
        raise ValueError(f"the pattern is `cross`, but {name}'s layers attend within one sequence")
    if cross and not layout.cross:
        raise ValueError(f"{name}'s layers attend to another sequence: start the pattern with `cross`")
    if causal and not layout.causal:
        raise ValueError(f"the pattern is bidirectional, but {name} is a causal decoder")
    if layout.causal and not causal:
        raise ValueError(f"the pattern is causal, but {name} is an encoder: start it with `bidirectional`")
    layout = cycled(layout, len(attends))
    if all(layer.attends for layer in layout) and not all(attends):
        others = frozenset(number for number, has_attention in enumerate(attends) if not has_attention)
        layout = cycled(pattern, len(attends), without_attention=others)
    for layer, has_attention in zip(layout, attends, strict=True):
        if layer.attends != has_attention:
            raise ValueError(
                f"layer {layer.number} is `{layer}` in the pattern, but "
                f"{'an attention layer' if has_attention else 'has no attention'} in {name}. "
                "List only attention layers, or start from the model's own pattern"
            )
    return _printable(layout)


def with_sizes_of(stock: Layout, pattern: Layout | Layer | str, name: str) -> Layout:
    """Returns `to_model` for the model whose own layout is `stock`, with that model's sizes and mixers."""
    layout = to_model(pattern, [layer.attends for layer in stock], stock.causal, name, stock.cross)
    pairs = zip(layout, stock, strict=True)
    layers = (replace(layer, model=theirs.model, mixer=theirs.mixer) for layer, theirs in pairs)
    return _printable(Layout(tuple(layers)))


def _printable(layout: Layout) -> Layout:
    """Returns the layout, after checking that its text would parse to the same."""
    names = (*layout.inputs, *(layout.grid.axes if layout.grid else ()))
    if "mixer" in names and any(layer.mixer for layer in layout):
        raise ValueError("the pattern's own name 'mixer' hides the word for this model's mixers: rename it")
    return layout
