"""One sequence that a process group shares: who holds which tokens, and what ranks know of each batch."""

from __future__ import annotations

import hashlib
import threading
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints, integers, real_tokens
from attnspec.compiler.inputs import slot_axes
from attnspec.compiler.layout import Layout
from attnspec.dsl import as_layout
from attnspec.runtime.batch import NO_ARRAYS, PreparedBatch, snapshot, to_numpy
from attnspec.sharding.assignment import Assignment, assign
from attnspec.sharding.group import ConsistencyCheck, Group, digest
from attnspec.sharding.schedule import Schedule

_MOST_CALLS = 2**16  # that are remembered; far fewer await a backward pass, even in a deep pipeline


class _FirstRun(NamedTuple):
    """A call that was made inside a reentrant checkpoint."""

    next_node: int  # autograd's count of its nodes at that time, which may differ between ranks
    number: int  # of the call, which is the same on all ranks


class CallLog:
    """Counts calls, and finds the one that a checkpoint is running again.

    Autograd numbers its nodes as it makes them, and makes a reentrant checkpoint's node just before it runs
    the checkpoint's body. So that body's first call is the first one that was logged after the node.
    """

    def __init__(self) -> None:
        self.count = 0
        self._first_runs: deque[_FirstRun] = deque(maxlen=_MOST_CALLS)
        self._thread: threading.Thread | None = None  # the one that made those calls
        self._backward_pass: int | None = None  # the outermost one that is running calls again

    def add(self) -> int:
        """Logs a call that the ranks have agreed on, and returns its number."""
        self.count += 1
        if torch._C._current_autograd_node() is None:
            self._end_backward_pass()  # one that raised has not said so itself
            # Torch turns off forward-mode gradients inside an `autograd.Function`, such as a checkpoint.
            if not torch._C._is_fwd_grad_enabled():
                self._add_first_run()
        elif self._backward_pass is None:
            self._backward_pass = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward_pass)
        return self.count

    def being_run_again(self) -> int | None:
        """Returns the number of the first call of the reentrant checkpoint whose backward runs, if any."""
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        # A checkpoint inside another has a backward pass of its own. Its node may have been numbered by
        # another thread, and the outer checkpoint has been compared already.
        if self._backward_pass not in (None, torch._C._current_graph_task_id()):
            return None
        index = bisect_right(self._first_runs, node._sequence_nr(), key=attrgetter("next_node"))
        return self._first_runs[index].number if index < len(self._first_runs) else None

    def _add_first_run(self) -> None:
        if threading.current_thread() is not self._thread:  # each thread numbers its nodes from 0
            self._thread = threading.current_thread()
            self._first_runs.clear()
        self._first_runs.append(_FirstRun(torch.autograd._get_sequence_nr(), self.count))

    def _end_backward_pass(self) -> None:
        self._backward_pass = None


_SCHEDULES_PER_LAYER = 2


@dataclass(eq=False)
class SharedBatch:
    """A batch that all ranks have agreed on."""

    number: int  # how many batches the ranks had agreed on before
    identity: Hashable  # of the arrays on all ranks
    whole: PreparedBatch | None = None  # with arrays for all tokens, once they have been gathered
    checked: set[str] = field(default_factory=set)  # the facts of the calls that were agreed on
    schedules: dict[Hashable, Schedule] = field(default_factory=dict)


class SharedSequence:
    def __init__(self, group: Group, assignment: Assignment, layout: Layout) -> None:
        self.group = group
        self.assignment = assignment
        self.positions = assignment.positions(group.rank)
        self._layout = layout
        self._token_axes: dict[str, set[int]] = {"attention_mask": {1}, "document_ids": {1}}
        by_slot: dict[str, bool] = {}
        for layer in {(id(layer.pattern), id(layer.options.score)): layer for layer in layout}.values():
            for name, axes in layer.input_axes.items():
                self._token_axes.setdefault(f"input '{name}'", set()).update(slot_axes(axes))
            for node in ir.walk(layer.predicate):
                if type(node) is ir.Links:
                    by_slot[node.table] = node.by_slot and by_slot.get(node.table, True)
        self._by_slot = {f"input '{name}'" for name, always in by_slot.items() if always}
        self._batches: WeakKeyDictionary[PreparedBatch, SharedBatch] = WeakKeyDictionary()
        self._recent: dict[Hashable, OrderedDict[Hashable, Schedule]] = defaultdict(OrderedDict)
        self.calls = CallLog()
        self._batch_numbers = count()

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a model talk over one process group, so they count their calls together."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        arguments = self.group.process_group, str(self._layout), self.assignment.n, self.group.size
        return stored.call, ("shared sequence", *arguments)

    @contextmanager
    def agreement(self, step: str, is_repeat: bool = False) -> Iterator[ConsistencyCheck]:
        with self.group.agreement(step, is_repeat) as check:
            yield check
            check.facts |= {"n": self.assignment.n, "the assignment": self.assignment.name}
            check.facts |= {"calls so far": self.calls.count}

    def known(self, batch: object) -> SharedBatch | None:
        return self._batches.get(batch) if isinstance(batch, PreparedBatch) else None

    def share_axis(self, what: str, shape: Sequence[int]) -> int | None:
        """The axis on which an array has entries for this rank's tokens only; None if it is whole."""
        n, share = self.assignment.n, len(self.positions)
        token_axes = {max(len(shape) - 2, 0)} if what in self._by_slot else self._token_axes.get(what, set())
        # With one token, the rank that holds it cannot tell its share from the whole.
        axes = [axis for axis in token_axes if axis >= len(shape) or not shape[axis] == n != 1]
        if any(axis >= len(shape) or shape[axis] not in (n, share) for axis in axes) or len(axes) > 1 < n:
            raise ValueError(
                f"{what} has shape {tuple(shape)}; expected {n} entries on "
                f"axis {' and '.join(map(str, sorted(token_axes)))} for all tokens, "
                f"or on one such axis {share} for this rank's"
            )
        return min(axes, default=None)

    def gather(self, own: Tensor, axis: int) -> Tensor:
        """The whole of which each rank has its share."""
        shares, own = self.assignment.shares, own.movedim(axis, 0)
        padded = own.new_zeros((shares[0], *own.shape[1:]))
        padded[: len(own)] = own
        whole = own.new_empty((self.assignment.n, *own.shape[1:]))
        for rank, part in enumerate(self.group.gather(padded)):
            whole[self.assignment.positions(rank)] = part[: shares[rank]]
        return whole.movedim(0, axis)

    def describe(self, check: ConsistencyCheck, batch: PreparedBatch) -> str:
        """Add the batch's arrays, of all tokens or of this rank's, to the check. Returns their summary."""
        facts: dict[str, Any] = dict.fromkeys(("attention_mask", "document_ids"))
        facts["whether attnspec.prepare made the batch"] = not batch.shares_plans
        shares = hashlib.sha256()
        for name, array in self._arrays(batch).items():
            if (axis := self.share_axis(name, array.shape)) is not None:
                facts[name] = describe_share(array.shape, axis)
                shares.update(array.take(range(len(self.positions)), axis).tobytes())
            else:
                facts[name] = f"shape {array.shape} with hash {digest(array.tobytes()):016x}"
        check.facts |= facts
        check.own = digest(shares.digest())
        return repr(facts)

    def accept(self, check: ConsistencyCheck, batch: PreparedBatch, summary: str) -> SharedBatch:
        """Once the check that described the batch has passed."""
        shared = SharedBatch(next(self._batch_numbers), (summary, check.everyones))
        return shared if batch is NO_ARRAYS else self._batches.setdefault(batch, shared)

    def whole(self, batch: PreparedBatch, shared: SharedBatch) -> PreparedBatch:
        if shared.whole is None:
            arrays = self._arrays(batch)
            for name, array in arrays.items():
                if (axis := self.share_axis(name, array.shape)) is not None:
                    own = torch.from_numpy(array.astype(np.int64)).to(self.group.control_device)
                    arrays[name] = to_numpy(self.gather(own, axis))
            if batch.attention_mask is not None and batch.attention_mask.is_floating_point():
                arrays["attention_mask"] = arrays["attention_mask"].astype(float)  # it may be additive
            inputs = {name: arrays[f"input '{name}'"] for name in batch.inputs}
            shared.whole = snapshot({name: arrays[name] for name in batch.arrays}, inputs)
        return shared.whole

    def schedule(
        self,
        batch: PreparedBatch,
        shared: SharedBatch,
        layer: Hashable,
        sizes: Hashable,
        make: Callable[[], Schedule],
    ) -> Schedule:
        """Making a schedule takes all ranks, so all must forget alike: by count, and never by size."""
        if (layer, sizes) not in shared.schedules:
            recent, key = self._recent[layer], (sizes, shared.identity)
            shared.schedules[layer, sizes] = schedule = recent.pop(key, None) or make()
            if batch.shares_plans:
                recent[key] = schedule
            if len(recent) > _SCHEDULES_PER_LAYER:
                recent.popitem(last=False)
        return shared.schedules[layer, sizes]

    def _arrays(self, batch: PreparedBatch) -> dict[str, Ints]:
        batch.refuse_query_arrays("a context-parallel layer")
        arrays = {}
        if (mask := to_numpy(batch.attention_mask)) is not None:
            if mask.ndim == 2 and mask.any():  # one rank's share may be all padding
                real_tokens(mask, mask.shape)
            arrays["attention_mask"] = mask.astype(np.int64)
        if batch.document_ids is not None:
            arrays["document_ids"] = integers("document_ids", to_numpy(batch.document_ids))
        for name, value in sorted(batch.inputs.items()):
            what, array = f"input '{name}'", to_numpy(value)
            arrays[what] = array if array.dtype == bool else integers(what, array)
        return arrays


def describe_share(shape: Sequence[int], axis: int) -> str:
    """The same on all ranks, whose shares may differ in length."""
    return (
        "shape (" + ", ".join("a share" if at == axis else str(size) for at, size in enumerate(shape)) + ")"
    )


def _restore(process_group: Any, text: str, n: int, ranks: int) -> SharedSequence:
    layout = as_layout(text)
    return restore(process_group, layout, assign(layout, n, ranks))


def restore(process_group: Any, layout: Layout, assignment: Assignment) -> SharedSequence:
    """A sequence that was pickled, on this process's rank."""
    group = Group(process_group)
    if group.size != assignment.ranks:
        raise ValueError(
            f"this stack was sharded over {assignment.ranks} ranks, and the group has {group.size}"
        )
    return SharedSequence(group, assignment, layout)
