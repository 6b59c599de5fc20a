"""A layer on one batch, with its plan and whatever backends derive from it, and a cache of those."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Protocol, TypeVar

from attnspec.compiler.batch import Batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Plan
from attnspec.compiler.planner import build_plan


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Derived = TypeVar("Derived", bound=Sized)

_OBJECT_BYTES = 8192  # roughly the Python objects around a workload's arrays


class Workload:
    """Which queries see which keys. Layers that differ in options alone share one, so read none here."""

    def __init__(self, layer: Layer, batch: Batch) -> None:
        self.layer = layer
        self.batch = batch
        self.nbytes = batch.nbytes + _OBJECT_BYTES
        self.on_growth: Callable[[], None] = lambda: None
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def plan(self) -> Plan:
        """Made on first use: the reference never asks for it."""
        return self.derive(Plan, lambda: build_plan(self.layer, self.batch))

    def derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """`make()`, computed once and kept with the workload: tile lists, copies on a device."""
        if key not in self._derived:
            made = make()
            if self._derived.setdefault(key, made) is made:
                self.nbytes += made.nbytes
                self.on_growth()
        return self._derived[key]


class WorkloadCache:
    """The most recently used workloads, within `limit` bytes. The newest stays, whatever its size."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._entries: OrderedDict[Hashable, Workload] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Workload]) -> Workload:
        with self._lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return found
        made = make()
        made.on_growth = self._trim
        with self._lock:
            found = self._entries.setdefault(key, made)
        self._trim()
        return found

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(entry.nbytes for entry in self._entries.values())

    def _trim(self) -> None:
        with self._lock:
            total = sum(entry.nbytes for entry in self._entries.values())
            while len(self._entries) > 1 and (total > self.limit or len(self._entries) > _MAX_ENTRIES):
                total -= self._entries.popitem(last=False)[1].nbytes


_MAX_ENTRIES = 1024  # bounds the time that trimming takes
