"""Each rank's pairs, memory and traffic, worked out in one process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.analysis.costs import indexer_widths, run_time_tables, table_widths
from attnspec.analysis.counting import most_linked_keys, unknown_links, with_all_links, without_links
from attnspec.analysis.sequence import Inputs, TokenSequence, distinct_heads, first_alike, plans
from attnspec.analysis.sizes import Sizes
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Ints, by_lower_case_name
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Pass
from attnspec.dsl import as_layout
from attnspec.sharding.assignment import Assignment, assign
from attnspec.sharding.traffic import Seen, demand, in_flight, kv_heads_of, seen_in

MAX_RANKS = 4096  # the counts take ranks² memory
QUICK_DRAWS = 2**22  # queries, over all the heads and layers that use `random`

_QUERIES_AT_ONCE = 2**21
_MAX_VALUES = 2**55  # in the queries of all layers; a rank's bytes are a small multiple of that

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class RankFigures:
    """One forward pass over one sequence, with an entry for each rank. Bytes are None without sizes."""

    pairs: Floats  # the mean over heads
    sent_keys: Floats  # each with its value; the mean over KV heads
    received_keys: Floats
    held_keys: Ints  # the most at one time, its own included
    sent_bytes: Ints | None
    received_bytes: Ints | None
    memory_bytes: Ints | None  # q, k, v, output and log-sum-exp, and keys and values in flight
    at_most: bool  # `pairs` is the most that links which come with a call could lead to

    @property
    def imbalance(self) -> float:
        """The slowest rank's pairs over the mean."""
        return float(self.pairs.max() / self.pairs.mean()) if self.pairs.any() else 1.0

    def as_dict(self) -> dict[str, Any]:
        columns = {each.name: getattr(self, each.name) for each in fields(RankFigures)}
        return {name: np.asarray(column).tolist() for name, column in columns.items()}


@dataclass(frozen=True, eq=False)
class Prediction(RankFigures):
    """The totals of a stack, and each layer's figures. Backward sends `sent_bytes + received_bytes`."""

    assignment: Assignment
    exact: bool  # False only with `estimate=True`
    layers: tuple[RankFigures, ...] = field(repr=False)

    @property
    def all_gather_keys(self) -> int:
        """What all ranks together would receive if each layer gathered every key."""
        return len(self.layers) * self.assignment.n * (self.assignment.ranks - 1)

    def as_dict(self) -> dict[str, Any]:
        return {
            "ranks": self.assignment.ranks,
            "assignment": self.assignment.name,
            "exact": self.exact,
            "tokens": self.assignment.shares.tolist(),
            **super().as_dict(),
            "all_gather_keys": self.all_gather_keys,
            "layers": [layer.as_dict() for layer in self.layers],
        }


class _Counts(NamedTuple):
    pairs: Floats
    sent: Floats
    received: Floats
    arriving: Ints  # at one time
    leaving: Ints
    is_bound: bool


def predict(
    layout: Layout | Layer | str,
    n: int,
    ranks: int,
    *,
    inputs: Inputs | None = None,
    links: Mapping[str, int] | None = None,
    document_ids: ArrayLike | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    d_model: int | None = None,
    dtype: object = "bfloat16",
    estimate: bool = False,
) -> Prediction:
    """What `attnspec.context_parallel` would do with `n` tokens. A size replaces the file's in all layers.

    With `estimate`, one KV head of one layer stands for all that `random` draws for, where all would be slow.
    A table of links in `inputs` counts as given to `prepare`. One that is left out comes with each call, and
    `links` may give the links in a row of it.
    """
    layout = as_layout(layout)
    if layout.cross:
        raise ValueError(
            "context parallelism splits one sequence among the ranks, and a `cross` file has two"
        )
    if ranks > MAX_RANKS:
        raise ValueError(f"got {ranks:,} ranks; the limit of a prediction is {MAX_RANKS:,}")
    named, widths = by_lower_case_name(inputs), by_lower_case_name(links)
    widths = table_widths(
        layout,
        dict.fromkeys(run_time_tables(layout) - {*named}, MAX_TOKENS)
        | indexer_widths(layout, named)
        | widths,
        named,
    )
    given = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "d_model": d_model}
    layer_sizes = Sizes.of_layers(layout, dtype, **given)
    assignment = assign(layout, n, ranks)
    width = max(
        max((x.heads or x.kv_heads or 0) * max(x.head_dim or 0, x.value_dim or 0), x.d_model or 0)
        for x in layer_sizes
    )
    if len(layout) * assignment.n * width > _MAX_VALUES:
        raise ValueError("the model is too large for a prediction, which counts bytes in 64 bits")
    sequence, firsts = TokenSequence(n, heads, inputs, document_ids), first_alike(layout)
    drawn = {first.number: first for first in firsts if first.uses_random}
    draws = sum(n * distinct_heads(layer, heads, inputs) for layer in drawn.values())
    sampled = estimate and draws > QUICK_DRAWS
    if sampled:
        by_pattern: dict[object, Layer] = {}
        firsts = [by_pattern.setdefault((first.pattern, first.model.heads), first) for first in firsts]
    counted: dict[tuple[int, int], _Counts] = {}
    layers = []
    for first, sizes in zip(firsts, layer_sizes, strict=True):
        unknown = unknown_links(first, widths)
        widest = with_all_links(first, unknown)
        batch = sequence.batch(widest)
        key = first.number, min(sizes.kv_heads or batch.heads, batch.heads)
        if key not in counted:
            most = None
            if unknown:
                linked = most_linked_keys(unknown, batch.keys, distinct_heads(first, heads, inputs), widths)
                most = _most_pairs(without_links(first, unknown), batch, linked)
            counted[key] = _count(widest, batch, key[1], assignment, sampled and first.uses_random, most)
        layers.append((counted[key], sizes))
    return Prediction(
        **vars(_figures(layers, assignment)),
        assignment=assignment,
        exact=not sampled,
        layers=tuple(_figures([layer], assignment) for layer in layers),
    )


def _most_pairs(fixed: Layer, batch: Batch, linked: Floats) -> Floats:
    """For each query: its pairs in the `fixed` layer, and that many more."""
    most = linked.copy()
    for each in _passes(fixed, batch):
        most[each.queries] += each.keys_per_query() * len(each.heads) / batch.heads
    return most


def _count(
    layer: Layer, batch: Batch, kv_heads: int, assignment: Assignment, sampled: bool, most: Floats | None
) -> _Counts:
    """Keys travel as for `layer`, and a query has at most `most` pairs."""
    all_kv_heads = kv_heads
    if sampled and not layer.inputs_for(Use.LINKS) and ir.HEAD not in ir.walk(layer.predicate):
        batch, kv_heads = replace(batch, heads=batch.heads // kv_heads), 1
    owners, pairs = assignment.owners(), np.zeros(assignment.ranks)
    left = None if most is None else most * batch.heads
    seen: list[Seen] = []
    readers: list[list[int]] = [[] for _ in range(kv_heads)]  # the passes that read each KV head
    for each in _passes(layer, batch):
        rank = owners[each.queries]
        found: Any = each.keys_per_query() * len(each.heads)
        if left is not None:
            found = np.minimum(found, left[each.queries])
            left[each.queries] -= found
        pairs += np.bincount(rank, found, assignment.ranks)
        for kv_head in kv_heads_of(each, batch.heads, kv_heads):
            readers[kv_head].append(len(seen))
        seen.append(seen_in(each, rank, assignment.n))
    on_any_head = demand(seen, assignment)
    moved = np.zeros_like(on_any_head)
    for numbers, alike in Counter(map(tuple, readers)).items():
        some = [seen[number] for number in numbers]
        moved += alike * (on_any_head if len(some) == len(seen) else demand(some, assignment))
    sent, received = moved.sum(axis=0) / kv_heads, moved.sum(axis=1) / kv_heads
    # At worst, heads that were left out need other keys altogether.
    on_any_head = np.minimum(on_any_head * (all_kv_heads // kv_heads), assignment.shares)
    return _Counts(pairs / batch.heads, sent, received, *in_flight(on_any_head, assignment), most is not None)


def _passes(layer: Layer, batch: Batch) -> Iterator[Pass]:
    """A part of the queries at a time, to bound memory, unless each part would sort all the keys anew."""
    n = len(batch.keys)
    nodes = ir.walk(layer.predicate)
    reads_keys = layer.inputs_for(Use.TOKEN | Use.INDEX)
    sorts = reads_keys or any(isinstance(node, ir.Arith) and node.op == "%" for node in nodes)
    step = max(n, 1) if sorts else _QUERIES_AT_ONCE
    for start in range(0, n, step):
        for plan in plans(layer, replace(batch, queries=batch.keys[start : start + step])):
            plain = (part for each in plan.passes for part in each.without_bands())
            yield from (replace(each, queries=each.queries + start) for each in plain)


def _figures(layers: list[tuple[_Counts, Sizes]], assignment: Assignment) -> RankFigures:
    """Training keeps every layer's tensors, and only one layer has keys in flight."""
    counts, sizes = zip(*layers, strict=True)
    pairs, sent, received, arriving, leaving, is_bound = map(np.array, zip(*counts, strict=True))
    held = assignment.shares + arriving.max(axis=0)
    keys = pairs.sum(axis=0), sent.sum(axis=0), received.sum(axis=0), held
    if not all(each.kv_bytes for each in sizes):
        return RankFigures(*keys, None, None, None, bool(is_bound.any()))
    kv_bytes = np.array([[each.kv_bytes] for each in sizes])
    memory = None
    if all(each.query_bytes for each in sizes):
        token_bytes = sum(each.query_bytes + each.kv_bytes * (each.kv_from is None) for each in sizes)
        memory = assignment.shares * token_bytes + ((arriving + leaving) * kv_bytes).max(axis=0)
    sent_bytes, received_bytes = (
        np.rint(x * kv_bytes).astype(np.int64).sum(axis=0) for x in (sent, received)
    )
    return RankFigures(*keys, sent_bytes, received_bytes, memory, bool(is_bound.any()))
