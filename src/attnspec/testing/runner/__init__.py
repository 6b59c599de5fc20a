"""`attnspec.verify`."""

from __future__ import annotations

import operator
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain

import torch

from attnspec.analysis import thresholds
from attnspec.analysis.sequence import distinct_attention_layers
from attnspec.backends import registry
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layout
from attnspec.testing import boundaries
from attnspec.testing.case import shares_an_axis
from attnspec.testing.checks.expected import UNTELLING
from attnspec.testing.checks.subject import Subject, interpreting
from attnspec.testing.runner import interpreter, tasks
from attnspec.testing.runner.execution import run_tasks
from attnspec.testing.runner.report import Coverage, Outcome, Report

EXAMPLES = 30
_DEFAULT_BACKENDS = ("cpu", "blocksparse", "triton")


def verify(
    layout: Layout | Layer | str,
    backends: Sequence[str] | str | None = None,
    examples: int = EXAMPLES,
    seed: int | None = None,
    *,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Hold backends to the reference on each distinct layer, by mask, values, gradients and laws.

    `backends` defaults to all that can run here; one that is named and cannot raises ValueError.
    `examples` cases are drawn for each layer, besides those at its constants and at tile edges.
    `progress(what, done, total)` is called after each case.
    """
    layout = as_layout(layout)
    seed = read_seed(seed, examples)
    subjects, gaps = _subjects(backends)
    groups = distinct_attention_layers(layout)
    native = [subject for subject in subjects if not subject.is_interpreted]
    native_tasks, slow_tasks = [], []
    for layer, *_ in groups:
        if native:
            native_tasks += tasks.native_tasks(layer, examples, seed + layer.number)
        if len(native) < len(subjects):
            slow_tasks += tasks.interpreted_tasks(layer, examples, seed + layer.number)

    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        if slow_tasks and not interpreting():
            slow = stack.enter_context(interpreter.started(slow_tasks))
        else:
            slow = run_tasks([interpreter.SUBJECT], slow_tasks)
        for outcome in chain(run_tasks(native, native_tasks), slow):
            outcomes.append(outcome)
            if outcome.refusal and not outcome.may_be_our_inputs:
                raise PatternError(outcome.refusal)
            if progress is not None:
                total = len(native) * len(native_tasks) + len(slow_tasks)
                progress(f"layer {outcome.layer} on {outcome.backend}", len(outcomes), total)

    if any(layer.is_mamba for layer in layout):
        gaps.append("mamba layers, which have no attention")
    if any(layer.mixer for layer in layout):
        gaps.append("mixers, which are the model's own code")
    for group in groups:
        gaps += _layer_gaps(group, [outcome for outcome in outcomes if outcome.layer == group[0].number])
    if sampled := [x.case.longest for x in outcomes if boundaries.is_sampled(x.case)]:
        gaps.append(
            f"some rows of the cases of {min(sampled):,} tokens and more: the reference took a sample"
        )
    failures = tuple(outcome.failure for outcome in outcomes if outcome.failure)
    return Report(seed, Coverage.of(outcomes), tuple(gaps), failures)


def read_seed(seed: int | None, examples: int) -> int:
    if operator.index(examples) < 1:
        raise ValueError(f"got examples={examples}; expected 1 or more")
    return secrets.randbelow(10**6) if seed is None else operator.index(seed)


def _subjects(asked: Sequence[str] | str | None) -> tuple[list[Subject], list[str]]:
    names = _DEFAULT_BACKENDS if asked is None else [asked] if isinstance(asked, str) else list(asked)
    if not names or not set(names) <= set(registry.NAMES):
        raise ValueError(f"got backends {list(names)}; expected some of {list(registry.NAMES)}")
    subjects, gaps = [], []
    for name in dict.fromkeys(names):
        on_gpu = name == "triton" and torch.cuda.is_available() and not interpreting()
        subject = Subject(name, torch.device("cuda" if on_gpu else "cpu"))
        if subject.is_interpreted and not interpreting():  # asking the backend would import Triton
            refusal = None if find_spec("triton") else "Triton is not installed"
        else:
            refusal = registry.load(name).refusal(subject.device, torch.float32)
        if refusal and asked is not None:
            raise ValueError(f"the {name} backend cannot run here: {refusal}")
        if refusal:
            gaps.append(f"the {name} backend: {refusal}")
            continue
        subjects.append(subject)
        if subject.is_interpreted:
            gaps.append(
                "triton on a GPU, or in bfloat16: it ran in the interpreter, on fewer and smaller cases, "
                f"and at no constant past {tasks.ALL_QUERIES:,}"
            )
    return subjects, gaps


def _layer_gaps(group: list[Layer], outcomes: list[Outcome]) -> Iterator[str]:
    layer = group[0]
    name = f"layer {layer.number}"
    if refused := [outcome for outcome in outcomes if outcome.refusal]:
        if len(refused) == len(outcomes):
            raise PatternError(refused[0].refusal)
        yield f"{len(refused)} cases on which {name} is refused, such as: {refused[0].refusal}"
    if untelling := sum(not outcome.is_telling for outcome in outcomes):
        if not any("values" in outcome.checks or outcome.failure for outcome in outcomes):
            raise PatternError(f"{name} cannot be tested: {UNTELLING}")
        yield f"the values of {untelling} cases of {name}: {UNTELLING}"
    if missed := sorted(set(boundaries.constants(layer)) - set(boundaries.tested_constants(layer))):
        yield f"lengths beside {name}'s constants {', '.join(f'{size:,}' for size in missed)}"
    if (layer.model.heads or 0) > thresholds.MAX_HEADS:
        yield f"{name}'s heads past {thresholds.MAX_HEADS}"
    if layer.uses_random and len(group) > 1:
        yield f"the random links of the {len(group) - 1} other layers like {name}"
    if layer.input_specs:
        yield f"your own inputs to {name}: they were made up"
    if shares_an_axis(layer):
        yield f"unequal lengths in {name}, which reads one axis of an input by both i and j"
    if layer.looks_ahead:
        yield f"the future and cache laws on {name}, which looks ahead"
