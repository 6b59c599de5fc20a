"""`--model`: a transformers model's own pattern, or another in its place. Only its config is read."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnspec.cli import common
from attnspec.compiler.layout import Layout
from attnspec.dsl import reading

NO_LETS = "--set overrides a file's `let`, and a model's own pattern has none"

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="A name on the Hub, or a folder. A pattern takes its depth and sizes; the default is its own.",
    ),
]
Part = Annotated[
    str | None,
    typer.Option("--part", metavar="NAME", help="Of a model of several: encoder, decoder, cross or vision."),
]


def imported(model: str | None, part: str | None, has_pattern: bool = False) -> Layout | None:
    """Returns the model's own layout. If the command `has_pattern` to run, any reading of that will do."""
    if model is None:
        if part is not None:
            raise ValueError("--part names a part of a model, so it needs --model")
        return None
    from attnspec.hf.importer.layout import read_layout
    from attnspec.hf.loading import load_config, quietly

    with quietly():
        return read_layout(load_config(model), part, is_to_run=not has_pattern)


def fitted(layout: Layout, own: Layout, model: str) -> Layout:
    """What the model would run after `apply`, with its sizes."""
    from attnspec.hf.adapters import spans

    layout = reading.with_sizes_of(own, layout, model)
    return layout if spans.input_of(layout) else spans.with_spans_of(own, layout)


def read_layout(
    file: Path | None, text: str | None, settings: list[str] | None, model: str | None, part: str | None
) -> tuple[Layout, Layout | None]:
    """The layout to work on, and the model's own if that is another."""
    is_given = model is None or file is not None or text is not None
    layout = common.read_layout(file, text, settings) if is_given else None  # before any download
    if settings and layout is None:
        raise ValueError(NO_LETS)
    own = imported(model, part, has_pattern=layout is not None)
    if layout is not None and own is not None:
        return fitted(layout, own, str(model)), own
    found = layout or own
    assert found is not None
    return found, None
