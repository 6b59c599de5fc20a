"""From a model's arguments to attnspec's: padding, and the inputs that a family brings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnspec.blocks.inputs import split_inputs
from attnspec.compiler import batch
from attnspec.compiler.batch import Bools
from attnspec.hf.families.registry import family_of
from attnspec.module import Stack
from attnspec.runtime.batch import to_numpy

HUB = "hub"  # Longformer's global_attention_mask
IMAGE = "image"  # Gemma 3's images, numbered from 1; 0 for text


def real_tokens(mask: Any, batch_size: int, length: int) -> Bools | None:
    """Which of `length` columns, the cached ones included, are real, or None for all."""
    if mask is None:
        return None
    check_mask(mask, batch_size, length)
    real = batch.real_tokens(to_numpy(mask), (batch_size, length))
    return None if real.all() else real


def check_mask(mask: object, batch_size: int, length: int) -> None:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        got = f"a {mask.ndim}-D tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask is {got}; expected a 2-D padding mask. The pattern says which pairs are seen. "
            "If a model around these layers made that mask, call attnspec.hf.apply on that model instead"
        )
    if mask.shape != (batch_size, length):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected (batch, cached + new tokens) = "
            f"{(batch_size, length)}"
        )


def named_inputs(arguments: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Takes `attnspec_inputs` out of a call's arguments. Those that a family carries itself stay there."""
    named = dict(arguments.pop("attnspec_inputs", None) or {})
    if (carried := family_of(model_type).inputs) is None:
        return named
    for name, value in named.items():
        if (argument := carried.get(str(name).lower())) is None:
            raise ValueError(
                f"got attnspec_inputs {list(named)}, but {model_type} takes {list(carried)} only"
            )
        if arguments.get(argument) is not None:
            raise ValueError(f"got `{name}` twice: in attnspec_inputs, and as {argument}")
        tokens = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
        marks, shape = torch.as_tensor(value, device=tokens.device) != 0, tuple(tokens.shape[:2])
        if marks.shape not in (shape, (1, shape[1]), shape[1:]):
            raise ValueError(f"`{name}` has shape {tuple(marks.shape)}; expected (batch, length) = {shape}")
        arguments[argument] = marks.long().expand(shape)
    return {}


def split(
    stack: Stack, named: Mapping[str, Any], brought: Iterable[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """As `split_inputs`. The layers will get the `brought` ones from the model, if they declare them."""
    declared: dict[str, Any] = {name: None for name in brought if name in stack[0].layer.inputs}
    if twice := [name for name in declared if name in named]:
        raise ValueError(f"got attnspec_inputs {twice}, which the model's layers bring themselves")
    return split_inputs(stack, named, declared)
