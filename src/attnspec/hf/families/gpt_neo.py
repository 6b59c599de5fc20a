"""GPT-Neo does not call transformers' attention interface, so `apply` gives its modules this subclass."""

from __future__ import annotations

from torch import Tensor
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention

from attnspec import stored
from attnspec.hf.adapters.tensor_parallel import find_heads
from attnspec.hf.attention import LayerCall, expect_step


@stored.storable
class PatternedGPTNeoAttention(GPTNeoSelfAttention):
    """Attends by the call's step, which arrives in the mask's place (see `attention.py`)."""

    def _attn(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: object
    ) -> tuple[Tensor, Tensor | None]:
        # GPT-Neo does not scale its products.
        scoring = {"scale": 1.0, "dropout_p": self.attn_dropout.p if self.training else 0.0}
        heads = find_heads(self, query.shape[1], key.shape[1])
        call = LayerCall(self.attnspec_layer, query, key, value, scoring, heads)
        return expect_step(attention_mask).attend(call), call.weights
