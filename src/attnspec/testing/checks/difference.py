"""What a failed check says."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from attnspec.compiler.batch import Bools, Ints

_ROWS_DRAWN, _KEYS_DRAWN = 12, 64


class Difference(AssertionError):
    """The subject does not do what the pattern says.

    `query` and `key` are slots on the keys' length axis, but a query that is apart has its slot in q.
    """

    def __init__(
        self, check: str, message: str, query: int | None = None, key: int | None = None, picture: str = ""
    ) -> None:
        super().__init__(check, message, query, key, picture)
        self.check, self.message, self.query, self.key, self.picture = check, message, query, key, picture

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.picture}" if self.picture else self.message


def of_masks(times: Ints, seen: Bools, queries: Ints, where: str) -> Difference:
    """`times` counts how often each of `queries` took each key. It must differ from `seen` somewhere."""
    row, key = map(int, np.argwhere(times != seen)[0])
    taken = int(times[row, key])
    if not seen[row, key]:
        fault = f"sees key {key}, which the pattern hides"
    else:
        fault = f"counts key {key} {taken} times" if taken else f"misses key {key}, which the pattern shows"
    rows, keys = _around(row, _ROWS_DRAWN, len(seen)), _around(key, _KEYS_DRAWN, seen.shape[1])
    marks = np.array([".", "+", "+", "-", "#", "2"])[3 * seen[rows, keys] + times[rows, keys].clip(0, 2)]
    lines = [f"{'':>8} keys {keys.start} to {keys.stop - 1}"]
    lines += [f"{query:>8} {''.join(line)}" for query, line in zip(queries[rows], marks, strict=True)]
    lines.append(f"{'':>8} # seen  . hidden  + extra  - missing  2 counted more than once")
    return Difference(
        "mask", f"query {queries[row]} {fault}{where}", int(queries[row]), key, "\n".join(lines)
    )


def _around(center: int, size: int, length: int) -> slice:
    start = max(min(center - size // 2, length - size), 0)
    return slice(start, min(start + size, length))


def errors(got: Tensor, expected: Tensor) -> Tensor:
    same = (got == expected) | (got.isnan() & expected.isnan())
    return (got - expected).abs().masked_fill(same, 0).nan_to_num(np.inf, np.inf)


def worst_entry(got: Tensor, expected: Tensor, allowed: Tensor) -> tuple[tuple[int, ...], float, float]:
    """The entry that takes the most of what it is allowed: where it is, its error, and that limit."""
    error = errors(got, expected)
    allowed = allowed.expand(error.shape)
    taken = (error / allowed).masked_fill(allowed.isinf(), -1).nan_to_num(0, np.inf)
    at = tuple(map(int, np.unravel_index(int(taken.argmax()), error.shape)))
    return at, float(error[at]), float(allowed[at])


def require_close(
    check: str,
    what: str,
    got: Tensor,
    expected: Tensor,
    allowed: Tensor,
    queries: Ints | None,
    is_input: bool = False,
) -> None:
    """Axis 2 holds `queries`, or else keys, unless the tensors have an input's shape."""
    got = got.detach().cpu().double()
    at, error, limit = worst_entry(got, expected, allowed)
    if error <= limit:
        return
    query = key = None
    if is_input:
        place = f"entry {list(at)}"
    elif len(at) == 1:
        place = f"head {at[0]}"
    elif queries is None:
        key = at[2]
        place = f"key {key} (batch row {at[0]}, KV head {at[1]})"
    else:
        query = int(queries[at[2]])
        place = f"query {query} (batch row {at[0]}, head {at[1]})"
    figures = f"got {float(got[at]):.8g}, expected {float(expected[at]):.8g} ± {limit:.2g}"
    raise Difference(check, f"{what} at {place}: {figures}", query, key)


def require_like(what: str, got: Tensor, shape: tuple[int, ...], dtype: object) -> None:
    if (got.shape, got.dtype) != (shape, dtype):
        raise Difference(
            "values", f"{what} is {tuple(got.shape)} {got.dtype}; expected {tuple(shape)} {dtype}"
        )
