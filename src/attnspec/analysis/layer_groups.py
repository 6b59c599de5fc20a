"""Groups of equal layers, so that work is done once for each group."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.simplify.forms import identity


def same_pattern(layers: Iterable[Layer], *, and_options: bool = False) -> list[list[Layer]]:
    """Layers with equal patterns, in order of first appearance. The links of `random` still differ."""
    groups: dict[Hashable, list[Layer]] = {}
    repeats: dict[Hashable, list[Layer]] = {}  # repeated layers share their pattern, which is slow to hash
    for layer in layers:
        options = layer.options if and_options else None
        if (shared := (id(layer.pattern), options)) not in repeats:
            repeats[shared] = groups.setdefault((layer.pattern, options), [])
        repeats[shared].append(layer)
    return list(groups.values())


def distinct_layers(layout: Layout) -> list[list[Layer]]:
    return same_pattern(layout, and_options=True)


def distinct_attention_layers(layout: Layout) -> list[list[Layer]]:
    return [group for group in distinct_layers(layout) if not group[0].is_mamba]


def first_alike(layout: Layout) -> list[Layer]:
    """For each layer, one layer that stands for all with the same plan."""
    by_plan: dict[Hashable, Layer] = {}
    firsts: dict[int, Layer] = {}
    for group in same_pattern(layout):
        for alike in [[layer] for layer in group] if group[0].uses_random else [group]:
            first = by_plan.setdefault(None if alike[0].is_mamba else identity(alike[0]), alike[0])
            firsts |= dict.fromkeys(map(id, alike), first)
    return [firsts[id(layer)] for layer in layout]
