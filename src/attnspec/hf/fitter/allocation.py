"""Spends a budget of bytes on the heads that gain most from them."""

from __future__ import annotations

import heapq
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from attnspec.hf.fitter.choices import Choice, Choices

Losses = Mapping[int, NDArray[np.float64]]  # as `Choices.keys`: what the model loses by each choice


def allocate(choices: Choices, losses: Losses, budget: float) -> Choice:
    """From the narrowest windows, it takes the widening with the most gain for a byte until none fits."""
    chosen = choices.all_at(0)
    spare = budget - choices.most_bytes(chosen)
    queue: list[tuple[float, int, int, int]] = []

    def offer(owner: int, head: int, below: int) -> None:
        """The head's best widening among the choices before `below`."""
        now, keys, loss = chosen[owner][head], choices.keys[owner][head], losses[owner][head]
        added = (keys - keys[now]) * choices.key_bytes(owner)
        # A wider choice that keeps no more keys is free.
        rates = [
            ((loss[index] - loss[now]) / added[index] if added[index] else -np.inf, -index)
            for index in range(now + 1, below)
        ]
        if rates:
            rate, index = min(rates)
            heapq.heappush(queue, (rate, owner, head, -index))

    count = len(choices.windows) + 1
    for owner, heads in choices.heads.items():
        for head in range(heads):
            offer(owner, head, count)
    while queue:
        _, owner, head, index = heapq.heappop(queue)
        wider = chosen[owner].copy()
        wider[head] = index
        added = choices.layer_bytes(owner, wider) - choices.layer_bytes(owner, chosen[owner])
        if fits := added <= spare:
            chosen[owner], spare = wider, spare - added
        offer(owner, head, count if fits else index)
    return chosen
