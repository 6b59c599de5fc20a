"""The mean key of each whole block of cached tokens, which `top` chooses by.

A block's number is its last token's ordinal, divided by the size. No two blocks of a row share one, so a call
that fails or is rolled back leaves nothing to undo.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.cache import Means
from attnspec.backends.interface import Candidates, statistics_dtype
from attnspec.backends.links.top import write_means
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Ints, Tokens
from attnspec.runtime.batch import to_numpy


def no_means(size: int, k: Tensor) -> Means:
    values = k.new_zeros((*k.shape[:2], 1, k.shape[3]), dtype=statistics_dtype(k.dtype))
    return Means(size, values, k.new_zeros(len(k), dtype=torch.int64))


def resized(means: Means, start: Ints | None, end: Ints) -> Means:
    """A copy for each row's blocks between those ordinals. With no `start`, it begins where it did."""
    size, old, device = means.size, to_numpy(means.first), means.values.device
    first = old if start is None else -(-start // size)
    width = max(int(((end - 1) // size + 1 - first).max()), 1)
    at = to_device(np.minimum((first - old)[:, None] + np.arange(width), means.values.shape[2] - 1), device)
    values = means.values.gather(
        2, at[:, None, :, None].expand(-1, means.values.shape[1], -1, means.values.shape[3])
    )
    return Means(size, values, to_device(first, device))


def extended(
    means: Means, new: Tokens, k: Tensor, end: Ints, read_last: Callable[[Ints, int], Tensor]
) -> tuple[Means, Candidates]:
    """With the blocks that these tokens end, and what those choose from.

    `read_last` takes a count for each row, and gives that many of its last cached keys in so many slots.
    """
    means = resized(means, None, end)
    size, first, device = means.size, to_numpy(means.first), k.device
    last = np.flatnonzero((new.position + 1) % size == 0)
    row, number = new.row[last], new.ordinal[last] // size - first[new.row[last]]
    cached = np.maximum(np.searchsorted(new.row, row) - (last + 1 - size), 0)  # of the block's keys
    slots = new.slot.take(last[:, None] + np.arange(1 - size, 1), mode="clip") if len(last) else last[:, None]

    def write(blocks: np.ndarray, keys: Tensor, places: Ints) -> None:
        rows, numbers, slots = (to_device(x, device) for x in (row[blocks], number[blocks], places))
        write_means(means.values, rows, numbers, keys, slots)

    write(cached == 0, k, slots[cached == 0])
    if (begun := cached > 0).any():
        keys = read_last(np.bincount(row[begun], cached[begun], len(k)).astype(np.int64), size)
        block, place = np.nonzero(begun[:, None] & (np.arange(size) >= cached[:, None]))
        rows, places, sources = (to_device(x, device) for x in (row[block], place, slots[block, place]))
        keys[rows, :, places] = k[rows, :, sources]
        write(begun, keys, np.tile(np.arange(size), (begun.sum(), 1)))
    ranges = np.zeros((2, len(k), k.shape[2]), np.int32)
    ranges[:, new.row, new.slot] = (
        -((new.position - new.ordinal) // size) - first[new.row],
        new.position // size,
    )
    return means, Candidates(means.values, *to_device(ranges, device))
