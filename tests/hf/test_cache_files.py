"""A patterned model's cache, read, cut, saved and loaded."""

import pytest
import torch

import attnspec.hf
from examples.snapkv import snap
from tests.hf.dense import ids, seeing, stock
from tests.hf.models import assert_close, generated, padded, patterned, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.safetensors"


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "falcon_h1", "deepseek_v32", "gemma3n_text"])
def test_a_loaded_cache_goes_on_as_the_saved_one(family, path):
    model, batch = attnspec.hf.apply(stock(family)), padded(ids(13), ids(7))
    cache = attnspec.hf.new_cache(model, rollback=2)
    model(**batch, past_key_values=cache)
    cache.save(path)
    more = torch.cat([batch["input_ids"][:, -2:], ids(2, 3)], 1)
    mask = torch.cat([batch["attention_mask"], torch.ones(2, 3).long()], 1)
    logits = []
    for each in cache, attnspec.hf.load_cache(model, path):
        each.crop(-2)
        logits.append(model(more, attention_mask=mask, past_key_values=each).logits)
    assert torch.equal(*logits)


@pytest.mark.parametrize("streaming", [False, True])
def test_generate_from_a_saved_prompt(streaming, path):
    model, text = patterned("llama", "sinks(2) | local(5)", streaming=streaming), tokens(1, 20)
    model(text[:, :15]).past_key_values.save(path)
    cache = attnspec.hf.load_cache(model, path)
    assert_close(generated(model, text, past_key_values=cache), generated(model, text))
    with pytest.raises(ValueError, match="another pattern"):
        attnspec.hf.load_cache(patterned("llama", "sinks(2) | local(5)", streaming=not streaming), path)


def test_read_gives_the_keys_of_the_models_own_cache():
    own, text = stock("llama"), ids(2, 9)
    layer = own(text).past_key_values.layers[1]
    k, v, held = attnspec.hf.apply(own)(text).past_key_values.read(1)
    assert_close((k, v), (layer.keys, layer.values))
    assert held.all()


def test_later_tokens_do_not_see_what_was_dropped():
    own, text = stock("llama"), ids(1, 12)
    with seeing(own, lambda path, i, j: (i < 8) | (j % 2 == 0) | (j >= 8) | (".0." not in path)):
        expected = own(text).logits[:, 8:]
    cache = attnspec.hf.apply(own)(text[:, :8]).past_key_values
    cache.drop(0, cache.read(0)[2] & (torch.arange(8) % 2 == 1))
    assert_close(own(text[:, 8:], past_key_values=cache).logits, expected)


def test_streaming_refuses_to_drop():
    cache = patterned("llama", "sinks(2) | local(5)", streaming=True)(tokens(1, 9)).past_key_values
    with pytest.raises(ValueError, match="streaming=True"):
        cache.read(0)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "gemma3n_text"])
def test_with_fewer_bits_chunks_and_a_saved_cache_equal_one_pass(family, path):
    text = ids(2, 12)
    exact = attnspec.hf.apply(stock(family).double(), "local(6)")
    # In float64, since the model's own rounding errors would now and then tip a number over to the next step.
    model = attnspec.hf.apply(stock(family).double(), "local(6) with key_bits=8, value_bits=4")
    for each in exact, model:
        each.set_experts_implementation("eager")
    whole = model(text, use_cache=False).logits
    assert not torch.allclose(whole, exact(text).logits, atol=1e-4)
    model(text[:, :8]).past_key_values.save(path)
    cache = attnspec.hf.load_cache(model, path)
    logits = [model(part, past_key_values=cache).logits for part in text[:, 8:].split([1, 3], 1)]
    assert_close(torch.cat(logits, 1), whole[:, 8:])


def test_the_snapkv_example():
    model, text = patterned("llama"), tokens(1, 60)
    whole = snap(model, text, keep=59, window=4)
    assert_close(generated(model, text, cache=whole), generated(model, text))
    held = snap(model, text, keep=20, window=4).read(1)[2]
    assert held.sum(2).tolist() == [[20, 20]] and held[..., -4:].all()
