"""Which keys a later query may still see: what a KV cache must keep."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Bools, Ints, Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import ANY_INTEGER, Range, verdict, widen
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.forms import head_forms


class TopSizes(NamedTuple):
    links: int
    block: int


@lru_cache(maxsize=1024)
def heads_by_sizes(node: ir.Top, heads: int) -> dict[TopSizes, list[int]]:
    """A size out of range is a fault, which the plan reports."""
    found: dict[TopSizes, list[int]] = {}
    for head in range(heads):
        count, block = (constant(ir.substitute(x, ir.HEAD, ir.Const(head))) for x in (node.count, node.block))
        found.setdefault(TopSizes(max(count, 0), min(max(block, 1), MAX_TOKENS)), []).append(head)
    return found


def block_sizes(readers: Iterable[tuple[Layer, int]]) -> list[int]:
    """Those of which a cache keeps the means, for these layers with their heads."""
    return sorted(
        {x.block for layer, heads in readers for top in layer.tops for x in heads_by_sizes(top, heads)}
    )


_MAX_CHOICES = 2  # each doubles the work


Forms = frozenset[ir.Condition]  # of predicates, each on one head


def head_classes(readers: Iterable[tuple[Layer, int]], kv_heads: int) -> dict[Forms, list[int]]:
    """The KV heads, by what decides which keys they keep. Each layer that reads them comes with its heads.

    A key is also kept until `top` has the mean of its block.
    """
    forms: list[set[ir.Condition]] = [set() for _ in range(kv_heads)]
    for layer, heads in readers:
        sizes = map(ir.Const, block_sizes([(layer, heads)]))
        blocks = (ir.Compare("==", *(ir.Arith("//", x, size) for x in (ir.KEY, ir.QUERY))) for size in sizes)
        needed = replace(layer, pattern=ir.Or((*layer.terms, *blocks)))
        for head, form in enumerate(head_forms(needed, heads)):
            forms[head * kv_heads // heads].add(form)
    classes: dict[Forms, list[int]] = {}
    for kv_head, own in enumerate(forms):
        classes.setdefault(frozenset(own), []).append(kv_head)
    return classes


def ahead_forms(readers: Iterable[tuple[Layer, int]]) -> Forms:
    return frozenset(
        x for layer, heads in readers if layer.looks_ahead for x in head_forms(layer.ahead_only, heads)
    )


def may_be_seen(forms: Forms, keys: Tokens, first_query: int | Ints) -> Bools:
    """Whether a query at `first_query` or anywhere after it may see each key.

    False is a proof, whatever the inputs of those queries turn out to be. True means only that it may.
    """
    return _may_hold(forms, keys, "j", first_query)


def may_look_ahead(forms: Forms, queries: Tokens, first_key: int | Ints) -> Bools:
    """Whether each query may see a key at `first_key` or anywhere after it."""
    return _may_hold(forms, queries, "i", first_key)


def _may_hold(forms: Forms, tokens: Tokens, axis: ir.Axis, other_from: int | Ints) -> Bools:
    other: ir.Axis = "i" if axis == "j" else "j"
    known: dict[ir.Expr, Range] = {
        ir.Var(axis): (tokens.position.astype(float),) * 2,
        ir.Var(other): (np.asarray(other_from, float), ANY_INTEGER[1]),
        ir.LENGTH: (tokens.length.astype(float),) * 2,
    }
    for name in tokens.values:
        known[ir.Lookup(name, axis)] = widen(tokens.values[name], tokens.values[name])
    holds = np.zeros(len(tokens), bool)
    for predicate in forms:
        holds |= verdict(_by_cases(predicate, other), known)[1]
    return holds


@lru_cache(maxsize=1024)
def _by_cases(predicate: ir.Condition, axis: ir.Axis) -> ir.Condition:
    """Split on choices that `axis` makes, or the -1 of a query past a grid would widen every coordinate."""
    choices = (node.test for node in ir.walk(predicate) if isinstance(node, ir.Select))
    for test in [test for test in dict.fromkeys(choices) if ir.axes(test) == {axis}][:_MAX_CHOICES]:
        yes, no = (ir.substitute(predicate, test, truth) for truth in (ir.TRUE, ir.FALSE))
        predicate = ir.Or((ir.And((test, yes)), ir.And((ir.Not(test), no))))
    return predicate
