"""Finds a call's plan, and knows which calls need the host for nothing more.

A `Workload` is a layer on one batch of tokens, with its plan. Equal calls share one, for as long as anything
keeps it:

- a prepared batch keeps its own, through to the end of the backward pass;
- a compiled layer keeps the last one that it used, so the layers of a model never evict each other's;
- the most recent ones stay within a budget, which is small where they depend on a batch's arrays.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from attnspec.backends import registry
from attnspec.backends.interface import Problem, Repeat
from attnspec.backends.links import top
from attnspec.backends.rules import MAX_HEAD_DIM
from attnspec.compiler.batch import (
    MAX_TOKENS,
    Batch,
    CallQueries,
    check_one_reading,
    check_takes_trees,
    read_batch,
)
from attnspec.compiler.inputs import Use
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.runtime import tracing
from attnspec.runtime.call import Call, pattern_of, position_ranges
from attnspec.runtime.repeats import repeater_of

_MAX_RECENT = 1024  # bounds the time that trimming takes


class RecentWorkloads:
    """Keeps the most recently used within `limit` bytes. The newest stays, whatever its size."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._entries: OrderedDict[Workload, None] = OrderedDict()

    def keep(self, work: Workload) -> None:
        with _lock:
            if work in self._entries:
                self._entries.move_to_end(work)
                return
            total = sum(kept.nbytes for kept in self._entries)
            while self._entries and (total > self.limit or len(self._entries) >= _MAX_RECENT):
                oldest, _ = self._entries.popitem(last=False)
                total -= oldest.nbytes
            self._entries[work] = None


@dataclass(eq=False)
class LastWorkload:
    """Keeps the workload that one layer used last."""

    work: Workload | None = None


class _RecentRepeats(deque[Repeat]):
    """Keeps a workload's repeats alive. Each layer has its own, and so has each `scale`."""

    nbytes = 0  # they point to the workload's memory


by_shape = RecentWorkloads(limit=2**30)  # of calls without arrays
by_content = RecentWorkloads(limit=2**24)  # of calls with arrays as keywords

_lock = threading.Lock()
# These two find what something else keeps alive. Layers with different patterns may share their tokens.
_workloads: WeakValueDictionary[Hashable, Workload] = WeakValueDictionary()
_batches: WeakValueDictionary[Hashable, Batch] = WeakValueDictionary()
# These two keep workloads alive: for a prepared batch's handle, and for a layer's text and number.
_of_handles: WeakKeyDictionary[torch.UntypedStorage, set[Workload]] = WeakKeyDictionary()
_of_layers: WeakValueDictionary[tuple[str, int], LastWorkload] = WeakValueDictionary()
# This finds what repeats a call by its signature (repeats.py), for as long as its workload lives.
repeats: WeakValueDictionary[Hashable, Repeat] = WeakValueDictionary()


def keep_repeat(call: Call, problem: Problem) -> None:
    """Keeps what repeats a plain call that has just run, if anything can."""
    backend = repeater_of(call)
    if backend and call.scoring.sink_logits is None and not call.scoring.inputs:
        repeat = repeats[call.signature] = backend.repeat(problem)
        problem.work.derive(_RecentRepeats, lambda: _RecentRepeats(maxlen=_MAX_RECENT)).append(repeat)


def keep_last(text: str, number: int) -> LastWorkload:
    """Returns an object that, for as long as it lives, keeps that layer's last workload."""
    return _of_layers.setdefault((text, number), LastWorkload())


def workload_of(call: Call) -> Workload:
    """Returns the call's workload, which is made if no equal call has left one. It checks the inputs."""
    pattern = call.pattern
    batch = call.batch
    queries = call.q.shape[2]
    input_names = call.batch_inputs
    call.watch_inputs()
    if batch.parents is not None:  # here, since another layer may have read the batch already
        check_takes_trees(pattern.layer)
    if pattern.input_axes:
        call.check_input_shapes(queries, call.k.shape[2])
    handle = batch.handle if batch.arrays or input_names else None
    batch_key = _batch_key(call, input_names, handle)
    # A workload may hold another spelling of the pattern, and the reference must read this one.
    key = pattern if call.backend_name == "reference" else pattern.identity, batch_key
    work = find_workload(key, lambda: Workload(pattern.layer, _tokens_of(call, batch_key, key)))
    if pattern.table_readers:
        all_queries = CallQueries(queries, work.batch.extra_keys)
        check_one_reading(pattern.table_readers, call.table_rows(), all_queries, lambda: work.batch.queries)

    if handle is not None:
        _of_handles.setdefault(handle.untyped_storage(), set()).add(work)
    if handle is None or batch.shares_plans:
        recent = by_shape if handle is None else by_content
        recent.keep(work)
        last = _of_layers.get((pattern.text, pattern.layer.number))
        if last is not None:
            last.work = work
    return work


def find_workload(key: Hashable, make: Callable[[], Workload]) -> Workload:
    """Returns the workload that something still keeps under that key, or else a new one."""
    return _workloads.get(key) or _workloads.setdefault(key, make())


def _batch_key(call: Call, input_names: tuple[str, ...], handle: Tensor | None) -> Hashable:
    """Returns a key for the call's sizes and, if it has a `handle`, for the contents of its arrays."""
    pattern = call.pattern
    batch_size, heads, queries, _ = call.q.shape
    rows = batch_size if pattern.reads_row else 1
    key: Hashable = call.k.shape[2], queries, heads, pattern.layer.causal, pattern.layer.cross, rows
    if handle is not None:
        digest = handle.numpy()[:-1].tobytes()
        key = key, batch_size, input_names, *map(pattern.input_axes.get, input_names), digest
    if "query_mask" in call.batch.arrays or "query_document_ids" in call.batch.arrays:
        key = key, pattern.text  # the whole layer, its score too, decides where such queries may lie
    return key


def _tokens_of(call: Call, batch_key: Hashable, workload_key: Hashable) -> Batch:
    """Returns the call's numbered tokens, which layers that read the same inputs share."""
    layer = call.pattern.layer
    reads = layer.inputs_for(Use.TOKEN), layer.inputs_for(Use.INDEX)
    # The layer itself decides whether `b` tells the rows apart.
    key = batch_key, reads, workload_key if call.pattern.reads_row else None
    tokens = _batches.get(key)
    if tokens is None:
        batch_size, heads, queries, _ = call.q.shape
        tokens = read_batch(
            layer,
            call.k.shape[2],
            queries=queries,
            heads=heads,
            batch_size=batch_size,
            for_kernels=True,
            **call.batch.keywords(call.batch_inputs),
        )
        _batches[key] = tokens
    return tokens


def clear() -> None:
    """Makes every later call plan afresh."""
    for cache in (_workloads, _batches, repeats, by_shape._entries, by_content._entries):
        cache.clear()


def choose(call: Call) -> list[Tensor]:
    """Returns the blocks that each `top` chooses in a call without a cache, as a table of links."""
    q = call.q.detach().resolve_neg()
    k = call.k.detach().resolve_neg()
    candidates = partial(top.all_blocks, workload_of(call), k, q.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        return [top.choose(node, call.backend, q, k.shape[2], candidates) for node in call.pattern.tops]


def can_be_captured(call: Call) -> bool:
    """Returns whether `torch.compile` may put the call in a CUDA graph: shapes alone fix its launches."""
    # An exported program does not know yet where its tensors will lie.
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
    """Returns whether that backend runs that pattern with no look at any tensor's values from the host."""
    if (registry.fastest(device, dtype) if backend == "auto" else backend) not in ("triton", "cpu"):
        return False
    pattern = pattern_of(text, 0)
    if not (pattern.link_inputs or pattern.tops):
        return True
    # If some pair could raise, the host looks whether the call's links lead to it.
    known = position_ranges(MAX_TOKENS)
    return pattern.score is None and not any(possible_faults(pattern.layer.predicate, known))
