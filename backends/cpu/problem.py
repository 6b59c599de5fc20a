"""Packs a call's arguments and its plan into the C structs of native/problem.h, for the `cpu` kernel.

Every field is eight bytes wide, so a struct is a list of integers and floats in the header's order. Change
both together. A plan is packed once and kept with its workload; a `Problem` is packed for each call.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.cpu.score import DTYPES
from attnspec.backends.interface import AnyPages, BlockIds, Scoring
from attnspec.backends.links import BoundLinks
from attnspec.backends.rules import dropout_gain, dropout_threshold
from attnspec.compiler.batch import Batch
from attnspec.compiler.plan import BitMask, Draws, Indices, LinkedPass, Pass, Plan, Stencil

CPU = torch.device("cpu")
NO_LINKS, NO_GRADIENTS = (0,) * 2, (0,) * 8

_PACKED_DTYPES = {8: 3, 4: 4}
_PROBLEM = struct.Struct("=10q 12q 4d 6q 8q 2q 2q 8q")


class Packed(NamedTuple):
    """The arguments of a C++ kernel call, as the bytes of a C struct.

    The struct has raw addresses, so `held` keeps their owners alive until the call returns.
    """

    fields: bytes
    held: Sequence[object]


def empty_results(q: Tensor, value_dim: int, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns an unfilled output and log-sum-exp."""
    batch, heads, queries, _ = q.shape
    out = torch.empty(batch, heads, queries, value_dim, dtype=out_dtype, device=CPU)
    return out, torch.empty(batch, heads, queries, 2, dtype=torch.float32, device=CPU)


def with_plain_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if its rows are not contiguous."""
    return tensor if tensor.stride()[3] == 1 or tensor.shape[3] <= 1 else tensor.contiguous()


def view(tensor: Tensor) -> tuple[int, ...]:
    """Returns the `View` of a tensor with plain rows, which the caller must keep alive."""
    return tensor.data_ptr(), *tensor.stride()[:3]


def stored_dtype(x: Tensor, bits: int) -> int:
    """Returns the kernel's `Dtype` for k or v, which is packed unless `bits` is 0."""
    return _PACKED_DTYPES[bits] if bits else DTYPES[x.dtype]


class NativePages:
    """Keys in pages: the `fields` of a `Pages` struct, its `address`, and k's and v's `views`."""

    def __init__(self, k: Tensor, v: Tensor, pages: AnyPages) -> None:
        *k_strides, k_columns = k.stride()
        *v_strides, v_columns = v.stride()
        self.views = k.data_ptr(), *k_strides, v.data_ptr(), *v_strides
        if isinstance(pages, BlockIds):
            where = pages.ids.data_ptr(), pages.ids.stride(0), k.shape[2], k.shape[0], 0, 0, 0, 0
        else:
            keys, values, head_strides = (row.data_ptr() for row in pages.addresses)
            where = 0, 0, 0, 0, keys, values, head_strides, pages.heads[1].data_ptr()
        key_bits, value_bits, _ = pages.packing
        self.fields = array(
            "q", (stored_dtype(k, key_bits), stored_dtype(v, value_bits), k_columns, v_columns, *where)
        )
        self.address = self.fields.buffer_info()[0]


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
    pages: int,
    links: tuple[int, ...] = NO_LINKS,
    gradients: tuple[int, ...] = NO_GRADIENTS,
    weights: array[int] | None = None,
) -> bytes:
    """Returns the `Problem` struct. `plan` and `pages` are addresses, or 0.

    The tuples are runs of the struct's fields: `views` of q, k and v, and `score` from `programs` on.
    """
    batch, heads, queries, dim = q.shape
    return _PROBLEM.pack(
        *(plan, torch.get_num_threads(), DTYPES[q.dtype], batch, heads, kv_heads, queries, key_slots),
        *(dim, out.shape[3], *views, scoring.scale, factor, scoring.softcap, dropout_gain(scoring.dropout_p)),
        0 if scoring.sink_logits is None else scoring.sink_logits.data_ptr(),
        *(dropout_threshold(scoring.dropout_p), 0 if scoring.seed is None else int(scoring.seed)),
        *(DTYPES[out.dtype], out.data_ptr(), lse.data_ptr(), *score, *links, pages),
        *(0 if weights is None else weights.buffer_info()[0], *gradients),
    )


def pack_weights(weights: Tensor, key_columns: int) -> array[int]:
    """Returns a `Weights` struct, which the caller must keep alive. `key_columns` is an address."""
    return array("q", (weights.data_ptr(), *weights.shape[2:], key_columns))


def link_table(table: Tensor | None, heads: int) -> tuple[int, ...]:
    """Returns the fields of a `Links` struct from `width` on. No table stands for links that are drawn."""
    if table is None:
        return (0,) * 8
    batch_size, table_heads, _, width = table.shape
    batch_stride, *strides = table.stride()
    sizes = table.element_size(), heads // table_heads
    return width, table.data_ptr(), *sizes, batch_stride * (batch_size > 1), *strides


_FAN_OUT = 16  # as in native/tiling.cpp


class NativePlan:
    """A plan as C structs. `address` points at the `Plan`, which is valid while this object lives."""

    def __init__(self, plan: Plan) -> None:
        self._arrays: list[Any] = []
        self.nbytes = 0
        queries, keys = plan.batch.queries, plan.batch.keys
        self.key_columns = self._hold(keys.column)
        self.key_slots = int(keys.slot.max(initial=-1)) + 1
        passes = [self._pass(pass_) for pass_ in plan.passes]
        columns = queries.row, queries.slot, queries.ordinal, queries.document
        tokens = map(self._hold, (*columns, keys.slot, keys.position, keys.document))
        self.address = self._hold([plan.batch.rows == 1, *tokens, len(keys), len(passes), self._hold(passes)])
        self._linked = {pass_: self._linked_pass(pass_, plan.batch) for pass_ in plan.linked}

    def links(self, bound: Sequence[BoundLinks], heads: int) -> array[int]:
        """Returns a `Links` struct for each of the call's linked passes."""
        words, order = array("q"), [links.pass_ for links in bound]
        for pass_, table, rows, first_row, sharing, earlier in bound:
            address, most_drawn = self._linked[pass_]
            first_earlier = order.index(earlier[0].pass_) if earlier else 0
            words.extend((address, rows.address, first_row, sharing, first_earlier, len(earlier)))
            width, *others = link_table(table, heads)
            words.extend((width or most_drawn, *others))
        return words

    def _linked_pass(self, pass_: LinkedPass, batch: Batch) -> tuple[int, int]:
        """Packs a linked pass. Returns its address, and the most links that a row draws."""
        order = np.arange(len(batch.queries), dtype=np.int32)
        allowed = self._pass(Pass(pass_.heads, order, order[:0], pass_.lo, pass_.hi))
        outside = [
            [*self._pass(x), *(self._hold(places, np.int32) for places in x.places(batch))]
            for x in pass_.outside
        ]
        draws, most = [0] * 4, 0
        if isinstance(pass_.source, Draws):
            draws, most = (
                [pass_.source.layer, *map(self._hold, pass_.source[1:])],
                int(pass_.source.links.max()),
            )
        return self._hold(
            [*allowed, pass_.block, pass_.query_block, len(outside), self._hold(outside), *draws]
        ), most

    def _pass(self, pass_: Pass) -> list[int]:
        """Returns the fields of a `Pass` struct."""
        lo, hi, bits, bands = pass_.lo, pass_.hi, [0, 0], [0] * 5
        stencil = [0] * 5
        if isinstance(pass_.mask, Stencil):
            tables = pass_.mask.number, pass_.mask.edges, pass_.mask.below
            stencil = [pass_.mask.runs, len(pass_.mask.below), *(self._hold(x, np.int32) for x in tables)]
        if isinstance(pass_.mask, BitMask | Stencil):
            bits = [self._hold(pass_.mask.offset), self._hold(pass_.mask.bits, np.uint8)]
        elif pass_.mask:
            lo, hi = np.vstack([lo, pass_.mask.lo]), np.vstack([hi, pass_.mask.hi])
            values = np.vstack([np.arange(len(pass_.keys), dtype=np.int32), pass_.mask.value])
            tree = list(_bounding_boxes(values))
            self.nbytes += sum(x.nbytes for x in (lo, hi, values, *tree))
            levels = [self._hold(level, np.int32) for level in tree]
            bands = [*values.shape, len(levels), self._hold(values, np.int32), self._hold(levels)]
        arrays = (self._hold(x, np.int32) for x in (pass_.heads, pass_.queries, pass_.keys, lo, hi))
        return [len(pass_.heads), len(pass_.queries), len(pass_.lo), *arrays, *bits, *stencil, *bands]

    def _hold(self, values: Any, dtype: Any = np.int64) -> int:
        """Returns the address of the values as an array, which this object keeps alive."""
        array = np.ascontiguousarray(values, dtype)
        self._arrays.append(array)
        self.nbytes += 0 if array is values else array.nbytes  # the plan counts its own arrays
        return array.ctypes.data


def _bounding_boxes(values: Indices) -> Iterator[Indices]:
    """The levels of a tree over the keys, leaves first: (nodes, dimensions, least and most)."""
    least = most = values.T
    while True:
        starts = np.arange(0, len(least), _FAN_OUT)
        least, most = np.minimum.reduceat(least, starts), np.maximum.reduceat(most, starts)
        yield np.stack([least, most], axis=2)
        if len(starts) <= _FAN_OUT:
            return
