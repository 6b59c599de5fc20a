"""One layer of a pattern on a model's tokens: the image goes on the grid, and the mask into the scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnspec import dsl
from attnspec.blocks.inputs import read_by
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Grid, Layer
from attnspec.diffusers.calls import Call, Calls, is_recomputing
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


class Place(NamedTuple):
    """How one call of PyTorch's attention relates to what the attention module was given."""

    image_tokens: int | None  # None where the module was not given the text apart from them
    rows: int  # the module's batch
    first_row: int  # some processors attend to a few rows at a time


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
        if missing := sorted(set(self.plain.pattern.inputs) - set(self.inputs)):
            raise ValueError(f"the pattern reads {missing}: pass them to `apply` as inputs={{name: tensor}}")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, place: Place, calls: Calls, **scoring: Any
    ) -> Tensor:
        shift = self._shift_to_grid(q.shape[2], place.image_tokens, calls)
        if shift:
            q, k, v = (x.roll(shift, 2) for x in (q, k, v))
        # They are no buffers, so they stay behind when the model moves.
        inputs = {name: torch.as_tensor(x, device=q.device) for name, x in self.inputs.items()}
        attention = self.plain
        rows = self._rows_in_batch(len(q), place, calls)
        if mask is not None:
            # As padding, a mask would renumber the tokens, and so move the image off the grid.
            bias = _as_bias(mask, q.shape[2]).roll((shift, shift), (2, 3))
            if self.order.seen is None and self.order.given is not None:
                self._check_grid_is_unmasked(bias)
            if rows is not None and len(bias) > 1:
                bias = _among_empty_rows(bias, rows, place.rows)
            is_of_keys = bias.shape[2] == 1
            attention = self.masking_keys if is_of_keys else self.masking_pairs
            inputs[MASK] = bias[:, :, 0] if is_of_keys else bias
        if rows is None:
            out = attention(q, k, v, inputs=inputs or None, **scoring)
        else:
            # The other rows are padding, which has no pairs to compute.
            is_real = q.new_ones(len(q), q.shape[2], dtype=torch.bool)
            q, k, v, is_real = (_among_empty_rows(x, rows, place.rows) for x in (q, k, v, is_real))
            out = attention(q, k, v, attention_mask=is_real, inputs=inputs or None, **scoring)[rows]
        return out.roll(-shift, 2) if shift else out

    def _rows_in_batch(self, count: int, place: Place, calls: Calls) -> slice | None:
        """Where `count` rows lie in the batch, if they are a part of it and the pattern tells rows apart."""
        pattern = self.plain.pattern
        reads_row = pattern.reads_row or pattern.score_reads_row
        if reads_row and calls.latest.rows not in (None, place.rows) and not is_recomputing():
            raise ValueError(
                f"the pattern reads `b`, but the model has made {place.rows} rows for {self.name} "
                f"out of the latents' {calls.latest.rows}"
            )
        if count == place.rows or not (reads_row or self.inputs):
            return None
        if place.first_row + count > place.rows:
            raise ValueError(
                f"the pattern reads `b` or an input, but {self.name} attends to more rows than its batch of "
                f"{place.rows} has"
            )
        return slice(place.first_row, place.first_row + count)

    def _check_grid_is_unmasked(self, bias: Tensor) -> None:
        """A model that joins each row's text to its image, and pads after both, has no one place for it."""
        if self.grid is not None and bias[..., self.grid.start : self.grid.end].isinf().all(2).any():
            raise ValueError(
                f"with text={self.order.given!r}, {self.name} has padding on the grid. "
                "If the side is right, pass prompts of one length, or one at a time"
            )

    def _shift_to_grid(self, tokens: int, image_tokens: int | None, calls: Calls) -> int:
        """How far to roll the tokens, so that the image starts where the grid does."""
        if self.grid is None:
            return 0
        latent_tokens = self.grid.end - self.grid.start
        if image_tokens is None and self.order.text == "first":
            latent_tokens += calls.references_among(tokens)
        else:
            latent_tokens += calls.references_of(tokens, (image_tokens or tokens) - latent_tokens)
        if not is_recomputing():  # the latest call may be another by then
            self._check_tokens(self.grid, tokens, image_tokens, latent_tokens, calls.latest)
        text_before = tokens - (image_tokens or latent_tokens) if self.order.text == "first" else 0
        return self.grid.start - text_before

    def _check_tokens(
        self, grid: Grid, tokens: int, image_tokens: int | None, latent_tokens: int, call: Call
    ) -> None:
        """`latent_tokens` is how many tokens the grid and any references have together."""
        size = grid.end - grid.start
        text_tokens = tokens - latent_tokens
        is_joined = image_tokens is None and text_tokens > 0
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
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1) + (rows.start, batch - rows.stop))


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
