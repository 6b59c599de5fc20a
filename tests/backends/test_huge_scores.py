"""Rows whose scores are all huge, as an additive mask makes them: one float cannot hold their log-sum-exp."""

import pytest
import torch

import attnspec
from attnspec.backends.triton import tuning
from tests.backends.targets import DEVICE, Target

LENGTH, HEADS, DIM = 40, 2, 16
MASKED_ROWS = [0, 3, 17, 18, 38, 39]
BIASED = "input m; ({}) with score = qk + m[b, h, i, j]"
LOWEST = torch.finfo(torch.float32).min
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def exact_qkv(dtype=torch.float32, length=LENGTH):
    """Returns q, k and v whose products are small and exact, so that every kernel rounds a score alike."""
    q, k = (torch.randint(-2, 3, (1, heads, length, DIM)) / 2 for heads in (HEADS, 1))
    return [x.to(dtype) for x in (q, k, torch.randn(1, 1, length, DIM))]


def additive_mask(low, dtype=torch.float32, length=LENGTH, rows=MASKED_ROWS):
    mask = torch.zeros(1, HEADS, length, length, dtype=dtype)
    mask[..., 1:3] = low
    mask[:, :, rows] = low
    return mask


def plain(seen, q, k, v, bias, sinks=None, *, score_dtype=torch.float32):
    """Returns the output and the log-sum-exp of a float64 softmax over scores rounded to `score_dtype`."""
    products = q.double() @ k.double().mT / 4
    scores = (products.to(score_dtype) + bias.to(score_dtype)).double().masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    top = scores.detach().amax(-1, keepdim=True)
    out = scores.softmax(-1)[..., : k.shape[2]] @ v.double()
    return out, top[..., 0] + (scores - top).logsumexp(-1)


def with_gradients(attend, tensors, device="cpu"):
    """Returns the output, the log-sum-exp and the tensors' gradients, which come through both."""
    leaves = [x.detach().to(device).requires_grad_() for x in tensors]
    results = attend(*leaves)
    generator = torch.Generator().manual_seed(1)
    weights = [(torch.randint(-4, 5, x.shape, generator=generator) / 4).to(x) for x in results]
    return [x.detach().cpu().double() for x in (*results, *torch.autograd.grad(results, leaves, weights))]


def assert_same(got, wanted, dtype=torch.float32):
    torch.testing.assert_close(got, wanted, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def check(target, pattern, tensors, inputs=None, seen=None):
    """`tensors` are q, k, v, the bias, and perhaps sink logits."""
    dtype, inputs = tensors[0].dtype, inputs or {}
    if not target.takes(dtype):
        pytest.skip(f"{target} does not take {dtype} here")
    declared = "".join(f"input {name}; " for name in inputs)
    text = declared + BIASED.format(pattern) + ", sink_logits" * (len(tensors) == 5)
    if seen is None:
        masks = [attnspec.mask(declared + pattern, LENGTH, head=h, inputs=inputs) for h in range(HEADS)]
        seen = torch.stack([torch.from_numpy(mask) for mask in masks])

    def ours(q, k, v, bias, sinks=None):
        given = {name: x.to(q.device) for name, x in inputs.items()} | {"m": bias}
        return target.attend(text, q, k, v, inputs=given, sink_logits=sinks, return_lse=True)

    is_wide = dtype == torch.float64 or target.backend == "reference"
    score_dtype = torch.float64 if is_wide else torch.float32
    wanted = with_gradients(lambda *x: plain(seen, *x, score_dtype=score_dtype), tensors)
    assert_same(with_gradients(ours, tensors, target.device), wanted, dtype)


@pytest.mark.parametrize(
    ("dtype", "low"),
    [
        (torch.float32, -(2.0**19)),  # the scores keep `qk`
        (torch.float32, -1e9),
        (torch.float32, 1e9),
        (torch.float32, LOWEST),
        (torch.float16, -1e9),
        (torch.float16, torch.finfo(torch.float16).min),
        (torch.bfloat16, torch.finfo(torch.bfloat16).min),
        (torch.float64, torch.finfo(torch.float64).min),
    ],
)
def test_rows_that_an_additive_mask_hides_whole(target, dtype, low):
    bias_dtype = dtype if low == torch.finfo(dtype).min else torch.float32
    check(target, "global", [*exact_qkv(dtype), additive_mask(low, bias_dtype)])


@pytest.mark.parametrize(
    ("pattern", "low"),
    [("local(3) | strided(5)", -1e9), ("local(2) | where(j == i * 7 % 13) | random(3)", LOWEST)],
)
def test_passes_are_merged_by_their_totals(target, pattern, low):
    check(target, pattern, [*exact_qkv(), additive_mask(low)])


def test_a_row_that_several_triton_programs_share(monkeypatch):
    shape = tuning.Shape(16, 16)
    splitting = tuning.Tuning((shape,), tuning.Shape(32, 1), 64, 64, 1)
    monkeypatch.setattr(tuning, "choose", lambda *_: splitting)
    check(Target("triton", DEVICE), "global", [*exact_qkv(), additive_mask(LOWEST)])


@pytest.mark.parametrize("block", [1, 8])
def test_links(target, block):
    table = torch.randint(LENGTH // block, (1, 1, LENGTH, 3))
    check(target, f"local(2) | links(t, block={block})", [*exact_qkv(), additive_mask(LOWEST)], {"t": table})


def test_top(target):
    seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()  # it picks all four earlier blocks
    check(target, "chunked(8) | top(4, block=8)", [*exact_qkv(), additive_mask(-1e9)], seen=seen)


def test_a_sink_as_low_as_the_mask_takes_its_share(target):
    sinks = torch.tensor([LOWEST, 0.5])
    check(target, "local(3) | strided(5)", [*exact_qkv(), additive_mask(LOWEST), sinks])


@pytest.mark.parametrize(
    ("pattern", "size", "dtype"),
    [
        ("global", 2.0**15, torch.float32),
        ("global", 2.0**15, torch.float16),
        ("global", 2.0**12, torch.float16),  # `triton` does a tile again in backward, and not in forward
        ("local(2) | random(3)", 2.0**12, torch.float16),
    ],
)
def test_products_that_are_all_huge(target, pattern, size, dtype):
    """A mask may also be a column of q and k. All of a row's keys then tie."""
    q, k, v = exact_qkv(dtype)
    k[..., 0] = size
    q[..., 0] = 0
    q[:, :, MASKED_ROWS] = 0
    q[:, :, MASKED_ROWS, 0] = -size
    seen = torch.stack([torch.from_numpy(attnspec.mask(pattern, LENGTH, head=h)) for h in range(HEADS)])
    # Only v is a leaf: the other gradients are sums of huge terms that cancel.
    wanted = with_gradients(lambda v: plain(seen, q, k, v, torch.zeros(()))[:1], [v])
    q, k = q.to(target.device), k.to(target.device)
    got = with_gradients(lambda v: [target.attend(pattern, q, k, v)], [v], target.device)
    assert_same(got, wanted, dtype)


@pytest.mark.parametrize("counts", [[1, 2], [70]], ids=["steps", "a chunk"])
def test_a_cache_joins_its_parts_by_their_totals(target, counts):
    start = 20 if target.is_interpreted else 300
    length = start + sum(counts)
    q, k, v = exact_qkv(length=length)
    bias = additive_mask(LOWEST, length=length, rows=slice(start, None))
    sinks = torch.tensor([LOWEST, -torch.inf])
    wanted = plain(torch.ones(length, length, dtype=torch.bool).tril(), q, k, v, bias, sinks)
    stack = attnspec.compile(BIASED.format("global") + ", sink_logits", backend=target.backend)
    cache, first = stack.new_cache(), 0
    for count in start, *counts:
        new = slice(first, first + count)
        *qkv, own_bias, own_sinks = (
            x.to(target.device) for x in (q[:, :, new], k[:, :, new], v[:, :, new], bias[:, :, new], sinks)
        )
        inputs = {"m": own_bias[..., : new.stop]}
        got = stack[0](*qkv, inputs=inputs, sink_logits=own_sinks, cache=cache, return_lse=True)
        assert_same([x.cpu().double() for x in got], [x[:, :, new] for x in wanted])
        first += count
