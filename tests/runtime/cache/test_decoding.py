"""Cached equals one pass."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import attnspec
from attnspec import testing
from tests.backends.targets import TARGETS

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=str)


class Decoder:
    """Feeds a cache, and holds each result to the reference on the whole history."""

    def __init__(self, target, text, batch=1, rollback=0, dims=(8, 8), dtype=torch.float32, **fixed):
        self.stack = attnspec.compile(text, backend=target.backend)
        self.cache = self.stack.new_cache(rollback=rollback)
        self.target, self.batch, self.dims, self.dtype, self.fixed = target, batch, dims, dtype, fixed
        self.history = {}

    def feed(self, count, **per_token):
        sizes = {"q": (4, self.dims[0]), "k": (2, self.dims[0]), "v": (2, self.dims[1])}
        new = {name: torch.randn(self.batch, count, *size).to(self.dtype) for name, size in sizes.items()}
        new |= {name: torch.as_tensor(x) for name, x in per_token.items()}
        history = {name: torch.cat([self.history.get(name, x[:, :0]), x], 1) for name, x in new.items()}
        tensors, keywords = self._call(new)
        got = self.stack[0](*tensors, **keywords, cache=self.cache, return_lse=True)
        self.history = history
        tensors, keywords = self._call(history | {"q": new["q"]})
        expected = attnspec.reference(self.stack[0].layer, *tensors, **keywords, return_lse=True)
        for mine, theirs in zip(got, expected, strict=True):
            assert_close(mine.cpu(), torch.from_numpy(theirs).to(mine.dtype), **self._tolerance())

    def reorder(self, rows):
        self.cache.reorder(torch.tensor(rows))
        self.history, self.batch = {name: x[rows] for name, x in self.history.items()}, len(rows)

    def rollback(self, count):
        self.cache.rollback(count)
        self.history = {name: x[:, : x.shape[1] - count] for name, x in self.history.items()}

    def _tolerance(self):
        return dict.fromkeys(("atol", "rtol"), max(4 * torch.finfo(self.dtype).eps, 1e-5))

    def _call(self, arrays):
        on_device = {name: x.to(self.target.device) for name, x in (arrays | self.fixed).items()}
        tensors = [on_device.pop(name).transpose(1, 2) for name in "qkv"]
        return tensors, {
            "inputs": {name: on_device.pop(name) for name in self.stack[0].layer.input_names}
        } | on_device


def test_random_patterns_chunkings_reorders_and_rollbacks(target):
    @settings(max_examples={"cpu": 80, "triton": 3}.get(target.backend, 12))
    @given(testing.patterns(causal=True, ahead=False, max_size=10), st.integers(0, 2**32))
    def decodes(text, seed):
        rng, layer = np.random.default_rng(seed), attnspec.parse(text)[0]
        fixed = {name: torch.from_numpy(rng.integers(-1, 30, (2000, 2))) for name in layer.table_inputs}
        fixed |= {"sink_logits": torch.randn(4)} if layer.options.sink_logits else {}
        decoder = Decoder(target, text, rng.integers(1, 4), rollback=rng.choice([0, 3, 40]), **fixed)
        rates = {"attention_mask": 0.2, "document_ids": 0.05}
        rates = {name: rate for name, rate in rates.items() if rng.random() < 0.4}
        for _ in range(6 if target.is_interpreted else 20):
            count = rng.choice([1, 1, 1, 1, 2, 5, 16, 17] + [70] * (not target.is_interpreted))
            irregular = rng.random() < 0.5  # runs of like tokens are planned ahead
            rare = {
                name: irregular & (rng.random((decoder.batch, count)) < rate) for name, rate in rates.items()
            }
            per_token = {name: ~x if name == "attention_mask" else x.cumsum(1) for name, x in rare.items()}
            per_token |= {
                name: irregular * rng.integers(0, 3, (decoder.batch, count)) for name in layer.token_inputs
            }
            decoder.feed(count, **per_token)
            state = decoder.cache.states[0]
            if rng.random() < 0.25:
                decoder.rollback(rng.integers(0, state.length - state.min_length + 1))
            if rng.random() < 0.15:
                decoder.reorder(rng.integers(0, decoder.batch, rng.integers(1, 4)).tolist())

    decodes()


def test_a_video_keeps_only_the_frames_of_its_window(target):
    text = "grid t=7, y=4, x=6; along(t, window(1, 0)) & along(y, nearest(3)) & along(x, nearest(3))"
    decoder = Decoder(target, text)
    for count in [90, 1, 2, 27, 24]:
        decoder.feed(count)
    assert decoder.cache.states[0].slots.stored.position.tolist() == list(range(4 * 24, 6 * 24))
    assert attnspec.cost(text, 6 * 24).cache_tokens == 2 * 24


def test_the_cache_wraps(target):
    decoder = Decoder(target, "local(8)")
    for count in [6] + [1] * (24 if target.is_interpreted else 200):
        decoder.feed(count)


def test_a_chunk_longer_than_the_window(target):
    decoder = Decoder(target, "local(4)")
    for count in (3, 9, 1, 8, 40, 1):
        decoder.feed(count)


def test_beams_and_speculation_after_the_window_has_filled(target):
    decoder = Decoder(target, "local(6) | sinks(2) with alibi", batch=3, rollback=4)
    decoder.feed(20, attention_mask=torch.arange(20) >= torch.tensor([[0], [3], [11]]))
    for rows, back in (([2, 0, 0], 4), ([1, 0, 2], 0), ([0, 1], 3)):
        decoder.feed(4, attention_mask=torch.ones(decoder.batch, 4, dtype=torch.bool))
        decoder.rollback(back)
        decoder.reorder(rows)
    decoder.feed(1, attention_mask=torch.ones(2, 1, dtype=torch.bool))


def test_nan_in_unused_slots_changes_nothing(target):
    decoder = Decoder(target, "local(5)", batch=2)
    decoder.feed(9, attention_mask=torch.arange(9) >= torch.tensor([[0], [7]]))
    state = decoder.cache.states[0]
    unused = torch.ones(2, 1, state.pages.size, 1, dtype=torch.bool)
    unused[state.slots.stored.row, 0, state.slots.stored.slot] = False
    for page in state.pages.keys + state.pages.values:
        page.masked_fill_(unused.to(page.device), torch.nan)
    for count in (1, 2, 18, 1):
        decoder.feed(count, attention_mask=torch.ones(2, count, dtype=torch.bool))


@pytest.mark.parametrize("dims", [(8, 8), (31, 31), (80, 80), (96, 96), (256, 256), (192, 128)])
def test_head_sizes(target, dims):
    decoder = Decoder(target, "local(8)", dims=dims)
    decoder.feed(10)
    decoder.feed(1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(target, dtype):
    if not target.takes(dtype):
        pytest.skip(f"no {dtype} here")
    decoder = Decoder(target, "local(8) | strided(3)", dtype=dtype)
    for count in (10, 1, 20, 2):
        decoder.feed(count)


def test_ahead_works_within_a_call_and_not_across_two(target):
    decoder = Decoder(target, "input image; local(3) | ahead(same(image) & where(image[i] > 0))")
    for image in ([0, 1, 1, 1, 1, 1, 1], [0], [0], [2, 2, 2], [0] * 20):
        decoder.feed(len(image), image=[image])
    for late in ([1], [0, 2], [0] * 17 + [2]):
        with pytest.raises(ValueError, match="should have seen"):
            decoder.feed(len(late), image=[late])
    decoder.feed(1, image=[[3]])
    with pytest.raises(ValueError, match="position 32 should have seen"):
        decoder.feed(1, image=[[3]])
    decoder.feed(1, image=[[0]])


def test_a_call_that_fails_leaves_the_cache_as_it_was(target):
    decoder = Decoder(target, "local(4) | where(j == 100 // (12 - i))")
    decoder.feed(9)
    decoder.feed(1)  # planning ahead meets the division by zero, which is not this token's fault
    for count in (3, 30):
        with pytest.raises(attnspec.PatternError, match="division by zero"):
            decoder.feed(count)
    decoder.feed(2)
