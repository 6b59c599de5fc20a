"""`attnspec import`, and the `--model` option of other commands: the pattern of a transformers model.

Only the model's config is read, never its weights. `hf/importer/` finds the model's own pattern. A pattern
that is given beside `--model` is a candidate to replace it, and is fitted to the model's depth and sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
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
    typer.Option(
        "--part", metavar="NAME", help="Which part of the model: encoder, decoder, cross or vision."
    ),
]


def import_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's name on the Hub, or its folder.")],
    part: Part = None,
) -> None:
    """Print a transformers model's pattern and sizes, as a pattern file. Only the model's config is read."""
    common.say(str(imported(model, part)))


def imported(model: str | None, part: str | None, has_candidate: bool = False) -> Layout | None:
    """Returns the model's own layout, or None if there is no `--model`.

    With a candidate to take its place, that layout is not run, so any reading of the model will do.
    """
    if model is None:
        if part is not None:
            raise ValueError("--part names a part of a model, so it needs --model")
        return None
    from attnspec.hf.importer.layout import read_layout
    from attnspec.hf.loading import load_config, quietly

    with quietly():
        return read_layout(load_config(model), part, is_to_run=not has_candidate)


def fitted(candidate: Layout, model_layout: Layout, model: str) -> Layout:
    """Returns what the model would run after `hf.apply` with the candidate: at its depth, with its sizes."""
    from attnspec.hf.adapters import spans

    layout = reading.with_sizes_of(model_layout, candidate, model)
    # The tokens of an image go on seeing each other, unless the candidate deals with images itself.
    return layout if spans.input_of(layout) else spans.with_spans_of(model_layout, layout)


@dataclass(frozen=True)
class PatternOrModel(common.PatternSource):
    """The options of a command that takes a pattern, a `--model`, or a pattern for that model."""

    model: Model = None
    part: Part = None

    def layouts(self) -> tuple[Layout, Layout | None]:
        """Returns the layout for the command to work on, and the model's own if a candidate replaces it."""
        if self.model is not None and self.file is None and self.text is None:
            if self.settings:
                raise ValueError(NO_LETS)
            model_layout = imported(self.model, self.part)
            assert model_layout is not None
            return model_layout, None
        layout = self.read()  # first, so that a typo does not wait for a download
        model_layout = imported(self.model, self.part, has_candidate=True)
        if model_layout is None:
            return layout, None
        return fitted(layout, model_layout, str(self.model)), model_layout
