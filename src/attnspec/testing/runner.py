"""Runs the tasks of `tasks.py` on subjects, and shrinks a failing case to the simplest one that still fails.

A **subject** is a backend or a user's function, and a **task** is a layer, a `Case` and the checks to run.
A task ends in one of three ways: the subject passes; it fails; or the task is **refused**, because the
pattern itself raises on that case, as by dividing by zero. `verify.py` and `user_code.py` report on the
outcomes.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from textwrap import indent
from typing import Any

import torch

from attnspec.analysis.synthetic import TooManyEntries, reads_integers
from attnspec.backends import registry
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.testing.case import Case, boundary_lengths
from attnspec.testing.checks import check_case
from attnspec.testing.comparison import Difference, Expected
from attnspec.testing.subject import DTYPES, SampleCall, Subject
from attnspec.testing.tasks import Task
from attnspec.testing.tolerance import ILL_CONDITIONED

INTERPRETED_TRITON = Subject("triton", torch.device("cpu"))

# Up to this length the reference evaluates every pair, so only it may find that a pattern raises.
_FULLY_EVALUATED = 256
# The fields of a `Case` that hold tuples, each of which starts with a batch row.
_FIELDS_BY_ROW = ("padding", "documents", "forks", "query_padding", "query_documents")


@dataclass(frozen=True)
class Failure:
    """The smallest failing case that was found, how it differs, and in `snippet` Python that repeats it."""

    backend: str  # or the name of a user's function
    layer: Layer
    case: Case
    difference: Difference
    snippet: str

    def __str__(self) -> str:
        heading = f"{self.backend} fails on layer {self.layer.number}, {self.layer}, with {self.case}:"
        return f"{heading}\n{self.difference}\n\nTo repeat it:\n\n{indent(self.snippet, '    ')}"


@dataclass(frozen=True)
class TaskOutcome:
    """What came of one task on one subject. A task that was skipped has only the defaults."""

    backend: str
    layer: int  # its number
    case: Case
    checks: frozenset[str] = frozenset()  # those that it passed
    failure: Failure | None = None
    refusal: str | None = None  # why the pattern cannot be run on the case
    may_be_our_fault: bool = False  # the refusal may come from the inputs or lengths that we made up
    is_well_conditioned: bool = True  # False: the score let any output pass


def run_tasks(subjects: Sequence[Subject], tasks: Sequence[Task]) -> Iterator[TaskOutcome]:
    """Yields an outcome for each task and subject. A subject that fails on a layer skips the rest of it."""
    failed: set[tuple[str, int]] = set()
    for task in tasks:
        for subject in subjects:
            case = _nearest_taken(subject, task.case)
            if (subject.name, task.layer.number) in failed:
                yield TaskOutcome(subject.name, task.layer.number, case)
                continue
            outcome = _run_task(subject, task._replace(case=case))
            if outcome.failure:
                failed.add((subject.name, task.layer.number))
            yield outcome


def require_tested(outcomes: list[TaskOutcome]) -> None:
    """Raises PatternError if one layer's outcomes show that its pattern raises, or that no case tests it."""
    refused = [outcome for outcome in outcomes if outcome.refusal]
    if len(refused) == len(outcomes) or not all(outcome.may_be_our_fault for outcome in refused):
        raise PatternError(refused[0].refusal)
    has_verdict = any("values" in outcome.checks or outcome.failure for outcome in outcomes)
    if not has_verdict and not all(outcome.is_well_conditioned for outcome in outcomes):
        raise PatternError(f"layer {outcomes[0].layer} cannot be tested: {ILL_CONDITIONED}")


def _nearest_taken(subject: Subject, case: Case) -> Case:
    """Returns the case within a backend's largest head size, and in float32 if it lacks the case's dtype."""
    if not subject.is_backend:
        return case
    if limit := registry.MAX_HEAD_DIMS.get(subject.name):
        case = replace(case, head_dim=min(case.head_dim, limit), value_dim=min(case.value_dim, limit))
    is_refused = registry.refusal(subject.name, subject.device, DTYPES[case.dtype])
    return replace(case, dtype="float32") if is_refused else case


def _run_task(subject: Subject, task: Task) -> TaskOutcome:
    layer, case, checks = task
    outcome = TaskOutcome(subject.name, layer.number, case)
    try:
        result = _attempt(subject, task)
    except PatternError as error:
        has_odd_inputs = isinstance(error, TooManyEntries) or reads_integers(layer)
        # A pattern need not have a meaning at negative positions, or for any two lengths.
        has_odd_lengths = bool(case.queries_before_keys(layer) or (layer.cross and case.queries))
        return replace(outcome, refusal=str(error), may_be_our_fault=has_odd_inputs or has_odd_lengths)
    if isinstance(result, Difference):
        return replace(outcome, failure=_smallest_failure(subject, task, result))
    is_well_conditioned = set(checks) <= {"mask"} or "values" in result
    return replace(outcome, checks=frozenset(result), is_well_conditioned=is_well_conditioned)


def _attempt(subject: Subject, task: Task) -> set[str] | Difference:
    """Returns the checks that passed, or how one failed. A backend's crash is a failure of the check "error".

    Raises PatternError where the pattern itself cannot be evaluated, or is past a limit.
    """
    try:
        return check_case(subject, task.layer, task.case, checks=task.checks)
    except Difference as difference:
        return difference.with_traceback(None)
    except Exception as error:
        if isinstance(error, PatternError) and _pattern_is_at_fault(task):
            raise
        if not subject.is_backend:
            error.add_note(f"while checking {task.case}")
            raise  # the traceback leads into the caller's own code
        return Difference("error", f"it raised {type(error).__name__}: {error}")


def _pattern_is_at_fault(task: Task) -> bool:
    """Returns whether the reference raises PatternError too, or the case is too long to ask it."""
    if task.case.longest > _FULLY_EVALUATED:
        return True
    try:
        call = SampleCall.of(task.layer, task.case.for_layer(task.layer))
        Expected(call, gradients=False).raise_faults()
    except PatternError:
        return True
    return False


def _smallest_failure(subject: Subject, task: Task, difference: Difference) -> Failure:
    """Shrinks the task's case for as long as the same check fails."""
    differences = {task.case: difference}
    if difference.check != "error":
        task = task._replace(checks=(difference.check,))

    @cache
    def fails(case: Case) -> bool:
        if not subject.is_backend and case.needs_query_mask(task.layer):
            return False
        try:
            result = _attempt(subject, task._replace(case=case))
        except PatternError:
            return False
        if not isinstance(result, Difference) or result.check != difference.check:
            return False
        differences[case] = result
        return True

    case = task.case
    before = None
    while case != before:
        before = case
        while simpler := next(filter(fails, _simpler_cases(case, keep_sizes=not subject.is_backend)), None):
            case = simpler
        case = _shortest(case, fails, boundary_lengths(task.layer))
    snippet = _snippet(subject, task._replace(case=case))
    return Failure(subject.name, task.layer, case, differences[case], snippet)


def _simpler_cases(case: Case, keep_sizes: bool) -> list[Case]:
    """Returns the cases that are one step simpler. With `keep_sizes`, heads, head sizes and dtype stay."""
    changes: list[dict[str, Any]] = [{"dropout_p": 0.0}, {"strided": False}, {"low_scores": False}]
    changes.append({"seed": 0})
    changes += [_only_row(case, row) for row in range(case.batch)]
    for name in _FIELDS_BY_ROW:
        items = getattr(case, name) or ()
        changes += [{name: items[:index] + items[index + 1 :]} for index in range(len(items))]
    changes.append({"query_padding": case.query_padding or None})
    if case.has_free_query_count:
        count = case.query_count
        changes += [{"queries": count - (count >> shift)} for shift in range(1, count.bit_length())]
    if not keep_sizes:
        changes += [{"heads": heads, "kv_heads": 1} for heads in (1, 2) if heads < case.heads]
        changes += [{"kv_heads": 1}, {"dtype": Case.dtype}]
        changes.append({"head_dim": Case.head_dim, "value_dim": Case.value_dim})
    if case.length <= 256 and not case.has_free_query_count:  # on a long case, all queries would be slow
        changes.append({"queries": None})
    return [simpler for change in changes if (simpler := replace(case, **change)) != case]


def _only_row(case: Case, kept_row: int) -> dict[str, Any]:
    """Returns the fields that change when the batch is cut to that one row."""
    fields: dict[str, Any] = {"batch": 1}
    for name in _FIELDS_BY_ROW:
        if items := getattr(case, name):
            fields[name] = tuple((0, *rest) for row, *rest in items if row == kept_row)
    return fields


def _shortest(case: Case, fails: Callable[[Case], bool], likely_lengths: Sequence[int]) -> Case:
    """Returns the case cut short: to the first of the likely lengths that fails, and then by bisection."""
    passing = 0
    failing = case.length
    likely = iter(sorted({*range(1, 9), *likely_lengths}))
    while failing - passing > 1:
        length = next(likely, failing)
        if length >= failing:
            length = (passing + failing) // 2
        if fails(case.cut(length)):
            failing = length
        else:
            passing = length
    return case.cut(failing)


def _snippet(subject: Subject, task: Task) -> str:
    """Returns Python that runs the task on the subject again."""
    name = repr(subject.name) if subject.is_backend else subject.name
    device = "" if subject.device.type == "cpu" else f", device={str(subject.device)!r}"
    # Only `random` reads a layer's number. To keep it, the layer comes after that many copies of itself.
    number = task.layer.number if task.layer.uses_random else 0
    layout = Layout(tuple(replace(task.layer, number=copy) for copy in range(number + 1)))
    lines = ["import os", 'os.environ["TRITON_INTERPRET"] = "1"'] if subject.is_interpreted else []
    lines += [
        "import attnspec",
        "from attnspec.testing import Case, check_case",
        f"layer = attnspec.parse({str(layout)!r})[{number}]",
        f"check_case({name}, layer, {task.case!r}, checks={list(task.checks)}{device})",
    ]
    return "\n".join(lines)


@contextmanager
def interpreter_process(tasks: Sequence[Task]) -> Iterator[Iterator[TaskOutcome]]:
    """Starts the tasks in Triton's interpreter, in a process of its own, and gives an iterator of outcomes.

    A variable that Triton reads at import switches the interpreter on for good, and the caller's process must
    not change. The child works from the start, while the caller does something else.
    """
    variables = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve_tasks; serve_tasks()"]
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        pickle.dump(tasks, request)
        request.seek(0)
        with subprocess.Popen(
            command, env=os.environ | variables, stdin=request, stdout=subprocess.PIPE, stderr=log
        ) as child:

            def outcomes() -> Iterator[TaskOutcome]:
                assert child.stdout is not None
                try:
                    for _ in tasks:
                        yield pickle.load(child.stdout)
                except EOFError:
                    status = child.wait()
                    log.seek(0)
                    text = log.read().decode(errors="replace")
                    raise RuntimeError(f"Triton's interpreter ended with status {status}:\n{text}") from None

            try:
                yield outcomes()
            finally:
                child.kill()


def serve_tasks() -> None:
    """Is the child of `interpreter_process`: it reads pickled tasks, and writes each outcome as it comes."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # so that nothing printed gets among the replies
        for outcome in run_tasks([INTERPRETED_TRITON], pickle.load(sys.stdin.buffer)):
            pickle.dump(outcome, replies)
            replies.flush()
