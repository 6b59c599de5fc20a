"""Checkpoints and pickles hold the pattern."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import diffusers as df
import pytest
import torch

from attnspec import migrations
from attnspec.diffusers import apply, remove, saving
from tests.diffusers.models import arguments, stock
from tests.diffusers.test_guidance import generate, pag_pipeline
from tests.diffusers.test_patterns import LAYERS, WITH_TEXT, assert_close, patterned
from tests.stored.test_objects import saved_again

NO_TEXT_ENCODER = {"tokenizer": None, "text_encoder": None}


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "layers", "options"),
    [
        ("sd3.5", "same(y) | random(3)", {}),
        ("lumina2", LAYERS, {}),
        ("kandinsky5", LAYERS, {}),
        ("kontext", LAYERS, {"blocks": ["single_transformer_blocks", "transformer_blocks"], "text": "first"}),
        (
            "qwen_image",
            f"input width, slope; along(x, local(width[h])) | {WITH_TEXT} with score = qk * slope[h]",
            {"inputs": {"Width": torch.tensor([1, 0, 3])[::2], "slope": [0.5, 2.0]}},
        ),
    ],
)
@torch.no_grad()
def test_a_model(family, layers, options, tmp_path):
    model, given = patterned(family, layers, **options), arguments(family)
    model.save_pretrained(tmp_path / "first")
    type(model).from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = df.AutoModel.from_pretrained(str(tmp_path / "second"))
    assert_close(loaded(**given)[0], model(**given)[0])
    remove(loaded).save_pretrained(tmp_path / "second")
    stored = json.loads((tmp_path / "second/config.json").read_text())
    assert not stored.keys() & {"attnspec", "quantization_config"}
    assert_close(type(model).from_pretrained(tmp_path / "second")(**given)[0], stock(family)(**given)[0])


@torch.no_grad()
def test_a_stored_config(tmp_path):
    model, given = patterned("wan"), arguments("wan")
    model.save_config(tmp_path)
    for config in (type(model).load_config(tmp_path), json.loads((tmp_path / "config.json").read_text())):
        built = type(model).from_config(config)
        built.load_state_dict(model.state_dict())
        assert_close(built(**given)[0], model(**given)[0])


def test_a_pipeline(tmp_path):
    transformer = apply(stock("pixart"), f"bidirectional; grid t=1, y=4, x=8; {LAYERS}")
    pipeline = pag_pipeline("pixart", transformer)
    pipeline.save_pretrained(tmp_path)
    loaded = df.DiffusionPipeline.from_pretrained(tmp_path, **NO_TEXT_ENCODER)
    assert_close(generate(loaded, pag_scale=0), generate(pipeline, pag_scale=0))


def test_a_true_quantization_is_kept(tmp_path):
    model, quantization = patterned("wan"), {"quant_method": "bitsandbytes", "load_in_4bit": True}
    model.register_to_config(quantization_config=quantization)
    model.save_config(tmp_path)
    assert "import attnspec.diffusers" in (tmp_path / "config.json").read_text()
    assert type(model).load_config(tmp_path)["quantization_config"] == quantization


@pytest.mark.parametrize(
    "damage",
    [
        {"pattern": "locl(3)"},
        {"blocks": ["layers"]},
        {"blocks": [[]]},
        {"inputs": "AAAA"},
        {"text": 1},
        {"new": 1},
    ],
)
def test_a_damaged_entry(damage, tmp_path):
    patterned("wan").save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config["attnspec"].update(damage))
    with pytest.raises(ValueError, match="is damaged"):
        df.WanTransformer3DModel.from_pretrained(tmp_path)


def test_inputs_past_the_limit_leave_the_checkpoint_as_it_was(tmp_path):
    model = stock("wan")
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    table = torch.zeros(1, dtype=torch.int8).expand(saving.MAX_INPUT_BYTES + 1)
    apply(model, "bidirectional; input table; where(table[i + j] == 0)", inputs={"table": table})
    with pytest.raises(ValueError, match="stores at most"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


IN_A_NEW_PROCESS = """
import sys, diffusers as df, pytest, torch
folder, kind = sys.argv[1], df.PixArtTransformer2DModel
for load in (
    lambda: kind.from_pretrained(folder, subfolder="transformer"),
    lambda: df.AutoModel.from_pretrained(folder, subfolder="transformer"),
    lambda: df.DiffusionPipeline.from_pretrained(folder, tokenizer=None, text_encoder=None),
):
    with pytest.raises(ValueError, match="import attnspec.diffusers"):
        load()
kind.from_config(kind.load_config(folder, subfolder="transformer"))
assert "attnspec" not in sys.modules

model, given, wanted = torch.load(f"{folder}/model.pt", weights_only=False)
model.fuse_qkv_projections()
torch.testing.assert_close(model(**given)[0], wanted, atol=1e-4, rtol=1e-4)
with pytest.raises(ValueError, match="Set the grid"):
    model.forward(**given | {"hidden_states": given["hidden_states"].mT})
"""


@torch.no_grad()
def test_a_process_that_has_not_imported_attnspec(tmp_path):
    model, given = patterned("pixart"), arguments("pixart")
    pag_pipeline("pixart", model).save_pretrained(tmp_path)
    torch.save((model, given, model(**given)[0]), tmp_path / "model.pt")
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "`import attnspec.diffusers`" in result.stderr  # the warning of `from_config`


@pytest.mark.parametrize("name", ["model", "fused"])
@torch.no_grad()
def test_a_pickle_of_release_0_2(name, tmp_path):
    stored = torch.load(Path(__file__).parent / "stored/sd3-0.2.pt", weights_only=False)
    model, given = stored[name], stored["arguments"]
    assert_close(saved_again(model)(*given)[0], stored["patterned"])
    assert_close(model(*given)[0], stored["patterned"])
    with pytest.raises(ValueError, match="Set the grid"):
        model.forward(given[0].mT, *given[1:])
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(*given)[0], stored["patterned"])
    assert_close(remove(model)(*given)[0], stored["dense"])


@pytest.mark.parametrize("mend", [remove, lambda model: apply(model, "bidirectional; global")])
@torch.no_grad()
def test_a_pickle_of_release_0_2_whose_processors_were_replaced(mend):
    """It is made from the stored one, by replacing them just before the model is upgraded."""
    upgrade = migrations._DiffusersHook02.upgrade

    def replace_and_upgrade(hook, model):
        model.set_attn_processor(df.models.attention_processor.JointAttnProcessor2_0())
        upgrade(hook, model)

    with mock.patch.object(migrations._DiffusersHook02, "upgrade", replace_and_upgrade):
        stored = torch.load(Path(__file__).parent / "stored/sd3-0.2.pt", weights_only=False)
    model, given = copy.deepcopy(stored["model"]), stored["arguments"]
    with pytest.raises(ValueError, match="pickled after its processors were replaced"):
        model(*given)
    model = copy.deepcopy(mend(model))
    assert_close(model(*given)[0], stored["dense"])
    assert_close(saved_again(model)(*given)[0], stored["dense"])


@torch.no_grad()
def test_a_pickle_names_only_stable_functions():
    model, given = patterned("kontext"), arguments("kontext")
    model.fuse_qkv_projections()
    wanted = model(**given)[0]
    assert_close(saved_again(model)(**given)[0], wanted)
