"""How far each entry of each result can move while every score and slope stays within its spread.

A score may be ill-conditioned, or sit on a step, on a few pairs only. Just the entries that those reach get
a wide margin, and a pair with no weight widens none, however large its score.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.testing.checks.rounded_score import Path, Scores


class Head(NamedTuple):
    """One head in float64. Those for pairs are (batch, queries, keys)."""

    q: Tensor  # times the scale
    k: Tensor  # times the scale
    v: Tensor
    sink: float
    seen: Tensor
    gain: Tensor | float  # dropout's factor
    grads: tuple[Tensor, Tensor] | None  # of the output and the log-sum-exp


def margins(
    head: Head, scores: Scores, sizes: dict[str, int], eps: float, precision: float, largest: float
) -> dict[str, Tensor]:
    """Returns the margin of each result. `sizes` counts each floating input's entries.

    `eps` is that of the scores, `precision` the relative error of a sum of products, and `largest` the
    largest number that can be stored.
    """

    def with_sink(x: Tensor) -> Tensor:
        x = x.masked_fill(~head.seen, -math.inf)
        return torch.cat([x, x.new_full((*x.shape[:2], 1), head.sink)], -1)

    value, low, high = map(with_sink, scores.score)
    lse = value.logsumexp(-1, keepdim=True)
    weights = _weights(value, lse)
    # The softmax rounds each score's distance from the largest.
    slack = eps * (1 + value.abs().nan_to_num(0, 0, 0) + lse.abs().nan_to_num(0, 0, 0))
    low, high = low - slack, high + slack
    least, most = (x.logsumexp(-1, keepdim=True) for x in (low, high))
    top = _weights(high, least).clamp(max=1)
    drift = torch.maximum(top - weights, weights - _weights(low, most))
    unsure = ~(most < math.inf)  # such a row may be NaN
    drift = drift.masked_fill(unsure, math.inf).masked_fill(high.isneginf(), 0)
    # A pair that the exact score hides may get any weight, and the terms that it then adds round too.
    drift = drift * (1 + precision)
    kept = drift[..., :-1] * head.gain
    lse_margin = torch.maximum(most - lse, lse - least).masked_fill(most.isneginf(), 0)
    found = {"out": kept @ head.v.abs(), "lse": lse_margin[..., 0]}
    if head.grads is not None:
        grad_out, grad_lse = head.grads
        grad_weights = torch.nn.functional.pad(grad_out @ head.v.mT * head.gain, (0, 1))
        excess = grad_weights - (weights * grad_weights).sum(-1, keepdim=True) + grad_lse[..., None]
        terms = torch.nn.functional.pad(grad_out.abs() @ head.v.abs().mT * head.gain, (0, 1))
        delta_drift = (drift * (grad_weights.abs() + precision * terms)).sum(-1, keepdim=True)
        grad_drift = (drift * excess.abs() + top * delta_drift).masked_fill(high.isneginf(), 0)
        grad = (weights * excess).abs().masked_fill(high.isneginf(), 0)
        shares = {name: grad.new_zeros(size) for name, size in sizes.items()}
        of_dots = torch.zeros_like(kept)
        for path in scores.paths:
            share = _share(path, grad[..., :-1], grad_drift[..., :-1], largest)
            if path.name:
                shares[path.name].index_add_(0, path.entry.ravel(), share.ravel())
            else:
                of_dots += share
        found |= {
            "dq": of_dots @ head.k.abs(),
            "dk": of_dots.mT @ head.q.abs(),
            "dv": kept.mT @ grad_out.abs(),
        }
        found |= {"dsink_logits": grad_drift[..., -1].sum()} | {f"d:{x}": shares[x] for x in shares}
    return {name: x.nan_to_num(math.inf, math.inf) for name, x in found.items()}


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse).exp().masked_fill(scores.isneginf(), 0)


def _share(path: Path, grad: Tensor, grad_drift: Tensor, largest: float) -> Tensor:
    """The error in each pair's gradient along the path."""
    value, low, high = path.slope
    steepest, wobble = torch.maximum(low.abs(), high.abs()), torch.maximum(high - value, value - low)
    share = grad_drift * steepest + grad * wobble
    return share.masked_fill(grad * steepest > largest, math.inf).masked_fill(grad + grad_drift == 0, 0)
