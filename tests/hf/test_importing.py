"""`from_config` and `attnspec import`."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as tf
from typer.testing import CliRunner

import attnspec
import attnspec.hf
from attnspec.cli import build_app
from tests.hf import models

IMAGES = "| ahead(same(image) & where(image[i] > 0))"
FOUR = models.GROUPED | {"num_hidden_layers": 4}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING = FOUR | ALTERNATING | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": models.VOCAB}
PALIGEMMA = {"vision_config": models.VISION | {"model_type": "siglip_vision_model"}, "projection_dim": 48}

# Small configs whose keys mislead, or whose layers cache something other than their keys and values.
SMALL = {
    "stray layer_types": lambda: tf.LlamaConfig(**FOUR, **ALTERNATING),
    "paligemma": lambda: tf.PaliGemmaConfig(text_config=FOUR | {"model_type": "gemma"}, **PALIGEMMA),
    "paligemma2": lambda: tf.PaliGemmaConfig(
        text_config=FOUR | ALTERNATING | {"model_type": "gemma2"}, **PALIGEMMA
    ),
    "gemma3n": lambda: tf.Gemma3nTextConfig(**SHARING, activation_sparsity_pattern=[0.0] * 4),
    "gemma4": lambda: tf.Gemma4Config(
        text_config=SHARING | {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
    ),
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **models.SIZES,
        num_key_value_heads=6,
        kv_lora_rank=10,
        q_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=6,
        first_k_dense_replace=1,
        moe_intermediate_size=8,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
    ),
}
CONFIGS = models.CONFIGS | SMALL


def run_import(folder):
    return CliRunner().invoke(build_app(), ["import", str(folder)])


def eager_model(config):
    torch.manual_seed(0)
    return tf.AutoModel.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (tf.MistralConfig, "model heads=32, kv_heads=8, head_dim=128, d_model=4096; local(4096) x32"),
        (
            lambda: tf.LlamaConfig(sliding_window=64),  # which Llama never reads
            "model heads=32, head_dim=128, d_model=4096; global x32",
        ),
        (tf.GPT2Config, "model heads=12, head_dim=64, d_model=768; global x12"),
        (tf.GPTJConfig, "model heads=16, head_dim=256, d_model=4096; global x28"),
        (tf.BertConfig, "bidirectional; model heads=12, head_dim=64, d_model=768; global x12"),
        (lambda: tf.BertConfig(is_decoder=True), "model heads=12, head_dim=64, d_model=768; global x12"),
        (
            tf.GPTNeoConfig,
            "model heads=16, head_dim=128, d_model=2048; (global; local(256)) with scale=1 x12",
        ),
        (
            lambda: tf.Gemma2Config(query_pre_attn_scalar=64),
            "model heads=8, kv_heads=4, head_dim=256, d_model=2304\n"
            "(local(4096); global) with softcap=50, scale=0.125 x13",
        ),
        (
            tf.Gemma3Config,
            "model heads=8, kv_heads=4, head_dim=256, d_model=2304; input image; layers 26\n"
            f"local(4096) {IMAGES} x5; global {IMAGES}",
        ),
        (
            tf.GptOssConfig,
            "model heads=64, kv_heads=8, head_dim=64, d_model=2880\n"
            "(local(128); global) with sink_logits x18",
        ),
        (
            tf.Llama4Config,
            "model heads=40, kv_heads=8, head_dim=128, d_model=5120; (chunked(8k) x3; global) x12",
        ),
        (
            tf.JambaConfig,
            "model heads=32, kv_heads=8, head_dim=128, d_model=4096; (mamba x4; global; mamba x3) x4",
        ),
        (
            tf.ModernBertConfig,
            "bidirectional; model heads=12, head_dim=64, d_model=768; layers 22; global; local(128) x2",
        ),
        (
            tf.LongformerConfig,
            "bidirectional; model heads=12, head_dim=64, d_model=768; input hub\n"
            "local(512) | global_tokens(hub) x12",
        ),
    ],
)
def test_published_families(config, text):
    config = config()
    before = copy.deepcopy(config)
    layout = attnspec.hf.from_config(config)
    assert all(layer.model.layer_params for layer in layout)
    layers = tuple(replace(layer, model=replace(layer.model, layer_params=None)) for layer in layout)
    assert layers == attnspec.parse(text).layers
    assert config == before


@pytest.mark.parametrize(
    "family",
    [*SMALL, "mistral", "llama4", "gemma3", "gpt_neo", "modernbert", "embedding_gemma"],
)
def test_the_masks_are_those_that_the_model_runs(family):
    config = CONFIGS[family]()
    layout = attnspec.hf.from_config(config)
    types = torch.tensor([[0] * 7 + [1] * 9 + [0] * 2 + [1] * 2 + [0] * 3])
    inputs = {"image": types * (1 + (torch.arange(23) > 16)), "prefix": 1 - types}
    name = {"gemma4": "mm_token_type_ids"}.get(family, "token_type_ids")
    arguments = {name: types} if family in ("gemma3", "gemma4", "paligemma", "paligemma2") else {}
    with torch.no_grad():
        out = eager_model(config)(
            torch.full_like(types, 7), output_attentions=True, use_cache=False, **arguments
        )
    for layer, weights in zip(layout, out.attentions, strict=True):
        mask = attnspec.mask(layer, 23, inputs={name: inputs[name][0] for name in layout.inputs})
        assert (mask == (weights[0, 0] > 0).numpy()).all()


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3n", "gemma4", "gemma3", "gpt_oss", "gpt2"])
def test_the_cache_is_the_models_own(family):
    config = CONFIGS[family]()
    cost = attnspec.cost(str(attnspec.hf.from_config(config)), 20, dtype="float32")
    with torch.no_grad():
        out = eager_model(config)(torch.full((1, 20), 7), use_cache=True)
    (cache,) = {value for value in out.values() if isinstance(value, tf.Cache)}
    expected = [0] * len(cost.layers)
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            held = layer.keys.shape[2]  # between steps, a window lacks the next query's own key
            expected[number] = (layer.keys.nbytes + layer.values.nbytes) // held * (held + layer.is_sliding)
    assert [layer.cache_bytes for layer in cost.layers] == expected


def test_layer_params_count_the_experts_that_a_token_meets():
    config = SMALL["deepseek_v3"]()
    dense, sparse = (sum(x.numel() for x in layer.parameters()) for layer in eager_model(config).layers)
    unused = (8 - 2) * 3 * 48 * 8
    assert [layer.model.layer_params for layer in attnspec.hf.from_config(config)] == [dense, sparse - unused]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda create: partial(create, and_mask_function=lambda b, h, i, j: (i - j) % 3 != 1),
            "neither global",
        ),
        (lambda create: lambda **keywords: create(**keywords) * 2, "masks of their own"),
    ],
)
def test_a_mask_that_cannot_be_said_is_refused(monkeypatch, change, cause):
    llama = tf.models.llama.modeling_llama
    monkeypatch.setattr(llama, "create_causal_mask", change(llama.create_causal_mask))
    with pytest.raises(ValueError, match=cause):
        attnspec.hf.from_config(CONFIGS["llama"]())


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "deepseek_v3"])
def test_an_applied_pattern_is_imported_with_the_models_sizes(tmp_path, family):
    model = eager_model(CONFIGS[family]())
    own = attnspec.hf.from_config(model.config)
    attnspec.hf.apply(model, "model layer_params=1; local(3)").save_pretrained(tmp_path)
    applied = attnspec.hf.from_config(model.config)
    assert [str(layer) for layer in applied] == [f"local(3) {IMAGES * (family == 'gemma3')}".strip()] * 2
    assert [layer.model for layer in applied] == [layer.model for layer in own]
    assert attnspec.parse(run_import(tmp_path).stdout) == applied
    assert attnspec.hf.from_config(attnspec.hf.remove(model).config) == own


def test_big_bird_is_the_example():
    got, expected = attnspec.hf.from_config(tf.BigBirdConfig()), attnspec.load("examples/bigbird.attn")
    assert len(got) == len(expected)
    assert (attnspec.mask(got[3], 1000, head=2) == attnspec.mask(expected[3], 1000, head=2)).all()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (tf.T5Config, "cross-attention"),
        (lambda: tf.MptConfig(n_layers=1), "does not use transformers' attention interface"),
        (lambda: tf.SwinConfig(depths=[1], num_heads=[3]), "cut the sequence into windows"),
    ],
)
def test_an_unknown_family_is_not_guessed(config, cause):
    with pytest.raises(ValueError, match=cause):
        attnspec.hf.from_config(config())


def test_a_name_is_no_config():
    with pytest.raises(TypeError, match=r"AutoConfig\.from_pretrained"):
        attnspec.hf.from_config("gpt2")


def test_the_command_prints_a_file(tmp_path):
    config = models.CONFIGS["gemma2"]()
    config.save_pretrained(tmp_path)
    result = run_import(tmp_path)
    assert result.exit_code == 0
    assert attnspec.parse(result.stdout) == attnspec.hf.from_config(config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "config.json"),
        ([], "cannot load"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "llama", "hidden_act": "unheard_of"}, "unheard_of"),
        ({"model_type": "gptj", "activation_function": "unheard_of"}, "unheard_of"),
        ({"model_type": "llama", "num_hidden_layers": 100_000}, "limit"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}, "attnspec never runs"),
        ({"model_type": "llama", "attnspec": "local(3)"}, "damaged"),
    ],
)
def test_a_config_that_does_not_load_or_build_is_refused_in_one_line(tmp_path, config, cause):
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    result = run_import(tmp_path)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert cause in line
