"""Layers that are written alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.simplify.forms import identity


def distinct_layers(layout: Layout) -> list[list[Layer]]:
    """The layers, grouped by pattern and options. Those of a group differ only in the links of `random`."""
    groups: dict[object, list[Layer]] = {}
    # Repeated layers share their pattern, which may be slow to hash.
    known: dict[object, list[Layer]] = {}
    for layer in layout:
        if (key := (id(layer.pattern), layer.options)) not in known:
            known[key] = groups.setdefault((layer.pattern, layer.options), [])
        known[key].append(layer)
    return list(groups.values())


def distinct_attention_layers(layout: Layout) -> list[list[Layer]]:
    return [group for group in distinct_layers(layout) if not group[0].is_mamba]


def first_alike(layers: Iterable[Layer]) -> list[Layer]:
    """For each layer, the first one that has the same plan."""
    by_identity: dict[Hashable, Layer] = {}
    by_object: dict[int, Layer] = {}  # repeated layers share their pattern, which may be slow to normalise
    firsts = []
    for layer in layers:
        first = by_object.get(id(layer.pattern))
        if first is None:
            first = by_identity.setdefault(None if layer.is_mamba else identity(layer), layer)
            if not layer.uses_random:
                by_object[id(layer.pattern)] = first
        firsts.append(first)
    return firsts
