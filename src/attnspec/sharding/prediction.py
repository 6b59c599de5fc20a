"""Predicts each rank's work, memory and traffic under context parallelism, in one process and without torch.

It uses the same assignment of tokens and the same rounds (`partition.py`) as a real run, so the bytes are
exact. Work is counted in (query, key) **pairs**. Some links are **unknown** until a call: those of `top`, and
of a table that is not given. Keys then travel as if everything were linked, and the pairs are an upper bound.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.costs import Sizes
from attnspec.analysis.counting import (
    indexer_widths,
    most_linked_keys,
    run_time_tables,
    table_widths,
    unknown_links,
    with_all_links,
    without_links,
)
from attnspec.analysis.sequence import Inputs, TokenSequence, distinct_heads, first_alike, plans
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Ints, by_lower_case_name
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Pass
from attnspec.dsl import as_layout
from attnspec.sharding.partition import (
    Assignment,
    Floats,
    Seen,
    assign,
    count_demand,
    kv_heads_of,
    most_in_flight,
    seen_by_ranks,
)

MAX_RANKS = 4096  # the counts take ranks² memory
QUICK_DRAWS = 2**22  # past this many queries, over all heads and layers with `random`, an estimate samples

_QUERIES_AT_ONCE = 2**21
_MAX_VALUES = 2**55  # in the queries of all layers; a rank's bytes are a small multiple of that


@dataclass(frozen=True, eq=False)
class RankFigures:
    """The cost of one forward pass over one sequence. Each array has an entry for each rank.

    Bytes are None where the model's sizes are not known.
    """

    pairs: Floats  # the mean over heads
    sent_keys: Floats  # each with its value; the mean over KV heads
    received_keys: Floats
    held_keys: Ints  # the most at one time, its own included
    sent_bytes: Ints | None
    received_bytes: Ints | None
    memory_bytes: Ints | None  # q, k, v, output and log-sum-exp, and keys and values in flight
    at_most: bool  # whether `pairs` is only an upper bound, because some links are unknown

    @property
    def imbalance(self) -> float:
        """The slowest rank's pairs, divided by the mean."""
        return float(self.pairs.max() / self.pairs.mean()) if self.pairs.any() else 1.0

    def as_dict(self) -> dict[str, Any]:
        """Returns the figures as plain data, for JSON."""
        return {
            figure.name: np.asarray(getattr(self, figure.name)).tolist() for figure in fields(RankFigures)
        }


@dataclass(frozen=True, eq=False)
class Prediction(RankFigures):
    """The totals of a stack, and each layer's figures. Backward sends `sent_bytes + received_bytes`."""

    assignment: Assignment
    exact: bool  # False only with `estimate=True`
    layers: tuple[RankFigures, ...] = field(repr=False)

    @property
    def all_gather_keys(self) -> int:
        """How many keys all ranks together would receive, if each layer gathered every key."""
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
    """What one layer costs in pairs and keys, whatever its sizes. Each array has an entry for each rank."""

    pairs: Floats  # the mean over heads
    sent: Floats  # keys, as a mean over KV heads
    received: Floats
    arriving: Ints  # the most keys that are on their way to the rank at one time
    leaving: Ints  # the most that are on their way from it
    is_upper_bound: bool  # whether `pairs` is, because some links are unknown


def predict(
    layout: Layout | Layer | str,
    n: int,
    ranks: int,
    *,
    inputs: Inputs | None = None,
    links: Mapping[str, int] | None = None,
    document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    d_model: int | None = None,
    dtype: object = "bfloat16",
    estimate: bool = False,
) -> Prediction:
    """Returns what `attnspec.context_parallel` would compute, hold and send on each rank.

    Args:
        layout: The pattern, or its text.
        n: The length of the whole sequence.
        ranks: How many ranks share it, at most 4,096.
        inputs: The pattern's inputs. A table of links here counts as given to `attnspec.prepare`.
        links: For a table that is left out, and so comes with each call: the number of links in a row.
        document_ids: (n,), for a sequence of packed documents.
        parents: (n,), in the place of `document_ids`: each token's parent in a tree, or -1.
        heads, kv_heads, head_dim, d_model: Sizes that replace the file's, in all layers.
        dtype: The dtype of q, k and v, or its name.
        estimate: Where counting all of `random`'s draws is slow, let one KV head of one layer stand for all.

    Raises:
        ValueError: For a `cross` file, a `mamba` layer or a mixer, and for sizes out of range.

    >>> prediction = predict("local(4)", 16, ranks=2)
    >>> prediction.pairs.tolist(), prediction.sent_keys.tolist()
    ([26.0, 32.0], [3.0, 0.0])
    """
    layout = as_layout(layout)
    if ranks > MAX_RANKS:
        raise ValueError(f"got {ranks:,} ranks; the limit of a prediction is {MAX_RANKS:,}")
    assignment = assign(layout, n, ranks)
    widths = _links_in_a_row(layout, inputs, links)
    layer_sizes = Sizes.of_layers(
        layout, dtype, heads=heads, kv_heads=kv_heads, head_dim=head_dim, d_model=d_model
    )
    _check_bytes_fit(layer_sizes, assignment.n)
    sequence = TokenSequence(n, heads, inputs, document_ids, parents=parents)

    # Layers with the same plan are counted once: `stand_ins` has, for each layer, the one that is counted.
    stand_ins = first_alike(layout)
    random_layers = {layer.number: layer for layer in stand_ins if layer.uses_random}
    draws = sum(n * distinct_heads(layer, heads, inputs) for layer in random_layers.values())
    is_sampled = estimate and draws > QUICK_DRAWS
    if is_sampled:  # then layers that differ only in their draws are counted once too
        by_pattern: dict[object, Layer] = {}
        stand_ins = [by_pattern.setdefault((layer.pattern, layer.model.heads), layer) for layer in stand_ins]

    counted: dict[tuple[int, int], _Counts] = {}
    layers = []
    for layer, sizes in zip(stand_ins, layer_sizes, strict=True):
        unknown = unknown_links(layer, widths)
        widest = with_all_links(layer, unknown)
        batch = sequence.batch(widest)
        distinct_kv_heads = min(sizes.kv_heads or batch.heads, batch.heads)
        key = layer.number, distinct_kv_heads
        if key not in counted:
            most_pairs = None  # of each query: all that the unknown links can add, and its other keys
            if unknown:
                layer_heads = distinct_heads(layer, heads, inputs)
                most_pairs = most_linked_keys(unknown, batch.keys, layer_heads, widths)
                for part in _passes(without_links(layer, unknown), batch):
                    most_pairs[part.queries] += part.keys_per_query() * len(part.heads) / batch.heads
            may_sample = is_sampled and layer.uses_random
            counted[key] = _count(widest, batch, distinct_kv_heads, assignment, may_sample, most_pairs)
        layers.append((counted[key], sizes))
    return Prediction(
        **vars(_figures(layers, assignment)),
        assignment=assignment,
        exact=not is_sampled,
        layers=tuple(_figures([layer], assignment) for layer in layers),
    )


def _links_in_a_row(layout: Layout, inputs: Inputs | None, links: Mapping[str, int] | None) -> dict[str, int]:
    """Returns the width of each table that is not given: the caller's, or the file's, or else no limit."""
    given_inputs = by_lower_case_name(inputs)
    widths = dict.fromkeys(run_time_tables(layout).difference(given_inputs), MAX_TOKENS)
    widths |= indexer_widths(layout, given_inputs)
    widths |= by_lower_case_name(links)
    return table_widths(layout, widths, given_inputs)


def _check_bytes_fit(layer_sizes: Sequence[Sizes], n: int) -> None:
    """Raises if a rank's bytes could overflow numpy's integers."""
    for sizes in layer_sizes:
        heads = sizes.heads or sizes.kv_heads or 0
        width = max(heads * (sizes.head_dim or 0), heads * (sizes.value_dim or 0), sizes.d_model or 0)
        if len(layer_sizes) * n * width > _MAX_VALUES:
            raise ValueError("the model is too large for a prediction, which counts bytes in 64 bits")


def _count(
    layer: Layer,
    batch: Batch,
    kv_heads: int,
    assignment: Assignment,
    may_sample: bool,
    most_pairs: Floats | None,
) -> _Counts:
    """Returns the pairs that each rank computes in one layer, and the keys that it sends and receives.

    With `may_sample`, one KV head stands for all that differ only in their random draws. `most_pairs` caps
    each query's pairs, and has no effect on the keys that travel.
    """
    stands_for = 1  # how many KV heads each counted one stands for
    if may_sample and not layer.inputs_for(Use.LINKS) and ir.HEAD not in ir.walk(layer.predicate):
        batch = replace(batch, heads=batch.heads // kv_heads)
        stands_for = kv_heads
        kv_heads = 1
    owners = assignment.owners()
    pairs = np.zeros(assignment.ranks)
    pairs_left = None if most_pairs is None else most_pairs * batch.heads
    seen: list[Seen] = []
    passes_by_kv_head: list[list[int]] = [[] for _ in range(kv_heads)]  # indices into `seen`
    for part in _passes(layer, batch):
        rank = owners[part.queries]
        pairs_by_query: np.ndarray = part.keys_per_query() * len(part.heads)
        if pairs_left is not None:
            pairs_by_query = np.minimum(pairs_by_query, pairs_left[part.queries])
            pairs_left[part.queries] -= pairs_by_query
        pairs += np.bincount(rank, pairs_by_query, assignment.ranks)
        for kv_head in kv_heads_of(part, batch.heads, kv_heads):
            passes_by_kv_head[kv_head].append(len(seen))
        seen.append(seen_by_ranks(part, rank, assignment.n))

    # A key travels only for the KV heads that see it, but takes room on arrival if any head does.
    on_any_head = count_demand(seen, assignment)
    over_all_heads = np.zeros_like(on_any_head)
    for indices, repeats in Counter(map(tuple, passes_by_kv_head)).items():
        if len(indices) == len(seen):
            over_all_heads += repeats * on_any_head
        else:
            over_all_heads += repeats * count_demand([seen[index] for index in indices], assignment)
    sent = over_all_heads.sum(axis=0) / kv_heads
    received = over_all_heads.sum(axis=1) / kv_heads
    # At worst, the heads that a sample left out need other keys altogether.
    arriving, leaving = most_in_flight(np.minimum(on_any_head * stands_for, assignment.shares), assignment)
    return _Counts(pairs / batch.heads, sent, received, arriving, leaving, most_pairs is not None)


def _passes(layer: Layer, batch: Batch) -> Iterator[Pass]:
    """Yields the layer's passes, without bands. It plans some queries at a time, to bound the memory."""
    n = len(batch.keys)
    # A pattern with `%` or an input may sort all the keys, which is too slow to repeat for each part.
    has_modulo = any(isinstance(node, ir.Arith) and node.op == "%" for node in ir.walk(layer.predicate))
    sorts_keys = has_modulo or layer.inputs_for(Use.TOKEN | Use.INDEX)
    step = max(n, 1) if sorts_keys else _QUERIES_AT_ONCE
    for start in range(0, n, step):
        for plan in plans(layer, replace(batch, queries=batch.keys[start : start + step])):
            for part in plan.passes:
                for plain in part.without_bands():
                    yield replace(plain, queries=plain.queries + start)


def _figures(layers: list[tuple[_Counts, Sizes]], assignment: Assignment) -> RankFigures:
    """Returns the totals of these layers, with bytes as far as their sizes are known."""
    counts, layer_sizes = zip(*layers, strict=True)
    # Each is (layers, ranks).
    pairs, sent, received, arriving, leaving, is_upper_bound = map(np.array, zip(*counts, strict=True))
    sent_bytes = received_bytes = memory_bytes = None
    if all(sizes.kv_bytes for sizes in layer_sizes):
        kv_bytes = np.array([[sizes.kv_bytes] for sizes in layer_sizes])
        sent_bytes = np.rint(sent * kv_bytes).astype(np.int64).sum(axis=0)
        received_bytes = np.rint(received * kv_bytes).astype(np.int64).sum(axis=0)
        if all(sizes.query_bytes for sizes in layer_sizes):
            # Training keeps every layer's tensors, but only one layer at a time has keys in flight.
            token_bytes = sum(sizes.query_bytes for sizes in layer_sizes)
            token_bytes += sum(sizes.kv_bytes for sizes in layer_sizes if sizes.kv_from is None)
            memory_bytes = assignment.shares * token_bytes + ((arriving + leaving) * kv_bytes).max(axis=0)
    return RankFigures(
        pairs.sum(axis=0),
        sent.sum(axis=0),
        received.sum(axis=0),
        assignment.shares + arriving.max(axis=0),
        sent_bytes,
        received_bytes,
        memory_bytes,
        bool(is_upper_bound.any()),
    )
