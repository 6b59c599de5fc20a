"""One attention layer's cache.

A short call is a step: its keys go to free slots, and the kernel reads the pages where they lie. Steps are
planned many at a time, on the guess that the next tokens will be like the last. A longer call is a chunk:
it runs as ordinary attention over a copy of the pages, and only its keys that stay alive are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec import op
from attnspec.backends.interface import Backend, Pages, Scoring
from attnspec.compiler.batch import Batch, Ints, Tokens, link_table, per_token, real_tokens
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.workload import Workload
from attnspec.runtime import dispatch
from attnspec.runtime.cache import storage
from attnspec.runtime.cache.ledger import Columns, Ledger, Moves
from attnspec.runtime.cache.storage import PAGE_SIZE
from attnspec.runtime.call import Call

MAX_STEP = 16  # tokens


def _room_for(keys: int) -> int:
    """Slots to hold, in whole pages. As many steps are planned at a time as there are spare slots.

    Planning takes time in the number of keys, so a share of them to spare keeps its cost a step constant.
    """
    return -(-(keys + max(2 * MAX_STEP, keys // 128)) // PAGE_SIZE) * PAGE_SIZE


def _signature(call: Call) -> tuple[Any, ...]:
    """What may not change from call to call."""
    (_, heads, _, dim), (_, kv_heads, _, value_dim) = call.q.shape, call.v.shape
    return heads, kv_heads, dim, value_dim, call.v.dtype, call.v.device


def _is_recorded(call: Call) -> bool:
    """Steps go to the kernels by address, past torch's dispatcher, and change state on the host."""
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in call[:3])
    return (
        not is_plain
        or torch.jit.is_tracing()
        or (call.q.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@dataclass(frozen=True, eq=False)
class _Window:
    """Steps planned ahead, from column `start`. They hold as long as the tokens come as `expected`."""

    start: int
    expected: Columns
    moves: Moves
    work: Workload

    def covers(self, length: int, columns: Columns, tables: dict[str, Ints]) -> bool:
        same_tables = all(
            np.array_equal(table, self.work.batch.tables[name]) for name, table in tables.items()
        )
        return same_tables and self.expected.holds(columns, length - self.start)


class LayerCache:
    def __init__(self, text: str, pattern: dispatch.Pattern, call: Call) -> None:
        self.text = text
        self.pattern = pattern
        self.signature = _signature(call)
        self.batch_size, self.heads = call.q.shape[:2]
        self.length = self.floor = 0
        self.ledger = Ledger.empty(pattern.layer)  # it may list tokens past `length`, foreseen or taken back
        self.pages = Pages(PAGE_SIZE, (), ())
        self._table_names = pattern.layer.table_inputs
        self._window: _Window | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_window": None}  # it holds addresses

    @property
    def nbytes(self) -> int:
        return sum(page.nbytes for page in self.pages.keys + self.pages.values)

    def reorder(self, indices: Ints) -> None:
        self.pages = storage.reordered(self.pages, indices)
        if self.ledger.rows > 1:
            self.ledger, self._window = self.ledger.reorder(indices), None
        self.batch_size = len(indices)

    def rollback(self, tokens: int) -> None:
        self.length -= tokens

    def attend(
        self, call: Call, uncached: Callable[[Call], tuple[Tensor, Tensor]], depth: int
    ) -> tuple[Tensor, Tensor]:
        """Nothing that is in use changes until all that can fail has been done."""
        columns, tables = self._read(call)
        if not call.q.numel():
            return op.empty_results(call.q, call.k, call.v)
        floor = max(self.floor, self.length + columns.count - depth)
        tracked = [x for x in (call.q, call.k, call.v, call.sink_logits) if x is not None and x.requires_grad]
        if self.length == 0:
            result = uncached(call)
            self._store(
                call._replace(k=call.k.detach(), v=call.v.detach()), self._extended(columns, tables), floor
            )
        elif tracked and torch.is_grad_enabled():
            result = _Untrainable.apply(lambda: self._continue(call, columns, tables, floor), *tracked)
        else:
            result = self._continue(call, columns, tables, floor)
        self.length, self.floor = self.length + columns.count, floor
        return result

    def _read(self, call: Call) -> tuple[Columns, dict[str, Ints]]:
        shape = batch_size, count = call.q.shape[0], call.q.shape[2]
        if count != call.k.shape[2]:
            raise ValueError(
                f"got {count} queries and {call.k.shape[2]} keys; with a cache, pass the new tokens only"
            )
        if _signature(call) != self.signature or batch_size != self.batch_size:
            raise ValueError(
                "(batch, heads, KV heads, head size, value size, dtype, device) is "
                f"{(batch_size, *_signature(call))}; the cache holds {(self.batch_size, *self.signature)}"
            )
        if _is_recorded(call):
            raise ValueError(
                "a cache needs real tensors: its calls cannot be traced, or captured in a CUDA graph"
            )
        if call.dropout_p and self.length:
            raise ValueError("dropout does not apply to cached tokens: call .eval(), or leave out dropout_p")
        real = ids = None
        if call.attention_mask is not None:
            real = real_tokens(dispatch.to_numpy(call.attention_mask), shape)
        if call.document_ids is not None:
            ids = per_token("document_ids", dispatch.to_numpy(call.document_ids), shape)
        values, tables = {}, {}
        for name, given in call.inputs.items():
            if name in self._table_names:
                tables[name] = link_table(name, dispatch.to_numpy(given), batch_size, call.q.shape[1])
            else:
                values[name] = per_token(f"input '{name}'", dispatch.to_numpy(given), shape)
        return Columns(count, None if real is None or real.all() else real, ids, values), tables

    def _continue(
        self, call: Call, columns: Columns, tables: dict[str, Ints], floor: int
    ) -> tuple[Tensor, Tensor]:
        if call.q.is_neg():
            call = call._replace(q=call.q.resolve_neg())
        scoring = op.make_scoring(self.pattern, call.q, call.sink_logits, call.scale, call.softcap)
        backend = dispatch.choose_backend(call.backend, call.q)
        if columns.count > MAX_STEP or not hasattr(backend, "decode"):
            ledger = self._extended(columns, tables)
            result = self._chunk(backend, call, scoring, ledger, tables)
            self._store(call, ledger, floor)
            return result
        window = self._window
        if window is None or not window.covers(self.length, columns, tables):
            window = self._plan_steps(call, columns, tables)
        first, (row, source, slot) = self.length - window.start, window.moves
        if columns.count == 1 and row is None and window.expected.real is None:
            storage.write_token(self.pages, int(slot[first]), call.k, call.v)
        else:
            now = (first <= source) & (source < first + columns.count)
            moves = Moves(None if row is None else row[now], source[now] - first, slot[now])
            storage.write(self.pages, moves, call.k, call.v)
        return backend.decode(window.work, call.q, self.pages, scoring, first)

    def _chunk(
        self, backend: Backend, call: Call, scoring: Scoring, ledger: Ledger, tables: dict[str, Ints]
    ) -> tuple[Tensor, Tensor]:
        self._refuse_late_keys(ledger, tables)
        with torch.autocast(call.q.device.type, enabled=False):
            k, v = torch.cat([*self.pages.keys, call.k], 2), torch.cat([*self.pages.values, call.v], 2)
        return backend.forward(self._workload(ledger, tables), call.q, k, v, scoring, call.q.dtype)

    def _store(self, call: Call, ledger: Ledger, floor: int) -> None:
        """Keep what stays alive of a ledger that the call has extended."""
        ledger = ledger.evict(self.pattern.layer, self.heads, floor)
        ledger, capacity = ledger.rehouse(self.length, _room_for(ledger.fullest_row()), PAGE_SIZE)
        pages = storage.resized(self.pages, capacity, call.k, call.v)
        storage.write(pages, ledger.moves(self.length), call.k, call.v)
        self.ledger, self.pages, self._window = ledger, pages, None

    def _plan_steps(self, call: Call, columns: Columns, tables: dict[str, Ints]) -> _Window:
        alive = self.ledger.before(self.length).evict(self.pattern.layer, self.heads, self.floor)
        used = alive.fullest_row()
        room = _room_for(used)

        def plan(expected: Columns) -> tuple[Ledger, int, Workload]:
            ledger = self._extended(expected, tables, alive)
            ledger, capacity = ledger.rehouse(self.length, room, PAGE_SIZE)
            self._refuse_late_keys(ledger, tables, among_themselves=expected is not columns)
            work = self._workload(ledger, tables)
            work.plan  # noqa: B018 (it may raise)
            return ledger, capacity, work

        expected = columns.repeat_last(room - used)
        try:
            ledger, capacity, work = plan(expected)
        except ValueError:  # perhaps only for a token that was guessed, and may never come
            ledger, capacity, work = plan(expected := columns)
        self.pages = storage.resized(self.pages, capacity, call.k, call.v)
        self.ledger, self._window = ledger, _Window(self.length, expected, ledger.moves(self.length), work)
        return self._window

    def _extended(self, columns: Columns, tables: dict[str, Ints], ledger: Ledger | None = None) -> Ledger:
        """The ledger with new tokens, as if they were stored right after the pages."""
        ledger = ledger or self.ledger.before(self.length)
        rows = max([ledger.rows] + [len(x) for x in (*columns.arrays, *tables.values()) if x is not None])
        return ledger.extend(columns, self.length, rows, first_slot=len(self.pages.keys) * PAGE_SIZE)

    def _workload(self, ledger: Ledger, tables: dict[str, Ints]) -> Workload:
        batch = Batch(ledger.since(self.length), ledger.stored, tables, ledger.rows, self.heads)
        return Workload(self.pattern.layer, batch)

    def _refuse_late_keys(
        self, ledger: Ledger, tables: dict[str, Ints], among_themselves: bool = False
    ) -> None:
        """Raise if a new key is one that `ahead` would have shown to a query of an earlier call."""
        layer = self.pattern.layer
        if not layer.looks_ahead:
            return
        queries: Tokens = ledger.tokens if among_themselves else ledger.before(self.length).tokens
        batch = Batch(queries, ledger.since(self.length), tables, ledger.rows, self.heads)
        if passes := build_plan(layer.ahead_only, batch).passes:
            query = passes[0].queries[np.argmax(passes[0].keys_per_query())]
            raise ValueError(
                f"layer {layer.number}: this call brings a key that the query at position "
                f"{queries.position[query]} should have seen. `ahead` works within one call only"
            )


class _Untrainable(torch.autograd.Function):
    """Lets a cached call run outside `no_grad`, and refuses only if its gradient is really asked for."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], tuple[Tensor, Tensor]], *tracked: Tensor
    ) -> tuple[Tensor, Tensor]:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("gradients do not flow through cached tokens: train without a cache")
