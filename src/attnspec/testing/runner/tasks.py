"""Which cases a layer is tried on: some beside its constants, and the rest drawn by hypothesis."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from attnspec.analysis import oracle, thresholds
from attnspec.analysis.synthetic import UNSORTED_STYLES, TooManyEntries
from attnspec.backends.arguments import MAX_HEAD_DIM
from attnspec.compiler.batch import TableNeeded
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.testing import boundaries, strategies
from attnspec.testing.case import Case, shares_an_axis
from attnspec.testing.checks import CHECKS
from attnspec.testing.checks.subject import DTYPES

ALL_QUERIES = 10_000  # a longer case has only its last queries
INTERPRETED_SHARE = 8  # Triton's interpreter is slow, so it gets one drawn case in this many

_LAST_QUERIES = 70
_FEW_KEYS = 37
_LONGEST_RAGGED = 2000
_LARGE_HEADS = (576, 512), (320, 576), (640, 600)
_GRID_PAIRS = 2**25
_NO_LAWS = ("mask", "values", "gradients")


class Task(NamedTuple):
    layer: Layer
    case: Case
    checks: tuple[str, ...] = CHECKS


def draw(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
    # On a thread of its own, because hypothesis refuses to run inside the caller's own `@given` test.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_draw, strategy, count, seed).result()


def _draw(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return drawn[-count:]  # the first is always the simplest, which is among the boundary cases


def native_tasks(layer: Layer, examples: int, seed: int) -> list[Task]:
    drawn = strategies.cases(
        max_length=160, dtypes=["float32", *DTYPES], dropout=True, cross=layer.cross, own_queries=True
    )
    tasks = [Task(layer, case) for case in (*_fixed_cases(layer, 70), *draw(drawn, examples, seed))]
    tasks += [Task(layer, _large_heads(*sizes), _NO_LAWS) for sizes in _LARGE_HEADS]
    plain = Case(1, heads=boundaries.tested_heads(layer), seed=seed % 10_000)
    for length in boundaries.boundary_lengths(layer):
        tasks.append(Task(layer, with_length(plain, length, 600), ("mask",)))
        if layer.options.score is not None:  # the mask's check leaves it out
            tasks.append(Task(layer, with_length(plain, length, 0, last=20), ("values",)))
    for size in sorted({128, *boundaries.tested_constants(layer)}):
        tasks.append(Task(layer, with_length(plain, size + boundaries.PAST, ALL_QUERIES // plain.heads)))
        # Padding and a short document push the constant off every tile edge.
        shifted = replace(plain, padding=((0, 0, 3),), documents=((0, 10),))
        tasks.append(Task(layer, with_length(shifted, size + 45, 2000)))
        if size <= _LONGEST_RAGGED:
            tasks.append(Task(layer, ragged(plain, size + 20)))
    if layer.cross:
        tasks += _turned(tasks, _FEW_KEYS)
    if layer.inputs_for(Use.TOKEN):
        tasks += [Task(layer, replace(plain, length=150, seed=style)) for style in UNSORTED_STYLES]
    tasks += [Task(layer, case) for case in _grid_cases(layer, plain, _GRID_PAIRS)]
    model = layer.model
    if model.heads and model.heads <= thresholds.MAX_HEADS and (model.head_dim or 0) <= MAX_HEAD_DIM:
        dim = model.head_dim or 64
        sizes = {"heads": model.heads, "kv_heads": model.kv_heads or model.heads, "head_dim": dim}
        tasks.append(Task(layer, replace(plain, length=40, value_dim=dim, **sizes)))  # type: ignore[arg-type]
    return _in_order(tasks)


def interpreted_tasks(layer: Layer, examples: int, seed: int) -> list[Task]:
    drawn = strategies.cases(
        max_length=40,
        max_batch=2,
        heads=((1, 1), (2, 1), (2, 2)),
        head_dims=strategies.HEAD_DIMS[:6],
        dtypes=("float32", "float16"),
        dropout=True,
        cross=layer.cross,
        own_queries=True,
    )
    count = -(-examples // INTERPRETED_SHARE)
    tasks = [Task(layer, case) for case in _fixed_cases(layer, 20, small=True)]
    tasks += [Task(layer, case, _NO_LAWS) for case in draw(drawn, count, seed)]
    tasks.append(Task(layer, replace(_large_heads(*_LARGE_HEADS[0]), length=21, heads=1), _NO_LAWS[1:]))
    plain = Case(1, heads=min(boundaries.tested_heads(layer), 6), seed=seed % 10_000)
    tasks.append(Task(layer, replace(plain, length=129), ("mask",)))
    if layer.inputs_for(Use.TOKEN):
        tasks += [Task(layer, replace(plain, length=40, seed=style), _NO_LAWS) for style in UNSORTED_STYLES]
    if layer.grid and layer.grid.end <= ALL_QUERIES:
        tasks.append(Task(layer, with_length(plain, layer.grid.end, 200, last=40), _NO_LAWS))
    for size in boundaries.tested_constants(layer):
        if size <= ALL_QUERIES:
            case = with_length(plain, size + boundaries.PAST, 0, last=12)
            tasks.append(Task(layer, case, _NO_LAWS if size < 2000 else ("mask",)))
    if layer.cross:
        tasks += _turned([task for task in tasks if task.case.length <= _LONGEST_RAGGED], 12)
    return _in_order(tasks)


def _turned(tasks: list[Task], keys: int) -> list[Task]:
    """For each plain case, one with its length in queries, on few keys."""
    plain = (task for task in tasks if not (task.case.padding or task.case.documents))
    return [
        x._replace(case=replace(x.case, length=keys, queries=x.case.length))
        for x in plain
        if x.case.length != keys
    ]


def _large_heads(head_dim: int, value_dim: int) -> Case:
    return Case(35, heads=2, head_dim=head_dim, value_dim=value_dim, seed=5)


def ragged(case: Case, size: int) -> Case:
    """A long prefill, a single token, keys with no queries, queries with no keys and too many queries."""
    documents = (0, size), (0, size + 9), (0, size + 12)
    runs = (0, 0, 1), (0, 1, 0), (0, size - 2, 7), (0, size, 3)
    return replace(case, length=size + 16, queries=size + 6, documents=documents, query_documents=runs)


def _in_order(tasks: list[Task]) -> list[Task]:
    # A layer that needs a query for each key would take too long on a case that was cut to a few.
    kept = (
        x
        for x in tasks
        if not (shares_an_axis(x.layer) and x.case.queries and x.case.length > _LONGEST_RAGGED)
    )
    fitted = (x._replace(case=_fitting(x.layer, x.case).for_layer(x.layer)) for x in kept)
    return sorted(dict.fromkeys(fitted), key=lambda x: x.case.length)


def _fitting(layer: Layer, case: Case) -> Case:
    """With only its last queries, if an input would be too large to make up for them all."""
    if case.query_count > _LAST_QUERIES and any(len(axes) > 1 for axes in layer.input_axes.values()):
        try:
            case.arrays(layer)
        except TooManyEntries:
            return replace(case, queries=_LAST_QUERIES)
    return case


def with_length(case: Case, length: int, all_queries: int, last: int = _LAST_QUERIES) -> Case:
    return replace(case, length=length, queries=None if length <= max(all_queries, last) else last)


def _grid_cases(layer: Layer, plain: Case, pairs: int) -> Iterator[Case]:
    """Lengths that fill the grid, stop short of it and run past it, with as many queries as see `pairs`."""
    if layer.grid is None or (end := layer.grid.end) > boundaries.MAX_CONSTANT:
        return
    whole, keys = replace(plain, length=end), float(end)
    with suppress(PatternError, TableNeeded):  # the cases will report a fault, and `top` may see any key
        rows = np.linspace(layer.grid.start, end - 1, 16).astype(np.int64)
        keys = oracle.mask(layer, end, heads=plain.heads, rows=rows, **whole.sequence(layer)).sum() / len(
            rows
        )
    queries = max(int(pairs / plain.heads / max(keys, 1)), _LAST_QUERIES)
    yield with_length(plain, end, 0, queries)
    for length in (end - (end - layer.grid.start) // 3, end + 20):
        yield with_length(plain, length, 0, queries // 4)
    if end <= ALL_QUERIES:  # each document has a grid of its own
        packed = replace(plain, padding=((0, 0, 3),), documents=((0, end + 3),))
        yield with_length(packed, 2 * end + 3, 0, queries)


def _fixed_cases(layer: Layer, length: int, small: bool = False) -> Iterator[Case]:
    """Cases that reach every check, whatever is drawn."""
    heads, kv_heads = (2, 1) if small else (6, 2)
    grouped = Case(length, heads=heads, kv_heads=kv_heads)
    left_padded = Case(length) if small else grouped
    yield replace(left_padded, batch=2, padding=((1, 0, 5),), strided=True, seed=1)
    yield replace(grouped, documents=((0, 7),), dtype="float16", dropout_p=0.25, seed=2)
    yield replace(ragged(Case(1) if small else grouped, length // 2), seed=5)
    if not small:
        yield replace(
            grouped, batch=2, queries=length + 9, padding=((0, 60, length),), query_padding=((1, 2, 30),)
        )
        holes = (0, 3, 6), (0, length - 4, length), (1, 0, length)
        yield replace(grouped, batch=2, padding=holes, documents=((0, 20),), dtype="bfloat16", seed=3)
        yield replace(grouped, queries=3, head_dim=24, value_dim=7, dtype="float64", seed=4)
