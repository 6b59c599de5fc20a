"""A cache file of format 1 goes on as it did. `python -m tests.stored.test_cache_file` wrote it, once."""

from pathlib import Path

import torch

import attnspec

FILE = Path(__file__).with_name("cache-1.safetensors")
TEXT = "input part; same(part) | local(2) with key_bits=8, value_bits=4; local(3) | top(1, block=4)"
# No generator makes these, so they are the same with every torch.
Q, K, V = (
    (torch.arange(3 * 2 * 2 * 14 * 8, dtype=torch.float64) ** 2 % 97 / 40 - 1).float().view(3, 2, 2, 14, 8)
)
PARTS = torch.arange(28).view(2, 14) % 3


def run(stack, cache, start, stop):
    qkv = [x[:, :, start:stop] for x in (Q, K, V)]
    real = torch.arange(start, stop) >= torch.tensor([[0], [2]])
    return [
        layer(*qkv, attention_mask=real, inputs={"part": PARTS[:, start:stop]}, cache=cache)
        for layer in stack
    ]


def as_saved(stack):
    cache = stack.new_cache(rollback=1)
    run(stack, cache, 0, 11)
    cache.drop(0, (torch.arange(11) == torch.tensor([[3], [5]])).expand(2, -1, -1))
    return cache


def test_it_goes_on_as_a_new_cache_of_the_same_tokens():
    stack = attnspec.compile(TEXT)
    caches = stack.load_cache(FILE), as_saved(stack)
    for cache in caches:
        cache.rollback(1)
    torch.testing.assert_close(*(run(stack, cache, 10, 14) for cache in caches))


if __name__ == "__main__":
    as_saved(attnspec.compile(TEXT)).save(FILE)
