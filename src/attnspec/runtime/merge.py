"""What follows from the log-sum-exp: joining results over disjoint keys, and the sinks' gradient."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all the parts' keys, in the log-sum-exp's dtype, with gradients."""
    stacked = torch.stack(tuple(lses))
    unseen = (stacked == -torch.inf).all(0)
    stacked = stacked.masked_fill(unseen, 0)  # else such a row's weights and gradients would be NaN
    weights = stacked.softmax(0)[..., None]
    total = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:], strict=True):
        total = total.addcmul(out, weight)
    return total, stacked.logsumexp(0).masked_fill(unseen, -torch.inf)


def sink_gradient(sink_logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink's weight, times -delta, over all rows. A logit of -inf stands for no sink."""
    weight = (sink_logits[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
    return -(weight * delta).sum((0, 2)).to(sink_logits.dtype)
