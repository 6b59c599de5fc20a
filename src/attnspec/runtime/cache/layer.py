"""One attention layer's cache.

A short call is a step: its keys go to free slots, and the kernel reads the pages where they lie. Steps are
planned many at a time, on the guess that the next tokens will be like the last. A longer call is a chunk:
it runs as ordinary attention over a copy of the pages, and only its keys that stay alive are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Backend, Pages
from attnspec.backends.links import top
from attnspec.backends.score import bind
from attnspec.compiler.batch import Arrays, Batch, Ints, TableNeeded, Tokens, read_arrays
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.workload import Workload
from attnspec.compiler.shapes import slot_axes
from attnspec.runtime import flops
from attnspec.runtime.batch import snapshot
from attnspec.runtime.cache import storage
from attnspec.runtime.cache.means import BlockMeans, KeyReader
from attnspec.runtime.cache.slots import SlotTable, Writes
from attnspec.runtime.cache.storage import PAGE_SIZE
from attnspec.runtime.call import Call
from attnspec.runtime.tracing import has_memory, needs_gradient, refuse_transforms

MAX_STEP = 16  # tokens

Results = tuple[Tensor, Tensor]


def _slots_for(keys: int) -> int:
    """Slots to hold, in whole pages. As many steps are planned at a time as there are spare slots.

    Planning takes time in the number of keys, so a share of them to spare keeps its cost a step constant.
    """
    return -(-(keys + max(2 * MAX_STEP, keys // 128)) // PAGE_SIZE) * PAGE_SIZE


def _signature(call: Call) -> tuple[Any, ...]:
    """What may not change from call to call."""
    (_, heads, _, dim), (_, kv_heads, _, value_dim) = call.q.shape, call.v.shape
    return heads, kv_heads, dim, value_dim, call.v.dtype, call.v.device


def _repeat_last(arrays: Arrays, length: int) -> Arrays:
    """The arrays, then their last column over and over until there are `length`."""
    pick = np.minimum(np.arange(length), arrays.length - 1)
    real = None if arrays.real is None else arrays.real[:, pick]
    ids = None if arrays.ids is None else arrays.ids[:, pick]
    values = {name: array[:, pick] for name, array in arrays.values.items()}
    return replace(arrays, length=length, real=real, ids=ids, values=values)


def _without_later_tokens(call: Call) -> Call:
    """A first call as a plain one, whose inputs end where its keys do."""

    def cut(name: str, x: Tensor) -> Tensor:
        for axis in slot_axes(call.pattern.input_axes.get(name, ())):
            x = x.narrow(axis, 0, min(x.shape[axis], call.k.shape[2]))
        return x

    batch = call.batch
    if any(cut(name, x).shape != x.shape for name, x in batch.inputs.items()):
        batch = snapshot(batch.arrays, {n: cut(n, x) for n, x in batch.inputs.items()})
    inputs = {name: cut(name, x) for name, x in call.scoring.inputs.items()}
    return call._replace(batch=batch, scoring=call.scoring._replace(inputs=inputs))


def _score_fails(work: Workload, call: Call) -> bool:
    """It may do so only for a token that was guessed, with the inputs of this call."""
    try:
        if call.scoring.score:
            _bind(work, call)
    except ValueError:
        return True
    return False


def _bind(work: Workload, call: Call) -> None:
    with suppress(TableNeeded):  # `top` has yet to choose, and the kernel's own call checks again
        bind(work, call.q, call.scoring)


@dataclass(frozen=True, eq=False)
class _PlannedSteps:
    """From column `start` on. They hold as long as the tokens come as `expected`."""

    start: int
    expected: Arrays
    writes: Writes
    work: Workload

    def cover(self, column: int, arrays: Arrays) -> bool:
        first, expected = column - self.start, self.expected
        if not 0 <= first <= expected.length - arrays.length:
            return False
        for guess, given in zip(expected.per_token, arrays.per_token, strict=True):
            if guess is None or given is None:
                if guess is not given:
                    return False
            elif not (guess[:, first : first + arrays.length] == given).all():
                return False
        return all(np.array_equal(table, expected.tables[name]) for name, table in arrays.tables.items())


class LayerCache:
    """A `LayerState`. A call changes nothing that is in use until it sets `is_writing`."""

    def __init__(self, call: Call) -> None:
        self.pattern = call.pattern
        self.signature = _signature(call)
        self.batch_inputs = call.batch_inputs
        self.batch_size, self.heads = call.q.shape[:2]
        self.length = self.min_length = 0
        self.is_writing = False
        self.slots = SlotTable.empty(())  # it may list tokens past `length`
        self.pages = Pages(PAGE_SIZE, (), ())
        sizes = {each.block for node in self.pattern.tops for each in top.heads_by_sizes(node, self.heads)}
        self.means = {size: BlockMeans(size, call.k) for size in sizes}
        self._steps: _PlannedSteps | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": None}  # they hold addresses

    @property
    def nbytes(self) -> int:
        of_means = sum(means.nbytes for means in self.means.values())
        return sum(page.nbytes for page in self.pages.keys + self.pages.values) + of_means

    def reorder(self, indices: Ints) -> None:
        self.pages = storage.reordered(self.pages, indices)
        for means in self.means.values():
            means.reorder(indices)
        if self.slots.rows > 1:
            self.slots, self._steps = self.slots.reorder(indices), None
        self.batch_size = len(indices)

    def rollback(self, tokens: int) -> None:
        self.length -= tokens

    def attend(self, call: Call, uncached: Callable[[Call], Results], depth: int) -> Results:
        arrays = self._read(call)
        if not call.q.numel():
            return call.empty_results()
        min_length = max(self.min_length, self.length + arrays.length - depth)
        if call.scoring.queries:
            call = call._replace(scoring=call.scoring._replace(first_query=self.length))
        if self.length == 0:
            results = uncached(_without_later_tokens(call))
            self.slots = SlotTable.empty(arrays.values)
            slots = self._extended(arrays)
            for means in self.means.values():
                means.update(self._workload(slots, arrays), slice(0, arrays.length), lambda at: (call.k, at))
            self._store(call.k.detach(), call.v.detach(), slots, min_length)
        elif needs_gradient(*call.differentiable):
            results = _Untrainable.apply(
                lambda: self._continue(call, arrays, min_length), *call.differentiable
            )
        else:
            results = self._continue(call, arrays, min_length)
        self.is_writing = True
        self.length, self.min_length = self.length + arrays.length, min_length
        return results

    def _read(self, call: Call) -> Arrays:
        q, (batch_size, heads, count, _) = call.q, call.q.shape
        call.batch.refuse_query_arrays("a cached call")
        refuse_transforms("a cached call")
        if count != call.k.shape[2]:
            raise ValueError(
                f"got {count} queries and {call.k.shape[2]} keys; with a cache, pass the new tokens only"
            )
        if _signature(call) != self.signature or batch_size != self.batch_size:
            raise ValueError(
                "(batch, heads, KV heads, head size, value size, dtype, device) is "
                f"{(batch_size, *_signature(call))}; the cache holds {(self.batch_size, *self.signature)}"
            )
        # Steps go to the kernels by address, past torch's dispatcher, and change state on the host.
        is_recorded = torch.jit.is_tracing() or (q.is_cuda and torch.cuda.is_current_stream_capturing())
        if is_recorded or not (has_memory(q) and has_memory(call.k) and has_memory(call.v)):
            raise ValueError(
                "a cache needs real tensors: its calls cannot be traced, or captured in a CUDA graph"
            )
        if call.scoring.dropout_p and self.length:
            raise ValueError("dropout does not apply to cached tokens: call .eval(), or leave out dropout_p")
        if self.pattern.input_axes:
            if changed := sorted({*call.batch_inputs} ^ {*self.batch_inputs}):
                raise ValueError(
                    f"inputs {changed} are integers in one cached call and floating point in another"
                )
            call.check_input_shapes(count, self.length + count, cached=True)
        if call.batch.handle is None and not self.pattern.reads_row:
            return Arrays(count)
        keywords = call.batch.keywords(self.batch_inputs)
        return read_arrays(
            self.pattern.layer,
            count,
            heads=heads,
            batch_size=batch_size,
            cached=self.length,
            for_kernels=True,
            **keywords,
        )

    def _continue(self, call: Call, arrays: Arrays, min_length: int) -> Results:
        q, backend = call.q.resolve_neg() if call.q.is_neg() else call.q, call.backend
        if arrays.length > MAX_STEP or not hasattr(backend, "decode"):
            slots = self._extended(arrays)
            results = self._attend_chunk(backend, call._replace(q=q), slots, arrays)
            self._store(call.k, call.v, slots, min_length)
            return results
        steps = self._steps
        if steps is None or not steps.cover(self.length, arrays) or _score_fails(steps.work, call):
            steps = self._plan_steps(call, arrays)
        first, (row, source, slot) = self.length - steps.start, steps.writes
        # A step writes to free slots only, so it can be done again if it fails.
        if arrays.length == 1 and row is None and steps.expected.real is None:
            storage.write_token(self.pages, int(slot[first]), call.k, call.v)
        else:
            now = (first <= source) & (source < first + arrays.length)
            writes = Writes(None if row is None else row[now], source[now] - first, slot[now])
            storage.write(self.pages, writes, call.k, call.v)
        if self.means:
            call = self._choose(call._replace(q=q), steps.work, first, partial(storage.read_keys, self.pages))
        with flops.counted(steps.work, q, call.v, call.scoring, first):
            return backend.decode(steps.work, q, self.pages, call.scoring, first)

    def _attend_chunk(self, backend: Backend, call: Call, slots: SlotTable, arrays: Arrays) -> Results:
        self._refuse_late_keys(slots, arrays)
        with torch.autocast(call.q.device.type, enabled=False):
            k, v = torch.cat([*self.pages.keys, call.k], 2), torch.cat([*self.pages.values, call.v], 2)
        work = self._workload(slots, arrays)
        if self.means:
            call = self._choose(call, work, 0, lambda slots: (k, slots))
        with flops.counted(work, call.q, v, call.scoring):
            return backend.forward(work, call.q, k, v, call.scoring, call.q.dtype)

    def _choose(self, call: Call, work: Workload, first: int, read: KeyReader) -> Call:
        q, slots = call.q.detach(), slice(first, first + call.q.shape[2])
        with torch.autocast(q.device.type, enabled=False):
            among = {size: means.update(work, slots, read) for size, means in self.means.items()}
            arguments = call.backend, q, self.length + q.shape[2], among.__getitem__
            return call.with_choices([top.choose(node, *arguments) for node in self.pattern.tops])

    def _store(self, k: Tensor, v: Tensor, slots: SlotTable, min_length: int) -> None:
        """Keep what stays alive of a table that the call has extended."""
        slots = slots.evict(self.pattern.layer, self.heads, min_length)
        slots, capacity = slots.allocate(self.length, _slots_for(slots.most_stored()), PAGE_SIZE)
        pages = storage.resized(self.pages, capacity, k, v)
        self.is_writing = True
        storage.write(pages, slots.writes(self.length), k, v)
        self.slots, self.pages, self._steps = slots, pages, None

    def _plan_steps(self, call: Call, arrays: Arrays) -> _PlannedSteps:
        alive = self.slots.before(self.length).evict(self.pattern.layer, self.heads, self.min_length)
        used = alive.most_stored()
        wanted = _slots_for(used)

        def plan(expected: Arrays) -> tuple[SlotTable, int, Workload]:
            slots, capacity = self._extended(expected, alive).allocate(self.length, wanted, PAGE_SIZE)
            self._refuse_late_keys(slots, arrays, among_themselves=expected is not arrays)
            work = self._workload(slots, arrays)
            work.plan  # noqa: B018 (it may raise)
            _bind(work, call)
            return slots, capacity, work

        # A table has no entries yet for the slots of tokens that are only guessed.
        reads_slots = any(slot_axes(self.pattern.input_axes.get(name, ())) for name in arrays.tables)
        expected = arrays if reads_slots else _repeat_last(arrays, wanted - used)
        try:
            slots, capacity, work = plan(expected)
        except ValueError:  # perhaps only for a token that was guessed, and may never come
            slots, capacity, work = plan(expected := arrays)
        steps = _PlannedSteps(self.length, expected, slots.writes(self.length), work)
        pages = storage.resized(self.pages, capacity, call.k, call.v)
        self.is_writing = True
        self.slots, self.pages, self._steps = slots, pages, steps
        self.is_writing = False
        return steps

    def _extended(self, arrays: Arrays, slots: SlotTable | None = None) -> SlotTable:
        """The table with new tokens, as if they were stored right after the pages."""
        slots = slots or self.slots.before(self.length)
        return slots.extend(arrays, self.length, first_slot=len(self.pages.keys) * PAGE_SIZE)

    def _workload(self, slots: SlotTable, arrays: Arrays) -> Workload:
        return Workload(
            self.pattern.layer, self._batch(slots.since(self.length), slots.stored, slots, arrays)
        )

    def _batch(self, queries: Tokens, keys: Tokens, slots: SlotTable, arrays: Arrays) -> Batch:
        query_slots = range(self.length, self.length + arrays.length)
        return Batch(queries, keys, arrays.tables, slots.rows, self.heads, query_slots, self.length)

    def _refuse_late_keys(self, slots: SlotTable, arrays: Arrays, among_themselves: bool = False) -> None:
        """Raise if a new key is one that `ahead` would have shown to a query of an earlier call."""
        layer = self.pattern.layer
        if not layer.looks_ahead:
            return
        queries = slots.tokens if among_themselves else slots.before(self.length).tokens
        batch = self._batch(queries, slots.since(self.length), slots, arrays)
        if passes := build_plan(layer.ahead_only, batch).passes:
            query = passes[0].queries[np.argmax(passes[0].keys_per_query())]
            raise ValueError(
                f"layer {layer.number}: this call brings a key that the query at position "
                f"{queries.position[query]} should have seen. `ahead` works within one call only"
            )


class _Untrainable(torch.autograd.Function):
    """Lets a cached call run outside `no_grad`, and refuses only if its gradient is really asked for."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Results], *tracked: Tensor | None) -> Results:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("gradients do not flow through cached tokens: train without a cache")
