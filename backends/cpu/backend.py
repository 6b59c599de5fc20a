"""The threaded SIMD kernel in native/, on CPU tensors. It computes in float32."""

from __future__ import annotations

import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from attnspec.backends.cpu.score import DTYPES, NativeTables, native_program
from attnspec.backends.cpu.tables import NativePlan
from attnspec.backends.interface import Candidates, Gradients, Pages, Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.score import bind, token_vectors, zero_gradients
from attnspec.backends.scoring import dropout_gain, dropout_threshold
from attnspec.compiler.planner.workload import Workload

try:
    from attnspec.backends.cpu import _kernel
except ImportError:
    instruction_set = None
else:
    instruction_set = _kernel.instruction_sets()[0]

NOT_BUILT = "the cpu kernel was not built: install a C++ compiler (g++ or clang++) and reinstall attnspec"

_CPU = torch.device("cpu")
_PROBLEM = struct.Struct("=10q 12q 4d 5q 8q 2q 4q 8q")  # native/problem.h
_CHOICE = struct.Struct("=9q 4q 5q")
_NO_PAGES, _NO_GRADIENTS = (0,) * 4, (0,) * 8


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    if dtype not in DTYPES:
        return f"it takes float32, float16 and bfloat16, not {dtype}; 'blocksparse' takes float64"
    return None if instruction_set else NOT_BUILT


def forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, v)
    _run(work, q, k, v, scoring, out, lse, k.shape[2])
    return out if out_dtype is torch.float32 else out.to(out_dtype), lse


def decode(work: Workload, q: Tensor, pages: Pages, scoring: Scoring, first: int) -> tuple[Tensor, Tensor]:
    k, v, count = pages.keys[0], pages.values[0], len(pages.keys)
    out, lse = _results(q, v)
    table = pages.addresses.data_ptr()
    paging = (first, pages.size.bit_length() - 1, table, table + 8 * count)
    _run(work, q, k, v, scoring, out, lse, count * pages.size, paging=paging)
    return out if q.dtype is torch.float32 else out.to(q.dtype), lse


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
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    delta = torch.zeros_like(lse) if grad_lse is None else -grad_lse
    sums = zero_gradients(scoring, q)
    grad_out, view = _view(grad_out.to(q.dtype))
    gradients = (*view, *(x.data_ptr() for x in (grad_q, grad_k, grad_v, delta)))
    _run(work, q, k, v, scoring, out.float().contiguous(), lse, k.shape[2], gradients=gradients, sums=sums)
    grad_q, grad_k, grad_v = (grad.to(grad_dtype) for grad in (grad_q, grad_k, grad_v))
    return Gradients(grad_q, grad_k, grad_v, delta, tuple(sums.values()))


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    (q, view), (batch, heads, queries, dim) = _view(q), q.shape
    means, first, available = (x.contiguous() for x in candidates)
    table = torch.empty(batch, heads, queries, count, dtype=torch.int32, device=_CPU)
    choice = _CHOICE.pack(
        *(torch.get_num_threads(), DTYPES[q.dtype], batch, heads, means.shape[1], queries, dim),
        *(means.shape[2], count, *view, means.data_ptr(), first.data_ptr(), available.data_ptr()),
        *(queries * (len(first) > 1), table.data_ptr()),
    )
    assert instruction_set
    _kernel.choose(instruction_set, choice)
    return table


def _results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = q.shape
    out = torch.empty(batch, heads, queries, v.shape[3], dtype=torch.float32, device=_CPU)
    return out, torch.empty(batch, heads, queries, dtype=torch.float32, device=_CPU)


def _view(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor with contiguous rows, which the caller must keep alive, and its `View`."""
    batch, head, row, column = tensor.stride()
    if column != 1 and tensor.shape[3] > 1:
        return _view(tensor.contiguous())
    return tensor, (tensor.data_ptr(), batch, head, row)


def _run(
    work: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    key_slots: int,
    paging: tuple[int, ...] = _NO_PAGES,
    gradients: tuple[int, ...] = _NO_GRADIENTS,
    sums: Mapping[str, Tensor] | None = None,
) -> None:
    plan = work.derive(NativePlan, lambda: NativePlan(work.plan))
    batch, heads, queries, dim = q.shape
    if plan.key_slots > key_slots or work.batch.heads != heads or work.batch.rows not in (1, batch):
        raise ValueError(
            f"the plan was made for other tensors than q {tuple(q.shape)} and k {tuple(k.shape)}"
        )
    (q, q_view), (k, k_view), (v, v_view) = _view(q), _view(k), _view(v)
    score = bind(work, q, scoring, backward=sums is not None)
    program = native_program(score.program)
    reads: tuple[int, ...] = (0,) * 7
    if not score.is_plain:
        tables = NativeTables(score, sums or {}, scoring.score.axes if scoring.score else {})
        vectors = token_vectors(work, score.program)
        reads = tables.address, len(score.tables), scoring.first_query, *vectors.addresses
        reads += len(work.batch.queries), len(work.batch.keys)
    linking = 0, 0
    if bound := bind_links(work, q, k, scoring):
        links = plan.links(bound, heads)
        linking = links.buffer_info()[0], len(bound)
    problem = _PROBLEM.pack(
        *(plan.address, torch.get_num_threads(), DTYPES[q.dtype]),
        *(batch, heads, k.shape[1], queries, key_slots, dim, v.shape[3]),
        *(*q_view, *k_view, *v_view),
        *(scoring.scale, score.factor, scoring.softcap, dropout_gain(scoring.dropout_p)),
        0 if scoring.sink_logits is None else scoring.sink_logits.data_ptr(),
        *(dropout_threshold(scoring.dropout_p), 0 if scoring.seed is None else int(scoring.seed)),
        *(out.data_ptr(), lse.data_ptr(), program.address, *reads, *linking, *paging, *gradients),
    )
    assert instruction_set
    _kernel.run(instruction_set, problem)
