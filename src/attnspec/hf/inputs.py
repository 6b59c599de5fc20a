"""From a model's arguments to attnspec's: padding, and the inputs that a family brings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnspec import dsl
from attnspec.compiler import batch, ir
from attnspec.compiler.batch import Bools
from attnspec.compiler.layout import Layout
from attnspec.hf.families import family_of
from attnspec.runtime.batch import to_numpy

HUB = "hub"  # Longformer's global_attention_mask
IMAGE = "image"  # Gemma 3's images, numbered from 1; 0 for text
IMAGE_SPANS = f"ahead(same({IMAGE}) & where({IMAGE}[i] > 0))"


def real_tokens(mask: object, batch_size: int, length: int) -> Bools | None:
    """Which of `length` columns, the cached ones included, are real, or None for all."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        got = f"a {mask.ndim}-D tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask is {got}; expected a 2-D padding mask. The pattern says which pairs are seen"
        )
    if mask.shape != (batch_size, length):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected (batch, cached + new tokens) = "
            f"{(batch_size, length)}"
        )
    real = batch.real_tokens(to_numpy(mask), (batch_size, length))
    return None if real.all() else real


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


def image_numbers(token_type_ids: Tensor | None, start: int, count: int) -> Tensor:
    """Each run of image tokens is numbered by its first column, so no two calls share a number."""
    if token_type_ids is None:
        return torch.zeros(1, count, dtype=torch.int64, device="cpu")
    is_image = token_type_ids[:, -count:].cpu() == 1
    if start and is_image[:, 0].any():
        raise ValueError(
            "this call starts inside an image, whose tokens all see each other: pass an image in one call "
            "with the token before it, and leave out prefill_chunk_size"
        )
    last_text = (torch.arange(1, count + 1, device="cpu") * ~is_image).cummax(1).values
    return (start + last_text + 1) * is_image


def with_image_spans(layout: Layout) -> Layout:
    """The layout, with each image's tokens seeing each other, unless it has its own say on images."""
    if IMAGE in layout.inputs or not layout.causal:
        return layout
    spans = dsl.as_layer(f"input {IMAGE}; {IMAGE_SPANS}").pattern
    assert spans is not None
    layers = [
        replace(
            layer, pattern=layer.pattern and ir.any_of(layer.pattern, spans), inputs=(*layer.inputs, IMAGE)
        )
        for layer in layout
    ]
    return dsl.parse(str(Layout(tuple(layers))))
