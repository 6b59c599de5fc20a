"""Draws masks, grid views and charts with matplotlib. Each public function returns a PNG or SVG file's bytes.

`panels.py` says what a panel, a kind of layer and a view are. matplotlib is an optional extra, so call
`extras.require("matplotlib")` before importing this module.
"""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from attnspec.analysis.wording import layers_name, length_text
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Grid, Layout
from attnspec.drawing.panels import INK, PALETTE, Frame, LayerKind, Panel, QueryView, kinds, left_out
from attnspec.drawing.summary import Estimate

_FAINT = "#5b6573"
_RULE = "#d5dae1"
_STYLE = {
    "text.parse_math": False,  # a user's `$` is no formula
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
# A decorator: while the function draws, this style holds in place of the user's own settings.
_in_our_style = matplotlib.style.context(["default", _STYLE])

_PANELS_ACROSS = 4
_FRAMES_ACROSS = 6
_LEGEND_PASSES = 6
_OUTLINED = 64  # tokens a side, up to which a frame shows each token's square

# In inches.
_SIDE = 3.2  # of a mask
_LEFT = 0.85  # the room for its ticks
_LINE = 0.18  # a line of text


class Curve(NamedTuple):
    """One line of a chart against the length."""

    name: str
    lengths: list[int]
    values: list[float]
    colour: str
    dashed: bool = False


@_in_our_style
def masks(layout: Layout, panels: list[Panel], file_format: str, by_pass: bool) -> bytes:
    """Returns a "png" or "svg" of the panels in rows, under a strip with a box for each layer.

    With `by_pass`, a cell has the colour of the plan's pass that holds most of its pairs.
    """
    titles = [textwrap.wrap(str(panel.kind.first), 38, max_lines=4, placeholder=" …") for panel in panels]
    legends = [_pass_labels(panel) if by_pass else [] for panel in panels]
    # Colours stand for passes or for kinds of layer, never both.
    has_strip = not panels or (len(layout) > 1 and not by_pass)
    notes = textwrap.wrap(left_out(layout), 110)
    if has_strip and not all(layer.attends for layer in layout):
        notes.append("Grey layers have no attention.")

    # Everything is placed by hand, in inches from the top left, so that a mask is always the same size.
    columns = min(len(panels), _PANELS_ACROSS) or 1
    rows = -(-len(panels) // columns)
    heading_lines = (
        len(title) + len(_name_lines(panel.kind)) - 1 for title, panel in zip(titles, panels, strict=True)
    )
    legend_lines = (len("\n".join(labels).splitlines()) for labels in legends)
    above = 0.55 + _LINE * max(heading_lines, default=0)
    below = 0.55 + _LINE * max(legend_lines, default=0)
    aspect = panels[0].aspect if panels else 1
    mask_width = _SIDE / max(aspect, 1)
    mask_height = _SIDE * min(aspect, 1)
    row_height = above + mask_height + below
    strip_height = 0.55 if has_strip else 0
    width = (_LEFT + _SIDE) * columns + 0.3
    height = strip_height + row_height * rows + _LINE * len(notes)

    figure = Figure((width, height))

    def add_axes(left: float, top: float, across: float, down: float) -> Axes:
        return figure.add_axes((left / width, 1 - (top + down) / height, across / width, down / height))

    if has_strip:
        _draw_strip(add_axes(_LEFT, 0.12, width - _LEFT - 0.3, 0.2), layout)
    for number, (panel, title, labels) in enumerate(zip(panels, titles, legends, strict=True)):
        row, column = divmod(number, columns)
        left = _LEFT + (_LEFT + _SIDE) * column
        top = strip_height + above + row_height * row
        _draw_mask(add_axes(left, top, mask_width, mask_height), panel, title, labels, by_pass)
    figure.text(_LEFT / width, 0.06 / height, "\n".join(notes), size=8, color=_FAINT, va="bottom")
    return _saved(figure, file_format)


@_in_our_style
def on_grid(layout: Layout, grid: Grid, views: list[QueryView], file_format: str) -> bytes:
    """Returns a "png" or "svg" of the views. They stand side by side if each is one frame, or else stack."""
    most_frames = max(len(view.frames) for view in views)
    frames_across = min(most_frames, _FRAMES_ACROSS)
    frames_down = -(-most_frames // frames_across)
    views_across = min(len(views), _PANELS_ACROSS) if most_frames == 1 else 1
    views_down = -(-len(views) // views_across)

    frame_width = _SIDE if frames_across < 3 else _SIDE / 2
    view_width = frames_across * frame_width + 0.6
    characters = int(12 * view_width)  # in a line of a title
    titles = [
        _name_lines(view.kind, characters)
        + textwrap.wrap(str(view.kind.first), characters, max_lines=4, placeholder=" …")
        + textwrap.wrap(view.caption, characters)
        for view in views
    ]
    title_lines = max(map(len, titles))
    rows, columns = views[0].frames[0].seen.shape
    frame_height = frame_width * np.clip(rows / columns, 0.1, 1.5)
    view_height = frames_down * (frame_height + 0.25) + 0.4 + _LINE * title_lines
    y_name, x_name = ("", *grid.axes)[-2:]

    figure = Figure((view_width * views_across, view_height * views_down), layout="constrained")
    subfigures = figure.subfigures(views_down, views_across, squeeze=False).flat
    for subfigure, view, title in zip(subfigures, views, titles, strict=False):
        padded_title = "\n".join(title) + "\n" * (title_lines - len(title))
        subfigure.suptitle(padded_title, x=0.02, ha="left", family="monospace", size=9)
        places = subfigure.add_gridspec(frames_down, frames_across)
        for number, frame in enumerate(view.frames):
            axes = subfigure.add_subplot(places[divmod(number, frames_across)])
            _draw_frame(axes, frame, view.kind.colour)
            is_leftmost = number % frames_across == 0
            is_lowest = number + frames_across >= len(view.frames)
            axes.tick_params(labelleft=is_leftmost, labelbottom=is_lowest)
            axes.set(xlabel=x_name if is_lowest else "", ylabel=y_name if is_leftmost else "")
    if note := left_out(layout):
        figure.supxlabel(note, size=8, color=_FAINT)
    return _saved(figure, file_format)


@_in_our_style
def against_length(curves: list[Curve], tick_text: Callable[[float], str], base: int, wide: bool) -> bytes:
    """Returns an SVG of the curves, with both axes logarithmic. The values' ticks are powers of `base`."""
    figure, axes = _chart("tokens in the sequence", tick_text, wide)
    for _, lengths, values, colour, dashed in curves:
        heights = np.array(values, float)
        heights[heights <= 0] = np.nan  # a logarithmic axis has no place for them
        style, layer = ("--", 2) if dashed else ("o-", 3)
        axes.plot(lengths, heights, style, color=colour, linewidth=1.8, markersize=3, zorder=layer)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=base)
    # A new scale brings formatters of its own.
    axes.xaxis.set_major_formatter(lambda x, _: length_text(round(x)))
    axes.yaxis.set_major_formatter(lambda y, _: tick_text(y))
    axes.minorticks_off()
    return _saved(figure, "svg")


@_in_our_style
def within_hops(hops: Ints, colour: str) -> bytes:
    """Returns an SVG of the share of tokens that need at most 1, 2, … hops. `hops` is from `reach`."""
    shares = np.cumsum(np.bincount(hops[hops >= 0], minlength=5))[1:] / len(hops)
    steps = np.arange(1, len(shares) + 1)
    figure, axes = _chart("hops, at most", lambda share: f"{100 * share:.0f}%")
    if len(steps) > 64:  # too many for bars
        axes.fill_between(steps, shares, color=colour, linewidth=0)
    else:
        is_needed = steps <= max(hops.max(), 1)
        axes.bar(steps[is_needed], shares[is_needed], width=0.7, color=colour)
    axes.set(xlim=(0.4, len(steps) + 0.6), ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _saved(figure, "svg")


@_in_our_style
def against_cache(
    points: list[tuple[float, Estimate, str]], tick_text: Callable[[float], str], least_top: float
) -> bytes:
    """Returns an SVG of points with error bars. Each is a share of the cache, a figure and a colour."""
    figure, axes = _chart("cache, of the model's own", tick_text)
    for share, (value, low, high), colour in points:
        axes.vlines(share, low, high, color=colour, linewidth=1.5)
        axes.plot(share, value, "o", color=colour, markersize=6, clip_on=False, zorder=3)
    axes.update_datalim([(0, 0), (1, least_top)])
    axes.autoscale_view()
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:.0%}")
    return _saved(figure, "svg")


def _chart(x_name: str, tick_text: Callable[[float], str], wide: bool = False) -> tuple[Figure, Axes]:
    """Returns an empty chart for the report. `tick_text` labels its vertical axis."""
    figure = Figure((5.3, 3) if wide else (3.5, 2.4), layout="constrained")
    axes = figure.add_subplot(xlabel=x_name, axisbelow=True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y")
    axes.yaxis.set_major_formatter(lambda y, _: tick_text(y))
    return figure, axes


def _saved(figure: Figure, file_format: str) -> bytes:
    """Returns the figure as a file with no date or version in it."""
    omitted = ["Software"] if file_format == "png" else ["Creator", "Date", "Format", "Type"]
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=160, metadata=dict.fromkeys(omitted))
    return buffer.getvalue()


def _draw_strip(axes: Axes, layout: Layout) -> None:
    """Draws a box for each layer, in the colour of its kind."""
    gap = 1.5 if len(layout) <= 128 else 0
    for kind in kinds(layout):
        boxes = [(layer.number - 0.5, 1) for layer in kind.layers]
        axes.broken_barh(boxes, (0, 1), facecolor=kind.colour, edgecolor="white", linewidth=gap)
    axes.set(xlim=(-0.5, len(layout) - 0.5), ylim=(0, 1), yticks=[], frame_on=False)
    axes.set_ylabel("layer", rotation=0, ha="right", va="center")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.tick_params(length=0)


def _draw_mask(axes: Axes, panel: Panel, title: list[str], pass_labels: list[str], by_pass: bool) -> None:
    """Draws one panel under the lines of its title, and above a legend of any `pass_labels`."""
    keys = panel.raster.key_edges
    queries = panel.raster.query_edges
    extent = (keys[0], keys[-1], queries[-1], queries[0])
    axes.imshow(panel.pixels(by_pass), extent=extent, aspect="auto", interpolation="none")
    axes.set(xlabel="key", ylabel="query")
    axes.spines[:].set_position(("outward", 1))  # or the frame would hide the first keys
    _set_token_ticks(axes.xaxis, keys, is_short=panel.aspect > 2)
    _set_token_ticks(axes.yaxis, queries, is_short=panel.aspect < 0.5)
    subtitle = [*_name_lines(panel.kind), panel.caption]
    axes.set_title(
        "\n".join(title), loc="left", pad=11 + 10 * len(subtitle), family="monospace", size=9, weight="bold"
    )
    axes.text(0, 1.02, "\n".join(subtitle), transform=axes.transAxes, size=8, color=_FAINT, va="bottom")
    if pass_labels:
        colours = [*PALETTE[:_LEGEND_PASSES], "white"]  # the last is for "and N more"
        patches = [Patch(color=colours[number], label=label) for number, label in enumerate(pass_labels)]
        corner = -0.03, -0.13 / min(panel.aspect, 1)
        axes.legend(handles=patches, loc="upper left", bbox_to_anchor=corner, frameon=False, fontsize=8)


def _set_token_ticks(axis: Axis, edges: Ints, is_short: bool) -> None:
    """Puts ticks at the multiples of a power of two: in up to four steps, or two on a short side."""
    power_past_span = int(edges[-1] - edges[0] - 1).bit_length()
    step = 1 << max(power_past_span - (1 if is_short else 2), 0)
    ticks = range(-(-edges[0] // step) * step, edges[-1] + 1, step)
    axis.set_ticks(ticks, [length_text(tick) for tick in ticks])


def _draw_frame(axes: Axes, frame: Frame, colour: str) -> None:
    """Draws the keys that the query sees in that colour, and the query as a dot."""
    rows, columns = frame.seen.shape
    has_square_tokens = 0.1 <= rows / columns <= 1.5
    axes.imshow(
        frame.seen,
        cmap=ListedColormap(["#f1f3f6", colour]),
        vmin=0,
        vmax=1,
        aspect="equal" if has_square_tokens else "auto",
        interpolation="none",
    )
    if max(rows, columns) <= _OUTLINED:
        axes.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, "white", linewidth=0.3)
        axes.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.3)
    if frame.query:
        row, column = frame.query
        axes.plot(column, row, "o", color="white", markeredgecolor=INK, markersize=4, clip_on=False)
    axes.set_title(frame.label, size=8, color=_FAINT, pad=3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def _name_lines(kind: LayerKind, width: int = 50) -> list[str]:
    """Returns the layers' numbers in lines of that width. Any past twenty lines are only counted."""
    return textwrap.wrap(layers_name(kind.layers, 20 * width), width, break_on_hyphens=False)


def _pass_labels(panel: Panel) -> list[str]:
    """Returns the lines of a legend: how each of the first few passes orders its tokens."""
    orders = panel.raster.passes
    labels = [textwrap.fill(order, 42, max_lines=2, placeholder=" …") for order in orders[:_LEGEND_PASSES]]
    if len(orders) > _LEGEND_PASSES:
        labels.append(f"and {len(orders) - _LEGEND_PASSES} more passes")
    return labels
