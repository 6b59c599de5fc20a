"""Forward and backward: the tensors that kernels write, their arguments, and their launches."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.interface import Gradients, Scoring
from attnspec.backends.triton import kernels, tuning
from attnspec.backends.triton.arguments import grid, strided, variant, weighting
from attnspec.backends.triton.results import MERGED_ROWS, Result, merge_kernel
from attnspec.backends.triton.schedule import Problem, build_schedule
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import Kernel, padded
from attnspec.backends.triton.walk import Sizes
from attnspec.compiler.planner.workload import Workload

_KERNELS = {
    "forward": kernels.forward_kernel,
    "grad_q": kernels.grad_q_kernel,
    "grad_kv": kernels.grad_kv_kernel,
}


def forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=out_dtype)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    with on_device(q.device):
        _Launcher(work, q, k, v, scoring).run("forward", (), (out,), lse)
    return out, lse


def backward(
    work: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grad_dtype: torch.dtype,
) -> Gradients:
    grad_q, grad_k, grad_v = (x.new_empty(x.shape, dtype=grad_dtype) for x in (q, k, v))
    delta = lse.new_empty(lse.shape)
    grad_out = grad_out.to(q.dtype)
    if grad_out.stride(3) != 1:  # as after `out.sum()`; loads along it could not be pipelined
        grad_out = grad_out.contiguous()
    block = padded(v.shape[3])
    rows = 4096 // block
    with on_device(q.device):
        kernels.delta_kernel[grid(-(-delta.numel() // rows))](
            strided(out),
            strided(grad_out),
            grad_lse,
            delta,
            delta.numel(),
            *q.shape[1:3],
            rows,
            v.shape[3],
            block,
        )
        call = _Launcher(work, q, k, v, scoring)
        inputs = strided(grad_out), lse, delta
        call.run("grad_q", inputs, (grad_q,))
        call.run("grad_kv", inputs, (grad_k, grad_v))
    return Gradients(grad_q, grad_k, grad_v, delta)


class _Launcher:
    """What the kernels of one forward or backward call share."""

    def __init__(self, work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
        self.work, self.q, self.v, self.scoring = work, q, v, scoring
        self.sizes = Sizes(q.shape[1], q.shape[2], k.shape[2])
        self.group = q.shape[1] // k.shape[1]
        self.copies = len(q) // work.batch.rows
        self.variant = variant(q, v.shape[3], scoring)
        self.arguments = (
            *(q.shape[1], self.group, q.shape[2], k.shape[2]),
            *(weighting(work, scoring, self.sizes, q.device), strided(q), strided(k), strided(v)),
        )

    def run(
        self, kernel: Kernel, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...], lse: Tensor | None = None
    ) -> None:
        """Fill `outputs`, and `lse` in the forward pass."""
        problem = self._problem(kernel)
        schedule = self.work.derive(problem, lambda: build_schedule(self.work.plan, problem))
        sinks = None if lse is None else self.scoring.sink_logits
        if not schedule.complete:
            for output in outputs:
                output.zero_()
            if lse is not None and sinks is not None:
                lse.copy_(sinks[:, None])
            elif lse is not None:
                lse.fill_(-math.inf)
        table = schedule.table.use()
        part_rows = self.copies * max((each.parts * each.shape.held for each in schedule.launches), default=0)
        unused = table.view(torch.float32)  # None in its place would be one more kernel to compile
        results = [_result(output, lse, sinks, schedule.carries, part_rows, unused) for output in outputs]
        for shape, walk, masked, band_words, overlaps, programs, merges, parts in schedule.launches:
            compiled_for = self.variant._replace(
                held=shape.held,
                streamed=shape.streamed,
                walk=int(walk),
                masked=masked,
                band_words=band_words,
                overlaps=overlaps,
                transpose=kernel == "grad_kv",
            )
            size = problem.tuning.redo
            redo = compiled_for._replace(held=size, streamed=size, exact=True, pieces=shape.streamed // size)
            _KERNELS[kernel][grid(programs.number * self.copies)](
                *(table, *programs, parts, *self.arguments, *inputs, *results, compiled_for, redo),
                num_warps=shape.warps,
                num_stages=shape.stages,
                enable_fp_fusion=True,  # off by default from Triton 3.10
                sanitize_overflow=False,  # dropout's hash wraps
            )
            for result in results if parts else ():
                _, heads, length, dim = result.final.shape
                blocks = grid(merges.number * self.copies, -(-shape.held // MERGED_ROWS.value))
                merge_kernel[blocks](
                    table, *merges, parts, heads, length, shape.held, result, dim, padded(dim)
                )

    def _problem(self, kernel: Kernel) -> Problem:
        q, sizes = self.q, self.sizes
        dim = max(q.shape[3], self.v.shape[3])
        choice = tuning.choose(kernel, tuning.describe(q.device), dim, q.element_size(), sizes.keys)
        if kernel == "grad_kv":
            return Problem(choice, True, self.group, sizes.keys, self.copies, q.device)
        return Problem(choice, False, 1, sizes.queries, self.copies, q.device)


def _result(
    final: Tensor, lse: Tensor | None, sinks: Tensor | None, carries: bool, part_rows: int, unused: Tensor
) -> Result:
    carry = carry_lse = parts = part_lse = unused
    if carries:
        carry = final if final.dtype == torch.float32 else unused.new_empty(final.shape)
        carry_lse = unused.new_full(final.shape[:3], -math.inf)
    if part_rows:
        parts, part_lse = unused.new_empty((part_rows, final.shape[3])), unused.new_empty(part_rows)
    return Result(final, lse, sinks, carry, carry_lse, parts, part_lse)
