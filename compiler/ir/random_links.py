"""The links that `random` draws. Trained models depend on every bit of this; docs/random.md states it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler.ir.errors import PatternError

MAX_LINKS = 1024  # a row; sampling takes time in the square of this

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def draw(
    seed: ArrayLike,
    layer: int,
    head: int,
    row: NDArray[np.int64],
    blocks: NDArray[np.int64],
    count: ArrayLike,
) -> NDArray[np.int64]:
    """For each row, min(count, blocks) distinct blocks out of `blocks`: (links, rows), padded with -1."""
    count = np.minimum(count, blocks)
    links = int(count.max(initial=0))
    check_count(links)
    state = np.zeros(1, np.uint64)
    for word in (seed, layer, head, row):
        state = _absorb(state, word)
    chosen = np.empty((links, len(row)), np.int64)
    for step in range(links):  # Floyd's sampling
        top = blocks - count + step
        pick = (_absorb(state, step) % (top + 1).astype(np.uint64)).astype(np.int64)
        taken = (chosen[:step] == pick).any(axis=0)
        chosen[step] = np.where(step < count, np.where(taken, top, pick), -1)
    return chosen


def check_count(links: int) -> None:
    if links > MAX_LINKS:
        raise PatternError(f"random would draw {links:,} links a row; the limit is {MAX_LINKS:,}")


def _absorb(state: NDArray[np.uint64], word: ArrayLike) -> NDArray[np.uint64]:
    """SplitMix64's output number `word`, counting from 0, for the seed `state`."""
    x = state + (np.atleast_1d(np.asarray(word, np.int64)).astype(np.uint64) + np.uint64(1)) * _GAMMA
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
