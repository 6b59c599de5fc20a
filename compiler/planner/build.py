"""The planner's entry points: from a layer and a batch to a plan (`compiler/plan/passes.py`).

`build_plan` makes passes of the whole predicate, links included, as analyses want. `run_time_plan` leaves out
the links that kernels follow by themselves. A `Workload` keeps that plan for as long as its batch is in use.
Both first **rule out** the predicate's faults, such as a division by zero: "it raises here" is a predicate
too (`simplify/faults.py`), which must plan to nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, TableNeeded
from attnspec.compiler.batch.links import check_link_count
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Draws, LinkedPass, Pass, Plan
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import KeyIndex, block_size, draw_arguments
from attnspec.compiler.planner.passes import passes_of, passes_of_all
from attnspec.compiler.planner.trees import Levels
from attnspec.compiler.printer import expression_text
from attnspec.compiler.rewriting import split_links
from attnspec.compiler.simplify.evaluate import Pairs, evaluate
from attnspec.compiler.simplify.faults import OUT_OF_RANGE, Fault
from attnspec.compiler.simplify.forms import Extents, NormalForm, extents_of, form_of, on_batch, on_head

_MAX_SUBTRACTED = 8  # intervals; a pass with more is tested pair by pair

_OBJECT_BYTES = 8192  # roughly the Python objects around a workload's arrays


class Sized(Protocol):
    """Anything that knows its memory, which counts against the limit on cached workloads."""

    @property
    def nbytes(self) -> int: ...


Derived = TypeVar("Derived", bound=Sized)


class Workload:
    """A layer on one batch, with its plan and whatever backends derive from that.

    Layers that differ in their options alone share one, so never read `layer.options` through it. With
    `heads`, the plan has only those query heads, and a backend's results on the others mean nothing.
    """

    def __init__(self, layer: Layer, batch: Batch, heads: Sequence[int] | None = None) -> None:
        self.layer = layer
        self.batch = batch
        self.heads = heads
        # A kernel follows a link within one document, so each level of a tree is a part (`trees.py`).
        self.has_parts = bool(
            batch.keys.forest and len(batch.queries) and len(batch.keys) and layer.link_terms
        )
        self.nbytes = batch.nbytes + _OBJECT_BYTES
        self.checked: WeakSet[object] = WeakSet()  # the compiled scores that raise on none of its pairs
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def plan(self) -> Plan:
        """The plan that kernels run. It is made on first use, since the reference never asks for it."""
        return self.derive(Plan, lambda: run_time_plan(self.layer, self.batch, self.heads))

    @property
    def parts(self) -> Sequence[Workload]:
        """The workloads whose plans kernels run: this one alone, unless it `has_parts`."""
        return self._levels if self.has_parts else (self,)

    @cached_property
    def _levels(self) -> list[Workload]:
        parts = [Workload(self.layer, batch, self.heads) for batch in Levels.of(self.batch).batches]
        self.nbytes += sum(part.batch.nbytes + part.plan.nbytes for part in parts)
        return parts

    @cached_property
    def extents(self) -> Extents:
        """The batch's ranges of values, for scores: tight enough that products of positions fit 32 bits."""
        return extents_of(self.batch, position_bits=10)

    def derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Returns `make()`, computed once and kept with the workload: tile lists, or copies on a device."""
        if key not in self._derived:
            made = make()
            if self._derived.setdefault(key, made) is made:  # another thread may have been first
                self.nbytes += made.nbytes
        return self._derived[key]


def build_plan(layer: Layer, batch: Batch, heads: Sequence[int] | None = None) -> Plan:
    """Plans `heads`, by default all. Raises PatternError if the predicate raises on a pair of the batch."""
    if not len(batch.queries) or not len(batch.keys):
        return Plan(batch, ())
    predicate = on_batch(layer.predicate, layer, batch)
    groups = forms_by_heads(predicate, batch, range(batch.heads) if heads is None else heads)
    index = KeyIndex(batch)
    for form, group in groups.items():
        for fault in form.faults:
            rule_out(fault, layer, index, group)
    return Plan(batch, tuple(_passes_of_forms(groups, layer, index)))


def _passes_of_forms(groups: dict[NormalForm, tuple[int, ...]], layer: Layer, index: KeyIndex) -> list[Pass]:
    return passes_of_all([(form.predicate, heads) for form, heads in groups.items()], layer, index)


def run_time_plan(layer: Layer, batch: Batch, heads: Sequence[int] | None = None) -> Plan:
    """Returns the plan that kernels run: passes for the fixed part, and linked passes for `link_terms`.

    The batch need not hold the tables of those terms.
    """
    if not (layer.link_terms and len(batch.queries) and len(batch.keys)):
        return build_plan(layer, batch, heads)
    if batch.keys.forest is not None:
        raise ValueError(
            f"with parents, the pairs of layer {layer.number} depend on its links: give them all"
        )
    index = KeyIndex(batch)
    heads = range(batch.heads) if heads is None else heads
    may_raise = False
    try:
        rule_out_all(layer, index)
    except TableNeeded:
        may_raise = True

    def plan(condition: ir.Condition) -> list[Pass]:
        return _passes_of_forms(forms_by_heads(on_batch(condition, layer, batch), batch, heads), layer, index)

    fixed, terms = split_links(layer.predicate)
    fixed_passes = plan(fixed)
    # A term must not show what the fixed part shows already, nor what is outside its own ranges.
    hiding = [[*fixed_passes, *plan(ir.Not(term.within))] for term in terms]
    nodes = [on_batch(term.links, layer, batch) for term in terms]
    groups: dict[tuple[tuple[ir.AnyLinks, tuple[Pass, ...]], ...], list[int]] = {}
    for head in heads:
        head_terms = tuple(
            (on_head(node, batch, head), tuple(part for part in passes if head in part.heads))
            for node, passes in zip(nodes, hiding, strict=True)
        )
        groups.setdefault(head_terms, []).append(head)

    linked: list[LinkedPass] = []
    for head_terms, group in groups.items():
        earlier: tuple[LinkedPass, ...] = ()
        for node, hidden in head_terms:
            of_term = _linked_passes(node, hidden, tuple(group), layer, index)
            earlier += tuple([replace(part, earlier=earlier) for part in of_term])
        linked += earlier
    return Plan(batch, tuple(fixed_passes), tuple(linked), may_raise)


def _linked_passes(
    node: ir.AnyLinks, hiding: Sequence[Pass], heads: tuple[int, ...], layer: Layer, index: KeyIndex
) -> Iterator[LinkedPass]:
    """Yields a term's pass, less the pairs of `hiding`; several if blocks differ in size by document."""
    queries, tables = index.batch.queries, index.batch.tables
    allowed = index.narrowed(index.whole, ir.And((index.on_path,)))
    outside = []
    for part in hiding:
        hidden = _in_batch_order(part, index)
        if hidden is None:
            outside.append(part)
        else:
            allowed &= hidden.complement(index.whole)
    block = block_size(node.block, queries, tables)
    source: ir.Links | Draws
    if isinstance(node, ir.Links):
        source = node
        query_block = block_size(node.query_block, queries, tables)
    else:
        source = Draws(layer.number, *draw_arguments(node, layer, queries, tables))
        query_block = block
    starts = np.flatnonzero(np.diff(queries.document, prepend=-1))
    for sizes in sorted({*zip(block[starts].tolist(), query_block[starts].tolist(), strict=True)}):
        # The queries of documents with other sizes get empty intervals.
        hi = np.where((block == sizes[0]) & (query_block == sizes[1]), allowed.hi, allowed.lo)
        if (allowed.lo < hi).any():
            if isinstance(source, Draws):
                check_link_count(int(source.links.max()))
            yield LinkedPass(heads, source, *sizes, allowed.lo, hi, tuple(outside), ())


def _in_batch_order(part: Pass, index: KeyIndex) -> Intervals | None:
    """Returns a pass's pairs for all the batch's queries, if they are a few intervals of the keys' order."""
    if part.mask is not None or len(part.lo) > _MAX_SUBTRACTED or (np.diff(part.keys) != 1).any():
        return None
    lo, hi = np.tile(index.whole.lo, (2, len(part.lo), 1))
    for step in range(len(part.lo)):
        lo[step, part.queries] = part.lo[step] + part.keys[0]
        hi[step, part.queries] = part.hi[step] + part.keys[0]
    return Intervals(lo, hi)


def forms_by_heads(
    predicate: ir.Condition, batch: Batch, heads: Sequence[int]
) -> dict[NormalForm, tuple[int, ...]]:
    """Returns the distinct normal forms that the predicate takes on these heads, each with its heads."""
    extents = extents_of(batch)
    groups: dict[NormalForm, tuple[int, ...]] = {}
    reads_head = ir.HEAD in ir.walk(predicate)
    for alike in [(head,) for head in heads] if reads_head else [tuple(heads)]:
        head = alike[0] if alike else 0
        form = form_of(on_head(predicate, batch, head) if batch.tables else predicate, head, extents)
        groups[form] = groups.get(form, ()) + alike
    return groups


def rule_out_all(layer: Layer, index: KeyIndex) -> None:
    """Raises PatternError if the predicate raises on a pair. Links are read only where they decide that."""
    batch = index.batch
    predicate = on_batch(layer.predicate, layer, batch)
    for form, heads in forms_by_heads(predicate, batch, range(batch.heads)).items():
        for fault in form.faults:
            rule_out(fault, layer, index, heads)


def rule_out(fault: Fault, layer: Layer, index: KeyIndex, heads: tuple[int, ...]) -> None:
    """Raises PatternError if a pair of the batch meets the fault, which is in normal form."""
    try:
        failing = passes_of(fault.where, layer, index, heads)
    except PatternError as error:
        doubt = f"cannot rule out {fault.cause} in `{expression_text(fault.operation)}`"
        raise PatternError(f"layer {layer.number}: {doubt}; any range must come before it. {error}") from None
    if failing:
        raise PatternError(_explain(fault, failing[0], layer, index.batch))


def _explain(fault: Fault, failing: Pass, layer: Layer, batch: Batch) -> str:
    """Returns the message for a fault, with the first pair of a pass that meets it."""
    query = int(np.argmax(failing.keys_per_query() > 0))
    key = int(np.argmax(failing.visible(query, np.arange(len(failing.keys)))))
    pair = Pairs(batch.queries, batch.keys, failing.queries[query], failing.keys[key], batch.tables)
    head = failing.heads[0]
    i, j, row, slot = (evaluate(node, pair) for node in (ir.QUERY, ir.KEY, ir.ROW, ir.Slot("i")))
    where = f"at i={i}, j={j}, h={head}"
    if batch.rows > 1:
        where += f", b={row}"
    if slot != i:
        where += f" (slot {slot})"
    if fault.cause.startswith(OUT_OF_RANGE):
        where += f", where it is {evaluate(ir.at_head(fault.operation, head), pair)}"
    return f"layer {layer.number}: {fault.cause} in `{expression_text(fault.operation)}` {where}"
