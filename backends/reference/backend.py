"""The numpy reference as a backend, for `backend="reference"`. It turns tensors into float64 arrays.

It never looks at the workload's plan, so it can check the backends that do. `backends/interface.py` says
what these functions take and return.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Gradients, Outputs, Problem
from attnspec.backends.links import on_host
from attnspec.backends.links.top import top_blocks as top_blocks
from attnspec.backends.packing import pack as pack
from attnspec.backends.pages import without_pages
from attnspec.backends.reference.attention import Attention, rounded_lse


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def forward(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    q = problem.q
    out, lse = _attention(problem).forward()
    rounded = rounded_lse(lse, np.float64 if q.dtype == torch.float64 else np.float32)
    return torch.from_numpy(out).to(q.device, out_dtype), torch.from_numpy(rounded).to(q.device)


def backward(problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
    out, lse, grad_out, grad_lse = outputs
    attention = _attention(problem)
    delta = attention.row_delta(_array(out), _array(grad_out), _array(grad_lse))
    *grads, of_inputs = attention.backward(lse.detach().cpu().numpy(), delta, _array(grad_out))
    grad_q, grad_k, grad_v = (torch.from_numpy(grad).to(out.device, grad_dtype) for grad in grads)
    learned = tuple(torch.from_numpy(of_inputs[name]).to(lse) for name in problem.scoring.learned)
    return Gradients(grad_q, grad_k, grad_v, torch.from_numpy(delta).to(lse).contiguous(), learned)


def add_weights(problem: Problem, lse: Tensor, weights: Tensor) -> None:
    _, _, rows, columns = weights.shape
    part = _attention(problem).weights(lse.numpy(force=True), columns, is_summed=rows == 1)
    heads = slice(None) if problem.work.heads is None else list(problem.work.heads)
    weights[:, heads] += torch.from_numpy(part[:, heads]).to(weights)


def _array(tensor: Tensor | None) -> Any:
    """Returns the tensor in numpy and float64, or None for None."""
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def _attention(problem: Problem) -> Attention:
    """Returns the problem as the reference takes it."""
    work, q, k, v, scoring, _ = without_pages(problem)
    return Attention(
        work.layer if scoring.score is None else replace(work.layer, number=scoring.score.layer_number),
        on_host(work, q, scoring) if scoring.links else work.batch,
        _array(q),
        _array(k),
        _array(v),
        scoring.scale,
        scoring.softcap,
        scoring.alibi,
        _array(scoring.sink_logits),
        scoring.dropout_p,
        0 if scoring.seed is None else int(scoring.seed),
        scoring.score.expression if scoring.score else None,
        {
            name: _array(x) if x.is_floating_point() else x.numpy(force=True)
            for name, x in scoring.inputs.items()
        },
    )
