"""What the commands share: their options, the functions that read those, and those that print.

An option is declared once, as an annotated type such as `Heads`, and a command takes it by giving a parameter
that type. `inputs.py` reads the file of `--inputs`, and `models.py` reads `--model`.
"""

from __future__ import annotations

import inspect
import json
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from attnspec import dsl
from attnspec.analysis.costs import DTYPE_BYTES
from attnspec.analysis.synthetic import grid_length, synthetic_inputs
from attnspec.cli.inputs import read_inputs, require_inputs
from attnspec.compiler.batch import MAX_TOKENS, check_input_names
from attnspec.compiler.inputs import Use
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


File = Annotated[Path | None, typer.Argument(metavar="FILE", help="A pattern file.", show_default=False)]
Text = Annotated[str | None, typer.Option("-e", metavar="TEXT", help="A pattern, in place of FILE.")]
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
        "--inputs", metavar="FILE", help="JSON or .npz with the pattern's inputs, and any `document_ids`."
    ),
]
_Links = Annotated[
    list[str] | None,
    typer.Option(
        "--links", metavar="NAME=N", help="In place of a table of links: how many a row has. May be repeated."
    ),
]
_DModel = Annotated[int | None, number_option("--d-model", help="The model's width.")]
_LayerParams = Annotated[
    int | None, number_option("--layer-params", help="The weights that a token meets in one layer.")
]
_CacheDtype = Annotated[
    str, typer.Option("--dtype", metavar="NAME", help=f"The cache's: {', '.join(DTYPE_BYTES)}.")
]
_Exact = Annotated[
    bool, typer.Option("--exact", help="Count `random` on every head of every layer, however long it takes.")
]


@dataclass(frozen=True, kw_only=True)
class CostOptions:
    """The options that `cost` and `report` both take. See `with_cost_options`."""

    links: _Links = None
    heads: Heads = None
    kv_heads: KvHeads = None
    head_dim: HeadDim = None
    d_model: _DModel = None
    layer_params: _LayerParams = None
    dtype: _CacheDtype = "bfloat16"
    exact: _Exact = False

    def widths(self) -> dict[str, int]:
        """Returns what `--links` says: the links in a row of each table that it names."""
        return read_settings(self.links, "--links")

    def keywords(self) -> dict[str, Any]:
        """Returns the other options as keywords of `attnspec.cost`."""
        same_names = {name: value for name, value in vars(self).items() if name not in ("links", "exact")}
        return same_names | {"estimate": not self.exact}


def with_cost_options(command: Callable[..., None]) -> Callable[..., None]:
    """Returns the command with an option for each field of `CostOptions`, in the place of its `options`.

    typer has no groups of options, and reads only a function's signature. So this makes one that lists them.
    """
    fields = inspect.signature(CostOptions, eval_str=True).parameters
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        parameters += fields.values() if name == "options" else [parameter]

    def expanded(**arguments: Any) -> None:
        options = CostOptions(**{name: arguments.pop(name) for name in fields})
        command(options=options, **arguments)

    expanded.__doc__ = command.__doc__
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return expanded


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


def read_layout(file: Path | None, text: str | None, settings: list[str] | None = None) -> Layout:
    """Returns the layout of a command's FILE or `-e`, of which it must have exactly one, under `--set`."""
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


def _short_name(text: str) -> str:
    return textwrap.shorten("; ".join(text.strip().splitlines()), 80, placeholder=" …")


def read_layouts(
    files: list[Path] | None,
    texts: list[str] | None,
    settings: list[str] | None,
    name_of_text: Callable[[str], str] = _short_name,
) -> list[tuple[str, Layout]]:
    """Returns the layout of each file and then of each `-e`, with the name to show for it."""
    named = [(str(file), read_layout(file, None, settings)) for file in files or ()]
    return named + [(name_of_text(text), read_layout(None, text, settings)) for text in texts or ()]


def required_length(seq: int | None, layout: Layout) -> int:
    """Returns `--seq`, or else the grid's length. Raises ValueError if there is neither."""
    length = seq or grid_length(layout)
    if not length:
        raise ValueError("missing --seq: only a file with a `grid` has a length of its own")
    if length > MAX_TOKENS:
        raise ValueError(f"got {length:,} tokens; the limit is {MAX_TOKENS:,}")
    return length


def given_or_synthetic(
    path: Path | None, layout: Layout, length: int, queries: int | None = None
) -> Callable[[Layer, int, int], dict[str, Any]]:
    """Reads `--inputs` for a command that runs the layers. With no file, inputs are made up.

    The result is a function of a layer, its heads and its KV heads. That returns the keywords `inputs`,
    `document_ids` and `query_document_ids` for a call on a batch of one row.
    """
    arrays = read_inputs(path, layout)
    missing = arrays.missing(layout, Use.ANY)
    if path:
        require_inputs(missing)
    note_made_up(missing)

    def with_batch_axis(array: NDArray[Any] | None, batched_rank: int | None) -> NDArray[Any] | None:
        return array[None] if array is not None and array.ndim + 1 == batched_rank else array

    def keywords_for(layer: Layer, heads: int, kv_heads: int) -> dict[str, Any]:
        if path:
            check_input_names(layer, (), arrays.inputs)
            # An input has a batch axis if a bare `b` reads its first, or if it is a table of links.
            ranks = {name: len(axes) if "b" in axes[0] else None for name, axes in layer.input_axes.items()}
            ranks |= dict.fromkeys(layer.inputs_for(Use.LINKS), 4)
            inputs = {name: with_batch_axis(arrays.inputs[name], rank) for name, rank in ranks.items()}
        else:
            inputs = synthetic_inputs(layer, 1, length, heads, kv_heads, seed=0, scores=True, queries=queries)
        return {"inputs": inputs} | {name: with_batch_axis(ids, 2) for name, ids in arrays.documents.items()}

    return keywords_for


def say(line: str, style: str | None = None) -> None:
    """Prints with no line breaks of our own, so that a pattern or a snippet can be copied."""
    out.print(line, style=style, soft_wrap=True)


def note(text: str) -> None:
    """Prints a remark on standard error, where it does not disturb `--json`."""
    typer.echo(f"note: {text}", err=True)


def note_made_up(names: list[str]) -> None:
    if names:
        note(f"these inputs are made up: {', '.join(names)}. Give yours with --inputs FILE")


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
