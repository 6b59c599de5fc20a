"""The part of a cache that stays the model's: the states of mixers and the keys of indexers."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionCacheLayerMixin

from attnspec import stored


def empty_layers(config: Any) -> dict[int, Any]:
    """The layers of the model's own cache that hold more than keys and values, by their numbers."""
    if getattr(config, "layer_types", None) is None:
        return {}
    with torch.device("cpu"):  # a model that is being loaded is built on the meta device
        layers = DynamicCache(config=config).layers
    return {
        number: layer
        for number, layer in enumerate(layers)
        if isinstance(layer, DynamicLayer | LinearAttentionCacheLayerMixin)
        and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer)
    }


def count_tokens(layer: Any, keys: Tensor) -> None:
    marks = keys.new_empty((keys.shape[0], 1, keys.shape[2], 1), dtype=torch.uint8)
    layer.update(marks, marks)


@stored.storable
class OwnStates:
    """transformers' own layers. Those that would hold keys get a byte for each token, to count by."""

    def __init__(self, empty: dict[int, Any], rollback: int) -> None:
        self.layers = copy.deepcopy(empty)
        self.depth = self.kept = 0  # tokens that may be taken back: in all, and of one call
        self.reach = 0  # and now: a layer forgets its past whenever it is cropped
        self.is_recording = False
        if rollback:
            self.record(rollback, rollback)

    @property
    def nbytes(self) -> int:
        return _bytes_in([vars(layer) for layer in self.layers.values()])

    def count(self, number: int, keys: Tensor) -> None:
        if (layer := self.layers.get(number)) is not None:
            count_tokens(layer, keys)

    def record(self, depth: int, kept: int) -> None:
        for layer in self.layers.values():
            layer.activate_past_recording(recurrent_states_to_keep=kept)
        self.depth, self.kept, self.reach, self.is_recording = depth, kept, 0, True

    def advance(self, tokens: int) -> None:
        """Before a call. A layer that records would keep all its past until it is cropped."""
        for layer in self.layers.values() if self.is_recording else ():
            for index, size in getattr(layer, "conv_kernel_size", {}).items():
                if size is not None:
                    layer.conv_states[index] = layer.conv_states[index][..., -size - self.depth :]
            for history in getattr(layer, "recurrent_states_history", {}).values():
                del history[: -self.depth]
        self.reach = min(self.reach + tokens, self.depth) if tokens <= max(self.kept, 1) else self.kept

    def check_crop(self, tokens: int) -> None:
        if self.layers and tokens > self.reach:
            raise ValueError(
                f"cannot roll back {tokens} tokens, only 0 to {self.reach}: this model's own states go "
                "back as far as new_cache(model, rollback=…) says, and not past a crop or reordering"
            )

    def crop(self, tokens: int) -> None:
        if self.is_recording:
            for layer in self.layers.values():
                layer.crop(-tokens)
        self.reach = 0

    def reorder(self, rows: Tensor) -> None:
        self.crop(0)  # a layer leaves its past in the old order
        for layer in self.layers.values():
            layer.reorder_cache(rows)


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0
