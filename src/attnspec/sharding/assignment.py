"""Decides which rank holds which tokens. One assignment serves all the layers of a stack.

A rank's tokens are its **share**. The simplest assignment gives each rank one stretch of the sequence, so a
window needs few keys of other ranks. Under a causal `global`, though, the last rank would have far more
(query, key) pairs than the first. A zigzag evens that out, and sends more keys. `assign` estimates the pairs
from the pattern alone, so every rank comes to the same choice.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec import stored
from attnspec.analysis.counting import most_linked_keys, with_all_links, without_links
from attnspec.analysis.sequence import same_pattern
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.planner import build_plan

Floats = NDArray[np.float64]

_BALANCED = 1.1  # the slowest rank may have this many times the mean pairs
# By number of sweeps: how much faster they must make some layer. More sweeps cut more windows, and send more.
_GAIN_NEEDED = {2: 1.1, 8: 1.25, 32: 1.25}
_MIN_CHUNK = 128  # tokens, in the finer zigzags: below this, kernels' tiles are part empty
_SAMPLES = 4096  # queries whose pairs are counted
_SAMPLES_PER_RANK = 64  # at least
_ASSUMED_HEADS = 32
_GOLDEN_RATIO = 0.6180339887  # steps of this size line up with no period of a pattern


@stored.storable
@dataclass(frozen=True)
class Assignment:
    """Cuts `n` tokens into chunks, and deals those out to the ranks in sweeps: up, down, up and so on.

    >>> Assignment(8, ranks=2).owners().tolist()
    [0, 0, 0, 0, 1, 1, 1, 1]
    >>> zigzag = Assignment(8, ranks=2, sweeps=2)
    >>> zigzag.owners().tolist(), zigzag.positions(0).tolist()
    ([0, 0, 1, 1, 1, 1, 0, 0], [0, 1, 6, 7])
    """

    n: int
    ranks: int
    sweeps: int = 1

    @property
    def name(self) -> str:
        return {1: "contiguous", 2: "zigzag"}.get(self.sweeps, f"zigzag x{self.sweeps // 2}")

    @cached_property
    def shares(self) -> Ints:
        """The number of tokens of each rank. The first `n % ranks` have one more than the others."""
        return (self.n + np.arange(self.ranks)[::-1]) // self.ranks

    @cached_property
    def chunk_owners(self) -> Ints:
        """The rank of each chunk."""
        owners = np.tile(np.arange(self.ranks), (self.sweeps, 1))
        owners[1::2] = self.ranks - 1 - owners[1::2]
        return owners.ravel()

    @cached_property
    def edges(self) -> Ints:
        """Where each chunk starts, and then where the last one ends. A chunk may be empty."""
        sweep = np.repeat(np.arange(self.sweeps), self.ranks)
        sizes = (self.shares[self.chunk_owners] + sweep) // self.sweeps  # a rank's add up to its share
        return np.append(0, np.cumsum(sizes))

    def owners(self) -> NDArray[np.int32]:
        """Returns the rank of each token."""
        return np.repeat(self.chunk_owners.astype(np.int32), np.diff(self.edges))

    def positions(self, rank: int) -> Ints:
        """Returns the indices of a rank's tokens in the whole sequence, ascending."""
        chunks = np.flatnonzero(self.chunk_owners == rank)
        return np.concatenate([np.arange(self.edges[chunk], self.edges[chunk + 1]) for chunk in chunks])


def assign(layout: Layout, n: int, ranks: int) -> Assignment:
    """Returns the simplest assignment that balances every layer, or else the finest one worth its traffic.

    >>> from attnspec import parse
    >>> assign(parse("local(16)"), 4096, 4).name, assign(parse("global"), 4096, 4).name
    ('contiguous', 'zigzag')
    """
    n = operator.index(n)
    ranks = operator.index(ranks)
    if not 0 <= n <= MAX_TOKENS:
        raise ValueError(f"n is {n:,}; expected the length of the whole sequence, from 0 to {MAX_TOKENS:,}")
    if ranks < 1:
        raise ValueError(f"ranks is {ranks}; expected 1 or more")
    if mamba := [layer.number for layer in layout if layer.is_mamba]:
        raise ValueError(
            f"layer {mamba[0]} is a mamba layer, whose scan takes all tokens in order: "
            "context parallelism is for attention layers only"
        )
    if mixers := [layer.number for layer in layout if layer.mixer]:
        raise ValueError(f"layer {mixers[0]} has a mixer: context parallelism is for attention layers only")
    return _choose(layout, n, ranks) if n > ranks > 1 else Assignment(n, ranks)


@lru_cache(maxsize=64)
def _choose(layout: Layout, n: int, ranks: int) -> Assignment:
    """Tries more and more sweeps, until the ranks are balanced or the chunks get too small."""
    groups = same_pattern(layout)
    layers_in_group = np.array([len(layers) for layers in groups])
    bins = min(n, max(_SAMPLES, _SAMPLES_PER_RANK * ranks))
    bin_edges = np.linspace(0, n, bins + 1).round().astype(np.int64)
    running_totals = [_pairs_before(layers[0], bin_edges) for layers in groups]

    def slowest(assignment: Assignment) -> Floats:
        """Returns, for each group of layers, the pairs of the rank that has most."""
        by_chunk = (np.diff(np.interp(assignment.edges, bin_edges, total)) for total in running_totals)
        return np.array([np.bincount(assignment.chunk_owners, pairs).max() for pairs in by_chunk])

    best = Assignment(n, ranks)
    mean = np.array([total[-1] / ranks for total in running_totals])
    for sweeps, gain in _GAIN_NEEDED.items():
        before = slowest(best)
        is_too_fine = sweeps > 2 and n < _MIN_CHUNK * sweeps * ranks
        if is_too_fine or (before <= _BALANCED * mean).all():
            break
        candidate = Assignment(n, ranks, sweeps)
        after = slowest(candidate)
        # Some layer must gain enough, and the stack as a whole must gain too.
        if (before > gain * after).any() and layers_in_group @ after < layers_in_group @ before:
            best = candidate
    return best


def _pairs_before(layer: Layer, bin_edges: Ints) -> Floats:
    """Estimates one head's pairs of all the queries before each edge, from one query in each bin."""
    if layer.inputs_for(Use.INDEX):
        layer = replace(layer, pattern=_without_tables(layer.pattern))
    sizes = np.diff(bin_edges)
    offsets = np.arange(1, len(sizes) + 1) * _GOLDEN_RATIO % 1 * sizes
    batch = _assumed_batch(layer, int(bin_edges[-1]), bin_edges[:-1] + offsets.astype(np.int64))

    def pairs_by_query(assumed: Layer) -> Floats:
        pairs = np.zeros(len(sizes))
        for part in build_plan(assumed, batch).passes:
            pairs[part.queries] += part.keys_per_query() * len(part.heads) / batch.heads
        return pairs

    try:
        pairs = pairs_by_query(with_all_links(layer, layer.tops))
        if layer.tops:
            chosen = most_linked_keys(layer.tops, batch.queries, batch.heads, {})
            pairs = np.minimum(pairs, pairs_by_query(without_links(layer, layer.tops)) + chosen)
    except PatternError:  # perhaps only on the assumed batch; if on the real one too, the call will say so
        pairs = np.zeros(len(sizes))
    return np.append(0, np.cumsum(pairs * sizes))


def _assumed_batch(layer: Layer, n: int, queries: Ints) -> Batch:
    """Returns a stand-in for the batch, which is not known yet: one document, whose tokens' inputs are 0."""
    index = np.arange(n)
    zeros = np.broadcast_to(np.int64(0), n)
    keys = Tokens(
        row=zeros,
        slot=index,
        ordinal=index,
        document=zeros,
        position=index,
        length=np.broadcast_to(np.int64(n), n),
        column=index,
        values=dict.fromkeys(layer.inputs_for(Use.TOKEN), zeros),
    )
    tables = dict.fromkeys(layer.inputs_for(Use.LINKS), zeros[None, None, :, None])
    for name in layer.inputs_for(Use.INDEX):
        tables[name] = np.ones([1] * len(layer.input_axes[name]), np.int64)
    heads = (layer.model.heads or _ASSUMED_HEADS) if ir.HEAD in ir.walk(layer.predicate) else 1
    return Batch(keys[queries], keys, tables, rows=1, heads=heads)


def _without_tables(node: Any) -> Any:
    """Returns the node with every comparison that reads a table taken as true, so that it hides nothing."""
    if isinstance(node, ir.Compare) and any(isinstance(part, ir.Element) for part in ir.walk(node)):
        return ir.TRUE
    return ir.map_children(node, _without_tables)
