"""After any exception a cache is as it was, or refuses further use."""

from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import attnspec.hf
from tests.hf.models import assert_close, generated, patterned, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
ERRORS = [KeyboardInterrupt, MemoryError]


def fail_in(module, error):
    return module.register_forward_hook(mock.Mock(side_effect=error))


def assert_refused_until_reset(model, cache, ids):
    for use in (
        lambda: model(ids, past_key_values=cache),
        lambda: model.model(ids, past_key_values=cache),
        lambda: model.generate(ids, past_key_values=cache, max_new_tokens=1),
        lambda: cache.crop(-1),
        lambda: cache.reorder_cache(torch.tensor([0])),
    ):
        with pytest.raises(ValueError, match="interrupted or failed half way"):
            use()
    cache.reset()
    parts = [model(part, past_key_values=cache).logits for part in ids.split(5, 1)]
    assert_close(torch.cat(parts, 1), model(ids).logits)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(
    ("family", "place"),
    [
        ("llama", "model.layers.0"),
        ("llama", "model.norm"),
        ("llama", "lm_head"),
        ("jamba", "model.layers.0"),
        ("gemma3", "lm_head"),
    ],
)
def test_a_call_that_fails(family, place, error):
    model, ids = patterned(family), tokens(1, 8)
    cache = model(ids).past_key_values
    with fail_in(model.get_submodule(place), error), pytest.raises(error):
        model(ids, past_key_values=cache)
    assert_refused_until_reset(model, cache, ids)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("method", ["rollback", "reorder"])
def test_a_change_that_fails(method, error):
    model, ids = patterned("llama", "sinks(1) | local(3)", streaming=True), tokens(1, 8)
    cache = model(ids).past_key_values
    with mock.patch.object(cache.stores[1], method, side_effect=error), pytest.raises(error):
        cache.crop(-1) if method == "rollback" else cache.reorder_cache(torch.tensor([0, 0]))
    assert_refused_until_reset(model, cache, ids)


def test_refused_arguments_leave_it_as_it_was():
    model, ids = patterned("llama", "local(3)"), tokens(1, 9)
    cache = attnspec.hf.new_cache(model)
    model.model(ids[:, :8], past_key_values=cache)
    with pytest.raises(ValueError, match="batch of 2"):
        model(tokens(2, 1), past_key_values=cache)
    with pytest.raises(ValueError, match="expected rows"):
        cache.reorder_cache(torch.tensor([4]))
    assert_close(model(ids[:, 8:], past_key_values=cache).logits, model(ids).logits[:, 8:])


def test_an_empty_dynamic_cache_is_filled_in_place():
    model, ids, cache = patterned("mistral", "sinks(1) | local(3)"), tokens(1, 12), DynamicCache()
    parts = [model(part, past_key_values=cache).logits for part in ids.split(5, 1)]
    assert_close(torch.cat(parts, 1), model(ids).logits)
    assert cache.get_seq_length() == 12
    assert_close(
        generated(model, ids, past_key_values=DynamicCache(config=model.config)), generated(model, ids)
    )
