"""Counts and runs of numbers, as people read them."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler.layout import Layer


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def runs_text(ascending: ArrayLike) -> str:
    """Such as `0-4, 6-10, …, 33`."""
    numbers = np.asarray(ascending)
    ends = np.flatnonzero(np.diff(numbers) > 1)
    runs = np.stack([numbers[np.append(0, ends + 1)], numbers[np.append(ends, -1)]], axis=1)
    shown = runs if len(runs) <= 4 else runs[[0, 1, -1]]
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in shown]
    return ", ".join(texts if len(runs) <= 4 else [*texts[:2], "…", texts[2]])


def numbers_text(layers: list[Layer]) -> str:
    return runs_text([layer.number for layer in layers])


def layers_name(layers: list[Layer]) -> str:
    """Such as `layer 5` or `layers 0-4, 6`."""
    return f"layer{'s' * (len(layers) > 1)} {numbers_text(layers)}"
