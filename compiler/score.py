"""Compiles a layer's score, softcap and ALiBi into a `Program` (`program.py`). No plan depends on a score.

A **table** here is an input that the score reads straight from the caller's tensor, such as a learned bias.
Integers for each token are not tables: they come with the batch. A program depends on the tables' shapes and
on ranges of values (`Extents`), never on the values, so similar calls share one.

A program does as little work on each pair as it can. An integer that one token settles, such as `y[i] * 13`,
becomes a **vector**: the host computes it once for a batch, and the kernel only loads it. `i - j` becomes a
`distance`, so that a kernel may compute a function of it once for each diagonal.

Kernels clamp indices and never raise. So the score's **faults**, such as an index out of range, are ruled out
beforehand, by the planner, on the pairs that the layer sees.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT, Batch, Ints
from attnspec.compiler.inputs import InputAxes, Use
from attnspec.compiler.ir import CAP, FIRST_QUERY, has_reals
from attnspec.compiler.layout import Layer
from attnspec.compiler.planner import forms_by_heads, rule_out
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.printer import expression_text
from attnspec.compiler.program import Builder, Program, Varies, differentiate
from attnspec.compiler.rewriting import as_evaluated
from attnspec.compiler.simplify.bounds import Ranges, any_element, bounds, widen
from attnspec.compiler.simplify.faults import Fault, possible_faults
from attnspec.compiler.simplify.forms import Extents, on_batch, ranges_of, slot_in_call, with_shapes
from attnspec.compiler.simplify.normalize import Sum

# In a table's shape, this replaces the length of an axis that only a bare `i` or `j` reads, so that calls of
# all lengths share a program. An axis with entries for the queries alone gets `forms.QUERIES_ONLY` instead.
ALL_TOKENS = -2
SLOPES = "#slopes"  # ALiBi's table, under a name that no input can have

_OPS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow"}
_OF_THE_CALL: Mapping[ir.Node, str] = {ir.ROW: "row", ir.HEAD: "head", FIRST_QUERY: "first"}
_DISTANCE = Sum({ir.QUERY: 1, ir.KEY: -1})
_LONGEST_PRODUCT = 64  # a power up to this is multiplied out
_same_program = lru_cache(maxsize=4096)(Program)  # backends keep what they make of a program by its identity


class Score:
    """A layer's `with score`. It hashes by identity, since a tree would be hashed anew in every call."""

    def __init__(self, layer: Layer) -> None:
        assert layer.options.score is not None
        self.expression = layer.options.score
        self.layer_number = layer.number
        axes = layer.input_axes
        self.axes: Mapping[str, InputAxes] = {name: axes[name] for name in layer.inputs_for(Use.SCORE)}


class TableSpec(NamedTuple):
    """All that a program and its faults depend on, of an input that the batch does not hold."""

    name: str
    shape: tuple[int, ...]
    extent: tuple[int, int] | None  # its least and its greatest integer; None if it is floating point


@dataclass(frozen=True, eq=False)
class Compiled:
    """A score's program, with what is left to check on a batch."""

    program: Program
    faults: tuple[Fault, ...]  # still to be ruled out on the pairs that are seen
    fault_tables: frozenset[str]  # whose values those depend on
    batch_size: int


@lru_cache(maxsize=4096)
def compile_score(
    score: Score | None,
    softcap: bool,
    alibi: bool,
    batch_size: int,
    heads: int,
    tables: tuple[TableSpec, ...],
    extents: Extents,
    learned: tuple[str, ...] | None,
    cached: tuple[str, ...] | None = None,
) -> Compiled:
    """Returns the program of the whole score. `score` is None for a layer without `with score`.

    `learned` is None for the forward pass, and else names the tables whose gradients are wanted.
    `cached` is None outside a decoding step, and else names the inputs that the cache has for each token.
    """
    if alibi:
        tables += (TableSpec(SLOPES, (heads,), None),)
    shapes = {table.name: table.shape for table in tables}
    floating = {table.name for table in tables if table.extent is None}
    known = ranges_with_tables(extents, tables, batch_size, heads)

    def from_tables(node: Any) -> Any:
        """Makes `x[i]` read the table `x`, if it is one, and not the batch."""
        is_table = isinstance(node, ir.Lookup) and node.name in shapes
        return ir.as_element(node) if is_table else ir.map_children(node, from_tables)

    expression = _compose(score.expression if score else None, softcap, alibi)
    _refuse_floating_indices(expression, floating)
    slot = slot_in_call([name for name, *_ in extents], FIRST_QUERY)
    expression = with_shapes(from_tables(expression), shapes, heads, slot)
    faults = tuple(dict.fromkeys(possible_faults(expression, known, floating)))
    read = {node.name for fault in faults for node in ir.find(fault.where, ir.Element)}

    lowering = Lowering(floating, known, cached)
    value = lowering.real(expression)
    grad_qk = None
    if learned is not None:
        numbers = {number for number, name in enumerate(lowering.tables) if name in learned}
        grad_qk = differentiate(lowering.code, value, numbers)
    program = lowering.program(value, grad_qk, hides=score is not None)
    return Compiled(program, faults, frozenset(read), batch_size)


def ranges_with_tables(extents: Extents, tables: Iterable[TableSpec], batch_size: int, heads: int) -> Ranges:
    """Returns the range of every integer that a program may read."""
    known = ranges_of(extents)
    for table in tables:
        if table.extent:
            known[any_element(table.name)] = widen(*map(float, table.extent))
    known[ir.ROW] = (0.0, batch_size - 1.0)
    known[ir.HEAD] = (0.0, heads - 1.0)
    known[FIRST_QUERY] = known[ir.QUERY]
    return known


def rule_out_faults(
    compiled: Compiled, work: Workload, tables: Mapping[str, Ints], first_query: int, layer_number: int
) -> None:
    """Raises PatternError if a pair that is seen meets one of the score's faults."""
    if not (len(work.batch.queries) and len(work.batch.keys)):
        return
    layer = replace(work.layer, number=layer_number)  # the workload may be shared with another layer
    seen = on_batch(work.layer.predicate, work.layer, work.batch)
    batch = replace(work.batch, tables={**work.batch.tables, **tables})
    for fault in compiled.faults:
        where = ir.substitute(fault.where, FIRST_QUERY, ir.Const(first_query))
        operation = ir.substitute(fault.operation, FIRST_QUERY, ir.Const(first_query))
        parts: Iterable[Batch] = [batch]
        if batch.rows == 1 and ir.ROW in ir.walk(where):  # rows that share a plan still differ in `b`
            parts = (_as_row(batch, row) for row in range(compiled.batch_size))
        for part in parts:
            for form, heads in forms_by_heads(ir.And((seen, where)), part, range(batch.heads)).items():
                rule_out(Fault(fault.cause, operation, form.predicate), layer, KeyIndex(part), heads)


def _as_row(batch: Batch, row: int) -> Batch:
    """Returns a batch of one row with that row's number changed."""
    queries, keys = (replace(side, row=side.row + row) for side in (batch.queries, batch.keys))
    return replace(batch, queries=queries, keys=keys, rows=row + 1)


def _refuse_floating_indices(score: ir.Expr, floating: Container[str]) -> None:
    """Raises ValueError if an index reads one of the `floating` inputs."""
    for node in ir.find(score, ir.Element):
        for index in node.indices:
            reads = (part.name for part in ir.walk(index) if isinstance(part, ir.Lookup | ir.Element))
            if name := next((name for name in reads if name in floating), None):
                raise ValueError(
                    f"input '{name}' is floating point; expected integers, since index "
                    f"`{expression_text(index)}` of `{expression_text(node)}` reads it"
                )


def _compose(written: ir.Expr | None, softcap: bool, alibi: bool) -> ir.Expr:
    """Returns the whole score as one expression: the softcap, then ALiBi, then what the file says.

    With a softcap, `qk` stands for the product over the cap: kernels fold that into the scale.
    """
    score: ir.Expr = ir.Arith("*", ir.Function("tanh", ir.PRODUCT), CAP) if softcap else ir.PRODUCT
    if alibi:
        distance = ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))
        score = ir.Arith("-", score, ir.Arith("*", ir.Element(SLOPES, (ir.HEAD,)), distance))
    if written is not None:
        score = ir.substitute(as_evaluated(written), ir.PRODUCT, score)
    return score


class Lowering:
    """Lowers one expression, in which `with_shapes` has made each table's indices plain integers.

    Each method returns the place of the instruction that holds its node's value.
    """

    def __init__(self, floating: Container[str], known: Ranges, cached: Sequence[str] | None = None) -> None:
        """`floating` names the real tables. `cached` names a cache's inputs, for a decoding step.

        Such a step has no host to compute vectors, so they are just the fields that the cache stores.
        """
        self.code = Builder()
        self.tables: list[str] = []
        self.vectors: dict[Varies, list[ir.Expr]] = {Varies.QUERY: [], Varies.KEY: []}
        self.wide = False  # whether some integer needs 64 bits
        self._floating = floating
        self._known = known
        self._has_host = cached is None
        if cached is not None:
            self.vectors[Varies.QUERY] = [*_fields("i", cached), ir.Lookup(OWN_SLOT, "i")]
            self.vectors[Varies.KEY] = _fields("j", cached)

    def program(self, score: int, grad_qk: int | None = None, hides: bool = False) -> Program:
        """Returns the instructions so far as a program. Equal programs are the same object.

        With `hides`, a pair whose score is -inf counts as not seen.
        """
        vectors = (tuple(self.vectors[side]) for side in (Varies.QUERY, Varies.KEY))
        code = tuple(self.code.instructions)
        return _same_program(code, score, grad_qk, tuple(self.tables), *vectors, self.wide, hides)

    def real(self, node: ir.Expr) -> int:
        """Lowers a node to a real number."""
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
            case ir.Arith("/", left, ir.Const(value) | ir.Decimal(value)) if _may_invert(left, value):
                return emit("mul", self.real(left), self.code.constant(1 / value))
            case ir.Arith("//" | "%" as op, left, right):
                dividend, divisor = self.real(left), self.real(right)
                quotient = emit("floor", emit("div", dividend, divisor))
                return quotient if op == "//" else emit("sub", dividend, emit("mul", quotient, divisor))
            case ir.Arith("**", base, ir.Const(value) | ir.Decimal(value)) if _is_short_power(value):
                power = self._power(self.real(base), abs(int(value)))
                return power if value > 0 else emit("div", self.code.constant(1), power)
        return self._as_written(node, self.real)

    def _power(self, base: int, exponent: int) -> int:
        """Multiplies out a positive power, by squaring."""
        if exponent == 1:
            return base
        root = self._power(base, exponent // 2)
        square = self.code.emit("mul", root, root)
        return self.code.emit("mul", square, base) if exponent % 2 else square

    def _integer(self, node: ir.Expr) -> int:
        """Lowers a node that holds no real number."""
        # A sum may wrap on the way, as long as the whole fits.
        self.wide |= not all(abs(end) < 2**31 for end in bounds(node, self._known))
        if isinstance(node, ir.Checked):
            return self._integer(node.index)
        if node in _OF_THE_CALL:
            return self.code.emit(_OF_THE_CALL[node], kind="int")
        is_field = not ir.children(node)
        if isinstance(node, ir.Const) or (_side(node) and (self._has_host or is_field)):
            return self._known_to_host(node)
        total = Sum.of(node)
        is_large = any(abs(number) >= 2**31 for number in (total.constant, *total.terms.values()))
        if node in total.terms or is_large:  # it is no sum, or rearranging it could overflow
            return self._as_written(node, self._integer)
        return self._sum(total)

    def _known_to_host(self, node: ir.Expr) -> int:
        """Lowers a constant, or a node that one token settles, which becomes a vector."""
        if isinstance(node, ir.Const):
            return self.code.constant(node.value, "int")
        side = _side(node) or Varies.QUERY
        number = _place(self.vectors[side], node)
        return self.code.emit(side.name.lower(), kind="int", varies=side, number=number)

    def _sum(self, total: Sum) -> int:
        """Lowers a sum by sides: `(y[i] - y[j]) * 13 + x[i] - x[j]` is one vector plus another."""
        emit = self.code.emit
        scaled = []  # (value, factor)
        if steps := _steps_of_distance(total):
            positions = map(self._known_to_host, (ir.QUERY, ir.KEY))
            scaled.append((emit("distance", *positions, varies=Varies.DISTANCE), steps))
            total -= _DISTANCE * steps
        for side in self.vectors if self._has_host else ():
            of_side = total.pick(partial(_is_of, side)) + total.constant
            if of_side.terms:
                scaled.append((self._known_to_host(of_side.expression()), 1))
                total -= of_side
        scaled += [(self._integer(term), factor) for term, factor in total.terms.items()]
        parts = [
            value if factor == 1 else emit("mul", value, self.code.constant(factor, "int"))
            for value, factor in scaled
        ]
        if total.constant or not parts:
            parts.append(self.code.constant(total.constant, "int"))
        # What varies least is added first, so that the fewest additions are done for each pair.
        return reduce(partial(emit, "add"), sorted(parts, key=lambda part: self.code[part].varies))

    def _as_written(self, node: ir.Expr, lower: Callable[[ir.Expr], int]) -> int:
        """Lowers the node's own step with no rewriting, and its operands by `lower`."""
        emit = self.code.emit
        match node:
            case ir.Element(name, indices):
                at = [self._integer(index) for index in indices]
                number = _place(self.tables, name)
                return emit("load", *at, kind="real" if name in self._floating else "int", number=number)
            case ir.Abs(operand):
                return emit("abs", lower(operand))
            case ir.Arith("ilog", operand):
                return self._whole_logarithm(operand)
            case ir.Arith(op, left, right):
                return emit(_OPS.get(op, op), lower(left), lower(right))
            case ir.Select(test, then, otherwise):
                return emit("select", self._truth(test), lower(then), lower(otherwise))
        raise TypeError(f"cannot lower {node!r}")

    def _whole_logarithm(self, operand: ir.Expr) -> int:
        """Lowers `ilog2` to a comparison with each power of two that the operand may reach."""
        if has_reals(operand, self._floating):
            raise ValueError(f"`{expression_text(operand)}` is floating point; ilog2 takes an integer")
        value = self._integer(operand)
        result = self.code.constant(0, "int")
        for exponent in range(1, min(int(max(bounds(operand, self._known)[1], 0)).bit_length(), 63)):
            reaches = self.code.emit("le", self.code.constant(2**exponent, "int"), value, kind="bool")
            result = self.code.emit("select", reaches, self.code.constant(exponent, "int"), result)
        return result

    def _truth(self, node: ir.Condition) -> int:
        """Lowers a condition. Every term is computed, since no instruction can raise."""
        emit = self.code.emit
        match node:
            case ir.Truth(value):
                return self.code.constant(value, "bool")
            case ir.Not(term):
                return emit("not", self._truth(term))
            case ir.And(terms) | ir.Or(terms):
                join = partial(emit, "and" if isinstance(node, ir.And) else "or")
                return reduce(join, map(self._truth, terms))
            case ir.Compare("!=", left, right):
                return emit("not", self._truth(ir.Compare("==", left, right)))
            case ir.Compare(">" | ">=" as op, left, right):
                return self._truth(ir.Compare("<" if op == ">" else "<=", right, left))
            case ir.Compare(op, left, right):
                is_real = has_reals(node, self._floating)
                lower = self.real if is_real else self._integer
                gap = ir.Arith("-", left, right)
                is_small = not is_real and all(abs(end) < 2**62 for end in bounds(gap, self._known))
                if is_small and _steps_of_distance(Sum.of(gap)):  # j <= i -> j - i <= 0
                    left, right = gap, ir.Const(0)
                return emit({"<": "lt", "<=": "le", "==": "eq"}[op], lower(left), lower(right), kind="bool")
        raise TypeError(f"cannot lower {node!r}")


def _may_invert(dividend: ir.Expr, divisor: float) -> bool:
    """Returns whether a division may become a product with the reciprocal.

    The dividend must be rounded already, as `qk` is: 41 * (1 / 41) is below 1, which a `//` would show.
    """
    return 1e-30 < abs(divisor) < 1e30 and ir.PRODUCT in ir.walk(dividend)


def _is_short_power(exponent: float) -> bool:
    return 0 < abs(exponent) <= _LONGEST_PRODUCT and exponent == int(exponent)


def _fields(axis: ir.Axis, inputs: Sequence[str]) -> list[ir.Expr]:
    """Returns what a cache stores for each token, in its order: position, column, ordinal, then inputs."""
    return [ir.Var(axis), ir.Slot(axis), *(ir.Lookup(name, axis) for name in ("#ordinal", *inputs))]


def _side(node: ir.Expr) -> Varies | None:
    """Returns the side whose token settles the node, the same on every head and in every call; or None."""
    axes = ir.axes(node)
    if len(axes) == 2:  # it reads both the query and the key
        return None
    for part in ir.walk(node):
        if isinstance(part, ir.Element) or (isinstance(part, ir.Var | ir.Parameter) and part in _OF_THE_CALL):
            return None
    return Varies.KEY if "j" in axes else Varies.QUERY


def _is_of(side: Varies, term: ir.Expr) -> bool:
    return _side(term) == side


def _steps_of_distance(total: Sum) -> int:
    """Returns k if the sum holds `k * (i - j)`, and else 0."""
    steps = total.terms.get(ir.QUERY, 0)
    return steps if total.terms.get(ir.KEY) == -steps else 0


def _place(items: list[Any], item: Any) -> int:
    """Returns the item's index in the list, and appends it first if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)
