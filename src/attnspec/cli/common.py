"""What the commands share: options, reading their input, printing, and exit statuses.

A command raises ValueError or OSError for bad input, and `typer.Exit(DIFFERENCE)` when a check fails.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from attnspec import dsl
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.analysis.thresholds import grid_length
from attnspec.cli.array_files import read_arrays, require_whole_numbers
from attnspec.compiler.batch import MAX_TOKENS, check_input_names
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import hints, limits

DIFFERENCE, BAD_INPUT, INTERRUPTED = 1, 2, 130

# Neither reads markup, so a pattern's `x[i]` or a file's name prints as it is.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def read_number(text: str) -> int:
    try:
        return dsl.parse_number(text)
    except PatternError:
        raise ValueError(
            f"got {text!r}; expected a whole number of up to 64 bits, such as 4096 or 4k"
        ) from None


def number_option(*names: str, help: str, minimum: int = 1, limit: int | None = None) -> Any:
    """An option that takes a whole number such as 4096, 4_096 or 4k. It may be an `int` or a `list[int]`."""

    def parse(text: str | int) -> int:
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


File = Annotated[Path | None, typer.Argument(metavar="FILE", help="A pattern file.", show_default=False)]
Text = Annotated[str | None, typer.Option("-e", metavar="TEXT", help="A pattern, in place of FILE.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=N", help="Override a `let`. May be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Heads = Annotated[
    int | None, number_option("--heads", help="Query heads. Default: the file's `model`.", limit=limits.HEADS)
]
Queries = Annotated[
    int | None,
    number_option(
        "--queries",
        help="The number of queries; --seq is then that of keys. Default: as many.",
        limit=MAX_TOKENS,
    ),
]
KvHeads = Annotated[int | None, number_option("--kv-heads", help="Key and value heads.")]
HeadDim = Annotated[int | None, number_option("--head-dim", help="The size of a head.")]
InputsFile = Annotated[
    Path | None,
    typer.Option(
        "--inputs", metavar="FILE", help="JSON or .npz with the pattern's inputs, and any `document_ids`."
    ),
]


def read_settings(settings: list[str] | None, option: str = "--set") -> dict[str, int]:
    lets: dict[str, int] = {}
    for setting in settings or ():
        name, equals, value = (part.strip() for part in setting.lower().partition("="))
        if not (name and equals):
            raise ValueError(f"got {option} {setting!r}; expected NAME=N, a name in the file and a number")
        if name in lets:
            raise ValueError(f"{option} gives {name!r} twice")
        lets[name] = read_number(value)
    return lets


def read_layout(file: Path | None, text: str | None, settings: list[str] | None = None) -> Layout:
    lets = read_settings(settings)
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
class Given:
    """What an `--inputs` file holds, for one sequence and with no batch axis."""

    inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    document_ids: NDArray[Any] | None = None
    query_document_ids: NDArray[Any] | None = None

    @property
    def documents(self) -> dict[str, Any]:
        """As keywords."""
        return {"document_ids": self.document_ids, "query_document_ids": self.query_document_ids}

    def missing(self, layers: Iterable[Layer], scores: bool = False) -> list[str]:
        """Of those that the patterns read, and with `scores` of those that the scores read."""
        needed = {name for layer in layers for name in layer.inputs_for(Use.ANY if scores else Use.PATTERN)}
        return sorted(needed - self.inputs.keys())


def read_inputs(path: Path | None, layers: Iterable[Layer]) -> Given:
    """Returns the file's arrays for these layers. The caller checks that those it needs are there."""
    if path is None:
        return Given()
    arrays = read_arrays(path)
    whole = {
        "document_ids",
        "query_document_ids",
        *(name for layer in layers for name in layer.inputs_for(Use.PATTERN)),
    }
    for name in sorted(whole & arrays.keys()):
        require_whole_numbers(path, name, arrays[name])
    document_ids = arrays.pop("document_ids", None)
    query_document_ids = arrays.pop("query_document_ids", None)
    return Given(arrays, document_ids, query_document_ids)


def require_inputs(missing: list[str]) -> None:
    if missing:
        raise ValueError(
            f"missing inputs: {', '.join(missing)}. Give them with --inputs FILE, as .npz or as JSON "
            f'such as {{"{missing[0]}": [0, 1, …]}}'
        )


def required_length(seq: int | None, layout: Layout) -> int:
    if not (length := seq or grid_length(layout)):
        raise ValueError("missing --seq: only a file with a `grid` has a length of its own")
    if length > MAX_TOKENS:
        raise ValueError(f"got {length:,} tokens; the limit is {MAX_TOKENS:,}")
    return length


def note_made_up(names: list[str]) -> None:
    if names:
        typer.echo(
            f"note: these inputs are made up: {', '.join(names)}. Give yours with --inputs FILE", err=True
        )


def given_or_synthetic(
    path: Path | None, layout: Layout, length: int, queries: int | None = None
) -> Callable[..., dict[str, Any]]:
    """A call's `inputs` and documents, as a batch of one. With no file, inputs are made up."""
    given = read_inputs(path, layout)
    if path:
        require_inputs(given.missing(layout, scores=True))
    note_made_up(given.missing(layout, scores=True))

    def batched(array: Any, rank: int | None) -> Any:
        return array[None] if array is not None and array.ndim + 1 == rank else array

    def arrays_for(layer: Layer, heads: int = 1, kv_heads: int = 1) -> dict[str, Any]:
        if path:
            check_input_names(layer, (), given.inputs)
            ranks = {name: len(axes) if "b" in axes[0] else None for name, axes in layer.input_axes.items()}
            ranks |= dict.fromkeys(layer.inputs_for(Use.LINKS), 4)
            inputs = {name: batched(given.inputs[name], rank) for name, rank in ranks.items()}
        else:
            inputs = synthetic_inputs(layer, 1, length, heads, kv_heads, seed=0, scores=True, queries=queries)
        return {"inputs": inputs} | {name: batched(ids, 2) for name, ids in given.documents.items()}

    return arrays_for


def say(line: str, style: str | None = None) -> None:
    """Print with no line breaks of our own, so that a pattern or a snippet can be copied."""
    out.print(line, style=style, soft_wrap=True)


def print_json(figures: Any) -> None:
    typer.echo(json.dumps(figures, indent=2, allow_nan=False, default=lambda array: array.tolist()))


def table(*columns: str) -> Table:
    """An empty table. A heading that starts with `>` aligns its column to the right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in columns:
        figures = heading.startswith(">")
        made.add_column(heading.removeprefix(">"), justify="right" if figures else "left", overflow="fold")
    return made


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """A bar on standard error, where that is a terminal. Yields `update(what, done, total)`."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=err,
        transient=True,
        disable=not err.is_terminal,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)


def reporting_bad_input(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            return command(*args, **kwargs)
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
            raise typer.Exit(INTERRUPTED) from None
        typer.echo(f"error: {message}", err=True)
        raise typer.Exit(BAD_INPUT)

    return guarded
