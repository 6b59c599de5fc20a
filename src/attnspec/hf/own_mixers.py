"""What a layer has in the place of attention or beside it, from what it left in the cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from attnspec.compiler.layout import Mixer
from attnspec.hf.recording import NO_INTERFACE

_WITHOUT_MIXER = ("mlp", "moe")  # transformers' `layer_types`


def beside_attention(layer: nn.Module | None, cached: Any) -> Mixer | None:
    convolutions, recurrent = _states(cached)
    if convolutions or recurrent:
        return _mixer(convolutions, recurrent)
    modules = () if layer is None else layer.modules()
    widths = [x.dilation[0] * (x.kernel_size[0] - 1) + 1 for x in modules if isinstance(x, nn.Conv1d)]
    return Mixer(span) if (span := _span(widths)) > 1 else None


def in_place_of_attention(
    number: int, layer: nn.Module | None, cached: Any, cache: Any, config: Any
) -> Mixer | None:
    """None stands for `mamba`. `cached` is the layer's part of `cache`."""
    convolutions, recurrent = _states(cached)
    channels = 2 * config.hidden_size
    if [tuple(x.shape) for x in (*convolutions, *recurrent)] == [(1, channels, 4), (1, channels, 16)]:
        return None
    if convolutions or recurrent:
        return _mixer(convolutions, recurrent)
    if getattr(cached, "keys", None) is not None:
        raise ValueError(f"its layer {number} {NO_INTERFACE}")
    types = getattr(config, "layer_types", None)
    if types and types[number] in _WITHOUT_MIXER:
        return Mixer(span=1)
    if kept := _kept_elsewhere(number, layer, cache):
        return _mixer([], kept)
    raise ValueError(f"its layer {number} neither calls transformers' attention on text nor keeps a state")


def _kept_elsewhere(number: int, layer: nn.Module | None, cache: Any) -> list[Tensor]:
    """Older models keep a state on a module, or in a list of their own cache class."""
    held = [value for module in (() if layer is None else layer.modules()) for value in vars(module).values()]
    lists = [each for each in getattr(cache, "__dict__", {}).values() if isinstance(each, list)]
    held += [each[number] for each in lists if number < len(each)]
    return [x for x in held if isinstance(x, Tensor) and x.ndim > 1 and len(x) == 1]


def has_state(cached: Any) -> bool:
    return any(_states(cached))


def _states(cached: Any) -> tuple[list[Tensor], list[Tensor]]:
    def tensors(name: str) -> list[Tensor]:
        held = getattr(cached, name, None)
        return [x for x in (held.values() if isinstance(held, dict) else [held]) if x is not None]

    return tensors("conv_states"), tensors("recurrent_states")


def _mixer(convolutions: list[Tensor], recurrent: list[Tensor]) -> Mixer:
    states = (*convolutions, *recurrent)
    in_float32 = sum(x.numel() for x in states if x.dtype == torch.float32)
    span = None if recurrent else _span([x.shape[-1] for x in convolutions])
    return Mixer(span, sum(x.numel() for x in states) - in_float32 or None, in_float32 or None)


def _span(widths: list[int]) -> int:
    """Of convolutions in a row."""
    return sum(width - 1 for width in widths) + 1
