"""One assignment of tokens to ranks for a whole stack."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.counting import most_linked_keys, with_all_links, without_links
from attnspec.analysis.sequence import same_pattern
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.planner import build_plan

BALANCED = 1.1  # the slowest rank's work over the mean

# More sweeps cut more windows, and so send more keys. Each must make some layer this much faster.
_GAIN_NEEDED = {2: 1.1, 8: 1.25, 32: 1.25}
_MIN_CHUNK = 128  # of the finer zigzags: below this, kernels' tiles are part empty
_SAMPLES, _SAMPLES_PER_RANK = 4096, 64
_ASSUMED_HEADS = 32


@dataclass(frozen=True)
class Assignment:
    """The sequence is cut into chunks, which are given to the ranks in sweeps: up, down, up and so on."""

    n: int
    ranks: int
    sweeps: int = 1

    @property
    def name(self) -> str:
        return {1: "contiguous", 2: "zigzag"}.get(self.sweeps, f"zigzag x{self.sweeps // 2}")

    @cached_property
    def shares(self) -> Ints:
        """Tokens for each rank. The first `n % ranks` have one more."""
        return (self.n + np.arange(self.ranks)[::-1]) // self.ranks

    @cached_property
    def chunk_owners(self) -> Ints:
        owners = np.tile(np.arange(self.ranks), (self.sweeps, 1))
        owners[1::2] = self.ranks - 1 - owners[1::2]
        return owners.ravel()

    @cached_property
    def edges(self) -> Ints:
        """Where each chunk starts, and the last one ends. A chunk may be empty."""
        sweep = np.repeat(np.arange(self.sweeps), self.ranks)
        return np.append(0, np.cumsum((self.shares[self.chunk_owners] + sweep) // self.sweeps))

    def owners(self) -> NDArray[np.int32]:
        """Each token's rank."""
        return np.repeat(self.chunk_owners.astype(np.int32), np.diff(self.edges))

    def positions(self, rank: int) -> Ints:
        """A rank's tokens, ascending."""
        chunks = np.flatnonzero(self.chunk_owners == rank)
        return np.concatenate([np.arange(self.edges[chunk], self.edges[chunk + 1]) for chunk in chunks])


def assign(layout: Layout, n: int, ranks: int) -> Assignment:
    """The simplest assignment that balances every layer, or else the last that was worth its traffic."""
    n, ranks = operator.index(n), operator.index(ranks)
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
    groups = same_pattern(layout)
    repeats = np.array([len(layers) for layers in groups])
    bins = np.linspace(0, n, min(n, max(_SAMPLES, _SAMPLES_PER_RANK * ranks)) + 1).round().astype(np.int64)
    totals = [_work_before(layers[0], bins) for layers in groups]

    def slowest(assignment: Assignment) -> NDArray[np.float64]:
        chunks = (np.diff(np.interp(assignment.edges, bins, total)) for total in totals)
        return np.array([np.bincount(assignment.chunk_owners, work).max() for work in chunks])

    best = Assignment(n, ranks)
    mean = np.array([total[-1] / ranks for total in totals])
    for sweeps, gain in _GAIN_NEEDED.items():
        before = slowest(best)
        if (before <= BALANCED * mean).all() or (sweeps > 2 and n < _MIN_CHUNK * sweeps * ranks):
            break
        after = slowest(candidate := Assignment(n, ranks, sweeps))
        if (before > gain * after).any() and repeats @ after < repeats @ before:
            best = candidate
    return best


def _without_tables(node: Any) -> Any:
    is_unknown = isinstance(node, ir.Compare) and any(isinstance(part, ir.Element) for part in ir.walk(node))
    return ir.TRUE if is_unknown else ir.map_children(node, _without_tables)


def _work_before(layer: Layer, bins: Ints) -> NDArray[np.float64]:
    """Pairs a head before each of `bins`' edges, estimated from one query in each bin.

    The batch is not known yet, so it is taken for one document whose inputs for each token are all 0, and
    whose other inputs hide nothing.
    """
    layer = replace(layer, pattern=_without_tables(layer.pattern)) if layer.inputs_for(Use.INDEX) else layer
    n, sizes = int(bins[-1]), np.diff(bins)
    slot, zero = np.arange(n), np.broadcast_to(np.int64(0), n)
    values = dict.fromkeys(layer.inputs_for(Use.TOKEN), zero)
    keys = Tokens(zero, slot, slot, zero, slot, np.broadcast_to(np.int64(n), n), slot, values)
    # Steps of the golden ratio line up with no period of a pattern.
    sample = bins[:-1] + (np.arange(1, len(sizes) + 1) * 0.6180339887 % 1 * sizes).astype(np.int64)
    tables = dict.fromkeys(layer.inputs_for(Use.LINKS), zero[None, None, :, None])
    tables |= {
        name: np.ones([1] * len(layer.input_axes[name]), np.int64) for name in layer.inputs_for(Use.INDEX)
    }
    heads = (layer.model.heads or _ASSUMED_HEADS) if ir.HEAD in ir.walk(layer.predicate) else 1
    batch = Batch(keys[sample], keys, tables, 1, heads)

    def pairs(assumed: Layer) -> NDArray[np.float64]:
        work = np.zeros(len(sample))
        for each in build_plan(assumed, batch).passes:
            work[each.queries] += each.keys_per_query() * len(each.heads) / heads
        return work

    try:
        work = pairs(with_all_links(layer, layer.tops))
        if layer.tops:
            work = np.minimum(
                work,
                pairs(without_links(layer, layer.tops))
                + most_linked_keys(layer.tops, batch.queries, heads, {}),
            )
    except PatternError:  # perhaps only on what was assumed; if not, the call will say so
        work = np.zeros(len(sample))
    return np.append(0, np.cumsum(work * sizes))
