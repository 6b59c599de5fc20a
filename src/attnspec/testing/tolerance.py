"""How far rounding may move each result of a call from the float64 reference: every tolerance is set here.

Results are named "out", "lse", "dq", "dk", "dv", "dsink_logits", and "d:NAME" for an input's gradient.
Tensors are **stored** in q's dtype, and kernels **sum** in float32 at least. The error allowed in a result is

    factor * plain error  +  precision * size  +  score margin

- The **plain error** is the largest that attention in plain PyTorch makes in the same dtype. The factor is 2,
  or 3 for a gradient.
- That alone is too little on a small case, where plain PyTorch can be exact by luck: with one key its dQ is
  0, while a flash kernel subtracts two rounded sums. The second term is the rounding that any order of
  summation incurs. Independent errors add as squares, so the **size** is the root of the sum of a result's
  squared terms, or the result itself if that is larger. The **precision** is 1.5 units in the last place
  (ulps) of the stored dtype and one of the sums', plus the absolute error of the largest score, which `exp`
  makes a relative one.
- A `with score` may magnify rounding by any amount, on a few pairs only. So `rounded_score.py` finds the
  range of each pair's score, and the **score margin** is how far each entry of a result can move within those
  ranges. It replaces the last part of the precision. Without a `with score` it is 0.

For example, take one query in bfloat16 that gives four keys the score 0, where every value is 1. Each weight
is 1/4 and the output is 1, which plain PyTorch gets exactly. The four terms have the root sum of squares 1/2,
so the size is the output's, 1. An ulp of bfloat16 is 2**-7, and beside it those of float32 hardly count.
That allows 2 * 0 + 1.5 * 2**-7 * 1:

>>> from dataclasses import replace
>>> from attnspec import parse
>>> from attnspec.testing.case import Case
>>> from attnspec.testing.comparison import Expected
>>> call = SampleCall.of(parse("global")[0], Case(4, queries=1, dtype="bfloat16"))
>>> call = replace(call, q=torch.zeros_like(call.q), v=torch.ones_like(call.v))
>>> round(float(Expected(call).tolerances["out"]), 4)
0.0117

For a score margin, take two keys whose values are 1 and whose scores may each lie 0.01 from 0. A weight is
exactly 1/2. It is at most exp(its highest score - the lowest log-sum-exp), which is exp(0.02) / 2 = 0.5101.
So each weight may **drift** by 0.0101, and the output's margin is the sum of drift * |value|, 0.0202.

Margins can grow until any output would pass. `is_well_conditioned` says whether a comparison still counts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from attnspec.backends.interface import statistics_dtype
from attnspec.backends.reference.attention import Attention
from attnspec.backends.rules import alibi_slopes, dropout_gain, dropout_keeps
from attnspec.compiler.batch import Bools, Ints
from attnspec.testing.rounded_score import HeadScore, ScorePath, ScoreSpreads
from attnspec.testing.subject import SampleCall

ILL_CONDITIONED = "on most rows the score is NaN, or rounding decides the output"
LAW_FACTOR = 2  # a law compares two of the subject's outputs, and each may err in its own direction

_STORED_ULPS = 1.5  # weights, the output and the result are each rounded to the stored dtype
_USELESS_TOLERANCE = 0.5  # values are of size 1, so nearly any output would pass
_COUNT_SLACK = 0.1  # of one key; a wrong key moves a count by a half or more
# A score_mod may take other steps to an equal result. So it may be off by this many times the range that
# rounding gives the pattern's own formula, and by this many ulps.
_MOD_RANGES = 4
_MOD_ULPS = 8

Results = dict[str, Tensor]  # something for each result, by the result's name


def allowed_errors(
    call: SampleCall,
    reference: Attention,
    seen_by: Callable[[int], Bools],
    grads: tuple[Tensor, Tensor] | None,
    results: Results,
) -> Results:
    """Returns the largest absolute error for each of the reference's `results`, in a shape that broadcasts.

    `seen_by` gives a head's mask. `grads` are those of the output and of the log-sum-exp.
    """
    stored = torch.finfo(call.q.dtype)
    summed = torch.finfo(statistics_dtype(call.q.dtype))
    precision = _STORED_ULPS * stored.eps + summed.eps
    tallies: dict[str, _Tally] = {}
    largest_score = 0.0
    for number in range(call.q.shape[1]):
        head_grads = grads and (grads[0][:, number], grads[1][:, number])
        head = _Head(call, reference, number, torch.from_numpy(seen_by(number)), head_grads)
        exact = head.plain_attention(None)
        rounded = head.plain_attention(call.q.dtype)
        squares = head.squared_terms(exact)
        margins = {} if exact.scores is None else head.score_margins(exact.scores, precision)
        score_size = _largest(exact.dots * head.seen) + _root(squares["dots"]) + _root(squares["lse"])
        largest_score = max(largest_score, score_size)
        for name, value in exact.results.items():
            tally = tallies.setdefault(name, _Tally(call, name))
            tally.add(value, rounded.results[name], squares[name], margins.get(name))
    if call.layer.options.score is None:
        softcap = call.layer.options.softcap or 0.0  # tanh is good to an absolute error, which the cap scales
        precision += summed.eps * (softcap + largest_score)
    return {name: tally.allowed(precision, results[name]) for name, tally in tallies.items()}


def is_well_conditioned(lse: Tensor, allowed_in_output: Tensor) -> bool:
    """Returns whether a wrong output would fail on half of the rows that see a key."""
    sees_a_key = lse != -math.inf
    is_tight = (allowed_in_output.amax(-1) < _USELESS_TOLERANCE) & ~lse.isnan()
    return bool((sees_a_key & ~is_tight).sum() <= sees_a_key.sum() / 2)


def allowed_count_errors(counts: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns how far the mask check's counts of keys may be off, when read from an output in `dtype`."""
    return _COUNT_SLACK + 2 * torch.finfo(dtype).eps * counts


def allowed_score_errors(score: HeadScore, product: float, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each seen pair's score where q·k is `product`, and how far a float32 score_mod may be off."""
    dots = seen.new_full(seen.shape, product, dtype=torch.float64)
    spread = score.spread(dots, torch.zeros_like(dots), torch.float32).score
    value, low, high = (part[seen] for part in spread)
    ulp = torch.finfo(torch.float32).eps * (1 + abs(product) + _finite(value).abs())
    return value, _MOD_RANGES * (high - low).nan_to_num(0, math.inf) + _MOD_ULPS * ulp


class _Tally:
    """Gathers the three terms of one result's tolerance, a head at a time."""

    def __init__(self, call: SampleCall, name: str) -> None:
        self.call = call
        self.name = name
        self.plain_error = 0.0
        self.size = 0.0
        self.margins: list[Tensor] = []
        self.centers: list[Tensor] = []  # the exact values that the margins lie around
        # All heads may add to one entry of an input's gradient, so its squares are summed entry by entry.
        self.squared_errors = torch.zeros((), dtype=torch.float64, device="cpu")
        self.squared_terms = self.squared_errors

    def add(self, exact: Tensor, rounded: Tensor, squared_terms: Tensor, margin: Tensor | None) -> None:
        error = (rounded - exact).abs()
        if margin is not None:
            self.margins.append(margin)
            self.centers.append(exact)
            error = (error - margin).clamp(min=0)  # what a margin covers at one entry must not loosen others
        if self.name.startswith("d:"):
            self.squared_errors = self.squared_errors + _finite(error).square()
            self.squared_terms = self.squared_terms + (squared_terms + exact.square())
            self.plain_error = _root(self.squared_errors)
            self.size = _root(self.squared_terms)
            return
        heads_summed = self.call.q.shape[1] // self.call.k.shape[1] if self.name in ("dk", "dv") else 1
        growth = math.sqrt(heads_summed)
        self.plain_error = max(self.plain_error, growth * _largest(error))
        self.size = max(self.size, growth * max(_root(squared_terms), _largest(exact)))

    def allowed(self, precision: float, reference: Tensor) -> Tensor:
        is_gradient = self.name.startswith("d")
        factor = 3 if is_gradient else 2
        rounding = factor * self.plain_error + precision * (self.size + torch.finfo(self.call.q.dtype).tiny)
        if not self.margins:
            return torch.tensor(rounding, dtype=torch.float64, device="cpu")
        margin = self._join_heads(self.margins)
        # The reference rounds too, so it may take a doubtful test the other way, within the margin.
        gap = (reference - self._join_heads(self.centers)).abs().nan_to_num(0, math.inf)
        allowed = margin + (gap - rounding).clamp(min=0).minimum(margin) + rounding
        if not is_gradient:
            return allowed
        # A score's gradient may be too large for its dtype.
        dtype = self.call.input_dtype if self.name.startswith("d:") else self.call.q.dtype
        return allowed.masked_fill(reference.abs() + allowed > torch.finfo(dtype).max, math.inf)

    def _join_heads(self, parts: list[Tensor]) -> Tensor:
        """Returns a tensor in the result's shape, from one for each head."""
        if self.name.startswith("d:"):
            return torch.stack(parts).sum(0).reshape(self.call.inputs[self.name[2:]].shape)
        whole = torch.stack(parts, 0 if self.name == "dsink_logits" else 1)
        if self.name in ("dk", "dv"):
            return whole.unflatten(1, (self.call.k.shape[1], -1)).sum(2)
        return whole


class _Plain(NamedTuple):
    """What plain attention gives on one head, and what it finds on the way."""

    results: Results  # in float64; the gradient of an input is flat
    dots: Tensor  # the scaled products of q and k
    weights: Tensor
    scores: ScoreSpreads | None  # of a `with score`


@dataclass(frozen=True)
class _Head:
    """One head of a call. Its tensors have no axis of heads."""

    call: SampleCall
    reference: Attention
    number: int
    seen: Tensor  # the pattern's mask, as (batch or 1, queries, keys)
    grads: tuple[Tensor, Tensor] | None  # of the output and of the log-sum-exp

    @cached_property
    def gain(self) -> Tensor:
        """Dropout's factor on each pair."""
        reference = self.reference
        if not reference.dropout_p:
            return torch.ones((), dtype=torch.float64, device="cpu")
        rows = np.arange(len(reference.q))[:, None, None]
        ordinals, key_positions = self._by_pair(reference.batch.queries.ordinal)
        keeps = dropout_keeps(reference.seed, reference.dropout_p, rows, self.number, ordinals, key_positions)
        return torch.from_numpy(keeps * dropout_gain(reference.dropout_p))

    def _by_pair(self, query_numbers: Ints) -> tuple[Ints, Ints]:
        """Returns a number of each real query, and each key's position, laid out to broadcast as `seen`."""
        batch = self.reference.batch
        rows, query_count, key_count = self.seen.shape
        of_queries = np.zeros((rows, query_count, 1), np.int64)
        of_queries[batch.queries.row, batch.queries.slot, 0] = query_numbers
        of_keys = np.zeros((rows, 1, key_count), np.int64)
        of_keys[batch.keys.row, 0, batch.keys.slot] = batch.keys.position
        return of_queries, of_keys

    def qkv(self, dtype: torch.dtype = torch.float64) -> list[Tensor]:
        call = self.call
        kv_head = self.number * call.k.shape[1] // call.q.shape[1]
        k, v = call.rounded.k, call.rounded.v
        return [x.to(dtype) for x in (call.q[:, self.number], k[:, kv_head], v[:, kv_head])]

    @property
    def input_sizes(self) -> dict[str, int]:
        """The number of entries in each floating input."""
        return {name: self.call.inputs[name].size for name in self.call.floating_inputs}

    def plain_attention(self, rounding: torch.dtype | None) -> _Plain:
        """Runs attention as anyone would write it, with every step in that dtype, or with None in float64.

        A `with score`, and the softmax after it, are in float32 at least.
        """
        call = self.call
        dtype = rounding or torch.float64
        wants_grads = self.grads is not None
        leaves = dict(zip(("dq", "dk", "dv"), self.qkv(dtype), strict=True))  # by the name of their gradient
        q, k, v = (leaf.requires_grad_(wants_grads) for leaf in leaves.values())
        sink = q.new_full((), -math.inf)
        if call.sink_logits is not None:
            sink = leaves["dsink_logits"] = (
                call.sink_logits[self.number].to(dtype).requires_grad_(wants_grads)
            )

        dots = (q * call.scale) @ k.mT
        seen = self.seen
        spreads = None
        if call.layer.options.score is None:
            scores = self._softcap_and_alibi(dots)
        else:
            spreads = self._evaluate_score(dots.detach(), rounding)
            value = spreads.score.value.to(statistics_dtype(dtype))
            seen = seen & value.isfinite()  # the margins see to a row with a NaN
            scores = _finite(value)
            if wants_grads:
                for name, size in self.input_sizes.items():
                    leaves[f"d:{name}"] = value.new_zeros(size, requires_grad=True)
            # The score came from numpy. Each path adds a zero through which autograd finds the score's slope.
            for path in spreads.paths:
                zero = leaves[f"d:{path.input}"][path.entry] if path.input else dots - dots.detach()
                scores = scores + _finite(path.slope.value.to(value.dtype)) * zero

        # The sink is one more column. A row with nothing in it gets one too, so that it gives zeros.
        is_empty = ~seen.any(-1, keepdim=True) & sink.isneginf()
        sink_column = torch.where(is_empty, 0, sink).expand(len(q), -1, -1)
        scores = torch.cat([scores.masked_fill(~seen, -math.inf), sink_column], -1)
        weights = scores.softmax(-1)[..., :-1].to(dtype)
        lse = scores.logsumexp(-1)
        out = (weights * self.gain.to(dtype)) @ v
        results = {"out": out, "lse": lse}
        if self.grads is not None:
            grad_out, grad_lse = self.grads
            loss = (out * grad_out.to(dtype)).sum() + (lse * grad_lse.to(lse.dtype)).sum()
            leaf_grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
            results |= zip(leaves, leaf_grads, strict=True)
        results = {name: result.detach().double() for name, result in results.items()}
        return _Plain(results, dots.detach(), weights.detach(), spreads)

    def _softcap_and_alibi(self, dots: Tensor) -> Tensor:
        scores = dots
        if softcap := self.call.layer.options.softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if self.call.layer.options.alibi:
            positions, key_positions = self._by_pair(self.reference.batch.queries.position)
            distance = torch.from_numpy(np.abs(positions - key_positions))
            slope = float(alibi_slopes(self.call.q.shape[1])[self.number])
            scores = scores - (slope * distance.double()).to(dots.dtype)
        return scores

    def _evaluate_score(self, dots: Tensor, rounding: torch.dtype | None) -> ScoreSpreads:
        """Returns the `with score` as it rounds, or with no `rounding` its exact value and its range."""
        score = HeadScore(self.reference, self.number, self.seen.numpy(), with_paths=self.grads is not None)
        summed = statistics_dtype(self.call.q.dtype)
        if rounding:
            return score.rounded(dots, summed)
        size = dots.abs() + self._squared_dots().sqrt()
        return score.spread(dots, torch.finfo(summed).eps * size, summed)

    def _squared_dots(self) -> Tensor:
        """Returns the squared terms of each product. It rounds at each, however small it ends up."""
        q, k, _ = self.qkv()
        return (q.square() @ k.square().mT) * (self.call.scale**2 * q.shape[-1])

    def squared_terms(self, exact: _Plain) -> Results:
        """Returns the sum of the squared terms of each result, and as "dots" those of the seen products.

        It is attention's own formulas, forward and backward, with every factor squared and every sign a plus.
        """
        q, k, v = (x.square() for x in self.qkv())
        weights = exact.weights.square()
        kept = weights * self.gain.square()
        squares = {"out": kept @ v, "lse": 1 + exact.results["lse"].square()}
        squares["dots"] = self._squared_dots() * self.seen
        if self.grads is None:
            return squares
        grad_out, grad_lse = (grad.double().square() for grad in self.grads)
        delta = (grad_out * (squares["out"] + exact.results["out"].square())).sum(-1) + grad_lse
        grad_scores = kept * (grad_out @ v.mT) + weights * delta[..., None]
        grad_dots = grad_scores * self.call.scale**2
        if exact.scores is not None:
            paths = defaultdict(list)
            for path in exact.scores.paths:
                paths[path.input].append(path)
            grad_dots = grad_dots * sum(_steepness(path) for path in paths[None]) ** 2
            for name, size in self.input_sizes.items():
                squares[f"d:{name}"] = _squared_input_terms(paths[name], grad_scores.sqrt(), size)
        squares |= {"dq": grad_dots @ k, "dk": grad_dots.mT @ q, "dv": kept.mT @ grad_out}
        squares["dsink_logits"] = ((1 - exact.weights.sum(-1)).square() * delta).sum()
        return squares

    def score_margins(self, scores: ScoreSpreads, precision: float) -> Results:
        """Returns how far each entry of each result can move while the scores and slopes stay in range.

        Only the entries that an ill-conditioned pair reaches get a wide margin. A pair with no weight widens
        none, however large its score. `precision` is the relative error of a sum of products.
        """
        call = self.call
        q, k, v = self.qkv()
        gain = self.gain

        # A weight is largest when its own score is high and the log-sum-exp low, and the other way round.
        value, low, high = map(self._with_sink, scores.score)
        lse = value.logsumexp(-1, keepdim=True)
        weights = _weights(value, lse)
        # The softmax rounds each score's distance from the largest.
        eps = torch.finfo(statistics_dtype(call.q.dtype)).eps
        slack = eps * (1 + _finite(value).abs() + _finite(lse).abs())
        low = low - slack
        high = high + slack
        low_lse = low.logsumexp(-1, keepdim=True)
        high_lse = high.logsumexp(-1, keepdim=True)
        high_weights = _weights(high, low_lse).clamp(max=1)
        is_hidden = high.isneginf()
        may_be_nan = ~(high_lse < math.inf)
        drift = torch.maximum(high_weights - weights, weights - _weights(low, high_lse))  # of each weight
        drift = drift.masked_fill(may_be_nan, math.inf).masked_fill(is_hidden, 0)
        # A pair that the exact score hides may get any weight, and the terms that it then adds round too.
        drift = drift * (1 + precision)
        kept_drift = drift[..., :-1] * gain
        lse_margin = torch.maximum(high_lse - lse, lse - low_lse).masked_fill(high_lse.isneginf(), 0)
        margins = {"out": kept_drift @ v.abs(), "lse": lse_margin[..., 0]}

        if self.grads is not None:
            # A score's gradient is weight * excess, where excess = grad_weight - delta + grad_lse, and delta
            # is the weighted mean of the row's grad_weights. The weight drifts, and with it delta.
            grad_out, grad_lse = (grad.double() for grad in self.grads)
            grad_weights = pad(grad_out @ v.mT * gain, (0, 1))
            excess = grad_weights - (weights * grad_weights).sum(-1, keepdim=True) + grad_lse[..., None]
            terms = pad(grad_out.abs() @ v.abs().mT * gain, (0, 1))
            delta_drift = (drift * (grad_weights.abs() + precision * terms)).sum(-1, keepdim=True)
            grad_drift = (drift * excess.abs() + high_weights * delta_drift).masked_fill(is_hidden, 0)
            grad_size = (weights * excess).abs().masked_fill(is_hidden, 0)
            margins |= {f"d:{name}": grad_size.new_zeros(size) for name, size in self.input_sizes.items()}
            dots_margin = torch.zeros_like(kept_drift)
            for path in scores.paths:
                error = _error_along(path, grad_size[..., :-1], grad_drift[..., :-1], call.q.dtype)
                if path.input:
                    margins[f"d:{path.input}"].index_add_(0, path.entry.ravel(), error.ravel())
                else:
                    dots_margin += error
            margins["dq"] = dots_margin @ (k * call.scale).abs()
            margins["dk"] = dots_margin.mT @ (q * call.scale).abs()
            margins["dv"] = kept_drift.mT @ grad_out.abs()
            margins["dsink_logits"] = grad_drift[..., -1].sum()
        return {name: margin.nan_to_num(math.inf, math.inf) for name, margin in margins.items()}

    def _with_sink(self, scores: Tensor) -> Tensor:
        """Returns the scores with -inf on hidden pairs, and a last column of the sink logit or -inf."""
        sink = -math.inf if self.call.sink_logits is None else float(self.call.sink_logits[self.number])
        return pad(scores.masked_fill(~self.seen, -math.inf), (0, 1), value=sink)


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse).exp().masked_fill(scores.isneginf(), 0)


def _error_along(path: ScorePath, grad_size: Tensor, grad_drift: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the error of each pair's gradient at the path's end: a score's gradient times the slope.

    It is infinite where that product may overflow `dtype`.
    """
    value, low, high = path.slope
    steepest = torch.maximum(low.abs(), high.abs())
    slope_drift = torch.maximum(high - value, value - low)
    error = grad_drift * steepest + grad_size * slope_drift
    error = error.masked_fill(grad_size * steepest > torch.finfo(dtype).max, math.inf)
    return error.masked_fill(grad_size + grad_drift == 0, 0)


def _squared_input_terms(paths: list[ScorePath], terms: Tensor, size: int) -> Tensor:
    """Returns the squared terms of each of an input's `size` entries, from the size of each pair's term.

    One query's terms share the error of its output, so they add before they are squared.
    """
    squares = terms.new_zeros(size)
    is_used = terms > 0
    query = torch.arange(terms[..., 0].numel(), device="cpu").reshape(*terms.shape[:2], 1)
    for path in paths:
        # A group is the pairs of one query that read one entry.
        groups, group = (query * size + path.entry)[is_used].unique(return_inverse=True)
        sums = terms.new_zeros(len(groups)).index_add_(0, group, (terms * _steepness(path))[is_used])
        squares.index_add_(0, groups % size, sums.square())
    return squares


def _steepness(path: ScorePath) -> Tensor:
    """Returns the absolute value of the path's exact slope, or 0 where that is not finite."""
    return _finite(path.slope.value).abs()


def _finite(tensor: Tensor) -> Tensor:
    """Returns the tensor with 0 in the place of NaN and the infinities."""
    return tensor.nan_to_num(0, 0, 0)


def _largest(tensor: Tensor) -> float:
    """Returns the largest finite absolute value."""
    return float(_finite(tensor).abs().max())


def _root(squares: Tensor) -> float:
    """Returns the root of the largest finite entry."""
    return math.sqrt(_largest(squares))
