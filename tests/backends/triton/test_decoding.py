"""Decoding from pages equals the reference on the same keys laid out in one tensor."""

import numpy as np
import pytest
import torch

from attnspec.backends.interface import Pages
from attnspec.backends.reference import backend as reference_tensors
from attnspec.backends.triton import backend as triton
from attnspec.backends.triton.tuning import Shape
from tests.backends.triton.calls import call, fenced_table

pytest.importorskip("triton")

PAGE = 8


def pages_of(k, v, written):
    """The pages that exist once `written` keys have come. The rest of the last one is NaN."""

    def split(x):
        room = torch.nn.functional.pad(x[:, :, :written], (0, 0, 0, -written % PAGE), value=torch.nan)
        return tuple(page.contiguous() for page in room.split(PAGE, dim=2))

    return Pages(PAGE, split(k), split(v))


def check(case, steps, tolerance=2e-5):
    queries, keys = case.q.shape[2], case.k.shape[2]
    wanted = reference_tensors.forward(case.work, case.q, case.k, case.v, case.scoring, case.q.dtype)
    for first, stop in steps:
        pages = pages_of(case.k, case.v, keys - queries + stop)
        scoring = case.scoring._replace(first_query=keys - queries + first)
        got = triton.decode(case.work, case.q[:, :, first:stop], pages, scoring, first)
        assert all(each.is_contiguous() for each in got)
        expected = tuple(each[:, :, first:stop] for each in wanted)
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "pattern",
    [
        "global",
        "local(20) | sinks(3)",
        "fixed(8, 2)",
        "local(3) | where(i - j in (5, 9, 17, 22, 30, 33))",
        "where((i * j + i) % 1009 % 2 == 0)",
        "where(i % 2 == 0)",
        "where(abs(i // 7 - j // 7) <= 3 and abs(i % 7 - j % 7) <= 2) | sinks(2)",
        "where(abs(i * 7 % 31 - j * 7 % 31) < 9) & strided(2)",
        "where(j > i)",
    ],
)
def test_steps_read_only_the_keys_that_have_come(pattern):
    check(call(pattern, 60, queries=20, options={"sinks": True}), [(0, 1), (17, 19)])


def test_grouped_heads_with_their_own_patterns_and_every_option():
    options = {"softcap": 2.0, "alibi": True, "sinks": True, "scale": -0.4}
    case = call(
        "(local(5) | random(2)) & where(h != 4)", 21, heads=(6, 2), dims=(31, 5), queries=3, options=options
    )
    check(case, [(1, 2)])


def test_rows_with_their_own_padding():
    mask = np.array([[0] * 7 + [1] * 13, [1] * 19 + [0]])
    mask[0, -1] = 0
    check(
        call("chunked(9)", 20, batch_size=2, queries=3, attention_mask=mask, options={"alibi": True}),
        [(1, 3)],
    )


def test_a_score_reads_each_heads_own_entries():
    mask = np.array([[0] * 7 + [1] * 13, [1] * 20])
    score = "qk * g[b, h, i] + t[h, clamp(i - j, 0, 5)] - g[b, h, j] + 0.1 * (i % 3) * (j % 4)"
    tables = {"t": fenced_table(2, 6), "g": fenced_table(2, 4, 20)}
    arguments = {"heads": (4, 2), "batch_size": 2, "queries": 3, "attention_mask": mask, "tables": tables}
    check(
        call(f"input t, g; local(9) with score = {score}", 20, options={"softcap": 2.0}, **arguments),
        [(1, 3)],
    )


def test_a_key_that_one_heads_score_hides_reaches_only_the_others():
    bias = fenced_table(2, 1, 40)
    bias[0, 0, 21] = -torch.inf
    case = call("input p; global with score = qk + p[h, i, j]", 40, (2, 1), queries=1, tables={"p": bias})
    case.v[:, :, 21] = torch.nan
    got = triton.decode(case.work, case.q, pages_of(case.k, case.v, 40), case.scoring, 0)
    wanted = reference_tensors.forward(case.work, case.q, case.k, case.v, case.scoring, case.q.dtype)
    assert got[0][0, 0].isfinite().all()
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=2e-5, equal_nan=True)


def test_a_group_larger_than_a_tile_in_float16():
    check(call("global", 10, heads=(17, 1), batch_size=2, queries=1, dtype=torch.float16), [(0, 1)], 5e-3)


def test_more_parts_than_are_joined_at_once(monkeypatch):
    monkeypatch.setattr("attnspec.backends.triton.tuning.for_decoding", lambda *_: Shape(16, 16))
    monkeypatch.setattr("attnspec.backends.triton.decoding._PROGRAMS_PER_PROCESSOR", 99)
    check(call("global", 17 * 16, queries=1), [(0, 1)])
