"""Cutting a pass with a bit mask into passes that leave out its empty tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnspec.compiler.batch import Ints
from attnspec.compiler.plan import BitMask, Pass
from attnspec.compiler.plan.intervals import index_chunks, spread_ranges

_TILE = 64  # queries, and keys
_MAX_STRETCHES = 32  # of tiles in a row; each takes a pass
_WORTHWHILE = 0.75  # of the pairs, that may be left
_BYTES_AT_ONCE = 2**20


def without_empty_tiles(whole: Pass) -> Iterator[Pass]:
    """Pass `s` has the `s`-th stretch of each row of tiles."""
    mask, count = whole.mask, len(whole.queries)
    assert isinstance(mask, BitMask)
    stretches = [_stretches(whole, mask, slice(first, first + _TILE)) for first in range(0, count, _TILE)]
    ends = np.zeros((max(map(len, stretches)), 2, len(stretches)), np.int64)
    for row, each in enumerate(stretches):
        ends[: len(each), :, row] = each
    lo, hi = np.clip(ends.repeat(_TILE, axis=2)[..., :count], whole.lo[0], whole.hi[0]).swapaxes(0, 1)
    if (hi - lo).sum() > _WORTHWHILE * whole.masked_pairs:
        yield whole
        return
    for all_lo, all_hi in zip(lo, hi, strict=True):
        query = np.flatnonzero(all_lo < all_hi)
        first, last = all_lo[query] >> 3, (all_hi[query] + 7) >> 3
        start = mask.offset[query] >> 3
        bits = [
            mask.bits[spread_ranges(start[some] + first[some], start[some] + last[some])[1]]
            for some in index_chunks(last - first, _BYTES_AT_ONCE)
        ]
        own_lo, own_hi = (each[None, query].astype(np.int32) for each in (all_lo, all_hi))
        own_mask = BitMask(8 * (np.cumsum(last - first) - last), np.concatenate(bits))
        yield replace(whole, queries=whole.queries[query], lo=own_lo, hi=own_hi, mask=own_mask)


def _stretches(whole: Pass, mask: BitMask, queries: slice) -> Ints:
    """(stretches, 2): where those queries' runs of tiles start and end, with the smallest gaps closed."""
    first, last = whole.lo[0, queries] >> 3, (whole.hi[0, queries].astype(np.int64) + 7) >> 3
    query, byte = spread_ranges(first, last)
    tiles = byte[mask.bits[(mask.offset[queries] >> 3)[query] + byte] != 0] * 8 // _TILE
    if not len(tiles):
        return np.zeros((0, 2), np.int64)
    tiles = np.flatnonzero(np.bincount(tiles - tiles.min())) + tiles.min()
    gaps = np.diff(tiles) - 1
    widest = np.argsort(-gaps, kind="stable")[: _MAX_STRETCHES - 1]
    cuts = np.sort(widest[gaps[widest] > 0])
    return np.stack([tiles[np.append(0, cuts + 1)], tiles[np.append(cuts, -1)] + 1], axis=1) * _TILE
