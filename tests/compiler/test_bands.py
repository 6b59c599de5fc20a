import random

import numpy as np
import pytest

import attnspec
from attnspec.compiler.batch import read_batch
from attnspec.compiler.plan import Bands, BitMask, Plan
from attnspec.compiler.planner import build_plan, residue, stencils
from tests.compiler.coverage import plan_of, times_covered


def random_band(rng):
    width, period = rng.randint(0, 5), rng.randint(2, 13)
    side = rng.choice(
        [f"@ % {period}", f"@ // {period}", f"@ // 3 % {period}", "x[@]", "y[@]", "x[@] + y[@]", "@ * 7 % 31"]
    )
    query, key = (f"({side.replace('@', axis)})" for axis in "ij")
    return rng.choice(
        [
            f"abs({query} - {key}) <= {width}",
            f"abs({query} - {key}) <= {width}",
            f"{key} <= {query} + {width - 2}",
            f"0 <= {query} - {key} < y[i] % 5",
            f"({query} - {key}) % {period} < {width + 1}",
            f"({key} - {query} + 3) % {period} >= y[i] % 4",
            f"({query} - {key}) // 2 % {period} == 1",
            f"(i - j) % {9 * period} < {5 * width}",
            f"({query} - {key}) ** 2 + 2 * (y[i] - y[j]) ** 2 <= {width**2}",
            f"abs({query} - {key}) + abs(y[i] - y[j]) < {width + 2}",
        ]
    )


def random_pattern(rng, depth):
    if depth == 0:
        others = "local(20)", "strided(3)", "sinks(3)", "same(y)", "random(2)", "where(i * j % 5 < 3)"
        filters = "where(x[i] > 3)", "where(j % 4 > 0)", "where(h == 0)"
        return f"where({random_band(rng)})" if rng.random() < 0.7 else rng.choice(others + filters)
    left, right = (random_pattern(rng, rng.randrange(depth)) for _ in range(2))
    return f"({left} {rng.choice(['&', '&', '&', '|', '& ~'])} {right})"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("listed", [True, False], ids=["pair by pair", "by bits"])
@pytest.mark.slow
def test_bands_cover_each_allowed_pair_exactly_once(seed, listed, monkeypatch):
    if not listed:
        monkeypatch.setattr(residue, "_MAX_LISTED_PAIRS", 0)
    rng, arrays = random.Random(f"{seed} {listed}"), np.random.default_rng(seed)
    banded = 0
    for _ in range(25):
        text = f"input x, y; {rng.choice(['', 'bidirectional;'])} {random_pattern(rng, 3)}"
        n = rng.randint(1, 130)
        queries = rng.choice([n, n, rng.randint(1, n)])
        given = {
            "inputs": {"x": arrays.integers(-4, 12, (1, n)), "y": arrays.integers(0, 9, (1, n))},
            "document_ids": np.arange(n)[None] // rng.choice([1000, 50]),
            "attention_mask": arrays.random((1, n)) < rng.choice([2, 0.8]),
        }
        layer = attnspec.parse(text)[0]
        real = None if layer.causal else given["attention_mask"][:, -queries:]
        plan = build_plan(layer, read_batch(layer, n, queries=queries, heads=2, query_mask=real, **given))
        masks = [attnspec.mask(layer, n, head, heads=2, **given)[n - queries :] for head in range(2)]
        np.testing.assert_array_equal(times_covered(plan, queries, n)[0], masks, text)

        plain = Plan(plan.batch, tuple(piece for each in plan.passes for piece in each.without_bands()))
        assert not any(isinstance(each.mask, Bands) for each in plain.passes)
        np.testing.assert_array_equal(times_covered(plain, queries, n)[0], masks, text)
        banded += any(isinstance(each.mask, Bands) for each in plan.passes)
    assert banded >= 5


def window(y, x, reach=6):
    sides = (f"abs({side.replace('@', 'i')} - ({side.replace('@', 'j')})) <= {reach}" for side in (y, x))
    return f"bidirectional; where({' and '.join(sides)})"


def computed_over_needed(each, tile):
    """With that many queries in a tile, against every key that one of them sees."""
    keys = np.arange(len(each.keys))
    starts = range(0, len(each.queries), tile)
    seen = (
        each.visible(np.arange(len(each.queries))[at : at + tile, None], keys).any(axis=0) for at in starts
    )
    return tile * sum(map(np.count_nonzero, seen)) / each.pairs


@pytest.mark.parametrize(
    "text",
    [window("@ // 64", "@ % 64"), window("@ // 512 * 8 + @ // 8 % 8", "@ // 64 % 8 * 8 + @ % 8")],
    ids=["row by row", "tile by tile"],
)
def test_a_window_on_an_image_gets_square_tiles(text):
    (only,) = plan_of(text, 64 * 64).passes
    side = 64 * 13 - 2 * 21
    assert isinstance(only.mask, Bands) and only.pairs == side**2
    assert computed_over_needed(only, 16) <= 16**2 / 13**2


@pytest.mark.parametrize(
    "text, most",
    [
        ("where((i - j) % 256 < 16)", 1.5),
        ("where((i - j) % 256 < 17)", 1.5),
        ("where((i - j) // 8 % 32 == 0)", 1.8),
        ("input t; where(t[i] - t[j] < 128)", 1.2),
        ("input x; where(x[i] >= x[j])", 1.15),
        ("input x; bidirectional; where(abs(x[i] - x[j]) < 64)", 1.15),
        ("input x, t; bidirectional; where(abs(x[i] - x[j]) + abs(t[i] - t[j]) < 1000)", 1.4),
    ],
)
def test_periodic_bands_and_unsorted_values_need_no_bit_mask(text, most):
    n, rng = 4096, np.random.default_rng(0)
    values = {"t": np.arange(n) + rng.integers(0, 8, n), "x": rng.permutation(n)}
    layer = attnspec.parse(text)[0]
    plan = plan_of(text, n, inputs={name: values[name] for name in layer.inputs})
    assert len(plan.passes) <= 2 and not any(isinstance(each.mask, BitMask) for each in plan.passes)
    assert sum(computed_over_needed(each, 16) * each.pairs for each in plan.passes) <= most * plan.pairs


@pytest.mark.parametrize(
    "text",
    [
        "bidirectional; where((i // 64 - j // 64) ** 2 + (i % 64 - j % 64) ** 2 <= 100)",
        "input x, y; bidirectional; where((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 <= 100)",
    ],
    ids=["grid", "points"],
)
def test_a_disc_is_found_within_its_box(text, monkeypatch):
    monkeypatch.delattr(residue.Residue, "as_bits")
    points = np.random.default_rng(0).integers(0, 200, (2, 2048))
    inputs = dict(zip(attnspec.parse(text).inputs, points, strict=False))
    plan = plan_of(text, 2048, inputs=inputs)
    np.testing.assert_array_equal(
        times_covered(plan, 2048, 2048)[0, 0], attnspec.mask(text, 2048, inputs=inputs)
    )


SHAPES = [
    "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 10)",
    "along(t, local(3)) & ~where((y[i] - y[j]) ** 2 + 2 * (x[i] - x[j] + 1) ** 2 <= 10)",
    "where(abs(x[i] - x[j]) <= 8 // (abs(t[i] - t[j]) + 1))",
    "where(abs(x[i] - x[j]) * abs(y[i] - y[j]) * abs(t[i] - t[j]) == 2) | strided(5)",
    "where((t[i] - t[j]) * (x[i] - x[j]) > 2 or (y[i] - y[j]) ** 3 > 8) & where(j % 3 > 0) | random(2)",
    "along(x, where((i - j) ** 3 < 9)) & same(t)",
    "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 == 3)",
    "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 5) & along(t, nearest(3)) | same(t)",
    "where((y[i] - y[j]) ** 2 + 2 * (x[i] - x[j]) ** 2 <= 3 * t[i] ** 2 + 2)",
    "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 > t[j] ** 2 + y[i] ** 2 - 1)",
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("start", ["bidirectional;", ""])
@pytest.mark.parametrize("n, queries", [(100, 100), (330, 330), (190, 7)])
@pytest.mark.parametrize("stretch", [1, 128], ids=["many stretches", "few"])
@pytest.mark.slow
def test_windows_of_any_shape(shape, start, n, queries, stretch, monkeypatch):
    monkeypatch.setattr(stencils, "_LONG_STRETCH", stretch)
    layer = attnspec.parse(f"{start} grid t=4, y=5, x=7 from 3; {shape}")[0]
    given = {"document_ids": np.arange(n)[None] // 200, "attention_mask": np.arange(n)[None] % 9 > 0}
    real = None if layer.causal else given["attention_mask"][:, -queries:]
    plan = build_plan(layer, read_batch(layer, n, queries=queries, heads=1, query_mask=real, **given))
    expected = attnspec.mask(layer, n, **given)[n - queries :]
    np.testing.assert_array_equal(times_covered(plan, queries, n)[0, 0], expected)


DISC = "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 25)"


@pytest.mark.parametrize(
    "shape, passes",
    [
        (DISC, 1),
        (f"{DISC} & along(t, local(3))", 1),
        (f"{DISC} & along(t, nearest(3))", 3),
        (f"{DISC} & same(t)", 1),
    ],
)
def test_no_pair_is_tested_for_a_shape_on_the_frames_of_a_video(shape, passes, monkeypatch):
    monkeypatch.delattr(residue.Residue, "_holds")
    layer, n = attnspec.parse(f"bidirectional; grid t=6, y=32, x=40; {shape}")[0], 6 * 32 * 40
    plan = build_plan(layer, read_batch(layer, n, heads=1))
    assert len(plan.passes) == passes
    for query in 0, 2222, n - 1:
        seen = [
            each.keys[each.visible(place, np.arange(len(each.keys)))]
            for each in plan.passes
            for place in np.flatnonzero(each.queries == query)
        ]
        assert sorted(np.concatenate(seen)) == np.flatnonzero(attnspec.mask(layer, n, rows=[query])).tolist()


def test_a_radius_that_differs_by_query_needs_no_bit_mask(monkeypatch):
    monkeypatch.delattr(residue.Residue, "as_bits")
    text = f"bidirectional; grid y=40, x=50; {DISC.replace('25', '(x[i] // 10) ** 2')}"
    assert plan_of(text, 2000).pairs == attnspec.mask(text, 2000).sum()


def test_a_pass_names_the_coordinate_that_it_filters_by():
    plan = plan_of("bidirectional; grid y=4, x=5 from 2; same(x) | where(y[i] < 0)", 22)
    assert any("y[i] <= -1" in each.order for each in plan.passes)


def test_a_window_that_shrinks_with_time_is_a_run_for_each_frame():
    text = "bidirectional; grid t=30, x=3840; where(abs(x[i] - x[j]) <= 512 // (abs(t[i] - t[j]) + 1))"
    (only,) = plan_of(text, 30 * 3840 + 200).passes
    assert only.mask.runs == 61
    rows = [0, 5000, 77777, 30 * 3840 + 7]
    np.testing.assert_array_equal(
        only.visible(np.argsort(only.queries)[rows, None], np.argsort(only.keys)),
        attnspec.mask(text, 30 * 3840 + 200, rows=rows),
    )


def test_a_bit_mask_under_a_periodic_band_covers_only_the_band():
    band = "where((i - j) % 256 < 8)"
    plan = plan_of(f"{band} & where(i * j % 7 < 3)", 2**15)
    assert 0 < sum(each.masked_pairs for each in plan.passes) <= plan_of(band, 2**15).pairs


def test_the_plan_of_a_wide_window_on_a_video_is_linear_in_the_length():
    n = 30 * 48 * 80
    reaches = {"@ // 3840": 9, "@ // 80 % 48": 12, "@ % 80": 12}
    sides = (
        f"abs({side.replace('@', 'i')} - {side.replace('@', 'j')}) <= {r}" for side, r in reaches.items()
    )
    plan = plan_of(f"bidirectional; where({' and '.join(sides)})", n)
    assert plan.nbytes <= 64 * n
    assert plan.pairs == np.prod(
        [size * (2 * r + 1) - r * (r + 1) for size, r in [(30, 9), (48, 12), (80, 12)]]
    )


def test_a_fault_is_found_within_a_band():
    text = "input x; bidirectional; where(abs(x[i] - x[j]) < 2 and i % 5 < j % 5 and 1 // (j - 7) < 9)"
    x = np.arange(40) * 7 % 40
    with pytest.raises(attnspec.PatternError, match=r"division by zero.*j=7"):
        plan_of(text, 40, inputs={"x": x})
    x[7] = 100
    assert plan_of(text, 40, inputs={"x": x}).pairs == attnspec.mask(text, 40, inputs={"x": x}).sum()
