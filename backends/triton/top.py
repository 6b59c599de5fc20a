# mypy: allow-untyped-defs, allow-incomplete-defs
"""The choice of `top`: a tile of queries walks over the blocks' means, and keeps the best so far."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.interface import Candidates
from attnspec.backends.links import top
from attnspec.backends.triton.arguments import OPTIONS, grid, strided
from attnspec.backends.triton.scores import INFINITY
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import padded
from attnspec.backends.triton.walk import BYTES, COMPILED, repeat

_MOST_LINKS = 64  # a tile of blocks takes a round for each; sorting is faster for more
_QUERIES, _BLOCKS, _COLUMNS = 32, 64, 16
_COPIED = 1024  # numbers for each program
_NOTHING = tl.constexpr(-(2**63))


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    if count > _MOST_LINKS:
        return top.top_blocks(q, candidates._replace(means=_copy_of_means(q, candidates)), count)
    means, (batch, heads, queries, dim) = candidates.means, q.shape
    table = q.new_empty((batch, heads, queries, count), dtype=torch.int32)
    ranges = [x.expand(batch, queries) for x in candidates[1:]]
    with on_device(q.device):
        top_kernel[grid(batch * heads * -(-queries // _QUERIES))](
            *(strided(q), means, table, *(each for x in ranges for each in (x, *x.stride()))),
            *(heads, heads // means.shape[1], queries, means.shape[2], count),
            *(dim, _QUERIES, _BLOCKS, _COLUMNS, padded(count)),
            **OPTIONS,
        )
    return table


def _copy_of_means(q: Tensor, candidates: Candidates) -> Tensor:
    """Returns the means for torch's ops to read, or zeros if no query has a block to choose from.

    A CUDA graph may be replayed after its cache has freed the means. No query has a block then, so our
    kernels leave that memory alone. Torch's ops would read all of it.
    """
    means = candidates.means
    copy = q.new_empty(means.shape, dtype=means.dtype)
    with on_device(q.device):
        copy_kernel[grid(-(-means.numel() // _COPIED))](
            means, copy, candidates.available.amax(), means.numel(), _COPIED, **OPTIONS
        )
    return copy


@triton.jit(do_not_specialize=["count"])
def copy_kernel(source, target, most_available, count, COPIED: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * COPIED + tl.arange(0, COPIED)
    needed = tl.where(tl.load(most_available) > 0, count, 0)
    tl.store(target + at, tl.load(source + at, at < needed, 0.0), at < count)


@triton.jit(
    do_not_specialize=[
        *("firsts", "first_row", "first_slot", "sizes", "size_row", "size_slot"),
        *("heads", "group", "queries", "blocks", "count"),
    ]
)
def top_kernel(
    q,
    means,
    table,
    firsts,
    first_row,
    first_slot,
    sizes,
    size_row,
    size_slot,
    heads,
    group,
    queries,
    blocks,
    count,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINKS: tl.constexpr,
):
    tiles = (queries + QUERIES - 1) // QUERIES
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    slot = (tl.program_id(0) % tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    batch, real = plane // heads, slot < queries
    first = tl.load(firsts + batch * first_row + slot * first_slot, real, 0)
    size = tl.load(sizes + batch * size_row + slot * size_slot, real, 0)
    start, stop = tl.min(tl.where(size > 0, first, blocks), 0), tl.max(tl.where(size > 0, first + size, 0), 0)
    rows = q.data.to(BYTES) + batch * q.batch + plane % heads * q.head + slot[:, None] * q.slot
    rows = rows.to(q.data.dtype)
    link = tl.arange(0, LINKS)[None, :]

    best = tl.full((QUERIES, LINKS), _NOTHING, tl.int64)
    for tile in repeat(tl.maximum(stop - start + BLOCKS - 1, 0) // BLOCKS):
        block = start + tile * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        products = tl.full((QUERIES, BLOCKS), 0.0, tl.float32)
        for part in repeat((DIM + COLUMNS - 1) // COLUMNS):
            column = (part * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
            left = tl.load(
                rows + column[None, :] * q.column, (size > 0)[:, None] & (column < DIM)[None, :], 0.0
            )
            at = (plane // group * blocks + block) * DIM + column[:, None]
            right = tl.load(means + at, (block < stop) & (column < DIM)[:, None], 0.0)
            if not COMPILED:  # there `dot` is BLAS, which sums some columns in another order and breaks ties
                products += tl.sum(left.to(tl.float32)[:, :, None] * right[None, :, :], 1)
            else:
                products = tl.dot(left.to(tl.float32), right, products, input_precision="ieee")
        own = block - first[:, None]
        ranks = tl.where((own >= 0) & (own < size[:, None]), _rank(products, own), _NOTHING)
        earlier = best
        for place in repeat(count):
            winner = tl.maximum(tl.max(ranks, 1), tl.max(earlier, 1))[:, None]
            ranks, earlier = (
                tl.where(ranks == winner, _NOTHING, ranks),
                tl.where(earlier == winner, _NOTHING, earlier),
            )
            best = tl.where(link == place, winner, best)
    chosen = tl.where(best == _NOTHING, -1, ~best.to(tl.int32))
    tl.store(table + (plane * queries + slot[:, None]) * count + link, chosen, real[:, None] & (link < count))


@triton.jit
def _rank(products, block):
    """Integers in the order of the choice: by product, with NaN as inf, and then the earlier block."""
    bits = tl.where(products < INFINITY, products, INFINITY).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << 32) | (~block).to(tl.uint32).to(tl.int64)
