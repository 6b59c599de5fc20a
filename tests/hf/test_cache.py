"""After any exception a cache is as it was, or refuses further use."""

from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import attnspec.hf
from tests.hf.models import assert_close, eager, generated, padded, patterned, tokens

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


@pytest.mark.parametrize("family", ["llama", "jamba"])
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 4}], ids=str)
def test_samples_of_one_prompt_run_it_once_and_share_its_keys(family, options):
    batch = padded(tokens(100), tokens(80))
    options = options | {"num_return_sequences": 4, "max_new_tokens": 3, "output_hidden_states": True}
    results, rows = [], []
    for model in patterned(family), eager(family):
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
        torch.manual_seed(0)
        results.append(model.generate(**batch, **options, return_dict_in_generate=True))
    assert rows == [2, 8, 8, 8, 8, 8]
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_close(*(x.hidden_states[0][-1][:, -1] for x in results))
    one_each = patterned(family).generate(**batch, max_new_tokens=3, return_dict_in_generate=True)
    assert results[0].past_key_values.stores[0].nbytes < 2 * one_each.past_key_values.stores[0].nbytes


def test_samples_go_on_from_the_cache_of_their_prompt():
    model, text = patterned("llama"), tokens(1, 20)
    results = []
    for cache in model(text[:, :15]).past_key_values, None:
        torch.manual_seed(0)
        results.append(generated(model, text, cache=cache, do_sample=True, num_return_sequences=3))
    assert_close(*results)
