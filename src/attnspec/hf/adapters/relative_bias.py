"""Biases by the distance between two tokens, written as a layer's score: T5's learned one, and ALiBi.

T5 would form its bias for every pair, as `position_bias`. Under a pattern it gets to form a single row, for
the distances from `-reach` to `reach`, beyond which the bias no longer changes. The score reads that table.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from attnspec import dsl, stored
from attnspec.backends.interface import statistics_dtype
from attnspec.backends.rules import alibi_slopes
from attnspec.backends.upload import to_device
from attnspec.compiler.heads import with_product
from attnspec.compiler.layout import Layer
from attnspec.hf.context import Adapter, Arguments

# The input that the rewritten layers read.
TABLE = "attnspec_relative_bias"  # (heads, 2 * reach + 1)


@stored.storable
class RelativeBias(Adapter):
    """The adapter of a model with T5's kind of bias. It makes each layer's `position_bias` the table."""

    allows_gaps = False  # the model's bias counts columns, and a pattern's `i - j` real tokens
    brings = (TABLE,)

    def take_inputs(self, keywords: Arguments) -> dict[str, Tensor]:
        bias = keywords.pop("position_bias", None)
        if bias is None or bias.shape[0] != 1 or bias.shape[2] != 1:
            raise ValueError(
                "the model's `position_bias` is more than a bias by distance: attnspec cannot apply it"
            )
        return {TABLE: bias[0, :, 0]}


def reach_of(modules: Iterable[Any]) -> int | None:
    """Returns the distance beyond which these attention modules' bias is constant, if they have one."""
    for module in modules:
        if getattr(module, "has_relative_attention_bias", False) and hasattr(module, "compute_bias"):
            return max(module.relative_attention_max_distance, module.relative_attention_num_buckets)
    return None


def with_bias(layer: Layer, reach: int) -> Layer:
    """Returns the layer with T5's bias added to `qk`."""
    return with_product(layer, _biased_product(reach), TABLE)


@lru_cache(maxsize=16)
def _biased_product(reach: int) -> Any:
    score = f"qk + {TABLE}[h, clamp(j - i, -{reach}, {reach}) + {reach}]"
    return dsl.as_layer(f"input {TABLE}; global with score = {score}").options.score


def attributes(module: nn.Module) -> dict[str, Any]:
    """Returns the attributes that make an attention module with T5's bias form only the table."""
    reach = reach_of([module])
    return {} if reach is None else {"compute_bias": partial(_by_distance, module, reach)}


@stored.StorableFunction
def _by_distance(module: Any, reach: int, *_: Any, device: torch.device | None = None, **__: Any) -> Tensor:
    """Returns the bias of one query that stands in the middle of `2 * reach + 1` keys."""
    return type(module).compute_bias(module, 1, 2 * reach + 1, device=device, past_seen_tokens=reach)


@stored.StorableFunction
def skip_zeros(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, Arguments] | None:
    """A hook for T5's cross-attention, which has no bias, and would make a zero for every pair."""
    if "position_bias" in kwargs and kwargs["position_bias"] is None:
        return args, kwargs | {"position_bias": torch.zeros((), device="cpu")}
    return None


def slopes(heads: int, q: Tensor) -> Tensor:
    """Returns the input `heads.SLOPES` for a model with that many heads."""
    return to_device(torch.from_numpy(alibi_slopes(heads)), q.device, statistics_dtype(q.dtype))
