"""`attnspec.verify`, and the `Report` that it returns: what failed, what was covered, and what was not.

`tasks.py` chooses the cases for each layer, and `runner.py` runs them on each backend. What could not be
tested is a **gap**: a sentence in the report's `not_covered`, so that a pass claims no more than was seen.
"""

from __future__ import annotations

import operator
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch

from attnspec.analysis import thresholds
from attnspec.analysis.sequence import distinct_attention_layers
from attnspec.backends import registry
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layout
from attnspec.testing import tasks
from attnspec.testing.case import constants, needs_equal_lengths, tested_constants
from attnspec.testing.checks import CHECKS
from attnspec.testing.runner import (
    INTERPRETED_TRITON,
    Failure,
    TaskOutcome,
    interpreter_process,
    require_tested,
    run_tasks,
)
from attnspec.testing.subject import Subject, interpreting
from attnspec.testing.tolerance import ILL_CONDITIONED

EXAMPLES = 30
_DEFAULT_BACKENDS = ("cpu", "blocksparse", "triton")


@dataclass(frozen=True)
class Coverage:
    """The cases that a backend, or a user's function, passed on one layer."""

    layer: int  # its number
    backend: str
    cases: int
    lengths: tuple[int, ...]  # of each case's longer side, ascending
    dtypes: tuple[str, ...]
    checks: tuple[str, ...]  # with "dropout", if a case had some

    @staticmethod
    def of(outcomes: Iterable[TaskOutcome]) -> tuple[Coverage, ...]:
        """Returns one for each layer and backend that passed a check."""
        groups: dict[tuple[int, str], list[TaskOutcome]] = defaultdict(list)
        for outcome in outcomes:
            if outcome.checks:
                groups[outcome.layer, outcome.backend].append(outcome)
        covered = []
        for (layer, backend), passed in sorted(groups.items()):
            cases = [outcome.case for outcome in passed]
            lengths = tuple(sorted({case.longest for case in cases}))
            dtypes = tuple(sorted({case.dtype for case in cases}))
            checks = [check for check in CHECKS if any(check in outcome.checks for outcome in passed)]
            if any(case.dropout_p for case in cases):
                checks.append("dropout")
            covered.append(Coverage(layer, backend, len(cases), lengths, dtypes, tuple(checks)))
        return tuple(covered)

    def __str__(self) -> str:
        cases = f"{self.cases} cases of up to {self.lengths[-1]:,} tokens in {', '.join(self.dtypes)}"
        return f"layer {self.layer} on {self.backend}: {cases}; checked {', '.join(self.checks)}"


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if nothing failed, and its `str` has all the details."""

    seed: int  # which repeats the run
    covered: tuple[Coverage, ...]
    not_covered: tuple[str, ...]
    failures: tuple[Failure, ...]  # at most one for each layer and backend

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        """The report's last line."""
        if self.ok:
            return f"ok: {sum(coverage.cases for coverage in self.covered)} cases passed (seed {self.seed})"
        backends = sorted({failure.backend for failure in self.failures})
        return f"FAILED on {', '.join(backends)} (seed {self.seed})"

    def __str__(self) -> str:
        lines = [*map(str, self.covered), *(f"not covered: {gap}" for gap in self.not_covered)]
        return "\n".join([*lines, *(f"\n{failure}\n" for failure in self.failures), self.verdict])

    def as_dict(self) -> dict[str, Any]:
        """Returns the report as plain data, for JSON."""
        failures = [
            {"backend": failure.backend, "layer": failure.layer.number, "case": asdict(failure.case)}
            | vars(failure.difference)
            | {"snippet": failure.snippet}
            for failure in self.failures
        ]
        return {
            "ok": self.ok,
            "seed": self.seed,
            "covered": [asdict(coverage) for coverage in self.covered],
            "not_covered": list(self.not_covered),
            "failures": failures,
        }


def verify(
    layout: Layout | Layer | str,
    backends: Sequence[str] | str | None = None,
    examples: int = EXAMPLES,
    seed: int | None = None,
    *,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Holds backends to the reference on each distinct layer, by mask, values, gradients and laws.

    Args:
        layout: A pattern's text, or what `attnspec.parse` or `attnspec.load` returns.
        backends: The default is each of "cpu", "blocksparse" and "triton" that can run here.
        examples: How many cases to draw for each layer, besides those at its constants and at tile edges.
        seed: Repeats a run. The default is a new one each time.
        progress: Is called as `progress(what, done, total)` after each case.

    Returns:
        A `Report`. A backend that fails does not raise: it is in the report's `failures`.

    Raises:
        ValueError: If a backend is named that cannot run here.
        PatternError: If the pattern itself raises, as by dividing by zero, or no case can test a layer.

    >>> report = verify("local(4)", backends="blocksparse", examples=1, seed=0)
    >>> report.ok, report.covered[0].checks[:3]
    (True, ('mask', 'values', 'gradients'))
    """
    layout = as_layout(layout)
    seed = read_seed(seed, examples)
    subjects, gaps = _subjects(backends)
    groups = distinct_attention_layers(layout)
    outcomes = _run_layers([group[0] for group in groups], subjects, examples, seed, progress)

    if any(layer.is_mamba for layer in layout):
        gaps.append("mamba layers, which have no attention")
    if any(layer.mixer for layer in layout):
        gaps.append("mixers, which are the model's own code")
    for group in groups:
        layer_outcomes = [outcome for outcome in outcomes if outcome.layer == group[0].number]
        require_tested(layer_outcomes)
        gaps += _layer_gaps(group, layer_outcomes)
    if sampled := [outcome.case.longest for outcome in outcomes if outcome.case.is_sampled]:
        gaps.append(
            f"some rows of the cases of {min(sampled):,} tokens and more: the reference took a sample"
        )
    failures = tuple(outcome.failure for outcome in outcomes if outcome.failure)
    return Report(seed, Coverage.of(outcomes), tuple(gaps), failures)


def read_seed(seed: int | None, examples: int) -> int:
    """Checks both arguments, and returns the seed, or a new one if it is None."""
    if operator.index(examples) < 1:
        raise ValueError(f"got examples={examples}; expected 1 or more")
    return secrets.randbelow(10**6) if seed is None else operator.index(seed)


def _subjects(backends: Sequence[str] | str | None) -> tuple[list[Subject], list[str]]:
    """Returns the backends that can run here, each on its device, and the gaps that they leave."""
    if isinstance(backends, str):
        backends = [backends]
    names = list(_DEFAULT_BACKENDS if backends is None else backends)
    if not names or not set(names) <= set(registry.NAMES):
        raise ValueError(f"got backends {names}; expected some of {list(registry.NAMES)}")
    subjects = []
    gaps = []
    for name in dict.fromkeys(names):
        on_gpu = name == "triton" and torch.cuda.is_available() and not interpreting()
        subject = Subject(name, torch.device("cuda" if on_gpu else "cpu"))
        if subject.is_interpreted and not interpreting():  # asking the backend would import Triton
            refusal = None if find_spec("triton") else "Triton is not installed"
        else:
            refusal = registry.refusal(name, subject.device, torch.float32)
        if refusal and backends is not None:
            raise ValueError(f"the {name} backend cannot run here: {refusal}")
        if refusal:
            gaps.append(f"the {name} backend: {refusal}")
            continue
        subjects.append(subject)
        if subject.is_interpreted:
            gaps.append(
                "triton on a GPU, or in bfloat16: it ran in the interpreter, on fewer and smaller cases, "
                f"and at no constant past {tasks.LONGEST_WHOLE:,}"
            )
    return subjects, gaps


def _run_layers(
    layers: list[Layer],
    subjects: list[Subject],
    examples: int,
    seed: int,
    progress: Callable[[str, int, int], None] | None,
) -> list[TaskOutcome]:
    """Returns the outcome of every task of these layers. Triton's interpreter runs beside the others."""
    native = [subject for subject in subjects if not subject.is_interpreted]
    native_tasks = []
    interpreted_tasks = []
    for layer in layers:
        if native:
            native_tasks += tasks.native_tasks(layer, examples, seed + layer.number)
        if len(native) < len(subjects):
            interpreted_tasks += tasks.interpreted_tasks(layer, examples, seed + layer.number)
    total = len(native) * len(native_tasks) + len(interpreted_tasks)

    outcomes = []
    with ExitStack() as stack:
        if interpreted_tasks and not interpreting():
            interpreted = stack.enter_context(interpreter_process(interpreted_tasks))
        else:
            interpreted = run_tasks([INTERPRETED_TRITON], interpreted_tasks)
        for outcome in chain(run_tasks(native, native_tasks), interpreted):
            outcomes.append(outcome)
            if outcome.refusal and not outcome.may_be_our_fault:
                raise PatternError(outcome.refusal)
            if progress is not None:
                progress(f"layer {outcome.layer} on {outcome.backend}", len(outcomes), total)
    return outcomes


def _layer_gaps(group: list[Layer], outcomes: list[TaskOutcome]) -> Iterator[str]:
    """Yields the gaps of a group of equal layers, whose first was tested."""
    layer = group[0]
    name = f"layer {layer.number}"
    if refused := [outcome for outcome in outcomes if outcome.refusal]:
        yield f"{len(refused)} cases on which {name} is refused, such as: {refused[0].refusal}"
    if ill_conditioned := sum(not outcome.is_well_conditioned for outcome in outcomes):
        yield f"the values of {ill_conditioned} cases of {name}: {ILL_CONDITIONED}"
    if missed := sorted(set(constants(layer)) - set(tested_constants(layer))):
        yield f"lengths beside {name}'s constants {', '.join(f'{size:,}' for size in missed)}"
    if (layer.model.heads or 0) > thresholds.MAX_HEADS:
        yield f"{name}'s heads past {thresholds.MAX_HEADS}"
    if layer.uses_random and len(group) > 1:
        yield f"the random links of the {len(group) - 1} other layers like {name}"
    if layer.input_specs:
        yield f"your own inputs to {name}: they were made up"
    if needs_equal_lengths(layer):
        yield f"unequal lengths in {name}, which reads one axis of an input by both i and j"
    if layer.looks_ahead:
        yield f"the future and cache laws on {name}, which looks ahead"
