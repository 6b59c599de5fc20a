"""One attention layer's calls with a cache. A short one is a step, and any other a chunk."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends.cache import Decoder
from attnspec.backends.interface import Candidates
from attnspec.backends.links import top
from attnspec.compiler.batch import (
    MAX_TOKENS,
    Arrays,
    CallQueries,
    Ints,
    LastTokens,
    Tokens,
    check_one_reading,
    number_tokens,
    per_token,
    read_arrays,
    real_tokens,
)
from attnspec.compiler.inputs import slot_axes
from attnspec.runtime import flops
from attnspec.runtime.batch import snapshot, to_numpy
from attnspec.runtime.cache.allocator import MAX_STEP, lie_in_keys
from attnspec.runtime.cache.block_table import BlockTable
from attnspec.runtime.cache.decode import StepBinder, bits_of
from attnspec.runtime.cache.prefill import Chunk, Results
from attnspec.runtime.call import Call
from attnspec.runtime.tracing import has_memory, is_capturing, needs_gradient, refuse_transforms

_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool


def check_call(call: Call) -> None:
    """What any cached call must be."""
    q, k = call.q, call.k
    call.batch.refuse_query_arrays("a cached call")
    refuse_transforms("a cached call")
    if q.shape[2] != k.shape[2]:
        raise ValueError(
            f"got {q.shape[2]} queries and {k.shape[2]} keys; with a cache, pass the new tokens only"
        )
    # Steps go to the kernels by address, past torch's dispatcher, and change state on the host.
    if torch.jit.is_tracing() or not (has_memory(q) and has_memory(k) and has_memory(call.v)):
        raise ValueError(
            "a cache needs real tensors: its calls cannot be exported, or traced but by torch.compile"
        )


def _as_first_call(call: Call) -> Call:
    """As a plain one, whose inputs end where its keys do."""

    def cut(name: str, x: Tensor) -> Tensor:
        for axis in slot_axes(call.pattern.input_axes.get(name, ())):
            x = x.narrow(axis, 0, min(x.shape[axis], call.k.shape[2]))
        return x

    batch = call.batch
    if batch.handle is None or any(cut(name, x).shape != x.shape for name, x in batch.inputs.items()):
        batch = snapshot(batch.arrays, {name: cut(name, x) for name, x in batch.inputs.items()})
    inputs = {name: cut(name, x) for name, x in call.scoring.inputs.items()}
    return call._replace(batch=batch, scoring=call.scoring._replace(inputs=inputs))


@stored.storable
class LayerCache:
    """A `LayerState`. Layers that share a store each attend by themselves, and the last one moves it on."""

    def __init__(self, call: Call, store: BlockTable) -> None:
        self.pattern, self.store, self.number = call.pattern, store, call.pattern.layer.number
        self.batch_inputs = call.batch_inputs
        self._acts_for_all = self.number == min(store.heads)
        self._binder = StepBinder(call.pattern, store)

    @property
    def length(self) -> int:
        return self.store.length + self.store.taken.get(self.number, 0)

    @property
    def min_length(self) -> int:
        return self.store.min_length

    @property
    def batch_size(self) -> int:
        return self.store.batch_size

    @property
    def nbytes(self) -> int:
        return self.store.nbytes if self._acts_for_all else 0

    def reordered(self, indices: Ints) -> Callable[[], None]:
        return self.store.reordered(indices) if self._acts_for_all else lambda: None

    def rollback(self, tokens: int) -> None:
        if self._acts_for_all:
            self.store.rollback(tokens)

    def attend(self, call: Call, uncached: Callable[[Call], Results], depth: int) -> Results:
        store, count = self.store, call.q.shape[2]
        if is_capturing(call.q):
            store.keep_to_reserved()
        self._check(call)
        if not call.q.numel():
            self._read(call, {})
            return call.empty_results()
        inputs = {name: call.batch.inputs[name] for name in self.batch_inputs if name in store.inputs}
        if len(store.heads) > 1:
            inputs = store.join_step(call, inputs)
        if call.scoring.queries:
            call = call._replace(scoring=call.scoring._replace(first_query=store.length))
        if call.batch.arrays:
            store.has_had_arrays = True
        is_last = len(store.taken) + 1 == len(store.heads)
        if store.length == 0:
            results = self._first(call, inputs, uncached, depth if is_last else None)
        elif needs_gradient(*call.differentiable):
            results = _Untrainable.apply(
                lambda: self._continue(call, inputs, depth if is_last else None), *call.differentiable
            )
        else:
            results = self._continue(call, inputs, depth if is_last else None)
        store.is_writing = True
        if is_last:
            store.advance(count, depth)
        store.taken = {} if is_last else store.taken | {self.number: count}
        return results

    def _check(self, call: Call) -> None:
        store, tables, (batch_size, heads, count, dim) = self.store, self.store.contents.tables, call.q.shape
        given = batch_size, heads, call.k.shape[1], dim, call.v.shape[3], call.v.dtype, call.v.device
        sizes = store.heads[self.number], tables.heads.shape[1], tables.dim, tables.value_dim
        if given != (held := (store.batch_size, *sizes, tables.dtype, store.device)):
            raise ValueError(
                f"(batch, heads, KV heads, head size, value size, dtype, device) is {given}; "
                f"the cache holds {held}"
                + ". Layers that share keys and differ in heads need `with heads=N`"
                * (len(store.heads) > 1)
            )
        if call.scoring.dropout_p and store.length:
            raise ValueError("dropout does not apply to cached tokens: call .eval(), or leave out dropout_p")
        if store.length + count > MAX_TOKENS:
            raise ValueError(f"a cache counts at most {MAX_TOKENS:,} tokens")
        if readers := self.pattern.table_readers:
            all_queries = CallQueries(count, store.length)
            check_one_reading(readers, call.table_rows(), all_queries, lambda: self._queries(call))
        if self.pattern.input_axes:
            if changed := sorted({*call.batch_inputs} ^ {*self.batch_inputs}):
                raise ValueError(
                    f"inputs {changed} are integers in one cached call and floating point in another"
                )
            end = store.end_of_room if is_capturing(call.q) else store.length + count
            call.check_input_shapes(count, end, cached=True)

    def _queries(self, call: Call) -> Tokens:
        """Numbers the call's tokens. That waits for the device only if a mask or ids have ever been given."""
        store, count = self.store, call.q.shape[2]
        if store.has_had_arrays or call.batch.arrays:
            _refuse_capture(call, "beside a mask or ids, a table with only its own rows needs by_slot=true")
            rows, last = store.batch_size, store.last_tokens()
        else:
            newest = np.array([store.length - 1])
            rows, last = 1, LastTokens(ordinal=newest, position=newest, id=np.zeros(1, np.int64))
        tokens = number_tokens(call.batch.documents(store.batch_size, count), rows, last)
        return replace(tokens, column=store.length + tokens.slot)

    def _read(self, call: Call, inputs: Mapping[str, Tensor]) -> Arrays:
        """`inputs` may have those of other layers with the same store."""
        store, (batch_size, heads, count, _) = self.store, call.q.shape
        keywords = call.batch.keywords(self.batch_inputs)
        arrays = read_arrays(
            self.pattern.layer,
            count,
            heads=heads,
            batch_size=batch_size,
            cached=store.length,
            for_kernels=True,
            **keywords,
        )
        values = {
            name: per_token(name, to_numpy(x), (batch_size, count))
            for name, x in inputs.items()
            if name not in arrays.values
        }
        values.update(arrays.values)
        for name, x in values.items():
            store.input_bits[name] = max(store.input_bits[name], bits_of(x.min(initial=0), x.max(initial=0)))
        return replace(arrays, values=values)

    def _first(
        self, call: Call, inputs: Mapping[str, Tensor], uncached: Callable[[Call], Results], depth: int | None
    ) -> Results:
        _refuse_capture(call, "it is the first")
        arrays = self._read(call, inputs)
        results = uncached(_as_first_call(call))
        if depth is not None:
            self._match_values(call)
            self._keep(call, arrays, depth)
        return results

    def _keep(self, call: Call, arrays: Arrays, depth: int) -> None:
        with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
            Chunk(self.store, arrays, call).keep(call.k, call.v, depth)

    def _continue(self, call: Call, inputs: Mapping[str, Tensor], depth: int | None) -> Results:
        """`depth` is None unless the keys are to be stored."""
        if call.q.is_neg() or call.k.is_neg() or call.v.is_neg():
            call = call._replace(q=call.q.resolve_neg(), k=call.k.resolve_neg(), v=call.v.resolve_neg())
        self._match_values(call)
        count, backend = call.q.shape[2], cast(Decoder, call.backend)
        takes_steps = hasattr(backend, "decode") and not flops.is_counting()
        if takes_steps and count <= MAX_STEP and (results := self._step(backend, call, inputs)):
            may_end = call.q.is_cpu and call.batch.document_ids is not None
            if may_end and depth is not None and self.store.has_ended_much(count):
                self._keep(call, self._read(call, inputs), depth)
            return results
        _refuse_capture(
            call,
            f"it needs the planner. A step does not if it has up to {MAX_STEP} tokens on the triton backend, "
            "and its arrays have integers too narrow to overflow, such as int32",
        )
        with torch.autocast(call.q.device.type, enabled=False):
            chunk = Chunk(self.store, self._read(call, inputs), call)
            call, step = self._with_choices(call, chunk.candidates), None
            if takes_steps and count > MAX_STEP and (len(call.q) > 1 or count <= backend.MOST_DECODED):
                compiled = self._binder.compile(call, {}, self.store.length + count, may_wait=True)
                step = compiled and self._binder.bind(compiled, call)
            results = chunk.attend(call, step)
            if depth is not None:
                chunk.keep(call.k, call.v, depth)
        return results

    def _step(self, backend: Decoder, call: Call, inputs: Mapping[str, Tensor]) -> Results | None:
        """None if the host must look."""
        store, q, count, is_captured = self.store, call.q, call.q.shape[2], is_capturing(call.q)
        real, ids = call.batch.attention_mask, call.batch.document_ids
        if real is not None and (real.dtype != torch.bool or real.device != q.device):
            _refuse_capture(
                call, "attention_mask is checked on the host unless it is boolean and on q's device"
            )
            mask = real_tokens(to_numpy(real), (len(q), count))
            real = None if mask.all() else torch.from_numpy(mask)
        arrays = [real, ids, *map(inputs.get, store.inputs)]
        whole = [call.batch.inputs[name] for name in self.batch_inputs if name not in inputs]
        for x in arrays:
            if x is not None and (
                x.dtype not in _INTEGERS or x.shape not in ((len(q), count), (1, count)) or not has_memory(x)
            ):
                return None
        end = store.end_of_room if is_captured else store.length + count
        if any(x.dtype not in _INTEGERS for x in whole):
            return None
        # One plan for all the room, so that a capture finds the kernels and tables of the step before it.
        if (
            compiled := self._binder.compile(call, inputs, max(end, store.end_of_slots), not is_captured)
        ) is None:
            return None
        needs_check = self._binder.needs_check(compiled, call, end)
        if is_captured:
            given = *arrays, *whole, *call.scoring.inputs.values(), *call.scoring.links.values()
            if any(x is not None and x.device != q.device for x in given):
                _refuse_capture(call, "an array is not on q's device")
            if needs_check:
                _refuse_capture(call, "the host must check that no index is out of range, or the like")
        if not store.has_room(count):
            _refuse_capture(call, "the cache has no room: call cache.reserve first")
            store.make_room(count)
        tables = store.contents.tables
        real, ids, *values = (x if x is None else x.resolve_neg().to(q.device) for x in arrays)
        new = backend.append(tables, call.k, call.v, real, ids, values)
        if tables.means:
            among = zip(tables.means, new.candidates, strict=True)
            call = self._with_choices(call, {x.size: Candidates(x.values, *ranges) for x, ranges in among})
        out, lse, found = backend.decode(
            tables, self._binder.bind(compiled, call), q, new, call.scoring, q.dtype
        )
        return None if needs_check and found else (out, lse)

    def _match_values(self, call: Call) -> None:
        if self.store.contents.tables.values_in_keys and not lie_in_keys(call.v, call.k):
            _refuse_capture(call, "v is no longer a view of k")
            self.store.take_values_apart()

    def _with_choices(self, call: Call, candidates: Mapping[int, Candidates]) -> Call:
        keys = max(self.store.end_of_slots, self.store.length + call.q.shape[2])
        arguments = call.backend, call.q.detach(), keys, candidates.__getitem__
        return call.with_choices([top.choose(node, *arguments) for node in self.pattern.tops])


def _refuse_capture(call: Call, reason: str) -> None:
    if is_capturing(call.q):
        raise ValueError(f"this cached call cannot be captured in a CUDA graph: {reason}")


class _Untrainable(torch.autograd.Function):
    """Lets a cached call run outside `no_grad`, and refuses only if its gradient is really asked for."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Results], *tracked: Tensor | None) -> Results:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("gradients do not flow through cached tokens: train without a cache")
