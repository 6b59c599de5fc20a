"""The KV cache of a stack. What it keeps is derived from each layer's pattern."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor

from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Layout
from attnspec.runtime import dispatch
from attnspec.runtime.cache.layer import LayerCache
from attnspec.runtime.call import Call, as_tensor

__all__ = ["Cache", "LayerState"]


class LayerState(Protocol):
    """What one layer remembers. `Cache` checks the arguments before any layer acts on them."""

    @property
    def length(self) -> int:
        """Tokens that a row has brought, padding included."""

    @property
    def floor(self) -> int:
        """The least length that it can go back to."""

    @property
    def batch_size(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def reorder(self, indices: Ints) -> None: ...

    def rollback(self, tokens: int) -> None: ...


class Cache:
    """Pass it as `cache=` to each layer's call, with the new tokens only."""

    def __init__(self, layout: Layout, rollback: int = 0) -> None:
        if not layout.causal:
            raise ValueError("a bidirectional layer cannot use a cache: its earlier tokens see later ones")
        if operator.index(rollback) < 0:
            raise ValueError(f"rollback is {rollback}; expected a number of tokens, 0 or more")
        self.depth = operator.index(rollback)  # a change holds for the tokens that come after it
        self.states: dict[int, LayerState] = {}  # by layer number, once the layer has been called
        self._layers = {layer.number: layer for layer in layout}

    def __copy__(self) -> Self:
        """Two caches cannot share pages: each writes over what it no longer needs."""
        return copy.deepcopy(self)

    @property
    def length(self) -> int:
        """Tokens that a row has brought, padding included. Within a step, the count before that step."""
        return min((state.length for state in self.states.values()), default=0)

    @property
    def nbytes(self) -> int:
        """Bytes of the tensors that it holds, spare room included."""
        return sum(state.nbytes for state in self.states.values())

    def reorder(self, indices: Any) -> None:
        """Make row `r` what row `indices[r]` was. Rows may repeat or go, so the batch may change size."""
        rows = dispatch.to_numpy(as_tensor(indices))
        if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
            raise ValueError(
                f"indices has shape {rows.shape} and dtype {rows.dtype}; expected a list of rows"
            )
        for state in self.states.values():
            if rows.min() < 0 or rows.max() >= state.batch_size:
                raise ValueError(f"got indices {rows.tolist()}; expected rows 0 to {state.batch_size - 1}")
        for state in self.states.values():
            state.reorder(rows.astype(np.int64))

    def rollback(self, tokens: int) -> None:
        """Forget the last `tokens` of every row."""
        available = min((state.length - state.floor for state in self.states.values()), default=0)
        if not 0 <= operator.index(tokens) <= available:
            raise ValueError(
                f"cannot roll back {tokens} tokens, only 0 to {available}: the cache holds {self.length}, "
                f"and new_cache(rollback={self.depth}) reaches {self.depth} back from its greatest length"
            )
        for state in self.states.values():
            state.rollback(operator.index(tokens))

    def attend(
        self, text: str, number: int, call: Call, uncached: Callable[[Call], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """One layer's call. `uncached` gives its result as if no token had come before."""
        state = self.states.get(number)
        if not (isinstance(state, LayerCache) and state.text == text):
            pattern = dispatch.pattern_of(text, number)
            if self._layers.get(number) != pattern.layer:
                raise ValueError(
                    f"this cache is from another stack: it has no layer {number} `{pattern.layer}`"
                )
            state = LayerCache(text, pattern, call)
        result = state.attend(call, uncached, self.depth)
        if state.length:
            self.states[number] = state
        return result
