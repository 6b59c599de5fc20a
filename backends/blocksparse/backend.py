"""The `blocksparse` backend: flash attention over a plan's tiles, in plain torch ops, on any device.

It is the fallback where no kernel fits. `steps.py` yields a bounded number of tiles at a time. For each
such step, this module gathers the rows of q, k and v, multiplies them in a batch, and adds the result to
an online softmax. `backends/interface.py` says what `forward` and `backward` take and return.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from attnspec.backends.blocksparse.score import Scorer
from attnspec.backends.blocksparse.tiles import Step, steps
from attnspec.backends.interface import BoundScore, Gradients, Outputs, Problem, Scoring, statistics_dtype
from attnspec.backends.links.top import top_blocks as top_blocks
from attnspec.backends.lse import fill_unseen, merge_into
from attnspec.backends.rules import dropout_gain, dropout_keeps
from attnspec.backends.score import bind, zero_gradients
from attnspec.compiler.planner.build import Workload

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOG2_E = math.log2(math.e)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if dtype in _DTYPES else f"it takes float16, bfloat16, float32 or float64; got {dtype}"


def forward(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    work, q, _, _, scoring = problem
    out, lse = _run(partial(_forward, *problem, bind(work, q, scoring)), q.device, 1)
    return out.to(out_dtype), lse


@torch.no_grad()
def backward(problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
    work, q, k, v, scoring = problem
    out, lse, grad_out, grad_lse = outputs
    # Padded rows are zero in `out`, and may be NaN in `grad_out`.
    delta = (out.to(lse.dtype) * grad_out).masked_fill_(out == 0, 0).sum(-1).contiguous()
    if grad_lse is not None:
        delta -= grad_lse
    arguments = work, q, k, v, scoring, bind(work, q, scoring, backward=True), lse, delta, grad_out
    dq, dk, dv, *input_gradients = _run(partial(_backward, *arguments), q.device, 3)
    return Gradients(dq.to(grad_dtype), dk.to(grad_dtype), dv.to(grad_dtype), delta, tuple(input_gradients))


def _run(
    compute: Callable[[bool], tuple[Tensor, ...]], device: torch.device, sums: int
) -> tuple[Tensor, ...]:
    """Returns `compute(exact)`, whose first `sums` results are sums over pairs.

    A plain product lets in the inf or NaN of a hidden pair, and then is not finite; the exact one is
    slower. Only on a CPU can the plain one be tried first, since looking at its result would wait for any
    other device.
    """
    casts = torch.amp.is_autocast_available(device.type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False) if casts else nullcontext():
        if device.type == "cpu":
            results = compute(False)
            if all(result.sum().isfinite() for result in results[:sums]):
                return results
        return compute(True)


def _forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, score: BoundScore, exact: bool
) -> tuple[Tensor, ...]:
    """Returns the output and the log-sum-exp, by a softmax that keeps each row's top score and total so
    far.
    """
    sum_dtype = statistics_dtype(q.dtype)
    shape = q.shape[:3]
    q_rows, k_rows, v_rows = map(_rows, (q, k, v))
    # A finite start, so that a row with nothing in it never meets inf - inf.
    top = q.new_full((len(q_rows),), torch.finfo(sum_dtype).min, dtype=sum_dtype)
    total = torch.zeros_like(top)
    out = q.new_zeros((len(q_rows), v.shape[3]), dtype=sum_dtype)
    scorer = Scorer(work, score, scoring, top)
    for step in steps(work, q, k, v, scoring):
        rows = step.query_rows
        queries = _gather(q_rows, rows, step).mul_(score.factor)
        scores = scorer.forward(step, queries @ _gather(k_rows, step.key_rows, step).mT)
        step = _hide(scores, step, score.program.hides and exact)

        # A long row is in several tiles of one step. Each copy of it writes the same value here.
        old_top = top[rows]
        new_top = top.scatter_reduce_(0, rows, scores.amax(-1).flatten(), "amax")[rows]
        rescale = (old_top - new_top).exp_()
        total.index_copy_(0, rows, total[rows] * rescale)
        out.index_copy_(0, rows, out.index_select(0, rows).mul_(rescale[:, None]))

        weights = _exp(scores.sub_(new_top.view(*scores.shape[:2], 1)))
        _add(total, rows, weights.sum(-1))
        if scoring.dropout_p:
            weights *= _dropout(step, scoring, weights)
        _add(out, rows, _product(weights, _gather(v_rows, step.key_rows, step), step, exact))

    top.masked_fill_(total == 0, -math.inf)
    total.masked_fill_(total == 0, 1)
    out = out.div_(total[:, None]).view(*shape, -1)
    lse = torch.stack([top, total.log()], -1).view(*shape, 2)
    if scoring.sink_logits is not None:
        merge_into(out, lse, out.new_zeros(()), fill_unseen(torch.empty_like(lse), scoring.sink_logits))
    return out, lse


def _backward(
    work: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    score: BoundScore,
    lse: Tensor,
    delta: Tensor,
    grad_out: Tensor,
    exact: bool,
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k, v and the learned inputs. It computes each step's weights again."""
    sum_dtype = statistics_dtype(q.dtype)
    top, log_total = lse.view(-1, 2).split(1, 1)
    top = top.clamp(min=torch.finfo(sum_dtype).min)
    row_delta = delta.view(-1, 1)
    q_rows, k_rows, v_rows, grad_rows = map(_rows, (q, k, v, grad_out))
    dq, dk, dv = (rows.new_zeros(rows.shape, dtype=sum_dtype) for rows in (q_rows, k_rows, v_rows))
    input_gradients = zero_gradients(scoring, q)

    def add_to_input(name: str, places: Tensor, terms: Tensor) -> None:
        if (total := input_gradients[name]).numel():
            _add(total.view(-1), places, terms.to(total.dtype))

    scorer = Scorer(work, score, scoring, lse)
    for step in steps(work, q, k, v, scoring):
        queries = _gather(q_rows, step.query_rows, step)
        keys, values = (_gather(rows, step.key_rows, step) for rows in (k_rows, v_rows))
        grads = _gather(grad_rows, step.query_rows, step)
        scores = scorer.forward(step, (queries * score.factor) @ keys.mT)
        step = _hide(scores, step, score.program.hides)
        scores -= _gather(top, step.query_rows, step)
        weights = _exp(scores, _gather(log_total, step.query_rows, step))

        grad_weights, kept = grads @ values.mT, weights
        if scoring.dropout_p:
            gain = _dropout(step, scoring, weights)
            grad_weights, kept = grad_weights.mul_(gain), gain.mul_(weights)
        grad_scores = grad_weights.sub_(_gather(row_delta, step.query_rows, step)).mul_(weights)
        if score.program.hides and step.hidden is not None:
            grad_scores.view(step.shape).masked_fill_(step.hidden, 0)
        grad_scores = scorer.backward(step, grad_scores, add_to_input)
        _add(dq, step.query_rows, _product(grad_scores, keys, step, exact))
        _add(dk, step.key_rows, _product(grad_scores, queries, step, exact, transpose=True))
        _add(dv, step.key_rows, _product(kept, grads, step, exact, transpose=True))
    dq *= scoring.scale
    dk *= scoring.scale
    return dq.view(q.shape), dk.view(k.shape), dv.view(v.shape), *input_gradients.values()


def _product(weights: Tensor, rows: Tensor, step: Step, exact: bool, transpose: bool = False) -> Tensor:
    """Returns each query's weighted sum of `rows`, or with `transpose` each key's.

    If `exact`, hidden pairs are left out of it, whatever their rows hold.
    """
    if not exact or step.hidden is None:
        return (weights.mT if transpose else weights) @ rows
    hidden = step.hidden.expand(step.shape).reshape(weights.shape)
    weights, seen = weights.masked_fill(hidden, 0), (~hidden).to(weights.dtype)
    if transpose:
        weights, seen = weights.mT, seen.mT
    total = weights @ rows.nan_to_num(0, 0, 0)
    for infinity in math.inf, -math.inf:  # NaN counts as both
        count = seen @ ((rows == infinity) | rows.isnan()).to(seen.dtype)
        total += count.masked_fill_(count > 0, infinity)
    return total


def _rows(tensor: Tensor) -> Tensor:
    """Returns the tensor as (batch × heads × tokens, dim), which a step's rows index."""
    return tensor.contiguous().view(-1, tensor.shape[3])


def _gather(source: Tensor, rows: Tensor, step: Step) -> Tensor:
    """Returns a copy of the rows, as (tiles × head groups, rows of each, dim), in the dtype of sums."""
    tiles, groups = step.shape[:2]
    picked = source.index_select(0, rows).to(statistics_dtype(source.dtype))
    return picked.view(tiles * groups, -1, source.shape[1])


def _add(target: Tensor, rows: Tensor, terms: Tensor) -> None:
    """Adds to rows that may repeat, in a fixed order: each op is deterministic on its own device only."""
    terms = terms.view(len(rows), *target.shape[1:])
    if target.device.type == "cpu":
        target.index_add_(0, rows, terms)
    else:
        target.index_put_((rows,), terms, accumulate=True)


def _exp(scores: Tensor, log_total: Tensor | None = None) -> Tensor:
    """Returns `exp(scores - log_total)`, in place. On a CPU, `exp` is slow for -inf and `exp2` is not."""
    if log_total is None:
        return scores.mul_(_LOG2_E).exp2_()
    return torch.add(log_total * -_LOG2_E, scores, alpha=_LOG2_E, out=scores).exp2_()


def _hide(scores: Tensor, step: Step, by_score: bool) -> Step:
    """Sets the hidden pairs' scores to -inf. With `by_score`, the returned step hides all that have that
    score.
    """
    by_head = scores.view(step.shape)
    if step.hidden is not None:
        by_head.masked_fill_(step.hidden, -math.inf)
    return step._replace(hidden=by_head == -math.inf) if by_score else step


def _dropout(step: Step, scoring: Scoring, weights: Tensor) -> Tensor:
    """Returns what dropout multiplies each weight by."""
    pair = step.batch_row, step.head, step.query_ordinal, step.key_position
    keeps = dropout_keeps(scoring.seed, scoring.dropout_p, *pair)
    return keeps.to(weights.dtype).mul_(dropout_gain(scoring.dropout_p)).view(weights.shape)
