"""Which backend runs a call: the one that the user named, or for "auto" the fastest that takes its tensors.

`backends/registry.py` lists and loads them. Under "auto", sdpa.py may still give the call to torch's kernels.
"""

from __future__ import annotations

import warnings
from functools import cache

import torch
from torch import Tensor

from attnspec.backends import registry
from attnspec.backends.interface import Backend

BACKENDS = ("auto", *registry.NAMES)

FASTEST = {"cpu": "cpu", "cuda": "triton"}  # by the type of device


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(BACKENDS)}")


def choose_backend(name: str, q: Tensor, v: Tensor) -> Backend:
    """Returns the named backend, which must take the tensors; or for "auto" the fastest that does."""
    dim = max(q.shape[3], v.shape[3])
    if name == "auto":
        return registry.load(fastest(q.device, q.dtype, dim))
    check_backend(name)
    reason = refusal(name, q.device, q.dtype, dim)
    if reason:
        raise ValueError(f"backend {name!r} cannot run this call: {reason}")
    return registry.load(name)


def refusal(name: str, device: torch.device, dtype: torch.dtype, dim: int = 1) -> str | None:
    """Returns why the backend cannot run such tensors, or None. `dim` is the larger head size."""
    if dim > registry.MAX_HEAD_DIMS.get(name, dim):
        return f"it takes head sizes up to {registry.MAX_HEAD_DIMS[name]}, not {dim}; 'blocksparse' takes any"
    return registry.load(name).refusal(device, dtype)


@cache
def fastest(device: torch.device, dtype: torch.dtype, dim: int = 1) -> str:
    """Returns the name of the backend that "auto" takes. It warns once if a faster one had to be left out."""
    if device.type in FASTEST and dtype != torch.float64:
        name = FASTEST[device.type]
        reason = refusal(name, device, dtype, dim)
        if reason is None:
            return name
        _say_once(f"attnspec is using the slower 'blocksparse' backend: {reason}")
    return "blocksparse"


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
