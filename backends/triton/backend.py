"""The `triton` backend's entry points, which implement `Backend` (`interface.py`) and `Decoder` (`cache.py`).

Triton may be missing, and is slow to import. So each function here imports the module that does the work on
its first call, and only hands its arguments on.
"""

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
    """Returns why the backend cannot run on that device and dtype, or None if it can."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it takes float16, bfloat16 and float32, not {dtype}: use backend='blocksparse'"
    try:
        from attnspec.backends.triton.kernels import walk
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
    capability = describe(device).capability
    if capability < 80:
        return (
            f"it needs compute capability 8.0, and {device} has {capability / 10}: use backend='blocksparse'"
        )
    return _failure_to_start()


def _failure_to_start() -> str | None:
    """Returns why Triton cannot build its link to the driver, or None. The first launch would crash there."""
    import triton

    try:
        # Reading this property builds the link.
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
    """Returns the output and the log-sum-exp, as `Backend.forward` does."""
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
    """Returns the gradients, as `Backend.backward` does."""
    from attnspec.backends.triton import launch

    return launch.backward(work, q, k, v, scoring, out, lse, grad_out, grad_lse, grad_dtype)


def recompute_nonfinite(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, lse: Tensor
) -> None:
    """Overwrites the results of SDPA's kernel with ours, if they are not all finite or `is_coarse(lse)`.

    SDPA lets an inf or NaN reach queries that do not see it, and keeps a log-sum-exp in one float. The GPU
    decides whether to recompute, so nothing waits. The results' first three axes may lie in memory in any
    order. It is for a workload in which every query sees a key, every key is seen, and there are no links.
    """
    from attnspec.backends.triton import launch

    launch.recompute_nonfinite(work, q, k, v, scoring, out, lse)


def recompute_nonfinite_gradients(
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
    """Overwrites SDPA's gradients of q, k and v with ours, if they are not finite or `is_coarse(lse)`."""
    from attnspec.backends.triton import launch

    launch.recompute_nonfinite_gradients(work, q, k, v, scoring, out, lse, grad_out, grads)


MOST_DECODED = 64  # tokens a row in a decoding step; a longer call is planned


def append(
    cache: CacheTables,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    ids: Tensor | None,
    inputs: Sequence[Tensor | None],
) -> NewTokens:
    """Writes a step's tokens to the cache and numbers them, as `Decoder.append` does."""
    from attnspec.backends.triton import decoding

    return decoding.append(cache, k, v, real, ids, inputs)


def decode(
    cache: CacheTables, step: BoundStep, q: Tensor, new: NewTokens, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | bool]:
    """Attends from a step's queries to the cache, as `Decoder.decode` does."""
    from attnspec.backends.triton import decoding

    return decoding.decode(cache, step, q, new, scoring, out_dtype)


def top_blocks(q: Tensor, candidates: Candidates, count: int) -> Tensor:
    """Returns each query's `count` best blocks of keys, for the pattern `top`."""
    from attnspec.backends.triton import top

    return top.top_blocks(q, candidates, count)
