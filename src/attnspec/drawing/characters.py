"""Masks in characters."""

from __future__ import annotations

import numpy as np
from rich.text import Text

from attnspec.drawing.panels import PALETTE, Panel

LEGEND = "█ every pair of the cell   ▓ over half   ▒ over 1 in 16   ░ some   · none"

_SHADES = ("· ", "░░", "▒▒", "▓▓", "██")  # two characters are about as wide as one is high


def draw(panel: Panel, by_pass: bool = False, colour: bool = True) -> Text:
    """Queries run down and keys across. Where passes cannot be told by colour, cells hold their numbers."""
    grid = panel.grid
    shades = np.searchsorted([0, 1 / 16, 1 / 2], grid.density) + (grid.density == 1)
    margin = len(f"{grid.query_edges[-1]:,}")
    first, last = f"{grid.key_edges[0]:,}", f"{grid.key_edges[-1] - 1:,}"
    text = Text(f"{panel.kind.name}: {panel.kind.first}\n", no_wrap=True)
    text.stylize("bold")
    text.append(f"{panel.caption}\n")
    text.append(f"{'':{margin}} {first} {last:>{max(2 * shades.shape[1] - len(first) - 1, 0)}}", "dim")
    for start, row, numbers in zip(grid.query_edges, shades, grid.main_pass, strict=False):
        text.append(f"\n{start:{margin},} ", "dim")
        for shade, number in zip(row, numbers, strict=True):
            style = PALETTE[number % len(PALETTE)] if by_pass else panel.kind.colour
            cell = f"{number + 1:<2}" if shade and by_pass and not colour else _SHADES[shade]
            text.append(cell, style if shade else "dim")
    for number, order in enumerate(grid.passes if by_pass else ()):
        text.append(f"\npass {number + 1}: {order}", PALETTE[number % len(PALETTE)])
    return text
