"""`attnspec import`."""

from __future__ import annotations

from typing import Annotated

import typer

from attnspec.cli import common, models


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's name on the Hub, or its folder.")],
    part: models.Part = None,
) -> None:
    """Print a transformers model's pattern and sizes, as a pattern file. Only the model's config is read."""
    common.say(str(models.imported(model, part)))
