"""Decorators that let a backend's functions run a workload that comes in parts, as trees with links do.

Each part is an ordinary workload with some of the pairs (`Workload.parts`). Outputs merge by their
log-sum-exps, and gradients add up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import wraps

import torch
from torch import Tensor

from attnspec.backends.interface import Gradients, Outputs, Problem, statistics_dtype
from attnspec.backends.lse import merge_into, row_delta

Forward = Callable[[Problem, torch.dtype], tuple[Tensor, Tensor]]
Backward = Callable[[Problem, Outputs, torch.dtype], Gradients]
AddWeights = Callable[[Problem, Tensor, Tensor], None]


def problems(problem: Problem) -> Iterator[Problem]:
    """Yields a problem for each part. A sink must join the softmax once, so only the first has it."""
    for work in problem.work.parts:
        yield problem._replace(work=work)
        problem = problem._replace(scoring=problem.scoring._replace(sink_logits=None))


def summed(results: Iterator[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Returns the first part's tensors, with those of the other parts added in place."""
    totals = next(results)
    for of_part in results:
        for total, addend in zip(totals, of_part, strict=True):
            total += addend
    return totals


def forward(run: Forward) -> Forward:
    """Decorates `Backend.forward`."""

    @wraps(run)
    def in_parts(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if not problem.work.has_parts:
            return run(problem, out_dtype)
        results = (run(part, statistics_dtype(problem.q.dtype)) for part in problems(problem))
        out, lse = next(results)
        for of_part in results:
            merge_into(out, lse, *of_part)
        return out.to(out_dtype), lse

    return in_parts


def backward(run: Backward) -> Backward:
    """Decorates `Backend.backward`."""

    @wraps(run)
    def in_parts(problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
        if not problem.work.has_parts:
            return run(problem, outputs, grad_dtype)
        results = (run(part, outputs, statistics_dtype(problem.q.dtype)) for part in problems(problem))
        grad_q, grad_k, grad_v, *of_inputs = summed((*grads[:3], *grads.inputs) for grads in results)
        delta = row_delta(outputs.out, outputs.grad_out, outputs.grad_lse)
        return Gradients(
            grad_q.to(grad_dtype), grad_k.to(grad_dtype), grad_v.to(grad_dtype), delta, tuple(of_inputs)
        )

    return in_parts


def add_weights(run: AddWeights) -> AddWeights:
    """Decorates `Backend.add_weights`."""

    @wraps(run)
    def in_parts(problem: Problem, lse: Tensor, weights: Tensor) -> None:
        for part in problems(problem):
            run(part, lse, weights)

    return in_parts
