"""Works out which keys travel between the ranks, and in which round. It needs numpy only.

A layer's plan is made of **passes** (`compiler/plan/passes.py`), each of which gives every query a few
intervals of keys. The union of those over a rank's queries is what the rank sees. The **demand** is a matrix:
`demand[receiver, sender]` counts the keys that one rank sees and another holds. From that alone every rank
works out the same **rounds**, which spread the traffic so that no rank holds many keys at once.

`prediction.py` finds the whole demand in one process. In `schedule.py` each rank finds its own row.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.plan import Indices, Pass
from attnspec.sharding.assignment import Assignment

Integers = NDArray[np.integer]
Count = TypeVar("Count", int, Ints)

_WORD = 64  # ranks are handled this many at a time, as the bits of one word
_CHUNK = 2**20  # elements at a time, which bounds the temporary arrays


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
    join = _joined_under_mask if part.mask else _joined_with_neighbours
    return _union(join(part, owners))


def _joined_with_neighbours(part: Pass, owners: Integers) -> Iterator[RankIntervals]:
    """Yields a pass's intervals, with those of neighbouring queries joined. That leaves few to be sorted."""
    for starts, ends in zip(part.lo, part.hi, strict=True):
        for first in range(0, len(owners), _CHUNK):
            chunk = slice(first, first + _CHUNK)
            rank, lo, hi = owners[chunk], starts[chunk], ends[chunk]
            is_apart = (rank[1:] != rank[:-1]) | (lo[1:] > hi[:-1]) | (hi[1:] < lo[:-1])
            firsts = np.flatnonzero(np.append(True, is_apart))
            yield RankIntervals(
                rank[firsts], np.minimum.reduceat(lo, firsts), np.maximum.reduceat(hi, firsts)
            )


def _joined_under_mask(part: Pass, owners: Integers) -> Iterator[RankIntervals]:
    """Yields each rank's intervals in a pass with a bit mask, which makes too many of them to sort."""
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
    starts, ends = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for rank, lo, hi in pieces:
        high_bits = rank.astype(np.int64) << 32  # so that one sort serves all ranks
        starts.append((high_bits + lo)[lo < hi])
        ends.append((high_bits + hi)[lo < hi])
    lo, hi = np.concatenate(starts), np.concatenate(ends)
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
            for start in range(0, n, _CHUNK):
                chunk = slice(start, min(start + _CHUNK, n))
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
    step = _CHUNK // _WORD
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
