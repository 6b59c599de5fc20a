"""Likely mistakes in a layer. Each is found by planning the layer with and without a term, and counting."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice, product
from typing import Any, NamedTuple

import numpy as np

from attnspec.analysis import thresholds
from attnspec.analysis.counting import candidates, unknown_links, with_stand_ins
from attnspec.analysis.sequence import without_score
from attnspec.analysis.synthetic import MAX_ENTRIES, STYLES, synthetic_inputs
from attnspec.analysis.wording import counted
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, read_batch
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.ir.printer import pattern_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import BitMask, Plan
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.build import run_time_plan

MAX_TERMS = 100
MAX_MASK_STEPS = 2**31  # pairs under a bit mask, times the pattern's size, over all the terms that are tried

_SHORT = 301  # settles most terms
_LONGEST, _LONGEST_WITH_BITS = 2**19, 2**13
_QUICK_ENTRIES = 2**22  # of a made-up input
_FUTURE = ir.Compare(">", ir.KEY, ir.QUERY)
_REMEDY = "no query sees a later key. If it should, use `bidirectional` or `ahead`"

Path = tuple[int, ...]


class Finding(NamedTuple):
    kind: str  # "empty", "no effect", "cut", "bit mask" or "unchecked"
    message: str


def lint(
    layer: Layer, heads: int | None = None, length: int | None = None, queries: int | None = None
) -> list[Finding]:
    """At that length, the grid's, or one past the pattern's sizes. Raises what the pattern raises."""
    if queries is not None and length is None:
        raise ValueError("got a number of queries, but none of keys: give --seq too")
    if layer.pattern is None:
        return []
    heads = (heads if layer.depends_on_head else None) or thresholds.representative_heads(layer)
    trial = _Trial(without_score(layer), heads, length, queries)
    return [*trial.empty_rows(), *trial.terms(layer.pattern), *trial.bit_masks()]


class _Trial:
    def __init__(self, layer: Layer, heads: int, length: int | None, queries: int | None) -> None:
        self.queries = queries
        self.layer, self.heads, self.is_given = layer, heads, length is not None
        self._counts: dict[tuple[ir.Condition, bool, Batch], int | None] = {}
        # With no q and k, a term is tried where no `top` takes anything, and where one takes all that it may.
        self._widest = {node: candidates(node, layer.causal) for node in layer.tops}
        nothing: dict[ir.Links, ir.Condition] = dict.fromkeys(layer.tops, ir.FALSE)
        # A made-up table of links names only a few keys, so each is also tried as naming them all.
        tables = unknown_links(layer, layer.inputs_for(Use.LINKS))
        fullest = [*((node, ir.TRUE) for node in tables if node not in layer.tops), *self._widest.items()]
        self._choices = [nothing, *(nothing | {node: pairs} for node, pairs in fullest)]
        self._short = length or _SHORT
        self._error: PatternError | None = None  # the first that made-up inputs met
        self.plans = self._plans(self._short)
        has_bits = any(each.masked_pairs for plan in self.plans for each in plan.passes)
        self.longest = length or (_LONGEST_WITH_BITS if has_bits else _LONGEST // heads)
        sizes = [1, 1, *thresholds.constants(layer)]
        least = max(2 * sizes[-1], thresholds.length_past_bounds(layer, heads))
        # Two strides meet again at their product.
        wanted = max(2 * least, min(2 * sizes[-1] * sizes[-2], 2**15), _SHORT) + 11
        if layer.grid:  # tokens past it show in the longest plans
            wanted = layer.grid.end
        self.length = length or min(wanted, self.longest)
        self.passes_constants = self.is_given or (
            wanted < self.longest if layer.grid else self.length > least
        )

    def _plans(self, length: int) -> list[Plan]:
        plans, layer = [], self.layer
        for inputs in self._made_up(length):
            try:
                batch = read_batch(layer, length, queries=self.queries, heads=self.heads, inputs=inputs)
                if layer.tops:
                    run_time_plan(layer, batch)  # raises for their arguments
                widest = replace(layer, pattern=with_stand_ins(layer.pattern, self._widest))
                plans.append(build_plan(widest, batch))
            except PatternError as error:
                if length == self._short and not layer.inputs_for(Use.TOKEN | Use.INDEX):
                    raise
                self._error = self._error or error
        return plans

    def _made_up(self, length: int) -> Iterator[dict[str, Any]]:
        layer, limit = self.layer, MAX_ENTRIES if self.is_given else _QUICK_ENTRIES
        try:
            for seed in range(STYLES if layer.inputs_for(Use.PATTERN) else 1):
                yield (
                    inputs := synthetic_inputs(
                        layer,
                        1,
                        length,
                        self.heads,
                        self.heads,
                        seed,
                        queries=self.queries,
                        max_entries=limit,
                    )
                )
        except PatternError as error:
            self._error = self._error or error
            return
        # A window for each head may be narrower than any term beside it, or wider.
        for entry in (0, length) if layer.inputs_for(Use.INDEX) else ():
            yield inputs | {
                name: np.full(inputs[name].shape, entry, np.int32) for name in layer.inputs_for(Use.INDEX)
            }

    @cached_property
    def long_plans(self) -> list[Plan]:
        return self.plans if self.is_given else self._plans(self.length)

    @cached_property
    def longest_plans(self) -> list[Plan]:
        """Only a term that seems to have no effect is tried on these."""
        return self._plans(self.longest) if self.longest > self.length else []

    def empty_rows(self) -> Iterator[Finding]:
        """Finds the queries that see nothing, whatever the inputs hold and whatever `top` chooses."""
        if not (plans := self.long_plans or self.plans):
            return
        plan = plans[0]
        if self.layer.inputs_for(Use.PATTERN):
            pattern = _without_inputs(with_stand_ins(self.layer.pattern, self._widest))
            try:
                plan = build_plan(replace(self.layer, pattern=pattern), plan.batch)
            except PatternError:  # an input guarded a division, or kept a bit mask small
                return
        length = len(plan.batch.queries)
        empty = np.ones((self.heads, length), bool)
        for each in plan.passes:
            empty[np.ix_(np.array(each.heads), each.queries[each.keys_per_query() > 0])] = False
        if len(queries := plan.batch.queries.position[empty.any(axis=0)]):
            listed = ", ".join(map(str, queries[:4])) + ", …" * (len(queries) > 4)
            where = (
                "" if (empty == empty[0]).all() else f" on some heads, such as {empty.any(axis=1).argmax()}"
            )
            share = f"{len(queries):,} of {length:,} queries"
            hint = " (with as many keys; see --queries)" * (self.layer.cross and self.queries is None)
            yield Finding("empty", f"{share} see nothing{where}, and give zeros: i = {listed}{hint}")

    def bit_masks(self) -> Iterator[Finding]:
        passes = (each for plan in (*self.plans, *self.long_plans) for each in plan.passes)
        if any(each.masked_pairs for each in passes):
            yield Finding(
                "bit mask",
                "a condition with no structure needs a bit mask: time and memory follow the pairs that it "
                "is tested on, not those that it keeps",
            )

    def terms(self, pattern: ir.Condition) -> Iterator[Finding]:
        if not self.long_plans and self._error:
            yield Finding("unchecked", f"its terms are not checked: no made-up input would do. {self._error}")
            return
        if not (self.passes_constants and self.long_plans):
            yield Finding(
                "unchecked",
                f"its terms are not checked: {self.length:,} tokens did not settle them; try --seq",
            )
            return
        pattern = pattern if isinstance(pattern, ir.Or) else ir.Or((pattern,))
        for plan in (*self.plans, *self.long_plans):
            self._counts[with_stand_ins(pattern, self._widest), self.layer.causal, plan.batch] = plan.pairs
        most = self._affordable_terms(pattern)
        terms = list(islice(_operands(pattern), most + 1))
        if len(terms) > most:
            yield Finding("unchecked", f"only its last {counted(most, 'term')} can be checked quickly")
        dropped: list[Path] = []
        for path, term, absent in terms[:most]:
            if any(path[: len(start)] == start for start in dropped):
                continue
            without = _put(pattern, path, absent)
            if self._differ(pattern, without, self.layer.causal):
                continue
            if self._differ(pattern, without, self.layer.causal, self.longest_plans):
                continue
            if self._is_all_ahead(term):
                yield Finding("cut", f"causality cuts all of `{pattern_text(term)}`: {_REMEDY}")
            else:
                longest = self.longest if self.longest_plans else self.length
                tried = f"at {longest:,} tokens" + ", on made-up inputs" * bool(
                    self.layer.inputs_for(Use.PATTERN)
                )
                yield Finding("no effect", f"`{pattern_text(term)}` has no effect {tried}")
            pattern, dropped = without, [*dropped, path]  # of two that repeat each other, only one can go
        for leaf in islice(dict.fromkeys(_leaves(pattern)), MAX_TERMS if self.layer.causal else 0):
            if self._reaches_ahead(leaf):
                yield Finding("cut", f"causality cuts part of `{pattern_text(leaf)}`: {_REMEDY}")

    def _affordable_terms(self, pattern: ir.Condition) -> int:
        """Trying a term plans the layer again, and so makes its bit masks again."""
        masks = (
            each.mask for plan in self.long_plans for each in plan.passes if isinstance(each.mask, BitMask)
        )
        steps = sum(8 * mask.bits.nbytes for mask in masks) * sum(1 for _ in ir.walk(pattern))
        return min(max(MAX_MASK_STEPS // max(steps, 1), 1), MAX_TERMS)

    def _is_all_ahead(self, term: ir.Condition) -> bool:
        if not self.layer.causal or isinstance(term, ir.Ahead):
            return False
        return not self._differ(term, ir.FALSE, True) and self._differ(term, ir.FALSE, False)

    def _reaches_ahead(self, leaf: ir.Condition) -> bool:
        """Whether it goes out of its way to say which later keys it sees, as `window(3, 4)` does."""
        if not isinstance(leaf, ir.Named):
            distances = (node for node in ir.walk(leaf) if isinstance(node, ir.Abs))
            return any({ir.QUERY, ir.KEY} <= set(ir.walk(node)) for node in distances)
        return any(
            not self._differ(leaf.body, without := _put(leaf.body, path, absent), True)
            and self._differ(leaf.body, without, False)
            and self._differ(ir.And((_FUTURE, part)), ir.FALSE, False)
            for path, part, absent in _operands(leaf.body)
        )

    def _differ(
        self, pattern: ir.Condition, other: ir.Condition, causal: bool, plans: list[Plan] | None = None
    ) -> bool:
        """One holds the other, so the counts tell. A term that guards against an error has an effect."""
        plans = [*self.plans, *self.long_plans] if plans is None else plans
        for plan, choice in product(plans, self._choices):
            counts = [self._count(with_stand_ins(x, choice), causal, plan.batch) for x in (pattern, other)]
            if None in counts or counts[0] != counts[1]:
                return True
        return False

    def _count(self, pattern: ir.Condition, causal: bool, batch: Batch) -> int | None:
        if (key := (pattern, causal, batch)) not in self._counts:
            layer = replace(self.layer, pattern=pattern if causal else _without_ahead(pattern), causal=causal)
            try:
                self._counts[key] = build_plan(layer, batch).pairs
            except PatternError:
                self._counts[key] = None
        return self._counts[key]


def _without_inputs(node: ir.Condition, outcome: bool = True) -> ir.Condition:
    """Returns a pattern that sees all that any inputs could show: each test on them gets `outcome`."""
    if isinstance(node, ir.Not):
        return ir.Not(_without_inputs(node.term, not outcome))
    if isinstance(node, ir.And | ir.Or | ir.Named | ir.Ahead):
        return ir.map_children(node, lambda term: _without_inputs(term, outcome))
    if not any(isinstance(part, ir.Lookup | ir.Element | ir.Links) for part in ir.walk(node)):
        return node
    if isinstance(node, ir.Compare) and _on_diagonal(node.left) == _on_diagonal(node.right):
        # No input changes how a token compares with itself: `time[j] < time[i]` never holds at i == j.
        on_diagonal = node.op in ("<=", "==", ">=")
        if on_diagonal != outcome:
            return ir.Compare("==" if on_diagonal else "!=", ir.QUERY, ir.KEY)
    return ir.Truth(outcome)


def _on_diagonal(node: ir.Node) -> ir.Node:
    """Returns the node with the query in the key's place."""
    if isinstance(node, ir.Lookup | ir.Slot):
        return replace(node, axis="i")
    return ir.QUERY if node == ir.KEY else ir.map_children(node, _on_diagonal)


def _operands(node: ir.Node, path: Path = ()) -> Iterator[tuple[Path, ir.Condition, ir.Truth]]:
    """Each operand of `&` and `|` outside built-ins, last first, with what stands for its absence."""
    if isinstance(node, ir.Not | ir.Ahead):
        yield from _operands(node.term, (*path, 0))
    elif isinstance(node, ir.And | ir.Or):
        for index, term in reversed(list(enumerate(node.terms))):
            yield (*path, index), term, ir.Truth(isinstance(node, ir.And))
            yield from _operands(term, (*path, index))


def _leaves(node: ir.Node) -> Iterator[ir.Condition]:
    """The built-ins and comparisons that causality applies to."""
    if isinstance(node, ir.Named | ir.Compare):
        yield node
    elif isinstance(node, ir.And | ir.Or | ir.Not):
        for child in ir.children(node):
            yield from _leaves(child)


def _put(node: ir.Condition, path: Path, new: ir.Condition) -> ir.Condition:
    if not path:
        return new
    indices = count()
    return ir.map_children(node, lambda part: _put(part, path[1:], new) if next(indices) == path[0] else part)


def _without_ahead(node: ir.Condition) -> ir.Condition:
    if isinstance(node, ir.Ahead):
        return ir.And((_FUTURE, node.term))
    return ir.map_children(node, _without_ahead)
