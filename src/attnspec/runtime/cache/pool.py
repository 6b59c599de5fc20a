"""The memory of one layer's keys and values. It grows by slabs of pages, so growing moves nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from attnspec import stored
from attnspec.backends.cache import PAGE_SIZE
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Bools, Ints

_OWN_SLAB = 128  # slots; a row that needs so many gets a slab that can be freed when the row ends


@stored.storable
class Slab(NamedTuple):
    """Pages for the KV heads of one table."""

    table: int
    keys: Tensor  # (heads, slots, dim)
    values: Tensor | None  # None: they are the keys' leading columns


@stored.storable
class Pool:
    """Slots are numbered through the slabs. Adding or freeing one makes another pool."""

    def __init__(self, slabs: Sequence[Slab]) -> None:
        self.slabs = tuple(slabs)
        self.sizes = np.array([slab.keys.shape[1] for slab in slabs], np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.size = int(self.sizes.sum())

    def map(self, change: Callable[[Tensor], Tensor]) -> Pool:
        return Pool([Slab(table, change(k), None if v is None else change(v)) for table, k, v in self.slabs])

    @property
    def nbytes(self) -> int:
        return sum(k.nbytes + (0 if v is None else v.nbytes) for _, k, v in self.slabs)

    def tables(self) -> Ints:
        """Each slot's."""
        return np.repeat(np.array([slab.table for slab in self.slabs], np.int64), self.sizes)

    def pages(self) -> Ints:
        """As in `CacheTables`."""
        columns = [
            (k.data_ptr(), v.data_ptr(), k.shape[2] * k.element_size(), v.shape[2] * v.element_size())
            for k, v in ((x.keys, x.keys if x.values is None else x.values) for x in self.slabs)
        ]
        slab = np.repeat(np.arange(len(self.slabs)), self.sizes // PAGE_SIZE)
        own, slot = np.array(columns, np.int64).reshape(-1, 4)[slab].T, np.arange(0, self.size, PAGE_SIZE)
        return np.vstack([own[:2] + own[2:] * (slot - self.starts[slab]), self.sizes[slab]])

    def trimmed(self, is_used: Bools, wanted: Sequence[int] | None) -> tuple[Pool, Ints]:
        """Less the slabs with no slot in use, and each slot's new number, or -1.

        If a table has far more free slots than are `wanted`, the keys of its emptiest slabs move to one.
        """
        if not self.slabs:
            return self, np.zeros(0, np.int64)
        used, tables = np.add.reduceat(is_used, self.starts, dtype=np.int64), self.tables()[self.starts]
        groups = [
            self._emptiest(np.flatnonzero((tables == x) & (used > 0)), used, n)
            for x, n in enumerate(wanted or ())
        ]
        stays = used > 0
        for group in groups:
            stays[group] = False
        slabs, is_kept = (
            [x for x, kept in zip(self.slabs, stays, strict=True) if kept],
            np.repeat(stays, self.sizes),
        )
        renumbered, size = np.where(is_kept, np.cumsum(is_kept) - 1, -1), int(is_kept.sum())
        for group in filter(len, groups):
            slots = np.flatnonzero(is_used & np.repeat(np.isin(np.arange(len(used)), group), self.sizes))
            renumbered[slots] = size + np.arange(len(slots))
            slabs.append(self._gathered(slots))
            size += slabs[-1].keys.shape[1]
        return Pool(slabs), renumbered

    def _emptiest(self, slabs: Ints, used: Ints, wanted: int) -> Ints:
        """Those that hold the free slots which are not wanted, if these are worth moving keys for."""
        free = self.sizes[slabs] - used[slabs]
        excess = free.sum() - wanted
        if excess < idle_slots(int(used[slabs].sum())):
            return slabs[:0]
        order = np.argsort(-free / self.sizes[slabs], kind="stable")
        return slabs[order[: np.searchsorted(np.cumsum(free[order]), excess) + 1]]

    def _gathered(self, slots: Ints) -> Slab:
        table, keys, values = self.slabs[np.searchsorted(self.starts, slots[0], "right") - 1]
        size = int(_whole_pages(np.array(len(slots))))
        keys = keys.new_empty(len(keys), size, keys.shape[2])
        values = None if values is None else values.new_empty(len(keys), size, values.shape[2])
        for slab, some, at in self.by_slab(slots):
            places = to_device(at, keys.device)
            for target, source in (keys, slab.keys), (values, slab.values):
                if target is not None and source is not None:
                    target[:, some[0] : some[-1] + 1] = source.index_select(1, places)
        return Slab(table, keys, values)

    def with_own_values(self, value_dim: int) -> Pool:
        return Pool([slab._replace(values=slab.keys[..., :value_dim].contiguous()) for slab in self.slabs])

    def by_slab(self, slots: Ints) -> Iterator[tuple[Slab, Ints, Ints]]:
        """Some of the slots that lie in one slab: their places in `slots`, and in the slab."""
        at_once = max(-(-len(slots) // 8), 512)  # copies go through a temporary, which is to be small
        number = np.searchsorted(self.starts, slots, "right") - 1
        order = np.argsort(number, kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(number[order])) + 1):
            for start in range(0, len(run), at_once):
                some = run[start : start + at_once]
                yield self.slabs[number[some[0]]], some, slots[some] - self.starts[number[some[0]]]


def idle_slots(keys: int) -> int:
    """Fewer free slots than this are not worth moving keys for."""
    return max(keys // 8, PAGE_SIZE)


def slab_sizes(rows: Ints, more: int) -> tuple[list[int], Ints]:
    """New slabs for a token in each of these rows, which ascend, and for `more` spare slots.

    Also gives each token's slot among them.
    """
    counts = np.bincount(rows)
    has_own = counts >= _OWN_SLAB
    own_sizes = _whole_pages(counts) * has_own
    shared = counts * ~has_own
    first = np.where(has_own, np.cumsum(own_sizes) - own_sizes, own_sizes.sum() + np.cumsum(shared) - shared)
    rest = shared.sum() + max(more - (own_sizes - counts)[has_own].sum(), 0)
    sizes = [*own_sizes[has_own].tolist(), int(_whole_pages(rest))]
    return [size for size in sizes if size], (first - np.cumsum(counts) + counts)[rows] + np.arange(len(rows))


def _whole_pages(slots: Ints) -> Ints:
    return -(-slots // PAGE_SIZE) * PAGE_SIZE
