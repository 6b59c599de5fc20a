"""Turns a plan into the launches of one kernel, and the table that tells each program what to do.

A plan is a few **passes**, each a set of pairs of a query and a key. `covering.py` cuts each into tiles, as a
`Cover`. A **program** (thread block) keeps one tile of the **held** side, queries or for dK and dV keys, and
**visits** tiles of the **streamed** side, which are listed in **runs**. It reads all this from its
**record**, whose words `fields.py` names. `build_schedule` takes these steps, and `launch.py` runs the
result:

1. It packs each cover's arrays into one table.
2. It puts covers into one launch if they need the same compiled kernel and write different heads.
3. It marks the covers that write the same tokens as another launch, so that the kernels join their results.
4. It splits a tile with very many visits into **shares**, for several programs. Each of those leaves a
**part**, which a merging kernel joins.
5. It sorts the programs so that the longest start first.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from attnspec.backends.triton import fields
from attnspec.backends.triton.covering import Cover, Walk, cover
from attnspec.backends.triton.tables import Packer
from attnspec.backends.triton.tuning import Shape, Tuning
from attnspec.backends.upload import Table
from attnspec.compiler.batch import Batch, Bools, Ints, Tokens
from attnspec.compiler.plan import Bands, BitMask, Indices, Plan, Stencil
from attnspec.compiler.plan.tiling import Runs, spread


class PackedBands(NamedTuple):
    """Bands as the words that `pack_bands` makes."""

    points: Ints  # (keys, words)
    boxes: Ints  # (queries, 2 × words): `lo` and `hi` of each word
    guards: Ints  # (words,): the guard bits of each


def pack_bands(bands: Bands) -> PackedBands:
    """Packs bands into 32-bit words, so that `kernels/edges.py` tests several dimensions with two additions.

    With **bands**, each key is a point in a few dimensions, such as an image's row and column, and each query
    sees a box: `lo <= value < hi` in every dimension.

    A dimension of `b` bits takes `b + 1`: the top one is its **guard**. A key's field holds its value, and a
    query's two hold `2**b - lo` and `2**b - hi`. So a sum sets the guard just where the value has reached
    that end, and carries no further. A field with all `b` bits set is outside every box, and a box of zeros
    is empty.

    For example, with 3 bits the guard is 8, and the box from 2 to 5 is stored as 6 and 3. The value 4 is
    inside: 4 + 6 sets the guard, and 4 + 3 does not.
    """
    ends = bands.value.max(axis=1) + 1
    used: list[int] = []  # bits of each word
    dimensions = len(ends)
    points = np.zeros((dimensions, bands.value.shape[1]), np.int64)
    boxes = np.zeros((dimensions, 2, bands.lo.shape[1]), np.int64)
    guards = np.zeros(dimensions, np.int64)
    # The widest dimension goes first, and each into the first word that has room.
    for dimension in np.argsort(-ends):
        bits = int(ends[dimension]).bit_length()
        word = next((word for word, taken in enumerate(used) if taken + bits < 32), len(used))
        if word == len(used):
            used.append(0)
        box = np.minimum([bands.lo[dimension], bands.hi[dimension]], ends[dimension], dtype=np.int64)
        points[word] |= bands.value[dimension].astype(np.int64) << used[word]
        boxes[word] |= (2**bits - box) << used[word]
        guards[word] |= 2**bits << used[word]
        used[word] += bits + 1
    words = len(used)
    return PackedBands(points[:words].T, boxes[:words].reshape(2 * words, -1).T, guards[:words])


class ScheduleSpec(NamedTuple):
    """What a schedule depends on beside the plan."""

    tuning: Tuning
    transpose: bool  # programs hold keys, and sum over each KV head's queries
    group: int  # query heads for each held head
    length: int  # slots on the held side
    copies: int  # batch rows that run each program
    device: torch.device


class Programs(NamedTuple):
    """Some consecutive records in the table."""

    at: int  # the word at which they start
    number: int


class Launch(NamedTuple):
    """One launch of a kernel: what it is compiled for, and its programs."""

    shape: Shape
    walk: Walk
    masked: bool  # by bits
    band_words: int  # that a token's packed bands take; 0 without bands
    overlaps: bool  # some tile is reached by several intervals
    programs: Programs
    merges: Programs  # one for each tile that several programs share
    parts: int  # programs that share a tile, and so need a buffer for their result


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that one kernel needs to run a plan. It is built once, and kept for later calls."""

    table: Table
    launches: tuple[Launch, ...]
    complete: bool  # every slot of every head gets a result
    carries: bool  # some results are summed over launches
    pairs: int  # that one copy works on, seen or not

    @property
    def nbytes(self) -> int:
        return self.table.nbytes


def build_schedule(plan: Plan, spec: ScheduleSpec) -> Schedule:
    """Returns the launches that cover the plan's passes, with their table on the device."""
    batch = plan.batch
    packer = Packer()
    jobs = [
        _PackedCover(pass_cover, batch, spec, packer)
        for part in plan.passes
        for pass_cover in cover(part, batch, spec.tuning, spec.copies, spec.transpose)
    ]
    groups = _share_launches(jobs)
    slots = batch.rows * spec.length
    if len(groups) > 1:
        _mark_overlaps(groups, slots, fields.RESUMES)
        _mark_overlaps(groups[::-1], slots, fields.CONTINUES)
    launches = tuple(_launch(group, spec, packer) for group in groups)
    return Schedule(
        table=packer.upload(spec.device),
        launches=launches,
        complete=_is_complete(jobs, slots, batch.heads // spec.group),
        carries=any(job.tiles[0, fields.CONTINUES] for job in jobs),
        pairs=sum(job.total_visits * job.shape.held * job.shape.streamed for job in jobs),
    )


class _PackedCover:
    """A cover with its arrays packed, and the words of each record that depend on the tile alone.

    The functions below call one a **job**.
    """

    def __init__(self, cover: Cover, batch: Batch, spec: ScheduleSpec, packer: Packer) -> None:
        held, streamed = (batch.keys, batch.queries) if spec.transpose else (batch.queries, batch.keys)
        held_slots = held.slot[cover.held]
        streamed_slots = streamed.slot[cover.streamed]

        # Programs run on `self.heads`. In the transpose those are KV heads, whose members are query heads.
        members = np.array(cover.heads)
        self.heads, first, self.member_counts = np.unique(
            members // spec.group, return_index=True, return_counts=True
        )
        self.members = packer.add(members) + first

        self.sequences = _sequences(cover, streamed_slots, packer)
        self.overlaps = any((runs.intervals > 1).any() for runs in (cover.full, cover.edge))
        visits = np.diff([sequence.before_tile for sequence in self.sequences]).sum(axis=0)
        sizes = np.diff(cover.tiles.bounds)
        self.busy = np.flatnonzero(visits)  # the held tiles that meet anything
        self.visits = visits[self.busy]
        # The slots that get a result, counted on through the batch's rows.
        self.written = (held.row[cover.held] * spec.length + held_slots)[np.repeat(visits > 0, sizes)]

        # A record for each busy tile. `records` fills in the words that go by share and by head.
        start = cover.tiles.bounds[self.busy]
        self.tiles = np.zeros((len(start), fields.WORDS), np.int32)
        self.tiles[:, fields.ROW] = held.row[cover.held[start]]
        self.tiles[:, fields.HELD_SLOTS] = packer.add(held_slots)
        self.tiles[:, fields.HELD_START] = start
        self.tiles[:, fields.HELD_COUNT] = sizes[self.busy]
        self.tiles[:, fields.STEP] = cover.step
        if cover.walk != Walk.STRIDED:
            self.tiles[:, fields.STREAMED_SLOTS] = packer.add(streamed_slots)
        self.tiles[:, fields.INTERVAL_WORDS] = 2 * cover.lo.shape[1]
        band_words = 0
        if isinstance(cover.mask, BitMask | Stencil):
            keys = cover.held if spec.transpose else cover.streamed
            numbers = cover.mask.number if isinstance(cover.mask, Stencil) else np.arange(len(keys))
            self.tiles[:, fields.KEY_NUMBERS] = packer.add(numbers)
            self.tiles[:, fields.MASK_OFFSETS] = packer.add(cover.mask.offset, np.int64)
            self.tiles[:, fields.MASK_BITS] = packer.add(cover.mask.bits, np.uint8)
        elif cover.mask is not None:
            band_words = self._add_bands(cover.mask, streamed[cover.streamed], spec.transpose, packer)
        if cover.chunks is not None:
            self.tiles[:, fields.CHUNK_BITS] = cover.chunks.size.bit_length() - 1
        self.shape = cover.shape
        # What its kernel is compiled for: the first fields of `Launch`.
        self.variant = cover.shape, cover.walk, isinstance(cover.mask, BitMask | Stencil), band_words

    def _add_bands(self, mask: Bands, streamed: Tokens, transpose: bool, packer: Packer) -> int:
        """Packs the bands into the table, and returns how many words a token's take.

        The streamed side's go by slot, so that a kernel reads them as it reads K.
        """
        points, boxes, guards = pack_bands(mask)
        of_held, of_streamed = (points, boxes) if transpose else (boxes, points)
        length = int(streamed.slot.max()) + 1
        by_slot = np.zeros((streamed.row.max() + 1, length, of_streamed.shape[1]), np.uint32)
        by_slot[streamed.row, streamed.slot] = of_streamed
        rows = self.tiles[:, fields.ROW]
        self.tiles[:, fields.STREAMED_BANDS] = packer.add(by_slot, np.uint32) + rows * by_slot[0].size
        self.tiles[:, fields.HELD_BANDS] = packer.add(of_held, np.uint32)
        self.tiles[:, fields.GUARDS] = packer.add(guards, np.uint32)
        return len(guards)

    @property
    def total_visits(self) -> int:
        """The number of visits of all tiles, on all query heads."""
        return int(self.visits.sum() * self.member_counts.sum())

    def records(self, longest: int, shortest: int, first_part: int) -> tuple[Indices, Ints]:
        """Returns a record for each share of each tile on each head, and its rank among its tile's shares.

        Shares make about `longest` visits at most, and are not cut below `shortest`. Their parts are numbered
        from `first_part`.
        """
        visits_per_share = max(longest // int(self.member_counts.max()), shortest)
        shares = -(-self.visits // visits_per_share)
        tile, rank = spread(shares)
        records = self.tiles[tile]
        for sequence, field in zip(self.sequences, fields.SEQUENCES, strict=True):
            records[:, field : field + 3] = sequence.share(self.busy[tile], rank, shares[tile])
        records[:, fields.PART_COUNT] = shares[tile]

        # Heads vary fastest, so that programs which read the same keys run together.
        by_head = np.repeat(records[:, None], len(self.heads), axis=1)
        by_head[:, :, fields.HEAD] = self.heads
        by_head[:, :, fields.MEMBERS] = self.members
        by_head[:, :, fields.MEMBER_COUNT] = self.member_counts
        # The parts of one tile on one head are consecutive, as the merging kernel needs.
        shared = shares[tile] > 1
        part = first_part + np.arange(shared.sum() * len(self.heads)).reshape(len(self.heads), -1)
        by_head[:, :, fields.PART] = -1
        by_head[shared, :, fields.PART] = part.T
        return by_head.reshape(-1, fields.WORDS), np.repeat(rank, len(self.heads))


class _Sequence:
    """A cover's runs of one kind, packed into the table, with their visits numbered one after another.

    `before_run` and `before_tile` count the visits before each run and each held tile, and end with the
    total.
    """

    def __init__(self, runs: Runs, slot: Ints | int, at: Ints | int, cover: Cover, packer: Packer) -> None:
        words = np.zeros((len(runs.tile) + 1, fields.RUN_WORDS), np.int32)  # programs read one run ahead
        for word, values in enumerate((runs.start, runs.stop, slot, at, runs.intervals)):
            words[:-1, word] = values
        self.at = packer.add(words)
        self.before_run = np.append(0, np.cumsum(runs.visits(cover.shape.streamed)))
        self.before_tile = self.before_run[np.searchsorted(runs.tile, np.arange(len(cover.tiles) + 1))]

    def share(self, tile: Ints, rank: Ints, shares: Ints) -> Ints:
        """Returns the record's three words for share `rank` of each tile's equal `shares`.

        They are where its first run is, the visits of that run to skip, and its number of visits.
        """
        first = self.before_tile[tile]
        visits = np.diff(self.before_tile)[tile]
        start = first + visits * rank // shares
        stop = first + visits * (rank + 1) // shares
        run = np.searchsorted(self.before_run, start, "right") - 1
        return np.stack(
            [self.at + fields.RUN_WORDS * run, start - self.before_run[run], stop - start], axis=1
        )


def _sequences(cover: Cover, streamed_slots: Ints, packer: Packer) -> list[_Sequence]:
    """Packs a cover's runs as three sequences: full tiles, edges of one interval, and edges of several."""
    several = cover.edge.intervals > 1
    edge = Runs(*np.compress(~several, cover.edge, axis=1))
    overlaps = Runs(*np.compress(several, cover.edge, axis=1))
    if cover.chunks is not None:
        # Bands have no intervals. An edge run counts from 0, and points to its own stretch of the chunks.
        chunks = packer.add(cover.chunks.first) + edge.start // cover.chunks.size
        edge = edge._replace(start=np.zeros_like(edge.start), stop=edge.stop - edge.start)
        return [
            _Sequence(runs, 0, at, cover, packer)
            for runs, at in ((cover.full, 0), (edge, chunks), (overlaps, 0))
        ]
    bounds = packer.add(np.stack([cover.lo, cover.hi], axis=-1))
    interval_words = 2 * cover.lo.shape[1]
    return [
        _Sequence(runs, streamed_slots[runs.start], bounds + interval_words * runs.interval, cover, packer)
        for runs in (cover.full, edge, overlaps)
    ]


def _share_launches(jobs: list[_PackedCover]) -> list[list[_PackedCover]]:
    """Groups the jobs into launches, the largest last. A group needs one kernel, and shares no head."""
    groups: list[tuple[list[_PackedCover], set[int]]] = []
    for job in jobs:
        heads = set(job.heads.tolist())
        for group, taken in groups:
            if group[0].variant == job.variant and taken.isdisjoint(heads):
                group.append(job)
                taken |= heads
                break
        else:
            groups.append(([job], heads))
    return sorted((group for group, _ in groups), key=lambda group: sum(len(job.written) for job in group))


def _mark_overlaps(groups: list[list[_PackedCover]], slots: int, field: int) -> None:
    """Sets that field for each job that writes a slot of a head that a group before its own writes."""
    written: dict[frozenset[int], Bools] = defaultdict(lambda: np.zeros(slots, bool))
    for group in groups:
        for job in group:  # they share no head, so none sees another's writes
            job_heads = frozenset(job.heads.tolist())
            job.tiles[:, field] = any(
                job_heads & heads and taken[job.written].any() for heads, taken in written.items()
            )
            written[job_heads][job.written] = True


def _is_complete(jobs: list[_PackedCover], slots: int, heads: int) -> bool:
    """Returns whether every slot of every head is sure to get a result. If not, outputs are zeroed first."""
    written: dict[bytes, Bools] = {}
    done = np.zeros(heads, bool)
    for job in jobs:
        so_far = written.setdefault(job.heads.tobytes(), np.zeros(slots, bool))
        so_far[job.written] = True
        done[job.heads] |= so_far.all()
    return bool(done.all())


def _launch(jobs: list[_PackedCover], spec: ScheduleSpec, packer: Packer) -> Launch:
    """Packs the records of jobs that run together, and returns their launch."""
    # A tile is split if it would run on after the others, or if there are too few to fill the machine.
    total = sum(job.total_visits for job in jobs)
    workers = spec.tuning.workers
    mean = total // sum(len(job.visits) * len(job.heads) for job in jobs)
    longest = min(max(4 * mean, total // workers), total * spec.copies // workers)

    programs = []
    merges = []
    parts = 0
    for job in jobs:
        records, rank = job.records(longest, spec.tuning.shortest_split, parts)
        shared = records[:, fields.PART] >= 0
        parts += int(shared.sum())
        merges.append(records[shared & (rank == 0)])
        # In causal attention the last queries have the most work, and the first keys.
        programs.append(records if spec.transpose else records[::-1])
    records = np.concatenate(programs)
    # Longest first, but only to a power of two: neighbours stay together, and share what is in the L2 cache.
    visits = records[:, [fields.FULL_VISITS, fields.EDGE_VISITS, fields.OVERLAP_VISITS]].sum(axis=1)
    visits *= records[:, fields.MEMBER_COUNT]
    _, exponents = np.frexp(visits)
    records = records[np.argsort(-exponents.astype(np.int8), kind="stable")]

    def packed(records: Indices) -> Programs:
        return Programs(packer.add(records), len(records))

    overlaps = any(job.overlaps for job in jobs)
    return Launch(*jobs[0].variant, overlaps, packed(records), packed(np.concatenate(merges)), parts)
