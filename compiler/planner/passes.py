"""Turns the parts of a predicate into passes: links for each head, tokens in order, then the residue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass
from attnspec.compiler.planner import links
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.branching import Assumptions, Part, splits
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
        order = _describe(part.given)
        linked = [
            node for node in (*part.given, *ir.walk(part.residue)) if isinstance(node, ir.Links | ir.Random)
        ]
        groups: dict[tuple[int, ...], list[int]] = {}
        for head in heads:
            groups.setdefault(tuple(links.variant(node, index.batch, head) for node in linked), []).append(
                head
            )
        for group in groups.values():
            link_intervals = {node: links.link_intervals(node, layer, index, group[0]) for node in linked}
            intervals = part.intervals
            for node, value in part.given.items():
                if isinstance(node, ir.Links | ir.Random):
                    intervals &= (
                        link_intervals[node] if value else link_intervals[node].complement(index.whole)
                    )
            queries, keys, intervals = part.selection.arrange(intervals)
            if not len(queries):
                continue
            found = Pass(tuple(group), queries, keys, intervals.lo, intervals.hi, order=order)
            yield Residue(found, part.residue, index.batch, link_intervals)


def _describe(given: Assumptions) -> str:
    texts = (expression_text(node if value else ir.Not(node)) for node, value in given.items())
    return "position" + "".join(f"; given {text}" for text in texts)
