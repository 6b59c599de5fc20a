"""Turns a call's tensors and options into the arguments that Triton kernels take.

Training (`launch.py`, `linked.py`) and decoding (`decoding.py`) share these. A kernel's compile-time options
are a `Variant`, and its run-time numbers for the scale, dropout and score are a `Weighting`. The **score** is
the formula for a pair's logit. It is **linear** if it is only a positive multiple of q·k; any other is
compiled to Triton functions by `generate.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import BoundScore, Packing, Scoring
from attnspec.backends.rounding import GROUP
from attnspec.backends.rules import dropout_gain, dropout_threshold
from attnspec.backends.score import token_vectors
from attnspec.backends.triton.covering import Walk
from attnspec.backends.triton.generate import gradient_function, score_function
from attnspec.backends.triton.kernels import attention
from attnspec.backends.triton.kernels.operations import Input
from attnspec.backends.triton.kernels.scores import LOG2_E, Weighting
from attnspec.backends.triton.kernels.walk import CallSizes, Strided, Variant, encode_unspecialized
from attnspec.backends.triton.tables import Packer
from attnspec.backends.triton.tuning import Kernel, Shape, Tuning, piece_width
from attnspec.backends.upload import Table
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.planner.build import Workload

MAX_PROGRAMS = 2**31 - 1  # CUDA's limit on a grid's first axis
OPTIONS: dict[str, int] = {  # of every launch
    "enable_fp_fusion": True,  # off by default from Triton 3.10
    "sanitize_overflow": False,  # dropout's hash wraps, and so may a score's integers
}
_KERNELS = {
    "forward": attention.forward_kernel,
    "grad_q": attention.grad_q_kernel,
    "grad_kv": attention.grad_kv_kernel,
    "grad_tables": attention.grad_tables_kernel,
}


class CallArguments(NamedTuple):
    """The arguments that every forward and backward kernel takes, in their order."""

    heads: int  # of Q
    group: int  # query heads for each KV head
    q_length: int
    k_length: int
    weighting: Weighting
    q: Strided
    k: Strided
    v: Strided


def strides(tensor: Tensor) -> list[int]:
    """Returns the strides, with 0 for an axis of one: it may have any, and Triton compiles for each kind."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def strided(tensor: Tensor) -> Strided:
    """Returns a (batch, heads, slots, columns) tensor with its strides, the first three in bytes."""
    batch, head, slot, column = strides(tensor)
    size = tensor.itemsize
    return Strided(tensor, batch * size, head * size, slot * size, column)


def grid(programs: int, *more: int) -> tuple[int, ...]:
    """Returns a launch's grid. Raises ValueError if its first axis is too long for CUDA."""
    if programs > MAX_PROGRAMS:
        raise ValueError(
            f"the call needs {programs:,} tiles; a launch takes {MAX_PROGRAMS:,}: split the batch"
        )
    return programs, *more


def variant(q: Tensor, value_dim: int, scoring: Scoring, score: BoundScore) -> Variant:
    """Returns a call's compile-time options. Those that depend on the plan are left at their defaults."""
    dim = q.shape[3]
    program = score.program
    linear = _is_linear(score)
    tf32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Variant(
        dim=dim,
        dim_block=piece_width(dim),
        value_dim=value_dim,
        value_block=piece_width(value_dim),
        precision="tf32" if tf32 else "ieee",
        dropout=scoring.dropout_p > 0,
        linear=linear,
        hides=program.hides,
        fuses=q.itemsize == 2 and not program.hides,
        fast_tanh=q.itemsize == 2 and bool(scoring.softcap) and not program.hides,
        exact_scale=linear and math.frexp(score.factor)[0] == 0.5,
        score="" if linear else score_function(program),
        gradient="" if linear or program.grad_qk is None else gradient_function(program),
    )


def with_pages(options: Variant, page_size: int, packing: Packing) -> Variant:
    """Returns the options for keys that lie in pages. A piece of a packed row lies within one group."""
    key_bits, value_bits, _ = packing
    return options._replace(
        page_size=page_size,
        key_bits=key_bits,
        value_bits=value_bits,
        dim_block=min(options.dim_block, GROUP) if key_bits else options.dim_block,
        value_block=min(options.value_block, GROUP) if value_bits else options.value_block,
    )


def redone(first: Variant, size: int) -> Variant:
    """Returns the options for doing a tile again, `size` tokens a side, after its result was not finite."""
    return first._replace(
        held=min(size, first.held),
        streamed=size,
        exact=True,
        fuses=False,
        copies=1,
        cuts=first.streamed // size,
    )


def launch_options(shape: Shape) -> dict[str, int]:
    """Returns the keywords of Triton's launch for a kernel with that tile shape."""
    return {"num_warps": shape.warps, "num_stages": shape.stages, **OPTIONS}


def launch_tiles(
    kernel: Kernel,
    programs: int,
    arguments: tuple[object, ...],
    options: Variant,
    shape: Shape,
    choice: Tuning,
) -> None:
    """Launches one of the four attention kernels, on a planned or a linked pass, with tiles of that shape."""
    is_listed = options.walk == Walk.LISTED
    options = options._replace(
        tile=shape.held,
        held=shape.held,
        streamed=shape.streamed,
        transpose=kernel == "grad_kv",
        fuses=options.fuses and not is_listed,
    )
    # Lists hold no pair that is not seen, and a table's gradient takes no sum over pairs.
    redo = None if is_listed or kernel == "grad_tables" else redone(options, choice.redo)
    _KERNELS[kernel][grid(programs)](*arguments, options, redo, **launch_options(shape))


def _is_linear(score: BoundScore) -> bool:
    return score.is_plain and score.factor > 1e-30  # positive as a float32 too


def weighting(
    work: Workload, scoring: Scoring, score: BoundScore, sizes: CallSizes, device: torch.device
) -> Weighting:
    """Returns a planned call's `Weighting`. Its arrays by token are uploaded once, and kept with `work`."""
    batch = work.batch
    program = score.program

    def for_dropout() -> _Vectors:
        return _by_slot(batch, batch.queries.ordinal[None], batch.keys.position[None], False, sizes, device)

    def for_score() -> _Vectors:
        vectors = token_vectors(work, program)
        return _by_slot(batch, vectors.queries, vectors.keys, program.wide, sizes, device)

    result = score_weighting(scoring, score)
    if scoring.dropout_p:
        ordinals, positions = work.derive((_Vectors, device, sizes), for_dropout).use()
        result = result._replace(seed=scoring.seed, query_ordinals=ordinals, key_positions=positions)
    if program.query_vectors or program.key_vectors:
        of_queries, of_keys = work.derive((_Vectors, program, device, sizes), for_score).use()
        result = result._replace(query_vectors=of_queries, key_vectors=of_keys)
    return result


def score_weighting(scoring: Scoring, score: BoundScore) -> Weighting:
    """Returns a `Weighting` with only the fields that do not depend on the tokens."""
    factor = score.factor
    if _is_linear(score):
        factor *= LOG2_E.value  # the kernels' exponentials are in base 2
    plain = Weighting(
        scale=float(scoring.scale),
        factor=float(factor),
        threshold=float(dropout_threshold(scoring.dropout_p)),
        gain=float(dropout_gain(scoring.dropout_p)),
    )
    if score.is_plain:
        return plain
    tables = tuple(map(_input, score.tables)) or None
    return plain._replace(
        cap=float(scoring.softcap), first=encode_unspecialized(scoring.first_query), tables=tables
    )


def _input(table: Tensor) -> Input:
    """Returns a table that a score reads, with each axis's last index and its stride in bytes."""
    lasts = [encode_unspecialized(size - 1) for size in table.shape]
    in_bytes = [encode_unspecialized(stride * table.itemsize) for stride in strides(table)]
    return Input(table, tuple(lasts), tuple(in_bytes))


@dataclass(frozen=True, eq=False)
class _Vectors:
    """Integers for each query and for each key, such as positions, as (plan rows, vectors, slots)."""

    table: Table
    starts: tuple[int, ...]  # the words of the table at which the queries' and the keys' begin
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def use(self) -> tuple[Tensor, ...]:
        """Returns the queries' vectors and the keys', on the device."""
        words = self.table.use()
        return tuple(words[start:].view(self.dtype) for start in self.starts)


def _by_slot(
    batch: Batch, of_queries: Ints, of_keys: Ints, wide: bool, sizes: CallSizes, device: torch.device
) -> _Vectors:
    """Uploads (vectors, tokens) arrays, with each token's entry moved to its slot in the call's tensors.

    They have 64 bits if `wide`, and else 32. Padding gets zeros.
    """
    packer = Packer()
    starts = []
    for tokens, vectors, length in (
        (batch.queries, of_queries, sizes.queries),
        (batch.keys, of_keys, sizes.keys),
    ):
        dense = np.zeros((batch.rows, len(vectors), length), np.int64 if wide else np.int32)
        dense[tokens.row, :, tokens.slot] = vectors.T
        starts.append(packer.add(dense, dense.dtype))
    return _Vectors(packer.upload(device), tuple(starts), torch.int64 if wide else torch.int32)
