"""Options that the commands which count, trace and draw have in common."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich.table import Table

from attnspec.analysis.sequence import counts_keys, same_pattern, token_axes
from attnspec.analysis.sizes import DTYPE_BYTES
from attnspec.analysis.thresholds import grid_length
from attnspec.cli import common
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer, Layout

Files = Annotated[
    list[Path] | None, typer.Argument(metavar="FILE...", help="Pattern files.", show_default=False)
]
Texts = Annotated[
    list[str] | None, typer.Option("-e", metavar="TEXT", help="A pattern, after the files. May be repeated.")
]
Length = Annotated[
    int | None, common.number_option("--seq", help="The length in tokens, such as 8192 or 8k.")
]
Lengths = Annotated[
    list[int] | None, common.number_option("--seq", help="A length, such as 8192 or 8k. May be repeated.")
]
DModel = Annotated[int | None, common.number_option("--d-model", help="The model's width.")]
LayerParams = Annotated[
    int | None, common.number_option("--layer-params", help="The weights that a token meets in one layer.")
]
Dtype = Annotated[
    str, typer.Option("--dtype", metavar="NAME", help=f"The cache's: {', '.join(DTYPE_BYTES)}.")
]
Links = Annotated[
    list[str] | None,
    typer.Option(
        "--links", metavar="NAME=N", help="In place of a table of links: how many a row has. May be repeated."
    ),
]
Exact = Annotated[
    bool, typer.Option("--exact", help="Count `random` on every head of every layer, however long it takes.")
]


def read_layouts(
    files: list[Path] | None, texts: list[str] | None, settings: list[str] | None
) -> list[tuple[str, Layout]]:
    """Each with the name to show for it."""
    return [(str(file), common.read_layout(file, None, settings)) for file in files or ()] + [
        (
            textwrap.shorten("; ".join(text.strip().splitlines()), 80, placeholder=" …"),
            common.read_layout(None, text, settings),
        )
        for text in texts or ()
    ]


def declared_by(layouts: Iterable[Layout], given: common.Given) -> dict[str, NDArray[Any]]:
    """The inputs that those layouts declare, out of a file that serves others too."""
    names = {name for layout in layouts for name in layout.inputs}
    return {name: array for name, array in given.inputs.items() if name in names}


def own_length(given: common.Given, layers: Layout | list[Layer]) -> int | None:
    """The tokens of an `--inputs` file's arrays for each token, or of the grid, or of the file's blocks."""
    return _exact(given, layers, True) or grid_length(layers) or _in_blocks(given, layers, True)


def own_queries(given: common.Given, layers: Layout | list[Layer]) -> int | None:
    """As `own_length`, where the queries have arrays of their own."""
    return _exact(given, layers, False) or (None if grid_length(layers) else _in_blocks(given, layers, False))


def _exact(given: common.Given, layers: Iterable[Layer], of_keys: bool) -> int | None:
    lengths = [_size(given.document_ids if of_keys else given.query_document_ids, -1)]
    lengths += [
        _size(given.inputs.get(x), max(axes)) for x, axes in sorted(token_axes(layers, of_keys).items())
    ]
    return next(filter(None, lengths), None)


def _in_blocks(given: common.Given, layers: Iterable[Layer], of_keys: bool) -> int | None:
    lengths = (_size(given.inputs.get(x), axis) * block for x, axis, block in _block_axes(layers, of_keys))
    return min(lengths, default=0) or None


def _size(array: NDArray[Any] | None, axis: int) -> int:
    return 0 if array is None or array.ndim < -axis else array.shape[axis]


def _block_axes(layers: Iterable[Layer], of_keys: bool) -> Iterator[tuple[str, int, int]]:
    """Each input's axis, counted from the last, under an index such as `i // 64`, and that 64."""
    distinct = (first for first, *_ in same_pattern(layers, lambda x: x.cross) if first.attends)
    reads = ((x, node) for x in distinct for node in ir.walk(x.predicate) if isinstance(node, ir.Element))
    for layer, read in reads:
        for axis, index in enumerate(read.indices, -len(read.indices)):
            match index:
                case ir.Arith("//", ir.Var("i" | "j" as side), ir.Const(block)) if block > 0:
                    if counts_keys(layer, side) == of_keys:
                        yield read.name, axis, block


def print_unbroken(table: Table) -> None:
    """At its full width, however narrow the terminal: a figure that is folded or cut reads as another."""
    table.width = common.out.measure(table, options=common.out.options.update_width(10_000)).maximum
    common.out.print(table, crop=False)
