"""Which backend runs a call."""

from __future__ import annotations

import warnings
from functools import cache

import torch
from torch import Tensor

from attnspec.backends import registry
from attnspec.backends.interface import Backend

BACKENDS = ("auto", *registry.NAMES)

_FASTEST = {"cpu": "cpu", "cuda": "triton"}


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(BACKENDS)}")


def choose_backend(name: str, q: Tensor) -> Backend:
    """The named backend, which must take q; or for "auto" the fastest that does."""
    if name == "auto":
        return registry.load(fastest(q.device, q.dtype))
    check_backend(name)
    backend = registry.load(name)
    if refusal := backend.refusal(q.device, q.dtype):
        raise ValueError(f"backend {name!r} cannot run this call: {refusal}")
    return backend


@cache
def fastest(device: torch.device, dtype: torch.dtype) -> str:
    """The backend that "auto" takes."""
    if device.type in _FASTEST and dtype != torch.float64:
        name = _FASTEST[device.type]
        if (refusal := registry.load(name).refusal(device, dtype)) is None:
            return name
        _say_once(f"attnspec is using the slower 'blocksparse' backend: {refusal}")
    return "blocksparse"


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
