"""Packs bands into 32-bit words, so that a kernel tests several dimensions with two additions.

With **bands**, each key is a point in a few dimensions, such as an image's row and column, and each query
sees a box: `lo <= value < hi` in every dimension. `schedule.py` packs them, and `edges.py` tests them.

A dimension of `b` bits takes `b + 1`: the top one is its **guard**. A key's field holds its value, and a
query's two hold `2**b - lo` and `2**b - hi`. So a sum sets the guard just where the value has reached that
end, and carries no further. A field with all `b` bits set is outside every box, and a box of zeros is empty.

For example, with 3 bits the guard is 8, and the box from 2 to 5 is stored as 6 and 3. The value 4 is inside:
4 + 6 sets the guard, and 4 + 3 does not.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Ints
from attnspec.compiler.plan import Bands


class Packed(NamedTuple):
    """Bands as words."""

    points: Ints  # (keys, words)
    boxes: Ints  # (queries, 2 × words): `lo` and `hi` of each word
    guards: Ints  # (words,): the guard bits of each


def pack(bands: Bands) -> Packed:
    """Packs the dimensions into few words: the widest first, each into the first word that has room."""
    ends = bands.value.max(axis=1) + 1
    used: list[int] = []  # bits of each word
    dimensions = len(ends)
    points = np.zeros((dimensions, bands.value.shape[1]), np.int64)
    boxes = np.zeros((dimensions, 2, bands.lo.shape[1]), np.int64)
    guards = np.zeros(dimensions, np.int64)
    for dimension in np.argsort(-ends):
        bits = int(ends[dimension]).bit_length()
        word = next((word for word, taken in enumerate(used) if taken + bits < 32), len(used))
        if word == len(used):
            used.append(0)
        box = np.minimum([bands.lo[dimension], bands.hi[dimension]], ends[dimension], dtype=np.int64)
        points[word] |= bands.value[dimension].astype(np.int64) << used[word]
        boxes[word] |= (2**bits - box) << used[word]
        guards[word] |= 2**bits << used[word]
        used[word] += bits + 1
    words = len(used)
    return Packed(points[:words].T, boxes[:words].reshape(2 * words, -1).T, guards[:words])
