"""Plans what one rank sends, receives and computes in each round, for one layer on one batch.

Each rank plans its own queries against the whole sequence, and so learns which keys it sees. It sends the
owners a **request** for them. From the requests' sizes all ranks work out the same rounds (`partition.py`).
A round is some **shifts**, in each of which every rank sends to the one at a fixed distance from it.
`exchange.py` then runs the schedule in every call, and has a worked example.

A **column** is a token's index in the whole sequence. A **slot** is its index in a tensor that holds only
some tokens, such as a rank's share. A `Workload` is a layer with some queries and keys, which a backend runs.
"""

from __future__ import annotations

import math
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
from attnspec.sharding.group import RankGroup
from attnspec.sharding.partition import (
    Assignment,
    Shift,
    flags_from_edges,
    kv_heads_of,
    plan_rounds,
    run_edges,
    seen_keys,
)

# Which of a rank's keys another rank wants: (batch rows or 1, KV heads or 1, the owner's slots).
Request = Bools

_MOSTLY = 0.75  # if more of the queries see a round's keys, picking them out is not worth a copy


class Message(NamedTuple):
    """Keys and values that go to or come from another rank: a block of (slots, batch, KV heads) cells."""

    peer: int
    slots: Tensor  # in the sender's share
    cells: Tensor | None  # flat indices of those that travel, if some row or head needs fewer than all


class Round(NamedTuple):
    """One batch of messages, and the attention to the keys that it brings."""

    sends: list[Message]
    receives: list[Message]  # their blocks, end to end, are the keys of `work`
    work: Workload | None = None  # None if nothing arrives
    queries: Tensor | slice = slice(None)  # the slots that are the queries of `work`


@dataclass(frozen=True, eq=False)
class RankSchedule:
    """One rank's work: first `local`, and then the `rounds`. The other fields serve to check a call."""

    local: Workload  # this rank's queries on its own keys
    rounds: list[Round]
    whole: Workload  # all queries on all keys, for checks that all ranks must fail alike. It is never planned
    own_queries: Workload  # this rank's queries on all keys, for checks that depend on a call's links
    may_raise: bool  # whether those links can lead the pattern to an error, on any rank
    checked_shapes: set[str] = field(default_factory=set)  # of tables of links that fit on all ranks

    @property
    def workloads(self) -> list[Workload]:
        """Everything that this rank runs."""
        return [self.local, *(step.work for step in self.rounds if step.work is not None)]


def make_schedule(
    group: RankGroup, assignment: Assignment, layer: Layer, batch: Batch, k: Tensor
) -> RankSchedule:
    """Returns this rank's schedule. All ranks must call it. Of `k` it reads only the shape and the device.

    `batch` is the whole sequence. For links that it has no table of, a rank asks for all they could reach.
    """
    with group.agreement(f"planning layer {layer.number}"):
        planner = _RankPlanner(layer, batch, assignment.positions(group.rank), assignment.n, k)
        seen = planner.seen_columns()
    peers = [peer for peer in range(group.size) if peer != group.rank]
    our_requests = {peer: seen[:, :, assignment.positions(peer)] for peer in peers}
    demand, their_requests = _exchange_requests(group, our_requests, (*seen.shape[:2], k.shape[2]), k.device)

    def make_round(shifts: list[Shift]) -> Round:
        """Returns this rank's part in those shifts. It sends and receives at most one message in each."""
        sends, receives, columns = [], [], []
        for shift in shifts:
            receiver = (group.rank + shift.distance) % group.size
            if receiver in their_requests:
                slots = _slots_in_piece(their_requests[receiver], shift)
                if len(slots):
                    sends.append(planner.message(receiver, slots, their_requests[receiver]))
            sender = (group.rank - shift.distance) % group.size
            slots = _slots_in_piece(our_requests[sender], shift)
            if len(slots):
                receives.append(planner.message(sender, slots, our_requests[sender]))
                columns.append(assignment.positions(sender)[slots])
        if not columns:
            return Round(sends, [])
        return Round(sends, receives, *planner.work_on(np.concatenate(columns)))

    with group.agreement(f"planning the rounds of layer {layer.number}") as agreement:
        rounds = [make_round(shifts) for shifts in plan_rounds(demand, assignment)]
        local = planner.workload(planner.queries, keys=planner.queries)
        own_queries = Workload(layer, replace(planner.batch, queries=planner.queries))
        checked = own_queries.parts if planner.unknown_links else ()
        agreement.number = int(any(part.plan.may_raise for part in checked))
    may_raise = any(agreement.all_numbers)
    return RankSchedule(local, rounds, Workload(layer, batch), own_queries, may_raise)


def _slots_in_piece(request: Request, shift: Shift) -> Ints:
    """Returns those of the requested slots that travel in this shift."""
    slots = np.flatnonzero(request.any(axis=(0, 1)))
    start, end = shift.bounds(len(slots))
    return slots[start:end]


def _exchange_requests(
    group: RankGroup, our_requests: dict[int, Request], shape: tuple[int, ...], device: torch.device
) -> tuple[Ints, dict[int, Request]]:
    """Sends each peer our request. Returns the demand, and the peers' requests that are not empty.

    `demand[receiver, sender]` is a number of slots, and `shape` is that of a request to this rank.
    """
    if not our_requests:
        return np.zeros((1, 1), np.int64), {}
    # A request travels as the edges of its runs, which for a window are two numbers.
    edges = {peer: run_edges(request.ravel()) for peer, request in our_requests.items()}
    sizes = np.zeros((2, group.size), np.int64)
    for peer, request in our_requests.items():
        sizes[:, peer] = request.any(axis=(0, 1)).sum(), len(edges[peer])
    # This is on the tensors' device, since NCCL needs all ranks in a collective before only some send.
    demand, lengths = to_numpy(torch.stack(group.gather(to_device(sizes, device)), 1))
    sends = [(peer, to_device(runs, device)) for peer, runs in edges.items() if len(runs)]
    receives = [
        (peer, torch.empty(length, dtype=torch.int64, device=device))
        for peer, length in enumerate(lengths[:, group.rank].tolist())
        if length
    ]
    group.send_and_receive(sends, receives).wait()
    size = math.prod(shape)
    return demand, {peer: flags_from_edges(to_numpy(runs), size).reshape(shape) for peer, runs in receives}


class _RankPlanner:
    """Plans this rank's queries against parts of the whole sequence. It does not communicate."""

    def __init__(self, layer: Layer, batch: Batch, own_columns: Ints, n: int, k: Tensor) -> None:
        if any(isinstance(node, ir.Links) and node.by_slot for node in ir.walk(layer.predicate)):
            # Such a table may have rows for this rank's tokens only, so each query carries its slot there.
            slots = {OWN_SLOT: np.searchsorted(own_columns, batch.keys.column)}
            keys = replace(batch.keys, values={**batch.keys.values, **slots})
            batch = replace(batch, keys=keys, query_slots=range(len(own_columns)))
        self.layer = layer
        self.batch = batch
        self.own_columns = own_columns
        # The links that no plan can read: those of `top`, and of tables that come with each call.
        self.unknown_links = unknown_links(layer, layer.inputs_for(Use.LINKS) - batch.tables.keys())
        self.batch_size, self.kv_heads = k.shape[:2]
        self.device = k.device
        # For each row and column, the token's index in `batch.keys`, or -1 at padding.
        self.token_at = np.full((batch.rows, n), -1, np.int32)
        self.token_at[batch.keys.row, batch.keys.slot] = np.arange(len(batch.keys))
        self.queries = self._tokens(own_columns)

    def seen_columns(self) -> Bools:
        """Returns (rows or 1, KV heads or 1, columns): the keys that this rank's queries see, or may see."""
        batch = replace(self.batch, queries=self.queries)
        layer = with_all_links(self.layer, self.unknown_links)
        tables = [batch.tables[name] for name in layer.inputs_for(Use.LINKS)]
        heads_differ = layer.depends_on_head or any(table.shape[1] > 1 for table in tables)
        kv_heads = self.kv_heads if heads_differ else 1
        seen = np.zeros((batch.rows, kv_heads, self.token_at.shape[1]), bool)
        if self.batch_size and len(self.queries):
            for part in self._passes(layer, batch):
                keys = seen_keys(part, len(batch.keys))
                for kv_head in kv_heads_of(part, batch.heads, kv_heads):
                    seen[batch.keys.row[keys], kv_head, batch.keys.slot[keys]] = True
        return seen

    def _passes(self, layer: Layer, batch: Batch) -> Iterator[Pass]:
        """Yields the passes of a layer whose unknown links have been replaced by all that they may reach."""
        if not self.unknown_links:
            yield from build_plan(layer, batch).passes
            return
        # `build_plan` would raise for an error, such as a division by zero, on any pair. But only the pairs
        # that a call's links lead to count.
        predicate = on_batch(layer.predicate, layer, batch)
        index = KeyIndex(batch)
        for form, heads in forms_by_heads(predicate, batch, range(batch.heads)).items():
            yield from passes_of(form.predicate, layer, index, heads)

    def message(self, peer: int, slots: Ints, request: Request) -> Message:
        """Returns the message that answers these slots of a request."""
        wanted = request[:, :, slots].transpose(2, 0, 1)
        cells = None
        if not wanted.all():
            wanted = np.broadcast_to(wanted, (len(slots), self.batch_size, self.kv_heads))
            cells = to_device(np.flatnonzero(wanted), self.device)
        return Message(peer, to_device(slots, self.device), cells)

    def work_on(self, columns: Ints) -> tuple[Workload, Tensor | slice]:
        """Returns the work on received keys, and the slots of its queries: all, unless only a few see any."""
        keys = self._tokens(columns)
        work = self.workload(self.queries, keys)
        sees_any = np.zeros(len(self.own_columns), bool)
        for plan in (part.plan for part in work.parts):
            query_slots = plan.batch.queries.slot
            for fixed in plan.passes:
                sees_any[query_slots[fixed.queries]] = True
            for linked in plan.linked:
                sees_any[query_slots[(linked.lo < linked.hi).any(axis=0)]] = True
        if sees_any.mean() > _MOSTLY:
            return work, slice(None)
        slots = np.flatnonzero(sees_any)
        return self.workload(self._tokens(self.own_columns[slots]), keys), to_device(slots, self.device)

    def workload(self, queries: Tokens, keys: Tokens) -> Workload:
        """Returns the work of these queries on these keys, already planned."""
        work = Workload(self.layer, replace(self.batch, queries=queries, keys=keys))
        for part in work.parts:
            _ = part.plan  # planning may raise, and must do so before any key is on its way
        return work

    def _tokens(self, columns: Ints) -> Tokens:
        """Returns the real tokens of these columns, with their slots in a tensor that holds just those."""
        tokens = self.token_at[:, columns].ravel()
        padding = np.count_nonzero(tokens < 0)
        order = np.argsort(tokens, kind="stable")[padding:]  # `Tokens` are sorted by document and position
        return replace(self.batch.keys[tokens[order]], slot=order % max(len(columns), 1))
