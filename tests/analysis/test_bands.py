"""Every reader of plans, on plans with bands, against dense masks."""

import random
import tracemalloc

import numpy as np
import pytest

import attnspec
from attnspec.analysis.density import raster
from attnspec.analysis.lint import lint
from attnspec.analysis.sequence import TokenSequence
from attnspec.compiler.plan import Bands
from attnspec.compiler.planner import build_plan
from attnspec.sharding import predict
from attnspec.testing.case import Case
from tests.analysis import test_compare, test_cost, test_reach
from tests.analysis.brute import Given
from tests.analysis.test_density import by_cell
from tests.backends.block_mask.test_block_mask import check_exports
from tests.compiler.test_bands import random_pattern
from tests.sharding.test_prediction import check_counts

WINDOW = "along(t, nearest(18)) & along(y, nearest(24)) & along(x, nearest(24))"
VIDEO = f"bidirectional; grid t=30, y=48, x=80; {WINDOW}"


def banded_case(seed):
    """Two layers of which the first has a pass with bands, and a sequence for them."""
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    while True:
        header, n = f"input x, y; {rng.choice(['', 'bidirectional;'])}", rng.randint(20, 120)
        layout = attnspec.parse(f"{header} {random_pattern(rng, 2)}; {random_pattern(rng, 1)}")
        inputs = {"x": arrays.integers(-4, 12, n), "y": arrays.integers(0, 9, n)}
        case = Given(n, inputs, rng.choice([None, np.arange(n) // 50]))
        plan = build_plan(layout[0], TokenSequence(n, **case.keywords(*layout)).batch(layout[0]))
        if any(isinstance(each.mask, Bands) for each in plan.passes):
            return layout, case


@pytest.mark.parametrize("seed", range(16))
def test_every_reader_agrees_with_the_mask(seed):
    layout, case = banded_case(seed)
    layer, n = layout[0], case.n
    test_cost.assert_counts(layout, case)
    test_compare.assert_agrees(*layout, case)
    test_reach.assert_agrees(attnspec.parse(f"{layout}\nlayers 5"), case, n - 1 - seed % 7, [0, n // 2])
    found = raster(layer, TokenSequence(n, **case.keywords(layer)), 1 + seed, 1, keys=range(seed % 3, n))
    assert (found.density == by_cell(case.masks(layer)[1], found)).all()
    packing = {"documents": ((0, n // 3),) * (seed % 2), "padding": ((0, 0, 3), (0, 9, 12)) * (seed % 3 > 0)}
    check_exports(layer, Case(n, heads=2, seed=5, **packing), [1, 3, 4, 16][seed % 4])
    check_counts(layer, n, [2, 3, 70][seed % 3], packed=seed % 2, seed=5)


def test_links_inside_a_box_so_small_that_its_keys_ascend():
    text = "bidirectional; grid y=3, x=5; along(y, local(3)) & along(x, local(3)) & random(4) x2"
    test_cost.assert_counts(attnspec.parse(text), Given(15, {}, None))


def test_a_wide_window_on_a_video_takes_no_memory_that_follows_its_pairs():
    layout, n, window = attnspec.parse(VIDEO), 30 * 48 * 80, 18 * 24 * 24
    tracemalloc.start()
    try:
        assert attnspec.cost(layout, n).pairs == n * window
        assert raster(layout[0], TokenSequence(n), 32).share == pytest.approx(window / n)
        assert np.bincount(attnspec.reach(f"{VIDEO} x8", n, 0))[:2].tolist() == [1, window - 1]
        assert attnspec.compare(layout, VIDEO.replace("18", "17"), n).only_a == (0, 17 * 48 * 80, 0)
        assert len(attnspec.block_mask(layout, n, 48 * 80).partial) == 30 * 18
        assert predict(layout, n, 2).received_keys.tolist() == [8 * 48 * 80, 9 * 48 * 80]
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("pattern", "length", "kinds"),
    [
        ("along(y, nearest(3)) & along(x, nearest(3))", None, []),
        ("along(y, nearest(3)) & along(x, nearest(3))", 601, ["empty"]),
        ("along(y, nearest(3)) & along(x, nearest(3)) | where(y[i] < 0)", None, []),
        ("along(y, nearest(3)) & along(x, nearest(3)) & along(x, nearest(5))", None, ["no effect"]),
    ],
)
def test_a_grid_is_checked_at_its_own_length(pattern, length, kinds):
    layer = attnspec.parse(f"bidirectional; grid y=20, x=30; {pattern}")[0]
    assert [finding.kind for finding in lint(layer, length=length)] == kinds
