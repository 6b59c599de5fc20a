"""Whether a file's grid is that of an image's patches. A count of tokens cannot tell 14×20 from 20×14."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from attnspec.compiler.layout import Grid

ADVICE = "the grid must be that of this image's patches"


def check_start(grid: Grid, own: Grid | None, model: str) -> None:
    if own is not None and len(grid.shape) == len(own.shape) and grid.start != own.start:
        raise ValueError(
            f"`{grid}` starts at token {grid.start}, but {model}'s patches at {own.start}: "
            f"write `from {own.start}`"
        )


def check_shape(grid: Grid | None, pixels: Any, config: Any) -> None:
    size = getattr(config, "patch_size", None)
    if grid is None or size is None or not isinstance(pixels, Tensor) or pixels.ndim != len(grid.shape) + 2:
        return
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    rows, columns = pixels.shape[-2] // height, pixels.shape[-1] // width
    if len(grid.shape) > 1 and grid.shape[-2:] != (rows, columns):
        raise ValueError(f"got {rows} rows of {columns} patches for `{grid}`: {ADVICE}")
