"""When `auto` hands a call to PyTorch's own fused attention: it must mean the same there, and be faster.

SDPA multiplies a hidden value by a weight of 0, so an infinity there would reach queries that do not see
it. Causal calls are therefore handed over only on the CPU, where looking for one makes nobody wait.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.cpu import backend as cpu
from attnspec.runtime.call import Call
from attnspec.runtime.tracing import has_memory, is_traced, needs_gradient

_MAX_GRID = 65535  # batch rows or heads in a fused CUDA kernel
_HALF = (torch.float16, torch.bfloat16)
# On a CPU, SDPA is faster where our kernel does not run, or where it has matrix units that ours lacks.
_CPU_DTYPES = {torch.float64} | ({torch.float32, *_HALF} if cpu.instruction_set is None else set())
_CPU_DTYPES |= {torch.bfloat16} if torch.cpu.get_capabilities().get("amx_bf16") else set()


def suits(call: Call) -> bool:
    q, k, v, scoring = call.q, call.k, call.v, call.scoring
    is_faster = q.dtype in _HALF if q.is_cuda else q.is_cpu and q.dtype in _CPU_DTYPES
    # A traced program must serve every length, so it may not lean on what holds for this one.
    if not is_faster or is_traced() or not has_memory(q) or not q.numel():
        return False
    if (
        scoring.score
        or scoring.softcap
        or scoring.alibi
        or scoring.sink_logits is not None
        or scoring.dropout_p
        or scoring.links
    ):
        return False
    if call.batch.handle is not None or scoring.scale <= 0 or not k.numel():
        return False
    if max(q.shape[2], k.shape[2]) > call.pattern.dense_length or (
        q.shape[2] > k.shape[2] and not call.pattern.layer.cross
    ):
        return False
    if not _is_causal(call):
        return _is_fused(q, k, v)
    # SDPA puts fewer queries at the first positions, and we put them at the last.
    return q.is_cpu and q.shape[2] == k.shape[2] and _is_fused(q, k, v) and _are_finite(q, k, v)


def attend(call: Call, ours: Callable[[Call], tuple[Tensor, Tensor]]) -> Tensor:
    q, k, v, causal = call.q, call.k, call.v, _is_causal(call)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=call.scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    if not (causal and needs_gradient(q, k, v)):
        return out
    bare = call._replace(q=None, k=None, v=None)  # type: ignore[arg-type]
    return _FiniteGradient.apply(lambda q, k, v: ours(bare._replace(q=q, k=k, v=v))[0], out, q, k, v)


class _FiniteGradient(torch.autograd.Function):
    """Passes a finite gradient on to SDPA's backward, and any other to ours."""

    @staticmethod
    def forward(ctx: Any, ours: Callable[..., Tensor], out: Tensor, *qkv: Tensor) -> Tensor:
        ctx.ours = ours
        ctx.save_for_backward(*qkv)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _are_finite(grad):
            return None, grad, None, None, None
        with torch.enable_grad():
            qkv = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            return None, None, *torch.autograd.grad(ctx.ours(*qkv), qkv, grad)


def _are_finite(*tensors: Tensor) -> bool:
    return all(bool(x.detach().sum().isfinite()) for x in tensors)


def _is_causal(call: Call) -> bool:
    return call.pattern.layer.causal and call.q.shape[2] > 1  # the last query sees every key


def _is_fused(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether SDPA would stay off its n² path, and keep the determinism that was asked for."""
    cuda = torch.backends.cuda
    if q.is_cpu:  # `flash_sdp_enabled` governs the CPU's fused kernel too
        dense_rows = q.stride(3) == 1 and k.stride(3) == 1 and v.stride(3) == 1
        return dense_rows and q.shape[3] == v.shape[3] and cuda.flash_sdp_enabled()
    if torch.are_deterministic_algorithms_enabled() or max(q.shape[0], q.shape[1]) > _MAX_GRID:
        return False
    problem = cuda.SDPAParams(q, k, v, None, 0.0, False, q.shape[1] != k.shape[1])
    return cuda.can_use_cudnn_attention(problem) or cuda.can_use_flash_attention(problem)
