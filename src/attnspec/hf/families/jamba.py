"""Jamba's Mamba mixer, for calls of several tokens after cached ones, as in a prefill by chunks.

transformers' own starts every scan from an empty state, whatever its cache holds. So `apply` gives the
mixers this subclass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.models.jamba.modeling_jamba import JambaMambaMixer

from attnspec import stored


@stored.storable
class ContinuingJambaMixer(JambaMambaMixer):
    """Once the cache has a state, feeds tokens one at a time: only a call of one token reads that state."""

    def forward(
        self,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        mix = super().forward
        cache = others.pop("cache_params", cache)  # its name in some versions of transformers
        if cache is None or not cache.has_previous_state(self.layer_idx):
            return mix(hidden_states, cache, attention_mask, **others)
        tokens = hidden_states.split(1, 1)
        masks = [None] * len(tokens) if attention_mask is None else attention_mask.split(1, 1)
        return torch.cat([mix(x, cache, mask, **others) for x, mask in zip(tokens, masks, strict=True)], 1)
