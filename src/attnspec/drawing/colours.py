"""Kinds of layer are dark, so that they carry white text. Files are bright, so no kind looks like one."""

from __future__ import annotations

from colorsys import hls_to_rgb

PALETTE = (
    "#2563b8",
    "#c8590b",
    "#0f8068",
    "#9846b0",
    "#8a7100",
    "#c2335c",
    "#1d7f9e",
    "#5c7a1e",
    "#5b55c9",
    "#8c5a3c",
    "#b0338f",
    "#33506b",
)
_FILES = ("#f45fb0", "#19c3d6", "#8fcb1f", "#f5b800", "#a98bff", "#ff8272")
INK = "#1c2430"
GREY = "#8b939e"  # for layers without attention, and for all-global
_GOLDEN_TURN = 0.381966  # hues this far apart never repeat


def kind_colour(number: int) -> str:
    return PALETTE[number] if number < len(PALETTE) else _by_hue(number, 0.34, 0.55)


def file_colour(number: int) -> str:
    return _FILES[number] if number < len(_FILES) else _by_hue(number, 0.62, 0.85)


def _by_hue(number: int, lightness: float, saturation: float) -> str:
    return (
        "#"
        + bytes(round(255 * x) for x in hls_to_rgb(number * _GOLDEN_TURN % 1, lightness, saturation)).hex()
    )
