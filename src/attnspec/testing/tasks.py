"""Which cases a layer is tried on: those placed by hand, and some drawn from `call_strategies.py`.

A `Task` is a layer, a `Case` and the checks to run, and `runner.py` runs them. `_table` lists a layer's
tasks, once for all subjects that run at full speed:

    native_tasks       a backend gets the whole table
    function_tasks     a user's function gets it at one set of sizes, with only the keywords that it takes
    interpreted_tasks  Triton's interpreter is slow, so it gets a few small cases of each kind instead

A layer's **constants** are the sizes that it measures positions against, such as a window's width.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attnspec.analysis import oracle, thresholds
from attnspec.analysis.synthetic import UNSORTED_STYLES, TooManyEntries
from attnspec.backends.rules import MAX_HEAD_DIM
from attnspec.compiler.batch import TableNeeded
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.testing.call_strategies import HEAD_DIMS, cases, draw
from attnspec.testing.case import (
    MAX_CONSTANT,
    PAST,
    Case,
    boundary_lengths,
    needs_equal_lengths,
    takes_trees,
    tested_constants,
    tested_heads,
)
from attnspec.testing.checks import CHECKS
from attnspec.testing.subject import DTYPES

LONGEST_WHOLE = 10_000  # a longer case has only its last queries, and the interpreter gets none

_INTERPRETED_SHARE = 8  # the interpreter gets one drawn case in this many
_LAST_QUERIES = 70
_FEW_TOKENS = 37  # on the short side of a `cross` file
_LONGEST_RAGGED = 2000
_LONGEST_CHEAP = 300  # for a user's function, which may well be dense
_LARGE_HEADS = (576, 512), (320, 576), (640, 600)  # the sizes of keys and of values
_GRID_PAIRS = 2**25
_NO_LAWS = ("mask", "values", "gradients")


class Task(NamedTuple):
    """One run of `check_case`, less its subject."""

    layer: Layer
    case: Case
    checks: tuple[str, ...] = CHECKS


def _ragged(case: Case, size: int) -> Case:
    """Returns a packed batch as a server makes it, whose longest document has `size` keys.

    It has a single token, a long prefill, queries with no keys, too many queries and keys with no queries.
    """
    documents = (0, size), (0, size + 9), (0, size + 12)
    runs = (0, 0, 1), (0, 1, 0), (0, size - 2, 7), (0, size, 3)
    return replace(case, length=size + 16, queries=size + 6, documents=documents, query_documents=runs)


# The fixed cases reach every check and keyword, whatever is drawn.
_GROUPED = Case(70, heads=6, kv_heads=2)
_HOLES = (0, 3, 6), (0, 66, 70), (1, 0, 70)
_FORKS = (0, 30, 19), (0, 45, 19), (0, 52, 33), (0, 60, 29), (1, 13, 10), (1, 14, 12), (1, 67, 40)
_FIXED_NATIVE = (
    replace(_GROUPED, batch=2, padding=((1, 0, 5),), strided=True, seed=1, low_scores=True),
    replace(_GROUPED, documents=((0, 7),), dtype="float16", dropout_p=0.25, seed=2),
    replace(_ragged(_GROUPED, 35), seed=5),
    replace(_GROUPED, batch=2, queries=79, padding=((0, 60, 70),), query_padding=((1, 2, 30),)),
    replace(
        _GROUPED, batch=2, padding=_HOLES, documents=((0, 20),), dtype="bfloat16", seed=3, low_scores=True
    ),
    replace(_GROUPED, queries=3, head_dim=24, value_dim=7, dtype="float64", seed=4),
    replace(_GROUPED, batch=2, padding=((1, 9, 12),), documents=((1, 50),), forks=_FORKS, seed=6),
)
_FIXED_INTERPRETED = (
    Case(20, batch=2, padding=((1, 0, 5),), strided=True, seed=1, low_scores=True),
    Case(20, heads=2, documents=((0, 7),), dtype="float16", dropout_p=0.25, seed=2),
    _ragged(Case(1, seed=5), 10),
    Case(14, forks=((0, 8, 4), (0, 10, 7), (0, 12, 8)), seed=6),
)


def native_tasks(layer: Layer, examples: int, seed: int) -> list[Task]:
    """Returns the tasks for a backend that runs at its full speed. `examples` of them are drawn."""
    return _fitted(layer, _table(layer, examples, seed, max_drawn_length=160))


def _table(layer: Layer, examples: int, seed: int, max_drawn_length: int) -> list[Task]:
    """Returns every kind of task for the layer. Their cases are not yet fitted to it."""
    strategy = cases(
        max_length=max_drawn_length,
        dtypes=["float32", *DTYPES],
        dropout=True,
        cross=layer.cross,
        own_queries=True,
        trees=True,
    )
    tasks = [Task(layer, case) for case in (*_FIXED_NATIVE, *draw(strategy, examples, seed))]
    tasks += [Task(layer, _large_heads(*sizes), _NO_LAWS) for sizes in _LARGE_HEADS]
    plain = Case(1, heads=tested_heads(layer), seed=seed % 10_000)
    for length in boundary_lengths(layer):
        tasks.append(Task(layer, _with_length(plain, length, whole_up_to=600), ("mask",)))
        if layer.options.score is not None:  # the mask's check leaves it out
            tasks.append(Task(layer, _with_length(plain, length, last=20), ("values",)))
    # Padding and a short document push a constant off every tile edge.
    shifted = replace(plain, padding=((0, 0, 3),), documents=((0, 10),))
    for size in sorted({128, *tested_constants(layer)}):
        tasks.append(Task(layer, _with_length(plain, size + PAST, whole_up_to=LONGEST_WHOLE // plain.heads)))
        tasks.append(Task(layer, _with_length(shifted, size + 45, whole_up_to=2000)))
        if size <= _LONGEST_RAGGED:
            tasks.append(Task(layer, _ragged(plain, size + 20)))
        if size <= _LONGEST_RAGGED and takes_trees(layer):  # both branches pass the constant
            tasks.append(
                Task(layer, replace(plain, length=size + 40, forks=((0, size + 15, max(size - 10, 0)),)))
            )
    if layer.cross:
        tasks += _on_few_keys(tasks, _FEW_TOKENS)
    if layer.inputs_for(Use.TOKEN):  # these seeds make up per-token inputs that are out of order
        tasks += [Task(layer, replace(plain, length=150, seed=style)) for style in UNSORTED_STYLES]
    tasks += [Task(layer, case) for case in _grid_cases(layer, plain)]
    model = layer.model
    if model.heads and model.heads <= thresholds.MAX_HEADS and (model.head_dim or 0) <= MAX_HEAD_DIM:
        dim = model.head_dim or 64
        files_sizes = Case(40, None, 1, model.heads, model.kv_heads or model.heads, dim, dim, seed=plain.seed)
        tasks.append(Task(layer, files_sizes))
    return tasks


def interpreted_tasks(layer: Layer, examples: int, seed: int) -> list[Task]:
    """Returns the tasks for Triton's interpreter, which gets only a share of the `examples`."""
    strategy = cases(
        max_length=40,
        max_batch=2,
        heads=((1, 1), (2, 1), (2, 2)),
        head_dims=HEAD_DIMS[:6],
        dtypes=("float32", "float16"),
        dropout=True,
        cross=layer.cross,
        own_queries=True,
        trees=True,
    )
    drawn = draw(strategy, math.ceil(examples / _INTERPRETED_SHARE), seed)
    tasks = [Task(layer, case) for case in _FIXED_INTERPRETED]
    tasks += [Task(layer, case, _NO_LAWS) for case in drawn]
    large_heads = replace(_large_heads(*_LARGE_HEADS[0]), length=21, heads=1)
    tasks.append(Task(layer, large_heads, ("values", "gradients")))
    plain = Case(1, heads=min(tested_heads(layer), 6), seed=seed % 10_000)
    tasks.append(Task(layer, replace(plain, length=129), ("mask",)))
    if layer.inputs_for(Use.TOKEN):
        tasks += [Task(layer, replace(plain, length=40, seed=style), _NO_LAWS) for style in UNSORTED_STYLES]
    if layer.grid and layer.grid.end <= LONGEST_WHOLE:
        tasks.append(Task(layer, _with_length(plain, layer.grid.end, whole_up_to=200, last=40), _NO_LAWS))
    for size in tested_constants(layer):
        if size <= LONGEST_WHOLE:
            checks = _NO_LAWS if size < 2000 else ("mask",)
            tasks.append(Task(layer, _with_length(plain, size + PAST, last=12), checks))
    if layer.cross:
        tasks += _on_few_keys([task for task in tasks if task.case.length <= _LONGEST_RAGGED], 12)
    return _fitted(layer, tasks)


def function_tasks(
    layer: Layer,
    examples: int,
    seed: int,
    largest: Case,
    *,
    gradients: bool,
    padding: bool,
    documents: bool,
    fewer_queries: bool,
    own_queries: bool,
    trees: bool,
) -> list[Task]:
    """Returns the table's tasks as a user's function can take them. The switches are `check_attention`'s.

    Every case has the heads, head size and dtype of `largest`, and is no longer.
    """
    is_taken = {
        "padding": padding,
        "documents": documents,
        "forks": trees,
        "query_padding": own_queries or (layer.cross and padding),
        "query_documents": documents and (own_queries or layer.cross),
    }
    varied_fields = ["length", "queries", "batch", "seed", *filter(is_taken.get, is_taken)]
    checks = tuple(check for check in CHECKS if gradients or check != "gradients")
    tasks = []
    for _, case, table_checks in _table(layer, examples, seed, min(largest.length, 80)):
        is_long = case.longest > _LONGEST_CHEAP
        if is_long and (
            table_checks != CHECKS or (case.documents and not documents) or (case.forks and not trees)
        ):
            continue  # it would add little to the plain case past each constant
        case = replace(largest, **{name: getattr(case, name) for name in varied_fields})
        case = case.cut(min(case.length, largest.length))
        if case.is_apart(layer):
            case = replace(case, queries=case.queries and min(case.queries, largest.length))
        # A function that wraps attnspec would refuse a case that needs a query_mask.
        elif is_long or not fewer_queries or case.first_query < 0 or case.needs_query_mask(layer):
            case = replace(case, queries=None)
        tasks.append(Task(layer, case.for_layer(layer), checks))
    return sorted(dict.fromkeys(tasks), key=lambda task: task.case.longest)


def _with_length(case: Case, length: int, whole_up_to: int = 0, last: int = _LAST_QUERIES) -> Case:
    """Returns the case with that many keys. Past `whole_up_to` it has only its `last` queries, for speed."""
    return replace(case, length=length, queries=None if length <= max(whole_up_to, last) else last)


def _large_heads(head_dim: int, value_dim: int) -> Case:
    return Case(35, heads=2, head_dim=head_dim, value_dim=value_dim, seed=5)


def _on_few_keys(tasks: list[Task], keys: int) -> list[Task]:
    """Returns, for each task with no padding or documents, one that has its length in queries."""
    return [
        task._replace(case=replace(task.case, length=keys, queries=task.case.length))
        for task in tasks
        if not (task.case.padding or task.case.documents) and task.case.length != keys
    ]


def _grid_cases(layer: Layer, plain: Case) -> Iterator[Case]:
    """Yields cases that fill the layer's grid, stop short of it and run past it, and one with two grids."""
    grid = layer.grid
    if grid is None or grid.end > MAX_CONSTANT:
        return
    # Each gets as many queries as see about `_GRID_PAIRS`, to judge by a few rows of the mask.
    keys_seen = float(grid.end)
    with suppress(PatternError, TableNeeded):  # the cases will report a fault, and `top` may see any key
        rows = np.linspace(grid.start, grid.end - 1, 16).astype(np.int64)
        arrays = replace(plain, length=grid.end).sequence(layer)
        keys_seen = oracle.mask(layer, grid.end, heads=plain.heads, rows=rows, **arrays).sum() / len(rows)
    queries = max(int(_GRID_PAIRS / plain.heads / max(keys_seen, 1)), _LAST_QUERIES)
    yield _with_length(plain, grid.end, last=queries)
    for length in (grid.end - (grid.end - grid.start) // 3, grid.end + 20):
        yield _with_length(plain, length, last=queries // 4)
    if grid.end <= LONGEST_WHOLE:  # each document has a grid of its own
        packed = replace(plain, padding=((0, 0, 3),), documents=((0, grid.end + 3),))
        yield _with_length(packed, 2 * grid.end + 3, last=queries)


def _fitted(layer: Layer, tasks: list[Task]) -> list[Task]:
    """Returns the tasks with cases that the layer takes, without repeats, and the shortest first."""
    fitted = []
    for task in tasks:
        case = task.case
        if needs_equal_lengths(layer) and case.queries and case.length > _LONGEST_RAGGED:
            continue  # it was cut to a few queries for speed, and would get them all back
        if case.query_count > _LAST_QUERIES and any(len(axes) > 1 for axes in layer.input_axes.values()):
            try:
                case.arrays(layer)
            except TooManyEntries:  # an input would be too large to make up for all the queries
                case = replace(case, queries=_LAST_QUERIES)
        fitted.append(task._replace(case=case.for_layer(layer)))
    return sorted(dict.fromkeys(fitted), key=lambda task: task.case.length)
