"""StreamingLLM: rotary positions count cache slots, so the distance to the sinks stops growing.

Distances within the window do not change, so keys are rotated once, by their positions in the text. The
sinks get a call of their own, with each query rotated as if it stood in the last slot. The model is told
that every position is 0 and we rotate in its place: its float32 angles drift as positions grow.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnspec import dsl
from attnspec.compiler.ir.printer import pattern_text
from attnspec.compiler.layout import Layer, Layout
from attnspec.hf.step import Step

# They pair dimension d with d + half of those that rotate, as the last thing before attention.
FAMILIES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt_neox",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
)
_FIXED_FREQUENCIES = ("default", "linear", "llama3", "yarn")


class Streaming:
    """A layout as windows and sinks, and the model's frequencies."""

    def __init__(self, body: Any, layout: Layout) -> None:
        config = body.config
        if config.model_type not in FAMILIES:
            raise ValueError(
                f"streaming=True needs rotary positions as in {', '.join(FAMILIES)}; got {config.model_type}"
            )
        self.rotary = body.rotary_emb
        kinds = self.rotary.rope_type  # Gemma 3 has one, and frequencies, for each type of layer
        by_type = isinstance(kinds, dict)
        if varying := sorted(set(kinds.values() if by_type else [kinds]) - set(_FIXED_FREQUENCIES)):
            raise ValueError(f"streaming=True needs frequencies that do not vary; got rope_type {varying}")
        self.buffers = [
            f"{config.layer_types[n]}_inv_freq" if by_type else "inv_freq" for n in range(len(layout))
        ]
        windows, sinks, self.slots = zip(*map(_split, layout), strict=True)
        self.layouts = Layout(windows), Layout(sinks)


class Rotation:
    """The angles of one call, which its layers share."""

    def __init__(self, streaming: Streaming, positions: Tensor) -> None:
        self.streaming, self.positions = streaming, positions
        self._turns: dict[tuple[Any, ...], _Turn] = {}

    def attend(self, step: Step, number: int, q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        slots = self.streaming.slots[number]
        turn = self._turn(number, None, q)
        k = turn(k)
        if slots is None:
            return step.call(0, number, turn(q), k, v, **scoring)
        window, window_lse = step.call(0, number, turn(q), k, v, return_lse=True, **scoring)
        scoring["sink_logits"] = None  # it joins the softmax once
        sinks, sinks_lse = step.call(
            1, number, self._turn(number, slots, q)(q), k, v, return_lse=True, **scoring
        )
        share = (sinks_lse - window_lse).nan_to_num().sigmoid()  # padding has -inf on both sides
        return window.to(share.dtype).lerp(sinks.to(share.dtype), share[..., None]).to(window.dtype)

    def _turn(self, number: int, slots: int | None, like: Tensor) -> _Turn:
        buffer = self.streaming.buffers[number]
        key = buffer, slots, like.device
        if key not in self._turns:
            positions = self.positions if slots is None else self.positions.clamp(max=slots - 1)
            angles = positions[:, None, :, None] * getattr(self.streaming.rotary, buffer).cpu().double()
            cos, sin = angles.cos(), angles.sin()
            dtype = torch.promote_types(like.dtype, torch.float32)
            self._turns[key] = _Turn(
                *(torch.cat(x, -1).to(like.device, dtype) for x in ((cos, cos), (-sin, sin)))
            )
        return self._turns[key]


@dataclass(frozen=True)
class _Turn:
    cos: Tensor
    signed_sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            return torch.cat([self(x[..., :size]), x[..., size:]], -1)
        return torch.addcmul(x * self.cos, x.roll(size // 2, -1), self.signed_sin).to(x.dtype)


def _split(layer: Layer) -> tuple[Layer, Layer, int | None]:
    """The window, the sinks that have left it, and the slots of a full cache (None without sinks)."""
    assert layer.pattern is not None
    text = " | ".join(sorted(pattern_text(layer.pattern).split(" | ")))
    match = re.fullmatch(r"global|local\((\d+)\)(?: \| sinks\((\d+)\))?", text)
    if match is None or layer.options.alibi:
        raise ValueError(
            f"streaming=True takes layers of `sinks(k) | local(w)`, `local(w)` or `global`, without alibi; "
            f"layer {layer.number} is `{layer}`"
        )
    size, keep = match.groups()
    if keep is None:
        return layer, layer, None
    window, sinks = dsl.as_layout(f"local({size}); sinks({keep}) & ~local({size})")
    return (
        replace(layer, pattern=window.pattern),
        replace(layer, pattern=sinks.pattern, options=replace(layer.options, sink_logits=False)),
        int(keep) + int(size),
    )
