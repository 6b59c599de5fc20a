"""A pass as tables by slot, to ask of any pair of one sequence whether it is seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch
from attnspec.compiler.plan import Bands, BitMask, Pass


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
