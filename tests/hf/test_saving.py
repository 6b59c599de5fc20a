"""A checkpoint runs the pattern that it was saved under, or does not load."""

import gc
import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers as tf
from peft.utils.hotswap import hotswap_adapter

import attnspec.hf
from attnspec.hf import loading
from tests.hf.models import GROUPED, assert_close, eager, generated, patterned, tokens
from tests.hf.test_cache import fail_in
from tests.hf.test_lifecycle import PATTERNS

IDS = torch.arange(3, 19)[None]


def lora():
    return peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("family", PATTERNS)
def test_saved_loaded_removed_and_saved_plain(family, tmp_path, no_grad):
    model = patterned(family, PATTERNS[family])
    model.save_pretrained(tmp_path)
    for options in ({"attn_implementation": "eager"}, {"attn_implementation": None}, {}):
        loaded = type(model).from_pretrained(tmp_path, **options)
        assert_close(loaded(IDS)[0], model(IDS)[0])
    if model.can_generate():
        assert_close(generated(loaded, IDS), generated(model, IDS))
    attnspec.hf.remove(loaded).save_pretrained(tmp_path)
    assert "attnspec" not in (tmp_path / "config.json").read_text()
    plain = type(model).from_pretrained(tmp_path)
    assert loaded.config.get_text_config()._attn_implementation == plain.config._attn_implementation
    assert_close([loaded(IDS)[0], plain(IDS)[0]], [eager(family)(IDS)[0]] * 2)


def test_the_stored_form_and_other_ways_to_load_it(tmp_path, no_grad):
    model = patterned("llama", "sinks(1) | local(2)", streaming=True)
    model.save_pretrained(folder := tmp_path / "model")
    tf.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    assert stored["attnspec"] == {"pattern": "sinks(1) | local(2) x2", "streaming": True}
    assert "`import attnspec.hf`" in stored["attn_implementation"]
    tf.AutoConfig.from_pretrained(folder).to_json_file(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == stored
    config = tf.AutoConfig.from_pretrained(folder)
    built, removed = tf.AutoModel.from_config(config), tf.LlamaModel(config)
    built.load_state_dict(model.model.state_dict())
    attnspec.hf.remove(removed)
    offloading = {
        "model.embed_tokens": "cpu",
        "model.rotary_emb": "cpu",
        "model.norm": "cpu",
        "lm_head": "cpu",
    }
    offloading |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    for body in (
        built,
        tf.AutoModel.from_pretrained(folder),
        tf.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="sdpa").model,
        tf.AutoModelForCausalLM.from_pretrained(folder, device_map=offloading, offload_folder=tmp_path).model,
    ):
        assert_close(body(IDS)[0], model.model(IDS)[0])
    assert b"attnspec.compiler" not in pickle.dumps(model)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_plain_config_keeps_the_stored_pattern(family, tmp_path, no_grad):
    model, load = patterned(family, "local(2)"), tf.AutoModelForCausalLM.from_pretrained
    model.save_pretrained(tmp_path / "patterned")
    eager(family).save_pretrained(tmp_path / "plain")
    plain = tf.AutoConfig.from_pretrained(tmp_path / "plain")
    for loaded in (
        load(tmp_path / "patterned", config=plain),
        load(tmp_path, subfolder="patterned", config=plain, output_loading_info=True)[0],
        type(model).from_pretrained(tmp_path / "patterned", config=str(tmp_path / "plain")),
    ):
        assert_close(loaded(IDS).logits, model(IDS).logits)
    # The caller's config is as it was, and one that names a pattern decides.
    assert_close(load(tmp_path / "plain", config=plain)(IDS).logits, eager(family)(IDS).logits)
    other = patterned(family, "local(3)")
    assert_close(load(tmp_path / "patterned", config=other.config)(IDS).logits, other(IDS).logits)


def test_the_pattern_of_an_inner_part(tmp_path, no_grad):
    model = eager("llama")
    for change in (lambda body: attnspec.hf.apply(body, "local(2)"), attnspec.hf.remove):
        change(model.model)
        model.save_pretrained(tmp_path)
        assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    "entry",
    [
        None,
        "local(2)",
        {"pattern": "locl(2)", "streaming": False},
        {"pattern": "local(2)", "streaming": "no"},
        {"pattern": "local(2)", "streaming": False, "more": 1},
    ],
)
def test_a_damaged_entry(entry, tmp_path):
    patterned("llama", "local(2)").save_pretrained(tmp_path)
    edit(tmp_path / "config.json", attnspec=entry)
    with pytest.raises(ValueError, match=r'"attnspec" .* is damaged'):
        tf.AutoModel.from_pretrained(tmp_path)


@pytest.fixture
def adapted(tmp_path):
    """A model under a pattern with an adapter. Its plain base and the adapter are saved."""
    eager("llama").save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(attnspec.hf.apply(base, "local(2)"), lora()).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_an_adapter_brings_its_pattern(adapted, tmp_path, no_grad):
    folder, expected = str(tmp_path / "adapter"), adapted(IDS).logits
    injected, existing = eager("llama"), peft.get_peft_model(eager("llama"), lora())
    injected.load_adapter(folder)
    injected.save_pretrained(tmp_path / "again")
    existing.load_adapter(folder, "default")
    hotswap_adapter(swapped := peft.get_peft_model(eager("llama"), lora()), folder, "default")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    for model in (
        injected,
        existing,
        swapped,
        peft.PeftModel.from_pretrained(eager("llama"), folder),
        peft.PeftModel.from_pretrained(patterned("llama", "local(2)"), tmp_path / "again"),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        tf.AutoModelForCausalLM.from_pretrained(folder),
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        assert_close(model(IDS).logits, expected)
    with pytest.raises(ValueError, match="was saved under the attnspec pattern"):
        peft.PeftModel.from_pretrained(patterned("llama", "local(3)"), folder)
    attnspec.hf.remove(existing).save_pretrained(folder)
    assert "attnspec" not in (tmp_path / "adapter" / "adapter_config.json").read_text()


@pytest.mark.parametrize("pattern", [None, "local(5)"])
def test_an_adapter_overrules_its_bases_stored_pattern(pattern, tmp_path, no_grad):
    load, folder = tf.AutoModelForCausalLM.from_pretrained, str(tmp_path / "adapter")
    patterned("llama", "local(2)").save_pretrained(tmp_path / "base")
    base = load(tmp_path / "base")
    base = attnspec.hf.apply(base, pattern) if pattern else attnspec.hf.remove(base)
    model = peft.get_peft_model(base, lora()).eval()
    model.save_pretrained(folder)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    for other in loaded, load(folder):
        assert_close(other(IDS).logits, model(IDS).logits)
    assert attnspec.hf.from_config(loading.load_config(folder)) == attnspec.hf.from_config(base.config)

    # A pattern that the user has applied stays, and so does one that an adapter has been loaded under.
    with pytest.raises(ValueError, match="was saved under"):
        peft.PeftModel.from_pretrained(attnspec.hf.apply(load(tmp_path / "base"), "local(2)"), folder)
    peft.get_peft_model(load(tmp_path / "base"), lora()).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="was saved under"):
        peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "other").load_adapter(
            folder, "second"
        )


def test_an_adapter_that_fails_to_load_leaves_no_pattern(adapted, tmp_path):
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**GROUPED | {"hidden_size": 24}))
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert str(attnspec.hf.from_config(model.config)[0]) == "global"


@pytest.mark.parametrize("kept", [[1], [1, 0]])
def test_layers_that_change_need_their_pattern_anew(kept, tmp_path, no_grad):
    model = patterned("llama", "local(2); global")
    model.model.layers = torch.nn.ModuleList(model.model.layers[number] for number in kept)
    model.config.num_hidden_layers = len(kept)
    for use in lambda: model(IDS, use_cache=False), lambda: model.save_pretrained(tmp_path):
        with pytest.raises(ValueError, match="have changed since it got its pattern"):
            use()
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = number
    attnspec.hf.apply(model, "local(3)").save_pretrained(tmp_path)
    assert_close(tf.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_an_adapter_that_replicates_layers(tmp_path, no_grad):
    config = peft.LoraConfig(
        target_modules=["q_proj"], layer_replication=[(0, 2), (1, 2)], task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(patterned("llama", "local(2); global"), config).eval()
    with pytest.raises(ValueError, match="apply again"):
        model(IDS, use_cache=False)
    attnspec.hf.apply(model, "local(2); global; local(3)").save_pretrained(tmp_path)
    injected = eager("llama")
    injected.load_adapter(str(tmp_path))
    for loaded in peft.PeftModel.from_pretrained(eager("llama"), tmp_path), injected:
        assert_close(loaded(IDS).logits, model(IDS).logits)


def test_a_merged_model_outlives_its_wrapper(no_grad):
    model = peft.get_peft_model(patterned("llama", "local(2)"), lora()).merge_and_unload()
    gc.collect()
    assert_close(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)


def test_a_cache_knows_that_a_call_through_peft_failed(adapted, no_grad):
    cache = adapted(IDS).past_key_values
    with fail_in(adapted.lm_head, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        adapted(IDS, past_key_values=cache)
    with pytest.raises(ValueError, match="failed half way"):
        adapted(IDS, past_key_values=cache)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: peft.get_peft_model(model, lora())])
def test_trainer_resumes_under_the_pattern(wrap, tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(2, 12)]
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
    models = wrap(patterned("llama", "local(2)")), wrap(eager("llama"))
    for model, start in zip(models, (None, str(tmp_path / "checkpoint-1")), strict=True):
        tf.Trainer(model, tf.TrainingArguments(tmp_path, **options), train_dataset=data).train(start)
    assert_close(*(model.eval()(IDS).logits for model in models))


WITHOUT_ATTNSPEC = """
import sys, peft, pytest, transformers as tf
load = tf.AutoModelForCausalLM.from_pretrained
for attempt in (
    *(lambda name=name: load(name) for name in ("llama", "gemma3", "gpt_neo", "adapter")),
    *(lambda name=name: load(name, attn_implementation="eager") for name in ("llama", "gemma3")),
    lambda: peft.PeftModel.from_pretrained(load("base"), "adapter"),
    lambda: load("base").load_adapter("adapter"),
):
    with pytest.raises(ValueError, match="`import attnspec.hf` before you load them"):
        attempt()
assert "attnspec" not in sys.modules
import attnspec.hf
attnspec.hf.new_cache(peft.PeftModel.from_pretrained(load("base"), "adapter"))
"""


def test_nothing_loads_without_attnspec(adapted, tmp_path):
    for family in ("llama", "gemma3", "gpt_neo"):
        patterned(family, "local(2)").save_pretrained(tmp_path / family)
    subprocess.run([sys.executable, "-c", WITHOUT_ATTNSPEC], cwd=tmp_path, check=True)
