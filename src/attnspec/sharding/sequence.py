"""One sequence that a process group shares: who holds which tokens, and what ranks know of each batch."""

from __future__ import annotations

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch

from attnspec.compiler.batch import Ints, integers, real_tokens
from attnspec.compiler.layout import Layout
from attnspec.dsl import as_layout
from attnspec.runtime.batch import NO_ARRAYS, PreparedBatch, snapshot, to_numpy
from attnspec.sharding.assignment import Assignment, assign
from attnspec.sharding.group import ConsistencyCheck, Group, digest
from attnspec.sharding.schedule import Schedule

_SCHEDULES_PER_LAYER = 2


@dataclass(eq=False)
class SharedBatch:
    """A batch that all ranks have agreed on."""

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
        readers = {layer.input_names: layer for layer in layout}.values()
        self._token_inputs = frozenset().union(*(layer.token_inputs for layer in readers))
        self._batches: WeakKeyDictionary[PreparedBatch, SharedBatch] = WeakKeyDictionary()
        self._recent: dict[Hashable, OrderedDict[Hashable, Schedule]] = defaultdict(OrderedDict)
        self._calls = 0
        self._history = 0  # a hash of the order of all calls so far

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a model talk over one process group, so they count their calls together."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.group.process_group, str(self._layout), self.assignment.n, self.group.size)

    @contextmanager
    def agreement(self, step: str) -> Iterator[ConsistencyCheck]:
        with self.group.agreement(step) as check:
            yield check
            check.facts |= {"n": self.assignment.n, "the assignment": self.assignment.name}
            check.facts |= {"calls so far": self._calls, "the order of their calls so far": self._history}

    def record(self, step: str) -> int:
        """Count a call that may have had no check of its own, so that the next check covers it."""
        self._calls += 1
        self._history = digest(f"{self._history} {step}".encode())
        return self._calls

    def known(self, batch: object) -> SharedBatch | None:
        return self._batches.get(batch) if isinstance(batch, PreparedBatch) else None

    def describe(self, check: ConsistencyCheck, batch: PreparedBatch, batch_size: int) -> str:
        """Add the batch's arrays, of all tokens or of this rank's, to the check. Returns their summary."""
        n, share = self.assignment.n, len(self.positions)
        facts: dict[str, Any] = dict.fromkeys(("attention_mask", "document_ids"))
        facts["whether attnspec.prepare made the batch"] = not batch.shares_plans
        shares = hashlib.sha256()
        for name, (array, is_per_token) in self._arrays(batch).items():
            if is_per_token and not (
                array.ndim == 2 and len(array) in (1, batch_size) and array.shape[1] in (n, share)
            ):
                raise ValueError(
                    f"{name} has shape {array.shape}; expected {(batch_size, share)} for this rank's tokens, "
                    f"or {(batch_size, n)} for all"
                )
            if is_per_token and not self._is_whole(array):
                facts[name] = f"a share of {len(array)} rows"
                shares.update(array[:, :share].tobytes())
            else:
                facts[name] = f"shape {array.shape} with hash {digest(array.tobytes()):016x}"
        check.facts |= facts
        check.own = digest(shares.digest())
        return repr(facts)

    def accept(self, check: ConsistencyCheck, batch: PreparedBatch, summary: str) -> SharedBatch:
        """Once the check that described the batch has passed."""
        shared = SharedBatch((summary, check.everyones))
        return shared if batch is NO_ARRAYS else self._batches.setdefault(batch, shared)

    def whole(self, batch: PreparedBatch, shared: SharedBatch) -> PreparedBatch:
        if shared.whole is None:
            arrays = {
                name: self._gather(array) if is_per_token and not self._is_whole(array) else array
                for name, (array, is_per_token) in self._arrays(batch).items()
            }
            if batch.attention_mask is not None and batch.attention_mask.is_floating_point():
                arrays["attention_mask"] = arrays["attention_mask"].astype(float)  # it may be additive
            inputs = {name: arrays[f"input '{name}'"] for name in batch.inputs}
            shared.whole = snapshot(arrays.get("attention_mask"), arrays.get("document_ids"), inputs)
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

    def _arrays(self, batch: PreparedBatch) -> dict[str, tuple[Ints, bool]]:
        """Each array in int64, and whether it has an entry for each token."""
        arrays = {}
        if (mask := to_numpy(batch.attention_mask)) is not None:
            if mask.ndim == 2 and mask.any():  # one rank's share may be all padding
                real_tokens(mask, mask.shape)
            arrays["attention_mask"] = mask.astype(np.int64), True
        if batch.document_ids is not None:
            arrays["document_ids"] = integers("document_ids", to_numpy(batch.document_ids)), True
        for name, value in sorted(batch.inputs.items()):
            what, array = f"input '{name}'", to_numpy(value)
            arrays[what] = (integers(what, array), True) if name in self._token_inputs else (array, False)
        return arrays

    def _is_whole(self, array: Ints) -> bool:
        """With one token, the rank that holds it cannot tell its share from the whole."""
        return array.shape[1] == self.assignment.n != 1

    def _gather(self, own: Ints) -> Ints:
        shares = self.assignment.shares
        padded = torch.from_numpy(np.pad(own, ((0, 0), (0, shares[0] - own.shape[1])))).contiguous()
        whole = np.empty((len(own), self.assignment.n), np.int64)
        for rank, part in enumerate(self.group.gather(padded.to(self.group.control_device))):
            whole[:, self.assignment.positions(rank)] = to_numpy(part)[:, : shares[rank]]
        return whole


def _restore(process_group: Any, text: str, n: int, ranks: int) -> SharedSequence:
    group, layout = Group(process_group), as_layout(text)
    if group.size != ranks:
        raise ValueError(f"this stack was sharded over {ranks} ranks, and the group has {group.size}")
    return SharedSequence(group, assign(layout, n, ranks), layout)
