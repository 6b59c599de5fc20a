"""The tokens that an analysis looks at, and each layer's plan on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints, Tokens, by_lower_case_name, read_sequence
from attnspec.compiler.inputs import Use, slot_axes
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Pass, Plan
from attnspec.compiler.planner import build_plan
from attnspec.compiler.simplify.forms import identity
from attnspec.dsl import limits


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


Inputs = Mapping[str, ArrayLike]


def distinct_heads(layer: Layer, heads: int | None, inputs: Inputs | None) -> int:
    """All of the layer's heads, or 1 where they are alike."""
    count = head_count(layer, heads, inputs)
    is_named = layer.uses_random or (layer.pattern is not None and reads_head(layer.pattern))
    if not is_named and _heads_in_tables(layer, inputs) == 1:
        return 1
    if count is None:
        raise ValueError(
            f"layer {layer.number} differs from head to head, and the number of heads is unknown: "
            "pass heads= (--heads on the command line), or add `model heads=N` to the file"
        )
    return count


def heads_around(layer: Layer, head: int, heads: int | None, inputs: Inputs | None) -> int:
    """The heads of a batch on which `head` alone is looked at. That needs no count of the others."""
    count = head_count(layer, heads, inputs)
    if not 0 <= operator.index(head) < (count or limits.HEADS):
        raise ValueError(f"head is {head}; expected a number from 0 to {(count or limits.HEADS) - 1}")
    return count or head + 1


def check_heads(heads: int | None) -> int | None:
    if heads is not None and not 1 <= operator.index(heads) <= limits.HEADS:
        raise ValueError(f"heads is {heads:,}; expected 1 or more, and the limit is {limits.HEADS:,}")
    return heads and operator.index(heads)


def reads_head(node: ir.Node) -> bool:
    """Other than as a bare index, where the input's shape says whether heads differ."""
    bare = ir.HEAD if isinstance(node, ir.Element) else None
    return node == ir.HEAD or any(child != bare and reads_head(child) for child in ir.children(node))


def head_count(layer: Layer, heads: int | None, inputs: Inputs | None) -> int | None:
    """The caller's, or else the file's, or else that of an input's head axis."""
    in_tables = _heads_in_tables(layer, inputs)
    return check_heads(heads) or layer.model.heads or (in_tables if in_tables > 1 else None)


def _heads_in_tables(layer: Layer, inputs: Inputs | None) -> int:
    given = inputs.items() if isinstance(inputs, Mapping) else ()
    # Axes count from the last, since the batch axis may be left out.
    head_axes = {name: [-3] for name in layer.inputs_for(Use.LINKS)}
    for name, axes in layer.input_axes.items():
        if name in layer.inputs_for(Use.INDEX):
            head_axes[name] = [at - len(axes) for at, names in enumerate(axes) if "h" in names]
    sizes = [
        np.shape(table)[axis]
        for name, table in given
        for axis in head_axes.get(str(name).lower(), ())
        if -axis <= np.ndim(table)
    ]
    return max([1, *sizes])


_LINKED_QUERIES = 2**18  # over all the heads of one plan


class TokenSequence:
    """`n` keys and their queries, with documents and inputs. No padding, so a key's index is its slot.

    `widths` has the links in a row of each table that is not given. Batches lack those tables.
    """

    def __init__(
        self,
        n: int,
        heads: int | None = None,
        inputs: Inputs | None = None,
        document_ids: ArrayLike | None = None,
        queries: int | None = None,
        query_document_ids: ArrayLike | None = None,
        widths: Mapping[str, int] | None = None,
    ) -> None:
        self.widths = widths or {}
        self.n = operator.index(n)
        self.queries = query_count(self.n, queries)
        self.query_document_ids = query_document_ids
        self.heads = check_heads(heads)
        self.inputs = inputs
        self.document_ids = document_ids
        self._batches: dict[Hashable, Batch] = {}

    @property
    def has_own_queries(self) -> bool:
        """Whether the queries are other than all the keys' tokens, even outside a `cross` file."""
        return self.queries != self.n or self.query_document_ids is not None

    @property
    def aspect(self) -> float:
        """A picture's height over its width. Neither gets too small to read."""
        return min(max(self.queries / max(self.n, 1), 1 / 4), 4)

    def batch(self, layer: Layer) -> Batch:
        """With all of the layer's heads, or one where they are all alike."""
        return self._read(layer, distinct_heads(layer, self.heads, self.inputs))

    def head_batch(self, layer: Layer, head: int) -> Batch:
        return self._read(layer, heads_around(layer, head, self.heads, self.inputs))

    def tokens(self, layer: Layer) -> Tokens:
        return self.batch(layer).keys

    def position(self, name: str, value: int) -> int:
        if not 0 <= operator.index(value) < self.queries:
            raise ValueError(f"{name} is {value:,}; expected one of the {self.queries:,} positions from 0")
        return operator.index(value)

    def _read(self, layer: Layer, heads: int) -> Batch:
        reads = tuple((name, layer.input_specs[name]) for name in layer.inputs_for(Use.PATTERN))
        key: tuple[Hashable, ...] = layer.inputs, reads, heads
        if layer.cross or self.has_own_queries:
            key += layer.causal, layer.cross, layer.uses_random or bool(layer.tops)
        if key not in self._batches:
            absent = dict.fromkeys(
                self.widths.keys() & layer.inputs_for(Use.LINKS), np.zeros((0, 0), np.int64)
            )
            batch = read_sequence(
                layer,
                self.n,
                queries=self.queries,
                heads=heads,
                document_ids=self.document_ids,
                query_document_ids=self.query_document_ids,
                inputs=by_lower_case_name(self.inputs) | absent,
            )
            tables = {name: table for name, table in batch.tables.items() if name not in absent}
            self._batches[key] = replace(batch, tables=tables)
        return self._batches[key]


def query_count(n: int, queries: int | None) -> int:
    if queries is not None and operator.index(queries) < 0:
        raise ValueError(f"queries is {queries}; expected 0 or more")
    return n if queries is None else operator.index(queries)


def plans(layer: Layer, batch: Batch) -> Iterator[Plan]:
    """Plans that cover all heads between them. With `random` each head takes much memory of its own."""
    step = max(_LINKED_QUERIES // max(len(batch.queries), 1), 1) if layer.uses_random else batch.heads
    for start in range(0, batch.heads, step):
        yield build_plan(layer, batch, range(batch.heads)[start : start + step])


def passes(layer: Layer, batch: Batch, queries: Ints | None = None) -> Iterator[Pass]:
    """The passes of all heads, for those tokens as queries. Their orders index all the batch's tokens."""
    for plan in plans(layer, batch if queries is None else replace(batch, queries=batch.keys[queries])):
        for each in plan.passes:
            yield each if queries is None else replace(each, queries=queries[each.queries].astype(np.int32))


def seeing(layer: Layer, pairs: ir.Condition) -> Layer:
    """A layer that sees exactly `pairs`, and in which `random` draws what it does in `layer`."""
    if layer.causal and layer.uses_random:
        return replace(layer, pattern=ir.Or((pairs, ir.Ahead(pairs))))
    return replace(layer, pattern=pairs, causal=False)


def without_score(layer: Layer) -> Layer:
    return replace(layer, options=replace(layer.options, score=None))


def counts_keys(layer: Layer, index: str) -> bool:
    """Whether `i` or `j` runs over the keys' sequence."""
    return index == "j" or not layer.cross


def token_axes(layers: Iterable[Layer], of_keys: bool | None = None) -> dict[str, set[int]]:
    """Of their patterns' inputs, the axes with an entry for each token, counted from the last.

    `of_keys` keeps those of the keys' sequence, or if False those of a `cross` file's queries.
    """
    found: dict[str, set[int]] = {}
    for layer in {(id(layer.pattern), id(layer.options.score)): layer for layer in layers}.values():
        indices = {index for index in "ij" if of_keys in (None, counts_keys(layer, index))}
        for name, axes in layer.input_axes.items():
            slots = [axis for axis in slot_axes(axes) if axes[axis] & indices]
            if name in layer.inputs_for(Use.PATTERN) and slots:
                found.setdefault(name, set()).update(axis - len(axes) for axis in slots)
    return found


def table_uses(layers: Iterable[Layer]) -> dict[str, list[ir.Links]]:
    """For each table of links, the nodes that read it."""
    found: dict[str, list[ir.Links]] = {}
    for pattern in {id(layer.pattern): layer.pattern for layer in layers}.values():
        for node in () if pattern is None else ir.walk(pattern):
            if type(node) is ir.Links:
                found.setdefault(node.table, []).append(node)
    return found


def has_row_per_query(uses: Iterable[ir.Links]) -> bool:
    """Whether a table that these read may hold rows for a call's queries only."""
    return all(use.query_block == ir.Const(1) for use in uses)


def raise_faults(layer: Layer, batch: Batch, heads: list[int] | None = None) -> None:
    """Raise what the layer's whole plan would for a division by zero or the like, without making it."""
    build_plan(replace(layer, pattern=ir.And((layer.predicate, ir.FALSE)), causal=False), batch, heads)


def group_indices(labels: NDArray[np.integer]) -> Iterator[tuple[int, Ints]]:
    """Each distinct label, ascending, and where it occurs."""
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else ():
        yield int(labels[members[0]]), members


def positive(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name} is {value}; expected 1 or more")
    return operator.index(value)
