"""What cannot be honoured raises, and names the cause."""

from unittest import mock

import peft
import pytest
import torch
import transformers as tf
from transformers.models.llama import modeling_llama

import attnspec.hf
from attnspec.cli.models import PatternOrModel
from tests.hf import models
from tests.hf.models import eager, padded, patterned, tokens


@pytest.mark.parametrize(
    ("family", "pattern", "cause"),
    [
        ("llama", "bidirectional; global", "causal decoder"),
        ("llama", "cross; global", "is `cross`"),
        ("bert", "cross; global", "is `cross`"),
        ("bert", "local(4)", "start it with `bidirectional`"),
        ("llama", "mamba; global", "layer 0 is `mamba` in the pattern, but an attention layer"),
        ("jamba", "local(4); mamba", "has no attention"),
        ("llama", "global x3", "3 layers"),
        ("llama", "global with sink_logits", "has none"),
        ("longformer", "bidirectional; input part; same(part)", "takes one input"),
    ],
)
def test_patterns_that_do_not_fit(family, pattern, cause):
    with pytest.raises(ValueError, match=cause):
        patterned(family, pattern)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: tf.T5Config(num_layers=1), "is an encoder-decoder"),
        (lambda: tf.BloomConfig(n_layer=1), "attention interface"),
        (lambda: tf.MambaConfig(num_hidden_layers=1), "attention interface"),
        (lambda: tf.FalconConfig(num_hidden_layers=1, alibi=True), "alibi=True"),
        (lambda: tf.HrmTextConfig(**models.SIZES, head_dim=8), "attention modules for"),
    ],
)
def test_models_that_are_not_supported(config, cause):
    with torch.device("meta"):
        model = tf.AutoModel.from_config(config())
    with pytest.raises(ValueError, match=cause):
        attnspec.hf.apply(model, "global")


def test_a_mask_function_of_the_models_own():
    def with_a_prefix(**arguments):
        return tf.masking_utils.create_causal_mask(**arguments, or_mask_function=lambda b, h, i, j: j < 2)

    model = patterned("llama")
    with mock.patch.object(modeling_llama, "create_causal_mask", with_a_prefix):
        for attempt in (lambda: model(tokens(1, 8)), lambda: attnspec.hf.apply(eager("llama"), "global")):
            with pytest.raises(ValueError, match="adds a mask function of its own"):
                attempt()


def test_generate_after_padding():
    batch = {name: x.flip(1) for name, x in padded(tokens(3), tokens(5)).items()}
    with pytest.raises(ValueError, match="pad on the left"):
        patterned("llama").generate(**batch, max_new_tokens=2)


def test_what_is_no_model():
    with pytest.raises(TypeError, match="got Linear"):
        attnspec.hf.apply(torch.nn.Linear(2, 2), "global")
    with pytest.raises(ValueError, match="has no pattern"):
        attnspec.hf.new_cache(eager("llama"))


FILLED = tf.DynamicCache([(torch.zeros(1, 2, 3, 8),) * 2])
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("family", "arguments", "cause"),
    [
        ("llama", {"attention_mask": torch.zeros(1, 1, 8, 8)}, "4-D tensor"),
        ("gemma3", {"attention_mask": torch.zeros(1, 1, 8, 8)}, "4-D tensor"),
        ("bert", {"attention_mask": torch.ones(1, 8, 8)}, "3-D tensor"),
        ("gemma2", {"attention_mask": {"full_attention": None}}, "is a dict"),
        (
            "llama",
            {"attention_mask": torch.ones(1, 9)},
            r"expected \(batch, cached \+ new tokens\) = \(1, 8\)",
        ),
        ("llama", {"attention_mask": torch.full((1, 8), 2)}, "holds 2"),
        ("llama", {"past_key_values": FILLED}, "got a DynamicCache"),
        ("llama", {"cache": FILLED}, "got a DynamicCache"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"attention_mask": torch.zeros(1, 8)}, "additive mask"),
        ("bert", {"attention_mask": torch.tensor([[0.0] * 7 + [-torch.inf]])}, "additive mask"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 3, 7])}, "rise from 0 to the number of new tokens, 8"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 5, 3, 8])}, "rise from 0"),
        ("llama", {"seq_idx": torch.zeros(1, 7, dtype=torch.long)}, "seq_idx has shape"),
        ("longformer", {"attnspec_inputs": {"part": PACKED}}, "takes .'hub'. only"),
        ("longformer", {"attnspec_inputs": {"hub": PACKED}, "global_attention_mask": PACKED}, "twice"),
        ("gpt2", {"encoder_hidden_states": torch.zeros(1, 3, 48)}, "cross-attention"),
        ("jamba", {"position_ids": PACKED}, "pack several documents"),
        ("longformer", {"position_ids": PACKED}, "pack several documents"),
        ("longformer", {"output_attentions": True}, "attention weights"),
    ],
)
def test_arguments_of_forward(family, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        patterned(family)(tokens(1, 8), **arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cache_implementation": "static"}, "cache_implementation='static'"),
        ({"cache_implementation": "offloaded"}, "cache_implementation='offloaded'"),
        ({"past_key_values": FILLED}, "got a DynamicCache"),
    ],
)
def test_arguments_of_generate(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        patterned("llama").generate(tokens(1, 8), max_new_tokens=2, **arguments)


def test_a_scale_that_is_not_the_models():
    with pytest.raises(ValueError, match=r"the pattern says scale=0\.5"):
        patterned("gpt_neo", "global with scale=0.5")


def test_a_score_term_of_the_models_own():
    model = patterned("llama")
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_bias": torch.ones(1)}), with_kwargs=True
    )
    cache = attnspec.hf.new_cache(model)
    with pytest.raises(ValueError, match="attends with `position_bias`"):
        model(tokens(1, 8), past_key_values=cache)
    model.model.layers[1].self_attn._forward_pre_hooks.clear()
    with pytest.raises(ValueError, match="failed half way"):
        model(tokens(1, 1), past_key_values=cache)


def test_a_cache_in_the_wrong_place():
    model, batch = patterned("llama", "local(3)"), padded(tokens(8), tokens(5))
    cache, new = model(**batch).past_key_values, tokens(2, 1)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    with pytest.raises(ValueError, match="another pattern"):
        patterned("llama", "local(4)")(new, mask, past_key_values=cache)
    with pytest.raises(ValueError, match="works only in a model that"):
        eager("llama")(new, mask, past_key_values=cache)
    for changed in (None, mask.flip(0)):
        with pytest.raises(ValueError, match="padding cannot change"):
            model(new, changed, past_key_values=cache)
    with pytest.raises(NotImplementedError, match="cached tokens"):
        model(new, mask, past_key_values=cache).logits.sum().backward()
    model.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="checkpointing cannot use a cache"):
        model(new, past_key_values=attnspec.hf.new_cache(model))


def test_going_round_apply():
    model, ids = patterned("llama", "local(3)"), tokens(1, 8)
    with pytest.raises(ValueError, match="without the call's padding and cache"):
        hidden = model.model.embed_tokens(ids)
        model.model.layers[0](hidden, position_embeddings=model.model.rotary_emb(hidden, ids))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="changed to 'sdpa'"):
        model(ids)


def test_generate_batch_is_refused_and_changes_nothing():
    model = patterned("llama", "local(3)")
    before = model.generation_config.to_dict()
    with pytest.raises(ValueError, match="generate_batch and continuous batching are not supported"):
        model.generate_batch([[3, 4, 5]])
    assert model.generation_config.to_dict() == before


def test_prefix_tuning_is_refused_by_name():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, ids = peft.get_peft_model(patterned("llama", "local(3)"), config), tokens(1, 8)
    for run in model, model.generate:
        with pytest.raises(ValueError, match="prefix tuning is not supported"):
            run(input_ids=ids)
    assert attnspec.hf.remove(model)(input_ids=ids).logits.shape[1] == 8


def test_a_cache_does_not_pass_for_empty():
    model = patterned("llama", "local(3)")
    assert attnspec.hf.new_cache(model).layers[0].keys is None
    cache = model(tokens(1, 8)).past_key_values
    for read in (lambda: cache.layers[0].keys, lambda: cache.layers[1].values, lambda: list(cache)):
        with pytest.raises(ValueError, match="no `keys` or `values`"):
            read()
    with pytest.raises(AttributeError):
        cache.layers[0].keys = torch.zeros(1, 2, 4, 8)


def test_a_model_whose_cache_and_mask_disagree_needs_a_file(tmp_path, capsys):
    model = tf.MoshiForCausalLM(tf.MoshiConfig(**models.GROUPED, sliding_window=5, ffn_dim=32)).eval()
    for read in attnspec.hf.apply, lambda model: attnspec.hf.from_config(model.config):
        with pytest.raises(ValueError, match=r"two readings.*`local\(5\)`. Give a file"):
            read(model)
    model.config.save_pretrained(tmp_path)
    assert PatternOrModel(text="local(5)", model=str(tmp_path)).layouts()[0].model.heads == 6
    attnspec.hf.apply(model, "local(5)")
    assert str(attnspec.hf.from_config(model.config)[0]) == "local(5)"


def test_a_config_whose_text_sizes_transformers_would_not_read():
    config = tf.LlavaConfig(num_hidden_layers=2, num_attention_heads=4)
    with pytest.raises(ValueError, match=r"num_hidden_layers, num_attention_heads at the top.*text_config"):
        attnspec.hf.from_config(config)
