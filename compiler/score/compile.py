"""From a layer's score and a call's inputs to a program. Scores are no part of a plan's identity."""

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


def refuse_floating_indices(score: ir.Expr, floating: Container[str]) -> None:
    for node in ir.walk(score):
        for index in node.indices if isinstance(node, ir.Element) else ():
            reads = (part.name for part in ir.walk(index) if isinstance(part, ir.Lookup | ir.Element))
            if name := next((name for name in reads if name in floating), None):
                raise ValueError(
                    f"input '{name}' is floating point; expected integers, since index "
                    f"`{expression_text(index)}` of `{expression_text(node)}` reads it"
                )


ALL_TOKENS = -2  # in a shape, beside QUERIES_ONLY: any other axis that only a bare `i` or `j` reads


class Score:
    """A layer's `with score`. It hashes by identity, since a tree would be hashed anew in every call."""

    def __init__(self, layer: Layer) -> None:
        assert layer.options.score is not None
        self.expression, self.layer_number = layer.options.score, layer.number
        axes = layer.input_axes
        self.axes: Mapping[str, InputAxes] = {name: axes[name] for name in layer.inputs_for(Use.SCORE)}


class Table(NamedTuple):
    """All that a program and its faults depend on, of an input that the batch does not hold."""

    name: str
    shape: tuple[int, ...]
    extent: tuple[int, int] | None  # its least and its greatest integer; None if it is floating point


@dataclass(frozen=True, eq=False)
class Compiled:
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
    """`learned` is None for the forward pass, and else names the tables whose gradients are wanted.

    `cached` is as in `Lowering`.
    """
    tables += (Table(SLOPES, (heads,), None),) if alibi else ()
    shapes, floating = {x.name: x.shape for x in tables}, {x.name for x in tables if x.extent is None}
    known = ranges_with_tables(extents, tables, batch_size, heads)

    def from_tables(node: Any) -> Any:
        is_table = isinstance(node, ir.Lookup) and node.name in shapes
        return ir.as_element(node) if is_table else ir.map_children(node, from_tables)

    expression = compose(score.expression if score else None, softcap, alibi)
    refuse_floating_indices(expression, floating)
    slot = slot_in_call([name for name, *_ in extents], FIRST_QUERY)
    expression = with_shapes(from_tables(expression), shapes, heads, slot)
    faults = tuple(dict.fromkeys(possible_faults(expression, known, floating)))
    read = {node.name for fault in faults for node in ir.walk(fault.where) if isinstance(node, ir.Element)}

    lowering = Lowering(floating, known, cached)
    value, grad_qk = lowering.real(expression), None
    if learned is not None:
        numbers = {number for number, name in enumerate(lowering.tables) if name in learned}
        grad_qk = differentiate(lowering.code, value, numbers)
    return Compiled(lowering.program(value, grad_qk, bool(score)), faults, frozenset(read), batch_size)


def ranges_with_tables(extents: Extents, tables: Iterable[Table], batch_size: int, heads: int) -> Ranges:
    known = ranges_of(extents) | {
        any_element(x.name): widen(*map(float, x.extent)) for x in tables if x.extent
    }
    return known | {
        ir.ROW: (0.0, batch_size - 1.0),
        ir.HEAD: (0.0, heads - 1.0),
        FIRST_QUERY: known[ir.QUERY],
    }


def rule_out_faults(
    compiled: Compiled, work: Workload, tables: Mapping[str, Ints], first_query: int, layer_number: int
) -> None:
    """Raise PatternError if a pair that is seen meets one of its faults."""
    if not (len(work.batch.queries) and len(work.batch.keys)):
        return
    layer, seen = (
        replace(work.layer, number=layer_number),
        on_batch(work.layer.predicate, work.layer, work.batch),
    )
    batch = replace(work.batch, tables={**work.batch.tables, **tables})
    for fault in compiled.faults:
        where = ir.substitute(fault.where, FIRST_QUERY, ir.Const(first_query))
        operation = ir.substitute(fault.operation, FIRST_QUERY, ir.Const(first_query))
        is_by_row = batch.rows == 1 and ir.ROW in ir.walk(where)  # rows that share a plan differ in `b`
        for each in (_as_row(batch, row) for row in range(compiled.batch_size)) if is_by_row else (batch,):
            for form, heads in forms_by_heads(ir.And((seen, where)), each, range(batch.heads)).items():
                rule_out(Fault(fault.cause, operation, form.predicate), layer, KeyIndex(each), heads)


def _as_row(batch: Batch, row: int) -> Batch:
    queries, keys = (replace(side, row=side.row + row) for side in (batch.queries, batch.keys))
    return replace(batch, queries=queries, keys=keys, rows=row + 1)
