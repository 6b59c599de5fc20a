"""What the drawings of a layout show, and how they look in block characters.

Layers that are written alike are one **kind**, and have one colour. Each kind with attention is drawn once:

- as a `Panel`, which is its mask, with queries running down and keys across;
- or, if the file has a `grid` of image or video tokens, as a `QueryView`: the keys that one query sees.

Each has a `text` for the terminal. `pictures.py` draws them as images.
"""

from __future__ import annotations

import io
from collections.abc import Hashable, Mapping
from colorsys import hls_to_rgb
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from attnspec.analysis.counting import unknown_links, without_links
from attnspec.analysis.density import Raster, raster
from attnspec.analysis.oracle import mask
from attnspec.analysis.sequence import TokenSequence, distinct_layers
from attnspec.analysis.wording import counted, layers_name, share_text, unknown_links_text
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Grid, Layer, Layout

MAX_PANELS = 12
MAX_FRAMES = 36

# Kinds of layer are dark, so that they carry white text. Files are bright, so that no kind looks like one.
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
_FILE_PALETTE = ("#f45fb0", "#19c3d6", "#8fcb1f", "#f5b800", "#a98bff", "#ff8272")
INK = "#1c2430"
GREY = "#8b939e"  # for layers without attention, and for all-global
_GOLDEN_TURN = 0.381966  # hues this far apart never repeat

LEGEND = "█ every pair of the cell   ▓ over half   ▒ over 1 in 16   ░ some   · none"
GRID_LEGEND = "[] the query   " + LEGEND.replace("pair", "key")

_SHADES = ("· ", "░░", "▒▒", "▓▓", "██")  # two characters are about as wide as one is high
_GAP = 2  # characters between two frames


def file_colour(number: int) -> str:
    """Returns the colour that marks the file of that number in a report."""
    return _FILE_PALETTE[number] if number < len(_FILE_PALETTE) else _by_hue(number, 0.62, 0.85)


def _kind_colour(number: int) -> str:
    return PALETTE[number] if number < len(PALETTE) else _by_hue(number, 0.34, 0.55)


def _by_hue(number: int, lightness: float, saturation: float) -> str:
    """Returns a colour for a number past the end of its palette."""
    channels = hls_to_rgb(number * _GOLDEN_TURN % 1, lightness, saturation)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


@dataclass(frozen=True)
class LayerKind:
    """Layers that are written alike, and their colour."""

    layers: list[Layer]
    colour: str

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @property
    def name(self) -> str:
        return layers_name(self.layers)

    def variant(self, drawn: Layer, head: int) -> list[str]:
        """Returns the parts of a caption that say which layer and head are drawn, where those differ.

        `drawn` is the kind's first layer, less any links that are left out.
        """
        parts = []
        if drawn.uses_random and len(self.layers) > 1:
            parts.append(f"layer {drawn.number}")
        if drawn.heads_may_differ:
            parts.append(f"head {head}")
        return parts


def kinds(layout: Layout, colours: dict[Hashable, str] | None = None) -> list[LayerKind]:
    """Returns the layout's kinds of layer. Pass one `colours` for several layouts to colour them alike."""
    if colours is None:
        colours = {}
    model = layout.model
    layer_kinds = []
    for group in distinct_layers(layout):
        first = group[0]
        as_written = first.statement(model), first.causal, first.cross, first.grid
        colour = colours.setdefault(as_written, _kind_colour(len(colours))) if first.attends else GREY
        layer_kinds.append(LayerKind(group, colour))
    return layer_kinds


def drawn_kinds(layout: Layout) -> list[LayerKind]:
    """Returns the first MAX_PANELS kinds that have attention."""
    return [kind for kind in kinds(layout) if kind.first.attends][:MAX_PANELS]


def left_out(layout: Layout) -> str:
    """Returns a sentence about the kinds that are not drawn, or "" if all are."""
    count = sum(kind.first.attends for kind in kinds(layout))
    if count <= MAX_PANELS:
        return ""
    return f"These are the first {MAX_PANELS} of {count:,} distinct layers: `show --layer N` draws any other."


@dataclass(frozen=True)
class Panel:
    """The mask of one kind of layer, on one head."""

    kind: LayerKind
    raster: Raster
    caption: str
    aspect: float  # its height over its width

    def pixels(self, by_pass: bool = False) -> NDArray[np.uint8]:
        """Returns (rows, columns, RGB) on white: in the kind's colour, or that of each cell's main pass."""
        palette = np.array([[*bytes.fromhex(colour[1:])] for colour in (*PALETTE, self.kind.colour)])
        colour = palette[self.raster.main_pass % len(PALETTE)] if by_pass else palette[-1]
        # A single pair must show, and sparse patterns must differ from each other.
        density = self.raster.density
        opacity = np.where(density > 0, 0.16 + 0.84 * np.sqrt(density), 0)
        return np.rint(255 - opacity[..., None] * (255 - colour)).astype(np.uint8)

    def png(self) -> bytes:
        """Returns a PNG with one pixel for each cell, and nothing else. This alone needs matplotlib."""
        from matplotlib.image import imsave

        buffer = io.BytesIO()
        imsave(buffer, self.pixels(), format="png", origin="upper")
        return buffer.getvalue()

    def text(self, by_pass: bool = False, has_colour: bool = True) -> Text:
        """Returns the mask under its title, with queries running down and keys across.

        With `by_pass`, a cell shows which pass has most of its pairs: by colour, or else by number.
        """
        raster = self.raster
        shades = _shades(raster.density)
        text = Text(f"{self.kind.name}: {self.kind.first}\n", no_wrap=True)
        text.stylize("bold")
        text.append(f"{self.caption}\n")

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
                    text.append(_SHADES[shade], self.kind.colour)
        if by_pass:
            for number, order in enumerate(raster.passes):
                text.append(f"\npass {number + 1}: {order}", _pass_colour(number))
        return text


def panels(
    layout: Layout,
    sequence: TokenSequence,
    cells: int,
    head: int = 0,
    queries: range | None = None,
    keys: range | None = None,
) -> list[Panel]:
    """Returns a panel of at most `cells` a side for each drawn kind, zoomed in on any `queries` and `keys`.

    Links that only a call settles, such as those of `top`, are left out, and the caption says so.
    """
    drawn = []
    for kind in drawn_kinds(layout):
        unknown = unknown_links(kind.first, sequence.widths)
        layer = without_links(kind.first, unknown)
        cell_grid = raster(layer, sequence, cells, head, queries, keys)
        caption = [f"density {'' if cell_grid.exact else 'about '}{share_text(cell_grid.share)}"]
        caption += kind.variant(layer, head)
        if unknown:
            caption.append(f"without links: {unknown_links_text(unknown[0])}")
        if not cell_grid.exact:
            caption.append("sampled")
        drawn.append(Panel(kind, cell_grid, ", ".join(caption), sequence.aspect))
    return drawn


class Frame(NamedTuple):
    """The last two axes of a grid at one value of the others, such as one image of a video."""

    label: str  # the values of the other axes
    seen: Bools  # (rows, columns): the keys that the query sees
    query: tuple[int, int] | None  # the query's row and column, if it lies in this frame

    def shares(self, step: int) -> NDArray[np.float64]:
        """Returns, for each square of `step` tokens a side, the share of its keys that is seen."""
        row_starts, column_starts = (np.arange(0, size, step) for size in self.seen.shape)

        def sum_by_square(values: Bools) -> Ints:
            return np.add.reduceat(np.add.reduceat(values, row_starts, dtype=np.int64), column_starts, axis=1)

        return sum_by_square(self.seen) / sum_by_square(np.ones_like(self.seen))

    def lines(self, step: int, colour: str) -> list[Text]:
        """Returns any label of the frame, and a line for each row of its cells."""
        shades = _shades(self.shares(step))
        cells = [[(_SHADES[shade], colour if shade else "dim") for shade in row] for row in shades]
        if self.query:
            row, column = self.query
            cells[row // step][column // step] = "[]", "bold"
        lines = [Text.assemble(*row) for row in cells]
        return [Text(self.label), *lines] if self.label else lines


@dataclass(frozen=True)
class QueryView:
    """The keys that one query sees in one kind of layer, on the file's grid."""

    kind: LayerKind
    frames: list[Frame]  # those that hold the query or a key that it sees; at least one
    caption: str

    def text(self, cells: int, width: int) -> Text:
        """Returns the frames, each of at most `cells` a side, as many abreast as fit `width` characters."""
        rows, columns = self.frames[0].seen.shape
        step = -(-max(rows, columns) // cells)  # tokens along a cell's side
        text = Text(no_wrap=True)
        text.append(f"{self.kind.name}: {self.kind.first}\n", "bold")
        text.append(self.caption)
        if step > 1:
            text.append(f"; a cell is {min(step, rows)}×{min(step, columns)} tokens")

        frames = [frame.lines(step, self.kind.colour) for frame in self.frames]
        pitch = max(len(line) for lines in frames for line in lines) + _GAP
        abreast = max((width + _GAP) // pitch, 1)
        for start in range(0, len(frames), abreast):
            for *lines, last in zip(*frames[start : start + abreast], strict=True):
                text += Text.assemble("\n", *(line + " " * (pitch - len(line)) for line in lines), last)
        return text


def position_of(grid: Grid, coordinates: Mapping[str, int]) -> int:
    """Returns the position of a point on the grid. An axis that is left out is taken at its middle.

    >>> position_of(Grid(("y", "x"), (4, 10)), {"y": 1})
    15
    """
    sizes = dict(zip(grid.axes, grid.shape, strict=True))
    for axis, value in coordinates.items():
        if axis not in sizes:
            raise ValueError(f"got the axis {axis!r}; the grid has {', '.join(sizes)}")
        if not 0 <= value < sizes[axis]:
            raise ValueError(f"got {axis}={value}; expected 0 to {sizes[axis] - 1}")
    point = [coordinates.get(axis, size // 2) for axis, size in sizes.items()]
    return grid.start + int(np.ravel_multi_index(point, grid.shape))


def query_views(
    layout: Layout, grid: Grid, sequence: TokenSequence, query: int, head: int = 0
) -> list[QueryView]:
    """Returns a view for each drawn kind. With several documents, the grid is that of the query's own."""
    query = sequence.position("the query", query)
    views = []
    for kind in drawn_kinds(layout):
        batch = sequence.head_batch(kind.first, head)
        query_positions = batch.queries.position[batch.queries.slot == query]
        if not len(query_positions):
            raise ValueError(f"query {query:,} is in a document that has no keys")
        (is_seen,) = mask(kind.first, sequence.n, head, rows=[query], **sequence.keywords)
        keys = batch.keys.position[is_seen] - grid.start
        frames, caption = _frames(grid, keys, int(query_positions[0]) - grid.start)
        caption += kind.variant(kind.first, head)
        views.append(QueryView(kind, frames, f"query {query:,} " + ", ".join(caption)))
    return views


def _frames(grid: Grid, keys: Ints, query: int) -> tuple[list[Frame], list[str]]:
    """Returns the frames to draw, and the parts of their caption. Tokens count from the grid's first."""
    grid_size = grid.end - grid.start
    rows, columns = (1, *grid.shape)[-2:]
    frame_size = rows * columns
    keys_on_grid = keys[(keys >= 0) & (keys < grid_size)]
    frame_of_key, place_of_key = np.divmod(keys_on_grid, frame_size)
    numbers = np.unique(frame_of_key)
    frames_with_keys = len(numbers)
    query_frame = -1
    where = "outside the grid"
    if 0 <= query < grid_size:
        query_frame = query // frame_size
        where = f"at {' '.join(_coordinates(grid, query))}"
        numbers = np.union1d(numbers, [query_frame])

    nearest = numbers[np.argsort(abs(numbers - query_frame), kind="stable")[:MAX_FRAMES]]
    frames = []
    for number in sorted(nearest.tolist()) or [0]:
        seen = np.zeros(frame_size, bool)
        seen[place_of_key[frame_of_key == number]] = True
        label = " ".join(_coordinates(grid, number * frame_size)[:-2])
        query_place = divmod(query % frame_size, columns) if number == query_frame else None
        frames.append(Frame(label, seen.reshape(rows, columns), query_place))

    caption = [f"{where} sees {counted(len(keys), 'key')}"]
    if len(keys) > len(keys_on_grid):
        caption.append(f"{len(keys) - len(keys_on_grid):,} of them outside the grid")
    if grid_size > frame_size:
        caption.append(f"in {frames_with_keys:,} of {grid_size // frame_size:,} frames")
    if len(numbers) > MAX_FRAMES:
        caption.append(f"the nearest {MAX_FRAMES} drawn")
    return frames, caption


def _coordinates(grid: Grid, index: int) -> list[str]:
    """Returns where a token of the grid lies, such as ["y=1", "x=5"]."""
    point = np.unravel_index(index, grid.shape)
    return [f"{axis}={value}" for axis, value in zip(grid.axes, point, strict=True)]


def _shades(share: NDArray[np.float64]) -> Ints:
    """Returns each share's index into `_SHADES`, by the steps that LEGEND names."""
    return np.searchsorted([0, 1 / 16, 1 / 2], share) + (share == 1)


def _pass_colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]
