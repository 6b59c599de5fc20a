"""From a failing case to the simplest one that still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from attnspec.testing.case import Case


def shrink(
    case: Case, fails: Callable[[Case], bool], lengths: Sequence[int], keep_sizes: bool = False
) -> Case:
    """`lengths` are worth trying first. With `keep_sizes`, heads, head sizes and dtype stay as they are."""
    fails = cache(fails)
    while True:
        start = case
        while simpler := next(filter(fails, _simpler(case, keep_sizes)), None):
            case = simpler
        case = _shortest(case, fails, lengths)
        if case == start:
            return case


def _simpler(case: Case, keep_sizes: bool) -> Iterator[Case]:
    plain = Case(case.length)
    changes = [replace(case, dropout_p=0.0), replace(case, strided=False), replace(case, seed=0)]
    changes += [_only_row(case, row) for row in range(case.batch)]
    changes += [replace(case, padding=_without(case.padding, at)) for at in range(len(case.padding))]
    changes += [replace(case, documents=_without(case.documents, at)) for at in range(len(case.documents))]
    if not keep_sizes:
        changes += [replace(case, heads=heads, kv_heads=1) for heads in (1, 2) if heads < case.heads]
        changes += [replace(case, kv_heads=1), replace(case, dtype=plain.dtype)]
        changes.append(replace(case, head_dim=plain.head_dim, value_dim=plain.value_dim))
    if case.length <= 256:  # on a long case, all the queries would be slow
        changes.append(replace(case, queries=None))
    return (change for change in changes if change != case)


def _without(items: tuple, at: int) -> tuple:
    return items[:at] + items[at + 1 :]


def _only_row(case: Case, kept: int) -> Case:
    padding = tuple((0, start, stop) for row, start, stop in case.padding if row == kept)
    documents = tuple((0, slot) for row, slot in case.documents if row == kept)
    return replace(case, batch=1, padding=padding, documents=documents)


def _shortest(case: Case, fails: Callable[[Case], bool], lengths: Sequence[int]) -> Case:
    """The first of the likely lengths that fails, and then a bisection below it."""
    passing, failing = 0, case.length
    for length in sorted({*range(1, 9), *lengths}):
        if length >= failing:
            break
        passing, failing = (passing, length) if fails(_cut(case, length)) else (length, failing)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(_cut(case, middle)) else (middle, failing)
    return _cut(case, failing)


def _cut(case: Case, length: int) -> Case:
    return replace(
        case,
        length=length,
        queries=case.queries if case.queries and case.queries < length else None,
        padding=tuple((row, start, min(stop, length)) for row, start, stop in case.padding if start < length),
        documents=tuple(start for start in case.documents if start[1] < length),
    )
