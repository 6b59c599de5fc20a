"""A list of statements in its shortest form, such as `(a x5; b) x4`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

_LONGEST_INNER_PERIOD = 64  # a search for every period at every layer would be quadratic


def shortest_period(items: Sequence[str]) -> int:
    """The least p with items[k] == items[k + p] throughout, from the Knuth-Morris-Pratt borders."""
    borders = [0]
    for item in items[1:]:
        border = borders[-1]
        while border and items[border] != item:
            border = borders[border - 1]
        borders.append(border + (items[border] == item))
    return len(items) - borders[-1]


def fold_repeats(statements: Sequence[str]) -> Iterator[str]:
    start = 0
    while start < len(statements):
        period, count = _longest_repeat(statements, start)
        unit = statements[start]
        if period > 1:
            unit = f"({'; '.join(fold_repeats(statements[start : start + period]))})"
        yield unit if count == 1 else f"{unit} x{count}"
        start += period * count


def _longest_repeat(items: Sequence[str], start: int) -> tuple[int, int]:
    """The period and the count of the repeat at `start` that covers the most items."""
    periods = list(range(1, min(_LONGEST_INNER_PERIOD, (len(items) - start) // 2) + 1))
    if start == 0:
        periods.append(shortest_period(items))
    best_period, best_count = 1, 1
    for period in periods:
        unit, count = items[start : start + period], 1
        while items[start + count * period : start + (count + 1) * period] == unit:
            count += 1
        if count > 1 and period * count > best_period * best_count:
            best_period, best_count = period, count
    return best_period, best_count
