"""All that passes between the runtime and a backend: the functions, their arguments and their results.

A backend runs a `Workload`: one layer on one batch, with the plan that lists its pairs. Each folder beside
this file has a module `backend` with the functions of `Backend`. Those of `cpu` and `triton` are a `Decoder`
too, which takes a decoding step in a KV cache without a plan.

Arguments arrive checked. q is (batch, heads, queries, dim), k is (batch, kv_heads, keys, dim) and v is
(batch, kv_heads, keys, value_dim), with one dtype and device, any strides, no empty axis, and head sizes
within `registry.MAX_HEAD_DIMS`. There may be more queries than keys. Slots that the workload does not list
may hold NaN. Results are contiguous.

A row's log-sum-exp is a pair of floats, which lse.py describes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.decode import StepPlan
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.program import Program
from attnspec.compiler.score import Score


class Scoring(NamedTuple):
    """How pairs become weights: scale, softcap, ALiBi, `score`, the softmax with its sink, then dropout.

    `backends.score.bind` makes one program of all that comes before the softmax. The tables of links come
    along, since they too change from call to call; `backends.links.bind_links` reads them.
    """

    scale: float  # finite; it may be zero or negative
    softcap: float = 0.0  # 0: none
    alibi: bool = False
    sink_logits: Tensor | None = None  # (heads,), contiguous, of `statistics_dtype`, on q's device
    dropout_p: float = 0.0
    seed: Tensor | None = None  # one int64 on q's device, where dropout_p > 0
    score: Score | None = None
    # What the score reads, but for integers that the batch has for each token. Their shapes are checked,
    # and the floating ones are on q's device.
    inputs: Mapping[str, Tensor] = {}
    first_query: int = 0  # the slot of q's first token in the whole sequence
    learned: tuple[str, ...] = ()  # the inputs whose gradients backward gives
    links: Mapping[str, Tensor] = {}  # by `ir.Links.table`, unchecked
    queries: int = 0  # slots of q in the whole call


class Problem(NamedTuple):
    """What a backend is asked to compute: the pairs, the tensors, and how pairs become weights."""

    work: Workload
    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Scoring


class Outputs(NamedTuple):
    """Forward's results and their gradients, from which backward starts.

    The results may be those of a softmax over more keys than the workload has. Backward then gives this
    part's share of the gradients.
    """

    out: Tensor
    lse: Tensor  # contiguous pairs
    grad_out: Tensor  # padded rows may hold NaN
    grad_lse: Tensor | None = None  # contiguous, with one float a row


class BoundScore(NamedTuple):
    """A score's program, with the tensors that it reads in this call. `backends.score.bind` makes it."""

    program: Program
    # On q's device, with any strides and no empty axis. Integers have the program's width.
    tables: tuple[Tensor, ...]
    factor: float  # from q · k to the program's `qk`
    is_plain: bool  # the score is `qk` itself


class Candidates(NamedTuple):
    """The blocks of keys that `top` chooses from, each as its mean key.

    A query's block `x` is `means[row, kv_head, first + x]`, if `x < available`.
    """

    means: Tensor  # (batch, kv_heads, blocks, dim), contiguous, of `statistics_dtype`, with no empty axis
    first: Tensor  # (batch or 1, queries), int32, on q's device, with any strides
    available: Tensor  # likewise; 0 at padding


class Gradients(NamedTuple):
    """What `Backend.backward` returns: the gradients of q, k and v, and of a score's learned inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    # Each row's `out · grad_out - grad_lse`, as (batch, heads, queries). The sinks' gradient follows from it.
    delta: Tensor
    inputs: tuple[Tensor, ...] = ()  # for each of `Scoring.learned`: contiguous, in float32 or wider


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the log-sum-exp and of sums, for tensors of that dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Backend(Protocol):
    """The functions of a backend's module."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Returns why the backend cannot run such tensors here, with the remedy, or None if it can."""

    def forward(self, problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log-sum-exp in pairs of `statistics_dtype`.

        `out_dtype` is q's, or `statistics_dtype` for a part that will be merged with others.
        A row that sees nothing, padding included, gives zeros, and its sink logit or else -inf.
        """

    def backward(self, problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
        """Returns the gradients, with the same bits on every run.

        `grad_dtype` is q's, or `statistics_dtype` for a part that will be summed with others.
        """

    def top_blocks(self, q: Tensor, candidates: Candidates, count: int) -> Tensor:
        """Returns (batch, heads, queries, count) of int32: the best blocks, in any order, then -1.

        Equal means give equal products, a tie goes to the earlier block, and NaN counts as +inf.
        """


# A KV cache as kernels see it. `runtime/cache/` owns these tensors, and a `Decoder` reads and appends to
# them. `compiler/batch/tokens.py` defines a token's column, ordinal and position.
#
# Keys lie in one pool of pages, and here a slot is a place in that pool. KV heads that keep the same keys
# share a table, which lists each row's slots, oldest first. Rows may list the same slot. A step writes to
# spare slots only, and all that it knows of the earlier ones is on the device, so it can be done again, and
# replayed from a CUDA graph.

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
        """Numbers the tokens as `number_tokens` does, and writes the real ones to the cache.

        It also lists them, and updates the progress and the means. The arrays are (batch or 1, tokens), of
        any integers and strides; a missing input is 0.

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
        """Returns what `Backend.forward` does without dropout, then whether a check has found a pair.

        If one has, the results mean nothing. A query with `NO_ROOM` gives NaN, and reads nothing else of the
        cache. The queries need not be listed.
        """
