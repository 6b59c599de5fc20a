"""Small arguments for a model's `forward`, made from its config."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from attnspec.hf import discover
from attnspec.hf.discover import DECODER, ENCODER, Part

_TOKENS = 4


def samples(caller: Any, parts: Mapping[str, Part]) -> Iterator[dict[str, Any]]:
    """For a model around the parts. Configs name their sizes in many ways, so these are guesses."""
    body = next(iter(parts.values())).body
    name, parameters = discover.main_input(body), inspect.signature(caller.forward).parameters
    if name is None or name not in parameters:
        return
    ids = torch.arange(3, 3 + _TOKENS, device=body.device)[None]
    more = {"decoder_input_ids": ids} if ENCODER in parts and DECODER in parts else {}
    if name == discover.TEXT:
        yield {name: ids} | more
    for shape in () if name == discover.TEXT else _shapes(name, body.config):
        yield {name: torch.zeros(1, *shape, dtype=body.dtype, device=body.device)} | more


def with_padding(caller: Any, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """A text's arguments again with a mask, as some models make theirs only if they get one."""
    if discover.TEXT not in arguments or "attention_mask" not in inspect.signature(caller.forward).parameters:
        return []
    mask = torch.ones_like(arguments[discover.TEXT])
    mask[:, -1] = 0
    return [arguments | {"attention_mask": mask}]


def _shapes(name: str, config: Any) -> list[tuple[int, ...]]:
    def setting(*names: str, default: Any) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), default)

    if name.startswith("pixel_values"):
        size, channels = setting("image_size", "crop_size", default=224), setting("num_channels", default=3)
        image = (channels, *(size if isinstance(size, list | tuple) else (size, size)))
        return [image, (setting("num_frames", "frames_per_clip", default=2), *image)]
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    frames = 2 * setting("max_source_positions", default=64)
    features: list[tuple[int, ...]] = [(setting("max_length", default=128), bins), (bins, frames)]
    return [(4000,), *features] if name == "input_values" else features
