"""A call's arguments in the memory layout of native/problem.h."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from attnspec.backends.cpu.score import DTYPES
from attnspec.backends.interface import Scoring
from attnspec.backends.scoring import dropout_gain, dropout_threshold

CPU = torch.device("cpu")
NO_LINKS, NO_GRADIENTS = (0,) * 2, (0,) * 8

_PROBLEM = struct.Struct("=10q 12q 4d 5q 8q 2q q 8q")


def empty_results(q: Tensor, value_dim: int) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = q.shape
    out = torch.empty(batch, heads, queries, value_dim, dtype=torch.float32, device=CPU)
    return out, torch.empty(batch, heads, queries, 2, dtype=torch.float32, device=CPU)


def view(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor with contiguous rows, which the caller must keep alive, and its `View`."""
    batch, head, row, column = tensor.stride()
    if column != 1 and tensor.shape[3] > 1:
        return view(tensor.contiguous())
    return tensor, (tensor.data_ptr(), batch, head, row)


def pack_problem(
    plan: int,
    q: Tensor,
    kv_heads: int,
    key_slots: int,
    views: tuple[int, ...],
    scoring: Scoring,
    factor: float,
    out: Tensor,
    lse: Tensor,
    score: tuple[int, ...],
    links: tuple[int, ...] = NO_LINKS,
    gradients: tuple[int, ...] = NO_GRADIENTS,
) -> bytes:
    """The tuples are runs of the struct's fields: `views` of q, k and v, and `score` from `programs` on."""
    batch, heads, queries, dim = q.shape
    return _PROBLEM.pack(
        *(plan, torch.get_num_threads(), DTYPES[q.dtype], batch, heads, kv_heads, queries, key_slots),
        *(dim, out.shape[3], *views, scoring.scale, factor, scoring.softcap, dropout_gain(scoring.dropout_p)),
        0 if scoring.sink_logits is None else scoring.sink_logits.data_ptr(),
        *(dropout_threshold(scoring.dropout_p), 0 if scoring.seed is None else int(scoring.seed)),
        *(out.data_ptr(), lse.data_ptr(), *score, *links, 0, *gradients),
    )


def link_table(table: Tensor | None, heads: int) -> tuple[int, ...]:
    """The fields of `Links` from `width` on."""
    if table is None:
        return (0,) * 8
    batch_size, table_heads, _, width = table.shape
    batch_stride, *strides = table.stride()
    sizes = table.element_size(), heads // table_heads
    return width, table.data_ptr(), *sizes, batch_stride * (batch_size > 1), *strides
