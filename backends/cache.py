"""A KV cache as kernels see it, and what a backend offers that can take a decoding step in it by itself.

`runtime/cache/` owns these tensors, and the `cpu` and `triton` backends read and append to them.
`compiler/batch/tokens.py` defines a token's column, ordinal and position. Here a slot is a place in the
pool.

Keys lie in one pool of pages. KV heads that keep the same keys share a table, which lists each row's
slots, oldest first. Rows may list the same slot. A step writes to spare slots only, and all that it knows
of the earlier ones is on the device, so it can be done again, and replayed from a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends.interface import Scoring
from attnspec.backends.score import BoundScore
from attnspec.compiler.decode import StepPlan

PAGE_SIZE = 16  # slots

# The fields of a token. Its inputs follow, and a query has its slot in the call after those. The vectors of a
# step's programs are these, by number.
POSITION, COLUMN, ORDINAL, FIRST_INPUT = range(4)
PADDING, NO_ROOM = -1, -2  # in the place of a query's ordinal
# The fields of `progress`: of the row's last real token (-1, -1 and 0 if none), then each table's entries.
LAST_ORDINAL, LAST_POSITION, LAST_ID, FIRST_ENTRIES = range(4)


@stored.storable
class Means(NamedTuple):
    """The mean key of each whole block, for `top`. A block whose last token has the ordinal `x` is at
    `values[row, kv_head, x // size - first[row]]`. There is room for all that the spare slots can bring.
    """

    size: int
    values: Tensor  # (batch, kv_heads, blocks, dim), of `statistics_dtype`
    first: Tensor  # (batch,)


@stored.storable
@dataclass(frozen=True, eq=False)
class CacheTables:
    """All that a kernel needs to find one layer's cached keys, and room for new ones.

    Tensors are contiguous, on the keys' device, and of int64 unless they say otherwise.
    """

    dtype: torch.dtype
    dim: int
    value_dim: int
    values_in_keys: bool  # a value is its key's leading columns: it is not written, and its stride is `dim`
    # (3, pages): the addresses of a page's first key and value, and the slots from one head to the next.
    pages: Tensor
    heads: Tensor  # (2, kv_heads): each one's table, and its place among that table's heads
    # (fields, slots). Slot `s` is in page `s // PAGE_SIZE`; one that no row lists holds anything.
    tokens: Tensor
    slots: Tensor  # (tables, batch, capacity), int32. Ordinals ascend. A table may have no head
    spare: Tensor  # (tables, batch, room), int32: the slot for a token in column `start + x`
    # (room + 1, batch, fields): after `start + x` columns. It sets the room: `spare` may have more.
    progress: Tensor
    start: int
    length: Tensor  # (1,): columns so far. The caller advances it
    means: tuple[Means, ...]
    derived: dict[Any, Any] = field(default_factory=dict, init=False)  # for a backend's own use


class NewTokens(NamedTuple):
    """A step's tokens as `Decoder.append` has numbered them, for `Decoder.decode`."""

    queries: Tensor  # (fields + 1, batch, tokens)
    entries: Tensor  # (tables, batch): how many slots each row lists
    candidates: Tensor  # (means, 2, batch, tokens), int32: `first` and `available` of `Candidates`


class BoundStep(NamedTuple):
    """A layer's plan for decoding steps, with the tables that this call brings."""

    plan: StepPlan
    score: BoundScore
    conditions: tuple[BoundScore, ...]  # the plan's, with their tables
    # For each term, a table as in `BoundLinks`, but that it may be empty; None where links are drawn. A
    # query's row is its slot in the call if the table has `Scoring.queries` rows, and `by_slot` or
    # `query_block == 1`; else its column if `by_slot`; else `position // query_block`. A row that is not
    # there counts as a check.
    links: tuple[Tensor | None, ...]
    layer: int  # for `random`


class Decoder(Protocol):
    """The functions of a backend that decodes without a plan: `append`, and then `decode`.

    Neither waits for the device, or copies to it what is not kept for the next step.
    """

    MOST_DECODED: int  # queries a row; past that, planning and copying their keys is quicker than `decode`

    def append(
        self,
        cache: CacheTables,
        k: Tensor,
        v: Tensor,
        real: Tensor | None,
        ids: Tensor | None,
        inputs: Sequence[Tensor | None],
    ) -> NewTokens:
        """Number the tokens as `number_tokens` does, and write and list the real ones, with the progress and
        the means. The arrays are (batch or 1, tokens), of any integers and strides; a missing input is 0.

        If the room is too small, as only in a replay, it writes nothing, and each query is `NO_ROOM`.
        """

    def decode(
        self,
        cache: CacheTables,
        step: BoundStep,
        q: Tensor,
        new: NewTokens,
        scoring: Scoring,
        out_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor | bool]:
        """As `Backend.forward` with no dropout, then whether a check has found a pair.

        If one has, the results mean nothing. A query with `NO_ROOM` gives NaN, and reads nothing else of the
        cache. The queries need not be listed.
        """
