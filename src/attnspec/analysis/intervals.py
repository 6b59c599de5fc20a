"""A pass as flat lists of intervals, whether or not it has a bit mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec.compiler.batch import Ints
from attnspec.compiler.plan import Pass, tiling

_BYTES_AT_ONCE = 2**18


class Intervals(NamedTuple):
    """Token `query` sees the places `lo <= c < hi` of the pass's key order. None is empty."""

    query: Ints
    lo: Ints
    hi: Ints


def intervals(each: Pass, places: Ints) -> Iterator[Intervals]:
    """Those of the queries at `places` in the pass's order, in batches of bounded size."""
    if each.mask is None:
        lo, hi = (ends[:, places].astype(np.int64) for ends in (each.lo, each.hi))
        used = lo < hi
        if used.any():
            yield Intervals(
                np.broadcast_to(each.queries[places].astype(np.int64), lo.shape)[used], lo[used], hi[used]
            )
        return
    first, last = (each.lo[0, places] >> 3).astype(np.int64), (each.hi[0, places].astype(np.int64) + 7) >> 3
    cuts = np.flatnonzero(np.diff(np.cumsum(last - first) // _BYTES_AT_ONCE)) + 1
    for part in np.split(np.arange(len(places)), cuts):
        owner, byte = spread(first[part], last[part])
        place = places[part][owner]
        bits = np.unpackbits(each.mask.bits[(each.mask.offset[place] >> 3) + byte], bitorder="little")
        if len(seen := np.flatnonzero(bits)):
            key = 8 * byte[seen >> 3] + (seen & 7)
            yield Intervals(each.queries[place[seen >> 3]].astype(np.int64), key, key + 1)


def spread(lo: Ints, hi: Ints) -> tuple[Ints, Ints]:
    """Every number of every `range(lo, hi)`: the index of its range, and the number."""
    owner, step = tiling.spread(hi - lo)
    return owner, lo[owner] + step


def groups(labels: NDArray[np.integer]) -> Iterator[tuple[int, Ints]]:
    """Each distinct label, ascending, and where it occurs."""
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else ():
        yield int(labels[members[0]]), members
