"""The cache of a built model: keys and values, Mamba states, and where each row stands in its document."""

from __future__ import annotations

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.blocks import mamba
from attnspec.blocks.history import History, State
from attnspec.compiler.batch import Ints, LastTokens, number_tokens
from attnspec.compiler.layout import Layout
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.cache import Cache

_LAST_TOKENS = -1  # among the layers' states, under a number that no layer has


@stored.storable
class BuiltCache(Cache):
    def __init__(self, layout: Layout, rollback: int) -> None:
        super().__init__(layout, rollback)
        self.layout = layout

    @property
    def last_tokens(self) -> History:
        """The position and the document id of each row's last real token."""
        return cast(History, self.states[_LAST_TOKENS])

    def number(self, batch: PreparedBatch, rows: int, length: int) -> tuple[Tensor, list[State]]:
        """The new tokens' positions, -1 at padding, and the states that `last_tokens` is to advance by."""
        self.check_usable()
        arrays = batch.documents(rows, length)
        if not self.length:
            self.states.clear()
            start = torch.full((rows,), -1, device="cpu"), torch.zeros(rows, dtype=torch.int64, device="cpu")
            self.states[_LAST_TOKENS] = History(start, self.depth)
        if self.last_tokens.batch_size != rows:
            raise ValueError(f"got a batch of {rows}; the cache holds {self.last_tokens.batch_size} rows")
        position, document_id = (x.numpy() for x in self.last_tokens.latest)
        tokens = number_tokens(arrays, rows, LastTokens(position, position, document_id))
        positions = np.full((rows, length), -1)
        positions[tokens.row, tokens.slot] = tokens.position
        ids = np.broadcast_to(document_id[:, None] if arrays.ids is None else arrays.ids, positions.shape)
        last_real = np.maximum.accumulate(np.where(positions < 0, -1, np.arange(length)), axis=1)

        def after(slot: Ints) -> State:
            pairs = (positions, position), (ids, document_id)
            return tuple(
                torch.from_numpy(np.where(slot < 0, old, new[range(rows), slot])) for new, old in pairs
            )

        return torch.from_numpy(positions), [after(slot) for slot in last_real.T[-self.depth - 1 :]]

    def mamba(self, number: int, block: nn.Module, hidden: Tensor) -> History:
        if number not in self.states:
            self.states[number] = History(mamba.empty_state(block.mixer, hidden), self.depth)
        return cast(History, self.states[number])
