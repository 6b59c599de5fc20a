"""`attnspec show` and `attnspec report`: they read their options, and have `drawing/` draw the pattern.

`show` draws masks in the terminal or to an image. `report` writes an HTML page about one file or several.
The modules that need matplotlib are imported only once it is known to be wanted and installed.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from attnspec.analysis.counting import indexer_widths, run_time_tables
from attnspec.analysis.sequence import TokenSequence, without_optional_inputs
from attnspec.analysis.thresholds import representative_length
from attnspec.analysis.wording import assumption_notes, lengths_text
from attnspec.cli import common, models
from attnspec.cli.inputs import InputArrays, read_inputs, require_inputs
from attnspec.compiler.layout import Layout
from attnspec.drawing.panels import GRID_LEGEND, LEGEND, kinds, left_out, panels, position_of, query_views
from attnspec.drawing.summary import Summary, read_measured, summarize
from attnspec.extras import require

# Cells on a side.
_TERMINAL_CELLS = 32
_PICTURE_CELLS = 256
_FRAME_CELLS = 12  # three frames fit in 80 columns

_REPORT_LENGTH = 131072
_REPORT_PATH = Path("report.html")

_NamedLayouts = list[tuple[str, Layout]]


def show_command(
    source: common.PatternSource,
    seq: common.Length = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write a .png or an .svg.")
    ] = None,
    layer: Annotated[int | None, common.number_option("--layer", help="Only this layer.", minimum=0)] = None,
    head: Annotated[int, common.number_option("--head", help="The query head to draw.", minimum=0)] = 0,
    zoom: Annotated[str | None, typer.Option(metavar="A:B", help="Both --queries and --keys.")] = None,
    query_options: Annotated[
        list[str] | None,
        typer.Option(
            "--queries",
            metavar="N|A:B",
            help="The number of queries, if --seq is that of keys. With a colon, zoom in on these. Or both.",
        ),
    ] = None,
    key_zoom: Annotated[
        str | None, typer.Option("--keys", metavar="A:B", help="Zoom in on these, from A up to B.")
    ] = None,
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
    inputs: common.InputsFile = None,
    heads: common.Heads = None,
) -> None:
    """Draw each distinct layer's mask, in the terminal or to a file. Queries run down, and keys across.

    The length defaults to that of --inputs or the grid, or else to one that shows the pattern's windows and
    strides.
    """
    layout = source.read()
    queries, query_zoom = _read_query_options(query_options or [])
    if layer is not None:
        if layer >= len(layout):
            raise ValueError(f"got --layer {layer}; expected 0 to {len(layout) - 1}")
        layout = Layout((layout[layer],))
    if zoom is not None:
        if (query_zoom, key_zoom) != (None, None):
            raise ValueError("--zoom sets both --queries and --keys: give it or them")
        query_zoom = key_zoom = zoom
    if output:
        if _file_format(output) not in ("png", "svg"):
            raise ValueError(f"got -o {output}; expected a name that ends in .png or .svg")
        require("matplotlib")
    arrays = read_inputs(inputs, layout)
    require_inputs(arrays.missing(layout))
    n = seq or arrays.length(layout) or representative_length(layout, _TERMINAL_CELLS, arrays.inputs)
    queries = queries or arrays.queries(layout) or n
    sequence = TokenSequence(n, heads, arrays.inputs, queries=queries, **arrays.documents)
    if at is not None:
        if passes or (query_zoom, key_zoom) != (None, None):
            raise ValueError("--at draws on the grid, so it takes no --zoom, --queries, --keys or --passes")
        if sequence.has_own_queries and not layout.cross:
            raise ValueError("outside a `cross` file, --at takes no --queries or query_document_ids")
        _show_query(layout, sequence, at, head, size, output)
        return
    cells = size or (_PICTURE_CELLS if output else _TERMINAL_CELLS)
    drawn = panels(layout, sequence, cells, head, _read_zoom(query_zoom, queries), _read_zoom(key_zoom, n))

    if output:
        from attnspec.drawing import pictures

        _write(output, pictures.masks(layout, drawn, _file_format(output), passes))
        return
    common.say(f"{lengths_text(n, queries, layout.cross)}; queries run down, and keys across\n")
    for kind in kinds(layout):
        if not kind.first.attends:
            common.say(f"{kind.name}: {kind.first}\n", style="bold")
    has_colour = common.out.color_system is not None and not common.out.no_color
    for panel in drawn:
        common.out.print(panel.text(passes, has_colour), end="\n\n", soft_wrap=True)
    if drawn:
        common.say(LEGEND)
    if note := left_out(layout):
        common.say(note)


def _show_query(
    layout: Layout, sequence: TokenSequence, at: str, head: int, size: int | None, output: Path | None
) -> None:
    """Draws on the file's grid what the query of `--at` sees."""
    grid = layout.grid
    if grid is None:
        raise ValueError("--at draws on the file's `grid`, and it has none: try --queries A:B")
    if "=" in at:
        query = position_of(grid, common.read_settings(at.split(","), "--at"))
    else:
        query = common.read_number(at)
    views = query_views(layout, grid, sequence, query, head)
    if not views:
        raise ValueError("--at has nothing to draw: no layer has attention")
    if output:
        from attnspec.drawing import pictures

        _write(output, pictures.on_grid(layout, grid, views, _file_format(output)))
        return
    for view in views:
        cells = size or (_TERMINAL_CELLS if len(view.frames) == 1 else _FRAME_CELLS)
        common.out.print(view.text(cells, common.out.width), end="\n\n", soft_wrap=True)
    common.say(GRID_LEGEND)
    if note := left_out(layout):
        common.say(note)


def _read_query_options(texts: list[str]) -> tuple[int | None, str | None]:
    """Returns what the repeated `--queries` gives: their number, and the `A:B` to zoom in on."""
    counts = [common.read_number(text) for text in texts if ":" not in text]
    zooms = [text for text in texts if ":" in text]
    if len(counts) > 1 or len(zooms) > 1 or min(counts, default=1) < 1:
        raise ValueError(
            f"got --queries {', '.join(texts)}; expected a number from 1, a range A:B, or one of each"
        )
    return next(iter(counts), None), next(iter(zooms), None)


def _read_zoom(text: str | None, n: int) -> range | None:
    """Returns the tokens that `A:B` names among `n`. Either end may be left out."""
    if text is None:
        return None
    start, colon, stop = (part.strip() for part in text.partition(":"))
    if not colon:
        raise ValueError(f"got the range {text!r}; expected A:B, such as 4k:5k")
    return range(common.read_number(start) if start else 0, common.read_number(stop) if stop else n)


def _file_format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    common.say(f"wrote {path}")


def report_command(
    *,
    files: common.Files = None,
    texts: common.Texts = None,
    model: models.Model = None,
    part: models.Part = None,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The page to write.")
    ] = _REPORT_PATH,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="What `eval` or `fit` printed with --json: adds quality against cache."
        ),
    ] = None,
    seq: common.Length = None,
    queries: common.Queries = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    options: common.CostOptions,
) -> None:
    """Write one self-contained HTML page: layers, masks, cost against length, cache and reach.

    Figures are for --seq, and curves run up to it. It defaults to the length of --inputs, the grid or
    --results, or else to 128k. With --model, its own pattern comes first.
    """
    named = common.read_layouts(files, texts, settings)
    if not named and model is None:
        raise ValueError("expected one or more pattern files, or -e 'TEXT', or --model")
    if settings and not named:
        raise ValueError(models.NO_LETS)
    if _file_format(output) not in ("html", "htm"):  # as `-o *.attn` would write over a pattern
        raise ValueError(f"got -o {output}; expected a name that ends in .html")
    measured = None if results is None else read_measured(results)
    require("matplotlib")
    if model_layout := models.imported(model, part):
        named = [(str(model), model_layout)] + [
            # Its source stays, so that the page shows each file as it was written.
            (name, replace(models.fitted(layout, model_layout, str(model)), source=layout.source))
            for name, layout in named
        ]

    # One `--inputs` and one `--links` serve all the files, so each name needs only one that uses it.
    arrays = read_inputs(inputs, (layer for _, layout in named for layer in layout))
    if unused := sorted(arrays.inputs.keys() - {name for _, layout in named for name in layout.inputs}):
        raise ValueError(f"got inputs {unused}, which no pattern declares")
    widths = options.widths()
    if unused := sorted(widths.keys() - {name for _, layout in named for name in run_time_tables(layout)}):
        raise ValueError(f"got --links for {unused}, which no pattern follows at run time")
    ready, notes = _with_inputs_at_hand(named, arrays, widths)

    layers = [layer for _, layout in ready for layer in layout]
    n = seq or arrays.length(layers) or (measured.seq if measured else _REPORT_LENGTH)
    queries = queries or arrays.queries(layers) or n
    keywords = options.keywords() | arrays.documents | {"queries": queries}
    summaries: list[Summary] = []
    with common.progress() as update:
        for name, layout in ready:
            update(name, len(summaries), len(ready))
            declared = {key: array for key, array in arrays.inputs.items() if key in layout.inputs}
            links = _widths_of(layout, arrays, widths)
            try:
                summaries.append(summarize(name, layout, n, declared, links=links, **keywords))
            except ValueError as error:
                raise ValueError(f"{name}, at {lengths_text(n, queries, layout.cross)}: {error}") from None

    from attnspec.drawing.report import page

    for note in notes:
        common.note(note)
    _write(output, page(summaries, notes, measured).encode(errors="replace"))


def _with_inputs_at_hand(
    named: _NamedLayouts, arrays: InputArrays, widths: dict[str, int]
) -> tuple[_NamedLayouts, list[str]]:
    """Returns the layouts that lack no input, and notes on what was assumed and on the files left out.

    Raises ValueError if that leaves none.
    """
    ready = []
    incomplete = []
    notes = []
    for name, layout in named:
        layout, assumed_zero = without_optional_inputs(layout, [*arrays.inputs, *widths])
        notes += [f"{name}: {note}" for note in assumption_notes(assumed_zero)]
        missing = sorted({*arrays.missing(layout)} - _widths_of(layout, arrays, widths).keys())
        if missing:
            incomplete.append((name, missing))
        else:
            ready.append((name, layout))
    for name, missing in incomplete:
        if not ready:
            require_inputs(missing)
        notes.append(
            f"{name} is left out for want of its inputs, {', '.join(missing)}: give them with --inputs FILE."
        )
    return ready, notes


def _widths_of(layout: Layout, arrays: InputArrays, widths: dict[str, int]) -> dict[str, int]:
    """Returns the links in a row of each of the layout's tables: from `--links`, or from `index_topk`."""
    from_option = {name: widths[name] for name in run_time_tables(layout) & widths.keys()}
    return indexer_widths(layout, arrays.inputs) | from_option
