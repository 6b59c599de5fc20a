"""BigBird, which does not call transformers' attention interface, so `apply` gives it this subclass.

Under any other pattern than its own, a layer attends by the call's step as usual (see `attention.py`). Under
its own, it must give transformers' very pairs, with the random blocks that the model draws in each call.
Those go into two tables by (head, query block, key block), which a pattern of ours reads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig
from transformers.models.big_bird.modeling_big_bird import BigBirdAttention

from attnspec import dsl, stored
from attnspec.compiler.layout import Layer
from attnspec.hf import compat
from attnspec.hf.attention import STEP_KEYWORD, LayerCall, expect_step
from attnspec.hf.importer.layout import own_layout
from attnspec.module import Attention, Stack

_LENGTHS_OF_THE_PAPER = (1024, 3072, 4096)  # transformers draws for these in another way


@stored.storable
class PatternedBigBirdAttention(BigBirdAttention):
    """Replaces the module around the projections: on a short text, the model swaps the one that has them."""

    attnspec_blocks: Attention | None = None  # in a layer that has the model's own pattern
    attnspec_full: Attention  # and for texts too short for blocks

    def forward(
        self, hidden_states: Tensor, *, from_mask: Tensor | None = None, **others: Any
    ) -> tuple[Tensor, None]:
        step = expect_step(others.get(STEP_KEYWORD))
        if step.wants_weights:
            raise ValueError(
                "output_attentions is not supported for BigBird, whose attention weights transformers takes "
                "from a module that a pattern replaces: call attnspec.hf.remove(model) first"
            )
        inner = self.self
        # The model pads to whole blocks. Only its own pattern counts those columns.
        tokens = hidden_states if self.attnspec_blocks is not None else hidden_states[:, : step.count]
        q, k, v = (
            project(tokens).unflatten(2, (inner.num_attention_heads, -1)).transpose(1, 2)
            for project in (inner.query, inner.key, inner.value)
        )
        is_sparse = from_mask is not None  # the model's block-sparse attention has no dropout
        dropout = self.config.attention_probs_dropout_prob if self.training and not is_sparse else 0.0
        if self.attnspec_blocks is None:
            scoring = {"scale": q.shape[3] ** -0.5, "dropout_p": dropout}
            out = step.attend(LayerCall(self.attnspec_layer, q, k, v, scoring))
        elif "document_ids" in step.batch.arrays:
            raise ValueError("BigBird's own pattern cannot pack documents into a row: give it another")
        elif from_mask is None:  # the model has gone over to full attention
            out = self.attnspec_full(q, k, v, batch=step.batch, dropout_p=dropout)
        else:
            inputs = {"real": from_mask[:, 0, :, 0] != 0, **_tables(inner, q.shape[2], q.device)}
            out = self.attnspec_blocks(q, k, v, inputs=inputs)
        out = pad(out.transpose(1, 2).flatten(2), (0, 0, 0, hidden_states.shape[1] - tokens.shape[1]))
        return self.output(out, hidden_states), None


def layer_attributes(config: PreTrainedConfig, layers: Stack) -> list[dict[str, Attention]]:
    """Returns the attributes of each layer's module. Only those with the model's own pattern need any."""
    if config.add_cross_attention:
        raise ValueError("BigBird is not supported with add_cross_attention")
    if config.attention_type != "block_sparse" or config.is_decoder:
        return [{} for _ in layers]
    own = own_layout(config, None)[0]
    pair = f"h, i // {config.block_size}, j // {config.block_size}"
    blocks, full = dsl.parse(f"""
        bidirectional
        input real, seen, log_count
        where(seen[{pair}] != 0 and real[i] != 0 and real[j] != 0) with score = qk + log_count[{pair}]
        global
    """)

    def attributes(layer: Layer, backend: str) -> dict[str, Attention]:
        if (layer.pattern, layer.options) != (own.pattern, own.options):
            return {}
        return {
            "attnspec_blocks": Attention(replace(blocks, number=layer.number), backend),
            "attnspec_full": Attention(replace(full, number=layer.number), backend),
        }

    return [attributes(module.layer, module.backend) for module in layers]


def _tables(inner: Any, length: int, device: torch.device) -> dict[str, Tensor]:
    """Returns whether each block of pairs is seen, and the log of how often the model gathers it.

    A block that is gathered twice weighs double in the softmax. In eval mode, every draw is block 0.
    """
    drawn = torch.from_numpy(_draw(inner, length)).long()
    block = torch.arange(length // inner.block_size, device="cpu")
    is_end = (block == 0) | (block == block[-1])
    fixed = ((block[:, None] - block).abs() <= 1) | is_end[:, None] | is_end
    counts = fixed.long().repeat(len(drawn), 1, 1)
    counts[:, 1:-1].scatter_add_(2, drawn, torch.ones_like(drawn))
    return {"seen": counts > 0, "log_count": counts.clamp(min=1).log().to(device)}


def _draw(inner: Any, length: int) -> np.ndarray:
    """Returns the random blocks as the model draws them from numpy's seed: (heads, inner blocks, draws)."""
    size = inner.block_size
    count = inner.num_random_blocks
    heads = inner.num_attention_heads
    if inner.training:
        np.random.seed(inner.seed)
    if length in _LENGTHS_OF_THE_PAPER:
        sizes = inner.max_seqlen, inner.max_seqlen, size, size, count
        rows = [getattr(inner, compat.BIG_BIRD_DRAW.name)(*sizes, last_idx=1024) for _ in range(heads)]
        return np.stack(rows)[:, : length // size - 2]
    plan = getattr(inner, compat.BIG_BIRD_PLAN.name)(length, size, count)
    draw = getattr(inner, compat.BIG_BIRD_DRAW_BY_PLAN.name)
    return np.stack(draw(length, length, size, size, heads, *plan))
