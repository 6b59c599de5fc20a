"""GPT-Neo, which does not call transformers' attention interface."""

from __future__ import annotations

from torch import Tensor
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention

from attnspec import stored
from attnspec.hf.adapters.tensor_parallel import find_heads
from attnspec.hf.step import expect_step


@stored.storable
class PatternedGPTNeoAttention(GPTNeoSelfAttention):
    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: object) -> tuple[Tensor, None]:
        dropout = self.attn_dropout.p if self.training else 0.0
        step = expect_step(attention_mask)
        heads = find_heads(self, query.shape[1])
        out = step.attend(self.attnspec_layer, query, key, value, heads=heads, scale=1.0, dropout_p=dropout)
        return out, None
