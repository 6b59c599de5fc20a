"""Finds likely mistakes in a layer, for `attnspec check`.

A **term** is an operand of `&` or `|`. It has no effect if the layer sees equally many pairs without it, so
each term is tried by planning the layer both ways and counting. In `local(8) | local(4)` that finds
`local(4)`. The same plans show queries that see nothing, and conditions that need a bit mask.

There are no real tensors, so `synthetic.py` makes up the inputs, and `thresholds.py` finds the sizes that a
length must pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice, pairwise, product
from typing import NamedTuple

import numpy as np

from attnspec.analysis import synthetic, thresholds
from attnspec.analysis.counting import candidates, unknown_links, with_stand_ins
from attnspec.analysis.sequence import Inputs, without_score
from attnspec.analysis.wording import counted
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, read_batch
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import BitMask, Plan
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.build import run_time_plan
from attnspec.compiler.printer import pattern_text

MAX_TERMS = 100
MAX_MASK_STEPS = 2**31  # pairs under a bit mask, times the pattern's size, over all the terms that are tried

_SHORT = 301  # tokens; this settles most terms
_LONGEST = 2**19  # tokens, over all heads
_LONGEST_WITH_BITS = 2**13
_QUICK_ENTRIES = 2**22  # of a made-up input
_FUTURE = ir.Compare(">", ir.KEY, ir.QUERY)
_REMEDY = "no query sees a later key. If it should, use `bidirectional` or `ahead`"

_TreePath = tuple[int, ...]  # from a pattern's root to one of its nodes: which child to take at each level


class LintWarning(NamedTuple):
    """One warning about a layer."""

    kind: str  # "empty", "no effect", "cut", "bit mask" or "unchecked"
    message: str


def lint(
    layer: Layer, heads: int | None = None, length: int | None = None, queries: int | None = None
) -> list[LintWarning]:
    """Returns the warnings for a layer. `length` defaults to the grid's, or to one past the pattern's sizes.

    A pattern that fails whatever its inputs hold raises its PatternError.

    >>> from attnspec import parse
    >>> lint(parse("local(8) | local(4)")[0], length=32)
    [LintWarning(kind='no effect', message='`local(4)` has no effect at 32 tokens')]
    """
    if queries is not None and length is None:
        raise ValueError("got a number of queries, but none of keys: give --seq too")
    if layer.pattern is None:
        return []
    if not (heads and layer.depends_on_head):
        heads = thresholds.representative_heads(layer)
    trial = _Trial(without_score(layer), heads, length, queries)
    return [*trial.empty_rows(), *trial.terms(layer.pattern), *trial.bit_masks()]


class _Trial:
    """A layer's plans at up to three lengths, with one plan at each for every set of made-up inputs.

    The short plans are cheap. The long ones pass the pattern's sizes. The longest are the most that can be
    afforded, and only confirm a finding. If the caller gives a length, there is just that one.
    """

    def __init__(self, layer: Layer, heads: int, length: int | None, queries: int | None) -> None:
        self.layer = layer
        self.heads = heads
        self.queries = queries
        self.is_length_given = length is not None
        self._counts: dict[tuple[ir.Condition, bool, Batch], int | None] = {}
        self._error: PatternError | None = None  # the first that made-up inputs met

        # With no q and k, what `top` chooses is unknown, and a made-up table of links names only a few keys.
        # So terms are tried where no `top` takes anything, and where each in turn takes all that it may.
        self._fullest_tops: dict[ir.Links, ir.Condition] = {
            top: candidates(top, layer.causal) for top in layer.tops
        }
        self._fullest_pattern = with_stand_ins(layer.pattern, self._fullest_tops)
        empty_tops: dict[ir.Links, ir.Condition] = dict.fromkeys(layer.tops, ir.FALSE)
        all_links = unknown_links(layer, layer.inputs_for(Use.LINKS))
        fullest = {node: self._fullest_tops.get(node, ir.TRUE) for node in all_links}
        self._link_outcomes = [empty_tops, *(empty_tops | {node: pairs} for node, pairs in fullest.items())]

        self._short_length = length or _SHORT
        self.short_plans = self._plans(self._short_length)
        affordable = _LONGEST_WITH_BITS if _has_bit_mask(self.short_plans) else _LONGEST // heads
        self.longest_length = length or affordable
        *_, second_size, largest_size = [1, 1, *thresholds.constants(layer)]
        needed = max(2 * largest_size, thresholds.length_past_bounds(layer, heads))
        strides_meet = min(2 * largest_size * second_size, 2**15)  # two strides meet again at their product
        wanted = max(2 * needed, strides_meet, _SHORT) + 11  # so that it is no multiple of a size
        if layer.grid:  # tokens past the grid show in the longest plans
            wanted = layer.grid.end
        self.long_length = length or min(wanted, self.longest_length)
        self.is_long_enough = wanted < self.longest_length if layer.grid else self.long_length > needed
        self.is_long_enough |= self.is_length_given

    @cached_property
    def long_plans(self) -> list[Plan]:
        return self.short_plans if self.is_length_given else self._plans(self.long_length)

    @cached_property
    def longest_plans(self) -> list[Plan]:
        return self._plans(self.longest_length) if self.longest_length > self.long_length else []

    def _plans(self, length: int) -> list[Plan]:
        """Returns a plan for each set of made-up inputs on which the pattern does not fail."""
        layer = self.layer
        plans = []
        for inputs in self._made_up_inputs(length):
            try:
                batch = read_batch(layer, length, queries=self.queries, heads=self.heads, inputs=inputs)
                if layer.tops:
                    run_time_plan(layer, batch)  # only to raise for their arguments
                plans.append(build_plan(replace(layer, pattern=self._fullest_pattern), batch))
            except PatternError as error:
                if length == self._short_length and not layer.inputs_for(Use.TOKEN | Use.INDEX):
                    raise  # no made-up value is to blame
                self._error = self._error or error
        return plans

    def _made_up_inputs(self, length: int) -> Iterator[Inputs]:
        """Yields a set of inputs in each style, or one empty set if the pattern reads none."""
        layer = self.layer
        limit = synthetic.MAX_ENTRIES if self.is_length_given else _QUICK_ENTRIES
        try:
            for seed in range(synthetic.STYLES if layer.inputs_for(Use.PATTERN) else 1):
                inputs = synthetic.synthetic_inputs(
                    layer, 1, length, self.heads, self.heads, seed, queries=self.queries, max_entries=limit
                )
                yield inputs
        except PatternError as error:
            self._error = self._error or error
            return
        # A window for each head may be narrower than any term beside it, or wider.
        if indexed := layer.inputs_for(Use.INDEX):
            for entry in (0, length):
                yield inputs | {name: np.full(inputs[name].shape, entry, np.int32) for name in indexed}

    def empty_rows(self) -> Iterator[LintWarning]:
        """Finds the queries that see nothing, whatever the inputs hold and whatever `top` chooses."""
        plans = self.long_plans or self.short_plans
        if not plans:
            return
        plan = plans[0]
        if self.layer.inputs_for(Use.PATTERN):
            pattern = _without_inputs(self._fullest_pattern)
            try:
                plan = build_plan(replace(self.layer, pattern=pattern), plan.batch)
            except PatternError:  # an input guarded a division, or kept a bit mask small
                return
        queries = plan.batch.queries
        is_empty = np.ones((self.heads, len(queries)), bool)
        for one_pass in plan.passes:
            with_keys = one_pass.queries[one_pass.keys_per_query() > 0]
            is_empty[np.ix_(np.array(one_pass.heads), with_keys)] = False
        positions = queries.position[is_empty.any(axis=0)]
        if not len(positions):
            return
        message = f"{len(positions):,} of {len(queries):,} queries see nothing"
        if (is_empty != is_empty[0]).any():
            message += f" on some heads, such as {is_empty.any(axis=1).argmax()}"
        message += f", and give zeros: i = {', '.join(map(str, positions[:4]))}"
        if len(positions) > 4:
            message += ", …"
        if self.layer.cross and self.queries is None:
            message += " (with as many keys; see --queries)"
        yield LintWarning("empty", message)

    def bit_masks(self) -> Iterator[LintWarning]:
        """Finds a condition that the planner can only test pair by pair."""
        if _has_bit_mask([*self.short_plans, *self.long_plans]):
            yield LintWarning(
                "bit mask",
                "a condition with no structure needs a bit mask: time and memory follow the pairs that it "
                "is tested on, not those that it keeps",
            )

    def terms(self, pattern: ir.Condition) -> Iterator[LintWarning]:
        """Finds the terms that have no effect, and those that causality cuts in whole or in part."""
        if not (self.is_long_enough and self.long_plans):
            cause = f"{self.long_length:,} tokens did not settle them; try --seq"
            if self._error and not self.long_plans:
                cause = f"no made-up input would do. {self._error}"
            yield LintWarning("unchecked", f"its terms are not checked: {cause}")
            return
        causal = self.layer.causal
        if not isinstance(pattern, ir.Or):
            pattern = ir.Or((pattern,))  # so that the whole pattern is a term too
        for plan in (*self.short_plans, *self.long_plans):  # these counts are known already
            self._counts[with_stand_ins(pattern, self._fullest_tops), causal, plan.batch] = plan.pairs
        affordable = self._affordable_terms(pattern)
        terms = list(islice(_terms(pattern), affordable + 1))
        if len(terms) > affordable:
            yield LintWarning(
                "unchecked", f"only its last {counted(affordable, 'term')} can be checked quickly"
            )

        dropped: list[_TreePath] = []
        for path, term, neutral in terms[:affordable]:
            is_inside_dropped = any(path[: len(start)] == start for start in dropped)
            if is_inside_dropped:
                continue
            without = _replaced(pattern, path, neutral)
            if self._differ(pattern, without, causal):
                continue
            if self._differ(pattern, without, causal, self.longest_plans):  # made only for a likely finding
                continue
            yield self._useless_term(term)
            pattern = without  # of two terms that repeat each other, only one can go
            dropped.append(path)
        if causal:
            for leaf in islice(dict.fromkeys(_leaves(pattern)), MAX_TERMS):
                if self._reaches_ahead(leaf):
                    yield LintWarning("cut", f"causality cuts part of `{pattern_text(leaf)}`: {_REMEDY}")

    def _affordable_terms(self, pattern: ir.Condition) -> int:
        """Returns how many terms to try. Each try plans the layer again, and so makes its bit masks again."""
        masks = (one_pass.mask for plan in self.long_plans for one_pass in plan.passes)
        bits = sum(8 * mask.bits.nbytes for mask in masks if isinstance(mask, BitMask))
        steps_per_term = bits * sum(1 for _ in ir.walk(pattern))
        return min(max(MAX_MASK_STEPS // max(steps_per_term, 1), 1), MAX_TERMS)

    def _useless_term(self, term: ir.Condition) -> LintWarning:
        """Returns the warning for a term with no effect. It blames causality if all its keys lie ahead."""
        is_under_causality = self.layer.causal and not isinstance(term, ir.Ahead)
        if (
            is_under_causality
            and self._is_empty(term, causal=True)
            and not self._is_empty(term, causal=False)
        ):
            return LintWarning("cut", f"causality cuts all of `{pattern_text(term)}`: {_REMEDY}")
        length = self.longest_length if self.longest_plans else self.long_length
        inputs = ", on made-up inputs" if self.layer.inputs_for(Use.PATTERN) else ""
        return LintWarning("no effect", f"`{pattern_text(term)}` has no effect at {length:,} tokens{inputs}")

    def _reaches_ahead(self, leaf: ir.Condition) -> bool:
        """Returns whether it goes out of its way to say which later keys it sees, as `window(3, 4)` does."""
        if not isinstance(leaf, ir.Named):  # then only a distance such as `abs(i - j)` does
            return any({ir.QUERY, ir.KEY} <= set(ir.walk(node)) for node in ir.find(leaf, ir.Abs))
        # A built-in does if a term of its body matters only for later keys, and admits some of them.
        for path, term, neutral in _terms(leaf.body):
            without = _replaced(leaf.body, path, neutral)
            if (
                not self._differ(leaf.body, without, causal=True)
                and self._differ(leaf.body, without, causal=False)
                and not self._is_empty(ir.And((_FUTURE, term)), causal=False)
            ):
                return True
        return False

    def _is_empty(self, pattern: ir.Condition, causal: bool) -> bool:
        return not self._differ(pattern, ir.FALSE, causal)

    def _differ(
        self, pattern: ir.Condition, other: ir.Condition, causal: bool, plans: list[Plan] | None = None
    ) -> bool:
        """Returns whether two patterns see different pairs on the batch of any of the plans.

        One pattern must contain the other, so that their counts tell. One that fails counts as different:
        a term that guards against an error has an effect. `plans` defaults to the short and the long ones.
        """
        if plans is None:
            plans = [*self.short_plans, *self.long_plans]
        for plan, outcome in product(plans, self._link_outcomes):
            pairs = self._count(with_stand_ins(pattern, outcome), causal, plan.batch)
            other_pairs = self._count(with_stand_ins(other, outcome), causal, plan.batch)
            if pairs is None or pairs != other_pairs:
                return True
        return False

    def _count(self, pattern: ir.Condition, causal: bool, batch: Batch) -> int | None:
        """Returns the pattern's pairs on the batch, or None if it fails there."""
        key = pattern, causal, batch
        if key not in self._counts:
            layer = replace(self.layer, pattern=pattern if causal else _without_ahead(pattern), causal=causal)
            try:
                self._counts[key] = build_plan(layer, batch).pairs
            except PatternError:
                self._counts[key] = None
        return self._counts[key]


def _has_bit_mask(plans: list[Plan]) -> bool:
    return any(one_pass.masked_pairs for plan in plans for one_pass in plan.passes)


def _without_inputs(node: ir.Condition, outcome: bool = True) -> ir.Condition:
    """Returns a pattern that sees all that any inputs could show: each test on them gets `outcome`."""
    if isinstance(node, ir.Not):
        return ir.Not(_without_inputs(node.term, not outcome))
    if isinstance(node, ir.And | ir.Or | ir.Named | ir.Ahead):
        return ir.map_children(node, lambda term: _without_inputs(term, outcome))
    if not ir.contains(node, ir.Lookup | ir.Element | ir.Links):
        return node
    if isinstance(node, ir.Compare) and _on_diagonal(node.left) == _on_diagonal(node.right):
        # No input changes how a token compares with itself: `time[j] < time[i]` never holds at i == j.
        holds_on_diagonal = node.op in ("<=", "==", ">=")
        if holds_on_diagonal != outcome:
            return ir.Compare("==" if holds_on_diagonal else "!=", ir.QUERY, ir.KEY)
    return ir.Truth(outcome)


def _on_diagonal(node: ir.Node) -> ir.Node:
    """Returns the node with the query in the key's place."""
    if isinstance(node, ir.Lookup | ir.Slot):
        return replace(node, axis="i")
    return ir.QUERY if node == ir.KEY else ir.map_children(node, _on_diagonal)


def _terms(
    node: ir.Node, path: _TreePath = (), guards: int = 0
) -> Iterator[tuple[_TreePath, ir.Condition, ir.Truth]]:
    """Yields each term outside built-ins, last first: its path, itself, and what stands for its absence.

    If the node is a branch of `a if test else b`, its first `guards` operands are the test, and are no terms.
    """
    if isinstance(node, ir.Not | ir.Ahead):
        yield from _terms(node.term, (*path, 0))
    elif isinstance(node, ir.And | ir.Or):
        neutral = ir.Truth(isinstance(node, ir.And))  # `x & true` and `x | false` are both `x`
        inner_guards = _guard_counts(node) if isinstance(node, ir.Or) else {}
        is_whole_branch = guards and len(node.terms) == guards + 1  # then the file has no `&` here
        for index in reversed(range(guards, len(node.terms))):
            term = node.terms[index]
            if not is_whole_branch:
                yield (*path, index), term, neutral
            yield from _terms(term, (*path, index), inner_guards.get(index, 0))


def _guard_counts(union: ir.Or) -> dict[int, int]:
    """Returns, for each operand that is a branch of a choice, how many of its own operands are the test.

    The parser makes `test & a | ~test & b` of `a if test else b`, and flattens an `and` in the first test.
    """
    counts = {}
    for index, pair in enumerate(pairwise(union.terms)):
        match pair:
            case ir.And(then), ir.And([ir.Not(test), *_]):
                guards = test.terms if isinstance(test, ir.And) else (test,)
                if then[: len(guards)] == guards:
                    counts[index] = len(guards)
                    counts[index + 1] = 1
    return counts


def _leaves(node: ir.Node) -> Iterator[ir.Condition]:
    """Yields the built-ins and comparisons that causality applies to: those outside `ahead`."""
    if isinstance(node, ir.Named | ir.Compare):
        yield node
    elif isinstance(node, ir.And | ir.Or | ir.Not):
        for child in ir.children(node):
            yield from _leaves(child)


def _replaced(node: ir.Condition, path: _TreePath, new: ir.Condition) -> ir.Condition:
    """Returns the tree with `new` at the end of the path."""
    if not path:
        return new
    child_numbers = count()
    return ir.map_children(
        node, lambda child: _replaced(child, path[1:], new) if next(child_numbers) == path[0] else child
    )


def _without_ahead(node: ir.Condition) -> ir.Condition:
    """Returns the pattern for a layer that is not causal, where `ahead(x)` is written `j > i & x`."""
    if isinstance(node, ir.Ahead):
        return ir.And((_FUTURE, node.term))
    return ir.map_children(node, _without_ahead)
