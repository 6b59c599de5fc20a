"""From a plan to the keys that each rank's queries see."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.plan import Indices, Pass
from attnspec.sharding.assignment import Assignment


class Shift(NamedTuple):
    """Each rank `r` sends rank `r + distance` one of the `pieces` equal pieces of what that one needs."""

    distance: int
    piece: int
    pieces: int

    def bounds(self, keys: Any) -> tuple[Any, Any]:
        """Where the piece starts and ends among so many keys."""
        return keys * self.piece // self.pieces, keys * (self.piece + 1) // self.pieces


def plan_rounds(demand: Ints, assignment: Assignment) -> list[list[Shift]]:
    """A round brings a rank at most one share, and at most a quarter of the other ranks' keys.

    Two rounds are alive at a time, so even one of two ranks never holds the whole sequence.
    """
    share = int(assignment.shares[0])
    room = max(min(share, -(-(assignment.n - share) // 4)), 1)
    rounds: list[list[Shift]] = []
    left = 0
    for distance in range(1, assignment.ranks):
        most = int(incoming(demand, distance).max())
        pieces = -(-most // room)
        for piece in range(pieces):
            size = -(-most // pieces)
            if size > left:
                rounds.append([])
                left = room
            rounds[-1].append(Shift(distance, piece, pieces))
            left -= size
    return rounds


def incoming(demand: Ints, distance: int) -> Ints:
    """What each rank needs from the one that is `distance` before it."""
    ranks = np.arange(len(demand))
    return demand[ranks, ranks - distance]


def in_flight(demand: Ints, assignment: Assignment) -> tuple[Ints, Ints]:
    """For each rank, the most keys that it receives, and that it sends, in two consecutive rounds."""
    rounds = plan_rounds(demand, assignment)
    moved = np.zeros((len(rounds) + 2, 2, assignment.ranks), np.int64)
    for number, shifts in enumerate(rounds, 1):
        for shift in shifts:
            start, end = shift.bounds(incoming(demand, shift.distance))
            moved[number] += end - start, np.roll(end - start, -shift.distance)
    received, sent = (moved[1:] + moved[:-1]).max(axis=0)
    return received, sent


_WORD = 64  # ranks are swept this many at a time, a bit each
_CHUNK = 2**20  # bounds the temporaries

RankIntervals = tuple[Any, Any, Any]  # rank, lo, hi


class Seen(NamedTuple):
    """Each `rank` sees `keys[lo:hi]`. Intervals are sorted by rank and start; a rank's do not touch."""

    keys: Indices | None  # None: all the batch's keys, in their own order
    rank: Ints
    lo: Ints
    hi: Ints


def kv_heads_of(each: Pass, heads: int, kv_heads: int) -> list[int]:
    return sorted({head * kv_heads // heads for head in each.heads})


def seen_in(each: Pass, rank: Any, n: int) -> Seen:
    """`rank` has an entry for each query of the pass, which has no bands. The batch has `n` keys."""
    in_order = len(each.keys) == n and (each.keys[1:] > each.keys[:-1]).all()
    return Seen(None if in_order else each.keys, *_union(list(_intervals(each, rank))))


def seen_keys(each: Pass, n: int) -> Bools:
    """Which of the batch's `n` keys any query of the pass sees."""
    seen = np.zeros(n, bool)
    for part in each.without_bands():
        _, lo, hi = _union(list(_intervals(part, np.zeros(len(part.queries), np.int64))))
        seen[part.keys[filled(np.stack([lo, hi], 1).ravel(), len(part.keys))]] = True
    return seen


def run_edges(flags: Bools) -> Ints:
    """Where each run of True starts and ends, in turn."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False))


def filled(edges: Ints, size: int) -> Bools:
    """The flags that have these `run_edges`."""
    return np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=size))


def _intervals(each: Pass, rank: Any) -> Iterator[RankIntervals]:
    return _masked(each, rank) if each.mask else _chained(each, rank)


def _chained(each: Pass, rank: Any) -> Iterator[RankIntervals]:
    """The intervals, with those of neighbouring queries joined: most overlap, and this needs no sort."""
    for starts, ends in zip(each.lo, each.hi, strict=True):
        for first in range(0, len(rank), _CHUNK):
            at = slice(first, first + _CHUNK)
            owner, lo, hi = rank[at], starts[at], ends[at]
            apart = (owner[1:] != owner[:-1]) | (lo[1:] > hi[:-1]) | (hi[1:] < lo[:-1])
            chains = np.flatnonzero(np.append(True, apart))
            yield owner[chains], np.minimum.reduceat(lo, chains), np.maximum.reduceat(hi, chains)


def _masked(each: Pass, rank: Any) -> Iterator[RankIntervals]:
    """A mask makes very many intervals, so each rank's are joined by counting their ends, with no sort."""
    for owner in np.unique(rank):
        queries = np.flatnonzero(rank == owner)
        base = each.lo[0, queries].min()
        depth = np.zeros(each.hi[-1, queries].max() - base + 1, np.int64)
        for _, lo, hi in each.exact_intervals(queries):
            depth += np.bincount(lo - base, minlength=len(depth)) - np.bincount(
                hi - base, minlength=len(depth)
            )
        edges = run_edges(depth.cumsum() > 0) + base
        yield np.full(len(edges) // 2, owner), edges[::2], edges[1::2]


def _union(pieces: Sequence[RankIntervals]) -> RankIntervals:
    """Each rank's union of intervals. With the rank in the high bits, one sort serves all."""
    lo, hi = (
        np.concatenate(
            [((piece[0].astype(np.int64) << 32) + piece[end])[piece[1] < piece[2]] for piece in pieces]
        )
        for end in (1, 2)
    )
    lo.sort()
    hi.sort()
    opens = np.ones(len(lo), bool)
    opens[1:] = lo[1:] > hi[:-1]
    lo, hi = lo[opens], hi[np.roll(opens, -1)]
    return lo >> 32, lo & 0xFFFFFFFF, hi & 0xFFFFFFFF


def demand(passes: Sequence[Seen], assignment: Assignment) -> Ints:
    """(receiver, sender): how many keys each rank needs from each other one, over all these passes.

    Keys that no interval and no chunk tells apart are swept as one cell. A pass in an order of its own
    tells every key apart.
    """
    n, ranks = assignment.n, assignment.ranks
    by_position = _union([(np.zeros(0, np.int64),) * 3, *(each[1:] for each in passes if each.keys is None)])
    others = [(_places(each.keys, n), each[1:]) for each in passes if each.keys is not None]
    rank, lo, hi = by_position
    is_edge = np.full(n + 1, bool(others))
    is_edge[lo] = is_edge[hi] = is_edge[assignment.edges] = True
    edges = np.flatnonzero(is_edge)
    by_position = rank, np.searchsorted(edges, lo), np.searchsorted(edges, hi)
    chunk_edges = np.searchsorted(edges, assignment.edges)

    counts = np.zeros((ranks + _WORD, ranks), np.int64)
    readers, scratch = np.empty(len(edges), "<u8"), np.empty(len(edges) if others else 0, "<u8")
    for first in range(0, ranks, _WORD):
        _sweep(by_position, first, readers)
        for places, intervals in others:
            _sweep(intervals, first, scratch)
            for at in range(0, n, _CHUNK):
                readers[:n][at : at + _CHUNK] |= scratch.take(places[at : at + _CHUNK])
        changes = np.append(True, readers[1:] != readers[:-1])
        changes[chunk_edges] = True
        runs = np.flatnonzero(changes)
        sizes, chunk_runs = np.diff(edges[runs]), np.searchsorted(runs, chunk_edges)
        for owner, (start, end) in zip(assignment.chunk_owners, pairwise(chunk_runs), strict=True):
            for at in range(start, end, _CHUNK // _WORD):
                some = slice(at, min(at + _CHUNK // _WORD, end))
                bits = np.unpackbits(readers[runs[some]].view(np.uint8), bitorder="little")
                counts[first : first + _WORD, owner] += sizes[some] @ bits.reshape(-1, _WORD)
    np.fill_diagonal(counts, 0)
    return counts[:ranks]


def _places(keys: Indices, n: int) -> Indices:
    """Each key's place in an order. One that is not listed gets the last place, where no interval reaches."""
    places = np.full(n, n, np.int32)
    places[keys] = np.arange(len(keys), dtype=np.int32)
    return places


def _sweep(intervals: RankIntervals, first: int, words: Any) -> None:
    """Set bit `b` of each word if an interval of rank `first + b` holds it, and clear it if not."""
    rank, lo, hi = intervals
    some = slice(*np.searchsorted(rank, [first, first + _WORD]))
    bit = np.uint64(1) << (rank[some] - first).astype(np.uint64)
    words.fill(0)
    for ends in (lo, hi):
        np.bitwise_xor.at(words, ends[some], bit)
    np.bitwise_xor.accumulate(words, out=words)
