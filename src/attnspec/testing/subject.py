"""The tensors of a case, and the **subject** that is called with them: a backend, or a user's own function.

`SampleCall` holds a call's tensors on the CPU, where the reference reads them too. `Subject` moves them to
its device and makes them awkward, with NaN in the padding and odd strides. `case.py` defines a
**slot**, and what it means for queries to be **apart** from the keys.

A pattern with `top` picks the blocks of keys whose means have the largest products with a query. If two
products are nearly equal, rounding decides, and no one answer is right. `clear_near_ties` prevents that.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnspec import module
from attnspec.analysis.oracle import with_queries
from attnspec.backends.interface import statistics_dtype
from attnspec.backends.rounding import rounded
from attnspec.compiler.batch import Batch, Bools, Ints, read_batch
from attnspec.compiler.inputs import Use, is_per_token
from attnspec.compiler.layout import Layer, Options
from attnspec.compiler.simplify.liveness import heads_by_sizes
from attnspec.testing.case import Case, Index, Inputs, inputs_at, sampled_rows, token_axes

Floats = NDArray[np.float64]

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}

_REDRAWS = 12  # of a query that has a near tie
_SUMMED_ULPS = 8  # the error of a block's mean and its product, in any order, in last places of the terms


@dataclass(frozen=True, eq=False)
class SampleCall:
    """The arguments of one call of a layer, on the CPU. q, k and v are (batch, heads, length, size)."""

    layer: Layer
    case: Case
    q: Tensor
    k: Tensor
    v: Tensor
    sink_logits: Tensor | None
    arrays: dict[str, Any]  # as `Case.arrays` returns them; a mask or ids may also be left out
    input_dtype: torch.dtype  # in which floating inputs are passed; their arrays are rounded to it already

    @staticmethod
    def of(
        layer: Layer, case: Case, arrays: dict[str, Any] | None = None, is_backend: bool = True
    ) -> SampleCall:
        """Returns random tensors for the case, from its seed. `arrays` replaces the case's own."""
        dtype = DTYPES[case.dtype]
        wide_dtype = statistics_dtype(dtype)
        rng = np.random.default_rng(case.seed)
        # Every other case has sharp rows, with scores that a softcap bends.
        magnitude = 1.0 if case.seed % 2 else min(layer.options.softcap or 3.0, 50.0)
        q = noise(rng, (case.batch, case.heads, case.query_count, case.head_dim), dtype, magnitude)
        k = noise(rng, (case.batch, case.kv_heads, case.length, case.head_dim), dtype)
        v = noise(rng, (case.batch, case.kv_heads, case.length, case.value_dim), dtype)
        sinks = noise(rng, (case.heads,), wide_dtype, 2.0) if layer.options.sink_logits else None

        arrays = case.arrays(layer) if arrays is None else arrays
        input_dtype = wide_dtype if case.seed % 3 else dtype
        inputs = dict(arrays["inputs"])
        for name, array in inputs.items():
            if array.dtype.kind == "f":  # numpy has no bfloat16, so the rounded values are widened again
                inputs[name] = torch.from_numpy(array).to(input_dtype).to(wide_dtype).numpy()
        call = SampleCall(layer, case, q, k, v, sinks, {**arrays, "inputs": inputs}, input_dtype)

        def new_queries(count: int) -> Tensor:
            return noise(rng, (count, case.head_dim), dtype, magnitude)

        if layer.tops:
            compared = with_queries(call.batch(), sampled_rows(layer, case))
            clear_near_ties(layer, compared, q, call.rounded.k, new_queries, is_backend)
        return call

    def batch(self) -> Batch:
        """Returns the call's real tokens with their positions, as the compiler numbers them."""
        case = self.case
        return read_batch(
            self.layer,
            case.length,
            queries=case.query_count,
            heads=case.heads,
            batch_size=case.batch,
            **self.arrays,
        )

    @cached_property
    def rounded(self) -> SampleCall:
        """The call with k and v as its layer attends to them, by the reference's own rounding."""
        k, v = (
            torch.from_numpy(rounded(x.double().numpy(), bits, x.dtype == torch.float16)).to(x.dtype)
            if bits
            else x
            for x, bits in zip((self.k, self.v), self.layer.options.bits, strict=True)
        )
        return replace(self, k=k, v=v)

    @property
    def scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.layer.options.scale is None else self.layer.options.scale

    @property
    def is_apart(self) -> bool:
        return self.case.is_apart(self.layer)

    @property
    def first_query(self) -> int:
        """The number by which a message names the first query: its slot among the keys, or 0 if apart."""
        return 0 if self.is_apart else self.case.first_query

    @property
    def real_keys(self) -> Bools | None:
        """Which keys are not padding, as (batch, keys); None if there is no padding."""
        return self.arrays.get("attention_mask")

    @property
    def real_queries(self) -> Bools | None:
        """Which queries are not padding, as (batch, queries); None if there is no padding."""
        real = self.real_keys
        if "query_mask" in self.arrays or self.is_apart or real is None:
            return self.arrays.get("query_mask")
        return real[:, real.shape[1] - self.q.shape[2] :]

    @property
    def inputs(self) -> Inputs:
        return self.arrays["inputs"]

    @property
    def floating_inputs(self) -> list[str]:
        """The names of the inputs that get gradients."""
        return [name for name in self.layer.inputs_for(Use.SCORE) if self.inputs[name].dtype.kind == "f"]

    def is_per_token(self, name: str) -> bool:
        """Returns whether the input goes with the tokens, so that a cache takes only the new entries."""
        return is_per_token(self.layer.input_axes.get(name, ())) and self.inputs[name].dtype.kind != "f"

    def keywords(self, device: torch.device) -> dict[str, Any]:
        """Returns the call's keywords as tensors on the device, without those that it does not use."""
        arrays = {**self.arrays, "sink_logits": self.sink_logits}
        inputs = {
            name: torch.tensor(x, device=device, dtype=self.input_dtype if x.dtype.kind == "f" else None)
            for name, x in arrays.pop("inputs").items()
        }
        used = {name: torch.as_tensor(x, device=device) for name, x in arrays.items() if x is not None}
        return {**used, "inputs": inputs} if inputs else used

    def with_inputs(self, inputs: Inputs) -> SampleCall:
        return replace(self, arrays=self.arrays | {"inputs": inputs})

    def without_options(self) -> SampleCall:
        """Returns the call with no `with` clause on its layer, so that each score is the scaled q·k."""
        return replace(self.rounded, layer=replace(self.layer, options=Options()), sink_logits=None)

    def with_masks_only(self, **masks: Bools) -> SampleCall:
        """Returns the call with these masks, if any, in place of all its masks and ids."""
        return replace(self, arrays={"inputs": self.inputs, **masks})

    def at(self, rows: Index, slots: Index, queries: Index) -> SampleCall:
        """Returns the call on some batch rows, key slots and query slots.

        It leaves out the queries' own mask and ids. Its `case`, and the slots in any `parents`, still
        describe the whole call.
        """
        arrays: dict[str, Any] = {
            name: np.ascontiguousarray(self.arrays[name][rows][:, slots])
            for name in ("attention_mask", "document_ids", "parents")
            if self.arrays.get(name) is not None
        }
        apart = queries if self.is_apart else None
        arrays["inputs"] = inputs_at(
            self.layer, self.inputs, self.k.shape[2], rows, slots, apart, self.q.shape[2]
        )
        k, v = (tensor[rows][:, :, slots] for tensor in (self.k, self.v))
        return replace(self, q=self.q[rows][:, :, queries], k=k, v=v, arrays=arrays)


def noise(rng: np.random.Generator, shape: tuple[int, ...], dtype: torch.dtype, size: float = 1.0) -> Tensor:
    """Returns normal noise whose standard deviation is `size`, on the CPU."""
    drawn = rng.standard_normal(shape, np.float64 if dtype == torch.float64 else np.float32)
    return torch.from_numpy(drawn).mul_(size).to(dtype)


@dataclass(frozen=True)
class Subject:
    """What is under test: the backend of that name or, with `function`, a user's own attention."""

    name: str
    device: torch.device
    function: Callable[..., Tensor] | None = None

    @staticmethod
    def of(subject: Subject | str | Callable[..., Tensor], device: torch.device | str | None) -> Subject:
        """Returns the subject for a backend's name or a function. Only compiled Triton defaults to a GPU."""
        if isinstance(subject, Subject):
            return subject
        if device is None:
            device = "cuda" if subject == "triton" and not interpreting() else "cpu"
        if isinstance(subject, str):
            return Subject(subject, torch.device(device))
        has_name = inspect.isroutine(subject) and subject.__name__.isidentifier()
        return Subject(subject.__name__ if has_name else "function", torch.device(device), subject)

    @property
    def is_backend(self) -> bool:
        return self.function is None

    @property
    def is_interpreted(self) -> bool:
        """Whether it is the triton backend in Triton's interpreter, which is slow."""
        return self.is_backend and self.name == "triton" and self.device.type == "cpu"

    def place(self, call: SampleCall, tensor: Tensor, real: Bools | None, variant: int) -> Tensor:
        """Returns a copy of q, k, v or a gradient on the device.

        For a backend it has NaN where `real` is false. If the case is strided, `variant` and the seed pick
        one of three layouts: a slice of a wider tensor, every other entry of one, or transposed.
        """
        tensor = tensor.to(self.device, copy=True)
        if real is not None and self.is_backend:
            tensor.masked_fill_(torch.as_tensor(~real[:, None, :, None], device=self.device), math.nan)
        if not call.case.strided:
            return tensor
        batch, heads, length, dim = tensor.shape
        wider = tensor.new_full((batch, length + 2, heads, 2 * dim), math.nan).transpose(1, 2)[:, :, 1:-1]
        views = wider[..., :dim], wider[..., 1::2], tensor.mT.contiguous().mT
        return views[(variant + call.case.seed) % 3].copy_(tensor)

    def tensors(self, call: SampleCall) -> list[Tensor]:
        """Returns q, k and v, each as `place` makes it."""
        return [
            self.place(call, call.q, call.real_queries, 0),
            self.place(call, call.k, call.real_keys, 1),
            self.place(call, call.v, call.real_keys, 2),
        ]

    def keywords(self, call: SampleCall) -> dict[str, Any]:
        """Returns the call's keywords on the device. Floating inputs get NaN and strides, as in `place`."""
        keywords = call.keywords(self.device)
        if not (self.is_backend or call.case.has_own_queries):
            keywords.pop("query_mask", None)  # it only repeats the end of attention_mask
        for name in call.floating_inputs:
            tensor = keywords["inputs"][name]
            if self.is_backend:
                _fill_padding_with_nan(call, name, tensor)
            if call.case.strided:
                keywords["inputs"][name] = torch.stack([tensor, tensor * math.nan], -1)[..., 0]
        return keywords

    def attend(self, layer: Layer, tensors: list[Tensor], **keywords: Any) -> tuple[Tensor, Tensor | None]:
        """Calls the subject on q, k and v. Returns the output, and a backend's log-sum-exp."""
        q, k, v = tensors
        if self.function is None:
            out, lse = module.attention(q, k, v, layer, backend=self.name, return_lse=True, **keywords)
            return out, lse
        out = self.function(q, k, v, **keywords)
        if not isinstance(out, Tensor):
            raise TypeError(f"{self.name} returned a {type(out).__name__}; expected the output tensor")
        return out, None

    def run(self, call: SampleCall) -> Tensor:
        """Returns the subject's output for the call, with no dropout, on the CPU."""
        with torch.no_grad():
            return self.attend(call.layer, self.tensors(call), **self.keywords(call))[0].cpu()


def interpreting() -> bool:
    """Returns whether Triton runs in its interpreter in this process."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _fill_padding_with_nan(call: SampleCall, name: str, tensor: Tensor) -> None:
    """Writes NaN to the entries of a floating input that belong to one row's padding alone."""
    axes = call.layer.input_axes[name]
    if axes[0] != {"b"}:
        return
    for axis in token_axes(axes):
        is_by_query = call.is_apart and "i" in axes[axis] and tensor.shape[axis] == call.q.shape[2]
        if is_by_query and "j" in axes[axis]:  # a real key may read a padded query's entry
            continue
        real = call.real_queries if is_by_query else call.real_keys
        if real is not None and (len(tensor), tensor.shape[axis]) == real.shape:
            tensor.movedim(axis, 1)[torch.as_tensor(~real, device=tensor.device)] = math.nan


class _TopChoice(NamedTuple):
    """What one `top` chooses from, on one head of one document."""

    chosen: int  # how many blocks a query takes
    means: Floats  # (blocks, head_dim)
    mean_sizes: Floats  # the means of the keys' absolute values
    available: Ints  # how many blocks each query may choose from

    def has_near_tie(self, q: Floats, queries: Ints, summed_eps: float, stored_eps: float) -> Bools:
        """Returns whether rounding may swap a chosen block with another, for some `queries` of the document.

        `q` has their vectors. Sums round by `summed_eps`; the means and products are stored to `stored_eps`.
        """
        products = q @ self.means.T
        error = _SUMMED_ULPS * summed_eps * (np.abs(q) @ self.mean_sizes.T)
        error += stored_eps * (np.abs(products) + 2 * np.sqrt(q**2 @ self.means.T**2))
        products[np.arange(len(self.means)) >= self.available[queries, None]] = -np.inf
        best_first = np.argsort(-products, axis=1)
        low = np.take_along_axis(products - error, best_first, 1)
        high = np.take_along_axis(products + error, best_first, 1)
        is_clear = low[:, : self.chosen].min(axis=1) > high[:, self.chosen :].max(axis=1)
        return ~is_clear & (self.available[queries] > self.chosen)


def clear_near_ties(
    layer: Layer, batch: Batch, q: Tensor, k: Tensor, new_queries: Callable[[int], Tensor], is_backend: bool
) -> None:
    """Draws the batch's queries again, in place, until no rounding to q's dtype changes what `top` chooses.

    Where blocks lie too densely for that, a backend is held to the dtype of its sums, in which it must
    choose. A query that is still unclear becomes zero: all its products are then equal, however they round.
    """
    stored_eps = torch.finfo(q.dtype).eps
    summed_eps = torch.finfo(statistics_dtype(q.dtype)).eps
    heads = q.shape[1]

    def clear(vectors: Tensor, slots: Ints, choices: list[_TopChoice]) -> None:
        unclear = np.arange(len(slots))
        for attempt in range(_REDRAWS + 1):
            eps = summed_eps if is_backend and attempt >= _REDRAWS - 2 else stored_eps
            values = vectors[slots[unclear]].double().numpy()
            has_tie = [choice.has_near_tie(values, unclear, summed_eps, eps) for choice in choices]
            unclear = unclear[np.flatnonzero(np.any(has_tie, axis=0))]
            if not len(unclear):
                return
            vectors[slots[unclear]] = new_queries(len(unclear)) if attempt < _REDRAWS else 0

    for document in np.unique(batch.queries.document):
        queries, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
        # A batch of one row stands for every row of the tensors.
        rows = range(len(q)) if batch.rows == 1 else [int(queries.row[0])]
        for row, head in product(rows, range(heads)):
            head_keys = k[row, head // (heads // k.shape[1]), keys.slot].double().numpy()
            clear(q[row, head], queries.slot, _top_choices(layer, head, heads, head_keys, queries.position))


def _top_choices(layer: Layer, head: int, heads: int, keys: Floats, positions: Ints) -> list[_TopChoice]:
    """Returns each `top` that has a choice to make among a document's keys, for queries at `positions`."""
    choices = []
    for top in layer.tops:
        count, block = next(sizes for sizes, group in heads_by_sizes(top, heads).items() if head in group)
        starts = np.arange(0, len(keys), block)
        if 0 < count < len(starts):
            lengths = np.diff(starts, append=len(keys))[:, None]
            means = np.add.reduceat(keys, starts) / lengths
            mean_sizes = np.add.reduceat(np.abs(keys), starts) / lengths
            available = positions // block if layer.causal else np.full(len(positions), len(starts))
            choices.append(_TopChoice(count, means, mean_sizes, available))
    return choices
