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
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"token types for spans.*pass no cache"):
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


class Graphs(list):
    """A backend for `torch.compile` that counts graphs, and gives them to another."""

    def __init__(self, backend="aot_eager"):
        self.backend = backend

    def __call__(self, graph, inputs):
        self.append(graph)
        return torch._dynamo.lookup_backend(self.backend)(graph, inputs)

    def compile(self, function):
        torch.compiler.reset()
        return torch.compile(function, backend=self, fullgraph=True)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_all_steps_are_one_graph(family, no_grad):
    model, text = models.patterned(family, "sinks(1) | local(4); global"), models.tokens(2, 40)
    graphs = Graphs("eager")
    compiled = graphs.compile(model)
    expected = model(text).logits
    for first in compiled, model, compiled:
        cache = first(text[:, :5].clone()).cache
        steps = [compiled(token.clone(), cache=cache) for token in text[:, 5:].split(1, 1)]
        assert_close(torch.cat([step.logits for step in steps], 1), expected[:, 5:])
        assert all(step.cache is cache for step in steps)
    assert len(graphs) == 3  # the prompt's, and the steps' for each class of cache


def test_compiled_generation_with_padding_and_inputs(no_grad):
    model = models.patterned("llama", "input keep; local(3) | where(keep[j] != 0)")
    batch = padded(ids(9), ids(5)) | {"attnspec_inputs": {"keep": torch.arange(9)[None] % 4 == 0}}
    options = {
        "max_new_tokens": 20,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(**batch, **options).logits
    graphs = Graphs("eager")
    model.forward = graphs.compile(model.forward)
    assert_close(model.generate(**batch, **options).logits, expected)
    assert len(graphs) == 2


def test_compiled_steps_that_start_documents_or_only_fill_the_cache(no_grad):
    model, text = models.patterned("llama", "local(6)"), models.tokens(1, 12)
    positions = torch.arange(12)[None] % 7

    def fill(cache):
        for part in slice(0, 5), slice(5, 9):
            model(text[:, part], position_ids=positions[:, part], cache=cache)

    cache = attnspec.hf.new_cache(model)
    Graphs().compile(fill)(cache)
    rest = model(text[:, 9:], position_ids=positions[:, 9:], cache=copy.deepcopy(cache))
    assert_close(rest.logits, model(text, position_ids=positions).logits[:, 9:])


def test_a_compiled_step_is_refused_as_any_other(no_grad):
    model, text = models.patterned("llama", "local(4)"), models.tokens(2, 6)
    compiled = Graphs("eager").compile(model)
    cache = model(text[:, :4]).cache
    with pytest.raises(ValueError, match="the cache holds 2 rows"):
        compiled(text[:1, 4:], cache=cache)
    with pytest.raises(ValueError, match="another pattern"):
        compiled(text[:, 4:], cache=models.patterned("llama", "local(5)")(text).cache)
    copied = pickle.loads(pickle.dumps(cache))
    assert_close(compiled(text[:, 4:], cache=copied).logits, model(text).logits[:, 4:])
    assert (cache.length, copied.length) == (4, 6)


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_graph_reads_the_length_that_its_own_steps_have_made(is_filled, no_grad):
    model, text = models.patterned("llama", "local(4)"), models.tokens(1, 9)

    def steps(cache, tokens):
        lengths = [cache.get_seq_length()]
        for token in tokens.split(1, 1):
            logits = model(token, position_ids=torch.full((1, 1), lengths[-1]), cache=cache).logits
            lengths += cache.length, cache.layers[1].get_seq_length()
        return logits, lengths

    cache = model(text[:, :5]).cache if is_filled else attnspec.hf.new_cache(model)
    compiled = Graphs("eager").compile(steps)
    for start in cache.length, cache.length + 2:
        logits, lengths = compiled(cache, text[:, start : start + 2])
        assert lengths == [start, start + 1, start + 1, start + 2, start + 2]
        assert_close(logits[:, 0], model(text).logits[:, start + 1])


def test_a_prompt_and_its_step_in_one_compiled_function(no_grad):
    model, text = models.patterned("llama", "local(4)"), models.tokens(1, 7)
    torch.compiler.reset()
    both = torch.compile(lambda: model(text[:, 6:], cache=model(text[:, :6]).cache).logits, backend="eager")
    assert_close(both(), model(text).logits[:, 6:])
