"""One layer of a pattern on a model's tokens: the image goes on the grid, and the mask into the scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from attnspec import dsl
from attnspec.blocks.inputs import read_by
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.module import Attention

Side = Literal["first", "last"]
MASK = "diffusers_mask"


@dataclass
class Order:
    """Where a model puts the text. Its layers share this, as only some see the two being joined."""

    given: Side | None
    seen: Side | None = None

    @property
    def text(self) -> Side | None:
        return self.seen or self.given

    def see(self, side: Side) -> None:
        if self.given not in (None, side):
            raise ValueError(f"got text={self.given!r}, but the model puts its text {side}: leave `text` out")
        self.seen = side


class ImageLayer:
    def __init__(
        self, name: str, layer: Layer, backend: str, inputs: Mapping[str, Tensor], order: Order
    ) -> None:
        self.name = name
        self.grid = layer.grid
        self.order = order
        self.plain = Attention(layer, backend)
        self.masking_keys = Attention(_with_mask(layer, "b, h, j"), backend)
        self.masking_pairs = Attention(_with_mask(layer, "b, h, i, j"), backend)
        self.inputs = read_by(self.plain.pattern, inputs) or {}
        if missing := sorted(set(self.plain.pattern.input_names) - set(self.inputs)):
            raise ValueError(f"the pattern reads {missing}: pass them to `apply` as inputs={{name: tensor}}")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, image_tokens: int | None, **scoring: Any
    ) -> Tensor:
        """`image_tokens` is None where the model does not say which of the tokens those are."""
        shift = self._shift_to_grid(q.shape[2], image_tokens)
        if shift:
            q, k, v = (x.roll(shift, 2) for x in (q, k, v))
        attention, inputs = self.plain, self.inputs
        if mask is not None:
            # As padding, a mask would renumber the tokens, and so move the image off the grid.
            bias = _as_bias(mask, q.shape[2]).roll((shift, shift), (2, 3))
            if self.order.seen is None and self.order.given is not None:
                self._check_grid_is_unmasked(bias)
            is_of_keys = bias.shape[2] == 1
            attention = self.masking_keys if is_of_keys else self.masking_pairs
            inputs = inputs | {MASK: bias[:, :, 0] if is_of_keys else bias}
        out = attention(q, k, v, inputs=inputs or None, **scoring)
        return out.roll(-shift, 2) if shift else out

    def _check_grid_is_unmasked(self, bias: Tensor) -> None:
        """A model that joins each row's text to its image, and pads after both, has no one place for it."""
        if self.grid is not None and bias[..., self.grid.start : self.grid.end].isinf().any():
            raise ValueError(
                f"with text={self.order.given!r}, {self.name} has padding on the grid. "
                "If the side is right, pass prompts of one length, or one at a time"
            )

    def _shift_to_grid(self, tokens: int, image_tokens: int | None) -> int:
        if self.grid is None:
            return 0
        size = self.grid.end - self.grid.start
        is_joined = image_tokens is None and self.order.text is not None
        if size != (image_tokens or tokens) and not (is_joined and size < tokens):
            hint = image_tokens is None and size < tokens
            raise ValueError(
                f"`{self.grid}` has {size:,} tokens, but {self.name} has {image_tokens or tokens:,}. "
                "Set the grid to the latents' size in patches"
                + (", or, if the others are text, pass text='first' or 'last' to `apply`" if hint else "")
            )
        text_tokens = tokens - size
        if self.grid.start > text_tokens:
            raise ValueError(
                f"`{self.grid}` starts after {self.grid.start:,} tokens, but {self.name} has {text_tokens:,} "
                "beside the image's. Leave `from` out: it then fits any text"
            )
        if text_tokens and self.order.text is None:
            raise ValueError(
                f"cannot tell where {self.name} has its text: pass text='first' or 'last' to `apply`"
            )
        return self.grid.start - (text_tokens if self.order.text == "first" else 0)


def _with_mask(layer: Layer, indices: str) -> Layer:
    score = "qk" if layer.options.score is None else expression_text(layer.options.score)
    header = f"bidirectional\n{layer.grid or ''}\ninput {', '.join([*layer.inputs, MASK])}"
    masked = dsl.as_layer(f"{header}\nglobal with score = ({score}) + {MASK}[{indices}]")
    return replace(layer, inputs=masked.inputs, options=replace(layer.options, score=masked.options.score))


def _as_bias(mask: Tensor, keys: int) -> Tensor:
    """What PyTorch would add to the scores: (batch or 1, heads or 1, queries or 1, keys)."""
    mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)
    if mask.stride(2) == 0:  # a mask of keys that was expanded
        mask = mask[:, :, :1]
    return mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
