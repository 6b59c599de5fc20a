"""attnspec's KV cache, in the shape that transformers' models and `generate` expect."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin

from attnspec import stored
from attnspec.compiler.batch import Bools
from attnspec.hf import documents
from attnspec.hf.own_states import OwnStates
from attnspec.hf.step import Step, cached_tokens, running
from attnspec.module import Stack

CACHE_NAMES = ("cache", "past_key_values")  # models take one or both, by transformers' version
DRAFT_TOKENS = 256  # what assisted generation may take back at once


def self_attention_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def is_empty_dynamic(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading and all(map(_is_empty, cache.layers))


def _is_empty(layer: Any) -> bool:
    if isinstance(layer, CacheLayerMixin):
        return not layer.is_initialized or not layer.get_seq_length()
    # A mixer's length is a tensor, which a tracer cannot read.
    return not any(getattr(layer, "has_previous_state", {}).values())


@stored.storable
class PatternCache(DynamicCache):
    """Keeps the keys that the pattern may still need. A model makes one itself; so does `new_cache`."""

    def __init__(
        self,
        stacks: Sequence[Stack],
        signature: str,
        rollback: int = 0,
        own_layers: dict[int, Any] | None = None,
    ) -> None:
        self.stacks, self.signature, self.own_layers = stacks, signature, own_layers or {}
        # One token is reserved for `generate`, but not in the model's own states, whose past is large.
        self._start(1 if rollback == 0 and not own_layers else rollback)
        Cache.__init__(self, layers=self.layers)

    def _start(self, rollback: int) -> None:
        self.unfinished: str | None = "reset()"  # what has begun to change it, and has not ended
        self.caller: int | None = None  # the id of the outermost module whose call is using it
        self.stores = tuple(stack.new_cache(rollback) for stack in self.stacks)
        self.own = OwnStates(self.own_layers, rollback)
        attending = [module.layer.number for module in self.stacks[0] if module.layer.attends]
        self.layers = [
            self.own.layers.get(number)
            or _Layer(self.stores[0], number if number in attending else attending[0])
            for number in range(len(self.stacks[0]))
        ]
        self.real: Bools | None = None  # the padding mask so far; None without padding
        self.progress = documents.START
        self.expanded: set[int] = set()  # latent layers that hold keys and values, and not their latent
        self.unfinished = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "stores" in state and "expanded" not in state:  # release 0.2 kept every latent as one
            self.expanded = set()

    def __repr__(self) -> str:
        return f"PatternCache(length={self.length}, nbytes={self.nbytes})"

    @property
    def length(self) -> int:
        """Tokens cached for each row, padding included."""
        return self.stores[0].length

    @property
    def nbytes(self) -> int:
        """Bytes of keys, values and the model's own states, spare room included."""
        return sum(store.nbytes for store in self.stores) + self.own.nbytes

    @property
    def is_initialized(self) -> bool:
        return self.length > 0

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the new keys and values: the attention call stores them."""
        step = running().step
        if not isinstance(step, Step) or step.caches is not self.stores:
            raise ValueError("a PatternCache works only in a model that attnspec.hf.apply has been called on")
        self.own.count(layer_idx, keys)
        step.to_cache = keys, values
        return keys, values

    def take_own_states(self, layers: dict[int, Any]) -> None:
        """Those that a compiled call has filled."""
        self.own.layers = layers
        for number, layer in layers.items():
            self.layers[number] = layer

    def check_usable(self) -> None:
        if self.unfinished is not None:
            raise ValueError(
                f"this cache cannot be used: {self.unfinished} was interrupted or failed half way, and may "
                "have changed part of it. Start a new cache, or reset() this one"
            )

    def check_call(self, batch_size: int, real: Bools | None) -> None:
        """Raise unless a new call has the cached rows, and its mask has the cached padding."""
        if batch_size != len(self._rows()):
            raise ValueError(f"got a batch of {batch_size}; the cache holds {len(self._rows())} rows")
        then, now = (np.True_ if x is None else x[:, : self.length] for x in (self.real, real))
        if not (then == now).all():
            raise ValueError(
                "attention_mask must mark the cached tokens as their own call did: padding cannot change"
            )

    def begin_call(self, real: Bools | None, progress: documents.Progress) -> None:
        """It refuses any other use from now until `end_call`."""
        self.unfinished = "an earlier call of the model"
        self.own.advance(progress.position.shape[1])
        self.real, self.progress = real, self.progress.then(progress, keep=self.stores[0].depth + 1)

    def end_call(self, caller: int, succeeded: bool) -> None:
        if self.caller == caller:
            self.caller = None
            if succeeded:
                self.unfinished = None

    def _change_stores(self, name: str, change: Callable[[Any], None]) -> None:
        """The caller clears `unfinished` when it has done the rest."""
        self.check_usable()
        self.unfinished = name
        try:
            change(self.stores[0])
        except ValueError:  # a bad argument, which a store refuses before it changes
            self.unfinished = None
            raise
        for store in self.stores[1:]:
            change(store)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        rows = beam_idx.cpu().numpy()
        self._change_stores("reorder_cache()", lambda store: store.reorder(rows))
        self.own.reorder(beam_idx)
        self.real = None if self.real is None else self.real[rows]
        self.progress = documents.Progress(*(x if len(x) == 1 else x[rows] for x in self.progress))
        self.unfinished = None

    def batch_select_indices(self, indices: Any) -> None:
        if self.length:
            self.reorder_cache(self._rows()[torch.as_tensor(indices, device="cpu")])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.length:
            self.reorder_cache(self._rows().repeat_interleave(repeats))

    def _rows(self) -> Tensor:
        return torch.arange(next(iter(self.stores[0].states.values())).batch_size, device="cpu")

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **kwargs: Any) -> None:
        for store in self.stores:
            store.depth = max(store.depth, DRAFT_TOKENS)
        self.own.record(self.stores[0].depth, recurrent_states_to_keep or 0)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-k)` forgets the last k tokens, as far as `new_cache(model, rollback=…)` has reserved."""
        if tokens_to_remove > 0:
            raise ValueError(f"got crop({tokens_to_remove}); expected crop(-k), to forget the last k tokens")
        count = -int(tokens_to_remove)
        self.check_usable()
        self.own.check_crop(count)
        self._change_stores("crop()", lambda store: store.rollback(count))
        self.own.crop(count)
        self.progress = documents.Progress(*(x[:, : x.shape[1] - count] for x in self.progress))
        if not self.length:
            self.reset()
        self.unfinished = None

    def reset(self) -> None:
        self._start(self.stores[0].depth)


@stored.storable
class _Layer(CacheLayerMixin):
    """Tells the model how many tokens one layer has seen."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Any, number: int) -> None:
        self.store, self.number = store, number  # the base's `__init__` would only set the properties below

    @property
    def keys(self) -> None:
        """None while the layer is empty, as in transformers. After that it raises, and so does `values`."""
        if self.get_seq_length():
            raise ValueError(
                "a PatternCache has no `keys` or `values` to read or change: each head keeps only the keys "
                "that its pattern still needs, in pages. `nbytes` and `length` give its size"
            )

    values = keys

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def get_seq_length(self) -> int:
        return cached_tokens(self.store, self.number)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a PatternCache takes keys only through its model's attention")

    lazy_initialization = update
