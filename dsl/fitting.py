"""A pattern file on a model's layers. `hf.apply` and the commands' `--model` share this rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from attnspec import dsl
from attnspec.compiler.layout import Layer, Layout


def to_model(
    pattern: Layout | Layer | str, attends: Sequence[bool], causal: bool, name: str, cross: bool = False
) -> Layout:
    """The file, cycled to the layers of the model `name`. `attends` says which of them have attention.

    A file that lists only attention layers is cycled over those, and the others become `mixer`.
    """
    layout = dsl.as_layout(pattern)
    if layout.cross and not cross:
        raise ValueError(f"the pattern is `cross`, but {name}'s layers attend within one sequence")
    if cross and not layout.cross:
        raise ValueError(f"{name}'s layers attend to another sequence: start the pattern with `cross`")
    if causal and not layout.causal:
        raise ValueError(f"the pattern is bidirectional, but {name} is a causal decoder")
    if layout.causal and not causal:
        raise ValueError(f"the pattern is causal, but {name} is an encoder: start it with `bidirectional`")
    layout = dsl.cycled(layout, len(attends))
    if all(layer.attends for layer in layout) and not all(attends):
        others = frozenset(number for number, has_attention in enumerate(attends) if not has_attention)
        layout = dsl.cycled(pattern, len(attends), without_attention=others)
    for layer, has_attention in zip(layout, attends, strict=True):
        if layer.attends != has_attention:
            raise ValueError(
                f"layer {layer.number} is `{layer}` in the pattern, but "
                f"{'an attention layer' if has_attention else 'has no attention'} in {name}. "
                "List only attention layers, or start from the model's own pattern"
            )
    return _printable(layout)


def with_sizes_of(own: Layout, pattern: Layout | Layer | str, name: str) -> Layout:
    """`to_model` for the model whose own layout is `own`, with that model's sizes and mixers."""
    layout = to_model(pattern, [layer.attends for layer in own], own.causal, name, own.cross)
    pairs = zip(layout, own, strict=True)
    layers = (replace(layer, model=theirs.model, mixer=theirs.mixer) for layer, theirs in pairs)
    return _printable(Layout(tuple(layers)))


def _printable(layout: Layout) -> Layout:
    names = (*layout.inputs, *(layout.grid.axes if layout.grid else ()))
    if "mixer" in names and any(layer.mixer for layer in layout):
        raise ValueError("the pattern's own name 'mixer' hides the word for this model's mixers: rename it")
    return layout
