"""Pairs a layer, as the mean over its heads.

`random` draws anew for each head of each layer. With P1 and P0 the predicate where a link is and is not,
a head has the pairs of P0, plus its links in P1 & ~P0, less its links in P0 & ~P1. Those three are planned
once for all the layers that are written alike, so that a head costs only its draws.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from attnspec.analysis.layer_groups import same_pattern
from attnspec.analysis.link_bounds import most_pairs, unknown_links
from attnspec.analysis.sequence import TokenSequence, raise_faults, seeing
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch
from attnspec.compiler.ir.errors import PatternError
from attnspec.compiler.ir.links import split_links
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.links import MAX_TOTAL_LINKS, link_intervals
from attnspec.compiler.planner.run_time import run_time_plan
from attnspec.compiler.simplify.evaluate import on_tokens

QUICK_ROWS = 2**22  # of links, over all heads and layers; past this an estimate draws only some
_LINKS_AT_ONCE = 2**20  # of tables


class Counts(NamedTuple):
    """Of layers, by their numbers."""

    pairs: dict[int, Fraction]
    bounded: set[int]  # those that may see fewer, by what a call links
    sampled: bool


def mean_pairs(layers: Iterable[Layer], sequence: TokenSequence, estimate: bool) -> Counts:
    means: dict[int, Fraction] = {}
    bounded: set[int] = set()
    exact = True
    for alike in same_pattern(layers):
        first, batch = alike[0], sequence.batch(alike[0])
        if unknown_links(first, sequence.widths):
            differ = Layer(0, split_links(first.predicate).fixed).uses_random
            for group in [[layer] for layer in alike] if differ else [alike]:
                plan = run_time_plan(group[0], batch)
                most, is_bound = most_pairs(first, plan, sequence.widths, range(batch.heads))
                means |= {layer.number: most for layer in group}
                bounded |= {layer.number for layer in group if is_bound}
            continue
        if not first.uses_random or not len(batch.queries):
            total = planned_pairs(first, batch, range(batch.heads))
            means |= {layer.number: Fraction(total, batch.heads) for layer in alike}
            continue
        counter = _ByDraws.of(first, batch) or _ByPlans(batch)
        drawn, heads = alike, range(batch.heads)
        if (slow := estimate and counter.rows * len(heads) * len(alike) > QUICK_ROWS) or _never_varies(first):
            drawn = [first]
            heads = heads if ir.HEAD in ir.walk(first.predicate) or first.table_inputs else range(1)
            exact &= not slow or _never_varies(first) or (len(alike), batch.heads) == (1, len(heads))
        for layer in drawn:
            means[layer.number] = Fraction(sum(counter.pairs(layer, head) for head in heads), len(heads))
        means |= {layer.number: means[first.number] for layer in alike[len(drawn) :]}
    return Counts(means, bounded, not exact)


def planned_pairs(layer: Layer, batch: Batch, heads: Sequence[int]) -> int:
    """Over those heads. Wide tables are planned for a few queries at a time."""
    links = sum(batch.tables[name].shape[1] * batch.tables[name].shape[3] for name in layer.table_inputs)
    step = max(_LINKS_AT_ONCE // links if links else len(batch.queries), 1)
    return sum(
        build_plan(layer, replace(batch, queries=batch.queries[start : start + step]), heads).pairs
        for start in range(0, len(batch.queries), step)
    )


def _has_wide_tables(layer: Layer, batch: Batch) -> bool:
    return any(batch.tables[x].shape[3] * len(batch.queries) > MAX_TOTAL_LINKS for x in layer.table_inputs)


def _never_varies(layer: Layer) -> bool:
    """Single links with nothing to overlap are equally many, whichever are drawn."""
    return isinstance(layer.pattern, ir.Random) and layer.pattern.block == ir.Const(1)


class _ByPlans:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.rows = len(batch.queries)

    def pairs(self, layer: Layer, head: int) -> int:
        return planned_pairs(layer, self.batch, [head])


class _ByDraws:
    def __init__(self, without: tuple[Pass, ...], gained: list[_Overlap], lost: list[_Overlap]) -> None:
        self.without = [(each.heads, each.pairs) for each in without]
        self.gained, self.lost = gained, lost
        self.rows = sum(len(overlap.weights) for overlap in (*gained, *lost))

    @staticmethod
    def of(layer: Layer, batch: Batch) -> _ByDraws | None:
        """None unless there is one `random`, and each block of keys stays together in the passes it meets."""
        link, *others = {node for node in ir.walk(layer.predicate) if isinstance(node, ir.Random)}
        if others or ir.HEAD in ir.walk(link) or _has_wide_tables(layer, batch):
            return None
        raise_faults(layer, batch)
        linked, unlinked = (ir.substitute(layer.predicate, link, truth) for truth in (ir.TRUE, ir.FALSE))
        cases = unlinked, ir.And((linked, ir.Not(unlinked))), ir.And((unlinked, ir.Not(linked)))
        try:
            without, gained, lost = (build_plan(seeing(layer, case), batch).passes for case in cases)
        except PatternError:  # the links kept the layer from a fault, or from too large a bit mask
            return None
        if any(each.mask or (np.diff(each.keys) < 0).any() for each in (*gained, *lost)):
            return None
        return _ByDraws(without, *([_Overlap(each, link, batch) for each in some] for some in (gained, lost)))

    def pairs(self, layer: Layer, head: int) -> int:
        gained, lost = (sum(each.pairs(layer, head) for each in some) for some in (self.gained, self.lost))
        return sum(pairs for heads, pairs in self.without if head in heads) + gained - lost


class _Overlap:
    """A pass whose keys ascend. One query stands for its neighbours with the same links and intervals."""

    def __init__(self, each: Pass, link: ir.Random, batch: Batch) -> None:
        tokens = batch.queries
        row = tokens.position // np.maximum(on_tokens(link.block, tokens, batch.tables), 1)
        moved = (np.diff(each.lo) != 0).any(axis=0) | (np.diff(each.hi) != 0).any(axis=0)
        leaders = np.flatnonzero(np.append(True, moved | (np.diff(row[each.queries]) != 0)))
        weights = np.diff(leaders, append=len(each.queries))
        order = np.argsort(each.queries[leaders], kind="stable")
        leaders, self.weights = leaders[order], weights[order]
        self.link, self.heads = link, each.heads
        self.lo, self.hi = each.lo[:, leaders], each.hi[:, leaders]
        self.index = KeyIndex(replace(batch, queries=tokens[each.queries[leaders]]))
        self.keys_before = np.cumsum(
            np.bincount(each.keys + 1, minlength=len(batch.keys) + 1), dtype=np.int32
        )

    def pairs(self, layer: Layer, head: int) -> int:
        if head not in self.heads:
            return 0
        links = link_intervals(self.link, layer, self.index, head)
        starts, ends = self.keys_before[links.lo], self.keys_before[links.hi]
        return sum(
            int((np.minimum(ends, hi) - np.maximum(starts, lo)).clip(0).sum(axis=0) @ self.weights)
            for lo, hi in zip(self.lo, self.hi, strict=True)
        )
