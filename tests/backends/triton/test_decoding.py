"""Decoding from pages equals the reference on the same keys laid out in one tensor."""

import numpy as np
import pytest
import torch

from attnspec.backends.interface import Pages
from attnspec.backends.reference import backend as reference_tensors
from attnspec.backends.triton import backend as triton
from attnspec.backends.triton.tuning import Shape
from tests.backends.triton.calls import call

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
        got = triton.decode(case.work, case.q[:, :, first:stop], pages, case.scoring, first)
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


def test_a_group_larger_than_a_tile_in_float16():
    check(call("global", 10, heads=(17, 1), batch_size=2, queries=1, dtype=torch.float16), [(0, 1)], 5e-3)


def test_more_parts_than_are_joined_at_once(monkeypatch):
    monkeypatch.setattr("attnspec.backends.triton.tuning.for_decoding", lambda *_: Shape(16, 16))
    monkeypatch.setattr("attnspec.backends.triton.decoding._PROGRAMS_PER_PROCESSOR", 99)
    check(call("global", 17 * 16, queries=1), [(0, 1)])
