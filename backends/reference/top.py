"""The blocks that `top(k, block)` chooses, in numpy and float64, as the standard for every backend's
choice.

A query takes the `k` blocks of keys whose mean has the largest product with it. In a causal layer those
are the whole blocks before its own. A tie goes to the earlier block.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.backends.reference.mask import Block
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.layout import Layer

Floats = NDArray[np.float64]


def top_table(node: ir.Top, layer: Layer, batch: Batch, q: Floats, k: Floats) -> Ints:
    """Returns the chosen blocks, (batch, heads, queries, links), padded with -1. The batch must hold all
    keys.
    """
    chosen = {
        place: best(products, count) for place, count, products in block_products(node, layer, batch, q, k)
    }
    table = np.full((*q.shape[:3], max(map(len, chosen.values()), default=0)), -1)
    for place, blocks in chosen.items():
        table[place][: len(blocks)] = blocks
    return table


def block_products(
    node: ir.Top, layer: Layer, batch: Batch, q: Floats, k: Floats
) -> Iterator[tuple[tuple[int, int, int], int, Floats]]:
    """For each (row, head, slot) of q: how many blocks it takes, and its product with each that it may."""
    for document in np.unique(batch.queries.document):
        queries, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
        for head in range(q.shape[1]):
            constants = Block(layer, batch, queries, keys, head, 0)
            count, size = (constants.value(x, np.False_).item() for x in (node.count, node.block))
            for row in range(len(q)) if batch.rows == 1 else [int(queries.row[0])]:
                rows = k[row, head // (q.shape[1] // k.shape[1]), keys.slot]
                starts = range(0, len(rows), max(size, 1))
                means = np.array([rows[start : start + starts.step].mean(axis=0) for start in starts])
                for slot, position in zip(queries.slot.tolist(), queries.position.tolist(), strict=True):
                    candidates = means[: position // starts.step] if layer.causal else means
                    yield (row, head, slot), count, products_with(q[row, head, slot], candidates)


def products_with(query: Floats, means: Any) -> Floats:
    """Returns the query's product with each mean. NaN counts as the largest.

    It uses no matrix product, which may round equal rows differently.
    """
    with np.errstate(all="ignore"):
        products = (means * query).sum(axis=1)
    return np.where(np.isnan(products), np.inf, products)


def best(products: Floats, count: int) -> Ints:
    """Returns the indices of the `count` largest products."""
    return np.argsort(-products, kind="stable")[: max(count, 0)]
