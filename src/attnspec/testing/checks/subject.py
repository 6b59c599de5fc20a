"""The tensors of a case, and the thing under test that is called with them."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec import module
from attnspec.backends.interface import statistics_dtype
from attnspec.compiler.layout import Layer, Options
from attnspec.testing.case import Case

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}


@dataclass(frozen=True, eq=False)
class CallArguments:
    """A layer's arguments, on the CPU."""

    layer: Layer
    case: Case
    q: Tensor
    k: Tensor
    v: Tensor
    sink_logits: Tensor | None
    arrays: dict[str, Any]  # as `Case.arrays`

    @staticmethod
    def of(layer: Layer, case: Case) -> CallArguments:
        dtype, rng = DTYPES[case.dtype], np.random.default_rng(case.seed)
        # Every other case has sharp rows, with scores that a softcap bends.
        magnitude = 1.0 if case.seed % 2 else min(layer.options.softcap or 3.0, 50.0)
        q = noise(rng, (case.batch, case.heads, case.query_count, case.head_dim), dtype, magnitude)
        k = noise(rng, (case.batch, case.kv_heads, case.length, case.head_dim), dtype)
        v = noise(rng, (case.batch, case.kv_heads, case.length, case.value_dim), dtype)
        sinks = noise(rng, (case.heads,), statistics_dtype(dtype), 2.0) if layer.options.sink_logits else None
        return CallArguments(layer, case, q, k, v, sinks, case.arrays(layer))

    @property
    def scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.layer.options.scale is None else self.layer.options.scale

    def keywords(self, device: torch.device) -> dict[str, Any]:
        """Those that are in use."""
        arrays = {**self.arrays, "sink_logits": self.sink_logits}
        inputs = {name: torch.as_tensor(array, device=device) for name, array in arrays.pop("inputs").items()}
        used = {name: torch.as_tensor(x, device=device) for name, x in arrays.items() if x is not None}
        return {**used, "inputs": inputs} if inputs else used

    def at(self, rows: Any, slots: Any, queries: Any) -> CallArguments:
        """The call on some batch rows, key slots and query slots. Each is a slice or an index array."""

        def tokens(array: Any) -> Any:
            return None if array is None else np.ascontiguousarray(array[rows][:, slots])

        def table(array: Any) -> Any:
            return array if array.ndim == 2 or len(array) == 1 else array[rows]

        tables = self.layer.table_inputs
        inputs = {name: (table if name in tables else tokens)(x) for name, x in self.arrays["inputs"].items()}
        arrays = {name: tokens(self.arrays[name]) for name in ("attention_mask", "document_ids")}
        q, k, v = self.q[rows][:, :, queries], self.k[rows][:, :, slots], self.v[rows][:, :, slots]
        return replace(self, q=q, k=k, v=v, arrays={**arrays, "inputs": inputs})


def noise(rng: np.random.Generator, shape: tuple[int, ...], dtype: torch.dtype, size: float = 1.0) -> Tensor:
    drawn = rng.standard_normal(shape, np.float64 if dtype == torch.float64 else np.float32)
    return torch.from_numpy(drawn).mul_(size).to(dtype)


@dataclass(frozen=True)
class Subject:
    """A backend, by name; or, with `function`, someone's own attention."""

    name: str
    device: torch.device
    function: Callable[..., Tensor] | None = None
    gradients: bool = True

    @staticmethod
    def of(subject: Subject | str | Callable[..., Tensor], device: torch.device | str | None) -> Subject:
        if isinstance(subject, Subject):
            return subject
        if device is None:
            device = "cuda" if subject == "triton" and not interpreting() else "cpu"
        if isinstance(subject, str):
            return Subject(subject, torch.device(device))
        return Subject(name_of(subject), torch.device(device), subject)

    @property
    def is_backend(self) -> bool:
        return self.function is None

    @property
    def is_interpreted(self) -> bool:
        return self.is_backend and self.name == "triton" and self.device.type == "cpu"

    def without_options(self, call: CallArguments) -> CallArguments | None:
        """A call whose weights are even when q is zero, if there is one."""
        if self.is_backend:
            return replace(call, layer=replace(call.layer, options=Options()), sink_logits=None)
        if call.layer.options.alibi:
            return None
        return call if call.sink_logits is None else replace(call, sink_logits=call.sink_logits - 1e4)

    def place(self, call: CallArguments, tensor: Tensor, variant: int) -> Tensor:
        """On the device; for a backend with NaN in the padding; and strided in one of three ways."""
        tensor, real = tensor.to(self.device, copy=True), call.arrays["attention_mask"]
        if real is not None and self.is_backend:
            padded = torch.as_tensor(
                ~real[:, None, real.shape[1] - tensor.shape[2] :, None], device=self.device
            )
            tensor.masked_fill_(padded, math.nan)
        if not call.case.strided:
            return tensor
        batch, heads, length, dim = tensor.shape
        room = tensor.new_full((batch, length + 2, heads, 2 * dim), math.nan).transpose(1, 2)[:, :, 1:-1]
        views = room[..., :dim], room[..., 1::2], tensor.mT.contiguous().mT
        return views[(variant + call.case.seed) % 3].copy_(tensor)

    def tensors(self, call: CallArguments) -> list[Tensor]:
        return [self.place(call, tensor, variant) for variant, tensor in enumerate((call.q, call.k, call.v))]

    def attend(self, layer: Layer, tensors: list[Tensor], **keywords: Any) -> tuple[Tensor, Tensor | None]:
        """The output, and a backend's log-sum-exp."""
        if self.function is not None:
            if not isinstance(out := self.function(*tensors, **keywords), Tensor):
                raise TypeError(f"{self.name} returned a {type(out).__name__}; expected the output tensor")
            return out, None
        q, k, v = tensors
        out, lse = module.attention(q, k, v, layer, backend=self.name, return_lse=True, **keywords)
        return out, lse

    def run(self, call: CallArguments) -> Tensor:
        """The output with no dropout, on the CPU."""
        with torch.no_grad():
            return self.attend(call.layer, self.tensors(call), **call.keywords(self.device))[0].cpu()


def name_of(function: Callable[..., Any]) -> str:
    return (
        function.__name__ if inspect.isroutine(function) and function.__name__.isidentifier() else "function"
    )


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
