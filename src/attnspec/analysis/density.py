"""A layer's mask at any length as a small raster, for the pictures in `drawing/`.

The queries and the keys in view are each cut into equal runs. A **cell** is one run of queries by one run of
keys, and its density is the share of its pairs that the layer sees. Pairs are counted from the layer's plan,
as the tiles of a block mask are, so a million tokens are no obstacle. The exception is a condition with no
structure, which the planner can only test pair by pair into a bit mask: that is counted on a sample.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.sequence import TokenSequence, positive, raise_faults
from attnspec.backends.block_mask.counting import count_pairs
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.layout import Layer
from attnspec.compiler.planner import build_plan

MAX_CELLS = 2048  # on a side
_SAMPLED = 4096  # queries, and keys, that stand for a mask whose bits would be slow to make
_PROBED_PAIRS = 2**22  # that are planned to find out whether it is such a mask


@dataclass(frozen=True, eq=False)
class Raster:
    """One head's mask in cells. A cell spans from one of `query_edges` and of `key_edges` to the next."""

    query_edges: Ints  # (rows + 1,)
    key_edges: Ints  # (columns + 1,)
    density: NDArray[np.float64]  # (rows, columns)
    main_pass: Ints  # (rows, columns): which of the plan's passes has the most pairs in each cell
    passes: tuple[str, ...]  # how each pass picks and orders its tokens, in words
    exact: bool  # False: counted on a sample of each cell's queries and keys

    @property
    def share(self) -> float:
        """The share of all the pairs in view that the layer sees."""
        area = np.outer(np.diff(self.query_edges), np.diff(self.key_edges))
        return float((self.density * area).sum() / area.sum())


def raster(
    layer: Layer,
    sequence: TokenSequence,
    cells: int,
    head: int = 0,
    queries: range | None = None,
    keys: range | None = None,
) -> Raster:
    """Returns one head's mask in at most `cells` cells a side, zoomed in on any `queries` and `keys`.

    >>> from attnspec import parse
    >>> raster(parse("local(2)")[0], TokenSequence(4), cells=2).density.tolist()
    [[0.75, 0.0], [0.25, 0.75]]
    """
    if positive("the size", cells) > MAX_CELLS:
        raise ValueError(f"the size is {cells:,} cells; the limit is {MAX_CELLS:,}")
    batch = sequence.head_batch(layer, head)
    raise_faults(layer, batch, [head])  # also those outside the view
    query_edges = _edges("queries", queries, sequence.queries, cells, sequence.aspect)
    key_edges = _edges("keys", keys, sequence.n, cells, 1 / sequence.aspect)
    query_slots = np.arange(query_edges[0], query_edges[-1])
    key_slots = np.arange(key_edges[0], key_edges[-1])
    if queries or keys:  # the whole view needs no copy of the tokens
        batch = _within(batch, query_slots, key_slots)
    exact = not _needs_many_bits(layer, batch, head)
    if not exact:
        rng = np.random.default_rng(0)  # evenly spaced tokens would all miss a stride, or all hit it
        query_slots = _sample(query_edges, rng)
        key_slots = _sample(key_edges, rng)
        batch = _within(batch, query_slots, key_slots)

    # The area comes from the slots, since the batch leaves out a query whose document has no keys.
    heights = np.diff(np.searchsorted(query_slots, query_edges))
    widths = np.diff(np.searchsorted(key_slots, key_edges))
    area = np.outer(heights, widths)
    row_of_query = np.searchsorted(query_edges, batch.queries.slot, "right") - 1
    column_of_key = np.repeat(np.arange(len(widths)), widths)
    total, most, main_pass = np.zeros((3, area.size), np.int64)
    passes = build_plan(layer, batch, [head]).passes
    for number, one_pass in enumerate(passes):
        cell, pairs = count_pairs(one_pass, row_of_query, column_of_key, len(widths))
        main_pass[cell[pairs > most[cell]]] = number
        most[cell] = np.maximum(most[cell], pairs)
        total[cell] += pairs
    density = total.reshape(area.shape) / area
    orders = tuple(one_pass.order for one_pass in passes)
    return Raster(query_edges, key_edges, density, main_pass.reshape(area.shape), orders, exact)


def _within(batch: Batch, query_slots: Ints, key_slots: Ints) -> Batch:
    """Returns the batch with only the queries and keys in those slots."""
    queries = batch.queries[np.isin(batch.queries.slot, query_slots)]
    return replace(batch, queries=queries, keys=batch.keys[key_slots])


def _edges(name: str, view: range | None, n: int, cells: int, stretch: float) -> Ints:
    """Returns the edges of the cells along one side. `stretch` is this side's length over the other's."""
    if view is None:
        view = range(n)
    if not 0 <= view.start < view.stop <= n:
        raise ValueError(f"{name} are {view.start}:{view.stop}; expected some of the tokens 0:{n}")
    cells = len(view) if len(view) <= cells else ceil(cells * min(stretch, 1))
    return view.start + np.arange(cells + 1) * len(view) // cells


def _needs_many_bits(layer: Layer, batch: Batch, head: int) -> bool:
    """Returns whether the plan's bit masks would be larger than the sample's, judging by a few queries."""
    queries = len(batch.queries)
    keys = len(batch.keys)
    if queries * keys <= _SAMPLED**2:
        return False
    count = min(max(_PROBED_PAIRS // keys, 4), queries, 64)
    probes = np.random.default_rng(0).choice(queries, count, replace=False)
    plan = build_plan(layer, replace(batch, queries=batch.queries[np.sort(probes)]), [head])
    bits = sum(one_pass.masked_pairs for one_pass in plan.passes)
    return bits * queries > _SAMPLED**2 * count


def _sample(edges: Ints, rng: np.random.Generator) -> Ints:
    """Returns about `_SAMPLED` slots, ascending, with equally many from each cell."""
    sizes = np.diff(edges)
    per_cell = _SAMPLED // len(sizes)
    picks = (np.sort(rng.choice(size, min(per_cell, size), replace=False)) for size in sizes)
    return np.concatenate([start + pick for start, pick in zip(edges[:-1], picks, strict=True)])
