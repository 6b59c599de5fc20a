"""Counts the (query, key) pairs that a layer sees, for `costs.py` and `attnspec explain`.

Usually that is the size of the layer's plan. Links, which are keys that a row of a table lists for a query,
need more:

- **Unknown links** are those that only a call settles: `top`, which chooses from q and k, and `links` into a
  table that was not given. Their sizes give the fewest and the most pairs: see `most_pairs`.
- **`random`** draws anew for each head of each layer. `_DrawCounter` counts a draw without planning it.

An **indexer** is a small network in a layer, as in DeepSeek-V3.2, that scores all earlier tokens and writes
the best `index_topk` of them into a table of links.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.sequence import TokenSequence, one_per_pattern, raise_faults, same_pattern, seeing
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Ints, Tokens, by_lower_case_name
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Draws, LinkedPass, Pass
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.atoms import MAX_TOTAL_LINKS, KeyIndex, link_intervals
from attnspec.compiler.planner.build import run_time_plan
from attnspec.compiler.rewriting import split_links
from attnspec.compiler.simplify.evaluate import on_tokens
from attnspec.compiler.simplify.liveness import heads_by_sizes

QUICK_ROWS = 2**22  # rows of random links, over all heads and layers; past this an estimate draws only some
_LINKS_AT_ONCE = 2**20  # entries of given tables in one plan


class PairCounts(NamedTuple):
    """The pairs of some layers, which are named by their numbers."""

    pairs: dict[int, Fraction]  # the mean over heads
    bounded: set[int]  # the layers whose count is an upper bound, because they have unknown links
    sampled: bool  # whether any count is an estimate from some of the draws of `random`


def mean_pairs(layers: Iterable[Layer], sequence: TokenSequence, estimate: bool) -> PairCounts:
    """Returns the pairs of each of these attention layers. `estimate` allows sampling where that is slow."""
    means: dict[int, Fraction] = {}
    bounded: set[int] = set()
    sampled = False
    for group in same_pattern(layers):
        first = group[0]
        batch = sequence.batch(first)
        if unknown_links(first, sequence.widths):
            # Unless `random` is in the fixed part, the plan does not depend on what a layer draws.
            # The first layer's `most` and `is_bound` then serve for the rest of the group.
            plans_differ = Layer(0, split_links(first.predicate).fixed).uses_random
            for layer in group:
                if layer is first or plans_differ:
                    most, is_bound = most_pairs(layer, batch, sequence.widths, range(batch.heads))
                means[layer.number] = most
                if is_bound:
                    bounded.add(layer.number)
        elif first.uses_random and len(batch.queries):
            counts = _mean_random_pairs(group, batch, estimate)
            means |= counts.pairs
            sampled |= counts.sampled
        else:
            total = planned_pairs(first, batch, range(batch.heads))
            means |= {layer.number: Fraction(total, batch.heads) for layer in group}
    return PairCounts(means, bounded, sampled)


def planned_pairs(layer: Layer, batch: Batch, heads: Sequence[int]) -> int:
    """Returns the pairs summed over those heads. With wide tables, a few queries are planned at a time."""
    shapes = [batch.tables[name].shape for name in layer.inputs_for(Use.LINKS)]
    links_per_query = sum(table_heads * links for _, table_heads, _, links in shapes)
    step = max(_LINKS_AT_ONCE // links_per_query if links_per_query else len(batch.queries), 1)
    return sum(
        build_plan(layer, replace(batch, queries=batch.queries[start : start + step]), heads).pairs
        for start in range(0, len(batch.queries), step)
    )


def table_widths(
    layout: Layout, links: Mapping[str, int] | None, given_inputs: Collection[str]
) -> dict[str, int]:
    """Returns the links in a row of each table that is not given: from `links`, or else from `index_topk`.

    Raises ValueError if a table has neither its entries nor a width, or has both.
    """
    widths = indexer_widths(layout, given_inputs) | by_lower_case_name(links)
    tables = run_time_tables(layout)
    for name, width in widths.items():
        if name in given_inputs:
            raise ValueError(f"got both the table '{name}' and its number of links; expected one of them")
        if name not in tables:
            raise ValueError(
                f"got a number of links for '{name}'; expected one of {sorted(tables)}, the tables that "
                "only a top-level '|' term reads, alone or under '&' with ranges"
            )
        if not 0 <= operator.index(width) <= MAX_TOKENS:
            raise ValueError(f"got {width:,} links for '{name}'; expected 0 to {MAX_TOKENS:,}")
    if missing := sorted(tables - {*widths, *given_inputs}):
        raise ValueError(
            f"missing inputs: {', '.join(missing)}. Give each table (--inputs FILE), or for an upper bound "
            f"the links in a row of it, as in links={{'{missing[0]}': 16}} (--links {missing[0]}=16)"
        )
    return {name: operator.index(width) for name, width in widths.items()}


def indexer_widths(layout: Layout, given_inputs: Collection[str]) -> dict[str, int]:
    """Returns the width of each table that is not given, if all the layers that read it have `index_topk`."""
    distinct = [group[0] for group in same_pattern(layout, lambda layer: layer.model.index_topk)]
    widths = {}
    for name in run_time_tables(layout).difference(given_inputs):
        top_ks = [layer.model.index_topk or 0 for layer in distinct if name in layer.inputs_for(Use.LINKS)]
        if all(top_ks):
            widths[name] = max(top_ks)
    return widths


def run_time_tables(layout: Layout) -> set[str]:
    """Returns the tables of links that kernels follow at run time, and that no layer's plan depends on."""
    distinct = one_per_pattern(layout)
    tables = {name for layer in distinct for name in layer.inputs_for(Use.LINKS)}
    return tables.difference(*(layer.inputs_for(Use.PLAN) for layer in distinct))


def unknown_links(layer: Layer, absent: Collection[str]) -> list[ir.Links]:
    """Returns the pattern's `top` nodes, and its `links` into the tables that `absent` names."""
    links = dict.fromkeys(ir.find(layer.pattern or ir.FALSE, ir.Links))
    return [node for node in links if isinstance(node, ir.Top) or node.table in absent]


def with_stand_ins(condition: Any, stand_ins: Mapping[Any, ir.Condition]) -> Any:
    """Returns the condition with each node that is a key of `stand_ins` replaced by its value."""
    for links, stand_in in stand_ins.items():
        condition = ir.substitute(condition, links, stand_in)
    return condition


def without_links(layer: Layer, links: Collection[ir.Condition]) -> Layer:
    """Returns the layer as it is if those nodes link nothing."""
    return replace(layer, pattern=with_stand_ins(layer.pattern, dict.fromkeys(links, ir.FALSE)))


def with_all_links(layer: Layer, links: Collection[ir.Condition]) -> Layer:
    """Returns the layer as it is if those nodes link every key: it sees all that the layer may."""
    return replace(layer, pattern=with_stand_ins(layer.pattern, dict.fromkeys(links, ir.TRUE)))


def most_linked_keys(
    links: Sequence[ir.Links], queries: Tokens, heads: int, widths: Mapping[str, int]
) -> NDArray[np.float64]:
    """Returns the most keys that those nodes can link to each query, as a mean over the heads.

    `widths` has the number of links in a row of each table.
    """
    head_counts: Counter[tuple[ir.Expr, ...]] = Counter()  # by a node's number of blocks and their size
    for node in links:
        count = node.count if isinstance(node, ir.Top) else ir.Const(widths[node.table])
        head_counts.update((ir.at_head(count, head), ir.at_head(node.block, head)) for head in range(heads))
    most = np.zeros(len(queries))
    for sizes, repeats in head_counts.items():
        blocks, block_size = (on_tokens(size, queries, {}).clip(0).astype(float) for size in sizes)
        most += blocks * block_size * repeats
    return most / heads


def candidates(top: ir.Top, causal: bool) -> ir.Condition:
    """Returns the pairs that `top` may choose. In a causal layer, those are in blocks before the query's."""
    block = ir.Arith("max", top.block, ir.Const(1))
    is_earlier = ir.Compare("<", ir.Arith("//", ir.KEY, block), ir.Arith("//", ir.QUERY, block))
    return ir.all_of(ir.Compare(">", top.count, ir.Const(0)), is_earlier if causal else ir.TRUE)


def most_pairs(layer: Layer, batch: Batch, widths: Mapping[str, int], heads: range) -> tuple[Fraction, bool]:
    """Returns the most pairs that any links give, as a mean over `heads`, and whether it is only a bound.

    `widths` has the links in a row of each table that the batch lacks.
    """
    plan = run_time_plan(layer, batch)  # fixed passes, and a linked pass for each term of links
    queries = batch.queries
    keys_in_sight = queries.position + 1 if layer.causal and not layer.looks_ahead else queries.length
    heads_by_passes = Counter(
        (
            tuple(fixed for fixed in plan.passes if head in fixed.heads),
            tuple(linked for linked in plan.linked if head in linked.heads),
        )
        for head in heads
    )
    total = 0
    is_bound = False
    for (fixed_passes, linked_passes), head_count in heads_by_passes.items():
        fixed_keys, fewest, most = np.zeros((3, len(queries)), np.int64)  # for each query
        for fixed in fixed_passes:
            fixed_keys[fixed.queries] += fixed.keys_per_query()
        for linked in linked_passes:
            fewest_here, most_here = linked_keys(linked, layer, batch, widths)
            fewest = np.maximum(fewest, fewest_here)  # not a sum, since two terms may link the same keys
            most += most_here
        most = np.minimum(most, keys_in_sight - fixed_keys)
        total += head_count * int((fixed_keys + most).sum())
        is_bound |= bool((fewest < most).any())
    return Fraction(total, len(heads)), is_bound


def linked_keys(
    linked: LinkedPass, layer: Layer, batch: Batch, widths: Mapping[str, int]
) -> tuple[Ints, Ints]:
    """Returns the fewest and the most keys that each query's links can add to those of the fixed passes.

    `widths` has the links in a row of each table that the batch lacks. The batch must have no padding.
    """
    queries = batch.queries
    source = linked.source
    is_top = isinstance(source, ir.Top)
    blocks = _linkable_blocks(queries, linked.block, only_earlier=is_top and layer.causal)
    row_width: Ints | int
    if isinstance(source, Draws):
        row_width = source.links
    elif isinstance(source, ir.Top):
        row_width = on_tokens(source.count, queries, batch.tables)
    elif source.table in widths:
        row_width = widths[source.table]
    else:
        row_width = batch.tables[source.table].shape[3]
    links = np.clip(row_width, 0, blocks)

    # A key is open if it lies in a linkable block and the pass's intervals still allow it.
    end = np.searchsorted(batch.keys.document, queries.document) + blocks * linked.block
    open_keys = (np.minimum(linked.hi, end) - linked.lo).clip(0).sum(axis=0)
    most = np.minimum(links * linked.block, open_keys)
    # A table may link nothing. And the fixed passes in `outside`, which could not be cut out of the
    # intervals, may have every pair already.
    if not is_top or linked.outside:
        return np.zeros_like(most), most
    # `top` takes distinct blocks, and adds the fewest keys if each block that it skips is full of open keys.
    return (open_keys - (blocks - links) * linked.block).clip(0), most


def choice_products(layer: Layer, batch: Batch) -> Fraction:
    """Returns how many (query, block) scores the layer's `top`s choose by, as a mean over heads."""
    total = sum(
        len(heads) * int(_linkable_blocks(batch.queries, sizes.block, layer.causal).sum())
        for top in layer.tops
        for sizes, heads in heads_by_sizes(top, batch.heads).items()
        if sizes.links
    )
    return Fraction(total, batch.heads)


def _linkable_blocks(queries: Tokens, block: int, only_earlier: bool) -> Ints:
    """Returns how many blocks of keys each query may link: all of its document's, or those before its own."""
    return queries.position // block if only_earlier else (queries.length - 1) // block + 1


def _mean_random_pairs(group: list[Layer], batch: Batch, estimate: bool) -> PairCounts:
    """Returns the pairs of layers that have one pattern, which uses `random`."""
    first = group[0]
    counter = _DrawCounter.of(first, batch)
    rows_per_draw = counter.rows if counter else len(batch.queries)
    is_slow = estimate and rows_per_draw * batch.heads * len(group) > QUICK_ROWS
    # Single links with nothing beside them to overlap are equally many, whichever are drawn.
    never_varies = isinstance(first.pattern, ir.Random) and first.pattern.block == ir.Const(1)

    drawn_layers = group
    drawn_heads = range(batch.heads)
    if is_slow or never_varies:
        drawn_layers = [first]
        if ir.HEAD not in ir.walk(first.predicate) and not first.inputs_for(Use.LINKS):
            drawn_heads = range(1)
    count = counter.pairs if counter else lambda layer, head: planned_pairs(layer, batch, [head])
    means = {
        layer.number: Fraction(sum(count(layer, head) for head in drawn_heads), len(drawn_heads))
        for layer in drawn_layers
    }
    means = {layer.number: means.get(layer.number, means[first.number]) for layer in group}
    skips_draws = len(drawn_layers) < len(group) or len(drawn_heads) < batch.heads
    return PairCounts(means, set(), sampled=skips_draws and not never_varies)


class _DrawCounter:
    """Counts the pairs of a pattern with one `random`, for any layer and head, from their draws alone.

    Let P1 be the predicate where a pair is linked, and P0 where it is not. A head sees the pairs of P0, plus
    its links in P1 & ~P0 (gained), less its links in P0 & ~P1 (lost). Those three are planned only once.
    For `local(4) | random(2)`, P0 is the window, links are gained outside it, and none is lost.
    """

    def __init__(self, unlinked: Iterable[Pass], gained: list[_Overlap], lost: list[_Overlap]) -> None:
        self.unlinked = [(one_pass.heads, one_pass.pairs) for one_pass in unlinked]
        self.gained = gained
        self.lost = lost
        self.rows = sum(len(overlap.weights) for overlap in (*gained, *lost))  # of links, for each draw

    @staticmethod
    def of(layer: Layer, batch: Batch) -> _DrawCounter | None:
        """Returns a counter, or None if each draw must be planned after all.

        It needs a single `random`, and passes in which each block of keys stays together.
        """
        if batch.keys.forest is not None:  # a block of keys is then no interval
            return None
        link, *other_links = set(ir.find(layer.predicate, ir.Random))
        widest_table = max((batch.tables[name].shape[3] for name in layer.inputs_for(Use.LINKS)), default=0)
        if other_links or ir.HEAD in ir.walk(link) or widest_table * len(batch.queries) > MAX_TOTAL_LINKS:
            return None
        raise_faults(layer, batch)
        if_linked = ir.substitute(layer.predicate, link, ir.TRUE)
        if_unlinked = ir.substitute(layer.predicate, link, ir.FALSE)

        def passes_of(pairs: ir.Condition) -> tuple[Pass, ...]:
            return build_plan(seeing(layer, pairs), batch).passes

        try:
            unlinked = passes_of(if_unlinked)
            gained = passes_of(ir.And((if_linked, ir.Not(if_unlinked))))
            lost = passes_of(ir.And((if_unlinked, ir.Not(if_linked))))
        except PatternError:  # the links kept the layer from a fault, or from too large a bit mask
            return None
        if any(one_pass.mask or (np.diff(one_pass.keys) < 0).any() for one_pass in (*gained, *lost)):
            return None
        return _DrawCounter(
            unlinked,
            [_Overlap(one_pass, link, batch) for one_pass in gained],
            [_Overlap(one_pass, link, batch) for one_pass in lost],
        )

    def pairs(self, layer: Layer, head: int) -> int:
        """Returns the pairs that one head sees with the links that this layer draws for it."""
        unlinked = sum(pairs for heads, pairs in self.unlinked if head in heads)
        gained = sum(overlap.pairs(layer, head) for overlap in self.gained)
        lost = sum(overlap.pairs(layer, head) for overlap in self.lost)
        return unlinked + gained - lost


class _Overlap:
    """Counts the pairs that a draw of `random` has in common with one pass, whose keys must ascend.

    Neighbouring queries often have the same row of links and the same intervals. The first of such a run
    is its leader: only leaders are counted, each with the run's length as its weight.
    """

    def __init__(self, one_pass: Pass, link: ir.Random, batch: Batch) -> None:
        queries = batch.queries
        link_row = queries.position // np.maximum(on_tokens(link.block, queries, batch.tables), 1)
        row_changes = np.diff(link_row[one_pass.queries]) != 0
        intervals_change = np.diff(one_pass.lo).any(axis=0) | np.diff(one_pass.hi).any(axis=0)
        leaders = np.flatnonzero(np.append(True, row_changes | intervals_change))
        run_lengths = np.diff(leaders, append=len(one_pass.queries))
        batch_order = np.argsort(one_pass.queries[leaders], kind="stable")
        leaders = leaders[batch_order]

        self.link = link
        self.heads = one_pass.heads
        self.weights = run_lengths[batch_order]
        self.lo = one_pass.lo[:, leaders]
        self.hi = one_pass.hi[:, leaders]
        self.index = KeyIndex(replace(batch, queries=queries[one_pass.queries[leaders]]))
        # For each key of the batch, how many of the pass's keys come before it.
        is_listed = np.bincount(one_pass.keys + 1, minlength=len(batch.keys) + 1)
        self.keys_before = np.cumsum(is_listed, dtype=np.int32)

    def pairs(self, layer: Layer, head: int) -> int:
        """Returns how many of the links that this layer draws for the head lie in the pass."""
        if head not in self.heads:
            return 0
        links = link_intervals(self.link, layer, self.index, head)
        starts = self.keys_before[links.lo]
        ends = self.keys_before[links.hi]
        return sum(
            int((np.minimum(ends, hi) - np.maximum(starts, lo)).clip(0).sum(axis=0) @ self.weights)
            for lo, hi in zip(self.lo, self.hi, strict=True)
        )
