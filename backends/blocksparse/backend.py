"""The `blocksparse` backend: flash attention over a plan's tiles, in plain torch ops, on any device.

It is the fallback where no kernel fits. `tiles.py` yields a bounded number of tiles at a time. For each such
step, this module gathers the rows of q, k and v, multiplies them in a batch, and adds the result to an online
softmax. `backends/interface.py` says what `forward` and `backward` take and return.

A plain matrix product lets in the inf or NaN of a hidden pair, since 0 times that is NaN. So each function
has an **isolating** mode, which is slower and keeps those out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from attnspec.backends import in_parts
from attnspec.backends.blocksparse.score import Scorer, add_rows
from attnspec.backends.blocksparse.tiles import TileStep, steps
from attnspec.backends.interface import BoundScore, Gradients, Outputs, Problem, statistics_dtype
from attnspec.backends.links.tensors import on_device
from attnspec.backends.links.top import top_blocks as top_blocks
from attnspec.backends.lse import fill_unseen, merge_into, row_delta
from attnspec.backends.packing import pack as pack
from attnspec.backends.pages import without_pages
from attnspec.backends.rules import dropout_gain, dropout_keeps
from attnspec.backends.score import bind, zero_gradients

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOG2_E = math.log2(math.e)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if dtype in _DTYPES else f"it takes float16, bfloat16, float32 or float64; got {dtype}"


@in_parts.forward
def forward(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    problem = without_pages(problem)
    score = bind(problem.work, problem.q, problem.scoring)
    out, lse = _run(partial(_forward, problem, score), problem.q.device, sums=1)
    return out.to(out_dtype), lse


@in_parts.backward
@torch.no_grad()
def backward(problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
    out, _, grad_out, grad_lse = outputs
    delta = row_delta(out, grad_out, grad_lse)
    score = bind(problem.work, problem.q, problem.scoring, backward=True)
    dq, dk, dv, *of_inputs = _run(partial(_backward, problem, score, outputs, delta), out.device, sums=3)
    return Gradients(dq.to(grad_dtype), dk.to(grad_dtype), dv.to(grad_dtype), delta, tuple(of_inputs))


@in_parts.add_weights
def add_weights(problem: Problem, lse: Tensor, weights: Tensor) -> None:
    problem = without_pages(problem)
    score = bind(problem.work, problem.q, problem.scoring)
    with _plain_ops(lse.device):
        for step, _, _, of_step in _weights_again(problem, Scorer(problem, score), score, lse):
            places = _places(problem, step, weights)
            add_rows(weights.view(-1), places.flatten(), _seen(of_step, step).sum_to_size(places.shape))


def weights_backward(problem: Problem, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k, the log-sum-exp and the learned inputs, from that of some weights.

    The weights are as for `add_weights`. This serves every backend.
    """
    _, q, k, _, scoring, _ = problem
    grad = grad.contiguous()
    score = bind(problem.work, q, scoring, backward=True)
    scorer = Scorer(problem, score)
    dq, dk = (lse.new_zeros(x.shape[:3].numel(), x.shape[3]) for x in (q, k))
    grad_lse = lse.new_zeros(len(dq))
    of_inputs = zero_gradients(scoring, q)
    with _plain_ops(q.device):
        for step, queries, keys, weights in _weights_again(problem, scorer, score, lse):
            weights.view(step.shape).mul_(grad.view(-1)[_places(problem, step, grad)])
            grad_scores = _seen(weights, step).view(weights.shape)
            add_rows(grad_lse, step.query_rows, -grad_scores.sum(-1))
            grad_qk = scorer.backward(step, grad_scores, of_inputs)
            add_rows(dq, step.query_rows, _product(grad_qk, keys, step, isolating=True))
            add_rows(dk, step.key_rows, _product(grad_qk, queries, step, isolating=True, transpose=True))
    dq *= scoring.scale
    dk *= scoring.scale
    return dq.view(q.shape), dk.view(k.shape), grad_lse.view(q.shape[:3]), *of_inputs.values()


def _places(problem: Problem, step: TileStep, weights: Tensor) -> Tensor:
    """Returns where each of a step's pairs lies in the flattened `weights` of `add_weights`."""
    work = problem.work
    _, heads, rows, columns = weights.shape
    row = (step.batch_row * heads + step.head).long() * rows
    if rows > 1:
        row = row + on_device(work, "query slots", lambda: work.batch.queries.slot, row.device)[step.query]
    return row * columns + on_device(work, "columns", lambda: work.batch.keys.column, row.device)[step.key]


def _seen(pairs: Tensor, step: TileStep) -> Tensor:
    """Returns a value for each pair in the step's shape, with 0 written at the hidden ones."""
    by_head = pairs.view(step.shape)
    return by_head if step.hidden is None else by_head.masked_fill_(step.hidden, 0)


@contextmanager
def _plain_ops(device: torch.device) -> Iterator[None]:
    """Turns off autograd and autocast."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False) if has_autocast else nullcontext():
        yield


def _run(
    compute: Callable[[bool], tuple[Tensor, ...]], device: torch.device, sums: int
) -> tuple[Tensor, ...]:
    """Returns `compute(isolating)`, whose first `sums` results are finite unless it needed to isolate.

    Only on a CPU can the quick way be tried first, since looking at its result would wait for another device.
    """
    with _plain_ops(device):
        if device.type == "cpu":
            results = compute(False)
            if all(result.sum().isfinite() for result in results[:sums]):
                return results
        return compute(True)


def _forward(problem: Problem, score: BoundScore, isolating: bool) -> tuple[Tensor, ...]:
    """Returns the output and the log-sum-exp, by a softmax that keeps each row's top score and total."""
    _, q, k, v, scoring, _ = problem
    sum_dtype = statistics_dtype(q.dtype)
    q_rows, k_rows, v_rows = map(_rows, (q, k, v))
    # A finite start, so that a row with nothing in it never meets inf - inf.
    top = q.new_full((len(q_rows),), torch.finfo(sum_dtype).min, dtype=sum_dtype)
    total = torch.zeros_like(top)
    out = q.new_zeros((len(q_rows), v.shape[3]), dtype=sum_dtype)
    scorer = Scorer(problem, score)
    for step in steps(problem):
        rows = step.query_rows
        queries = _gather(q_rows, rows, step).mul_(score.factor)
        scores = scorer.forward(step, queries @ _gather(k_rows, step.key_rows, step).mT)
        step = _hide(scores, step, score.program.hides and isolating)

        # A long row is in several tiles of one step. Each copy of it writes the same value here.
        old_top = top[rows]
        new_top = top.scatter_reduce_(0, rows, scores.amax(-1).flatten(), "amax")[rows]
        rescale = (old_top - new_top).exp_()
        total.index_copy_(0, rows, total[rows] * rescale)
        out.index_copy_(0, rows, out.index_select(0, rows).mul_(rescale[:, None]))

        weights = _exp(scores.sub_(new_top.view(*scores.shape[:2], 1)))
        add_rows(total, rows, weights.sum(-1))
        if scoring.dropout_p:
            weights *= _dropout(problem, step, weights)
        add_rows(out, rows, _product(weights, _gather(v_rows, step.key_rows, step), step, isolating))

    top.masked_fill_(total == 0, -math.inf)
    total.masked_fill_(total == 0, 1)
    out = out.div_(total[:, None]).view(*q.shape[:3], -1)
    lse = torch.stack([top, total.log()], -1).view(*q.shape[:3], 2)
    if scoring.sink_logits is not None:  # a sink is like one more key, whose value is 0
        merge_into(out, lse, out.new_zeros(()), fill_unseen(torch.empty_like(lse), scoring.sink_logits))
    return out, lse


def _backward(
    problem: Problem, score: BoundScore, outputs: Outputs, delta: Tensor, isolating: bool
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k, v and the learned inputs. It computes each step's weights again."""
    _, q, k, v, scoring, _ = problem
    sum_dtype = statistics_dtype(q.dtype)
    v_rows, grad_rows = map(_rows, (v, outputs.grad_out))
    dq, dk, dv = (x.new_zeros((x.shape[:3].numel(), x.shape[3]), dtype=sum_dtype) for x in (q, k, v))
    of_inputs = zero_gradients(scoring, q)
    scorer = Scorer(problem, score)
    for step, queries, keys, weights in _weights_again(problem, scorer, score, outputs.lse):
        rows = step.query_rows
        grads = _gather(grad_rows, rows, step)
        grad_weights = grads @ _gather(v_rows, step.key_rows, step).mT
        kept_weights = weights
        if scoring.dropout_p:
            gain = _dropout(problem, step, weights)
            grad_weights *= gain
            kept_weights = gain.mul_(weights)
        grad_scores = grad_weights.sub_(_gather(delta.view(-1, 1), rows, step)).mul_(weights)
        if score.program.hides and step.hidden is not None:
            grad_scores.view(step.shape).masked_fill_(step.hidden, 0)
        grad_qk = scorer.backward(step, grad_scores, of_inputs)
        add_rows(dq, rows, _product(grad_qk, keys, step, isolating))
        add_rows(dk, step.key_rows, _product(grad_qk, queries, step, isolating, transpose=True))
        add_rows(dv, step.key_rows, _product(kept_weights, grads, step, isolating, transpose=True))
    dq *= scoring.scale
    dk *= scoring.scale
    return dq.view(q.shape), dk.view(k.shape), dv.view(v.shape), *of_inputs.values()


def _weights_again(
    problem: Problem, scorer: Scorer, score: BoundScore, lse: Tensor
) -> Iterator[tuple[TileStep, Tensor, Tensor, Tensor]]:
    """Yields each step with its queries, its keys and its weights, which follow from forward's `lse`."""
    top, log_total = lse.view(-1, 2).split(1, 1)
    top = top.clamp(min=torch.finfo(lse.dtype).min)
    q_rows, k_rows = map(_rows, (problem.q, problem.k))
    for step in steps(problem):
        queries = _gather(q_rows, step.query_rows, step)
        keys = _gather(k_rows, step.key_rows, step)
        scores = scorer.forward(step, (queries * score.factor) @ keys.mT)
        step = _hide(scores, step, score.program.hides)
        scores -= _gather(top, step.query_rows, step)
        yield step, queries, keys, _exp(scores, _gather(log_total, step.query_rows, step))


def _product(
    weights: Tensor, rows: Tensor, step: TileStep, isolating: bool, transpose: bool = False
) -> Tensor:
    """Returns each query's weighted sum of `rows`, or with `transpose` each key's.

    If `isolating`, hidden pairs are left out of it, whatever their rows hold.
    """
    if not isolating or step.hidden is None:
        return (weights.mT if transpose else weights) @ rows
    hidden = step.hidden.expand(step.shape).reshape(weights.shape)
    weights = weights.masked_fill(hidden, 0)
    seen = (~hidden).to(weights.dtype)
    if transpose:
        weights, seen = weights.mT, seen.mT
    # Sum the finite numbers, and then add an infinity wherever a seen row has one.
    total = weights @ rows.nan_to_num(0, 0, 0)
    for infinity in math.inf, -math.inf:  # NaN counts as both
        count = seen @ ((rows == infinity) | rows.isnan()).to(seen.dtype)
        total += count.masked_fill_(count > 0, infinity)
    return total


def _rows(tensor: Tensor) -> Tensor:
    """Returns the tensor as (batch × heads × tokens, dim), which a step's rows index."""
    return tensor.contiguous().view(-1, tensor.shape[3])


def _gather(source: Tensor, rows: Tensor, step: TileStep) -> Tensor:
    """Returns a copy of the rows, as (tiles × head groups, rows of each, dim), in the dtype of sums."""
    tiles, groups = step.shape[:2]
    picked = source.index_select(0, rows).to(statistics_dtype(source.dtype))
    return picked.view(tiles * groups, -1, source.shape[1])


def _exp(scores: Tensor, log_total: Tensor | None = None) -> Tensor:
    """Returns `exp(scores - log_total)`, in place. On a CPU, `exp` is slow for -inf and `exp2` is not."""
    if log_total is None:
        return scores.mul_(_LOG2_E).exp2_()
    return torch.add(log_total * -_LOG2_E, scores, alpha=_LOG2_E, out=scores).exp2_()


def _hide(scores: Tensor, step: TileStep, by_score: bool) -> TileStep:
    """Sets hidden pairs' scores to -inf. With `by_score`, returns the step that hides all such pairs."""
    by_head = scores.view(step.shape)
    if step.hidden is not None:
        by_head.masked_fill_(step.hidden, -math.inf)
    return step._replace(hidden=by_head == -math.inf) if by_score else step


def _dropout(problem: Problem, step: TileStep, weights: Tensor) -> Tensor:
    """Returns what dropout multiplies each weight by."""
    work, q, _, _, scoring, _ = problem
    ordinal = on_device(work, "ordinal", lambda: work.batch.queries.ordinal, q.device)[step.query]
    position = on_device(work, "position", lambda: work.batch.keys.position, q.device)[step.key]
    keeps = dropout_keeps(scoring.seed, scoring.dropout_p, step.batch_row, step.head, ordinal, position)
    return keeps.to(weights.dtype).mul_(dropout_gain(scoring.dropout_p)).view(weights.shape)
