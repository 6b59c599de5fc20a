"""Which backend runs a call: the one that the user named, or for "auto" the fastest that takes its tensors.

Each backend is imported on first use, so that a program which needs no Triton never loads it. Under "auto",
`runtime/sdpa.py` may still give the call to torch's own kernels.
"""

from __future__ import annotations

import warnings
from functools import cache
from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from attnspec.backends.interface import Backend
from attnspec.backends.rules import MAX_HEAD_DIM

NAMES = ("triton", "cpu", "blocksparse", "reference")
BACKENDS = ("auto", *NAMES)
FASTEST = {"cpu": "cpu", "cuda": "triton"}  # by the type of device
MAX_HEAD_DIMS = {"triton": MAX_HEAD_DIM, "cpu": MAX_HEAD_DIM}  # the others take any


@cache
def load(name: str) -> Backend:
    """Returns the `backend` module of that folder, which has the functions of `interface.Backend`."""
    return cast(Backend, import_module(f"attnspec.backends.{name}.backend"))


def refusal(name: str, device: torch.device, dtype: torch.dtype, dim: int = 1) -> str | None:
    """Returns why the backend cannot run such tensors, or None. `dim` is the larger head size."""
    if dim > MAX_HEAD_DIMS.get(name, dim):
        return f"it takes head sizes up to {MAX_HEAD_DIMS[name]}, not {dim}; 'blocksparse' takes any"
    try:
        backend = load(name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        return (
            "Triton is not installed. It comes with torch's CUDA builds for Linux; "
            "beside another build, run `pip install triton`"
        )
    return backend.refusal(device, dtype)


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(BACKENDS)}")


def choose_backend(name: str, q: Tensor, v: Tensor) -> Backend:
    """Returns the named backend, which must take the tensors; or for "auto" the fastest that does."""
    dim = max(q.shape[3], v.shape[3])
    if name == "auto":
        return load(fastest(q.device, q.dtype, dim))
    check_backend(name)
    reason = refusal(name, q.device, q.dtype, dim)
    if reason:
        raise ValueError(f"backend {name!r} cannot run this call: {reason}")
    return load(name)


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
