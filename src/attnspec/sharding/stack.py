"""The module that `attnspec.context_parallel` returns."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, nn

from attnspec.compiler.layout import Layer, Layout
from attnspec.sharding.sequence import SharedSequence
from attnspec.sharding.team import Vote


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

    def agreement(self, step: str) -> AbstractContextManager[Vote]:
        """For checks of your own: if the body raises on one rank, every rank raises."""
        return self._sequence.team.agreement(step)

    def whole(self, batch_size: int, attention_mask: Any, document_ids: Any) -> list[Tensor | None]:
        """Both arrays for all `n` tokens, from this rank's share of them or the whole. None stays None."""
        given = {"attention_mask": attention_mask, "document_ids": document_ids}
        with self.agreement("gathering padding and documents") as vote:
            arrays = self._sequence.declare(vote, batch_size, given)
        arrays = self._sequence.completed(arrays)
        return [torch.from_numpy(arrays[name]) if name in arrays else None for name in given]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a stack is not called whole: call a layer of it, as in sharded[0](q, k, v)")

    @property
    def _sequence(self) -> SharedSequence:
        return cast(SharedSequence, self[0].sequence)
