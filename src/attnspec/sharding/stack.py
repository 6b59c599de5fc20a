"""The module that `attnspec.context_parallel` returns."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.compiler.layout import Layer, Layout
from attnspec.runtime.batch import PreparedBatch
from attnspec.sharding.group import ConsistencyCheck
from attnspec.sharding.sequence import SharedSequence


@stored.storable
class ShardedStack(nn.ModuleList):
    """One `ShardedAttention` for each layer of a stack."""

    @property
    def positions(self) -> Tensor:
        """This rank's tokens: their indices in the whole sequence, ascending, as int64 on the CPU."""
        return torch.tensor(self._sequence.positions, device="cpu")

    @property
    def n(self) -> int:
        return self._sequence.assignment.n

    @property
    def assignment(self) -> str:
        """How the tokens are dealt out, such as "contiguous" or "zigzag"."""
        return self._sequence.assignment.name

    @property
    def layout(self) -> Layout:
        return Layout(tuple(cast(Layer, module.layer) for module in self))

    def agreement(self, step: str) -> AbstractContextManager[ConsistencyCheck]:
        """For checks of your own: if the body raises on one rank, every rank raises."""
        return self._sequence.agreement(step)

    def positions_in_documents(self, batch: PreparedBatch, batch_size: int) -> Tensor:
        """`batch.positions` for this rank's tokens."""
        sequence = self._sequence
        if (shared := sequence.known(batch)) is None:
            with sequence.agreement("gathering padding and documents") as check:
                summary = sequence.describe(check, batch)
            shared = sequence.accept(check, batch, summary)
        return sequence.whole(batch, shared).positions(batch_size, self.n)[:, self.positions]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a stack is not called whole: call a layer of it, as in sharded[0](q, k, v)")

    @property
    def _sequence(self) -> SharedSequence:
        return cast(SharedSequence, self[0].sequence)
