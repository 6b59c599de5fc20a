"""Scores and indexed inputs under context parallelism."""

import pytest
import torch
import torch.distributed as dist

import attnspec
from tests.backends import test_huge_scores as huge

TEXT = """
input table, gate, pair, bucket, time, keep, width
let far = where(bucket[b, h, i] == bucket[b, h, j] and keep[i // 4, j // 4])
local(width[h]) | far with sink_logits, score = (
    qk + table[h, clamp(i - j, 0, 7)] + gate[b, h, i] - gate[b, h, j]
    + pair[i, j] + abs(time[i] - time[j]) / 9
)
"""
TOKEN_AXES = {"gate": 2, "pair": 0, "bucket": 2, "time": 1}


def compare_with_one_process(group, n, as_shares, prepared):
    stack = attnspec.compile(TEXT)
    sharded = attnspec.context_parallel(stack, n, group)
    own = sharded.positions
    q, k, v, grad = (torch.randn(2, heads, n, 8) for heads in (4, 2, 2, 4))
    floats = {"table": torch.randn(4, 8), "gate": torch.randn(2, 2, n), "pair": torch.randn(n, n)}
    integers = {"bucket": torch.randint(3, (2, 4, n)), "time": torch.randint(20, (2, n))}
    integers |= {"keep": torch.rand(n, n) < 0.7, "width": torch.tensor([1, 3, 3, 9])}
    arrays = {"attention_mask": torch.rand(2, n) < 0.9, "document_ids": torch.arange(n)[None] // 15}
    sinks = torch.randn(4)

    def cut(name, x):
        return x.index_select(TOKEN_AXES[name], own) if as_shares and name in TOKEN_AXES else x

    def results(layer, tokens, cut):
        qkv = [x[:, :, tokens].requires_grad_() for x in (q, k, v)]
        learned = {name: cut(name, x).clone().requires_grad_() for name, x in floats.items()}
        fixed = {name: cut(name, x) for name, x in integers.items()}
        call = {"batch": attnspec.prepare(inputs=fixed, **arrays), "inputs": learned}
        for _ in range(2):
            out = layer(
                *qkv, sink_logits=sinks, **(call if prepared else arrays | {"inputs": learned | fixed})
            )
        return out, *torch.autograd.grad(out, [*qkv, *learned.values()], grad[:, :, tokens])

    ours, whole = results(sharded[0], own, cut), results(stack[0], torch.arange(n), lambda name, x: x)
    torch.testing.assert_close(ours[:4], [x[:, :, own] for x in whole[:4]], atol=1e-5, rtol=1e-5)
    for name, got, expected in zip(floats, ours[4:], whole[4:], strict=True):
        if not (as_shares and name in TOKEN_AXES):
            dist.all_reduce(got, group=group)
        torch.testing.assert_close(got, cut(name, expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("n", "as_shares", "prepared"), [(26, True, True), (26, False, False), (26, True, False), (2, True, True)]
)
def test_results_and_gradients(on_ranks, n, as_shares, prepared):
    on_ranks(3, compare_with_one_process, n, as_shares, prepared)


def cover_whole_rows(group, low):
    stack = attnspec.compile(huge.BIASED.format("global") + ", sink_logits")
    sharded = attnspec.context_parallel(stack, huge.LENGTH, group)
    own, causal = sharded.positions, torch.ones(huge.LENGTH, huge.LENGTH, dtype=torch.bool).tril()
    q, k, v, sinks = (x.requires_grad_() for x in (*huge.exact_qkv(), torch.tensor([low, 0.5])))
    bias, grad = huge.additive_mask(low), torch.randn_like(q)

    out = sharded[0](*(x[:, :, own] for x in (q, k, v)), inputs={"m": bias}, sink_logits=sinks)
    grads = torch.autograd.grad(out, (q, k, v, sinks), grad[:, :, own])
    for each in grads:
        dist.all_reduce(each, group=group)
    whole = huge.plain(causal, q, k, v, bias, sinks)[0].float()
    huge.assert_same((out, grads), (whole[:, :, own], torch.autograd.grad(whole, (q, k, v, sinks), grad)))


@pytest.mark.parametrize("low", [-1e9, huge.LOWEST])
def test_rows_that_an_additive_mask_covers_whole(on_ranks, low):
    on_ranks(3, cover_whole_rows, low)


def fail_together(group):
    sharded = attnspec.context_parallel(
        attnspec.compile("input t; global with score = qk + t[i - j]"), 12, group
    )
    q = torch.randn(1, 1, len(sharded.positions), 8)
    with pytest.raises(attnspec.PatternError, match=r"has size 11.* at i=11, j=0"):
        sharded[0](q, q, q, inputs={"t": torch.zeros(11)})
    with pytest.raises(ValueError, match="ranks disagree about the score's input 't'"):
        sharded[0](q, q, q, inputs={"t": torch.zeros(12 + dist.get_rank(group))})
    assert sharded[0](q, q, q, inputs={"t": torch.zeros(12)}).isfinite().all()


def test_an_index_out_of_range_on_one_rank_raises_on_all(on_ranks):
    on_ranks(3, fail_together)
