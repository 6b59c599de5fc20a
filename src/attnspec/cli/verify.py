"""`attnspec verify`."""

from __future__ import annotations

import tempfile
from typing import Annotated

import typer

from attnspec.cli import common


def command(
    file: common.File = None,
    text: common.Text = None,
    settings: common.Settings = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Test this backend. May be repeated. Default: all that can run."),
    ] = None,
    examples: Annotated[
        int | None,
        common.number_option("--examples", help="Cases to draw for each distinct layer. Default: 30."),
    ] = None,
    seed: Annotated[int | None, common.number_option("--seed", help="Repeat a run.", minimum=0)] = None,
    as_json: common.Json = False,
) -> None:
    """Property-test the pattern on every backend: its mask, values, gradients and laws."""
    layout = common.read_layout(file, text, settings)

    from hypothesis.configuration import set_hypothesis_home_dir

    from attnspec.testing.runner import EXAMPLES, verify

    with tempfile.TemporaryDirectory() as scratch, common.progress() as update:
        set_hypothesis_home_dir(scratch)  # or it leaves a folder in the working directory
        try:
            report = verify(layout, backend or None, examples or EXAMPLES, seed, progress=update)
        finally:
            set_hypothesis_home_dir(None)

    if as_json:
        common.print_json(report.as_dict())
    else:
        table = common.table(">layer", "backend", ">cases", ">longest", "checked", "in")
        for each in report.covered:
            counts = str(each.cases), f"{each.lengths[-1]:,}"
            table.add_row(
                str(each.layer), each.backend, *counts, ", ".join(each.checks), ", ".join(each.dtypes)
            )
        common.out.print(table)
        for gap in report.not_covered:
            common.say(f"not covered: {gap}")
        for failure in report.failures:
            common.say(f"\n{failure}\n")
        common.say(report.verdict, style="green" if report.ok else "red")
    if not report.ok:
        raise typer.Exit(common.DIFFERENCE)
