"""Forward and backward on a schedule. The next round's keys travel while this round's are worked on.

Backward fetches the keys again, since keeping them would mean holding all that a rank sees.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Backend, Candidates, Gradients, Scoring, statistics_dtype
from attnspec.backends.links import top
from attnspec.backends.links.tensors import on_device
from attnspec.backends.lse import merge_into, sink_gradient, whole_gradient
from attnspec.backends.score import zero_gradients
from attnspec.backends.upload import to_device
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.liveness import heads_by_sizes
from attnspec.runtime import flops
from attnspec.runtime.call import Call, empty_results
from attnspec.runtime.flops import uncounted
from attnspec.sharding.group import Group
from attnspec.sharding.schedule import Message, Round, Schedule
from attnspec.sharding.sequence import SharedSequence

_STEP_SIZE = 2**22  # numbers of k at a time


def choose(sequence: SharedSequence, whole: Workload, call: Call) -> list[Tensor]:
    """A table for each of the pattern's `tops`. All ranks call it, even one with no tokens."""
    q, k, tops = call.q.detach().resolve_neg(), call.k.detach().resolve_neg(), call.pattern.tops
    sizes = {x.block for node in tops for x in heads_by_sizes(node, q.shape[1]) if x.links}
    with torch.autocast(q.device.type, enabled=False), uncounted():
        among = {size: _candidates(sequence, whole, k, size) for size in sorted(sizes)}
        return [top.choose(node, call.backend, q, sequence.assignment.n, among.__getitem__) for node in tops]


def _candidates(sequence: SharedSequence, whole: Workload, k: Tensor, size: int) -> Candidates:
    parts = whole.derive((_Parts, size), partial(_Parts, sequence, whole, size))
    row, slots, places, counts, ranges = (
        on_device(whole, (parts, name), partial(getattr, parts, name), k.device)
        for name in ("row", "slots", "places", "counts", "ranges")
    )
    # Rows that are laid out alike count as more heads of one row.
    keys = k.flatten(0, 1)[None] if whole.batch.rows == 1 else k
    sums = k.new_zeros((len(counts), keys.shape[1], k.shape[3]), dtype=torch.float64)
    if sums.numel():
        own = sums.new_zeros((places.shape[1], *sums.shape[1:]))
        step = max(_STEP_SIZE // (slots.shape[1] * sums[0].numel()), 1)
        for start in range(0, len(slots), step):
            some = slice(start, min(start + step, len(slots)))
            found = keys[row[some, None], :, slots[some]].masked_fill_(slots[some, :, None, None] < 0, 0)
            own[some] = found.sum(1, dtype=sums.dtype)
        # Rank by rank, so that all ranks get the same bits on every run.
        for where, count, part in zip(places, parts.held, sequence.group.gather(own), strict=True):
            sums[where[:count]] += part[:count]
    means = (sums / counts[:, None, None]).to(statistics_dtype(k.dtype))
    means = means.view(len(keys), parts.most, *sums.shape[1:]).transpose(1, 2).contiguous()
    return Candidates(means.view(*k.shape[:2], parts.most, k.shape[3]), *ranges)


class _Parts:
    """The part of each block that each rank holds. A block's place is `row * most + number`."""

    def __init__(self, sequence: SharedSequence, whole: Workload, size: int) -> None:
        assignment, rank = sequence.assignment, sequence.group.rank
        blocks = top.Blocks(whole.batch, size, whole.layer.causal, assignment.n)
        (row, number), is_real = blocks.where, blocks.slots >= 0
        self.most, place = blocks.most, row * blocks.most + number
        self.counts = np.ones(whole.batch.rows * blocks.most, np.int64)
        self.counts[place] = is_real.sum(1)
        owner = np.where(is_real, assignment.owners()[blocks.slots], -1)
        pairs = np.unique((owner.astype(np.int64) * len(row) + np.arange(len(row))[:, None])[is_real])
        holder, block = np.divmod(pairs, max(len(row), 1))
        self.held = np.bincount(holder, minlength=assignment.ranks).tolist()
        self.places = np.zeros((assignment.ranks, max(self.held)), np.int64)
        self.places[holder, np.arange(len(holder)) - np.searchsorted(holder, holder)] = place[block]
        own = block[holder == rank]
        self.row = row[own]
        self.slots = np.where(owner[own] == rank, np.searchsorted(sequence.positions, blocks.slots[own]), -1)
        self.ranges = blocks.ranges[:, :, sequence.positions]
        self.nbytes = sum(x.nbytes for x in (self.counts, self.places, self.row, self.slots, self.ranges))


@dataclass(frozen=True, eq=False)
class Job:
    sequence: SharedSequence
    schedule: Schedule
    backend: Backend
    scoring: Scoring  # its inputs are whole
    shares: Mapping[str, int]  # those that came as this rank's share, each with that axis
    name: str  # tells this call from the others that await a backward pass
    has_batch: bool  # a prepared one, with which the host must not wait for the device

    def forward(self, work: Workload, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with flops.counted(work, q, v, self.scoring):
            return self.backend.forward(work, q, k, v, self._scoring(work), statistics_dtype(q.dtype))

    def backward(self, work: Workload, q: Tensor, k: Tensor, v: Tensor, *results: Any) -> Gradients:
        """Not rounded to q's dtype: that is done once, after the parts are summed."""
        with flops.counted(work, q, v, self.scoring, backward=True):
            arguments: Any = *results, statistics_dtype(q.dtype)
            return self.backend.backward(work, q, k, v, self._scoring(work), *arguments)

    def _scoring(self, work: Workload) -> Scoring:
        """The sink joins the softmax once, with the local keys."""
        return self.scoring if work is self.schedule.local else self.scoring._replace(sink_logits=None)


class _InFlight:
    """Messages on their way. A block is (slots, batch, KV heads, key and value side by side)."""

    def __init__(
        self,
        group: Group,
        sends: Sequence[Message],
        blocks: Sequence[Tensor],
        receives: Sequence[Message],
        k: Tensor,
        v: Tensor,
    ) -> None:
        self.messages = receives
        sizes, width = [len(message.slots) for message in receives], k.shape[3] + v.shape[3]
        self._arrived = k.new_zeros((sum(sizes), *k.shape[:2], width))
        self._blocks = self._arrived.split(sizes)
        self._buffers = [
            block if message.cells is None else k.new_empty((len(message.cells), width))
            for message, block in zip(receives, self._blocks, strict=True)
        ]
        self._transfer = group.send_and_receive(
            [
                (
                    message.peer,
                    block.contiguous() if message.cells is None else block.flatten(0, 2)[message.cells],
                )
                for message, block in zip(sends, blocks, strict=True)
            ],
            [(message.peer, buffer) for message, buffer in zip(receives, self._buffers, strict=True)],
        )

    def wait(self) -> Tensor:
        """The blocks that came, end to end."""
        self._transfer.wait()
        for message, block, buffer in zip(self.messages, self._blocks, self._buffers, strict=True):
            if message.cells is not None:
                block.flatten(0, 2)[message.cells] = buffer
        return self._arrived


def _as_block(k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([k.permute(2, 0, 1, 3), v.permute(2, 0, 1, 3)], 3)


def _from_block(block: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    both = block.permute(1, 2, 0, 3)
    return both[..., :head_dim], both[..., head_dim:]


class _Prefetcher:
    """Hands out each round's keys and values, with the next round's already on their way."""

    def __init__(self, job: Job, k: Tensor, v: Tensor) -> None:
        self._group, self._k, self._v = job.sequence.group, k, v
        self._rounds = iter(job.schedule.rounds)
        self._start_next()

    def take(self) -> tuple[Tensor, Tensor]:
        block = self._in_flight.wait()
        self._start_next()
        return _from_block(block, self._k.shape[3])

    def _start_next(self) -> None:
        sends, receives, *_ = next(self._rounds, Round([], [], None, None))
        k, v = self._k, self._v
        blocks = [_as_block(k[:, :, message.slots], v[:, :, message.slots]) for message in sends]
        self._in_flight = _InFlight(self._group, sends, blocks, receives, k, v)


def _rows(step: Round) -> tuple[Any, ...]:
    return slice(None), slice(None), slice(None) if step.queries is None else step.queries


def _forward(job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    fetcher = _Prefetcher(job, k, v)
    if not q.numel():  # a rank with no tokens has nothing to send either
        return empty_results(q, v)
    out, lse = job.forward(job.schedule.local, q, k, v)

    def attend(step: Round, keys: Tensor, values: Tensor) -> None:
        if step.work is None:
            return
        rows = _rows(step)
        so_far = out[rows], lse[rows]
        merge_into(*so_far, *job.forward(step.work, q[rows], keys, values))
        out[rows], lse[rows] = so_far

    for step in job.schedule.rounds:
        attend(step, *fetcher.take())
    return out.to(q.dtype), lse


def _backward(
    job: Job,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The gradients of q, k and v, and what this rank's queries give those of the learned inputs."""
    fetcher = _Prefetcher(job, k, v)
    if not q.numel():
        return [torch.zeros_like(x) for x in (q, k, v)], [*zero_gradients(job.scoring, q).values()]
    grad_q, grad_k, grad_v, _, of_inputs = job.backward(
        job.schedule.local, q, k, v, out, lse, grad_out, grad_lse
    )

    def differentiate(step: Round, keys: Tensor, values: Tensor) -> _InFlight:
        """Start the gradients back along the way that the keys came."""
        blocks: Sequence[Tensor] = ()
        if step.work is not None:
            rows = _rows(step)
            results = out[rows], lse[rows].contiguous(), grad_out[rows]
            part_grad_lse = None if grad_lse is None else grad_lse[rows].contiguous()
            part = job.backward(step.work, q[rows], keys, values, *results, part_grad_lse)
            grad_q[rows] += part.q
            for total, more in zip(of_inputs, part.inputs, strict=True):
                total += more
            blocks = _as_block(part.k, part.v).split([len(message.slots) for message in step.receives])
        return _InFlight(job.sequence.group, step.receives, blocks, step.sends, grad_k, grad_v)

    def collect(in_flight: _InFlight) -> None:
        # Message by message: no slot is listed twice in one, so the sums are the same on every run.
        blocks = in_flight.wait().split([len(message.slots) for message in in_flight.messages])
        for message, block in zip(in_flight.messages, blocks, strict=True):
            for total, part in zip((grad_k, grad_v), _from_block(block, k.shape[3]), strict=True):
                total[:, :, message.slots] += part

    returning: list[_InFlight] = []
    for step in job.schedule.rounds:
        returning.append(differentiate(step, *fetcher.take()))
        if len(returning) > 1:
            collect(returning.pop(0))
    for in_flight in returning:
        collect(in_flight)
    return [x.to(q.dtype) for x in (grad_q, grad_k, grad_v)], of_inputs


def _as_given(job: Job, name: str, gradient: Tensor) -> Tensor:
    """A share gets what all ranks' queries give it. A whole input is a weight, and gets this rank's part."""
    if name in job.shares:
        gradient = gradient.to(
            statistics_dtype(job.scoring.inputs[name].dtype)
        )  # ranks may sum in other dtypes
        job.sequence.group.add_up(gradient)
        own = to_device(torch.as_tensor(job.sequence.positions, device="cpu"), gradient.device)
        gradient = gradient.index_select(job.shares[name], own)
    return gradient.to(job.scoring.inputs[name].dtype)


class Exchange(torch.autograd.Function):
    """The output and the log-sum-exp, in pairs, of this rank's queries."""

    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        versions: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sink_logits: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`versions` are those of the caller's tables of links."""
        with torch.autocast(q.device.type, enabled=False):
            out, lse = _forward(job, q, k, v)
        links = job.scoring.links if any(ctx.needs_input_grad) else {}
        ctx.job, ctx.links = replace(job, scoring=job.scoring._replace(links={})), tuple(links)
        ctx.versions = None if versions is None else versions.tolist()
        tables = (table.clone() for table in links.values())  # the caller may fill its own again
        ctx.save_for_backward(q, k, v, sink_logits, out, lse, versions, *tables, *inputs)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        # Under checkpointing this runs forward again.
        q, k, v, sink_logits, out, lse, versions, *tables = ctx.saved_tensors
        job, step = ctx.job, f"the backward pass of {ctx.job.name}"
        with job.sequence.agreement(step, is_repeat=job.has_batch):
            if torch.is_grad_enabled():
                raise NotImplementedError("attnspec attention has no second derivative")
            if versions is not None and versions.tolist() != ctx.versions:
                raise RuntimeError("a table of links changed before activation checkpointing read it again")
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        grad_lse = None if grad_lse is None else whole_gradient(grad_lse)
        learned = tuple(compress(job.scoring.inputs, ctx.needs_input_grad[6:]))
        links = dict(zip(ctx.links, tables, strict=False))
        job = replace(job, scoring=job.scoring._replace(learned=learned, links=links))
        with torch.autocast(q.device.type, enabled=False):
            grads, parts = _backward(job, q, k, v, out, lse, grad_out, grad_lse)
        by_name = {name: _as_given(job, name, part) for name, part in zip(learned, parts, strict=True)}
        of_inputs = map(by_name.get, job.scoring.inputs)
        if not ctx.needs_input_grad[5]:
            return None, None, *grads, None, *of_inputs
        # A part's own delta need not cover the rows that see none of its keys. Padding may bring NaN.
        delta = (out.to(lse.dtype) * grad_out).masked_fill(out == 0, 0).sum(3)
        return (
            None,
            None,
            *grads,
            sink_gradient(sink_logits, lse, delta if grad_lse is None else delta - grad_lse),
            *of_inputs,
        )
