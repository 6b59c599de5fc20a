"""The choices of `top` for one rank's queries, among the blocks of all ranks."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Candidates, statistics_dtype
from attnspec.backends.links import top
from attnspec.backends.links.tensors import on_device
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.liveness import heads_by_sizes
from attnspec.runtime.call import Call
from attnspec.runtime.flops import uncounted
from attnspec.sharding.sequence import SharedSequence

_STEP_SIZE = 2**22  # numbers of k at a time


def choose(sequence: SharedSequence, whole: Workload, call: Call) -> list[Tensor]:
    """A table for each of the pattern's `tops`. All ranks call it, even one with no tokens."""
    q, k, tops = call.q.detach().resolve_neg(), call.k.detach().resolve_neg(), call.pattern.tops
    sizes = {x.block for node in tops for x in heads_by_sizes(node, q.shape[1]) if x.links}
    with torch.autocast(q.device.type, enabled=False), uncounted():
        among = {size: _candidates(sequence, whole, k, size) for size in sorted(sizes)}
        return [top.choose(node, call.backend, q, sequence.assignment.n, among.__getitem__) for node in tops]


def _candidates(sequence: SharedSequence, whole: Workload, k: Tensor, size: int) -> Candidates:
    parts = whole.derive((_Parts, size), partial(_Parts, sequence, whole, size))
    row, slots, places, counts, ranges = (
        on_device(whole, (parts, name), partial(getattr, parts, name), k.device)
        for name in ("row", "slots", "places", "counts", "ranges")
    )
    # Rows that are laid out alike count as more heads of one row.
    keys = k.flatten(0, 1)[None] if whole.batch.rows == 1 else k
    sums = k.new_zeros((len(counts), keys.shape[1], k.shape[3]), dtype=torch.float64)
    if sums.numel():
        own = sums.new_zeros((places.shape[1], *sums.shape[1:]))
        step = max(_STEP_SIZE // (slots.shape[1] * sums[0].numel()), 1)
        for start in range(0, len(slots), step):
            some = slice(start, min(start + step, len(slots)))
            found = keys[row[some, None], :, slots[some]].masked_fill_(slots[some, :, None, None] < 0, 0)
            own[some] = found.sum(1, dtype=sums.dtype)
        # Rank by rank, so that all ranks get the same bits on every run.
        for where, count, part in zip(places, parts.held, sequence.group.gather(own), strict=True):
            sums[where[:count]] += part[:count]
    means = (sums / counts[:, None, None]).to(statistics_dtype(k.dtype))
    means = means.view(len(keys), parts.most, *sums.shape[1:]).transpose(1, 2).contiguous()
    return Candidates(means.view(*k.shape[:2], parts.most, k.shape[3]), *ranges)


class _Parts:
    """The part of each block that each rank holds. A block's place is `row * most + number`."""

    def __init__(self, sequence: SharedSequence, whole: Workload, size: int) -> None:
        assignment, rank = sequence.assignment, sequence.group.rank
        blocks = top.Blocks(whole.batch, size, whole.layer.causal, assignment.n)
        (row, number), is_real = blocks.where, blocks.slots >= 0
        self.most, place = blocks.most, row * blocks.most + number
        self.counts = np.ones(whole.batch.rows * blocks.most, np.int64)
        self.counts[place] = is_real.sum(1)
        owner = np.where(is_real, assignment.owners()[blocks.slots], -1)
        pairs = np.unique((owner.astype(np.int64) * len(row) + np.arange(len(row))[:, None])[is_real])
        holder, block = np.divmod(pairs, max(len(row), 1))
        self.held = np.bincount(holder, minlength=assignment.ranks).tolist()
        self.places = np.zeros((assignment.ranks, max(self.held)), np.int64)
        self.places[holder, np.arange(len(holder)) - np.searchsorted(holder, holder)] = place[block]
        own = block[holder == rank]
        self.row = row[own]
        self.slots = np.where(owner[own] == rank, np.searchsorted(sequence.positions, blocks.slots[own]), -1)
        self.ranges = blocks.ranges[:, :, sequence.positions]
        self.nbytes = sum(x.nbytes for x in (self.counts, self.places, self.row, self.slots, self.ranges))
