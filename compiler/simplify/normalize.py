"""Rewrites a predicate so that its comparisons read `key side OP query side` wherever they can.

In that form the planner can sort the keys by their side and search for each query's. A term that reads both
the query and the key, such as `abs(i - j)`, is **mixed**, and the rules below take such terms apart.
Different spellings of a pattern come out the same. The result may differ from the predicate only on pairs
where the predicate raises.

>>> from attnspec import parse
>>> from attnspec.compiler.printer import expression_text
>>> known = dict.fromkeys([ir.QUERY, ir.KEY], (0.0, 1e6))
>>> for text in "abs(i - j) <= 3", "(i - j) % 8 == 0":
...     print(expression_text(normalize(parse(f"where({text})")[0].pattern, known)))
j <= i + 3 and not j <= i - 4
j % 8 == i % 8
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isqrt

from attnspec.compiler import ir
from attnspec.compiler.simplify.bounds import Ranges, bounds, verdict
from attnspec.compiler.simplify.evaluate import constant
from attnspec.compiler.simplify.faults import can_overflow

_MAX_CASES = 64  # that one comparison may be split into
_MAX_TERMS = 32  # of a sum, which is rebuilt as a chain this deep


@dataclass(frozen=True)
class Sum:
    """Terms with integer coefficients, plus a constant: the form in which comparisons are rearranged."""

    terms: Mapping[ir.Expr, int]  # no coefficient is 0
    constant: int = 0

    @staticmethod
    def of(node: ir.Expr) -> Sum:
        """Returns an expression as a sum. Whatever is not linear, such as `j // 4`, is one term."""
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
        nonzero = {term: coefficient for term, coefficient in terms.items() if coefficient}
        return Sum(nonzero, self.constant + other.constant)

    def __mul__(self, factor: int) -> Sum:
        terms = {term: coefficient * factor for term, coefficient in self.terms.items() if factor}
        return Sum(terms, self.constant * factor)

    def __neg__(self) -> Sum:
        return self * -1

    def __sub__(self, other: Sum | int) -> Sum:
        return self + -other

    def pick(self, wanted: Callable[[ir.Expr], bool]) -> Sum:
        """Returns the wanted terms, without the constant."""
        return Sum({term: coefficient for term, coefficient in self.terms.items() if wanted(term)})

    @property
    def leads_negative(self) -> bool:
        """Whether its first term, in a fixed order, is negative. Of a sum and its negation, just one is."""
        return bool(self.terms) and self.terms[min(self.terms, key=repr)] < 0

    def expression(self) -> ir.Expr:
        """Returns the sum as a tree, with the added terms first. Equal sums give equal trees."""
        parts = []  # each with its sign
        for term, coefficient in sorted(self.terms.items(), key=lambda item: (item[1] < 0, repr(item[0]))):
            size = abs(coefficient)
            parts.append((term if size == 1 else ir.Arith("*", ir.Const(size), term), coefficient))
        if not parts or parts[0][1] < 0:  # `3 - j`
            parts.insert(0, (ir.Const(self.constant), 1))
        elif self.constant:
            parts.append((ir.Const(abs(self.constant)), self.constant))
        total = parts[0][0]
        for part, sign in parts[1:]:
            total = ir.Arith("+" if sign > 0 else "-", total, part)
        return total


def normalize(node: ir.Condition, known: Ranges) -> ir.Condition:
    """Returns the normal form. A comparison is rearranged only if the ranges `known` rule out an overflow."""
    return _group(_simplify(node, known))


def _simplify(node: ir.Condition, known: Ranges) -> ir.Condition:
    """Returns the condition with built-ins expanded, constants folded and each comparison solved."""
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
    """Sorts terms, and gathers those on the query alone, and those on the key alone, into one each."""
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
    """Returns the expression with its constant parts computed."""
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
            ir.is_mixed(a) and d > 0 and 0 < d * m <= ir.INT64_MAX
        ):  # a // d % m -> a % (d * m) // d, so that a periodic band shows
            return ir.Arith("//", ir.Arith("%", a, ir.Const(d * m)), ir.Const(d))
        case ir.Arith("//" | "*" | "**", operand, ir.Const(1)):  # x // 1 -> x
            return operand
    return node


def _comparison(op: ir.CompareOp, left: ir.Expr, right: ir.Expr, known: Ranges) -> ir.Condition:
    """Returns `left op right` solved for the key, or just turned round where solving could overflow."""
    if op == "!=":
        return ir.negate(_comparison("==", left, right, known))
    if op in (">", ">="):
        return _comparison("<" if op == ">" else "<=", right, left, known)
    if isinstance(left, ir.Const) and isinstance(right, ir.Const):
        return ir.Truth(bool(constant(ir.Compare(op, left, right))))
    difference = Sum.of(left) - Sum.of(right)
    if len(difference.terms) <= _MAX_TERMS:
        solver = _Solver(known)
        if op == "==":
            solved = solver.zero(difference)
        else:
            solved = solver.at_most_zero(difference + 1 if op == "<" else difference)  # a < 0 -> a + 1 <= 0
        if not any(_unsafe(part, known) for part in ir.walk(solved)):
            return solved
    if "j" in ir.axes(right) and "j" not in ir.axes(left):
        if op == "==":
            return ir.Compare("==", right, left)
        return ir.Not(ir.Compare("<=" if op == "<" else "<", right, left))  # a < b -> not b <= a
    return ir.Compare(op, left, right)


def _unsafe(node: ir.Node, known: Ranges) -> bool:
    """Returns whether a node that the solver made may leave 64 bits."""
    if isinstance(node, ir.Const):
        return not ir.INT64_MIN <= node.value <= ir.INT64_MAX
    return can_overflow(node, known)


def _subject(total: Sum) -> Sum:
    """Returns the terms that go on the left: the key's, or if there are none the query's."""
    key = total.pick(lambda term: "j" in ir.axes(term))
    return key if key.terms else total.pick(lambda term: "i" in ir.axes(term))


def _key_on_the_left(total: Sum) -> ir.Condition:
    """Returns `total <= 0` as `key side <= query side`, or as the negation of one."""
    key = _subject(total)
    if key.leads_negative:
        return ir.negate(ir.Compare("<=", (-key).expression(), (total - key - 1).expression()))
    return ir.Compare("<=", key.expression(), (key - total).expression())


def _equal_sides(total: Sum) -> tuple[Sum, Sum]:
    """Returns the two sides of `total == 0`, written as `key side == query side`."""
    if _subject(total).leads_negative:
        total = -total
    key = _subject(total)
    return key, key - total


def _modulo(dividend: Sum, modulus: ir.Expr) -> ir.Expr:
    return ir.Arith("%", dividend.expression(), modulus)


def _square_root(term: ir.Expr) -> ir.Expr | None:
    """Returns `a` for a term `a ** 2` or `a * a`, and else None."""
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
        self.cases = 0  # tried so far; past `_MAX_CASES`, mixed terms are left whole

    def at_most_zero(self, total: Sum) -> ir.Condition:
        """Returns `total <= 0` in normal form."""
        if not total.terms:
            return ir.Truth(total.constant <= 0)
        mixed = total.pick(ir.is_mixed).terms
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
                    most = -rest.constant // coefficient  # it now reads `a % d <= most`
                    if not 0 <= most < d - 1:
                        return ir.Truth(most >= 0)
                    if most == 0:  # a % m <= 0 -> a % m == 0
                        return self.zero(Sum({term: 1}))
                    if most == d - 2:  # a % m <= m - 2 -> a % m != m - 1
                        return ir.negate(self.zero(Sum({term: 1}, 1 - d)))
        if mixed and (squares := self._squares(total)) is not None:
            return squares
        if (by_cases := self._by_cases(total, self.at_most_zero)) is not None:
            return by_cases
        return _key_on_the_left(total)

    def zero(self, total: Sum) -> ir.Condition:
        """Returns `total == 0` in normal form."""
        if not total.terms:
            return ir.Truth(total.constant == 0)
        match [*total.terms.items()]:
            case [(ir.Arith("%", a, modulus) as term, 1 | -1 as sign)] if (
                ir.is_mixed(term) and not ir.axes(modulus) and not Sum.of(a).pick(ir.is_mixed).terms
            ):
                return self._congruence(Sum.of(a), modulus, -total.constant * sign)
        mixed = total.pick(ir.is_mixed).terms
        if mixed and not any(isinstance(term, ir.Arith) and term.op in ("%", "*", "**") for term in mixed):
            return ir.all_of(self.at_most_zero(total), self.at_most_zero(-total))
        if (by_cases := self._by_cases(total, self.zero)) is not None:
            return by_cases
        key, query = _equal_sides(total)
        return ir.Compare("==", key.expression(), query.expression())

    def _by_cases(self, total: Sum, solve: Callable[[Sum], ir.Condition]) -> ir.Condition | None:
        """Lifts a choice out of a mixed term, and solves both cases. Returns None if there is no choice.

        abs(a) % m == 0 -> a % m == 0 if a >= 0, else -a % m == 0.
        """
        self.cases += 1
        if self.cases >= _MAX_CASES:
            return None
        inside = (node for term in total.terms for node in ir.walk(term))
        for node in filter(ir.is_mixed, inside):
            match node:
                case ir.Abs(a):
                    test = self.at_most_zero(-Sum.of(a))
                    options = a, (-Sum.of(a)).expression()
                case ir.Arith("min" | "max" as op, a, b):
                    test = self.at_most_zero(Sum.of(a) - Sum.of(b))
                    options = (a, b) if op == "min" else (b, a)
                case ir.Select(test, a, b):
                    options = a, b
                case ir.Arith("%", a, modulus) if node in total.terms and self._wraps_once(a, modulus):
                    # (x - y) % m -> x % m - y % m, plus m where that is negative
                    key = _subject(Sum.of(a))
                    rest = Sum.of(a) - key
                    x, y = (rest, -key) if key.leads_negative else (key, -rest)
                    gap = Sum.of(_modulo(x, modulus)) - Sum.of(_modulo(y, modulus))
                    test = self.at_most_zero(-gap)
                    options = gap.expression(), (gap + Sum.of(modulus)).expression()
                case ir.Arith("ilog", a) if not ir.is_mixed(
                    ir.substitute(total.expression(), node, ir.Const(0))
                ):
                    return self._by_powers(total, node, a, solve)
                case _:
                    continue
            yes, no = (solve(Sum.of(ir.substitute(total.expression(), node, option))) for option in options)
            return yes if yes == no else ir.any_of(ir.all_of(test, yes), ir.all_of(ir.negate(test), no))
        return None

    def _by_powers(
        self, total: Sum, logarithm: ir.Expr, operand: ir.Expr, solve: Callable[[Sum], ir.Condition]
    ) -> ir.Condition:
        """Solves for each value of `ilog2(operand)`, if nothing else in the sum reads both sides."""
        most = int(bounds(logarithm, self.known)[1])
        cases = []
        earlier: ir.Condition = ir.FALSE  # the operand is below this case's power
        for value in range(min(most, 62) + 1):
            so_far: ir.Condition = ir.TRUE
            if value < min(most, 62):
                so_far = _Solver(self.known).at_most_zero(Sum.of(operand) - (2 ** (value + 1) - 1))
            with_value = _fold(ir.substitute(total.expression(), logarithm, ir.Const(value)), self.known)
            cases.append(ir.all_of(so_far, ir.negate(earlier), solve(Sum.of(with_value))))
            earlier = so_far
        return ir.any_of(*cases)

    def _extreme(self, rest: Sum, coefficient: int, options: list[Sum], largest: bool) -> ir.Condition:
        """Solves for a `min` or a `max`: max(a, b) <= r -> a <= r and b <= r, and its three mirror images."""
        connect = ir.all_of if largest == (coefficient > 0) else ir.any_of
        return connect(*(self.at_most_zero(rest + option * coefficient) for option in options))

    def _wraps_once(self, dividend: ir.Expr, modulus: ir.Expr) -> bool:
        """Returns whether the dividend is a query side plus a key side, over a fixed, positive modulus."""
        if Sum.of(dividend).pick(ir.is_mixed).terms or ir.axes(modulus):
            return False
        return bounds(modulus, self.known)[0] > 0

    def _squares(self, total: Sum) -> ir.Condition | None:
        """Adds the box around a disc: a**2 + b**2 <= r implies abs(a) <= isqrt(r). None for any other sum."""
        if any(_square_root(term) is None for term in total.terms):
            return None
        if max(total.terms.values()) < 0:  # the outside of a disc
            inside = self._squares(-total + 1)
            return None if inside is None else ir.negate(inside)
        roots = [(ir.Abs(root), scale) for term, scale in total.terms.items() if (root := _square_root(term))]
        # Squares on the other side, as in `<= r[i] ** 2`.
        radius = Sum({root: isqrt(-scale - 1) + 1 for root, scale in roots if scale < 0})
        if radius.pick(ir.is_mixed).terms:
            return None
        if total.constant > 0 and not radius.terms:
            return ir.FALSE
        sides = (
            self.at_most_zero(Sum({root: 1}, -isqrt(max(-total.constant, 0) // scale)) - radius)
            for root, scale in roots
            if scale > 0
        )
        return ir.all_of(*sides, ir.TRUE if len(total.terms) == 1 else _key_on_the_left(total))

    def _congruence(self, dividend: Sum, modulus: ir.Expr, residue: int) -> ir.Condition:
        """Solves (i - j) % m == c -> j % m == (i - c) % m, for a c that a remainder can be."""
        key, query = _equal_sides(dividend - residue)
        same_class = ir.Compare("==", _modulo(key, modulus), _modulo(query, modulus))
        possible = ir.Compare("==", ir.Arith("%", ir.Const(residue), modulus), ir.Const(residue))
        surely, maybe = verdict(possible, self.known)
        in_range = ir.Truth(bool(maybe)) if surely == maybe else possible
        return ir.all_of(in_range if residue else ir.TRUE, same_class)
