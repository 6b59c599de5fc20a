"""Patterned models under PEFT and sentence-transformers, and wherever else `forward` is called directly."""

import copy
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers as tf

import attnspec.hf
from tests.hf import models
from tests.hf.dense import seeing, window
from tests.hf.models import assert_close, eager, padded, patterned, tokens

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    ),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("pattern_first", [False, True])
def test_an_adapter_trains_as_on_the_plain_model_under_a_mask(adapter, pattern_first):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, ADAPTERS[adapter]()).eval()

    def results(model):
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        return output.logits, [weight.grad for weight in model.parameters() if weight.requires_grad]

    ids, base = tokens(2, 12), eager("llama")
    ours = (
        adapted(patterned("llama", "local(3)"))
        if pattern_first
        else attnspec.hf.apply(adapted(eager("llama")), "local(3)")
    )
    own = adapted(base)
    with seeing(base, window(3)):
        assert_close(results(ours), results(own))


def test_sentence_transformers_encodes(tmp_path, tokenizer):
    from sentence_transformers import SentenceTransformer

    config = tf.BertConfig(**models.SIZES | {"vocab_size": 256}, initializer_range=0.2)
    tf.BertModel(config).save_pretrained(tmp_path / "bert")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = "!"
    tokenizer.save_pretrained(tmp_path / "bert")
    own = SentenceTransformer(
        str(tmp_path / "bert"), device="cpu", model_kwargs={"attn_implementation": "eager"}
    )
    texts = ["a short text", "and one that is a good deal longer than it"]
    dense = own.encode(texts)
    with seeing(own[0].auto_model, lambda path, i, j: (i - j).abs() <= 2):
        expected = own.encode(texts)
    assert abs(expected - dense).max() > 0.01

    ours = attnspec.hf.apply(copy.deepcopy(own), "bidirectional; local(4)")
    attnspec.hf.apply(own[0].auto_model, "bidirectional; local(4)")
    own.save(str(tmp_path / "saved"))
    for model in ours, own, SentenceTransformer(str(tmp_path / "saved"), device="cpu"):
        assert_close(model.encode(texts), expected)


@pytest.mark.parametrize("family", ["llama", "gemma3", "jamba"])
def test_forward_is_the_same_as_a_call(family, no_grad):
    model, batch = patterned(family, "local(3)"), padded(tokens(9), tokens(5))
    for module in model, model.model:
        assert_close(module.forward(**batch)[0], module(**batch)[0])
    ids = tokens(1, 9)
    cache = model.forward(ids[:, :6]).past_key_values
    assert_close(model.forward(ids[:, 6:], cache=cache).logits, model(ids).logits[:, 6:])
    other = eager(family)  # its class has the wrapper too
    assert not torch.allclose(other.forward(ids).logits, model.forward(ids).logits, atol=0.01)


def test_a_compiled_forward(no_grad):
    torch.compiler.reset()
    model, batch = patterned("llama", "local(3)"), padded(tokens(9), tokens(5))
    expected = model(**batch).logits
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    assert_close([model(**batch).logits, model.forward(**batch).logits], [expected] * 2)


def test_forward_of_an_offloaded_model(tmp_path, no_grad):
    eager("llama").model.save_pretrained(tmp_path)
    devices = {
        "embed_tokens": "cpu",
        "rotary_emb": "cpu",
        "norm": "cpu",
        "layers.0": "cpu",
        "layers.1": "disk",
    }
    model = tf.AutoModel.from_pretrained(tmp_path, device_map=devices, offload_folder=tmp_path)
    ids = tokens(1, 9)
    assert_close(
        attnspec.hf.apply(model, "local(3)").forward(ids)[0], patterned("llama", "local(3)").model(ids)[0]
    )


def test_forward_of_a_pickle_in_a_new_process(tmp_path, no_grad):
    model, ids = patterned("bert", "bidirectional; local(4)"), tokens(1, 9)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps((model, ids, model(ids)[0])))
    program = (
        "import pickle, torch; model, ids, expected = pickle.load(open('model.pkl', 'rb')); "
        "torch.testing.assert_close(model.forward(ids)[0], expected)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
