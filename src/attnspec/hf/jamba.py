"""Jamba's Mamba mixer, which goes through padding and the cache as the one in `attnspec.build` does."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.models.jamba.modeling_jamba import JambaMambaMixer

from attnspec.blocks import mamba
from attnspec.blocks.history import History
from attnspec.hf.step import running


class ContinuingJambaMixer(JambaMambaMixer):
    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **others: Any) -> Tensor:
        step = running.step
        if step is None or step.caches is None:  # a checkpointed layer runs again after the step has ended
            positions = None if attention_mask is None else attention_mask.cumsum(1) * attention_mask - 1
            return mamba.mix(self._mix, hidden_states, positions)
        states: Any = step.caches[0].states
        if self.layer_idx not in states:
            states[self.layer_idx] = History(mamba.empty_state(self, hidden_states), step.caches[0].depth)
        positions = step.positions.to(hidden_states.device).expand(len(hidden_states), -1)
        return mamba.mix_cached(self._mix, hidden_states, positions, states[self.layer_idx])

    def _mix(self, hidden: Tensor, cache: Any = None, mask: Tensor | None = None) -> Tensor:
        if cache is not None:  # it holds one layer, which the mixer looks for under its own number
            cache = Cache(layers=cache.layers * (self.layer_idx + 1))
        return super().forward(hidden, cache, mask)
