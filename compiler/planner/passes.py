"""Turns the branches of a predicate (`branching.py`) into passes (`compiler/plan/passes.py`).

A branch's tokens are put in order, and its links are applied for each head. That gives **candidates**: a pass
whose pairs must still meet the branch's residue, which `residue.py` settles. A branch with bands gives each
query a **box** of keys, and its tokens take the order of a k-d tree, so that those of one tile lie together.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.batch.links import table_head
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, Indices, Pass
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.plan.passes import aligned_blocks
from attnspec.compiler.planner import atoms
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.branching import MAX_PARTS, Branch, Selection, splits
from attnspec.compiler.planner.diagram import TooComplex
from attnspec.compiler.planner.residue import Residue, resolve
from attnspec.compiler.printer import expression_text

# The k-d order suits tiles of these sizes, and of the powers of two between.
_SMALLEST_TILE = 16
_LARGEST_TILE = 128

_TRIAL_QUERIES = 16  # that `_holds_a_pair` looks at first


class BoxSide(NamedTuple):
    """One side of a box: a query sees a key only if `lo <= value < hi`. Nothing is negative."""

    value: Ints  # for each key
    lo: Indices | Ints  # for each query
    hi: Indices | Ints


def passes_of(predicate: ir.Condition, layer: Layer, index: KeyIndex, heads: tuple[int, ...]) -> list[Pass]:
    """Returns disjoint passes with just the pairs of a predicate in normal form, on these heads."""
    if index.batch.keys.forest is not None:
        levels, indices = index.levels
        return levels.joined(passes_of(predicate, layer, of_level, heads) for of_level in indices)
    if index.on_path != ir.TRUE:
        predicate = ir.all_of(index.on_path, predicate)
    for branches in splits(predicate, index):
        with suppress(TooComplex):
            return resolve(_candidates(branches, layer, index, heads))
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
        box = _box(branch, index)
        boxed = _box_pass(branch.selection, box, index.batch) if branch.bands else None
        if branch.bands and boxed is None:
            continue
        order = _describe(branch)
        for group in groups.values():
            links = {node: atoms.link_intervals(node, layer, index, group[0]) for node in linked}
            for part, condition in _exact_or_candidates(branch, box, boxed, links, index):
                yield Residue(replace(part, heads=tuple(group), order=order), condition, index.batch, links)


def _box(branch: Branch, index: KeyIndex) -> list[BoxSide]:
    """Returns the sides of a branch's box: the keys' own order first, and then its bands."""
    position = BoxSide(np.arange(len(index.batch.keys)), branch.intervals.lo[0], branch.intervals.hi[0])
    bands = (BoxSide(band.dimension.rank, *band.ranks.lo, *band.ranks.hi) for band in branch.bands)
    return [position, *bands]


def _exact_or_candidates(
    branch: Branch,
    box: list[BoxSide],
    boxed: Pass | None,
    links: Mapping[Any, Intervals],
    index: KeyIndex,
) -> Iterator[tuple[Pass, ir.Condition]]:
    """Yields a branch's passes, each with what its pairs must still satisfy."""
    assumed_links = {node: value for node, value in branch.assumed.items() if node in links}
    selections = [branch.selection]
    if boxed is not None:
        condition = ir.all_of(branch.residue, *map(ir.Not, assumed_links))  # a box has no links that hold
        exact = Residue(boxed, condition, index.batch, links).pair_by_pair()
        if exact is not None:
            yield from ((part, ir.TRUE) for part in exact)
            return
        # Bisection and bit masks need keys in the order of their positions, and classes keep that.
        for side in box[1:]:
            selections = [case for selection in selections for case in _as_classes(selection, side)]
            if len(selections) > MAX_PARTS:
                raise TooComplex
    intervals = branch.intervals
    for node, value in assumed_links.items():
        intervals &= links[node] if value else links[node].complement(index.whole)
    for selection in selections:
        queries, keys, seen = selection.arrange(intervals)
        if len(queries):
            yield Pass((), queries, keys, seen.lo, seen.hi), branch.residue


def _describe(branch: Branch) -> str:
    """Returns how the branch's tokens are picked and sorted, in words."""
    dimensions = ", ".join(band.dimension.name for band in branch.bands)
    texts = (expression_text(node if value else ir.Not(node)) for node, value in branch.assumed.items())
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
    query_order = _kd_order(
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
        key_order = _kd_order(point, widths, keys.classes, batch.keys.document[keys.tokens])
        ends = np.searchsorted(keys.classes[key_order] << 32, np.stack([base, base + 1])[:, None])
        mask = Bands(*(np.ascontiguousarray(array, np.int32) for array in (value[:, key_order], lo, hi)))
    seeing = ends[0, 0] < ends[1, 0]  # with bands that is every query: its class has keys
    first, last = np.ascontiguousarray(ends[:, :, seeing], np.int32)
    part = Pass((), queries.tokens[query_order[seeing]], keys.tokens[key_order], first, last, mask)
    return part if seeing.any() and _holds_a_pair(part) else None


def _as_classes(selection: Selection, side: BoxSide) -> list[Selection]:
    """Returns the selection's pairs within one side as disjoint equalities, a few for each bit of width."""
    queries = selection.queries.tokens
    cases = []
    for shift, owner, block in aligned_blocks(side.lo[queries], side.hi[queries]):
        count = int(max(side.value.max() >> shift, block.max())) + 2
        query_class = np.full(len(side.lo), count - 1)  # no key has this class
        query_class[queries[owner]] = block
        cases.append(selection.equal(query_class, side.value >> shift, count))
    return [case for case in cases if case]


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


def _holds_a_pair(part: Pass) -> bool:
    """Returns whether any pair is seen. A few queries are tried first, since counting all is slow."""
    if part.mask is None:
        return True
    few = np.linspace(0, len(part.queries) - 1, _TRIAL_QUERIES).astype(np.int64)
    keys = np.arange(len(part.keys))
    return any(part.visible(query, keys).any() for query in few) or part.pairs > 0


def _kd_order(points: Ints, widths: Ints, classes: Ints, document: Ints) -> Ints:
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
