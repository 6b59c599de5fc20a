"""Whether a call's latents have the grid's shape. A count of tokens cannot tell 32×64 from 64×32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from attnspec.compiler.layout import Grid


def check_shape(grid: Grid, arguments: Mapping[str, Any]) -> None:
    if len(grid.shape) < 2 or (size := _height_and_width(arguments)) is None:
        return
    rows, columns = grid.shape[-2:]
    patch = max(size[0] // rows, 1)
    if (size[0] // patch, size[1] // patch) != (rows, columns):
        raise ValueError(
            f"`{grid}` ends in {rows} rows of {columns} tokens, which do not tile the latents' "
            f"{size[0]} rows of {size[1]}. Set the grid to the latents' size in patches"
        )


def _height_and_width(arguments: Mapping[str, Any]) -> tuple[int, int] | None:
    latents = arguments.get("hidden_states")
    if isinstance(latents, torch.Tensor) and latents.ndim > 3:
        return latents.shape[-2], latents.shape[-1]
    # Latents that the pipeline has flattened come with their shape, or with their coordinates.
    if isinstance(arguments.get("height"), int) and isinstance(arguments.get("width"), int):
        return arguments["height"], arguments["width"]
    if shapes := arguments.get("img_shapes"):
        while not isinstance(shapes[0], int):
            shapes = shapes[0]
        return shapes[-2], shapes[-1]
    if (coordinates := arguments.get("img_ids")) is not None and not torch.compiler.is_compiling():
        on_host = coordinates.cpu()
        return len(on_host[..., 1].unique()), len(on_host[..., 2].unique())
    return None
