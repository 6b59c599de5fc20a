"""The sizes of a model, from arguments and a file's `model` line."""

from __future__ import annotations

import math
from numbers import Integral
from typing import NamedTuple

from attnspec import stored
from attnspec.compiler.layout import Layout, Model


@stored.storable
class Sizes(NamedTuple):
    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    d_ff: int


def settle_sizes(layout: Layout, *arguments: int | None) -> Sizes:
    """The sizes of every block. `arguments` are in the order of `Sizes`."""
    for layer in layout:
        if layer.mixer:
            raise ValueError(
                f"build cannot make layer {layer.number}: `mixer` only describes another model's part. "
                "Write `mamba` for a state-space layer"
            )
    settled = set()
    for model in dict.fromkeys(layer.model for layer in layout):
        settled.add(sizes := _settle(model, *arguments))
        if model.index_dim:
            raise ValueError(f"build cannot make a layer with index_dim={model.index_dim}: it has no indexer")
        for key in ("latent_dim", "kv_from", "value_dim"):
            size = getattr(model, key)
            if size is not None and (key != "value_dim" or size != sizes.head_dim):
                raise ValueError(
                    f"build cannot make a layer with {key}={size}: its blocks have their own keys "
                    "and values, both of size head_dim"
                )
    if len(settled) > 1:
        differing = [key for key in Sizes._fields[:-1] if len({getattr(each, key) for each in settled}) > 1]
        raise ValueError(f"build makes all layers one size, but they differ in {', '.join(differing)}")
    return settled.pop()


def _settle(
    file: Model,
    d_model: int | None,
    heads: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    d_ff: int | None,
) -> Sizes:
    """Arguments win. The file's `kv_heads` and `head_dim` adapt to a model that the arguments resize."""
    for name, size in zip(Sizes._fields, (d_model, heads, kv_heads, head_dim, d_ff), strict=True):
        if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or size < 1):
            raise ValueError(f"{name} is {size!r}; expected a positive integer")
    width = file.d_model or (file.heads or 0) * (file.head_dim or 0)
    resized = any(given and own and given != own for given, own in ((d_model, width), (heads, file.heads)))
    head_dim = head_dim or (None if resized else file.head_dim)
    heads = heads or file.heads
    d_model = d_model or width or (heads or 0) * (head_dim or 0)
    if not d_model or not heads:
        missing = " and ".join(name for name, size in (("d_model", d_model), ("heads", heads)) if not size)
        raise ValueError(f"build needs {missing}, as an argument or in the file's `model` line")
    if head_dim is None and d_model % heads:
        raise ValueError(f"heads={heads} does not divide d_model={d_model}: change one, or pass head_dim")
    head_dim = head_dim or d_model // heads
    kv_heads = kv_heads or math.gcd(heads, file.kv_heads or heads)
    if heads % kv_heads:
        raise ValueError(f"kv_heads={kv_heads} does not divide heads={heads}")
    return Sizes(*map(int, (d_model, heads, kv_heads, head_dim, d_ff or 4 * d_model)))
