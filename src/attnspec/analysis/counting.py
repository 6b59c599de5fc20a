"""Pairs a layer, as the mean over its heads.

`random` draws anew for each head of each layer. With P1 and P0 the predicate where a link is and is not,
a head has the pairs of P0, plus its links in P1 & ~P0, less its links in P0 & ~P1. Those three are planned
once for all the layers that are written alike, so that a head costs only its draws.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from attnspec.analysis.sequence import TokenSequence, raise_faults, same_pattern, seeing
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir.nodes import PatternError
from attnspec.compiler.ir.rewriting import split_links
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Draws, LinkedPass, Pass, Plan
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.atoms import MAX_TOTAL_LINKS, KeyIndex, link_intervals
from attnspec.compiler.planner.build import run_time_plan
from attnspec.compiler.simplify.evaluate import on_tokens
from attnspec.compiler.simplify.liveness import heads_by_sizes


def unknown_links(layer: Layer, absent: Collection[str]) -> list[ir.Links]:
    """Its `top`s, and its links into those tables."""
    nodes = () if layer.pattern is None else ir.walk(layer.pattern)
    links = dict.fromkeys(node for node in nodes if isinstance(node, ir.Links))
    return [node for node in links if isinstance(node, ir.Top) or node.table in absent]


def with_stand_ins(node: Any, stand_ins: Mapping[Any, ir.Condition]) -> Any:
    for links, stand_in in stand_ins.items():
        node = ir.substitute(node, links, stand_in)
    return node


def without_links(layer: Layer, links: Collection[ir.Links]) -> Layer:
    return replace(layer, pattern=with_stand_ins(layer.pattern, dict.fromkeys(links, ir.FALSE)))


def candidates(node: ir.Top, causal: bool) -> ir.Condition:
    """The pairs that it may choose."""
    block = ir.Arith("max", node.block, ir.Const(1))
    before = ir.Compare("<", ir.Arith("//", ir.KEY, block), ir.Arith("//", ir.QUERY, block))
    return ir.all_of(ir.Compare(">", node.count, ir.Const(0)), before if causal else ir.TRUE)


def most_pairs(layer: Layer, plan: Plan, widths: Mapping[str, int], heads: range) -> tuple[Fraction, bool]:
    """The mean over those heads of a run-time plan, and whether some links give fewer."""
    queries = plan.batch.queries
    visible = queries.position + 1 if layer.causal and not layer.looks_ahead else queries.length
    alike = Counter(
        (tuple(x for x in plan.passes if head in x.heads), tuple(x for x in plan.linked if head in x.heads))
        for head in heads
    )
    total, is_bound = 0, False
    for (passes, linked), count in alike.items():
        fixed, fewest, most = np.zeros((3, len(queries)), np.int64)
        for each in passes:
            fixed[each.queries] += each.keys_per_query()
        for least, greatest in (linked_keys(each, layer, plan.batch, widths) for each in linked):
            fewest, most = np.maximum(fewest, least), most + greatest  # two terms may link the same keys
        most = np.minimum(most, visible - fixed)
        total += count * int((fixed + most).sum())
        is_bound |= bool((fewest < most).any())
    return Fraction(total, len(heads)), is_bound


def linked_keys(each: LinkedPass, layer: Layer, batch: Batch, widths: Mapping[str, int]) -> tuple[Ints, Ints]:
    """The fewest and the most keys that each query's links can add to the fixed passes. No token is padding.

    `widths` has the links in a row of each table that the batch lacks.
    """
    queries, source = batch.queries, each.source
    is_top = isinstance(source, ir.Top)
    blocks = _blocks(queries, each.block, is_top and layer.causal)
    if isinstance(source, Draws):
        links: Any = source.links
    elif isinstance(source, ir.Top):
        links = on_tokens(source.count, queries, batch.tables)
    else:
        links = widths[source.table] if source.table in widths else batch.tables[source.table].shape[3]
    links = np.clip(links, 0, blocks)
    end = np.searchsorted(batch.keys.document, queries.document) + blocks * each.block
    open_keys = (np.minimum(each.hi, end) - each.lo).clip(0).sum(axis=0)
    # `top` takes distinct blocks, so at worst those that it leaves are all open. A table may link nothing.
    fewest = (open_keys - (blocks - links) * each.block).clip(0) * (is_top and not each.outside)
    return fewest, np.minimum(links * each.block, open_keys)


def choice_products(layer: Layer, batch: Batch) -> Fraction:
    """Of a query with a block's mean key, for all the layer's `top`s: the mean over heads."""
    total = sum(
        len(heads) * int(_blocks(batch.queries, sizes.block, layer.causal).sum())
        for node in layer.tops
        for sizes, heads in heads_by_sizes(node, batch.heads).items()
        if sizes.links
    )
    return Fraction(total, batch.heads)


def _blocks(queries: Tokens, size: Any, only_earlier: bool) -> Ints:
    return queries.position // size if only_earlier else (queries.length - 1) // size + 1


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
            heads = heads if ir.HEAD in ir.walk(first.predicate) or first.inputs_for(Use.LINKS) else range(1)
            exact &= not slow or _never_varies(first) or (len(alike), batch.heads) == (1, len(heads))
        for layer in drawn:
            means[layer.number] = Fraction(sum(counter.pairs(layer, head) for head in heads), len(heads))
        means |= {layer.number: means[first.number] for layer in alike[len(drawn) :]}
    return Counts(means, bounded, not exact)


def planned_pairs(layer: Layer, batch: Batch, heads: Sequence[int]) -> int:
    """Over those heads. Wide tables are planned for a few queries at a time."""
    links = sum(
        batch.tables[name].shape[1] * batch.tables[name].shape[3] for name in layer.inputs_for(Use.LINKS)
    )
    step = max(_LINKS_AT_ONCE // links if links else len(batch.queries), 1)
    return sum(
        build_plan(layer, replace(batch, queries=batch.queries[start : start + step]), heads).pairs
        for start in range(0, len(batch.queries), step)
    )


def _has_wide_tables(layer: Layer, batch: Batch) -> bool:
    return any(
        batch.tables[x].shape[3] * len(batch.queries) > MAX_TOTAL_LINKS for x in layer.inputs_for(Use.LINKS)
    )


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
