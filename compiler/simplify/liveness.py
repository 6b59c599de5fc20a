"""Which keys a later query may still see: what a KV cache must keep."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints, Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import ANY_INTEGER, Range, verdict, widen
from attnspec.compiler.simplify.forms import head_predicates

_MAX_CHOICES = 2  # each doubles the work


def may_be_seen(layer: Layer, keys: Tokens, first_query: int | Ints, heads: int) -> Bools:
    """Whether a query at `first_query` or anywhere after it may see each key, on any head.

    False is a proof, whatever the inputs of those queries turn out to be. True means only that it may.
    A key also counts as seen until `top` has the mean of its block.
    """
    if layer.tops:
        blocks = (
            ir.Compare("==", *(ir.Arith("//", x, top.block) for x in (ir.KEY, ir.QUERY)))
            for top in layer.tops
        )
        layer = replace(layer, pattern=ir.Or((*layer.terms, *blocks)))
    return _may_hold(layer, heads, keys, "j", first_query)


def may_look_ahead(layer: Layer, queries: Tokens, first_key: int | Ints, heads: int) -> Bools:
    """Whether each query may see, through `ahead`, a key at `first_key` or anywhere after it."""
    return _may_hold(layer.ahead_only, heads, queries, "i", first_key)


def _may_hold(layer: Layer, heads: int, tokens: Tokens, axis: ir.Axis, other_from: int | Ints) -> Bools:
    other: ir.Axis = "i" if axis == "j" else "j"
    known: dict[ir.Expr, Range] = {
        ir.Var(axis): (tokens.position.astype(float),) * 2,
        ir.Var(other): (np.asarray(other_from, float), ANY_INTEGER[1]),
        ir.LENGTH: (tokens.length.astype(float),) * 2,
    }
    for name in layer.token_inputs:
        known[ir.Lookup(name, axis)] = widen(tokens.values[name], tokens.values[name])
    holds = np.zeros(len(tokens), bool)
    for predicate in head_predicates(layer, heads):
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
