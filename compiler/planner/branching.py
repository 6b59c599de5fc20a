"""Splits a predicate in normal form into disjoint branches, each a selection of tokens with intervals.

`atoms.py` says what the predicate's atoms are. Those that are **ranges** (`Intervals`) combine directly. Any
other atom needs the tokens filtered or sorted, which a pass can do in only one way. So with P1 and P0 the
predicate where that atom is true and false, it is split into three:

    P = (P0 & P1) + (P1 & ~P0, given the atom) + (P0 & ~P1, given its opposite)

`local(4) | strided(8)` thus has two branches: the window in the tokens' own order, and the rest of the past
given `j % 8 == i % 8`. Bands are taken a dimension at a time in the same way, which leaves disjoint boxes.
Formulas are the ints of a `diagram.Diagram`. `passes.py` turns each branch into passes.

In a **selection**, a query may see only keys of its own **class**. At first the classes are the documents. An
equality such as `j % 8 == i % 8` splits them further, and a filter such as `x[j] != 0` drops tokens.

A **band** is a range of some value of the key other than its position, such as `x[j] <= x[i] + 3`. A **box**
is one interval of positions and one of each such value. An **opaque** atom has no structure that the planner
knows. What a branch cannot express is its **residue**, a condition that its pairs must still meet.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from types import UnionType
from typing import NamedTuple

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Ints, Tokens
from attnspec.compiler.plan import Indices
from attnspec.compiler.plan.intervals import Intervals, shared_ranks
from attnspec.compiler.planner.atoms import (
    Atom,
    Band,
    Dimension,
    KeyFilter,
    KeyIndex,
    LinkAtom,
    Opaque,
    QueryFilter,
    SameClass,
    Window,
    atoms_of,
)
from attnspec.compiler.planner.diagram import ALWAYS, NEVER, Diagram, TooComplex
from attnspec.compiler.planner.tables import gather_tables
from attnspec.compiler.planner.windows import gather_windows

MAX_PARTS = 64  # branches of one predicate
_FEW_PARTS = 4  # past so many, a window is weighed against them
_OFFSETS_PER_PART = 32  # a further pass costs as much as so many keys for each query lose in a window
_CHEAP_BITS = 2**25  # so many pairs of a few strides are better in bit masks than singly in a window
_MAX_ATOMS = 200
_MAX_DIMENSIONS = 6  # of a box, beside the position
_MAX_TRIES = 3000  # branches and selections looked at, empty ones included
_PREFIXES = (2**12, 2**16)  # numbers of tokens: see `Selection.prefixes`


Assumptions = dict[ir.Condition, bool]


@dataclass(frozen=True, eq=False)
class Side:
    """The queries or the keys that are selected, each with its class."""

    tokens: Indices  # indices into the batch's, ascending
    classes: Ints

    @staticmethod
    def of(tokens: Tokens) -> Side:
        """Returns all these tokens, with their documents as their classes."""
        return Side(np.arange(len(tokens), dtype=np.int32), tokens.document)

    def first(self, count: int) -> Side:
        return Side(self.tokens[:count], self.classes[:count])

    def keep(self, which: Bools) -> Side:
        """Returns the tokens for which `which`, with an entry for each of this side's, is true."""
        return self if which.all() else Side(self.tokens[which], self.classes[which])

    @cached_property
    def by_class(self) -> Side | None:
        """The side sorted by class, or None if it is in that order already."""
        if (self.classes[1:] >= self.classes[:-1]).all():
            return None
        small = self.classes.max() < 2**16  # numpy sorts 16-bit integers by radix
        order = np.argsort(self.classes.astype(np.uint16) if small else self.classes, kind="stable")
        return Side(self.tokens[order], self.classes[order])


@dataclass(frozen=True, eq=False)
class Selection:
    """The pairs of a query and a key of one class. A class lies in one document, and rises with it."""

    queries: Side
    keys: Side
    untouched_keys: bool = False  # all the keys, with documents as their classes

    @staticmethod
    def of(batch: Batch) -> Selection:
        """Returns all the pairs of each document."""
        return Selection(Side.of(batch.queries), Side.of(batch.keys), untouched_keys=True)

    def __bool__(self) -> bool:
        return len(self.queries.tokens) > 0 and len(self.keys.tokens) > 0

    def prefixes(self) -> Iterator[Selection]:
        """Yields its first tokens, more of them, then all. What shows on a few need not be sought on all."""
        for size in _PREFIXES:
            if 2 * size < max(len(self.queries.tokens), len(self.keys.tokens)):
                yield Selection(self.queries.first(size), self.keys.first(size))
        yield self

    def filter_queries(self, passes: Bools) -> Selection:
        """Returns it with only the queries that pass. `passes` has an entry for each query of the batch."""
        return Selection(self.queries.keep(passes[self.queries.tokens]), self.keys, self.untouched_keys)

    def filter_keys(self, passes: Bools) -> Selection:
        """Returns it with only the keys that pass. `passes` has an entry for each key of the batch."""
        return Selection(self.queries, self.keys.keep(passes[self.keys.tokens]))

    def equal(self, query_class: Ints, key_class: Ints, count: int) -> Selection:
        """Returns the pairs whose classes, below `count`, agree too. Tokens left with no partner are gone."""
        query, key, _ = shared_ranks(
            self.queries.classes * count + query_class[self.queries.tokens],
            self.keys.classes * count + key_class[self.keys.tokens],
        )
        return Selection(Side(self.queries.tokens, query), Side(self.keys.tokens, key)).paired()

    def paired(self) -> Selection:
        """Returns it without the tokens whose class is empty on the other side."""
        query, key = self.queries.classes, self.keys.classes
        total = max(query.max(initial=0), key.max(initial=0)) + 1
        shared = (np.bincount(query, minlength=total) > 0) & (np.bincount(key, minlength=total) > 0)
        return Selection(self.queries.keep(shared[query]), self.keys.keep(shared[key]))

    def all_equal(self, query_class: Ints, key_class: Ints) -> bool:
        """Returns whether those classes agree on every pair. It may miss that where a key has no query."""
        keys = key_class[self.keys.tokens]
        # Take the value of any one key of each class, and see that all of its keys and queries have that.
        of_class = np.full(max(self.queries.classes.max(), self.keys.classes.max()) + 1, -1)
        of_class[self.keys.classes] = keys
        partner = of_class[self.queries.classes]
        queries_agree = (partner == query_class[self.queries.tokens]) | (partner < 0)
        return bool((of_class[self.keys.classes] == keys).all() and queries_agree.all())

    def unequal(self, query_class: Ints, key_class: Ints, count: int) -> Iterator[Selection]:
        """Yields the pairs whose classes differ, as an equality for each bit that may be the first to."""
        for bit in reversed(range((count - 1).bit_length())):
            yield self.equal((query_class >> bit) ^ 1, key_class >> bit, (count >> bit) + 2)

    def arrange(self, intervals: Intervals) -> tuple[Indices, Indices, Intervals]:
        """Sorts both sides by class, and carries over intervals that were in the keys' own order.

        Returns the queries that see a key, the keys, and those queries' intervals.
        """
        queries = self.queries.by_class or self.queries
        keys = self.keys.by_class or self.keys
        if len(queries.tokens) < intervals.lo.shape[1] or queries is not self.queries:
            intervals = intervals[queries.tokens]
        if not self.untouched_keys:
            places = (keys.classes << 32) + keys.tokens
            base = queries.classes << 32
            lo, hi = (np.searchsorted(places, base + end) for end in (intervals.lo, intervals.hi))
            intervals = Intervals.between(lo, hi)
        occupied = intervals.occupied
        if occupied.all():
            return queries.tokens, keys.tokens, intervals.tidy()
        return queries.tokens[occupied], keys.tokens, intervals[np.flatnonzero(occupied)].tidy()


class Branch(NamedTuple):
    """Some of a predicate's pairs: those of the selection that are within the intervals and the bands."""

    assumed: Assumptions  # the atoms' values on this branch. Links are yet to be applied
    selection: Selection
    intervals: Intervals
    bands: tuple[Band, ...]  # each with one interval; if there are any, `intervals` is just one as well
    window: Window | None  # its pairs are within this too. With one it has no bands
    residue: ir.Condition  # what its pairs must still satisfy


def splits(predicate: ir.Condition, index: KeyIndex) -> Iterator[Iterator[Branch]]:
    """Yields ways to split the predicate, best first. Each but the last may raise TooComplex midway.

    Each way leaves more to the residue than the one before. Branches are made on demand, so that a predicate
    past a limit is refused before most of them exist.
    """
    classify = cache(index.classify)

    def ways(
        gathered: ir.Condition,
        known: Mapping[ir.Condition, Atom],
        *split_unequal: bool,
        given_up: tuple[type, ...] = (),
        most: int = MAX_PARTS,
    ) -> Iterator[Iterator[Branch]]:
        """Yields a way for each flag in `split_unequal`; a false one leaves `a != b` to the residue.

        `known` parts of the predicate, `gathered`, are single atoms. Those of a kind `given_up` are opaque.
        """
        nodes = dict.fromkeys(atoms_of(gathered, known))
        if len(nodes) > _MAX_ATOMS:
            return
        atoms = {node: known[node] if node in known else classify(node) for node in nodes}
        opaque = {node: Opaque() for node, atom in atoms.items() if isinstance(atom, given_up)}
        if opaque or not given_up:
            for split in split_unequal:
                yield _Brancher(atoms | opaque, index).branches(gathered, split, most)

    def multiplies_branches(atom: ir.Condition) -> bool:
        return ir.is_mixed(atom) and isinstance(classify(atom), Opaque | SameClass | Band)

    gathered, known = gather_windows(predicate, index)
    tables = gather_tables(gathered, index, known)
    known |= tables
    yield from ways(gathered, known, True, most=_FEW_PARTS)

    # Many strides or boxes may be faster as one window. Its tiles are emptier, so it must save enough passes.
    at_once, windows = gather_windows(predicate, index, multiplies_branches)
    if windows.keys() - known.keys():
        shapes = [atom for atom in windows.values() if isinstance(atom, Window)]
        offsets = sum(shape.offsets for shape in shapes)
        most = min(offsets // _OFFSETS_PER_PART, MAX_PARTS)
        if most > _FEW_PARTS:
            yield from ways(gathered, known, True, most=most)
            if offsets * len(index.batch.queries) <= _CHEAP_BITS and all(x.is_scattered for x in shapes):
                yield from ways(gathered, known, False, most=min(most, 2 * _FEW_PARTS))
        yield from ways(at_once, windows | tables, True)
    yield from ways(gathered, known, True)

    # Give up more and more: windows on grids, all windows, unequal classes, bands, all but ranges, any split.
    flat = {node: atom for node, atom in known.items() if isinstance(atom, Intervals) or atom.is_flat}
    ranges = {node: atom for node, atom in known.items() if isinstance(atom, Intervals)}
    for kept, before in (flat, known), (ranges, flat):
        if len(kept) < len(before):
            yield from ways(gathered, kept, True)
    yield from ways(gathered, ranges, False)
    yield from ways(gathered, ranges, True, False, given_up=(Band,))
    yield from ways(gathered, ranges, False, given_up=(Band, KeyFilter, QueryFilter, SameClass, LinkAtom))
    within = index.narrowed(index.whole, predicate)
    yield iter([Branch({}, Selection.of(index.batch), within, (), None, predicate)])


class _Brancher:
    """Splits formulas over these atoms. Opaque ones come first in its diagram, and ranges last."""

    def __init__(self, atoms: Mapping[ir.Condition, Atom], index: KeyIndex) -> None:
        self.atoms = atoms
        self.index = index
        self.order = sorted(atoms, key=lambda node: _precedence(atoms[node]))
        self.diagram = Diagram({node: level for level, node in enumerate(self.order)})
        self.tries = 0
        self._intervals = {ALWAYS: index.whole}  # the results of `_evaluate`
        self._first_range = sum(not isinstance(atom, Intervals) for atom in atoms.values())
        self._cases: dict[int, dict[int, Intervals]] = {}  # the results of `_by_dimension`

    def branches(self, predicate: ir.Condition, split_unequal: bool, most: int) -> Iterator[Branch]:
        """Yields up to `most` branches. Without `split_unequal`, unequal classes stay in the residue."""
        everything = Selection.of(self.index.batch)
        for tokens in everything.prefixes():  # a prefix shows at once if the branches are too many
            self.tries = 0
            for count, branch in enumerate(self._branches_of(predicate, tokens, split_unequal)):
                if count == most:
                    raise TooComplex
                if tokens is everything:
                    yield branch

    def _branches_of(
        self, predicate: ir.Condition, tokens: Selection, split_unequal: bool
    ) -> Iterator[Branch]:
        """Yields the branches on these tokens: by atoms' values, then boxes, then unequal classes."""
        # Where the predicate holds whatever its opaque atoms are, it needs no residue. That is `must`.
        # `can` is where it holds for some of their values.
        opaque = sum(isinstance(atom, Opaque) for atom in self.atoms.values())
        whole = self.diagram.read(predicate)
        must, can = self.diagram.quantify(whole, opaque)
        for formula, is_settled in (must, True), (self.diagram.without(can, must), False):
            for assumed, selection, ranges in self._cases_of(formula, {}, tokens):
                residue: ir.Condition = ir.TRUE
                if not is_settled:
                    residue = _assume(predicate, self._implied(whole, assumed, ranges), self.atoms)
                # Unequal classes multiply the branches, so they come once all else has narrowed the tokens.
                unequal = [
                    node for node in assumed if isinstance(self.atoms[node], SameClass) and not assumed[node]
                ]
                if not split_unequal:
                    residue = ir.all_of(residue, *map(ir.Not, unequal))
                    unequal = []
                is_linked = any(isinstance(self.atoms[node], LinkAtom) and assumed[node] for node in assumed)
                # Links have the fewest pairs, then a window, then a box. The rest is tested on those.
                windows = [node for node in assumed if isinstance(self.atoms[node], Window)]
                windows.sort(key=lambda node: not assumed[node])
                window = None
                if windows and not is_linked and (assumed[windows[0]] or not self._has(Band, ranges)):
                    window = self._window(windows.pop(0), assumed)
                residue = ir.all_of(residue, *(node if assumed[node] else ir.Not(node) for node in windows))
                if (is_linked or window) and self._has(Band, ranges):
                    residue = ir.all_of(residue, self.diagram.write(ranges, self.order))
                    _, ranges = self.diagram.quantify(ranges, self._first_range)
                for bands, intervals in self._boxes(ranges):
                    occupied = [intervals.occupied, *(band.ranks.occupied for band in bands)]
                    seeing = selection.filter_queries(np.logical_and.reduce(occupied))
                    for case in self._exclude(seeing, unequal):
                        yield Branch(assumed, case, intervals, bands, window, residue)

    def _window(self, node: ir.Condition, assumed: Assumptions) -> Window:
        """Returns the window in which that atom has its assumed value."""
        window = self.atoms[node]
        assert isinstance(window, Window)
        return window if assumed[node] else window.opposite()

    def _implied(self, formula: int, assumed: Assumptions, ranges: int) -> Assumptions:
        """Returns values for as many atoms as can be fixed without changing the formula within a case.

        An atom that does not matter there gets any value, which need not be its true one.
        """
        for node, value in assumed.items():
            formula = self.diagram.given(formula, self.order.index(node), value)
        within = self.diagram.both(formula, ranges)
        implied = dict(assumed)
        for level, node in enumerate(self.order):
            for value in () if node in assumed or isinstance(self.atoms[node], Opaque) else (True, False):
                simpler = self.diagram.given(formula, level, value)
                if self.diagram.both(simpler, ranges) == within:
                    formula = simpler
                    implied[node] = value
                    break
        return implied

    def _cases_of(
        self, formula: int, assumed: Assumptions, selection: Selection
    ) -> Iterator[tuple[Assumptions, Selection, int]]:
        """Yields disjoint cases, each a formula of ranges and bands under some values of the other atoms."""
        if formula == NEVER:
            return
        self._count_try()
        atom = self._first_atom(formula)
        if atom is None or isinstance(atom, Band | Intervals):
            yield assumed, selection, formula
            return
        level, low, high = self.diagram[formula]
        value = _constant_value(atom, selection)
        if value is not None:  # as a stride of 4 has, given one of 8
            yield from self._cases_of(high if value else low, assumed, selection)
            return
        # A filter only deals out the tokens. Taking a common part first would leave the outside of a box.
        is_dealt = isinstance(atom, QueryFilter | KeyFilter) and self._has(Band | Window, formula)
        common = NEVER if is_dealt else self.diagram.both(low, high)
        yield from self._cases_of(common, assumed, selection)
        for value, rest in (True, high), (False, low):
            only = self.diagram.without(rest, common)
            if only != NEVER:
                narrowed = _narrow(selection, atom, value)
                yield from self._cases_of(only, assumed | {self.order[level]: value}, narrowed)

    def _has(self, kind: type | UnionType, formula: int) -> bool:
        return any(isinstance(self.atoms[self.order[level]], kind) for level in self.diagram.levels(formula))

    def _first_atom(self, formula: int) -> Atom | None:
        """Returns the atom that the formula tests first, or None if it is a constant."""
        return None if formula in (NEVER, ALWAYS) else self.atoms[self.order[self.diagram[formula].level]]

    def _boxes(
        self, formula: int, bands: tuple[Band, ...] = ()
    ) -> Iterator[tuple[tuple[Band, ...], Intervals]]:
        """Yields a formula of bands and ranges as disjoint boxes, each with its range of positions."""
        if formula == NEVER:
            return
        self._count_try()
        first = self._first_atom(formula)
        if not isinstance(first, Band):
            intervals = self._evaluate(formula)
            for positions in intervals.one_by_one() if bands else [intervals]:  # a box has a single interval
                yield bands, positions
            return
        if len(bands) == _MAX_DIMENSIONS:
            raise TooComplex
        cases = self._by_dimension(formula, first.dimension)
        common = reduce(self.diagram.both, cases)
        yield from self._boxes(common, bands)
        for rest, ranks in cases.items():
            for side in ranks.one_by_one() if rest != common else ():
                band = Band(first.dimension, side)
                yield from self._boxes(self.diagram.without(rest, common), (*bands, band))

    def _by_dimension(self, formula: int, dimension: Dimension) -> dict[int, Intervals]:
        """Returns what the formula may come to once the rank in its first dimension is known, and where."""
        if formula in self._cases:
            return self._cases[formula]
        zeros = np.zeros_like(self.index.whole.lo)
        whole = Intervals(zeros, zeros + len(dimension.distinct))
        cases = {formula: whole}
        while True:
            node = min(cases, key=lambda node: self.diagram[node].level)
            band = self._first_atom(node)
            if not isinstance(band, Band) or band.dimension is not dimension:
                return self._cases.setdefault(formula, cases)
            self._count_try()
            reached = cases.pop(node)
            _, low, high = self.diagram[node]
            for rest, ranks in (high, reached & band.ranks), (low, reached & band.ranks.complement(whole)):
                if ranks.occupied.any():
                    cases[rest] = cases[rest].union(ranks, whole) if rest in cases else ranks

    def _exclude(self, selection: Selection, unequal: list[ir.Condition]) -> Iterator[Selection]:
        """Yields disjoint selections that hold the pairs on which all those equalities are false."""
        self._count_try()
        if selection and not unequal:
            yield selection
        elif selection:
            atom = self.atoms[unequal[0]]
            assert isinstance(atom, SameClass)
            for case in selection.unequal(atom.query, atom.key, atom.count):
                yield from self._exclude(case, unequal[1:])

    def _evaluate(self, formula: int) -> Intervals:
        """Returns the intervals of a formula of ranges alone."""
        if formula not in self._intervals:
            level, low, high = self.diagram[formula]
            atom = self.atoms[self.order[level]]
            whole = self.index.whole
            assert isinstance(atom, Intervals)
            # It is `atom & high | ~atom & low`. Negating the atom puts the constants where they save work.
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
    """Returns the selection with only the tokens on which a filter has that value, or an equality holds.

    Any other atom, or an equality that fails, cannot be settled by picking tokens, and leaves it as it is.
    """
    match atom:
        case QueryFilter(passes):
            return selection.filter_queries(passes == value)
        case KeyFilter(passes):
            return selection.filter_keys(passes == value)
        case SameClass(query, key, count) if value:
            return selection.equal(query, key, count)
    return selection


def _constant_value(atom: Atom, selection: Selection) -> bool | None:
    """Returns the atom's value if it is the same on all the pairs of the selection, and else None."""
    if not any(_narrow(prefix, atom, True) for prefix in selection.prefixes()):
        return False
    if isinstance(atom, SameClass):
        may_fail = not all(prefix.all_equal(atom.query, atom.key) for prefix in selection.prefixes())
    else:
        may_fail = any(_narrow(prefix, atom, False) for prefix in selection.prefixes())
    return None if may_fail else True


def _precedence(atom: Atom) -> tuple[int, float | str]:
    """Returns an atom's sort key. A branch must exclude the later atoms, so costly or rare ones lead."""
    kind = [Opaque, LinkAtom, SameClass, KeyFilter, QueryFilter, Window, Band, Intervals].index(type(atom))
    if isinstance(atom, Band):
        return kind, atom.dimension.name
    if isinstance(atom, KeyFilter | QueryFilter):
        return kind, float(atom.passes.mean())
    return kind, -atom.count if isinstance(atom, SameClass) else 0


def _assume(node: ir.Condition, values: Assumptions, atoms: Container[ir.Condition]) -> ir.Condition:
    """Returns the condition with each atom that `values` has replaced by true or false.

    An atom is never looked into. A window is one atom, and may hold a comparison that is also an atom of its
    own, whose entry in `values` need not be true there.
    """
    if node in atoms:
        return ir.Truth(values[node]) if node in values else node
    match node:
        case ir.Not(term):
            return ir.negate(_assume(term, values, atoms))
        case ir.And(terms) | ir.Or(terms):
            join = ir.all_of if isinstance(node, ir.And) else ir.any_of
            return join(*(_assume(term, values, atoms) for term in terms))
    return node
