"""Files saved with release 0.1 open with the same meaning. `expected.pt` has their inputs and outputs."""

import pickle
from pathlib import Path

import pytest
import torch

import attnspec
import attnspec.op

HERE = Path(__file__).parent
EXPECTED = torch.load(HERE / "expected.pt")
QKV = [EXPECTED[name] for name in "qkv"]


def unpickle(name):
    return torch.load(HERE / name, weights_only=False)


def test_a_layout():
    layout = pickle.loads((HERE / "layout.pkl").read_bytes())
    assert layout == attnspec.parse(EXPECTED["text"]) == attnspec.parse(str(layout))
    assert len(attnspec.compile(layout, layers=5)) == 5
    torch.testing.assert_close([layer(*QKV) for layer in attnspec.compile(layout)], EXPECTED["stack"])


def test_a_stack():
    torch.testing.assert_close([layer(*QKV) for layer in unpickle("stack.pt")], EXPECTED["stack"])


def test_an_exported_program():
    program = torch.export.load(HERE / "exported.pt2").module()
    q = QKV[0].clone().requires_grad_()
    out = program(q, *QKV[1:])
    torch.testing.assert_close(out, EXPECTED["stack"][1])
    fresh = attnspec.compile(EXPECTED["text"])[1](q, *QKV[1:])
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, fresh)))


@pytest.mark.parametrize("whole", [True, False], ids=["pickle", "state_dict"])
def test_a_built_model(whole):
    model = attnspec.build("local(5); global with sink_logits", d_model=16, heads=2)
    model.load_state_dict(torch.load(HERE / "state_dict.pt"))
    model = unpickle("model.pt") if whole else model
    torch.testing.assert_close(model(EXPECTED["hidden"]), EXPECTED["model"])


def test_a_transformers_model():
    model = unpickle("llama.pt")
    torch.testing.assert_close(model(EXPECTED["ids"]).logits, EXPECTED["llama"])
    first = model(EXPECTED["ids"][:, :15], use_cache=True)
    rest = model(EXPECTED["ids"][:, 15:], past_key_values=first.past_key_values)
    torch.testing.assert_close(rest.logits, EXPECTED["llama"][:, 15:])


@pytest.mark.parametrize("name", ["mamba", "hf-streaming", "hf-gpt_neo", "hf-longformer", "hf-jamba"])
def test_a_pickle_with_its_input_and_output(name):
    model, given, expected = unpickle(f"{name}.pt").values()
    out = model(given)
    torch.testing.assert_close(out if name == "mamba" else out[0], expected)


@pytest.mark.parametrize("name", ["hf-streaming", "hf-gpt_neo", "hf-longformer", "hf-jamba"])
def test_a_pickled_transformers_model_is_saved_with_its_pattern(name, tmp_path):
    model, ids, expected = unpickle(f"{name}.pt").values()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(ids)[0], expected)
