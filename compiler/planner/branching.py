"""Splits a normalised predicate into disjoint parts, each a selection of tokens with intervals.

Ranges combine directly into intervals. For any other atom, with P1 and P0 the predicate where that atom is
true and false: P = (P0 & P1) + (P1 & ~P0, given the atom) + (P0 & ~P1, given its opposite).
Bands are taken a dimension at a time in the same way, which leaves disjoint boxes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.planner.atoms import (
    Atom,
    Band,
    Dimension,
    KeyFilter,
    KeyIndex,
    Linked,
    Opaque,
    QueryFilter,
    SameClass,
    atoms_of,
)
from attnspec.compiler.planner.diagram import ALWAYS, NEVER, Diagram, TooComplex
from attnspec.compiler.planner.selection import Selection
from attnspec.compiler.planner.windows import gather_distances, gather_offsets, gather_tables

MAX_PARTS = 64
_MAX_ATOMS = 200
_MAX_DIMENSIONS = 6  # of a box, beside the position
_MAX_TRIES = 3000  # branches and selections looked at, empty ones included

Assumptions = dict[ir.Condition, bool]


class Part(NamedTuple):
    given: Assumptions  # the atoms' values on this part. Links are yet to be applied
    selection: Selection
    intervals: Intervals
    bands: tuple[Band, ...]  # each with one interval; if there are any, `intervals` is just one as well
    residue: ir.Condition  # what its pairs must still satisfy


def splits(predicate: ir.Condition, index: KeyIndex) -> Iterator[Iterator[Part]]:
    """Ways to split the predicate, best first. Each but the last may raise TooComplex midway.

    Parts are made on demand, so that a predicate past a limit is refused before most of them exist.
    """
    classify = cache(index.classify)

    def brancher(formula: ir.Condition, known: Mapping[ir.Condition, Atom]) -> Iterator[_Brancher]:
        if len(nodes := dict.fromkeys(atoms_of(formula, known))) <= _MAX_ATOMS:
            yield _Brancher({node: known[node] if node in known else classify(node) for node in nodes}, index)

    predicate, windows = gather_offsets(predicate, index)
    windows |= gather_tables(predicate, index, windows)
    yield from (each.parts(predicate, split_unequal=True) for each in brancher(predicate, windows))
    plain = {node: atom for node, atom in windows.items() if isinstance(atom, Intervals)}
    if len(plain) < len(windows):  # a band for each row was too many: take the box around them
        yield from (each.parts(predicate, split_unequal=True) for each in brancher(predicate, plain))
    predicate, distances = gather_distances(predicate, index)
    known = {**distances, **plain}
    for split_unequal in (True, False) if known else (False,):
        yield from (each.parts(predicate, split_unequal) for each in brancher(predicate, known))
    for each in brancher(predicate, known):
        for given_up in Band, Band | KeyFilter | QueryFilter | SameClass | Linked:
            if any(isinstance(atom, given_up) for atom in each.atoms.values()):
                atoms = {
                    node: Opaque() if isinstance(atom, given_up) else atom
                    for node, atom in each.atoms.items()
                }
                yield from (
                    _Brancher(atoms, index).parts(predicate, split_unequal)
                    for split_unequal in ((True, False) if given_up is Band else (False,))
                )
    yield iter([Part({}, Selection.of(index.batch), index.narrowed(index.whole, predicate), (), predicate)])


class _Brancher:
    def __init__(self, atoms: Mapping[ir.Condition, Atom], index: KeyIndex) -> None:
        self.atoms = atoms
        self.index = index
        self.order = sorted(atoms, key=lambda node: _precedence(atoms[node]))
        self.diagram = Diagram({node: level for level, node in enumerate(self.order)})
        self.tries = 0
        self._intervals = {ALWAYS: index.whole}
        self._first_range = sum(not isinstance(atom, Intervals) for atom in atoms.values())
        self._cases: dict[int, dict[int, Intervals]] = {}

    def parts(self, predicate: ir.Condition, split_unequal: bool) -> Iterator[Part]:
        everything = Selection.of(self.index.batch)
        for tokens in everything.prefixes():  # a prefix shows at once if the parts are too many
            self.tries = 0
            for count, part in enumerate(self._parts(predicate, tokens, split_unequal)):
                if count == MAX_PARTS:
                    raise TooComplex
                if tokens is everything:
                    yield part

    def _parts(self, predicate: ir.Condition, tokens: Selection, split_unequal: bool) -> Iterator[Part]:
        opaque = sum(isinstance(atom, Opaque) for atom in self.atoms.values())
        must, can = self.diagram.quantify(self.diagram.read(predicate), opaque)
        for formula, unsettled in ((must, ir.TRUE), (self.diagram.without(can, must), predicate)):
            for given, selection, ranges in self._branches(formula, {}, tokens):
                # Unequal classes multiply the parts, so they come once all else has narrowed the tokens.
                unequal = [
                    node for node in given if isinstance(self.atoms[node], SameClass) and not given[node]
                ]
                residue = ir.all_of(_assume(unsettled, given), *map(ir.Not, () if split_unequal else unequal))
                if self._has_bands(ranges) and any(
                    isinstance(self.atoms[node], Linked) and value for node, value in given.items()
                ):  # the links are the fewer, so the bands are tested on them
                    residue = ir.all_of(residue, self.diagram.write(ranges, self.order))
                    ranges = self.diagram.quantify(ranges, self._first_range)[1]
                for bands, intervals in self._boxes(ranges):
                    seeing = np.logical_and.reduce(
                        [intervals.occupied, *(band.ranks.occupied for band in bands)]
                    )
                    for case in self._exclude(
                        selection.filter_queries(seeing), unequal if split_unequal else []
                    ):
                        yield Part(given, case, intervals, bands, residue)

    def _branches(
        self, formula: int, given: Assumptions, selection: Selection
    ) -> Iterator[tuple[Assumptions, Selection, int]]:
        """Disjoint cases, each a formula of ranges and bands under some values of the other atoms."""
        if formula == NEVER:
            return
        self._count_try()
        level, low, high = self.diagram[formula]
        if formula == ALWAYS or isinstance(self.atoms[node := self.order[level]], Band | Intervals):
            yield given, selection, formula
            return
        atom = self.atoms[node]
        if (value := _constant_value(atom, selection)) is not None:  # as a stride of 4 has, given one of 8
            yield from self._branches(high if value else low, given, selection)
            return
        # A filter only deals out the tokens. Taking a common part first would leave the outside of a box.
        is_dealt = isinstance(atom, QueryFilter | KeyFilter) and self._has_bands(formula)
        common = NEVER if is_dealt else self.diagram.both(low, high)
        yield from self._branches(common, given, selection)
        for value, rest in (True, high), (False, low):
            only = self.diagram.without(rest, common)
            if only != NEVER:
                yield from self._branches(only, given | {node: value}, _narrow(selection, atom, value))

    def _has_bands(self, formula: int) -> bool:
        return any(isinstance(self.atoms[self.order[level]], Band) for level in self.diagram.levels(formula))

    def _band(self, formula: int) -> Band | None:
        """The first atom of the formula, if that is a band."""
        atom = None if formula in (NEVER, ALWAYS) else self.atoms[self.order[self.diagram[formula].level]]
        return atom if isinstance(atom, Band) else None

    def _boxes(
        self, formula: int, bands: tuple[Band, ...] = ()
    ) -> Iterator[tuple[tuple[Band, ...], Intervals]]:
        """A formula of bands and ranges as disjoint boxes, each with its range of positions."""
        if formula == NEVER:
            return
        self._count_try()
        if (first := self._band(formula)) is None:
            intervals = self._evaluate(formula)
            yield from product([bands], intervals.each() if bands else [intervals])
            return
        if len(bands) == _MAX_DIMENSIONS:
            raise TooComplex
        cases = self._by_dimension(formula, first.dimension)
        common = reduce(self.diagram.both, cases)
        yield from self._boxes(common, bands)
        for rest, ranks in cases.items():
            for one in ranks.each() if rest != common else ():
                yield from self._boxes(
                    self.diagram.without(rest, common), (*bands, Band(first.dimension, one))
                )

    def _by_dimension(self, formula: int, dimension: Dimension) -> dict[int, Intervals]:
        """What the formula may come to once the rank in its first dimension is known, and at which ranks."""
        if formula in self._cases:
            return self._cases[formula]
        zeros = np.zeros_like(self.index.whole.lo)
        whole = Intervals(zeros, zeros + len(dimension.distinct))
        cases = {formula: whole}
        while True:
            node = min(cases, key=lambda node: self.diagram[node].level)
            if (band := self._band(node)) is None or band.dimension is not dimension:
                return self._cases.setdefault(formula, cases)
            self._count_try()
            reached, (_, low, high) = cases.pop(node), self.diagram[node]
            for rest, ranks in (high, reached & band.ranks), (low, reached & band.ranks.complement(whole)):
                if ranks.occupied.any():
                    cases[rest] = cases[rest].union(ranks, whole) if rest in cases else ranks

    def _exclude(self, selection: Selection, unequal: list[ir.Condition]) -> Iterator[Selection]:
        self._count_try()
        if selection and not unequal:
            yield selection
        elif selection:
            atom = self.atoms[unequal[0]]
            assert isinstance(atom, SameClass)
            for case in selection.unequal(atom.query, atom.key, atom.count):
                yield from self._exclude(case, unequal[1:])

    def _evaluate(self, formula: int) -> Intervals:
        if formula not in self._intervals:
            level, low, high = self.diagram[formula]
            atom, whole = self.atoms[self.order[level]], self.index.whole
            assert isinstance(atom, Intervals)
            if high == NEVER or low == ALWAYS:
                atom, low, high = atom.complement(whole), high, low
            intervals = atom if high == ALWAYS else atom & self._evaluate(high)
            if low != NEVER:
                rest = self._evaluate(low)
                intervals = intervals.union(rest if high == ALWAYS else atom.complement(whole) & rest, whole)
            self._intervals[formula] = intervals
        return self._intervals[formula]

    def _count_try(self) -> None:
        self.tries += 1
        if self.tries > _MAX_TRIES:
            raise TooComplex


def _narrow(selection: Selection, atom: Atom, value: bool) -> Selection:
    """To where the atom has that value. Links and unequal classes are left for later."""
    match atom:
        case QueryFilter(passes):
            return selection.filter_queries(passes == value)
        case KeyFilter(passes):
            return selection.filter_keys(passes == value)
        case SameClass(query, key, count) if value:
            return selection.equal(query, key, count)
    return selection


def _constant_value(atom: Atom, selection: Selection) -> bool | None:
    """The atom's value, if it is the same on all the pairs of the selection."""
    if not any(_narrow(each, atom, True) for each in selection.prefixes()):
        return False
    if isinstance(atom, SameClass):
        return all(each.all_equal(atom.query, atom.key) for each in selection.prefixes()) or None
    return None if any(_narrow(each, atom, False) for each in selection.prefixes()) else True


def _precedence(atom: Atom) -> tuple[int, float | str]:
    """A part must exclude the later atoms, so those that are costly to exclude, or rare, come first."""
    kind = [Opaque, Linked, SameClass, KeyFilter, QueryFilter, Band, Intervals].index(type(atom))
    if isinstance(atom, Band):
        return kind, atom.dimension.name
    if isinstance(atom, KeyFilter | QueryFilter):
        return kind, float(atom.passes.mean())
    return kind, -atom.count if isinstance(atom, SameClass) else 0


def _assume(node: ir.Condition, given: Assumptions) -> ir.Condition:
    if node in given:
        return ir.Truth(given[node])
    match node:
        case ir.Not(term):
            return ir.negate(_assume(term, given))
        case ir.And(terms):
            return ir.all_of(*(_assume(term, given) for term in terms))
        case ir.Or(terms):
            return ir.any_of(*(_assume(term, given) for term in terms))
    return node
