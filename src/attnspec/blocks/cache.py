"""The cache that a built model's `new_cache` returns.

It is the runtime's `Cache` of keys and values, with two more kinds of state. Each Mamba layer has its
recurrent state. The model has each row's last real token, from which the next call's positions go on.
Both are of fixed size, so a `History` keeps their earlier values for `rollback`.

A **slot** is an index on a call's length axis. A token's **position** counts the real tokens before it in
its document.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.batch import Ints, LastTokens, number_tokens
from attnspec.compiler.layout import Layout
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.cache import Cache

State = tuple[Tensor, ...]  # each tensor has the batch axis first

_LAST_TOKENS = -1  # its key among the layers' states: a number that no layer has


@stored.storable
class History:
    """A state of fixed size, with its values after each of the `depth` tokens before the newest.

    It is one of the runtime's `LayerState`s. States are replaced, and never written to.

    >>> history = History((torch.tensor([0]),), depth=1)
    >>> history.advance(3, [(torch.tensor([20]),), (torch.tensor([30]),)])
    >>> history.rollback(1)
    >>> history.length, history.latest
    (2, (tensor([20]),))
    """

    def __init__(self, initial: State, depth: int) -> None:
        self.depth = depth
        self.length = 0  # tokens taken so far, padding included
        self._states = [initial]  # the oldest first

    @property
    def latest(self) -> State:
        return self._states[-1]

    @property
    def min_length(self) -> int:
        """The least length that `rollback` can reach."""
        return self.length - len(self._states) + 1

    @property
    def batch_size(self) -> int:
        return len(self.latest[0])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for state in self._states for part in state)

    def advance(self, tokens: int, states: Sequence[State]) -> None:
        """Takes that many tokens. `states` has the state after each one, or after the last `depth + 1`."""
        self.length += tokens
        self._states = [*self._states, *states][-self.depth - 1 :]

    def reordered(self, indices: Ints) -> Callable[[], None]:
        """Returns a function that reorders the rows. Until it is called, nothing has changed."""
        rows = torch.from_numpy(indices)
        states = [tuple(part[rows] for part in state) for state in self._states]
        return lambda: setattr(self, "_states", states)

    def rollback(self, tokens: int) -> None:
        self.length -= tokens
        del self._states[len(self._states) - tokens :]


@stored.storable
class BuiltCache(Cache):
    """A `Cache` that also holds Mamba states, and where each row stands in its document."""

    def __init__(self, layout: Layout, rollback: int) -> None:
        super().__init__(layout, rollback)
        self.layout = layout  # by which a model knows a cache of its own

    @property
    def last_tokens(self) -> History:
        """The history of the position and the document id of each row's last real token."""
        return cast(History, self.states[_LAST_TOKENS])

    def number_new_tokens(self, batch: PreparedBatch, rows: int, length: int) -> tuple[Tensor, list[State]]:
        """Returns a call's positions, and the states by which the caller must advance `last_tokens`.

        The positions are (rows, length), and -1 at padding.
        """
        self.check_usable()
        arrays = batch.documents(rows, length)
        if not self.length:
            self._start(rows)
        if self.last_tokens.batch_size != rows:
            raise ValueError(f"got a batch of {rows}; the cache holds {self.last_tokens.batch_size} rows")
        last_position, last_id = (part.numpy() for part in self.last_tokens.latest)
        # The new tokens' ordinals are not used, so any will do for the last ones.
        tokens = number_tokens(arrays, rows, LastTokens(last_position, last_position, last_id))
        positions = np.full((rows, length), -1)
        positions[tokens.row, tokens.slot] = tokens.position
        ids = np.broadcast_to(last_id[:, None] if arrays.ids is None else arrays.ids, positions.shape)

        # For each slot, that of the last real token up to it, or -1 if this call has none yet.
        last_real = np.maximum.accumulate(np.where(positions < 0, -1, np.arange(length)), axis=1)
        states: list[State] = []
        for slots in last_real.T[-self.depth - 1 :]:
            position = np.where(slots < 0, last_position, positions[range(rows), slots])
            document_id = np.where(slots < 0, last_id, ids[range(rows), slots])
            states.append((torch.from_numpy(position), torch.from_numpy(document_id)))
        return torch.from_numpy(positions), states

    def _start(self, rows: int) -> None:
        """Sets up rows with no tokens. A cache that was rolled back to nothing may take other rows."""
        self.states.clear()
        no_position = torch.full((rows,), -1, device="cpu")
        document_id = torch.zeros(rows, dtype=torch.int64, device="cpu")
        self.states[_LAST_TOKENS] = History((no_position, document_id), self.depth)

    def mamba_history(self, layer_number: int, empty_state: Callable[[], State]) -> History:
        """Returns the history of a Mamba layer. On the layer's first call it starts from `empty_state()`."""
        if layer_number not in self.states:
            self.states[layer_number] = History(empty_state(), self.depth)
        return cast(History, self.states[layer_number])
