"""`output_attentions=True` and word timestamps, against the model's own eager attention."""

import copy

import pytest
import torch
import transformers as tf

import attnspec.hf
from tests.hf.dense import ids, seeing, stock, window
from tests.hf.models import assert_close, eager, padded, patterned, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gpt_neo", "bert"])
def test_a_models_own_pattern_gives_its_own_weights(family):
    batch = padded(tokens(14), tokens(9))
    ours, own = (model(**batch, output_attentions=True) for model in (patterned(family), eager(family)))
    is_real = batch["attention_mask"][:, None, :, None]
    assert len(ours.attentions) > 1
    assert_close(ours.attentions, tuple(x * is_real for x in own.attentions))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_window_in_one_pass_and_in_a_cached_step(family):
    own, text = stock(family), ids(2, 12)
    ours = attnspec.hf.apply(copy.deepcopy(own), "local(4)")
    with seeing(own, window(4)):
        expected = own(text, output_attentions=True).attentions
    first = ours(text[:, :10], output_attentions=True)
    step = ours(text[:, 10:], past_key_values=first.past_key_values, output_attentions=True)
    assert_close(first.attentions, tuple(x[:, :, :10, :10] for x in expected))
    assert_close(step.attentions, tuple(x[:, :, 10:] for x in expected))
    assert ours(text).attentions is None


def test_a_loss_on_the_weights_trains_the_model():
    text, grads = tokens(1, 9), []
    for model in patterned("llama"), eager("llama"):
        with torch.enable_grad():
            model(text, output_attentions=True).attentions[-1].square().sum().backward()
        grads.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    assert_close(*grads)


def test_streaming_joins_the_weights_of_its_sinks():
    text = tokens(1, 12)
    weights = patterned("llama", "sinks(2) | local(4)", streaming=True)(
        text, output_attentions=True
    ).attentions
    assert_close(weights[0][:, :, :6], eager("llama")(text, output_attentions=True).attentions[0][:, :, :6])
    assert (weights[0][0, 0, -1] > 0).nonzero().flatten().tolist() == [0, 1, 8, 9, 10, 11]
    assert_close(weights[0].sum(3), torch.ones(weights[0].shape[:3]))


def test_big_bird_is_refused():
    with pytest.raises(ValueError, match="not supported for BigBird"):
        attnspec.hf.apply(stock("big_bird"))(ids(1, 8), output_attentions=True)


def test_whispers_word_timestamps():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens_ = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = tf.WhisperConfig(
        vocab_size=100, num_mel_bins=8, d_model=32, max_source_positions=30, init_std=0.3, **sizes, **tokens_
    )
    own, sound = tf.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 8, 60)
    own.generation_config.alignment_heads = [[0, 0], [1, 1]]
    own.generation_config.begin_suppress_tokens = None
    own.generation_config._from_model_config = False
    ours = attnspec.hf.apply(copy.deepcopy(own))
    got, expected = (x.generate(sound, max_new_tokens=6, return_token_timestamps=True) for x in (ours, own))
    assert expected["token_timestamps"].unique().numel() > 2
    assert_close(got["token_timestamps"], expected["token_timestamps"])
    assert torch.equal(ours.generate(sound, max_new_tokens=6), expected["sequences"])
