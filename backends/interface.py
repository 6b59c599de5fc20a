"""What a backend offers to the runtime, and what it may assume.

A backend runs a `Workload`: one layer on one batch, with the plan that lists its pairs. Each folder beside
this file has a module `backend` with the functions of `Backend`.

Arguments arrive checked. q is (batch, heads, queries, dim), k is (batch, kv_heads, keys, dim) and v is
(batch, kv_heads, keys, value_dim), with one dtype and device, any strides, no empty axis, and head sizes
within `registry.MAX_HEAD_DIMS`. There may be more queries than keys. Slots that the workload does not list
may hold NaN. Results are contiguous.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnspec.compiler.planner.build import Workload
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
        """Returns the output, and the log-sum-exp as the pairs of `backends.lse`, in `statistics_dtype`.

        `out_dtype` is q's, or `statistics_dtype` for a part that will be merged with others.
        A row that sees nothing, padding included, gives zeros, and its sink logit or else -inf.
        """

    def backward(self, problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
        """Returns the gradients, with the same bits on every run.

        `grad_dtype` is q's, or `statistics_dtype` for a part that will be summed with others.
        """

    def top_blocks(self, q: Tensor, candidates: Candidates, count: int) -> Tensor:
        """(batch, heads, queries, count) of int32: the best blocks by product, in any order, then -1.

        Equal means give equal products, a tie goes to the earlier block, and NaN counts as +inf.
        """
