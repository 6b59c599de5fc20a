"""Makes up the inputs that a user did not give, for `verify`, `check` and the pictures.

Not any array will do. It must have the right shape, be long enough for every index, hold values that the
pattern tells apart, and cause no **fault**, such as a division by zero or an index out of range. So
`_InputUses` first reads what the layers do with each input, and `_InputMaker` then draws arrays to suit.

Inputs and their axes are explained in `compiler/inputs.py`, and guards in `compiler/simplify/faults.py`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.counting import with_stand_ins
from attnspec.analysis.sequence import has_row_per_query, table_uses
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints, read_batch
from attnspec.compiler.inputs import CallSizes, InputAxes, Use, is_per_token
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Options
from attnspec.compiler.planner import build_plan
from attnspec.compiler.rewriting import as_evaluated
from attnspec.compiler.simplify.bounds import Boxes, Range, Ranges, any_element, bounds, refine_boxes
from attnspec.compiler.simplify.faults import Guards, guarded_nodes, own_faults

# An input with an integer for each token takes one of these styles, by its seed. See `_token_values`.
STYLES = 6
_SPANS, _NOISE, _RISING_IDS, _RUNS, _JITTERED_TIMES, _COORDINATES = range(STYLES)
UNSORTED_STYLES = _JITTERED_TIMES, _COORDINATES
MAX_ENTRIES = 2**28

_POOL = 4096  # floating-point values to draw from
_WILD = np.array([-2, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, 2**62, -(2**63)])  # the first three fit 32 bits
_WIDEST = 1024  # of a made-up window or stride
_SMALL_VALUES = range(8), range(1, 9), range(1, 3), range(2)  # tried in turn where a value may raise
_MOST_BOXES = 2**12  # in the search for an index's largest value

_Arrays = dict[str, NDArray[Any]]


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
    """Returns an array for each input that the patterns read, and with `scores` for those that scores read.

    The arrays fit all the layers given. Consecutive seeds give different styles and shapes, and seed 0 gives
    every batch row and head its own entries. An input is float32 unless a pattern or an index reads it.
    One of more than `max_entries` raises TooManyEntries.

    >>> from attnspec import parse
    >>> layout = parse("input part, bias; same(part) & local(8) with score = qk + bias[h, i - j]")
    >>> inputs = synthetic_inputs(layout, 2, 16, 4, 4, seed=0, scores=True)
    >>> inputs["part"].shape, inputs["bias"].shape
    ((2, 16), (4, 8))
    """
    if isinstance(layers, Layer):
        layers = [layers]
    readers = [layer if scores else replace(layer, options=Options()) for layer in layers if layer.attends]
    cross = any(layer.cross for layer in readers)
    sizes = CallSizes(batch, heads, length if queries is None else queries, length, kv_heads, cross=cross)
    return _InputMaker(_input_uses(tuple(readers)), sizes, seed, max_entries).inputs()


def reads_integers(layer: Layer) -> bool:
    """Returns whether the layer indexes any integer input, so that made-up values may decide if it raises."""
    uses = _input_uses((layer,))
    return uses.axes.keys() != uses.floating


class _InputUses:
    """What some layers do with their inputs, whatever the sizes of a call."""

    def __init__(self, layers: tuple[Layer, ...]) -> None:
        self.layers = list({(layer.pattern, layer.options.score): layer for layer in layers}.values())
        self.link_tables = table_uses(self.layers)
        self.axes: dict[str, InputAxes] = {}  # of all other inputs
        for layer in self.layers:
            for name, axes in layer.input_axes.items():
                self.axes[name] = tuple(map(frozenset.union, axes, self.axes.get(name, axes)))

        nodes = [node for layer in self.layers for node, _ in _guarded_nodes(layer, ())]
        indices = (index for node in nodes if isinstance(node, ir.Element) for index in node.indices)
        in_patterns = {name for layer in self.layers for name in layer.inputs_for(Use.PATTERN)}
        self.floating = set(self.axes) - names_read(*indices) - in_patterns
        self.must_be_positive = names_read(
            *(operand for node in nodes for operand in _positive_operands(node))
        )
        self.comparisons = [node for node in nodes if isinstance(node, ir.Compare) and names_read(node)]

        self.reads: set[tuple[ir.Element, Guards]] = set()
        # Faults that an input's values decide: conditions that all hold there, the trigger last.
        self.faults: list[tuple[Layer, Guards]] = []
        # Indices that depend on an input, on an axis whose size a bare index settles: its input and axis.
        self.bounded_indices: list[tuple[Layer, Guards, ir.Expr, str, int]] = []
        for layer in self.layers:
            for node, guards in dict.fromkeys(_guarded_nodes(layer, self.floating)):
                triggers = filter(names_read, _triggers(node, self.floating))
                self.faults += [(layer, (*guards, trigger)) for trigger in triggers]
                if isinstance(node, ir.Element):
                    self.reads.add((node, guards))
                    for axis, index in enumerate(node.indices):
                        if names_read(index) and self.axes[node.name][axis] != {""}:
                            self.bounded_indices.append((layer, guards, index, node.name, axis))
        # An input is **risky** if a trigger reads it.
        self.risky = sorted(names_read(*(conditions[-1] for _, conditions in self.faults)))

    def telling_values(self, name: str) -> Ints:
        """Returns -1 to 2, and each constant that the input is compared with, and its two neighbours."""
        constants = [part.value for part in self._compared_with(name) if isinstance(part, ir.Const)]
        near = {value + step for value in constants if abs(value) < ir.INT64_MAX for step in (-1, 0, 1)}
        return np.array(sorted(near | {-1, 0, 1, 2}))

    def is_a_distance(self, name: str) -> bool:
        """Returns whether the input is compared with positions, as the width of a window is."""
        return any(part in (ir.QUERY, ir.KEY) for part in self._compared_with(name))

    def _compared_with(self, name: str) -> Iterator[ir.Node]:
        for comparison in self.comparisons:
            if name in names_read(comparison):
                yield from _outside_indices(comparison)


_input_uses = lru_cache(maxsize=64)(_InputUses)


@dataclass
class _InputMaker:
    """Draws the inputs for one call, in two steps.

    First each input gets a **source**: a 1-D pool of values, or for an input with an integer for each token
    the whole (batch, length) array. The sources bound every index, which settles the shapes. Then each pool
    fills an array of its input's shape.
    """

    uses: _InputUses
    sizes: CallSizes
    seed: int
    max_entries: int

    def inputs(self) -> _Arrays:
        """Returns an array for every input that the layers read."""
        sources = {name: self._source(name) for name in sorted(self.uses.axes)}
        if self.uses.risky:
            sources = self._without_faults(sources)
        return self._arrays(sources, sources.keys())

    def _rng(self, name: str, *stream: int) -> np.random.Generator:
        """Returns a generator of the input's own, so that no input's values depend on the others' draws."""
        return np.random.default_rng([self.seed, *name.encode(), *stream])

    def _source(self, name: str) -> NDArray[Any]:
        """Returns the values that the input may hold, chosen by what the layers do with it."""
        uses = self.uses
        rng = self._rng(name)
        if name in uses.risky:
            return np.array(_SMALL_VALUES[0])
        if name in uses.floating:
            if name in uses.must_be_positive:  # and below 1, for `log(1 - x[i])`
                return rng.uniform(0.25, 0.95, _POOL).astype(np.float32)
            if name in names_read(*uses.comparisons):  # few values, so that some entries are equal
                return np.arange(-4, 5, dtype=np.float32) / 2
            return rng.standard_normal(_POOL, np.float32)
        telling = uses.telling_values(name)
        if is_per_token(uses.axes[name]):
            length = self._axis_size(name, 1, {})
            return _token_values(telling, self.sizes.batch, length, self.seed % STYLES, rng)
        if uses.is_a_distance(name):
            widest = min(max(self.sizes.keys // 2, 2), _WIDEST)
            return np.unique(np.geomspace(2, widest, 24).astype(np.int64))
        if len(telling) > 4:  # it is compared with some constant besides 0 and 1
            return telling
        return np.array([-1, 0, 0, 1, 2] if self.seed % 2 else [False, True])

    def _without_faults(self, sources: _Arrays) -> _Arrays:
        """Returns sources for which the risky inputs cause no fault, or these if it finds none.

        It starts from a constant that is safe. Each input in turn then takes the first values that stay so.
        """
        for value in (1, 0):
            safe = sources | dict.fromkeys(self.uses.risky, np.array([value]))
            if self._is_safe(safe):
                for name in self.uses.risky:
                    attempts = (safe | {name: source} for source in self._small_sources(name))
                    safe = next(filter(self._is_safe, attempts), safe)
                return safe
        return sources

    def _small_sources(self, name: str) -> Iterator[Ints]:
        """Yields the sources to try for a risky input, the most varied first."""
        yield from map(np.array, _SMALL_VALUES)
        if is_per_token(self.uses.axes[name]):  # rising, for `table[time[i] - time[j]]`
            shape = self.sizes.batch, self._axis_size(name, 1, {})
            yield 1 + self._rng(name).integers(3, size=shape).cumsum(axis=1)

    def _is_safe(self, sources: _Arrays) -> bool:
        """Returns whether no pair meets a fault. Each fault is planned as a pattern, which must be empty."""
        sizes = self.sizes
        arrays = self._arrays(sources, sources.keys() - self.uses.floating)
        past_the_end = [
            (layer, (*guards, ir.Compare(">=", index, ir.Const(self._axis_size(name, axis, {})))))
            for layer, guards, index, name, axis in self.uses.bounded_indices
        ]
        for layer, conditions in (*self.uses.faults, *past_the_end):
            # `top` may choose any pair or leave it, so it takes whichever value meets the condition.
            # It stands under no `~` but a guard's own.
            terms = tuple(
                with_stand_ins(term, dict.fromkeys(layer.tops, ir.Truth(not isinstance(term, ir.Not))))
                for term in conditions
            )
            probe = replace(layer, pattern=ir.And(terms), causal=False, options=Options())
            inputs = {name: arrays[name] for name in probe.inputs_for(Use.PATTERN)}
            try:
                batch = read_batch(
                    probe,
                    sizes.keys,
                    queries=sizes.queries,
                    heads=sizes.heads,
                    batch_size=sizes.batch,
                    inputs=inputs,
                )
                if build_plan(probe, batch).passes:
                    return False
            except PatternError:
                return False
        return True

    def _arrays(self, sources: _Arrays, names: Iterable[str]) -> _Arrays:
        """Returns an array for each of `names`, filled from its source, and every table of links.

        All the sources are needed, since one input's values may index another and so decide its shape.
        """
        ranges: dict[ir.Expr, Range] = {
            ir.ROW: (0, self.sizes.batch - 1),
            ir.HEAD: (0, self.sizes.heads - 1),
            ir.LENGTH: (1, self.sizes.keys),
        }
        for name, source in sources.items():
            extent = (float(source.min()), float(source.max())) if source.size else (0, 0)
            ranges |= dict.fromkeys((any_element(name), ir.Lookup(name, "i"), ir.Lookup(name, "j")), extent)
        arrays = {name: self._array(name, sources[name], ranges) for name in names}
        return arrays | {name: self._link_table(name) for name in sorted(self.uses.link_tables)}

    def _array(self, name: str, source: NDArray[Any], ranges: Ranges) -> NDArray[Any]:
        """Returns one input's array, long enough for its indices while their variables are in `ranges`."""
        if source.ndim == 2:
            return source
        shape = tuple(self._axis_size(name, axis, ranges) for axis in range(len(self.uses.axes[name])))
        entries = prod(shape)
        if entries > self.max_entries:
            raise TooManyEntries(
                f"cannot make up input '{name}' for {self.sizes.keys:,} tokens: it would have shape {shape}, "
                f"and the limit is {self.max_entries:,} entries"
            )
        if source.dtype.kind == "i" and entries > 2**20:  # a large table gets the narrowest signed type
            source = source.astype(np.min_scalar_type(-int(np.abs(source).max()) - 1))
        rng = self._rng(name, 0)
        if entries <= _POOL:  # a small table has each value equally often, so a few heads all differ
            return rng.permutation(np.resize(rng.permutation(source), entries)).reshape(shape)
        return source[rng.integers(len(source), size=shape, dtype=np.uint16)]

    def _axis_size(self, name: str, axis: int, ranges: Ranges) -> int:
        """Returns the size of an input's axis. `ranges` matters only if no bare index reads the axis."""
        sizes = self.sizes
        per_token = is_per_token(self.uses.axes[name])
        indices = self.uses.axes[name][axis]
        # An axis may have several valid sizes, such as 1 or the batch's. Seeds other than 0 pick among them.
        variant = self._rng(name, 0, axis).integers(4) if self.seed and not per_token else 0
        if indices & {"i", "j"}:
            if sizes.cross:
                return sizes.keys if "j" in indices else sizes.queries
            only_queries = indices == {"i"} and not per_token and (variant < 2 or sizes.keys > 256)
            return sizes.queries if only_queries else sizes.keys
        if indices >= {"b", "h"}:
            return 1
        if "b" in indices:
            return 1 if indices == {"b"} and variant == 3 else sizes.batch
        if indices == {"h"}:
            return (sizes.heads, sizes.heads, sizes.kv_heads or sizes.heads, 1)[variant]
        if "h" in indices:
            return sizes.heads
        length = max(sizes.queries, sizes.keys)
        reads = ((read.indices[axis], guards) for read, guards in self.uses.reads if read.name == name)
        return 1 + max(0, *(_largest_index(index, guards, length, ranges) for index, guards in reads))

    def _link_table(self, name: str) -> NDArray[np.integer]:
        """Returns three links a row, some -1 or out of range. Most seeds add a repeat and a wild value."""
        sizes = self.sizes
        uses = self.uses.link_tables[name]
        leading_axes = [(), (sizes.batch, sizes.heads), (1, sizes.kv_heads or sizes.heads), (sizes.batch, 1)]
        only_queries = self.seed % 2 and has_row_per_query(uses)
        rows = sizes.queries if only_queries else max(sizes.queries, sizes.keys)
        shape = (*leading_axes[self.seed % 4], rows)
        block = min(use.block.value if isinstance(use.block, ir.Const) else 1 for use in uses)
        blocks = -(-sizes.keys // max(block, 1))
        rng = self._rng(name)
        table = rng.integers(-1, blocks + 1, (*shape, 3))
        if self.seed % 3 == 0:
            return table
        is_narrow = self.seed % 3 == 1
        wild = rng.choice(_WILD[:3] if is_narrow else _WILD, (*shape, 1))
        table = np.concatenate([table[..., :2], wild, table[..., :1], table[..., 2:]], axis=-1)
        return table.astype(np.int32 if is_narrow else np.int64)


def names_read(*nodes: ir.Node) -> set[str]:
    """Returns the names of the inputs that these trees index."""
    return {part.name for node in nodes for part in ir.walk(node) if isinstance(part, ir.Lookup | ir.Element)}


def _guarded_nodes(layer: Layer, floating: Container[str]) -> Iterator[tuple[ir.Node, Guards]]:
    """Yields every node of the pattern and the score, with conditions that hold wherever it is evaluated."""
    yield from guarded_nodes(layer.predicate)
    if layer.options.score is not None:
        yield from guarded_nodes(as_evaluated(layer.options.score), floating, (layer.predicate,))


def _outside_indices(node: ir.Node) -> Iterator[ir.Node]:
    """Yields the node and all under it, but nothing between an input's brackets."""
    yield node
    if not isinstance(node, ir.Element):
        for child in ir.children(node):
            yield from _outside_indices(child)


def _positive_operands(node: ir.Node) -> Iterator[ir.Expr]:
    """Yields the node's operand, if it has one, that gives a finite result only when it is positive."""
    match node:
        case ir.Function("log" | "sqrt", x) | ir.Arith("/" | "//" | "%", _, x) | ir.Arith("**", x, _):
            yield x


def _triggers(node: ir.Node, floating: set[str]) -> Iterator[ir.Condition]:
    """Yields where the node's own step raises, whatever the sizes of the inputs."""
    yield from (fault.where for fault in own_faults(node, floating, known=None))
    if isinstance(node, ir.Element):
        yield from (ir.Compare("<", index, ir.Const(0)) for index in node.indices if not ir.bare_name(index))


def _largest_index(index: ir.Expr, guards: Guards, length: int, ranges: Ranges) -> int:
    """Returns at least the index's largest value where the guards hold, or -1 if they never do."""

    def in_sixteen(boxes: Boxes) -> Boxes:
        return boxes.halved(0).halved(0).halved(1).halved(1)

    all_pairs = Boxes.of(range(length), range(length))
    boxes = refine_boxes(ir.And(guards), all_pairs, ranges, in_sixteen, _MOST_BOXES)
    _, highest = bounds(index, boxes.ranges(ranges))
    return int(np.broadcast_to(highest, boxes.number).max(initial=-1))


def _token_values(telling: Ints, batch: int, length: int, style: int, rng: np.random.Generator) -> Ints:
    """Returns (batch, length) integers in one of the styles that real inputs have."""
    # Drawn token by token, so that a shorter case is a prefix of a longer one.
    chance, choice = rng.random((length, 2, batch)).transpose(1, 2, 0)
    if style == _NOISE:
        return (choice * 4).astype(np.int64)
    if style == _JITTERED_TIMES:
        return np.arange(length) + (choice * 12).astype(np.int64)
    if style == _COORDINATES:
        return (choice * 42).astype(np.int64) - 2
    starts_run = chance < max(0.2 * min(1, 64 / max(length, 1)), 1 / 256)
    run_number = starts_run.cumsum(axis=1)
    if style == _RISING_IDS:  # such as 0 0 1 1 1 1 2
        return run_number
    if style == _SPANS:  # such as 1 1 1 0 0 2 2 2 0
        since_start = np.arange(length) - np.maximum.accumulate(starts_run * np.arange(length), axis=1)
        return (since_start < 3) * (1 + run_number)
    return telling[run_number % len(telling)]  # `_RUNS`
