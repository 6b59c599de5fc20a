"""Perplexity by position and recall by distance, a line for each pattern."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, PercentFormatter

from attnspec.hf.evaluate.metrics import Figures

_MARKERS = "os^Dv<>p"  # lines often coincide


def check_destination(path: Path) -> None:
    """Measuring takes minutes, so a path that cannot be written is refused first."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"{path}: expected a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")


def save(path: Path, results: Sequence[Figures]) -> None:
    distances = list(results[0].recall)
    figure = Figure(figsize=(10 if distances else 6, 4.5), layout="constrained")
    panels = figure.subplots(1, 2 if distances else 1, squeeze=False)[0]
    for index, figures in enumerate(results):
        for panel, points in zip(panels, (figures.perplexity_by_position, figures.recall), strict=False):
            panel.plot(
                list(points), list(points.values()), marker=_MARKERS[index % len(_MARKERS)], fillstyle="none"
            )
        if distances:
            ends = zip(*figures.intervals.recall.values(), strict=True)
            panels[1].fill_between(distances, *ends, color=panels[1].lines[-1].get_color(), alpha=0.1, lw=0)
    panels[0].set(xlabel="position in the text (tokens)", ylabel="perplexity", yscale="log")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter(LogFormatter())
    if distances:
        panels[1].set_xscale("log", base=2)
        panels[1].set_xticks(distances, [f"{distance:,}" for distance in distances])
        panels[1].set(xlabel="distance to the fact (tokens)", ylabel="facts recalled", ylim=(-0.05, 1.05))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    names = [textwrap.fill(each.name, 40) for each in results]
    legend = figure.legend(panels[0].lines, names, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=150)
