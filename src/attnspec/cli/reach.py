"""`attnspec reach`."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
import typer

from attnspec.analysis.costs import without_optional_inputs
from attnspec.analysis.influence import NEVER, Hop, check_traceable, trace
from attnspec.analysis.sequence import TokenSequence, group_indices
from attnspec.analysis.wording import assumption_notes, counted, runs_text, share_text
from attnspec.cli import common, measures, models
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Layout

LENGTH = 32768
_POSITIONS_WIDTH = 40
_ROWS_SHOWN = 12


def command(
    file: common.File = None,
    text: common.Text = None,
    model: models.Model = None,
    part: models.Part = None,
    seq: measures.Length = None,
    query: Annotated[
        int | None,
        common.number_option(
            "--to", "--query", help="The position that is influenced. Default: the last.", minimum=0
        ),
    ] = None,
    source: Annotated[
        int | None,
        common.number_option("--from", help="Print a shortest path from this position.", minimum=0),
    ] = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    heads: common.Heads = None,
    as_json: common.Json = False,
) -> None:
    """Find which tokens can influence a position through the stack, and in how few hops.

    At each layer information stays, or takes one hop on any head. The length defaults to that of --inputs
    or the grid, or else to 32k, or to as much more as the positions need.
    """
    layout, _ = models.read_layout(file, text, settings, model, part)
    check_traceable(layout)
    given = common.read_inputs(inputs, layout)
    layout, assumed_zero = without_optional_inputs(layout, given.inputs)
    common.require_inputs(given.missing(layout))
    for note in assumption_notes(assumed_zero):
        typer.echo(f"note: {note}", err=True)
    if given.query_document_ids is not None:
        raise ValueError("reach takes every token for a query, so it takes no query_document_ids")
    n = seq or measures.own_length(given, layout) or max(LENGTH, (query or 0) + 1, (source or 0) + 1)
    query = n - 1 if query is None else query
    sequence = TokenSequence(n, heads, given.inputs, given.document_ids)
    sequence.position("--to", query)
    sequence.position("--from", source or 0)
    hops, way = trace(layout, sequence, query, source)
    reached = int(np.count_nonzero(hops != NEVER))

    if as_json:
        by_hops = [
            {"hops": count, "tokens": len(at), "first": at[0], "last": at[-1]}
            for count, at in group_indices(hops)
        ]
        figures: dict[str, Any] = {"n": n, "query": query, "reached": reached, "by_hops": by_hops}
        if source is not None:
            figures |= {"source": source, "path": None if way is None else [*map(Hop._asdict, way)]}
        common.print_json(figures)
        return
    common.say(
        f"{reached:,} of {counted(n, 'token')} ({share_text(reached, n)}) can influence "
        f"token {query:,} through {counted(len(layout), 'layer')}, itself included"
    )
    _print_hops(hops)
    if source is not None:
        _print_path(layout, source, query, way)


def _print_hops(hops: Ints) -> None:
    rows = [
        [f"{count:,}", f"{len(at):,}", runs_text(at, _POSITIONS_WIDTH)] for count, at in group_indices(hops)
    ]
    never = [["never", *rows.pop(0)[1:]]] if hops.min() == NEVER else []
    if len(rows) > _ROWS_SHOWN:
        rows[_ROWS_SHOWN - 3 : -2] = [["…", "", ""]]
    table = common.table(">hops", ">tokens", "positions")
    for row in rows + never:
        table.add_row(*row)
    common.out.print(table)


def _print_path(layout: Layout, source: int, query: int, way: list[Hop] | None) -> None:
    if way is None:
        common.say(f"\ntoken {source:,} cannot influence token {query:,}")
        return
    common.say(f"\ntoken {source:,} reaches token {query:,} in {counted(len(way), 'hop')}")
    for hop in way:
        common.say(f"  layer {hop.layer}: {hop.key} -> {hop.query}  ({layout[hop.layer]})")
