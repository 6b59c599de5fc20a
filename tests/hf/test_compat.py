"""The names of other libraries that attnspec needs exist. Without one, only its feature is lost."""

import subprocess
import sys

import peft
import pytest

from attnspec.hf import compat
from tests.hf.models import patterned

MEMBERS = {name: member for name, member in vars(compat).items() if isinstance(member, compat.Member)}


@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_exists(name):
    assert MEMBERS[name].exists()
    assert not MEMBERS[name]._replace(name="_renamed").exists()


WITHOUT_THEM = """
import peft, pytest, torch, transformers as tf

del tf.GenerationMixin._validate_model_kwargs, tf.Trainer._load_from_checkpoint
del tf.Trainer._set_signature_columns_if_needed, peft.PeftModel.load_adapter
import attnspec.hf

def refused(feature, name):
    return pytest.raises(ValueError, match=f"{feature}.* is not available .* no `{name}`")

load, ids = tf.AutoModelForCausalLM.from_pretrained, torch.ones(1, 4, dtype=torch.int64)
model = load("llama")
assert isinstance(model(ids).past_key_values, attnspec.hf.PatternCache)
with refused("generating", "_validate_model_kwargs"):
    model.generate(ids)
with refused("loading an adapter", "load_adapter"):
    peft.PeftModel.from_pretrained(model, "adapter")
with refused("remove_unused_columns", "_set_signature_columns_if_needed"):
    tf.Trainer(model, tf.TrainingArguments("out", use_cpu=True))
with refused("resuming", "_load_from_checkpoint"):
    tf.Trainer(attnspec.hf.remove(model), tf.TrainingArguments("out", use_cpu=True)).train("llama")
del tf.PreTrainedModel.post_init
with refused("loading a model", "post_init"):
    load("llama")
"""


def test_a_missing_member_disables_only_its_feature(tmp_path):
    model = patterned("llama", "local(2)")
    model.save_pretrained(tmp_path / "llama")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path / "adapter"
    )
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], cwd=tmp_path, check=True)
