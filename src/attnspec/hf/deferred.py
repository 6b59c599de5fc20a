"""The cache of a compiled call. A graph cannot fill a `PatternCache`, so it records what that would take."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from attnspec import stored
from attnspec.hf import own_states
from attnspec.hf.cache import PatternCache
from attnspec.hf.step import Step, running
from attnspec.runtime.tracing import outside_graph


class TracedCache(DynamicCache):
    """What the layers get within the graph. It holds the model's own states, and only counts keys."""

    def __init__(self, config: Any, depth: int, own_layers: Collection[int]) -> None:
        stock = DynamicCache(config=config).layers if own_layers else []
        self.own = {number: stock[number] for number in own_layers}
        Cache.__init__(self, layers=[self.own[n] if n in self.own else DynamicLayer() for n in range(depth)])

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx < len(self.layers):
            own_states.count_tokens(self.layers[layer_idx], keys)
        step = running().step
        assert isinstance(step, Step)
        step.to_cache = keys, values
        return keys, values


@stored.storable
class DeferredCache(PatternCache):
    """What the call returns. It is filled when first used."""

    def __init__(self, fill: Callable[[], PatternCache]) -> None:
        self._fill = fill

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_fill" not in vars(self) or torch.compiler.is_compiling():
            raise AttributeError(name)
        self.__dict__ = vars(outside_graph(self._fill)) | vars(self)
        del self._fill
        return getattr(self, name)


def with_cache(output: Any, traced: Cache, cache: DeferredCache) -> Any:
    """The layers' output, with `cache` in the place of the `TracedCache` that `traced` is or holds."""
    if isinstance(traced, EncoderDecoderCache):
        traced.self_attention_cache = cache
        return output
    if isinstance(output, tuple):
        return tuple(cache if isinstance(x, TracedCache) else x for x in output)
    return type(output)(**{name: cache if isinstance(x, TracedCache) else x for name, x in output.items()})
