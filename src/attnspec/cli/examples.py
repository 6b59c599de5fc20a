"""`attnspec example`: the example patterns and scripts, which are installed with the package."""

from __future__ import annotations

from importlib import resources
from typing import Annotated

import typer


def example_command(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Such as gemma3, or grpo.py.")] = None,
) -> None:
    """List the example files, or print one: `attnspec example gemma3 > gemma3.attn`."""
    folder = resources.files("attnspec") / "examples"
    files = {file.name: file for file in folder.iterdir() if file.name.endswith((".attn", ".py"))}
    if name is None:
        width = max(map(len, files))
        for file_name in sorted(files, key=lambda file_name: (file_name.endswith(".py"), file_name)):
            first_line = files[file_name].read_text(encoding="utf-8").partition("\n")[0]
            summary = first_line.strip('#" ')
            typer.echo(f"{file_name:{width}}  {summary}")
        return
    wanted = name.lower().removeprefix("examples/")
    for file_name in wanted, f"{wanted}.attn", f"{wanted}.py":
        if file_name in files:
            typer.echo(files[file_name].read_bytes(), nl=False)  # as UTF-8, whatever the terminal's encoding
            return
    raise ValueError(f"there is no example {name!r}: `attnspec example` lists them")
