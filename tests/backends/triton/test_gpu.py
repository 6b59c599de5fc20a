"""What only a real GPU can show."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnspec
from attnspec.backends import registry
from attnspec.backends.reference import backend as reference_backend
from attnspec.runtime import plans, sdpa
from attnspec.testing.case import Case
from attnspec.testing.checks import check_case
from benchmarks.links import LINK_CASES
from tests.backends.targets import Target
from tests.backends.triton.calls import call
from tests.backends.triton.graphs import Graph, never_waiting
from tests.backends.triton.steps import Steps
from tests.runtime.test_paged import Pool

pytestmark = pytest.mark.gpu

STREAMING = "local(300) | sinks(4)"
IMAGE = "bidirectional; where(abs(i // 32 - j // 32) <= 6 and abs(i % 32 - j % 32) <= 6)"
LONGFORMER = "bidirectional; local(256) | global_tokens(4)"


def inputs(length=2048, batch_size=1, device="cuda"):
    shapes = [(batch_size, heads, length, 64) for heads in (8, 2, 2)]
    return [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def train(layer, q, k, v):
    out = layer(q, k, v)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), out.detach())


def compiled(text):
    return attnspec.compile(text, backend="triton")[0]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "text",
    [
        "global",
        "local(128)",
        STREAMING,
        IMAGE,
        LONGFORMER,
        "fixed(128, 8)",
        "local(64) | strided(32) | random(4)",
    ],
)
def test_the_tuned_tiles_in_bfloat16(text, dim):
    case = Case(length=1500, heads=8, kv_heads=2, head_dim=dim, value_dim=dim, dtype="bfloat16")
    check_case("triton", text, case, checks=("values", "gradients"), device="cuda")


@pytest.mark.parametrize("dim", [40, 72, 88, 192])
def test_head_sizes_that_are_no_power_of_two(dim):
    case = Case(length=700, heads=4, kv_heads=2, head_dim=dim, value_dim=dim, dtype="bfloat16")
    check_case("triton", "local(300)", case, checks=("values", "gradients"), device="cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("cap", [0.5, 50])
def test_the_hardwares_tanh(cap, dtype):
    case = Case(length=700, heads=2, head_dim=128, value_dim=128, dtype=dtype)
    check_case("triton", f"global with softcap={cap}", case, checks=("values", "gradients"), device="cuda")


@pytest.mark.parametrize("scale", [1.1e3, 1.3e5, 1.7e9])
def test_weights_sum_to_one_on_tensor_cores_however_large_the_scores(scale):
    q, k, v = inputs(512)
    compiled("global")(q, k, v, scale=scale).sum().backward()
    assert v.grad.float().mean().item() == pytest.approx(4, rel=0.01)  # four query heads for each


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
@pytest.mark.parametrize("text", ["global", "bidirectional; global"])
def test_compiled_calls_reach_sdpas_kernels(text, kernel, monkeypatch):
    monkeypatch.setattr(sdpa, "_cudnn_shapes", set())
    qkv = [x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs(1000)]
    torch.compiler.reset()
    fast = torch.compile(attnspec.compile(text)[0], fullgraph=True)
    with sdpa_kernel(kernel), torch.profiler.profile() as profile:
        got = train(fast, *qkv)
    name = f"aten::_scaled_dot_product_{kernel.name.lower()}"
    called = {event.name for event in profile.events()}
    assert name in called
    assert (f"{name}_backward" in called) == (
        kernel == SDPBackend.FLASH_ATTENTION or torch.__version__ >= "2.14"
    )
    for ours, wanted in zip(got, train(compiled(text), *qkv), strict=True):
        assert (ours.float() - wanted.float()).norm() < 0.02 * wanted.float().norm()  # bfloat16 keeps 8 bits


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
@pytest.mark.parametrize("poisoned", [1, 2])
def test_sdpas_kernels_spread_no_infinity_and_nothing_waits(poisoned, kernel):
    layer, qkv = attnspec.compile("global")[0], inputs(1000)
    qkv[poisoned].data[0, 0, 700] = torch.inf
    with sdpa_kernel(kernel):
        train(layer, *qkv)
        with never_waiting():
            out, grad_q, *_ = train(layer, *qkv)
    assert out[:, :, :700].isfinite().all() and grad_q[:, :, :700].isfinite().all()
    assert not out[:, 0, 700:].isfinite().all()


@pytest.mark.parametrize(
    ("text", "dims", "dtype"),
    [
        ("global", (576, 512), "bfloat16"),
        ("global", (576, 512), "float32"),
        (STREAMING, (512, 512), "bfloat16"),
        (LONGFORMER, (320, 384), "bfloat16"),
    ],
)
def test_the_tiles_of_large_heads(text, dims, dtype):
    case = Case(length=700, heads=8, kv_heads=1, head_dim=dims[0], value_dim=dims[1], dtype=dtype)
    check_case("triton", text, case, checks=("values", "gradients"), device="cuda")


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("global", {"heads": (128, 1), "dims": (576, 512), "latent": True}),
        ("input a; links(a)", {"heads": (128, 1), "dims": (576, 512), "latent": True}),
        (f"global if h < 8 else {STREAMING}", {}),
        ("local(128) | strided(3) with score = qk + (i % 5) * (j % 3) / 8", {}),
        ("chunked(128) | top(3, block=128)", {}),
        ("input a; links(a, block=2, query_block=1) | random(8) | local(64)", {"heads": (64, 1)}),
    ],
)
def test_the_tuned_steps_in_bfloat16_and_their_replays(text, sizes):
    sizes = {"heads": (32, 8), "dims": (128, 128), **sizes}
    table = {"a": torch.randint(-1, 1500, (3100, 700), device="cuda")} if "input a" in text else {}
    steps = Steps(text, 2, dtype=torch.bfloat16, **sizes, **table).prompt(3000)
    for count in 1, 64, 5:
        steps.step(count)
    graph = Graph(steps, 8, count=2)
    for _ in range(4):
        graph.replay()
    assert graph.gives_nan()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_steps_go_on_past_the_spare_room(mode):
    steps = Steps(STREAMING, 2, (8, 2), (64, 64), torch.bfloat16).prompt(400)
    layer = torch.compile(steps.layer, mode=mode, fullgraph=True)
    for _ in range(150):
        new = steps.tokens(1)
        steps.check(new, steps.call(layer, new, cache=steps.cache))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("score", "shape", "dtype"),
    [
        ("qk + t[h, clamp(i - j, 0, 127)]", (8, 128), torch.float32),
        ("qk + t[b, h, i] - t[b, h, j]", (1, 8, 700), torch.float64),
        ("qk + t[h, (i % 9) * 9 + j % 9] * log(i + 2) + i % 3 * (j % 5) / 8", (8, 81), torch.float16),
        ("qk + t[b, h, i, j]", (1, 8, 700, 700), torch.bfloat16),
    ],
)
def test_scores_and_their_tables_gradients(score, shape, dtype, dim):
    tables = {"t": torch.randn(shape, device="cuda", dtype=dtype)}
    text, sizes = f"input t; global with score = {score}", {"heads": (8, 2), "dims": (dim, dim)}
    case = call(text, 700, dtype=torch.bfloat16, options={"scale": dim**-0.5}, tables=tables, **sizes)
    got = case.on(registry.load("triton"))
    for ours, wanted in zip(got, case.on(reference_backend), strict=True):
        assert (ours.float() - wanted.float()).norm() < 0.02 * wanted.float().norm()  # bfloat16 keeps 8 bits
    for _ in range(5):
        assert_same(case.on(registry.load("triton")), got)


def test_a_new_value_of_a_table_neither_compiles_nor_waits(monkeypatch):
    import triton

    layer, tensors = compiled("input t; global with score = qk + t[h, clamp(i - j, 0, 127)]"), inputs()

    def step():
        table = torch.randn(8, 128, device="cuda", requires_grad=True)
        layer(*tensors, inputs={"t": table}).sum().backward()

    step()
    kernels = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: kernels.append(fn.name)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert kernels == []


@pytest.mark.parametrize(
    "case",
    [
        *LINK_CASES.values(),
        replace(LINK_CASES["nsa"], text=f"{LINK_CASES['nsa'].text} | strided(7) | random(2)"),
    ],
)
def test_new_links_neither_compile_nor_wait(monkeypatch, case):
    import triton

    case, kernels = replace(case, length=4096), []
    layer, tensors = compiled(case.text), [x.requires_grad_() for x in case.tensors("cuda", torch.bfloat16)]
    train(partial(layer, inputs=case.inputs("cuda")), *tensors)
    layer = partial(layer, inputs=case.inputs("cuda"))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: kernels.append(fn.name)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, again = train(layer, *tensors), train(layer, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert kernels == []
    assert_same(again, first)


def test_another_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, here = compiled(STREAMING), inputs()
    there = [x.detach().to("cuda:1").requires_grad_() for x in here]
    assert_same(train(layer, *there), train(layer, *here))
    assert torch.cuda.current_device() == 0


def test_tensors_past_2_to_the_31_elements():
    if torch.cuda.get_device_properties(0).total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    layer, whole = compiled("local(16)"), inputs(batch_size=2049)
    assert whole[0].numel() > 2**31
    alone = train(layer, *(x[-1:] for x in whole))
    torch.testing.assert_close([x[-1:] for x in train(layer, *whole)], list(alone), atol=0.03, rtol=0.02)
    del whole
    torch.cuda.empty_cache()


@pytest.mark.parametrize("text", [LONGFORMER, "local(64) | strided(32) with alibi"])
def test_a_repeated_call_never_waits_for_the_gpu(text):
    layer, tensors = compiled(text), inputs()
    first = train(layer, *tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = train(layer, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(again, first)


@pytest.mark.parametrize("text", [LONGFORMER, "chunked(128) | top(2, block=128)"])
def test_a_cuda_graph_outlives_the_cache_of_plans(text):
    layer, tensors, graph, stream = (
        compiled(text),
        inputs(),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(layer, *tensors)
    with torch.cuda.graph(graph, stream=stream):
        results = train(layer, *tensors)
    plans.clear()
    gc.collect()
    overwritten = [torch.full((2**size,), -1, device="cuda") for size in range(8, 20) for _ in range(8)]
    with torch.no_grad():
        tensors[0].normal_()
    graph.replay()
    del overwritten
    assert_same(results, train(layer, *tensors))


@pytest.mark.parametrize("page_size", [16, 7])
@pytest.mark.parametrize("text", ["global", STREAMING, "local(64) | strided(32) | random(4)"])
def test_prefills_and_single_tokens_in_pages_in_bfloat16(text, page_size):
    sizes = [(700, 1500), (1, 2000), (3, 90), (300, 300)]
    Pool.of(Target("triton", "cuda"), sizes, page_size, (128, 128), torch.bfloat16).check(text)


def test_the_cuda_graphs_of_torch_compile():
    layer, tensors = compiled(STREAMING), [x.detach() for x in inputs()]
    plans.clear()  # so that the tables are made while it warms up
    fast = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    results = [fast(*tensors).clone() for _ in range(4)]
    assert_same(results, [layer(*tensors)] * 4)


def test_tables_made_on_one_stream_serve_another():
    layer, tensors, stream = compiled(STREAMING), [x.detach() for x in inputs()], torch.cuda.Stream()
    plans.clear()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        aside = layer(*tensors)
    here = layer(*tensors)
    torch.cuda.synchronize()
    assert_same(aside, here)


@torch.no_grad()
def test_lengths_and_steps_take_few_compilations(monkeypatch):
    import triton

    kernels = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: kernels.append(fn.name)
    )
    stack = attnspec.compile(STREAMING, backend="triton")

    def token(length):
        return [torch.randn(1, 4, length, 48, device="cuda", dtype=torch.float16)] * 3

    for length in range(1, 5000, 101):
        stack[0](*token(length))
    cache = stack.new_cache()
    for length in [100] + [1] * 300:
        stack[0](*token(length), cache=cache)
    assert 4 <= len(kernels) <= 8, kernels
