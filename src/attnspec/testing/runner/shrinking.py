"""From a failing case to the simplest one that still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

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
    for name in ("query_padding", "query_documents"):
        items = getattr(case, name) or ()
        changes += [replace(case, **{name: _without(items, at)}) for at in range(len(items))]  # type: ignore[arg-type]
    changes.append(replace(case, query_padding=case.query_padding or None))
    if _counts_apart(case):
        count = case.query_count
        changes += [replace(case, queries=count - (count >> shift)) for shift in range(1, count.bit_length())]
    if not keep_sizes:
        changes += [replace(case, heads=heads, kv_heads=1) for heads in (1, 2) if heads < case.heads]
        changes += [replace(case, kv_heads=1), replace(case, dtype=plain.dtype)]
        changes.append(replace(case, head_dim=plain.head_dim, value_dim=plain.value_dim))
    if case.length <= 256 and not _counts_apart(case):  # on a long case, all the queries would be slow
        changes.append(replace(case, queries=None))
    return (change for change in changes if change != case)


def _counts_apart(case: Case) -> bool:
    return case.has_own_queries or case.query_count > case.length


def _without(items: tuple, at: int) -> tuple:
    return items[:at] + items[at + 1 :]


def _only_row(case: Case, kept: int) -> Case:
    def own(items: Any) -> Any:
        return items and tuple((0, *rest) for row, *rest in items if row == kept)

    names = "padding", "documents", "query_padding", "query_documents"
    return replace(case, batch=1, **{name: own(getattr(case, name)) for name in names})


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
        queries=case.queries if _counts_apart(case) or case.query_count < length else None,
        padding=tuple((row, start, min(stop, length)) for row, start, stop in case.padding if start < length),
        documents=tuple(start for start in case.documents if start[1] < length),
    )
