"""The meaning of a file's `with score = …`, and its derivatives, on a block of pairs at once.

This is the standard for the compiled score programs, and shares no code with them. It extends `mask.py`'s
evaluation of integers to real numbers, in float64, and differentiates by walking the same tree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnspec.backends.reference.mask import OPERATORS, Block
from attnspec.compiler import ir
from attnspec.compiler.printer import expression_text

# For each function, its value and its derivative from its argument and that value.
_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "exp": (np.exp, lambda x, y: y),
    "log": (np.log, lambda x, y: 1 / x),
    "sqrt": (np.sqrt, lambda x, y: 0.5 / y),
    "tanh": (np.tanh, lambda x, y: 1 - y * y),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda x, y: y * (1 - y)),
    "erf": (np.vectorize(math.erf, [float]), lambda x, y: 2 / np.sqrt(np.pi) * np.exp(-x * x)),
}
# For each operator, its derivatives by its two operands.
_SLOPES: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "+": lambda a, b: (1.0, 1.0),
    "-": lambda a, b: (1.0, -1.0),
    "*": lambda a, b: (b, a),
    "/": lambda a, b: (1 / b, -a / b**2),
    "//": lambda a, b: (0.0, 0.0),
    "%": lambda a, b: (1.0, -np.floor(a / b)),
    "**": lambda a, b: (_times(b, a ** (b - 1)), _times(a**b, np.log(a))),
    "min": lambda a, b: (a <= b, a > b),
    "max": lambda a, b: (a >= b, a < b),
}
_REAL_OPERATORS: dict[str, Any] = OPERATORS | {
    "/": np.divide,
    "//": lambda a, b: np.floor(a / b),
    "%": lambda a, b: a - np.floor(a / b) * b,
}


@dataclass(frozen=True)
class ScoreBlock(Block):
    """Evaluates a score on some queries by some keys. Integers are evaluated as in a pattern.

    `inputs` are the tables that it reads, other than the batch's vectors for each token.
    """

    inputs: Mapping[str, Any]
    qk: Any

    def holds(self, node: ir.Condition, reached: Any) -> Any:
        if isinstance(node, ir.Compare) and self._is_real(node):
            return OPERATORS[node.op](self.real(node.left, reached), self.real(node.right, reached))
        return super().holds(node, reached)

    def value(self, node: ir.Expr, reached: Any) -> Any:
        if self._is_real(node):
            return self.real(node, reached)
        if entry := self._entry(node, reached):
            name, indices = entry
            return self.read(self.inputs[name], indices).astype(np.int64)
        return super().value(node, reached)

    def real(self, node: ir.Expr, reached: Any) -> Any:
        """Returns an expression's value in float64."""
        if not self._is_real(node):
            return self.value(node, reached).astype(float)
        if entry := self._entry(node, reached):
            name, indices = entry
            return self.read(self.inputs[name], indices).astype(float)
        match node:
            case ir.Decimal(value):
                return np.full((1, 1), value)
            case ir.Product():
                return self.qk
            case ir.Function(name, operand):
                return _FUNCTIONS[name][0](self.real(operand, reached))
            case ir.Abs(operand):
                return np.abs(self.real(operand, reached))
            case ir.Arith("ilog", operand):
                raise ValueError(f"`{expression_text(operand)}` is floating point; ilog2 takes an integer")
            case ir.Arith(op, left, right):
                return _REAL_OPERATORS[op](self.real(left, reached), self.real(right, reached))
            case ir.Select(test, then, otherwise):
                chosen = self.holds(test, reached)
                return np.where(
                    chosen, self.real(then, reached & chosen), self.real(otherwise, reached & ~chosen)
                )
        raise TypeError(f"cannot evaluate {node!r}")

    def propagate(self, node: ir.Expr, gradient: Any, totals: Mapping[str, Any]) -> Any:
        """Adds the node's share to the inputs' gradients in `totals`, and returns its share for `qk`."""
        if node == ir.PRODUCT:
            return gradient
        if not self._is_real(node):
            return 0.0
        reached = gradient != 0
        if entry := self._entry(node, reached):
            name, indices = entry
            if name in totals and totals[name].size:
                np.add.at(totals[name], tuple(np.broadcast_arrays(*indices, gradient)[:-1]), gradient)
        return sum(
            self.propagate(operand, _times(gradient, slope), totals)
            for operand, slope in self._slopes(node, reached)
        )

    def _slopes(self, node: ir.Expr, reached: Any) -> list[tuple[ir.Expr, Any]]:
        """Returns each operand, with the node's derivative by it."""
        match node:
            case ir.Function(name, operand):
                return [(operand, _FUNCTIONS[name][1](self.real(operand, reached), self.real(node, reached)))]
            case ir.Abs(operand):
                return [(operand, np.nan_to_num(np.sign(self.real(operand, reached))))]
            case ir.Arith(op, left, right):
                slopes = _SLOPES[op](self.real(left, reached), self.real(right, reached))
                return [*zip((left, right), slopes, strict=True)]
            case ir.Select(test, then, otherwise):
                chosen = self.holds(test, reached)
                return [(then, chosen), (otherwise, ~chosen)]
        return []

    def _entry(self, node: ir.Expr, reached: Any) -> tuple[str, tuple[Any, ...]] | None:
        """Returns which of `inputs` the node reads, and at which indices; or None if it reads none."""
        if not (isinstance(node, ir.Lookup | ir.Element) and node.name in self.inputs):
            return None
        element = ir.as_element(node) if isinstance(node, ir.Lookup) else node
        return node.name, self.indices(element, self.inputs[node.name].shape, reached)

    def _is_real(self, node: ir.Node) -> bool:
        """Returns whether some part of the node is a real number, and not an integer."""
        if isinstance(node, ir.Lookup | ir.Element):
            return node.name in self.inputs and self.inputs[node.name].dtype.kind == "f"
        if isinstance(node, ir.Decimal | ir.Product | ir.Function) or getattr(node, "op", None) == "/":
            return True
        return any(map(self._is_real, ir.children(node)))


def _times(gradient: Any, slope: Any) -> Any:
    """Returns `gradient * slope`, which is 0 where the gradient is, even if the slope is inf or NaN."""
    is_passed_over = np.asarray(slope).dtype == bool and ~slope  # the branch of a choice that was not taken
    return np.where((gradient == 0) | is_passed_over, 0.0, gradient * slope)
