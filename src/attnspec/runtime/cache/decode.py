"""Plans for steps: short cached calls, in which a backend finds each query's keys with no help from the host.

`compiler/decode` makes a plan from a layer's pattern and from bounds on all that the pattern reads: the
positions, and the values of its inputs. The bounds are powers of two, so one plan serves many steps. Here
plans are kept, and bound to each call's tensors. layer.py hands the result to the backend's `decode`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import links
from attnspec.backends.interface import BoundStep
from attnspec.backends.score import table_shape, with_tables
from attnspec.backends.upload import Table
from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT
from attnspec.compiler.decode import Heads, Searched, StepPlan, plan_step
from attnspec.compiler.inputs import Use
from attnspec.compiler.program import Program
from attnspec.compiler.score import TableSpec, compile_score
from attnspec.runtime.call import Call, Pattern

_LEAST_BITS = 12  # so that small values share their programs
_SCANNED_VALUES = 2**12  # of a table on the CPU. A larger one is bounded by its dtype, if that will do
_MOST_PLANS = 16  # for a layer; an input that grows at every step would make ever more


class KeyStore(Protocol):
    """What a step's plan needs to know of the keys. `BlockTable` has these."""

    table_heads: list[list[int]]  # each table's KV heads
    inputs: tuple[str, ...]  # those that are kept beside each key
    input_bits: dict[str, int]


class _Bounds(NamedTuple):
    """All that a step's plan depends on, beside its layer and block table."""

    table_count: int  # it grows whenever `Cache.drop` splits a table
    position_bits: int
    batch_size: int
    has_softcap: bool
    pattern_tables: tuple[TableSpec, ...]  # the inputs that the pattern indexes
    score_tables: tuple[TableSpec, ...]
    heads_per_list: tuple[int, ...]  # for each term of links, how many heads share a list of them
    input_bits: tuple[int, ...]  # for each input that is cached with the keys


class CompiledStep(NamedTuple):
    """A step's plan and its score's program, without their tensors."""

    plan: StepPlan
    score: Program
    query_blocks: frozenset[tuple[int, int]]  # a term of links, and the queries that share a row of its table


class StepBinder:
    """Keeps one layer's plans for steps. A new one is made only when a size or a value needs more bits."""

    def __init__(self, pattern: Pattern, store: KeyStore) -> None:
        self._pattern = pattern
        self._store = store
        self._compiled: dict[Hashable, CompiledStep | None] = {}

    # A prompt may never be followed by a step, so these three wait for one.
    @cached_property
    def _indexed(self) -> tuple[str, ...]:
        return self._pattern.layer.inputs_for(Use.INDEX)

    @cached_property
    def _terms(self) -> list[ir.AnyLinks]:
        return [term.links for term in self._pattern.layer.link_terms]

    @cached_property
    def _is_possible(self) -> bool:
        """An input that is read both by token and by another index comes whole, and is cut on the host."""
        pattern = self._pattern
        return all(pattern.inputs[name].is_per_token for name in pattern.layer.inputs_for(Use.TOKEN))

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("cache step binder", self._pattern, self._store)

    def compile(
        self, call: Call, inputs: Mapping[str, Tensor], end: int, may_wait: bool
    ) -> CompiledStep | None:
        """Returns a plan for columns up to `end`, or None if only the planner can take the call.

        `inputs` are those with an integer for each token. Off the CPU, and in a large table, values are
        bounded by their dtype. They are read only if that could overflow, and it `may_wait` for the device.
        """
        if not self._is_possible:
            return None
        compiled = self._find(call, inputs, end, reads_values=False)
        if compiled is None and may_wait:
            compiled = self._find(call, inputs, end, reads_values=True)
        return compiled

    def bind(self, compiled: CompiledStep, call: Call) -> BoundStep:
        """Returns the plan with the call's tables, as the backend takes it."""
        q = call.q
        scoring = call.scoring
        plan = compiled.plan
        link_tables = [_table_of(term, call) for term in plan.terms]
        inputs = {**scoring.inputs, **call.batch.inputs}  # a check of the score reads its tables
        conditions = [with_tables(condition, inputs, q, scoring) for condition in plan.conditions]
        score = with_tables(compiled.score, scoring.inputs, q, scoring)
        return BoundStep(plan, score, tuple(conditions), tuple(link_tables), self._pattern.layer.number)

    def needs_check(self, compiled: CompiledStep, call: Call, end: int) -> bool:
        """Returns whether the kernel may find a fault for the host to report, in columns up to `end`."""
        for term, query_block in compiled.query_blocks:
            node = compiled.plan.terms[term]
            if isinstance(node, ir.Links) and not isinstance(node, ir.Top):
                rows = call.scoring.links[node.table].shape[-2]
                has_row_for_each_query = rows == call.q.shape[2] and query_block == 1
                if rows * query_block < end and not has_row_for_each_query:  # the table may be too short
                    return True
        return bool(compiled.plan.checks)

    def _find(
        self, call: Call, inputs: Mapping[str, Tensor], end: int, reads_values: bool
    ) -> CompiledStep | None:
        """Returns the plan for the call's bounds, which is made if it is new."""
        scoring = call.scoring
        batch_size, heads, count, _ = call.q.shape
        bits = self._store.input_bits
        if inputs:
            bits = bits | {
                name: max(bits[name], _bits(x, reads_values or x.is_cpu)) for name, x in inputs.items()
            }

        def describe(name: str, table: Tensor) -> TableSpec:
            is_quick = table.is_cpu and table.numel() <= _SCANNED_VALUES
            extent = None if table.is_floating_point() else _extent(_bits(table, reads_values or is_quick))
            return TableSpec(name, table_shape(table, self._pattern.input_axes[name], count), extent)

        # A plain tuple in the order of `_Bounds`: it is quicker to make, and every step makes one.
        bounds = (
            len(self._store.table_heads),
            max(end.bit_length(), _LEAST_BITS),
            batch_size,
            bool(scoring.softcap),
            tuple([describe(name, call.batch.inputs[name]) for name in self._indexed]),
            tuple([describe(name, table) for name, table in scoring.inputs.items()]),
            tuple([_heads_per_list(node, scoring.links, heads) for node in self._terms]),
            tuple(bits.values()),
        )
        if bounds not in self._compiled:
            if len(self._compiled) > _MOST_PLANS:
                self._compiled.clear()
            self._compiled[bounds] = self._compile(call, _Bounds(*bounds))
        compiled = self._compiled[bounds]
        if compiled is not None:
            self._store.input_bits = bits
        return compiled

    def _compile(self, call: Call, bounds: _Bounds) -> CompiledStep | None:
        store = self._store
        heads = call.q.shape[1]
        input_bits = zip(store.input_bits, bounds.input_bits, strict=True)
        extents = (
            ("", 0, 2**bounds.position_bits),  # positions have no name
            (OWN_SLOT, 0, 2**bounds.position_bits),
            *((name, *_extent(bits)) for name, bits in input_bits),
        )
        score = compile_score(
            call.scoring.score,
            bounds.has_softcap,
            call.scoring.alibi,
            bounds.batch_size,
            heads,
            bounds.score_tables,
            extents,
            None,
            store.inputs,
        )
        table_of = {kv_head: table for table, group in enumerate(store.table_heads) for kv_head in group}
        head_tables = tuple(table_of[head * len(table_of) // heads] for head in range(heads))
        by_name = {table.name: table for table in (*bounds.pattern_tables, *bounds.score_tables)}
        plan = plan_step(
            self._pattern.layer,
            Heads(head_tables, len(store.table_heads) - 1, bounds.heads_per_list),
            bounds.batch_size,
            tuple(by_name.values()),
            extents,
            store.inputs,
            tuple(fault.where for fault in score.faults),
        )
        if not plan:
            return None
        blocks = {(linked.term, linked.query_block) for group in plan.groups for linked in group.linked}
        return CompiledStep(plan, score.program, frozenset(blocks))


def _table_of(term: ir.AnyLinks | Searched, call: Call) -> Tensor | None:
    """Returns a term's table on q's device, if it has one."""
    if isinstance(term, ir.Links):
        return links.placed(term.table, call.scoring.links[term.table], call.q)
    if isinstance(term, Searched) and term.offsets is not None:
        return _offsets_on(term, call.q.device).use()
    return None


@lru_cache(maxsize=1024)
def _offsets_on(term: Searched, device: torch.device) -> Table:
    with torch.inference_mode(False):
        return Table(torch.from_numpy(term.offsets), device)


def bits_of(least: int, most: int) -> int:
    """Returns a number of bits, without the sign, that holds all the integers from `least` to `most`."""
    return max(int(least).bit_length(), int(most).bit_length(), _LEAST_BITS)


def _bits(integers: Tensor, reads_values: bool) -> int:
    """Returns bits enough for the tensor: for its values where they may be read, and else for its dtype."""
    if not reads_values:
        return max(8 * integers.element_size() - integers.dtype.is_signed, _LEAST_BITS)
    # For a few values, Python is quicker than a torch op.
    values = (integers.flatten() if integers.numel() <= 64 else torch.stack(integers.aminmax())).tolist()
    return bits_of(min(values, default=0), max(values, default=0))


def _extent(bits: int) -> tuple[int, int]:
    return -(2**bits), 2**bits


def _heads_per_list(node: ir.Links | ir.Random, tables: Mapping[str, Tensor], heads: int) -> int:
    """Returns how many consecutive query heads get the same links from that term."""
    if isinstance(node, ir.Random | ir.Top):
        return 1
    table = tables[node.table]
    return heads if table.ndim == 2 else heads // table.shape[1]
