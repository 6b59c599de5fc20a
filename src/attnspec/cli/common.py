"""What the commands share: their options, the functions that read those, and those that print.

An option is declared once, as an annotated type such as `Heads`, and a command takes it by giving a parameter
that type. Options that go together are the fields of a dataclass, such as `PatternSource`, which a command
takes in the same way. `inputs.py` reads the file of `--inputs`, and `models.py` reads `--model`.
"""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from attnspec import dsl
from attnspec.analysis.costs import DTYPE_BYTES
from attnspec.analysis.thresholds import grid_length
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import hints, limits

# Exit statuses.
DIFFERENCE = 1
BAD_INPUT = 2
INTERRUPTED = 130

# Neither reads markup, so a pattern's `x[i]` or a file's name prints as it is.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def read_number(text: str) -> int:
    """Returns a whole number that is written as the language allows: 4096, 4_096 or 4k."""
    try:
        return dsl.parse_number(text)
    except PatternError:
        raise ValueError(
            f"got {text!r}; expected a whole number of up to 64 bits, such as 4096 or 4k"
        ) from None


def number_option(*names: str, help: str, minimum: int = 1, limit: int | None = None) -> Any:
    """Returns an option that `read_number` reads, for a parameter that is an `int` or a `list[int]`."""

    def parse(text: str | int) -> int:  # typer passes a default through here too
        try:
            value = read_number(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if value < minimum:
            raise typer.BadParameter(f"got {value}; expected {minimum} or more")
        if limit is not None and value > limit:
            raise typer.BadParameter(f"got {value:,}; the limit is {limit:,}")
        return value

    return typer.Option(*names, help=help, parser=parse, metavar="N")


Files = Annotated[
    list[Path] | None, typer.Argument(metavar="FILE...", help="Pattern files.", show_default=False)
]
Texts = Annotated[
    list[str] | None, typer.Option("-e", metavar="TEXT", help="A pattern, after the files. May be repeated.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=N", help="Override a `let`. May be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Length = Annotated[int | None, number_option("--seq", help="The length in tokens, such as 8192 or 8k.")]
Queries = Annotated[
    int | None,
    number_option(
        "--queries",
        help="The number of queries; --seq is then that of keys. Default: as many.",
        limit=MAX_TOKENS,
    ),
]
Heads = Annotated[
    int | None, number_option("--heads", help="Query heads. Default: the file's `model`.", limit=limits.HEADS)
]
KvHeads = Annotated[int | None, number_option("--kv-heads", help="Key and value heads.")]
HeadDim = Annotated[int | None, number_option("--head-dim", help="The size of a head.")]
InputsFile = Annotated[
    Path | None,
    typer.Option(
        "--inputs",
        metavar="FILE",
        help="JSON or .npz with the pattern's inputs, and `document_ids` or `parents`.",
    ),
]


@dataclass(frozen=True)
class PatternSource:
    """The options that give a command its pattern: FILE or `-e`, and `--set`."""

    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A pattern file.", show_default=False)
    ] = None
    text: Annotated[str | None, typer.Option("-e", metavar="TEXT", help="A pattern, in place of FILE.")] = (
        None
    )
    settings: Settings = None

    def read(self) -> Layout:
        """Returns the pattern's layout. Raises ValueError unless there is exactly one of FILE and `-e`."""
        lets = read_settings(self.settings)
        file = self.file
        text = self.text
        if file is None and text is not None:
            if hints.looks_like_path(text):
                raise ValueError(f"-e takes a pattern's text, but got the path {text!r}: leave out -e")
            return dsl.parse(text, **lets)
        if file is not None and text is None:
            if "(" in file.name and not hints.looks_like_path(str(file)) and not file.exists():
                raise ValueError(f"{file}: No such file. If that is a pattern's text, put -e before it")
            return dsl.load(file, **lets)
        raise ValueError(f"expected a pattern file or -e 'TEXT'; got {'neither' if file is None else 'both'}")


@dataclass(frozen=True)
class CostOptions:
    """The options that `cost` and `report` both take."""

    links: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N", help="In place of a table of links: how many a row has. May be repeated."
        ),
    ] = None
    heads: Heads = None
    kv_heads: KvHeads = None
    head_dim: HeadDim = None
    d_model: Annotated[int | None, number_option("--d-model", help="The model's width.")] = None
    layer_params: Annotated[
        int | None, number_option("--layer-params", help="The weights that a token meets in one layer.")
    ] = None
    dtype: Annotated[str, typer.Option(metavar="NAME", help=f"The cache's: {', '.join(DTYPE_BYTES)}.")] = (
        "bfloat16"
    )
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Count `random` on every head of every layer, however long it takes."),
    ] = False

    def widths(self) -> dict[str, int]:
        """Returns what `--links` says: the links in a row of each table that it names."""
        return read_settings(self.links, "--links")

    def keywords(self) -> dict[str, Any]:
        """Returns the other options as keywords of `attnspec.cost`."""
        same_names = {name: value for name, value in vars(self).items() if name not in ("links", "exact")}
        return same_names | {"estimate": not self.exact}


def read_settings(settings: list[str] | None, option: str = "--set") -> dict[str, int]:
    """Returns the values of a repeated `NAME=N` option, by their names in lower case.

    >>> read_settings(["Window=4k", "sinks = 4"])
    {'window': 4096, 'sinks': 4}
    """
    values: dict[str, int] = {}
    for setting in settings or ():
        name, equals, value = (part.strip() for part in setting.lower().partition("="))
        if not (name and equals):
            raise ValueError(f"got {option} {setting!r}; expected NAME=N, a name in the file and a number")
        if name in values:
            raise ValueError(f"{option} gives {name!r} twice")
        values[name] = read_number(value)
    return values


def _short_name(text: str) -> str:
    return textwrap.shorten("; ".join(text.strip().splitlines()), 80, placeholder=" …")


def read_layouts(
    files: list[Path] | None,
    texts: list[str] | None,
    settings: list[str] | None,
    name_of_text: Callable[[str], str] = _short_name,
) -> list[tuple[str, Layout]]:
    """Returns the layout of each file and then of each `-e`, with the name to show for it."""
    named = [(str(file), PatternSource(file, None, settings).read()) for file in files or ()]
    return named + [(name_of_text(text), PatternSource(None, text, settings).read()) for text in texts or ()]


def required_length(seq: int | None, layout: Layout) -> int:
    """Returns `--seq`, or else the grid's length. Raises ValueError if there is neither."""
    length = seq or grid_length(layout)
    if not length:
        raise ValueError("missing --seq: only a file with a `grid` has a length of its own")
    if length > MAX_TOKENS:
        raise ValueError(f"got {length:,} tokens; the limit is {MAX_TOKENS:,}")
    return length


def say(line: str, style: str | None = None) -> None:
    """Prints with no line breaks of our own, so that a pattern or a snippet can be copied."""
    out.print(line, style=style, soft_wrap=True)


def note(text: str) -> None:
    """Prints a remark on standard error, where it does not disturb `--json`."""
    typer.echo(f"note: {text}", err=True)


def print_json(figures: object) -> None:
    """Prints the figures, which may hold numpy's arrays and numbers."""
    typer.echo(json.dumps(figures, indent=2, allow_nan=False, default=lambda array: array.tolist()))


def table(*headings: str) -> Table:
    """Returns an empty table. A heading that starts with `>` aligns its column to the right."""
    empty = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        is_right = heading.startswith(">")
        empty.add_column(heading.removeprefix(">"), justify="right" if is_right else "left", overflow="fold")
    return empty


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Shows a bar on standard error, where that is a terminal. Yields `update(what, done, total)`."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=err,
        transient=True,
        disable=not err.is_terminal,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)


def with_progress(groups: list[list[Layer]]) -> Iterator[list[Layer]]:
    """Yields each group of layers that are alike, under a bar that names the group's first."""
    with progress() as update:
        for done, group in enumerate(groups):
            update(f"layer {group[0].number}", done, len(groups))
            yield group
