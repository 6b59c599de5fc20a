"""The plan that kernels run: passes for the fixed terms, and a linked pass for each of the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, TableNeeded
from attnspec.compiler.ir import random_links
from attnspec.compiler.ir.links import split_links
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Draws, LinkedPass, Pass, Plan
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner import build_plan, forms_by_heads, rule_out_all
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.links import block_size, draw_arguments
from attnspec.compiler.planner.passes import passes_of
from attnspec.compiler.simplify.evaluate import on_tokens
from attnspec.compiler.simplify.indices import on_batch, on_head

_MAX_SUBTRACTED = 8  # intervals; a pass with more is tested pair by pair


def run_time_plan(layer: Layer, batch: Batch) -> Plan:
    """As `build_plan`, for a batch that need not hold the tables of the layer's `link_terms`."""
    if not (layer.link_terms and len(batch.queries) and len(batch.keys)):
        return build_plan(layer, batch)
    index, heads = KeyIndex(batch), range(batch.heads)
    try:
        rule_out_all(layer, index)
    except TableNeeded:
        may_raise = True
    else:
        may_raise = False

    def plan(condition: ir.Condition) -> list[Pass]:
        forms = forms_by_heads(on_batch(condition, layer, batch), batch, heads)
        return [x for form, group in forms.items() for x in passes_of(form.predicate, layer, index, group)]

    fixed, terms = split_links(layer.predicate)
    passes = plan(fixed)
    hiding = [[*passes, *plan(ir.Not(term.within))] for term in terms]
    nodes = [on_batch(term.links, layer, batch) for term in terms]
    groups: dict[tuple[tuple[ir.Links | ir.Random, tuple[Pass, ...]], ...], list[int]] = {}
    for head in heads:
        own = (tuple(each for each in some if head in each.heads) for some in hiding)
        groups.setdefault(tuple(zip((on_head(x, batch, head) for x in nodes), own, strict=True)), []).append(
            head
        )
    linked: list[LinkedPass] = []
    for own_terms, group in groups.items():
        earlier: tuple[LinkedPass, ...] = ()
        for node, outside in own_terms:
            found = _linked_passes(node, outside, tuple(group), layer, index)
            earlier += tuple([replace(each, earlier=earlier) for each in found])
        linked += earlier
    return Plan(batch, tuple(passes), tuple(linked), may_raise)


def _linked_passes(
    node: ir.Links | ir.Random, hiding: Sequence[Pass], heads: tuple[int, ...], layer: Layer, index: KeyIndex
) -> Iterator[LinkedPass]:
    """One, unless the sizes of blocks differ between documents."""
    queries, tables = index.batch.queries, index.batch.tables
    allowed, outside = index.whole, []
    for each in hiding:
        if (hidden := _in_batch_order(each, index)) is None:
            outside.append(each)
        else:
            allowed &= hidden.complement(index.whole)
    block = block_size(on_tokens(node.block, queries, tables))
    source: ir.Links | Draws
    if isinstance(node, ir.Links):
        source, query_block = node, block_size(on_tokens(node.query_block, queries, tables))
    else:
        source, query_block = Draws(layer.number, *draw_arguments(node, layer, queries, tables)), block
    starts = np.flatnonzero(np.diff(queries.document, prepend=-1))
    for sizes in sorted({*zip(block[starts].tolist(), query_block[starts].tolist(), strict=True)}):
        hi = np.where((block == sizes[0]) & (query_block == sizes[1]), allowed.hi, allowed.lo)
        if (allowed.lo < hi).any():
            if isinstance(source, Draws):
                random_links.check_count(int(source.links.max()))
            yield LinkedPass(heads, source, *sizes, allowed.lo, hi, tuple(outside), ())


def _in_batch_order(each: Pass, index: KeyIndex) -> Intervals | None:
    """The pass's pairs for all the batch's queries, if they are a few intervals of the keys' own order."""
    if each.mask is not None or len(each.lo) > _MAX_SUBTRACTED or (np.diff(each.keys) != 1).any():
        return None
    lo, hi = np.tile(index.whole.lo, (2, len(each.lo), 1))
    for step in range(len(each.lo)):
        lo[step, each.queries], hi[step, each.queries] = each.lo[step], each.hi[step]
    if each.keys[0]:
        lo[:, each.queries] += each.keys[0]
        hi[:, each.queries] += each.keys[0]
    return Intervals(lo, hi)
