"""`auto` and PyTorch's fused kernels. In float64 on a CPU those are the fastest way."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.testing import assert_close

import attnspec
from attnspec.backends.triton import backend as triton
from attnspec.runtime import dispatch, plans, sdpa
from attnspec.runtime.call import read_call

FORWARD = "aten::_scaled_dot_product_flash_attention_for_cpu"
X = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))


@contextmanager
def called_ops():
    names = set()
    with torch.profiler.profile() as profile:
        yield names
    names.update(event.name for event in profile.events())


def leaves(queries, keys=None):
    """With grouped heads, and laid out as a projection leaves them."""
    sizes = (queries, 4), (keys or queries, 2), (keys or queries, 2)
    return [torch.randn(2, *size, 8, dtype=torch.float64).transpose(1, 2).requires_grad_() for size in sizes]


def with_gradients(layer, qkv, **keywords):
    out = layer(*qkv, **keywords)
    return out, torch.autograd.grad(out.sin().sum(), qkv)


@pytest.mark.parametrize(
    "text, queries, keywords, fused",
    [
        ("global", 6, {}, True),
        ("global", 1, {}, True),
        ("global", 2, {}, False),
        ("bidirectional; global", 2, {"scale": 0.5}, True),
        ("local(6)", 6, {}, True),
        ("local(5)", 6, {}, False),
        ("global | ahead(sinks(3))", 6, {}, False),
        ("global with alibi", 6, {}, False),
        ("global with softcap=2", 6, {}, False),
        ("global", 6, {"scale": -1.0}, False),
        ("global", 6, {"sink_logits": torch.ones(4)}, False),
        ("global", 6, {"document_ids": torch.arange(6)[None] // 3}, False),
    ],
)
def test_auto_uses_sdpa_only_where_it_means_the_same(text, queries, keywords, fused):
    q, kv = X[:, :, -queries:].double(), X[:, :2].double()
    with called_ops() as called:
        out = attnspec.attention(q, kv, kv, text, **keywords)
    assert (FORWARD in called) == fused
    assert ("attnspec::attention" in called) != fused
    assert_close(out, torch.from_numpy(attnspec.reference(text, q, kv, kv, **keywords)))


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad"])
def test_sdpa_is_not_let_spread_an_infinity(poisoned):
    tensors = dict(
        zip(("q", "k", "v", "grad"), torch.randn(4, 1, 1, 40, 8, dtype=torch.float64), strict=True)
    )
    tensors[poisoned][0, 0, 30 if poisoned in "kv" else 9] = torch.inf
    *qkv, grad = tensors.values()
    out = attnspec.attention(*(x.requires_grad_() for x in qkv), "global")
    grad_q, grad_k, grad_v = torch.autograd.grad(out, qkv, grad)
    untouched = (
        (out[:, :, :30], grad_q[:, :, :30]) if poisoned in "kv" else (grad_k[:, :, 10:], grad_v[:, :, 10:])
    )
    assert all(x.isfinite().all() for x in untouched)


@pytest.mark.parametrize("text", ["global", "bidirectional; global"])
@pytest.mark.parametrize(("poisoned", "value"), [(0, torch.nan), (1, -torch.inf)])
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_row_with_no_finite_score_is_as_on_our_kernels(text, poisoned, value, return_lse):
    qkv = torch.ones(3, 1, 1, 3, 8, dtype=torch.float64)
    qkv[poisoned, 0, 0, :, 0] = value
    results = (
        attnspec.attention(*qkv, text, backend=x, return_lse=return_lse) for x in ("auto", "blocksparse")
    )
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("text", ["global", "cross; global"])
@pytest.mark.parametrize("overlapping", range(3))
def test_rows_that_overlap(text, overlapping):
    qkv = [*torch.randn(3, 1, 1, 4, 8, dtype=torch.float64)]
    qkv[overlapping] = torch.randn(1, 1, 11, dtype=torch.float64).unfold(2, 8, 1)
    assert_close(attnspec.attention(*qkv, text), torch.from_numpy(attnspec.reference(text, *qkv)))


def test_a_gpus_kernels_get_only_aligned_rows():
    x = torch.empty(2, 3, 5, 72, dtype=torch.bfloat16, device="meta")
    assert sdpa._has_plain_rows(x[..., :64]) and sdpa._has_plain_rows(x.transpose(1, 2))
    assert not sdpa._has_plain_rows(x[..., 4:68]) and not sdpa._has_plain_rows(
        x[..., :68].contiguous()[..., :64]
    )


def test_gradients_through_sdpa():
    qkv = [x.requires_grad_() for x in torch.randn(3, 1, 2, 5, 4, dtype=torch.float64)]
    assert torch.autograd.gradcheck(lambda *qkv: attnspec.attention(*qkv, "global"), qkv)


@pytest.mark.parametrize("text", ["global", "bidirectional; global", "cross; global", "local(9)"])
@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_a_traced_call_decides_at_each_length(text, way):
    layer, reference = (attnspec.compile(text, backend)[0] for backend in ("auto", "reference"))
    if way == "compiled":
        torch.compiler.reset()
        traced = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        shapes = [{2: torch.export.Dim.DYNAMIC}] * 3
        traced = torch.export.export(layer, tuple(leaves(7)), dynamic_shapes=shapes).module()
    for length in 7, 12:
        qkv = leaves(length)
        with called_ops() as names:
            results = with_gradients(traced, qkv)
        is_plain = text != "local(9)" or length <= 9
        assert (FORWARD in names, f"{FORWARD}_backward" in names) == (is_plain, is_plain)
        assert_close(results, with_gradients(reference, qkv))


@pytest.mark.parametrize(("first_real", "fused"), [(None, True), (0, True), (1, False)])
@torch.no_grad()
def test_a_cached_prefill_is_fused_unless_it_has_padding(first_real, fused):
    stack, qkv = attnspec.compile("global"), leaves(9)
    cache, mask = stack.new_cache(), torch.arange(9).expand(2, 9) >= (first_real or 0)
    keywords = {} if first_real is None else {"attention_mask": mask[:, :8]}
    with called_ops() as names:
        prompt = stack[0](*(x[:, :, :8] for x in qkv), cache=cache, **keywords)
    step = stack[0](*(x[:, :, 8:] for x in qkv), cache=cache)
    assert (FORWARD in names) == fused
    expected = attnspec.reference("global", *qkv, attention_mask=mask)
    assert_close(torch.cat([prompt, step], 2), torch.from_numpy(expected))


@pytest.mark.parametrize(
    "keywords",
    [
        {
            "document_ids": torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]),
            "query_document_ids": torch.zeros(2, 3).long(),
        },
        {"query_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])},
        {"attention_mask": torch.tensor([[1, 1, 1, 1], [1, 0, 1, 1]])},
    ],
)
def test_arrays_that_say_something_keep_a_call_with_us(keywords):
    qkv, layers = leaves(3, 4), [attnspec.compile("cross; global", name)[0] for name in ("auto", "reference")]
    assert_close(*(with_gradients(layer, qkv, **keywords) for layer in layers))


def test_the_log_sum_exp_has_its_gradient():
    assert torch.autograd.gradcheck(lambda *x: attnspec.attention(*x, "global", return_lse=True), leaves(3))


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
@pytest.mark.parametrize("text", ["global", "bidirectional; global"])
def test_the_calls_to_cudas_kernels_fit_their_schemas(kernel, text):
    q, k, v = (x.detach().to("meta", torch.bfloat16) for x in leaves(9))
    call = read_call(attnspec.compile(text)[0].pattern, "auto", q, k, v, training=False)
    work, mend = plans.workload_of(call), Mock()
    with (
        patch.multiple(sdpa, _is_faster=lambda call: True, _kernel=lambda *_: kernel),
        patch.multiple(triton, mend_forward=mend.forward, mend_backward=mend.backward),
        patch.object(dispatch, "choose_backend", lambda *_: triton),
    ):
        out, lse = sdpa.forward(call, work)
        results = out, lse, *sdpa.backward(call, work, out, lse, out)
    assert [x.shape for x in results] == [q.shape, (*q.shape[:3], 2), q.shape, k.shape, v.shape]
    assert lse.dtype == torch.float32 and all(x.is_contiguous() for x in results)
    assert [each[0] for each in mend.mock_calls] == ["forward", "backward"]
