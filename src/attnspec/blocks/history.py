"""A state of fixed size in a cache, with its earlier values for rollback."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.batch import Ints

State = tuple[Tensor, ...]  # the batch axis is first


@stored.storable
class History:
    """A `LayerState`. States are replaced and never written to."""

    def __init__(self, initial: State, depth: int) -> None:
        self.depth = depth
        self.length = 0
        self._states = [initial]

    @property
    def latest(self) -> State:
        return self._states[-1]

    @property
    def min_length(self) -> int:
        return self.length - len(self._states) + 1

    @property
    def batch_size(self) -> int:
        return len(self.latest[0])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for state in self._states for part in state)

    def advance(self, tokens: int, states: Sequence[State]) -> None:
        """`states` follow the last of these tokens, one each: all of them, or at least `depth + 1`."""
        self.length += tokens
        self._states = [*self._states, *states][-self.depth - 1 :]

    def reordered(self, indices: Ints) -> Callable[[], None]:
        rows = torch.from_numpy(indices)
        states = [tuple(part[rows] for part in state) for state in self._states]
        return lambda: setattr(self, "_states", states)

    def rollback(self, tokens: int) -> None:
        self.length -= tokens
        del self._states[len(self._states) - tokens :]
