"""Compiles a layer's score, softcap and ALiBi into a `Program`, and checks that it cannot raise.

A **table** here is an input that the score reads straight from the caller's tensor, such as a learned bias.
Integers for each token are not tables: they come with the batch. A program depends on the tables' shapes and
on ranges of values (`Extents`), never on the values, so similar calls share one.

Kernels clamp indices and never raise. So the score's **faults**, such as an index out of range, are ruled out
beforehand, by the planner, on the pairs that the layer sees.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.inputs import InputAxes, Use
from attnspec.compiler.ir import FIRST_QUERY
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.planner import forms_by_heads, rule_out
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.score.lowering import SLOPES, Lowering, compose
from attnspec.compiler.score.program import Program, differentiate
from attnspec.compiler.simplify.bounds import Ranges, any_element, widen
from attnspec.compiler.simplify.faults import Fault, possible_faults
from attnspec.compiler.simplify.forms import Extents, on_batch, ranges_of, slot_in_call, with_shapes

ALL_TOKENS = -2  # in a shape, beside QUERIES_ONLY: any other axis that only a bare `i` or `j` reads


class Score:
    """A layer's `with score`. It hashes by identity, since a tree would be hashed anew in every call."""

    def __init__(self, layer: Layer) -> None:
        assert layer.options.score is not None
        self.expression = layer.options.score
        self.layer_number = layer.number
        axes = layer.input_axes
        self.axes: Mapping[str, InputAxes] = {name: axes[name] for name in layer.inputs_for(Use.SCORE)}


class Table(NamedTuple):
    """All that a program and its faults depend on, of an input that the batch does not hold."""

    name: str
    shape: tuple[int, ...]
    extent: tuple[int, int] | None  # its least and its greatest integer; None if it is floating point


@dataclass(frozen=True, eq=False)
class Compiled:
    """A score's program, with what is left to check on a batch."""

    program: Program
    faults: tuple[Fault, ...]  # still to be ruled out on the pairs that are seen
    fault_tables: frozenset[str]  # whose values those depend on
    batch_size: int


@lru_cache(maxsize=4096)
def compile_score(
    score: Score | None,
    softcap: bool,
    alibi: bool,
    batch_size: int,
    heads: int,
    tables: tuple[Table, ...],
    extents: Extents,
    learned: tuple[str, ...] | None,
    cached: tuple[str, ...] | None = None,
) -> Compiled:
    """Returns the program of the whole score. `score` is None for a layer without `with score`.

    `learned` is None for the forward pass, and else names the tables whose gradients are wanted.
    `cached` is None outside a decoding step, and else names the inputs that the cache has for each token.
    """
    if alibi:
        tables += (Table(SLOPES, (heads,), None),)
    shapes = {table.name: table.shape for table in tables}
    floating = {table.name for table in tables if table.extent is None}
    known = ranges_with_tables(extents, tables, batch_size, heads)

    def from_tables(node: Any) -> Any:
        """Makes `x[i]` read the table `x`, if it is one, and not the batch."""
        is_table = isinstance(node, ir.Lookup) and node.name in shapes
        return ir.as_element(node) if is_table else ir.map_children(node, from_tables)

    expression = compose(score.expression if score else None, softcap, alibi)
    _refuse_floating_indices(expression, floating)
    slot = slot_in_call([name for name, *_ in extents], FIRST_QUERY)
    expression = with_shapes(from_tables(expression), shapes, heads, slot)
    faults = tuple(dict.fromkeys(possible_faults(expression, known, floating)))
    read = {node.name for fault in faults for node in ir.walk(fault.where) if isinstance(node, ir.Element)}

    lowering = Lowering(floating, known, cached)
    value = lowering.real(expression)
    grad_qk = None
    if learned is not None:
        numbers = {number for number, name in enumerate(lowering.tables) if name in learned}
        grad_qk = differentiate(lowering.code, value, numbers)
    program = lowering.program(value, grad_qk, hides=score is not None)
    return Compiled(program, faults, frozenset(read), batch_size)


def ranges_with_tables(extents: Extents, tables: Iterable[Table], batch_size: int, heads: int) -> Ranges:
    """Returns the range of every integer that a program may read."""
    known = ranges_of(extents)
    for table in tables:
        if table.extent:
            known[any_element(table.name)] = widen(*map(float, table.extent))
    known[ir.ROW] = (0.0, batch_size - 1.0)
    known[ir.HEAD] = (0.0, heads - 1.0)
    known[FIRST_QUERY] = known[ir.QUERY]
    return known


def rule_out_faults(
    compiled: Compiled, work: Workload, tables: Mapping[str, Ints], first_query: int, layer_number: int
) -> None:
    """Raises PatternError if a pair that is seen meets one of the score's faults."""
    if not (len(work.batch.queries) and len(work.batch.keys)):
        return
    layer = replace(work.layer, number=layer_number)  # the workload may be shared with another layer
    seen = on_batch(work.layer.predicate, work.layer, work.batch)
    batch = replace(work.batch, tables={**work.batch.tables, **tables})
    for fault in compiled.faults:
        where = ir.substitute(fault.where, FIRST_QUERY, ir.Const(first_query))
        operation = ir.substitute(fault.operation, FIRST_QUERY, ir.Const(first_query))
        parts: Iterable[Batch] = [batch]
        if batch.rows == 1 and ir.ROW in ir.walk(where):  # rows that share a plan still differ in `b`
            parts = (_as_row(batch, row) for row in range(compiled.batch_size))
        for part in parts:
            for form, heads in forms_by_heads(ir.And((seen, where)), part, range(batch.heads)).items():
                rule_out(Fault(fault.cause, operation, form.predicate), layer, KeyIndex(part), heads)


def _as_row(batch: Batch, row: int) -> Batch:
    """Returns a batch of one row with that row's number changed."""
    queries, keys = (replace(side, row=side.row + row) for side in (batch.queries, batch.keys))
    return replace(batch, queries=queries, keys=keys, rows=row + 1)


def _refuse_floating_indices(score: ir.Expr, floating: Container[str]) -> None:
    for node in ir.walk(score):
        for index in node.indices if isinstance(node, ir.Element) else ():
            reads = (part.name for part in ir.walk(index) if isinstance(part, ir.Lookup | ir.Element))
            if name := next((name for name in reads if name in floating), None):
                raise ValueError(
                    f"input '{name}' is floating point; expected integers, since index "
                    f"`{expression_text(index)}` of `{expression_text(node)}` reads it"
                )
