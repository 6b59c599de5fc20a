"""StreamingLLM: rotary positions count cache slots, so the distance to the sinks stops growing.

Under `sinks(k) | local(w)` a full cache has `k + w` **slots**. Distances within the window do not change, so
keys are rotated once, by their positions in the text. The sinks get a call of their own, with each query
rotated as if it stood in the last slot, and the two results are merged. The model is told that every
position is 0, and the adapter here rotates in its place: the model's float32 angles drift as positions grow.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from attnspec import dsl, stored
from attnspec.blocks.layers import Rotation
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.simplify.bounds import Boxes, refine_boxes, verdict
from attnspec.compiler.simplify.normalize import Sum, normalize
from attnspec.hf.attention import LayerCall, Step, TextCall
from attnspec.hf.context import Adapter
from attnspec.hf.families import registry
from attnspec.module import merge

FAMILIES = tuple(name for name, family in registry.FAMILIES.items() if family.streams)
_FIXED_FREQUENCIES = ("default", "linear", "llama3", "yarn")
_MAX_BOXES = 2**15  # of (distance, key) that a proof may leave undecided at once


@stored.storable
class Streaming(Adapter):
    """The adapter of a model with `streaming=True`. `slots` are each layer's, or None if it has no sinks."""

    def __init__(self, body: PreTrainedModel, slots: Sequence[int | None]) -> None:
        config = body.config
        if config.model_type not in FAMILIES:
            raise ValueError(
                f"streaming=True needs rotary positions as in {', '.join(FAMILIES)}; got {config.model_type}"
            )
        self.rotary = body.rotary_emb
        self.slots = slots
        kinds = self.rotary.rope_type  # Gemma 3 has one, and frequencies, for each type of layer
        by_type = isinstance(kinds, dict)
        if varying := sorted(set(kinds.values() if by_type else [kinds]) - set(_FIXED_FREQUENCIES)):
            raise ValueError(f"streaming=True needs frequencies that do not vary; got rope_type {varying}")
        # The name of each layer's frequencies in `self.rotary`.
        self.buffers = [
            f"{config.layer_types[n]}_inv_freq" if by_type else "inv_freq" for n in range(len(slots))
        ]

    def can_trace(self, has_token_types: bool) -> bool:
        return False

    def begin(self, call: TextCall) -> Adapter:
        call.arguments["position_ids"] = torch.zeros(1, call.count, dtype=torch.int64, device=call.device)
        return _RotationsOfCall(self, call.positions)


class _RotationsOfCall(Adapter):
    """Rotates and attends in one call of the model, whose layers share their rotations."""

    def __init__(self, streaming: Streaming, positions: Tensor) -> None:
        self.streaming = streaming
        self.positions = positions
        self._rotations: dict[tuple[str, int | None, torch.device], Rotation] = {}

    def attend(self, step: Step, module: nn.Module, call: LayerCall) -> Tensor:
        window, sinks = step.layers_for(call)
        slots = self.streaming.slots[call.number]
        in_text = self._rotation(call.number, None, call.q)
        k = in_text.apply(call.k)
        scoring = call.scoring | {"return_lse": True, "return_weights": step.wants_weights}
        out, lse, *weights = window(in_text.apply(call.q), k, call.v, **scoring)
        if slots is not None:
            in_last_slot = self._rotation(call.number, slots, call.q)
            scoring["sink_logits"] = None  # that joins the softmax once
            far, far_lse, *far_weights = sinks(in_last_slot.apply(call.q), k, call.v, **scoring)
            parts = zip((out, *weights), (far, *far_weights), strict=True)
            out, *weights = (merge(both, (lse, far_lse))[0] for both in parts)
        if weights:
            (call.weights,) = weights
        return out

    def _rotation(self, number: int, slots: int | None, like: Tensor) -> Rotation:
        """Returns the layer's rotation by the new tokens' positions, which stop at the last of `slots`."""
        buffer = self.streaming.buffers[number]
        key = buffer, slots, like.device
        if key not in self._rotations:
            positions = self.positions if slots is None else self.positions.clamp(max=slots - 1)
            frequencies = getattr(self.streaming.rotary, buffer)
            rotation = Rotation.with_frequencies(positions, frequencies, like.dtype)
            self._rotations[key] = Rotation(*(x.to(like.device) for x in rotation))
        return self._rotations[key]


def split(layout: Layout) -> tuple[list[Layout], Sequence[int | None]]:
    """Returns a layout of the windows and one of the sinks that have left them, and each layer's slots.

    >>> (windows, sinks), slots = split(dsl.parse("sinks(4) | local(12)"))
    >>> str(windows[0]), str(sinks[0]), slots
    ('local(12)', 'sinks(4) & ~local(12)', (16,))
    """
    windows, sinks, slots = zip(*map(_split_layer, layout), strict=True)
    return [Layout(windows), Layout(sinks)], slots


def _split_layer(layer: Layer) -> tuple[Layer, Layer, int | None]:
    is_plain = layer.attends and not (
        layer.options.alibi or layer.looks_ahead or layer.inputs_for(Use.PATTERN)
    )
    sizes = _sinks_and_window(layer.pattern) if is_plain else None
    if sizes is None:
        raise ValueError(
            "streaming=True takes layers with the pairs of `sinks(k) | local(w)`, `local(w)` or `global`, "
            f"without alibi; layer {layer.number} is `{layer}`"
        )
    score = layer.options.score
    if score is not None and {ir.QUERY, ir.KEY} & set(ir.walk(score)):
        raise ValueError(
            "streaming=True counts positions in cache slots, and a score's `i` and `j` count them in the "
            f"text; layer {layer.number} is `{layer}`"
        )
    keep, size = sizes
    if not keep:
        return layer, layer, None
    window, sinks = dsl.as_layout(f"local({size}); sinks({keep}) & ~local({size})")
    return (
        replace(layer, pattern=window.pattern),
        replace(layer, pattern=sinks.pattern, options=replace(layer.options, sink_logits=False)),
        keep + size,
    )


@lru_cache(maxsize=64)
def _sinks_and_window(pattern: ir.Condition) -> tuple[int, int] | None:
    """Returns (k, w) if the pattern provably holds just where j < k or i - j < w, at every length."""
    last = MAX_TOKENS
    # From here on `i` stands for the distance, so that the window and the sinks are boxes.
    pattern = _cancel(ir.substitute(pattern, ir.QUERY, ir.Arith("+", ir.QUERY, ir.KEY)))
    pattern = normalize(pattern, {ir.QUERY: (0, last), ir.KEY: (0, last)})

    def fails(distance: int, key: int) -> bool:
        return not verdict(pattern, {ir.QUERY: (distance, distance), ir.KEY: (key, key)})[0]

    # The farthest key and the farthest distance give a guess at each, which is then proved.
    size = bisect_left(range(last), True, key=lambda distance: fails(distance, last))
    keep = 0 if size == last else bisect_left(range(last), True, key=lambda key: fails(last, key))
    everywhere = range(last + 1)
    proved = (
        size > 0
        and _holds_nowhere(ir.negate(pattern), range(size), everywhere)
        and _holds_nowhere(ir.negate(pattern), everywhere, range(keep))
        and (size == last or _holds_nowhere(pattern, everywhere[size:], everywhere[keep:]))
    )
    return (keep, size) if proved else None


def _cancel(node: Any) -> Any:
    """Rewrites (i + j) - j to i, which interval arithmetic cannot see."""
    node = ir.map_children(node, _cancel)
    return Sum.of(node).expression() if isinstance(node, ir.Expr) else node


def _holds_nowhere(condition: ir.Condition, distances: range, keys: range) -> bool:
    """Returns whether that can be proved, by halving boxes along their longer or their shorter side."""

    def halve(pick: Callable[..., Any], boxes: Boxes) -> Boxes:
        return boxes.halved(pick(np.ma.masked_equal(boxes.last - boxes.first, 0), axis=0))

    return any(
        not refine_boxes(condition, Boxes.of(distances, keys), {}, partial(halve, pick), _MAX_BOXES).number
        for pick in (np.argmax, np.argmin)
    )
