"""Every analysis and export on inputs with more axes, against masks written in numpy."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import attnspec
from attnspec.analysis.density import raster
from attnspec.analysis.lint import lint
from attnspec.analysis.sequence import TokenSequence
from attnspec.drawing.summary import summarize
from attnspec.sharding import predict
from tests.runtime.cache import decoder

N, HEADS = 40, 4
rng = np.random.default_rng(0)
INPUTS = {
    "width": np.array([3, 1, 17, 6]),
    "s": np.array([3, 7]),  # for each KV head
    "keep": rng.random((HEADS, 5, 5)) < 0.4,
    "m": rng.random((N, N)) < 0.1,
    "bucket": rng.integers(0, 9, (HEADS, N)),
    "x": rng.integers(0, 5, N),
    "table": torch.randn(HEADS, 128, requires_grad=True),
}
DECLARED = f"input {', '.join(INPUTS)}; "
# `p` and `q` are the slots of the positions `i` and `j`.
MASKS = {
    "local(width[h])": lambda h, i, j, p, q: i - j < INPUTS["width"][h],
    "strided(s[h])": lambda h, i, j, p, q: (i - j) % INPUTS["s"][h // 2] == 0,
    "where(keep[b, h, i // 8, j // 8] != 0)": lambda h, i, j, p, q: INPUTS["keep"][h, i // 8, j // 8],
    "where(m[b, i, j])": lambda h, i, j, p, q: INPUTS["m"][p, q],
    "where(bucket[b, h, i] == bucket[b, h, j])": lambda h, i, j, p, q: np.equal(
        INPUTS["bucket"][h, p], INPUTS["bucket"][h, q]
    ),
    "where(x[i] == x[b, max(j - 1, 0)])": lambda h, i, j, p, q: np.equal(
        INPUTS["x"][p], INPUTS["x"][np.maximum(j - 1, 0)]
    ),
    "local(4 + b)": lambda h, i, j, p, q: i - j < 4,
    "local(5) with score = qk + table[h, clamp(i - j, 0, 127)]": lambda h, i, j, p, q: i - j < 5,
}


def expected_masks(text, ids):
    slot = np.arange(N)
    position = slot - np.searchsorted(ids, ids)
    seen = MASKS[text](np.arange(HEADS)[:, None, None], position[:, None], position, slot[:, None], slot)
    return np.broadcast_to(seen & (ids[:, None] == ids) & (slot <= slot[:, None]), (HEADS, N, N))


@pytest.mark.parametrize("cut", [0, 13])
@pytest.mark.parametrize("text", MASKS)
def test_figures_are_those_of_the_mask(text, cut):
    ids = (np.arange(N) >= cut).astype(int)
    layout, seen = (
        attnspec.parse(f"{DECLARED}{text} x2".replace(text, f"({text})")),
        expected_masks(text, ids),
    )
    layer, call = layout[0], {"inputs": INPUTS, "document_ids": ids, "heads": HEADS}
    for head in range(HEADS):
        assert (attnspec.mask(layer, N, head, **call) == seen[head]).all()
        assert (attnspec.mask(layer, N, head, rows=[30, 2], **call) == seen[head, [30, 2]]).all()
        assert attnspec.pairs(layer, N, head, **call) == seen[head].sum()
    assert (attnspec.block_mask(layer, N, 8, **call).to_dense() == seen).all()
    assert attnspec.cost(layout, N, **call).pairs == Fraction(2 * int(seen.sum()), HEADS)
    drawn = raster(layer, TokenSequence(N, **call), N, 2, range(20, 40), range(5, 35))
    assert (drawn.density == seen[2, 20:, 5:35]).all()

    step = seen.any(axis=0)
    hops = np.select([np.arange(N) == N - 1, step[-1], step[-1] @ step], [0, 1, 2], -1)
    assert (attnspec.reach(layout, N, N - 1, **call) == hops).all()

    found, near = attnspec.compare(layer, "local(4)", N, **call), expected_masks("local(4 + b)", ids)
    for pair, only in (found.only_a, seen & ~near), (found.only_b, near & ~seen):
        assert pair == next(map(tuple, np.argwhere(only.transpose(1, 2, 0))), None)

    predicted = predict(layer, N, 3, kv_heads=2, **call)
    holds = predicted.assignment.owners() == np.arange(3)[:, None]
    fetched = (holds @ seen.reshape(2, 2, N, N).any(axis=1) & ~holds).mean(axis=0)
    assert predicted.pairs.tolist() == (holds @ seen.sum(axis=2).mean(axis=0)).tolist()
    assert predicted.received_keys.tolist() == fetched.sum(axis=1).tolist()


def test_layers_that_read_other_inputs_are_counted_apart():
    layout = attnspec.parse(DECLARED + "; ".join(MASKS))
    counts = [expected_masks(text, np.zeros(N)).sum() / HEADS for text in MASKS]
    assert [x.pairs for x in attnspec.cost(layout, N, inputs=INPUTS, heads=HEADS).layers] == counts


@pytest.mark.parametrize("batch_axis", [False, True])
def test_a_head_axis_gives_the_number_of_heads(batch_axis):
    text = "where(bucket[b, h, i] == bucket[b, h, j])"
    layer, seen = DECLARED + text, expected_masks(text, np.zeros(N))
    bucket = INPUTS["bucket"][None] if batch_axis else INPUTS["bucket"]
    assert (attnspec.mask(layer, N, 1, inputs={"BUCKET": bucket}) == seen[1]).all()
    assert (attnspec.mask(layer, N, 3, inputs={"bucket": bucket}, heads=8) == seen[1]).all()
    assert (attnspec.block_mask(layer, N, inputs={"bucket": bucket}).to_dense() == seen).all()
    assert attnspec.block_mask(layer, N, inputs={"bucket": bucket[..., :1, :]}).heads == 1
    with pytest.raises(ValueError, match="head is 4; expected a number from 0 to 3"):
        attnspec.mask(layer, N, 4, inputs={"bucket": bucket})
    with pytest.raises(ValueError, match="number of heads is unknown"):
        attnspec.cost("input s; strided(s[h // 2])", N, inputs={"s": [3, 7]})


def test_only_the_patterns_inputs_are_needed():
    text = "input width, table; local(width[h]) with score = qk + table[h, i - j]"
    assert attnspec.cost(text, 8, inputs={"width": [1, 2]}).pairs == (8 + 15) / 2
    with pytest.raises(ValueError, match=r"missing inputs \['width'\]"):
        attnspec.cost(text, 8, inputs={"table": np.zeros((2, 8))}, heads=2)


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("random(r[h])", "random(h + 1)"),
        ("local(3) | random(r[0], block=r[1], seed=r[2])", "local(3) | random(1, block=2, seed=3)"),
        ("local(r[h]) | random(2 + b)", "local(h + 1) | random(2)"),
    ],
)
def test_random_takes_its_arguments_from_inputs(text, spelled):
    ours, plain = (attnspec.parse(f"input r; {each} x2") for each in (text, spelled))
    call = {"inputs": {"r": [1, 2, 3, 4]}, "heads": 4}
    assert attnspec.cost(ours, N, **call).layers == attnspec.cost(plain, N, **call).layers
    assert attnspec.compare(ours[0], plain[0], N, **call).relation == "equal"
    assert attnspec.compare(ours[0], ours[1], N, **call) == attnspec.compare(*plain, N, **call)


def test_one_name_with_two_meanings_is_not_compared():
    with pytest.raises(ValueError, match="reads input 'x' as a 2-D array, and the other as a 1-D array"):
        attnspec.compare("input x; same(x)", "input x; local(x[h])", 4, inputs={"x": [1, 1, 2, 2]})


@pytest.mark.parametrize(
    ("text", "kept"), [("local(width[h])", 900), ("local(min(width[h], 512))", 512), ("local(4 + b)", 900)]
)
def test_the_cache_figure_is_what_the_cache_keeps(text, kept):
    text, inputs = f"input width; {text}", {"width": np.array([3, 9])}
    assert attnspec.cost(text, 900, inputs=inputs).cache_tokens == kept
    stack, q = attnspec.compile(text), torch.zeros(1, 2, 900, 4)
    stack[0](q, q, q, inputs=inputs, cache=(cache := stack.new_cache()))
    # Between two steps it needs one key less than the last query did.
    assert kept - 1 <= max(map(len, decoder.kept(cache))) <= kept


def test_a_report_cuts_every_token_axis_for_its_curves():
    text = "where(m[b, i, j])"
    summary = summarize("", attnspec.parse(DECLARED + text), N, INPUTS)
    seen = expected_masks(text, np.zeros(N))[0]
    assert [(x.n, x.pairs) for x in summary.costs] == [
        (n, seen[:n, :n].sum()) for n in (1, 2, 4, 8, 16, 32, N)
    ]
    summary = summarize("", attnspec.parse(DECLARED + "where(x[i] == x[b, 20])"), N, INPUTS)
    assert [x.n for x in summary.costs] == [32, N]


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("local(2) | local(width[h])", []),
        ("local(4k) | local(width[0])", []),
        ("where(keep[b, h, i // 64, j // 64] != 0) | local(1)", []),
        ("global | local(width[h])", ["no effect"]),
        ("local(4k) with score = qk + table[b, h, i, j]", []),
        ("where(x[i - j - 1])", ["unchecked"]),
    ],
)
def test_lint(text, kinds):
    assert [finding.kind for finding in lint(attnspec.parse(DECLARED + text)[0])] == kinds


def test_a_notebook_makes_up_one_input_for_all_layers():
    layers = (
        "where(keep[h, i // 4, j // 4]); where(keep[h, i // 2, 0]) with score = qk * (i < j) + m[b, h, i, j]"
    )
    html = attnspec.parse(DECLARED + layers)._repr_html_()
    assert "made up: keep." in html and "i &lt; j" in html and "i < j" not in html
