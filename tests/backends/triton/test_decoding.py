"""The kernels' steps in a cache equal the reference on all the tokens."""

import copy

import pytest
import torch

import attnspec
from attnspec.backends.triton.tuning import Shape
from tests.backends.triton.calls import fenced_table
from tests.backends.triton.steps import Steps

pytest.importorskip("triton")

from attnspec.backends.triton.decoding import Splits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")


@pytest.mark.parametrize(
    "pattern",
    [
        "local(20) | sinks(3)",
        "chunked(16) | local(5) | sinks(40) | where(30 <= j < 50)",
        "fixed(8, 2)",
        "local(3) | where(i - j in (5, 9, 17, 22, 30, 33))",
        "where((i * j + i) % 1009 % 3 != 0)",
        "where(i % 2 == 0)",
        "where(j > i)",
    ],
)
def test_ranges_and_conditions(pattern):
    Steps(pattern, sink_logits=torch.randn(2)).prompt(79).step(2)


def test_heads_with_tables_of_their_own_and_every_option():
    text = "(local(5) | where(h < 2)) & where(h != 4) with alibi"
    steps = Steps(text, heads=(6, 3), dims=(31, 5), softcap=2.0, scale=-0.4, sink_logits=torch.randn(6))
    steps.prompt(150).step()
    assert len(steps.store.table_heads) > 1


def test_padding_and_documents_within_a_step():
    steps = Steps("input x; local(2) | same(x) with alibi", batch=2, heads=(1, 1))
    steps.prompt(3, attention_mask=[[True] * 3, [False] * 3], document_ids=[[0, 7, 7]] * 2, x=[[1, 1, 0]] * 2)
    mask = torch.tensor([[1, 0, 1, 1, 1], [0, 1, 1, 0, 0]]).bool()
    steps.step(
        5, attention_mask=mask, document_ids=[[7, 3, 7, 0, 7], [5, 0, 0, 2, 2]], x=[[1, 0, 0, 1, 1]] * 2
    )
    steps.step(attention_mask=[[True]] * 2, document_ids=[[7], [0]], x=[[1], [0]])


def test_rows_that_share_slots_and_go_back():
    steps = Steps("local(6) | sinks(2)", batch=2, heads=(1, 1), rollback=3).prompt(20)
    steps.step(2)
    steps.rollback(3)
    steps.reorder([1, 1])
    steps.step()


def test_a_score_reads_each_heads_own_entries():
    score = "qk * g[b, h, i] + t[h, clamp(i - j, 0, 5)] - g[b, h, j] + 0.1 * (i % 3) * (j % 4)"
    tables = {"t": fenced_table(2, 6).repeat(2, 1), "g": fenced_table(2, 4, 20)}
    steps = Steps(f"input t, g; local(9) with score = {score}", 2, (4, 2), softcap=2.0, **tables)
    steps.prompt(19, attention_mask=torch.arange(19) >= torch.tensor([[7], [0]]))
    steps.step(attention_mask=[[True]] * 2)


@pytest.mark.parametrize("pattern", ["global", "where(j % 3 == 0)"])
def test_a_key_that_one_heads_score_hides_reaches_only_the_others(pattern):
    bias = fenced_table(2, 40)
    bias[0, 21] = -torch.inf
    steps = Steps(f"input p; {pattern} with score = qk + p[h, j]", p=bias)
    new = steps.tokens(39)
    new["v"][:, 21] = torch.nan
    steps.call(steps.prefill, new, cache=steps.cache)
    steps.remember(new)
    out, _ = steps.step()
    assert out[0, 0].isfinite().all() and out[0, 1].isnan().all()


def test_a_group_larger_than_a_tile_in_float16():
    Steps("global", heads=(17, 1), dtype=torch.float16).prompt(9).step()


@pytest.mark.parametrize(("pattern", "parts"), [("global", 17), ("where(j % 7 != 0)", 1)])
def test_many_parts_and_many_turns_of_one_buffer(monkeypatch, pattern, parts):
    monkeypatch.setattr("attnspec.backends.triton.tuning.for_decoding", lambda *_: Shape(16, 16))
    monkeypatch.setattr("attnspec.backends.triton.decoding.splits_for", lambda *_: Splits(1, parts, 1))
    Steps(pattern, heads=(1, 1)).prompt(16 * 16 if parts > 1 else 90).step()


@pytest.mark.parametrize(
    "pattern",
    [
        "links(a, block=4, query_block=1) | local(6)",
        "(links(a, block=3, query_block=1) & local(20)) | sinks(2)",
        "links(a) | (links(a, block=5, query_block=1) & where(j >= 7)) | strided(4)",
    ],
)
def test_links_count_once_and_any_value_is_safe(pattern):
    def picks(count):
        return torch.tensor([9, 2, -1, 2, 1, 2**40, 10, 8, -(2**40), 7, 0]).expand(1, count, -1)

    steps = Steps(f"input a; {pattern}", heads=(2, 1), a=picks(41)[0])
    steps.prompt(40).step()


def test_a_table_with_the_new_rows_only_and_links_for_each_head():
    steps = Steps("input a; links(a, block=2, query_block=1)", batch=2, heads=(2, 1))
    table = torch.randint(-1, 12, (2, 2, 21, 3), dtype=torch.int32)
    steps.fixed["a"] = table[:, :, :20]
    steps.prompt(20)
    new = steps.tokens(1)
    steps.fixed["a"] = table[:, :, 20:]
    got = steps.call(steps.layer, new, cache=steps.cache)
    steps.fixed["a"] = table
    steps.check(new, got)


def test_an_empty_table_of_links():
    Steps("input a; links(a) | local(2)", a=torch.zeros(9, 0, dtype=torch.int64)).prompt(8).step()


@pytest.mark.parametrize("pattern", ["random(3) | local(2)", "random(2 * h, block=4, seed=5)"])
def test_random_links(pattern):
    Steps(pattern).prompt(30).step()


def test_top_chooses_among_means_that_steps_have_written():
    steps = Steps("chunked(3) | top(2, block=3)", heads=(1, 1), dims=(70, 4))
    steps.prompt(9, document_ids=[[0] * 2 + [1] * 7])
    steps.step(6, document_ids=[[1] * 6])
    means = steps.store.contents.tables.means[0].values[0, 0, :4]
    torch.testing.assert_close(means, steps.history["k"][0, 2:14, 0].view(4, 3, -1).mean(1))


def test_ahead_within_a_step_and_not_across_two():
    steps = Steps("input x; local(2) | ahead(same(x) & where(x[i] > 0))", heads=(1, 1)).prompt(
        3, x=[[0, 1, 0]]
    )
    steps.step(3, x=[[2, 0, 2]])
    with pytest.raises(ValueError, match="should have seen"):
        steps.call(steps.layer, steps.tokens(1, x=[[1]]), cache=steps.cache)


@pytest.mark.parametrize(
    ("pattern", "fixed", "message"),
    [
        ("local(4) | where(j == 100 // (10 - i))", {}, "division by zero"),
        ("input a; links(a)", {"a": torch.zeros(10, 1, dtype=torch.int32)}, "rows"),
        (
            "input t, bucket; global with score = qk + t[h, bucket[min(i - j, 10)]]",
            {"t": torch.ones(1, 2), "bucket": torch.tensor([0, 1] * 5 + [2])},
            "range",
        ),
    ],
)
def test_a_check_finds_the_step_that_must_raise(pattern, fixed, message):
    steps = Steps(pattern, heads=(1, 1), **fixed).prompt(9)
    steps.step()
    with pytest.raises((ValueError, attnspec.PatternError), match=message):
        steps.call(steps.layer, steps.tokens(1), cache=steps.cache)


def test_a_short_row_beside_a_long_call_reads_its_keys_where_they_lie():
    steps = Steps("local(5) | sinks(1)", batch=2, heads=(1, 1))
    steps.prompt(9, attention_mask=[[True] * 9] * 2)
    new = steps.tokens(66, attention_mask=torch.arange(66) >= torch.tensor([[64], [66]]))
    steps.check(new, steps.call(steps.layer, new, cache=steps.cache))


def test_a_step_gives_the_same_bits_again():
    steps = Steps("local(20) | random(3)", heads=(1, 1)).prompt(60)
    new = steps.tokens(1)
    first, again = (steps.call(steps.layer, new, cache=x) for x in (copy.deepcopy(steps.cache), steps.cache))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
