"""What an analysis looks at, in the place of a real call's tensors: the tokens, the heads and the layers.

A real call has q and k to tell it the lengths and the number of heads. An analysis has a `TokenSequence`,
which makes the planner's `Batch` for any layer. Most layers of a stack repeat, so the first functions here
group equal layers, and an analysis then works once for each group. The last ones derive the layers that
analyses plan, such as one that sees only the pairs in question, and say which inputs have token axes.

`Batch`, slots and positions are explained in `compiler/batch/`; plans and passes in `compiler/plan/`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Ints, by_lower_case_name, check_takes_trees, read_sequence
from attnspec.compiler.inputs import Use, slot_axes
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.plan import Plan
from attnspec.compiler.planner import build_plan
from attnspec.compiler.simplify.forms import identity
from attnspec.dsl import limits

Inputs = Mapping[str, ArrayLike]  # the arrays for a file's `input` statements, by name

_RANDOM_QUERIES_PER_PLAN = 2**18  # summed over the plan's heads


def same_pattern(
    layers: Iterable[Layer], also: Callable[[Layer], Hashable] = lambda layer: layer.model.heads
) -> list[list[Layer]]:
    """Returns the layers in groups that are equal in their pattern and in `also`, in order of appearance.

    The layers of a group may still see different pairs, since `random` draws anew in each.
    """
    groups: dict[Hashable, list[Layer]] = {}
    group_of_repeats: dict[Hashable, list[Layer]] = {}  # spares hashing a pattern for each repeat
    for layer in layers:
        repeat = layer.repeat_key
        if repeat not in group_of_repeats:
            group_of_repeats[repeat] = groups.setdefault((layer.pattern, also(layer)), [])
        group_of_repeats[repeat].append(layer)
    return list(groups.values())


def one_per_pattern(layers: Iterable[Layer]) -> list[Layer]:
    """Returns the attention layers without their repeats, for a question about their patterns alone."""
    return list({id(layer.pattern): layer for layer in layers if layer.attends}.values())


def distinct_layers(layout: Layout) -> list[list[Layer]]:
    """Returns the layers in groups that are written alike: in pattern, options, sizes and mixer."""
    return same_pattern(layout, lambda layer: (layer.options, layer.model, layer.mixer))


def distinct_attention_layers(layout: Layout) -> list[list[Layer]]:
    """Returns the attention layers in groups that make the same call: in pattern, options and q's sizes."""
    return same_pattern(
        (layer for layer in layout if layer.attends),
        lambda layer: (layer.options, layer.model.heads, layer.model.kv_heads, layer.model.head_dim),
    )


def first_alike(layout: Layout) -> list[Layer]:
    """Returns, for each layer, one layer that stands for all those with the same plan.

    >>> from attnspec import parse
    >>> [layer.number for layer in first_alike(parse("local(4); global; window(3, 0)"))]
    [0, 1, 0]
    """
    by_plan: dict[Hashable, Layer] = {}
    stand_in: dict[int, Layer] = {}  # by a layer's `id`
    for group in same_pattern(layout):
        equal_plans = [[layer] for layer in group] if group[0].uses_random else [group]
        for layers in equal_plans:
            first = layers[0]
            heads = first.model.heads if first.heads_may_differ else 0
            plan = (identity(first), heads) if first.attends else None
            stand_in |= dict.fromkeys(map(id, layers), by_plan.setdefault(plan, first))
    return [stand_in[id(layer)] for layer in layout]


def check_heads(heads: int | None) -> int | None:
    """Returns a caller's number of heads as an int, or None. Raises ValueError if it is out of range."""
    if heads is None:
        return None
    if not 1 <= operator.index(heads) <= limits.HEADS:
        raise ValueError(f"heads is {heads:,}; expected 1 or more, and the limit is {limits.HEADS:,}")
    return operator.index(heads)


def head_count(layer: Layer, heads: int | None, inputs: Inputs | None) -> int | None:
    """Returns the layer's number of heads: the caller's, or the file's, or that of an input's head axis."""
    in_inputs = _heads_in_inputs(layer, inputs)
    return check_heads(heads) or layer.model.heads or (in_inputs if in_inputs > 1 else None)


def distinct_heads(layer: Layer, heads: int | None, inputs: Inputs | None) -> int:
    """Returns how many heads must be looked at: 1 if they all see the same pairs, and otherwise all."""
    count = head_count(layer, heads, inputs)
    names_head = layer.pattern is not None and reads_head(layer.pattern)
    if not (layer.uses_random or names_head) and _heads_in_inputs(layer, inputs) == 1:
        return 1
    if count is None:
        raise ValueError(
            f"layer {layer.number} differs from head to head, and the number of heads is unknown: "
            "pass heads= (--heads on the command line), or add `model heads=N` to the file"
        )
    return count


def heads_around(layer: Layer, head: int, heads: int | None, inputs: Inputs | None) -> int:
    """Returns the number of heads for a batch of which only `head` is looked at.

    If the real number is unknown, any that includes `head` will do.
    """
    count = head_count(layer, heads, inputs)
    end = count or limits.HEADS
    if not 0 <= operator.index(head) < end:
        raise ValueError(f"head is {head}; expected a number from 0 to {end - 1}")
    return count or head + 1


def reads_head(node: ir.Node) -> bool:
    """Returns whether the node uses `h`, other than as a whole index such as `width[h]`.

    There it is the input's shape that says whether heads differ.
    """
    ignored = ir.HEAD if isinstance(node, ir.Element) else None
    return node == ir.HEAD or any(child != ignored and reads_head(child) for child in ir.children(node))


def _heads_in_inputs(layer: Layer, inputs: Inputs | None) -> int:
    """Returns the size of the longest head axis among the inputs that the pattern reads, or 1."""
    if not isinstance(inputs, Mapping):  # reading the batch reports a wrong type
        return 1
    # Axes count from the last, since the batch axis may be left out.
    head_axes = {name: [-3] for name in layer.inputs_for(Use.LINKS)}
    for name, axes in layer.input_axes.items():
        if name in layer.inputs_for(Use.INDEX):
            head_axes[name] = [axis for axis, indices in enumerate(axes, -len(axes)) if "h" in indices]
    sizes = [
        np.shape(array)[axis]
        for name, array in inputs.items()
        for axis in head_axes.get(str(name).lower(), ())
        if -axis <= np.ndim(array)
    ]
    return max([1, *sizes])


class TokenSequence:
    """One sequence of `n` keys and its queries, with any documents or trees, and inputs.

    It has no padding, so a key's index in a batch is also its slot. `queries` defaults to `n`.
    `widths` has, for each table of links that is not in `inputs`, the number of links in a row of it.
    Batches lack those tables, so only bounds can be computed for their links (see `counting.py`).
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
        parents: ArrayLike | None = None,
    ) -> None:
        self.widths = widths or {}
        self.n = operator.index(n)
        self.queries = query_count(self.n, queries)
        self.query_document_ids = query_document_ids
        self.heads = check_heads(heads)
        self.inputs = inputs
        self.document_ids = document_ids
        self.parents = parents
        self._batches: dict[Hashable, Batch] = {}

    @property
    def has_own_queries(self) -> bool:
        """Whether the queries have a number or documents of their own, apart from the keys'."""
        return self.queries != self.n or self.query_document_ids is not None

    @property
    def aspect(self) -> float:
        """The height of a picture of the mask over its width, bounded so that both can be read."""
        return min(max(self.queries / max(self.n, 1), 1 / 4), 4)

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that describe this sequence to a public function, such as `cost` or `mask`."""
        names = "queries", "inputs", "document_ids", "query_document_ids", "parents", "heads"
        return {name: getattr(self, name) for name in names}

    def batch(self, layer: Layer) -> Batch:
        """Returns the batch for all of the layer's heads, or for one if they are all alike."""
        return self._read(layer, distinct_heads(layer, self.heads, self.inputs))

    def head_batch(self, layer: Layer, head: int) -> Batch:
        """Returns a batch on which that one head can be planned."""
        return self._read(layer, heads_around(layer, head, self.heads, self.inputs))

    def position(self, name: str, value: int) -> int:
        """Returns a caller's number for a query. Raises ValueError, calling it `name`, if there is none."""
        if not 0 <= operator.index(value) < self.queries:
            raise ValueError(f"{name} is {value:,}; expected one of the {self.queries:,} positions from 0")
        return operator.index(value)

    def _read(self, layer: Layer, heads: int) -> Batch:
        """Returns the layer's batch. Layers that read the inputs in the same way share one."""
        if self.parents is not None:
            check_takes_trees(layer)
        reads = tuple((name, layer.input_specs[name]) for name in layer.inputs_for(Use.PATTERN))
        key: tuple[Hashable, ...] = layer.inputs, reads, heads
        if layer.cross or self.has_own_queries:  # then these decide where the queries stand among the keys
            key += layer.causal, layer.cross, layer.uses_random or bool(layer.tops)
        if key not in self._batches:
            # `read_sequence` wants every table, so the absent ones go in empty and are taken out again.
            absent = self.widths.keys() & layer.inputs_for(Use.LINKS)
            batch = read_sequence(
                layer,
                self.n,
                queries=self.queries,
                heads=heads,
                document_ids=self.document_ids,
                query_document_ids=self.query_document_ids,
                parents=self.parents,
                inputs=by_lower_case_name(self.inputs) | dict.fromkeys(absent, np.zeros((0, 0), np.int64)),
            )
            tables = {name: table for name, table in batch.tables.items() if name not in absent}
            self._batches[key] = replace(batch, tables=tables)
        return self._batches[key]


def query_count(n: int, queries: int | None) -> int:
    """Returns a caller's number of queries, which defaults to `n`, the number of keys."""
    if queries is None:
        return n
    if operator.index(queries) < 0:
        raise ValueError(f"queries is {queries}; expected 0 or more")
    return operator.index(queries)


def positive(name: str, value: int) -> int:
    """Returns a caller's value as an int. Raises ValueError, calling it `name`, if it is below 1."""
    if operator.index(value) < 1:
        raise ValueError(f"{name} is {value}; expected 1 or more")
    return operator.index(value)


def plans(layer: Layer, batch: Batch) -> Iterator[Plan]:
    """Yields plans that between them cover all the batch's heads.

    That is one plan, except with `random`, where each head takes much memory and so few go in a plan.
    """
    step = batch.heads
    if layer.uses_random:
        step = max(_RANDOM_QUERIES_PER_PLAN // max(len(batch.queries), 1), 1)
    for start in range(0, batch.heads, step):
        yield build_plan(layer, batch, range(batch.heads)[start : start + step])


def seeing(layer: Layer, pairs: ir.Condition) -> Layer:
    """Returns a layer that sees exactly `pairs`, and in which `random` draws what it does in `layer`."""
    if layer.causal and layer.uses_random:
        # A causal layer draws among earlier keys only, so it must stay causal. `Ahead` lets the rest through.
        return replace(layer, pattern=ir.Or((pairs, ir.Ahead(pairs))))
    return replace(layer, pattern=pairs, causal=False)


def without_optional_inputs(layout: Layout, given_inputs: Collection[str]) -> tuple[Layout, tuple[str, ...]]:
    """Returns the layout as it is when its missing optional inputs are 0 at every token, and their names.

    An input is optional if `ahead` reads it, and each term that reads it is empty where it is 0.
    Gemma 3's `image` is one: with no image, its layers are plain text layers.

    >>> from attnspec import parse
    >>> text = "input image; local(4) | ahead(same(image) & where(image[i] != 0))"
    >>> layout, names = without_optional_inputs(parse(text), ())
    >>> print(layout[0], names)
    local(4) ('image',)
    """
    given_inputs = {str(name).lower() for name in given_inputs}
    if set(layout.inputs) <= given_inputs:
        return layout, ()
    distinct = one_per_pattern(layout)
    missing = {name for layer in distinct for name in layer.ahead_only.inputs_for(Use.TOKEN)}
    missing -= given_inputs
    empty = identity(Layer(0, ir.FALSE, causal=False))

    def at_zero(node: Any) -> Any:
        is_missing = isinstance(node, ir.Lookup) and node.name in missing
        return ir.Const(0) if is_missing else ir.map_children(node, at_zero)

    def vanishes(term: ir.Condition) -> bool:
        inner = term.term if isinstance(term, ir.Ahead) else term
        if missing.isdisjoint(Layer(0, inner).inputs_for(Use.TOKEN)):
            return False
        return identity(Layer(0, at_zero(inner), causal=False)) == empty

    reduced = {
        id(layer.pattern): ir.any_of(*(term for term in layer.terms if not vanishes(term)))
        for layer in distinct
    }
    still_read = {name for pattern in reduced.values() for name in Layer(0, pattern).inputs_for(Use.PATTERN)}
    if not missing or missing & still_read:
        return layout, ()
    layers = (replace(layer, pattern=reduced.get(id(layer.pattern))) for layer in layout)
    return Layout(tuple(layers)), tuple(sorted(missing))


def without_score(layer: Layer) -> Layer:
    """Returns the layer with no `score`, which changes no pairs but may read inputs of its own."""
    return replace(layer, options=replace(layer.options, score=None))


def raise_faults(layer: Layer, batch: Batch, heads: list[int] | None = None) -> None:
    """Raises what planning the layer would for a fault, such as a division by zero, but plans no pairs."""
    build_plan(replace(layer, pattern=ir.And((layer.predicate, ir.FALSE)), causal=False), batch, heads)


def counts_keys(layer: Layer, index: str) -> bool:
    """Returns whether `index`, "i" or "j", runs over the keys' sequence. Only `i` in `cross` does not."""
    return index == "j" or not layer.cross


def token_axes(layers: Iterable[Layer], of_keys: bool | None = None) -> dict[str, set[int]]:
    """Returns, for each input that the patterns read, its axes with an entry for each token.

    Axes count from the last, as -1. With `of_keys` True only those over the keys' sequence are listed,
    and with False only those over a `cross` file's queries.
    """
    axes_by_name: dict[str, set[int]] = {}
    distinct = {(id(layer.pattern), id(layer.options.score)): layer for layer in layers}
    for layer in distinct.values():
        wanted = {index for index in "ij" if of_keys in (None, counts_keys(layer, index))}
        for name, axes in layer.input_axes.items():
            over_tokens = [axis - len(axes) for axis in slot_axes(axes) if axes[axis] & wanted]
            if name in layer.inputs_for(Use.PATTERN) and over_tokens:
                axes_by_name.setdefault(name, set()).update(over_tokens)
    return axes_by_name


def table_uses(layers: Iterable[Layer]) -> dict[str, list[ir.Links]]:
    """Returns, for each table of links, the `links(…)` nodes that read it."""
    uses: dict[str, list[ir.Links]] = {}
    for layer in one_per_pattern(layers):
        for node in layer.table_readers:
            uses.setdefault(node.table, []).append(node)
    return uses


def has_row_per_query(uses: Iterable[ir.Links]) -> bool:
    """Returns whether a table with these uses has a row for each query, and not for each block of them."""
    return all(use.query_block == ir.Const(1) for use in uses)


def group_indices(labels: NDArray[np.integer]) -> Iterator[tuple[int, Ints]]:
    """Yields each distinct label, ascending, and where it occurs: [7, 2, 7] gives (2, [1]), (7, [0, 2])."""
    if not len(labels):
        return
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield int(labels[members[0]]), members
