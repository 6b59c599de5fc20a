"""Runs forward and backward: allocates what the kernels write, gathers their arguments, and launches them.

A call's plan has two kinds of work. Its **planned passes** are known on the host: `schedule.py` lists their
tiles, and the kernels in `kernels/attention.py` run them. Its **linked passes** follow links that are chosen
on the device: `linked.py` launches the same kernels for those afterwards. They join their results with the
earlier ones, which therefore stay in float32 until the end.

As in FlashAttention-2, backward first finds each query's delta, `out · grad_out`, and then has one kernel for
dQ and one for dK and dV. A log-sum-exp is a pair of floats (`backends/lse.py`).
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from triton import OutOfResources

from attnspec.backends import in_parts
from attnspec.backends.blocksparse import backend as blocksparse
from attnspec.backends.interface import Gradients, Outputs, Problem, value_size
from attnspec.backends.links import bind_links
from attnspec.backends.links import tensors as link_tensors
from attnspec.backends.lse import fill_unseen, is_coarse
from attnspec.backends.pages import without_pages
from attnspec.backends.rounding import stored_width
from attnspec.backends.rules import MAX_HEAD_DIM
from attnspec.backends.score import bind
from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.arguments import (
    OPTIONS,
    CallArguments,
    grid,
    launch_tiles,
    strided,
    strides,
    variant,
    weighting,
    with_pages,
)
from attnspec.backends.triton.generate import accumulating_function
from attnspec.backends.triton.kernels import attention
from attnspec.backends.triton.kernels.link_walk import Total
from attnspec.backends.triton.kernels.packed import pack_kernel
from attnspec.backends.triton.kernels.results import MERGED_ROWS, Result, merge_kernel
from attnspec.backends.triton.kernels.sums import as_floats, empty_sums, units_for
from attnspec.backends.triton.kernels.walk import (
    STATISTICS,
    CallSizes,
    Strided,
    TileLists,
    Variant,
    encode_unspecialized,
)
from attnspec.backends.triton.linked import LinkedLauncher
from attnspec.backends.triton.paging import in_used_pages
from attnspec.backends.triton.schedule import Launch, Programs, Schedule, ScheduleSpec, build_schedule
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import Kernel, Tuning, padded
from attnspec.compiler.planner.build import Workload

# What backward's kernels read for each query: its output's gradient, and `delta_kernel`'s statistics.
_RowInputs = tuple[Strided, Tensor]


@in_parts.forward
def forward(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the attention output and each query's log-sum-exp."""
    q = problem.q
    lse = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
    with on_device(q.device):
        launcher = _Launcher(problem)
        shape = *q.shape[:3], launcher.variant.value_dim
        out = q.new_empty(shape, dtype=torch.float32 if launcher.linked else out_dtype)
        launcher.run("forward", (), (out,), lse)
        for linked in launcher.linked:
            total = launcher.total(linked, out, out_dtype, lse)
            for chunk in linked.chunks():
                linked.over_rows("forward", chunk, launcher.variant, total)
            out = total.final
    return out.to(out_dtype), lse


@in_parts.backward
def backward(problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
    """Returns the gradients of q, k and v, and of the score's learned inputs."""
    _, q, k, v, scoring, _ = problem
    with on_device(q.device):
        inputs, delta = _row_inputs(outputs, q.dtype)
        launcher = _Launcher(problem, backward=True)
        dtype = torch.float32 if launcher.linked else grad_dtype
        grad_q, grad_k, grad_v = (x.new_empty(x.shape, dtype=dtype) for x in (q, k, v))
        launcher.run("grad_q", inputs, (grad_q,))
        launcher.run("grad_kv", inputs, (grad_k, grad_v))
        for linked in launcher.linked:
            total = launcher.total(linked, grad_q, grad_dtype)
            for chunk in linked.chunks():
                linked.over_rows("grad_q", chunk, launcher.variant, *inputs, total)
                linked.over_keys(chunk, launcher.variant, inputs, grad_k, grad_v)
            grad_q = total.final
        of_tables = launcher.table_gradients(inputs)
    learned = []
    for name in scoring.learned:
        table = scoring.inputs[name]
        has_gradient = name in of_tables and table.numel() > 0
        learned.append(of_tables[name] if has_gradient else delta.new_zeros(table.shape))
    grad_q, grad_k, grad_v = (x.to(grad_dtype) for x in (grad_q, grad_k, grad_v))
    return Gradients(grad_q, grad_k, grad_v, delta, tuple(learned))


@in_parts.add_weights
def add_weights(problem: Problem, lse: Tensor, weights: Tensor) -> None:
    """Adds each pair's weight to `weights`. Only sums over queries have a kernel, which is that of dK and dV.

    A key's dV is the sum of its weights times the output's gradient. So if that gradient is one-hot by which
    of a KV head's query heads it is, dV has each head's sum.
    """
    q = problem.q
    group = q.shape[1] // problem.k.shape[1]
    if weights.shape[2] > 1 or group > MAX_HEAD_DIM:
        return blocksparse.add_weights(problem, lse, weights)
    work, _, k, _, scoring, _ = without_pages(problem)
    one_hot = torch.eye(group, dtype=q.dtype, device=q.device).repeat(k.shape[1], 1)
    grad_out = one_hot[None, :, None].expand(*q.shape[:3], group)
    v = k.new_zeros(group).expand(*k.shape[:3], group)
    with on_device(q.device):
        inputs, _ = _row_inputs(Outputs(grad_out * 0, lse, grad_out), q.dtype)
        launcher = _Launcher(
            Problem(work, q, k, v, scoring._replace(dropout_p=0.0, seed=None)), backward=True
        )
        grad_k, sums = (lse.new_empty(x.shape) for x in (k, v))
        launcher.run("grad_kv", inputs, (grad_k, sums))
        for linked in launcher.linked:
            for chunk in linked.chunks():
                linked.over_keys(chunk, launcher.variant, inputs, grad_k, sums)
    keys = work.batch.keys
    row, slot, column = link_tensors.on_device(
        work, "keys by column", lambda: np.stack([keys.row, keys.slot, keys.column]), q.device
    )
    rows = slice(None) if work.batch.rows == 1 else row
    weights[:, :, 0].mT[rows, column] += sums.transpose(1, 2).flatten(2)[rows, slot]


def pack(x: Tensor, bits: int) -> Tensor:
    """Returns k or v as packed rows."""
    batch, heads, length, dim = x.shape
    packed = x.new_empty((batch, heads, length, stored_width(dim, bits)), dtype=torch.uint8)
    rows = 16  # for each program
    if x.numel():
        with on_device(x.device):
            programs = grid(batch * heads * -(-length // rows))
            pack_kernel[programs](strided(x), strided(packed), heads, length, dim, bits, rows, **OPTIONS)
    return packed


def recompute_nonfinite(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """Overwrites the results of SDPA's kernel with ours, if they are not all finite or `is_coarse(lse)`.

    SDPA lets an inf or NaN reach queries that do not see it, and keeps a log-sum-exp in one float. The GPU
    decides whether to recompute, so nothing waits. The results' first three axes may lie in memory in any
    order. It is for a workload in which every query sees a key, every key is seen, and there are no links.
    """
    with on_device(out.device):
        launcher = _Launcher(problem)
        launcher.run("forward", (), (out,), lse, _checked_sum(out, is_coarse(lse)))


def recompute_nonfinite_gradients(problem: Problem, outputs: Outputs, grads: Sequence[Tensor]) -> None:
    """Launches our backward kernels over SDPA's gradients. Each exits at once, unless its own are bad."""
    with on_device(problem.q.device):
        inputs, _ = _row_inputs(outputs, problem.q.dtype)
        launcher = _Launcher(problem, backward=True)
        coarse = is_coarse(outputs.lse)
        grad_q, grad_k, grad_v = grads[:3]
        launcher.run("grad_q", inputs, (grad_q,), sdpa_sum=_checked_sum(grad_q, coarse))
        launcher.run(
            "grad_kv",
            inputs,
            (grad_k, grad_v),
            sdpa_sum=_checked_sum(grad_k, coarse) + _checked_sum(grad_v, coarse),
        )


def _checked_sum(result: Tensor, coarse: Tensor) -> Tensor:
    """Returns the sum of SDPA's result, on the device. It is finite just if that result may stand.

    `coarse` says that SDPA's log-sum-exp, which is one float, has lost too much for the weights to be right.
    """
    return result.sum(dtype=torch.float32).masked_fill_(coarse, math.nan)


def _row_inputs(outputs: Outputs, dtype: torch.dtype) -> tuple[_RowInputs, Tensor]:
    """Runs `delta_kernel`, and returns what the backward kernels read for each query, and its delta."""
    out, lse, grad_out, grad_lse = outputs
    grad_out = grad_out.to(dtype)
    if grad_out.stride(3) != 1:  # as after `out.sum()`; loads along it could not be pipelined
        grad_out = grad_out.contiguous()
    _, heads, length, dim = out.shape
    delta = lse.new_empty(out.shape[:3])
    statistics = lse.new_empty((*delta.shape, STATISTICS.value))
    rows = 4096 // padded(dim)  # for each program
    attention.delta_kernel[grid(-(-delta.numel() // rows))](
        *(strided(out), lse, strided(grad_out), grad_lse, delta, statistics, delta.numel(), heads, length),
        *(rows, dim, padded(dim)),
        **OPTIONS,
    )
    return (strided(grad_out), statistics), delta


class _Launcher:
    """Launches the kernels of one forward or backward call, and holds the arguments that they share."""

    def __init__(self, problem: Problem, backward: bool = False) -> None:
        work, q, k, v, scoring, pages = problem
        self.pages = None
        k_length = k.shape[2]
        if pages is not None:
            work, self.pages, k_length = in_used_pages(problem)
        score = bind(work, q, scoring, backward)
        self.work = work
        self.q = q
        self.scoring = scoring
        self.score = score
        self.sizes = CallSizes(q.shape[1], q.shape[2], k_length)
        self.machine = tuning.describe(q.device)
        self.group = q.shape[1] // k.shape[1]  # query heads for each KV head
        self.copies = len(q) // work.batch.rows  # batch rows that share each row of the plan
        self.variant = variant(q, value_size(v, pages), scoring, score)
        if pages is not None:
            self.variant = with_pages(self.variant, k.shape[2], pages.packing)
        self.arguments = CallArguments(
            heads=q.shape[1],
            group=self.group,
            q_length=q.shape[2],
            k_length=k_length,
            weighting=weighting(work, scoring, score, self.sizes, q.device),
            q=strided(q),
            k=strided(k),
            v=strided(v),
        )
        self.winner = winners.find(work, _mean_document(work), q, k, v, scoring)
        self.linked: list[LinkedLauncher] = []
        for links in bind_links(work, q, k, scoring):
            _, links_per_query = link_tensors.link_sizes(work, links)
            if links_per_query:
                tunings = {kernel: self._tuning(kernel) for kernel in get_args(Kernel)}
                self.linked.append(LinkedLauncher(work, links, q, tunings, self.arguments, self.pages))

    def total(
        self, linked: LinkedLauncher, carry: Tensor, dtype: torch.dtype, lse: Tensor | None = None
    ) -> Total:
        """Returns where a linked pass reads the float32 result so far, `carry`, and stores the new one.

        The last one rounds to `dtype` as it stores, if it stores every row.
        """
        rounds = linked is self.linked[-1] and linked.is_complete and dtype != carry.dtype
        return Total(carry, torch.empty_like(carry, dtype=dtype) if rounds else carry, lse)

    def run(
        self,
        kernel: Kernel,
        inputs: _RowInputs | tuple[()],
        outputs: tuple[Tensor, ...],
        lse: Tensor | None = None,
        sdpa_sum: Tensor | None = None,
    ) -> None:
        """Fills `outputs`, and `lse` in forward, from the planned passes, with tuned tiles if there are any.

        `sdpa_sum` is the sum of what SDPA's kernel has left in `outputs`. If it is finite, they stand.
        """
        spec = self._schedule_spec(kernel)
        shape = self.winner.shapes.get(kernel)
        if shape:
            tuned = spec._replace(tuning=spec.tuning._replace(shapes=(shape,), widest=None))
            try:
                return self._run(kernel, tuned, inputs, outputs, lse, sdpa_sum)
            except OutOfResources as error:  # another batch can need another variant of the kernel
                if winners.trial is not None:  # `attnspec tune` is trying this very shape
                    raise
                message = (
                    f"attnspec is using built-in tiles for a call that the tuned ones do not fit: {error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._run(kernel, spec, inputs, outputs, lse, sdpa_sum)

    def _run(
        self,
        kernel: Kernel,
        spec: ScheduleSpec,
        inputs: _RowInputs | tuple[()],
        outputs: tuple[Tensor, ...],
        lse: Tensor | None,
        sdpa_sum: Tensor | None,
    ) -> None:
        """Runs each launch of the spec's schedule, and after it the merging of the tiles that it split."""
        schedule = self._schedule(spec)
        sinks = None if lse is None else self.scoring.sink_logits
        if not schedule.complete:
            assert sdpa_sum is None
            for output in outputs:
                output.zero_()
            if lse is not None:
                fill_unseen(lse, sinks)
        table = schedule.table.use()
        part_rows = max((launch.parts * launch.shape.held for launch in schedule.launches), default=0)
        part_rows *= self.copies
        unused = table.view(torch.float32)  # None in its place would be one more kernel to compile
        results = [_result(output, lse, sinks, schedule.carries, part_rows, unused) for output in outputs]
        for launch in schedule.launches:
            lists = _lists(table, launch.programs, launch, sdpa_sum)._replace(pages=self.pages)
            self._launch(kernel, launch, spec, self.variant, lists, *inputs, *results)
            if launch.parts:
                for result in results:
                    self._merge(_lists(table, launch.merges, launch, sdpa_sum), launch, result)

    def _launch(
        self,
        kernel: Kernel,
        launch: Launch,
        spec: ScheduleSpec,
        general: Variant,
        lists: TileLists,
        *rest: object,
    ) -> None:
        """Launches a kernel once. `general` is the call's options, and `rest` the arguments after V."""
        compiled_for = general._replace(
            walk=int(launch.walk),
            masked=launch.masked,
            band_words=launch.band_words,
            overlaps=launch.overlaps,
            copies=tuning.vector_copies(self.machine, launch.shape),
        )
        programs = launch.programs.number * self.copies
        arguments = lists, *self.arguments, *rest
        launch_tiles(kernel, programs, arguments, compiled_for, launch.shape, spec.tuning)

    def _merge(self, lists: TileLists, launch: Launch, result: Result) -> None:
        """Joins the partial results of the programs that shared a tile."""
        _, heads, length, dim = result.final.shape
        tile = launch.shape.held
        merge_kernel[grid(launch.merges.number * self.copies, -(-tile // MERGED_ROWS.value))](
            *(lists, heads, length, tile, result, dim, padded(dim)),
            num_warps=tuning.joining_warps(dim),
            **OPTIONS,
        )

    def table_gradients(self, inputs: _RowInputs) -> dict[str, Tensor]:
        """Returns the gradients of the score's learned tables, by name, if it has any.

        Every pair is visited twice, so that the sums do not depend on their order: see `sums.py`.
        """
        program = self.score.program
        tables = self.score.tables
        # The table that each of a pair's terms goes to. A score may read one table several times.
        targets = [int(step.number) for step in program.instructions if step.op == "accumulate"]
        if not targets:
            return {}
        spec = self._schedule_spec("grad_tables")
        schedule = self._schedule(spec)
        table = schedule.table.use()
        long_places = any(tables[number].numel() >= 2**31 for number in targets)
        adding = self.variant._replace(accumulate=accumulating_function(program, long_places))
        sums = {number: empty_sums(tables[number]) for number in set(targets)}
        pairs = schedule.pairs * self.copies + sum(linked.pairs for linked in self.linked)
        most_terms = pairs * max(targets.count(number) for number in sums)
        for units in (0.0, units_for(most_terms)):  # first the exponents, and then the totals
            sums = {number: of_table._replace(units=units) for number, of_table in sums.items()}
            by_table = tuple(sums.get(number) for number in range(len(tables)))
            for linked in self.linked:
                for chunk in linked.chunks():
                    linked.over_rows("grad_tables", chunk, adding, *inputs, by_table)
            for launch in schedule.launches:
                lists = _lists(table, launch.programs, launch, None)
                self._launch("grad_tables", launch, spec, adding, lists, *inputs, by_table)
        return {program.tables[number]: as_floats(of_table) for number, of_table in sums.items()}

    def _schedule(self, spec: ScheduleSpec) -> Schedule:
        """Returns the spec's schedule, which is built once and kept with the workload."""
        return self.work.derive(spec, lambda: build_schedule(self.work.plan, spec))

    def _tuning(self, kernel: Kernel) -> Tuning:
        dim = max(self.variant.dim, self.variant.value_dim)
        length = max(self.sizes.queries, self.sizes.keys)
        program = self.score.program
        score_reads = bool(program.tables or program.query_vectors or program.key_vectors)
        return tuning.choose(kernel, self.machine, dim, self.q.element_size(), length, score_reads)

    def _schedule_spec(self, kernel: Kernel) -> ScheduleSpec:
        """Returns what a kernel's schedule depends on. dK and dV hold keys, and the others queries."""
        holds_keys = kernel == "grad_kv"
        return ScheduleSpec(
            tuning=self._tuning(kernel),
            transpose=holds_keys,
            group=self.group if holds_keys else 1,
            length=self.sizes.keys if holds_keys else self.sizes.queries,
            copies=self.copies,
            device=self.q.device,
        )


def _mean_document(work: Workload) -> int:
    """Returns how many queries a document has on average."""
    documents = work.batch.queries.document
    return len(documents) // int(documents[-1] - documents[0] + 1) if len(documents) else 0


def _lists(table: Tensor, programs: Programs, launch: Launch, sdpa_sum: Tensor | None) -> TileLists:
    """Returns the argument that tells a kernel its work: those records of the schedule's table."""
    at, count, parts = map(encode_unspecialized, (programs.at, programs.number, launch.parts))
    return TileLists(table, at, count, parts, sdpa_sum)


def _result(
    final: Tensor, lse: Tensor | None, sinks: Tensor | None, carries: bool, part_rows: int, unused: Tensor
) -> Result:
    """Returns an output with the float32 buffers that its kernels need, and `unused` for the others.

    With `carries`, several launches add to the same rows. `part_rows` are for programs that share a tile.
    """
    carry = carry_lse = parts = part_lse = unused
    if carries:
        can_carry = final.dtype == torch.float32 and final.is_contiguous()
        carry = final if can_carry else unused.new_empty(final.shape)
        carry_lse = unused.new_full((*final.shape[:3], 2), -math.inf)
    if part_rows:
        parts = unused.new_empty((part_rows, final.shape[3]))
        part_lse = unused.new_empty((part_rows, 2))
    row_strides = None
    if not final.is_contiguous():  # SDPA's result, which lies as its input does
        row_strides = tuple(encode_unspecialized(stride // final.shape[3]) for stride in strides(final)[:3])
    return Result(final, lse, sinks, carry, carry_lse, parts, part_lse, row_strides=row_strides)
