"""Jamba's Mamba mixer. transformers' own starts every scan from an empty state, whatever its cache holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.models.jamba.modeling_jamba import JambaMambaMixer

from attnspec import stored


@stored.storable
class ContinuingJambaMixer(JambaMambaMixer):
    def forward(
        self, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **others: Any
    ) -> Tensor:
        """Tokens that follow cached ones go one at a time, as a single step does read the state."""
        mix, cache = super().forward, others.pop("cache_params", cache)
        if cache is None or not cache.has_previous_state(self.layer_idx):
            return mix(hidden_states, cache, attention_mask, **others)
        tokens = hidden_states.split(1, 1)
        masks = [None] * len(tokens) if attention_mask is None else attention_mask.split(1, 1)
        return torch.cat([mix(x, cache, mask, **others) for x, mask in zip(tokens, masks, strict=True)], 1)
