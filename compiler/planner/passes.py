"""Turns the parts of a predicate into passes: links for each head, tokens in order, then the residue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner import boxes, links
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.branching import MAX_PARTS, Part, splits
from attnspec.compiler.planner.diagram import TooComplex
from attnspec.compiler.planner.residue import Residue, resolve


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
            groups.setdefault(tuple(links.variant(node, index.batch, head) for node in linked), []).append(
                head
            )
        box = _box(part, index)
        boxed = boxes.box_pass(part.selection, box, index.batch) if part.bands else None
        if part.bands and boxed is None:
            continue
        for group in groups.values():
            link_intervals = {node: links.link_intervals(node, layer, index, group[0]) for node in linked}
            for found, condition in _exact_or_candidates(part, box, boxed, link_intervals, index):
                found = replace(found, heads=tuple(group), order=order)
                yield Residue(found, condition, index.batch, link_intervals)


def _box(part: Part, index: KeyIndex) -> list[boxes.Range]:
    position = boxes.Range(np.arange(len(index.batch.keys)), part.intervals.lo[0], part.intervals.hi[0])
    return [
        position,
        *(boxes.Range(each.dimension.rank, *each.ranks.lo, *each.ranks.hi) for each in part.bands),
    ]


def _exact_or_candidates(
    part: Part,
    box: list[boxes.Range],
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
            selections = [case for selection in selections for case in boxes.as_classes(selection, side)]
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
