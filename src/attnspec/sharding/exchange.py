"""Forward and backward on a schedule. The next round's keys travel while this round's are worked on.

Backward fetches the keys again, since keeping them would mean holding all that a rank sees.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnspec import op
from attnspec.backends.interface import Backend, Scoring, statistics_dtype
from attnspec.sharding.schedule import Parcel, Round, Schedule
from attnspec.sharding.team import Team


@dataclass(frozen=True, eq=False)
class Job:
    team: Team
    schedule: Schedule
    backend: Backend
    scoring: Scoring
    name: str  # tells this call from the others that await a backward pass

    @property
    def remote_scoring(self) -> Scoring:
        """The sink joins the softmax once, with the local keys."""
        return self.scoring._replace(sink_logits=None)


class _Delivery:
    """Parcels on their way. A block is (slots, batch, KV heads, key and value side by side)."""

    def __init__(
        self,
        team: Team,
        sends: Sequence[Parcel],
        blocks: Sequence[Tensor],
        receives: Sequence[Parcel],
        k: Tensor,
        v: Tensor,
    ) -> None:
        self.parcels = receives
        sizes, width = [len(parcel.slots) for parcel in receives], k.shape[3] + v.shape[3]
        self._arrived = k.new_zeros((sum(sizes), *k.shape[:2], width))
        self._blocks = self._arrived.split(sizes)
        self._wires = [
            block if parcel.cells is None else k.new_empty((len(parcel.cells), width))
            for parcel, block in zip(receives, self._blocks, strict=True)
        ]
        self._transfer = team.swap(
            [
                (
                    parcel.peer,
                    block.contiguous() if parcel.cells is None else block.flatten(0, 2)[parcel.cells],
                )
                for parcel, block in zip(sends, blocks, strict=True)
            ],
            [(parcel.peer, wire) for parcel, wire in zip(receives, self._wires, strict=True)],
        )

    def wait(self) -> Tensor:
        """The blocks that came, end to end."""
        self._transfer.wait()
        for parcel, block, wire in zip(self.parcels, self._blocks, self._wires, strict=True):
            if parcel.cells is not None:
                block.flatten(0, 2)[parcel.cells] = wire
        return self._arrived


def _as_block(k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([k.permute(2, 0, 1, 3), v.permute(2, 0, 1, 3)], 3)


def _from_block(block: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    both = block.permute(1, 2, 0, 3)
    return both[..., :head_dim], both[..., head_dim:]


class _Fetcher:
    """Hands out each round's keys and values, with the next round's already on their way."""

    def __init__(self, job: Job, k: Tensor, v: Tensor) -> None:
        self._team, self._k, self._v = job.team, k, v
        self._rounds = iter(job.schedule.rounds)
        self._start_next()

    def take(self) -> tuple[Tensor, Tensor]:
        block = self._delivery.wait()
        self._start_next()
        return _from_block(block, self._k.shape[3])

    def _start_next(self) -> None:
        sends, receives, *_ = next(self._rounds, Round([], [], None, None))
        k, v = self._k, self._v
        blocks = [_as_block(k[:, :, parcel.slots], v[:, :, parcel.slots]) for parcel in sends]
        self._delivery = _Delivery(self._team, sends, blocks, receives, k, v)


def _rows(step: Round) -> tuple[Any, ...]:
    return slice(None), slice(None), slice(None) if step.queries is None else step.queries


def _forward(job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    fetcher, wide = _Fetcher(job, k, v), statistics_dtype(q.dtype)
    if not q.numel():  # a rank with no tokens has nothing to send either
        return op.empty_results(q, k, v)
    out, lse = job.backend.forward(job.schedule.local, q, k, v, job.scoring, wide)

    def attend(step: Round, keys: Tensor, values: Tensor) -> None:
        if step.work is None:
            return
        rows = _rows(step)
        part_out, part_lse = job.backend.forward(step.work, q[rows], keys, values, job.remote_scoring, wide)
        merged = torch.logaddexp(lse[rows], part_lse)
        finite = merged.masked_fill(merged == -torch.inf, 0)
        old, new = ((x - finite).exp()[..., None] for x in (lse[rows], part_lse))
        out[rows], lse[rows] = part_out.mul_(new).addcmul_(out[rows], old), merged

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
) -> list[Tensor]:
    fetcher = _Fetcher(job, k, v)
    if not q.numel():
        return [torch.zeros_like(x) for x in (q, k, v)]
    own = job.backend.backward(
        job.schedule.local, q, k, v, job.scoring, out, lse, grad_out, grad_lse, q.dtype
    )
    grad_q, grad_k, grad_v = (x.to(lse.dtype) for x in own[:3])
    del own

    def differentiate(step: Round, keys: Tensor, values: Tensor) -> _Delivery:
        """Start the gradients back along the way that the keys came."""
        blocks: Sequence[Tensor] = ()
        if step.work is not None:
            rows = _rows(step)
            results = out[rows], lse[rows].contiguous(), grad_out[rows]
            part_grad_lse = None if grad_lse is None else grad_lse[rows].contiguous()
            part = job.backend.backward(
                step.work, q[rows], keys, values, job.remote_scoring, *results, part_grad_lse, q.dtype
            )
            grad_q[rows] += part.q
            blocks = _as_block(part.k, part.v).split([len(parcel.slots) for parcel in step.receives])
        return _Delivery(job.team, step.receives, blocks, step.sends, k, v)

    def collect(delivery: _Delivery) -> None:
        # Parcel by parcel: no slot is listed twice in one, so the sums are the same on every run.
        blocks = delivery.wait().split([len(parcel.slots) for parcel in delivery.parcels])
        for parcel, block in zip(delivery.parcels, blocks, strict=True):
            for total, part in zip((grad_k, grad_v), _from_block(block, k.shape[3]), strict=True):
                total[:, :, parcel.slots] += part

    returning: list[_Delivery] = []
    for step in job.schedule.rounds:
        returning.append(differentiate(step, *fetcher.take()))
        if len(returning) > 1:
            collect(returning.pop(0))
    for delivery in returning:
        collect(delivery)
    return [x.to(q.dtype) for x in (grad_q, grad_k, grad_v)]


class Exchange(torch.autograd.Function):
    """The output and the log-sum-exp of this rank's queries."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            out, lse = _forward(job, q, k, v)
        ctx.job = job
        ctx.save_for_backward(q, k, v, sink_logits, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, sink_logits, out, lse = ctx.saved_tensors  # under checkpointing this runs forward again
        with ctx.job.team.agreement(f"the backward pass of {ctx.job.name}"):
            if torch.is_grad_enabled():
                raise NotImplementedError("attnspec attention has no second derivative")
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        with torch.autocast(q.device.type, enabled=False):
            grads = _backward(ctx.job, q, k, v, out, lse, grad_out, grad_lse)
        if not ctx.needs_input_grad[4]:
            return None, *grads, None
        # A part's own delta need not cover the rows that see none of its keys. Padding may bring NaN.
        delta = (out.to(lse.dtype) * grad_out).masked_fill(out == 0, 0).sum(3)
        return (
            None,
            *grads,
            op.sink_gradient(sink_logits, lse, delta if grad_lse is None else delta - grad_lse),
        )
