"""T5's kind of bias. The model would form it for every pair; it gets to form one row, by distance."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from attnspec import dsl, stored
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer

TABLE = "attnspec_relative_bias"


def reach_of(modules: Iterable[Any]) -> int | None:
    """The distance from which the bias no longer changes. None if the layers have no such bias."""
    for module in modules:
        if getattr(module, "has_relative_attention_bias", False) and hasattr(module, "compute_bias"):
            return max(module.relative_attention_max_distance, module.relative_attention_num_buckets)
    return None


def with_bias(layer: Layer, reach: int) -> Layer:
    """A score of the file's own gets the bias as part of its `qk`."""
    score = ir.substitute(layer.options.score or ir.PRODUCT, ir.PRODUCT, _biased_product(reach))
    return replace(layer, options=replace(layer.options, score=score), inputs=(*layer.inputs, TABLE))


@lru_cache(maxsize=16)
def _biased_product(reach: int) -> Any:
    score = f"qk + {TABLE}[h, clamp(j - i, -{reach}, {reach}) + {reach}]"
    return dsl.as_layer(f"input {TABLE}; global with score = {score}").options.score


def attributes(module: nn.Module) -> dict[str, Any]:
    """What an attention module needs, to hand its layers that row as `position_bias`."""
    reach = reach_of([module])
    return {} if reach is None else {"compute_bias": partial(_by_distance, module, reach)}


@stored.StorableFunction
def _by_distance(module: Any, reach: int, *_: Any, device: Any = None, **__: Any) -> Tensor:
    return type(module).compute_bias(module, 1, 2 * reach + 1, device=device, past_seen_tokens=reach)


def table(position_bias: Tensor | None) -> Tensor:
    if position_bias is None or position_bias.shape[0] != 1 or position_bias.shape[2] != 1:
        raise ValueError(
            "the model's `position_bias` is more than a bias by distance: attnspec cannot apply it"
        )
    return position_bias[0, :, 0]


@stored.StorableFunction
def skip_zeros(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook for cross-attention, which has no bias, and would make a zero for every pair."""
    if "position_bias" in kwargs and kwargs["position_bias"] is None:
        return args, kwargs | {"position_bias": torch.zeros((), device="cpu")}
    return None
