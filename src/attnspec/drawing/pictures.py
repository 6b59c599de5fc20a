"""Masks and charts, drawn by matplotlib. Call `extras.require("matplotlib")` before importing this."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from attnspec.analysis.wording import layers_name, length_text
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Grid, Layout
from attnspec.drawing.colours import INK, PALETTE
from attnspec.drawing.frames import Frame, View
from attnspec.drawing.measured import Estimate
from attnspec.drawing.panels import LayerKind, Panel, kinds, left_out

_FAINT, _RULE = "#5b6573", "#d5dae1"
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "attnspec",  # the same drawing makes the same file
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _FAINT,
    "grid.color": "#e9ecf0",
    "xtick.color": _RULE,
    "ytick.color": _RULE,
    "xtick.labelcolor": _FAINT,
    "ytick.labelcolor": _FAINT,
}
_COLUMNS = 4
_LEGEND_PASSES = 6
_FRAMES_ACROSS = 6
_OUTLINED = 64  # tokens a side, up to which a frame shows each token's square
_SIDE, _LEFT, _LINE = 3.2, 0.85, 0.18  # inches: a mask, the room for its ticks, and a line of text


class Line(NamedTuple):
    x: list[int]
    y: list[float]
    colour: str
    dashed: bool = False


def masks(layout: Layout, panels: list[Panel], kind: str, by_pass: bool) -> bytes:
    """A file of that kind, "png" or "svg": the strip of layers, and under it the panels."""
    columns = min(len(panels), _COLUMNS) or 1
    rows = -(-len(panels) // columns)
    titles = [textwrap.wrap(str(panel.kind.first), 38, max_lines=4, placeholder=" …") for panel in panels]
    legends = [_pass_labels(panel) * by_pass for panel in panels]
    headings = (
        len(title) + len(_name_lines(panel.kind)) - 1 for title, panel in zip(titles, panels, strict=True)
    )
    above = 0.55 + _LINE * max(headings, default=0)
    below = 0.55 + _LINE * max((len("\n".join(labels).splitlines()) for labels in legends), default=0)
    # Colours stand for passes or for kinds of layer, never both.
    striped = not panels or (len(layout) > 1 and not by_pass)
    notes = textwrap.wrap(left_out(layout), 110)
    if striped and not all(layer.attends for layer in layout):
        notes.append("Grey layers have no attention.")
    top = 0.55 * striped
    aspect = panels[0].aspect if panels else 1
    wide, high = _SIDE / max(aspect, 1), _SIDE * min(aspect, 1)
    width, height = (_LEFT + _SIDE) * columns + 0.3, top + (above + high + below) * rows + _LINE * len(notes)
    with _figure(width, height) as figure:

        def place(left: float, top: float, across: float, down: float) -> Axes:
            return figure.add_axes((left / width, 1 - (top + down) / height, across / width, down / height))

        if striped:
            _strip(place(_LEFT, 0.12, width - _LEFT - 0.3, 0.2), layout)
        for at, (panel, title, labels) in enumerate(zip(panels, titles, legends, strict=True)):
            row, column = divmod(at, columns)
            corner = _LEFT + (_LEFT + _SIDE) * column, top + above + (above + high + below) * row
            _mask(place(*corner, wide, high), panel, title, labels, by_pass)
        figure.text(_LEFT / width, 0.06 / height, "\n".join(notes), size=8, color=_FAINT, va="bottom")
        return _file(figure, kind)


def on_grid(layout: Layout, grid: Grid, views: list[View], kind: str) -> bytes:
    """A file of that kind. Layers stand side by side if each is one frame; else their frames do."""
    rows, columns = views[0].frames[0].seen.shape
    most = max(len(view.frames) for view in views)
    across = min(most, _FRAMES_ACROSS)
    down, beside = -(-most // across), min(len(views), _COLUMNS) if most == 1 else 1
    side = _SIDE if across < 3 else _SIDE / 2
    width = across * side + 0.6
    titles = [
        _name_lines(view.kind, int(12 * width))
        + textwrap.wrap(str(view.kind.first), int(12 * width), max_lines=4, placeholder=" …")
        + textwrap.wrap(view.caption, int(12 * width))
        for view in views
    ]
    height = down * (side * np.clip(rows / columns, 0.1, 1.5) + 0.25) + 0.4 + _LINE * max(map(len, titles))
    stacked = -(-len(views) // beside)
    with _figure(width * beside, height * stacked, layout="constrained") as figure:
        parts = figure.subfigures(stacked, beside, squeeze=False).flat
        for part, view, title in zip(parts, views, titles, strict=False):
            title += [""] * (max(map(len, titles)) - len(title))
            part.suptitle("\n".join(title), x=0.02, ha="left", family="monospace", size=9)
            cells = part.add_gridspec(down, across)
            for at, frame in enumerate(view.frames):
                axes = part.add_subplot(cells[divmod(at, across)])
                _frame(axes, frame, view.kind.colour)
                is_first, is_last = at % across == 0, at + across >= len(view.frames)
                axes.tick_params(labelleft=is_first, labelbottom=is_last)
                axes.set(xlabel=grid.axes[-1] * is_last, ylabel=("", *grid.axes)[-2] * is_first)
        if note := left_out(layout):
            figure.supxlabel(note, size=8, color=_FAINT)
        return _file(figure, kind)


def pixels(panel: Panel) -> bytes:
    """A PNG with a pixel for each cell."""
    buffer = io.BytesIO()
    imsave(buffer, panel.pixels(), format="png", origin="upper")
    return buffer.getvalue()


def against_length(lines: list[Line], label: Callable[[float], str], base: int, wide: bool) -> bytes:
    """An SVG with both axes logarithmic. Ticks fall on powers of `base`."""
    with _chart("tokens in the sequence", label, wide) as (figure, axes):
        for x, y, colour, dashed in lines:
            shown = np.where(np.array(y, float) > 0, np.array(y, float), np.nan)
            style = "--" if dashed else "o-"
            axes.plot(x, shown, style, color=colour, linewidth=1.8, markersize=3, zorder=3 - dashed)
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=base)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: length_text(round(x))))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: label(y)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_locator(NullLocator())
        return _file(figure, "svg")


def within_hops(hops: Ints, colour: str) -> bytes:
    """An SVG of the share of tokens that reach a query in at most each number of hops."""
    within = np.cumsum(np.bincount(hops[hops >= 0], minlength=5))[1:] / len(hops)
    with _chart("hops, at most", lambda share: f"{100 * share:.0f}%") as (figure, axes):
        steps = np.arange(1, len(within) + 1)
        reached = steps <= max(hops.max(), 1)
        if len(steps) > 64:
            axes.fill_between(steps, within, color=colour, linewidth=0)
        else:
            axes.bar(steps[reached], within[reached], width=0.7, color=colour)
        axes.set(xlim=(0.4, len(steps) + 0.6), ylim=(0, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return _file(figure, "svg")


def against_cache(
    points: list[tuple[float, Estimate, str]], label: Callable[[float], str], top: float = 0
) -> bytes:
    """An SVG of points with error bars, each a share of the model's own cache, a figure and a colour."""
    with _chart("cache, of the model's own", label) as (figure, axes):
        for share, (value, low, high), colour in points:
            axes.vlines(share, low, high, color=colour, linewidth=1.5)
            axes.plot(share, value, "o", color=colour, markersize=6, clip_on=False, zorder=3)
        axes.update_datalim([(0, 0), (1, top)])
        axes.autoscale_view()
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:.0%}"))
        return _file(figure, "svg")


@contextmanager
def _figure(width: float, height: float, **keywords: Any) -> Iterator[Figure]:
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure((width, height), **keywords)


@contextmanager
def _chart(across: str, label: Callable[[float], str], wide: bool = False) -> Iterator[tuple[Figure, Axes]]:
    with _figure(*((5.3, 3) if wide else (3.5, 2.4)), layout="constrained") as figure:
        axes = figure.add_subplot(xlabel=across, axisbelow=True)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="y")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: label(y)))
        yield figure, axes


def _file(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    anonymous = {"Software": None} if kind == "png" else dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format=kind, dpi=160, metadata=anonymous)
    return buffer.getvalue()


def _strip(axes: Axes, layout: Layout) -> None:
    few = len(layout) <= 128
    for kind in kinds(layout):
        boxes = [(layer.number - 0.5, 1) for layer in kind.layers]
        axes.broken_barh(boxes, (0, 1), facecolor=kind.colour, edgecolor="white", linewidth=1.5 * few)
    axes.set(xlim=(-0.5, len(layout) - 0.5), ylim=(0, 1), yticks=[], frame_on=False)
    axes.set_ylabel("layer", rotation=0, ha="right", va="center")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.tick_params(length=0)


def _mask(axes: Axes, panel: Panel, title: list[str], labels: list[str], by_pass: bool) -> None:
    keys, queries = panel.raster.key_edges, panel.raster.query_edges
    extent = (keys[0], keys[-1], queries[-1], queries[0])
    axes.imshow(panel.pixels(by_pass), extent=extent, aspect="auto", interpolation="none")
    axes.set(xlabel="key", ylabel="query")
    axes.spines[:].set_position(("outward", 1))  # or the frame would hide the first keys
    for axis, edges, is_short in (
        (axes.xaxis, keys, panel.aspect > 2),
        (axes.yaxis, queries, panel.aspect < 0.5),
    ):
        step = 1 << max(int(edges[-1] - edges[0] - 1).bit_length() - 2 + is_short, 0)
        ticks = range(-(-edges[0] // step) * step, edges[-1] + 1, step)
        axis.set_ticks(ticks, [length_text(tick) for tick in ticks])
    lines = [*_name_lines(panel.kind), panel.caption]
    axes.set_title(
        "\n".join(title), loc="left", pad=11 + 10 * len(lines), family="monospace", size=9, weight="bold"
    )
    axes.text(
        0,
        1.02,
        "\n".join(lines),
        transform=axes.transAxes,
        size=8,
        color=_FAINT,
        va="bottom",
    )
    if labels:
        colours = [*PALETTE[: min(len(labels), _LEGEND_PASSES)], "white"]
        patches = [Patch(color=colour, label=label) for colour, label in zip(colours, labels, strict=False)]
        corner = -0.03, -0.13 / min(panel.aspect, 1)
        axes.legend(handles=patches, loc="upper left", bbox_to_anchor=corner, frameon=False, fontsize=8)


def _name_lines(kind: LayerKind, width: int = 50) -> list[str]:
    """Returns the layers' numbers in lines of that width. Any past twenty lines are only counted."""
    return textwrap.wrap(layers_name(kind.layers, 20 * width), width, break_on_hyphens=False)


def _frame(axes: Axes, frame: Frame, colour: str) -> None:
    rows, columns = frame.seen.shape
    aspect: Any = "equal" if 0.1 <= rows / columns <= 1.5 else "auto"
    shades = ListedColormap(["#f1f3f6", colour])
    axes.imshow(frame.seen, cmap=shades, vmin=0, vmax=1, aspect=aspect, interpolation="none")
    if max(rows, columns) <= _OUTLINED:
        axes.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, "white", linewidth=0.3)
        axes.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.3)
    if frame.query:
        axes.plot(*frame.query[::-1], "o", color="white", markeredgecolor=INK, markersize=4, clip_on=False)
    axes.set_title(frame.label, size=8, color=_FAINT, pad=3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def _pass_labels(panel: Panel) -> list[str]:
    orders = panel.raster.passes
    labels = [textwrap.fill(order, 42, max_lines=2, placeholder=" …") for order in orders[:_LEGEND_PASSES]]
    return labels + [f"and {len(orders) - len(labels)} more passes"] * (len(orders) > len(labels))
