"""The whole score as one expression: the softcap, then ALiBi, then what the file says."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from attnspec.compiler import ir
from attnspec.compiler.ir.scores import as_evaluated

SLOPES = "#slopes"  # ALiBi's table, under a name that no input can have


@dataclass(frozen=True)
class Parameter(ir.Expr):
    """A number that comes with the call, so that a new value needs no new program."""

    name: Literal["cap", "first"]


CAP, FIRST_QUERY = Parameter("cap"), Parameter("first")


def compose(written: ir.Expr | None, softcap: bool, alibi: bool) -> ir.Expr:
    """With a softcap, `qk` stands for the product over the cap: kernels fold that into the scale."""
    score: ir.Expr = ir.Arith("*", ir.Function("tanh", ir.PRODUCT), CAP) if softcap else ir.PRODUCT
    if alibi:
        distance = ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))
        score = ir.Arith("-", score, ir.Arith("*", ir.Element(SLOPES, (ir.HEAD,)), distance))
    if written is not None:
        score = ir.substitute(as_evaluated(written), ir.PRODUCT, score)
    return score


def has_reals(node: ir.Node, floating: Container[str]) -> bool:
    """Such an expression is real. So is a choice between integers that a real number decides."""
    return any(
        part.name in floating
        if isinstance(part, ir.Lookup | ir.Element)
        else isinstance(part, ir.Decimal | ir.Product | ir.Function) or part == CAP or _is_division(part)
        for part in ir.walk(node)
    )


def _is_division(node: ir.Node) -> bool:
    return isinstance(node, ir.Arith) and node.op == "/"
