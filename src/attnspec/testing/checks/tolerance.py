"""The error allowed: twice that of plain PyTorch (three times for gradients), plus a margin.

Plain PyTorch alone is not enough on a small case, where it can be exact by luck: with one key its dQ is
0, while a flash kernel subtracts two rounded sums. So the margin is the rounding that any order of
summation incurs: a few units in the last place of the terms that a result is summed from.

A `with score` may magnify any rounding by any amount, so there `score_margins` follows it pair by pair.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec.backends.interface import statistics_dtype
from attnspec.backends.scoring import alibi_slopes
from attnspec.testing.checks import score_margins
from attnspec.testing.checks.rounded_score import HeadScore, Path, Scores
from attnspec.testing.checks.subject import CallArguments

_STORED_ULPS = 1.5  # weights, the output and the result are each rounded to the tensors' dtype


class HeadMask(NamedTuple):
    """For one head; each is (batch or 1, queries, keys)."""

    seen: Tensor
    distance: Tensor | None  # for ALiBi
    gain: Tensor | None  # dropout's factor
    score: HeadScore | None  # for `with score`; it takes in the softcap and ALiBi


class _Plain(NamedTuple):
    results: dict[str, Tensor]
    dots: Tensor
    weights: Tensor
    scores: Scores | None


def allowed_errors(
    call: CallArguments,
    pairs_of: Callable[[int], HeadMask],
    grads: tuple[Tensor, Tensor] | None,
    reference: dict[str, Tensor],
) -> dict[str, Tensor]:
    """The largest absolute error for each of the `reference` results, in a shape that broadcasts to it.

    `grads` are those of the output and the log-sum-exp.
    """
    dtype, group = call.q.dtype, call.q.shape[1] // call.k.shape[1]
    stored, summed = torch.finfo(dtype), torch.finfo(statistics_dtype(dtype))
    plain_error: dict[str, float] = defaultdict(float)
    size: dict[str, float] = defaultdict(float)
    margins: dict[str, list[Tensor]] = defaultdict(list)
    centers: dict[str, list[Tensor]] = defaultdict(list)  # the results that the margins lie around
    # All heads may add to one entry of an input's gradient: its squared plain errors, and its squared terms.
    errors: dict[str, Any] = defaultdict(float)
    squares: dict[str, Any] = defaultdict(float)
    score_size = call.layer.options.softcap or 0.0  # tanh is good to an absolute error, which the cap scales
    largest = 0.0
    of_sums = _STORED_ULPS * stored.eps + summed.eps
    for head in range(call.q.shape[1]):
        pairs = pairs_of(head)
        exact = _plain(call, head, pairs, grads, None)
        rounded = _plain(call, head, pairs, grads, dtype)
        own_squares = _squared_terms(call, head, pairs, grads, exact)
        terms = {name: math.sqrt(_largest(square)) for name, square in own_squares.items()}
        largest = max(largest, _largest(exact.dots * pairs.seen) + terms["dots"] + terms["lse"])
        own: dict[str, Tensor] = {}
        if exact.scores is not None:
            tensors = _head(call, head, pairs, grads)
            own = score_margins.margins(tensors, exact.scores, _sizes(call), summed.eps, of_sums, stored.max)
        for name, value in exact.results.items():
            if own:
                margins[name].append(own[name])
                centers[name].append(value)
            # What a score's margin covers at one entry must not loosen the others.
            error = ((rounded.results[name] - value).abs() - own.get(name, 0)).clamp(min=0)
            if name.startswith("d:"):
                errors[name] += error.nan_to_num(0, 0, 0).square()
                squares[name] += own_squares[name] + value.square()
                continue
            share = math.sqrt(group) if name in ("dk", "dv") else 1  # these sum over a group of heads
            plain_error[name] = max(plain_error[name], share * _largest(error))
            size[name] = max(size[name], share * max(terms[name], _largest(value)))
    plain_error |= {name: math.sqrt(_largest(square)) for name, square in errors.items()}
    size |= {name: math.sqrt(_largest(square)) for name, square in squares.items()}
    # A score's absolute error becomes the relative error of its weight.
    precision = of_sums if own else of_sums + summed.eps * (score_size + largest)
    allowed = {}
    for name, plain in plain_error.items():
        rounding = (3 if name.startswith("d") else 2) * plain + precision * (size[name] + stored.tiny)
        margin = _over_heads(call, name, margins[name])
        if margins[name]:
            # The reference rounds too, so it may take a doubtful test the other way, within the margin.
            gap = (reference[name] - _over_heads(call, name, centers[name])).abs().nan_to_num(0, math.inf)
            margin = margin + (gap - rounding).clamp(min=0).minimum(margin)
        allowed[name] = margin + rounding
    return allowed


def _over_heads(call: CallArguments, name: str, margins: list[Tensor]) -> Tensor:
    """Each head's margins or results, in the result's shape."""
    if not margins:
        return torch.zeros((), dtype=torch.float64, device="cpu")
    if name.startswith("d:"):
        return torch.stack(margins).sum(0).reshape(call.arrays["inputs"][name[2:]].shape)
    whole = torch.stack(margins, 0 if name == "dsink_logits" else 1)
    return whole.unflatten(1, (call.k.shape[1], -1)).sum(2) if name in ("dk", "dv") else whole


def _largest(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _sizes(call: CallArguments) -> dict[str, int]:
    return {name: call.arrays["inputs"][name].size for name in call.floating}


def _of_head(call: CallArguments, head: int, dtype: torch.dtype) -> list[Tensor]:
    kv_head = head * call.k.shape[1] // call.q.shape[1]
    return [x.to(dtype) for x in (call.q[:, head], call.k[:, kv_head], call.v[:, kv_head])]


def _head(
    call: CallArguments, head: int, pairs: HeadMask, grads: tuple[Tensor, Tensor] | None
) -> score_margins.Head:
    q, k, v = _of_head(call, head, torch.float64)
    sink = -math.inf if call.sink_logits is None else float(call.sink_logits[head])
    own = grads and (grads[0][:, head].double(), grads[1][:, head].double())
    gain = 1.0 if pairs.gain is None else pairs.gain
    return score_margins.Head(q * call.scale, k * call.scale, v, sink, pairs.seen, gain, own)


def _plain(
    call: CallArguments,
    head: int,
    pairs: HeadMask,
    grads: tuple[Tensor, Tensor] | None,
    rounding: torch.dtype | None,
) -> _Plain:
    """One head of attention as anyone would write it, with every step in that dtype, or else exact.

    A `with score`, and the softmax after it, are in float32 at least.
    """
    dtype = rounding or torch.float64
    leaves = dict(zip(("dq", "dk", "dv"), _of_head(call, head, dtype), strict=True))
    q, k, v = (leaf.requires_grad_(grads is not None) for leaf in leaves.values())
    sink = q.new_full((), -math.inf)
    if call.sink_logits is not None:
        sink = leaves["dsink_logits"] = call.sink_logits[head].to(dtype).requires_grad_(grads is not None)
    scores = dots = (q * call.scale) @ k.mT
    seen, written = pairs.seen, None
    if pairs.score is not None:
        summed = statistics_dtype(call.q.dtype)
        if rounding:
            written = pairs.score.rounded(dots.detach(), summed)
        else:
            size = dots.abs() + _squared_dots(call, q.square(), k.square()).sqrt()
            written = pairs.score.spread(dots.detach(), torch.finfo(summed).eps * size.detach(), summed)
        value = written.score.value.to(statistics_dtype(dtype))
        seen = seen & value.isfinite()  # the margins see to a row with a NaN
        scores = value.nan_to_num(0, 0, 0)
        sizes = _sizes(call) if grads else {}
        leaves |= {f"d:{name}": value.new_zeros(size, requires_grad=True) for name, size in sizes.items()}
        for path in written.paths:  # each adds nothing, at the score's slope
            x = leaves[f"d:{path.name}"][path.entry] if path.name else dots - dots.detach()
            scores = scores + _slope(path).to(value.dtype).nan_to_num(0, 0, 0) * x
    else:
        if softcap := call.layer.options.softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if pairs.distance is not None:
            scores = scores - (float(alibi_slopes(call.q.shape[1])[head]) * pairs.distance.double()).to(dtype)
    # A row with nothing in it gets a sink, so that it gives zeros.
    empty = ~seen.any(-1, keepdim=True) & sink.isneginf()
    last = torch.where(empty, 0, sink).expand(len(q), -1, -1)
    scores = torch.cat([scores.masked_fill(~seen, -math.inf), last], -1)
    weights, lse = scores.softmax(-1)[..., :-1].to(dtype), scores.logsumexp(-1)
    out = (weights if pairs.gain is None else weights * pairs.gain.to(dtype)) @ v
    results = {"out": out, "lse": lse}
    if grads is not None:
        loss = (out * grads[0][:, head].to(dtype)).sum() + (lse * grads[1][:, head].to(lse.dtype)).sum()
        found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        results |= zip(leaves, found, strict=True)
    results = {name: x.detach().double() for name, x in results.items()}
    return _Plain(results, dots.detach(), weights.detach(), written)


def _slope(path: Path) -> Tensor:
    return path.slope.value.nan_to_num(0, 0, 0)


def _squared_dots(call: CallArguments, q_squared: Tensor, k_squared: Tensor) -> Tensor:
    """A dot product rounds one partial sum for each of its terms, however small it ends up."""
    return (q_squared @ k_squared.mT) * (call.scale**2 * call.q.shape[-1])


def _squared_terms(
    call: CallArguments, head: int, pairs: HeadMask, grads: tuple[Tensor, Tensor] | None, exact: _Plain
) -> dict[str, Tensor]:
    """For each result, the sum of its squared terms: independent errors add so."""
    q, k, v = (x.square() for x in _of_head(call, head, torch.float64))
    weights = exact.weights.square()
    kept = weights if pairs.gain is None else weights * pairs.gain.square()
    squares = {"out": kept @ v, "lse": 1 + exact.results["lse"].square()}
    squares["dots"] = _squared_dots(call, q, k) * pairs.seen
    if grads is None:
        return squares
    grad_out, grad_lse = (grad[:, head].double().square() for grad in grads)
    delta = (grad_out * (squares["out"] + exact.results["out"].square())).sum(-1) + grad_lse
    grad_scores = kept * (grad_out @ v.mT) + weights * delta[..., None]
    grad_dots = grad_scores * call.scale**2
    if exact.scores is not None:
        uses = [path for path in exact.scores.paths if not path.name]
        grad_dots = grad_dots * sum(_slope(path).abs() for path in uses) ** 2
        for name, size in _sizes(call).items():
            uses = [path for path in exact.scores.paths if path.name == name]
            squares[f"d:{name}"] = _squared_by_rows(uses, grad_scores.sqrt(), size)
    squares |= {"dq": grad_dots @ k, "dk": grad_dots.mT @ q, "dv": kept.mT @ grad_out}
    squares["dsink_logits"] = ((1 - exact.weights.sum(-1)).square() * delta).sum()
    return squares


def _squared_by_rows(paths: list[Path], terms: Tensor, size: int) -> Tensor:
    """For each entry of an input. A row's terms share its output's error, so they add before squaring."""
    squares, used = terms.new_zeros(size), terms > 0
    row = torch.arange(terms[..., 0].numel(), device="cpu").reshape(*terms.shape[:2], 1)
    for path in paths:
        groups, group = (row * size + path.entry)[used].unique(return_inverse=True)
        sums = terms.new_zeros(len(groups)).index_add_(0, group, (terms * _slope(path).abs())[used])
        squares.index_add_(0, groups % size, sums.square())
    return squares
