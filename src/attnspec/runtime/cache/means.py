"""The mean key of each whole block of cached tokens, which `top` chooses by."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Candidates, statistics_dtype
from attnspec.backends.links import top
from attnspec.backends.links.tensors import on_device
from attnspec.compiler.batch import Batch, Ints, Tokens
from attnspec.compiler.planner.workload import Workload

# From slots: a tensor of keys that holds them, and their places in it.
KeyReader = Callable[[Ints], tuple[Tensor, Ints]]

_LEAST_SPARE = 8  # blocks


class BlockMeans:
    """A block's number is the ordinal of its last token, divided by the size. No two blocks of a row share
    one, so a call that fails or is rolled back leaves nothing to undo.
    """

    def __init__(self, size: int, k: Tensor) -> None:
        self.size = size
        # The means, and the number of the first: those before it are of documents that are over.
        self.held = k.new_zeros((*k.shape[:2], 0, k.shape[3]), dtype=statistics_dtype(k.dtype)), 0

    @property
    def nbytes(self) -> int:
        return self.held[0].nbytes

    def reorder(self, indices: Ints) -> None:
        means, start = self.held
        with torch.inference_mode(False):
            self.held = means.index_select(0, torch.from_numpy(indices).to(means.device)), start

    def update(self, work: Workload, slots: slice, read: KeyReader) -> Candidates:
        """Add the blocks that end in these slots of the workload's queries, and give their candidates."""
        batch, device = work.batch, self.held[0].device
        ends = work.derive((BlockMeans, self.size), lambda: self._block_ends(batch))
        _, row, number, last_key = ends[:, slice(*np.searchsorted(ends[0], [slots.start, slots.stop]))]
        if len(row):
            self._make_room(batch, int(number.max()) + 1)
            k, places = read(batch.keys.slot[last_key[:, None] + np.arange(1 - self.size, 1)])
            rows, numbers, at = (torch.from_numpy(x).to(device) for x in (row, number - self.held[1], places))
            top.write_means(self.held[0], None if batch.rows == 1 else rows, numbers, k.detach(), at)

        def ranges() -> np.ndarray:
            width = int(batch.queries.slot.max(initial=0)) + 1
            return top.by_slot(
                batch, width, self._first_block(batch.queries), batch.queries.position // self.size
            )

        found = on_device(work, (BlockMeans, self.size, "ranges"), ranges, device)[:, :, slots]
        if missing := slots.stop - slots.start - found.shape[2]:  # padding in every row
            found = torch.nn.functional.pad(found, (0, missing))
        first, count = found
        means, start = self.held
        return Candidates(means, (first - start).clamp_(min=0) if start else first, count)

    def _first_block(self, tokens: Tokens) -> Ints:
        return -((tokens.position - tokens.ordinal) // self.size)

    def _block_ends(self, batch: Batch) -> Ints:
        """(4, blocks): the slot of the query that ends it, ascending; its row; its number; its last key."""
        last = batch.queries[(batch.queries.position + 1) % self.size == 0]
        last = last[np.argsort(last.slot, kind="stable")]
        places, wanted = ((side.document << 32) + side.position for side in (batch.keys, last))
        key = np.searchsorted(places, wanted)
        return np.stack([last.slot, last.row, last.ordinal // self.size, key])

    def _make_room(self, batch: Batch, end: int) -> None:
        old, old_start = self.held
        if end <= old_start + old.shape[2]:
            return
        oldest = batch.keys[np.flatnonzero(np.diff(batch.keys.row, prepend=-1))]
        start = max(int(self._first_block(oldest).min()) if len(oldest) == batch.rows else 0, old_start)
        kept, count = old[:, :, start - old_start :], end - start
        with torch.inference_mode(False):
            means = old.new_zeros((*old.shape[:2], count + max(count // 16, _LEAST_SPARE), old.shape[3]))
        means[:, :, : kept.shape[2]] = kept
        self.held = means, start
