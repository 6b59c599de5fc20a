"""Importing hybrids, indexers and models of several parts, and the commands' `--model`."""

import json

import pytest
import torch
import transformers as tf
from typer.testing import CliRunner

import attnspec
import attnspec.hf
from attnspec.cli import build_app
from attnspec.compiler.layout import Grid
from tests.hf import models

FOUR = models.GROUPED | {"num_hidden_layers": 4}
LATENT = models.SIZES | {"num_key_value_heads": 6, "kv_lora_rank": 10, "q_lora_rank": 8, "v_head_dim": 6}
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "first_k_dense_replace": 2}
INDEXER = {"index_topk": 5, "index_head_dim": 12, "index_n_heads": 3}
HALVES = {"vocab_size": 64, "d_model": 24, "encoder_layers": 3, "decoder_layers": 2}
HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3, "pad_token_id": 0}
HALVES |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
TOWER = models.VISION | {"image_size": 12}

CONFIGS = {
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(
        **FOUR,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_key_head_dim=4,
        linear_value_head_dim=6,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "lfm2": lambda: tf.Lfm2Config(**FOUR, layer_types=["conv", "full_attention", "conv", "conv"]),
    "nemotron_h": lambda: tf.NemotronHConfig(
        **models.GROUPED | {"num_hidden_layers": 3},
        hybrid_override_pattern="M*-",
        mamba_num_heads=4,
        mamba_head_dim=6,
        n_groups=2,
        ssm_state_size=4,
        chunk_size=8,
    ),
    "falcon_h1": lambda: tf.FalconH1Config(
        **models.GROUPED, mamba_d_ssm=16, mamba_n_heads=4, mamba_d_state=4, mamba_chunk_size=8
    ),
    "minimax": lambda: tf.MiniMaxConfig(**models.GROUPED, num_local_experts=2),
    "deepseek_v32": lambda: tf.DeepseekV32Config(**LATENT, **INDEXER),
    "bart": lambda: tf.BartConfig(**HALVES),
    "whisper": lambda: tf.WhisperConfig(**HALVES, num_mel_bins=4, max_source_positions=10),
    "t5": lambda: tf.T5Config(
        vocab_size=64, d_model=24, d_kv=8, d_ff=8, num_heads=3, num_layers=3, num_decoder_layers=2
    ),
    "gemma3": models.CONFIGS["gemma3"],
}


def built(family):
    torch.manual_seed(0)
    return tf.AutoModel.from_config(CONFIGS[family](), attn_implementation="eager").eval()


def bytes_in(held):
    if isinstance(held, torch.Tensor):
        return held.nbytes * held.is_floating_point()
    if isinstance(held, dict | list):
        return sum(map(bytes_in, held.values() if isinstance(held, dict) else held))
    return bytes_in(vars(held)) if type(held).__name__.endswith(("Cache", "Layer")) else 0


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3_5", [(False, None), (True, 0)] * 2),
        ("lfm2", [(False, 3), (True, 0), (False, 3), (False, 3)]),
        ("nemotron_h", [(False, None), (True, 0), (False, 1)]),
        ("falcon_h1", [(True, None)] * 2),
        ("minimax", [(True, 0), (False, None)]),
        ("deepseek_v32", [(True, 0)] * 2),
    ],
)
def test_layers_and_cache_are_the_models_own(family, kinds):
    """`kinds` has whether each layer attends, and its mixer's span: None for all, and 0 for no mixer."""
    model = built(family).to(torch.bfloat16)
    layout = attnspec.hf.from_config(model.config)
    assert [(layer.attends, layer.mixer.span if layer.mixer else 0) for layer in layout] == kinds
    with torch.no_grad():
        out = model(torch.full((1, 21), 7), use_cache=True)
    (cache,) = {value for value in out.values() if isinstance(value, tf.Cache)}
    assert attnspec.cost(str(layout), 21).cache_bytes == bytes_in(cache)


def test_an_indexer_is_links_and_its_scores_are_counted():
    layout = attnspec.hf.from_config(CONFIGS["deepseek_v32"]())
    assert layout[0].pattern == attnspec.parse("input indices; links(indices, by_slot=true)")[0].pattern
    (figures, _) = attnspec.cost(layout, 20).layers
    assert figures.pairs == sum(min(i + 1, 5) for i in range(20))
    assert figures.choice_flops == 2 * 3 * 12 * (20 * 21 // 2)
    assert figures.attention_flops == figures.choice_flops + 2 * figures.pairs * 6 * (12 + 6)
    assert attnspec.cost(layout, 20, links={"indices": 1}).layers[0].pairs == 20


@pytest.mark.parametrize("family", ["bart", "whisper", "t5"])
def test_each_part_of_an_encoder_decoder(family):
    model = built(family)
    encoder, decoder, cross = (
        attnspec.hf.from_config(model.config, x) for x in ("encoder", "decoder", "cross")
    )
    assert [(len(x), x.causal, x.cross) for x in (encoder, decoder, cross)] == [
        (3, False, False),
        (2, True, False),
        (2, False, True),
    ]
    assert (encoder.model.heads, decoder.model.heads, cross.model.heads) == (3 if family == "t5" else 2, 3, 3)
    assert str(cross[0]) == ("global with scale=1" if family == "t5" else "global")
    last = (model.decoder.block if family == "t5" else model.decoder.layers)[1]
    weights = sum(x.numel() for x in last.parameters())
    assert decoder[1].model.layer_params + cross[1].model.layer_params == weights


def test_an_applied_part_is_imported():
    model = attnspec.hf.apply(built("bart"), decoder="local(3)")
    texts = [str(attnspec.hf.from_config(model.config, part)[0]) for part in ("encoder", "decoder", "cross")]
    assert texts == ["global", "local(3)", "global"]


def test_a_scale_is_the_one_that_attention_is_called_with():
    config = tf.AutoConfig.for_model("openai_privacy_filter", **models.GROUPED, num_local_experts=4)
    assert attnspec.hf.from_config(config)[0].options.scale == 1  # it scales q and k beforehand


def test_a_decoder_with_cross_attention_has_two_parts():
    config = tf.BertConfig(**models.SIZES, is_decoder=True, add_cross_attention=True)
    assert attnspec.hf.from_config(config, "decoder").causal
    assert attnspec.hf.from_config(config, "cross").cross
    with pytest.raises(ValueError, match="no part 'encoder'; expected 'decoder' or 'cross'"):
        attnspec.hf.from_config(config, "encoder")


@pytest.mark.parametrize(
    ("config", "part", "grid"),
    [
        (lambda: tf.ViTConfig(**TOWER | {"image_size": (8, 12)}), None, Grid(("y", "x"), (2, 3), 1)),
        (lambda: tf.Dinov2WithRegistersConfig(**TOWER), None, Grid(("y", "x"), (3, 3), 5)),
        (lambda: tf.YolosConfig(**TOWER | {"image_size": (8, 12)}), None, Grid(("y", "x"), (2, 3), 1)),
        (lambda: tf.VideoMAEConfig(**TOWER, num_frames=4), None, Grid(("t", "y", "x"), (2, 3, 3))),
        (lambda: tf.ViTMAEConfig(**TOWER), None, None),  # it drops and shuffles patches
        (CONFIGS["gemma3"], "vision", Grid(("y", "x"), (3, 3))),
    ],
)
def test_a_vision_encoder_has_its_grid(config, part, grid):
    layout = attnspec.hf.from_config(config(), part)
    assert (layout.grid, layout.causal, str(layout[0])) == (grid, False, "global")


@pytest.fixture
def command(tmp_path):
    def run(family, *arguments):
        CONFIGS[family]().save_pretrained(tmp_path)
        return CliRunner().invoke(build_app(), [*arguments, "--model", str(tmp_path)])

    return run


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_candidate_is_fitted_as_apply_fits_it(command, family):
    text = "model heads=1; local(layer + 2)"
    applied = attnspec.hf.from_config(attnspec.hf.apply(built(family), text).config)
    assert json.loads(command(family, "check", "-e", text, "--json").stdout)["layers"] == [*map(str, applied)]
    (figures,) = json.loads(command(family, "cost", "-e", text, "--seq", "30", "--json").stdout)["costs"]
    assert figures["cache_bytes"] == attnspec.cost(applied, 30).cache_bytes
    own = attnspec.hf.from_config(CONFIGS[family]())
    assert figures["model"]["cache_bytes"] == attnspec.cost(own, 30).cache_bytes > figures["cache_bytes"]


def test_reach_goes_through_the_models_mixers(command):
    figures = json.loads(command("lfm2", "reach", "-e", "local(5)", "--seq", "40", "--json").stdout)
    assert figures["reached"] == 1 + 4 + 3 * 2


def test_reach_takes_text_without_images(command):
    result = command("gemma3", "reach", "-e", "local(5)", "--seq", "40", "--json")
    assert json.loads(result.stdout)["reached"] == 1 + 2 * 4
    assert "`image` is 0" in result.stderr


def test_a_report_starts_with_the_models_own(command, tmp_path):
    pytest.importorskip("matplotlib")
    page = tmp_path / "page.html"
    assert command("deepseek_v32", "report", "-e", "local(3)", "--seq", "16", "-o", str(page)).exit_code == 0
    assert 0 < page.read_text().index("links(indices") < page.read_text().rindex("local(3)")


@pytest.mark.parametrize(
    ("family", "arguments", "cause"),
    [
        ("bart", ["cost"], "give part (--part) as 'encoder' or 'decoder' or 'cross'"),
        ("bart", ["check", "--part", "encoder", "-e", "local(4)"], "start it with `bidirectional`"),
        ("lfm2", ["cost", "--part", "decoder"], "no part 'decoder'"),
        ("lfm2", ["cost", "-e", "global; local(4)"], "only 1 of the model's 4"),
        ("lfm2", ["reach", "--set", "w=4"], "has none"),
    ],
)
def test_what_does_not_fit_is_refused_in_one_line(command, family, arguments, cause):
    result = command(family, *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr.splitlines()[-1]
