"""Applying, undoing, copying and saving."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers as tf

import attnspec.hf
from attnspec.hf import context
from tests.hf import models
from tests.hf.models import assert_close, eager, generated, padded, patterned, tokens

pytestmark = pytest.mark.usefixtures("no_grad")

PATTERNS = {
    "mistral": "local(2)",
    "gpt_neo": "local(2)",
    "gemma3": "local(2)",
    "jamba": "mamba; local(2)",
    "longformer": "bidirectional; local(2)",
}


@pytest.mark.parametrize("family", PATTERNS)
def test_remove_restores_the_model(family):
    model, ids = eager(family), tokens(1, 16)
    expected = model(ids)[0]
    before = [(type(module), set(vars(module))) for module in model.modules()]
    attnspec.hf.apply(model, attnspec.hf.from_config(model.config))
    attnspec.hf.apply(model, PATTERNS[family])
    assert not torch.allclose(model(ids)[0], expected, atol=0.01)
    attnspec.hf.remove(model)
    assert torch.equal(model(ids)[0], expected)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    if model.can_generate():
        assert_close(generated(model, ids), generated(eager(family), ids))


@pytest.mark.parametrize("family", PATTERNS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_pattern_and_is_its_own_model(family, duplicate):
    model, ids = patterned(family, PATTERNS[family]), tokens(1, 16)
    expected, other = model(ids)[0], duplicate(model)
    assert torch.equal(other(ids)[0], expected)
    if model.can_generate():
        assert_close(generated(other, ids), generated(model, ids))
    attnspec.hf.remove(other)
    assert torch.equal(other(ids)[0], eager(family)(ids)[0])
    assert torch.equal(model(ids)[0], expected)


def test_models_that_share_a_config_stay_apart():
    config, ids = models.CONFIGS["mistral"](), tokens(1, 16)
    first, second = tf.MistralForCausalLM(config), tf.MistralForCausalLM(config)
    expected, settings = second(ids).logits, copy.deepcopy(vars(config))
    attnspec.hf.apply(first, "local(2)")
    assert torch.equal(second(ids).logits, expected)
    assert vars(config) == settings
    assert first.config is first.model.config is first.model.layers[0].self_attn.config


def test_a_refused_pattern_leaves_the_last_one():
    model, ids = patterned("llama", "local(2)"), tokens(1, 16)
    expected = model(ids).logits
    with pytest.raises(ValueError, match="unknown backend"):
        attnspec.hf.apply(model, "global", backend="fast")
    assert torch.equal(model(ids).logits, expected)


def test_a_model_is_freed_without_the_garbage_collector():
    model = patterned("llama", "sinks(1) | local(2)", streaming=True)
    model(tokens(1, 4))
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_an_interrupted_call_leaves_no_context_open():
    model, ids = patterned("llama", "local(4)").train(), tokens(1, 8)
    model.gradient_checkpointing_enable()
    layer = model.model.layers[1]
    for call in model, model.forward:
        with (
            mock.patch.object(layer, "forward", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            call(ids, cache=attnspec.hf.new_cache(model))
        assert layer.gradient_checkpointing and context.current_step() is None


def test_threads_share_a_model():
    model = patterned("llama", "local(4)")
    batches = [padded(tokens(9), tokens(n)) for n in (2, 4, 6, 8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: generated(model, **batch), batches))
    assert_close(results, [generated(model, **batch) for batch in batches])


def test_torch_compile():
    model, batch = patterned("llama", "local(4)"), padded(tokens(12), tokens(7))
    compiled = torch.compile(model, backend="eager")
    for use_cache in (False, True):
        assert_close(compiled(**batch, use_cache=use_cache).logits, model(**batch).logits)
    ids = batch["input_ids"][:1]
    rest = compiled(ids[:, 9:], past_key_values=compiled(ids[:, :9]).past_key_values)
    assert_close(rest.logits, model(ids).logits[:, 9:])


@pytest.mark.parametrize("family", ["mistral", "bert"])
def test_a_whole_graph_with_padding_and_packing(family):
    torch.compiler.reset()
    model = patterned(family, "bidirectional; local(4)" if family == "bert" else "sinks(1) | local(4)")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for lengths in (12, 7), (3, 12):
        batch = padded(*map(tokens, lengths)) | {"position_ids": torch.arange(12)[None] % 10}
        got, expected = compiled(**batch), model(**batch)
        assert_close(got[0], expected[0])
    if family != "bert":
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        step = tokens(2, 1), mask, torch.tensor([[2]])
        assert_close(*(model(*step, past_key_values=out.past_key_values).logits for out in (got, expected)))


@torch.enable_grad()
def test_a_whole_graph_with_gradients_returns_a_cache():
    torch.compiler.reset()
    model = attnspec.hf.apply(tf.LlamaForCausalLM(tf.LlamaConfig(**models.SIZES)))
    ids = tokens(1, 6)
    output = torch.compile(model, backend="aot_eager", fullgraph=True)(ids[:, :5])
    with torch.no_grad():
        assert_close(model(ids[:, 5:], cache=output.past_key_values).logits, model(ids).logits[:, 5:])


def test_the_text_layers_of_a_model_with_a_vision_tower():
    text = tf.LlamaConfig(**models.GROUPED)
    config = tf.LlavaConfig(text_config=text, vision_config=tf.CLIPVisionConfig(**models.VISION))
    config.image_token_id = models.IMAGE_TOKEN
    own = tf.LlavaForConditionalGeneration(config).eval()
    ids = torch.cat([tokens(1, 2), torch.full((1, 9), models.IMAGE_TOKEN), tokens(1, 3)], 1)
    batch = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 12, 12)}
    ours = attnspec.hf.apply(copy.deepcopy(own), attnspec.hf.from_config(config))
    assert_close(generated(ours, **batch), generated(own, **batch))
