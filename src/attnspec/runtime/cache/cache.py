"""The KV cache of a stack. What it keeps is derived from each layer's pattern."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable
from typing import Any, Protocol, Self, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.batch import MAX_TOKENS, Ints
from attnspec.compiler.layout import Layer, Layout
from attnspec.runtime.batch import as_tensor, to_numpy
from attnspec.runtime.cache.block_table import BlockTable
from attnspec.runtime.cache.layer import LayerCache, check_call
from attnspec.runtime.call import Call, Pattern

_caches: WeakValueDictionary[int, Cache] = WeakValueDictionary()
_numbers = itertools.count()


def cache_of(handle: Tensor) -> Cache:
    return _caches[int(handle)]


class LayerState(Protocol):
    """What one layer remembers. `Cache` checks the arguments before any layer acts on them."""

    @property
    def length(self) -> int:
        """Tokens cached for each row, padding included."""

    @property
    def min_length(self) -> int:
        """The least length that it can go back to."""

    @property
    def batch_size(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def reordered(self, indices: Ints) -> Callable[[], None]:
        """A function that reorders its rows. Until that is called, nothing has changed."""

    def rollback(self, tokens: int) -> None: ...


@stored.storable
class Cache:
    """Pass it as `cache=` to each layer's call, with the new tokens only."""

    def __init__(self, layout: Layout, rollback: int = 0) -> None:
        if layout.cross:
            raise ValueError("a cross layer needs no cache: keep its k and v, and pass them in every call")
        if not layout.causal:
            raise ValueError("a bidirectional layer cannot use a cache: its earlier tokens see later ones")
        if operator.index(rollback) < 0:
            raise ValueError(f"rollback is {rollback}; expected a number of tokens, 0 or more")
        self.depth = operator.index(rollback)  # a change holds for the tokens that come after it
        self.states: dict[int, LayerState] = {}  # by layer number, once the layer has been called
        self.failure: str | None = None  # what left it half changed
        self._layers = {layer.number: layer for layer in layout}
        # The layers that have been called, if only to fail, and those that share their keys.
        self._in_use: dict[int, Pattern | None] = {}
        self._step_start = 0  # the length before the newest step
        self._register()

    def _register(self) -> None:
        _caches[number := next(_numbers)] = self
        self.handle = torch.tensor([number], device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __copy__(self) -> Self:
        """Two caches cannot share pages: each writes over what it no longer needs."""
        return copy.deepcopy(self)

    @property
    def length(self) -> int:
        """Tokens cached for each row, padding included. Within a step, the count before that step."""
        return min((state.length for state in self.states.values()), default=0)

    @property
    def nbytes(self) -> int:
        """Bytes of the tensors that it holds, spare room included."""
        return sum(state.nbytes for state in self.states.values())

    def reorder(self, indices: Any) -> None:
        """Make row `r` what row `indices[r]` was. Rows may repeat or go, so the batch may change size."""
        self.check_usable()
        rows = to_numpy(as_tensor(indices))
        if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
            raise ValueError(
                f"indices has shape {rows.shape} and dtype {rows.dtype}; expected a list of rows"
            )
        for state in self.states.values():
            if rows.min() < 0 or rows.max() >= state.batch_size:
                raise ValueError(f"got indices {rows.tolist()}; expected rows 0 to {state.batch_size - 1}")
        self._check_shared_steps_are_over("cannot reorder")
        changes = [state.reordered(rows.astype(np.int64)) for state in self.states.values()]
        self.failure = "reorder"
        for change in changes:
            change()
        self.failure = None

    def reserve(self, tokens: int) -> None:
        """Make room for that many more tokens in each row, so that their steps need nothing of the host."""
        self.check_usable()
        self._check_step_is_over("cannot reserve room")
        if not 0 <= operator.index(tokens) <= MAX_TOKENS - self.length:
            raise ValueError(f"cannot reserve {tokens} tokens, only 0 to {MAX_TOKENS - self.length:,}")
        if not self.length:
            raise ValueError(
                "cannot reserve room in an empty cache, which has no sizes: run the prompt first"
            )
        for store in self._stores():
            store.reserve(operator.index(tokens))

    def rollback(self, tokens: int) -> None:
        """Forget the last `tokens` of every row."""
        self.check_usable()
        self._check_step_is_over("cannot roll back")
        available = min((state.length - state.min_length for state in self.states.values()), default=0)
        if not 0 <= operator.index(tokens) <= available:
            raise ValueError(
                f"cannot roll back {tokens} tokens, only 0 to {available}: the cache holds {self.length}, "
                f"and new_cache(rollback={self.depth}) reaches {self.depth} back from its greatest length"
            )
        self.failure = "rollback"
        for state in self.states.values():
            state.rollback(operator.index(tokens))
        self.failure = None

    def check_usable(self) -> None:
        if self.failure is not None:
            raise ValueError(
                f"an exception in {self.failure} left this cache half changed: start a new cache"
            )

    def replace_layer(self, layer: Layer) -> None:
        """Expect another pattern under that layer's number. It has no effect once the layer holds tokens."""
        if layer.number not in self.states:
            self._layers[layer.number] = layer

    def admit(self, pattern: Pattern) -> None:
        """Before anything in a layer's call can fail: from now on, no step is over without that layer."""
        self.check_usable()
        layer = pattern.layer
        if self._in_use.get(layer.number) is not pattern and layer.attends:
            if self._layers.get(layer.number) != layer:
                raise ValueError(
                    f"this cache is from another stack: it has no layer {layer.number} `{layer}`"
                )
            self._in_use = dict.fromkeys(x.number for x in self._sharers(layer)) | self._in_use
            self._in_use[layer.number] = pattern

    def attend(self, call: Call, uncached: Callable[[Call], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The call of a layer that has been admitted. `uncached` gives its result if no token came before."""
        number = call.pattern.layer.number
        check_call(call)
        state = cast(LayerCache, self.states.get(number) or LayerCache(call, self._store_for(call)))
        start = state.length
        self._check_in_step(number, start, call.q.shape[2])
        try:
            out, lse = state.attend(call, uncached, self.depth)
            if state.length:
                self.states[number] = state
            state.store.is_writing = False
            return out, lse
        except BaseException:
            if state.store in self._stores() and (state.store.is_writing or state.length != start):
                self.failure = f"a call of layer {number}"
            raise

    def _sharers(self, layer: Layer) -> list[Layer]:
        """The layers with the same keys, itself included."""

        def owner(each: Layer) -> int | None:
            return each.model.kv_from if each.model.kv_from in self._layers else each.number

        return [each for each in self._layers.values() if owner(each) == owner(layer)]

    def _stores(self) -> set[BlockTable]:
        return {state.store for state in self.states.values() if isinstance(state, LayerCache)}

    def _store_for(self, call: Call) -> BlockTable:
        layer, heads = call.pattern.layer, call.q.shape[1]
        for store in self._stores():
            if layer.number in store.heads:
                return store
        sharers = self._sharers(layer)
        counts = [heads if x.model.heads == layer.model.heads else x.model.heads or heads for x in sharers]
        return BlockTable([*zip(sharers, counts, strict=True)], call.k, call.v)

    def _check_shared_steps_are_over(self, refusal: str) -> None:
        if any(store.taken for store in self._stores()):
            self._check_step_is_over(refusal)

    def _lengths(self) -> dict[int, int]:
        return {number: self.states[number].length if number in self.states else 0 for number in self._in_use}

    def _check_in_step(self, number: int, start: int, count: int) -> None:
        """A step that failed and is done again would otherwise give its tokens to the first layers twice."""
        lengths = self._lengths()
        end = max(lengths.values())
        if start == end:
            self._check_step_is_over(f"layer {number} cannot take more tokens")
            self._step_start = start
        elif start < self._step_start or start + count > end:
            raise ValueError(
                f"layer {number} got tokens {start} to {start + count}, but the last step brought "
                f"{self._step_start} to {end}. Each layer must take a step before the next one starts; "
                "if an exception cut one short, start a new cache"
            )

    def _check_step_is_over(self, refusal: str) -> None:
        lengths = self._lengths()
        end = max(lengths.values(), default=0)
        if behind := [number for number, length in lengths.items() if length < end]:
            raise ValueError(
                f"{refusal}: layer {min(behind)} has not taken the last step, as happens after an "
                "exception. Go on from that layer, or start a new cache"
            )
