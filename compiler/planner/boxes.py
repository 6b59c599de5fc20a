"""From a part whose queries each see a box of keys to its passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.plan import Bands, Indices, Pass
from attnspec.compiler.plan.bands import aligned_blocks
from attnspec.compiler.planner.ordering import compact_order
from attnspec.compiler.planner.selection import Selection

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
