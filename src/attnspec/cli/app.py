"""Builds the `attnspec` command from its subcommands, and turns their errors into messages and statuses.

A subcommand is a function whose docstring is its help, and whose parameters typer makes into options. A
parameter whose type is a dataclass is a **group** that several commands share: each field is an option.

A subcommand raises ValueError or OSError for bad input, and `typer.Exit(common.DIFFERENCE)` when a check
fails. It imports torch, hypothesis and matplotlib inside its body, so that the others start at once.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, get_type_hints

import typer

import attnspec
from attnspec.cli import check, common, draw, evaluating, examples, explain, figures, models, run

# In the order of `--help`.
COMMANDS: list[tuple[str, Callable[..., None]]] = [
    ("example", examples.example_command),
    ("check", check.check_command),
    ("run", run.run_command),
    ("verify", run.verify_command),
    ("explain", explain.explain_command),
    ("show", draw.show_command),
    ("cost", figures.cost_command),
    ("reach", figures.reach_command),
    ("compare", check.compare_command),
    ("report", draw.report_command),
    ("import", models.import_command),
    ("eval", evaluating.eval_command),
    ("fit", evaluating.fit_command),
    ("tune", run.tune_command),
    ("doctor", run.doctor_command),
]


def main() -> None:
    build_app()(prog_name="attnspec")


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

    for name, command in COMMANDS:
        app.command(name)(_reporting_bad_input(_with_groups_expanded(command)))
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"attnspec {attnspec.__version__}")
        raise typer.Exit


def _with_groups_expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Returns the command with a signature that lists each group's fields, since typer has no groups."""
    groups = {}
    options = []
    for parameter in _parameters(command):
        group = parameter.annotation
        if isinstance(group, type) and is_dataclass(group):
            groups[parameter.name] = group
            options += _parameters(group)
        else:
            options.append(parameter)

    @wraps(command)
    def expanded(**arguments: object) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    expanded.__annotations__ = {option.name: option.annotation for option in options}
    expanded.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    return expanded


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Returns the parameters of a command or a group, as keywords whose annotations are evaluated."""
    types = get_type_hints(function, include_extras=True)
    return [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=types[name])
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def _reporting_bad_input(command: Callable[..., None]) -> Callable[..., None]:
    """Returns the command with a line on standard error and an exit status in the place of a traceback."""

    @wraps(command)
    def guarded(**options: object) -> None:
        try:
            return command(**options)
        except BrokenPipeError:
            raise  # as in `attnspec … | head`; typer ends quietly
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except MemoryError as error:
            message = f"out of memory: {error}".removesuffix(": ")
        except (ValueError, ImportError) as error:
            message = str(error)
        except KeyboardInterrupt:
            typer.echo("interrupted", err=True)
            raise typer.Exit(common.INTERRUPTED) from None
        typer.echo(f"error: {message}", err=True)
        raise typer.Exit(common.BAD_INPUT)

    return guarded
