"""A layer on one batch, with its plan and whatever backends derive from it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from attnspec.compiler.batch import Batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Plan
from attnspec.compiler.planner.run_time import run_time_plan
from attnspec.compiler.simplify.forms import Extents, extents_of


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
        self.checked: WeakSet[object] = WeakSet()  # the compiled scores that raise on none of its pairs
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def plan(self) -> Plan:
        """Made on first use: the reference never asks for it."""
        return self.derive(Plan, lambda: run_time_plan(self.layer, self.batch))

    @cached_property
    def extents(self) -> Extents:
        """For scores. Positions are rounded up less than for plans, so that their products fit 32 bits."""
        return extents_of(self.batch, position_bits=10)

    def derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """`make()`, computed once and kept with the workload: tile lists, copies on a device."""
        if key not in self._derived:
            made = make()
            if self._derived.setdefault(key, made) is made:
                self.nbytes += made.nbytes
        return self._derived[key]
