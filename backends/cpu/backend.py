"""The `cpu` backend: calls the threaded SIMD kernel in native/ on CPU tensors. It sums in float32.

The extension does not link to torch, so it gets addresses and sizes, packed as C structs by `problem.py`,
`score.py` and `decoding.py`. Whatever a struct points to must stay alive until the kernel returns. The
functions here are those of `interface.Backend`, `Decoder` and `Repeater`.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from attnspec.backends import in_parts
from attnspec.backends.cpu import decoding, repeats
from attnspec.backends.cpu.problem import (
    CPU,
    NO_GRADIENTS,
    NO_LINKS,
    NativePages,
    NativePlan,
    Packed,
    empty_results,
    pack_problem,
    pack_weights,
    stored_dtype,
    view,
    with_plain_rows,
)
from attnspec.backends.cpu.score import DTYPES, NativeTables, native_program
from attnspec.backends.interface import (
    BlockIds,
    BoundStep,
    CacheTables,
    Candidates,
    Gradients,
    ListedKeys,
    NewTokens,
    Outputs,
    Problem,
    Repeat,
    Scoring,
    value_size,
)
from attnspec.backends.links import bind_links
from attnspec.backends.rounding import stored_width
from attnspec.backends.score import bind, token_vectors, zero_gradients

_why_absent = "the cpu kernel was not built: install a C++ compiler (g++ or clang++) and reinstall attnspec"
try:
    from attnspec.backends.cpu import _kernel
except ImportError as error:
    instruction_set = None
    if find_spec("attnspec.backends.cpu._kernel"):
        _why_absent = f"the cpu kernel is there but did not load, so reinstall attnspec: {error}"
else:
    instruction_set = _kernel.instruction_sets()[0]

_CHOICE = struct.Struct("=9q 4q 5q")  # native/problem.h
_ROWS_TO_PACK = struct.Struct("=7q 4q 2q")


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    if dtype not in DTYPES:
        return f"it takes float32, float16 and bfloat16, not {dtype}; 'blocksparse' takes float64"
    return None if instruction_set else _why_absent


@in_parts.forward
def forward(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(problem.q, value_size(problem.v, problem.pages), out_dtype)
    _run(problem, out, lse)
    return out, lse


@in_parts.add_weights
def add_weights(problem: Problem, lse: Tensor, weights: Tensor) -> None:
    _run(problem, lse.new_empty(0, 0, 0, 0), lse, weights=weights)


MOST_DECODED = 192  # see `Decoder`


def append(
    cache: CacheTables,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    ids: Tensor | None,
    inputs: Sequence[Tensor | None],
) -> NewTokens:
    k, v = with_plain_rows(k), with_plain_rows(v)
    new = decoding.empty_tokens(cache, k)
    packed = decoding.pack_append(cache, k, v, (real, ids, *inputs), new)
    _call("append", packed.fields)
    return new


def decode(
    keys: ListedKeys,
    step: BoundStep,
    q: Tensor,
    new: NewTokens,
    scoring: Scoring,
    out_dtype: torch.dtype,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, bool]:
    q = with_plain_rows(q)
    results = empty_results(q, value_size(keys.v, keys.pages), out_dtype)
    found = array("q", [0])
    packed = decoding.pack_step(keys, step, q, new, scoring, results, weights, found)
    _call("decode", packed.fields)
    return *results, bool(found[0])


decode_with_weights = decode  # see `Decoder`


def repeat(problem: Problem) -> Repeat:
    q = problem.q
    results = empty_results(q, problem.v.shape[3], q.dtype)
    return repeats.of_problem(partial(_call, "run"), _pack(problem, *results), results[0])


def repeat_step(
    cache: CacheTables, step: BoundStep, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> Repeat:
    new = decoding.empty_tokens(cache, k)
    appending = decoding.pack_append(cache, k, v, (None, None), new)
    results = empty_results(q, cache.value_dim, q.dtype)
    stepping = decoding.pack_step(cache.listed, step, q, new, scoring, results, None, array("q", [0]))
    attend = repeats.of_problem(partial(_call, "decode"), stepping, results[0], has_keys=False)
    return repeats.of_step(partial(_call, "append"), appending, attend)


@in_parts.backward
def backward(problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
    _, q, k, v, scoring, _ = problem
    out, lse, grad_out, grad_lse = outputs
    grad_q, grad_k, grad_v = (x.new_empty(x.shape, dtype=torch.float32) for x in (q, k, v))
    delta = lse.new_zeros(q.shape[:3]) if grad_lse is None else -grad_lse
    sums = zero_gradients(scoring, q)
    grad_out = with_plain_rows(grad_out.to(q.dtype))
    gradients = (*view(grad_out), *(x.data_ptr() for x in (grad_q, grad_k, grad_v, delta)))
    _run(problem, out.contiguous(), lse, gradients=gradients, sums=sums)
    grad_q, grad_k, grad_v = (grad.to(grad_dtype) for grad in (grad_q, grad_k, grad_v))
    return Gradients(grad_q, grad_k, grad_v, delta, tuple(sums.values()))


def pack(x: Tensor, bits: int) -> Tensor:
    return _pack_rows(x, bits, x.new_empty((*x.shape[:3], stored_width(x.shape[3], bits)), dtype=torch.uint8))


def rounded(x: Tensor, bits: int) -> Tensor:
    """Returns the numbers that `pack` would store, in one pass."""
    return _pack_rows(x, bits, x.new_empty(x.shape))


def _pack_rows(x: Tensor, bits: int, result: Tensor) -> Tensor:
    """Fills the result with packed rows, or with their numbers if it has a floating dtype."""
    x = with_plain_rows(x)
    sizes = torch.get_num_threads(), DTYPES[x.dtype], stored_dtype(x, bits), *x.shape
    if x.numel():
        _call("pack", _ROWS_TO_PACK.pack(*sizes, *view(x), result.is_floating_point(), result.data_ptr()))
    return result


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    q = with_plain_rows(q)
    batch, heads, queries, dim = q.shape
    means, first, available = (x.contiguous() for x in candidates)
    table = torch.empty(batch, heads, queries, count, dtype=torch.int32, device=CPU)
    choice = _CHOICE.pack(
        *(torch.get_num_threads(), DTYPES[q.dtype], batch, heads, means.shape[1], queries, dim),
        *(means.shape[2], count, *view(q), means.data_ptr(), first.data_ptr(), available.data_ptr()),
        *(queries * (len(first) > 1), table.data_ptr()),
    )
    _call("choose", choice)
    return table


def _call(function: str, fields: bytes) -> None:
    """Runs one of the kernel's functions on its struct."""
    getattr(_kernel, function)(instruction_set, fields)


def _run(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    gradients: tuple[int, ...] = NO_GRADIENTS,
    sums: Mapping[str, Tensor] | None = None,
    weights: Tensor | None = None,
) -> None:
    """Runs forward, or backward if it gets the addresses of `gradients` and the learned inputs' `sums`.

    With `weights` it adds to those instead, and only reads `lse`.
    """
    work, q, k, v, scoring, pages = problem
    if pages is None:
        k, v = with_plain_rows(k), with_plain_rows(v)
    problem = Problem(work, with_plain_rows(q), k, v, scoring, pages)
    packed = _pack(problem, out, lse, gradients, sums, weights)
    _call("run", packed.fields)


def _pack(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    gradients: tuple[int, ...] = NO_GRADIENTS,
    sums: Mapping[str, Tensor] | None = None,
    weights: Tensor | None = None,
) -> Packed:
    """Returns the struct that `_run` runs. It holds all that it points to but the tensors given here."""
    work, q, k, v, scoring, pages = problem
    plan = work.derive(NativePlan, lambda: NativePlan(work.plan))
    batch, heads, _, _ = q.shape
    _, kv_heads, key_slots, _ = k.shape
    if pages is not None:
        key_slots *= pages.ids.shape[1] if isinstance(pages, BlockIds) else pages.addresses.shape[1]
    if plan.key_slots > key_slots or work.batch.heads != heads or work.batch.rows not in (1, batch):
        raise ValueError(
            f"the plan was made for other tensors than q {tuple(q.shape)} and k {tuple(k.shape)}"
        )
    native_pages = None if pages is None else NativePages(k, v, pages)
    views = (*view(q), *(native_pages.views if native_pages else (*view(k), *view(v))))
    score = bind(work, q, scoring, backward=sums is not None)
    program = native_program(score.program)
    held: list[object] = [plan, native_pages, score, program]
    reads: tuple[int, ...] = (0,) * 7  # the struct's fields for what a score reads
    if not score.is_plain:
        tables = NativeTables(score, sums or {}, scoring.score.axes if scoring.score else {})
        vectors = token_vectors(work, score.program)
        reads = tables.address, len(score.tables), scoring.first_query, *vectors.addresses
        held += tables, vectors
        reads += len(work.batch.queries), len(work.batch.keys)
    linking: tuple[int, ...] = NO_LINKS
    if bound := bind_links(work, q, k, scoring):
        links = plan.links(bound, heads)
        held += links, bound
        linking = links.buffer_info()[0], len(bound)
    reads = (program.address, *reads)
    packed_weights = None if weights is None else pack_weights(weights, plan.key_columns)
    fields = pack_problem(
        plan.address,
        q,
        kv_heads,
        key_slots,
        views,
        scoring,
        score.factor,
        out,
        lse,
        reads,
        native_pages.address if native_pages else 0,
        linking,
        gradients,
        packed_weights,
    )
    return Packed(fields, [*held, packed_weights])
