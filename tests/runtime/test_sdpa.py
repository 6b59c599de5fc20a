"""`auto` and PyTorch's fused kernels. In float64 on a CPU those are the fastest way."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import attnspec
from attnspec import op
from attnspec.backends import registry
from attnspec.runtime import sdpa
from attnspec.runtime.call import Keywords, read_call
from tests.runtime.fused_kernels import RecordedKernels, addresses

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


@pytest.mark.parametrize("way", ["eager", "aot_eager", "inductor"])
def test_tensors_in_the_layout_of_transformers_are_not_copied(way):
    layer, qkv = attnspec.compile("global")[0], leaves(9)

    def attend(q, k, v):
        return layer(q, k, v).transpose(1, 2).contiguous()

    if way != "eager":
        torch.compiler.reset()
        attend = torch.compile(attend, backend=way, fullgraph=True, dynamic=True)
    grad_out = torch.randn(2, 9, 4, 8, dtype=torch.float64)
    with patch.object(sdpa, "kernels", RecordedKernels()) as kernels:
        out = attend(*qkv)
        grads = torch.autograd.grad(out, qkv, grad_out)
    forward, backward = kernels.calls
    assert addresses(forward.arguments[:3]) == addresses(qkv)
    assert addresses(backward.arguments[:5]) == addresses([grad_out, *qkv, out])
    assert addresses([forward.results[0], *backward.results]) == addresses([out, *grads])
    expected = attnspec.attention(*qkv, "global", backend="reference").transpose(1, 2)
    assert_close((out, grads), (expected, torch.autograd.grad(expected, qkv, grad_out)))


@pytest.mark.parametrize("first_real", [0, 1], ids=["SDPA's kernels", "ours"])
def test_the_ops_results_lie_as_its_fake_says(first_real):
    mask = torch.arange(9).expand(2, 9) >= first_real
    call = read_call(attnspec.compile("global")[0].pattern, "auto", *leaves(9), Keywords(attention_mask=mask))
    arguments = op.Arguments.of(call)
    assert arguments.keeps_layout
    out, lse = op.attention(*arguments)
    with torch.no_grad():
        torch.library.opcheck(op.attention, tuple(arguments), test_utils="test_faketensor")
        grads = op.attention_backward(out, lse, out, None, *arguments)[:3]
    assert [x.stride() for x in (out, *grads)] == [x.stride() for x in (call.q, call.q, call.k, call.v)]


def test_an_exported_program_takes_any_layout():
    class Joined(torch.nn.Module):
        def forward(self, q, k, v):
            return attnspec.attention(q, k, v, "global").transpose(1, 2).contiguous().view(2, 9, -1)

    qkv = leaves(9)
    program = torch.export.export(Joined(), tuple(qkv)).module()
    assert_close(program(*(x.contiguous() for x in qkv)), Joined()(*qkv))


@torch.no_grad()
def test_a_compiled_prefill_in_the_layout_of_transformers():
    stack, qkv = attnspec.compile("global"), leaves(9)
    torch.compiler.reset()
    out = torch.compile(stack[0], fullgraph=True)(*qkv, cache=stack.new_cache())
    assert_close(out, torch.from_numpy(attnspec.reference("global", *qkv)))


@torch.no_grad()
def test_a_call_that_sdpa_declines_is_checked_once():
    q, k, v = leaves(9)
    v[0, 0, 5] = torch.inf
    with patch.object(sdpa, "_are_finite", wraps=sdpa._are_finite) as check:
        assert attnspec.attention(q, k, v, "global")[:, :, :5].isfinite().all()
    assert check.call_count == 1


@pytest.mark.parametrize("backend", ["blocksparse", "triton"])
@pytest.mark.parametrize("text", ["global", "bidirectional; global"])
def test_products_too_large_for_sdpas_log_sum_exp(text, backend):
    """The CPU's fused kernel stands in for a GPU's, with and without Triton to mend its results."""
    if reason := registry.refusal(backend, torch.device("cpu"), torch.float32):
        pytest.skip(reason)
    q, k, v = (x.detach().float() for x in leaves(9))
    q[..., 1:], q[..., 0], k[..., 0] = 0, -(2.0**15), 2.0**15
    v.requires_grad_()
    with (
        patch.object(sdpa, "_CPU_DTYPES", {torch.float32}),
        patch.object(registry, "fastest", lambda *_: backend),
        called_ops() as called,
    ):
        (grad,) = torch.autograd.grad(attnspec.attention(q, k, v, text).sum(), v)
    assert FORWARD in called
    seen = torch.from_numpy(attnspec.mask(text, 9)).float()
    weights = seen / seen.sum(1, keepdim=True)
    assert_close(grad, 2 * weights.sum(0)[:, None].expand_as(grad))  # two heads read each value
