"""`attnspec tune`: times tile shapes for one layer on the triton backend, and checks each winner's results.

A **shape** is the size of a kernel's tiles, with its warps and stages. `backends/triton/tuning.py` has the
built-in ones, and `winners.py` beside it stores those that beat them. Each kernel has a **race**, in which
**rivals** are timed against the best so far. A last race decides whether `auto` should hand the call to
torch's SDPA. No rival wins unless it agrees with the reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from triton import OutOfResources
from triton.testing import do_bench

from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.tuning import Kernel, Shape
from attnspec.backends.triton.winners import Direction, Key, Winner
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.module import compile
from attnspec.testing.case import Case
from attnspec.testing.comparison import ILL_CONDITIONED, Difference, Expected, check_numbers
from attnspec.testing.subject import CallArguments, Subject

_LEAST_GAIN = 0.97  # a rival must take at most this share of the time, or the gain may be noise
_RAGGED_LENGTH = 333  # it ends inside a tile of every size


@dataclass(frozen=True)
class Race:
    """One choice, with the time of the forward or the backward pass before and after it."""

    of: str  # a kernel, or "SDPA forward" or "SDPA backward"
    winner: str
    before_ms: float
    after_ms: float


@dataclass
class Outcome:
    """What tuning one layer found. `key` says which calls the winner is stored for."""

    key: Key
    winner: Winner = field(default_factory=Winner)
    races: list[Race] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # rivals that crashed or gave wrong results


def tune_layer(
    layer: Layer, case: Case, arrays: dict[str, Any], device: torch.device, progress: Callable[[str], None]
) -> Outcome:
    """Runs every race for the layer, and returns the winners. `arrays` are as for `timing.measure`.

    Raises `Difference` if even the built-in shapes are wrong.
    """
    tuner = _Tuner(CallArguments.of(layer, case, {"attention_mask": None, **arrays}), device, progress)
    for kernel in winners.KERNELS:
        tuner.race_shapes(kernel)
    tuner.race_sdpa()
    return tuner.outcome


def shape_text(shape: Shape) -> str:
    return f"{shape.held}×{shape.streamed}, {shape.warps} warps, {shape.stages} stages"


class _Tuner:
    """Holds one call's tensors and expected results, and gathers the races in `outcome`."""

    def __init__(self, call: CallArguments, device: torch.device, progress: Callable[[str], None]) -> None:
        self.call = call
        self.device = device
        self.progress = progress
        self.layers = {name: compile(call.layer, backend=name)[0] for name in ("triton", "auto")}
        self.leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (call.q, call.k, call.v)]
        self.keywords = call.keywords(device)

        progress("the reference")
        self.expected = [Expected(call, lse=False)]
        if not self.expected[0].is_well_conditioned:
            raise ValueError(
                f"layer {call.layer.number} cannot be compared with the reference: {ILL_CONDITIONED}"
            )
        # A winner will serve other batches too, so it is also checked with padding and documents.
        ragged = replace(
            call.case, length=_RAGGED_LENGTH, padding=((0, 0, 5),), documents=((0, _RAGGED_LENGTH // 2),)
        )
        with suppress(PatternError):  # the pattern may take only its own length, or only real inputs
            expected = Expected(CallArguments.of(call.layer, ragged.for_layer(call.layer)), lse=False)
            expected.raise_faults()
            self.expected.append(expected)

        progress("the built-in shapes")
        with winners.trying(Winner()) as trial:
            self._check("triton", self.expected[0])
        assert trial.key is not None
        self.outcome = Outcome(trial.key)

    def race_shapes(self, kernel: Kernel) -> None:
        """Keeps the fastest of the kernel's shapes that is right, if it clearly beats the built-in choice."""
        direction: Direction = "forward" if kernel == "forward" else "backward"
        best = self.outcome.winner
        times = self._search(kernel, direction)
        # Timed after the search, when the GPU is as warm as it will be for the rivals' second timing.
        before = self._time(direction, best)
        for shape in sorted(times, key=times.__getitem__):
            if times[shape] > _LEAST_GAIN * before:
                break
            rival = self._with_shape(kernel, shape)
            after = self._time(direction, rival)  # the least of many times is partly luck
            if after <= _LEAST_GAIN * before and self._is_right(f"{kernel} with {shape_text(shape)}", rival):
                self.outcome.winner = rival
                self.outcome.races.append(Race(kernel, shape_text(shape), before, after))
                return
        self.outcome.races.append(Race(kernel, "built in", before, before))

    def race_sdpa(self) -> None:
        """Keeps the call from SDPA, where `auto` would hand it over and our kernels are clearly faster."""
        self.progress("SDPA")
        tiles = self.outcome.winner
        with winners.trying(tiles) as trial:
            self._pass("backward", "auto")()
        if not trial.offered_to_sdpa:
            return
        directions = sorted(trial.offered_to_sdpa, reverse=True)
        theirs = {direction: self._time(direction, tiles, "auto") for direction in directions}
        ours = {direction: self._time(direction, tiles) for direction in directions}
        beaten = [direction for direction in directions if ours[direction] <= _LEAST_GAIN * theirs[direction]]
        if not self._is_right("SDPA", tiles._replace(beats_sdpa=tuple(beaten)), "auto"):
            beaten = directions
        self.outcome.winner = tiles._replace(beats_sdpa=tuple(beaten))
        for direction in directions:
            name, times = ("our kernels", ours) if direction in beaten else ("SDPA", theirs)
            self.outcome.races.append(Race(f"SDPA {direction}", name, theirs[direction], times[direction]))

    def _search(self, kernel: Kernel, direction: Direction) -> dict[Shape, float]:
        """Times the built-in shapes, and then those around the fastest, until the fastest stays the same."""
        case = self.call.case
        dim = max(case.head_dim, case.value_dim)
        choice = tuning.choose(kernel, tuning.describe(self.device), dim, self.call.q.itemsize, case.length)
        times: dict[Shape, float] = {}
        shapes = [*choice.shapes]
        center = None
        while True:
            for shape in shapes:
                if winners.is_possible(shape) and shape not in times:
                    times[shape] = self._time_shape(kernel, direction, shape)
            fastest = min(times, key=times.__getitem__, default=choice.shapes[0])
            if fastest == center:
                return times
            shapes = [*_neighbours(fastest)]
            center = fastest

    def _time_shape(self, kernel: Kernel, direction: Direction, shape: Shape) -> float:
        name = f"{kernel} with {shape_text(shape)}"
        self.progress(name)
        try:
            return self._time(direction, self._with_shape(kernel, shape))
        except OutOfResources:
            return math.inf
        except Exception as error:  # Triton's compiler has many kinds
            self.outcome.faults.append(f"{name} raises {type(error).__name__}: {error}")
            return math.inf

    def _with_shape(self, kernel: Kernel, shape: Shape) -> Winner:
        return Winner({**self.outcome.winner.shapes, kernel: shape})

    def _time(self, direction: Direction, winner: Winner, backend: str = "triton") -> float:
        """Returns the median time on the GPU in milliseconds. A first run, which compiles, does not count."""
        with winners.trying(winner):
            return float(do_bench(self._pass(direction, backend), return_mode="median"))

    def _pass(self, direction: Direction, backend: str) -> Callable[[], object]:
        """Returns a function that runs the forward pass, or the backward pass alone."""

        def forward() -> Tensor:
            return self.layers[backend](*self.leaves, **self.keywords)

        if direction == "forward":
            return forward
        out = forward()
        grad_out = torch.randn_like(out)
        return lambda: torch.autograd.grad(out, self.leaves, grad_out, retain_graph=True)

    def _is_right(self, name: str, winner: Winner, backend: str = "triton") -> bool:
        """Returns whether the winner runs and agrees with the reference. A wrong one is noted as a fault."""
        self.progress(f"checking {name}")
        try:
            with winners.trying(winner):
                for expected in self.expected:
                    self._check(backend, expected)
        except OutOfResources:
            return False
        except Difference as difference:
            self.outcome.faults.append(f"{name}: {difference}")
            return False
        return True

    def _check(self, backend: str, expected: Expected) -> None:
        check_numbers(Subject(backend, self.device, self.layers[backend]), expected)


def _neighbours(shape: Shape) -> Iterator[Shape]:
    """Yields the shapes that are one step away. Some are impossible."""
    held, streamed, warps, stages = shape
    yield Shape(2 * held, streamed, 8, stages)  # more rows need more registers, and so more warps
    yield Shape(held // 2, streamed, 4, stages)
    yield Shape(held, 2 * streamed, warps, stages)
    yield Shape(held, streamed // 2, warps, stages)
    yield Shape(held, streamed, 8 if warps == 4 else 4, stages)
    yield Shape(held, streamed, warps, stages + 1)
    yield Shape(held, streamed, warps, stages - 1)
