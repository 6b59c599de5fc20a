"""Runs one sharded call: it moves keys between the ranks, attends to them, and sends their gradients back.

Take `local(4)` on 16 tokens and two ranks. Rank 0 holds tokens 0-7, and rank 1 holds 8-15, whose first three
queries also see keys 5, 6 and 7. The schedule (`schedule.py`) brings those in two rounds:

    on its way         rank 0 computes     rank 1 computes
    key 5, to rank 1   0-7 on keys 0-7     8-15 on keys 8-15
    keys 6 and 7                           8 on key 5
                                           8-10 on keys 6 and 7

So a round's keys travel while the round before is worked on. Each part gives an output and the log-sum-exp
of its scores, and parts merge by those as FlashAttention's tiles do. Backward fetches the keys again, since
keeping them would mean holding all that a rank sees. Rank 1 then sends the gradients of keys 5, 6 and 7 back
along the same way, and rank 0 adds them to its own.

A pattern with `top` first needs the mean key of every block, which `choose_top_blocks` gathers.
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

from attnspec.backends.interface import (
    Backend,
    Candidates,
    Gradients,
    Outputs,
    Problem,
    Scoring,
    statistics_dtype,
)
from attnspec.backends.links import top
from attnspec.backends.links.tensors import on_device
from attnspec.backends.lse import merge_into, row_delta, sink_gradient, whole_gradient
from attnspec.backends.score import zero_gradients
from attnspec.backends.upload import to_device
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.liveness import heads_by_sizes
from attnspec.runtime import flops
from attnspec.runtime.call import Call, empty_results
from attnspec.sharding.group import RankGroup
from attnspec.sharding.schedule import Message, RankSchedule, Round
from attnspec.sharding.sequence import SharedSequence

_NUMBERS_AT_ONCE = 2**22  # of k, when blocks are summed


@dataclass(frozen=True, eq=False)
class ShardedCall:
    """Everything about one call but q, k and v. A rank's **share** is the tokens that it holds."""

    sequence: SharedSequence
    schedule: RankSchedule
    backend: Backend
    scoring: Scoring  # its inputs cover the whole sequence
    share_axes: Mapping[str, int]  # the inputs that the caller gave as a share, each with that axis
    name: str  # tells this call from the others that await a backward pass
    has_prepared_batch: bool  # then the host must not wait for the device

    def forward(self, work: Workload, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one part's output and log-sum-exp. They are rounded to q's dtype only after merging."""
        problem = Problem(work, q, k, v, self._scoring(work))
        with flops.counted(work, q, v, self.scoring):
            return self.backend.forward(problem, statistics_dtype(q.dtype))

    def backward(self, work: Workload, q: Tensor, k: Tensor, v: Tensor, outputs: Outputs) -> Gradients:
        """Returns one part's gradients, unrounded."""
        problem = Problem(work, q, k, v, self._scoring(work))
        with flops.counted(work, q, v, self.scoring, backward=True):
            return self.backend.backward(problem, outputs, statistics_dtype(q.dtype))

    def _scoring(self, work: Workload) -> Scoring:
        """Returns a part's scoring. The sink must join the softmax once, so only the local part has it."""
        return self.scoring if work is self.schedule.local else self.scoring._replace(sink_logits=None)


class ExchangeAttention(torch.autograd.Function):
    """A sharded call for autograd. Its log-sum-exp is two floats a query, as in `backends/lse.py`."""

    @staticmethod
    def forward(
        ctx: Any,
        call: ShardedCall,
        versions: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sink_logits: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Runs the call. `versions` count the writes to the caller's tables of links.

        The values of the sink logits and the inputs are in `call`. They are arguments for autograd's sake.
        """
        with torch.autocast(q.device.type, enabled=False):
            out, lse = _forward(call, q, k, v)
        # Tables of links are saved like the other tensors, so that checkpointing can drop them.
        links = call.scoring.links if any(ctx.needs_input_grad) else {}
        tables = [table.clone() for table in links.values()]  # the caller may fill its own again
        ctx.call = replace(call, scoring=call.scoring._replace(links={}))
        ctx.table_names = tuple(links)
        ctx.versions = None if versions is None else versions.tolist()
        ctx.save_for_backward(q, k, v, sink_logits, out, lse, versions, *tables, *inputs)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        # Under checkpointing this line runs forward again, which communicates. So it precedes the agreement.
        q, k, v, sink_logits, out, lse, versions, *tables_and_inputs = ctx.saved_tensors
        call: ShardedCall = ctx.call
        with call.sequence.agreement(f"the backward pass of {call.name}", is_repeat=call.has_prepared_batch):
            if torch.is_grad_enabled():
                raise NotImplementedError("attnspec attention has no second derivative")
            if versions is not None and versions.tolist() != ctx.versions:
                raise RuntimeError("a table of links changed before activation checkpointing read it again")
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        if grad_lse is not None:
            grad_lse = whole_gradient(grad_lse)
        sinks_need_grad, *inputs_need_grad = ctx.needs_input_grad[5:]
        learned = tuple(compress(call.scoring.inputs, inputs_need_grad))
        links = dict(zip(ctx.table_names, tables_and_inputs, strict=False))
        call = replace(call, scoring=call.scoring._replace(learned=learned, links=links))
        with torch.autocast(q.device.type, enabled=False):
            grads_qkv, grads_learned = _backward(call, q, k, v, Outputs(out, lse, grad_out, grad_lse))

        grads_by_input: dict[str, Tensor | None] = dict.fromkeys(call.scoring.inputs)
        for name, gradient in zip(learned, grads_learned, strict=True):
            grads_by_input[name] = _input_gradient(call, name, gradient)
        grad_sinks = None
        if sinks_need_grad:
            # A backend's delta need not cover rows that see none of its keys.
            grad_sinks = sink_gradient(sink_logits, lse, row_delta(out, grad_out, grad_lse))
        return None, None, *grads_qkv, grad_sinks, *grads_by_input.values()


def _forward(call: ShardedCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and log-sum-exp of this rank's queries, on its own keys and on each round's."""
    fetcher = _Prefetcher(call, k, v)
    if not q.numel():  # a rank with no tokens has nothing to send either
        return empty_results(q, v)
    out, lse = call.forward(call.schedule.local, q, k, v)

    # As a function, so that a round's tensors are freed before those of the next but one are made.
    def attend(step: Round, keys: Tensor, values: Tensor) -> None:
        if step.work is None:
            return
        rows = np.s_[:, :, step.queries]
        so_far = out[rows], lse[rows]
        merge_into(*so_far, *call.forward(step.work, q[rows], keys, values))
        out[rows], lse[rows] = so_far  # picking rows made copies

    for step in call.schedule.rounds:
        attend(step, *fetcher.take())
    return out.to(q.dtype), lse


def _backward(
    call: ShardedCall, q: Tensor, k: Tensor, v: Tensor, outputs: Outputs
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """Returns the gradients of q, k and v, and what this rank's queries add to those of learned inputs."""
    fetcher = _Prefetcher(call, k, v)
    if not q.numel():
        return [torch.zeros_like(x) for x in (q, k, v)], [*zero_gradients(call.scoring, q).values()]
    totals = call.backward(call.schedule.local, q, k, v, outputs)
    out, lse, grad_out, grad_lse = outputs

    def differentiate(step: Round, keys: Tensor, values: Tensor) -> _InFlight:
        """Computes a round's gradients, and starts those of its keys back along the way that they came."""
        blocks: Sequence[Tensor] = ()
        if step.work is not None:
            rows = np.s_[:, :, step.queries]
            results = out[rows], lse[rows].contiguous(), grad_out[rows]
            part_grad_lse = None if grad_lse is None else grad_lse[rows].contiguous()
            part = call.backward(step.work, q[rows], keys, values, Outputs(*results, part_grad_lse))
            totals.q[rows] += part.q
            for total, addend in zip(totals.inputs, part.inputs, strict=True):
                total += addend
            blocks = _as_block(part.k, part.v).split(_lengths(step.receives))
        return _InFlight(call.sequence.group, step.receives, blocks, step.sends, totals.k, totals.v)

    def collect(in_flight: _InFlight) -> None:
        """Adds the gradients that other ranks have computed for this rank's keys."""
        # Message by message: no slot is listed twice in one, so the sums are the same on every run.
        blocks = in_flight.wait().split(_lengths(in_flight.receives))
        for message, block in zip(in_flight.receives, blocks, strict=True):
            grad_k, grad_v = _from_block(block, k.shape[3])
            totals.k[:, :, message.slots] += grad_k
            totals.v[:, :, message.slots] += grad_v

    returning: list[_InFlight] = []
    for step in call.schedule.rounds:
        returning.append(differentiate(step, *fetcher.take()))
        if len(returning) > 1:  # the round before has had this round's time to arrive
            collect(returning.pop(0))
    for in_flight in returning:
        collect(in_flight)
    return [total.to(q.dtype) for total in (totals.q, totals.k, totals.v)], totals.inputs


def _input_gradient(call: ShardedCall, name: str, gradient: Tensor) -> Tensor:
    """Returns the gradient of an input as the caller gave it, from what this rank's queries contribute.

    A share gets the sum over all ranks. A whole input is like a weight, which the caller reduces.
    """
    dtype = call.scoring.inputs[name].dtype
    if name in call.share_axes:
        gradient = gradient.to(statistics_dtype(dtype))  # the ranks' backends may have summed in other dtypes
        call.sequence.group.add_up(gradient)
        positions = to_device(call.sequence.positions, gradient.device)
        gradient = gradient.index_select(call.share_axes[name], positions)
    return gradient.to(dtype)


def _as_block(k: Tensor, v: Tensor) -> Tensor:
    """Returns a **block**, the form that travels: (slots, batch, KV heads, key and value side by side)."""
    return torch.cat([k.permute(2, 0, 1, 3), v.permute(2, 0, 1, 3)], 3)


def _from_block(block: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Returns views of a block as k and v, each (batch, KV heads, slots, dim)."""
    both = block.permute(1, 2, 0, 3)
    return both[..., :head_dim], both[..., head_dim:]


def _lengths(messages: Sequence[Message]) -> list[int]:
    return [len(message.slots) for message in messages]


class _InFlight:
    """One round's messages on their way. What arrives has the sizes and the dtype of `k` and `v`."""

    def __init__(
        self,
        group: RankGroup,
        sends: Sequence[Message],
        blocks: Sequence[Tensor],
        receives: Sequence[Message],
        k: Tensor,
        v: Tensor,
    ) -> None:
        self.receives = receives
        lengths = _lengths(receives)
        width = k.shape[3] + v.shape[3]
        self._arrived = k.new_zeros((sum(lengths), *k.shape[:2], width))
        # A full block arrives in place. One with only some cells arrives in a buffer, and is spread later.
        self._to_spread = []
        incoming = []
        for message, block in zip(receives, self._arrived.split(lengths), strict=True):
            buffer = block
            if message.cells is not None:
                buffer = k.new_empty((len(message.cells), width))
                self._to_spread.append((block, message.cells, buffer))
            incoming.append((message.peer, buffer))
        outgoing = []
        for message, block in zip(sends, blocks, strict=True):
            wanted = block.contiguous() if message.cells is None else block.flatten(0, 2)[message.cells]
            outgoing.append((message.peer, wanted))
        self._transfer = group.send_and_receive(outgoing, incoming)

    def wait(self) -> Tensor:
        """Returns the blocks that have come, end to end."""
        self._transfer.wait()
        for block, cells, buffer in self._to_spread:
            block.flatten(0, 2)[cells] = buffer
        return self._arrived


class _Prefetcher:
    """Hands out each round's keys and values, with the next round's already on their way."""

    def __init__(self, call: ShardedCall, k: Tensor, v: Tensor) -> None:
        self._group = call.sequence.group
        self._rounds = iter(call.schedule.rounds)
        self._k = k
        self._v = v
        self._start_next()

    def take(self) -> tuple[Tensor, Tensor]:
        """Waits for a round's keys and values, and starts the next round before it returns them."""
        block = self._in_flight.wait()
        self._start_next()
        return _from_block(block, self._k.shape[3])

    def _start_next(self) -> None:
        step = next(self._rounds, Round([], []))  # after the last round, nothing travels
        k, v = self._k, self._v
        blocks = [_as_block(k[:, :, message.slots], v[:, :, message.slots]) for message in step.sends]
        self._in_flight = _InFlight(self._group, step.sends, blocks, step.receives, k, v)


def choose_top_blocks(sequence: SharedSequence, whole: Workload, call: Call) -> list[Tensor]:
    """Returns, for each `top` of the pattern, the table of the blocks that this rank's queries choose.

    A block is here a stretch of a document's keys. All ranks must call this, even one with no tokens.
    """
    q = call.q.detach().resolve_neg()
    k = call.k.detach().resolve_neg()
    tops = call.pattern.tops
    block_sizes = {sizes.block for node in tops for sizes in heads_by_sizes(node, q.shape[1]) if sizes.links}
    with torch.autocast(q.device.type, enabled=False), flops.uncounted():
        means = {size: _gather_means(sequence, whole, k, size) for size in sorted(block_sizes)}
        return [top.choose(node, call.backend, q, sequence.assignment.n, means.__getitem__) for node in tops]


def _gather_means(sequence: SharedSequence, whole: Workload, k: Tensor, size: int) -> Candidates:
    """Returns the mean key of every block of that size. Each rank sums the part of a block that it holds."""
    parts = whole.derive((_BlockParts, size), partial(_BlockParts, sequence, whole, size))
    rows, slots, places, counts, ranges = (
        on_device(whole, (parts, name), partial(getattr, parts, name), k.device)
        for name in ("rows", "slots", "places", "counts", "ranges")
    )
    # Rows that are laid out alike count as more heads of one row.
    keys = k.flatten(0, 1)[None] if whole.batch.rows == 1 else k
    sums = k.new_zeros((len(counts), keys.shape[1], k.shape[3]), dtype=torch.float64)
    if sums.numel():
        our_sums = sums.new_zeros((places.shape[1], *sums.shape[1:]))
        step = max(_NUMBERS_AT_ONCE // (slots.shape[1] * sums[0].numel()), 1)
        for start in range(0, len(slots), step):
            some = slice(start, min(start + step, len(slots)))
            held = keys[rows[some, None], :, slots[some]].masked_fill_(slots[some, :, None, None] < 0, 0)
            our_sums[some] = held.sum(1, dtype=sums.dtype)
        # Rank by rank, so that all ranks get the same bits on every run.
        for rank, their_sums in enumerate(sequence.group.gather(our_sums)):
            used = slice(parts.blocks_held[rank])
            sums[places[rank, used]] += their_sums[used]
    means = (sums / counts[:, None, None]).to(statistics_dtype(k.dtype))
    means = means.view(len(keys), parts.blocks_per_row, *sums.shape[1:]).transpose(1, 2).contiguous()
    return Candidates(means.view(*k.shape[:2], parts.blocks_per_row, k.shape[3]), *ranges)


class _BlockParts:
    """Says which ranks hold parts of which of `top`'s blocks. A block's **place** counts through all rows."""

    def __init__(self, sequence: SharedSequence, whole: Workload, size: int) -> None:
        assignment = sequence.assignment
        rank = sequence.group.rank
        blocks = top.CandidateBlocks(whole.batch, size, whole.layer.causal, assignment.n)
        row, number_in_row = blocks.where
        is_real = blocks.slots >= 0  # (blocks, keys): a document's last block may be short
        self.blocks_per_row = blocks.most
        place = row * blocks.most + number_in_row
        self.counts = np.ones(whole.batch.rows * blocks.most, np.int64)  # the keys at each place
        self.counts[place] = is_real.sum(1)

        # Each distinct (rank, block), sorted. As one number, since that sorts much faster.
        owner = np.where(is_real, assignment.owners()[blocks.slots], -1)
        pairs = np.unique((owner.astype(np.int64) * len(row) + np.arange(len(row))[:, None])[is_real])
        holder, block = np.divmod(pairs, max(len(row), 1))
        self.blocks_held = np.bincount(holder, minlength=assignment.ranks).tolist()
        self.places = np.zeros((assignment.ranks, max(self.blocks_held)), np.int64)  # of each rank's blocks
        number_on_rank = np.arange(len(holder)) - np.searchsorted(holder, holder)
        self.places[holder, number_on_rank] = place[block]

        # For this rank's blocks: the batch row, and each key's slot in the share, or -1 if it is not here.
        ours = block[holder == rank]
        self.rows = row[ours]
        self.slots = np.where(
            owner[ours] == rank, np.searchsorted(sequence.positions, blocks.slots[ours]), -1
        )
        self.ranges = blocks.ranges[:, :, sequence.positions]  # the blocks that each query may choose
        self.nbytes = sum(x.nbytes for x in (self.counts, self.places, self.rows, self.slots, self.ranges))
