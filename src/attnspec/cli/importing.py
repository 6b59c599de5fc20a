"""`attnspec import`."""

from __future__ import annotations

from typing import Annotated

import typer

from attnspec.cli import common


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's name on the Hub, or its folder.")],
) -> None:
    """Print a transformers model's pattern and sizes, as a pattern file. Only the model's config is read."""
    from attnspec import hf
    from attnspec.hf.loading import load_config, quietly

    with quietly():
        common.say(str(hf.from_config(load_config(model))))
