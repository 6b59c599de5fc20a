"""Forward and backward: the tensors that kernels write, their arguments, and their launches."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.interface import Gradients, Scoring
from attnspec.backends.score import BoundScore, bind
from attnspec.backends.triton import kernels, tuning
from attnspec.backends.triton.arguments import grid, strided, variant, weighting
from attnspec.backends.triton.generate import accumulating_function
from attnspec.backends.triton.results import MERGED_ROWS, Result, merge_kernel
from attnspec.backends.triton.schedule import Launch, Problem, Schedule, build_schedule
from attnspec.backends.triton.sums import as_floats, empty_sums, units_for
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import Kernel, Shape, padded
from attnspec.backends.triton.walk import Sizes, Variant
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
        _Launcher(work, q, k, v, scoring, bind(work, q, scoring)).run("forward", (), (out,), lse)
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
        call = _Launcher(work, q, k, v, scoring, bind(work, q, scoring, backward=True))
        inputs = strided(grad_out), lse, delta
        call.run("grad_q", inputs, (grad_q,))
        call.run("grad_kv", inputs, (grad_k, grad_v))
        of_tables = call.table_gradients(inputs)
    given = ((name, scoring.inputs[name]) for name in scoring.learned)
    learned = (
        of_tables[name] if name in of_tables and x.numel() else lse.new_zeros(x.shape) for name, x in given
    )
    return Gradients(grad_q, grad_k, grad_v, delta, tuple(learned))


class _Launcher:
    """What the kernels of one forward or backward call share."""

    def __init__(
        self, work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, score: BoundScore
    ) -> None:
        self.work, self.q, self.v, self.scoring, self.score = work, q, v, scoring, score
        self.sizes = Sizes(q.shape[1], q.shape[2], k.shape[2])
        self.group = q.shape[1] // k.shape[1]
        self.copies = len(q) // work.batch.rows
        self.variant = variant(q, v.shape[3], scoring, score)
        self.arguments = (
            *(q.shape[1], self.group, q.shape[2], k.shape[2]),
            *(weighting(work, scoring, score, self.sizes, q.device), strided(q), strided(k), strided(v)),
        )

    def run(
        self, kernel: Kernel, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...], lse: Tensor | None = None
    ) -> None:
        """Fill `outputs`, and `lse` in the forward pass."""
        problem = self._problem(kernel)
        schedule = self._schedule(problem)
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
        for launch in schedule.launches:
            shape, programs, merges, parts = launch.shape, launch.programs, launch.merges, launch.parts
            compiled_for = _for_launch(self.variant, launch, problem.transpose)
            size = problem.tuning.redo
            redo = compiled_for._replace(
                held=min(size, shape.held), streamed=size, exact=True, cuts=shape.streamed // size
            )
            _KERNELS[kernel][grid(programs.number * self.copies)](
                *(table, *programs, parts, *self.arguments, *inputs, *results, compiled_for, redo),
                **_options(shape),
            )
            for result in results if parts else ():
                _, heads, length, dim = result.final.shape
                blocks = grid(merges.number * self.copies, -(-shape.held // MERGED_ROWS.value))
                merge_kernel[blocks](
                    table,
                    *merges,
                    parts,
                    heads,
                    length,
                    shape.held,
                    result,
                    dim,
                    padded(dim),
                    num_warps=tuning.joining_warps(dim),
                )

    def table_gradients(self, inputs: tuple[Any, ...]) -> dict[str, Tensor]:
        """Of the learned tables that the score has a gradient for."""
        program, tables = self.score.program, self.score.tables
        targets = [int(each.number) for each in program.instructions if each.op == "accumulate"]
        if not targets:
            return {}
        schedule = self._schedule(self._problem("grad_tables"))
        table = schedule.table.use()
        long_places = any(tables[number].numel() >= 2**31 for number in targets)
        adding = self.variant._replace(accumulate=accumulating_function(program, long_places))
        sums = {number: empty_sums(tables[number]) for number in set(targets)}
        for units in 0.0, units_for(schedule.pairs * self.copies * max(map(targets.count, sums))):
            sums = {number: each._replace(units=units) for number, each in sums.items()}
            for launch in schedule.launches:
                kernels.grad_tables_kernel[grid(launch.programs.number * self.copies)](
                    *(table, *launch.programs, *self.arguments, *inputs),
                    tuple(map(sums.get, range(len(tables)))),
                    _for_launch(adding, launch, False),
                    **_options(launch.shape),
                )
        return {program.tables[number]: as_floats(each) for number, each in sums.items()}

    def _schedule(self, problem: Problem) -> Schedule:
        return self.work.derive(problem, lambda: build_schedule(self.work.plan, problem))

    def _problem(self, kernel: Kernel) -> Problem:
        q, sizes = self.q, self.sizes
        dim = max(q.shape[3], self.v.shape[3])
        length = max(sizes.queries, sizes.keys)
        choice = tuning.choose(kernel, tuning.describe(q.device), dim, q.element_size(), length)
        if kernel == "grad_kv":
            return Problem(choice, True, self.group, sizes.keys, self.copies, q.device)
        return Problem(choice, False, 1, sizes.queries, self.copies, q.device)


def _for_launch(general: Variant, launch: Launch, transpose: bool) -> Variant:
    return general._replace(
        held=launch.shape.held,
        streamed=launch.shape.streamed,
        walk=int(launch.walk),
        masked=launch.masked,
        band_words=launch.band_words,
        overlaps=launch.overlaps,
        transpose=transpose,
    )


def _options(shape: Shape) -> dict[str, Any]:
    return {
        "num_warps": shape.warps,
        "num_stages": shape.stages,
        "enable_fp_fusion": True,  # off by default from Triton 3.10
        "sanitize_overflow": False,  # dropout's hash wraps, and so may a score's integers
    }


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
