"""Makes the table of links that `top(k, block)` stands for.

Each query links to the `k` blocks of keys whose mean has the largest product with it. This module computes
the means, has a backend choose among them, and offers that choice in torch ops to backends with no kernel
for it. Attention then follows the table as it does any other.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Backend, Candidates, statistics_dtype
from attnspec.backends.links.tensors import on_device
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.liveness import heads_by_sizes

# Numbers at a time: about a CPU's cache, and enough to fill a GPU.
_CPU_STEP_SIZE, _DEVICE_STEP_SIZE = 2**18, 2**24


def empty_table(node: ir.Top, q: Tensor, keys: int) -> Tensor:
    """Returns an unfilled table: (batch, heads, queries, links) of int32.

    It has a block to spare, or a tracer would guard on whether the table is one link wide.
    """
    width = 0
    for count, block in heads_by_sizes(node, int(q.shape[1])):
        width = torch.sym_max(width, torch.sym_min(count, keys // block + 2))
    return q.new_empty((*q.shape[:3], width), dtype=torch.int32)


def choose(
    node: ir.Top, backend: Backend, q: Tensor, keys: int, candidates: Callable[[int], Candidates]
) -> Tensor:
    """Returns each query's best blocks, (batch, heads, queries, links), padded with -1.

    `candidates(size)` gives the blocks of that size, since heads may differ in it.
    """
    table = empty_table(node, q, keys).fill_(-1)
    for (count, block), heads in heads_by_sizes(node, q.shape[1]).items():
        if not (table.numel() and count and (offered := candidates(block)).means.numel()):
            continue
        count = min(count, table.shape[3])
        result = backend.top_blocks(q, offered, count)
        if len(heads) == q.shape[1]:
            return result
        for head in heads:
            table[:, head, :, :count] = result[:, head]
    return table


def all_blocks(work: Workload, k: Tensor, queries: int, size: int) -> Candidates:
    """Returns the blocks of `size` keys, for a workload that has all its documents' keys.

    `queries` is the number of q's slots.
    """
    batch, causal = work.batch, work.layer.causal
    blocks = work.derive((Blocks, size), lambda: Blocks(batch, size, causal, queries))
    where, slots, ranges = (
        on_device(work, (blocks, name), lambda: getattr(blocks, name), k.device)  # noqa: B023
        for name in ("where", "slots", "ranges")
    )
    means = k.new_zeros((*k.shape[:2], blocks.most, k.shape[3]), dtype=statistics_dtype(k.dtype))
    write_means(means, None if batch.rows == 1 else where[0], where[1], k, slots)
    return Candidates(means, *ranges)


def write_means(means: Tensor, row: Tensor | None, number: Tensor, k: Tensor, slots: Tensor) -> None:
    """Set `means[row, :, number]` from the keys in `slots`, (blocks, keys) padded with -1. No row: all rows.

    The sums are wider than the means, so that their order is most unlikely to show.
    """
    per_block = slots.shape[1] * k.shape[1] * k.shape[3] * (len(k) if row is None else 1)
    step = max((_CPU_STEP_SIZE if k.is_cpu else _DEVICE_STEP_SIZE) // max(per_block, 1), 1)
    for start in range(0, len(slots), step):
        part = slice(start, start + step)
        is_real = slots[part] >= 0
        if row is None:
            keys = k.index_select(2, slots[part].clamp(min=0).flatten()).unflatten(2, is_real.shape)
        else:
            keys = k[row[part, None], :, slots[part]].permute(2, 0, 1, 3)
        sums = keys.masked_fill_(~is_real[..., None], 0).sum(-2, dtype=_wide(k))
        result = (sums / is_real.sum(1, keepdim=True)).to(means.dtype)
        if row is None:
            means[:, :, number[part]] = result
        else:
            means[row[part], :, number[part]] = result.transpose(0, 1)


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    """`Backend.top_blocks` in torch ops, for a few queries at a time."""
    means, first, available = candidates
    table = q.new_full((*q.shape[:3], count), -1, dtype=torch.int32)
    budget = 4 * _CPU_STEP_SIZE if q.is_cpu else _DEVICE_STEP_SIZE
    wide = means.to(_wide(q))
    per_query = len(q) * q.shape[1] * means.shape[2] * (q.shape[3] if wide.dtype == means.dtype else 1)
    step = max(budget // per_query, 1)
    for start in range(0, q.shape[2], step):
        part = slice(start, start + step)
        lo, size = first[:, None, part, None].long(), available[:, None, part, None]
        grouped = q[:, :, part].to(wide.dtype).reshape(*means.shape[:2], -1, q.shape[3])
        # Equal blocks must tie, and a matmul may sum each in another order. Rounding back hides that.
        if wide.dtype == means.dtype:
            products = (grouped[:, :, :, None] * wide[:, :, None]).sum(-1)
        else:
            products = (grouped @ wide.mT).to(means.dtype)
        products = products.view(*q.shape[:2], -1, means.shape[2])
        block = torch.arange(int(size.max()) if q.is_cpu else means.shape[2], device=q.device)
        products = products.gather(
            3, (lo + block).clamp_(max=means.shape[2] - 1).expand(*products.shape[:3], -1)
        )
        products.masked_fill_(products.isnan(), torch.inf).masked_fill_(block >= size, -torch.inf)
        best = products.sort(descending=True, stable=True).indices[..., :count]
        table[:, :, part, : best.shape[3]] = best.masked_fill_(best >= size, -1)
    return table


def by_slot(batch: Batch, slots: int, *columns: Ints) -> np.ndarray:
    """Returns values for each query as (columns, rows, slots) of int32. Padding has 0."""
    result = np.zeros((len(columns), batch.rows, slots), np.int32)
    result[:, batch.queries.row, batch.queries.slot] = columns
    return result


def _wide(x: Tensor) -> torch.dtype:
    """Returns the widest float that the tensor's device has."""
    return torch.float32 if x.device.type == "mps" else torch.float64


class Blocks:
    """The blocks that some query may choose, numbered within their batch row."""

    def __init__(self, batch: Batch, size: int, causal: bool, query_slots: int) -> None:
        queries, keys = batch.queries, batch.keys
        start = np.flatnonzero(
            (keys.position % size == 0) & ~(causal & (keys.position + size >= keys.length))
        )
        row, document = keys.row[start], keys.document[start]
        number = np.arange(len(start)) - np.searchsorted(row, row)
        sizes = np.minimum(keys.length[start] - keys.position[start], size)
        offset = np.arange(sizes.max(initial=0))
        self.most = int(number.max(initial=-1)) + 1
        self.where = np.stack([row, number])
        self.slots = np.where(
            offset < sizes[:, None], keys.slot.take(start[:, None] + offset, mode="clip"), -1
        )
        first = np.searchsorted(document, queries.document) - np.searchsorted(row, queries.row)
        count = queries.position // size if causal else (queries.length - 1) // size + 1
        self.ranges = by_slot(batch, query_slots, first, count)
        self.nbytes = self.where.nbytes + self.slots.nbytes + self.ranges.nbytes
