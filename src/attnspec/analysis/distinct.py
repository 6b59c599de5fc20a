"""Layers that are written alike."""

from __future__ import annotations

from attnspec.compiler.layout import Layer, Layout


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
