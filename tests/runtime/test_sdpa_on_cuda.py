"""Which of SDPA's CUDA kernels a call gets. Without a GPU they run on the meta device."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import attnspec
from attnspec.backends import registry
from attnspec.runtime import compat, plans, sdpa
from attnspec.runtime.call import Keywords, read_call
from tests.runtime.fused_kernels import RecordedKernels

FULL = "bidirectional; global"


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(sdpa, "kernels", RecordedKernels())
    monkeypatch.setattr(sdpa, "_cudnn_shapes", set())
    return sdpa.kernels


@pytest.fixture
def gpu(monkeypatch, kernels):
    """An H100 with Triton and torch 2.14, where SDPA picks cuDNN. A test may change any of that."""
    triton = pytest.importorskip("attnspec.backends.triton.backend")
    gpu = SimpleNamespace(has_flash=True, pick=SDPBackend.CUDNN_ATTENTION, backend="triton", mend=Mock())
    monkeypatch.setattr(sdpa, "_is_faster", lambda call: True)
    monkeypatch.setattr(sdpa, "_HAS_SOUND_CUDNN_BACKWARD", True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: gpu.has_flash)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: True)
    monkeypatch.setattr(compat, "sdpa_choice", lambda *_, **__: gpu.pick.value)
    monkeypatch.setattr(registry, "fastest", lambda *_: gpu.backend)
    monkeypatch.setattr(triton, "recompute_nonfinite", gpu.mend.forward)
    monkeypatch.setattr(triton, "recompute_nonfinite_gradients", gpu.mend.backward)
    return gpu


def projected(queries, keys=None, device="meta"):
    """Returns q, k and v in the layout of transformers, with grouped heads."""
    sizes = (queries, 4), (keys or queries, 2), (keys or queries, 2)
    return [torch.randn(2, *size, 64, dtype=torch.bfloat16, device=device).transpose(1, 2) for size in sizes]


def call_of(text, queries, keys=None):
    return read_call(attnspec.compile(text)[0].pattern, "auto", *projected(queries, keys), Keywords())


def hand_over(call, grad_out=None):
    """Returns the forward and the backward results, each None if our kernels must give them."""
    work = plans.workload_of(call)
    results = sdpa.forward(call, work)
    grad_out = torch.empty_like(call.q) if grad_out is None else grad_out
    return results, sdpa.backward(call, work, *(results or call.empty_results()), grad_out)


@pytest.mark.parametrize("name", ["flash", "cudnn"])
@pytest.mark.parametrize("text", ["global", FULL])
def test_the_calls_fit_their_schemas_and_copy_nothing(gpu, kernels, text, name):
    gpu.pick = getattr(SDPBackend, f"{name.upper()}_ATTENTION")
    call = call_of(text, 9)
    grad_out = torch.empty_like(call.q)
    (out, lse), grads = hand_over(call, grad_out)
    assert kernels.names == [name, f"{name}_backward"]
    assert [each[0] for each in gpu.mend.mock_calls] == ["forward", "backward"]
    assert (lse.shape, lse.dtype) == ((2, 4, 9, 2), torch.float32)
    forward, backward = kernels.calls
    passed = *forward.arguments[:3], *backward.arguments[:5], forward.results[0], *backward.results
    qkv = call.q, call.k, call.v
    assert [*map(id, passed)] == [*map(id, (*qkv, grad_out, *qkv, out, out, *grads))]
    assert [x.stride() for x in (out, *grads)] == [x.stride() for x in (call.q, *qkv)]


@pytest.mark.parametrize(("has_flash", "names"), [(True, ["cudnn", "flash_backward"]), (False, ["cudnn"])])
def test_cudnns_backward_is_avoided_before_torch_2_14(gpu, kernels, monkeypatch, has_flash, names):
    monkeypatch.setattr(sdpa, "_HAS_SOUND_CUDNN_BACKWARD", False)
    gpu.has_flash = has_flash
    hand_over(call_of(FULL, 9))
    assert kernels.names == names


def test_a_call_with_a_gradient_never_gets_sdpas_own_backward():
    q = torch.randn(1, 2, 9, 8, dtype=torch.float64, requires_grad=True)
    assert "attnspec" in attnspec.attention(q, q, q, FULL).grad_fn.name()


@pytest.mark.parametrize("layout", ["contiguous", "expanded", "misaligned"])
def test_the_outputs_gradient_reaches_cudnn_in_one_layout(gpu, kernels, layout):
    call = call_of(FULL, 9)
    flat = call.q.new_empty(call.q.numel() + 1)
    grad_out = {
        "contiguous": flat[:-1].view(call.q.shape),
        "expanded": flat[0].expand(call.q.shape),
        "misaligned": flat.as_strided(call.q.shape, call.q.stride(), 1),
    }[layout]
    hand_over(call, grad_out)
    passed = kernels.calls[1].arguments[0]
    assert (passed.stride(), passed.storage_offset()) == (call.q.stride(), 0)


@pytest.mark.parametrize(("has_flash", "names"), [(True, ["flash", "flash", "flash_backward"]), (False, [])])
@pytest.mark.parametrize("text", ["global", FULL])
def test_one_query_never_reaches_cudnn(gpu, kernels, text, has_flash, names):
    gpu.has_flash = has_flash
    call = call_of(text, 1, 9)
    sdpa.attend(call)
    hand_over(call)
    assert kernels.names == names


def test_cudnn_builds_graphs_for_only_a_few_lengths(gpu, kernels):
    for length in *range(2, 42), 2, 41:
        sdpa.attend(call_of(FULL, length))
    assert kernels.names == ["cudnn"] * 16 + ["flash"] * 24 + ["cudnn", "flash"]


@pytest.mark.parametrize(("has_flash", "name"), [(True, "flash"), (False, "cudnn")])
@pytest.mark.parametrize("is_finite", [True, False])
def test_without_triton_the_host_looks_first(gpu, kernels, monkeypatch, has_flash, name, is_finite):
    gpu.backend, gpu.has_flash, gpu.pick = "blocksparse", has_flash, SDPBackend.EFFICIENT_ATTENTION
    monkeypatch.setattr(sdpa, "_are_finite", lambda _: is_finite)  # the meta device holds no values
    monkeypatch.setattr(sdpa, "is_coarse", lambda _: False)
    hand_over(call_of("global", 9))
    assert kernels.names == ([name, f"{name}_backward"] if is_finite else [])
    assert not gpu.mend.mock_calls


def assert_trains_as_ours(text, qkv, grad_out):
    leaves = [x.detach().requires_grad_() for x in qkv]
    results = []
    for backend in "auto", "reference":
        out = attnspec.attention(*leaves, text, backend=backend)
        results.append([x.float() for x in (out, *torch.autograd.grad(out, leaves, grad_out))])
    for ours, wanted in zip(*results, strict=True):
        assert (ours - wanted).norm() < 0.02 * wanted.norm()  # bfloat16 keeps 8 bits


@pytest.mark.gpu
@pytest.mark.parametrize("text", ["global", FULL])
def test_a_graph_that_another_caller_built_spoils_no_gradient(text):
    qkv = [x.requires_grad_() for x in projected(256, device="cuda")]
    grad_out = torch.randn_like(qkv[0])
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=text != FULL, enable_gqa=True)
        torch.autograd.grad(out, qkv, grad_out.contiguous())
        for each in grad_out, grad_out.contiguous():
            assert_trains_as_ours(text, qkv, each)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [255, 257, 1000])
def test_one_query_on_a_gpu(kernels, keys):
    qkv = projected(1, keys, device="cuda")
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert_trains_as_ours("global", qkv, torch.randn_like(qkv[0]))
    assert kernels.names == ["flash", "flash_backward"]


@pytest.mark.gpu
@pytest.mark.parametrize("has_triton", [True, False])
def test_a_gpu_hands_over_with_and_without_triton(kernels, monkeypatch, has_triton):
    if not has_triton:
        monkeypatch.setattr(registry, "fastest", lambda *_: "blocksparse")
    q, k, v = projected(300, device="cuda")
    assert_trains_as_ours("global", (q, k, v), torch.randn_like(q))
    assert len(kernels.calls) == 2
    expected = attnspec.attention(q, k, v, "global")
    v[:, :, 200] = torch.inf
    assert_close(attnspec.attention(q, k, v, "global")[:, :, :200], expected[:, :, :200], atol=0.03, rtol=0)
