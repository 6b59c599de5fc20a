"""Keys and values in pages, so that growing never writes what is there."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Pages
from attnspec.compiler.batch import Ints
from attnspec.runtime.cache.slots import Writes

PAGE_SIZE = 64


def resized(pages: Pages, capacity: int, k: Tensor, v: Tensor) -> Pages:
    """The same pages, less or plus some at the end."""
    count = capacity // PAGE_SIZE
    if count == len(pages.keys):
        return pages
    with torch.inference_mode(False):  # such tensors could not be written to outside it
        keys, values = (
            old[:count]
            + tuple(x.new_empty((*x.shape[:2], PAGE_SIZE, x.shape[3])) for _ in range(count - len(old)))
            for old, x in ((pages.keys, k), (pages.values, v))
        )
    return Pages(PAGE_SIZE, keys, values)


def reordered(pages: Pages, indices: Ints) -> Pages:
    with torch.inference_mode(False):
        rows = torch.from_numpy(indices).to(pages.keys[0].device)
        keys, values = (
            tuple(page.index_select(0, rows) for page in side) for side in (pages.keys, pages.values)
        )
    return Pages(PAGE_SIZE, keys, values)


def read_keys(pages: Pages, slots: Ints) -> tuple[Tensor, Ints]:
    """The pages that hold these slots, end to end, and the slots' places in them."""
    numbers, place = np.unique(slots // PAGE_SIZE, return_inverse=True)
    return torch.cat([pages.keys[number] for number in numbers], 2), place * PAGE_SIZE + slots % PAGE_SIZE


def write_token(pages: Pages, slot: int, k: Tensor, v: Tensor) -> None:
    """One token, to the same slot in every row."""
    page, offset = divmod(slot, PAGE_SIZE)
    pages.keys[page].narrow(2, offset, 1).copy_(k)
    pages.values[page].narrow(2, offset, 1).copy_(v)


def write(pages: Pages, writes: Writes, k: Tensor, v: Tensor) -> None:
    order = np.argsort(writes.slot, kind="stable")
    numbers, counts = np.unique(writes.slot // PAGE_SIZE, return_counts=True)
    columns = (writes.source if writes.row is None else writes.row, writes.source, writes.slot % PAGE_SIZE)
    table = torch.from_numpy(np.stack(columns)[:, order]).to(k.device)
    for number, (row, source, offset) in zip(numbers, table.split(counts.tolist(), dim=1), strict=False):
        rows = slice(None) if writes.row is None else row
        pages.keys[number][rows, :, offset] = k[rows, :, source]
        pages.values[number][rows, :, offset] = v[rows, :, source]
