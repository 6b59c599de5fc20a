"""A score as straight-line code, which each backend runs on a tile of pairs; and that code's derivative.

An instruction's value is named by its place in the list. A program also runs on the pairs of a tile that
are not seen, so nothing in it may trap: indices are clamped, integers wrap, and dividing one by 0 gives
any value. On the pairs that are seen, `score.py` has ruled those out. It emits these:

    qk                  q · k times the call's factor: the scale, over the softcap if there is one
    gradient            of the loss, by the score
    constant, cap       `number`; the call's softcap
    row, head, first    `b`; `h`; the slot of the call's first query
    query, key          the token's entry in that side's vector `number`
    distance            `i - j`, from those two
    load                the entry of table `number` at the operands, each clamped to its axis
    accumulate          adds its first operand to that table's gradient, at the others
    real                an integer as a real
    add sub mul min max pow abs       on integers or on reals; a NaN comes through min and max
    floordiv mod                      on integers, flooring
    div floor exp log sqrt tanh sigmoid erf
    tanh_slope          (1 - x) * (1 + x)
    chain               a product that is 0 wherever its first operand is, even if the other is not finite
    lt le eq and or not select
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from attnspec.compiler import ir

Kind = Literal["int", "real", "bool"]

# These keep finite operands finite, short of overflow.
_TAME = frozenset("qk cap real add sub mul min max abs floor tanh sigmoid erf tanh_slope select".split())  # noqa: SIM905


class Varies(IntEnum):
    """What a value changes with, among the pairs of one head and batch row."""

    NEVER = 0
    QUERY = 1
    KEY = 2
    DISTANCE = 3
    PAIR = 4


class Instruction(NamedTuple):
    """One step of a program. Its operands are the places of earlier instructions."""

    op: str
    kind: Kind
    varies: Varies
    operands: tuple[int, ...] = ()
    number: float = 0


@dataclass(frozen=True, eq=False)
class Program:
    """A score's instructions, and what they read.

    One for the backward pass has the forward one's instructions, then `gradient`, then the rest.
    """

    instructions: tuple[Instruction, ...]
    score: int  # the place of the result
    # The gradient of q · k times the scale. Like the score, it need not vary with the pair.
    grad_qk: int | None = None
    tables: tuple[str, ...] = ()
    # Integers that depend on one token alone, which the host computes once for a batch.
    query_vectors: tuple[ir.Expr, ...] = ()
    key_vectors: tuple[ir.Expr, ...] = ()
    wide: bool = False  # its integers need 64 bits, and not 32
    hides: bool = False  # a score of -inf hides its pair: the pair then counts as not seen


class Builder:
    """Collects instructions, each distinct one once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._places: dict[Instruction, int] = {}

    def __getitem__(self, value: int) -> Instruction:
        return self.instructions[value]

    def emit(
        self,
        op: str,
        *operands: int,
        kind: Kind | None = None,
        varies: Varies | None = None,
        number: float = 0,
    ) -> int:
        """Returns its place. By default it has its last operand's kind, and varies as they all do."""
        varies = self.joined(operands) if varies is None else varies
        instruction = Instruction(op, kind or self[operands[-1]].kind, varies, operands, number)
        if instruction not in self._places:
            self._places[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._places[instruction]

    def joined(self, values: Iterable[int]) -> Varies:
        """Returns how a function of these values varies."""
        ways = {self[value].varies for value in values} - {Varies.NEVER}
        return Varies.PAIR if len(ways) > 1 else max(ways, default=Varies.NEVER)

    def constant(self, number: float, kind: Kind = "real") -> int:
        return self.emit("constant", kind=kind, number=float(number) if kind == "real" else int(number))


def differentiate(code: Builder, score: int, learned: Container[float]) -> int:
    """Appends the backward pass, by reverse-mode differentiation. Returns the place of `qk`'s gradient.

    The gradients of the tables whose numbers are in `learned` are accumulated.
    """
    forward = range(len(code.instructions))
    active: set[int] = set()  # the values that depend on something that needs a gradient
    for value in forward:
        op, kind, _, operands, number = code[value]
        is_source = op == "qk" or (op == "load" and number in learned)
        if is_source or (kind == "real" and op != "floor" and not active.isdisjoint(operands)):
            active.add(value)

    rules = _Rules(code)
    gradients = {score: code.emit("gradient", kind="real", varies=Varies.PAIR)}
    grad_qk = None
    for value in reversed(forward):
        if value not in active or value not in gradients:
            continue
        op, _, varies, operands, number = code[value]
        if op == "qk":
            grad_qk = gradients[value]
        elif op == "load":
            code.emit("accumulate", gradients[value], *operands, kind="real", varies=varies, number=number)
        for place, operand in enumerate(operands):
            if operand in active:
                share = rules.share(value, place, gradients[value])
                if operand in gradients:
                    share = code.emit("add", gradients[operand], share)
                gradients[operand] = share
    return code.constant(0) if grad_qk is None else grad_qk


class _Rules:
    """Emits the derivative of each instruction."""

    def __init__(self, code: Builder) -> None:
        self.code = code
        self._tame: dict[int, bool] = {}

    def share(self, value: int, place: int, gradient: int) -> int:
        """Returns what the gradient of `value` gives its operand at that place."""
        emit = self.code.emit
        constant = self.code.constant
        op, _, _, operands, _ = self.code[value]
        a, b = operands[0], operands[-1]
        match op, place:
            case ("add", _) | ("sub", 0):
                return gradient
            case "sub", 1:
                return emit("sub", constant(0), gradient)
            case "mul", 0 if self.code[b].op == "cap":  # it cancels the division that `qk` has had
                return gradient
            case "mul", _:
                return self._times(gradient, operands[1 - place])
            case "div", _:
                share = self._times(gradient, emit("div", constant(1), b))
                return share if place == 0 else emit("sub", constant(0), self._times(share, value))
            case "pow", 0:
                slope = emit("chain", b, emit("pow", a, emit("sub", b, constant(1))))
                return self._times(gradient, slope)
            case "pow", 1:
                return self._times(gradient, emit("chain", value, emit("log", a)))
            case "min" | "max", _:  # a tie goes to the first, as a clamp's bound leaves its gradient to x
                is_first = emit("le", *((a, b) if op == "min" else (b, a)), kind="bool")
                return self._where(is_first, gradient, place == 0)
            case "select", _:
                return self._where(a, gradient, place == 1)
            case "abs", _:
                above = emit("lt", constant(0), a, kind="bool")
                below = emit("lt", a, constant(0), kind="bool")
                return emit("sub", self._where(above, gradient, True), self._where(below, gradient, True))
            case "exp", _:
                return self._times(gradient, value)
            case "log", _:
                return self._times(gradient, emit("div", constant(1), a))
            case "sqrt", _:
                return self._times(gradient, emit("div", constant(0.5), value))
            case "tanh", _:
                return self._times(gradient, emit("tanh_slope", value))
            case "sigmoid", _:
                return self._times(gradient, emit("mul", value, emit("sub", constant(1), value)))
            case "erf", _:
                bell = emit("exp", emit("sub", constant(0), emit("mul", a, a)))
                return self._times(gradient, emit("mul", constant(2 / math.sqrt(math.pi)), bell))
        raise TypeError(f"cannot differentiate {op}")

    def _where(self, test: int, gradient: int, wanted: bool) -> int:
        """Returns the gradient where the test is as `wanted`, and 0 elsewhere."""
        zero = self.code.constant(0)
        return self.code.emit("select", test, *((gradient, zero) if wanted else (zero, gradient)))

    def _times(self, gradient: int, slope: int) -> int:
        """Returns the product. It keeps a gradient of 0, as of a hidden pair, even if the slope is inf."""
        return self.code.emit("mul" if self._is_tame(slope) else "chain", gradient, slope)

    def _is_tame(self, value: int) -> bool:
        """Returns whether the value is sure to be finite."""
        if value not in self._tame:
            op, kind, _, operands, number = self.code[value]
            is_finite_constant = op == "constant" and abs(number) < 1e30
            self._tame[value] = (
                kind != "real" or is_finite_constant or (op in _TAME and all(map(self._is_tame, operands)))
            )
        return self._tame[value]
