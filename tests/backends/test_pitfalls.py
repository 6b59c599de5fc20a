"""Ways in which attention libraries have broken, each on every backend."""

import pytest
import torch
from torch.testing import assert_close

import attnspec
from attnspec.backends import registry
from attnspec.backends.interface import Outputs, Problem
from tests.backends.triton.calls import scoring, workload


def keys_seen(target, text, queries, keys, **keywords):
    q, k = torch.zeros(1, 1, queries, 4, device=target.device), target.randn(1, 1, keys, 4)
    return target.attend(text, q, k, torch.eye(keys, device=target.device)[None, None], **keywords)[0, 0] != 0


def with_gradients(target, text, tensors, grad_out=None, **keywords):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = target.attend(text, *leaves, **keywords)
    return out.detach(), *torch.autograd.grad(
        out, leaves, out.detach().cos() if grad_out is None else grad_out
    )


def test_the_window_is_not_off_by_one(target):
    assert keys_seen(target, "local(4)", 9, 9).sum(1).tolist() == [min(i + 1, 4) for i in range(9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_no_shortcut_drops_the_pattern(target, dtype):
    q, k, v = target.qkv(1, 2, 32, 8, dtype=dtype)
    backend = target.backend if dtype == torch.float32 else "auto"
    narrow, wide = (attnspec.attention(q, k, v, text, backend=backend) for text in ("local(1)", "local(32)"))
    assert_close(narrow, v)
    assert not torch.allclose(narrow, wide, atol=0.1)


def test_fewer_queries_are_the_last(target):
    assert keys_seen(target, "global", 2, 5).sum(1).tolist() == [4, 5]


def test_padding_takes_no_positions(target):
    tensors = target.qkv(1, 2, 10, 8)
    padded = target.attend("chunked(4) with alibi", *tensors, attention_mask=torch.arange(10)[None] >= 3)
    assert_close(padded[:, :, 3:], target.attend("chunked(4) with alibi", *(x[:, :, 3:] for x in tensors)))
    assert not padded[:, :, :3].any()


def test_documents_do_not_leak(target):
    tensors = target.qkv(1, 2, 12, 8)
    keywords = {"attention_mask": torch.ones(1, 12), "document_ids": torch.tensor([[7] * 5 + [3] * 7])}
    packed = with_gradients(target, "global", tensors, **keywords)
    alone = [
        with_gradients(target, "global", [x[:, :, part] for x in tensors])
        for part in (slice(5), slice(5, 12))
    ]
    assert_close(packed, tuple(torch.cat(parts, 2) for parts in zip(*alone, strict=True)))


def test_an_empty_row_gives_zeros(target):
    leaves = target.qkv(1, 2, 9, 8, grad=True)
    out, lse = target.attend("where(j < i - 3)", *leaves, return_lse=True)
    grads = torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse)))
    assert not out[:, :, :4].any() and lse[:, :, :4].isneginf().all() and lse[:, :, 4:].isfinite().all()
    assert all(grad.isfinite().all() for grad in grads) and not grads[0][:, :, :4].any()


@pytest.mark.parametrize("text", ["local(6) | strided(4)", "bidirectional; random(2)"])
def test_nan_in_padding_changes_nothing(target, text):
    real = torch.ones(2, 20, dtype=torch.bool, device=target.device)
    real[0, :3] = real[0, 9] = real[1, 15:] = False
    clean = [target.randn(2, 2, 20, 8) for _ in range(4)]
    dirty = [x.masked_fill(~real[:, None, :, None], torch.nan) for x in clean]
    results = [with_gradients(target, text, x[:3], x[3], attention_mask=real) for x in (clean, dirty)]
    assert_close(*results, atol=0, rtol=0)


def test_nan_in_one_row_of_the_batch_stays_there_and_shows(target):
    q, k, v = target.qkv(2, 1, 20, 8)
    k[0, 0, 7] = torch.nan
    out = target.attend("local(4)", q, k, v, document_ids=torch.tensor([[0] * 20, [0] * 9 + [1] * 11]))
    assert out[0, 0, 7:11].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("length", [1, 1025])
def test_a_ragged_last_tile_in_float16(target, length):
    length = min(length, 65) if target.is_interpreted else length
    target.check("local(100)", length=length, dtype="float16", seed=2)  # an even seed triples q


def test_strides(target):
    q = target.randn(2, 19, 4, 8).transpose(1, 2)
    k, v = target.randn(2, 2, 40, 24)[:, :, 2::2, 3:19:2], target.randn(1, 1, 19, 8).expand(2, 2, -1, -1)
    grad_out = target.randn(8, 19, 4, 2).permute(3, 2, 1, 0)
    copies = [x.contiguous() for x in (q, k, v)]
    expected = with_gradients(target, "local(5)", copies, grad_out.contiguous())
    assert_close(with_gradients(target, "local(5)", (q, k, v), grad_out), expected)


@pytest.mark.parametrize(
    "dim, value_dim", [(1, 1), (8, 8), (31, 31), (80, 80), (96, 96), (256, 256), (192, 128)]
)
def test_head_sizes(target, dim, value_dim):
    target.check("local(12)", length=21, head_dim=dim, value_dim=value_dim)
    target.check("local(12)", length=21, queries=1, heads=2, head_dim=dim, value_dim=value_dim)


def test_grouped_heads(target):
    target.check("local(4 + h)", length=18, heads=6, kv_heads=2)
    with pytest.raises(ValueError, match="2 KV heads must divide the 3 query heads"):
        target.attend("global", target.randn(1, 3, 4, 8), *target.qkv(1, 2, 4, 8)[:2])


def test_backward_keeps_to_the_pattern(target):
    q, k, v = target.qkv(1, 1, 20, 8, grad=True)
    target.attend("local(4)", q, k, v)[:, :, -1].sum().backward()
    for grad in (k.grad, v.grad):
        assert grad[0, 0].any(1).tolist() == [False] * 16 + [True] * 4


def test_softcap_sink_and_log_sum_exp_have_gradients(target):
    target.check("global with softcap=50, sink_logits", length=20, heads=2, seed=2)  # q is scaled by 50


@pytest.mark.parametrize("dim", [16, 24])  # only one has a scale that is a power of two
@pytest.mark.parametrize("loudness", [1e4, 1e6, 1e9, 1e20])
def test_weights_sum_to_one_in_backward_however_large_the_scores(target, loudness, dim):
    q, k, v = target.qkv(1, 2, 32, dim)
    grad_v = with_gradients(target, "global", (q * loudness, k, v), torch.ones_like(v))[3]
    assert grad_v.mean().item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("scale", [0, -0.5])
def test_a_scale_that_is_not_positive(target, scale):
    q, k, v = target.qkv(1, 1, 20, 8)
    expected = attnspec.reference("local(4)", q, k, v, scale=scale)
    assert_close(target.attend("local(4)", q, k, v, scale=scale).cpu(), torch.from_numpy(expected).float())


def test_a_sink_logit_of_minus_infinity_is_no_sink(target):
    tensors, sinks = (
        target.qkv(1, 2, 9, 8),
        torch.full((2,), -torch.inf, device=target.device, requires_grad=True),
    )
    out = target.attend("where(j < i - 3)", *tensors, sink_logits=sinks)
    assert_close(out, target.attend("where(j < i - 3)", *tensors))
    assert not torch.autograd.grad(out.sum(), sinks)[0].any()


def test_gradients_to_be_summed_are_not_rounded(target):
    backend, (q, k, v) = registry.load(target.backend), target.qkv(1, 1, 20, 8, dtype=torch.float16)
    problem = Problem(workload("local(4) | strided(3)", 20), q, k, v, scoring(1))
    out, lse = backend.forward(problem, q.dtype)
    wide, narrow = (backend.backward(problem, Outputs(out, lse, out), x)[:3] for x in (lse.dtype, q.dtype))
    for exact, rounded in zip(wide, narrow, strict=True):
        assert exact.dtype == torch.float32 and not torch.equal(exact, rounded.float())
        assert_close(exact.half(), rounded)


def test_backward_is_the_same_on_every_run(kernel):
    length, runs = (24, 2) if kernel.is_interpreted else (300, 50 if kernel.backend != "blocksparse" else 5)
    tensors = [kernel.randn(1, heads, length, 16) for heads in (4, 1, 1)]
    results = [with_gradients(kernel, "local(90) | sinks(2) | random(2)", tensors) for _ in range(runs)]
    for again in results[1:]:
        assert_close(again, results[0], atol=0, rtol=0)


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 5), (2, 0, 0), (2, 0, 5)])
def test_nothing_to_do(target, batch, queries, keys):
    leaves = [
        target.randn(batch, 2, length, dim, grad=True) for length, dim in ((queries, 8), (keys, 8), (keys, 3))
    ]
    out, lse = target.attend("local(4)", *leaves, attention_mask=torch.ones(batch, keys), return_lse=True)
    assert out.shape == (batch, 2, queries, 3) and lse.shape == (batch, 2, queries)
    for leaf, grad in zip(leaves, torch.autograd.grad(out.sum(), leaves), strict=True):
        assert grad.shape == leaf.shape and not grad.any()


def test_a_plan_is_never_stale(target):
    ids = torch.zeros(1, 8, dtype=torch.int64)
    assert keys_seen(target, "global", 8, 8, document_ids=ids)[7].sum() == 8
    ids.numpy()[0, 5:] = 1  # the same tensor, changed behind torch's back
    assert keys_seen(target, "global", 8, 8, document_ids=ids)[7].sum() == 3


@pytest.mark.parametrize("shape", [(65_536, 1, 2, 4), (1, 65_536, 2, 4)])
def test_a_batch_or_heads_past_the_grid_limit(kernel, shape):
    if kernel.is_interpreted:
        pytest.skip("the grid is checked statically")
    q, k, v = kernel.qkv(*shape)
    expected = torch.softmax(q @ k.mT / 2, -1) @ v
    assert_close(kernel.attend("bidirectional; global", q, k, v), expected)


def test_offsets_past_32_bits(kernel):
    if kernel.is_interpreted:
        pytest.skip("the interpreter would copy the whole storage; offsets are checked statically")
    storage = torch.empty(2**31 + 4096, dtype=torch.float16, device=kernel.device)  # only touched pages cost
    spread = storage.as_strided((3, 1, 20, 16), (2**30 + 1024, 320, 16, 1)).normal_()
    out = with_gradients(kernel, "local(4)", [spread] * 3)
    assert_close([x[-1:] for x in out], list(with_gradients(kernel, "local(4)", [spread[-1:].clone()] * 3)))


def test_autocast_casts_as_sdpa_does(target):
    q, k, v = target.qkv(1, 2, 9, 8)
    with torch.autocast(target.device, torch.float16):
        out = target.attend("local(4)", q, k, v.half())
    assert_close(out, target.attend("local(4)", q.half(), k.half(), v.half()), atol=0, rtol=0)
    with pytest.raises(
        ValueError, match=r"torch.float32, torch.float32 and torch.float16; expected the same"
    ):
        target.attend("local(4)", q, k, v.half())
