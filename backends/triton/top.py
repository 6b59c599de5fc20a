# mypy: allow-untyped-defs, allow-incomplete-defs
"""Chooses the blocks of keys that the pattern `top` attends to, as in MoBA.

Each query takes the `count` blocks whose mean keys have the largest products with it. In the kernel, a tile
of queries walks over the means and keeps only the best so far, so the matrix of all products is never stored.
`backends/links/top.py` does the same with torch ops, and takes over where `count` is large.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends.interface import Candidates
from attnspec.backends.links import top
from attnspec.backends.triton.arguments import OPTIONS, grid, strided
from attnspec.backends.triton.kernels.scores import INFINITY
from attnspec.backends.triton.kernels.walk import BYTES, COMPILED, repeat
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import padded

_MOST_LINKS = 64  # a tile of blocks takes a round for each; sorting is faster for more
# The sides of a tile of products, and the columns of the head that one step sums.
_QUERIES = 32
_BLOCKS = 64
_COLUMNS = 16
_COPIED = 1024  # numbers for each program
_NOTHING = tl.constexpr(-(2**63))  # below every block's rank


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    """Returns each query's best blocks, as (batch, heads, queries, count), with -1 where it has too few."""
    if count > _MOST_LINKS:
        return top.top_blocks(q, candidates._replace(means=_copy_of_means(q, candidates)), count)
    batch, heads, queries, dim = q.shape
    _, kv_heads, blocks, _ = candidates.means.shape
    table = q.new_empty((batch, heads, queries, count), dtype=torch.int32)
    firsts = candidates.first.expand(batch, queries)
    sizes = candidates.available.expand(batch, queries)
    with on_device(q.device):
        top_kernel[grid(batch * heads * -(-queries // _QUERIES))](
            *(strided(q), candidates.means, table, firsts, *firsts.stride(), sizes, *sizes.stride()),
            *(heads, heads // kv_heads, queries, blocks, count),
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
    """Copies `count` numbers, or writes zeros and reads nothing if `most_available` holds 0."""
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
    """Writes to `table` the best `count` blocks of one tile of queries on one head, best first.

    A query chooses among `sizes[batch, slot]` means, from `firsts[batch, slot]` on, and numbers them from 0.
    The arguments after those two tensors are their strides. `group` query heads share a KV head, and LINKS is
    `count`, padded.
    """
    tiles = (queries + QUERIES - 1) // QUERIES
    batch_head = (tl.program_id(0) // tiles).to(tl.int64)
    slot = (tl.program_id(0) % tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    batch, real = batch_head // heads, slot < queries
    first = tl.load(firsts + batch * first_row + slot * first_slot, real, 0)
    size = tl.load(sizes + batch * size_row + slot * size_slot, real, 0)
    start, stop = tl.min(tl.where(size > 0, first, blocks), 0), tl.max(tl.where(size > 0, first + size, 0), 0)
    rows = q.data.to(BYTES) + batch * q.batch + batch_head % heads * q.head + slot[:, None] * q.slot
    rows = rows.to(q.data.dtype)
    link = tl.arange(0, LINKS)[None, :]

    best = tl.full((QUERIES, LINKS), _NOTHING, tl.int64)
    for tile in repeat(tl.maximum(stop - start + BLOCKS - 1, 0) // BLOCKS):
        block = start + tile * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        products = tl.full((QUERIES, BLOCKS), 0.0, tl.float32)
        for part in repeat((DIM + COLUMNS - 1) // COLUMNS):
            column = (part * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
            query_columns = tl.load(
                rows + column[None, :] * q.column, (size > 0)[:, None] & (column < DIM)[None, :], 0.0
            )
            at = (batch_head // group * blocks + block) * DIM + column[:, None]
            mean_columns = tl.load(means + at, (block < stop) & (column < DIM)[:, None], 0.0)
            if not COMPILED:  # there `dot` is BLAS, which sums some columns in another order and breaks ties
                products += tl.sum(query_columns.to(tl.float32)[:, :, None] * mean_columns[None, :, :], 1)
            else:
                products = tl.dot(
                    query_columns.to(tl.float32), mean_columns, products, input_precision="ieee"
                )
        own_block = block - first[:, None]
        ranks = tl.where((own_block >= 0) & (own_block < size[:, None]), _rank(products, own_block), _NOTHING)
        # Merge this tile with the best so far: take the largest of either, `count` times.
        earlier = best
        for place in repeat(count):
            winner = tl.maximum(tl.max(ranks, 1), tl.max(earlier, 1))[:, None]
            ranks, earlier = (
                tl.where(ranks == winner, _NOTHING, ranks),
                tl.where(earlier == winner, _NOTHING, earlier),
            )
            best = tl.where(link == place, winner, best)
    # A rank's low half is its block, inverted.
    chosen = tl.where(best == _NOTHING, -1, ~best.to(tl.int32))
    tl.store(
        table + (batch_head * queries + slot[:, None]) * count + link, chosen, real[:, None] & (link < count)
    )


@triton.jit
def _rank(products, block):
    """Returns an int64 for each block that is larger for a better one, and unique.

    The high half orders by product, with NaN as inf. The low half breaks ties in favour of the earlier block.
    """
    bits = tl.where(products < INFINITY, products, INFINITY).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << 32) | (~block).to(tl.uint32).to(tl.int64)
