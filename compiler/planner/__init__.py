"""From a layer and a batch to a plan. It reads the predicate alone, never a pattern's name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch
from attnspec.compiler.ir.errors import PatternError
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass, Plan
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.passes import passes_of
from attnspec.compiler.simplify.evaluate import Pairs, evaluate
from attnspec.compiler.simplify.faults import OUT_OF_RANGE, Fault
from attnspec.compiler.simplify.forms import Form, extents_of, form_of
from attnspec.compiler.simplify.indices import on_batch, on_head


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
