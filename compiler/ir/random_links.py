"""Draws the links of `random`: for each row of queries, a few distinct blocks of keys.

They come from a hash of the seed, the layer, the head and the row, so every backend draws the same ones and
nothing is stored. Trained models depend on every bit of this; docs/random.md states it.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler.ir import PatternError

MAX_LINKS = 1024  # a row; sampling takes time in the square of this

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def draw(
    seed: ArrayLike,
    layer: int,
    head: int,
    row: NDArray[np.int64],
    blocks: NDArray[np.int64],
    count: ArrayLike,
) -> NDArray[np.int64]:
    """Returns min(count, blocks) distinct numbers below `blocks` for each row: (links, rows), -1 for none."""
    count = np.minimum(count, blocks)
    links = int(count.max(initial=0))
    check_count(links)
    state = np.zeros(1, np.uint64)
    for word in (seed, layer, head, row):
        state = _absorb(state, word)
    chosen = np.empty((links, len(row)), np.int64)
    # Floyd's sampling: pick from 0 to `top`, which rises by one a step, and take `top` in place of a repeat.
    for step in range(links):
        top = blocks - count + step
        pick = (_absorb(state, step) % (top + 1).astype(np.uint64)).astype(np.int64)
        taken = (chosen[:step] == pick).any(axis=0)
        chosen[step] = np.where(step < count, np.where(taken, top, pick), -1)
    return chosen


def seed_from_head(seed: NDArray[np.int64], layer: int, first_head: int) -> NDArray[np.int64]:
    """Returns the seeds under which head `h` draws what head `first_head + h` draws under the given ones.

    A head's number is added to the hash of the seed and the layer, in steps of `_GAMMA`. So this adds
    `first_head` steps to that hash and runs it backwards, and no kernel needs to know of a first head.
    """
    if not first_head:
        return seed
    state = _absorb(_absorb(np.zeros(1, np.uint64), seed), layer)
    state = state + np.array([first_head], np.uint64) * _GAMMA
    state = _unmix(state) - np.array([layer + 1], np.uint64) * _GAMMA
    return (_unmix(state) * _inverse(_GAMMA) - np.uint64(1)).astype(np.int64)


def check_count(links: int) -> None:
    """Raises PatternError if that is too many links for a row."""
    if links > MAX_LINKS:
        raise PatternError(f"random would draw {links:,} links a row; the limit is {MAX_LINKS:,}")


def _absorb(state: NDArray[np.uint64], word: ArrayLike) -> NDArray[np.uint64]:
    """Returns SplitMix64's output number `word`, counting from 0, for the seed `state`."""
    x = state + (np.atleast_1d(np.asarray(word, np.int64)).astype(np.uint64) + np.uint64(1)) * _GAMMA
    x = (x ^ (x >> np.uint64(30))) * _MULTIPLIERS[0]
    x = (x ^ (x >> np.uint64(27))) * _MULTIPLIERS[1]
    return x ^ (x >> np.uint64(31))


def _unmix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns the sum `state + (word + 1) * _GAMMA` from which `_absorb` made `x`, by undoing its steps."""
    x = _undo_shift(x, 31) * _inverse(_MULTIPLIERS[1])
    x = _undo_shift(x, 27) * _inverse(_MULTIPLIERS[0])
    return _undo_shift(x, 30)


def _undo_shift(x: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
    """Returns the inverse of `x ^ (x >> bits)`, for 22 bits or more."""
    return x ^ (x >> np.uint64(bits)) ^ (x >> np.uint64(2 * bits))


def _inverse(odd: np.uint64) -> np.uint64:
    """Returns the number whose product with this one is 1, modulo 2**64."""
    return np.uint64(pow(int(odd), -1, 2**64))
