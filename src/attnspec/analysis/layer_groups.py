"""Groups of equal layers, so that work is done once for each group."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.simplify.forms import identity


def same_pattern(
    layers: Iterable[Layer], also: Callable[[Layer], Hashable] = lambda layer: layer.model.heads
) -> list[list[Layer]]:
    """Layers equal in pattern and in `also`, in order of first appearance. `random`'s links still differ."""
    groups: dict[Hashable, list[Layer]] = {}
    repeats: dict[Hashable, list[Layer]] = {}  # repeated layers share their trees, which are slow to hash
    for layer in layers:
        options = id(layer.options.score), replace(layer.options, score=None)
        shared = id(layer.pattern), options, layer.model, layer.mixer
        if shared not in repeats:
            repeats[shared] = groups.setdefault((layer.pattern, also(layer)), [])
        repeats[shared].append(layer)
    return list(groups.values())


def distinct_layers(layout: Layout) -> list[list[Layer]]:
    return same_pattern(layout, lambda layer: (layer.options, layer.model, layer.mixer))


def distinct_attention_layers(layout: Layout) -> list[list[Layer]]:
    """Of the sizes, only those of a call set layers apart."""
    layers = (layer for layer in layout if layer.attends)
    return same_pattern(layers, lambda x: (x.options, x.model.heads, x.model.kv_heads, x.model.head_dim))


def first_alike(layout: Layout) -> list[Layer]:
    """For each layer, one layer that stands for all with the same plan."""
    by_plan: dict[Hashable, Layer] = {}
    firsts: dict[int, Layer] = {}
    for group in same_pattern(layout):
        for alike in [[layer] for layer in group] if group[0].uses_random else [group]:
            first = alike[0]
            plan = first.attends and (identity(first), first.heads_may_differ and first.model.heads)
            first = by_plan.setdefault(plan, first)
            firsts |= dict.fromkeys(map(id, alike), first)
    return [firsts[id(layer)] for layer in layout]
