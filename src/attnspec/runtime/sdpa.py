"""When `auto` hands a call to PyTorch's own fused attention: it must mean the same there, and be faster.

We call SDPA's kernels ourselves, since only they give the log-sum-exp, and since SDPA may pick one with a
known fault. That happens inside our op too, so compiled, exported and cached calls decide as they run.

Those kernels multiply a hidden value by a weight of 0, so an infinity there would reach queries that do not
see it. They also have their own answers for a row with no finite score, and keep the log-sum-exp in one
float. The `triton` backend finds such results on the GPU and makes them again. Without it, the host looks.

op.py offers each call to `forward` and `backward`, which return None to decline. A call that needs no
gradient and no log-sum-exp can skip the op and its plan, through `may_attend` and `attend`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attnspec.backends import registry
from attnspec.backends.cpu import backend as cpu
from attnspec.backends.interface import Outputs, Problem
from attnspec.backends.lse import is_coarse, pair_lse, whole_lse
from attnspec.backends.triton import winners
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.planner.build import Workload
from attnspec.runtime import compat, tracing
from attnspec.runtime.call import Call, pattern_of

kernels = compat.sdpa_kernels

_MAX_GRID = 65535  # batch rows or heads in a fused CUDA kernel
_HALF = (torch.float16, torch.bfloat16)
# On a CPU, SDPA is faster where our kernel does not run, or where it has matrix units that ours lacks.
_CPU_DTYPES = {torch.float64} | ({torch.float32, *_HALF} if cpu.instruction_set is None else set())
_CPU_DTYPES |= {torch.bfloat16} if torch.cpu.get_capabilities().get("amx_bf16") else set()

# Older ones reuse a backward graph that any caller built for a gradient with other strides (pytorch#191576).
_HAS_SOUND_CUDNN_BACKWARD = torch.__version__ >= "2.14"
# cuDNN compiles a graph for each shape. So it gets only the first few, and keeps them: a call's bits stay.
_MOST_CUDNN_SHAPES = 16
_cudnn_shapes: set[Hashable] = set()


def may_attend(call: Call) -> bool:
    """Returns whether a call that needs only its output is for `attend` to decide, and not for our op."""
    # A traced program must serve every length, so it may not lean on what holds for this one.
    if not _is_faster(call) or tracing.is_traced() or not tracing.has_memory(call.q):
        return False
    if call.batch.handle is not None or tracing.needs_gradient(*call.differentiable):
        return False
    return call.q.is_cpu or not _is_causal(call)  # a GPU's causal result may have to be recomputed


def attend(call: Call) -> Tensor | None:
    """Returns SDPA's output with no plan made, or None if our kernels must give it."""
    kernel = _kernel(call) if is_plain(call) else None
    if kernel is None or (call.q.is_cpu and not _are_finite([call.q, call.k, call.v])):
        return None
    return _run_forward(kernel, call)[0]


def keeps_layout(call: Call) -> bool:
    """Returns whether our op's results should lie in memory as its inputs do, as SDPA's kernels leave them.

    An exported program may get inputs that lie otherwise than its examples, so its results are contiguous.
    """
    if not _is_faster(call) or tracing.is_exporting():
        return False
    if not tracing.is_traced():
        return is_plain(call)
    return _has_plain_scores(call) and tracing.constant(_is_always_dense, call.pattern.text)


def laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    """Returns `x` with the strides of `empty_like(like)`. It is copied only if it has others."""
    strides = torch.empty_like(like, device="meta").stride()
    axes = zip(x.stride(), strides, x.shape, strict=True)
    if all(stride == wanted or size == 1 for stride, wanted, size in axes):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def forward(call: Call, work: Workload) -> tuple[Tensor, Tensor] | None:
    """Returns the output and the log-sum-exp in pairs, or None if our kernels must give them."""
    kernel = _kernel(call) if _suits(call, work) else None
    if kernel is None or not _passes_host_check(call, [call.q, call.k, call.v]):
        return None
    out, whole = _run_forward(kernel, call)
    lse = pair_lse(whole.reshape(call.q.shape[:3])).contiguous()
    if _has_triton(call):
        from attnspec.backends.triton import backend as triton

        triton.recompute_nonfinite(Problem(work, call.q, call.k, call.v, call.scoring), out, lse)
    elif is_coarse(lse):
        return None
    return out, lse


def backward(
    call: Call, work: Workload, out: Tensor, lse: Tensor, grad_out: Tensor
) -> Sequence[Tensor] | None:
    """Returns the gradients of q, k and v, or None if our kernels must give them."""
    q, k, v = call.q, call.k, call.v
    kernel = _kernel(call, backward=True) if _suits(call, work) else None
    if kernel is None or not _passes_host_check(call, [q, k, v, grad_out]):
        return None
    if not _has_triton(call) and is_coarse(lse):
        return None
    # cuDNN takes these to lie as q does.
    out = laid_out_as(out, q)
    grad_out = laid_out_as(grad_out, q)
    if not _has_plain_rows(grad_out):
        grad_out = grad_out.clone()
    grads = _run_backward(kernel, call, out, whole_lse(lse), grad_out)
    if _has_triton(call):
        from attnspec.backends.triton import backend as triton

        triton.recompute_nonfinite_gradients(
            Problem(work, q, k, v, call.scoring), Outputs(out, lse, grad_out), grads
        )
    return grads


def _run_forward(kernel: SDPBackend, call: Call) -> tuple[Tensor, Tensor]:
    """Returns the kernel's output, and its log-sum-exp in one float. The zeros below are dropout."""
    q, k, v = call.q, call.k, call.v
    causal = _is_causal(call)
    scale = call.scoring.scale
    with torch.autocast("cpu" if q.is_cpu else "cuda", enabled=False):
        if q.is_cpu:
            results = kernels.flash_for_cpu(q, k, v, 0.0, causal, scale=scale)
        elif kernel == SDPBackend.CUDNN_ATTENTION:
            results = kernels.cudnn(q, k, v, None, True, 0.0, causal, scale=scale)
        else:
            results = kernels.flash(q, k, v, 0.0, causal, scale=scale)
    return results[0], results[1]


def _run_backward(
    kernel: SDPBackend, call: Call, out: Tensor, lse: Tensor, grad_out: Tensor
) -> Sequence[Tensor]:
    """Returns the kernel's gradients of q, k and v. `lse` has one float a row."""
    q = call.q
    causal = _is_causal(call)
    scale = call.scoring.scale
    tensors = grad_out, q, call.k, call.v, out
    if q.is_cpu:
        return kernels.flash_for_cpu_backward(*tensors, lse, 0.0, causal, scale=scale)
    sizes = None, None, q.shape[2], call.k.shape[2], 0.0, causal  # no cu_seqlens, and no dropout
    seed = q.new_empty(2, dtype=torch.int64)  # of dropout, and so not read
    if kernel == SDPBackend.CUDNN_ATTENTION:
        return kernels.cudnn_backward(*tensors, lse[..., None], seed[0], seed[1], None, *sizes, scale=scale)
    seed = seed.view(torch.uint64)
    return kernels.flash_backward(*tensors, lse, *sizes, seed, seed[0], scale=scale)


def _suits(call: Call, work: Workload) -> bool:
    """Returns whether SDPA's kernels would mean the same for the call, and be faster."""
    q = call.q
    batch = work.batch
    if not (_is_faster(call) and is_plain(call)):
        return False
    # Arrays that say nothing, such as a mask of ones, are as good as none.
    if not call.batch.arrays:
        return True
    if call.batch.parents is not None:
        return False
    if len(batch.queries) != batch.rows * q.shape[2] or len(batch.keys) != batch.rows * call.k.shape[2]:
        return False  # there is padding
    return bool(work.derive("one document a row", lambda: _has_one_document_a_row(work)))


def _has_one_document_a_row(work: Workload) -> np.bool_:
    queries, keys = work.batch.queries, work.batch.keys
    return (queries.document == queries.row).all() & (keys.document == keys.row).all()


def _is_faster(call: Call) -> bool:
    """Returns whether the choice is ours, and SDPA is expected to be faster on such tensors."""
    q = call.q
    if call.backend_name != "auto" or q.shape[3] != call.v.shape[3] or not compat.HAS_SDPA_KERNELS:
        return False
    return q.dtype in _HALF if q.is_cuda else q.is_cpu and q.dtype in _CPU_DTYPES


def _has_triton(call: Call) -> bool:
    """Returns whether "auto" gives the `triton` backend what SDPA does not take."""
    return registry.fastest(call.q.device, call.q.dtype, call.q.shape[3]) == "triton"


def _has_plain_scores(call: Call) -> bool:
    scoring = call.scoring
    has_options = scoring.score or scoring.softcap or scoring.alibi or scoring.dropout_p or scoring.links
    return not has_options and scoring.sink_logits is None


def _is_always_dense(text: str) -> bool:
    return pattern_of(text, 0).dense_length == MAX_TOKENS


def is_plain(call: Call) -> bool:
    """Returns whether it is causal or full attention, but for its batch's arrays."""
    q, k = call.q, call.k
    if not _has_plain_scores(call) or call.scoring.scale <= 0 or not (q.numel() and k.numel()):
        return False
    if max(q.shape[2], k.shape[2]) > call.pattern.dense_length:
        return False
    if _is_causal(call):  # SDPA puts fewer queries at the first positions, and we put them at the last
        return q.shape[2] == k.shape[2]
    return q.shape[2] <= k.shape[2] or call.pattern.layer.cross


def _is_causal(call: Call) -> bool:
    """Returns the kernels' `is_causal` for the call."""
    return call.pattern.layer.causal and call.q.shape[2] > 1  # the last query sees every key


def _kernel(call: Call, backward: bool = False) -> SDPBackend | None:
    """Returns the fused kernel to use, or None if none takes the call safely and is expected to win."""
    q = call.q
    if not all(map(_has_plain_rows, (q, call.k, call.v))):
        return None
    if q.is_cpu:  # `flash_sdp_enabled` governs the CPU's fused kernel too
        is_used = torch.backends.cuda.flash_sdp_enabled() and not _is_beaten(call, backward)
        return SDPBackend.FLASH_ATTENTION if is_used else None
    if torch.are_deterministic_algorithms_enabled() or max(q.shape[0], q.shape[1]) > _MAX_GRID:
        return None
    if q.shape[3] % 8:  # SDPA would pad such heads
        return None
    usable = _usable_kernels(call, backward)
    # cuDNN 9.19 to 9.25 corrupt one query's result on sm_100 (pytorch#193893).
    if q.shape[2] == 1 or (backward and not _HAS_SOUND_CUDNN_BACKWARD):
        usable = [kernel for kernel in usable if kernel != SDPBackend.CUDNN_ATTENTION]
    if not usable or _is_beaten(call, backward):
        return None
    if usable[:1] == [SDPBackend.CUDNN_ATTENTION] and not _gets_cudnn_graph(call):
        has_other_fast_kernel = len(usable) > 1 or _has_triton(call)
        if has_other_fast_kernel:  # else a graph for each shape still beats `blocksparse`
            usable = usable[1:]
    return usable[0] if usable else None


def _is_beaten(call: Call, backward: bool) -> bool:
    """Returns whether `attnspec tune` timed our kernels as faster for such a call on this GPU."""
    return _has_triton(call) and winners.beats_sdpa(
        "backward" if backward else "forward", call.pattern, call.q, call.k, call.v, call.scoring
    )


def _usable_kernels(call: Call, backward: bool) -> list[SDPBackend]:
    """Returns those of flash and cuDNN that are enabled and take the call, with SDPA's own pick first."""
    cuda = torch.backends.cuda
    causal = _is_causal(call)
    grouped = call.q.shape[1] != call.k.shape[1]
    with torch.set_grad_enabled(backward):  # some head sizes have no backward
        q, k, v = (x.detach().requires_grad_() if backward else x for x in (call.q, call.k, call.v))
        problem = cuda.SDPAParams(q, k, v, None, 0.0, causal, grouped)
        flash = [SDPBackend.FLASH_ATTENTION] if cuda.can_use_flash_attention(problem) else []
        if not cuda.can_use_cudnn_attention(problem):
            return flash
        pick = SDPBackend(compat.sdpa_choice(q, k, v, is_causal=causal, enable_gqa=grouped))
    if pick == SDPBackend.CUDNN_ATTENTION:
        return [pick, *flash]
    return flash if _has_triton(call) else [*flash, SDPBackend.CUDNN_ATTENTION]


def _gets_cudnn_graph(call: Call) -> bool:
    """Returns whether the call has one of the first few shapes that cuDNN was picked for."""
    layouts = [(x.shape, x.stride()) for x in (call.q, call.k, call.v)]
    shape = call.q.device, call.q.dtype, _is_causal(call), *layouts
    if len(_cudnn_shapes) < _MOST_CUDNN_SHAPES:
        _cudnn_shapes.add(shape)
    return shape in _cudnn_shapes


def _has_plain_rows(x: Tensor) -> bool:
    """Returns whether the vectors on the last axis are dense, do not overlap, and on a GPU are aligned.

    SDPA's kernels go wrong otherwise, and do not check.
    """
    *strides, step = x.stride()
    strides = [stride for stride, size in zip(strides, x.shape, strict=False) if size > 1]
    if step != 1 or any(0 < stride < x.shape[3] for stride in strides):
        return False
    return x.is_cpu or not any(
        offset % 16 for offset in (x.data_ptr(), *(stride * x.itemsize for stride in strides))
    )


def _passes_host_check(call: Call, tensors: Sequence[Tensor]) -> bool:
    """Returns whether the tensors are finite, or need not be. While a graph is captured, no host can look."""
    return _has_triton(call) or (not tracing.is_capturing(call.q) and _are_finite(tensors))


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    """Returns whether each tensor's sum is finite, which needs no temporary. An overflow counts as not."""
    sums = (x.detach().sum(dtype=torch.float32 if x.dtype == torch.float16 else None) for x in tensors)
    return all(bool(total.isfinite()) for total in sums)
