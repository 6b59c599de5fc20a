"""When `auto` hands a call to PyTorch's own fused attention: it must mean the same there, and be faster."""

from __future__ import annotations

import bisect
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.backends import cpu
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import verdict
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.runtime.call import Call

_MAX_GRID = 65535  # batch rows or heads in a fused CUDA kernel
_HALF = (torch.float16, torch.bfloat16)
# On a CPU, SDPA is faster where our kernel does not run, or where it has matrix units that ours lacks.
_CPU_DTYPES = {torch.float64} | ({torch.float32, *_HALF} if cpu.instruction_set is None else set())
_CPU_DTYPES |= {torch.bfloat16} if torch.cpu.get_capabilities().get("amx_bf16") else set()


class Plain(NamedTuple):
    """Up to `length` tokens, the layer is plain causal or plain full attention."""

    length: int
    causal: bool


def plainness(layer: Layer) -> Plain:
    options = layer.options
    if layer.pattern is None or options.alibi or options.sink_logits or layer.looks_ahead:
        return Plain(0, layer.causal)
    return Plain(_longest_unmasked(layer.pattern), layer.causal)


@lru_cache(maxsize=1024)
def _longest_unmasked(pattern: ir.Condition) -> int:
    def masks_something(length: int) -> bool:
        known = dict.fromkeys((ir.QUERY, ir.KEY), (0.0, length - 1.0)) | {ir.LENGTH: (1.0, float(length))}
        return not verdict(pattern, known)[0] or any(possible_faults(pattern, known))  # type: ignore[arg-type]

    return bisect.bisect_left(range(1, MAX_TOKENS + 1), True, key=masks_something)


def suits(plain: Plain, call: Call) -> bool:
    # A traced program must serve every length, so it may not lean on what holds for this one.
    if not plain.length or torch.compiler.is_compiling() or type(call.q) is not Tensor:
        return False
    q, k, v = call[:3]
    is_faster = q.dtype in _HALF if q.is_cuda else q.is_cpu and q.dtype in _CPU_DTYPES
    if not (is_faster and call.is_bare and q.numel() and k.shape[2] <= plain.length):
        return False
    # SDPA puts fewer queries at the first positions, and we put them at the last.
    if (_is_causal(plain, q) and q.shape[2] != k.shape[2]) or (call.scale is not None and call.scale <= 0):
        return False
    return _is_fused(q, k, v, _is_causal(plain, q), q.shape[1] != k.shape[1])


def attend(plain: Plain, call: Call) -> Tensor:
    q, k, v = call[:3]
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=_is_causal(plain, q), scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def _is_causal(plain: Plain, q: Tensor) -> bool:
    return plain.causal and q.shape[2] > 1  # the last query sees every key


def _is_fused(q: Tensor, k: Tensor, v: Tensor, causal: bool, grouped: bool) -> bool:
    """Whether SDPA would stay off its n² path, and keep the determinism that was asked for."""
    if q.is_cpu:  # `flash_sdp_enabled` governs the CPU's fused kernel too
        dense_rows = q.stride(3) == 1 and k.stride(3) == 1 and v.stride(3) == 1
        return dense_rows and q.shape[3] == v.shape[3] and torch.backends.cuda.flash_sdp_enabled()
    if torch.are_deterministic_algorithms_enabled() or max(q.shape[0], q.shape[1]) > _MAX_GRID:
        return False
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, grouped)
    return torch.backends.cuda.can_use_cudnn_attention(call) or torch.backends.cuda.can_use_flash_attention(
        call
    )
