"""Pairs of links that only a call settles, from their sizes: the fewest and the most for each query."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints, Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Draws, LinkedPass, Plan
from attnspec.compiler.simplify.evaluate import on_tokens
from attnspec.compiler.simplify.top_sizes import heads_by_sizes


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
