"""Schedules under every machine's tuning, read word by word as the kernels read them."""

import random
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch

from attnspec.backends.reference.attention import mask_blocks
from attnspec.backends.triton import fields, tuning
from attnspec.backends.triton.covering import Walk, cover
from attnspec.backends.triton.schedule import ScheduleSpec, build_schedule, pack_bands
from attnspec.backends.triton.tables import Packer
from attnspec.compiler.plan import Bands, box_search
from attnspec.compiler.planner import build_plan
from tests.backends.triton.calls import workload
from tests.compiler.test_bands import random_pattern

MACHINES = [tuning.INTERPRETER, *(tuning.Machine(*each) for each in ((80, 108), (86, 6), (90, 132), (90, 1)))]
KERNELS = "forward", "grad_q", "grad_kv"
TERMS = [
    *("global", "sinks(4)", "local(5)", "local(70)", "strided(16)", "fixed(32, 4)", "global_tokens(2)"),
    *("random(2)", "random(2, block=16)", "where(j > i + 150)", "where((i * j + i) % 1009 % 2 == 0)"),
]
HEAD_TESTS, TOKEN_TESTS = ["h < 1", "h % 2 == 1", "h == 2"], ["i < 64", "i < 128", "i % 3 == 0", "j < 100"]


class Words:
    """A schedule's table, which refuses a read of a word that was never packed."""

    def __init__(self, plan, spec):
        with patch.object(Packer, "upload", autospec=True, side_effect=Packer.upload) as upload:
            self.schedule = build_schedule(plan, spec)
        self.words = self.schedule.table.use().numpy()
        self.packed = np.zeros(len(self.words), bool)
        for start, data in upload.call_args.args[0]._arrays:
            self.packed[start : start - (-len(data) // 4)] = True

    def __getitem__(self, at):
        assert np.all(at >= 0) and self.packed[at].all()
        return self.words[at]

    def records(self, programs):
        return self[programs.at + np.arange(programs.number * fields.WORDS)].reshape(-1, fields.WORDS)


def listed_pairs(words, record, places):
    bounds = words[record[fields.EDGE_RUN] + 3] + 2 * places
    links = words[bounds][:, None] + record[fields.EDGE_SKIP] + np.arange(record[fields.EDGE_VISITS])
    rows, columns = np.nonzero(links < words[bounds + 1][:, None])
    yield rows, words[record[fields.STREAMED_SLOTS] + links[rows, columns]]


def in_intervals(words, record, bounds, intervals, query, key):
    at = bounds + 2 * query + record[fields.INTERVAL_WORDS] * np.arange(intervals)[:, None, None]
    return ((words[at] <= key) & (key < words[at + 1])).any(axis=0)


def in_bands(words, record, count, places, slots, transpose):
    word = np.arange(count)[:, None, None]
    held = record[fields.HELD_BANDS], count * places[:, None] + word
    streamed = record[fields.STREAMED_BANDS], count * slots[None] + word
    (points, key), (boxes, query) = (held, streamed) if transpose else (streamed, held)
    point, lo, hi = words[points + key], words[boxes + 2 * query], words[boxes + 2 * query + 1]
    return ~((~(point + lo) | (point + hi)) & words[record[fields.GUARDS] + word]).any(axis=0)


def tiled_pairs(words, record, places, launch, transpose):
    """For each tile, the pairs that count: as rows of the program's tile, and slots."""
    size, met = launch.shape.streamed, []
    for cursor in fields.SEQUENCES[launch.masked : 2 + launch.overlaps]:
        run, skip, visits = record[cursor : cursor + 3]
        for _ in range(visits):
            first, stop, slot, bounds, intervals = words[run + np.arange(fields.RUN_WORDS)]
            start = first + skip * size
            tile = np.arange(start, min(start + size, stop))
            if launch.band_words and bounds:
                chunk, within = np.divmod(tile, 1 << record[fields.CHUNK_BITS])
                tile = words[bounds + chunk] + within
            if launch.walk == Walk.STRIDED:
                slots = slot + (tile - first) * record[fields.STEP]
            else:
                slots = words[record[fields.STREAMED_SLOTS] + tile]
            query, key = (tile[None], places[:, None]) if transpose else (places[:, None], tile[None])
            if launch.band_words:
                seen = in_bands(words, record, launch.band_words, places, slots, transpose)
            else:
                assert intervals == 1 or (launch.overlaps and cursor != fields.EDGE_RUN)
                seen = in_intervals(words, record, bounds, intervals, query, key)
            if launch.masked:
                bit = (words[record[fields.MASK_OFFSETS] + 2 * query] + key)[seen]
                seen[seen] = words[record[fields.MASK_BITS] + (bit >> 5)] >> (bit & 31) & 1
            if cursor == fields.FULL_RUN:  # it is tested only when a tile is redone
                assert seen.all() and len(tile) == size
            met += slots.tolist()
            rows, columns = np.nonzero(seen)
            yield rows, slots[columns]
            run, skip = (run + fields.RUN_WORDS, 0) if start + size >= stop else (run, skip + 1)
        words[run + np.arange(fields.RUN_WORDS)]  # programs read one run ahead
    assert len(met) == len(set(met)), "a tile is visited twice"


def check(work, length, group, choice, transpose, wanted):
    batch = work.batch
    spec = ScheduleSpec(choice, transpose, group if transpose else 1, length, 1, torch.device("cpu"))
    plan = work.derive(build_plan, lambda: build_plan(work.layer, work.batch))  # with `random` planned too
    words = Words(plan, spec)
    counts = np.zeros(wanted.shape, np.int8)
    # For each result: how many launches have a share of it, and how many of those are in the carry.
    shares, carried = np.zeros((2, batch.rows, batch.heads // spec.group, length), int)

    def tile_of(record):
        places = record[fields.HELD_START] + np.arange(record[fields.HELD_COUNT])
        return places, words[record[fields.HELD_SLOTS] + places]

    for launch in words.schedule.launches:
        records, merges = words.records(launch.programs), words.records(launch.merges)
        for record in records:
            places, slots = tile_of(record)
            assert len(places) <= launch.shape.held
            heads = words[record[fields.MEMBERS] + np.arange(record[fields.MEMBER_COUNT])]
            assert (heads // spec.group == record[fields.HEAD]).all()
            if launch.walk == Walk.LISTED:
                pairs = listed_pairs(words, record, places)
            else:
                pairs = tiled_pairs(words, record, places, launch, transpose)
            for (rows, met), head in product(pairs, heads):
                counts[record[fields.ROW], head, slots[rows], met] += 1

        split = records[:, fields.PART] >= 0
        by_part = records[split][np.argsort(records[split, fields.PART])]
        assert by_part[:, fields.PART].tolist() == list(range(launch.parts))
        assert merges[:, fields.PART_COUNT].sum() == launch.parts
        for merge in merges:
            tile = [fields.ROW, fields.HEAD, fields.HELD_SLOTS, fields.HELD_START]
            assert (by_part[merge[fields.PART] :][: merge[fields.PART_COUNT], tile] == merge[tile]).all()

        before = shares.copy()
        for record in *records[~split], *merges:
            at = record[fields.ROW], record[fields.HEAD], tile_of(record)[1]
            assert words.schedule.carries or not record[[fields.RESUMES, fields.CONTINUES]].any()
            assert np.array_equal(carried[at] * record[fields.RESUMES], shares[at])
            shares[at] += 1
            carried[at] += record[fields.CONTINUES]
        assert (shares - before).max() <= 1, "two programs of one launch write one result"
    assert np.array_equal(counts, wanted)
    assert shares.all() or not words.schedule.complete


def check_kernels(work, length, group, machine, dim=64, itemsize=2):
    seen = np.zeros((work.batch.rows, work.batch.heads, length, length), np.int8)
    for head in range(work.batch.heads):
        for queries, keys, block in mask_blocks(work.layer, work.batch, head):
            seen[queries.row[0], head][np.ix_(queries.slot, keys.slot)] = block
    for kernel in KERNELS:
        choice, transpose = tuning.choose(kernel, machine, dim, itemsize, length), kernel == "grad_kv"
        check(work, length, group, choice, transpose, seen.swapaxes(2, 3) if transpose else seen)


def test_heads_and_queries_that_different_launches_take():
    text = "bidirectional; sinks(4) if h < 1 else (sinks(4) if i < 512 else random(2, block=64))"
    check_kernels(workload(text, 2048, heads=4), 2048, 1, tuning.INTERPRETER)


def draw_pattern(rng):
    """Heads differ, and so do the queries or keys of some heads."""
    a, b, c, d = rng.choice(TERMS, 4)
    text = f"{a} if {rng.choice(HEAD_TESTS)} else ({b} if {rng.choice(TOKEN_TESTS)} else {c})"
    return rng.choice(["", "bidirectional; "]) + (f"({text}) | {d}" if rng.random() < 0.3 else text)


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_each_pair_once_and_each_carry_written_before_it_is_read(machine):
    rng = np.random.default_rng([machine.capability, machine.processors])
    for _ in range(15):
        text, length = draw_pattern(rng), int(rng.choice([300, 257, 130, 17]))
        ragged = {
            "attention_mask": rng.random((2, length)) < 0.95,
            "document_ids": np.arange(length) // rng.integers(length // 3, 2 * length, (2, 1)),
        }
        work = workload(text, length, 4, 2, **ragged if rng.random() < 0.3 else {})
        sizes = rng.choice([(64, 2), (128, 2), (256, 2), (64, 4), (576, 2), (576, 4)]).tolist()
        print(text, length, sizes)  # shown on failure
        check_kernels(work, length, int(rng.choice([1, 2, 4])), machine, *sizes)


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_each_pair_of_a_band_once(machine, monkeypatch):
    text_rng, rng, banded = (
        random.Random(str(machine)),
        np.random.default_rng([machine.capability, machine.processors]),
        0,
    )
    while banded < 8:
        text = f"input x, y; {rng.choice(['', 'bidirectional;'])} {random_pattern(text_rng, 2)}"
        length = int(rng.choice([300, 257, 130, 17]))
        given = {
            "inputs": {"x": rng.integers(-4, 12, (2, length)), "y": rng.integers(0, 9, (2, length))},
            "attention_mask": rng.random((2, length)) < rng.choice([2, 0.9]),
            "document_ids": np.arange(length) // rng.integers(length // 3, 3 * length, (2, 1)),
        }
        work = workload(text, length, 2, 2, **given)
        if any(isinstance(each.mask, Bands) for each in work.plan.passes):
            banded += 1
            monkeypatch.setattr(box_search, "_CHUNKS_PER_TOKEN", rng.choice([0.1, 1, 24]))
            print(text, length)  # shown on failure
            check_kernels(
                work, length, int(rng.choice([1, 2])), machine, int(rng.choice([64, 128, 256, 576]))
            )


@pytest.mark.parametrize(
    ("tops", "words"),
    [((29, 47, 79), 1), ((2**15 - 2, 2**15 - 2), 1), ((2**15 - 1, 2**15 - 2), 2), ((2**31 - 2, 0, 9), 2)],
)
def test_packed_bands_tell_the_same_pairs(tops, words):
    rng, top = np.random.default_rng(0), np.array(tops)[:, None]
    value, *ends = (
        np.clip(rng.integers(-top // 4 - 1, top * 1.25 + 2, (len(top), 200)), 0, top + more)
        for more in (0, 1, 1)
    )
    mask = Bands(*(each.astype(np.int32) for each in (value, *np.sort(ends, axis=0))))
    points, boxes, guards = (each.astype(np.uint32) for each in pack_bands(mask))
    points = np.vstack([points, ~guards])  # what stands for a key past the end of a run
    outside = (~(points + boxes[:, None, ::2]) | (points + boxes[:, None, 1::2])) & guards
    seen = mask.test(np.arange(200)[:, None], np.arange(200))
    assert len(guards) == words and seen.any()
    np.testing.assert_array_equal(~outside.any(axis=2), np.pad(seen, ((0, 0), (0, 1))))


@pytest.mark.parametrize(
    ("shape", "window", "ideal"),  # computed ÷ needed, if 64 queries in a box met just the keys near that box
    [
        ((128, 128), (7, 7), 5.1),
        ((128, 128), (13, 13), 2.6),
        ((256, 256), (33, 33), 1.5),
        ((16, 48, 80), (5, 7, 7), 3.4),
        ((30, 48, 80), (18, 24, 24), 1.4),
    ],
    ids=str,
)
def test_windows_on_grids_waste_few_pairs_in_small_tables(shape, window, ideal):
    axes, length = "tyx"[-len(shape) :], int(np.prod(shape))
    sizes = ", ".join(f"{axis}={size}" for axis, size in zip(axes, shape, strict=True))
    terms = " & ".join(f"along({axis}, nearest({size}))" for axis, size in zip(axes, window, strict=True))
    work = workload(f"bidirectional; grid {sizes}; {terms}", length)
    (part,) = work.plan.passes
    for kernel, dim in product(KERNELS, (64, 128)):
        choice, transpose = tuning.choose(kernel, tuning.H100, dim, 2, length), kernel == "grad_kv"
        (only,) = cover(part, work.batch, choice, 32, transpose)
        assert 1 <= only.computed / (length * np.prod(window)) <= 1.25 * ideal, (kernel, dim)
    schedule = build_schedule(work.plan, ScheduleSpec(choice, True, 1, length, 32, torch.device("cpu")))
    assert schedule.nbytes <= 128 * length
