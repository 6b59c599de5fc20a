"""Conditions that read inputs with more axes: their meaning, their errors and the cost of their plans."""

import warnings

import numpy as np
import pytest

import attnspec
from attnspec.compiler.batch import read_batch
from attnspec.compiler.planner import build_plan
from tests.compiler.coverage import plan_of, times_covered

ROWS, HEADS, N = 2, 4, 70
RNG = np.random.default_rng(0)


def flags(*shape):
    return RNG.random(shape) < 0.5


# Each with its meaning: p and r are the query's and the key's positions, s and t their slots.
MEANINGS = [
    ("local(x[h])", np.array([1, 5, 5, 90]), lambda x, b, h, p, r, s, t: p - r < x[h]),
    ("strided(x[h])", np.array([2, 3]), lambda x, b, h, p, r, s, t: (p - r) % x[h // 2] == 0),
    ("local(x[b, h])", np.array([[3], [9]]), lambda x, b, h, p, r, s, t: p - r < x[b, 0]),
    ("where(i - j == b)", None, lambda x, b, h, p, r, s, t: p - r == b),
    ("where(x[b, i, j])", flags(ROWS, N, N), lambda x, b, h, p, r, s, t: x[b, s, t]),
    ("~where(x[b, i, j])", flags(1, N, N), lambda x, b, h, p, r, s, t: not x[0, s, t]),
    ("where(x[i if layer == 0 else 0, j])", flags(N, N), lambda x, b, h, p, r, s, t: x[p, t]),
    ("where(x[i + 0, j])", flags(N, N), lambda x, b, h, p, r, s, t: x[p, t]),
    (
        "where(x[b, h, i // 8, j // 16]) | local(2)",
        flags(ROWS, 2, 9, 5),
        lambda x, b, h, p, r, s, t: x[b, h // 2, p // 8, r // 16] or p - r < 2,
    ),
    (
        "where(x[b, h, i] == x[b, h, j])",
        RNG.integers(3, size=(ROWS, HEADS, N)),
        lambda x, b, h, p, r, s, t: x[b, h, s] == x[b, h, t],
    ),
    (
        "where(j > 0 and x[i] == x[b, j - 1])",
        RNG.integers(3, size=(ROWS, N)),
        lambda x, b, h, p, r, s, t: r > 0 and x[b, s] == x[b, r - 1],
    ),
    ("local(9) & where(x[i - j])", flags(9), lambda x, b, h, p, r, s, t: p - r < 9 and x[p - r]),
    (
        "where(x[x[i % 3, 0], j % 3])",
        np.array([[2, 0, 1], [0, 1, 0], [1, 0, 0]], np.uint8),
        lambda x, b, h, p, r, s, t: x[x[p % 3, 0], r % 3],
    ),
    (
        "where(i * j < x[h, i])",
        RNG.integers(900, size=(HEADS, N)),
        lambda x, b, h, p, r, s, t: p * r < x[h, s],
    ),
]


@pytest.mark.parametrize("queries", [N, 11])
@pytest.mark.parametrize(("text", "x", "meaning"), MEANINGS, ids=[each[0] for each in MEANINGS])
def test_meaning_with_padding_and_documents(text, x, meaning, queries):
    layer = attnspec.parse(f"input x; {text}")[0]
    real, ids = np.random.default_rng(1).random((ROWS, N)) < 0.85, np.arange(N)[None] // 45
    arrays = {"attention_mask": real, "document_ids": ids, "inputs": {} if x is None else {"x": x}}
    expected = np.zeros((ROWS, HEADS, N, N), bool)
    for b, h, document in np.ndindex(ROWS, HEADS, 2):
        slots = np.flatnonzero(real[b] & (ids[0] == document))
        for p, s in enumerate(slots):
            for r, t in enumerate(slots[: p + 1]):
                expected[b, h, s, t] = meaning(x, b, h, p, r, s, t)
    expected = expected[:, :, N - queries :]

    batch = read_batch(layer, N, queries=queries, heads=HEADS, batch_size=ROWS, **arrays)
    assert (times_covered(build_plan(layer, batch), queries, N) == expected).all()
    q, v = np.zeros((ROWS, HEADS, N, N)), np.broadcast_to(np.eye(N), (ROWS, 2, N, N))
    assert ((attnspec.reference(layer, q[:, :, N - queries :], v, v, **arrays) > 0) == expected).all()


@pytest.mark.parametrize(
    ("text", "x"), [("where(x[b, i, j])", flags(1, N, N)), ("local(x[i])", RNG.integers(1, 9, (1, N)))]
)
def test_an_axis_of_queries_may_have_either_length(text, x):
    layer = attnspec.parse(f"input x; {text}")[0]
    whole, short = (
        times_covered(build_plan(layer, read_batch(layer, N, queries=5, inputs={"x": each})), 5, N)
        for each in (x, x[:, -5:])
    )
    assert whole.any() and (whole == short).all()


@pytest.mark.parametrize(
    ("text", "x", "message"),
    [
        ("where(x[i - j])", flags(9), r"axis 0 of input 'x' has size 9\) in `i - j` at i=9, j=0"),
        ("where(x[j - 1])", flags(N), r"axis 0 of input 'x' has size 70\) in `j - 1` at i=0, j=0"),
        ("local(x[h + 1])", [1, 2, 3, 4], "axis 0 of input 'x' has size 4.* h=3"),
        ("where(x[i // 8, j // 8])", flags(8, 9), "axis 0 of input 'x' has size 8.*`i // 8` at i=64"),
        ("where(x[i - j])", flags(0), "has size 0"),
        ("local(x[h])", [1, 2, 3], "input 'x' has shape .*index `h` reads axis 0 of size 3"),
        ("where(x[i, j])", flags(N, N + 1), "input 'x' has shape .*index `j` reads axis 1"),
        ("where(x[b, i, j])", flags(N, N), r"input 'x' has shape \(70, 70\); expected 3 axes"),
        ("local(x[h])", np.ones(4), r"input 'x' has dtype float64.*`x\[h\]`"),
    ],
)
def test_errors_name_the_input_and_the_index(text, x, message):
    layer, q = attnspec.parse(f"input x; {text}")[0], np.zeros((1, HEADS, N, 1))
    with pytest.raises(ValueError, match=message):
        build_plan(layer, read_batch(layer, N, heads=HEADS, inputs={"x": x}))
    with pytest.raises(ValueError, match=message):
        attnspec.reference(layer, q, q, q, inputs={"x": x})


def test_a_window_for_each_head_plans_as_if_it_were_written():
    plan = plan_of("input x; local(x[h])", 2**18, heads=4, inputs={"x": [64, 512, 64, 512]})
    assert [(each.heads, each.mask, len(each.lo)) for each in plan.passes] == [
        ((0, 2), None, 1),
        ((1, 3), None, 1),
    ]


def test_a_block_mask_plans_by_its_blocks():
    blocks = 2048
    keep = np.eye(blocks, dtype=bool) | (np.random.default_rng(0).random((blocks, blocks)) < 2 / blocks)
    plan = plan_of("bidirectional; input x; where(x[i // 64, j // 64])", 64 * blocks, inputs={"x": keep})
    assert plan.pairs == keep.sum() * 64**2 and all(each.mask is None for each in plan.passes)


def test_a_full_mask_under_a_window_is_read_within_the_window(monkeypatch):
    monkeypatch.setattr("attnspec.compiler.planner.tables.evaluate", None)
    plan = plan_of("input x; local(64) & where(x[i, j])", 4096, inputs={"x": np.ones((4096, 4096), bool)})
    assert plan.pairs == 64 * 4096 - 64 * 63 // 2


@pytest.mark.parametrize("n", [1000, 4500])
def test_a_full_mask_skips_its_empty_tiles(n):
    rng = np.random.default_rng(0)
    tiles = (rng.random((36, 36)) < 0.25).repeat(128, 0).repeat(128, 1)[:n, :n]
    mask = tiles & (rng.random((n, n), np.float32) < 0.5)
    with warnings.catch_warnings(action="error"):  # of a large bit mask, which here is the caller's own
        plan = plan_of("bidirectional; input x; where(x[i, j])", n, inputs={"x": mask})
    assert 0 < sum(each.masked_pairs for each in plan.passes) <= tiles.sum()
    assert plan.pairs == mask.sum()
    assert n > 1000 or (times_covered(plan, n, n)[0, 0] == mask).all()
