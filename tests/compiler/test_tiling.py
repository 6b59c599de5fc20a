import numpy as np
import pytest

from attnspec.compiler.plan import Bands, box_search
from attnspec.compiler.plan.tiling import list_pairs, scattered, tile_pass, without
from attnspec.compiler.planner import build_plan
from tests.backends.triton.calls import workload
from tests.compiler.test_bands import window

PATTERNS = [
    "global",
    "local(23) | sinks(2)",
    "local(9, dilation=3)",
    "fixed(8, 3)",
    "local(5) | strided(7)",
    "where(i % 3 != j % 3)",
    "where(i != 40 and (j < i - 30 or j > i - 20))",
    "where((i * j) % 1009 % 2 == 0)",
    "bidirectional; local(8) | global_tokens(2) | random(3)",
    "bidirectional; random(2, block=8)",
    "where(i > 2 and j > 4)",
]
BANDS = [
    window("@ // 9", "@ % 9", 2),
    "where((i - j) % 30 < 19)",
    "where(j * 7 % 31 <= i * 7 % 31) & strided(2)",
    "bidirectional; where(abs(i // 3 % 4 - j // 3 % 4) < 2 and i % 5 < j % 5 and abs(i - j) < 40)",
]


def passes(pattern):
    """Of a plain call, and of one with padding, documents and fewer queries."""
    rng = np.random.default_rng(0)
    ragged = {"attention_mask": rng.random((2, 90)) < 0.9, "document_ids": np.arange(90) // [[37], [61]]}
    ragged["query_mask"] = ragged["attention_mask"][:, -70:]
    for work in workload(pattern, 101), workload(pattern, 90, batch_size=2, queries=70, **ragged):
        yield from ((part, work.batch) for part in work.plan.passes)


def dense(part):
    return part.visible(np.arange(len(part.queries))[:, None], np.arange(len(part.keys)))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("sizes", [(8, 4), (4, 16), (1, 1)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_tiles_are_exactly_the_full_and_the_partly_seen(pattern, sizes, transpose):
    for part, batch in passes(pattern):
        tiling = tile_pass(part, batch, *sizes, transpose)
        sides = batch.queries[part.queries], batch.keys[part.keys]
        held_tokens, streamed_tokens = sides[::-1] if transpose else sides
        inside = (part.lo[..., None] <= np.arange(len(part.keys))) & (
            np.arange(len(part.keys)) < part.hi[..., None]
        )
        left = inside.swapaxes(1, 2) if transpose else inside
        for runs, is_full in (tiling.full, True), (tiling.edge, False):
            assert (np.diff(runs.tile) >= 0).all()
            for tile, start, stop, interval, intervals in zip(*runs, strict=True):
                held = slice(*tiling.held.bounds[tile : tile + 2])
                assert len({*held_tokens.document[held], *streamed_tokens.document[start:stop]}) == 1
                if tiling.streamed.step:
                    assert (np.diff(streamed_tokens.slot[start:stop]) == tiling.streamed.step).all()
                for first in range(start, stop, sizes[1]):
                    cell = left[:, held, first : min(first + sizes[1], stop)]
                    reaching = np.flatnonzero(cell.any(axis=(1, 2)))  # none, on a second visit
                    assert (reaching[0], reaching[-1]) == (interval, interval + intervals - 1)
                    covered = cell.all(axis=1 if transpose else 2).any(axis=0).all()
                    assert is_full == (covered and cell.shape[2] == sizes[1] and part.mask is None)
                    cell[:] = False
        assert not left.any()


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("sizes", "budget"), [((8, 4), 24), ((4, 16), 1), ((5, 6), 0), ((1, 1), 24)])
@pytest.mark.parametrize("pattern", BANDS)
def test_tiles_of_bands_hold_each_pair_once(pattern, sizes, budget, transpose, monkeypatch):
    monkeypatch.setattr(box_search, "_CHUNKS_PER_TOKEN", budget)
    banded = [(part, batch) for part, batch in passes(pattern) if isinstance(part.mask, Bands)]
    assert banded
    for part, batch in banded:
        tiling = tile_pass(part, batch, *sizes, transpose)
        documents = batch.queries.document[part.queries], batch.keys.document[part.keys]
        held_documents, streamed_documents = documents[::-1] if transpose else documents
        seen = dense(part).T if transpose else dense(part)
        visits, (size, first) = np.zeros(seen.shape, int), tiling.chunks
        for runs, is_full in (tiling.full, True), (tiling.edge, False):
            for tile, start, stop, *_ in zip(*runs, strict=True):
                held, places = slice(*tiling.held.bounds[tile : tile + 2]), np.arange(start, stop)
                if is_full:
                    assert seen[held, places].all() and len(places) % sizes[1] == 0
                else:
                    places = first[places // size] + places % size
                assert len({*held_documents[held], *streamed_documents[places]}) == 1
                np.add.at(visits, (held, places), 1)
        assert visits.max() == 1 and visits[seen].all()


def test_a_tile_that_many_intervals_reach_is_visited_once():
    (part,) = (work := workload("where(i - j in (0, 2, 5, 9, 14, 20, 27, 35))", 1024)).plan.passes
    assert len(part.lo) == 8 and tile_pass(part, work.batch, 64, 64).visits == 16 + 15


@pytest.mark.parametrize("transpose", [False, True])
def test_the_search_for_a_windows_tiles_is_linear(transpose, monkeypatch):
    tested, overlap = [], box_search._overlap
    monkeypatch.setattr(
        box_search, "_overlap", lambda *sides: tested.append(len(sides[1])) or overlap(*sides)
    )

    def boxes_tested(side):
        work = workload(window(f"@ // {side}", f"@ % {side}"), side**2)
        tested.clear()
        tile_pass(work.plan.passes[0], work.batch, 64, 64, transpose)
        return sum(tested)

    assert boxes_tested(256) <= 1.25 * 16 * boxes_tested(64)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_lists_and_what_is_left_hold_each_pair_once(pattern, transpose):
    for part, batch in passes(pattern):
        if part.mask is not None:
            assert not scattered(part).any()
            continue
        chosen = (part.lo < part.hi) & ((part.lo + part.hi) % 2 == 0)
        counts = np.zeros((len(batch.queries), len(batch.keys)), int)
        counts[np.ix_(part.queries, part.keys)] += dense(part)
        if rest := without(part, chosen):
            counts[np.ix_(rest.queries, rest.keys)] -= dense(rest)
        if chosen.any():
            lists = list_pairs(part, batch, chosen, transpose)
            for held, lo, hi in zip(lists.held, lists.lo, lists.hi, strict=True):
                np.subtract.at(counts.T if transpose else counts, (held, lists.streamed[lo:hi]), 1)
        assert not counts.any()


@pytest.mark.parametrize("transpose", [False, True])
def test_a_causal_tiling_has_two_runs_a_tile(transpose):
    work = workload("global", 2**17)
    tiling = tile_pass(work.plan.passes[0], work.batch, 128, 128, transpose)
    assert (len(tiling.full.tile), len(tiling.edge.tile), tiling.visits) == (1023, 1024, 1024 * 1025 // 2)


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [("local(64) | sinks(4)", False), ("random(3, block=64)", False), ("random(8)", True)],
)
def test_only_single_links_count_as_scattered(pattern, wanted):
    work = workload(pattern, 2048)
    assert any(scattered(part).any() for part in build_plan(work.layer, work.batch).passes) == wanted


@pytest.mark.parametrize("transpose", [False, True])
def test_tiles_line_up_with_blocks_when_the_first_queries_are_left_out(transpose):
    work = workload("bidirectional; where(i >= 4) & chunked(64)", 1024)
    tiling = tile_pass(work.plan.passes[0], work.batch, 64, 64, transpose)
    assert tiling.visits == 16
