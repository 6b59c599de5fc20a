"""Masks in characters."""

from __future__ import annotations

from typing import Any

import numpy as np
from rich.text import Text

from attnspec.drawing.colours import PALETTE
from attnspec.drawing.frames import Frame, View
from attnspec.drawing.panels import Panel

LEGEND = "█ every pair of the cell   ▓ over half   ▒ over 1 in 16   ░ some   · none"
GRID_LEGEND = "[] the query   " + LEGEND.replace("pair", "key")

_SHADES = ("· ", "░░", "▒▒", "▓▓", "██")  # two characters are about as wide as one is high


def draw(panel: Panel, by_pass: bool = False, colour: bool = True) -> Text:
    """Queries run down and keys across. Where passes cannot be told by colour, cells hold their numbers."""
    raster = panel.raster
    shades = _shades(raster.density)
    margin = len(f"{raster.query_edges[-1]:,}")
    first, last = f"{raster.key_edges[0]:,}", f"{raster.key_edges[-1] - 1:,}"
    text = Text(f"{panel.kind.name}: {panel.kind.first}\n", no_wrap=True)
    text.stylize("bold")
    text.append(f"{panel.caption}\n")
    text.append(f"{'':{margin}} {first} {last:>{max(2 * shades.shape[1] - len(first) - 1, 0)}}", "dim")
    for start, row, numbers in zip(raster.query_edges, shades, raster.main_pass, strict=False):
        text.append(f"\n{start:{margin},} ", "dim")
        for shade, number in zip(row, numbers, strict=True):
            style = PALETTE[number % len(PALETTE)] if by_pass else panel.kind.colour
            cell = f"{number + 1:<2}" if shade and by_pass and not colour else _SHADES[shade]
            text.append(cell, style if shade else "dim")
    for number, order in enumerate(raster.passes if by_pass else ()):
        text.append(f"\npass {number + 1}: {order}", PALETTE[number % len(PALETTE)])
    return text


def draw_view(view: View, cells: int, width: int) -> Text:
    """Frames of at most `cells` a side, as many side by side as fit in `width` characters."""
    rows, columns = view.frames[0].seen.shape
    step = -(-max(rows, columns) // cells)
    text = Text(no_wrap=True)
    text.append(f"{view.kind.name}: {view.kind.first}\n", "bold")
    text.append(view.caption + f"; a cell is {min(step, rows)}×{min(step, columns)} tokens" * (step > 1))
    drawn = [_frame_lines(frame, step, view.kind.colour) for frame in view.frames]
    pitch = max(len(line) for lines in drawn for line in lines) + 2
    across = max((width + 2) // pitch, 1)
    for first in range(0, len(drawn), across):
        for *lines, last in zip(*drawn[first : first + across], strict=True):
            text += Text.assemble("\n", *(line + " " * (pitch - len(line)) for line in lines), last)
    return text


def _frame_lines(frame: Frame, step: int, colour: str) -> list[Text]:
    shades = _shades(frame.shares(step))
    cells = [[(_SHADES[shade], colour if shade else "dim") for shade in row] for row in shades]
    if frame.query:
        cells[frame.query[0] // step][frame.query[1] // step] = "[]", "bold"
    return [Text(frame.label)] * bool(frame.label) + [Text.assemble(*row) for row in cells]


def _shades(share: Any) -> Any:
    return np.searchsorted([0, 1 / 16, 1 / 2], share) + (share == 1)
