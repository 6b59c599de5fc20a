"""`attnspec run`: one large call's error against the reference, and its time beside dense attention.

`choose_backend` and `case_of` turn the command's options into a subject and a case, and `measure` makes the
call. The reference takes only a sample of a long call's queries. `attnspec tune` uses `case_of` too.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from attnspec.backends import registry, rules
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.layout import Layer
from attnspec.module import compile
from attnspec.testing.case import Case
from attnspec.testing.comparison import ILL_CONDITIONED, Expected, worst_entry
from attnspec.testing.subject import DTYPES, CallArguments, Subject, interpreting

_MAX_DENSE_FLOPS = {"cpu": 2e12, "cuda": 2e15}  # some seconds
_MOST_REPEATS = 5
_SECONDS_OF_REPEATS = 1.0


@dataclass(frozen=True)
class Measurement:
    """The error and the times of one layer's forward pass."""

    error: float  # at the entry of the output that comes closest to its tolerance
    allowed: float  # at that entry
    rows: int  # how many queries were compared
    first_seconds: float  # with planning, and any compiling
    seconds: float  # the least of a few later calls
    dense_seconds: float | None  # of torch's SDPA; None if that would take too long

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def as_dict(self) -> dict[str, Any]:
        """Returns plain data for JSON, which has no NaN or infinity."""
        return asdict(self) | {"error": self.error if math.isfinite(self.error) else None, "ok": self.ok}


def choose_backend(backend: str | None, dtype: str | None, head_dim: int = 1) -> tuple[Subject, str]:
    """Returns the backend on its device, and the dtype's name. For None, each is the fastest here.

    Raises ValueError if the backend cannot run here.
    """
    registry.check_backend(backend or "auto")
    on_gpu = torch.cuda.is_available() and backend != "cpu" and not interpreting()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = dtype or ("bfloat16" if on_gpu else "float32")
    if backend == "auto":
        return Subject(backend, device), dtype
    name = backend or registry.fastest(device, DTYPES[dtype], head_dim)
    if refusal := registry.refusal(name, device, DTYPES[dtype], head_dim):
        raise ValueError(f"the {name} backend cannot run here: {refusal}")
    return Subject(name, device), dtype


def case_of(
    length: int, heads: int, kv_heads: int, head_dim: int, dtype: str, queries: int | None = None
) -> Case:
    """Returns a case of one row. Sizes that no backend takes raise ValueError, before any tensor is made."""
    longest = max(length, queries or 0)
    if longest > MAX_TOKENS:
        raise ValueError(f"got {longest:,} tokens; the limit is {MAX_TOKENS:,}")
    kv_shape = (1, kv_heads, length, head_dim)
    rules.check_shapes((1, heads, length, head_dim), kv_shape, kv_shape)
    return Case(length, queries, 1, heads, kv_heads, head_dim, head_dim, dtype, seed=1)


def measure(subject: Subject, layer: Layer, case: Case, arrays: dict[str, Any]) -> Measurement:
    """Runs the layer on random q, k and v, with `arrays` as its `inputs` and `document_ids`, in numpy.

    Raises ValueError if the layer's score would let any output pass.
    """
    call = CallArguments.of(layer, case, {"attention_mask": None, **arrays})
    module = compile(layer, backend=subject.name)[0]
    q, k, v = (tensor.to(subject.device) for tensor in (call.q, call.k, call.v))
    keywords = call.keywords(subject.device)

    def sparse() -> Tensor:
        return module(q, k, v, **keywords)

    def dense() -> Tensor:
        if layer.causal and case.first_query:
            return scaled_dot_product_attention(
                q, k, v, causal_lower_right(q.shape[2], k.shape[2]), enable_gqa=True
            )
        return scaled_dot_product_attention(q, k, v, is_causal=layer.causal, enable_gqa=True)

    out, first_seconds = _timed(sparse)
    mean_keys = case.length - case.query_count / 2 if layer.causal else case.length
    dense_flops = 4 * case.heads * case.head_dim * case.query_count * mean_keys
    dense_seconds = _least_seconds(dense) if dense_flops <= _MAX_DENSE_FLOPS[subject.device.type] else None
    seconds = _least_seconds(sparse)
    expected = Expected(call, gradients=False)
    got = out[:, :, expected.rows].cpu().double()
    _, error, allowed = worst_entry(got, expected.results["out"], expected.tolerances["out"])
    if error <= allowed and not expected.is_well_conditioned:
        raise ValueError(f"layer {layer.number} cannot be compared with the reference: {ILL_CONDITIONED}")
    return Measurement(error, allowed, len(expected.rows), first_seconds, seconds, dense_seconds)


def _timed(run: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """Returns the function's result, and the seconds until its device had finished."""
    start = time.perf_counter()
    result = run()
    if result.is_cuda:
        torch.cuda.synchronize(result.device)
    return result, time.perf_counter() - start


def _least_seconds(run: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _SECONDS_OF_REPEATS:
        times.append(_timed(run)[1])
    return min(times)
