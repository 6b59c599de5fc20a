"""Binary decision diagrams: boolean formulas in a form where "never true" is plain to see.

`branching.py` splits predicates with them. An **atom** is a condition that is taken as a plain variable, and
its **level** is its place in a fixed order. A formula tests its first atom, and goes on to one formula where
that is false and another where it is true. Equal formulas are built only once, so they have the same number:

>>> a, b = ir.Compare("<", ir.KEY, ir.QUERY), ir.Compare("<", ir.KEY, ir.Const(4))
>>> diagram = Diagram({a: 0, b: 1})
>>> diagram.read(ir.Or((a, ir.And((a, b))))) == diagram.read(a)
True
>>> diagram.read(ir.And((a, b, ir.Not(a)))) == NEVER
True
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from attnspec.compiler import ir

NEVER, ALWAYS = 0, 1
_MAX_STEPS = 50_000
_MAX_WRITTEN = 5000  # a diagram shares its parts, and a condition cannot


class TooComplex(Exception):
    """The formula is past what the planner will split."""


class Decision(NamedTuple):
    """A formula, as the test of its first atom."""

    level: int  # which atom it tests; lower levels come first
    low: int  # the formula where the atom is false
    high: int  # and where it is true


class Diagram:
    """Formulas over numbered atoms. A formula is an int, and equal formulas are the same int."""

    def __init__(self, levels: Mapping[ir.Condition, int]) -> None:
        self._levels = levels
        self._nodes = [Decision(len(levels), NEVER, NEVER), Decision(len(levels), ALWAYS, ALWAYS)]
        self._numbers: dict[Decision, int] = {}  # the inverse of `_nodes`
        self._choices: dict[tuple[int, int, int], int] = {}  # the results of `_choose`
        self._written = 0

    def __getitem__(self, formula: int) -> Decision:
        return self._nodes[formula]

    def read(self, node: ir.Condition) -> int:
        """Returns the formula of a condition over the atoms."""
        if node in self._levels:
            return self._decide(self._levels[node], NEVER, ALWAYS)
        match node:
            case ir.Truth(value):
                return ALWAYS if value else NEVER
            case ir.Not(term):
                return self.without(ALWAYS, self.read(term))
            case ir.And(terms) | ir.Or(terms):
                join, result = (self.both, ALWAYS) if isinstance(node, ir.And) else (self.either, NEVER)
                for term in reversed(terms):
                    result = join(self.read(term), result)
                return result
        raise TypeError(f"{node!r} is not an atom")

    def write(self, formula: int, atoms: Sequence[ir.Condition]) -> ir.Condition:
        """Returns the formula as a condition, given the atom of each level: the inverse of `read`."""
        if formula in (NEVER, ALWAYS):
            return ir.Truth(formula == ALWAYS)
        self._written += 1
        if self._written > _MAX_WRITTEN:
            raise TooComplex
        level, low, high = self[formula]
        # a | ~a & x -> a | x
        if_true = ir.all_of(ir.TRUE if low == ALWAYS else atoms[level], self.write(high, atoms))
        if_false = ir.all_of(ir.TRUE if high == ALWAYS else ir.Not(atoms[level]), self.write(low, atoms))
        return ir.any_of(if_true, if_false)

    def both(self, a: int, b: int) -> int:
        """Returns `a and b`."""
        return self._choose(a, b, NEVER)

    def either(self, a: int, b: int) -> int:
        """Returns `a or b`."""
        return self._choose(a, ALWAYS, b)

    def without(self, a: int, b: int) -> int:
        """Returns `a and not b`."""
        return self._choose(b, NEVER, a)

    def given(self, formula: int, level: int, value: bool) -> int:
        """Returns the formula with that value put in for one atom."""

        @cache
        def put_in(node: int) -> int:
            first, low, high = self[node]
            if first == level:
                return high if value else low
            return node if first > level else self._decide(first, put_in(low), put_in(high))

        return put_in(formula)

    def quantify(self, formula: int, levels: int) -> tuple[int, int]:
        """Returns where the formula holds for all values of the first `levels` atoms, and where for some."""
        must, can = ALWAYS, NEVER
        for node in self._reached(formula, levels):
            if self[node].level >= levels:
                must, can = self.both(must, node), self.either(can, node)
        return must, can

    def levels(self, formula: int) -> set[int]:
        """Returns the levels of the atoms that the formula depends on."""
        return {self[node].level for node in self._reached(formula, len(self._levels)) - {NEVER, ALWAYS}}

    def _reached(self, formula: int, levels: int) -> set[int]:
        """Returns the formulas that are met while the first `levels` atoms are decided."""
        seen = set()
        stack = [formula]
        while stack:
            node = stack.pop()
            if node not in seen and self[node].level < levels:
                stack += self[node].low, self[node].high
            seen.add(node)
        return seen

    def _choose(self, test: int, then: int, otherwise: int) -> int:
        """Returns `then if test else otherwise`, of which all other operations are made."""
        if test == ALWAYS or then == otherwise:
            return then
        if test == NEVER:
            return otherwise
        if (then, otherwise) == (ALWAYS, NEVER):
            return test
        key = (test, then, otherwise)
        if key not in self._choices:
            if len(self._choices) > _MAX_STEPS:
                raise TooComplex
            level = min(self[node].level for node in key)
            low = self._choose(*(self[node].low if self[node].level == level else node for node in key))
            high = self._choose(*(self[node].high if self[node].level == level else node for node in key))
            self._choices[key] = self._decide(level, low, high)
        return self._choices[key]

    def _decide(self, level: int, low: int, high: int) -> int:
        """Returns the one formula with this decision."""
        if low == high:
            return low
        decision = Decision(level, low, high)
        if decision not in self._numbers:
            self._numbers[decision] = len(self._nodes)
            self._nodes.append(decision)
        return self._numbers[decision]
