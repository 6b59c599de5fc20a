"""Every kind of object that release 0.2 could pickle opens, and today's pickles pin no module's name."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnspec
from attnspec import migrations, stored
from tests.stored.objects import use

HERE = Path(__file__).parent
OBJECTS = torch.load(HERE / "0.2/objects.pt")
PICKLES = {name: data for name, (data, _) in OBJECTS.items()}


class WithStableNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module == "attnspec.stored" or not module.startswith("attnspec"), f"it names {module}.{name}"
        return super().find_class(module, name)


def saved_again(value):
    return WithStableNamesOnly(io.BytesIO(pickle.dumps(value))).load()


@pytest.mark.parametrize("save", [lambda value: value, saved_again], ids=["as stored", "saved again"])
@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_has_its_meaning(name, save):
    data, expected = OBJECTS[name]
    got = use(name, save(pickle.loads(data)), PICKLES)
    if isinstance(expected, str):
        assert got == expected
    else:
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)


def test_new_objects_name_no_module():
    from tests.hf.models import patterned

    layout = attnspec.parse("let w = 2; input x; grid y=2, x0=2; local(w + layer) | same(x) with alibi x3")
    assert saved_again(layout) == layout and saved_again(layout).source == layout.source
    assert saved_again(attnspec.Layout(layout[1:])) == attnspec.Layout(layout[1:])
    sharing = attnspec.parse("global; mamba; local(2) with kv_from=0")
    assert saved_again(sharing) == sharing and saved_again(sharing[2]) == sharing[2]
    saved_again(attnspec.prepare(document_ids=torch.zeros(1, 4, dtype=torch.long)))
    for family in "gemma3", "gpt_neo", "jamba":
        saved_again(patterned(family))


def test_every_kind_and_old_name_is_found():
    for kind in stored._HOMES:
        assert stored.find(kind)
    for module, names in migrations._OLD_NAMES.items():
        for name in names:
            assert pickle.loads(f"c{module}\n{name}\n.".encode())


def test_a_kind_of_a_later_release_is_named():
    with pytest.raises(ValueError, match="'teleporter', which is from a later release"):
        stored.new("teleporter")


def test_a_layout_opens_without_torch():
    program = "import pickle, sys; pickle.loads(pickle.dumps(pickle.load(open(sys.argv[1], 'rb'))))"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, HERE / "0.2/layout.pkl"], check=True)


def test_a_block_mask_that_was_stored_after_use_opens():
    tiles = pickle.loads((HERE / "0.2/used_block_mask.pkl").read_bytes())
    again = WithStableNamesOnly(io.BytesIO(pickle.dumps(tiles))).load()
    assert (again.to_dense() == attnspec.mask("local(2) | strided(3)", 6)).all()


def test_a_stored_block_mask_goes_to_flex_attention():
    from torch.nn.attention.flex_attention import create_mask

    data, expected = OBJECTS["block mask"]
    tiles = pickle.loads(data)
    seen = create_mask(tiles.to_flex().mask_mod, 1, tiles.heads, tiles.queries, tiles.n, "cpu")
    assert torch.equal(seen.view_as(expected), expected)
