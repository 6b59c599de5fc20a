"""Copies keys out of their pages in torch ops, for code that has no kernel to read them where they lie.

`interface.py` describes the two kinds of pages: `BlockIds` for a caller's, and `Slabs` for our own cache's.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch import Tensor

from attnspec.backends.interface import BlockIds, Problem, value_size
from attnspec.backends.packing import unpack
from attnspec.backends.upload import to_device
from attnspec.compiler.planner.build import Workload


def read_slots(x: Tensor, pages: BlockIds, slots: Tensor) -> Tensor:
    """Returns those slots of every row of k or v, as (batch, kv_heads, slots, dim). `slots` is a vector."""
    page_count, _, page_size, _ = x.shape
    page = pages.ids[:, slots // page_size].clamp_(0, page_count - 1)  # an id may be any number
    return x[page, :, slots % page_size].transpose(1, 2)


def read_keys(q: Tensor, k: Tensor, pages: BlockIds, slots: Tensor) -> Tensor:
    """Returns what `read_slots` does for k, unpacked to numbers like q's."""
    return unpack(read_slots(k, pages, slots), pages.packing.key_bits, q.shape[3], q.dtype)


def without_pages(problem: Problem) -> Problem:
    """Returns an equal problem with plain k and v, which are copies of the keys that its workload lists."""
    work, q, k, v, scoring, pages = problem
    if pages is None:
        return problem
    value_dim = value_size(v, pages)
    keys = work.batch.keys
    place = np.arange(len(keys)) - np.searchsorted(keys.row, keys.row)  # among the keys of its row
    slots = np.full((work.batch.rows, place.max() + 1), keys.slot[0])  # a short row repeats some key
    slots[keys.row, place] = keys.slot
    if isinstance(pages, BlockIds):  # the batch then has only one row
        listed = to_device(slots[0], q.device)
        k = read_keys(q, k, pages, listed)
        v = unpack(read_slots(v, pages, listed), pages.packing.value_bits, value_dim, q.dtype)
    else:
        assert pages.copy is not None
        k, v = (q.new_zeros(len(q), k.shape[1], slots.shape[1], dim) for dim in (q.shape[3], value_dim))
        pages.copy(slots, k, v)
    batch = replace(work.batch, keys=replace(keys, slot=place))
    packed = work.derive(without_pages, lambda: Workload(work.layer, batch, work.heads))
    return Problem(packed, q, k, v, scoring)
