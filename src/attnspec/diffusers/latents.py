"""Reads the shape of the latents from a model's arguments, and checks the pattern's grid against it.

The **latents** are the image or video that a model is given, and each of their patches becomes a token. A
pattern's **grid**, such as `grid t=4, y=8, x=12`, must be their size in patches. A count of tokens is not
enough to check that: it cannot tell 32×64 from 64×32, nor more of the image from text. **References** are
further images or key frames, whose tokens follow. `patch.py` calls `check` before each call of the model.

A layer gets the image, the references and any text as one sequence. To find the image in it, the layer must
know how many tokens the references have, which only the model's arguments show. `CallHistory` tells it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec import dsl, stored
from attnspec.compiler.layout import Grid
from attnspec.runtime import compat

# The names that diffusers gives to an argument with each token's time, y and x.
COORDINATES = ("img_ids", "video_coords", "position_ids")

_UNREADABLE = (
    "cannot read the latents' size in patches from the model's arguments, to check `{grid}` against it. "
    "If the grid is right for every call, pass check_grid=False to `apply`"
)


@stored.storable
class Latents(NamedTuple):
    """What a model's arguments say of the tokens that its layers will get."""

    # Whether the grid is known to hold as many frames as the latents. If not, each layer must count them.
    is_counted: bool = False
    # The tokens that follow the grid's in the latents: reference images and key frames.
    references: int = 0


@stored.storable
class ModelCall(NamedTuple):
    """What a model's arguments show. None stands for something that they do not."""

    latents: Latents = Latents()
    rows: int | None = None  # the batch size
    tokens: int | None = None  # of the image, the references and the text together


@stored.storable
@dataclass
class CallHistory:
    """A model's latest call, and how many tokens of references the earlier ones had.

    Gradient checkpointing runs a layer again after its call has ended, and perhaps after other calls.
    The layer then recognizes its call by the number of tokens.
    """

    latest: ModelCall = field(default_factory=ModelCall)
    references_by_tokens: dict[int | None, set[int]] = field(default_factory=dict)

    def begin(self, call: ModelCall) -> None:
        self.latest = call
        self._record(call.tokens)

    def references_by_length(self, tokens: int) -> int:
        """Returns the references' tokens, for a layer that cannot tell them from text and needs the count."""
        if not self._may_be_earlier_call(tokens):
            self._record(tokens)
            return self.latest.latents.references
        counts = self.references_by_tokens.get(tokens) or self._all_counts()
        if len(counts) > 1:
            raise ValueError(
                f"a layer of {tokens} tokens runs again under gradient checkpointing, and cannot tell which "
                "call it belongs to, as their references differ in size: pad the text to one length"
            )
        return min(counts)

    def references_by_spare(self, tokens: int, spare: int) -> int:
        """Returns the references' tokens, for a layer that has `spare` tokens which may be just those."""
        if self._may_be_earlier_call(tokens) and spare in self._all_counts():
            return spare
        return self.latest.latents.references

    def _may_be_earlier_call(self, tokens: int) -> bool:
        # A compiled layer cannot see whether it is being run again.
        return is_recomputing() or (torch.compiler.is_compiling() and tokens != self.latest.tokens)

    def _all_counts(self) -> set[int]:
        return {self.latest.latents.references}.union(*self.references_by_tokens.values())

    def _record(self, tokens: int | None) -> None:
        """Notes the latest call's references under that number of tokens, unless this is being compiled."""
        # Both the model and its layers come here. Under checkpointing, at most one of them is compiled.
        if not torch.compiler.is_compiling():
            self.references_by_tokens.setdefault(tokens, set()).add(self.latest.latents.references)


def is_recomputing() -> bool:
    """Returns whether this runs within a backward pass, as a checkpointed layer does the second time."""
    return not torch.compiler.is_compiling() and compat.running_backward_pass() != -1


def check(grid: Grid, config: Mapping[str, Any], arguments: dict[str, Any]) -> Latents:
    """Returns what is known of the latents, `arguments["hidden_states"]`. Raises unless the grid fits.

    It replaces any coordinates in `arguments` by an equal copy, which the model must use.

    >>> grid = dsl.as_layer("bidirectional; grid y=4, x=6; global").grid
    >>> check(grid, {}, {"hidden_states": torch.zeros(1, 39, 8), "img_shapes": [[(1, 4, 6), (1, 3, 5)]]})
    Latents(is_counted=True, references=15)
    """
    latents = arguments["hidden_states"]
    if isinstance(latents, Tensor) and latents.ndim == 3:  # (batch, tokens, channels)
        return _check_flat(grid, config, arguments)
    settings = {**config, **arguments}
    if "patch_size" in settings:
        if isinstance(latents, Tensor) and latents.ndim > 3:
            return _check_unflattened(grid, settings, latents.shape[1:])
        if isinstance(latents, list) and all(isinstance(row, Tensor) for row in latents):
            # A list has a tensor for each row. They are counted only if every row is, and False is least.
            return min(_check_unflattened(grid, settings, row.shape) for row in latents)
    return _unreadable(grid)


def _check_unflattened(grid: Grid, settings: Mapping[str, Any], shape: Sequence[int]) -> Latents:
    """Checks one row's `shape`: channels and any frames, in either order, and then height and width."""
    if "in_channels" not in settings:  # they might as well come last
        return _unreadable(grid)
    *leading, height, width = shape
    patch = _patch_size(settings)
    rows = height // patch.height
    columns = width // patch.width
    if len(leading) == 1:
        frames = 1
    elif len(leading) == 2 and leading[0] == settings["in_channels"]:
        frames = leading[1] // patch.frames
    else:  # the frames come first, or the model adds channels of its own
        frames = None
    # Some models give their layers one frame at a time.
    if frames is None or (frames > 1 and prod(grid.shape) == rows * columns):
        _compare(grid, None, rows, columns)
        return Latents()
    _compare(grid, [frames], rows, columns)
    return Latents(is_counted=True)


def _check_flat(grid: Grid, config: Mapping[str, Any], arguments: dict[str, Any]) -> Latents:
    """Checks latents that the pipeline has made into tokens, by their coordinates or their stated shape."""
    tokens = arguments["hidden_states"].shape[1]
    patch = _patch_size(config)
    frames = (arguments.get("num_frames") or 0) // patch.frames
    name = next((name for name in COORDINATES if isinstance(arguments.get(name), Tensor)), None)
    if name is not None:
        arguments[name] = _check_coordinates(arguments[name], name, tokens, frames, str(grid))
    elif arguments.get("img_shapes"):
        for row in _as_list_of_shapes(arguments["img_shapes"]):
            _check_images(grid, _as_list_of_shapes(row))
    elif frames and arguments.get("height") and arguments.get("width"):
        _compare(grid, [frames], arguments["height"] // patch.height, arguments["width"] // patch.width)
    else:
        return _unreadable(grid)
    return Latents(is_counted=True, references=max(tokens - prod(grid.shape), 0))


def _as_list_of_shapes(shapes: Sequence[Any]) -> Sequence[Any]:
    """Wraps a lone shape in a list. One may stand for all rows, and for a row's list of images."""
    return shapes if isinstance(shapes[0], list | tuple) else [shapes]


def _check_images(grid: Grid, shapes: Sequence[Sequence[int]]) -> None:
    """Checks shapes of (frames, rows, columns). The grid holds the first, and may hold more of its size."""
    rows, columns = shapes[0][1:]
    alike = takewhile(lambda shape: shape[1] == rows and shape[2] == columns, shapes)
    _compare(grid, list(accumulate(shape[0] for shape in alike)), rows, columns)


@torch.library.custom_op("attnspec::check_coordinates", mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
def _check_coordinates(coordinates: Tensor, name: str, tokens: int, frames: int, grid_text: str) -> Tensor:
    """Checks the coordinates in the argument `name`. `frames` is the number that the caller states, or 0.

    This is an op, so that a compiled model reads the values too. It returns a copy, or it would be dead code.
    """
    grid = dsl.as_layer(f"bidirectional; {grid_text}; global").grid
    assert grid is not None
    points = coordinates.cpu().float()
    if name == "video_coords":  # (batch, 3, tokens), or with the start and the end of each patch
        points = points.reshape(*points.shape[:3], -1)[..., 0].mT
    if points.ndim < 2 or points.shape[-1] < 3 or points.shape[-2] < tokens:
        raise ValueError(_UNREADABLE.format(grid=grid))
    # Any further coordinates are those of text that stands before the latents.
    for row in points[..., -tokens:, :3].reshape(-1, tokens, 3):
        _check_points(grid, row, 1 if name == "img_ids" else frames)
        if name == "img_ids":
            _check_image_is_first(grid, row[:, 0])
    return coordinates.clone()


@_check_coordinates.register_fake
def _(coordinates: Tensor, name: str, tokens: int, frames: int, grid_text: str) -> Tensor:
    return torch.empty_like(coordinates)


def _check_points(grid: Grid, points: Tensor, stated_frames: int) -> None:
    """Finds the latents' shape from each token's (time, y, x), and compares the grid with it.

    Take (0,0,0) (0,0,1) (0,0,2) (0,1,0) (0,1,1) (0,1,2). In the first three points only x moves, so there are
    3 columns. Cut into lines of 3, the first two lines differ only in y, so there are 2 rows. Frames follow
    in the same way. `stated_frames` caps their number, unless it is 0.
    """
    columns = _leading_run(points, along=2)
    lines = _in_groups(points, columns)
    rows = _leading_run(lines, along=1)
    planes = _in_groups(lines, rows)
    frames = _leading_run(planes, along=0)
    if stated_frames:
        frames = min(frames, stated_frames)
    # References follow those frames. The grid may also take in all that have the frames' size.
    is_alike = (planes[..., 1:] == planes[0, ..., 1:]).flatten(1).all(1)
    _compare(grid, [frames, _count_leading(is_alike)], rows, columns)


def _check_image_is_first(grid: Grid, times: Tensor) -> None:
    """Raises if the grid would hold only references. The image has time 0, and they have other times."""
    is_image = times == 0
    if is_image.any() and not is_image[: prod(grid.shape)].any():
        raise ValueError(
            f"`img_ids` has a reference before the image, so the reference would lie on `{grid}`. "
            "Put the image's tokens, whose time is 0, first"
        )


def _leading_run(groups: Tensor, along: int) -> int:
    """Returns how many groups of points, from the first on, step forward along that axis and no other."""
    steps = groups.diff(dim=0).reshape(len(groups) - 1, groups[0].numel() // 3, 3)
    others = [axis for axis in range(3) if axis != along]
    # A step may be 0, since 16 bits cannot tell large coordinates apart.
    is_forward = (steps[..., along] >= 0) & (steps[..., others] == 0).all(2)
    return 1 + _count_leading(is_forward.all(1))


def _in_groups(points: Tensor, size: int) -> Tensor:
    """Cuts the first axis into whole groups of that size, and drops the rest."""
    count = len(points) // size
    return points[: count * size].unflatten(0, (count, size))


def _count_leading(flags: Tensor) -> int:
    """Returns how many flags are true before the first false one."""
    return int(flags.cumprod(0).sum())


def _compare(grid: Grid, frames: Collection[int] | None, rows: int, columns: int) -> None:
    """Raises unless the grid has those rows and columns, and one of those numbers of frames (None: any)."""
    if len(grid.shape) > 1 and (rows, columns) != grid.shape[-2:]:
        if rows * columns <= 1:  # no image is that small, so the arguments are laid out in another way
            raise ValueError(_UNREADABLE.format(grid=grid))
        raise ValueError(
            f"`{grid}` ends in {grid.shape[-2]} rows of {grid.shape[-1]} tokens, but the latents have "
            f"{rows} rows of {columns}. Set the grid to the latents' size in patches"
        )
    size = prod(grid.shape)
    if frames is not None and size not in [count * rows * columns for count in frames]:
        choices = " or ".join(f"{count}×{rows}×{columns}" for count in dict.fromkeys(frames))
        raise ValueError(
            f"`{grid}` has {size:,} tokens, but the latents have {choices}. "
            "Set the grid to the latents' size in patches"
        )


class _PatchSize(NamedTuple):
    frames: int
    height: int
    width: int


def _patch_size(settings: Mapping[str, Any]) -> _PatchSize:
    """Reads `patch_size`, which may be one number, (height, width), or (frames, height, width)."""
    size = settings.get("patch_size") or 1
    frames = settings.get("patch_size_t") or settings.get("f_patch_size") or 1
    if isinstance(size, int):
        return _PatchSize(frames, size, size)
    return _PatchSize(*(frames, *size)[-3:])


def _unreadable(grid: Grid) -> Latents:
    """Raises for latents of unknown shape, unless the grid has one axis: then the layers' count is enough."""
    if len(grid.shape) > 1:
        raise ValueError(_UNREADABLE.format(grid=grid))
    return Latents()
