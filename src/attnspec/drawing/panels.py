"""What every drawing of a layout shows: its kinds of layer, each with a colour, and a mask for each."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.counting import unknown_links, without_links
from attnspec.analysis.density import Raster, raster
from attnspec.analysis.sequence import TokenSequence, distinct_layers
from attnspec.analysis.wording import layers_name, share_text, unknown_links_text
from attnspec.compiler.layout import Layer, Layout
from attnspec.drawing.colours import GREY, PALETTE, kind_colour

MAX_PANELS = 12


@dataclass(frozen=True)
class LayerKind:
    """Layers that are written alike."""

    layers: list[Layer]
    colour: str

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @property
    def name(self) -> str:
        return layers_name(self.layers)

    def variant(self, head: int) -> list[str]:
        """Which layer and head a drawing is of, where they differ."""
        layer = [f"layer {self.first.number}"] * (self.first.uses_random and len(self.layers) > 1)
        return layer + [f"head {head}"] * self.first.heads_may_differ


@dataclass(frozen=True)
class Panel:
    kind: LayerKind
    raster: Raster
    caption: str
    aspect: float  # its height over its width

    def pixels(self, by_pass: bool = False) -> NDArray[np.uint8]:
        """(rows, columns, RGB) on white."""
        palette = np.array([[*bytes.fromhex(colour[1:])] for colour in (*PALETTE, self.kind.colour)])
        colour = palette[self.raster.main_pass % len(PALETTE) if by_pass else -1]
        return np.rint(255 - _ink(self.raster.density)[..., None] * (255 - colour)).astype(np.uint8)


def _ink(density: NDArray[np.float64]) -> NDArray[np.float64]:
    """How dark to draw a cell. A single pair must show, and sparse patterns must differ from each other."""
    return np.where(density > 0, 0.16 + 0.84 * np.sqrt(density), 0)


def kinds(layout: Layout, known: dict[Hashable, str] | None = None) -> list[LayerKind]:
    """`known` has the colours of other layouts' kinds, and takes those of this one's."""
    found, known, model = [], {} if known is None else known, layout.model
    for group in distinct_layers(layout):
        first = group[0]
        key = first.statement(model), first.causal, first.cross, first.grid
        found.append(
            LayerKind(group, known.setdefault(key, kind_colour(len(known))) if first.attends else GREY)
        )
    return found


def drawn_kinds(layout: Layout) -> list[LayerKind]:
    """The first MAX_PANELS kinds that have attention."""
    return [kind for kind in kinds(layout) if kind.first.attends][:MAX_PANELS]


def panels(
    layout: Layout,
    sequence: TokenSequence,
    cells: int,
    head: int = 0,
    queries: range | None = None,
    keys: range | None = None,
) -> list[Panel]:
    made = []
    for kind in drawn_kinds(layout):
        unknown = unknown_links(kind.first, sequence.widths)
        known = without_links(kind.first, unknown)
        found = raster(known, sequence, cells, head, queries, keys)
        parts = [f"density {'' if found.exact else 'about '}{share_text(found.share)}"]
        parts += LayerKind([known, *kind.layers[1:]], kind.colour).variant(head)
        if unknown:
            parts.append(f"without links: {unknown_links_text(unknown[0])}")
        if not found.exact:
            parts.append("sampled")
        made.append(Panel(kind, found, ", ".join(parts), sequence.aspect))
    return made


def left_out(layout: Layout) -> str:
    """A sentence about the kinds that `panels` does not draw, or nothing."""
    count = sum(kind.first.attends for kind in kinds(layout))
    if count <= MAX_PANELS:
        return ""
    return f"These are the first {MAX_PANELS} of {count:,} distinct layers: `show --layer N` draws any other."
