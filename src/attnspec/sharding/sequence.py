"""One sequence that a team shares: who holds which tokens, and the arrays that describe them all."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from attnspec.compiler.batch import Ints, per_token, real_tokens
from attnspec.runtime import dispatch
from attnspec.sharding.assignment import Assignment
from attnspec.sharding.schedule import Schedule
from attnspec.sharding.team import Team, Vote, digest

_SCHEDULES_PER_LAYER = 2


def as_array(value: Any) -> Any:
    return dispatch.to_numpy(torch.as_tensor(value))


def describe(array: Ints) -> str:
    return f"shape {array.shape} with hash {digest(np.ascontiguousarray(array)):016x}"


class SharedSequence:
    def __init__(self, team: Team, assignment: Assignment) -> None:
        self.team = team
        self.assignment = assignment
        self.positions = assignment.positions(team.rank)
        self._schedules: dict[Hashable, OrderedDict[Hashable, Schedule]] = defaultdict(OrderedDict)
        self._calls = 0

    def declare(self, vote: Vote, batch_size: int, given: Mapping[str, Any]) -> dict[str, Ints]:
        """Check per-token arrays, each of all tokens or of this rank's, and put them to the vote."""
        n, share = self.assignment.n, len(self.positions)
        vote.facts |= {"n": n, "the assignment": self.assignment.name, "calls so far": self._calls}
        arrays = {}
        for name, value in given.items():
            vote.facts[name] = None
            if value is None:
                continue
            array = as_array(value)
            if array.ndim != 2 or len(array) not in (1, batch_size) or array.shape[1] not in (n, share):
                raise ValueError(
                    f"{name} has shape {array.shape}; expected {(batch_size, share)} for this rank's tokens, "
                    f"or {(batch_size, n)} for all"
                )
            shape = batch_size, array.shape[1]
            array = per_token(name, real_tokens(array, shape) if name == "attention_mask" else array, shape)
            # With one token, the rank that holds it cannot tell its share from the whole.
            arrays[name] = array[:, :share] if n == 1 else array
            vote.facts[name] = describe(array) if self._is_whole(array) else f"a share of {len(array)} rows"
        vote.content = digest(*(np.ascontiguousarray(x) for x in arrays.values() if not self._is_whole(x)))
        return arrays

    def completed(self, arrays: Mapping[str, Ints]) -> dict[str, Ints]:
        """Declared arrays for the whole sequence, once the vote has passed."""
        return {name: x if self._is_whole(x) else self._gather(x) for name, x in arrays.items()}

    def schedule(self, layer: Hashable, call: Hashable, make: Callable[[], Schedule]) -> Schedule:
        """Making a schedule takes all ranks, so all must forget alike: by count, and never by size."""
        recent = self._schedules[layer]
        if call not in recent:
            recent[call] = make()
        recent.move_to_end(call)
        if len(recent) > _SCHEDULES_PER_LAYER:
            recent.popitem(last=False)
        return recent[call]

    def count_call(self) -> int:
        self._calls += 1
        return self._calls

    def _is_whole(self, array: Ints) -> bool:
        return array.shape[1] == self.assignment.n != 1

    def _gather(self, own: Ints) -> Ints:
        shares = self.assignment.shares
        padded = torch.from_numpy(np.pad(own, ((0, 0), (0, shares[0] - own.shape[1])))).contiguous()
        whole = np.empty((len(own), self.assignment.n), np.int64)
        for rank, part in enumerate(self.team.gather(padded.to(self.team.control_device))):
            whole[:, self.assignment.positions(rank)] = dispatch.to_numpy(part)[:, : shares[rank]]
        return whole
