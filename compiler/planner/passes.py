"""Turns the parts of a predicate into passes: links for each head, tokens in order, then the residue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, Indices, Pass
from attnspec.compiler.plan.bands import aligned_blocks
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner import atoms
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.branching import MAX_PARTS, Part, splits
from attnspec.compiler.planner.diagram import TooComplex
from attnspec.compiler.planner.residue import Residue, resolve
from attnspec.compiler.planner.selection import Selection

_SMALLEST_TILE, _LARGEST_TILE = 16, 128


def compact_order(points: Ints, widths: Ints, classes: Ints, document: Ints) -> Ints:
    """An order of the tokens, class by class. Classes rise with documents, and documents do not fall.

    `points` is (dimensions, tokens), each below 2**32. A group of tokens is cut across the dimension in
    which it spreads most, measured in the `widths` of the windows there: that spread is what a tile wastes.
    """
    order = np.argsort(classes, kind="stable")
    everyone = np.arange(len(order))
    opens = np.diff(classes[order], prepend=-1) != 0
    offset = everyone - np.searchsorted(document, document)
    cuts = np.flatnonzero(offset % _SMALLEST_TILE == 0)
    tile = np.gcd(offset, _LARGEST_TILE)
    while True:
        starts, group = np.flatnonzero(opens), np.cumsum(opens) - 1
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


_TRIAL_QUERIES = 16


class Range(NamedTuple):
    """One side of a box: a query sees a key only if `lo <= value < hi`. Nothing is negative."""

    value: Ints  # for each key
    lo: Indices | Ints  # for each query
    hi: Indices | Ints


def box_pass(selection: Selection, box: Sequence[Range], batch: Batch) -> Pass | None:
    """The selection's pairs within the box, on no head yet. None if there are none.

    Where only one side of the box matters, the keys are sorted by it and the pass needs no bands.
    """
    selection = _trimmed(selection, box)
    if not selection:
        return None
    queries, keys = selection.queries, selection.keys
    sides = [
        _coarsened(Range(side.value[keys.tokens], side.lo[queries.tokens], side.hi[queries.tokens]))
        for side in box
    ]
    sides = [side for side in sides if _cuts_a_class(side, selection)] or sides[:1]
    value, lo, hi = (np.stack(column) for column in zip(*sides, strict=True))

    # Distances are measured in keys, so that values need not be evenly spread.
    before = [np.cumsum(np.bincount(side.value + 1, minlength=side.hi.max() + 1)) for side in sides]
    point, start, stop = (np.stack([*map(np.take, before, ranks)]) for ranks in (value, lo, hi))
    width = stop - start
    query_order = compact_order(
        np.concatenate([start + stop, width]),
        np.concatenate([width, width]),
        queries.classes,
        batch.queries.document[queries.tokens],
    )
    lo, hi, base = lo[:, query_order], hi[:, query_order], queries.classes[query_order] << 32
    if len(sides) == 1:
        places = (keys.classes << 32) + value[0]
        key_order = np.argsort(places, kind="stable")
        ends, mask = np.searchsorted(places[key_order], base + np.stack([lo, hi])), None
    else:
        widths = np.broadcast_to(width.mean(axis=1, keepdims=True).astype(np.int64), point.shape)
        key_order = compact_order(point, widths, keys.classes, batch.keys.document[keys.tokens])
        ends = np.searchsorted(keys.classes[key_order] << 32, np.stack([base, base + 1])[:, None])
        mask = Bands(*(np.ascontiguousarray(each, np.int32) for each in (value[:, key_order], lo, hi)))
    seeing = ends[0, 0] < ends[1, 0]  # with bands that is every query: its class has keys
    first, last = np.ascontiguousarray(ends[:, :, seeing], np.int32)
    found = Pass((), queries.tokens[query_order[seeing]], keys.tokens[key_order], first, last, mask)
    return found if seeing.any() and _holds_a_pair(found) else None


def as_classes(selection: Selection, side: Range) -> list[Selection]:
    """The selection's pairs within one range, as disjoint equalities: a few for each bit of its width."""
    queries = selection.queries.tokens
    cases = []
    for shift, owner, block in aligned_blocks(side.lo[queries], side.hi[queries]):
        count = int(max(side.value.max() >> shift, block.max())) + 2
        query_class = np.full(len(side.lo), count - 1)  # no key has this class
        query_class[queries[owner]] = block
        cases.append(selection.equal(query_class, side.value >> shift, count))
    return [case for case in cases if case]


def _trimmed(selection: Selection, box: Sequence[Range]) -> Selection:
    """Without the tokens that a single side of the box leaves with no partner."""
    for value, lo, hi in box:
        size = int(max(value.max(), hi.max())) + 2
        before = np.cumsum(np.bincount(value[selection.keys.tokens] + 1, minlength=size))
        selection = selection.filter_queries(before[lo] < before[hi])
        opened, closed = (np.bincount(end[selection.queries.tokens], minlength=size) for end in (lo, hi))
        selection = selection.filter_keys((np.cumsum(opened - closed) > 0)[value])
    return selection.paired() if selection else selection


def _coarsened(side: Range) -> Range:
    """The same pairs, with one value for all the keys that no query tells apart."""
    size = int(max(side.value.max(), side.hi.max())) + 1
    is_end = np.zeros(size + 1, bool)
    is_end[side.lo] = is_end[side.hi] = True
    present = np.flatnonzero(np.bincount(side.value, minlength=size))
    starts_value = np.zeros(size + 1, np.int64)
    starts_value[present[np.diff(np.cumsum(is_end)[present], prepend=-1) != 0]] = 1
    so_far = np.cumsum(starts_value)
    below = so_far - starts_value
    return Range(so_far[side.value] - 1, below[side.lo], below[side.hi])


def _cuts_a_class(side: Range, selection: Selection) -> bool:
    """Whether this side hides from some query a key of its class."""
    queries, keys = selection.queries.classes, selection.keys.classes
    least, most = np.full(keys.max() + 1, side.value.max()), np.zeros(keys.max() + 1, np.int64)
    np.minimum.at(least, keys, side.value)
    np.maximum.at(most, keys, side.value)
    return bool(((side.lo > least[queries]) | (side.hi <= most[queries])).any())


def _holds_a_pair(found: Pass) -> bool:
    if found.mask is None:
        return True
    few = np.linspace(0, len(found.queries) - 1, _TRIAL_QUERIES).astype(np.int64)
    keys = np.arange(len(found.keys))
    return any(found.visible(query, keys).any() for query in few) or found.pairs > 0


def passes_of(predicate: ir.Condition, layer: Layer, index: KeyIndex, heads: tuple[int, ...]) -> list[Pass]:
    for parts in splits(predicate, index):
        with suppress(TooComplex):
            return resolve(_candidates(parts, layer, index, heads))
    raise AssertionError("the last split is a single part")


def _candidates(
    parts: Iterator[Part], layer: Layer, index: KeyIndex, heads: tuple[int, ...]
) -> Iterator[Residue]:
    for part in parts:
        order = _describe(part)
        linked = [
            node for node in (*part.given, *ir.walk(part.residue)) if isinstance(node, ir.Links | ir.Random)
        ]
        groups: dict[tuple[int, ...], list[int]] = {}
        for head in heads:
            groups.setdefault(tuple(atoms.variant(node, index.batch, head) for node in linked), []).append(
                head
            )
        box = _box(part, index)
        boxed = box_pass(part.selection, box, index.batch) if part.bands else None
        if part.bands and boxed is None:
            continue
        for group in groups.values():
            link_intervals = {node: atoms.link_intervals(node, layer, index, group[0]) for node in linked}
            for found, condition in _exact_or_candidates(part, box, boxed, link_intervals, index):
                found = replace(found, heads=tuple(group), order=order)
                yield Residue(found, condition, index.batch, link_intervals)


def _box(part: Part, index: KeyIndex) -> list[Range]:
    position = Range(np.arange(len(index.batch.keys)), part.intervals.lo[0], part.intervals.hi[0])
    return [
        position,
        *(Range(each.dimension.rank, *each.ranks.lo, *each.ranks.hi) for each in part.bands),
    ]


def _exact_or_candidates(
    part: Part,
    box: list[Range],
    boxed: Pass | None,
    link_intervals: Mapping[Any, Intervals],
    index: KeyIndex,
) -> Iterator[tuple[Pass, ir.Condition]]:
    """Passes, each with what its pairs must still satisfy."""
    given_links = {node: value for node, value in part.given.items() if node in link_intervals}
    selections = [part.selection]
    if boxed is not None:
        condition = ir.all_of(part.residue, *map(ir.Not, given_links))  # a box has no links that hold
        exact = Residue(boxed, condition, index.batch, link_intervals).pair_by_pair()
        if exact is not None:
            yield from ((found, ir.TRUE) for found in exact)
            return
        # Bisection and bit masks need keys in the order of their positions, and classes keep that.
        for side in box[1:]:
            selections = [case for selection in selections for case in as_classes(selection, side)]
            if len(selections) > MAX_PARTS:
                raise TooComplex
    intervals = part.intervals
    for node, value in given_links.items():
        intervals &= link_intervals[node] if value else link_intervals[node].complement(index.whole)
    for selection in selections:
        queries, keys, seen = selection.arrange(intervals)
        if len(queries):
            yield Pass((), queries, keys, seen.lo, seen.hi), part.residue


def _describe(part: Part) -> str:
    texts = (expression_text(node if value else ir.Not(node)) for node, value in part.given.items())
    order = "bands of " + ", ".join(band.dimension.name for band in part.bands) if part.bands else "position"
    return order + "".join(f"; given {text}" for text in texts)
