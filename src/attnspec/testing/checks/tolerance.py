"""The error allowed: twice that of plain PyTorch (three times for gradients), plus a margin.

Plain PyTorch alone is not enough on a small case, where it can be exact by luck: with one key its dQ is
0, while a flash kernel subtracts two rounded sums. So the margin is the rounding that any order of
summation incurs: a few units in the last place of the terms that a result is summed from.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.backends.interface import statistics_dtype
from attnspec.backends.scoring import alibi_slopes
from attnspec.testing.checks.subject import CallArguments

_STORED_ULPS = 1.5  # weights, the output and the result are each rounded to the tensors' dtype


class HeadMask(NamedTuple):
    """For one head; each is (batch or 1, queries, keys)."""

    seen: Tensor
    distance: Tensor | None  # for ALiBi
    gain: Tensor | None  # dropout's factor


class _Plain(NamedTuple):
    results: dict[str, Tensor]
    dots: Tensor
    weights: Tensor


def allowed_errors(
    call: CallArguments, pairs_of: Callable[[int], HeadMask], grads: tuple[Tensor, Tensor] | None
) -> dict[str, float]:
    """The largest absolute error for each result. `grads` are those of the output and the log-sum-exp."""
    dtype, group = call.q.dtype, call.q.shape[1] // call.k.shape[1]
    stored, summed = torch.finfo(dtype), torch.finfo(statistics_dtype(dtype))
    plain_error: dict[str, float] = defaultdict(float)
    size: dict[str, float] = defaultdict(float)
    score_size = 0.0
    for head in range(call.q.shape[1]):
        pairs = pairs_of(head)
        exact = _plain(call, head, pairs, grads, torch.float64)
        rounded = _plain(call, head, pairs, grads, dtype)
        terms = _term_sizes(call, head, pairs, grads, exact)
        score_size = max(score_size, _largest(exact.dots * pairs.seen) + terms["dots"] + terms["lse"])
        for name, value in exact.results.items():
            share = math.sqrt(group) if name in ("dk", "dv") else 1  # these sum over a group of heads
            plain_error[name] = max(plain_error[name], share * _largest(rounded.results[name] - value))
            size[name] = max(size[name], share * max(terms[name], _largest(value)))
    score_size += call.layer.options.softcap or 0  # tanh is good to an absolute error, which the cap scales
    # A score's absolute error becomes the relative error of its weight.
    precision = _STORED_ULPS * stored.eps + summed.eps * (1 + score_size)
    return {
        name: (3 if name.startswith("d") else 2) * error + precision * (size[name] + stored.tiny)
        for name, error in plain_error.items()
    }


def _largest(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _of_head(call: CallArguments, head: int, dtype: torch.dtype) -> list[Tensor]:
    kv_head = head * call.k.shape[1] // call.q.shape[1]
    return [x.to(dtype) for x in (call.q[:, head], call.k[:, kv_head], call.v[:, kv_head])]


def _plain(
    call: CallArguments, head: int, pairs: HeadMask, grads: tuple[Tensor, Tensor] | None, dtype: torch.dtype
) -> _Plain:
    """One head of attention as anyone would write it, with every step in `dtype`."""
    leaves = dict(zip(("dq", "dk", "dv"), _of_head(call, head, dtype), strict=True))
    q, k, v = (leaf.requires_grad_(grads is not None) for leaf in leaves.values())
    sink = q.new_full((), -math.inf)
    if call.sink_logits is not None:
        sink = leaves["dsink_logits"] = call.sink_logits[head].to(dtype).requires_grad_(grads is not None)
    scores = dots = (q * call.scale) @ k.mT
    if softcap := call.layer.options.softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if pairs.distance is not None:
        scores = scores - (float(alibi_slopes(call.q.shape[1])[head]) * pairs.distance.double()).to(dtype)
    # A row with nothing in it gets a sink, so that it gives zeros.
    empty = ~pairs.seen.any(-1, keepdim=True) & sink.isneginf()
    last = torch.where(empty, 0, sink).expand(len(q), -1, -1)
    scores = torch.cat([scores.masked_fill(~pairs.seen, -math.inf), last], -1)
    weights, lse = scores.softmax(-1)[..., :-1], scores.logsumexp(-1)
    out = (weights if pairs.gain is None else weights * pairs.gain.to(dtype)) @ v
    results = {"out": out, "lse": lse}
    if grads is not None:
        own = [grad[:, head].to(dtype) for grad in grads]
        results |= zip(leaves, torch.autograd.grad((out, lse), list(leaves.values()), own), strict=True)
    return _Plain({name: x.detach().double() for name, x in results.items()}, dots.detach(), weights.detach())


def _term_sizes(
    call: CallArguments, head: int, pairs: HeadMask, grads: tuple[Tensor, Tensor] | None, exact: _Plain
) -> dict[str, float]:
    """For each result, the largest root of the sum of its squared terms: independent errors add so."""
    q, k, v = (x.square() for x in _of_head(call, head, torch.float64))
    weights = exact.weights.square()
    kept = weights if pairs.gain is None else weights * pairs.gain.square()
    squares = {"out": kept @ v, "lse": 1 + exact.results["lse"].square()}
    # A dot product rounds one partial sum for each of its terms, however small it ends up.
    squares["dots"] = (q @ k.mT) * pairs.seen * (call.scale**2 * q.shape[-1])
    if grads is not None:
        grad_out, grad_lse = (grad[:, head].double().square() for grad in grads)
        delta = (grad_out * (squares["out"] + exact.results["out"].square())).sum(-1) + grad_lse
        grad_dots = (kept * (grad_out @ v.mT) + weights * delta[..., None]) * call.scale**2
        squares |= {"dq": grad_dots @ k, "dk": grad_dots.mT @ q, "dv": kept.mT @ grad_out}
        squares["dsink_logits"] = ((1 - exact.weights.sum(-1)).square() * delta).sum()
    return {name: math.sqrt(_largest(square)) for name, square in squares.items()}
