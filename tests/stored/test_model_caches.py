"""Models' caches from before they shared one `History` open whole. `model_caches.py` made the samples."""

import io
import pickle
import zlib
from pathlib import Path

import pytest
import torch

from tests.hf.models import assert_close
from tests.stored import model_caches as samples

SAMPLES = torch.load(Path(__file__).parent / "model-caches.pt")


def load(name):
    return torch.load(io.BytesIO(zlib.decompress(SAMPLES[name][0])), weights_only=False)


@pytest.mark.parametrize("name", samples.NAMES)
@torch.no_grad()
def test_a_cache_is_reordered_rolled_back_and_goes_on(name):
    model = samples.make_model(name)
    for cache in load(name), pickle.loads(pickle.dumps(load(name))):
        assert_close(samples.go_on(name, model, cache), SAMPLES[name][1])


@torch.no_grad()
def test_an_empty_cache_keeps_its_reach():
    model, cache = samples.make_model("packed"), load("empty")
    samples.call("packed", model, cache, 0, samples.SAVED)
    assert_close(samples.go_on("packed", model, cache), SAMPLES["packed"][1])


@torch.no_grad()
def test_a_failed_cache_is_refused_until_it_is_reset():
    model, cache = samples.make_model("plain"), load("failed")
    with pytest.raises(ValueError, match="an earlier call of the model was interrupted or failed"):
        samples.call("plain", model, cache, samples.SAVED, 14)
    cache.reset()
    samples.call("plain", model, cache, 0, samples.SAVED)
    assert_close(samples.go_on("plain", model, cache), SAMPLES["plain"][1])
