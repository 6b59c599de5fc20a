"""Finding a call's workload, which holds its plan. Equal calls share one for as long as anything keeps it:

- a prepared batch keeps its own, through to the end of the backward pass;
- a compiled layer keeps the last one that it used, so the layers of a model never evict each other's;
- the most recent ones stay within a budget, which is small where they depend on a batch's arrays.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from attnspec.backends.arguments import MAX_HEAD_DIM
from attnspec.backends.links import top
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, CallQueries, check_one_reading, read_batch
from attnspec.compiler.inputs import Use
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.runtime import dispatch, tracing
from attnspec.runtime.call import Call, pattern_of


def can_be_captured(call: Call) -> bool:
    """An exported program does not know yet where its tensors will lie."""
    if not torch.compiler.is_compiling() or tracing.is_exporting():
        return False
    q, scoring = call.q, call.scoring
    if call.batch.arrays or call.batch_inputs:
        return False
    # The host checks the range of a score's integers, and copies a table that is elsewhere.
    if not all(x.is_floating_point() for x in scoring.inputs.values()):
        return False
    if any(x.device != q.device for x in scoring.links.values()):
        return False
    if q.shape[3] > MAX_HEAD_DIM or call.v.shape[3] > MAX_HEAD_DIM:
        return False
    return tracing.constant(_keeps_off_the_host, call.pattern.text, call.backend_name, q.device, q.dtype)


def _keeps_off_the_host(text: str, backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    if (dispatch.fastest(device, dtype) if backend == "auto" else backend) not in ("triton", "cpu"):
        return False
    pattern = pattern_of(text, 0)
    if not (pattern.link_inputs or pattern.tops):
        return True
    # If some pair could raise, the host looks whether the call's links lead to it.
    known: dict = dict.fromkeys((ir.QUERY, ir.KEY), (0.0, MAX_TOKENS - 1.0))
    known[ir.LENGTH] = 1.0, float(MAX_TOKENS)
    return pattern.score is None and not any(possible_faults(pattern.layer.predicate, known))


_MAX_RECENT = 1024  # bounds the time that trimming takes


class RecentWorkloads:
    """Keeps the most recently used within `limit` bytes. The newest stays, whatever its size."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._entries: OrderedDict[Workload, None] = OrderedDict()

    def keep(self, work: Workload) -> None:
        with _lock:
            if work in self._entries:
                return self._entries.move_to_end(work)
            total = sum(each.nbytes for each in self._entries)
            while self._entries and (total > self.limit or len(self._entries) >= _MAX_RECENT):
                total -= self._entries.popitem(last=False)[0].nbytes
            self._entries[work] = None


@dataclass(eq=False)
class LastWorkload:
    work: Workload | None = None


by_shape = RecentWorkloads(limit=2**30)
by_content = RecentWorkloads(limit=2**24)

_lock = threading.Lock()
_workloads: WeakValueDictionary[Hashable, Workload] = WeakValueDictionary()
_batches: WeakValueDictionary[Hashable, Batch] = WeakValueDictionary()
_of_handles: WeakKeyDictionary[torch.UntypedStorage, set[Workload]] = WeakKeyDictionary()
_of_layers: WeakValueDictionary[tuple[str, int], LastWorkload] = WeakValueDictionary()


def keep_last(text: str, number: int) -> LastWorkload:
    """That layer's last workload is kept for as long as the result is."""
    return _of_layers.setdefault((text, number), LastWorkload())


def workload_of(call: Call) -> Workload:
    pattern, batch = call.pattern, call.batch
    (batch_size, heads, queries, _), length = call.q.shape, call.k.shape[2]
    names = call.batch_inputs
    call.watch_inputs()
    if pattern.input_axes:
        call.check_input_shapes(queries, length)
    shape: Hashable = (
        length,
        queries,
        heads,
        pattern.layer.causal,
        pattern.layer.cross,
        batch_size if pattern.reads_row else 1,
    )
    reads_arrays = batch.arrays or names
    handle = batch.handle if reads_arrays else None
    if handle is not None:
        shape = shape, batch_size, names, *map(pattern.input_axes.get, names), handle.numpy()[:-1].tobytes()
    if "query_mask" in batch.arrays or "query_document_ids" in batch.arrays:
        shape = shape, pattern.text  # the whole layer, its score too, decides where such queries may lie
    # A workload may hold another spelling of the pattern, and the reference must read this one.
    key = pattern if call.backend_name == "reference" else pattern.identity, shape
    if (work := _workloads.get(key)) is None:
        # The layer itself decides whether `b` tells the rows apart.
        reads = pattern.layer.inputs_for(Use.TOKEN), pattern.layer.inputs_for(Use.INDEX)
        tokens_key = shape, reads, key if pattern.reads_row else None
        if (tokens := _batches.get(tokens_key)) is None:
            keywords = batch.keywords(names)
            tokens = _batches[tokens_key] = read_batch(
                pattern.layer,
                length,
                queries=queries,
                heads=heads,
                batch_size=batch_size,
                for_kernels=True,
                **keywords,
            )
        work = _workloads.setdefault(key, Workload(pattern.layer, tokens))

    if pattern.table_readers:
        all_queries = CallQueries(queries, work.batch.extra_keys)
        check_one_reading(pattern.table_readers, call.table_rows(), all_queries, lambda: work.batch.queries)
    if handle is not None:
        _of_handles.setdefault(handle.untyped_storage(), set()).add(work)
    if handle is None or batch.shares_plans:
        (by_shape if handle is None else by_content).keep(work)
        if (last := _of_layers.get((pattern.text, pattern.layer.number))) is not None:
            last.work = work
    return work


def clear() -> None:
    """Make every later call plan afresh."""
    for cache in (_workloads, _batches, by_shape._entries, by_content._entries):
        cache.clear()


def choose(call: Call) -> list[Tensor]:
    """A table for each of the pattern's `tops`."""
    q, k = call.q.detach().resolve_neg(), call.k.detach().resolve_neg()
    candidates = partial(top.all_blocks, workload_of(call), k, q.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        return [top.choose(x, call.backend, q, k.shape[2], candidates) for x in call.pattern.tops]
