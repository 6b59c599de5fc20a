"""Finds ways for a decoding step to reach its keys without testing all that its ranges hold.

The ranges (`key_ranges.py`) of `strided(128)` are the whole past. A **search** names fewer candidates, which
must still meet the pattern's condition. It suits one **alternative** of the pattern: a term of its `or`.

    OFFSETS   i - j in (1, 5, 900)         the distances are listed once, for all steps
    STRIDE    j % (1 + i // 256) == 0      every so many keys, by a formula of the query's position
    SCREEN    keep[i // 64, j // 64]       blocks of keys, of which a weaker condition tests only the first
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache, reduce
from itertools import product
from math import gcd, prod
from typing import NamedTuple, cast

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Ints, Tokens
from attnspec.compiler.key_ranges import MAX_RANGES, PAST_QUERY, Bound, KeyRanges, as_bound, cover, either
from attnspec.compiler.planner.windows import reads_distance_only
from attnspec.compiler.simplify.evaluate import Pairs, evaluate
from attnspec.compiler.simplify.normalize import Sum

SCANNED = 2**12  # so many keys are quicker to test than to search
MAX_POSITIONS = 2**24
_MAX_CANDIDATES = 2**16  # offsets, or blocks
_LEAST_GAIN = 8  # a search has at most one candidate in so many keys
_MAX_ALTERNATIVES = 16
_BLOCK = 64  # of a screen, unless the pattern has blocks of its own

NO_KEYS = KeyRanges((), is_exact=True)
_OWN_KEY = KeyRanges(((PAST_QUERY._replace(offset=0), PAST_QUERY),), is_exact=False)
_CAUSAL = ir.Compare("<=", ir.KEY, ir.QUERY)


class Way(IntEnum):
    """How a term comes by its links."""

    LINKS = 0  # from a table, or drawn
    OFFSETS = 1
    STRIDE = 2
    SCREEN = 3


class Stride(NamedTuple):
    """The keys whose distance to the position `through` is a multiple of the period."""

    period: Bound
    through: Bound
    most: int  # for any query


class Found(NamedTuple):
    """What holds all the keys that one head sees."""

    ranges: KeyRanges
    offsets: Ints  # descending
    stride: Stride | None
    screened: frozenset[int]  # alternatives that are left to a screen


def alternatives(node: ir.Condition) -> list[ir.Condition]:
    """Returns conditions whose `or` is the node. An `and` is multiplied out, if that makes few."""
    if isinstance(node, ir.Or) and not (_is_by_distance(node) and len(node.terms) > _MAX_ALTERNATIVES):
        return [each for term in node.terms for each in alternatives(term)]
    if isinstance(node, ir.And):
        by_term = [alternatives(term) for term in node.terms]
        if prod(map(len, by_term)) <= _MAX_ALTERNATIVES:
            return [ir.all_of(*terms) for terms in product(*by_term)]
    return [node]


def search(on_head: Sequence[ir.Condition], screens: Sequence[ir.Condition], positions: int) -> Found | None:
    """Returns how to find the keys of a causal head, or None if its ranges are as good.

    `on_head` has its alternatives in normal form, and `screens` their `screen`s. No position reaches
    `positions`.
    """
    ranges = NO_KEYS
    offsets = np.zeros(0, np.int64)
    stride = None
    screened = set()
    for number, alternative in enumerate(on_head):
        around = cover(alternative, is_cut=True)
        has_room = len({*ranges.ranges, *around.ranges}) <= MAX_RANGES
        size = _size(around, positions) if has_room else positions
        if has_room and (around.is_exact or size <= SCANNED):
            ranges = either(ranges, around)
        elif len(listed := _offsets(alternative, positions)) <= min(size // _LEAST_GAIN, _MAX_CANDIDATES):
            offsets = np.union1d(offsets, listed)
        elif stride is None and (own := _stride(alternative, positions)) and own.most <= size // _LEAST_GAIN:
            stride = own
        elif screens[number] != ir.TRUE:
            screened.add(number)
        else:
            return None
    is_searched = len(offsets) or stride or screened
    if not is_searched or (not ranges.is_exact and _size(ranges, positions) >= positions):
        return None
    return Found(ranges, offsets[::-1], stride, frozenset(screened))


def around_faults(node: ir.Condition) -> KeyRanges:
    """Returns the ranges in which a causal step looks for a pair that meets a fault's condition.

    A fault that does not depend on the key, as a query's index out of range, is sought on its own key alone.
    """
    by_alternative = (
        _OWN_KEY if all("j" not in ir.axes(term) for term in _terms(each)) else cover(each, is_cut=True)
        for each in alternatives(node)
        if each != ir.FALSE
    )
    return reduce(either, by_alternative, NO_KEYS)


def screen_block(node: ir.Condition, positions: int) -> int | None:
    """Returns the size of the blocks for a pattern's screen, or None if they would be too many."""
    sizes = [size for part in ir.walk(node) if (size := _key_block(part)) >= _LEAST_GAIN]
    block = gcd(*sizes) if gcd(*sizes) >= _LEAST_GAIN else _BLOCK
    return block if positions // block <= _MAX_CANDIDATES else None


def screen(alternative: ir.Condition, block: int) -> ir.Condition:
    """Returns a condition that holds on all the keys of a block if the alternative holds on any.

    It is true if it would tell no more than the ranges do.
    """
    weaker = {term: _weakened(term, block) for term in _terms(alternative)}
    tells_more = any(weaker[term] != ir.TRUE and not cover(term, is_cut=True).is_exact for term in weaker)
    return ir.all_of(*weaker.values()) if tells_more else ir.TRUE


def _weakened(node: ir.Condition, block: int, holds: bool = True) -> ir.Condition:
    """Returns where the node may have the value `holds` on some key of the block of `j`."""
    if _is_even_in_blocks(node, block):
        return node if holds else ir.negate(node)
    match node:
        case ir.Not(term):
            return _weakened(term, block, not holds)
        case ir.And(terms) | ir.Or(terms):
            join = ir.all_of if isinstance(node, ir.And) == holds else ir.any_of
            return join(*(_weakened(term, block, holds) for term in terms))
        case ir.Compare("<" | "<=" | "==" as op, left, right) if "j" not in ir.axes(right):
            formula = as_bound(left, ir.KEY)
            if formula is None or formula.factor <= 0:
                return ir.TRUE
            # The left side rises with `j`, so the block's two ends tell.
            first = ir.Arith("*", ir.Arith("//", ir.KEY, ir.Const(block)), ir.Const(block))
            last = ir.Arith("+", first, ir.Const(block - 1))
            least, most = (ir.substitute(left, ir.KEY, end) for end in (first, last))
            if op != "==":
                return ir.Compare(op, least, right) if holds else ir.Not(ir.Compare(op, most, right))
            if holds:
                return ir.all_of(ir.Compare("<=", least, right), ir.Compare("<=", right, most))
    return ir.TRUE


def _is_even_in_blocks(node: ir.Node, block: int) -> bool:
    """Returns whether the node has one value on all the keys of a block."""
    if "j" not in ir.axes(node) or ((size := _key_block(node)) and size % block == 0):
        return True
    parts = ir.children(node)
    return bool(parts) and all(_is_even_in_blocks(part, block) for part in parts)


def _key_block(node: ir.Node) -> int:
    """Returns `size` for the node `j // size`, and 0 for any other."""
    match node:
        case ir.Arith("//", ir.KEY, ir.Const(size)) if size > 0:
            return size
    return 0


def _terms(alternative: ir.Condition) -> list[ir.Condition]:
    """Returns the terms of an `and`, less `j <= i`, which a kernel sees to by itself."""
    terms = alternative.terms if isinstance(alternative, ir.And) else (alternative,)
    return [term for term in terms if term != _CAUSAL]


def _size(around: KeyRanges, positions: int) -> int:
    """Returns the sum of the ranges' lengths for the last query of a text with so many positions."""
    last = positions - 1
    return sum(max(min(hi.at(last), positions) - max(lo.at(last), 0), 0) for lo, hi in around.ranges)


def _is_by_distance(node: ir.Condition) -> bool:
    return not ir.contains(node, ir.Element) and reads_distance_only(node)


@lru_cache(maxsize=64)  # heads are mostly alike
def _offsets(alternative: ir.Condition, positions: int) -> Ints | range:
    """Returns the distances that its terms on the distance alone allow, ascending."""
    terms = [term for term in _terms(alternative) if _is_by_distance(term)]
    if not terms:
        return range(positions)
    at_zero = cast(Tokens, _Positions(np.zeros(1, np.int64)))
    found = []
    for first in range(0, positions, _MAX_CANDIDATES):
        distances = np.arange(first, min(first + _MAX_CANDIDATES, positions))
        pairs = Pairs(cast(Tokens, _Positions(distances)), at_zero, slice(None), 0, {})
        found.append(distances[np.broadcast_to(evaluate(ir.And(tuple(terms)), pairs), len(distances))])
        if sum(map(len, found)) > _MAX_CANDIDATES:
            return range(positions)
    return np.concatenate(found)


class _Positions(NamedTuple):
    """All that a condition on the distance reads of tokens."""

    position: Ints


def _stride(alternative: ir.Condition, positions: int) -> Stride | None:
    """Returns a stride on which all the alternative's keys lie, if one of its terms says so."""
    query = np.arange(positions)
    for period, through in (each for term in _terms(alternative) for each in _congruences(term)):
        if period is not None and through is not None and (steps := period.at(query)).min() > 0:
            most = int((query // steps).max()) + 1
            if most <= _MAX_CANDIDATES:
                return Stride(period, through, most)
    return None


def _congruences(term: ir.Condition) -> Iterator[tuple[Bound | None, Bound | None]]:
    """Yields the period and a key of `(j + a) % period == b`. Either is None if no `Bound` can say it."""
    match term:
        case ir.Compare("==", ir.Arith("%", dividend, period), remainder) if "j" not in ir.axes(remainder):
            total = Sum.of(dividend)
            sign = total.terms.get(ir.KEY, 0)
            if isinstance(remainder, ir.Arith) and remainder.op == "%" and remainder.right == period:
                remainder = remainder.left
            if abs(sign) == 1:
                through = (Sum.of(remainder) - total) * sign + Sum({ir.KEY: 1})
                yield _small_bound(period), _small_bound(through.expression())


def _small_bound(node: ir.Expr) -> Bound | None:
    bound = as_bound(node, ir.QUERY)
    return bound if bound and max(map(abs, bound)) < 2**30 else None
