"""`attnspec check`."""

from __future__ import annotations

from typing import Annotated

from attnspec.analysis.lint import lint
from attnspec.analysis.sequence import distinct_layers
from attnspec.analysis.wording import counted, direction, layers_name, numbers_text
from attnspec.cli import common, models


def command(
    file: common.File = None,
    text: common.Text = None,
    model: models.Model = None,
    part: models.Part = None,
    settings: common.Settings = None,
    seq: Annotated[
        int | None,
        common.number_option("--seq", help="The length. Default: the grid's, or past the pattern's sizes."),
    ] = None,
    queries: common.Queries = None,
    heads: common.Heads = None,
    as_json: common.Json = False,
) -> None:
    """Parse a pattern, list its layers, and warn of likely mistakes.

    It warns of queries that see nothing, of terms that have no effect or that causality cuts, and of
    conditions that need a bit mask. Warnings leave the exit status at 0.
    """
    layout, _ = models.read_layout(file, text, settings, model, part)
    groups = distinct_layers(layout)
    warnings = []
    with common.progress() as update:
        for done, group in enumerate(groups):
            update(f"layer {group[0].number}", done, len(groups))
            warnings += [(group, finding) for finding in lint(group[0], heads, seq, queries)]

    if as_json:
        common.print_json(
            {
                "causal": layout.causal,
                "cross": layout.cross,
                "inputs": layout.inputs,
                "layers": [str(layer) for layer in layout],
                "warnings": [
                    {"layers": [layer.number for layer in group], **finding._asdict()}
                    for group, finding in warnings
                ],
            }
        )
        return
    inputs = f"; inputs: {', '.join(layout.inputs)}" if layout.inputs else ""
    common.say(f"{counted(len(layout), f'{direction(layout)} layer')}{inputs}")
    table = common.table("layers", ">count", "pattern")
    for group in groups:
        table.add_row(numbers_text(group), str(len(group)), str(group[0]))
    common.out.print(table)
    for group, finding in warnings:
        common.say(f"warning: {layers_name(group)}: {finding.message}", style="yellow")
