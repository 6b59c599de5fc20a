"""Turns the branches of a predicate (`branching.py`) into passes (`compiler/plan/passes.py`).

A branch's tokens are put in order, and its links are applied for each head. That gives **candidates**: a pass
whose pairs must still meet the branch's residue, which `residue.py` settles. A branch with bands gives each
query a **box** of keys, and its tokens take the order of a k-d tree, so that those of one tile lie together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.batch.links import table_head
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, Indices, Pass
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner import atoms
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.branching import Branch, Selection, splits
from attnspec.compiler.planner.diagram import TooComplex
from attnspec.compiler.planner.kd_order import kd_order
from attnspec.compiler.planner.residue import MaskLimit, Residue, resolve
from attnspec.compiler.planner.stencils import within_window
from attnspec.compiler.printer import expression_text

_MOST_WIDTH = 100  # of a condition in a pass's description


class BoxSide(NamedTuple):
    """One side of a box: a query sees a key only if `lo <= value < hi`. Nothing is negative."""

    value: Ints  # for each key
    lo: Indices | Ints  # for each query
    hi: Indices | Ints


def passes_of(predicate: ir.Condition, layer: Layer, index: KeyIndex, heads: tuple[int, ...]) -> list[Pass]:
    """Returns disjoint passes with just the pairs of a predicate in normal form, on these heads."""
    return passes_of_all([(predicate, heads)], layer, index)


def passes_of_all(
    predicates: Sequence[tuple[ir.Condition, tuple[int, ...]]], layer: Layer, index: KeyIndex
) -> list[Pass]:
    """Returns `passes_of` several predicates, each on its heads. Their bit masks share one limit."""
    limit = MaskLimit(len(predicates) * len(index.batch.queries))
    unfinished = [_begin(predicate, layer, index, heads, limit) for predicate, heads in predicates]
    limit.warn()
    return [part for finish in unfinished for part in finish()]


def _begin(
    predicate: ir.Condition, layer: Layer, index: KeyIndex, heads: tuple[int, ...], limit: MaskLimit
) -> Callable[[], list[Pass]]:
    """Returns a function that gives the passes. It is left only the bit masks to make, which is slow."""
    if index.batch.keys.forest is not None:
        levels, indices = index.levels
        unfinished = [_begin(predicate, layer, of_level, heads, limit) for of_level in indices]
        return lambda: levels.joined(finish() for finish in unfinished)
    if index.on_path != ir.TRUE:
        predicate = ir.all_of(index.on_path, predicate)
    for branches in splits(predicate, index):
        with suppress(TooComplex), limit.attempt():
            return resolve(_candidates(branches, layer, index, heads), limit)
    raise AssertionError("the last split is a single branch")


def _candidates(
    branches: Iterator[Branch], layer: Layer, index: KeyIndex, heads: tuple[int, ...]
) -> Iterator[Residue]:
    """Yields the candidates of each branch, for each group of heads that have the same links."""
    for branch in branches:
        nodes = (*branch.assumed, *ir.walk(branch.residue))
        linked = [node for node in nodes if isinstance(node, ir.AnyLinks)]
        groups: dict[tuple[int, ...], list[int]] = {}
        for head in heads:
            # `random` draws for each head, while several heads may read one head of a table.
            variants = tuple(
                head if isinstance(node, ir.Random) else table_head(node, index.batch, head)
                for node in linked
            )
            groups.setdefault(variants, []).append(head)
        boxed = _box_pass(branch.selection, _box(branch, index), index.batch) if branch.bands else None
        if branch.bands and boxed is None:
            continue
        order = _describe(branch)
        for group in groups.values():
            links = {node: atoms.link_intervals(node, layer, index, group[0]) for node in linked}
            for residue in _residues(branch, boxed, links, index):
                yield replace(
                    residue, candidates=replace(residue.candidates, heads=tuple(group), order=order)
                )


def _box(branch: Branch, index: KeyIndex) -> list[BoxSide]:
    """Returns the sides of a branch's box: the keys' own order first, and then its bands."""
    position = BoxSide(np.arange(len(index.batch.keys)), branch.intervals.lo[0], branch.intervals.hi[0])
    bands = (BoxSide(band.dimension.rank, *band.ranks.lo, *band.ranks.hi) for band in branch.bands)
    return [position, *bands]


def _residues(
    branch: Branch, boxed: Pass | None, links: Mapping[Any, Intervals], index: KeyIndex
) -> Iterator[Residue]:
    """Yields a branch's passes, each with what its pairs must still satisfy."""
    batch = index.batch
    assumed_links = {node: value for node, value in branch.assumed.items() if node in links}
    intervals = branch.intervals
    condition = branch.residue
    if boxed is None and branch.window is None:
        for node, value in assumed_links.items():
            intervals &= links[node] if value else links[node].complement(index.whole)
    else:  # no links hold here
        condition = ir.all_of(condition, *map(ir.Not, assumed_links))

    selection = branch.selection
    window = branch.window
    if window is not None and window.dilation > 1:  # the keys of one class lie together, and so fill tiles
        classes, window = window.undilated()
        selection = selection.equal(classes.query, classes.key, classes.count)
    if boxed is not None:
        parts: Iterable[Pass] = [boxed]
    elif not selection:
        parts = []
    else:
        queries, keys, seen = selection.arrange(intervals)
        parts = [Pass((), queries, keys, seen.lo, seen.hi)] if len(queries) else []
    if window is not None:
        parts = [inside for part in parts for inside in within_window(part, window, batch)]
    is_by_position = boxed is None and window is None
    for part in parts:
        yield Residue(part, condition, batch, links, is_by_position)


def _describe(branch: Branch) -> str:
    """Returns how the branch's tokens are picked and sorted, in words."""
    dimensions = ", ".join(band.dimension.name for band in branch.bands)
    conditions = (node if value else ir.Not(node) for node, value in branch.assumed.items())
    texts = (shorten(expression_text(node), _MOST_WIDTH, placeholder=" …") for node in conditions)
    order = f"bands of {dimensions}" if branch.bands else "position"
    return order + "".join(f"; given {text}" for text in texts)


def _box_pass(selection: Selection, box: Sequence[BoxSide], batch: Batch) -> Pass | None:
    """Returns the selection's pairs within the box, on no head yet. None if there are none.

    Where only one side of the box matters, the keys are sorted by it and the pass needs no bands.
    """
    selection = _trimmed(selection, box)
    if not selection:
        return None
    queries, keys = selection.queries, selection.keys
    sides = [
        _coarsened(BoxSide(side.value[keys.tokens], side.lo[queries.tokens], side.hi[queries.tokens]))
        for side in box
    ]
    sides = [side for side in sides if _cuts_a_class(side, selection)] or sides[:1]
    value, lo, hi = (np.stack(column) for column in zip(*sides, strict=True))

    # Distances are measured in keys, so that values need not be evenly spread.
    keys_below = [np.cumsum(np.bincount(side.value + 1, minlength=side.hi.max() + 1)) for side in sides]
    point, start, stop = (np.stack([*map(np.take, keys_below, ranks)]) for ranks in (value, lo, hi))
    width = stop - start
    # Two queries are close if their boxes have like centres and like widths.
    query_order = kd_order(
        np.concatenate([start + stop, width]),
        np.concatenate([width, width]),
        queries.classes,
        batch.queries.document[queries.tokens],
    )
    lo, hi = lo[:, query_order], hi[:, query_order]
    base = queries.classes[query_order] << 32
    if len(sides) == 1:
        places = (keys.classes << 32) + value[0]
        key_order = np.argsort(places, kind="stable")
        ends = np.searchsorted(places[key_order], base + np.stack([lo, hi]))
        mask = None
    else:  # a query's interval is its whole class, and the bands do the rest
        widths = np.broadcast_to(width.mean(axis=1, keepdims=True).astype(np.int64), point.shape)
        key_order = kd_order(point, widths, keys.classes, batch.keys.document[keys.tokens])
        ends = np.searchsorted(keys.classes[key_order] << 32, np.stack([base, base + 1])[:, None])
        mask = Bands(*(np.ascontiguousarray(array, np.int32) for array in (value[:, key_order], lo, hi)))
    seeing = ends[0, 0] < ends[1, 0]  # with bands that is every query: its class has keys
    first, last = np.ascontiguousarray(ends[:, :, seeing], np.int32)
    part = Pass((), queries.tokens[query_order[seeing]], keys.tokens[key_order], first, last, mask)
    return part if seeing.any() and part.holds_a_pair() else None


def _trimmed(selection: Selection, box: Sequence[BoxSide]) -> Selection:
    """Returns the selection without the tokens that a single side of the box leaves with no partner."""
    for value, lo, hi in box:
        size = int(max(value.max(), hi.max())) + 2
        before = np.cumsum(np.bincount(value[selection.keys.tokens] + 1, minlength=size))
        selection = selection.filter_queries(before[lo] < before[hi])
        opened, closed = (np.bincount(end[selection.queries.tokens], minlength=size) for end in (lo, hi))
        selection = selection.filter_keys((np.cumsum(opened - closed) > 0)[value])
    return selection.paired() if selection else selection


def _coarsened(side: BoxSide) -> BoxSide:
    """Returns a side with the same pairs, and one value for all the keys that no query tells apart."""
    size = int(max(side.value.max(), side.hi.max())) + 1
    is_end = np.zeros(size + 1, bool)
    is_end[side.lo] = is_end[side.hi] = True
    present = np.flatnonzero(np.bincount(side.value, minlength=size))
    # A key starts a new value if some query's end lies between it and the key before.
    starts_value = np.zeros(size + 1, np.int64)
    starts_value[present[np.diff(np.cumsum(is_end)[present], prepend=-1) != 0]] = 1
    so_far = np.cumsum(starts_value)
    below = so_far - starts_value
    return BoxSide(so_far[side.value] - 1, below[side.lo], below[side.hi])


def _cuts_a_class(side: BoxSide, selection: Selection) -> bool:
    """Returns whether this side hides from some query a key of its class."""
    queries, keys = selection.queries.classes, selection.keys.classes
    least = np.full(keys.max() + 1, side.value.max())
    most = np.zeros(keys.max() + 1, np.int64)
    np.minimum.at(least, keys, side.value)
    np.maximum.at(most, keys, side.value)
    return bool(((side.lo > least[queries]) | (side.hi <= most[queries])).any())
