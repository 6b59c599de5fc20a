"""Each token's position in its own document."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Count(NamedTuple):
    """Where each row stands after each of its slots. Both are int64, (batch or 1, length)."""

    tokens: Tensor  # real tokens so far in the current document: a real token's position, plus 1
    document_id: Tensor

    @staticmethod
    def start(rows: int, device: torch.device) -> Count:
        return Count(*torch.zeros(2, rows, 1, dtype=torch.int64, device=device))

    def onward(self, length: int, real: Tensor | None, ids: Tensor | None) -> Count:
        """The count over `length` slots that follow this one slot.

        It follows `batch.number_tokens`, in torch so that it compiles and never waits for a device.
        """
        slots = torch.arange(1, length + 1, device=self.tokens.device)[None]
        so_far = slots if real is None else real.cumsum(1)
        if ids is None:
            return Count(*torch.broadcast_tensors(self.tokens + so_far, self.document_id))
        ids, last_real, _ = torch.broadcast_tensors(ids, slots if real is None else slots * real, self.tokens)
        ids = torch.cat([self.document_id.expand(len(ids), 1), ids], 1)
        ids = torch.cat([ids[:, :1], ids.gather(1, last_real.cummax(1).values)], 1)
        before_document = torch.where(ids[:, 1:] != ids[:, :-1], so_far - 1, -self.tokens).cummax(1).values
        return Count(so_far - before_document, ids[:, 1:])
