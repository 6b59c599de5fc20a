"""The shapes that an input may have, given the indices that read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

InputAxes = tuple[frozenset[str], ...]  # for each axis, the `ir.bare_name` of every index that reads it


class CallSizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int  # cached ones included
    kv_heads: int | None = None  # None: any number that divides the heads
    cached: bool = False  # then an input may go on past the newest token
    cross: bool = False


def is_per_token(axes: InputAxes) -> bool:
    """Whether it is read as `x[i]` and `x[j]` only."""
    return len(axes) == 2 and axes[0] == {"b"} and axes[1] <= {"i", "j"}


def covers_queries(names: frozenset[str], size: int, queries: int) -> bool:
    """Whether an axis that these indices read has entries for the call's queries, and not for its keys."""
    return names == {"i"} and size == queries


def slot_axes(axes: InputAxes) -> list[int]:
    """Those with an entry for each token."""
    return [axis for axis, names in enumerate(axes) if names & {"i", "j"}]


def check_shape(name: str, axes: InputAxes, shape: Sequence[int], sizes: CallSizes) -> None:
    """Of the axes under a bare index. Any other index is checked on the pairs that need it."""
    if len(shape) != len(axes):
        indices = ", ".join(max(names) or "…" for names in axes)
        short = f" (`{name}[i]` is short for `{name}[b, i]`)" if is_per_token(axes) else ""
        raise ValueError(
            f"input '{name}' has shape {tuple(shape)}; expected {len(axes)} "
            f"{'axis' if len(axes) == 1 else 'axes'}, one for each index of `{name}[{indices}]`{short}"
        )
    for axis, (names, size) in enumerate(zip(axes, shape, strict=True)):
        for index in sorted(names - {""}):
            if expected := _expected(index, names, size, sizes):
                raise ValueError(
                    f"input '{name}' has shape {tuple(shape)}, and index `{index}` reads axis {axis} of "
                    f"size {size}; expected {expected}"
                    + ". To share one entry, write 0 for that index"
                    * (size == 1)
                )


def _expected(index: str, names: frozenset[str], size: int, sizes: CallSizes) -> str | None:
    """None if the size will do."""
    if index == "b":
        return None if size in (1, sizes.batch) else f"the batch size, {sizes.batch}, or 1"
    if index == "h" and sizes.kv_heads is None:
        return None if size and sizes.heads % size == 0 else f"a divisor of the {sizes.heads} heads"
    if index == "h":
        counts = f"the {sizes.heads} query heads, the {sizes.kv_heads} KV heads, or 1"
        return None if size in (1, sizes.heads, sizes.kv_heads) else counts
    if sizes.cross:
        count, side = (sizes.queries, "queries") if index == "i" else (sizes.keys, "keys")
        return None if size == count else f"an entry for each of {count} {side}"
    takes_queries = names == {"i"} and sizes.queries != sizes.keys
    if (
        size == sizes.keys
        or (sizes.cached and size > sizes.keys)
        or (takes_queries and size == sizes.queries)
    ):
        return None
    whole = (
        f"all {sizes.keys} tokens so far, cached ones included" if sizes.cached else f"{sizes.keys} tokens"
    )
    return f"an entry for each of {whole}" + (f", or for each of {sizes.queries} queries" * takes_queries)
