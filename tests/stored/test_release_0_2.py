"""Files saved with release 0.2 open with the same meaning. `0.2/expected.pt` has their inputs and outputs.

Users hold files like these, so they are never made again: a change that cannot open one needs a migration.
"""

import io
import pickle
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import attnspec
import attnspec.hf
import attnspec.op

HERE = Path(__file__).parent / "0.2"
EXPECTED = torch.load(HERE / "expected.pt")
QKV = [EXPECTED[name] for name in "qkv"]
INPUTS = EXPECTED["inputs"]
IDS = EXPECTED["ids"]


def saved_again(value):
    """Returns `value` as it opens after today's code has saved it."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.fixture(params=["as stored", "saved again"])
def unpickle(request):
    def load(name):
        value = torch.load(HERE / name, weights_only=False)
        return value if request.param == "as stored" else saved_again(value)

    return load


def outputs(stack, qkv=QKV, table=INPUTS["table"]):
    return [layer(*qkv, inputs={**INPUTS, "table": table}) for layer in stack]


def gradients(function):
    """Returns the gradients of `function(q, k, v, table)` with respect to all four."""
    leaves = [tensor.clone().requires_grad_() for tensor in (*QKV, INPUTS["table"])]
    return torch.autograd.grad(function(*leaves).square().sum(), leaves)


def decoded_logits(model):
    """Returns the logits of a prompt, and then of one token at a time with the model's cache."""
    step = model(IDS[:, :7], use_cache=True)
    logits = [step.logits]
    for token in IDS[:, 7:].split(1, dim=1):
        step = model(token, past_key_values=step.past_key_values)
        logits.append(step.logits)
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
def test_a_pattern_file(backend):
    assert_close(outputs(attnspec.compile(EXPECTED["text"], backend=backend)), EXPECTED["stack"])


def test_a_layout():
    layout = pickle.loads((HERE / "layout.pkl").read_bytes())
    parsed = attnspec.parse(EXPECTED["text"])
    assert layout == parsed == attnspec.parse(str(layout))
    assert hash(layout) == hash(parsed)
    assert len(attnspec.compile(layout, layers=8)) == 8
    assert_close(outputs(attnspec.compile(layout)), EXPECTED["stack"])


def test_a_stack(unpickle):
    stack = unpickle("stack.pt")
    assert_close(outputs(stack), EXPECTED["stack"])

    fresh = attnspec.compile(EXPECTED["text"], backend="reference")
    assert_close(
        gradients(lambda q, k, v, table: sum(outputs(stack, (q, k, v), table))),
        gradients(lambda q, k, v, table: sum(outputs(fresh, (q, k, v), table))),
        atol=1e-4,
        rtol=1e-5,
    )


def test_a_prepared_batch(unpickle):
    layer = attnspec.compile(EXPECTED["text"])[2]
    assert_close(layer(*QKV, batch=unpickle("batch.pt")), EXPECTED["batch"])
    assert_close(layer(*QKV, document_ids=EXPECTED["document_ids"]), EXPECTED["batch"])


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_cache_goes_on_decoding(unpickle, chunk):
    cache = unpickle("cache.pt")
    assert cache.length == 20
    layer = attnspec.compile(EXPECTED["cache_text"])[0]
    steps = zip(*(tensor[:, :, 20:].split(chunk, dim=2) for tensor in QKV), strict=True)
    assert_close(torch.cat([layer(*step, cache=cache) for step in steps], dim=2), EXPECTED["cache"])


def test_a_cache_is_reordered_and_outgrows_its_stored_room(unpickle):
    cache = unpickle("cache.pt")
    cache.reorder([0, 0])
    layer = attnspec.compile(EXPECTED["cache_text"])[0]
    whole = [torch.cat([old[:, :, :20].expand(2, -1, -1, -1), torch.randn(2, 2, 130, 8)], 2) for old in QKV]

    # Steps use up the spare slots, and the last call is long enough to be planned.
    steps = zip(*(tensor[:, :, 20:].split([3] * 20 + [70], dim=2) for tensor in whole), strict=True)
    decoded = torch.cat([layer(*step, cache=cache) for step in steps], dim=2)
    assert_close(decoded, layer(*whole)[:, :, 20:])


def test_an_exported_program_runs_and_trains():
    program = torch.export.load(HERE / "exported.pt2").module()
    assert_close(program(*QKV, INPUTS["table"]), EXPECTED["stack"][1] + EXPECTED["stack"][2])

    fresh = attnspec.compile(EXPECTED["text"])[1:3]
    assert_close(gradients(program), gradients(lambda q, k, v, table: sum(outputs(fresh, (q, k, v), table))))


def test_a_built_model(unpickle):
    model = unpickle("model.pt")
    hidden = EXPECTED["hidden"]
    out = model(hidden)
    assert_close(out, EXPECTED["model"])

    out.sin().sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []

    cache = model.new_cache()
    with torch.no_grad():
        decoded = [model(chunk, cache=cache) for chunk in hidden.split([7, 1, 4], dim=1)]
    assert_close(torch.cat(decoded, dim=1), EXPECTED["model"])


def test_the_weights_of_a_built_model():
    model = attnspec.build("local(5); global with sink_logits; mamba", d_model=16, heads=2)
    model.load_state_dict(torch.load(HERE / "model.pt", weights_only=False).state_dict())
    assert_close(model(EXPECTED["hidden"]), EXPECTED["model"])


def test_a_pickled_transformers_model(unpickle, tmp_path):
    model = unpickle("llama.pt")
    assert_close(model(IDS).logits, EXPECTED["llama"])
    assert_close(decoded_logits(model), EXPECTED["llama"])

    model.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, EXPECTED["llama"])


def test_a_transformers_checkpoint():
    model = AutoModelForCausalLM.from_pretrained(HERE / "llama")
    assert_close(model(IDS).logits, EXPECTED["llama"])
    assert_close(decoded_logits(model), EXPECTED["llama"])


@pytest.mark.parametrize("base_has_pattern", [True, False])
def test_an_adapter(base_has_pattern, tmp_path):
    def load_base():
        model = AutoModelForCausalLM.from_pretrained(HERE / "llama")
        if not base_has_pattern:
            attnspec.hf.remove(model)
            assert not torch.allclose(model(IDS).logits, EXPECTED["llama"], atol=0.01)
        return model

    adapted = peft.PeftModel.from_pretrained(load_base(), HERE / "adapter")
    assert_close(adapted(IDS).logits, EXPECTED["adapter"])
    assert_close(decoded_logits(adapted), EXPECTED["adapter"])

    adapted.save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(load_base(), tmp_path)(IDS).logits, EXPECTED["adapter"])
