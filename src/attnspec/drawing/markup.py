"""The HTML that the report and a notebook have in common. All text from a user passes through `escape`."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from html import escape
from importlib.resources import files

from attnspec.analysis.wording import length_text
from attnspec.drawing.panels import LayerKind, Panel

_NUMBERED_LAYERS = 48  # past this the numbers do not fit


def style() -> str:
    return f"<style>\n{files('attnspec.drawing').joinpath('style.css').read_text('utf-8')}</style>"


def image(data: bytes, kind: str, description: str) -> str:
    return (
        f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'
    )


def swatch(colour: str, dashed: bool = False) -> str:
    return f'<i class="swatch{" dashed" * dashed}" style="color:{colour}"></i>'


def dot(colour: str) -> str:
    """A file's mark; a kind of layer has a square."""
    return f'<i class="swatch dot" style="color:{colour}"></i>'


def note(text: str) -> str:
    """A small paragraph, in which `this` is code."""
    parts = escape(text).split("`")
    marked = "".join(f"<code>{part}</code>" if at % 2 else part for at, part in enumerate(parts))
    return f'<p class="note">{marked}</p>' if text else ""


def strip(kinds: list[LayerKind], numbered: bool = True) -> str:
    """A box for each layer, in the colour of its kind."""
    colours = sorted((layer.number, kind.colour) for kind in kinds for layer in kind.layers)
    numbered &= len(colours) <= _NUMBERED_LAYERS
    boxes = "".join(
        f'<span style="background:{colour}" title="layer {number}">{number if numbered else ""}</span>'
        for number, colour in colours
    )
    return f'<div class="strip{" packed" * (len(colours) > 128)}">{boxes}</div>'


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


def figure(title: str, svg: bytes | None, caption: str) -> str:
    chart = image(svg, "svg+xml", title) if svg else ""
    return f"<figure><h4>{title}</h4>{chart}<figcaption>{caption}</figcaption></figure>"


def table(headings: list[str], rows: list[list[str]], totals: Iterable[list[str]] = ()) -> str:
    def lines(tag: str, rows: Iterable[list[str]]) -> str:
        return "".join(f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in row)}</tr>\n" for row in rows)

    return (
        f'<div class="table"><table><thead>{lines("th", [headings])}</thead>'
        f"<tbody>{lines('td', rows)}</tbody><tfoot>{lines('td', totals)}</tfoot></table></div>"
    )
