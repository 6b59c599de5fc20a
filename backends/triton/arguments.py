"""Tensors and `Scoring` in the form that kernels take."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Scoring
from attnspec.backends.scoring import alibi_slopes, dropout_gain, dropout_threshold
from attnspec.backends.triton.scores import LOG2_E, Weighting
from attnspec.backends.triton.tables import Packer, Table
from attnspec.backends.triton.tuning import padded
from attnspec.backends.triton.walk import Sizes, Strided, Variant
from attnspec.compiler.batch import Batch, Ints, Tokens
from attnspec.compiler.planner.workload import Workload

MAX_PROGRAMS = 2**31 - 1


def strided(x: Tensor) -> Strided:
    # An axis of one may have any stride, and Triton would compile for each kind.
    return Strided(x, *[stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)])


def grid(programs: int, *more: int) -> tuple[int, ...]:
    if programs > MAX_PROGRAMS:
        raise ValueError(
            f"the call needs {programs:,} tiles; a launch takes {MAX_PROGRAMS:,}: split the batch"
        )
    return programs, *more


def variant(q: Tensor, value_dim: int, scoring: Scoring) -> Variant:
    """The fields that do not depend on the plan."""
    if scoring.score:
        raise NotImplementedError("the triton backend does not run `with score` yet")
    dim = q.shape[3]
    tf32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Variant(
        dim=dim,
        dim_block=padded(dim),
        value_dim=value_dim,
        value_block=padded(value_dim),
        precision="tf32" if tf32 else "ieee",
        softcap=bool(scoring.softcap),
        alibi=bool(scoring.alibi),
        dropout=scoring.dropout_p > 0,
        linear=scoring.scale > 1e-30 and not (scoring.softcap or scoring.alibi),  # positive as a float32 too
    )


def weighting(work: Workload, scoring: Scoring, sizes: Sizes, device: torch.device) -> Weighting:
    scale, log2_e, p = float(scoring.scale), LOG2_E.value, scoring.dropout_p
    factor = scale / scoring.softcap if scoring.softcap else scale * log2_e
    tables: tuple[Tensor | None, ...] = (None,) * 4
    if scoring.alibi or p:
        tables = work.derive((_Positions, device, sizes), lambda: _positions(work.batch, sizes, device)).use()
    dropout = float(dropout_threshold(p)), float(dropout_gain(p)), scoring.seed if p else None
    return Weighting(scale, factor, scoring.softcap * log2_e, *dropout, *tables)


@dataclass(frozen=True, eq=False)
class _Positions:
    """What ALiBi and dropout read: the last four fields of `Weighting`."""

    table: Table
    starts: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def use(self) -> tuple[Tensor, ...]:
        words = self.table.use()
        return tuple(words[start:] for start in self.starts)


def _positions(batch: Batch, sizes: Sizes, device: torch.device) -> _Positions:
    packer = Packer()

    def by_slot(tokens: Tokens, values: Ints, length: int) -> int:
        dense = np.zeros((batch.rows, length), np.int32)
        dense[tokens.row, tokens.slot] = values
        return packer.add(dense)

    starts = (
        packer.add(alibi_slopes(sizes.heads) / math.log(2), np.float32),
        by_slot(batch.queries, batch.queries.position, sizes.queries),
        by_slot(batch.queries, batch.queries.ordinal, sizes.queries),
        by_slot(batch.keys, batch.keys.position, sizes.keys),
    )
    return _Positions(packer.upload(device), starts)
