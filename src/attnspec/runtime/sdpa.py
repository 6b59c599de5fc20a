"""When `auto` hands a call to PyTorch's own fused attention: it must mean the same there, and be faster.

A call that needs only its output goes to SDPA itself. Inside our op it goes to the kernel that SDPA would
pick, since only that gives the log-sum-exp. So compiled, exported and cached calls decide as they run.

Those kernels multiply a hidden value by a weight of 0, so an infinity there would reach queries that do not
see it. They also have their own answers for a row with no finite score. Such results are made again by ours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attnspec.backends import registry
from attnspec.backends.cpu import backend as cpu
from attnspec.backends.lse import is_coarse, pair_lse, whole_lse
from attnspec.compiler.planner.workload import Workload
from attnspec.runtime.call import Call
from attnspec.runtime.tracing import has_memory, is_traced, needs_gradient

aten = torch.ops.aten

_MAX_GRID = 65535  # batch rows or heads in a fused CUDA kernel
_HALF = (torch.float16, torch.bfloat16)
# On a CPU, SDPA is faster where our kernel does not run, or where it has matrix units that ours lacks.
_CPU_DTYPES = {torch.float64} | ({torch.float32, *_HALF} if cpu.instruction_set is None else set())
_CPU_DTYPES |= {torch.bfloat16} if torch.cpu.get_capabilities().get("amx_bf16") else set()


def attend(call: Call) -> Tensor | None:
    """SDPA's output; None if the call must go through our op."""
    q, k, v = call.q, call.k, call.v
    # A traced program must serve every length, so it may not lean on what holds for this one.
    if not _is_faster(call) or is_traced() or not has_memory(q) or call.batch.handle is not None:
        return None
    causal = _is_causal(call)
    if not _is_plain(call) or (causal and (q.is_cuda or needs_gradient(q, k, v))):
        return None
    if _kernel(call, q, k, v) is None or (q.is_cpu and not _are_finite([q, k, v])):
        return None
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=call.scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def forward(call: Call, work: Workload) -> tuple[Tensor, Tensor] | None:
    """The output and the log-sum-exp; None if our kernels must give them."""
    if not _suits(call, work):
        return None
    q, k, v, causal, scale = call.q.contiguous(), call.k, call.v, _is_causal(call), call.scoring.scale
    if (kernel := _kernel(call, q, k, v)) is None:
        return None
    with torch.autocast("cpu" if q.is_cpu else "cuda", enabled=False):
        if q.is_cpu:
            results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
        elif kernel == SDPBackend.CUDNN_ATTENTION:
            results = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
        else:
            results = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    out, lse = results[0].contiguous(), pair_lse(results[1].reshape(q.shape[:3]))
    if q.is_cpu and is_coarse(lse):
        return None
    if not q.is_cpu:
        _triton().mend_forward(work, q, k, v, call.scoring, out, lse)
    return out, lse


def backward(call: Call, work: Workload, out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor] | None:
    """The gradients of q, k and v; None if our kernels must give them."""
    if not _suits(call, work) or (grad_out.is_cpu and (is_coarse(lse) or not _are_finite([grad_out]))):
        return None
    # cuDNN takes the output to lie as q does.
    q, out, grad_out = (x.contiguous() for x in (call.q, out, grad_out))
    k, v, causal, scale = call.k, call.v, _is_causal(call), call.scoring.scale
    with torch.enable_grad():  # some head sizes have no backward
        kernel = _kernel(call, *(x.detach().requires_grad_() for x in (q, k, v)))
    if kernel is None:
        return None
    given, sizes = (grad_out, q, k, v, out), (None, None, q.shape[2], k.shape[2], 0.0, causal)
    whole = whole_lse(lse)
    seed = q.new_empty(2, dtype=torch.int64)  # of dropout, and so not read
    if q.is_cpu:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *given, whole, 0.0, causal, scale=scale
        )
    elif kernel == SDPBackend.CUDNN_ATTENTION:
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *given, whole[..., None], seed[0], seed[1], None, *sizes, scale=scale
        )
    else:
        seed = seed.view(torch.uint64)
        grads = aten._scaled_dot_product_flash_attention_backward(
            *given, whole, *sizes, seed, seed[0], scale=scale
        )
    grads = [grad.contiguous() for grad in grads]
    if not q.is_cpu:
        _triton().mend_backward(work, q, k, v, call.scoring, out, lse, grad_out, grads)
    return grads


def _suits(call: Call, work: Workload) -> bool:
    q, batch = call.q, work.batch
    if not (_is_faster(call) and _is_plain(call)) or q.shape[3] != call.v.shape[3]:
        return False
    if not q.is_cpu and (q.shape[3] % 8 or call.backend is not _triton()):  # SDPA would pad such heads
        return False
    if q.is_cpu and not _are_finite([q, call.k, call.v]):  # on a GPU, looking would make the host wait
        return False
    # Arrays that say nothing, such as a mask of ones, are as good as none.
    return not call.batch.arrays or (
        (len(batch.queries), len(batch.keys)) == (batch.rows * q.shape[2], batch.rows * call.k.shape[2])
        and bool(work.derive("one document a row", lambda: _has_one_document_a_row(work)))
    )


def _has_one_document_a_row(work: Workload) -> np.bool_:
    queries, keys = work.batch.queries, work.batch.keys
    return (queries.document == queries.row).all() & (keys.document == keys.row).all()


def _triton() -> Any:
    return registry.load("triton")


def _is_faster(call: Call) -> bool:
    q = call.q
    return call.backend_name == "auto" and (
        q.dtype in _HALF if q.is_cuda else q.is_cpu and q.dtype in _CPU_DTYPES
    )


def _is_plain(call: Call) -> bool:
    """Whether it is causal or full attention, but for its batch's arrays."""
    q, k, scoring = call.q, call.k, call.scoring
    has_options = scoring.score or scoring.softcap or scoring.alibi or scoring.dropout_p or scoring.links
    if has_options or scoring.sink_logits is not None or scoring.scale <= 0 or not (q.numel() and k.numel()):
        return False
    if max(q.shape[2], k.shape[2]) > call.pattern.dense_length:
        return False
    if _is_causal(call):  # SDPA puts fewer queries at the first positions, and we put them at the last
        return q.shape[2] == k.shape[2]
    return q.shape[2] <= k.shape[2] or call.pattern.layer.cross


def _is_causal(call: Call) -> bool:
    return call.pattern.layer.causal and call.q.shape[2] > 1  # the last query sees every key


def _kernel(call: Call, q: Tensor, k: Tensor, v: Tensor) -> SDPBackend | None:
    """The one that SDPA would pick, if it is flash or cuDNN and keeps the determinism that was asked for."""
    cuda = torch.backends.cuda
    if not all(map(_has_plain_rows, (q, k, v))):
        return None
    if q.is_cpu:  # `flash_sdp_enabled` governs the CPU's fused kernel too
        is_fused = q.shape[3] == v.shape[3] and cuda.flash_sdp_enabled()
        return SDPBackend.FLASH_ATTENTION if is_fused else None
    if torch.are_deterministic_algorithms_enabled() or max(q.shape[0], q.shape[1]) > _MAX_GRID:
        return None
    causal, grouped = _is_causal(call), q.shape[1] != k.shape[1]
    problem = cuda.SDPAParams(q, k, v, None, 0.0, causal, grouped)
    if not (cuda.can_use_flash_attention(problem) or cuda.can_use_cudnn_attention(problem)):
        return None
    chosen = SDPBackend(torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=grouped))
    return chosen if chosen in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION) else None


def _has_plain_rows(x: Tensor) -> bool:
    """SDPA goes wrong on rows that overlap, and on a GPU on those that are not aligned. It checks neither."""
    *strides, step = x.stride()
    strides = [stride for stride, size in zip(strides, x.shape, strict=False) if size > 1]
    if step != 1 or any(0 < stride < x.shape[3] for stride in strides):
        return False
    return x.is_cpu or not any(
        offset % 16 for offset in (x.data_ptr(), *(stride * x.itemsize for stride in strides))
    )


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    return all(bool(x.detach().sum().isfinite()) for x in tensors)
