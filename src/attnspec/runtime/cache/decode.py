"""A short call, which the backend takes by itself: it writes the new keys and finds each query's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import links
from attnspec.backends.cache import BoundStep
from attnspec.backends.score import table_shape, with_tables
from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT
from attnspec.compiler.decode import Heads, StepPlan, plan_step
from attnspec.compiler.inputs import Use
from attnspec.compiler.score import Table, compile_score
from attnspec.compiler.score.program import Program
from attnspec.runtime.cache.block_table import BlockTable
from attnspec.runtime.call import Call, Pattern

_LEAST_BITS = 12  # so that small values share their programs


class _Compiled(NamedTuple):
    plan: StepPlan
    score: Program
    query_blocks: frozenset[tuple[int, int]]  # each with its term


class StepBinder:
    """One layer's plan for steps. It is made again only when a size or a value needs more bits."""

    def __init__(self, pattern: Pattern, store: BlockTable) -> None:
        self._pattern, self._store = pattern, store
        layer = pattern.layer
        self._indexed = layer.inputs_for(Use.INDEX)
        self._terms = [term.links for term in layer.link_terms]
        # An input that is read both by token and by another index comes whole, and is cut on the host.
        self._is_possible = all(pattern.inputs[name].is_per_token for name in layer.inputs_for(Use.TOKEN))
        self._compiled: dict[Any, _Compiled | None] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("cache step binder", self._pattern, self._store)

    def compile(self, call: Call, inputs: Mapping[str, Tensor], end: int, may_wait: bool) -> _Compiled | None:
        """For columns up to `end`, with these inputs for each token. None if only the planner can do it.

        Off the CPU, values are looked at only if those of their dtype could overflow, and it `may_wait`.
        """
        if not self._is_possible:
            return None
        found = self._compile(call, inputs, end, looks=False)
        return self._compile(call, inputs, end, looks=True) if found is None and may_wait else found

    def bind(self, compiled: _Compiled, call: Call) -> BoundStep:
        q, scoring, plan = call.q, call.scoring, compiled.plan
        tables = (
            links.placed(x.table, scoring.links[x.table], q) if isinstance(x, ir.Links) else None
            for x in plan.terms
        )
        inputs = {**scoring.inputs, **call.batch.inputs}  # a check of the score reads its tables
        conditions = tuple([with_tables(each, inputs, q, scoring) for each in plan.conditions])
        score = with_tables(compiled.score, scoring.inputs, q, scoring)
        return BoundStep(plan, score, conditions, tuple(tables), self._pattern.layer.number)

    def needs_check(self, compiled: _Compiled, call: Call, end: int) -> bool:
        """Whether the kernel may find something for the host to look at."""
        for term, query_block in compiled.query_blocks:
            node = compiled.plan.terms[term]
            if isinstance(node, ir.Links) and not isinstance(node, ir.Top):
                rows = call.scoring.links[node.table].shape[-2]
                if rows * query_block < end and (rows != call.q.shape[2] or query_block != 1):
                    return True
        return bool(compiled.plan.checks)

    def _compile(self, call: Call, inputs: Mapping[str, Tensor], end: int, looks: bool) -> _Compiled | None:
        scoring, store, (batch_size, heads, count, _) = call.scoring, self._store, call.q.shape
        bits = store.input_bits
        if inputs:
            bits = bits | {name: max(bits[name], _bits(x, looks)) for name, x in inputs.items()}

        def describe(name: str, x: Tensor) -> Table:
            extent = None if x.is_floating_point() else _extent(_bits(x, looks))
            return Table(name, table_shape(x, self._pattern.input_axes[name], count), extent)

        of_pattern = tuple([describe(name, call.batch.inputs[name]) for name in self._indexed])
        of_score = tuple([describe(name, x) for name, x in scoring.inputs.items()])
        sharing = tuple([_sharing(node, scoring.links, heads) for node in self._terms])
        reach = max(end.bit_length(), _LEAST_BITS)
        key = reach, batch_size, bool(scoring.softcap), of_pattern, of_score, sharing, *bits.values()
        if key not in self._compiled:
            extents = (
                ("", 0, 2**reach),
                (OWN_SLOT, 0, 2**reach),
                *((x, *_extent(n)) for x, n in bits.items()),
            )
            score = compile_score(
                scoring.score,
                bool(scoring.softcap),
                scoring.alibi,
                batch_size,
                heads,
                of_score,
                extents,
                None,
                store.inputs,
            )
            of_heads = store.contents.tables.heads.shape[1]
            table_of = {head: table for table, own in enumerate(store.table_heads) for head in own}
            tables = tuple(table_of[head * of_heads // heads] for head in range(heads))
            described = tuple({x.name: x for x in (*of_pattern, *of_score)}.values())
            faults = tuple(fault.where for fault in score.faults)
            where = Heads(tables, len(store.table_heads) - 1, sharing)
            plan = plan_step(self._pattern.layer, where, batch_size, described, extents, store.inputs, faults)
            if len(self._compiled) > 16:  # as with an input that grows at every step
                self._compiled.clear()
            blocks = (
                (x.term, x.query_block) for group in (plan.groups if plan else ()) for x in group.linked
            )
            self._compiled[key] = _Compiled(plan, score.program, frozenset(blocks)) if plan else None
        if (found := self._compiled[key]) is not None:
            store.input_bits = bits
        return found


def _bits(x: Tensor, looks: bool) -> int:
    if not (looks or x.is_cpu):
        return max(8 * x.element_size() - x.dtype.is_signed, _LEAST_BITS)
    ends = x.flatten().tolist() if x.numel() <= 64 else torch.stack(x.aminmax()).tolist()
    return bits_of(min(ends, default=0), max(ends, default=0))


def bits_of(least: int, most: int) -> int:
    return max(int(least).bit_length(), int(most).bit_length(), _LEAST_BITS)


def _extent(bits: int) -> tuple[int, int]:
    return -(2**bits), 2**bits


def _sharing(node: ir.Links | ir.Random, tables: Mapping[str, Tensor], heads: int) -> int:
    if isinstance(node, ir.Random | ir.Top):
        return 1
    table = tables[node.table]
    return heads if table.ndim == 2 else heads // table.shape[1]
