"""Keeps what the layers of a sharded stack have in common: the tokens' owners, the batches and the calls.

A rank's tokens are its **share**. A **batch** here is a call's padding, document ids and integer inputs
(`runtime/batch.py`), and each of those arrays may cover the share or the **whole** sequence. Planning needs
them whole. So when the ranks have agreed on a batch (see `group.py`), they gather its arrays once, and keep
them with the schedules (`schedule.py`) that they make from them.
"""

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
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from attnspec import stored
from attnspec.backends.upload import to_device
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints, integers, parent_slots, real_tokens
from attnspec.compiler.inputs import slot_axes
from attnspec.compiler.layout import Layout
from attnspec.dsl import as_layout
from attnspec.runtime import compat
from attnspec.runtime.batch import NO_ARRAYS, PreparedBatch, snapshot, to_numpy
from attnspec.sharding.group import Agreement, Facts, RankGroup, digest
from attnspec.sharding.partition import Assignment, assign
from attnspec.sharding.schedule import RankSchedule

_TOKEN_ARRAYS = "attention_mask", "document_ids", "parents"
_SCHEDULES_PER_PATTERN = 2  # how many are kept for batches that `attnspec.prepare` did not make
_MOST_CALLS = 2**16  # how many are logged; far fewer await a backward pass, even in a deep pipeline


@dataclass(eq=False)
class SharedBatch:
    """A batch that all ranks have agreed on."""

    number: int  # how many batches the ranks had agreed on before
    identity: Hashable  # equal for two batches whose arrays are equal on all ranks
    whole: PreparedBatch | None = None  # with arrays for all tokens, once they have been gathered
    agreed_calls: set[str] = field(default_factory=set)  # the facts of the calls that were made with it
    schedules: dict[Hashable, RankSchedule] = field(default_factory=dict)


class SharedSequence:
    """One rank's view of the sequence. Its methods name an array as messages do, such as "input 'topic'"."""

    def __init__(self, group: RankGroup, assignment: Assignment, layout: Layout) -> None:
        self.group = group
        self.assignment = assignment
        self.positions = assignment.positions(group.rank)
        self.calls = CallLog()
        self._layout = layout
        self._token_axes, self._tables_by_slot = _find_token_axes(layout)
        self._batches: WeakKeyDictionary[PreparedBatch, SharedBatch] = WeakKeyDictionary()
        self._batch_numbers = count()
        # For each pattern, with the least recently used first.
        self._recent_schedules: dict[Hashable, OrderedDict[Hashable, RankSchedule]] = defaultdict(OrderedDict)

    def __deepcopy__(self, memo: object) -> Self:
        """Returns itself: copies of a model talk over one process group, so they count calls together."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        arguments = self.group.process_group, str(self._layout), self.assignment.n, self.group.size
        return stored.call, ("shared sequence", *arguments)

    @contextmanager
    def agreement(self, step: str, is_repeat: bool = False) -> Iterator[Agreement]:
        """Opens a `RankGroup.agreement`, and adds facts that tell this sequence from others on the group."""
        with self.group.agreement(step, is_repeat) as agreement:
            yield agreement
            agreement.facts |= {
                "n": self.assignment.n,
                "the assignment": self.assignment.name,
                "calls so far": self.calls.count,
            }

    def share_axis(self, label: str, shape: Sequence[int]) -> int | None:
        """Returns the axis on which an array covers this rank's tokens only, or None if it is whole."""
        n = self.assignment.n
        share = len(self.positions)
        if label in self._tables_by_slot:  # (…, tokens, links)
            token_axes = {max(len(shape) - 2, 0)}
        else:
            token_axes = self._token_axes.get(label, set())
        if all(axis < len(shape) and shape[axis] in (n, share) for axis in token_axes):
            # With one token, the rank that holds it cannot tell its share from the whole. So all take shares.
            share_axes = [axis for axis in token_axes if shape[axis] != n or n == 1]
            if len(share_axes) <= 1 or n <= 1:
                return min(share_axes, default=None)
        raise ValueError(
            f"{label} has shape {tuple(shape)}; expected {n} entries on "
            f"axis {' and '.join(map(str, sorted(token_axes)))} for all tokens, "
            f"or on one such axis {share} for this rank's"
        )

    def gather(self, share: Tensor, axis: int) -> Tensor:
        """Returns the whole tensor, of which each rank has its share along that axis."""
        sizes = self.assignment.shares
        share = share.movedim(axis, 0)
        padded = share.new_zeros((sizes[0], *share.shape[1:]))  # rank 0's is the longest
        padded[: len(share)] = share
        whole = share.new_empty((self.assignment.n, *share.shape[1:]))
        for rank, part in enumerate(self.group.gather(padded)):
            whole[self.assignment.positions(rank)] = part[: sizes[rank]]
        return whole.movedim(0, axis)

    def find_batch(self, batch: PreparedBatch) -> SharedBatch | None:
        """Returns what is known of this very object, if the ranks have agreed on it before."""
        return self._batches.get(batch)

    def describe_batch(self, agreement: Agreement, batch: PreparedBatch) -> str:
        """Adds the batch's arrays to an agreement that is under way. Returns a summary for `accept_batch`.

        Whole arrays must be equal on all ranks. Shares differ, so their hash goes in the rank's own number.
        """
        facts: Facts = dict.fromkeys(_TOKEN_ARRAYS)
        facts["whether attnspec.prepare made the batch"] = not batch.shares_plans
        hash_of_shares = hashlib.sha256()
        for label, array in _arrays_of(batch).items():
            axis = self.share_axis(label, array.shape)
            facts[label] = describe_shape(array.shape, axis)
            if axis is None:
                facts[label] = f"{facts[label]} with hash {digest(array.tobytes()):016x}"
            else:
                hash_of_shares.update(array.take(range(len(self.positions)), axis).tobytes())
        agreement.facts |= facts
        agreement.number = digest(hash_of_shares.digest())
        return repr(facts)

    def accept_batch(self, agreement: Agreement, batch: PreparedBatch, summary: str) -> SharedBatch:
        """Remembers a batch, once the agreement that `describe_batch` added it to has been reached."""
        shared = SharedBatch(next(self._batch_numbers), (summary, agreement.all_numbers))
        if batch is NO_ARRAYS:  # it stands for every call without arrays, and those are checked in full
            return shared
        return self._batches.setdefault(batch, shared)

    def whole_batch(self, batch: PreparedBatch, shared: SharedBatch) -> PreparedBatch:
        """Returns the batch with arrays for all tokens. The first call gathers them, and takes all ranks."""
        if shared.whole is None:
            arrays = _arrays_of(batch)
            for label, array in arrays.items():
                axis = self.share_axis(label, array.shape)
                if axis is not None:
                    share = to_device(array.astype(np.int64), self.group.control_device)
                    arrays[label] = to_numpy(self.gather(share, axis))
            if batch.attention_mask is not None and batch.attention_mask.is_floating_point():
                # A whole mask of floating zeros is refused later, as it was meant to be added to the scores.
                arrays["attention_mask"] = arrays["attention_mask"].astype(float)
            inputs = {name: arrays[input_label(name)] for name in batch.inputs}
            shared.whole = snapshot({name: arrays[name] for name in batch.arrays}, inputs)
        return shared.whole

    def schedule(
        self,
        batch: PreparedBatch,
        shared: SharedBatch,
        pattern: Hashable,
        sizes: Hashable,
        make: Callable[[], RankSchedule],
    ) -> RankSchedule:
        """Returns the schedule for that batch, pattern and sizes, and calls `make` only if none is kept.

        Making a schedule takes all ranks. So all must forget alike: by count, and never by size in bytes.
        """
        if (pattern, sizes) not in shared.schedules:
            recent = self._recent_schedules[pattern]
            key = sizes, shared.identity
            schedule = recent.pop(key, None) or make()
            shared.schedules[pattern, sizes] = schedule
            if batch.shares_plans:  # it was made from one call's keywords, and the next may have equal ones
                recent[key] = schedule
            if len(recent) > _SCHEDULES_PER_PATTERN:
                recent.popitem(last=False)
        return shared.schedules[pattern, sizes]


def input_label(name: str) -> str:
    """Returns an input's name as messages give it. No such label can equal that of the mask or the ids."""
    return f"input '{name}'"


def describe_shape(shape: Sequence[int], share_axis: int | None) -> str:
    """Returns a shape in words that are the same on all ranks, though their shares may differ in length."""
    if share_axis is None:
        return f"shape {tuple(shape)}"
    sizes = ["a share" if axis == share_axis else str(size) for axis, size in enumerate(shape)]
    return f"shape ({', '.join(sizes)})"


def _find_token_axes(layout: Layout) -> tuple[dict[str, set[int]], set[str]]:
    """Returns each array's axes of tokens, and the tables of links that always have a row for each slot."""
    token_axes = {name: {1} for name in _TOKEN_ARRAYS}
    is_by_slot: dict[str, bool] = {}
    distinct = {(id(layer.pattern), id(layer.options.score)): layer for layer in layout}
    for layer in distinct.values():
        for name, axes in layer.input_axes.items():
            token_axes.setdefault(input_label(name), set()).update(slot_axes(axes))
        for node in ir.walk(layer.predicate):
            if type(node) is ir.Links:  # and not its subclass `Top`
                is_by_slot[node.table] = node.by_slot and is_by_slot.get(node.table, True)
    return token_axes, {input_label(name) for name, always in is_by_slot.items() if always}


def _arrays_of(batch: PreparedBatch) -> dict[str, Ints]:
    """Returns the batch's arrays, checked and on the host, by their labels."""
    batch.refuse_query_arrays("a context-parallel layer")
    arrays = {}
    mask = to_numpy(batch.attention_mask)
    if mask is not None:
        if mask.ndim == 2 and mask.any():  # one rank's share may be all padding
            real_tokens(mask, mask.shape)  # raises unless it holds only 0 and 1
        arrays["attention_mask"] = mask.astype(np.int64)
    if batch.document_ids is not None:
        arrays["document_ids"] = integers("document_ids", to_numpy(batch.document_ids))
    if batch.parents is not None:
        arrays["parents"] = parent_slots(to_numpy(batch.parents))
    for name, tensor in sorted(batch.inputs.items()):
        label = input_label(name)
        array = to_numpy(tensor)
        arrays[label] = array if array.dtype == bool else integers(label, array)
    return arrays


def _restore(process_group: ProcessGroup | None, text: str, n: int, ranks: int) -> SharedSequence:
    """Makes a sequence from what `SharedSequence.__reduce__` has stored."""
    layout = as_layout(text)
    return restore(process_group, layout, assign(layout, n, ranks))


def restore(process_group: ProcessGroup | None, layout: Layout, assignment: Assignment) -> SharedSequence:
    """Returns a sequence that was pickled on any rank, as this process's rank sees it."""
    group = RankGroup(process_group)
    if group.size != assignment.ranks:
        raise ValueError(
            f"this stack was sharded over {assignment.ranks} ranks, and the group has {group.size}"
        )
    return SharedSequence(group, assignment, layout)


class _FirstRun(NamedTuple):
    """A call that was made inside a reentrant checkpoint."""

    next_node: int  # autograd's count of its nodes at that time, which may differ between ranks
    number: int  # of the call, which is the same on all ranks


class CallLog:
    """Numbers the calls of a stack's layers, so that ranks can tell which one a backward pass is for.

    A backward pass normally goes by the number of its forward call. Reentrant activation checkpointing hides
    that: it calls the layer again during backward, and the new call has the same number on all ranks,
    whichever micro-batch they are at. So ranks also compare which earlier call is being run again.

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
        if compat.running_node() is None:
            self._end_backward_pass()  # one that raised has not said so itself
            # Torch turns off forward-mode gradients inside an `autograd.Function`, such as a checkpoint.
            if compat.CAN_DATE_CALLS and not compat.is_forward_grad_enabled():
                self._add_first_run()
        elif self._backward_pass is None:
            self._backward_pass = compat.running_backward_pass()
            compat.after_backward_pass(self._end_backward_pass)
        return self.count

    def being_run_again(self) -> int | None:
        """Returns the number of the first call of the reentrant checkpoint whose backward runs, if any."""
        node = compat.running_node()
        if node is None or not self._first_runs:
            return None
        # A checkpoint inside another has a backward pass of its own. Its node may have been numbered by
        # another thread, and the outer checkpoint has been compared already.
        if self._backward_pass not in (None, compat.running_backward_pass()):
            return None
        index = bisect_right(self._first_runs, compat.node_number(node), key=attrgetter("next_node"))
        return self._first_runs[index].number if index < len(self._first_runs) else None

    def _add_first_run(self) -> None:
        if threading.current_thread() is not self._thread:  # each thread numbers its nodes from 0
            self._thread = threading.current_thread()
            self._first_runs.clear()
        self._first_runs.append(_FirstRun(compat.next_node_number(), self.count))

    def _end_backward_pass(self) -> None:
        self._backward_pass = None
