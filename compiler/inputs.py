"""The inputs of a layer: how it reads each one, and the shapes that each may therefore have.

An **input** is an array that a file declares with `input x`, and that comes with each call. A pattern or a
score reads it by index, as in `x[i]` or `x[h, i - j]`, or a pattern takes it as a table of links, `links(x)`.
A **bare** index is `b`, `h`, `i` or `j` alone. It fixes the size of its axis: the batch, the heads or the
tokens. `x[i]` is short for `x[b, i]`.

`Layer.input_specs` has one `InputSpec` for each name. `batch/reading.py` checks a call's arrays against them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.rewriting import split_links

# For each axis, the `ir.bare_name` of every index that reads it: "b", "h", "i", "j", or "" if it is not bare.
InputAxes = tuple[frozenset[str], ...]


class Use(Flag):
    """The ways in which a layer reads an input. One input may have several."""

    TOKEN = auto()  # the pattern reads `x[i]` or `x[j]`
    INDEX = auto()  # the pattern reads it with any other indices
    LINKS = auto()  # the pattern has `links(x)`
    PLANNED_LINKS = auto()  # the planner must read those links, as in `~links(x)`
    FOLLOWED_LINKS = auto()  # kernels follow those links at run time
    SCORE = auto()  # the score reads it

    PATTERN = TOKEN | INDEX | LINKS
    PLAN = TOKEN | INDEX | PLANNED_LINKS  # other values need another plan
    ANY = PATTERN | SCORE


@dataclass(frozen=True)
class InputSpec:
    """How one layer reads one input. The booleans follow from the rest, and spare each call that work."""

    uses: Use
    axes: InputAxes  # empty for a table of links, which is read by no index
    is_links: bool
    is_planned: bool  # it has a use in `Use.PLAN`
    is_per_token: bool  # the pattern and the score both read it as `x[i]` and `x[j]` only


def describe_inputs(
    pattern: ir.Condition, predicate: ir.Condition, score: ir.Expr | None
) -> dict[str, InputSpec]:
    """Returns a spec for each input that a layer reads. `predicate` is its pattern with causality applied.

    >>> from attnspec import parse
    >>> layer = parse("input part, t, bias; same(part) | links(t) with score = qk + bias[h]")[0]
    >>> {name: spec.uses.name for name, spec in layer.input_specs.items()}
    {'part': 'TOKEN', 'bias': 'SCORE', 't': 'LINKS|FOLLOWED_LINKS'}
    """
    uses: dict[str, Use] = {}
    axes: dict[str, InputAxes] = {}
    for read, use in _indexed_reads(pattern, score):
        uses[read.name] = uses.get(read.name, use) | use
        indices = tuple(frozenset([ir.bare_name(index)]) for index in read.indices)
        earlier = axes.get(read.name, indices)
        axes[read.name] = tuple(old | new for old, new in zip(earlier, indices, strict=True))
    for name, use in _tables_of_links(predicate):
        uses[name] = uses.get(name, use) | use
        axes.setdefault(name, ())
    return {
        name: InputSpec(use, axes[name], Use.LINKS in use, bool(use & Use.PLAN), is_per_token(axes[name]))
        for name, use in uses.items()
    }


def _indexed_reads(pattern: ir.Condition, score: ir.Expr | None) -> Iterator[tuple[ir.Element, Use]]:
    for tree, is_score in (pattern, False), (score, True):
        for node in ir.walk(tree) if tree else ():
            if isinstance(node, ir.Lookup):
                yield ir.as_element(node), Use.SCORE if is_score else Use.TOKEN
            elif isinstance(node, ir.Element):
                yield node, Use.SCORE if is_score else Use.INDEX


def _tables_of_links(predicate: ir.Condition) -> Iterator[tuple[str, Use]]:
    if readers := table_readers(predicate):
        fixed, terms = split_links(predicate)
        yield from ((node.table, Use.LINKS) for node in readers)
        yield from ((node.table, Use.PLANNED_LINKS) for node in table_readers(fixed))
        yield from ((node.table, Use.FOLLOWED_LINKS) for term in terms for node in table_readers(term.links))


def table_readers(tree: ir.Node) -> tuple[ir.Links, ...]:
    """Returns each use of `links` in the tree. A `top` is an `ir.Links` too, but its table is no input."""
    return tuple(node for node in ir.walk(tree) if type(node) is ir.Links)


class CallSizes(NamedTuple):
    """The sizes of a call, which the axes under bare indices must match."""

    batch: int
    heads: int
    queries: int
    keys: int  # cached ones included
    kv_heads: int | None = None  # None: any number that divides the heads
    cached: bool = False  # then an input may go on past the newest token
    cross: bool = False


def is_per_token(axes: InputAxes) -> bool:
    """Returns whether an input with these axes is read as `x[i]` and `x[j]` only."""
    return len(axes) == 2 and axes[0] == {"b"} and axes[1] <= {"i", "j"}


def covers_queries(names: frozenset[str], size: int, queries: int) -> bool:
    """Returns whether an axis that these indices read has entries for the call's queries alone."""
    return names == {"i"} and size == queries


def slot_axes(axes: InputAxes) -> list[int]:
    """Returns the axes that have an entry for each token."""
    return [axis for axis, names in enumerate(axes) if names & {"i", "j"}]


def check_shape(name: str, axes: InputAxes, shape: Sequence[int], sizes: CallSizes) -> None:
    """Raises ValueError unless the input has the right rank, and the right size under each bare index.

    Any other index is checked on the pairs that evaluate it, by `simplify/faults.py`.
    """
    if len(shape) != len(axes):
        indices = ", ".join(max(names) or "…" for names in axes)
        short = f" (`{name}[i]` is short for `{name}[b, i]`)" if is_per_token(axes) else ""
        raise ValueError(
            f"input '{name}' has shape {tuple(shape)}; expected {len(axes)} "
            f"{'axis' if len(axes) == 1 else 'axes'}, one for each index of `{name}[{indices}]`{short}"
        )
    for axis, (names, size) in enumerate(zip(axes, shape, strict=True)):
        for index in sorted(names - {""}):
            if expected := _expected_size(index, names, size, sizes):
                fix = ". To share one entry, write 0 for that index" if size == 1 else ""
                raise ValueError(
                    f"input '{name}' has shape {tuple(shape)}, and index `{index}` reads axis {axis} of "
                    f"size {size}; expected {expected}{fix}"
                )


def _expected_size(index: str, names: frozenset[str], size: int, sizes: CallSizes) -> str | None:
    """Returns the size that a bare index needs, in words, or None if `size` will do."""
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
    if (
        size == sizes.keys
        or (sizes.cached and size > sizes.keys)
        or covers_queries(names, size, sizes.queries)
    ):
        return None
    expected = f"an entry for each of {sizes.keys} tokens"
    if sizes.cached:
        expected = f"an entry for each of all {sizes.keys} tokens so far, cached ones included"
    if names == {"i"} and sizes.queries != sizes.keys:
        expected += f", or for each of {sizes.queries} queries"
    return expected
