"""Draws the panels and views of `panels.py` in block characters, for the terminal. It needs no matplotlib."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from attnspec.compiler.batch import Ints
from attnspec.drawing.panels import PALETTE, Frame, Panel, QueryView

LEGEND = "█ every pair of the cell   ▓ over half   ▒ over 1 in 16   ░ some   · none"
GRID_LEGEND = "[] the query   " + LEGEND.replace("pair", "key")

_SHADES = ("· ", "░░", "▒▒", "▓▓", "██")  # two characters are about as wide as one is high
_GAP = 2  # characters between two frames


def draw(panel: Panel, by_pass: bool = False, has_colour: bool = True) -> Text:
    """Returns the mask under its title, with queries running down and keys across.

    With `by_pass`, a cell shows which pass of the plan has most of its pairs: by colour, or else by number.
    """
    raster = panel.raster
    shades = _shades(raster.density)
    text = Text(f"{panel.kind.name}: {panel.kind.first}\n", no_wrap=True)
    text.stylize("bold")
    text.append(f"{panel.caption}\n")

    margin = len(f"{raster.query_edges[-1]:,}")  # for the queries' numbers
    first_key = f"{raster.key_edges[0]:,}"
    last_key = f"{raster.key_edges[-1] - 1:,}"
    room_for_last = 2 * shades.shape[1] - len(first_key) - 1
    text.append(f"{' ' * margin} {first_key} {last_key.rjust(room_for_last)}", "dim")

    for query, row, main_passes in zip(raster.query_edges[:-1], shades, raster.main_pass, strict=True):
        text.append(f"\n{query:{margin},} ", "dim")
        for shade, number in zip(row, main_passes, strict=True):
            if not shade:
                text.append(_SHADES[0], "dim")
            elif by_pass:
                text.append(_SHADES[shade] if has_colour else f"{number + 1:<2}", _pass_colour(number))
            else:
                text.append(_SHADES[shade], panel.kind.colour)
    if by_pass:
        for number, order in enumerate(raster.passes):
            text.append(f"\npass {number + 1}: {order}", _pass_colour(number))
    return text


def draw_view(view: QueryView, cells: int, width: int) -> Text:
    """Returns the frames, each of at most `cells` a side, with as many abreast as fit `width` characters."""
    rows, columns = view.frames[0].seen.shape
    step = -(-max(rows, columns) // cells)  # tokens along a cell's side
    text = Text(no_wrap=True)
    text.append(f"{view.kind.name}: {view.kind.first}\n", "bold")
    text.append(view.caption)
    if step > 1:
        text.append(f"; a cell is {min(step, rows)}×{min(step, columns)} tokens")

    frames = [_frame_lines(frame, step, view.kind.colour) for frame in view.frames]
    pitch = max(len(line) for lines in frames for line in lines) + _GAP
    abreast = max((width + _GAP) // pitch, 1)
    for start in range(0, len(frames), abreast):
        for *lines, last in zip(*frames[start : start + abreast], strict=True):
            text += Text.assemble("\n", *(line + " " * (pitch - len(line)) for line in lines), last)
    return text


def _frame_lines(frame: Frame, step: int, colour: str) -> list[Text]:
    """Returns any label of the frame, and a line for each row of its cells."""
    shades = _shades(frame.shares(step))
    cells = [[(_SHADES[shade], colour if shade else "dim") for shade in row] for row in shades]
    if frame.query:
        row, column = frame.query
        cells[row // step][column // step] = "[]", "bold"
    lines = [Text.assemble(*row) for row in cells]
    return [Text(frame.label), *lines] if frame.label else lines


def _shades(share: NDArray[np.float64]) -> Ints:
    """Returns each share's index into `_SHADES`, by the steps that LEGEND names."""
    return np.searchsorted([0, 1 / 16, 1 / 2], share) + (share == 1)


def _pass_colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]
