"""What follows from the log-sum-exp: joining results over disjoint keys, and the sinks' gradient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from attnspec.backends.lse import weight_of


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over all the parts' keys, which must be disjoint. It has gradients.

    Each log-sum-exp has its output's shape without the last axis. Where it is -inf the output is not read.
    """
    outs, lses = list(outs), list(lses)
    shapes = [tuple(x.shape) for x in outs], [tuple(x.shape) for x in lses]
    if not outs or shapes != ([shapes[0][0]] * len(outs), [shapes[0][0][:-1]] * len(outs)):
        raise ValueError(
            f"got outputs of {shapes[0]} and log-sum-exps of {shapes[1]}; expected one or more outputs of "
            "one shape, each with a log-sum-exp of that shape less its last axis"
        )
    dtype = reduce(torch.promote_types, [x.dtype for x in outs])
    stacked = torch.stack(lses)
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    outs = [out.masked_fill((lse == -torch.inf)[..., None], 0) for out, lse in zip(outs, lses, strict=True)]
    unseen = (stacked == -torch.inf).all(0)
    stacked = stacked.masked_fill(unseen, 0)  # else such a row's weights and gradients would be NaN
    # Not `logsumexp`, whose gradient gives each part a weight of 1 where all are near -1e9.
    top = stacked.detach().amax(0)
    shifted = stacked - top
    lse = top + shifted.logsumexp(0)
    weights = shifted.softmax(0)[..., None]
    total = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:], strict=True):
        total = total.addcmul(out, weight)
    return total.to(dtype), lse.masked_fill(unseen, -torch.inf)


def sink_gradient(sink_logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink's weight, times -delta, over all rows. `lse` has pairs. A logit of -inf stands for no sink."""
    weight = weight_of(sink_logits[:, None], lse)
    return -(weight * delta).sum((0, 2)).to(sink_logits.dtype)
