"""The names of diffusers that attnspec needs exist. Without one, only its feature is lost."""

import subprocess
import sys

import pytest

from attnspec.diffusers import compat
from attnspec.extras import Member

MEMBERS = {name: member for name, member in vars(compat).items() if isinstance(member, Member)}


@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_exists(name):
    assert MEMBERS[name].exists()
    assert not MEMBERS[name]._replace(name="_renamed").exists()


WITHOUT_THEM = """
import diffusers as df, diffusers.hooks._helpers as helpers, pytest, torch

model = df.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=8, num_layers=1)
del helpers.AttentionProcessorRegistry, df.ConfigMixin.load_config
from attnspec.diffusers import apply, remove

def message(feature, name):
    return f"{feature}.* is not available .* no `{name}`"

with pytest.warns(match=message("skipping a layer", "AttentionProcessorRegistry")):
    apply(model, "bidirectional; local(2)")
model(torch.randn(1, 4, 8, 8), torch.tensor([1]), torch.tensor([1]))
with pytest.raises(ValueError, match=message("saving a pattern", "load_config")):
    model.save_config("model")
remove(model).save_config("model")
del df.ModelMixin._parallel_config
with pytest.raises(ValueError, match=message("an attention pattern", "_parallel_config")):
    apply(model, "bidirectional; local(2)")
"""


def test_a_missing_member_disables_only_its_feature(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], cwd=tmp_path, check=True)
