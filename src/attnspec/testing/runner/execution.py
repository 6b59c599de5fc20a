"""Running tasks on subjects, and turning a failure into its smallest case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from attnspec.analysis.synthetic import TooManyEntries, reads_integers
from attnspec.backends import registry
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layout
from attnspec.testing import boundaries
from attnspec.testing.case import Case
from attnspec.testing.checks import check_case
from attnspec.testing.checks.difference import Difference
from attnspec.testing.checks.expected import Expected
from attnspec.testing.checks.subject import DTYPES, CallArguments, Subject
from attnspec.testing.runner.report import Failure, Outcome
from attnspec.testing.runner.shrinking import shrink
from attnspec.testing.runner.tasks import Task

# Up to this length the reference evaluates every pair, so only it may find that a pattern raises.
_FULLY_EVALUATED = 256


def run_tasks(subjects: Sequence[Subject], tasks: Sequence[Task]) -> Iterator[Outcome]:
    """An outcome for each task and subject. A subject that fails on a layer skips the rest of that layer."""
    failed: set[tuple[str, int]] = set()
    for task in tasks:
        for subject in subjects:
            outcome = Outcome(subject.name, task.layer.number, _taken_by(subject, task.case))
            if (subject.name, task.layer.number) not in failed:
                outcome = _run(subject, task._replace(case=outcome.case), outcome)
            if outcome.failure:
                failed.add((subject.name, task.layer.number))
            yield outcome


def _taken_by(subject: Subject, case: Case) -> Case:
    if not subject.is_backend:
        return case
    if limit := registry.MAX_HEAD_DIMS.get(subject.name):
        case = replace(case, head_dim=min(case.head_dim, limit), value_dim=min(case.value_dim, limit))
    refused = registry.load(subject.name).refusal(subject.device, DTYPES[case.dtype])
    return replace(case, dtype="float32") if refused else case


def _run(subject: Subject, task: Task, outcome: Outcome) -> Outcome:
    try:
        result = _attempt(subject, task)
    except PatternError as error:
        ours = isinstance(error, TooManyEntries) or reads_integers(task.layer)
        # A pattern need not have a meaning at negative positions, or for any two lengths.
        ours |= bool(task.case.surplus(task.layer) or (task.layer.cross and task.case.queries))
        return replace(outcome, refusal=str(error), may_be_our_inputs=ours)
    if not isinstance(result, Difference):
        return replace(
            outcome, checks=frozenset(result), is_telling=set(task.checks) <= {"mask"} or "values" in result
        )

    found = {task.case: result}
    smaller = task._replace(checks=task.checks if result.check == "error" else (result.check,))

    def fails(case: Case) -> bool:
        if not subject.is_backend and case.needs_query_mask(task.layer):
            return False
        try:
            again = _attempt(subject, smaller._replace(case=case))
        except PatternError:
            return False
        if not isinstance(again, Difference) or again.check != result.check:
            return False
        found[case] = again
        return True

    case = shrink(
        task.case, fails, boundaries.boundary_lengths(task.layer), keep_sizes=not subject.is_backend
    )
    snippet = _snippet(subject, smaller._replace(case=case))
    return replace(outcome, failure=Failure(subject.name, task.layer, case, found[case], snippet))


def _attempt(subject: Subject, task: Task) -> set[str] | Difference:
    """Raises PatternError where the pattern itself cannot be evaluated, or is past a limit."""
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
    if task.case.longest > _FULLY_EVALUATED:
        return True
    try:
        _ = Expected(CallArguments.of(task.layer, task.case.for_layer(task.layer)), gradients=False).results
    except PatternError:
        return True
    return False


def _snippet(subject: Subject, task: Task) -> str:
    lines = ["import os", 'os.environ["TRITON_INTERPRET"] = "1"'] if subject.is_interpreted else []
    name = repr(subject.name) if subject.is_backend else subject.name
    device = "" if subject.device.type == "cpu" else f", device={str(subject.device)!r}"
    number = task.layer.number if task.layer.uses_random else 0  # only `random` reads it
    layout = Layout(tuple(replace(task.layer, number=at) for at in range(number + 1)))
    return "\n".join(
        [
            *lines,
            "import attnspec",
            "from attnspec.testing import Case, check_case",
            f"layer = attnspec.parse({str(layout)!r})[{number}]",
            f"check_case({name}, layer, {task.case!r}, checks={list(task.checks)}{device})",
        ]
    )
