"""`attnspec.compare`: whether two layers see the same pairs, and if not, the first on which they differ.

The pairs that only one layer sees are a pattern too, `a & ~b`, so the planner finds them as it would any
other pattern's, without visiting n² pairs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnspec import stored
from attnspec.analysis.sequence import Inputs, TokenSequence, group_indices, plans, raise_faults, seeing
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, TableNeeded, check_takes_trees, draw_links
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout, Model
from attnspec.compiler.plan import Plan
from attnspec.compiler.plan.intervals import spread_ranges
from attnspec.compiler.planner import build_plan
from attnspec.compiler.simplify.evaluate import on_tokens
from attnspec.compiler.simplify.forms import identity, on_batch, on_head
from attnspec.dsl import as_layer

_GROWTH = 64  # from one stretch of queries to the next; most differences show in the first few rows


@stored.storable
class Pair(NamedTuple):
    """A query and a key, as places in their sequence, on one head."""

    query: int
    key: int
    head: int


@stored.storable
@dataclass(frozen=True)
class Comparison:
    """The first pair that only `a` sees, and the first that only `b` does: by query, then key, then head."""

    only_a: Pair | None
    only_b: Pair | None

    @property
    def relation(self) -> Literal["equal", "subset", "superset", "different"]:
        """What the pairs of `a` are to those of `b`, on every head."""
        if self.only_a is None:
            return "equal" if self.only_b is None else "subset"
        return "superset" if self.only_b is None else "different"

    @property
    def witness(self) -> tuple[int, int] | None:
        """The first (query, key) on which the layers differ, or None if they are equal."""
        return min(((pair.query, pair.key) for pair in (self.only_a, self.only_b) if pair), default=None)

    def __repr__(self) -> str:
        return f"Comparison(relation={self.relation!r}, witness={self.witness})"


def compare(
    layer_a: Layer | Layout | str,
    layer_b: Layer | Layout | str,
    n: int,
    *,
    queries: int | None = None,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    heads: int | None = None,
) -> Comparison:
    """Compares the pairs that two layers see in one sequence, on every head. Options and scores do not count.

    Args:
        layer_a, layer_b: Each is one layer, or its text.
        n: The number of keys. The answer holds for this length only, so give one past the windows.
        queries: The number of queries, by default `n`.
        inputs: The arrays that either pattern reads, by name. A leading batch axis may be left out.
        document_ids, query_document_ids: (n,) and (queries,). Each run of equal ids is a document.
        parents: (n,), in the place of `document_ids`: each token's parent in a tree, or -1.
        heads: The number of query heads, by default the files'. It is needed only where heads differ.

    Raises:
        ValueError: If only one layer is `cross`, an input is missing or does not fit both, the number of
            heads is needed and unknown, or the answer depends on what `top` chooses.

    >>> compare("local(4)", "window(3, 0)", 16).relation
    'equal'
    >>> compare("local(4)", "window(4, 0)", 16)
    Comparison(relation='subset', witness=(4, 0))
    """
    a = as_layer(layer_a)
    b = as_layer(layer_b)
    check_kinds(a, b)
    _check_shared_inputs(a, b)
    # Both are planned on one batch, which is read for a layer that needs all that either does.
    union = Layer(
        number=(a if a.depends_on_head or a.inputs_for(Use.PATTERN) else b).number,  # for error messages
        pattern=ir.Or((a.predicate, b.predicate)),
        causal=a.causal and b.causal,
        cross=a.cross,
        grid=a.grid or b.grid,
        inputs=tuple(dict.fromkeys(a.inputs + b.inputs)),
        model=Model(heads=a.model.heads or b.model.heads),
    )
    sequence = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids, parents=parents)
    for layer in (a, b) if parents is not None else ():
        check_takes_trees(layer)
    batch = sequence.batch(union)
    if a.causal != b.causal and batch.queries.position.min(initial=0) < 0:
        raise ValueError("a document has more queries than keys, and only the causal layer drops the surplus")
    head_counts = {a.model.heads, b.model.heads} - {None}
    if heads is None and len(head_counts) > 1 and (batch.heads > 1 or union.depends_on_head):
        raise ValueError(
            f"one layer has {a.model.heads} heads and the other {b.model.heads}, and the pairs depend on the "
            "head: pass heads= (--heads on the command line)"
        )
    raise_faults(a, batch)
    raise_faults(b, batch)
    if a.tops and b.tops and a.causal != b.causal:  # even the same `top` then chooses among other blocks
        raise TableNeeded(a.tops[0])
    if identity(a) == identity(b):
        return Comparison(None, None)
    return Comparison(_first_only_in(a, b, batch), _first_only_in(b, a, batch))


def check_kinds(a: Layer | Layout, b: Layer | Layout) -> None:
    """Raises ValueError if only one of the two is `cross`."""
    if a.cross != b.cross:
        raise ValueError(
            "only one of the patterns is `cross`: pairs of two sequences cannot be compared with those of one"
        )


def _check_shared_inputs(a: Layer, b: Layer) -> None:
    """Raises ValueError if the layers read one name in ways that no single array can serve."""

    def use(layer: Layer, name: str) -> str:
        if name in layer.inputs_for(Use.LINKS):
            return "as a table of links"
        return f"as a {len(layer.input_axes[name])}-D array"

    for name in sorted({*a.inputs_for(Use.PATTERN)} & {*b.inputs_for(Use.PATTERN)}):
        if use(a, name) != use(b, name):
            raise ValueError(
                f"one layer reads input '{name}' {use(a, name)}, and the other {use(b, name)}: rename one"
            )


def _first_only_in(a: Layer, b: Layer, batch: Batch) -> Pair | None:
    """Returns the first pair that `a` sees and `b` does not, trying ever longer stretches of queries."""
    by_slot = np.argsort(batch.queries.slot, kind="stable")  # the batch sorts them by document instead
    start = 0
    stop = _GROWTH
    while start < len(by_slot):
        stretch = replace(batch, queries=batch.queries[np.sort(by_slot[start:stop])])
        pairs = [pair for plan in _differences(a, b, stretch) for pair in _first_pairs(plan)]
        if pairs:
            return min(pairs)
        start = stop
        stop *= _GROWTH
    return None


def _differences(a: Layer, b: Layer, batch: Batch) -> Iterator[Plan]:
    """Yields plans that between them hold the pairs that `a` sees and `b` does not."""
    draw_alike = (a.number, a.causal) == (b.number, b.causal)
    if draw_alike or not (a.uses_random and b.uses_random):
        drawing_layer = a if a.uses_random else b
        yield from plans(seeing(drawing_layer, ir.And((a.predicate, ir.Not(b.predicate)))), batch)
        return
    # A plan's `random` draws as one layer does, so the links of `b` go in as tables. A layer that is not
    # causal draws among all of a document's keys, so it needs a table for each length of document.
    lengths = np.zeros(len(batch.queries), np.int64) if b.causal else batch.queries.length
    for _, members in group_indices(lengths):
        for head in range(batch.heads):
            predicate, with_tables = _random_as_tables(
                b, replace(batch, queries=batch.queries[members]), head
            )
            yield build_plan(seeing(a, ir.And((a.predicate, ir.Not(predicate)))), with_tables, [head])


def _random_as_tables(layer: Layer, batch: Batch, head: int) -> tuple[ir.Condition, Batch]:
    """Returns the predicate with `links` in the place of each `random`, and a batch with the head's draws."""
    predicate = layer.predicate
    tables = dict(batch.tables)
    length = int(batch.queries.length[0])
    for node in set(ir.find(predicate, ir.Random)):
        arguments = ir.children(on_head(on_batch(node, layer, batch), batch, head))
        count, block, seed = (int(on_tokens(part, batch.queries[:1], batch.tables)[0]) for part in arguments)
        block = min(max(block, 1), MAX_TOKENS)
        rows = np.arange(batch.queries.position.max() // block + 1)  # one for each block of queries
        key_blocks = rows + 1 if layer.causal else np.full(len(rows), -(-length // block))
        drawn = draw_links(seed, layer.number, node.first_head + head, rows, key_blocks, max(count, 0))
        name = f"#{len(tables)}"  # no input can have such a name
        tables[name] = drawn.T[None, None]
        predicate = ir.substitute(predicate, node, ir.Links(name, ir.Const(block), ir.Const(block)))
    return predicate, replace(batch, tables=tables)


def _first_pairs(plan: Plan) -> Iterator[Pair]:
    """Yields pairs of the first query of each pass. The plan's first pair is among them."""
    for one_pass in plan.passes:
        slots = plan.batch.queries.slot[one_pass.queries]
        with_keys = np.flatnonzero(one_pass.keys_per_query())
        first = with_keys[np.argmin(slots[with_keys])]
        for _, lo, hi in one_pass.exact_intervals(np.array([first])):
            _, places = spread_ranges(lo, hi)
            yield Pair(int(slots[first]), int(one_pass.keys[places].min()), one_pass.heads[0])
