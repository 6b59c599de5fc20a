"""A plan for one sequence as full and partial tiles, and in other libraries' formats."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from attnspec import stored
from attnspec.backends.block_mask.counting import count_pairs, total
from attnspec.compiler.batch import Batch, Bools, Ints, tells_rows_apart
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, BitMask, Pass
from attnspec.compiler.planner import build_plan
from attnspec.extras import require


class Lookup(NamedTuple):
    """One pass for each head. The tables are (heads, slots), in numpy or in torch."""

    place: Any  # a key's place in the pass's order, or -1
    intervals: tuple[tuple[Any, Any], ...]  # a query's `lo` and `hi`
    bands: tuple[tuple[Any, Any, Any], ...]  # for each dimension, a key's value and a query's `lo` and `hi`
    offset: Any  # where a query's bits lie; None where no head has a bit mask
    bits: Any  # flat


def build_lookup(passes: Sequence[Pass | None], batch: Batch, slots: int) -> Lookup:
    """`passes` has an entry for each head. All have one kind of mask, or none has any."""
    present = [(head, each) for head, each in enumerate(passes) if each is not None]
    shape = len(passes), slots
    place, offset = np.full(shape, -1, np.int32), np.zeros(shape, np.int64)
    lo, hi = np.zeros((2, max(len(each.lo) for _, each in present), *shape), np.int32)
    dimensions = max((len(each.mask.lo) for _, each in present if isinstance(each.mask, Bands)), default=0)
    value, least, end = np.zeros((3, dimensions, *shape), np.int32)
    end += 1  # a dimension that a head lacks hides nothing
    bits: list[Any] = []
    first_bit: dict[Pass, int] = {}
    for head, each in present:
        queries, keys = batch.queries.slot[each.queries], batch.keys.slot[each.keys]
        place[head, keys] = np.arange(len(each.keys))
        lo[: len(each.lo), head, queries], hi[: len(each.lo), head, queries] = each.lo, each.hi
        if isinstance(each.mask, Bands):
            own = slice(len(each.mask.lo))
            value[own, head, keys] = each.mask.value
            least[own, head, queries], end[own, head, queries] = each.mask.lo, each.mask.hi
        elif isinstance(each.mask, BitMask):
            if each not in first_bit:
                first_bit[each] = 8 * sum(map(len, bits))
                bits.append(each.mask.bits)
            offset[head, queries] = first_bit[each] + each.mask.offset
    intervals, bands = tuple(zip(lo, hi, strict=True)), tuple(zip(value, least, end, strict=True))
    return Lookup(place, intervals, bands, *((offset, np.concatenate(bits)) if bits else (None, None)))


def sees(lookups: Sequence[Lookup], head: Any, query: Any, key: Any) -> Any:
    """For indices that broadcast. Written so that it is also a `mask_mod` that torch can compile."""
    seen = (query < 0) & (key < 0)
    for place, intervals, bands, offset, bits in lookups:
        at = place[head, key]
        for lo, hi in intervals:
            inside = (lo[head, query] <= at) & (at < hi[head, query])
            for value, least, end in bands:
                inside = (
                    inside & (least[head, query] <= value[head, key]) & (value[head, key] < end[head, query])
                )
            if bits is not None:
                bit = (offset[head, query] + at) * inside
                inside = inside & ((bits[bit >> 3] >> (bit & 7)) & 1 == 1)
            seen = seen | inside
    return seen


if TYPE_CHECKING:
    import torch
    from scipy.sparse import bsr_array
    from torch.nn.attention import flex_attention

_CHUNK = 2**22  # pairs looked up at once
_MOST_ROWS = 2**16  # of a batch; each may take a plan


@stored.storable
class BlockMask:
    """The `block` × `block` tiles of a `queries` × `n` mask that hold any pair.

    `full` and `partial` are int64 (tiles, 3), ascending: the head, the tile's row and its column.
    `heads` is 1 where one mask serves every head. A tile that hangs over the end is never full.
    """

    _layer: Layer | None = None  # a pickle of release 0.2 has none, and one mask for all batch rows

    def __init__(
        self,
        layer: Layer,
        batch: Batch,
        queries: int,
        n: int,
        block: int,
        heads: Sequence[int],
        rows: int = 1,
    ) -> None:
        """`batch` is one sequence, and `heads` are those to export. They are numbered from 0 here.

        With more `rows`, each later value of `b` has its heads after those of the one before.
        """
        self.queries, self.n, self.block, self.heads = queries, n, block, rows * len(heads)
        self.height, self.side = -(-queries // block), -(-n // block)  # in tiles
        self._layer, self._batch, self._chosen_heads = layer, batch, heads
        plans = [build_plan(layer, _in_row(batch, row), heads) for row in range(rows)]
        self._passes = [
            tuple(each for each in plan.passes if head in each.heads) for plan in plans for head in heads
        ]
        counts = {each: count_pairs(each, batch, block, self.side) for plan in plans for each in plan.passes}
        sums = {passes: total(counts[each] for each in passes) for passes in set(self._passes)}
        full, partial = [], []
        for head, passes in enumerate(self._passes):
            tile, pairs = sums[passes]
            listed = np.column_stack([np.full(len(tile), head), *np.divmod(tile, max(self.side, 1))])
            full.append(listed[pairs == block**2])
            partial.append(listed[pairs != block**2])
        self.full: Ints = np.concatenate(full)
        self.partial: Ints = np.concatenate(partial)

    def __repr__(self) -> str:
        tiles = f"{len(self.full):,} full and {len(self.partial):,} partial tiles"
        queries = f"queries={self.queries} " * (self.queries != self.n)
        return f"<BlockMask {queries}n={self.n} block={self.block} heads={self.heads}: {tiles}>"

    def to_dense(self) -> Bools:
        """The mask of tokens: (queries, n), or (heads, queries, n) where heads differ."""
        dense = np.zeros((self.heads, self.queries, self.n), bool)
        slots = np.arange(self.n)
        for head in range(self.heads):
            for rows in np.array_split(np.arange(self.queries), self.queries * self.n // _CHUNK + 1):
                dense[head, rows] = sees(self._lookups, head, rows[:, None], slots)
        return dense[0] if self.heads == 1 else dense

    def to_bsr(self, head: int | None = None) -> bsr_array:
        """One head's mask of tokens, for scipy. Its shape is (queries, n) rounded up to whole tiles."""
        require("scipy")
        from scipy.sparse import bsr_array

        if self.heads == 1:
            head = 0
        elif head not in range(self.heads):
            raise ValueError(f"got head={head}; this mask has {self.heads} heads, and BSR holds one")
        full, partial = (tiles[tiles[:, 0] == head, 1:] for tiles in (self.full, self.partial))
        tiles = np.concatenate([full, partial])
        order = np.lexsort(tiles.T[::-1])
        row, column = tiles[order].T
        data = np.ones((len(order), self.block, self.block), bool)
        within = np.arange(self.block)
        chunks = len(partial) * self.block**2 // _CHUNK + 1
        for some in np.array_split(np.flatnonzero(order >= len(full)), chunks):
            queries, keys = (index[some, None] * self.block + within for index in (row, column))
            data[some] = sees(self._lookups, head, queries[:, :, None], keys[:, None])
        row_starts = np.searchsorted(row, np.arange(self.height + 1))
        return bsr_array((data, column, row_starts), shape=(self.height * self.block, self.side * self.block))

    def to_flex(
        self, device: torch.device | str | None = None, *, batch_size: int | None = None
    ) -> flex_attention.BlockMask:
        """Returns FlexAttention's block mask, with a `mask_mod`. `device` defaults to torch's.

        A pattern that `b` changes needs `batch_size`, and gets a mask for each row. Others serve any size.
        """
        if not (self.n and self.queries):
            raise ValueError(f"got {'queries' if self.n else 'n'}=0; FlexAttention needs at least one token")
        if batch_size is not None and not 1 <= operator.index(batch_size) <= _MOST_ROWS:
            raise ValueError(f"got batch_size={batch_size}; expected 1 to {_MOST_ROWS:,}")
        if self._layer is None or not tells_rows_apart(self._layer.pattern, self._batch.tables):
            return self._for_flex(device, rows=1)
        if batch_size is None:
            raise ValueError(
                "the pattern reads `b`, so each batch row has a mask of its own: pass batch_size to to_flex"
            )
        sizes = self.queries, self.n, self.block
        every_row = BlockMask(self._layer, self._batch, *sizes, self._chosen_heads, rows=batch_size)
        return every_row._for_flex(device, rows=batch_size)

    def _for_flex(self, device: torch.device | str | None, rows: int) -> flex_attention.BlockMask:
        import torch
        from torch.nn.attention import flex_attention

        def table(array: Any) -> Any:
            if array is None:
                return None
            if isinstance(array, tuple):
                return tuple(map(table, array))
            tensor = torch.tensor(array, device=device)
            if tensor.is_cpu:  # torch's CPU template does not compile a mask_mod whose tensors vary in size
                torch._dynamo.mark_static(tensor)
            return tensor

        lookups = [Lookup(*table(lookup)) for lookup in self._lookups]
        heads = self.heads // rows

        def mask_mod(batch: Any, head: Any, query: Any, key: Any) -> Any:
            plane = head if heads > 1 else torch.zeros_like(head)
            if rows > 1:
                plane = plane + batch * heads
            return sees(lookups, plane, query, key)

        partial_counts, partial_columns, full_counts, full_columns = (
            torch.as_tensor(array, device=device)
            for tiles in (self.partial, self.full)
            for array in self._columns_by_row(tiles, rows)
        )
        return flex_attention.BlockMask.from_kv_blocks(
            partial_counts,
            partial_columns,
            full_counts,
            full_columns,
            BLOCK_SIZE=self.block,
            mask_mod=mask_mod,
            seq_lengths=(self.queries, self.n),
        )

    def _columns_by_row(self, tiles: Ints, batch_rows: int) -> tuple[Any, Any]:
        row = tiles[:, 0] * self.height + tiles[:, 1]
        counts = np.bincount(row, minlength=self.heads * self.height).astype(np.int32)
        columns = np.zeros((len(counts), self.side), np.int32)
        columns[row, np.arange(len(row)) - np.searchsorted(row, row)] = tiles[:, 2]
        shape = batch_rows, self.heads // batch_rows, self.height
        return counts.reshape(shape), columns.reshape(*shape, self.side)

    @cached_property
    def _lookups(self) -> list[Lookup]:
        # Heads share tables, so that a `mask_mod` does not grow with their number.
        lookups = []
        longest = max(self.height, self.side) * self.block
        slots = 1 << (longest - 1).bit_length()  # few sizes, so few compilations
        for kind in (NoneType, Bands, BitMask):
            by_head = [[each for each in own if isinstance(each.mask, kind)] for own in self._passes]
            for passes in zip_longest(*by_head):
                lookups.append(build_lookup(passes, self._batch, slots))
        return lookups


def _in_row(batch: Batch, row: int) -> Batch:
    """Returns the one sequence of `batch` as that row of a larger batch, where `b` is `row`."""
    if row == 0:
        return batch
    queries, keys = (replace(x, row=np.full(len(x), row)) for x in (batch.queries, batch.keys))
    return replace(batch, queries=queries, keys=keys, rows=row + 1)
