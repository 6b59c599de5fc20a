"""`cross` files, queries with a mask and ids of their own, `varlen` and `merge`, against dense torch."""

import math
from itertools import pairwise

import pytest
import torch

import attnspec

HEADS, KV_HEADS = 4, 2


def dense(q, k, v, seen, bias=0.0):
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = (q @ k.mT / q.shape[-1] ** 0.5 + bias).where(seen.to(q.device), -math.inf)
    unseen = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(unseen, 0)
    return scores.softmax(-1).masked_fill(unseen, 0) @ v, scores.logsumexp(-1).masked_fill(
        unseen[..., 0], -math.inf
    )


def assert_same(ours, expected, leaves):
    """Two pairs of an output and a log-sum-exp, and their gradients."""
    weights = torch.randn_like(expected[0]), torch.randn_like(expected[1])
    results = []
    for out, lse in ours, expected:
        loss = (out * weights[0]).sum() + (lse.where(lse > -math.inf, 0) * weights[1]).sum()
        results.append((out, lse, *torch.autograd.grad(loss, leaves, retain_graph=True)))
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-5)


def qkv(target, queries, keys, rows=2):
    return [target.randn(rows, *size, 8, grad=True) for size in ((HEADS, queries), *[(KV_HEADS, keys)] * 2)]


def places(real, ids):
    """Each slot's position among the real tokens of its id, and their number."""
    alike = real[:, None] & (ids[:, :, None] == ids[:, None])
    return alike.tril(-1).sum(2), alike.sum(2)


# Each with its meaning, from i, j, n and the two slots.
CROSS = {
    "global": lambda i, j, n, x: j >= 0,
    "where((j + 1) * 4 <= i + 1)": lambda i, j, n, x: (j + 1) * 4 <= i + 1,
    "where(abs(j - i * n // 30) <= 2) | where(j == n - 1)": lambda i, j, n, x: (
        ((j - i * n // 30).abs() <= 2) | (j == n - 1)
    ),
    "where(latest[i] == image[j])": lambda i, j, n, x: x["latest"][:, :, None] == x["image"][:, None],
    "strided(3) & where(mask[b, i, j])": lambda i, j, n, x: ((i - j) % 3 == 0) & x["mask"],
}


@pytest.mark.parametrize(("queries", "keys", "packed"), [(50, 19, True), (9, 40, True), (33, 33, False)])
@pytest.mark.parametrize("text", CROSS)
def test_cross(target, text, queries, keys, packed):
    q, k, v = qkv(target, queries, keys)
    inputs = {"latest": torch.randint(3, (2, queries)), "image": torch.randint(3, (2, keys))}
    inputs |= {
        "mask": torch.rand(2, queries, keys) < 0.7,
        "bias": target.randn(HEADS, queries, keys, grad=True),
    }
    query_real, key_real = torch.rand(2, queries) < 0.9, torch.rand(2, keys) < 0.9
    # The ids are in another order on each side, and each side has one that the other lacks.
    query_ids = torch.tensor([7, -2, 5])[torch.arange(queries) * 3 // queries].expand(2, -1) * packed
    key_ids = torch.tensor([-2, 9, 7])[torch.arange(keys) * 3 // keys].expand(2, -1) * packed
    arrays = {"query_mask": query_real, "attention_mask": key_real}
    arrays |= {"query_document_ids": query_ids[:1], "document_ids": key_ids} if packed else {}
    (i, _), (j, n) = places(query_real, query_ids), places(key_real, key_ids)
    seen = CROSS[text](i[:, :, None], j[:, None], n[:, None], inputs)
    seen = seen & query_real[:, :, None] & key_real[:, None] & (query_ids[:, :, None] == key_ids[:, None])

    file = f"cross; input latest, image, mask, bias; {text} with score = qk + bias[h, i, j]"
    ours = target.attend(file, q, k, v, inputs=inputs, return_lse=True, **arrays)
    assert_same(ours, dense(q, k, v, seen[:, None], inputs["bias"]), [q, k, v, inputs["bias"]])


def test_plain_cross_attention_is_sdpa(target):
    q, k, v = qkv(target, 70, 11)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    torch.testing.assert_close(target.attend("cross; global", q, k, v), expected)
    torch.testing.assert_close(
        attnspec.attention(q.double(), k.double(), v.double(), "cross; global").float(), expected
    )
    short = attnspec.attention(q.double(), k.double(), v.double(), "cross; where(i < 20)")
    assert short[:, :, :20].all() and not short[:, :, 20:].any()


LENGTHS = [(40, 55), (0, 7), (1, 30), (6, 0), (12, 5), (0, 0), (1, 1), (17, 17)]
FLASH = {
    "global": lambda i, j: j <= i,
    "window(4, 0) with alibi": lambda i, j: (j <= i) & (i - j <= 4),
    "bidirectional; global": lambda i, j: j >= 0 * i,
    "bidirectional; window(3, 2) with alibi": lambda i, j: (i - j <= 3) & (j - i <= 2),
    "cross; local(5)": lambda i, j: (i - j).abs() <= 2,
}


@pytest.mark.parametrize("text", FLASH)
def test_varlen_aligns_as_flash_attention_does(target, text):
    starts = torch.tensor([(0, 0), *LENGTHS], dtype=torch.int32).cumsum(0).T
    q, k, v = (x[0].transpose(0, 1) for x in qkv(target, *starts[:, -1].tolist(), rows=1))
    slopes = 2.0 ** (-2 * torch.arange(1, HEADS + 1, device=target.device))[:, None, None] * ("alibi" in text)
    parts = []
    for (first, key), (last, end) in pairwise(starts.T.tolist()):
        i, j = torch.arange(last - first)[:, None], torch.arange(end - key)
        i = i if "cross" in text else i + len(j) - len(i)
        own = q[first:last], k[key:end], v[key:end]
        bias = -slopes * (i - j).abs().to(target.device)
        parts.append(dense(*(x.transpose(0, 1) for x in own), FLASH[text](i, j), bias))
    expected = [torch.cat(each, 1).transpose(0, 1) for each in zip(*parts, strict=True)]
    ours = attnspec.varlen(q, k, v, text, *starts.to(target.device), backend=target.backend, return_lse=True)
    assert ours[0].is_contiguous()
    assert_same(ours, expected, [q, k, v])


@pytest.mark.parametrize("packed", [False, True])
def test_a_chunk_of_a_prefill_gives_its_rows_of_the_whole(target, packed):
    """Inputs cover the keys, or the queries alone, and dropout drops the same pairs."""
    score = "qk + g[b, h, i] - g[b, h, j] + j * w[i] / 99"
    text = f"input x, g, w; local(w[i]) | same(x) | random(1) with score = {score}"
    q, k, v = qkv(target, 30, 30, rows=1)
    inputs = {
        "x": torch.randint(3, (1, 30)),
        "g": target.randn(1, HEADS, 30),
        "w": torch.randint(1, 9, (1, 30)),
    }
    arrays = {
        "attention_mask": torch.arange(30)[None] < 27,
        "document_ids": (torch.arange(30)[None] >= 12) * packed,
    }
    rows = torch.tensor([22, 23, 24, 0, 25, 26, 10, 11] if packed else [21, 22, 0, 23, 24, 25, 26])
    own = {"query_mask": (rows > 0)[None]} | (
        {"query_document_ids": arrays["document_ids"][:, rows]} if packed else {}
    )

    def attend(q, inputs, **more):
        torch.manual_seed(0)
        return target.attend(text, q, k, v, inputs=inputs, dropout_p=0.3, **more)

    expected = attend(q, inputs, **arrays)[:, :, rows] * (rows > 0).to(target.device)[:, None]
    torch.testing.assert_close(attend(q[:, :, rows], inputs, **arrays, **own), expected)
    short = inputs | {"w": inputs["w"][:, rows]}
    torch.testing.assert_close(
        attend(q[:, :, rows], short, batch=attnspec.prepare(**arrays, **own)), expected
    )


@pytest.mark.parametrize(
    "text", ["same(x)", "where(t[h, i] == t[h, j])", "global with score = qk * g[i] * g[j]"]
)
def test_a_padded_key_more_changes_nothing_where_the_lengths_were_equal(target, text):
    (q, k, v), x = qkv(target, 4, 5, rows=1), torch.tensor([[0, 0, 1, 1, 1]])

    def attend(keys):
        inputs = {"x": x[:, :keys], "t": x[:, :keys], "g": 1.0 + x[:, :keys].to(target.device)}
        arrays = {"query_mask": [[1, 1, 0, 0]], "attention_mask": torch.arange(keys)[None] < 4}
        return target.attend(
            f"input x, t, g; {text}", q, k[:, :, :keys], v[:, :, :keys], inputs=inputs, **arrays
        )

    torch.testing.assert_close(attend(4), attend(5))


@pytest.mark.parametrize(("queries", "keys"), [(5, 0), (0, 5), (0, 0)])
def test_a_side_may_be_empty(target, queries, keys):
    (q, k, v), sinks = qkv(target, queries, keys), target.randn(HEADS, grad=True)
    out, lse = target.attend("cross; global", q, k, v, sink_logits=sinks, return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == sinks[:, None]).all()
    *grads, of_sinks = torch.autograd.grad(out.sum() + lse.sum(), [q, k, v, sinks])
    assert not any(grad.any() for grad in grads) and (of_sinks == 2 * queries).all()


def test_merge_joins_disjoint_keys(target):
    q, k, v = qkv(target, 20, 20)
    terms = "local(4)", "where(i - j >= 4 and j < 9)", "where(i - j >= 4 and j >= 9)"
    outs, lses = zip(
        *(target.attend(f"{each} & where(i > 0)", q, k, v, return_lse=True) for each in terms), strict=True
    )
    outs = [
        out.masked_fill(lse[..., None] == -math.inf, math.nan) for out, lse in zip(outs, lses, strict=True)
    ]
    assert_same(
        attnspec.merge(outs, lses), target.attend("where(i > 0)", q, k, v, return_lse=True), [q, k, v]
    )
    assert [x.dtype for x in attnspec.merge([x.half() for x in outs], lses)] == [torch.float16, torch.float32]
    for wrong in ([], []), (outs, lses[:2]), (outs, [x.mT for x in lses]):
        with pytest.raises(ValueError, match="expected one or more outputs"):
            attnspec.merge(*wrong)


@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (512, 512), (300, 576), (1000, 640)])
@pytest.mark.parametrize("queries", [1, 45])
def test_large_heads(target, dim, value_dim, queries):
    sizes = (2, queries, dim), (1, 45, dim), (1, 45, value_dim)
    q, k, v = (target.randn(1, *size, grad=True) for size in sizes)
    if dim > 576 and target.backend in ("cpu", "triton"):
        with pytest.raises(ValueError, match="head sizes up to 576, not 1000"):
            target.attend("local(20)", q, k, v)
        return
    expected = dense(q, k, v, torch.from_numpy(attnspec.mask("local(20)", 45))[-queries:])
    ours = target.attend("local(20)", q, k, v, return_lse=True)
    assert_same(ours, expected, [q, k, v])
