"""From a layer and a batch to a plan. It reads the predicate alone, never a pattern's name."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, TableNeeded
from attnspec.compiler.ir import random_links
from attnspec.compiler.ir.nodes import PatternError
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.ir.rewriting import split_links
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Draws, LinkedPass, Pass, Plan
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import KeyIndex, block_size, draw_arguments
from attnspec.compiler.planner.passes import passes_of
from attnspec.compiler.simplify.evaluate import Pairs, evaluate, on_tokens
from attnspec.compiler.simplify.faults import OUT_OF_RANGE, Fault
from attnspec.compiler.simplify.forms import Extents, Form, extents_of, form_of, on_batch, on_head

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


def build_plan(layer: Layer, batch: Batch, heads: Sequence[int] | None = None) -> Plan:
    """Plan `heads`, by default all. Raises PatternError if the predicate raises on a pair of the batch."""
    if not len(batch.queries) or not len(batch.keys):
        return Plan(batch, ())
    predicate = on_batch(layer.predicate, layer, batch)
    groups = forms_by_heads(predicate, batch, range(batch.heads) if heads is None else heads)
    index = KeyIndex(batch)
    passes: list[Pass] = []
    for form, group in groups.items():
        for fault in form.faults:
            rule_out(fault, layer, index, group)
        passes += passes_of(form.predicate, layer, index, group)
    return Plan(batch, tuple(passes))


def forms_by_heads(
    predicate: ir.Condition, batch: Batch, heads: Sequence[int]
) -> dict[Form, tuple[int, ...]]:
    """The distinct forms that the predicate takes, each with its heads."""
    extents = extents_of(batch)
    groups: dict[Form, tuple[int, ...]] = {}
    for alike in [(head,) for head in heads] if ir.HEAD in ir.walk(predicate) else [tuple(heads)]:
        head = alike[0] if alike else 0
        form = form_of(on_head(predicate, batch, head) if batch.tables else predicate, head, extents)
        groups[form] = groups.get(form, ()) + alike
    return groups


def rule_out_all(layer: Layer, index: KeyIndex) -> None:
    """Raise PatternError if the predicate does. Links are read only where they decide that."""
    batch = index.batch
    for form, heads in forms_by_heads(
        on_batch(layer.predicate, layer, batch), batch, range(batch.heads)
    ).items():
        for fault in form.faults:
            rule_out(fault, layer, index, heads)


def rule_out(fault: Fault, layer: Layer, index: KeyIndex, heads: tuple[int, ...]) -> None:
    """Raise PatternError if a pair of the batch meets the fault, which is in normal form."""
    try:
        failing = passes_of(fault.where, layer, index, heads)
    except PatternError as error:
        doubt = f"cannot rule out {fault.cause} in `{expression_text(fault.operation)}`"
        raise PatternError(f"layer {layer.number}: {doubt}; any range must come before it. {error}") from None
    if failing:
        raise PatternError(_explain(fault, failing[0], layer, index.batch))


def _explain(fault: Fault, failing: Pass, layer: Layer, batch: Batch) -> str:
    query = int(np.argmax(failing.keys_per_query() > 0))
    key = int(np.argmax(failing.visible(query, np.arange(len(failing.keys)))))
    pair, head = (
        Pairs(batch.queries, batch.keys, failing.queries[query], failing.keys[key], batch.tables),
        failing.heads[0],
    )
    i, j, row, slot = (evaluate(each, pair) for each in (ir.QUERY, ir.KEY, ir.ROW, ir.Slot("i")))
    where = (
        f"at i={i}, j={j}, h={head}" + f", b={row}" * (batch.rows > 1) + f" (slot {slot})" * int(slot != i)
    )
    if fault.cause.startswith(OUT_OF_RANGE):
        where += f", where it is {evaluate(ir.substitute(fault.operation, ir.HEAD, ir.Const(head)), pair)}"
    return f"layer {layer.number}: {fault.cause} in `{expression_text(fault.operation)}` {where}"


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Derived = TypeVar("Derived", bound=Sized)

_OBJECT_BYTES = 8192  # roughly the Python objects around a workload's arrays


class Workload:
    """Which queries see which keys. Layers that differ in options alone share one, so read none here."""

    def __init__(self, layer: Layer, batch: Batch) -> None:
        self.layer = layer
        self.batch = batch
        self.nbytes = batch.nbytes + _OBJECT_BYTES
        self.checked: WeakSet[object] = WeakSet()  # the compiled scores that raise on none of its pairs
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def plan(self) -> Plan:
        """Made on first use: the reference never asks for it."""
        return self.derive(Plan, lambda: run_time_plan(self.layer, self.batch))

    @cached_property
    def extents(self) -> Extents:
        """For scores. Positions are rounded up less than for plans, so that their products fit 32 bits."""
        return extents_of(self.batch, position_bits=10)

    def derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """`make()`, computed once and kept with the workload: tile lists, copies on a device."""
        if key not in self._derived:
            made = make()
            if self._derived.setdefault(key, made) is made:
                self.nbytes += made.nbytes
        return self._derived[key]
