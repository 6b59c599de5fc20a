"""Images and prefixes: **spans** of a causal model's tokens that see each other both ways.

A model such as Gemma 3 or PaliGemma says where they are in the mask that it asks for. A pattern reads them
from its input `image` or `prefix`, which has 0 outside a span and a number of its own for each span. The
adapter here fills that input in from the mask.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from attnspec import dsl, stored
from attnspec.compiler import ir
from attnspec.compiler.layout import Layout
from attnspec.hf.attention import MaskRequest, Step, TextCall
from attnspec.hf.context import Adapter
from attnspec.runtime.batch import prepare
from attnspec.runtime.tracing import outside_graph

IMAGE = "image"
PREFIX = "prefix"
IDS = "block_sequence_ids"  # transformers' name for each token's span, which is -1 outside one


def input_of(layout: Layout) -> str | None:
    """Returns the name of the layout's input for spans, if it declares one."""
    return next((name for name in (IMAGE, PREFIX) if name in layout.inputs), None)


def with_spans_of(own: Layout, layout: Layout) -> Layout:
    """Returns the layout, with spans that see themselves in the layers where the model's `own` has that."""
    name = input_of(own)
    if name is None:
        return layout
    spans = dsl.as_layer(f"input {name}; ahead(same({name}) & where({name}[i] > 0))").pattern
    assert spans is not None
    layers = []
    for layer, own_layer in zip(layout, own, strict=True):
        pattern = layer.pattern
        if pattern and own_layer.looks_ahead:
            pattern = ir.any_of(pattern, spans)
        layers.append(replace(layer, pattern=pattern, inputs=(*layer.inputs, name)))
    return dsl.parse(str(Layout(tuple(layers))))


@stored.storable
class Spans(Adapter):
    """The adapter of a model with spans. With `reads_token_types`, no mask says where they are."""

    def __init__(self, input_name: str, reads_token_types: bool) -> None:
        self.input_name = input_name
        self.reads_token_types = reads_token_types

    def can_trace(self, has_token_types: bool) -> bool:
        return not has_token_types

    def begin(self, call: TextCall) -> Adapter:
        if self.input_name in call.inputs:  # the caller's own stands
            return _SpansOfCall(None, call.token_types)
        numbers = torch.zeros(1, call.count, dtype=torch.int64, device="cpu")
        types = call.arguments.get("token_type_ids")
        if self.reads_token_types and types is not None:
            is_image = types[:, -call.count :].cpu() == 1
            numbers = _numbers(torch.where(is_image, (~is_image).cumsum(1), -1), call.start)
        call.inputs[self.input_name] = numbers
        return _SpansOfCall(self.input_name, call.token_types)


class _SpansOfCall(Adapter):
    def __init__(self, input_to_fill: str | None, token_types: int | None) -> None:
        self.input_to_fill = input_to_fill
        self.token_types = token_types  # how many the caller gave for each row

    def read_mask(self, step: Step, request: MaskRequest) -> bool:
        if self.token_types is None and torch.compiler.is_compiling():
            return False  # there are no spans, and looking for them would break the graph
        return outside_graph(self._take_spans, step, request)

    def _take_spans(self, step: Step, request: MaskRequest) -> bool:
        ids = _ids_in(request["mask_function"])
        if ids is None:
            return False
        if self.input_to_fill is not None:
            # The model pads token types on the right, even if they cover only the new tokens.
            first = 0 if self.token_types == step.count else step.start
            numbers = _numbers(ids.cpu()[:, first : first + step.count], step.start)
            step.batch = prepare(
                **step.batch.arrays, inputs=step.batch.inputs | {self.input_to_fill: numbers}
            )
        return True


def _ids_in(mask_function: Callable[..., Tensor]) -> Tensor | None:
    """Returns the ids that one of transformers' mask functions closes over, (batch, cached + new tokens)."""
    held = inspect.getclosurevars(mask_function).nonlocals
    if IDS in held:
        return held[IDS]
    for inner in held.get("mask_functions", [held.get("mask_function")]):
        ids = None if inner is None else _ids_in(inner)
        if ids is not None:
            return ids
    return None


def _numbers(ids: Tensor, start: int) -> Tensor:
    """Returns the input for new tokens with these ids. `start` cached tokens make its numbers unique.

    >>> _numbers(torch.tensor([[-1, 0, 0, -1, 1]]), start=10)
    tensor([[ 0, 11, 11,  0, 12]])
    """
    if start and (ids[:, 0] >= 0).any():
        raise ValueError(
            "this call starts inside an image or a prefix, whose tokens all see each other: pass it in one "
            "call with the token before it, and leave out prefill_chunk_size"
        )
    return torch.where(ids >= 0, ids + start + 1, 0)
