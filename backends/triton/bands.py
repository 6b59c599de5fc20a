"""Bands packed into words, so that two additions test several dimensions.

A dimension of `b` bits takes `b + 1`: the top one is its guard. A key's field holds its value, and a query's
two hold `2**b - lo` and `2**b - hi`. So a sum sets the guard just where the value has reached that end, and
carries no further. A field with all `b` bits set is outside every box, and a box of zeros is empty.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Ints
from attnspec.compiler.plan import Bands


class Packed(NamedTuple):
    points: Ints  # (keys, words)
    boxes: Ints  # (queries, 2 × words): `lo` and `hi` of each word
    guards: Ints


def pack(bands: Bands) -> Packed:
    ends = bands.value.max(axis=1) + 1
    used: list[int] = []  # bits of each word
    dimensions = len(ends)
    points = np.zeros((dimensions, bands.value.shape[1]), np.int64)
    boxes = np.zeros((dimensions, 2, bands.lo.shape[1]), np.int64)
    guards = np.zeros(dimensions, np.int64)
    for dimension in np.argsort(-ends):
        bits = int(ends[dimension]).bit_length()
        word = next((word for word, taken in enumerate(used) if taken + bits < 32), len(used))
        used += [0] * (word == len(used))
        box = np.minimum([bands.lo[dimension], bands.hi[dimension]], ends[dimension], dtype=np.int64)
        points[word] |= bands.value[dimension].astype(np.int64) << used[word]
        boxes[word] |= (2**bits - box) << used[word]
        guards[word] |= 2**bits << used[word]
        used[word] += bits + 1
    words = len(used)
    return Packed(points[:words].T, boxes[:words].reshape(2 * words, -1).T, guards[:words])
