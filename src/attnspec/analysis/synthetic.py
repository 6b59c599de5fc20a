"""Inputs for a pattern when the real ones are not given."""

from __future__ import annotations

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Layer

UNSORTED_STYLES = 4, 5
STYLES = 6  # consecutive seeds give inputs of different kinds


def synthetic_inputs(
    layer: Layer, batch: int, length: int, heads: int, kv_heads: int, seed: int
) -> dict[str, Ints]:
    """Values for each input that the layer reads. Layers of one file get the same for the same name."""
    made = {}
    for name in layer.input_names:
        rng = np.random.default_rng([seed, *name.encode()])
        if name in layer.table_inputs:
            axes = [(), (batch, heads), (1, kv_heads), (batch, 1)][seed % 4]
            made[name] = _links(layer, name, axes, length, rng)
        else:
            made[name] = _tags(layer, batch, length, seed % STYLES, rng)
    return made


def _tags(layer: Layer, batch: int, length: int, style: int, rng: np.random.Generator) -> Ints:
    """Marked spans, noise, rising ids, runs of named values, times out of order, or scattered coordinates."""
    chance, choice = rng.random((length, 2, batch)).transpose(1, 2, 0)  # a shorter case is a prefix
    if style == 1:
        return (choice * 4).astype(np.int64)
    if style == 4:
        return np.arange(length) + (choice * 12).astype(np.int64)
    if style == 5:
        return (choice * 42).astype(np.int64) - 2
    starts = chance < max(0.2 * min(1, 64 / max(length, 1)), 1 / 256)
    if style == 2:
        return starts.cumsum(axis=1)
    if style == 0:
        since_start = np.arange(length) - np.maximum.accumulate(starts * np.arange(length), axis=1)
        return (since_start < 3) * (1 + starts.cumsum(axis=1))
    named = {
        part.value + step
        for node in ir.walk(layer.predicate)
        if isinstance(node, ir.Compare) and any(isinstance(part, ir.Lookup) for part in ir.walk(node))
        for part in ir.walk(node)
        if isinstance(part, ir.Const) and abs(part.value) < ir.INT64_MAX
        for step in (-1, 0, 1)
    }
    values = np.array(sorted(named | {-1, 0, 1, 2}))
    return values[starts.cumsum(axis=1) % len(values)]


def _links(layer: Layer, name: str, axes: tuple[int, ...], length: int, rng: np.random.Generator) -> Ints:
    """Three links a row, with some that repeat, some -1 and some out of range."""
    uses = [node for node in ir.walk(layer.predicate) if isinstance(node, ir.Links) and node.table == name]
    block = min(use.block.value if isinstance(use.block, ir.Const) else 1 for use in uses)
    blocks = -(-length // max(block, 1))
    return rng.integers(-1, blocks + 1, (*axes, length, 3))
