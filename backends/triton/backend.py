"""The `triton` backend's entry points, which implement `Backend` and `Decoder` of `interface.py`.

Importing this module imports Triton, which is slow and may be missing. So only `registry.load` does.
"""

from __future__ import annotations

from subprocess import CalledProcessError

import torch
import triton

from attnspec.backends.triton.decoding import append, decode
from attnspec.backends.triton.kernels import walk
from attnspec.backends.triton.launch import (
    add_weights,
    backward,
    forward,
    pack,
    recompute_nonfinite,
    recompute_nonfinite_gradients,
)
from attnspec.backends.triton.top import top_blocks
from attnspec.backends.triton.tuning import INTERPRETER, describe

__all__ = [
    "MOST_DECODED",
    "add_weights",
    "append",
    "backward",
    "decode",
    "forward",
    "pack",
    "recompute_nonfinite",
    "recompute_nonfinite_gradients",
    "refusal",
    "top_blocks",
]

MOST_DECODED = 64  # tokens a row in a decoding step; a longer call is planned


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the backend cannot run on that device and dtype, or None if it can."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it takes float16, bfloat16 and float32, not {dtype}: use backend='blocksparse'"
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
    try:
        # Reading this property builds the link.
        triton.runtime.driver.active  # noqa: B018
    except (RuntimeError, OSError, CalledProcessError) as error:
        return (
            "Triton needs a C compiler (gcc or clang on PATH, or the one that CC names) and Python's headers "
            f"at run time, and it could not start: {error}"
        )
    return None
