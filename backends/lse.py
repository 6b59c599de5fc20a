"""The log-sum-exp as backends give it, and the arithmetic on it: merging parts, and sinks.

A row's log-sum-exp is a **pair** of floats: its top score, and the log of its total of `exp(score - top)`.
One float cannot hold their sum. In float32, -1e9 + log(100) is -1e9, so a row that an additive mask hides
whole would give each of its 100 keys a weight of 1. Backward and all merges subtract the top first, which is
exact there. The pairs are the last axis of a tensor, and a row that saw nothing has (-inf, 0). Any other two
floats with the same exact sum will do, if the first is at least the top score.
"""

import torch
from torch import Tensor

_COARSE = 2.0**15  # from here on, a float32 may round by more than 16-bit weights do


def pair_lse(lse: Tensor) -> Tensor:
    """Returns pairs for a log-sum-exp that is already in one float."""
    return torch.nn.functional.pad(lse[..., None], (0, 1))


def whole_lse(pairs: Tensor) -> Tensor:
    """Returns the log-sum-exp in one float, as callers get it."""
    return pairs.sum(-1)


def whole_gradient(grad_pairs: Tensor) -> Tensor:
    """Returns the gradient of the log-sum-exp from that of its pairs, whose tops count as constants."""
    return grad_pairs[..., 1].contiguous()


def is_coarse(pairs: Tensor) -> Tensor:
    """Returns whether some log-sum-exp is NaN, or too large for a kernel that keeps it in one float."""
    return ~(torch.linalg.vector_norm(pairs, torch.inf) < _COARSE)


def fill_unseen(pairs: Tensor, sink_logits: Tensor | None) -> Tensor:
    """Fills (batch, heads, queries, 2) with the log-sum-exp of rows that see no key, and returns it."""
    tops = pairs.zero_()[..., 0]
    if sink_logits is None:
        tops.fill_(-torch.inf)
    else:
        tops.copy_(sink_logits[:, None])
    return pairs


def sink_gradient(sink_logits: Tensor, pairs: Tensor, delta: Tensor) -> Tensor:
    """Returns each head's sink's gradient: its weight times -delta, over all rows. -inf means no sink."""
    top, log_total = pairs.unbind(-1)
    weight = ((sink_logits[:, None] - top) - log_total).exp().masked_fill(top == -torch.inf, 0)
    return -(weight * delta).sum((0, 2)).to(sink_logits.dtype)


def row_delta(out: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """Returns each row's `out · grad_out - grad_lse`. Padding is 0 in `out`, and may be NaN in the other."""
    wide = out.to(torch.promote_types(out.dtype, torch.float32))
    delta = (wide * grad_out).masked_fill_(out == 0, 0).sum(-1).contiguous()
    return delta if grad_lse is None else delta.sub_(grad_lse)


def merge_into(out: Tensor, pairs: Tensor, part: Tensor, part_pairs: Tensor) -> None:
    """Joins a result over other keys to `out` and `pairs`, in place. A row that saw nothing must be zeros."""
    top = torch.maximum(pairs[..., :1], part_pairs[..., :1])
    shift = top.masked_fill(top == -torch.inf, 0)
    weight, part_weight = (((x[..., :1] - shift) + x[..., 1:]).exp_() for x in (pairs, part_pairs))
    total = weight + part_weight
    total.masked_fill_(total == 0, 1)
    out.mul_(weight / total).addcmul_(part, part_weight / total)
    pairs[..., :1] = top
    pairs[..., 1:] = total.log_()
