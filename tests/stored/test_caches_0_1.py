"""KV caches that release 0.1 pickled go on decoding as they did there. `caches_0_1.py` made the samples."""

import io
import pickle
import zlib
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attnspec
from tests.stored import caches_0_1 as samples

HERE = Path(__file__).parent
SAMPLES = torch.load(HERE / "caches-0.1.pt")


def load(name):
    """Returns a sample's cache, and the outputs that release 0.1 gave when it went on."""
    pickled, outputs = SAMPLES[name]
    return torch.load(io.BytesIO(zlib.decompress(pickled)), weights_only=False), outputs


def test_a_cache_goes_on_a_token_at_a_time():
    expected = torch.load(HERE / "expected.pt")
    qkv = [expected[name] for name in "qkv"]
    (layer,) = attnspec.compile("sinks(1) | local(5)")
    cache = torch.load(HERE / "cache.pt", weights_only=False)
    assert cache.length == 17
    steps = [layer(*(x[:, :, at : at + 1] for x in qkv), cache=cache) for at in range(17, 21)]
    assert_close(torch.cat(steps, 2), layer(*qkv)[:, :, 17:])


@pytest.mark.parametrize("backend", ["auto", "blocksparse"])
@pytest.mark.parametrize("name", samples.STACKS)
def test_a_stacks_cache(name, backend):
    cache, outputs = load(name)
    stack = attnspec.compile(samples.STACKS[name][0], backend)
    assert_close(samples.run_stack(stack, cache, samples.stack_calls(name)[1]), outputs)


def test_a_cache_is_reordered_and_saved_again():
    cache, outputs = load("documents")
    cache.reorder([2, 0, 1])
    cache = pickle.loads(pickle.dumps(cache))
    cache.reorder([1, 2, 0])
    stack = attnspec.compile(samples.STACKS["documents"][0])
    assert_close(samples.run_stack(stack, cache, samples.stack_calls("documents")[1]), outputs)


def test_a_cache_rolls_back_no_further_than_it_could():
    with pytest.raises(ValueError, match="only 0 to 2"):
        load("layers")[0].rollback(3)


def test_a_cached_query_still_refuses_a_key_that_it_should_have_seen():
    cache, _ = load("ahead")
    call = samples.stack_calls("ahead")[1][1] | {"inputs": {"tag": torch.tensor([[7]])}}
    with pytest.raises(ValueError, match="query at position 1 should have seen"):
        attnspec.compile(samples.STACKS["ahead"][0])[0](**call, cache=cache)


@pytest.mark.parametrize("name", samples.MODELS)
@pytest.mark.filterwarnings("ignore:.*past_key_values:FutureWarning")
@torch.no_grad()
def test_a_models_cache(name):
    cache, outputs = load(name)
    model = samples.make_model(name)
    assert_close(samples.run_model(name, model, cache, samples.later_spans(name)), outputs)
    if name != "built":
        from attnspec import hf

        cache.reset()
        spans = [slice(0, 9), slice(9, 10), *samples.later_spans(name)]
        fresh = samples.run_model(name, model, hf.new_cache(model, 3), spans)
        assert_close(samples.run_model(name, model, cache, spans), fresh)


def test_torchs_old_file_format_is_refused():
    with pytest.raises(ValueError, match="old file format"):
        torch.load(HERE / "cache-old-format.pt", weights_only=False)
