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
from attnspec.analysis.oracle import with_queries
from attnspec.backends.interface import statistics_dtype
from attnspec.compiler.batch import Batch, Bools, read_batch
from attnspec.compiler.inputs import Use, is_per_token
from attnspec.compiler.layout import Layer, Options
from attnspec.testing.boundaries import sampled_rows
from attnspec.testing.case import Case, inputs_at, token_axes
from attnspec.testing.checks.ties import clear_near_ties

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
    input_dtype: torch.dtype  # of the floating inputs, whose arrays hold values that it can

    @staticmethod
    def of(
        layer: Layer, case: Case, arrays: dict[str, Any] | None = None, is_backend: bool = True
    ) -> CallArguments:
        dtype, rng = DTYPES[case.dtype], np.random.default_rng(case.seed)
        # Every other case has sharp rows, with scores that a softcap bends.
        magnitude = 1.0 if case.seed % 2 else min(layer.options.softcap or 3.0, 50.0)
        q = noise(rng, (case.batch, case.heads, case.query_count, case.head_dim), dtype, magnitude)
        k = noise(rng, (case.batch, case.kv_heads, case.length, case.head_dim), dtype)
        v = noise(rng, (case.batch, case.kv_heads, case.length, case.value_dim), dtype)
        sinks = noise(rng, (case.heads,), statistics_dtype(dtype), 2.0) if layer.options.sink_logits else None
        input_dtype = statistics_dtype(dtype) if case.seed % 3 else dtype

        def rounded(array: Any) -> Any:
            return torch.from_numpy(array).to(input_dtype).to(statistics_dtype(dtype)).numpy()

        arrays = case.arrays(layer) if arrays is None else arrays
        inputs = {name: rounded(x) if x.dtype.kind == "f" else x for name, x in arrays["inputs"].items()}
        call = CallArguments(layer, case, q, k, v, sinks, {**arrays, "inputs": inputs}, input_dtype)

        def draw(count: int) -> Tensor:
            return noise(rng, (count, case.head_dim), dtype, magnitude)

        if layer.tops:
            compared = with_queries(call.batch(), sampled_rows(layer, case))
            clear_near_ties(layer, compared, q, k, draw, is_backend)
        return call

    def batch(self) -> Batch:
        case = self.case
        sizes = {"queries": case.query_count, "heads": case.heads, "batch_size": case.batch}
        return read_batch(self.layer, case.length, **sizes, **self.arrays)

    @property
    def scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.layer.options.scale is None else self.layer.options.scale

    @property
    def is_apart(self) -> bool:
        return self.case.is_apart(self.layer)

    @property
    def first_query(self) -> int:
        """What a message adds to a query's slot in q."""
        return 0 if self.is_apart else self.case.first_query

    @property
    def real_queries(self) -> Bools | None:
        real = self.arrays["attention_mask"]
        if "query_mask" in self.arrays or self.is_apart or real is None:
            return self.arrays.get("query_mask")
        return real[:, real.shape[1] - self.q.shape[2] :]

    @property
    def floating(self) -> list[str]:
        """The inputs that get gradients."""
        return [
            name for name in self.layer.inputs_for(Use.SCORE) if self.arrays["inputs"][name].dtype.kind == "f"
        ]

    def is_per_token(self, name: str) -> bool:
        """Whether the input goes with the tokens, so that a cache takes only the new entries."""
        axes = self.layer.input_axes.get(name, ())
        return is_per_token(axes) and self.arrays["inputs"][name].dtype.kind != "f"

    def keywords(self, device: torch.device) -> dict[str, Any]:
        """Those that are in use."""
        arrays = {**self.arrays, "sink_logits": self.sink_logits}
        inputs = {
            name: torch.tensor(x, device=device, dtype=self.input_dtype if x.dtype.kind == "f" else None)
            for name, x in arrays.pop("inputs").items()
        }
        used = {name: torch.as_tensor(x, device=device) for name, x in arrays.items() if x is not None}
        return {**used, "inputs": inputs} if inputs else used

    def with_arrays(self, **arrays: Any) -> CallArguments:
        return replace(self, arrays=self.arrays | arrays)

    def only(self, **masks: Bools) -> CallArguments:
        """With these masks, and no others or ids."""
        plain = {"attention_mask": None, "document_ids": None, "inputs": self.arrays["inputs"]}
        return replace(self, arrays=plain | masks)

    def at(self, rows: Any, slots: Any, queries: Any) -> CallArguments:
        """The call on some batch rows, key slots and query slots. Each is a slice or an index array.

        It leaves out the queries' own mask and ids.
        """

        def tokens(array: Any) -> Any:
            return None if array is None else np.ascontiguousarray(array[rows][:, slots])

        own = (queries, self.q.shape[2]) if self.is_apart else ()
        inputs = inputs_at(self.layer, self.arrays["inputs"], self.k.shape[2], rows, slots, *own)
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
        if call.layer.options.alibi or call.layer.options.score is not None:
            return None
        return call if call.sink_logits is None else replace(call, sink_logits=call.sink_logits - 1e4)

    def place(self, call: CallArguments, tensor: Tensor, real: Bools | None, variant: int) -> Tensor:
        """On the device; for a backend with NaN in the padding; and strided in one of three ways."""
        tensor = tensor.to(self.device, copy=True)
        if real is not None and self.is_backend:
            tensor.masked_fill_(torch.as_tensor(~real[:, None, :, None], device=self.device), math.nan)
        if not call.case.strided:
            return tensor
        batch, heads, length, dim = tensor.shape
        room = tensor.new_full((batch, length + 2, heads, 2 * dim), math.nan).transpose(1, 2)[:, :, 1:-1]
        views = room[..., :dim], room[..., 1::2], tensor.mT.contiguous().mT
        return views[(variant + call.case.seed) % 3].copy_(tensor)

    def tensors(self, call: CallArguments) -> list[Tensor]:
        real = call.arrays["attention_mask"]
        sides = (call.q, call.real_queries), (call.k, real), (call.v, real)
        return [self.place(call, *side, variant) for variant, side in enumerate(sides)]

    def keywords(self, call: CallArguments) -> dict[str, Any]:
        """A floating input is strided if the case is, and for a backend has NaN at a row's padding."""
        keywords = call.keywords(self.device)
        if not (self.is_backend or call.case.has_own_queries):
            keywords.pop("query_mask", None)  # it only repeats the end of attention_mask
        for name in call.floating:
            x, axes = keywords["inputs"][name], call.layer.input_axes[name]
            for axis in token_axes(axes) if self.is_backend and axes[0] == {"b"} else ():
                by_query = call.is_apart and "i" in axes[axis] and x.shape[axis] == call.q.shape[2]
                real = call.real_queries if by_query else call.arrays["attention_mask"]
                if (
                    real is not None
                    and (len(x), x.shape[axis]) == real.shape
                    and not (by_query and "j" in axes[axis])
                ):
                    x.movedim(axis, 1)[torch.as_tensor(~real, device=self.device)] = math.nan
            if call.case.strided:
                keywords["inputs"][name] = torch.stack([x, x * math.nan], -1)[..., 0]
        return keywords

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
            return self.attend(call.layer, self.tensors(call), **self.keywords(call))[0].cpu()


def name_of(function: Callable[..., Any]) -> str:
    return (
        function.__name__ if inspect.isroutine(function) and function.__name__.isidentifier() else "function"
    )


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
