"""Runs one layer of a pattern in place of a model's call of PyTorch's attention, which `processor.py` caught.

A pattern's **grid** says where the image's tokens lie. The model's sequence may also have text, before or
after the image, and **references** (other images) straight after it. Image and references together are the
**latents**. So the layer rolls the tokens until the image is on the grid, attends, and rolls the output back.
With three tokens of text, and a grid of four that starts at 0:

    the model's order     T T T I I I I R R
    the pattern's order   I I I I R R T T T
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler import ir
from attnspec.compiler.layout import Grid, Layer
from attnspec.diffusers.latents import CallHistory, ModelCall, is_recomputing
from attnspec.module import Attention
from attnspec.runtime.call import read_by

Side = Literal["first", "last"]
_MASK = "diffusers_mask"  # the input through which a score reads the model's own mask


@stored.storable
@dataclass
class TextOrder:
    """The side of the image on which a model puts its text. All layers share it, as only some can see it."""

    given: Side | None  # by the caller of `apply`
    seen: Side | None = None  # in a processor that joined the text to the image

    @property
    def text(self) -> Side | None:
        return self.seen or self.given

    def see(self, side: Side) -> None:
        """Notes the side that a processor has used. Raises if the caller gave the other."""
        if self.given not in (None, side):
            raise ValueError(f"got text={self.given!r}, but the model puts its text {side}: leave `text` out")
        self.seen = side


class AttentionSite(NamedTuple):
    """How one call of PyTorch's attention relates to what the attention module was given."""

    image_tokens: int | None  # None where the module was not given the text apart from them
    rows: int  # the module's batch
    first_row: int  # where this call starts in that batch, as some processors take a few rows at a time


@stored.storable
class ImageLayer:
    """The pattern of one attention module, whose `name` in the model is like "blocks.3.attn1"."""

    def __init__(
        self, name: str, layer: Layer, backend: str, inputs: Mapping[str, Tensor], order: TextOrder
    ) -> None:
        self.name = name
        self.grid = layer.grid
        self.order = order
        self.plain = Attention(layer, backend)
        # The model's own mask is added to the scores. These two read a mask of keys, and one of pairs.
        self.masking_keys = Attention(_with_mask(layer, ir.Slot("j")), backend)
        self.masking_pairs = Attention(_with_mask(layer, ir.Slot("i"), ir.Slot("j")), backend)
        self.inputs = read_by(self.plain.pattern, inputs) or {}
        if missing := sorted(set(self.plain.pattern.inputs) - set(self.inputs)):
            raise ValueError(f"the pattern reads {missing}: pass them to `apply` as inputs={{name: tensor}}")

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        site: AttentionSite,
        calls: CallHistory,
        **scoring: Any,
    ) -> Tensor:
        """Returns the output in the model's order of tokens. `mask` and `scoring` are the model's own."""
        shift = self._shift_to_grid(q.shape[2], site.image_tokens, calls)
        if shift:
            q, k, v = (x.roll(shift, 2) for x in (q, k, v))
        # The inputs are not buffers of the model, so they stay behind when it moves to a device.
        inputs = {name: torch.as_tensor(value, device=q.device) for name, value in self.inputs.items()}
        attention = self.plain
        rows = self._rows_in_batch(len(q), site, calls)
        if mask is not None:
            # As padding, a mask would renumber the tokens, and so move the image off the grid.
            bias = _as_bias(mask, q.shape[2]).roll((shift, shift), (2, 3))
            if self.order.seen is None and self.order.given is not None:
                self._check_grid_is_unmasked(bias)
            if rows is not None and len(bias) > 1:
                bias = _among_empty_rows(bias, rows, site.rows)
            if bias.shape[2] == 1:
                attention = self.masking_keys
                inputs[_MASK] = bias[:, :, 0]
            else:
                attention = self.masking_pairs
                inputs[_MASK] = bias
        if rows is None:
            out = attention(q, k, v, inputs=inputs or None, **scoring)
        else:
            # Rows must keep their numbers, so the rest of the batch is filled with padding (which is free).
            is_real = q.new_ones(len(q), q.shape[2], dtype=torch.bool)
            q, k, v, is_real = (_among_empty_rows(x, rows, site.rows) for x in (q, k, v, is_real))
            out = attention(q, k, v, attention_mask=is_real, inputs=inputs or None, **scoring)[rows]
        return out.roll(-shift, 2) if shift else out

    def _rows_in_batch(self, count: int, site: AttentionSite, calls: CallHistory) -> slice | None:
        """Returns where `count` rows lie in the batch; None if they are all of it, or that cannot matter."""
        pattern = self.plain.pattern
        reads_row = pattern.reads_row or pattern.score_reads_row
        if reads_row and calls.latest.rows not in (None, site.rows) and not is_recomputing():
            raise ValueError(
                f"the pattern reads `b`, but the model has made {site.rows} rows for {self.name} "
                f"out of the latents' {calls.latest.rows}"
            )
        if count == site.rows or not (reads_row or self.inputs):
            return None
        if site.first_row + count > site.rows:
            raise ValueError(
                f"the pattern reads `b` or an input, but {self.name} attends to more rows than its batch of "
                f"{site.rows} has"
            )
        return slice(site.first_row, site.first_row + count)

    def _check_grid_is_unmasked(self, bias: Tensor) -> None:
        """Raises if a key on the grid is padding, which no query sees. The image is then not on the grid."""
        # That happens if a model joins each row's text to its image, and pads after both.
        if self.grid is not None and bias[..., self.grid.start : self.grid.end].isinf().all(2).any():
            raise ValueError(
                f"with text={self.order.given!r}, {self.name} has padding on the grid. "
                "If the side is right, pass prompts of one length, or one at a time"
            )

    def _shift_to_grid(self, tokens: int, image_tokens: int | None, calls: CallHistory) -> int:
        """Returns how far to roll the tokens, so that the image starts where the grid does."""
        if self.grid is None:
            return 0
        latent_tokens = self.grid.end - self.grid.start
        if image_tokens is None and self.order.text == "first":
            latent_tokens += calls.references_by_length(tokens)
        else:
            spare = (image_tokens or tokens) - latent_tokens
            latent_tokens += calls.references_by_spare(tokens, spare)
        if not is_recomputing():  # the latest call may be another by then
            self._check_tokens(self.grid, tokens, image_tokens, latent_tokens, calls.latest)
        text_before = tokens - (image_tokens or latent_tokens) if self.order.text == "first" else 0
        return self.grid.start - text_before

    def _check_tokens(
        self, grid: Grid, tokens: int, image_tokens: int | None, latent_tokens: int, call: ModelCall
    ) -> None:
        """Raises unless the image's place is certain. The grid and any references have `latent_tokens`."""
        size = grid.end - grid.start
        text_tokens = tokens - latent_tokens
        is_joined = image_tokens is None and text_tokens > 0  # the module got text and image as one tensor
        # Joined text is whatever remains, so the arguments or another layer must show the latents' size.
        if is_joined and not call.latents.is_counted and self.order.seen is None:
            raise ValueError(
                f"`{grid}` has {size} tokens, but {self.name} has {tokens}. Set the grid to the latents' "
                "size in patches, or, if the others are text, pass check_grid=False to `apply`"
            )
        if not is_joined and latent_tokens != (image_tokens or tokens):
            references = f" and the references {latent_tokens - size}" if latent_tokens > size else ""
            raise ValueError(
                f"`{grid}` has {size} tokens{references}, but {self.name} has {image_tokens or tokens}. "
                "Set the grid to the latents' size in patches"
            )
        if grid.start > text_tokens:
            raise ValueError(
                f"`{grid}` starts after {grid.start} tokens, but {self.name} has {text_tokens} "
                "beside the image's. Leave `from` out: it then fits any text"
            )
        if text_tokens and self.order.text is None:
            raise ValueError(
                f"{self.name} has {text_tokens} tokens beside the image's, on a side that cannot be told: "
                "pass text='first' or 'last' to `apply`"
            )
        if is_joined and self.order.seen is None and call.tokens is not None and tokens > call.tokens:
            raise ValueError(
                f"{self.name} has {tokens - call.tokens} tokens that are neither latents nor text, "
                "so the image could lie anywhere. If they stand on the text's side, pass check_grid=False"
            )


def _among_empty_rows(x: Tensor, rows: slice, batch: int) -> Tensor:
    """Returns a batch of that size, with `x` in those rows and zeros in the others."""
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1) + (rows.start, batch - rows.stop))


def _with_mask(layer: Layer, *tokens: ir.Slot) -> Layer:
    """Returns the layer with a score that also adds the model's mask, read by row, head and those tokens."""
    mask = ir.Element(_MASK, (ir.ROW, ir.HEAD, *tokens))
    options = replace(layer.options, score=ir.Arith("+", layer.options.score or ir.PRODUCT, mask))
    return replace(layer, inputs=(*layer.inputs, _MASK), options=options)


def _as_bias(mask: Tensor, keys: int) -> Tensor:
    """Returns what PyTorch would add to the scores: (batch or 1, heads or 1, queries or 1, keys)."""
    mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)  # it may lack leading axes
    if mask.stride(2) == 0:  # a mask of keys that was expanded
        mask = mask[:, :, :1]
    return mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
