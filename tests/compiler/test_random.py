"""Trained models depend on these links. If a test here fails, the code is wrong, not the test."""

import numpy as np
import pytest
import torch

import attnspec
from attnspec.compiler.batch import draw_links


def absorb(state, word):
    x = (state + (word + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def documented_links(seed, layer, head, row, blocks, r):
    state = absorb(absorb(absorb(absorb(0, seed), layer), head), row)
    count, chosen = min(r, blocks), set()
    for step in range(count):
        top = blocks - count + step
        pick = absorb(state, step) % (top + 1)
        chosen.add(top if pick in chosen else pick)
    return chosen


def test_the_hash_is_splitmix64():
    assert [absorb(1234567, word) for word in range(2)] == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("r, block, seed", [(3, 1, 0), (2, 8, 7), (50, 2, -1), (1, 3, 2**62)])
def test_masks_follow_the_documented_algorithm(causal, r, block, seed):
    n = 61
    layout = attnspec.parse(
        f"{'' if causal else 'bidirectional;'} random({r}, block={block}, seed={seed}) x3"
    )
    mask = attnspec.mask(layout[2], n, head=5)
    for i in range(n):
        links = documented_links(seed, 2, 5, i // block, i // block + 1 if causal else -(-n // block), r)
        assert list(mask[i]) == [j // block in links and (j <= i or not causal) for j in range(n)]


@pytest.mark.parametrize("backend", ["reference", "blocksparse", "cpu"])
@pytest.mark.parametrize("seed", ["0", "-7", "2 ** 62", "s[0]"])
@pytest.mark.parametrize("form", ["local(1) | random(3, seed={})", "local(9) & ~random(3, seed={})"])
def test_a_first_head_gives_the_later_heads_links(form, seed, backend):
    q, k, v = torch.randn(3, 1, 5, 30, 8)
    inputs = {"s": torch.tensor([11])}
    whole = attnspec.compile(f"input s; {form.format(seed)} x2", "reference")[1](q, k, v, inputs=inputs)
    stack = attnspec.compile(f"input s; {form.format(seed + ', first_head=3')} x2", backend)
    assert attnspec.parse(str(stack.layout)) == stack.layout
    torch.testing.assert_close(stack[1](q[:, 3:], k[:, 3:], v[:, 3:], inputs=inputs), whole[:, 3:])
    cache = stack.new_cache()
    parts = [
        stack[1](*(x[:, 3:, cut] for x in (q, k, v)), inputs=inputs, cache=cache)
        for cut in (slice(0, 27), slice(27, 30))
    ]
    torch.testing.assert_close(torch.cat(parts, 2), whole[:, 3:])


def test_links_are_pinned():
    def keys(text, n, row, head=0):
        return np.flatnonzero(attnspec.mask(attnspec.parse(text)[-1], n, head, rows=[row])).tolist()

    assert keys("random(4)", 1000, 999) == [95, 189, 195, 452]
    assert keys("random(4, seed=3) x7", 10**6, 765_432, head=11) == [54736, 196832, 681525, 699051]
    assert keys("bidirectional; random(2, block=2)", 501, 17, head=1) == [88, 89, 492, 493]


def test_draws_are_even_and_leave_global_generators_alone():
    before = np.random.get_state()[1].copy()
    links = draw_links(0, 0, 0, np.arange(60_000), np.full(60_000, 10), 3)
    assert (np.diff(np.sort(links, axis=0), axis=0) > 0).all()
    assert np.abs(np.bincount(links.ravel()) - 18_000).max() < 450  # four standard deviations
    assert (np.random.get_state()[1] == before).all()


def test_too_many_links_are_refused():
    with pytest.raises(attnspec.PatternError, match="limit is 1,024"):
        attnspec.mask("random(2000)", 3000, rows=[2999])
