"""A mask of any size as a raster: the share of each cell's pairs that the layer sees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.sequence import TokenSequence, group_indices, positive, raise_faults
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass
from attnspec.compiler.planner import build_plan

MAX_CELLS = 2048  # on a side
_SAMPLED = 4096  # queries, and keys, that stand for a mask whose bits would be slow to make
_PROBED_PAIRS = 2**22


@dataclass(frozen=True, eq=False)
class Raster:
    """A cell spans from one of `query_edges`, and one of `key_edges`, up to the next."""

    query_edges: Ints
    key_edges: Ints
    density: NDArray[np.float64]
    main_pass: Ints  # the pass with the most pairs in each cell
    passes: tuple[str, ...]  # how each picks and orders its tokens
    exact: bool  # False: counted on a sample of each cell's queries and keys

    @property
    def share(self) -> float:
        """Of all the pairs in view."""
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
    """One head's mask in at most `cells` cells a side, zoomed in on `queries` and `keys`."""
    if positive("the size", cells) > MAX_CELLS:
        raise ValueError(f"the size is {cells:,} cells; the limit is {MAX_CELLS:,}")
    batch = sequence.head_batch(layer, head)
    raise_faults(layer, batch, [head])
    query_edges = _edges("queries", queries, sequence.queries, cells, sequence.aspect)
    key_edges = _edges("keys", keys, sequence.n, cells, 1 / sequence.aspect)
    sides = query_edges, key_edges
    slots = [np.arange(edges[0], edges[-1]) for edges in sides]
    batch = _within(batch, *slots)
    exact = not _needs_many_bits(layer, batch, head)
    if not exact:
        rng = np.random.default_rng(0)  # evenly spaced tokens would all miss a stride, or all hit it
        slots = [_sample(edges, rng) for edges in sides]
        batch = _within(batch, *slots)
    row = np.searchsorted(query_edges, batch.queries.slot, "right") - 1
    column = np.searchsorted(key_edges, batch.keys.slot, "right") - 1
    # By slots, since the batch leaves out a query that has no keys.
    area = np.outer(*(np.diff(np.searchsorted(*side)) for side in zip(slots, sides, strict=True)))
    total, most, main_pass = np.zeros((3, *area.shape), np.int64)
    plan = build_plan(layer, batch, [head])
    for number, each in enumerate(plan.passes):
        counts = np.zeros_like(total)
        for part in each.without_bands():
            counts += _count(part, row.astype(np.int16), column[part.keys], area.shape)
        main_pass[counts > most] = number
        total, most = total + counts, np.maximum(most, counts)
    return Raster(
        query_edges, key_edges, total / area, main_pass, tuple(each.order for each in plan.passes), exact
    )


def _within(batch: Batch, queries: Ints, keys: Ints) -> Batch:
    return replace(batch, queries=batch.queries[np.isin(batch.queries.slot, queries)], keys=batch.keys[keys])


def _edges(name: str, view: range | None, n: int, cells: int, stretch: float) -> Ints:
    """`stretch` is this side's length over the other's."""
    view = range(n) if view is None else view
    if not 0 <= view.start < view.stop <= n:
        raise ValueError(f"{name} are {view.start}:{view.stop}; expected some of the tokens 0:{n}")
    cells = len(view) if len(view) <= cells else ceil(cells * min(stretch, 1))
    return view.start + np.arange(cells + 1) * len(view) // cells


def _needs_many_bits(layer: Layer, batch: Batch, head: int) -> bool:
    """Judged by the plan of a few queries."""
    queries, keys = len(batch.queries), len(batch.keys)
    if queries * keys <= _SAMPLED**2:
        return False
    few = np.random.default_rng(0).choice(
        queries, min(max(_PROBED_PAIRS // keys, 4), queries, 64), replace=False
    )
    plan = build_plan(layer, replace(batch, queries=batch.queries[np.sort(few)]), [head])
    bits = sum(each.masked_pairs for each in plan.passes)
    return bits * queries > _SAMPLED**2 * len(few)


def _sample(edges: Ints, rng: np.random.Generator) -> Ints:
    """Equally many tokens from each cell."""
    sizes = np.diff(edges)
    each = _SAMPLED // len(sizes)
    picks = (np.sort(rng.choice(size, min(each, size), replace=False)) for size in sizes)
    return np.concatenate([start + pick for start, pick in zip(edges[:-1], picks, strict=True)])


def _count(each: Pass, row: NDArray[np.int16], column: Ints, shape: tuple[int, ...]) -> Ints:
    """A pass's pairs in each cell. `column` is for each place in its key order.

    That order falls into segments that lie in one column. An interval holds the segments from that of its
    start up to that of its end, less what comes before its start, plus what comes before its end.
    """
    opens = np.diff(column, prepend=-1, append=-1) != 0
    starts, segment = np.flatnonzero(opens), np.cumsum(opens) - 1
    sizes, columns = np.diff(starts, append=len(column)), np.append(column, 0)[starts]
    counts = np.zeros(shape)
    for at, places in group_indices(row[each.queries]):
        for _, lo, hi in each.exact_intervals(places):
            first, last = segment[lo], segment[hi]
            low, high = first.min(), last.max() + 1
            opened, closed = (np.bincount(ends - low, minlength=high - low) for ends in (first, last))
            counts[at] += np.bincount(
                columns[low:high], np.cumsum(opened - closed) * sizes[low:high], shape[1]
            )
            counts[at] += np.bincount(columns[last], hi - starts[last], shape[1])
            counts[at] -= np.bincount(columns[first], lo - starts[first], shape[1])
    return counts.astype(np.int64)
