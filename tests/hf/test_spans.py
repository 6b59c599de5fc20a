"""Models of text and images under patterns that are not their own."""

import copy

import pytest
import torch

import attnspec.hf
from tests.hf.dense import stock
from tests.hf.models import assert_close, generated
from tests.hf.test_parts import source_for

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("family", ["paligemma", "gemma4", "smolvlm", "qwen3_vl"])
def test_a_file_gets_the_models_spans(family, tmp_path):
    own = stock(family)
    given = source_for(own)[0]
    layers = [str(layer).split(" | ")[0].split(" with")[0] for layer in attnspec.hf.from_config(own.config)]
    attnspec.hf.apply(copy.deepcopy(own), "; ".join(layers)).save_pretrained(tmp_path)
    ours, real = type(own).from_pretrained(tmp_path), given["attention_mask"] == 1
    assert_close(ours(**given).logits[real], own(**given).logits[real])
    assert_close(*(generated(model, **given, max_new_tokens=3) for model in (ours, own)))


def test_a_prefix_in_two_pieces():
    own = stock("paligemma")
    given = source_for(own)[0]
    given["token_type_ids"] = (torch.arange(given["input_ids"].shape[1]) % 5 > 2).long().expand(2, -1)
    real = given["attention_mask"] == 1
    assert_close(
        attnspec.hf.apply(copy.deepcopy(own), "global")(**given).logits[real], own(**given).logits[real]
    )
