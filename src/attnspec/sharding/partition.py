"""Splits a sequence among the ranks: which tokens each one holds, and so which keys must travel, and when.

A rank's tokens are its **share**, under one **assignment** for all the layers of a stack. The simplest gives
each rank one stretch of the sequence, so a window needs few keys of other ranks. Under a causal `global`,
though, the last rank would have far more (query, key) pairs than the first. A zigzag evens that out, and
sends more keys. `assign` estimates the pairs from the pattern alone, so every rank comes to the same choice.

A layer's plan is made of **passes** (`compiler/plan/passes.py`), each of which gives every query a few
intervals of keys. The union of those over a rank's queries is what the rank sees. The **demand** is a matrix:
`demand[receiver, sender]` counts the keys that one rank sees and another holds. From that alone every rank
works out the same **rounds**, which spread the traffic so that no rank holds many keys at once.

`prediction.py` finds the whole demand in one process. In `schedule.py` each rank finds its own row.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from attnspec import stored
from attnspec.analysis.counting import most_linked_keys, with_all_links, without_links
from attnspec.analysis.sequence import same_pattern
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, Bools, Ints, Tokens
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Indices, Pass
from attnspec.compiler.planner import build_plan

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]
Count = TypeVar("Count", int, Ints)

_BALANCED = 1.1  # the slowest rank may have this many times the mean pairs
# By number of sweeps: how much faster they must make some layer. More sweeps cut more windows, and send more.
_GAIN_NEEDED = {2: 1.1, 8: 1.25, 32: 1.25}
_MIN_CHUNK = 128  # tokens, in the finer zigzags: below this, kernels' tiles are part empty
_SAMPLES = 4096  # queries whose pairs are counted
_SAMPLES_PER_RANK = 64  # at least
_ASSUMED_HEADS = 32
_GOLDEN_RATIO = 0.6180339887  # steps of this size line up with no period of a pattern

_WORD = 64  # ranks are handled this many at a time, as the bits of one word
_AT_ONCE = 2**20  # elements, which bounds the temporary arrays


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

    It raises ValueError for all that cannot be sharded, so a prediction and a real run refuse the same.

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
    if layout.cross:
        raise ValueError(
            "context parallelism splits one sequence, and a `cross` file has two. Give each rank its own "
            "queries and all the keys, or its own keys, and join the results with attnspec.merge"
        )
    for layer in layout:
        if layer.is_mamba or layer.mixer:
            cause = "is a mamba layer, whose scan takes tokens in order" if layer.is_mamba else "has a mixer"
            raise ValueError(
                f"layer {layer.number} {cause}: context parallelism is for attention layers only"
            )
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


class RankIntervals(NamedTuple):
    """Intervals of keys: `rank[x]` sees those from `lo[x]` up to, but not including, `hi[x]`."""

    rank: Integers
    lo: Integers
    hi: Integers


class Seen(NamedTuple):
    """What the ranks see in one pass."""

    keys: Indices | None  # the order of keys that the intervals refer to; None for all keys, by position
    intervals: RankIntervals  # sorted by rank and start; those of one rank do not touch


def kv_heads_of(part: Pass, heads: int, kv_heads: int) -> list[int]:
    """Returns the KV heads that the pass's query heads read."""
    return sorted({head * kv_heads // heads for head in part.heads})


def seen_by_ranks(part: Pass, owners: Integers, n: int) -> Seen:
    """Returns what the ranks see of `n` keys, in a pass without bands. `owners` has each query's rank."""
    is_by_position = len(part.keys) == n and (part.keys[1:] > part.keys[:-1]).all()
    return Seen(None if is_by_position else part.keys, _seen_intervals(part, owners))


def seen_keys(part: Pass, n: int) -> Bools:
    """Returns, for each of the batch's `n` keys, whether any query of the pass sees it."""
    seen = np.zeros(n, bool)
    for plain in part.without_bands():
        _, lo, hi = _seen_intervals(plain, np.zeros(len(plain.queries), np.int64))
        seen[plain.keys[flags_from_edges(np.stack([lo, hi], 1).ravel(), len(plain.keys))]] = True
    return seen


def run_edges(flags: Bools) -> Ints:
    """Returns where each run of True starts and ends, in turn: [0, 1, 1, 0, 1] gives [1, 3, 4, 5]."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False))


def flags_from_edges(edges: Integers, size: int) -> Bools:
    """Returns the `size` flags that have these `run_edges`."""
    return np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=size))


def _seen_intervals(part: Pass, owners: Integers) -> RankIntervals:
    """Returns each rank's union of its queries' intervals, in a pass without bands."""
    join = _joined_under_mask if part.mask else _joined_with_neighbours
    return _union(join(part, owners))


def _joined_with_neighbours(part: Pass, owners: Integers) -> Iterator[RankIntervals]:
    """Yields a pass's intervals, with those of neighbouring queries joined. That leaves few to be sorted."""
    for starts, ends in zip(part.lo, part.hi, strict=True):
        for first in range(0, len(owners), _AT_ONCE):
            chunk = slice(first, first + _AT_ONCE)
            rank, lo, hi = owners[chunk], starts[chunk], ends[chunk]
            is_apart = (rank[1:] != rank[:-1]) | (lo[1:] > hi[:-1]) | (hi[1:] < lo[:-1])
            firsts = np.flatnonzero(np.append(True, is_apart))
            yield RankIntervals(
                rank[firsts], np.minimum.reduceat(lo, firsts), np.maximum.reduceat(hi, firsts)
            )


def _joined_under_mask(part: Pass, owners: Integers) -> Iterator[RankIntervals]:
    """Yields each rank's intervals in a pass with bits, which makes too many of them to sort."""
    for rank in np.unique(owners):
        queries = np.flatnonzero(owners == rank)
        first_key = part.lo[0, queries].min()
        size = part.hi[-1, queries].max() - first_key + 1
        # Each interval adds 1 at its start and -1 at its end, so the running sum is positive on seen keys.
        changes = np.zeros(size, np.int64)
        for _, lo, hi in part.exact_intervals(queries):
            changes += np.bincount(lo - first_key, minlength=size)
            changes -= np.bincount(hi - first_key, minlength=size)
        edges = run_edges(changes.cumsum() > 0) + first_key
        yield RankIntervals(np.full(len(edges) // 2, rank), edges[::2], edges[1::2])


def _union(pieces: Iterable[RankIntervals]) -> RankIntervals:
    """Returns each rank's union of the intervals."""
    starts = [np.zeros(0, np.int64)]
    ends = [np.zeros(0, np.int64)]
    for rank, lo, hi in pieces:
        high_bits = rank.astype(np.int64) << 32  # so that one sort serves all ranks
        starts.append((high_bits + lo)[lo < hi])
        ends.append((high_bits + hi)[lo < hi])
    lo = np.concatenate(starts)
    hi = np.concatenate(ends)
    # With starts and ends sorted apart, there is a gap wherever a start lies past the end before it.
    lo.sort()
    hi.sort()
    follows_gap = np.ones(len(lo), bool)
    follows_gap[1:] = lo[1:] > hi[:-1]
    lo = lo[follows_gap]
    hi = hi[np.roll(follows_gap, -1)]
    return RankIntervals(lo >> 32, lo & 0xFFFFFFFF, hi & 0xFFFFFFFF)


def count_demand(passes: Sequence[Seen], assignment: Assignment) -> Ints:
    """Returns the demand over all these passes. A key that a rank sees in several of them counts once.

    Of 16 tokens under `local(4)`, rank 0 sees keys 0 to 7, and rank 1 sees 5 to 15. So it needs three:

    >>> seen = Seen(None, RankIntervals(rank=np.array([0, 1]), lo=np.array([0, 5]), hi=np.array([8, 16])))
    >>> count_demand([seen], Assignment(16, ranks=2)).tolist()
    [[0, 0], [3, 0]]
    """
    n, ranks = assignment.n, assignment.ranks
    rank, lo, hi = _union(seen.intervals for seen in passes if seen.keys is None)
    reordered = [(_places(seen.keys, n), seen.intervals) for seen in passes if seen.keys is not None]

    # The sequence is cut into cells, whose keys all have the same owner and the same readers. If a pass has
    # an order of its own, each key is a cell.
    is_edge = np.full(n + 1, bool(reordered))
    is_edge[lo] = is_edge[hi] = is_edge[assignment.edges] = True
    cell_edges = np.flatnonzero(is_edge)
    in_cells = RankIntervals(rank, np.searchsorted(cell_edges, lo), np.searchsorted(cell_edges, hi))

    demand = np.zeros((ranks + _WORD, ranks), np.int64)
    readers = np.empty(len(cell_edges), "<u8")  # for each cell, a bit for each rank that sees it
    readers_in_order = np.empty(len(cell_edges) if reordered else 0, "<u8")
    for first_rank in range(0, ranks, _WORD):
        _mark_readers(in_cells, first_rank, readers)
        for places, intervals in reordered:
            _mark_readers(intervals, first_rank, readers_in_order)
            for start in range(0, n, _AT_ONCE):
                chunk = slice(start, min(start + _AT_ONCE, n))
                readers[chunk] |= readers_in_order.take(places[chunk])
        demand[first_rank : first_rank + _WORD] = _keys_by_reader_and_owner(readers, cell_edges, assignment)
    np.fill_diagonal(demand, 0)
    return demand[:ranks]


def _places(keys: Indices, n: int) -> Indices:
    """Returns each key's place in that order. One that is not listed gets `n`, which no interval reaches."""
    places = np.full(n, n, np.int32)
    places[keys] = np.arange(len(keys), dtype=np.int32)
    return places


def _mark_readers(intervals: RankIntervals, first_rank: int, words: NDArray[np.uint64]) -> None:
    """Overwrites the words, so that bit `b` of word `x` tells whether rank `first_rank + b` sees `x`."""
    rank, lo, hi = intervals
    of_these_ranks = slice(*np.searchsorted(rank, [first_rank, first_rank + _WORD]))
    bit = np.uint64(1) << (rank[of_these_ranks] - first_rank).astype(np.uint64)
    # A rank's intervals do not overlap, so its bit flips on at each start and off at each end.
    words.fill(0)
    for ends in (lo, hi):
        np.bitwise_xor.at(words, ends[of_these_ranks], bit)
    np.bitwise_xor.accumulate(words, out=words)


def _keys_by_reader_and_owner(readers: NDArray[np.uint64], cell_edges: Ints, assignment: Assignment) -> Ints:
    """Returns (64, ranks): how many of each rank's keys lie in cells that have each bit set."""
    counts = np.zeros((_WORD, assignment.ranks), np.int64)
    # Neighbouring cells of one chunk with equal words make a run, and are counted together.
    chunk_cells = np.searchsorted(cell_edges, assignment.edges)
    starts_run = np.append(True, readers[1:] != readers[:-1])
    starts_run[chunk_cells] = True
    runs = np.flatnonzero(starts_run)
    keys_in_run = np.diff(cell_edges[runs])
    chunk_runs = np.searchsorted(runs, chunk_cells)
    step = _AT_ONCE // _WORD
    for owner, (first_run, end_run) in zip(assignment.chunk_owners, pairwise(chunk_runs), strict=True):
        for start in range(first_run, end_run, step):
            some = slice(start, min(start + step, end_run))
            bits = np.unpackbits(readers[runs[some]].view(np.uint8), bitorder="little")
            counts[:, owner] += keys_in_run[some] @ bits.reshape(-1, _WORD)
    return counts


class Shift(NamedTuple):
    """A step in which every rank `r` sends to rank `r + distance`, around the ring of ranks.

    It cuts the keys that this receiver needs into `pieces` equal pieces, and sends number `piece`.
    """

    distance: int
    piece: int
    pieces: int

    def bounds(self, keys: Count) -> tuple[Count, Count]:
        """Returns where the piece starts and ends, among that many keys."""
        return keys * self.piece // self.pieces, keys * (self.piece + 1) // self.pieces


def plan_rounds(demand: Ints, assignment: Assignment) -> list[list[Shift]]:
    """Returns the shifts of each round.

    A round brings a rank at most one share, and at most a quarter of the other ranks' keys. Two rounds are
    alive at a time, so even one of two ranks never holds the whole sequence. Here a round has room for two
    keys, so three take two rounds:

    >>> plan_rounds(np.array([[0, 0], [3, 0]]), Assignment(16, ranks=2))
    [[Shift(distance=1, piece=0, pieces=2)], [Shift(distance=1, piece=1, pieces=2)]]
    """
    share = int(assignment.shares[0])
    room = max(min(share, _divide_up(assignment.n - share, 4)), 1)
    rounds: list[list[Shift]] = []
    room_left = 0
    for distance in range(1, assignment.ranks):
        most_keys = int(_incoming(demand, distance).max())
        pieces = _divide_up(most_keys, room)
        for piece in range(pieces):
            size = _divide_up(most_keys, pieces)
            if size > room_left:
                rounds.append([])
                room_left = room
            rounds[-1].append(Shift(distance, piece, pieces))
            room_left -= size
    return rounds


def most_in_flight(demand: Ints, assignment: Assignment) -> tuple[Ints, Ints]:
    """Returns, for each rank, the most keys that it receives, and that it sends, in two rounds running."""
    rounds = plan_rounds(demand, assignment)
    # (round, received or sent, rank), with an empty round at each end
    moved = np.zeros((len(rounds) + 2, 2, assignment.ranks), np.int64)
    for number, shifts in enumerate(rounds, 1):
        for shift in shifts:
            start, end = shift.bounds(_incoming(demand, shift.distance))
            moved[number, 0] += end - start
            moved[number, 1] += np.roll(end - start, -shift.distance)
    received, sent = (moved[1:] + moved[:-1]).max(axis=0)
    return received, sent


def _incoming(demand: Ints, distance: int) -> Ints:
    """Returns how many keys each rank needs from the one that is `distance` before it."""
    ranks = np.arange(len(demand))
    return demand[ranks, ranks - distance]


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
