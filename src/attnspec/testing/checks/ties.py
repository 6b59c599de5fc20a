"""Queries whose choice of blocks no rounding can change, so that there is one right answer to `top`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import statistics_dtype
from attnspec.compiler.batch import Batch, Bools, Ints
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.liveness import heads_by_sizes

_DRAWS = 12
_SUMMED_ULPS = 8  # of the terms of a mean and of a product, in any order


class _Choice(NamedTuple):
    """One `top` on one head of one document."""

    links: int
    means: Any  # (blocks, dim)
    sizes: Any  # the means of the keys' absolute values
    available: Ints  # for each query

    def is_close(self, q: Any, at: Ints, summed: float, stored: float) -> Bools:
        """Whether rounding may swap a chosen block with another. `at` numbers these queries."""
        products = q @ self.means.T
        error = _SUMMED_ULPS * summed * (np.abs(q) @ self.sizes.T)
        error += stored * (np.abs(products) + 2 * np.sqrt(q**2 @ self.means.T**2))
        products[np.arange(len(self.means)) >= self.available[at, None]] = -np.inf
        order = np.argsort(-products, axis=1)
        low, high = (np.take_along_axis(products + x, order, 1) for x in (-error, error))
        is_clear = low[:, : self.links].min(axis=1) > high[:, self.links :].max(axis=1)
        return ~is_clear & (self.available[at] > self.links)


def clear_near_ties(
    layer: Layer, batch: Batch, q: Tensor, k: Tensor, draw: Callable[[int], Tensor], is_backend: bool
) -> None:
    """Draw those of the batch's queries again, in place, until means and products may round to q's dtype.

    Where blocks lie too densely for that, a backend is held to the dtype of its sums, in which it must
    choose. A query that is still unclear becomes zero: all its products are then equal, however they round.
    """
    stored, summed = (torch.finfo(dtype).eps for dtype in (q.dtype, statistics_dtype(q.dtype)))
    for document in np.unique(batch.queries.document):
        queries, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
        for row in range(len(q)) if batch.rows == 1 else [int(queries.row[0])]:
            for head in range(q.shape[1]):
                own_keys = k[row, head // (q.shape[1] // k.shape[1]), keys.slot].double().numpy()
                choices = _choices(layer, head, q.shape[1], own_keys, queries.position)
                own, close = q[row, head], np.arange(len(queries))
                for attempt in range(_DRAWS + 1):
                    ulp = summed if attempt >= _DRAWS - 2 and is_backend else stored
                    values = own[queries.slot[close]].double().numpy()
                    is_close = [each.is_close(values, close, summed, ulp) for each in choices]
                    if not len(close := close[np.flatnonzero(np.any(is_close, axis=0))]):
                        break
                    own[queries.slot[close]] = draw(len(close)) if attempt < _DRAWS else 0


def _choices(layer: Layer, head: int, heads: int, keys: Any, positions: Ints) -> list[_Choice]:
    found = []
    for node in layer.tops:
        count, block = next(sizes for sizes, own in heads_by_sizes(node, heads).items() if head in own)
        starts = np.arange(0, len(keys), block)
        if 0 < count < len(starts):
            lengths = np.diff(starts, append=len(keys))[:, None]
            means, sizes = (np.add.reduceat(x, starts) / lengths for x in (keys, np.abs(keys)))
            available = positions // block if layer.causal else np.full(len(positions), len(starts))
            found.append(_Choice(count, means, sizes, available))
    return found
