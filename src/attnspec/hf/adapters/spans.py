"""Images and prefixes: spans of a causal model's tokens that see each other both ways."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnspec import dsl
from attnspec.compiler import ir
from attnspec.compiler.layout import Layout
from attnspec.hf.inputs import IMAGE

IDS = "block_sequence_ids"  # transformers' name for each token's span, or -1
_INPUTS = (IMAGE, "prefix")


def input_of(layout: Layout) -> str | None:
    return next((name for name in _INPUTS if name in layout.inputs), None)


def with_spans_of(own: Layout, layout: Layout) -> Layout:
    """The layout, with spans whose tokens see each other in the layers where the model's own do."""
    if (name := input_of(own)) is None:
        return layout
    spans = dsl.as_layer(f"input {name}; ahead(same({name}) & where({name}[i] > 0))").pattern
    assert spans is not None
    layers = [
        replace(
            layer,
            pattern=ir.any_of(layer.pattern, spans)
            if layer.pattern and theirs.looks_ahead
            else layer.pattern,
            inputs=(*layer.inputs, name),
        )
        for layer, theirs in zip(layout, own, strict=True)
    ]
    return dsl.parse(str(Layout(tuple(layers))))


def ids_in(mask_function: Callable[..., Any]) -> Tensor | None:
    """The ids that one of transformers' mask functions was made from, (batch, cached + new tokens)."""
    held = inspect.getclosurevars(mask_function).nonlocals
    if IDS in held:
        return held[IDS]
    found = (
        ids_in(each) for each in held.get("mask_functions", [held.get("mask_function")]) if each is not None
    )
    return next((ids for ids in found if ids is not None), None)


def numbers(ids: Tensor, start: int, count: int, typed: int | None) -> Tensor:
    """For the new tokens: 0 outside a span, and for each span a number that no other call gives.

    `typed` counts the token types that the ids came from. The model pads them on the right.
    """
    ids = ids.cpu()[:, :count] if typed == count else ids.cpu()[:, start : start + count]
    if start and (ids[:, 0] >= 0).any():
        raise ValueError(
            "this call starts inside an image or a prefix, whose tokens all see each other: pass it in one "
            "call with the token before it, and leave out prefill_chunk_size"
        )
    return torch.where(ids >= 0, ids + start + 1, 0)


def from_token_types(token_type_ids: Tensor) -> Tensor:
    """Ids for each run of 1."""
    is_image = token_type_ids.cpu() == 1
    return torch.where(is_image, (~is_image).cumsum(1), -1)
