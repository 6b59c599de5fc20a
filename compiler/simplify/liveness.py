"""Which keys a later query may still see: what a KV cache must keep.

A key is **dead** once no later query can see it. Interval arithmetic (`bounds.py`) proves that, with the
key's own position and inputs known, and the query anywhere from the next position on. Under
`sinks(1) | local(3)` with the next query at 6, key 2 has `i - j >= 4` and is no sink, so it is dead:

>>> from attnspec import parse
>>> from attnspec.compiler.batch import MAX_TOKENS, Arrays, number_tokens
>>> (forms,) = head_classes([(parse("sinks(1) | local(3)")[0], 1)], kv_heads=1)
>>> keys = number_tokens(Arrays(6), rows=1)
>>> keys.position[may_be_seen(forms, keys, first_query=6)].tolist()
[0, 4, 5]

No pattern is known by name here, so a `where` frees its keys as a built-in does. A **reader** is a layer that
reads the keys, with its number of query heads; with `kv_from` there are several.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Arrays, Bools, Ints, Tokens, number_tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.bounds import ANY_INTEGER, Range, verdict, widen
from attnspec.compiler.simplify.evaluate import block_on_head, constant_on_head
from attnspec.compiler.simplify.forms import head_forms

_MAX_CHOICES = 2  # that `_by_cases` splits on; each doubles the work

Readers = Iterable[tuple[Layer, int]]
Forms = frozenset[ir.Condition]  # predicates in normal form, each on one head


def head_classes(readers: Readers, kv_heads: int) -> dict[Forms, list[int]]:
    """Groups the KV heads by the predicates that read them, since those decide which keys they keep."""
    forms: list[set[ir.Condition]] = [set() for _ in range(kv_heads)]
    for layer, heads in readers:
        # A key is also kept until its block is complete, when `top` takes the block's mean.
        in_open_block = (_same_block(size) for size in block_sizes([(layer, heads)]))
        needed = replace(layer, pattern=ir.Or((*layer.terms, *in_open_block)))
        for head, form in enumerate(head_forms(needed, heads)):
            forms[head * kv_heads // heads].add(form)
    classes: dict[Forms, list[int]] = {}
    for kv_head, of_head in enumerate(forms):
        classes.setdefault(frozenset(of_head), []).append(kv_head)
    return classes


def _same_block(size: int) -> ir.Condition:
    return ir.Compare("==", ir.Arith("//", ir.KEY, ir.Const(size)), ir.Arith("//", ir.QUERY, ir.Const(size)))


def ahead_forms(readers: Readers) -> Forms:
    """Returns the predicates of the readers' `ahead` terms, on all heads."""
    looking = ((layer.ahead_only, heads) for layer, heads in readers if layer.looks_ahead)
    return frozenset(form for layer, heads in looking for form in head_forms(layer, heads))


def may_be_seen(forms: Forms, keys: Tokens, first_query: int | Ints) -> Bools:
    """Returns whether a query at `first_query` or anywhere after it may see each key.

    False is a proof, whatever the inputs of those queries turn out to be. True means only that it may.
    """
    return _may_hold(forms, keys, "j", first_query)


@lru_cache(maxsize=1024)
def keeps_every_key(forms: Forms, position_bits: int) -> bool:
    """Returns whether `may_be_seen` is true of every key below `2**position_bits`, however late the query.

    It is for forms that read no input by token, and spares a cache the test of its keys.
    """
    return bool(may_be_seen(forms, number_tokens(Arrays(2**position_bits), rows=1), MAX_TOKENS).all())


def may_look_ahead(forms: Forms, queries: Tokens, first_key: int | Ints) -> Bools:
    """Returns whether each query may see a key at `first_key` or anywhere after it."""
    return _may_hold(forms, queries, "i", first_key)


def _may_hold(forms: Forms, tokens: Tokens, axis: ir.Axis, other_from: int | Ints) -> Bools:
    """Returns whether a form may hold with each token as `axis`, and the other side at `other_from` or on."""
    other = ir.OTHER_SIDE[axis]
    position = tokens.position.astype(float)
    length = tokens.length.astype(float)
    known: dict[ir.Expr, Range] = {
        ir.Var(axis): (position, position),
        ir.Var(other): (np.asarray(other_from, float), ANY_INTEGER[1]),
        ir.LENGTH: (length, length),
    }
    for name, values in tokens.values.items():
        known[ir.Lookup(name, axis)] = widen(values, values)
    holds = np.zeros(len(tokens), bool)
    for predicate in forms:
        _, maybe = verdict(_by_cases(predicate, other), known)
        holds |= maybe
    return holds


@lru_cache(maxsize=1024)
def _by_cases(predicate: ir.Condition, axis: ir.Axis) -> ir.Condition:
    """Returns the predicate split on the first few `a if test else b` whose test reads only `axis`.

    A grid's coordinate is such a choice, and is -1 past the grid. Bounded as a whole, it would reach down to
    -1 for every later query, and no key would die.
    """
    choices = dict.fromkeys(node.test for node in ir.find(predicate, ir.Select))
    tests = [test for test in choices if ir.axes(test) == {axis}]
    for test in tests[:_MAX_CHOICES]:
        if_true = ir.And((test, ir.substitute(predicate, test, ir.TRUE)))
        if_false = ir.And((ir.Not(test), ir.substitute(predicate, test, ir.FALSE)))
        predicate = ir.Or((if_true, if_false))
    return predicate


class TopSizes(NamedTuple):
    """The arguments of a `top` on one head."""

    links: int
    block: int


@lru_cache(maxsize=1024)
def heads_by_sizes(node: ir.Top, heads: int) -> dict[TopSizes, list[int]]:
    """Groups the heads by the arguments of a `top`. One out of range is clamped: the plan reports it."""
    groups: dict[TopSizes, list[int]] = {}
    for head in range(heads):
        links = max(constant_on_head(node.count, head), 0)
        block = block_on_head(node.block, head)
        groups.setdefault(TopSizes(links, block), []).append(head)
    return groups


def block_sizes(readers: Readers) -> list[int]:
    """Returns the sizes of the blocks whose mean keys a cache must keep, for the readers' `top`s."""
    tops = ((top, heads) for layer, heads in readers for top in layer.tops)
    return sorted({sizes.block for top, heads in tops for sizes in heads_by_sizes(top, heads)})
