"""Patterned transformers models under tensor parallelism and FSDP2, against the same model in one process."""

import copy
import os
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.distributed import DistributedConfig

import attnspec.hf
from tests.hf.models import assert_close, generated, padded, tokens

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "initializer_range": 0.2,
}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SIZES, num_key_value_heads=4, eos_token_id=None),
    "deepseek": lambda: tf.DeepseekV2Config(
        **SIZES, **LATENT, num_key_value_heads=8, first_k_dense_replace=2, eos_token_id=None
    ),
}
# Together they have every way in which a layer can tell heads apart.
PATTERNS = (
    "global if h in (0, 1, 5) else sinks(2) | local(2 + h); local(2) | random(2, seed=h) with alibi",
    """
    input width, reach, picks, bias, gate
    let near = local(width[h] + reach[h] - reach[0])
    near | links(picks, query_block=4) with score = qk + bias[h, min(i - j, 3)]
    local(1) | top(1 + h % 3) with score = qk * gate[0]
    """,
)
UNIT_PLAN = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
UNIT_PLAN["model.layers.*.self_attn.o_proj"] = "unit_rowwise"


def inputs_for(text):
    if "input" not in text:
        return {}
    generator = torch.Generator().manual_seed(0)
    return {
        "width": torch.tensor([1, 4, 2, 6]),  # for each KV head
        "reach": torch.arange(8),
        "picks": torch.randint(12, (1, 8, 8, 2), generator=generator),
        "bias": torch.randn(8, 4, generator=generator).requires_grad_(),
        "gate": torch.ones(1, requires_grad=True),
    }


def results(model, text, batch):
    """The logits, the gradients of the inputs and of a weight, and what `generate` gives."""
    inputs = inputs_for(text)
    logits = model(**batch, attnspec_inputs=inputs, use_cache=False).logits
    logits[batch["attention_mask"] == 1].sin().mean().backward()
    gradient = model.model.layers[0].input_layernorm.weight.grad
    gradients = [gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient]
    gradients += [x.grad for x in inputs.values() if x.requires_grad]
    model.zero_grad()
    return logits, gradients, generated(model, **batch, attnspec_inputs=inputs, max_new_tokens=4)


def check_split_heads(group, folder, options, texts):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="4")
    warnings.simplefilter("ignore")
    load, batch = tf.AutoModelForCausalLM.from_pretrained, padded(tokens(14), tokens(9))
    whole, split = load(folder), load(folder, distributed_config=DistributedConfig(**options))
    for number, text in enumerate(texts):
        if number:  # the first is the checkpoint's
            attnspec.hf.apply(whole, text), attnspec.hf.apply(split, text)
        assert_close(results(split, text, batch), results(whole, text, batch))


@pytest.mark.parametrize(
    ("family", "changes", "options", "texts"),
    [
        ("llama", {}, {"tp_size": 4}, PATTERNS),
        ("llama", {}, {"tp_size": 2, "fsdp_size": 2}, PATTERNS),
        ("llama", {"num_key_value_heads": 2}, {"tp_size": 4, "tp_plan": UNIT_PLAN}, PATTERNS[:1]),
        ("deepseek", {}, {"tp_size": 4}, PATTERNS[:1]),
    ],
    ids=["4 ranks", "with FSDP2", "replicated KV heads", "latent"],
)
def test_tensor_parallelism_equals_one_process(on_ranks, family, changes, options, texts, tmp_path):
    config = CONFIGS[family]()
    config.update(changes)
    attnspec.hf.apply(tf.AutoModelForCausalLM.from_config(config), texts[0]).save_pretrained(tmp_path)
    on_ranks(4, check_split_heads, tmp_path, options, texts)


def check_stages_and_head_counts(group, folder):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="4")
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    load, ids = tf.AutoModelForCausalLM.from_pretrained, tokens(1, 12)
    whole, staged = load(folder), load(folder, distributed_config=DistributedConfig(pp_size=4))
    for options in (
        {"layout": "local(2); local(4); global"},
        {},
        {"layout": "sinks(1) | local(3)", "streaming": True},
    ):
        attnspec.hf.apply(whole, **options), attnspec.hf.apply(staged, **options)
        assert attnspec.hf.from_config(staged.config) == attnspec.hf.from_config(whole.config)
        cache = attnspec.hf.new_cache(staged)
        chunks = [staged(chunk, cache=cache).logits for chunk in ids.split(8, 1)]
        assert_close(torch.cat(chunks, 1), whole(ids).logits)
        assert_close(generated(staged, ids, max_new_tokens=4), generated(whole, ids, max_new_tokens=4))

    split = attnspec.hf.apply(
        load(folder, distributed_config=DistributedConfig(tp_size=4)), "input w; local(w[h])"
    )
    with pytest.raises(ValueError, match="8 query heads, its 4 KV heads, or 1"):
        split(ids, attnspec_inputs={"w": torch.tensor([2, 5])})
    torch.set_grad_enabled(True)


def test_pipeline_stages_equal_one_process_and_a_ranks_own_heads_are_refused(on_ranks, tmp_path):
    config = CONFIGS["llama"]()
    config.num_hidden_layers = 4
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    on_ranks(4, check_stages_and_head_counts, tmp_path)


def check_heads_of_unknown_rank(group):
    """Some libraries cut the weights themselves, and leave no note of which part a rank has."""
    model, ids = tf.LlamaForCausalLM(CONFIGS["llama"]()), tokens(1, 8)
    for layer in model.model.layers:
        for name, width in ("q_proj", 32), ("k_proj", 16), ("v_proj", 16):
            setattr(layer.self_attn, name, torch.nn.Linear(64, width))
        layer.self_attn.o_proj = torch.nn.Linear(32, 64)
    stock = model(ids).logits
    assert_close(attnspec.hf.apply(model, "global")(ids).logits, stock)
    for text in "local(2 + h)", "global with alibi", "local(1) | random(2)", "global with score = qk * h":
        with pytest.raises(ValueError, match="got 4 of its 8 heads"):
            attnspec.hf.apply(model, text)(ids)


def test_heads_whose_rank_is_unknown_raise(on_ranks):
    on_ranks(1, check_heads_of_unknown_rank)


def albert():
    return attnspec.hf.apply(
        tf.AlbertForMaskedLM(tf.AlbertConfig(embedding_size=16, **SIZES)), "bidirectional; local(2); global"
    )


def latent():
    return attnspec.hf.apply(tf.DeepseekV2ForCausalLM(CONFIGS["deepseek"]()), "local(4)")


def gated():
    text = "input gate; global with score = qk + (gate[b, h, i] - gate[b, h, j])"
    return attnspec.hf.apply(tf.GPT2LMHeadModel(tf.GPT2Config(**SIZES)), text)


def check_mixed_precision(group, build):
    warnings.simplefilter("ignore")
    model, given = build().eval(), {"input_ids": tokens(2, 12)}
    if build is gated:  # bfloat16 has steps of 4 here
        given["attnspec_inputs"] = {"gate": 1000 + torch.rand(2, 8, 12)}
    whole = copy.deepcopy(model)
    for weight in whole.parameters():
        weight.data = weight.data.bfloat16()
    mesh, policy = DeviceMesh.from_group(group, "cpu"), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    layers = [x for x in model.modules() if re.fullmatch(r"\w+(Layer|Block)", type(x).__name__)]
    for module in *layers, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    with torch.no_grad():
        assert torch.equal(model(**given).logits, whole(**given).logits)


@pytest.mark.parametrize("build", [albert, latent, gated])
def test_fsdp2_in_mixed_precision_equals_one_process(on_ranks, build):
    on_ranks(2, check_mixed_precision, build)
