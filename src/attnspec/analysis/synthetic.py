"""Inputs for a pattern and its score when the real ones are not given."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from attnspec.analysis.counting import with_stand_ins
from attnspec.analysis.index_ranges import guarded_parts, largest_index
from attnspec.analysis.sequence import has_row_per_query, table_uses
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints, read_batch
from attnspec.compiler.inputs import CallSizes, InputAxes, Use, is_per_token
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Options
from attnspec.compiler.planner import build_plan
from attnspec.compiler.simplify.bounds import Range, any_element
from attnspec.compiler.simplify.faults import Guards, own_faults

UNSORTED_STYLES = 4, 5
STYLES = 6  # consecutive seeds give inputs of different kinds
MAX_ENTRIES = 2**28

_POOL = 4096  # of floating-point values
_WILD = np.array([-2, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, 2**62, -(2**63)])  # the first three fit 32 bits
_WIDEST = 1024  # of a made-up window or stride
_SMALL_VALUES = range(8), range(1, 9), range(1, 3), range(2)  # tried in turn where a value may raise


class TooManyEntries(PatternError):
    """An input is too large to make up at this length."""


def synthetic_inputs(
    layers: Layer | Iterable[Layer],
    batch: int,
    length: int,
    heads: int,
    kv_heads: int,
    seed: int,
    *,
    scores: bool = False,
    queries: int | None = None,
    max_entries: int = MAX_ENTRIES,
) -> dict[str, Any]:
    """Values for each input that the patterns read, and with `scores` for those that the scores read.

    The arrays fit all the layers given. Seed 0 gives every batch row and head its own entries. An input is
    float32 unless a pattern or an index reads it. One of more than `max_entries` raises PatternError.
    """
    given = [layers] if isinstance(layers, Layer) else layers
    readers = (x if scores else replace(x, options=Options()) for x in given if x.attends)
    uses, count = _uses(tuple(readers)), length if queries is None else queries
    sizes = CallSizes(batch, heads, count, length, kv_heads, cross=any(x.cross for x in uses.layers))
    return _Maker(uses, sizes, seed, max_entries).inputs()


def reads_integers(layer: Layer) -> bool:
    """Whether the values that are made up can decide if it raises."""
    uses = _uses((layer,))
    return uses.axes.keys() != uses.floating


class _Uses:
    """What some layers do with their inputs."""

    def __init__(self, layers: tuple[Layer, ...]) -> None:
        self.layers = list({(x.pattern, x.options.score): x for x in layers}.values())
        self.axes: dict[str, InputAxes] = {}
        for layer in self.layers:
            for name, axes in layer.input_axes.items():
                self.axes[name] = tuple(map(frozenset.union, axes, self.axes.get(name, axes)))
        nodes = [node for layer in self.layers for node, _ in guarded_parts(layer, ())]
        self.links = table_uses(self.layers)
        self.tests = [node for node in nodes if isinstance(node, ir.Compare) and _names(node)]
        in_indices = _names(*(x for node in nodes if isinstance(node, ir.Element) for x in node.indices))
        self.floating = (
            set(self.axes) - in_indices - {x for layer in self.layers for x in layer.inputs_for(Use.PATTERN)}
        )
        self.positive = _names(*(x for node in nodes for x in _needs_positive(node)))
        parts = [(layer, *part) for layer in self.layers for part in guarded_parts(layer, self.floating)]
        self.reads = list(dict.fromkeys((x, guards) for _, x, guards in parts if isinstance(x, ir.Element)))
        self.faults: list[tuple[Layer, Guards]] = [  # those that an input's values decide
            (layer, (*guards, trigger))
            for layer, node, guards in dict.fromkeys(parts)
            for trigger in _triggers(node, self.floating)
            if _names(trigger)
        ]
        self.limited = [  # indices on an axis whose size a bare index settles
            (layer, guards, node.name, axis, index)
            for layer, node, guards in dict.fromkeys(parts)
            for axis, index in enumerate(node.indices if isinstance(node, ir.Element) else ())
            if isinstance(node, ir.Element) and _names(index) and self.axes[node.name][axis] != {""}
        ]
        self.risky = sorted(_names(*(guards[-1] for _, guards in self.faults)))

    def named_values(self, name: str) -> Ints:
        """Beside the constants that it is compared with."""
        parts = (part for test in self.tests if name in _names(test) for part in _outside_indices(test))
        named = {x.value for x in parts if isinstance(x, ir.Const) and abs(x.value) < ir.INT64_MAX}
        return np.array(sorted({value + step for value in named for step in (-1, 0, 1)} | {-1, 0, 1, 2}))

    def is_a_distance(self, name: str) -> bool:
        tests = (test for test in self.tests if name in _names(test))
        return any(part in (ir.QUERY, ir.KEY) for test in tests for part in _outside_indices(test))


_uses = lru_cache(maxsize=64)(_Uses)


class _Maker:
    """An input's *source* is the whole array if it has two axes, or else values to draw the entries from."""

    def __init__(self, uses: _Uses, sizes: CallSizes, seed: int, max_entries: int) -> None:
        self.uses, self.sizes, self.seed, self.max_entries = uses, sizes, seed, max_entries

    def inputs(self) -> dict[str, Any]:
        uses = self.uses
        sources = {name: self._source(name) for name in sorted(uses.axes)}
        # From constants that raise nowhere, each input in turn takes the most varied values that do not.
        for constant in (1, 0) if uses.risky else ():
            if self._is_safe(plain := sources | dict.fromkeys(uses.risky, np.array([constant]))):
                sources = plain
                for name in uses.risky:
                    tried = (sources | {name: source} for source in self._small_sources(name))
                    sources = next(filter(self._is_safe, tried), sources)
                break
        return self._arrays(sources, sources)

    def _rng(self, name: str, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *name.encode(), *stream])

    def _source(self, name: str) -> Any:
        uses, rng, length = self.uses, self._rng(name), self.sizes.keys
        if name in uses.risky:
            return np.array(_SMALL_VALUES[0])
        if name in uses.floating:
            if name in uses.positive:  # below 1 too, for `log(1 - x[i])`
                return rng.uniform(0.25, 0.95, _POOL).astype(np.float32)
            is_compared = name in _names(*uses.tests)  # so some entries must be equal
            return np.arange(-4, 5, dtype=np.float32) / 2 if is_compared else rng.standard_normal(_POOL, "f")
        if is_per_token(uses.axes[name]):
            length = self._size(name, 1, {})
            return _tags(uses.named_values(name), self.sizes.batch, length, self.seed % STYLES, rng)
        if uses.is_a_distance(name):
            return np.unique(np.geomspace(2, min(max(length // 2, 2), _WIDEST), 24).astype(np.int64))
        named = uses.named_values(name)
        if len(named) > 4:
            return named
        return np.array([-1, 0, 0, 1, 2] if self.seed % 2 else [False, True])

    def _small_sources(self, name: str) -> Iterator[Ints]:
        yield from map(np.array, _SMALL_VALUES)
        if is_per_token(self.uses.axes[name]):  # rising, for `table[time[i] - time[j]]`
            shape = self.sizes.batch, self._size(name, 1, {})
            yield 1 + self._rng(name).integers(3, size=shape).cumsum(axis=1)

    def _is_safe(self, sources: dict[str, Any]) -> bool:
        batch_size, heads, queries, length, *_ = self.sizes
        arrays = self._arrays(sources, sources.keys() - self.uses.floating)
        too_large = [
            (layer, (*guards, ir.Compare(">=", index, ir.Const(self._size(name, axis, {})))))
            for layer, guards, name, axis, index in self.uses.limited
        ]
        for layer, where in (*self.uses.faults, *too_large):
            # `top` may choose any pair or leave it, and stands under no `~` but a guard's own.
            guards = (
                with_stand_ins(x, dict.fromkeys(layer.tops, ir.Truth(not isinstance(x, ir.Not))))
                for x in where
            )
            probe = replace(layer, pattern=ir.And(tuple(guards)), causal=False, options=Options())
            inputs = {name: arrays[name] for name in probe.inputs_for(Use.PATTERN)}
            try:
                batch = read_batch(
                    probe, length, queries=queries, heads=heads, batch_size=batch_size, inputs=inputs
                )
                if build_plan(probe, batch).passes:
                    return False
            except PatternError:
                return False
        return True

    def _arrays(self, sources: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        batch, heads, queries, length, kv_heads, *_ = self.sizes
        known: dict[ir.Expr, Range] = {
            ir.ROW: (0, batch - 1),
            ir.HEAD: (0, heads - 1),
            ir.LENGTH: (1, length),
        }
        for name, source in sources.items():
            extent = (float(source.min()), float(source.max())) if source.size else (0, 0)
            known |= dict.fromkeys((any_element(name), ir.Lookup(name, "i"), ir.Lookup(name, "j")), extent)
        made = {name: self._array(name, sources[name], known) for name in names}
        for name, uses in sorted(self.uses.links.items()):
            axes = [(), (batch, heads), (1, kv_heads or heads), (batch, 1)][self.seed % 4]
            only_queries = self.seed % 2 and has_row_per_query(uses)
            rows = queries if only_queries else max(queries, length)
            made[name] = _links(uses, (*axes, rows), length, self.seed, self._rng(name))
        return made

    def _array(self, name: str, source: Any, known: dict[ir.Expr, Range]) -> Any:
        if source.ndim == 2:
            return source
        shape = tuple(self._size(name, axis, known) for axis in range(len(self.uses.axes[name])))
        if prod(shape) > self.max_entries:
            raise TooManyEntries(
                f"cannot make up input '{name}' for {self.sizes.keys:,} tokens: it would have shape {shape}, "
                f"and the limit is {self.max_entries:,} entries"
            )
        if source.dtype.kind == "i" and prod(shape) > 2**20:
            source = source.astype(np.min_scalar_type(-int(np.abs(source).max()) - 1))
        rng = self._rng(name, 0)
        if prod(shape) <= _POOL:  # a small table has each value equally often, so a few heads all differ
            return rng.permutation(np.resize(rng.permutation(source), prod(shape))).reshape(shape)
        return source[rng.integers(len(source), size=shape, dtype=np.uint16)]

    def _size(self, name: str, axis: int, known: dict[ir.Expr, Range]) -> int:
        batch, heads, queries, length, kv_heads, *_ = self.sizes
        axes = self.uses.axes[name]
        names = axes[axis]
        variant = self._rng(name, 0, axis).integers(4) if self.seed and not is_per_token(axes) else 0
        if names & {"i", "j"} and self.sizes.cross:
            return length if "j" in names else queries
        if names & {"i", "j"}:
            only_queries = names == {"i"} and not is_per_token(axes) and (variant < 2 or length > 256)
            return queries if only_queries else length
        if names >= {"b", "h"}:
            return 1
        if "b" in names:
            return 1 if names == {"b"} and variant == 3 else batch
        if "h" in names:
            return (heads, heads, kv_heads or heads, 1)[variant if names == {"h"} else 0]
        reads = ((read.indices[axis], guards) for read, guards in self.uses.reads if read.name == name)
        side = max(queries, length)
        return 1 + max(0, *(largest_index(index, guards, side, known) for index, guards in reads))


def _names(*nodes: ir.Node) -> set[str]:
    return {x.name for node in nodes for x in ir.walk(node) if isinstance(x, ir.Lookup | ir.Element)}


def _outside_indices(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for child in () if isinstance(node, ir.Element) else ir.children(node):
        yield from _outside_indices(child)


def _needs_positive(node: ir.Node) -> Iterator[ir.Expr]:
    match node:
        case ir.Function("log" | "sqrt", x) | ir.Arith("/" | "//" | "%", _, x) | ir.Arith("**", x, _):
            yield x


def _triggers(node: ir.Node, floating: set[str]) -> Iterator[ir.Condition]:
    """Yields where the node's own step raises, whatever the sizes of the inputs."""
    yield from (fault.where for fault in own_faults(node, floating, known=None))
    if isinstance(node, ir.Element):
        yield from (ir.Compare("<", index, ir.Const(0)) for index in node.indices if not ir.bare_name(index))


def _tags(named: Ints, batch: int, length: int, style: int, rng: np.random.Generator) -> Ints:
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
    return named[starts.cumsum(axis=1) % len(named)]


def _links(
    uses: list[ir.Links], axes: tuple[int, ...], length: int, seed: int, rng: np.random.Generator
) -> Any:
    """Three links a row, some -1 and some out of range. Most seeds add a repeat, and a wild value."""
    block = min(use.block.value if isinstance(use.block, ir.Const) else 1 for use in uses)
    blocks = -(-length // max(block, 1))
    table = rng.integers(-1, blocks + 1, (*axes, 3))
    if not seed % 3:
        return table
    is_narrow = seed % 3 == 1
    wild = rng.choice(_WILD[:3] if is_narrow else _WILD, (*axes, 1))
    table = np.concatenate([table[..., :2], wild, table[..., :1], table[..., 2:]], axis=-1)
    return table.astype(np.int32 if is_narrow else np.int64)
