"""attnspec's KV cache, in the shape that transformers' models and `generate` expect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

import attnspec.runtime.cache
from attnspec.hf.step import running
from attnspec.module import Stack

CACHE_NAMES = ("cache", "past_key_values")  # models take one or both, by transformers' version
DRAFT_TOKENS = 256  # what assisted generation may take back at once


class PatternCache(Cache):
    """Keeps the keys that the pattern may still need. A model makes one itself; so does `new_cache`."""

    def __init__(self, config: Any, stacks: Sequence[Stack], signature: str, rollback: int = 0) -> None:
        self.signature = signature
        self.stores = tuple(stack.new_cache(rollback) for stack in stacks)
        self.real: Tensor | None = None  # the padding mask so far; None without padding
        self.is_packed = False
        own = DynamicCache(config=config).layers  # mamba layers keep transformers' state
        self._mamba = [own[layer.number] for layer in stacks[0].layout if layer.is_mamba]
        super().__init__(
            layers=[
                own[layer.number] if layer.is_mamba else _AttentionLayer(self.stores[0], layer.number)
                for layer in stacks[0].layout
            ]
        )

    def __repr__(self) -> str:
        return f"PatternCache(length={self.length}, nbytes={self.nbytes})"

    @property
    def length(self) -> int:
        """Tokens that a row has brought, padding included."""
        return self.stores[0].length

    @property
    def nbytes(self) -> int:
        """Bytes of keys, values and mamba states, spare room included."""
        return sum(store.nbytes for store in self.stores) + sum(map(layer_bytes, self._mamba))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Hands the new tokens back: the attention call stores them."""
        if running.step is None or running.step.cache is not self:
            raise ValueError("a PatternCache works only in a model that attnspec.hf.apply has been called on")
        return keys, values

    def check_padding(self, real: Tensor | None) -> None:
        """Raise unless a new call's mask says of the cached tokens what their own did."""
        if real is None and self.real is None:
            return
        then, now = (torch.tensor(True) if x is None else x[:, : self.length] for x in (self.real, real))
        if (then.ndim and now.ndim and len(then) != len(now)) or not (then == now).all():
            raise ValueError(
                "attention_mask must mark the cached tokens as their own call did: padding cannot change"
            )

    def reorder_cache(self, beam_idx: Tensor) -> None:
        rows = beam_idx.cpu()
        for store in self.stores:
            store.reorder(rows)
        for layer in self._mamba:
            layer.reorder_cache(beam_idx)
        self.real = None if self.real is None else self.real[rows]

    def batch_select_indices(self, indices: Any) -> None:
        if self.length:
            self.reorder_cache(self._rows()[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.length:
            self.reorder_cache(self._rows().repeat_interleave(repeats))

    def _rows(self) -> Tensor:
        return torch.arange(next(iter(self.stores[0].states.values())).batch_size)

    def activate_past_recording(self, **kwargs: Any) -> None:
        super().activate_past_recording(**kwargs)
        for store in self.stores:
            store.depth = max(store.depth, DRAFT_TOKENS)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-k)` forgets the last k tokens, as far as `new_cache(model, rollback=…)` has reserved."""
        if tokens_to_remove > 0:
            raise ValueError(f"got crop({tokens_to_remove}); expected crop(-k), to forget the last k tokens")
        if not all(layer.record_past and layer.is_croppable for layer in self._mamba):
            raise ValueError("the mamba layers have kept no earlier state to go back to")
        for store in self.stores:
            store.rollback(-int(tokens_to_remove))
        for layer in self._mamba:
            layer.crop(tokens_to_remove)

    def reset(self) -> None:
        for store in self.stores:
            store.states.clear()
        for layer in self._mamba:
            layer.reset()
        self.real, self.is_packed = None, False


class _AttentionLayer(CacheLayerMixin):
    """Tells the model how many tokens one layer has seen, which differs by layer within a call."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: attnspec.cache.Cache, number: int) -> None:
        super().__init__()
        self.store, self.number = store, number

    def get_seq_length(self) -> int:
        state = self.store.states.get(self.number)
        return 0 if state is None else state.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a PatternCache takes keys only through its model's attention")

    lazy_initialization = update


def layer_bytes(layer: Any) -> int:
    """The size of one layer of transformers' own caches."""
    states = [getattr(layer, name, None) for name in ("keys", "values")]
    states += [x for name in ("conv_states", "recurrent_states") for x in getattr(layer, name, {}).values()]
    return sum(x.nbytes for x in states if x is not None)
