"""A document gives the same result alone, padded, packed, and decoded through a cache."""

import itertools
from functools import partial

import pytest
import torch

import attnspec

TEXTS = ["mamba x2", "local(3) | sinks(1) with sink_logits; mamba; global"]
close = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4)


@pytest.fixture(params=TEXTS)
def model(request):
    model = attnspec.build(request.param, d_model=16, heads=4, kv_heads=2)
    for name, parameter in model.named_parameters():
        # A new mixer's state adds too little to its output for a wrong one to show.
        if name.endswith(("dt_proj.bias", "x_proj.weight", "sink_logits")):
            torch.nn.init.normal_(parameter)
    return model


def messy_batch(length=24):
    """Padding on the left, on the right, in the middle and everywhere, which holds NaN."""
    mask = torch.ones(4, length, dtype=torch.long)
    mask[0, :5] = mask[1, -4:] = mask[2, 2::3] = mask[3] = 0
    ids = (torch.rand(4, length) < 0.2).cumsum(1) % 2
    hidden = torch.randn(4, length, 16).masked_fill(mask[..., None] == 0, torch.nan)
    return hidden, {"attention_mask": mask, "document_ids": ids}


def each_alone(model, hidden, attention_mask, document_ids):
    out = torch.zeros_like(hidden)
    for row in range(len(hidden)):
        real = attention_mask[row].nonzero()[:, 0].tolist()
        for _, slots in itertools.groupby(real, document_ids[row].tolist().__getitem__):
            slots = list(slots)
            out[row, slots] = model(hidden[row, slots][None])[0]
    return out


def test_padded_or_packed_equals_alone(model):
    hidden, call = messy_batch()
    weights = torch.randn_like(hidden)
    results = []
    for run in (model, partial(each_alone, model)):
        out = run(hidden.requires_grad_(), **call)
        results.append((out, torch.autograd.grad((out * weights).sum(), [hidden, *model.parameters()])))
    close(*results, atol=1e-4)


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize("cuts", [[10, 11, 12, 18], [1, 2, 3], [22]])
@pytest.mark.parametrize("names", [(), ("attention_mask",), ("attention_mask", "document_ids")])
@torch.no_grad()
def test_cached_equals_whole(model, names, cuts, depth):
    hidden, call = messy_batch()
    hidden = hidden if names else torch.randn_like(hidden)
    cache = model.new_cache(rollback=depth)
    parts = [
        model(hidden[:, slots], cache=cache, **{name: call[name][:, slots] for name in names})
        for slots in torch.arange(24).tensor_split(cuts)
    ]
    close(torch.cat(parts, 1), model(hidden, **{name: call[name] for name in names}))
    assert cache.length == 24


@pytest.mark.parametrize("kept", [0, 2, 12])
@torch.no_grad()
def test_rollback_and_reorder(model, kept):
    hidden, call = messy_batch()
    wrong, wrong_call = messy_batch()
    cache = model.new_cache(rollback=4)
    first = {name: torch.cat([x[:, :kept], wrong_call[name][:, 6:10]], 1) for name, x in call.items()}
    model(torch.cat([hidden[:, :kept], wrong[:, 6:10]], 1), cache=cache, **first)
    with pytest.raises(ValueError, match="cannot roll back 5"):
        cache.rollback(5)
    cache.rollback(1)
    cache.reorder(rows := torch.tensor([2, 0, 0]))
    cache.rollback(3)
    rest = model(hidden[rows, kept:], cache=cache, **{name: x[rows, kept:] for name, x in call.items()})
    close(rest, model(hidden, **call)[rows, kept:])


@torch.no_grad()
def test_a_mamba_state_does_not_grow():
    model, sizes = attnspec.build("mamba", 16, 2), []
    cache = model.new_cache(rollback=2)
    for length in (5, 1, 20):
        model(torch.randn(1, length, 16), cache=cache)
        sizes.append(cache.nbytes)
    assert sizes == [3 * (32 * (4 + 16) * 4 + 16)] * 3


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was():
    model = attnspec.build("input x; mamba; global; same(x)", 16, 2)
    hidden, x = torch.randn(2, 6, 16), torch.randint(2, (2, 6))
    cache = model.new_cache()
    model(hidden[:, :4], inputs={"x": x[:, :4]}, cache=cache)
    good = {"hidden": hidden[:, 4:], "inputs": {"x": x[:, 4:]}, "cache": cache}
    for change, message in [
        ({"inputs": None}, "missing inputs"),
        ({"inputs": {"x": x}}, "has shape"),
        ({"document_ids": x}, "has shape"),
        ({"hidden": hidden[:1, 4:], "inputs": {"x": x[:1, 4:]}}, "holds 2 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**good | change)
    close(model(**good), model(hidden, inputs={"x": x})[:, 4:])


@torch.no_grad()
def test_a_cache_that_a_failure_left_uneven_is_refused():
    model = attnspec.build("mamba; global | ahead(sinks(4))", 16, 2)
    model(token := torch.randn(1, 1, 16), cache=(cache := model.new_cache()))
    for message in ("`ahead` works within one call", "start a new cache"):
        with pytest.raises(ValueError, match=message):
            model(token, cache=cache)


def test_gradients_through_cached_tokens_are_refused(model):
    cache = model.new_cache()
    model(torch.randn(1, 4, 16), cache=cache)
    with pytest.raises(NotImplementedError, match="train without a cache"):
        model(torch.randn(1, 1, 16), cache=cache).sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bfloat16_decodes(model, autocast):
    hidden, call = messy_batch(8)
    expected = model(hidden, **call)
    if not autocast:
        model, hidden = model.bfloat16(), hidden.bfloat16()
    cache = model.new_cache()
    with torch.autocast("cpu", enabled=autocast):
        parts = [
            model(hidden[:, slots], cache=cache, **{name: x[:, slots] for name, x in call.items()})
            for slots in (slice(6), slice(6, 8))
        ]
    assert (torch.cat(parts, 1) - expected).norm() < 0.03 * expected.norm()
