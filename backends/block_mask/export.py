"""`BlockMask`: one sequence's mask as full and partial square tiles, and in other libraries' formats.

`attnspec.block_mask` makes one. It plans the layer, has `counting.py` count each tile's pairs, and keeps the
plan's passes (see `compiler/plan/`), which answer for single pairs inside the partial tiles.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec import stored
from attnspec.backends.block_mask.counting import count_pairs, total
from attnspec.compiler.batch import Batch, Bools, Ints, tells_rows_apart
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, BitMask, Pass, Stencil
from attnspec.compiler.planner import build_plan
from attnspec.extras import require

if TYPE_CHECKING:
    import torch
    from scipy.sparse import bsr_array
    from torch import Tensor
    from torch.nn.attention import flex_attention

_PAIRS_AT_ONCE = 2**22
_MOST_ROWS = 2**16  # of a batch; each may take a plan


def check_batch_size(batch_size: int) -> int:
    """Returns a caller's batch size as an int. Raises ValueError if it is out of range."""
    if not 1 <= operator.index(batch_size) <= _MOST_ROWS:
        raise ValueError(f"got batch_size={batch_size}; expected 1 to {_MOST_ROWS:,}")
    return operator.index(batch_size)


@stored.storable
class BlockMask:
    """The `block` × `block` tiles of a `queries` × `n` mask that hold any pair.

    `full` and `partial` are int64 (tiles, 3), ascending: the head, the tile's row and its column.
    `heads` is 1 where one mask serves every head. A tile that hangs over the end is never full.
    `height` and `side` are the mask's rows and columns of tiles.
    """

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
        """`heads` are those to export, which are numbered from 0 here. It holds the batch's first row.

        With more `rows`, it holds the masks for `b` = 0, 1, …: each row's heads follow the last row's.
        """
        self.queries = queries
        self.n = n
        self.block = block
        self.heads = rows * len(heads)
        self.height = -(-queries // block)
        self.side = -(-n // block)
        self._layer = layer
        self._batch = batch
        self._chosen_heads = heads
        plans = [build_plan(layer, _in_row(batch, row), heads) for row in range(rows)]
        self._passes = [  # of each head
            tuple(one_pass for one_pass in plan.passes if head in one_pass.heads)
            for plan in plans
            for head in heads
        ]

        # Heads often share passes, so each pass is counted once, and each set of passes summed once.
        counts = {}
        for plan in plans:
            tile_rows = plan.batch.queries.slot // block
            tile_columns = plan.batch.keys.slot // block
            for one_pass in plan.passes:
                counts[one_pass] = count_pairs(one_pass, tile_rows, tile_columns, self.side)
        sums = {passes: total(counts[one_pass] for one_pass in passes) for passes in set(self._passes)}
        full = []
        partial = []
        for head, passes in enumerate(self._passes):
            numbers, pairs = sums[passes]
            tiles = np.column_stack([np.full(len(numbers), head), *np.divmod(numbers, max(self.side, 1))])
            full.append(tiles[pairs == block**2])
            partial.append(tiles[pairs != block**2])
        self.full: Ints = np.concatenate(full)
        self.partial: Ints = np.concatenate(partial)

    def __repr__(self) -> str:
        tiles = f"{len(self.full):,} full and {len(self.partial):,} partial tiles"
        queries = f"queries={self.queries} " if self.queries != self.n else ""
        return f"<BlockMask {queries}n={self.n} block={self.block} heads={self.heads}: {tiles}>"

    def to_dense(self) -> Bools:
        """Returns the mask of tokens: (queries, n), or (heads, queries, n) where heads differ."""
        dense = np.zeros((self.heads, self.queries, self.n), bool)
        chunks = np.array_split(np.arange(self.queries), self.queries * self.n // _PAIRS_AT_ONCE + 1)
        for head in range(self.heads):
            for queries in chunks:
                dense[head, queries] = self._visible(head, queries[:, None], np.arange(self.n))
        return dense[0] if self.heads == 1 else dense

    def to_bsr(self, head: int | None = None) -> bsr_array:
        """Returns one head's mask of tokens for scipy. Its shape is (queries, n) rounded up to whole tiles.

        Raises ValueError if heads differ and `head` is not one of them.
        """
        require("scipy")
        from scipy.sparse import bsr_array

        if self.heads == 1:
            head = 0
        elif head is None or head not in range(self.heads):
            raise ValueError(f"got head={head}; this mask has {self.heads} heads, and BSR holds one")
        full, partial = (tiles[tiles[:, 0] == head, 1:] for tiles in (self.full, self.partial))
        tiles = np.concatenate([full, partial])
        order = np.lexsort(tiles.T[::-1])  # by row, and then by column
        row, column = tiles[order].T
        is_partial = order >= len(full)

        data = np.ones((len(order), self.block, self.block), bool)
        within = np.arange(self.block)
        chunk_count = len(partial) * self.block**2 // _PAIRS_AT_ONCE + 1
        for chunk in np.array_split(np.flatnonzero(is_partial), chunk_count):
            queries = row[chunk, None] * self.block + within
            keys = column[chunk, None] * self.block + within
            data[chunk] = self._visible(head, queries[:, :, None], keys[:, None])
        row_starts = np.searchsorted(row, np.arange(self.height + 1))
        return bsr_array((data, column, row_starts), shape=(self.height * self.block, self.side * self.block))

    def to_flex(
        self, device: torch.device | str | None = None, *, batch_size: int | None = None
    ) -> flex_attention.BlockMask:
        """Returns FlexAttention's block mask, with a `mask_mod`. `device` defaults to torch's.

        Where `b` or an array tells batch rows apart, the result has a mask for each of `batch_size` rows,
        and its `mask_mod` indexes out of range for any later row. Any other mask serves a batch of any size.

        Raises ValueError if rows differ, and their number is unknown or is not the one `block_mask` got.
        """
        if not (self.n and self.queries):
            raise ValueError(f"got {'queries' if self.n else 'n'}=0; FlexAttention needs at least one token")
        if batch_size is not None:
            batch_size = check_batch_size(batch_size)
        if self._batch.rows > 1:
            if batch_size not in (None, self._batch.rows):
                raise ValueError(f"got batch_size={batch_size}; block_mask got {self._batch.rows}")
            batch_size = self._batch.rows
        elif not tells_rows_apart(self._layer.pattern, self._batch.tables):
            return self._for_flex(device, batch_size=None)
        elif batch_size is None:
            raise ValueError(
                "the pattern reads `b`, so each batch row has a mask of its own: pass batch_size to to_flex"
            )
        every_row = BlockMask(
            self._layer, self._batch, self.queries, self.n, self.block, self._chosen_heads, rows=batch_size
        )
        return every_row._for_flex(device, batch_size)

    def _visible(self, head: int, query_slots: Ints, key_slots: Ints) -> Bools:
        """Returns whether each query sees each key. The slots broadcast, and may run to the tiles' end."""
        seen = np.zeros(np.broadcast_shapes(query_slots.shape, key_slots.shape), bool)
        batch = _in_row(self._batch, 0)
        for one_pass in self._passes[head]:
            query = _places(batch.queries.slot[one_pass.queries], self.height * self.block)[query_slots]
            key = _places(batch.keys.slot[one_pass.keys], self.side * self.block)[key_slots]
            seen |= one_pass.visible(query, key) & (query >= 0)  # no interval holds the key -1
        return seen

    def _for_flex(
        self, device: torch.device | str | None, batch_size: int | None
    ) -> flex_attention.BlockMask:
        """Returns FlexAttention's block mask for the `batch_size` rows that this holds, or else for any."""
        import torch
        from torch.nn.attention import flex_attention

        def on_device(part: Any) -> Any:
            """Returns a field of `_PassTables` with tensors in the place of its arrays."""
            if part is None:
                return None
            if isinstance(part, tuple):
                return tuple(map(on_device, part))
            tensor = torch.tensor(part, device=device)
            if tensor.is_cpu:  # torch's CPU template does not compile a mask_mod whose tensors vary in size
                torch._dynamo.mark_static(tensor)
            return tensor

        rows = batch_size or 1
        heads_per_row = self.heads // rows
        all_tables = [_PassTables(*on_device(tables)) for tables in self._pass_tables(rows)]
        # FlexAttention does not check the batch size. With a table, a row that has no mask is out of range.
        first_heads = np.arange(rows) * heads_per_row
        first_planes = on_device(first_heads)

        def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            plane = head if heads_per_row > 1 else torch.zeros_like(head)
            if batch_size:
                plane = plane + first_planes[batch]
            return _sees(all_tables, plane, query, key)

        partial = self.partial
        full = self.full
        if batch_size:
            # Compiled, it calls `mask_mod` only on partial tiles. So a row with none gets its first as one.
            heads = first_heads[~np.isin(np.arange(rows), partial[:, 0] // heads_per_row)]
            partial = np.unique(np.concatenate([partial, np.outer(heads, [1, 0, 0])]), axis=0)
            full = full[~np.isin(full[:, 0], heads) | full[:, 1:].any(axis=1)]
        partial_counts, partial_columns, full_counts, full_columns = (
            torch.as_tensor(array, device=device)
            for tiles in (partial, full)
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

    def _columns_by_row(self, tiles: Ints, batch_rows: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns the tiles as FlexAttention lists them: how many each row of tiles has, and where."""
        row = tiles[:, 0] * self.height + tiles[:, 1]  # over all heads
        counts = np.bincount(row, minlength=self.heads * self.height).astype(np.int32)
        place_in_row = np.arange(len(row)) - np.searchsorted(row, row)
        columns = np.zeros((len(counts), self.side), np.int32)
        columns[row, place_in_row] = tiles[:, 2]
        shape = batch_rows, self.heads // batch_rows, self.height
        return counts.reshape(shape), columns.reshape(*shape, self.side)

    def _pass_tables(self, rows: int) -> list[_PassTables]:
        """Returns all the passes as tables. Heads share tables, so a `mask_mod` does not grow with them."""
        longest = max(self.height, self.side) * self.block
        slots = 1 << (longest - 1).bit_length()  # few sizes, so few compilations
        batches = [_in_row(self._batch, row) for row in range(rows)]
        all_tables = []
        for mask_kind in (NoneType, Bands, Stencil, BitMask):
            by_head = [
                [one_pass for one_pass in passes if isinstance(one_pass.mask, mask_kind)]
                for passes in self._passes
            ]
            all_tables += [_tabulate(passes, batches, slots) for passes in zip_longest(*by_head)]
        return all_tables


def _in_row(batch: Batch, row: int) -> Batch:
    """Returns the batch with only that row's tokens. If it lists one row for all, `b` becomes `row` there."""
    if batch.rows > 1:
        queries, keys = (
            side[slice(*np.searchsorted(side.row, [row, row + 1]))] for side in (batch.queries, batch.keys)
        )
        return replace(batch, queries=queries, keys=keys)
    if row == 0:
        return batch
    queries, keys = (replace(side, row=np.full(len(side), row)) for side in (batch.queries, batch.keys))
    return replace(batch, queries=queries, keys=keys, rows=row + 1)


def _places(ordered_slots: Ints, slots: int) -> NDArray[np.int32]:
    """Returns each slot's place in that order, or -1: [2, 0] among 4 slots gives [1, -1, 0, -1]."""
    places = np.full(slots, -1, np.int32)
    places[ordered_slots] = np.arange(len(ordered_slots))
    return places


class _PassTables(NamedTuple):
    """One pass of each head, for a `mask_mod`. Tables are (heads, slots), in numpy and later in torch."""

    place: Any  # a key's place in the pass's order, or -1
    intervals: tuple[tuple[Any, Any], ...]  # a query's `lo` and `hi`
    bands: tuple[tuple[Any, Any, Any], ...]  # for each dimension, a key's value and a query's `lo` and `hi`
    offset: Any  # where a query's bits lie; None if the passes have no bits
    number: Any  # where a key's bit lies among those
    bits: Any  # those of all the passes, in one flat array


def _tabulate(passes: Sequence[Pass | None], batches: Sequence[Batch], slots: int) -> _PassTables:
    """Returns the tables for one pass, or None, of each head. All the passes have the same kind of mask.

    `batches` has each batch row's tokens, and one row's heads follow another's.
    """
    by_head = {head: one_pass for head, one_pass in enumerate(passes) if one_pass is not None}
    masks = [one_pass.mask for one_pass in by_head.values()]
    most_intervals = max(len(one_pass.lo) for one_pass in by_head.values())
    most_dimensions = max((len(mask.lo) for mask in masks if isinstance(mask, Bands)), default=0)
    shape = len(passes), slots
    place = np.full(shape, -1, np.int32)
    lo, hi = np.zeros((2, most_intervals, *shape), np.int32)
    band_value, band_lo, band_hi = np.zeros((3, most_dimensions, *shape), np.int32)
    band_hi += 1  # so that a dimension which a head lacks hides nothing
    offset = np.zeros(shape, np.int64)
    number = np.zeros(shape, np.int32)
    bits: list[NDArray[np.uint8]] = []
    first_bit: dict[Pass, int] = {}

    for head, one_pass in by_head.items():
        batch = batches[head * len(batches) // len(passes)]
        queries = batch.queries.slot[one_pass.queries]
        keys = batch.keys.slot[one_pass.keys]
        place[head] = _places(keys, slots)
        lo[: len(one_pass.lo), head, queries] = one_pass.lo
        hi[: len(one_pass.hi), head, queries] = one_pass.hi
        mask = one_pass.mask
        if isinstance(mask, Bands):
            dimensions = slice(len(mask.lo))
            band_value[dimensions, head, keys] = mask.value
            band_lo[dimensions, head, queries] = mask.lo
            band_hi[dimensions, head, queries] = mask.hi
        elif mask is not None:
            number[head, keys] = mask.number if isinstance(mask, Stencil) else np.arange(len(keys))
            if one_pass not in first_bit:
                first_bit[one_pass] = 8 * sum(map(len, bits))
                bits.append(mask.bits)
            offset[head, queries] = first_bit[one_pass] + mask.offset

    intervals = tuple(zip(lo, hi, strict=True))
    bands = tuple(zip(band_value, band_lo, band_hi, strict=True))
    if not bits:
        return _PassTables(place, intervals, bands, None, None, None)
    return _PassTables(place, intervals, bands, offset, number, np.concatenate(bits))


def _sees(all_tables: Sequence[_PassTables], head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Returns whether the query sees the key: `Pass.visible`, in the few ops that a `mask_mod` may use."""
    seen = (head < 0) & (query < 0) & (key < 0)  # all false, in the result's shape
    for place, intervals, bands, offset, number, bits in all_tables:
        key_place = place[head, key]
        for lo, hi in intervals:
            inside = (lo[head, query] <= key_place) & (key_place < hi[head, query])
            for band_value, band_lo, band_hi in bands:
                value = band_value[head, key]
                inside = inside & (band_lo[head, query] <= value) & (value < band_hi[head, query])
            if bits is not None:
                bit = (
                    offset[head, query] + number[head, key]
                ) * inside  # outside, bit 0 keeps the read in range
                inside = inside & ((bits[bit >> 3] >> (bit & 7)) & 1 == 1)
            seen = seen | inside
    return seen
