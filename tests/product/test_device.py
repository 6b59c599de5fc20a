"""Whole models on the GPU, or on the CPU where there is none, against their copies on the reference."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import attnspec
from tests.backends.triton.calls import DEVICE

MIXED = "sinks(2) | local(9) with sink_logits; global; chunked(16) | top(2, block=16)"
LENGTH = 96
IDS = (torch.arange(LENGTH) // torch.tensor([[40], [70]])).long()
MASK = torch.arange(LENGTH) >= torch.tensor([[0], [5]])


def on_device(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), tree)


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=2e-4, check_device=False)


def with_gradients(model, out):
    return out, torch.autograd.grad(out.sin().mean(), [*model.parameters()], allow_unused=True)


@pytest.fixture
def built():
    ours, reference = (
        attnspec.build(MIXED, d_model=64, heads=4, kv_heads=2, backend=x) for x in ("auto", "reference")
    )
    reference.load_state_dict(ours.state_dict())
    return ours.to(DEVICE), reference, torch.randn(2, LENGTH, 64)


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.not_in_sample)])
def test_a_built_model_trains_on_each_new_batch(built, mode):
    model, reference, hidden = built
    run = torch.compile(model, mode=mode, fullgraph=True) if mode else model
    for shift in range(4):  # a CUDA graph is replayed from the third call on
        torch.compiler.cudagraph_mark_step_begin()
        arrays = {"attention_mask": MASK, "document_ids": IDS.roll(7 * shift, 1)}
        got = with_gradients(model, run(on_device(hidden), **on_device(arrays)))
        assert_close(got, with_gradients(reference, reference(hidden, **arrays)))


@torch.no_grad()
def test_a_built_model_decodes(built):
    model, reference, hidden = built
    cache = model.new_cache()
    parts = [model(part, cache=cache) for part in on_device(hidden).split([80, 1, 1, 14], 1)]
    assert_close(torch.cat(parts, 1), reference(hidden))


def test_context_parallelism_on_one_rank(built, tmp_path):
    model, reference, hidden = built
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        sharded = attnspec.context_parallel(model.stack, LENGTH)
        batch = attnspec.prepare(attention_mask=MASK, document_ids=IDS)
        got = with_gradients(model, model(on_device(hidden), batch=batch, sharded=sharded))
    finally:
        dist.destroy_process_group()
    assert_close(got, with_gradients(reference, reference(hidden, batch=batch)))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "jamba"])
def test_a_transformers_model_trains_and_generates(family):
    pytest.importorskip("transformers", "5.27")
    from tests.hf import models

    stock, model = models.eager(family), models.patterned(family).to(DEVICE)
    given = models.padded(models.tokens(20), models.tokens(13))
    is_real = given["attention_mask"].bool()
    got, wanted = model(**on_device(given)).logits[on_device(is_real)], stock(**given).logits[is_real]
    assert_close(with_gradients(model, got), with_gradients(stock, wanted))
    for options in {}, {"num_beams": 2}:
        assert_close(
            models.generated(model, **on_device(given), **options),
            models.generated(stock, **given, **options),
        )


@pytest.mark.parametrize("family", ["wan", "flux"])
@torch.no_grad()
def test_a_diffusers_model(family):
    pytest.importorskip("diffusers", "0.44")
    from tests.diffusers import models, test_patterns

    given, model = models.arguments(family), test_patterns.patterned(family).to(DEVICE)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(model(**on_device(given))[0], test_patterns.expected(family, given))
