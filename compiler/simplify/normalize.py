"""Rewrites a predicate so that its comparisons read `key side OP query side` wherever they can.

Different spellings of a pattern come out the same. The result may differ from the predicate only on pairs
where the predicate raises.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isqrt

from attnspec.compiler import ir
from attnspec.compiler.simplify.bounds import Ranges, bounds, verdict
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.faults import can_overflow


@dataclass(frozen=True)
class Sum:
    terms: Mapping[ir.Expr, int]  # no coefficient is 0
    constant: int = 0

    @staticmethod
    def of(node: ir.Expr) -> Sum:
        match node:
            case ir.Const(value):
                return Sum({}, value)
            case ir.Arith("+", left, right):
                return Sum.of(left) + Sum.of(right)
            case ir.Arith("-", left, right):
                return Sum.of(left) - Sum.of(right)
            case ir.Arith("*", ir.Const(factor), other) | ir.Arith("*", other, ir.Const(factor)):
                return Sum.of(other) * factor
        return Sum({node: 1})

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.terms, self.constant + other)
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        return Sum({term: each for term, each in terms.items() if each}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Sum:
        return Sum(
            {term: each * factor for term, each in self.terms.items() if factor}, self.constant * factor
        )

    def __neg__(self) -> Sum:
        return self * -1

    def __sub__(self, other: Sum | int) -> Sum:
        return self + -other

    def pick(self, wanted: Callable[[ir.Expr], bool]) -> Sum:
        """The wanted terms, without the constant."""
        return Sum({term: each for term, each in self.terms.items() if wanted(term)})

    @property
    def leads_negative(self) -> bool:
        return bool(self.terms) and self.terms[min(self.terms, key=repr)] < 0

    def expression(self) -> ir.Expr:
        """Equal sums give equal expressions."""
        parts = [
            (term if abs(each) == 1 else ir.Arith("*", ir.Const(abs(each)), term), each)
            for term, each in sorted(self.terms.items(), key=lambda item: (item[1] < 0, repr(item[0])))
        ]
        if not parts or parts[0][1] < 0:
            parts.insert(0, (ir.Const(self.constant), 1))
        elif self.constant:
            parts.append((ir.Const(abs(self.constant)), self.constant))
        total = parts[0][0]
        for part, sign in parts[1:]:
            total = ir.Arith("+" if sign > 0 else "-", total, part)
        return total


_MAX_CASES = 64  # that one comparison may be split into
_MAX_TERMS = 32  # of a sum, which is rebuilt as a chain this deep


def normalize(node: ir.Condition, known: Ranges) -> ir.Condition:
    """`known` must bound the variables: a comparison is rearranged only where that cannot overflow."""
    return _group(_simplify(node, known))


def _simplify(node: ir.Condition, known: Ranges) -> ir.Condition:
    match node:
        case ir.Named(_, body):
            return _simplify(body, known)
        case ir.Not(term):
            return ir.negate(_simplify(term, known))
        case ir.And(terms):
            return ir.all_of(*(_simplify(term, known) for term in terms))
        case ir.Or(terms):
            return ir.any_of(*(_simplify(term, known) for term in terms))
        case ir.Compare(op, left, right):
            return _comparison(op, _fold(left, known), _fold(right, known), known)
        case ir.Overflows(operation):
            return ir.Overflows(ir.map_children(operation, lambda child: _fold(child, known)))
    return ir.map_children(node, lambda child: _fold(child, known))


def _group(node: ir.Condition) -> ir.Condition:
    """Sort terms, and gather those on the query alone, and those on the key alone, into one each."""
    if isinstance(node, ir.Not):
        return ir.Not(_group(node.term))
    if not isinstance(node, ir.And | ir.Or):
        return node
    sides: dict[frozenset[str], list[ir.Condition]] = {}
    for term in sorted(map(_group, node.terms), key=repr):
        sides.setdefault(ir.axes(term) or frozenset("i"), []).append(term)
    terms = sides.pop(frozenset("ij"), [])
    terms += [side[0] if len(side) == 1 else type(node)(tuple(side)) for side in sides.values()]
    return terms[0] if len(terms) == 1 else type(node)(tuple(terms))


def _fold(node: ir.Expr, known: Ranges) -> ir.Expr:
    if isinstance(node, ir.Select):
        test = _simplify(node.test, known)
        if isinstance(test, ir.Truth):
            return _fold(node.then if test.value else node.otherwise, known)
        return ir.Select(test, _fold(node.then, known), _fold(node.otherwise, known), node.text)
    node = ir.map_children(node, lambda child: _fold(child, known))
    match node:
        case ir.Arith(_, ir.Const(), ir.Const()) | ir.Abs(ir.Const()):
            return ir.Const(constant(node))
        case ir.Checked(index):  # its fault has been noted
            return index
        case ir.Arith("%", _, ir.Const(1)):  # x % 1 -> 0
            return ir.Const(0)
        case ir.Arith("%", ir.Arith("//", a, ir.Const(d)), ir.Const(m)) if (
            _is_mixed(a) and d > 0 and 0 < d * m <= ir.INT64_MAX
        ):  # a // d % m -> a % (d * m) // d, so that a periodic band shows
            return ir.Arith("//", ir.Arith("%", a, ir.Const(d * m)), ir.Const(d))
        case ir.Arith("//" | "*" | "**", operand, ir.Const(1)):  # x // 1 -> x
            return operand
    return node


def _comparison(op: ir.CompareOp, left: ir.Expr, right: ir.Expr, known: Ranges) -> ir.Condition:
    if op == "!=":
        return ir.negate(_comparison("==", left, right, known))
    if op in (">", ">="):
        return _comparison("<" if op == ">" else "<=", right, left, known)
    if isinstance(left, ir.Const) and isinstance(right, ir.Const):
        return ir.Truth(bool(constant(ir.Compare(op, left, right))))
    difference = Sum.of(left) - Sum.of(right)
    if len(difference.terms) <= _MAX_TERMS:
        solver = _Solver(known)
        solved = solver.zero(difference) if op == "==" else solver.at_most_zero(difference + (op == "<"))
        if not any(_unsafe(part, known) for part in ir.walk(solved)):
            return solved
    if "j" in ir.axes(right) and "j" not in ir.axes(left):  # a < b -> not b <= a
        flipped = ir.Compare("==" if op == "==" else "<=" if op == "<" else "<", right, left)
        return flipped if op == "==" else ir.Not(flipped)
    return ir.Compare(op, left, right)


def _unsafe(node: ir.Node, known: Ranges) -> bool:
    if isinstance(node, ir.Const):
        return not ir.INT64_MIN <= node.value <= ir.INT64_MAX
    return can_overflow(node, known)


def _is_mixed(node: ir.Node) -> bool:
    return len(ir.axes(node)) == 2


def _subject(total: Sum) -> Sum:
    """The terms that go on the left: the key's, or if there are none the query's."""
    key = total.pick(lambda term: "j" in ir.axes(term))
    return key if key.terms else total.pick(lambda term: "i" in ir.axes(term))


def _key_on_the_left(total: Sum) -> ir.Condition:
    """total <= 0."""
    key = _subject(total)
    if key.leads_negative:
        return ir.negate(ir.Compare("<=", (-key).expression(), (total - key - 1).expression()))
    return ir.Compare("<=", key.expression(), (key - total).expression())


def _square_root(term: ir.Expr) -> ir.Expr | None:
    match term:
        case ir.Arith("**", a, ir.Const(2)):
            return a
        case ir.Arith("*", a, b) if a == b:
            return a
    return None


class _Solver:
    """Solves one comparison of a sum with zero for its key terms."""

    def __init__(self, known: Ranges) -> None:
        self.known = known
        self.cases = 0

    def at_most_zero(self, total: Sum) -> ir.Condition:
        if not total.terms:
            return ir.Truth(total.constant <= 0)
        mixed = total.pick(_is_mixed).terms
        self.cases += 1
        for term, coefficient in mixed.items() if self.cases < _MAX_CASES else ():
            rest = total - Sum({term: coefficient})
            match term:
                case ir.Abs(a):  # abs(a) -> max(a, -a)
                    return self._extreme(rest, coefficient, [Sum.of(a), -Sum.of(a)], largest=True)
                case ir.Arith("min" | "max" as op, a, b):
                    return self._extreme(rest, coefficient, [Sum.of(a), Sum.of(b)], largest=op == "max")
                case ir.Arith("//", a, ir.Const(d)) if d > 0 and coefficient == 1:
                    return self.at_most_zero(Sum.of(a) + rest * d - (d - 1))  # a // d <= r -> a < (r + 1) * d
                case ir.Arith("//", a, ir.Const(d)) if d > 0 and coefficient == -1:
                    return self.at_most_zero(rest * d - Sum.of(a))  # r <= a // d -> r * d <= a
                case ir.Arith("%", _, ir.Const(d)) if d > 0 and not rest.terms:
                    if coefficient < 0:
                        return ir.negate(self.at_most_zero(-total + 1))
                    most = -rest.constant // coefficient
                    if not 0 <= most < d - 1:
                        return ir.Truth(most >= 0)
                    if most == 0:  # a % m <= 0 -> a % m == 0
                        return self.zero(Sum({term: 1}))
                    if most == d - 2:
                        return ir.negate(self.zero(Sum({term: 1}, 1 - d)))
        if mixed and (squares := self._squares(total)) is not None:
            return squares
        if (by_cases := self._by_cases(total, self.at_most_zero)) is not None:
            return by_cases
        return _key_on_the_left(total)

    def zero(self, total: Sum) -> ir.Condition:
        if not total.terms:
            return ir.Truth(total.constant == 0)
        match [*total.terms.items()]:
            case [(ir.Arith("%", a, modulus) as term, 1 | -1 as sign)] if (
                _is_mixed(term) and not ir.axes(modulus) and not Sum.of(a).pick(_is_mixed).terms
            ):
                return self._congruence(Sum.of(a), modulus, -total.constant * sign)
        mixed = total.pick(_is_mixed).terms
        if mixed and not any(isinstance(term, ir.Arith) and term.op in ("%", "*", "**") for term in mixed):
            return ir.all_of(self.at_most_zero(total), self.at_most_zero(-total))
        if (by_cases := self._by_cases(total, self.zero)) is not None:
            return by_cases
        if _subject(total).leads_negative:
            total = -total
        key = _subject(total)
        return ir.Compare("==", key.expression(), (key - total).expression())

    def _by_cases(self, total: Sum, solve: Callable[[Sum], ir.Condition]) -> ir.Condition | None:
        """abs(a) % m == 0 -> a % m == 0 if a >= 0, else -a % m == 0: a choice inside a term is lifted out."""
        self.cases += 1
        inside = (node for term in total.terms for node in ir.walk(term))
        for node in filter(_is_mixed, inside) if self.cases < _MAX_CASES else ():
            match node:
                case ir.Abs(a):
                    test, options = self.at_most_zero(-Sum.of(a)), (a, (-Sum.of(a)).expression())
                case ir.Arith("min" | "max" as op, a, b):
                    test, options = (
                        self.at_most_zero(Sum.of(a) - Sum.of(b)),
                        (a, b) if op == "min" else (b, a),
                    )
                case ir.Select(test, a, b):
                    options = (a, b)
                case ir.Arith("%", a, modulus) if node in total.terms and self._wraps_once(
                    Sum.of(a), modulus
                ):
                    # (x - y) % m -> x % m - y % m, plus m where that is negative
                    key = _subject(Sum.of(a))
                    x, y = (Sum.of(a) - key, -key) if key.leads_negative else (key, key - Sum.of(a))
                    gap = Sum.of(ir.Arith("%", x.expression(), modulus)) - Sum.of(
                        ir.Arith("%", y.expression(), modulus)
                    )
                    test, options = (
                        self.at_most_zero(-gap),
                        (gap.expression(), (gap + Sum.of(modulus)).expression()),
                    )
                case _:
                    continue
            yes, no = (solve(Sum.of(ir.substitute(total.expression(), node, each))) for each in options)
            return yes if yes == no else ir.any_of(ir.all_of(test, yes), ir.all_of(ir.negate(test), no))
        return None

    def _extreme(self, rest: Sum, coefficient: int, options: list[Sum], largest: bool) -> ir.Condition:
        """max(a, b) <= r -> a <= r and b <= r, and its three mirror images."""
        connect = ir.all_of if largest == (coefficient > 0) else ir.any_of
        return connect(*(self.at_most_zero(rest + option * coefficient) for option in options))

    def _wraps_once(self, dividend: Sum, modulus: ir.Expr) -> bool:
        return (
            not dividend.pick(_is_mixed).terms and not ir.axes(modulus) and bounds(modulus, self.known)[0] > 0
        )

    def _squares(self, total: Sum) -> ir.Condition | None:
        """a**2 + b**2 <= r implies abs(a) <= isqrt(r), and the like: a box around a disc."""
        if any(_square_root(term) is None for term in total.terms):
            return None
        if max(total.terms.values()) < 0:
            return None if (opposite := self._squares(-total + 1)) is None else ir.negate(opposite)
        roots = [(ir.Abs(root), each) for term, each in total.terms.items() if (root := _square_root(term))]
        radius = Sum({root: isqrt(-each - 1) + 1 for root, each in roots if each < 0})  # as in `<= r[i] ** 2`
        if radius.pick(_is_mixed).terms:
            return None
        if total.constant > 0 and not radius.terms:
            return ir.FALSE
        sides = (
            self.at_most_zero(Sum({root: 1}, -isqrt(max(-total.constant, 0) // each)) - radius)
            for root, each in roots
            if each > 0
        )
        return ir.all_of(*sides, ir.TRUE if len(total.terms) == 1 else _key_on_the_left(total))

    def _congruence(self, dividend: Sum, modulus: ir.Expr, residue: int) -> ir.Condition:
        """(i - j) % m == c -> j % m == (i - c) % m, for a c that a remainder can be."""
        total = dividend - residue
        if _subject(total).leads_negative:
            total = -total
        key = _subject(total)
        sides = (ir.Arith("%", side.expression(), modulus) for side in (key, key - total))
        possible = ir.Compare("==", ir.Arith("%", ir.Const(residue), modulus), ir.Const(residue))
        surely, maybe = verdict(possible, self.known)
        in_range = ir.Truth(bool(maybe)) if surely == maybe else possible
        return ir.all_of(in_range if residue else ir.TRUE, ir.Compare("==", *sides))
