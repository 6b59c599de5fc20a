"""A plan in the memory layout of native/problem.h."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnspec.compiler.plan import BitMask, Indices, Pass, Plan

_FAN_OUT = 16  # native/schedule.cpp


class NativePlan:
    """`address` points at a `Plan` struct, which is valid while this object lives."""

    def __init__(self, plan: Plan) -> None:
        self._arrays: list[Any] = []
        self.nbytes = 0
        queries, keys = plan.batch.queries, plan.batch.keys
        self.key_slots = int(keys.slot.max(initial=-1)) + 1
        passes = [self._pass(each) for each in plan.passes]
        columns = queries.row, queries.slot, queries.ordinal, queries.document
        tokens = map(self._hold, (*columns, keys.slot, keys.position))
        self.address = self._hold([plan.batch.rows == 1, *tokens, len(passes), self._hold(passes)])

    def _pass(self, each: Pass) -> list[int]:
        lo, hi, bits, bands = each.lo, each.hi, [0, 0], [0] * 5
        if isinstance(each.mask, BitMask):
            bits = [self._hold(each.mask.offset), self._hold(each.mask.bits, np.uint8)]
        elif each.mask:
            lo, hi = np.vstack([lo, each.mask.lo]), np.vstack([hi, each.mask.hi])
            values = np.vstack([np.arange(len(each.keys), dtype=np.int32), each.mask.value])
            tree = list(_bounding_boxes(values))
            self.nbytes += sum(x.nbytes for x in (lo, hi, values, *tree))
            levels = [self._hold(level, np.int32) for level in tree]
            bands = [*values.shape, len(levels), self._hold(values, np.int32), self._hold(levels)]
        arrays = (self._hold(x, np.int32) for x in (each.heads, each.queries, each.keys, lo, hi))
        return [len(each.heads), len(each.queries), len(each.lo), *arrays, *bits, *bands]

    def _hold(self, values: Any, dtype: Any = np.int64) -> int:
        array = np.ascontiguousarray(values, dtype)
        self._arrays.append(array)
        self.nbytes += 0 if array is values else array.nbytes  # the plan counts its own arrays
        return array.ctypes.data


def _bounding_boxes(values: Indices) -> Iterator[Indices]:
    """The levels of a tree over the keys, leaves first: (nodes, dimensions, least and most)."""
    least = most = values.T
    while True:
        starts = np.arange(0, len(least), _FAN_OUT)
        least, most = np.minimum.reduceat(least, starts), np.maximum.reduceat(most, starts)
        yield np.stack([least, most], axis=2)
        if len(starts) <= _FAN_OUT:
            return
