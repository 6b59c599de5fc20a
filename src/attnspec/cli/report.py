"""`attnspec report`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from attnspec.analysis.costs import indexer_widths, run_time_tables, without_optional_inputs
from attnspec.analysis.wording import assumption_notes, lengths_text
from attnspec.cli import common, measures, models
from attnspec.compiler.layout import Layout
from attnspec.drawing.measured import read_measured
from attnspec.drawing.summary import Summary, summarize
from attnspec.extras import require

LENGTH = 131072


def command(
    files: measures.Files = None,
    texts: measures.Texts = None,
    model: models.Model = None,
    part: models.Part = None,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="What `eval` or `fit` printed with --json: adds quality against cache."
        ),
    ] = None,
    seq: measures.Length = None,
    queries: common.Queries = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    links: measures.Links = None,
    heads: common.Heads = None,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = None,
    d_model: measures.DModel = None,
    layer_params: measures.LayerParams = None,
    dtype: measures.Dtype = "bfloat16",
    exact: measures.Exact = False,
) -> None:
    """Write one self-contained HTML page: layers, masks, cost against length, cache and reach.

    Figures are for --seq, and curves run up to it. It defaults to the length of --inputs, the grid or
    --results, or else to 128k. With --model, its own pattern comes first.
    """
    named = measures.read_layouts(files, texts, settings)
    if not named and model is None:
        raise ValueError("expected one or more pattern files, or -e 'TEXT', or --model")
    if settings and not named:
        raise ValueError(models.NO_LETS)
    if output.suffix.lower() not in (".html", ".htm"):  # as `-o *.attn` would write over a pattern
        raise ValueError(f"got -o {output}; expected a name that ends in .html")
    measured = None if results is None else read_measured(results)
    require("matplotlib")
    if theirs := models.imported(model, part):
        # The page shows each file as it was written.
        fitted = [(name, replace(models.fitted(x, theirs, str(model)), source=x.source)) for name, x in named]
        named = [(str(model), theirs), *fitted]
    given = common.read_inputs(inputs, (layer for _, layout in named for layer in layout))
    used = measures.declared_by((layout for _, layout in named), given)
    if unknown := sorted(given.inputs.keys() - used.keys()):
        raise ValueError(f"got inputs {unknown}, which no pattern declares")
    widths = common.read_settings(links, "--links")
    if unknown := sorted(widths.keys() - {x for _, layout in named for x in run_time_tables(layout)}):
        raise ValueError(f"got --links for {unknown}, which no pattern follows at run time")

    def widths_for(layout: Layout) -> dict[str, int]:
        named_here = {name: widths[name] for name in run_time_tables(layout) & widths.keys()}
        return indexer_widths(layout, given.inputs) | named_here

    def lacking(layout: Layout) -> list[str]:
        return sorted({*given.missing(layout)} - widths_for(layout).keys())

    notes: list[str] = []
    for index, (name, layout) in enumerate(named):
        layout, assumed_zero = without_optional_inputs(layout, [*given.inputs, *widths])
        named[index] = name, layout
        notes += (f"{name}: {note}" for note in assumption_notes(assumed_zero))
    ready = [(name, layout) for name, layout in named if not lacking(layout)]
    if not ready:
        common.require_inputs(lacking(named[0][1]))
    notes += [
        f"{name} is left out for want of its inputs, {', '.join(missing)}: give them with --inputs FILE."
        for name, layout in named
        if (missing := lacking(layout))
    ]
    layers = [layer for _, layout in ready for layer in layout]
    n = seq or measures.own_length(given, layers) or (measured.seq if measured else LENGTH)
    queries = queries or measures.own_queries(given, layers) or n
    sizes = {"kv_heads": kv_heads, "head_dim": head_dim, "d_model": d_model, "layer_params": layer_params}
    summaries: list[Summary] = []
    with common.progress() as update:
        for name, layout in ready:
            update(name, len(summaries), len(ready))
            own = measures.declared_by([layout], given)
            try:
                summaries.append(
                    summarize(
                        name,
                        layout,
                        n,
                        own,
                        given.document_ids,
                        heads,
                        queries,
                        given.query_document_ids,
                        widths_for(layout),
                        dtype=dtype,
                        estimate=not exact,
                        **sizes,
                    )
                )
            except ValueError as error:
                raise ValueError(f"{name}, at {lengths_text(n, queries, layout.cross)}: {error}") from None

    from attnspec.drawing.report import page

    output.write_bytes(page(summaries, notes, measured).encode(errors="replace"))
    for note in notes:
        typer.echo(f"note: {note}", err=True)
    common.say(f"wrote {output}")
