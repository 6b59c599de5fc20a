"""`return_weights` and `return_mass` in a call without a cache, as a registered op beside those of op.py.

The op takes the attention op's log-sum-exp, and gives `exp(score - lse)` for each pair that is seen, or each
key's sum of those. Its backward gives the scores their gradient and the log-sum-exp its own, which the
attention op then takes back to q, k and the sinks. Exported programs store both ops' names and schemas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnspec import op
from attnspec.backends import in_parts
from attnspec.backends.blocksparse.backend import weights_backward
from attnspec.backends.interface import Problem, statistics_dtype
from attnspec.runtime import plans, tracing
from attnspec.runtime.call import Call, Results, zero_weights

torch.library.define(
    "attnspec::weights", f"(Tensor lse, bool summed, {op.SCHEMA}) -> Tensor", tags=torch.Tag.cudagraph_unsafe
)
torch.library.define(
    "attnspec::weights_backward",
    f"(Tensor lse, Tensor grad, {op.SCHEMA}, *, int[] learned=[]) -> (Tensor, Tensor, Tensor, Tensor[])",
    tags=torch.Tag.cudagraph_unsafe,
)


def attend(call: Call) -> Results:
    """Returns the output and the log-sum-exp, and then the weights if the call asks for them."""
    if call.weights is None:
        return op.attend(call)
    tracing.refuse_transforms("a call with return_weights or return_mass")
    call = op.with_choices(call)  # once, so that both ops follow the same links
    out, lse = op.attend(call)
    is_summed = call.weights == "summed"
    if not op.needs_dispatcher(call):
        return out, lse, _run(call, lse, is_summed)
    return out, lse, torch.ops.attnspec.weights(lse, is_summed, *op.Arguments.of(call))


def _run(call: Call, lse: Tensor, is_summed: bool) -> Tensor:
    weights = zero_weights(call.q, call.k.shape[2], is_summed)
    if call.q.numel() and call.k.numel():
        call.backend.add_weights(_problem(call), lse.contiguous(), weights)
    return weights


def _problem(call: Call) -> Problem:
    return Problem(plans.workload_of(call), call.q, call.k, call.v, call.scoring)


def _checked_call(lse: Tensor, values: Sequence[Any]) -> Call:
    """Returns an op's call. Kernels read the log-sum-exp by address, and trust its size."""
    call = op.Arguments(*values).call()
    q = call.q
    if (lse.shape, lse.dtype, lse.device) != ((*q.shape[:3], 2), statistics_dtype(q.dtype), q.device):
        raise ValueError(f"got a log-sum-exp of {tuple(lse.shape)}, {lse.dtype}; expected the call's own")
    return call


@torch.library.impl("attnspec::weights", "default")
def _forward(lse: Tensor, is_summed: bool, *values: Any) -> Tensor:
    return _run(_checked_call(lse, values), lse, is_summed)


@torch.library.register_fake("attnspec::weights")
def _empty_weights(lse: Tensor, is_summed: bool, *values: Any) -> Tensor:
    arguments = op.Arguments(*values)
    return zero_weights(arguments.q, arguments.k.shape[2], is_summed)


@torch.library.impl("attnspec::weights_backward", "default")
def _backward(lse: Tensor, grad: Tensor, *values: Any, learned: Sequence[int] = ()) -> tuple[Any, ...]:
    """Returns the gradients of q, k and the log-sum-exp, and those of the inputs in the places `learned`."""
    call = _checked_call(lse, values)
    if not (call.q.numel() and call.k.numel()):
        return _zero_gradients(lse, grad, *values, learned=learned)
    names = tuple(call.pattern.op_inputs[place] for place in learned)
    problem = _problem(call._replace(scoring=call.scoring._replace(learned=names)))
    of_parts = (weights_backward(part, lse.contiguous(), grad) for part in in_parts.problems(problem))
    grad_q, grad_k, grad_lse, *of_inputs = in_parts.summed(of_parts)
    of_inputs = [x.to(call.scoring.inputs[name].dtype) for name, x in zip(names, of_inputs, strict=True)]
    return grad_q.to(call.q.dtype), grad_k.to(call.k.dtype), grad_lse, of_inputs


@torch.library.register_fake("attnspec::weights_backward")
def _zero_gradients(lse: Tensor, grad: Tensor, *values: Any, learned: Sequence[int] = ()) -> tuple[Any, ...]:
    arguments = op.Arguments(*values)
    tensors = arguments.q, arguments.k, lse[..., 0], *(arguments.inputs[place] for place in learned)
    zeros = [x.new_zeros(x.shape) for x in tensors]
    return *zeros[:3], zeros[3:]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    lse, _, *values = inputs
    op.save_call(ctx, tuple(values), (lse,))


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    tracing.refuse_tangents(grad)
    (lse,), arguments = op.saved_call(ctx, results=1)
    grad_q, grad_k, grad_lse, of_learned = torch.ops.attnspec.weights_backward(
        lse, grad, *arguments, learned=ctx.learned
    )
    gradients = op.in_their_places(arguments, {"q": grad_q, "k": grad_k}, of_learned, ctx.learned)
    return (grad_lse[..., None].expand_as(lse), None, *gradients)[: len(ctx.needs_input_grad)]


torch.library.register_autograd("attnspec::weights", _differentiate, setup_context=_save)
torch.library.register_autograd("attnspec::weights_backward", op.refuse_second_derivative)
