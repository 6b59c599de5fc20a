"""What one rank sends, receives and computes in each round of one layer on one batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.analysis.counting import unknown_links, with_all_links
from attnspec.backends.upload import to_device
from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT, Batch, Bools, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Pass
from attnspec.compiler.planner import build_plan, forms_by_heads
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.planner.passes import passes_of
from attnspec.compiler.simplify.forms import on_batch
from attnspec.runtime.batch import to_numpy
from attnspec.sharding.assignment import Assignment
from attnspec.sharding.group import Group
from attnspec.sharding.traffic import Shift, filled, kv_heads_of, plan_rounds, run_edges, seen_keys


class Message(NamedTuple):
    """The keys and values of one message, as a block of (slots, batch, KV heads) cells."""

    peer: int
    slots: Tensor  # in the sender's share
    cells: Tensor | None  # those of the block that travel, if some row or head needs fewer than all


class Round(NamedTuple):
    sends: list[Message]
    receives: list[Message]  # their blocks, end to end, are the keys of `work`
    work: Workload | None
    queries: Tensor | None  # the slots that are the queries of `work`; None for all


@dataclass(frozen=True, eq=False)
class Schedule:
    whole: Workload  # of all ranks, for checks that all must fail alike. It is never planned
    local: Workload  # this rank's queries on its own keys
    rounds: list[Round]
    own: Workload  # this rank's queries on all keys, for checks that depend on a call's links
    may_raise: bool  # whether the pattern does, on any rank, depends on those links
    checked: set[str] = field(default_factory=set)  # the shapes of the tables that fit on all ranks

    @property
    def workloads(self) -> list[Workload]:
        return [self.local, *(step.work for step in self.rounds if step.work is not None)]


def make_schedule(group: Group, assignment: Assignment, layer: Layer, batch: Batch, k: Tensor) -> Schedule:
    """Each rank plans its own queries, and asks the others for their keys.

    `batch` is the whole sequence. For links that it has no table of, a rank asks for all they could reach.
    """
    with group.agreement(f"planning layer {layer.number}"):
        planner = _RankPlanner(layer, batch, assignment.positions(group.rank), assignment.n, k)
        seen = planner.seen()
    needed = {
        peer: seen[:, :, assignment.positions(peer)] for peer in range(group.size) if peer != group.rank
    }
    demand, requested = _exchange_requests(group, needed, (*seen.shape[:2], k.shape[2]), k.device)

    def one_round(shifts: list[Shift]) -> Round:
        sends, receives, columns = [], [], []
        for shift in shifts:
            receiver, sender = ((group.rank + way * shift.distance) % group.size for way in (1, -1))
            if receiver in requested and len(slots := _piece(requested[receiver], shift)):
                sends.append(planner.message(receiver, slots, requested[receiver]))
            if len(slots := _piece(needed[sender], shift)):
                receives.append(planner.message(sender, slots, needed[sender]))
                columns.append(assignment.positions(sender)[slots])
        if not columns:
            return Round(sends, [], None, None)
        return Round(sends, receives, *planner.part(np.concatenate(columns)))

    with group.agreement(f"planning the rounds of layer {layer.number}") as check:
        rounds = [one_round(shifts) for shifts in plan_rounds(demand, assignment)]
        local, own = planner.local(), Workload(layer, replace(planner.batch, queries=planner.own))
        check.own = int(bool(planner.unknown) and own.plan.may_raise)
    return Schedule(Workload(layer, batch), local, rounds, own, any(check.everyones))


def _piece(request: Bools, shift: Shift) -> Ints:
    slots = np.flatnonzero(request.any(axis=(0, 1)))
    return slots[slice(*shift.bounds(len(slots)))]


def _exchange_requests(
    group: Group, needed: dict[int, Bools], shape: tuple[int, ...], device: torch.device
) -> tuple[Ints, dict[int, Bools]]:
    """How many slots each rank needs from each, and what the others keys of this one.

    A request travels as the edges of its runs: two numbers for a window. The gather is on the tensors'
    device, since NCCL needed all ranks in a collective before only some of them send.
    """
    edges = {peer: run_edges(keys.ravel()) for peer, keys in needed.items()}
    own = np.zeros((2, group.size), np.int64)
    for peer, keys in needed.items():
        own[:, peer] = keys.any(axis=(0, 1)).sum(), len(edges[peer])
    if not needed:
        return own[:1], {}
    demand, lengths = to_numpy(torch.stack(group.gather(torch.from_numpy(own).to(device)), 1))
    sends = [(peer, torch.from_numpy(runs).to(device)) for peer, runs in edges.items() if len(runs)]
    receives = [
        (peer, torch.empty(length, dtype=torch.int64, device=device))
        for peer, length in enumerate(lengths[:, group.rank].tolist())
        if length
    ]
    group.send_and_receive(sends, receives).wait()
    size = int(np.prod(shape))
    return demand, {peer: filled(to_numpy(runs), size).reshape(shape) for peer, runs in receives}


class _RankPlanner:
    """Workloads of this rank's queries. A column is a slot of the whole sequence."""

    def __init__(self, layer: Layer, batch: Batch, own_columns: Ints, n: int, k: Tensor) -> None:
        if any(isinstance(node, ir.Links) and node.by_slot for node in ir.walk(layer.predicate)):
            # Such a table may have rows for this rank's tokens only, as for queries that are placed apart.
            slots = {OWN_SLOT: np.searchsorted(own_columns, batch.keys.column)}
            keys = replace(batch.keys, values={**batch.keys.values, **slots})
            batch = replace(batch, keys=keys, query_slots=range(len(own_columns)))
        self.layer, self.batch, self.own_columns = layer, batch, own_columns
        self.unknown = unknown_links(layer, layer.inputs_for(Use.LINKS) - batch.tables.keys())
        self.batch_size, self.kv_heads, self.device = len(k), k.shape[1], k.device
        self.token_at = np.full((batch.rows, n), -1, np.int32)
        self.token_at[batch.keys.row, batch.keys.slot] = np.arange(len(batch.keys))
        self.own = self._tokens(own_columns)

    def seen(self) -> Bools:
        """(rows or 1, KV heads or 1, columns): the keys that this rank's queries see, or may."""
        batch, layer = replace(self.batch, queries=self.own), with_all_links(self.layer, self.unknown)
        heads_differ = layer.depends_on_head or any(
            batch.tables[x].shape[1] > 1 for x in layer.inputs_for(Use.LINKS)
        )
        groups = self.kv_heads if heads_differ else 1
        seen = np.zeros((batch.rows, groups, self.token_at.shape[1]), bool)
        for each in self._passes(layer, batch) if self.batch_size and len(self.own) else ():
            keys = seen_keys(each, len(batch.keys))
            for group in kv_heads_of(each, batch.heads, groups):
                seen[batch.keys.row[keys], group, batch.keys.slot[keys]] = True
        return seen

    def _passes(self, layer: Layer, batch: Batch) -> Iterator[Pass]:
        if not self.unknown:
            yield from build_plan(layer, batch).passes
            return
        # A fault counts only on the pairs that a call's links lead to, so none is looked for here.
        predicate, index = on_batch(layer.predicate, layer, batch), KeyIndex(batch)
        for form, heads in forms_by_heads(predicate, batch, range(batch.heads)).items():
            yield from passes_of(form.predicate, layer, index, heads)

    def message(self, peer: int, slots: Ints, request: Bools) -> Message:
        wanted = request[:, :, slots].transpose(2, 0, 1)
        if wanted.all():
            return Message(peer, self._on_device(slots), None)
        cells = np.flatnonzero(np.broadcast_to(wanted, (len(slots), self.batch_size, self.kv_heads)))
        return Message(peer, self._on_device(slots), self._on_device(cells))

    def local(self) -> Workload:
        return self._workload(self.own, self.own)

    def part(self, columns: Ints) -> tuple[Workload, Tensor | None]:
        """The work on some received keys. Where few queries see them, only those are run and merged."""
        keys = self._tokens(columns)
        work = self._workload(self.own, keys)
        active = np.zeros(len(self.own_columns), bool)
        for each in work.plan.passes:
            active[self.own.slot[each.queries]] = True
        for linked in work.plan.linked:
            active[self.own.slot[(linked.lo < linked.hi).any(axis=0)]] = True
        if active.mean() > 0.75:
            return work, None
        slots = np.flatnonzero(active)
        return self._workload(self._tokens(self.own_columns[slots]), keys), self._on_device(slots)

    def _tokens(self, columns: Ints) -> Tokens:
        """The real tokens of these columns, in the slots of a tensor that holds just those."""
        index = self.token_at[:, columns].ravel()
        order = np.argsort(index, kind="stable")[np.count_nonzero(index < 0) :]
        return replace(self.batch.keys[index[order]], slot=order % max(len(columns), 1))

    def _workload(self, queries: Tokens, keys: Tokens) -> Workload:
        work = Workload(self.layer, replace(self.batch, queries=queries, keys=keys))
        work.plan  # noqa: B018 (it may raise, and must do so before any key is on its way)
        return work

    def _on_device(self, indices: Ints) -> Tensor:
        return to_device(torch.from_numpy(indices), self.device)
