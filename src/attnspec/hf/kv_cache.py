"""attnspec's KV cache, in the shape that transformers' models and `generate` expect.

A `PatternCache` keeps no keys itself. It has one of attnspec's caches (a **store**) for each compiled stack,
which the layers' attention fills. What a model caches besides keys and values, such as a mixer's state or an
indexer's keys, stays in transformers' own cache layers: its **own states**.

traced_cache.py has what a call under `torch.compile` needs.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)

from attnspec import stored
from attnspec.compiler.batch import Bools
from attnspec.hf import documents, trees
from attnspec.hf.attention import Step
from attnspec.hf.context import anchor_of, current_step
from attnspec.module import Stack
from attnspec.runtime.cache import Cache as Store
from attnspec.runtime.cache import History, Transaction, files
from attnspec.runtime.cache.drafts import KEEP_FIRST

CACHE_NAMES = ("cache", "past_key_values")  # models take one or both, by transformers' version
_KIND = "a transformers model"  # whose cache it is, as a saved file says
DRAFT_TOKENS = 256  # what assisted generation may take back at once

StockLayers = dict[int, CacheLayerMixin]  # layers of transformers' own cache, by their numbers


def self_attention_cache(cache: Any) -> Any:
    """Returns the decoder's half of an encoder-decoder's cache, and anything else as it is."""
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def is_empty_dynamic(cache: Any) -> bool:
    """Returns whether it is transformers' default cache, with nothing in it yet."""
    return type(cache) is DynamicCache and not cache.offloading and all(map(_is_empty, cache.layers))


def _is_empty(layer: Any) -> bool:
    if isinstance(layer, CacheLayerMixin):
        return not layer.is_initialized or not layer.get_seq_length()
    # A mixer's length is a tensor, which a tracer cannot read.
    return not any(getattr(layer, "has_previous_state", {}).values())


def stateful_layers(config: PreTrainedConfig) -> StockLayers:
    """Returns those layers of the model's own empty cache that hold more than keys and values."""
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


@stored.storable
class PatternCache(DynamicCache):
    """A transformers cache that keeps only the keys which the pattern may still need.

    A patterned model makes one itself, and so does `attnspec.hf.new_cache`. After an exception it is as it
    was, or raises ValueError on any use until `reset()`.
    """

    _draft_ids: Tensor | None = None  # the `position_ids` of a call with `parents`, until `keep`
    knows_ids = False  # it has seen the `position_ids` of all its calls with padding
    has_kept_padding = False  # `keep` has got a -1
    caller: int | None  # the id of the outermost module whose call is using it
    # In a compiled call (traced_cache.py): the inputs that its graph must keep, and the step that it runs by.
    traced_inputs: list[Tensor] | None
    running: Step | None = None

    def __init__(
        self,
        stacks: Sequence[Stack],
        signature: str,
        rollback: int = 0,
        own_layers: StockLayers | None = None,
    ) -> None:
        self.stacks = stacks
        self.signature = signature  # the pattern's text, so that a model with another can refuse the cache
        self.own_layers = own_layers or {}  # these stay empty: `OwnStates` fills copies of them
        # One token is reserved for `generate`, but not in the model's own states, whose past is large.
        self._start(1 if rollback == 0 and not own_layers else rollback)
        Cache.__init__(self, layers=self.layers)
        self.make_anchor()

    def make_anchor(self) -> None:
        """Makes the two tensors that stand for the cache in a graph's ops. No copy of it shares them."""
        # A graph is guarded on which attributes an object has, so those that it sets are there from the
        # start.
        self.caller = None
        self.traced_inputs = None
        self.anchor = anchor_of(self)
        with torch.inference_mode(False):
            self.turn = torch.zeros(1, device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: x for name, x in vars(self).items() if name not in ("anchor", "turn", "running", "traced")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = dict(state)
        self.traced = self.stores[0].traced
        self.make_anchor()

    def _start(self, rollback: int) -> None:
        """Makes it an empty cache that can take back that many tokens."""
        self.failure: str | None = "reset()"  # see `Transaction`
        self.caller = None
        self.stores = tuple(stack.new_cache(rollback) for stack in self.stacks)
        self.traced = self.stores[0].traced
        self.own = OwnStates(self.own_layers, rollback)
        attending = [module.layer.number for module in self.stacks[0] if module.layer.attends]
        self.layers = [
            self.own.layers.get(number)
            or _LayerLength(self.stores[0], number if number in attending else attending[0])
            for number in range(len(self.stacks[0]))
        ]
        self._draft_ids = None
        self.knows_ids = True
        self.has_kept_padding = False
        self.real: Bools | None = None  # the padding mask so far; None without padding
        self.history = History((), rollback)  # of the fields of `documents.Progress`, from the first call on
        self.expanded: set[int] = set()  # layers that hold keys and values, even if they have a latent
        self.failure = None

    def __repr__(self) -> str:
        return f"PatternCache(length={self.length}, nbytes={self.nbytes})"

    @property
    def length(self) -> int:
        """The tokens cached for each row, padding included."""
        return self.stores[0].length

    @property
    def nbytes(self) -> int:
        """The bytes of keys, values and the model's own states, spare room included."""
        return sum(store.nbytes for store in self.stores) + self.own.nbytes

    @property
    def is_initialized(self) -> bool:
        return self.length > 0

    @property
    def progress(self) -> documents.Progress:
        """Where each row stands after the cached tokens."""
        if not self.length:
            return documents.START
        return documents.Progress(*(part.numpy()[:, None] for part in self.history.latest))

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns just the new keys and values: the layer's call of attention, which follows, stores them."""
        step = current_step()
        if not isinstance(step, Step) or step.caches is not self.stores:
            raise ValueError("a PatternCache works only in a model that attnspec.hf.apply has been called on")
        if layer_idx in self.own.layers:
            count_tokens(self.own.layers[layer_idx], keys)
        step.to_cache = keys, values
        return keys, values

    def read(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a layer's keys, its values and `held`, as `attnspec.Cache.read` does.

        Keys are as the layer attends to them: rotated, or in latent attention the latent itself.
        """
        return self._only_store("read").read(layer)

    def drop(self, layer: int, unwanted: Tensor | np.ndarray) -> None:
        """Hides some of a layer's keys from all later queries, as `attnspec.Cache.drop` does."""
        self._only_store("drop").drop(layer, unwanted)

    def keep(self, slots: Tensor | np.ndarray | Sequence[Sequence[int]]) -> None:
        """After a call with `parents`, keeps one path in each row, as `attnspec.Cache.keep` does.

        A -1 is a column of padding. Later calls skip it, and any `attention_mask` of theirs must mark it.
        """
        self._check_whole()
        paths = self.stores[0].check_keep(slots)
        assert self._draft_ids is not None
        with Transaction(self, "keep()"):
            if paths.size:
                rows = len(paths)
                cached = np.broadcast_to(True if self.real is None else self.real, (rows, self.length))
                real = np.hstack([cached, paths >= 0])
                progress = trees.kept(self.progress, self._draft_ids, paths)
                self._advance(rows, None if real.all() else real, progress)
                self.has_kept_padding |= bool((paths < 0).any())
            for store in self.stores:
                store.keep(paths)
            self._draft_ids = None

    def _only_store(self, action: str) -> Store:
        self.check_usable()
        if len(self.stores) > 1:
            raise ValueError(f"cannot {action} keys under streaming=True, which keeps its sinks apart")
        return self.stores[0]

    def save(self, path: files.FilePath) -> None:
        """Writes one safetensors file, for `attnspec.hf.load_cache`. It raises as `Cache.save` does."""
        self.check_usable()
        data = {
            "stores": [store.describe() for store in self.stores],
            "own_states": self.own.describe(),
            "real": self.real,
            "knows_ids": self.knows_ids,
            "has_kept_padding": self.has_kept_padding,
            "history": self.history.describe(),
            "expanded": sorted(self.expanded),
        }
        files.write(path, _KIND, data)

    def load(self, path: files.FilePath, device: files.Device) -> PatternCache:
        """Fills a new cache from a file that `save` wrote, and returns it. Users call `load_cache`."""
        files.read(path, _KIND, device, self._restore)
        return self

    def _restore(self, saved: Mapping[str, Any]) -> None:
        if len(saved["stores"]) != len(self.stores):
            raise ValueError(
                "the file has a cache of another pattern: only one of the two has streaming=True"
            )
        for store, of_store in zip(self.stores, saved["stores"], strict=True):
            store.restore(of_store)
        self.own.restore(saved["own_states"])
        self.real = saved["real"]
        self.knows_ids = saved.get("knows_ids", False)
        self.has_kept_padding = saved.get("has_kept_padding", False)
        self.history = History.restore(saved["history"])
        self.expanded = set(saved["expanded"])
        files.require(self.history.length == self.length, "its layers are out of step")

    def take_own_states(self, layers: StockLayers) -> None:
        """Makes these layers, which a compiled call has filled, its own states."""
        self.own.layers = layers
        for number, layer in layers.items():
            self.layers[number] = layer

    def check_usable(self) -> None:
        """Raises ValueError if an exception may have left the cache half changed, or drafts await `keep`."""
        self._check_whole()
        if self._draft_ids is not None:
            raise ValueError(KEEP_FIRST)

    def _check_whole(self) -> None:
        self.traced.settle()
        if self.failure is not None:
            raise ValueError(
                f"this cache cannot be used: {self.failure} was interrupted or failed half way, and may "
                "have changed part of it. Start a new cache, or reset() this one"
            )

    def check_call(self, batch_size: int, real: Bools | None) -> None:
        """Raises unless a new call has the cached rows, and its mask has the cached padding."""
        if batch_size != self.history.batch_size:
            raise ValueError(f"got a batch of {batch_size}; the cache holds {self.history.batch_size} rows")
        cached, passed = (np.True_ if mask is None else mask[:, : self.length] for mask in (self.real, real))
        if not (cached == passed).all():
            raise ValueError(
                "attention_mask must mark the cached tokens as their own call did: padding cannot change"
                + (", and each -1 that `keep` got is padding" if self.has_kept_padding else "")
            )

    def begin_call(self, rows: int, text: documents.Text, has_ids: bool) -> None:
        """Notes a call's padding and documents. The cache refuses any other use until `end_call`.

        The two are a `Transaction` in halves, as the model's hooks cannot put a block around its call.
        """
        self.failure = "an earlier call of the model"
        self._draft_ids = None if text.position_ids is None else text.position_ids.clone()
        self.knows_ids &= has_ids or text.real is None
        if text.parents is None:  # drafts count only once they are kept
            self.own.advance(text.positions.shape[1])
            self._advance(rows, text.real, text.progress)

    def _advance(self, rows: int, real: Bools | None, progress: documents.Progress) -> None:
        self.real = real
        if not self.length:
            self.history = History.of_integers(np.ravel(documents.START), rows, self.history.depth)
        self.history.advance_integers(progress)

    def end_call(self, caller: int, output: Any) -> None:
        """Ends the call, if `caller` is the module that claimed the cache. With no output, it has failed."""
        if self.caller != caller:
            return
        needed = self.traced_inputs
        self.caller = None
        self.traced_inputs = None
        if output is not None and needed is None:
            self.failure = None
        elif output is not None and needed is not None:
            results = [x for x in output[:1] if isinstance(x, Tensor)]
            torch.ops.attnspec.end_step(self.anchor, self.turn, [*needed, *results])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Makes row r a copy of what row `beam_idx[r]` was, as beam search needs."""
        self.check_usable()
        rows = self.stores[0].check_reorder(beam_idx)
        with Transaction(self, "reorder_cache()"):
            for store in self.stores:
                store.reorder(rows)
            self.own.reorder(beam_idx)
            self.real = None if self.real is None else self.real[rows]
            reorder_history = self.history.reordered(rows)
            reorder_history()

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Keeps only the rows that `indices` picks, which may be numbers or a boolean mask."""
        if self.length:
            self.reorder_cache(self._rows()[torch.as_tensor(indices, device="cpu")])

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeats each row that many times. The copies share their keys."""
        if self.length:
            self.reorder_cache(self._rows().repeat_interleave(repeats))

    def _rows(self) -> Tensor:
        self.check_usable()
        return torch.arange(self.history.batch_size, device="cpu")

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **kwargs: Any) -> None:
        """Reserves enough to take back an assistant's drafts. `generate` calls this."""
        for store in self.stores:
            store.depth = max(store.depth, DRAFT_TOKENS)
        self.history.depth = self.stores[0].depth
        self.own.record(self.stores[0].depth, recurrent_states_to_keep or 0)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-k)` forgets the last k tokens, as far as `new_cache(model, rollback=…)` has reserved."""
        if tokens_to_remove > 0:
            raise ValueError(f"got crop({tokens_to_remove}); expected crop(-k), to forget the last k tokens")
        count = -int(tokens_to_remove)
        self.check_usable()
        self.own.check_crop(count)
        self.stores[0].check_rollback(count)
        with Transaction(self, "crop()"):
            for store in self.stores:
                store.rollback(count)
            self.own.crop(count)
            self.history.rollback(count)
            self.real = None if self.real is None else self.real[:, : self.length]
            if not self.length:
                self.reset()

    def reset(self) -> None:
        """Empties the cache, which is then usable whatever had failed."""
        self.traced.settle()
        self._start(self.stores[0].depth)


@stored.storable
class _LayerLength(CacheLayerMixin):
    """Stands for a layer of transformers' cache, and only tells the model how many tokens it has seen."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Store, number: int) -> None:
        # The base's `__init__` would only set the properties below.
        self.store = store
        self.number = number

    @property
    def keys(self) -> None:
        """None while the layer is empty, as in transformers. After that it raises, and so does `values`."""
        if self.get_seq_length():
            raise ValueError(
                "a PatternCache has no `keys` or `values` to read or change: each head keeps only the keys "
                "that its pattern still needs, in pages. Use `cache.read(layer)` and `cache.drop(layer, …)`"
            )

    values = keys

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def get_seq_length(self) -> int:
        if self.number == 0 and 0 not in self.store.states:
            # A model counts its positions on from layer 0's, which may run in another stage of a pipeline.
            return self.store.length
        return self.store.length_of(self.number)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a PatternCache takes keys only through its model's attention")

    lazy_initialization = update


@stored.storable
class OwnStates:
    """The layers of a cache that stay transformers' own, and how far they can be rolled back."""

    def __init__(self, empty: StockLayers, rollback: int) -> None:
        self.layers = copy.deepcopy(empty)
        self.depth = 0  # the most tokens that can ever be taken back
        self.kept = 0  # the most of one call's tokens that can be: a recurrent layer keeps a state for each
        self.reach = 0  # how many can be taken back now: a layer forgets its past whenever it is cropped
        self.is_recording = False
        if rollback:
            self.record(rollback, rollback)

    @property
    def nbytes(self) -> int:
        return bytes_in([vars(layer) for layer in self.layers.values()])

    def record(self, depth: int, kept: int) -> None:
        """Makes the layers keep their past from now on."""
        for layer in self.layers.values():
            layer.activate_past_recording(recurrent_states_to_keep=kept)
        self.depth = depth
        self.kept = kept
        self.reach = 0
        self.is_recording = True

    def advance(self, tokens: int) -> None:
        """Drops the past beyond `depth` before a call. A layer that records would keep it all."""
        if not self.is_recording:
            return
        for layer in self.layers.values():
            for index, size in getattr(layer, "conv_kernel_size", {}).items():
                if size is not None:
                    layer.conv_states[index] = layer.conv_states[index][..., -size - self.depth :]
            for history in getattr(layer, "recurrent_states_history", {}).values():
                del history[: -self.depth]
        if tokens <= max(self.kept, 1):
            self.reach = min(self.reach + tokens, self.depth)
        else:  # the states of the call's earlier tokens are lost
            self.reach = self.kept

    def check_crop(self, tokens: int) -> None:
        """Raises ValueError unless the layers can take back that many tokens."""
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

    def describe(self) -> dict[str, Any]:
        """Returns the states as the data of a file: each layer's class by name, and its attributes."""
        return {
            "classes": self._class_names(),
            "layers": {number: vars(layer) for number, layer in self.layers.items()},
            "rollback": [self.depth, self.kept, self.reach, self.is_recording],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Fills the empty layers from the data that `describe` gave."""
        if saved["classes"] != self._class_names():
            raise ValueError("the file has the cache of another model, whose layers keep other states")
        for number, layer in self.layers.items():
            if missing := sorted(vars(layer).keys() - saved["layers"][number].keys()):
                raise ValueError(f"the file lacks {missing}, which this version of transformers caches")
            vars(layer).update(saved["layers"][number])
        self.depth, self.kept, self.reach, self.is_recording = saved["rollback"]

    def _class_names(self) -> dict[int, str]:
        return {number: type(layer).__name__ for number, layer in self.layers.items()}


def bytes_in(value: object) -> int:
    """Returns the bytes of all tensors in nested dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0


def count_tokens(layer: CacheLayerMixin, keys: Tensor) -> None:
    """Gives one of transformers' layers a byte in place of each key, so that it knows its length."""
    marks = keys.new_empty((keys.shape[0], 1, keys.shape[2], 1), dtype=torch.uint8)
    layer.update(marks, marks)
