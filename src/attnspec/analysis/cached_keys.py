"""What a KV cache holds of a sequence, by the proof that the real one uses."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from attnspec.analysis.layer_groups import same_pattern
from attnspec.analysis.sequence import TokenSequence
from attnspec.analysis.sizes import Sizes
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.simplify.liveness import head_classes, may_be_seen
from attnspec.compiler.simplify.top_sizes import block_sizes


class CachedKeys(NamedTuple):
    tokens: int = 0  # alive on any head
    block_means: int = 0  # for `top`
    by_head: tuple[int, ...] = (0,)  # for each KV head, or one for all if they are alike

    def nbytes(self, sizes: Sizes) -> int | None:
        """A latent stands for all heads, so it lives while any of them needs it."""
        key_bytes, mean_bytes = sizes.cached_bytes, sizes.block_mean_bytes if self.block_means else 0
        if key_bytes is None or mean_bytes is None:
            return None
        keys = self.tokens if sizes.latent_dim else Fraction(sum(self.by_head), len(self.by_head))
        return round(keys * key_bytes) + self.block_means * mean_bytes


def cached_keys(
    layout: Layout, firsts: list[Layer], layer_sizes: list[Sizes], sequence: TokenSequence
) -> list[CachedKeys]:
    """For each layer, the keys that it, or a layer that reads its keys, may still see."""
    # What `random` may draw is the same in every layer, so one layer stands for all with its pattern.
    distinct = {first.number: first for first in firsts if sequence.n and first.attends}
    alike = {layer.number: group[0] for group in same_pattern(distinct.values()) for layer in group}
    readers: dict[int, frozenset[int]] = dict.fromkeys((layer.number for layer in layout), frozenset())
    for layer, first in zip(layout, firsts, strict=True):
        if first.number in alike:
            readers[layout.kv_owner(layer).number] |= {alike[first.number].number}
    uses = [(readers[layer.number], x.kv_heads) for layer, x in zip(layout, layer_sizes, strict=True)]
    found = {
        (numbers, kv_heads): _live_keys([distinct[number] for number in numbers], kv_heads, sequence)
        for numbers, kv_heads in set(uses)
    }
    return [found[use] for use in uses]


def _live_keys(layers: list[Layer], kv_heads: int | None, sequence: TokenSequence) -> CachedKeys:
    """As in the cache itself, only the last document's keys can be alive. `cross` keeps them all."""
    if not layers:
        return CachedKeys()
    if layers[0].cross:
        return CachedKeys(sequence.n, 0, (sequence.n,))
    batches = [sequence.batch(layer) for layer in layers]
    readers = [(layer, batch.heads) for layer, batch in zip(layers, batches, strict=True)]
    length, most_heads = int(batches[0].keys.length[-1]), max(batch.heads for batch in batches)
    kv_heads = min(kv_heads or most_heads, most_heads)  # one stands for all if the heads are alike
    values = {name: x[-length:] for batch in batches for name, x in batch.keys.values.items()}
    keys, on_any_head = replace(batches[0].keys[-length:], values=values), np.zeros(length, bool)
    by_head = np.zeros(kv_heads, np.int64)
    for forms, heads in head_classes([(layer, max(n, kv_heads)) for layer, n in readers], kv_heads).items():
        is_alive = may_be_seen(forms, keys, length - 1)
        on_any_head |= is_alive
        by_head[heads] = is_alive.sum()
    means = sum(length // size for size in block_sizes(readers))
    return CachedKeys(int(on_any_head.sum()), means, tuple(by_head.tolist()))
