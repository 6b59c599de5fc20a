"""Orders tokens that lie in several dimensions, so that those of one tile are close together."""

from __future__ import annotations

import numpy as np

from attnspec.compiler.batch import Ints

# The order suits tiles of these sizes, and of the powers of two between.
_SMALLEST_TILE = 16
_LARGEST_TILE = 128


def kd_order(points: Ints, widths: Ints, classes: Ints, document: Ints) -> Ints:
    """Returns the tokens in the order of a k-d tree, class by class. Classes rise with documents.

    `points` is (dimensions, tokens), each below 2**32. A group of tokens is cut across the dimension in
    which it spreads most, measured in the `widths` of the windows there: that spread is what a tile wastes.
    """
    order = np.argsort(classes, kind="stable")
    everyone = np.arange(len(order))
    opens = np.diff(classes[order], prepend=-1) != 0  # where a group starts
    offset = everyone - np.searchsorted(document, document)
    cuts = np.flatnonzero(offset % _SMALLEST_TILE == 0)  # where a group may yet be cut
    tile = np.gcd(offset, _LARGEST_TILE)  # the largest tile that starts at each place
    while True:  # each round sorts every group along one dimension, and cuts it in two
        starts = np.flatnonzero(opens)
        group = np.cumsum(opens) - 1
        placed = points.take(order, axis=1)
        spread = np.maximum.reduceat(placed, starts, axis=1) - np.minimum.reduceat(placed, starts, axis=1)
        cuts = cuts[~opens[cuts] & (spread.max(axis=0) > 0)[group[cuts]]]
        if not len(cuts):
            return order
        width = np.add.reduceat(widths.take(order, axis=1), starts, axis=1)
        value = placed[np.argmax(spread / np.maximum(width, 1), axis=0)[group], everyone]
        rising = np.argsort((group << 32) + value, kind="stable")
        order, value = order[rising], value[rising]

        # Tiles come first. Then a cut between two values, at a round count, leaves boxes with even sides.
        before = cuts - starts[group[cuts]]
        off_center = np.abs(before / np.diff(starts, append=len(order))[group[cuts]] - 0.5)
        clean = (value[cuts] != value[cuts - 1]) & (off_center < 0.4)
        ranked = cuts[np.lexsort((-off_center, clean * (before & -before), tile[cuts], group[cuts]))]
        opens[ranked[np.diff(group[ranked], append=-1) != 0]] = True
