"""Whether two layers see the same pairs: `a & ~b` and `b & ~a` are planned like any other pattern."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnspec import stored
from attnspec.analysis.sequence import Inputs, TokenSequence, group_indices, plans, raise_faults, seeing
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Batch, TableNeeded
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import random_links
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
    query: int
    key: int
    head: int


@stored.storable
@dataclass(frozen=True)
class Comparison:
    """The first pair that only `a` sees, and that only `b` does: lowest query, then key, then head."""

    only_a: Pair | None
    only_b: Pair | None

    @property
    def relation(self) -> Literal["equal", "subset", "superset", "different"]:
        """Of `a` to `b`, head by head."""
        if self.only_a is None:
            return "equal" if self.only_b is None else "subset"
        return "superset" if self.only_b is None else "different"

    @property
    def witness(self) -> tuple[int, int] | None:
        """The first (query, key) on which they differ, as places in the sequence."""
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
    heads: int | None = None,
) -> Comparison:
    """Compare the pairs that two layers see in `n` tokens, on every head. Options and scores play no part."""
    a, b = as_layer(layer_a), as_layer(layer_b)
    check_kinds(a, b)
    _check_shared_inputs(a, b)
    counts = {a.model.heads, b.model.heads} - {None}
    both = Layer(
        number=(a if a.depends_on_head or a.inputs_for(Use.PATTERN) else b).number,
        pattern=ir.Or((a.predicate, b.predicate)),
        causal=a.causal and b.causal,
        cross=a.cross,
        grid=a.grid or b.grid,
        inputs=tuple(dict.fromkeys(a.inputs + b.inputs)),
        model=Model(heads=a.model.heads or b.model.heads),
    )
    batch = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids).batch(both)
    if a.causal != b.causal and batch.queries.position.min(initial=0) < 0:
        raise ValueError("a document has more queries than keys, and only the causal layer drops the surplus")
    if heads is None and len(counts) > 1 and (batch.heads > 1 or both.depends_on_head):
        raise ValueError(
            f"one layer has {a.model.heads} heads and the other {b.model.heads}, and the pairs depend on the "
            "head: pass heads= (--heads on the command line)"
        )
    raise_faults(a, batch)
    raise_faults(b, batch)
    if a.tops and b.tops and a.causal != b.causal:  # one text, but other blocks to choose among
        raise TableNeeded(a.tops[0])
    if identity(a) == identity(b):
        return Comparison(None, None)
    return Comparison(_first_only_in(a, b, batch), _first_only_in(b, a, batch))


def check_kinds(a: Layer | Layout, b: Layer | Layout) -> None:
    if a.cross != b.cross:
        raise ValueError(
            "only one of the patterns is `cross`: pairs of two sequences cannot be compared with those of one"
        )


def _check_shared_inputs(a: Layer, b: Layer) -> None:
    for name in sorted({*a.inputs_for(Use.PATTERN)} & {*b.inputs_for(Use.PATTERN)}):
        uses = [
            "as a table of links"
            if name in x.inputs_for(Use.LINKS)
            else f"as a {len(x.input_axes[name])}-D array"
            for x in (a, b)
        ]
        if uses[0] != uses[1]:
            raise ValueError(f"one layer reads input '{name}' {uses[0]}, and the other {uses[1]}: rename one")


def _first_only_in(a: Layer, b: Layer, batch: Batch) -> Pair | None:
    start, stop = 0, _GROWTH
    by_slot = np.argsort(batch.queries.slot, kind="stable")  # their documents may be in another order
    while start < len(by_slot):
        stretch = replace(batch, queries=batch.queries[np.sort(by_slot[start:stop])])
        if found := [pair for plan in _differences(a, b, stretch) for pair in _first_pairs(plan)]:
            return min(found)
        start, stop = stop, stop * _GROWTH
    return None


def _differences(a: Layer, b: Layer, batch: Batch) -> Iterator[Plan]:
    """Plans that between them hold the pairs that `a` sees and `b` does not."""
    if not (a.uses_random and b.uses_random) or (a.number, a.causal) == (b.number, b.causal):
        yield from plans(seeing(a if a.uses_random else b, ir.And((a.predicate, ir.Not(b.predicate)))), batch)
        return
    # A plan draws as one layer does, so the other's links go in as tables: one for each length of document.
    lengths = np.zeros(len(batch.queries), np.int64) if b.causal else batch.queries.length
    for _, members in group_indices(lengths):
        for head in range(batch.heads):
            predicate, with_tables = _links_as_tables(b, replace(batch, queries=batch.queries[members]), head)
            yield build_plan(seeing(a, ir.And((a.predicate, ir.Not(predicate)))), with_tables, [head])


def _links_as_tables(layer: Layer, batch: Batch, head: int) -> tuple[ir.Condition, Batch]:
    predicate, tables, length = layer.predicate, dict(batch.tables), int(batch.queries.length[0])
    for node in {node for node in ir.walk(predicate) if isinstance(node, ir.Random)}:
        arguments = ir.children(on_head(on_batch(node, layer, batch), batch, head))
        count, block, seed = (int(on_tokens(x, batch.queries[:1], batch.tables)[0]) for x in arguments)
        block = min(max(block, 1), MAX_TOKENS)
        row = np.arange(batch.queries.position.max() // block + 1)
        blocks = row + 1 if layer.causal else np.full(len(row), -(-length // block))
        name = f"#{len(tables)}"  # no input can have such a name
        drawn = random_links.draw(seed, layer.number, node.first_head + head, row, blocks, max(count, 0))
        tables[name] = drawn.T[None, None]
        predicate = ir.substitute(predicate, node, ir.Links(name, ir.Const(block), ir.Const(block)))
    return predicate, replace(batch, tables=tables)


def _first_pairs(plan: Plan) -> Iterator[Pair]:
    for each in plan.passes:
        seeing_some = np.flatnonzero(each.keys_per_query())
        slots = plan.batch.queries.slot[each.queries]
        for query, lo, hi in each.exact_intervals(seeing_some[[np.argmin(slots[seeing_some])]]):
            key = each.keys[spread_ranges(lo, hi)[1]].min()
            yield Pair(int(slots[query[0]]), int(key), each.heads[0])
