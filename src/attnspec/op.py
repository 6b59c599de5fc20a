"""Attention as a registered PyTorch op. Planning happens inside it, so tracers see one opaque call.

Exported programs store the op's name and schema: both must keep their meaning.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnspec.backends import arguments
from attnspec.backends.interface import Backend, Scoring, statistics_dtype
from attnspec.compiler.planner.workload import Workload
from attnspec.runtime import dispatch

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink_logits, Tensor? seed, Tensor? attention_mask, "
    "Tensor? document_ids, Tensor[] inputs, str pattern, int layer, str backend, float? scale, "
    "float softcap, float dropout_p"
)
_SAVED_TENSORS = 7  # the arguments before `inputs`

torch.library.define("attnspec::attention", f"({_CALL}) -> (Tensor, Tensor)")
torch.library.define(
    "attnspec::attention_backward",
    f"(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
attention = torch.ops.attnspec.attention.default
attention_backward = torch.ops.attnspec.attention_backward.default


def draw_seed(device: torch.device) -> Tensor:
    """A seed for dropout from torch's generator. It stays on the device, so drawing it never waits."""
    return torch.randint(2**62, (1,), device=device)


def refuse_other_derivatives(*tensors: Tensor | None) -> None:
    """A registered op would drop a tangent in silence, and a nested one shows only as an active transform."""
    transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    for x in tensors:
        if transformed or (x is not None and forward_ad.unpack_dual(x).tangent is not None):
            raise NotImplementedError(
                "attnspec attention has no forward-mode derivative, and takes no torch.func transform"
            )


def make_scoring(
    pattern: dispatch.Pattern,
    q: Tensor,
    sink_logits: Tensor | None,
    scale: float | None,
    softcap: float,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
) -> Scoring:
    options = pattern.layer.options
    arguments.check_sink_logits(options, None if sink_logits is None else sink_logits.shape, q.shape[1])
    if sink_logits is not None:
        if sink_logits.device != q.device:
            raise ValueError(f"sink_logits is on {sink_logits.device}; expected q's device, {q.device}")
        sink_logits = sink_logits.to(statistics_dtype(q.dtype)).contiguous()
    if dropout_p:
        arguments.check_dropout(dropout_p)
        if seed is None or (seed.numel(), seed.dtype, seed.device) != (1, torch.int64, q.device):
            raise ValueError("dropout needs a seed: one int64 on q's device")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return Scoring(scale, softcap, options.alibi, sink_logits, dropout_p, seed)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink_logits: Tensor | None,
    seed: Tensor | None,
    attention_mask: Tensor | None,
    document_ids: Tensor | None,
    inputs: Sequence[Tensor],
    text: str,
    layer: int,
    backend: str,
    scale: float | None,
    softcap: float,
    dropout_p: float,
) -> tuple[Backend, Workload, Scoring]:
    pattern = dispatch.pattern_of(text, layer)
    # A shared workload may hold another spelling of the pattern, and the reference must read this one.
    work = dispatch.workload_for(pattern, q, k, attention_mask, document_ids, inputs, backend != "reference")
    scoring = make_scoring(pattern, q, sink_logits, scale, softcap, dropout_p, seed)
    return dispatch.choose_backend(backend, q), work, scoring


def attend(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, Tensor]:
    """The op, on a checked q, k and v. The dispatcher takes as long as a small call, so it is passed by
    where it would do nothing.
    """
    return (
        attention(q, k, v, *call) if _is_watched(q, k, v, *call[:4], *call[4]) else _compute(q, k, v, *call)
    )


def _is_watched(*tensors: Tensor | None) -> bool:
    """Whether autograd, a tracer, a mode, the profiler or a tensor's own kind has a part in the call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.autograd._profiler_enabled():
        return True
    if torch._C._len_torch_dispatch_stack() or torch.overrides.has_torch_function(tensors):
        return True
    tracks = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (
            type(x) is not Tensor or (tracks and x.requires_grad) or x.is_meta or x.is_neg()
        ):
            return True
    return False


@torch.library.impl("attnspec::attention", "default")
def _forward(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, Tensor]:
    dispatch.check_tensors(q, k, v)  # the op can be called without the module
    return _compute(q, k, v, *call)


def _compute(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, Tensor]:
    backend, work, scoring = _prepare(q, k, v, *call)
    return backend.forward(work, q, k, v, scoring, q.dtype) if q.numel() else empty_results(q, k, v)


@torch.library.register_fake("attnspec::attention")
def empty_results(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, Tensor]:
    others = (k, v, *call[:4], *call[4]) if call else ()
    if not q.is_meta and any(x is not None and x.is_meta for x in others):  # torch sends such a call here too
        raise ValueError(f"got a tensor on the meta device, which holds no values, beside q on {q.device}")
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=statistics_dtype(q.dtype))


@torch.library.impl("attnspec::attention_backward", "default")
def _backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *call: Any,
) -> tuple[Tensor, ...]:
    dispatch.check_tensors(q, k, v)
    backend, work, scoring = _prepare(q, k, v, *call)
    rows, statistics = q.shape[:3], statistics_dtype(q.dtype)
    for given, shape, dtype in (
        (out, (*rows, v.shape[3]), q.dtype),
        (grad_out, (*rows, v.shape[3]), q.dtype),
        (lse, rows, statistics),
        (grad_lse, rows, statistics),
    ):
        if given is not None and (given.shape, given.dtype, given.device) != (shape, dtype, q.device):
            raise ValueError(
                f"got a result or gradient of {tuple(given.shape)}, {given.dtype} on {given.device}; "
                f"expected {tuple(shape)}, {dtype} on {q.device}"
            )
    if not q.numel():
        return tuple(x.new_zeros(x.shape) for x in (q, k, v, lse))
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    return tuple(backend.backward(work, q, k, v, scoring, out, lse.contiguous(), grad_out, grad_lse, q.dtype))


@torch.library.register_fake("attnspec::attention_backward")
def _empty_gradients(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *call: Any,
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v, lse))


def sink_gradient(sink_logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink's weight, times -delta, over all rows. A logit of -inf stands for no sink."""
    weight = (sink_logits[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
    return -(weight * delta).sum((0, 2)).to(sink_logits.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_SAVED_TENSORS], *inputs[_SAVED_TENSORS])
    ctx.settings = inputs[_SAVED_TENSORS + 1 :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    refuse_other_derivatives(grad_out, grad_lse)
    out, lse, *saved = ctx.saved_tensors
    tensors, inputs = saved[:_SAVED_TENSORS], saved[_SAVED_TENSORS:]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    *grads, delta = attention_backward(out, lse, grad_out, grad_lse, *tensors, inputs, *ctx.settings)
    grads.append(sink_gradient(tensors[3], lse, delta) if ctx.needs_input_grad[3] else None)
    return *grads, None, None, None, [None] * len(inputs), *(None for _ in ctx.settings)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("attnspec attention has no second derivative")


torch.library.register_autograd("attnspec::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("attnspec::attention_backward", _refuse_second_derivative)
