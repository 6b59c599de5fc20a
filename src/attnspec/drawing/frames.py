"""What one query sees, on the file's grid: a frame of the last two axes for each value of the others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.oracle import mask
from attnspec.analysis.sequence import TokenSequence
from attnspec.analysis.wording import counted
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Grid, Layout
from attnspec.drawing.panels import LayerKind, drawn_kinds

MAX_FRAMES = 36


class Frame(NamedTuple):
    label: str
    seen: Bools  # (rows, columns)
    query: tuple[int, int] | None  # its row and column, in the frame that holds it

    def shares(self, step: int) -> NDArray[np.float64]:
        """The share that is seen of each square of `step` tokens a side."""
        rows, columns = (np.arange(0, size, step) for size in self.seen.shape)
        seen, area = (
            np.add.reduceat(np.add.reduceat(each, rows, dtype=np.int64), columns, axis=1)
            for each in (self.seen, np.ones_like(self.seen))
        )
        return seen / area


@dataclass(frozen=True)
class View:
    kind: LayerKind
    frames: list[Frame]  # those that hold the query or a key that it sees; at least one
    caption: str


def position_of(grid: Grid, coordinates: Mapping[str, int]) -> int:
    """An axis that is left out is taken at its middle."""
    sizes = dict(zip(grid.axes, grid.shape, strict=True))
    for axis, value in coordinates.items():
        if axis not in sizes:
            raise ValueError(f"got the axis {axis!r}; the grid has {', '.join(sizes)}")
        if not 0 <= value < sizes[axis]:
            raise ValueError(f"got {axis}={value}; expected 0 to {sizes[axis] - 1}")
    point = [coordinates.get(axis, size // 2) for axis, size in sizes.items()]
    return grid.start + int(np.ravel_multi_index(point, grid.shape))


def views(layout: Layout, grid: Grid, sequence: TokenSequence, query: int, head: int = 0) -> list[View]:
    """For each kind of layer. The grid is that of the query's own document."""
    query, made = sequence.position("the query", query), []
    for kind in drawn_kinds(layout):
        batch = sequence.head_batch(kind.first, head)
        if not len(own := batch.queries[batch.queries.slot == query]):
            raise ValueError(f"query {query:,} is in a document that has no keys")
        (row,) = mask(
            kind.first,
            sequence.n,
            head,
            None,
            sequence.document_ids,
            sequence.inputs,
            queries=sequence.queries,
            query_document_ids=sequence.query_document_ids,
            heads=sequence.heads,
            rows=[query],
        )
        frames, parts = _frames(
            grid, batch.keys.position[row] - grid.start, int(own.position[0]) - grid.start
        )
        made.append(View(kind, frames, f"query {query:,} " + ", ".join(parts + kind.variant(head))))
    return made


def _frames(grid: Grid, keys: Ints, query: int) -> tuple[list[Frame], list[str]]:
    """The frames to draw, and the parts of their caption. Tokens count from the grid's first."""
    size = grid.end - grid.start
    rows, columns = (1, *grid.shape)[-2:]
    on_grid = keys[(keys >= 0) & (keys < size)]
    frame_of_key, place = np.divmod(on_grid, rows * columns)
    own, own_place = divmod(query, rows * columns) if 0 <= query < size else (-1, 0)
    numbers = np.union1d(frame_of_key, np.array([own] * (own >= 0), np.int64))
    nearest = np.sort(numbers[np.argsort(abs(numbers - own), kind="stable")[:MAX_FRAMES]])
    frames = []
    for number in nearest.tolist() or [0]:
        seen = np.bincount(place[frame_of_key == number], minlength=rows * columns).reshape(rows, columns) > 0
        label = " ".join(_coordinates(grid, number * rows * columns)[:-2])
        frames.append(Frame(label, seen, divmod(own_place, columns) if number == own else None))

    where = f"at {' '.join(_coordinates(grid, query))}" if own >= 0 else "outside the grid"
    parts = [f"{where} sees {counted(len(keys), 'key')}"]
    if len(keys) > len(on_grid):
        parts.append(f"{len(keys) - len(on_grid):,} of them outside the grid")
    if size > rows * columns:
        parts.append(f"in {len(np.unique(frame_of_key)):,} of {size // (rows * columns):,} frames")
    if len(numbers) > MAX_FRAMES:
        parts.append(f"the nearest {MAX_FRAMES} drawn")
    return frames, parts


def _coordinates(grid: Grid, index: int) -> list[str]:
    return [f"{axis}={at}" for axis, at in zip(grid.axes, np.unravel_index(index, grid.shape), strict=True)]
