"""From tensors to a backend and a workload: which backend runs a call, and the cache of plans."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import backends
from attnspec.backends import arguments
from attnspec.backends.interface import Backend
from attnspec.compiler.batch import read_batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.planner.workload import Workload, WorkloadCache
from attnspec.compiler.simplify.forms import identity
from attnspec.dsl import as_layer

workloads = WorkloadCache(limit=2**30)

BACKENDS = ("auto", *backends.MODULES)

_FASTEST = {"cpu": "cpu", "cuda": "triton"}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Pattern(NamedTuple):
    """A layer, with what each call would otherwise work out again."""

    layer: Layer
    identity: str  # a string hashes once; a tree would on every lookup
    input_names: tuple[str, ...]


@lru_cache(maxsize=4096)
def pattern_of(text: str, number: int) -> Pattern:
    layer = replace(as_layer(text), number=number)
    names = layer.input_names
    return Pattern(layer, repr((identity(layer), names)), names)


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(BACKENDS)}")


def choose_backend(name: str, q: Tensor) -> Backend:
    """The named backend, which must take q; or for "auto" the fastest that does."""
    if name == "auto":
        return backends.load(fastest(q.device, q.dtype))
    check_backend(name)
    backend = backends.load(name)
    if refusal := backend.refusal(q.device, q.dtype):
        raise ValueError(f"backend {name!r} cannot run this call: {refusal}")
    return backend


@cache
def fastest(device: torch.device, dtype: torch.dtype) -> str:
    """The backend that "auto" takes."""
    if device.type in _FASTEST and dtype != torch.float64:
        name = _FASTEST[device.type]
        if (refusal := backends.load(name).refusal(device, dtype)) is None:
            return name
        _say_once(f"attnspec is using the slower 'blocksparse' backend: {refusal}")
    return "blocksparse"


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"got q, k and v of {[type(x).__name__ for x in (q, k, v)]}; expected tensors")
    for x in (q, k, v):
        if x.layout != torch.strided or x.is_nested:
            raise ValueError("got a sparse or nested tensor; expected dense q, k and v (see document_ids)")
    arguments.check_shapes(q.shape, k.shape, v.shape)
    dtype, device = q.dtype, q.device
    if dtype != k.dtype or dtype != v.dtype or dtype not in _DTYPES:
        raise ValueError(
            f"got q, k and v of {dtype}, {k.dtype} and {v.dtype}; expected the same dtype, "
            "one of float16, bfloat16, float32 and float64"
        )
    if device != k.device or device != v.device:
        raise ValueError(f"got q, k and v on {device}, {k.device} and {v.device}; expected the same device")


def to_numpy(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _digest(array: Any) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def workload_for(
    pattern: Pattern,
    q: Tensor,
    k: Tensor,
    attention_mask: Tensor | None,
    document_ids: Tensor | None,
    inputs: Sequence[Tensor],
    shared: bool = True,
) -> Workload:
    """Per-batch arrays are keyed by their content, so a plan is never stale."""
    (batch_size, heads, queries, _), length = q.shape, k.shape[2]
    key: Hashable = (pattern.identity, length, queries, heads)
    arrays: list[Any] = [None, None]
    if attention_mask is not None or document_ids is not None or inputs:
        arrays = [to_numpy(tensor) for tensor in (attention_mask, document_ids, *inputs)]
        key = (key, batch_size, *(x if x is None else (x.shape, x.dtype, _digest(x)) for x in arrays))

    def make() -> Workload:
        named: Mapping[str, Any] = dict(zip(pattern.input_names, arrays[2:], strict=True))
        batch = read_batch(
            pattern.layer,
            length,
            queries=queries,
            heads=heads,
            batch_size=batch_size,
            attention_mask=arrays[0],
            document_ids=arrays[1],
            inputs=named,
        )
        return Workload(pattern.layer, batch)

    return workloads.get(key, make) if shared else make()
