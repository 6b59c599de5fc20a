"""A score as straight-line code, which each backend runs on a tile of pairs.

An instruction's value is named by its place in the list. A program also runs on the pairs of a tile that
are not seen, so nothing in it may trap: indices are clamped, integers wrap, and dividing one by 0 gives
any value. On the pairs that are seen, `faults.py` has ruled those out.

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
    div floor exp log sqrt tanh sigmoid
    tanh_slope          (1 - x) * (1 + x)
    chain               a product that is 0 wherever its first operand is, even if the other is not finite
    lt le eq and or not select
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from attnspec.compiler import ir

Kind = Literal["int", "real", "bool"]


class Varies(IntEnum):
    """What a value changes with, among the pairs of one head and batch row."""

    NEVER = 0
    QUERY = 1
    KEY = 2
    DISTANCE = 3
    PAIR = 4


class Instruction(NamedTuple):
    op: str
    kind: Kind
    varies: Varies
    operands: tuple[int, ...] = ()
    number: float = 0


@dataclass(frozen=True, eq=False)
class Program:
    """One for the backward pass has the forward one's instructions, then `gradient`, then the rest."""

    instructions: tuple[Instruction, ...]
    score: int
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
        """By default it has the kind of its last operand, and varies as they do together."""
        varies = self.joined(operands) if varies is None else varies
        instruction = Instruction(op, kind or self[operands[-1]].kind, varies, operands, number)
        if instruction not in self._places:
            self._places[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._places[instruction]

    def joined(self, values: Iterable[int]) -> Varies:
        ways = {self[each].varies for each in values} - {Varies.NEVER}
        return Varies.PAIR if len(ways) > 1 else max(ways, default=Varies.NEVER)

    def constant(self, number: float, kind: Kind = "real") -> int:
        return self.emit("constant", kind=kind, number=float(number) if kind == "real" else int(number))
