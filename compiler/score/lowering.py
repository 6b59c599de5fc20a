"""From a score's expression to instructions, with all that it can taken out of the work on each pair."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT
from attnspec.compiler.ir import CAP, FIRST_QUERY, has_reals
from attnspec.compiler.ir.rewriting import as_evaluated
from attnspec.compiler.score.program import Builder, Program, Varies
from attnspec.compiler.simplify.bounds import Ranges, bounds
from attnspec.compiler.simplify.normalize import Sum

SLOPES = "#slopes"  # ALiBi's table, under a name that no input can have


def compose(written: ir.Expr | None, softcap: bool, alibi: bool) -> ir.Expr:
    """With a softcap, `qk` stands for the product over the cap: kernels fold that into the scale."""
    score: ir.Expr = ir.Arith("*", ir.Function("tanh", ir.PRODUCT), CAP) if softcap else ir.PRODUCT
    if alibi:
        distance = ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))
        score = ir.Arith("-", score, ir.Arith("*", ir.Element(SLOPES, (ir.HEAD,)), distance))
    if written is not None:
        score = ir.substitute(as_evaluated(written), ir.PRODUCT, score)
    return score


_OPS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow"}
_OF_THE_CALL: Mapping[ir.Node, str] = {ir.ROW: "row", ir.HEAD: "head", FIRST_QUERY: "first"}
_DISTANCE = Sum({ir.QUERY: 1, ir.KEY: -1})
_LONGEST_PRODUCT = 64  # a power up to this is multiplied out

_same_program = lru_cache(maxsize=4096)(Program)  # backends keep what they make of a program by its identity


class Lowering:
    """For an expression in which each table is read at plain integers, and a `Lookup` reads the batch."""

    def __init__(self, floating: Container[str], known: Ranges, cached: Sequence[str] | None = None) -> None:
        """With `cached`, the inputs that a cache has for each token, the vectors are just its fields."""
        self.code = Builder()
        self.tables: list[str] = []
        self.vectors: dict[Varies, list[ir.Expr]] = {Varies.QUERY: [], Varies.KEY: []}
        self.wide = False
        self._floating, self._known, self._has_host = floating, known, cached is None
        if cached is not None:
            self.vectors[Varies.QUERY] = [*_fields("i", cached), ir.Lookup(OWN_SLOT, "i")]
            self.vectors[Varies.KEY] = _fields("j", cached)

    def program(self, score: int, grad_qk: int | None = None, hides: bool = False) -> Program:
        vectors = (tuple(self.vectors[side]) for side in (Varies.QUERY, Varies.KEY))
        code = tuple(self.code.instructions)
        return _same_program(code, score, grad_qk, tuple(self.tables), *vectors, self.wide, hides)

    def real(self, node: ir.Expr) -> int:
        emit = self.code.emit
        match node:
            case ir.Const(value) | ir.Decimal(value):
                return self.code.constant(value)
            case _ if not has_reals(node, self._floating):
                return emit("real", self._integer(node), kind="real")
            case ir.Product():
                return emit("qk", kind="real", varies=Varies.PAIR)
            case _ if node == CAP:
                return emit("cap", kind="real")
            case ir.Function(name, operand):
                return emit(name, self.real(operand))
            case ir.Arith("*", ir.Decimal(1.0), operand):
                return self.real(operand)
            # Only of what is rounded already: 41 * (1 / 41) is below 1, and a step after it would show that.
            case ir.Arith("/", left, ir.Const(value) | ir.Decimal(value)) if 1e-30 < abs(
                value
            ) < 1e30 and ir.PRODUCT in ir.walk(left):
                return emit("mul", self.real(left), self.code.constant(1 / value))
            case ir.Arith("//" | "%" as op, left, right):
                dividend, divisor = self.real(left), self.real(right)
                quotient = emit("floor", emit("div", dividend, divisor))
                return quotient if op == "//" else emit("sub", dividend, emit("mul", quotient, divisor))
            case ir.Arith("**", base, ir.Const(value) | ir.Decimal(value)) if 0 < abs(
                value
            ) <= _LONGEST_PRODUCT and value == int(value):
                power = self._power(self.real(base), abs(int(value)))
                return power if value > 0 else emit("div", self.code.constant(1), power)
        return self._as_written(node, self.real)

    def _power(self, base: int, exponent: int) -> int:
        if exponent == 1:
            return base
        root = self._power(base, exponent // 2)
        square = self.code.emit("mul", root, root)
        return self.code.emit("mul", square, base) if exponent % 2 else square

    def _integer(self, node: ir.Expr) -> int:
        # A sum may wrap on the way, as long as the whole fits.
        self.wide |= not all(abs(end) < 2**31 for end in bounds(node, self._known))
        if isinstance(node, ir.Checked):
            return self._integer(node.index)
        if node in _OF_THE_CALL:
            return self.code.emit(_OF_THE_CALL[node], kind="int")
        if isinstance(node, ir.Const) or (_side(node) and (self._has_host or not [*ir.children(node)])):
            return self._known_to_host(node)
        total = Sum.of(node)
        if node in total.terms or any(abs(each) >= 2**31 for each in (total.constant, *total.terms.values())):
            return self._as_written(node, self._integer)
        return self._sum(total)

    def _known_to_host(self, node: ir.Expr) -> int:
        if isinstance(node, ir.Const):
            return self.code.constant(node.value, "int")
        side = _side(node) or Varies.QUERY
        number = _place(self.vectors[side], node)
        return self.code.emit(side.name.lower(), kind="int", varies=side, number=number)

    def _sum(self, total: Sum) -> int:
        """(y[i] - y[j]) * 13 + x[i] - x[j] -> a vector of the queries plus a vector of the keys."""
        emit, scaled = self.code.emit, []
        if steps := _steps_of_distance(total):
            positions = map(self._known_to_host, (ir.QUERY, ir.KEY))
            scaled.append((emit("distance", *positions, varies=Varies.DISTANCE), steps))
            total -= _DISTANCE * steps
        for side in self.vectors if self._has_host else ():
            if (own := total.pick(partial(_is_of, side)) + total.constant).terms:
                scaled.append((self._known_to_host(own.expression()), 1))
                total -= own
        scaled += [(self._integer(term), factor) for term, factor in total.terms.items()]
        parts = [
            x if factor == 1 else emit("mul", x, self.code.constant(factor, "int")) for x, factor in scaled
        ]
        parts += [self.code.constant(total.constant, "int")] if total.constant or not parts else []
        return reduce(partial(emit, "add"), sorted(parts, key=lambda part: self.code[part].varies))

    def _as_written(self, node: ir.Expr, lower: Any) -> int:
        emit = self.code.emit
        match node:
            case ir.Element(name, indices):
                at = [self._integer(index) for index in indices]
                number = _place(self.tables, name)
                return emit("load", *at, kind="real" if name in self._floating else "int", number=number)
            case ir.Abs(operand):
                return emit("abs", lower(operand))
            case ir.Arith(op, left, right):
                return emit(_OPS.get(op, op), lower(left), lower(right))
            case ir.Select(test, then, otherwise):
                return emit("select", self._truth(test), lower(then), lower(otherwise))
        raise TypeError(f"cannot lower {node!r}")

    def _truth(self, node: ir.Condition) -> int:
        emit = self.code.emit
        match node:
            case ir.Truth(value):
                return self.code.constant(value, "bool")
            case ir.Not(term):
                return emit("not", self._truth(term))
            case ir.And(terms) | ir.Or(terms):
                return reduce(
                    partial(emit, "and" if isinstance(node, ir.And) else "or"), map(self._truth, terms)
                )
            case ir.Compare("!=", left, right):
                return emit("not", self._truth(ir.Compare("==", left, right)))
            case ir.Compare(">" | ">=" as op, left, right):
                return self._truth(ir.Compare("<" if op == ">" else "<=", right, left))
            case ir.Compare(op, left, right):
                lower, gap = (
                    self.real if has_reals(node, self._floating) else self._integer,
                    ir.Arith("-", left, right),
                )
                is_small = lower == self._integer and all(
                    abs(end) < 2**62 for end in bounds(gap, self._known)
                )
                if is_small and _steps_of_distance(Sum.of(gap)):  # j <= i -> j - i <= 0
                    left, right = gap, ir.Const(0)
                return emit({"<": "lt", "<=": "le", "==": "eq"}[op], lower(left), lower(right), kind="bool")
        raise TypeError(f"cannot lower {node!r}")


def _fields(axis: ir.Axis, inputs: Sequence[str]) -> list[ir.Expr]:
    return [ir.Var(axis), ir.Slot(axis), *(ir.Lookup(name, axis) for name in ("#ordinal", *inputs))]


def _side(node: ir.Expr) -> Varies | None:
    """The side whose tokens settle it, if it is the same on every head and in every call on a batch."""
    if len(axes := ir.axes(node)) == 2 or any(
        isinstance(part, ir.Element) or (not isinstance(part, ir.Arith) and part in _OF_THE_CALL)
        for part in ir.walk(node)
    ):
        return None
    return Varies.KEY if "j" in axes else Varies.QUERY


def _is_of(side: Varies, term: ir.Expr) -> bool:
    return _side(term) == side


def _steps_of_distance(total: Sum) -> int:
    steps = total.terms.get(ir.QUERY, 0)
    return steps if total.terms.get(ir.KEY) == -steps else 0


def _place(items: list[Any], item: Any) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
