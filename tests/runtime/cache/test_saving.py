"""A saved cache goes on as the one that was saved, and a bad file never reaches a kernel."""

import copy
import json
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch

import attnspec
from attnspec.runtime.cache import files
from tests.backends.targets import TARGETS
from tests.runtime.cache.decoder import Decoder
from tests.runtime.cache.test_editing import CPU, PATTERNS, Editor, filled, wander


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def reload(decoder, path):
    decoder.cache.save(path)
    decoder.cache = attnspec.compile(decoder.layer.layer).load_cache(path)


@pytest.mark.parametrize("text", PATTERNS)
def test_saving_and_loading_between_all_calls(text, path):
    editor = Editor(CPU, text, batch=2, heads=(6, 3), rollback=3)
    wander(editor, 100 + PATTERNS.index(text), 8, lambda: reload(editor, path))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("options", [{"dtype": torch.float16}, {"dims": (16, 8), "latent": True}], ids=str)
def test_a_loaded_cache_rolls_back_and_keeps_its_size(target, options, path):
    decoder = Decoder(target, "sinks(2) | local(20)", batch=2, rollback=4, **options)
    decoder.feed(50)
    before = decoder.cache.nbytes
    reload(decoder, path)
    assert decoder.cache.nbytes <= before
    with pytest.raises(ValueError, match="only 0 to 4"):
        decoder.cache.rollback(5)
    decoder.rollback(4)
    decoder.feed(2)


def test_tokens_that_look_ahead_are_remembered(path):
    decoder = Decoder(CPU, "local(3) | ahead(chunked(4))")
    decoder.feed(6)
    reload(decoder, path)
    with pytest.raises(ValueError, match="should have seen"):
        decoder.feed(1)


def test_shared_keys_and_a_shared_prefix_are_saved_once(path):
    stack, cache = filled("global; local(50) with kv_from=0", layers=2)
    one_row = cache.nbytes
    cache.reorder([0, 0, 0])
    cache.save(path)
    loaded = stack.load_cache(path)
    assert max(path.stat().st_size, loaded.nbytes) < 1.3 * one_row
    x = torch.randn(3, 4, 1, 16)
    for layer in stack:
        assert torch.equal(layer(x, x, x, cache=loaded), layer(x, x, x, cache=cache))


def test_an_empty_cache_and_inference_mode(path):
    stack = attnspec.compile("global")
    stack.new_cache(rollback=2).save(path)
    x = torch.randn(1, 2, 3, 8)
    with torch.inference_mode():
        cache = stack.load_cache(path)
        stack[0](x, x, x, cache=cache)
        cache.save(path)
        cache = stack.load_cache(path)
    stack[0](x, x, x, cache=cache)
    cache.rollback(2)
    assert cache.length == 4


@torch.no_grad()
def test_a_built_hybrid(path):
    pytest.importorskip("transformers")
    model = attnspec.build("mamba; local(4)", d_model=16, heads=2).eval()
    hidden, cache = torch.randn(2, 12, 16), model.new_cache(rollback=2)
    model(hidden[:, :10], cache=cache)
    cache.save(path)
    loaded = model.load_cache(path)
    loaded.rollback(2)
    torch.testing.assert_close(model(hidden[:, 8:], cache=loaded), model(hidden)[:, 8:])
    with pytest.raises(ValueError, match=r"of a model of attnspec\.build; expected that of a stack"):
        model.stack.load_cache(path)


def test_a_save_that_fails_leaves_the_old_file(path):
    stack, cache = filled(length=10)
    cache.save(path)

    def run_out_of_space(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    with (
        patch.object(safetensors.torch, "save_file", run_out_of_space),
        pytest.raises(OSError, match="space"),
    ):
        filled(length=20)[1].save(path)
    assert stack.load_cache(path).length == 10
    assert [*path.parent.iterdir()] == [path]


def test_a_file_has_the_usual_permissions_or_keeps_its_own(path):
    _, cache = filled(length=10)
    other = path.with_name("other")
    other.touch()
    cache.save(path)
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o640)
    cache.save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_cache_within_a_step_is_not_saved(path):
    stack, cache = filled("global; global", 10, layers=2)
    stack[0](*[torch.randn(1, 4, 1, 16)] * 3, cache=cache)
    with pytest.raises(ValueError, match="cannot save the cache: layer 1"):
        cache.save(path)


@pytest.mark.parametrize(("text", "message"), [("local(9)", "another pattern"), ("global x2", "1 layers")])
def test_another_patterns_file_is_refused(text, message, path):
    filled(length=10)[1].save(path)
    with pytest.raises(ValueError, match=message):
        attnspec.compile(text).load_cache(path)


def test_any_changed_byte_and_any_cut_is_noticed(path):
    stack, cache = filled(length=3)
    cache.save(path)
    whole = path.read_bytes()
    for at in range(0, len(whole), 7):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"cache\.safetensors"):
                stack.load_cache(path)


def test_other_files_are_named_for_what_they_are(path):
    stack, cache = filled(length=3)
    with pytest.raises(IsADirectoryError, match=path.parent.name):
        stack.load_cache(path.parent)
    safetensors.torch.save_file({"weight": torch.ones(3)}, path)
    with pytest.raises(ValueError, match="not a cache that attnspec has saved"):
        stack.load_cache(path)
    with patch.object(files, "VERSION", 2):
        cache.save(path)
    with pytest.raises(ValueError, match=r"has format '2'.*upgrade"):
        stack.load_cache(path)
    with pytest.raises(FileNotFoundError):
        stack.load_cache(path.with_name("absent"))


def test_a_cache_from_an_absent_device_needs_another(path):
    stack, cache = filled(length=3)
    dumps = json.dumps
    with patch.object(json, "dumps", lambda data: dumps(data).replace('"cpu"', '"cuda:99"')):
        cache.save(path)
    with pytest.raises(ValueError, match=r"saved on cuda:99.*pass device="):
        stack.load_cache(path)
    assert stack.load_cache(path, "cpu").length == 3


def test_bad_tables_under_a_good_checksum_are_refused_or_harmless(path):
    """Each number is changed in turn. `make asan` sees a read out of bounds that this would miss."""
    stack = attnspec.compile("local(2) | top(1, block=4)")
    cache, x = stack.new_cache(rollback=1), torch.randn(2, 1, 6, 8)
    stack[0](x, x, x, cache=cache)
    cache.save(path)
    good = files.read(path, "a stack", None, lambda data: data)
    refused = tried = 0
    for pick in (lambda store: store["history"][..., :2], lambda store: store["tables"][0]["tokens"]):
        for index in np.ndindex(pick(good["stores"][0]).shape):
            for change in -1, 1, 2**40:
                data = copy.deepcopy(good)
                pick(data["stores"][0])[index] += change
                files.write(path, "a stack", data)
                tried += 1
                try:
                    loaded = stack.load_cache(path)
                except ValueError as error:
                    assert "is damaged" in str(error)
                    refused += 1
                else:
                    assert change != 2**40
                    assert stack[0](x, x, x, cache=loaded).isfinite().all()
    assert refused > 0.95 * tried
