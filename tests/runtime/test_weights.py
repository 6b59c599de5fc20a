"""`return_weights` and `return_mass`, against a dense softmax in plain torch."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnspec
from tests.backends.targets import TARGETS

every_target = pytest.mark.parametrize("target", TARGETS, ids=str)
PATTERNS = [
    "global",
    "sinks(2) | local(9) | strided(5)",
    "global if h == 0 else local(3)",
    "where(i * j % 7 < 3)",
    "local(2) | random(3, block=4)",
    "local(2) | random(3)",
    "bidirectional; grid y=7, x=10; along(y, nearest(3)) & along(x, nearest(5))",
]


def dense(text, q, k, bias=0, sinks=None, **arrays):
    """Returns the weights in float64. `arrays` are masks and ids, with a row for each of the batch."""
    batch, heads, queries, dim = q.shape
    rows = [{name: x[row] for name, x in arrays.items()} for row in range(batch)]
    seen = [[attnspec.mask(text, k.shape[2], h, queries=queries, **x) for h in range(heads)] for x in rows]
    keys = k.double().repeat_interleave(heads // k.shape[1], 1)
    scores = q.double() @ keys.mT * dim**-0.5 + bias
    scores = scores.where(torch.tensor(np.array(seen), device=q.device), -torch.inf)
    sinks = scores.new_full((heads,), -1e4) if sinks is None else sinks.double()
    return torch.cat([scores, sinks[:, None, None].expand(batch, -1, queries, 1)], 3).softmax(3)[..., :-1]


def padded_and_packed(length):
    real = torch.rand(2, length) < 0.9
    return {"attention_mask": real, "document_ids": (torch.rand(2, length) < 0.03).cumsum(1)}


def assert_near(got, expected, tolerance=1e-5):
    assert_close(got.double(), expected.double(), atol=tolerance, rtol=tolerance)


@every_target
@pytest.mark.parametrize("text", PATTERNS)
def test_weights_and_mass_with_padding_and_documents(target, text):
    q, k, v = target.randn(2, 4, 70, 16), target.randn(2, 2, 70, 16), target.randn(2, 2, 70, 8)
    arrays = {} if "grid" in text else padded_and_packed(70)
    expected = dense(text, q, k, **arrays)
    if arrays:
        for x in q, k, v:
            x.transpose(1, 2)[~arrays["attention_mask"]] = torch.nan
    _, weights = target.attend(text, q, k, v, return_weights=True, **arrays)
    _, mass = target.attend(text, q, k, v, return_mass=True, **arrays)
    assert_near(weights, expected)
    assert torch.equal(weights == 0, expected == 0)
    assert_near(mass, expected.sum(2))


@pytest.mark.parametrize("text", PATTERNS[:-1])
@pytest.mark.parametrize("queries", [1, 5, 1500])
def test_long_rows_on_several_threads_give_the_same_bits(text, queries):
    q, k = torch.randn(1, 2, queries, 16), torch.randn(1, 1, 1500, 16)
    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        masses = [attnspec.attention(q, k, k, text, return_mass=True)[1] for _ in range(3)]
        _, weights = attnspec.attention(q, k, k, text, return_weights=True)
    finally:
        torch.set_num_threads(threads)
    assert_near(weights, dense(text, q, k))
    assert_near(masses[0], weights.sum(2))
    assert all(torch.equal(mass, masses[0]) for mass in masses)


@every_target
@pytest.mark.parametrize("keyword", ["return_weights", "return_mass"])
def test_gradients_reach_q_k_the_sinks_and_a_table(target, keyword):
    pattern = "local(9) | strided(4)"
    text = f"input table; {pattern} with sink_logits, score = qk + table[h, (i - j) % 3]"
    leaves = [target.randn(*shape, grad=True) for shape in [(2, 4, 24, 16), (2, 2, 24, 16), (4,), (4, 3)]]
    q, k, sinks, table = leaves
    _, got = target.attend(text, q, k, k, sink_logits=sinks, inputs={"table": table}, **{keyword: True})
    slots = torch.arange(24)
    expected = dense(pattern, q, k, table[:, (slots[:, None] - slots) % 3], sinks)
    expected = expected.sum(2) if keyword == "return_mass" else expected
    upstream = torch.randn_like(got)
    assert_near(got, expected)
    for mine, theirs in zip(
        *(torch.autograd.grad(x, leaves, upstream) for x in (got, expected)), strict=True
    ):
        assert_near(mine, theirs, 1e-4)


@every_target
def test_an_infinity_reaches_only_the_pairs_that_are_seen(target):
    q, k, v = target.qkv(1, 2, 40, 16)
    expected = dense("local(4)", q, k)
    k[:, :, 10] = torch.nan
    _, weights = target.attend("local(4)", q, k, v, return_weights=True)
    _, mass = target.attend("local(4)", q, k, v, return_mass=True)
    expected[:, :, 10:14] = expected[:, :, 10:14].where(expected[:, :, 10:14] == 0, torch.nan)
    assert_close(weights.double(), expected, equal_nan=True, atol=1e-5, rtol=0)
    assert_close(mass.double(), expected.sum(2), equal_nan=True, atol=1e-5, rtol=0)


@every_target
@pytest.mark.parametrize("text", [*PATTERNS[:-1], "chunked(4) | top(2, block=4)"])
def test_cached_calls_count_every_slot_so_far(target, text):
    counts = [20, 1, 3, 0] if target.is_interpreted else [20, 1, 3, 0, 70, 1, 40]
    q, k = target.randn(2, 4, sum(counts), 16), target.randn(2, 2, sum(counts), 16)
    arrays = padded_and_packed(sum(counts))
    _, whole = attnspec.reference(text, q, k, k, return_weights=True, **arrays)
    stack = attnspec.compile(text, target.backend)
    for keyword in "return_weights", "return_mass":
        cache = stack.new_cache()
        for count in counts:
            new = slice(cache.length, cache.length + count)
            keywords = {name: x[:, new] for name, x in arrays.items()} | {keyword: True}
            _, got = stack[0](q[:, :, new], k[:, :, new], k[:, :, new], cache=cache, **keywords)
            expected = torch.from_numpy(whole[:, :, new, : new.stop])
            assert_near(got.cpu(), expected.sum(2) if keyword == "return_mass" else expected)


def test_a_dropped_key_has_no_mass():
    stack, x = attnspec.compile("global"), torch.randn(1, 2, 50, 8)
    cache, unwanted = stack.new_cache(), torch.rand(1, 2, 50) < 0.5
    stack[0](x, x, x, cache=cache)
    cache.drop(0, unwanted)
    _, mass = stack[0](*[x[:, :, :1]] * 3, cache=cache, return_mass=True)
    assert torch.equal(mass[..., :50] == 0, unwanted)


def test_the_order_the_dtypes_and_dropout():
    q = torch.randn(1, 2, 30, 8).bfloat16()
    every = {"return_lse": True, "return_weights": True, "return_mass": True}
    out, lse, weights, mass = attnspec.attention(q, q, q, "local(5)", dropout_p=0.5, **every)
    assert [x.dtype for x in (out, lse, weights, mass)] == [q.dtype, torch.float32, q.dtype, torch.float32]
    expected = dense("local(5)", q, q)
    assert_near(weights, expected, 2**-8)
    assert_near(mass, expected.sum(2))
    assert_near(torch.from_numpy(attnspec.reference("local(5)", q, q, q, **every)[3]), expected.sum(2))


def test_cross_attention_and_varlen():
    q, k = torch.randn(9, 2, 8), torch.randn(5, 2, 8)
    keywords = {"return_weights": True, "return_mass": True}
    _, weights, mass = attnspec.varlen(q, k, k, "cross; global", [0, 7, 9], [0, 2, 5], **keywords)
    seen = torch.block_diag(torch.ones(7, 2), torch.ones(2, 3))[:, None] > 0
    expected = (torch.einsum("ihd,jhd->ihj", q, k) * 8**-0.5).where(seen, -torch.inf).softmax(2)
    assert_near(weights, expected)
    assert_near(mass, expected.sum(0).T)


def loss(q, k):
    out, mass = attnspec.attention(q, k, k, "chunked(4) | top(1, block=4)", return_mass=True)
    return out.sum() + mass.square().sum()


@pytest.mark.parametrize("way", ["compiled", "checkpointed"])
def test_under_torchs_own_machinery(way):
    leaves = [torch.randn(1, 2, 20, 8, requires_grad=True) for _ in range(2)]
    if way == "compiled":
        got = torch.compile(loss, backend="aot_eager", fullgraph=True)(*leaves)
    else:
        got = checkpoint(loss, *leaves, use_reentrant=False)
    assert_close(torch.autograd.grad(got, leaves), torch.autograd.grad(loss(*leaves), leaves))


def test_torch_func_is_refused():
    with pytest.raises(NotImplementedError, match=r"return_mass takes no torch\.func"):
        torch.func.grad(loss)(*torch.randn(2, 1, 2, 20, 8))
