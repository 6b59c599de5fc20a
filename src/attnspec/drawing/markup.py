"""The HTML that the report and a notebook have in common. All text from a user passes through `escape`."""

from __future__ import annotations

import base64
from html import escape
from importlib.resources import files

from attnspec.analysis.wording import length_text
from attnspec.compiler.layout import Layout
from attnspec.drawing.panels import Panel, kinds

_NUMBERED_LAYERS = 48  # past this the numbers do not fit


def style() -> str:
    return f"<style>\n{files('attnspec.drawing').joinpath('style.css').read_text('utf-8')}</style>"


def image(data: bytes, kind: str, description: str) -> str:
    return (
        f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'
    )


def swatch(colour: str, dashed: bool = False) -> str:
    return f'<i class="swatch{" dashed" * dashed}" style="color:{colour}"></i>'


def note(text: str) -> str:
    """A small paragraph, in which `this` is code."""
    parts = escape(text).split("`")
    marked = "".join(f"<code>{part}</code>" if at % 2 else part for at, part in enumerate(parts))
    return f'<p class="note">{marked}</p>' if text else ""


def strip(layout: Layout, numbered: bool = True) -> str:
    """A box for each layer, in the colour of its kind."""
    colours = {layer.number: kind.colour for kind in kinds(layout) for layer in kind.layers}
    numbered &= len(layout) <= _NUMBERED_LAYERS
    boxes = "".join(
        f'<span style="background:{colours[layer.number]}" title="layer {layer.number}">'
        f"{layer.number if numbered else ''}</span>"
        for layer in layout
    )
    return f'<div class="strip{" packed" * (len(layout) > 128)}">{boxes}</div>'


def masks(panels: list[Panel]) -> str:
    from attnspec.drawing import pictures

    figures = "".join(
        f'<figure><div class="mask" style="--aspect:{panel.aspect:.3g}">'
        f"{image(pictures.pixels(panel), 'png', f'The mask of {panel.kind.name}')}"
        f'<span class="across">key 0 → {length_text(int(panel.raster.key_edges[-1]))}</span>'
        f'<span class="down">query 0 → {length_text(int(panel.raster.query_edges[-1]))}</span></div>'
        f"<figcaption>{swatch(panel.kind.colour)}<code>{escape(str(panel.kind.first))}</code>"
        f"<small>{panel.kind.name}<br>{panel.caption}</small></figcaption></figure>"
        for panel in panels
    )
    return f'<div class="masks">{figures}</div>'
