"""Tensors and `Scoring` in the form that kernels take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Scoring
from attnspec.backends.score import BoundScore, token_vectors
from attnspec.backends.scoring import dropout_gain, dropout_threshold
from attnspec.backends.triton.generate import gradient_function, score_function
from attnspec.backends.triton.operations import Input, encode_unspecialized
from attnspec.backends.triton.scores import LOG2_E, Weighting
from attnspec.backends.triton.tables import Packer
from attnspec.backends.triton.tuning import Shape, piece_width
from attnspec.backends.triton.walk import Sizes, Strided, Variant
from attnspec.backends.upload import Table
from attnspec.compiler.batch import Batch, Ints
from attnspec.compiler.planner.build import Workload

MAX_PROGRAMS = 2**31 - 1
OPTIONS: dict[str, Any] = {  # of every launch
    "enable_fp_fusion": True,  # off by default from Triton 3.10
    "sanitize_overflow": False,  # dropout's hash wraps, and so may a score's integers
}


def strides(x: Tensor) -> list[int]:
    # An axis of one may have any stride, and Triton would compile for each kind.
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def strided(x: Tensor) -> Strided:
    (batch, head, slot, column), size = strides(x), x.itemsize
    return Strided(x, batch * size, head * size, slot * size, column)


def grid(programs: int, *more: int) -> tuple[int, ...]:
    if programs > MAX_PROGRAMS:
        raise ValueError(
            f"the call needs {programs:,} tiles; a launch takes {MAX_PROGRAMS:,}: split the batch"
        )
    return programs, *more


def variant(q: Tensor, value_dim: int, scoring: Scoring, score: BoundScore) -> Variant:
    """The fields that do not depend on the plan."""
    dim, program, linear = q.shape[3], score.program, _is_linear(score)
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


def redone(first: Variant, size: int) -> Variant:
    """For a tile whose result was not finite."""
    return first._replace(
        held=min(size, first.held),
        streamed=size,
        exact=True,
        fuses=False,
        copies=1,
        cuts=first.streamed // size,
    )


def launch_options(shape: Shape) -> dict[str, Any]:
    return {"num_warps": shape.warps, "num_stages": shape.stages, **OPTIONS}


def _is_linear(score: BoundScore) -> bool:
    return score.is_plain and score.factor > 1e-30  # positive as a float32 too


def weighting(
    work: Workload, scoring: Scoring, score: BoundScore, sizes: Sizes, device: torch.device
) -> Weighting:
    batch, program, p = work.batch, score.program, scoring.dropout_p

    def for_dropout() -> _Vectors:
        return _by_slot(batch, batch.queries.ordinal[None], batch.keys.position[None], False, sizes, device)

    def for_score() -> _Vectors:
        vectors = token_vectors(work, program)
        return _by_slot(batch, vectors.queries, vectors.keys, program.wide, sizes, device)

    given = score_weighting(scoring, score)
    if p:
        ordinals, positions = work.derive((_Vectors, device, sizes), for_dropout).use()
        given = given._replace(seed=scoring.seed, query_ordinals=ordinals, key_positions=positions)
    if program.query_vectors or program.key_vectors:
        of_queries, of_keys = work.derive((_Vectors, program, device, sizes), for_score).use()
        given = given._replace(query_vectors=of_queries, key_vectors=of_keys)
    return given


def score_weighting(scoring: Scoring, score: BoundScore) -> Weighting:
    """The fields that do not depend on the tokens."""
    factor, p = score.factor * LOG2_E.value if _is_linear(score) else score.factor, scoring.dropout_p
    given = Weighting(
        float(scoring.scale), float(factor), float(dropout_threshold(p)), float(dropout_gain(p))
    )
    if score.is_plain:
        return given
    tables = tuple(map(_input, score.tables)) or None
    return given._replace(
        cap=float(scoring.softcap), first=encode_unspecialized(scoring.first_query), tables=tables
    )


def _input(x: Tensor) -> Input:
    in_bytes = [encode_unspecialized(stride * x.itemsize) for stride in strides(x)]
    return Input(x, tuple([encode_unspecialized(size - 1) for size in x.shape]), tuple(in_bytes))


@dataclass(frozen=True, eq=False)
class _Vectors:
    """Integers for each query and for each key, as (plan rows, vectors, slots)."""

    table: Table
    starts: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def use(self) -> tuple[Tensor, ...]:
        words = self.table.use()
        return tuple(words[start:].view(self.dtype) for start in self.starts)


def _by_slot(
    batch: Batch, of_queries: Ints, of_keys: Ints, wide: bool, sizes: Sizes, device: torch.device
) -> _Vectors:
    packer, starts = Packer(), []
    for tokens, vectors, length in (
        (batch.queries, of_queries, sizes.queries),
        (batch.keys, of_keys, sizes.keys),
    ):
        dense = np.zeros((batch.rows, len(vectors), length), np.int64 if wide else np.int32)
        dense[tokens.row, :, tokens.slot] = vectors.T
        starts.append(packer.add(dense, dense.dtype))
    return _Vectors(packer.upload(device), tuple(starts), torch.int64 if wide else torch.int32)
