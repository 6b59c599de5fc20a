"""Cached equals one pass."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import attnspec
from attnspec import testing
from attnspec.compiler.inputs import Use
from tests.backends.targets import TARGETS
from tests.modes import examples
from tests.runtime.cache.decoder import Decoder, kept

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=str)


@st.composite
def patterns(draw):
    """Half of them give the two KV heads different patterns."""
    options = {"causal": True, "ahead": False, "max_size": 10, "max_terms": 3}
    text = draw(testing.patterns(run_time=draw(st.integers(0, 3)) == 3, **options))
    assume("picks" not in text and "by_slot" not in text)
    if draw(st.booleans()):
        *before, last = text.split("; ")
        pattern, joint, options = last.partition(" with ")
        other = draw(
            st.sampled_from(["global", "local(3)", "sinks(2) | local(9)", "chunked(8)", "strided(3)"])
        )
        text = "; ".join([*before, f"({pattern}) & where(h < 2) | ({other}) & where(h >= 2){joint}{options}"])
    return text


def test_random_patterns_chunkings_reorders_and_rollbacks(target):
    @settings(max_examples=examples({"cpu": 60, "triton": 3}.get(target.backend, 8)))
    @given(patterns(), st.integers(0, 2**32))
    def decodes(text, seed):
        rng, layer = np.random.default_rng(seed), attnspec.parse(text)[0]
        fixed = {
            name: torch.from_numpy(rng.integers(-1, 30, (2000, 2))) for name in layer.inputs_for(Use.LINKS)
        }
        fixed |= {"sink_logits": torch.randn(4)} if layer.options.sink_logits else {}
        decoder = Decoder(target, text, rng.integers(1, 4), rollback=rng.choice([0, 3, 40]), **fixed)
        rates = {"attention_mask": 0.2, "document_ids": 0.05}
        rates = {name: rate for name, rate in rates.items() if rng.random() < 0.4}
        for _ in range(6 if target.is_interpreted else 20):
            count = rng.choice([1, 1, 1, 1, 2, 5] + [16, 17, 70] * (not target.is_interpreted))
            irregular = rng.random() < 0.5
            rare = {
                name: irregular & (rng.random((decoder.batch, count)) < rate) for name, rate in rates.items()
            }
            per_token = {name: ~x if name == "attention_mask" else x.cumsum(1) for name, x in rare.items()}
            per_token |= {
                name: irregular * rng.integers(0, 3, (decoder.batch, count))
                for name in layer.inputs_for(Use.TOKEN)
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
    for count in [70, 1, 2, 71]:
        decoder.feed(count)
    assert kept(decoder.cache)[0] == list(range(4 * 24, 6 * 24))
    assert attnspec.cost(text, 6 * 24).cache_tokens == 2 * 24


def test_the_cache_wraps(target):
    decoder = Decoder(target, "local(8)")
    for count in [6] + [1] * (24 if target.is_interpreted else 200):
        decoder.feed(count)


def test_a_chunk_longer_than_the_window(target):
    decoder = Decoder(target, "local(4)")
    for count in (3, 9, 1, 8, 70, 200, 1):
        decoder.feed(count)


def test_beams_and_speculation_after_the_window_has_filled(target):
    decoder = Decoder(target, "local(6) | sinks(2) with alibi", batch=3, rollback=4)
    decoder.feed(20, attention_mask=torch.arange(20) >= torch.tensor([[0], [3], [11]]))
    for rows, back in (([2, 0, 0], 4), ([1, 0, 2], 0), ([0, 1], 3)):
        decoder.feed(4, attention_mask=torch.ones(decoder.batch, 4, dtype=torch.bool))
        decoder.rollback(back)
        decoder.reorder(rows)
    decoder.feed(1, attention_mask=torch.ones(2, 1, dtype=torch.bool))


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
    for late in ([1], [0, 2], [0] * 70 + [2]):
        with pytest.raises(ValueError, match="should have seen"):
            decoder.feed(len(late), image=[late])
    decoder.feed(1, image=[[3]])
    with pytest.raises(ValueError, match="position 32 should have seen"):
        decoder.feed(1, image=[[3]])
    decoder.feed(1, image=[[0]])


def test_a_call_that_fails_leaves_the_cache_as_it_was(target):
    decoder = Decoder(target, "local(4) | where(j == 100 // (12 - i))")
    decoder.feed(9)
    decoder.feed(1)
    for count in (3, 70):
        with pytest.raises(attnspec.PatternError, match="division by zero"):
            decoder.feed(count)
    decoder.feed(2)
