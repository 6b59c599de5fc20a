import numpy as np
import pytest

import attnspec
from attnspec.analysis.synthetic import STYLES, synthetic_inputs


def made(text, length, seed=0, **keywords):
    return synthetic_inputs(attnspec.parse(text), 2, length, 6, 2, seed, scores=True, **keywords)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("local(100) with score = qk + t[h, i - j]", (6, 100)),
        ("global with score = qk + (t[i - j] if i - j < 10 else 0)", (10,)),
        ("where(t[b, h, i // 64, j // 64] != 0)", (2, 6, 4, 4)),
        ("global with score = qk + t[h, u[clamp(i - j, 0, 127)]]", (6, 8)),
        ("global with score = t[i, j] + t[i, i]", (20, 250)),
        ("local(4) with score = t[i - j]; local(9) with score = t[i - j]", (9,)),
    ],
)
def test_an_axis_is_as_long_as_its_indices_need(text, shape):
    assert made(f"input t, u; {text}", 250, queries=20)["t"].shape == shape


def test_a_long_sequence_needs_no_large_table():
    assert 1024 <= made("input t; local(1024) with score = qk + t[h, i - j]", 2**20)["t"].shape[1] <= 2048
    with pytest.raises(attnspec.PatternError, match="cannot make up input 't'"):
        made("input t; where(t[i, j] != 0)", 2**20)


@pytest.mark.parametrize(
    "text",
    [
        "local(t[h])",
        "strided(t[h])",
        "where(j % (t[i] + 1) == 0)",
        "where(t[b, t[j]] % 2 == 0)",
        "where(u[t[i] - t[j]] != 0)",
        "where(u[t[i] - t[j] + 1] != 0)",
        "global with score = log(t[h, j]) + qk / u[i - j]",
    ],
)
def test_values_do_something_and_do_not_raise(text):
    text = f"input t, u; {text}"
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 6, 40, 2))
    plain = attnspec.reference("global", q, k[:, :2], v[:, :2])
    outs = [attnspec.reference(text, q, k[:, :2], v[:, :2], inputs=made(text, 40, x)) for x in range(STYLES)]
    assert np.isfinite(outs).all()
    assert sum(out.any() and not np.allclose(out, plain) for out in outs) > STYLES / 2
    short = [x[:, :, :3] for x in (q, k[:, :2], v[:, :2])]
    assert np.isfinite(attnspec.reference(text, *short, inputs=made(text, 3))).all()


def test_only_values_of_a_score_are_floating():
    text = "input t, u, w, x; where(w[h] > j) with score = t[u[i, j]] + w[h] + x[i]"
    assert {name: x.dtype.kind for name, x in made(text, 9).items()} == {
        "t": "f",
        "u": "i",
        "w": "i",
        "x": "f",
    }
    assert set(synthetic_inputs(attnspec.parse(text)[0], 1, 9, 1, 1, 0)) == {"w"}


def test_bare_axes_take_every_size_that_they_may():
    shapes = [
        made("input t; global with score = t[b, h, i]", 9, seed, queries=4)["t"].shape for seed in range(40)
    ]
    assert [set(sizes) for sizes in zip(*shapes, strict=True)] == [{1, 2}, {1, 2, 6}, {4, 9}]
