"""`attnspec show`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnspec.analysis.sequence import TokenSequence
from attnspec.analysis.thresholds import representative_length
from attnspec.analysis.wording import lengths_text
from attnspec.cli import common, measures
from attnspec.compiler.layout import Layout
from attnspec.drawing import characters, frames
from attnspec.drawing.panels import kinds, left_out, panels
from attnspec.extras import require

_TERMINAL_CELLS, _PICTURE_CELLS = 32, 256
_FRAME_CELLS = 12  # three frames fit in 80 columns

_View = Annotated[str | None, typer.Option(metavar="A:B", help="Zoom in on these, from A up to B.")]


def command(
    file: common.File = None,
    text: common.Text = None,
    seq: measures.Length = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write a .png or an .svg.")
    ] = None,
    layer: Annotated[int | None, common.number_option("--layer", help="Only this layer.", minimum=0)] = None,
    head: Annotated[int, common.number_option("--head", help="The query head to draw.", minimum=0)] = 0,
    zoom: Annotated[str | None, typer.Option(metavar="A:B", help="Both --queries and --keys.")] = None,
    about_queries: Annotated[
        list[str] | None,
        typer.Option(
            "--queries",
            metavar="N|A:B",
            help="The number of queries, if --seq is that of keys. With a colon, zoom in on these. Or both.",
        ),
    ] = None,
    keys: _View = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="QUERY", help="Draw on the grid what one query sees: a position, or as y=3,x=5."
        ),
    ] = None,
    passes: Annotated[bool, typer.Option("--passes", help="Colour each cell by its main pass.")] = False,
    size: Annotated[
        int | None, common.number_option("--size", help="Cells a side. Default: 32, or 256 in a file.")
    ] = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    heads: common.Heads = None,
) -> None:
    """Draw each distinct layer's mask, in the terminal or to a file. Queries run down, and keys across.

    The length defaults to that of --inputs or the grid, or else to one that shows the pattern's windows and
    strides.
    """
    layout = common.read_layout(file, text, settings)
    count, queries = _read_queries(about_queries or [])
    if layer is not None:
        if layer >= len(layout):
            raise ValueError(f"got --layer {layer}; expected 0 to {len(layout) - 1}")
        layout = Layout((layout[layer],))
    if zoom is not None and (queries, keys) != (None, None):
        raise ValueError("--zoom sets both --queries and --keys: give it or them")
    kind = None if output is None else output.suffix.lower().removeprefix(".")
    if kind not in (None, "png", "svg"):
        raise ValueError(f"got -o {output}; expected a name that ends in .png or .svg")
    if kind:
        require("matplotlib")
    given = common.read_inputs(inputs, layout)
    common.require_inputs(given.missing(layout))
    n = (
        seq
        or measures.own_length(given, layout)
        or representative_length(layout, _TERMINAL_CELLS, given.inputs)
    )
    count = count or measures.own_queries(given, layout) or n
    sequence = TokenSequence(n, heads, given.inputs, queries=count, **given.documents)
    if at is not None:
        if passes or (zoom, queries, keys) != (None, None, None):
            raise ValueError("--at draws on the grid, so it takes no --zoom, --queries, --keys or --passes")
        if sequence.has_own_queries and not layout.cross:
            raise ValueError("outside a `cross` file, --at takes no --queries or query_document_ids")
        _show_query(layout, sequence, at, head, size, output)
        return
    cells = size or (_PICTURE_CELLS if kind else _TERMINAL_CELLS)
    views = (_read_view(zoom if view is None else view, end) for view, end in ((queries, count), (keys, n)))
    drawn = panels(layout, sequence, cells, head, *views)

    if output and kind:
        from attnspec.drawing import pictures

        output.write_bytes(pictures.masks(layout, drawn, kind, passes))
        common.say(f"wrote {output}")
        return
    common.say(f"{lengths_text(n, count, layout.cross)}; queries run down, and keys across\n")
    for each in kinds(layout):
        if not each.first.attends:
            common.say(f"{each.name}: {each.first}\n", style="bold")
    for panel in drawn:
        colour = common.out.color_system is not None and not common.out.no_color
        common.out.print(characters.draw(panel, passes, colour), end="\n\n", soft_wrap=True)
    for line in filter(None, (characters.LEGEND * bool(drawn), left_out(layout))):
        common.say(line)


def _show_query(
    layout: Layout, sequence: TokenSequence, at: str, head: int, size: int | None, output: Path | None
) -> None:
    if (grid := layout.grid) is None:
        raise ValueError("--at draws on the file's `grid`, and it has none: try --queries A:B")
    query = (
        frames.position_of(grid, common.read_settings(at.split(","), "--at"))
        if "=" in at
        else common.read_number(at)
    )
    if not (views := frames.views(layout, grid, sequence, query, head)):
        raise ValueError("--at has nothing to draw: no layer has attention")
    if output:
        from attnspec.drawing import pictures

        output.write_bytes(pictures.on_grid(layout, grid, views, output.suffix.lower().removeprefix(".")))
        common.say(f"wrote {output}")
        return
    for view in views:
        cells = size or (_TERMINAL_CELLS if len(view.frames) == 1 else _FRAME_CELLS)
        common.out.print(characters.draw_view(view, cells, common.out.width), end="\n\n", soft_wrap=True)
    for line in filter(None, (characters.GRID_LEGEND, left_out(layout))):
        common.say(line)


def _read_queries(texts: list[str]) -> tuple[int | None, str | None]:
    """Their number, and the range to zoom in on."""
    counts = [common.read_number(text) for text in texts if ":" not in text]
    views = [text for text in texts if ":" in text]
    if len(counts) > 1 or len(views) > 1 or min(counts, default=1) < 1:
        raise ValueError(
            f"got --queries {', '.join(texts)}; expected a number from 1, a range A:B, or one of each"
        )
    return next(iter(counts), None), next(iter(views), None)


def _read_view(text: str | None, n: int) -> range | None:
    if text is None:
        return None
    start, colon, stop = (part.strip() for part in text.partition(":"))
    if not colon:
        raise ValueError(f"got the range {text!r}; expected A:B, such as 4k:5k")
    return range(common.read_number(start) if start else 0, common.read_number(stop) if stop else n)
