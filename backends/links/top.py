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
from attnspec.compiler.batch import Batch
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.liveness import heads_by_sizes

ReadKeys = Callable[[Tensor], Tensor]  # from a vector of slots to (batch, kv_heads, slots, dim)

# Numbers at a time: about a CPU's cache, and enough to fill a GPU.
_CPU_STEP_SIZE = 2**18
_DEVICE_STEP_SIZE = 2**24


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
        if not (table.numel() and count):
            continue
        offered = candidates(block)
        if not offered.means.numel():
            continue
        count = min(count, table.shape[3])
        result = backend.top_blocks(q, offered, count)
        if len(heads) == q.shape[1]:
            return result
        for head in heads:
            table[:, head, :, :count] = result[:, head]
    return table


class CandidateBlocks:
    """The blocks of `size` keys that some query may choose, numbered within their batch row."""

    def __init__(self, batch: Batch, size: int, causal: bool, query_slots: int) -> None:
        queries, keys = batch.queries, batch.keys
        # No query of a causal layer comes after its document's last block.
        is_last = keys.position + size >= keys.length
        first_key = np.flatnonzero((keys.position % size == 0) & ~(causal & is_last))
        row = keys.row[first_key]
        number = np.arange(len(row)) - np.searchsorted(row, row)
        self.where = np.stack([row, number])
        self.most = int(number.max(initial=-1)) + 1  # blocks in a row

        # (blocks, keys): the slots of each block's keys, padded with -1.
        sizes = np.minimum(keys.length[first_key] - keys.position[first_key], size)
        offset = np.arange(sizes.max(initial=0))
        slots = keys.slot.take(first_key[:, None] + offset, mode="clip")
        self.slots = np.where(offset < sizes[:, None], slots, -1)

        # (2, rows, query slots): `first` and `available` of `Candidates`. Padding has 0.
        first_of_document = np.searchsorted(keys.document[first_key], queries.document)
        first = first_of_document - np.searchsorted(row, queries.row)
        available = queries.position // size if causal else (queries.length - 1) // size + 1
        self.ranges = np.zeros((2, batch.rows, query_slots), np.int32)
        self.ranges[:, queries.row, queries.slot] = first, available
        self.nbytes = self.where.nbytes + self.slots.nbytes + self.ranges.nbytes


def all_blocks(
    work: Workload, k: Tensor, queries: int, size: int, read: ReadKeys | None = None
) -> Candidates:
    """Returns the blocks of `size` keys, for a workload that has all its documents' keys.

    `queries` is the number of q's slots. `read` is as for `write_means`.
    """
    batch = work.batch
    blocks = work.derive(
        (CandidateBlocks, size), lambda: CandidateBlocks(batch, size, work.layer.causal, queries)
    )
    row, number = on_device(work, (blocks, "where"), lambda: blocks.where, k.device)
    slots = on_device(work, (blocks, "slots"), lambda: blocks.slots, k.device)
    ranges = on_device(work, (blocks, "ranges"), lambda: blocks.ranges, k.device)
    means = k.new_zeros((len(k), k.shape[1], blocks.most, k.shape[3]), dtype=statistics_dtype(k.dtype))
    write_means(means, None if batch.rows == 1 else row, number, k, slots, read)
    return Candidates(means, *ranges)


def write_means(
    means: Tensor, row: Tensor | None, number: Tensor, k: Tensor, slots: Tensor, read: ReadKeys | None = None
) -> None:
    """Sets `means[row, :, number]` to the means of the keys in `slots`, (blocks, keys) padded with -1.

    With no `row`, every batch row has these blocks. Then `read` may fetch the keys, as from pages, and k
    only give their sizes. The sums are wider than the means, so that their order is most unlikely to show.
    """
    per_block = slots.shape[1] * k.shape[1] * k.shape[3] * (len(means) if row is None else 1)
    step = max((_CPU_STEP_SIZE if k.is_cpu else _DEVICE_STEP_SIZE) // max(per_block, 1), 1)
    for start in range(0, len(slots), step):
        part = slice(start, start + step)
        is_real = slots[part] >= 0
        if row is None:
            listed = slots[part].clamp(min=0).flatten()
            keys = (k.index_select(2, listed) if read is None else read(listed)).unflatten(2, is_real.shape)
        else:
            keys = k[row[part, None], :, slots[part]].permute(2, 0, 1, 3)
        sums = keys.masked_fill_(~is_real[..., None], 0).sum(-2, dtype=_widest_float(k))
        result = (sums / is_real.sum(1, keepdim=True)).to(means.dtype)
        if row is None:
            means[:, :, number[part]] = result
        else:
            means[row[part], :, number[part]] = result.transpose(0, 1)


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    """Does what `Backend.top_blocks` does, in torch ops, for a few queries at a time."""
    means = candidates.means
    batch_size, heads, queries, dim = q.shape
    blocks = means.shape[2]
    table = q.new_full((batch_size, heads, queries, count), -1, dtype=torch.int32)
    # Equal blocks must tie, and a matmul may sum each in another order. Rounding its result to a narrower
    # float hides that. Where there is no wider float, the products are summed elementwise.
    wide = means.to(_widest_float(q))
    uses_matmul = wide.dtype != means.dtype
    budget = 4 * _CPU_STEP_SIZE if q.is_cpu else _DEVICE_STEP_SIZE
    step = max(budget // (batch_size * heads * blocks * (1 if uses_matmul else dim)), 1)
    for start in range(0, queries, step):
        part = slice(start, start + step)
        grouped = q[:, :, part].to(wide.dtype).reshape(*means.shape[:2], -1, dim)  # by KV head
        if uses_matmul:
            products = (grouped @ wide.mT).to(means.dtype)
        else:
            products = (grouped[:, :, :, None] * wide[:, :, None]).sum(-1)
        products = products.view(batch_size, heads, -1, blocks)

        # Keep the blocks of each query's own document, numbered from its first.
        first = candidates.first[:, None, part, None].long()
        available = candidates.available[:, None, part, None]
        block = torch.arange(int(available.max()) if q.is_cpu else blocks, device=q.device)
        products = products.gather(3, (first + block).clamp_(max=blocks - 1).expand(*products.shape[:3], -1))
        products.masked_fill_(products.isnan(), torch.inf).masked_fill_(block >= available, -torch.inf)
        best = _largest(products, min(count, len(block)))
        table[:, :, part, : best.shape[3]] = best.masked_fill_(best >= available, -1)
    return table


def _largest(products: Tensor, count: int) -> Tensor:
    """Returns the indices of each row's `count` largest numbers, largest first. Of equals the first wins."""
    values, best = products.topk(count)
    # `topk` breaks ties in any way. So those that equal the last value are chosen again, by their index.
    is_tied = values == values[..., -1:]
    descending = torch.arange(products.shape[-1], 0, -1, device=products.device, dtype=torch.int32)
    first_ties = (descending * (products == values[..., -1:])).topk(count).indices
    tie_number = (is_tied.cumsum(-1) - 1).clamp_(min=0)
    chosen = torch.where(is_tied, first_ties.gather(-1, tie_number), best).sort().values
    return chosen.gather(-1, products.gather(-1, chosen).argsort(descending=True, stable=True))


def _widest_float(x: Tensor) -> torch.dtype:
    """Returns the widest float that the tensor's device has."""
    return torch.float32 if x.device.type == "mps" else torch.float64
