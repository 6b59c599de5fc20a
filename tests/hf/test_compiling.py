"""Whole graphs that return a cache, and caches that the caller did not make, or made for no encoder."""

import copy
import pickle

import pytest
import torch
import transformers as tf

import attnspec.hf
from tests.hf import models
from tests.hf.dense import ids, stock
from tests.hf.models import assert_close, padded


def whole_graph(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


def smolvlm(**text):
    """It makes an empty cache before it calls its text layers."""
    config = tf.SmolVLMConfig(text_config=models.GROUPED | text, vision_config=models.VISION, pad_token_id=0)
    return tf.SmolVLMForConditionalGeneration(config).eval()


def hybrid():
    model = smolvlm(model_type="lfm2", layer_types=["conv", "full_attention"], initializer_range=0.2)
    return attnspec.hf.apply(model, "local(4)")


def latent_with_indexer():
    model = stock("deepseek_v32")
    del model.model.layers[1:]
    config = model.config
    config.num_hidden_layers, config.layer_types = 1, config.layer_types[:1]
    config.mlp_layer_types = config.mlp_layer_types[:1]
    return attnspec.hf.apply(model, "input indices; links(indices, by_slot=true) | local(2)")


@pytest.mark.parametrize("build", [hybrid, latent_with_indexer])
def test_a_whole_graphs_cache_goes_on_as_one_pass_does(build, no_grad):
    model = build()
    batch = padded(ids(14), ids(9))
    text, mask = batch.values()
    cache = whole_graph(model)(text[:, :11], attention_mask=mask[:, :11]).cache
    got = model(text[:, 11:], attention_mask=mask, cache=cache).logits
    assert_close(got, model(**batch, use_cache=False).logits[:, 11:])


def test_a_whole_graphs_cache_is_pickled_before_its_first_use(no_grad):
    model, text = models.patterned("llama", "local(4)"), models.tokens(1, 9)
    data = pickle.dumps(whole_graph(model)(text[:, :7]).cache)
    assert b"attnspec.hf" not in data
    assert_close(model(text[:, 7:], cache=pickle.loads(data)).logits, model(text).logits[:, 7:])


def test_a_whole_graphs_cache_has_the_encoders_keys(no_grad):
    model = tf.T5Model(tf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2))
    attnspec.hf.apply(model.eval(), decoder="local(3)", cross="cross; where(abs(j - i) < 4)")
    source, text = padded(ids(9), ids(6)), ids(2, 7)
    states = model.encoder(**source)[0]
    given = {"encoder_hidden_states": states, "encoder_attention_mask": source["attention_mask"]}
    cache = whole_graph(model.decoder)(text[:, :5], **given, return_dict=False)[1]
    got = model.decoder(text[:, 5:], **given | {"encoder_hidden_states": states * 0}, cache=cache)[0]
    assert_close(got, model.decoder(text, **given, use_cache=False)[0][:, 5:])


@pytest.mark.parametrize("name", ["cache", "token_type_ids"])
def test_what_breaks_the_graph_says_so(name):
    model = models.patterned("gemma3_text", "input image; local(4) | ahead(same(image))")
    value = tf.DynamicCache() if name == "cache" else torch.zeros(1, 5, dtype=torch.int64)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"a cache or token types.*use_cache=False"):
        whole_graph(model.model)(ids(1, 5), **{name: value})


def test_checkpointing_where_the_model_makes_a_cache_itself():
    own, text = smolvlm(model_type="llama").train(), ids(2, 9)
    ours = attnspec.hf.apply(copy.deepcopy(own))
    ours.gradient_checkpointing_enable()
    for model in own, ours:
        model(text, labels=text).loss.backward()
    assert_close(*([x.grad for x in model.model.text_model.parameters()] for model in (ours, own)))
    with pytest.raises(ValueError, match="checkpointing cannot use a cache"):
        ours(text, cache=tf.DynamicCache())


def test_an_encoder_decoder_takes_an_empty_dynamic_cache(no_grad):
    model, text = attnspec.hf.apply(stock("whisper"), decoder="local(3)"), ids(1, 7)
    sound = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    cache = tf.DynamicCache()
    parts = [model(sound, decoder_input_ids=part, cache=cache).logits for part in text.split([5, 2], 1)]
    assert_close(torch.cat(parts, 1), model(sound, decoder_input_ids=text, use_cache=False).logits)
    expected, cache = model.generate(sound, max_new_tokens=5), tf.DynamicCache()
    for _ in range(2):  # as for the segments of a long sound
        assert_close(model.generate(sound, max_new_tokens=5, cache=cache), expected)
