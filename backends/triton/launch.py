"""Forward and backward: the tensors that kernels write, their arguments, and their launches."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor
from triton import OutOfResources

from attnspec.backends.interface import Gradients, Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import link_sizes
from attnspec.backends.lse import fill_unseen, is_coarse
from attnspec.backends.score import BoundScore, bind
from attnspec.backends.triton import kernels, tuning, winners
from attnspec.backends.triton.arguments import (
    OPTIONS,
    grid,
    launch_options,
    redone,
    strided,
    strides,
    variant,
    weighting,
)
from attnspec.backends.triton.covering import Walk
from attnspec.backends.triton.generate import accumulating_function
from attnspec.backends.triton.link_kernels import Total
from attnspec.backends.triton.linked import LinkedLauncher
from attnspec.backends.triton.operations import encode_unspecialized
from attnspec.backends.triton.results import MERGED_ROWS, Result, merge_kernel
from attnspec.backends.triton.schedule import Launch, Problem, Schedule, build_schedule
from attnspec.backends.triton.sums import as_floats, empty_sums, units_for
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import Kernel, Machine, Tuning, padded
from attnspec.backends.triton.walk import Sizes, Strided, Variant
from attnspec.compiler.planner.build import Workload

_KERNELS = {
    "forward": kernels.forward_kernel,
    "grad_q": kernels.grad_q_kernel,
    "grad_kv": kernels.grad_kv_kernel,
}


def forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    lse = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
    with on_device(q.device):
        call = _Launcher(work, q, k, v, scoring, bind(work, q, scoring))
        out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=torch.float32 if call.linked else out_dtype)
        call.run("forward", (), (out,), lse)
        for each in call.linked:
            total = call.total(each, out, out_dtype, lse)
            for chunk in each.chunks():
                each.over_rows("forward", chunk, call.variant, total)
            out = total.final
    return out.to(out_dtype), lse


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
    with on_device(q.device):
        inputs, delta = _row_inputs(out, lse, grad_out.to(q.dtype), grad_lse)
        call = _Launcher(work, q, k, v, scoring, bind(work, q, scoring, backward=True))
        dtype = torch.float32 if call.linked else grad_dtype
        grad_q, grad_k, grad_v = (x.new_empty(x.shape, dtype=dtype) for x in (q, k, v))
        call.run("grad_q", inputs, (grad_q,))
        call.run("grad_kv", inputs, (grad_k, grad_v))
        for each in call.linked:
            total = call.total(each, grad_q, grad_dtype)
            for chunk in each.chunks():
                each.over_rows("grad_q", chunk, call.variant, *inputs, total)
                each.over_keys(chunk, call.variant, inputs, grad_k, grad_v)
            grad_q = total.final
        of_tables = call.table_gradients(inputs)
    given = ((name, scoring.inputs[name]) for name in scoring.learned)
    learned = (
        of_tables[name] if name in of_tables and x.numel() else lse.new_zeros(x.shape) for name, x in given
    )
    grad_q, grad_k, grad_v = (x.to(grad_dtype) for x in (grad_q, grad_k, grad_v))
    return Gradients(grad_q, grad_k, grad_v, delta, tuple(learned))


def mend_forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, lse: Tensor
) -> None:
    with on_device(q.device):
        call = _Launcher(work, q, k, v, scoring, bind(work, q, scoring))
        call.run("forward", (), (out,), lse, _trial(out, is_coarse(lse)))


def mend_backward(
    work: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grads: Sequence[Tensor],
) -> None:
    with on_device(q.device):
        inputs, _ = _row_inputs(out, lse, grad_out, None)
        call = _Launcher(work, q, k, v, scoring, bind(work, q, scoring, backward=True))
        coarse = is_coarse(lse)
        call.run("grad_q", inputs, (grads[0],), trial=_trial(grads[0], coarse))
        call.run(
            "grad_kv", inputs, (grads[1], grads[2]), trial=_trial(grads[1], coarse) + _trial(grads[2], coarse)
        )


def _trial(result: Tensor, coarse: Tensor) -> Tensor:
    """Returns a number that is finite if another kernel's result may stand."""
    return result.sum(dtype=torch.float32).masked_fill_(coarse, math.nan)


def _row_inputs(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> tuple[tuple[Strided, Tensor], Tensor]:
    """Returns what backward reads for each query, its output's gradient and its statistics, and its delta."""
    if grad_out.stride(3) != 1:  # as after `out.sum()`; loads along it could not be pipelined
        grad_out = grad_out.contiguous()
    _, heads, length, dim = out.shape
    delta = lse.new_empty(out.shape[:3])
    statistics = lse.new_empty((*delta.shape, kernels.STATISTICS.value))
    rows = 4096 // padded(dim)
    kernels.delta_kernel[grid(-(-delta.numel() // rows))](
        *(strided(out), lse, strided(grad_out), grad_lse, delta, statistics, delta.numel(), heads, length),
        *(rows, dim, padded(dim)),
        **OPTIONS,
    )
    return (strided(grad_out), statistics), delta


class _Launcher:
    """What the kernels of one forward or backward call share."""

    def __init__(
        self, work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, score: BoundScore
    ) -> None:
        self.work, self.q, self.v, self.scoring, self.score = work, q, v, scoring, score
        self.sizes = Sizes(q.shape[1], q.shape[2], k.shape[2])
        self.machine = tuning.describe(q.device)
        self.group = q.shape[1] // k.shape[1]
        self.copies = len(q) // work.batch.rows
        self.variant = variant(q, v.shape[3], scoring, score)
        self.arguments = (
            *(q.shape[1], self.group, q.shape[2], k.shape[2]),
            *(weighting(work, scoring, score, self.sizes, q.device), strided(q), strided(k), strided(v)),
        )
        self.winner = winners.find(work, _mean_document(work), q, k, v, scoring)
        self.linked = [
            LinkedLauncher(work, links, q, {x: self._tuning(x) for x in get_args(Kernel)}, self.arguments)
            for links in bind_links(work, q, k, scoring)
            if link_sizes(work, links)[1]
        ]

    def total(
        self, each: LinkedLauncher, carry: Tensor, dtype: torch.dtype, lse: Tensor | None = None
    ) -> Total:
        """The last linked pass rounds the result as it stores it, if it stores every row."""
        rounds = each is self.linked[-1] and each.is_complete and dtype != carry.dtype
        return Total(carry, torch.empty_like(carry, dtype=dtype) if rounds else carry, lse)

    def run(
        self,
        kernel: Kernel,
        inputs: tuple[Any, ...],
        outputs: tuple[Tensor, ...],
        lse: Tensor | None = None,
        trial: Tensor | None = None,
    ) -> None:
        """Fill `outputs`, and `lse` in the forward pass, from the fixed passes. `trial` is `Result`'s."""
        problem = self._problem(kernel)
        if shape := self.winner.shapes.get(kernel):
            tuned = problem._replace(tuning=problem.tuning._replace(shapes=(shape,), widest=None))
            try:
                return self._run(kernel, tuned, inputs, outputs, lse, trial)
            except OutOfResources as error:  # another batch can need another variant of the kernel
                if winners.trial is not None:
                    raise
                message = (
                    f"attnspec is using built-in tiles for a call that the tuned ones do not fit: {error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._run(kernel, problem, inputs, outputs, lse, trial)

    def _run(
        self,
        kernel: Kernel,
        problem: Problem,
        inputs: tuple[Any, ...],
        outputs: tuple[Tensor, ...],
        lse: Tensor | None,
        trial: Tensor | None,
    ) -> None:
        schedule = self._schedule(problem)
        sinks = None if lse is None else self.scoring.sink_logits
        if not schedule.complete:
            assert trial is None
            for output in outputs:
                output.zero_()
            if lse is not None:
                fill_unseen(lse, sinks)
        table = schedule.table.use()
        part_rows = self.copies * max((each.parts * each.shape.held for each in schedule.launches), default=0)
        unused = table.view(torch.float32)  # None in its place would be one more kernel to compile
        results = [
            _result(output, lse, sinks, schedule.carries, part_rows, unused)._replace(trial=trial)
            for output in outputs
        ]
        for launch in schedule.launches:
            shape, programs, merges, parts = launch.shape, launch.programs, launch.merges, launch.parts
            compiled_for = _for_launch(self.variant, launch, problem.transpose, self.machine)
            redo = redone(compiled_for, problem.tuning.redo)
            _KERNELS[kernel][grid(programs.number * self.copies)](
                *(table, *programs, parts, *self.arguments, *inputs, *results, compiled_for, redo),
                **launch_options(shape),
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
                    **OPTIONS,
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
        pairs = schedule.pairs * self.copies + sum(each.pairs for each in self.linked)
        for units in 0.0, units_for(pairs * max(map(targets.count, sums))):
            sums = {number: each._replace(units=units) for number, each in sums.items()}
            by_table = tuple(map(sums.get, range(len(tables))))
            for each in self.linked:
                for chunk in each.chunks():
                    each.over_rows("grad_tables", chunk, adding, *inputs, by_table)
            for launch in schedule.launches:
                kernels.grad_tables_kernel[grid(launch.programs.number * self.copies)](
                    *(table, *launch.programs, *self.arguments, *inputs),
                    by_table,
                    _for_launch(adding, launch, False, self.machine),
                    **launch_options(launch.shape),
                )
        return {program.tables[number]: as_floats(each) for number, each in sums.items()}

    def _schedule(self, problem: Problem) -> Schedule:
        return self.work.derive(problem, lambda: build_schedule(self.work.plan, problem))

    def _tuning(self, kernel: Kernel) -> Tuning:
        q, dim = self.q, max(self.q.shape[3], self.v.shape[3])
        program = self.score.program
        reads = bool(program.tables or program.query_vectors or program.key_vectors)
        return tuning.choose(kernel, self.machine, dim, q.element_size(), max(self.sizes[1:]), reads)

    def _problem(self, kernel: Kernel) -> Problem:
        q, sizes, choice = self.q, self.sizes, self._tuning(kernel)
        if kernel == "grad_kv":
            return Problem(choice, True, self.group, sizes.keys, self.copies, q.device)
        return Problem(choice, False, 1, sizes.queries, self.copies, q.device)


def _mean_document(work: Workload) -> int:
    """Returns how many queries a document has on average."""
    documents = work.batch.queries.document
    return len(documents) // int(documents[-1] - documents[0] + 1) if len(documents) else 0


def _for_launch(general: Variant, launch: Launch, transpose: bool, machine: Machine) -> Variant:
    return general._replace(
        held=launch.shape.held,
        streamed=launch.shape.streamed,
        walk=int(launch.walk),
        fuses=general.fuses and launch.walk != Walk.LISTED,
        masked=launch.masked,
        band_words=launch.band_words,
        overlaps=launch.overlaps,
        transpose=transpose,
        copies=tuning.vector_copies(machine, launch.shape),
    )


def _result(
    final: Tensor, lse: Tensor | None, sinks: Tensor | None, carries: bool, part_rows: int, unused: Tensor
) -> Result:
    carry = carry_lse = parts = part_lse = unused
    if carries:
        carry = (
            final if final.dtype == torch.float32 and final.is_contiguous() else unused.new_empty(final.shape)
        )
        carry_lse = unused.new_full((*final.shape[:3], 2), -math.inf)
    if part_rows:
        parts, part_lse = unused.new_empty((part_rows, final.shape[3])), unused.new_empty((part_rows, 2))
    row_strides = None
    if not final.is_contiguous():  # another kernel's result, which lies as its input does
        row_strides = tuple(encode_unspecialized(stride // final.shape[3]) for stride in strides(final)[:3])
    return Result(final, lse, sinks, carry, carry_lse, parts, part_lse, row_strides=row_strides)
