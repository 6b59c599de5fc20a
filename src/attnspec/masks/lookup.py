"""A pass as tables by slot, to ask of any pair of one sequence whether it is seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch
from attnspec.compiler.plan import Pass


class Lookup(NamedTuple):
    """One pass for each head. The tables are (heads, slots), in numpy or in torch."""

    place: Any  # a key's place in the pass's order, or -1
    intervals: tuple[tuple[Any, Any], ...]  # a query's `lo` and `hi`
    offset: Any  # where a query's bits lie; None where no head has a bit mask
    bits: Any  # flat


def build_lookup(passes: Sequence[Pass | None], batch: Batch, slots: int) -> Lookup:
    """`passes` has an entry for each head. All have a bit mask, or none has."""
    present = [(head, each) for head, each in enumerate(passes) if each is not None]
    shape = len(passes), slots
    place, offset = np.full(shape, -1, np.int32), np.zeros(shape, np.int64)
    lo, hi = np.zeros((2, max(len(each.lo) for _, each in present), *shape), np.int32)
    bits: list[Any] = []
    first_bit: dict[Pass, int] = {}
    for head, each in present:
        queries = batch.queries.slot[each.queries]
        place[head, batch.keys.slot[each.keys]] = np.arange(len(each.keys))
        lo[: len(each.lo), head, queries], hi[: len(each.lo), head, queries] = each.lo, each.hi
        if each.mask is not None:
            if each not in first_bit:
                first_bit[each] = 8 * sum(map(len, bits))
                bits.append(each.mask.bits)
            offset[head, queries] = first_bit[each] + each.mask.offset
    intervals = tuple(zip(lo, hi, strict=True))
    return Lookup(place, intervals, *((offset, np.concatenate(bits)) if bits else (None, None)))


def sees(lookups: Sequence[Lookup], head: Any, query: Any, key: Any) -> Any:
    """For indices that broadcast. Written so that it is also a `mask_mod` that torch can compile."""
    seen = (query < 0) & (key < 0)
    for place, intervals, offset, bits in lookups:
        at = place[head, key]
        for lo, hi in intervals:
            inside = (lo[head, query] <= at) & (at < hi[head, query])
            if bits is not None:
                bit = (offset[head, query] + at) * inside
                inside = inside & ((bits[bit >> 3] >> (bit & 7)) & 1 == 1)
            seen = seen | inside
    return seen
