"""Times one large call of a layer on random tensors, and holds its results to the reference.

`measure` does so for `attnspec run`, beside dense attention. `tune_layer` does so for `attnspec tune`, with
many tile shapes on the triton backend. The reference takes only a sample of a long call's queries.

A **shape** is the size of a kernel's tiles, with its warps and stages. `backends/triton/tuning.py` has the
built-in ones, and `winners.py` beside it stores those that beat them. Each kernel has a **race**, in which
**rivals** are timed against the best so far. A last race decides whether `auto` should hand the call to
torch's SDPA. No rival wins unless it agrees with the reference.

Only tuning needs Triton, so it is imported late.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from attnspec.backends import registry, rules
from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.tuning import Kernel, Shape
from attnspec.backends.triton.winners import Direction, Winner
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.module import compile
from attnspec.testing.case import Case
from attnspec.testing.comparison import Difference, Expected, check_numbers, worst_entry
from attnspec.testing.subject import DTYPES, SampleCall, Subject, interpreting
from attnspec.testing.tolerance import ILL_CONDITIONED

_MAX_DENSE_FLOPS = {"cpu": 2e12, "cuda": 2e15}  # some seconds
_MOST_REPEATS = 5
_SECONDS_OF_REPEATS = 1.0
_LEAST_GAIN = 0.97  # a rival must take at most this share of the time, or the gain may be noise
_RAGGED_LENGTH = 333  # it ends inside a tile of every size


@dataclass(frozen=True)
class Measurement:
    """The error and the times of one layer's forward pass."""

    error: float  # at the entry of the output that comes closest to its tolerance
    allowed: float  # at that entry
    rows: int  # how many queries were compared
    first_seconds: float  # with planning, and any compiling
    seconds: float  # the least of a few later calls
    dense_seconds: float | None  # of torch's SDPA; None if that would take too long

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def as_dict(self) -> dict[str, Any]:
        """Returns plain data for JSON, which has no NaN or infinity."""
        return asdict(self) | {"error": self.error if math.isfinite(self.error) else None, "ok": self.ok}


def choose_backend(backend: str | None, dtype: str | None, head_dim: int) -> tuple[Subject, str]:
    """Returns the backend on its device, and the dtype's name. For None, each is the fastest here.

    Raises ValueError if the backend cannot run here.
    """
    registry.check_backend(backend or "auto")
    on_gpu = torch.cuda.is_available() and backend != "cpu" and not interpreting()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = dtype or ("bfloat16" if on_gpu else "float32")
    if backend == "auto":
        return Subject(backend, device), dtype
    name = backend or registry.fastest(device, DTYPES[dtype], head_dim)
    require_backend(name, device, dtype, head_dim)
    return Subject(name, device), dtype


def require_backend(name: str, device: torch.device, dtype: str, head_dim: int) -> None:
    """Raises ValueError if the backend cannot run such tensors here."""
    if refusal := registry.refusal(name, device, DTYPES[dtype], head_dim):
        raise ValueError(f"the {name} backend cannot run here: {refusal}")


def case_of(
    length: int, heads: int, kv_heads: int, head_dim: int, dtype: str, queries: int | None = None
) -> Case:
    """Returns a case of one row. Sizes that no backend takes raise ValueError, before any tensor is made."""
    longest = max(length, queries or 0)
    if longest > MAX_TOKENS:
        raise ValueError(f"got {longest:,} tokens; the limit is {MAX_TOKENS:,}")
    kv_shape = (1, kv_heads, length, head_dim)
    rules.check_shapes((1, heads, length, head_dim), kv_shape, kv_shape)
    return Case(length, queries, 1, heads, kv_heads, head_dim, head_dim, dtype, seed=1)


def measure(subject: Subject, layer: Layer, case: Case, arrays: dict[str, Any]) -> Measurement:
    """Runs the layer on random q, k and v, with `arrays` as its `inputs`, ids or parents, in numpy.

    Raises ValueError if the layer's score would let any output pass.
    """
    call = SampleCall.of(layer, case, arrays)
    module = compile(layer, backend=subject.name)[0]
    q, k, v = (tensor.to(subject.device) for tensor in (call.q, call.k, call.v))
    keywords = call.keywords(subject.device)

    def sparse() -> Tensor:
        return module(q, k, v, **keywords)

    def dense() -> Tensor:
        if layer.causal and case.first_query:
            return scaled_dot_product_attention(
                q, k, v, causal_lower_right(q.shape[2], k.shape[2]), enable_gqa=True
            )
        return scaled_dot_product_attention(q, k, v, is_causal=layer.causal, enable_gqa=True)

    out, first_seconds = _timed(sparse)
    mean_keys = case.length - case.query_count / 2 if layer.causal else case.length
    dense_flops = 4 * case.heads * case.head_dim * case.query_count * mean_keys
    dense_seconds = _least_seconds(dense) if dense_flops <= _MAX_DENSE_FLOPS[subject.device.type] else None
    seconds = _least_seconds(sparse)
    expected = Expected(call, gradients=False)
    got = out[:, :, expected.rows].cpu().double()
    _, error, allowed = worst_entry(got, expected.results["out"], expected.tolerances["out"])
    if error <= allowed:
        _require_well_conditioned(expected)
    return Measurement(error, allowed, len(expected.rows), first_seconds, seconds, dense_seconds)


def _require_well_conditioned(expected: Expected) -> None:
    if not expected.is_well_conditioned:
        number = expected.call.layer.number
        raise ValueError(f"layer {number} cannot be compared with the reference: {ILL_CONDITIONED}")


def _timed(run: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """Returns the function's result, and the seconds until its device had finished."""
    start = time.perf_counter()
    result = run()
    if result.is_cuda:
        torch.cuda.synchronize(result.device)
    return result, time.perf_counter() - start


def _least_seconds(run: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _SECONDS_OF_REPEATS:
        times.append(_timed(run)[1])
    return min(times)


@dataclass(frozen=True)
class Race:
    """One choice, with the time of the forward or the backward pass before and after it."""

    of: str  # a kernel, or "SDPA forward" or "SDPA backward"
    winner: str
    before_ms: float
    after_ms: float


@dataclass(frozen=True)
class Tuned:
    """What tuning one layer found."""

    races: list[Race]
    faults: list[str]  # shapes that crashed or gave wrong results


def tune_layer(
    layer: Layer,
    case: Case,
    arrays: dict[str, Any],
    device: torch.device,
    path: Path,
    progress: Callable[[str], None],
) -> Tuned:
    """Runs every race for the layer, and saves the winners to `path`. `arrays` are as for `measure`."""
    tuner = _Tuner(SampleCall.of(layer, case, arrays), device, progress)
    progress("the built-in shapes")
    with winners.trying(Winner()) as trial:
        try:
            tuner.check("triton", tuner.expected[0])
        except Difference as difference:
            return Tuned([], [f"the built-in shapes, so nothing is stored: {difference}"])
    assert trial.key is not None  # the call has noted what it is stored under
    for kernel in winners.KERNELS:
        tuner.race_shapes(kernel)
    tuner.race_sdpa()
    winners.save(path, trial.key, tuner.winner)
    return Tuned(tuner.races, tuner.faults)


def shape_text(shape: Shape) -> str:
    return f"{shape.held}×{shape.streamed}, {shape.warps} warps, {shape.stages} stages"


class _Tuner:
    """Holds one call's tensors and expected results, and gathers the races and their `winner`."""

    def __init__(self, call: SampleCall, device: torch.device, progress: Callable[[str], None]) -> None:
        self.call = call
        self.device = device
        self.progress = progress
        self.layers = {name: compile(call.layer, backend=name)[0] for name in ("triton", "auto")}
        self.leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (call.q, call.k, call.v)]
        self.keywords = call.keywords(device)
        self.winner = Winner()
        self.races: list[Race] = []
        self.faults: list[str] = []

        progress("the reference")
        self.expected = [Expected(call, lse=False)]
        _require_well_conditioned(self.expected[0])
        # A winner will serve other batches too, so it is also checked with padding and documents.
        ragged = replace(
            call.case, length=_RAGGED_LENGTH, padding=((0, 0, 5),), documents=((0, _RAGGED_LENGTH // 2),)
        )
        with suppress(PatternError):  # the pattern may take only its own length, or only real inputs
            expected = Expected(SampleCall.of(call.layer, ragged.for_layer(call.layer)), lse=False)
            expected.raise_faults()
            self.expected.append(expected)

    def race_shapes(self, kernel: Kernel) -> None:
        """Keeps the fastest of the kernel's shapes that is right, if it clearly beats the built-in choice."""
        direction: Direction = "forward" if kernel == "forward" else "backward"
        times = self._search(kernel, direction)
        # Timed after the search, when the GPU is as warm as it will be for the rivals' second timing.
        before = self._time(direction, self.winner)
        for shape in sorted(times, key=times.__getitem__):
            if times[shape] > _LEAST_GAIN * before:
                break
            rival = self._with_shape(kernel, shape)
            after = self._time(direction, rival)  # the least of many times is partly luck
            if after <= _LEAST_GAIN * before and self._is_right(f"{kernel} with {shape_text(shape)}", rival):
                self.winner = rival
                self.races.append(Race(kernel, shape_text(shape), before, after))
                return
        self.races.append(Race(kernel, "built in", before, before))

    def race_sdpa(self) -> None:
        """Keeps the call from SDPA, where `auto` would hand it over and our kernels are clearly faster."""
        self.progress("SDPA")
        tiles = self.winner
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
        self.winner = tiles._replace(beats_sdpa=tuple(beaten))
        for direction in directions:
            name, times = ("our kernels", ours) if direction in beaten else ("SDPA", theirs)
            self.races.append(Race(f"SDPA {direction}", name, theirs[direction], times[direction]))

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
        """Returns the kernel's time with that shape, or infinity if it does not fit the GPU or crashes."""
        name = f"{kernel} with {shape_text(shape)}"
        self.progress(name)
        with self._noting_faults(name):
            return self._time(direction, self._with_shape(kernel, shape))
        return math.inf

    @contextmanager
    def _noting_faults(self, name: str) -> Iterator[None]:
        """Suppresses the block's error, and notes it as a fault unless the tiles just do not fit the GPU."""
        from triton import OutOfResources

        try:
            yield
        except OutOfResources:
            pass
        except Difference as difference:
            self.faults.append(f"{name}: {difference}")
        except Exception as error:  # Triton's compiler has many kinds
            self.faults.append(f"{name} raises {type(error).__name__}: {error}")

    def _with_shape(self, kernel: Kernel, shape: Shape) -> Winner:
        return Winner({**self.winner.shapes, kernel: shape})

    def _time(self, direction: Direction, winner: Winner, backend: str = "triton") -> float:
        """Returns the median time on the GPU in milliseconds. A first run, which compiles, does not count."""
        from triton.testing import do_bench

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
        with self._noting_faults(name), winners.trying(winner):
            for expected in self.expected:
                self.check(backend, expected)
            return True
        return False

    def check(self, backend: str, expected: Expected) -> None:
        """Raises `Difference` unless the backend gives the expected results."""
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
