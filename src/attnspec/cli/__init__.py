"""The `attnspec` command.

A command is a module with a function `command`, whose docstring is its help. It imports torch,
hypothesis and matplotlib inside that function, so that the commands that need none start at once.
"""

from __future__ import annotations

from importlib import import_module
from typing import Annotated

import typer

import attnspec
from attnspec.cli.common import reporting_bad_input

# Each command's name and its module in this package, in the order of `--help`.
COMMANDS: list[tuple[str, str]] = [
    ("check", "check"),
    ("run", "run"),
    ("verify", "verify"),
    ("explain", "explain"),
    ("show", "show"),
    ("cost", "cost"),
    ("reach", "reach"),
    ("compare", "compare"),
    ("report", "report"),
    ("import", "importing"),
    ("eval", "evaluating"),
    ("fit", "fitting"),
    ("tune", "tune"),
    ("doctor", "doctor"),
]


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # help and usage errors quote patterns, which hold brackets
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback()
    def _attnspec(
        version: Annotated[
            bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
        ] = False,
    ) -> None:
        """A compiler for attention patterns. Give a command a pattern file, or -e 'TEXT'.

        Exit status: 0 fine, 1 a check found a difference, 2 bad input.
        """

    for name, module in COMMANDS:
        app.command(name)(reporting_bad_input(import_module(f"attnspec.cli.{module}").command))
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"attnspec {attnspec.__version__}")
        raise typer.Exit


def main() -> None:
    build_app()(prog_name="attnspec")
