"""The `triton` backend. Triton may be missing, and is slow to import, so the kernels load on first use."""

from __future__ import annotations

from collections.abc import Sequence
from subprocess import CalledProcessError

import torch
from torch import Tensor

from attnspec.backends.cache import BoundStep, CacheTables, NewTokens
from attnspec.backends.interface import Candidates, Gradients, Scoring
from attnspec.backends.triton.tuning import INTERPRETER, describe
from attnspec.compiler.planner.build import Workload


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it takes float16, bfloat16 and float32, not {dtype}: use backend='blocksparse'"
    try:
        from attnspec.backends.triton import walk
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        return (
            "Triton is not installed. It comes with torch's CUDA builds for Linux; "
            "beside another build, run `pip install triton`"
        )
    if device.type != "cuda" and describe(device) != INTERPRETER:  # see `tuning.stand_in`
        return None
    if device.type == "cpu":
        if not (walk.INTERPRETED and walk.LIBRARY_INTERPRETED):
            return "on CPU tensors it needs Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"
        if dtype == torch.bfloat16:
            return "Triton's interpreter computes bfloat16 wrongly: use float16 or float32, or a GPU"
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"it runs on NVIDIA GPUs, which {device} is not: use backend='blocksparse'"
    if walk.INTERPRETED or walk.LIBRARY_INTERPRETED:
        return "Triton's interpreter is for CPU tensors: unset TRITON_INTERPRET to run on a GPU"
    if (capability := describe(device).capability) < 80:
        return (
            f"it needs compute capability 8.0, and {device} has {capability / 10}: use backend='blocksparse'"
        )
    return _failure_to_start()


def _failure_to_start() -> str | None:
    """Has Triton build its link to the driver now, since the first launch would crash where it cannot."""
    import triton

    try:
        triton.runtime.driver.active  # noqa: B018
    except (RuntimeError, OSError, CalledProcessError) as error:
        return (
            "Triton needs a C compiler (gcc or clang on PATH, or the one that CC names) and Python's headers "
            f"at run time, and it could not start: {error}"
        )
    return None


def forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    from attnspec.backends.triton import launch

    return launch.forward(work, q, k, v, scoring, out_dtype)


def backward(
    work: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grad_dtype: torch.dtype,
) -> Gradients:
    from attnspec.backends.triton import launch

    return launch.backward(work, q, k, v, scoring, out, lse, grad_out, grad_lse, grad_dtype)


def mend_forward(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, lse: Tensor
) -> None:
    """Overwrite another kernel's results if they are not all finite, or if its log-sum-exp `is_coarse`.

    The GPU decides, so nothing waits. The results' first three axes may lie in memory in any order.
    It is for a workload in which every query sees a key, every key is seen, and there are no links.
    """
    from attnspec.backends.triton import launch

    launch.mend_forward(work, q, k, v, scoring, out, lse)


def mend_backward(
    work: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grads: Sequence[Tensor],
) -> None:
    """Likewise the gradients of q, k and v."""
    from attnspec.backends.triton import launch

    launch.mend_backward(work, q, k, v, scoring, out, lse, grad_out, grads)


MOST_DECODED = 64


def append(
    cache: CacheTables,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    ids: Tensor | None,
    inputs: Sequence[Tensor | None],
) -> NewTokens:
    from attnspec.backends.triton import decoding

    return decoding.append(cache, k, v, real, ids, inputs)


def decode(
    cache: CacheTables, step: BoundStep, q: Tensor, new: NewTokens, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | bool]:
    from attnspec.backends.triton import decoding

    return decoding.decode(cache, step, q, new, scoring, out_dtype)


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    from attnspec.backends.triton import top

    return top.top_blocks(q, candidates, count)
