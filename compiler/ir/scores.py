"""Where a score means something else than its tree says, for the compiler and the reference alike."""

from __future__ import annotations

from typing import Any

from attnspec.compiler import ir


def as_evaluated(score: Any) -> Any:
    return _biases_first(_with_real_powers(score))


def _with_real_powers(node: Any) -> Any:
    """`2 ** -h` is a decimal, as in Python. In a test, an index, `//` and `%` a power stays an integer."""
    match node:
        case ir.Condition() | ir.Element() | ir.Arith("//" | "%"):
            return node
        case ir.Arith("**", base, exponent) if not (isinstance(exponent, ir.Const) and exponent.value >= 0):
            return ir.Arith(
                "**", ir.Arith("*", ir.Decimal(1.0), _with_real_powers(base)), _with_real_powers(exponent)
            )
    return ir.map_children(node, _with_real_powers)


def _biases_first(node: Any) -> Any:
    """qk + a - b -> qk + (a - b), as does a + qk - b: large biases cancel before they round `qk` away."""
    match node := ir.map_children(node, _biases_first):
        case ir.Arith("+" | "-" as second, ir.Arith("+" | "-" as first, score, a), b):
            if first == "+" and ir.PRODUCT in ir.walk(a):
                score, a = a, score
            if [ir.PRODUCT in ir.walk(each) for each in (score, a, b)] == [True, False, False]:
                return ir.Arith(first, score, ir.Arith("+" if first == second else "-", a, b))
    return node
