"""Sums of terms with integer coefficients: the form in which comparisons are rearranged."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from attnspec.compiler import ir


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
