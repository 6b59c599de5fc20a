"""Evaluates predicates and integer expressions on numpy arrays of pairs, for the planner.

Nothing raises here: sums wrap, a division by zero or a logarithm of 0 gives 0, and an index is clamped.
`faults.py` finds the pairs where that matters. The head is no variable: callers put a number in its place.
The reference has an evaluator of its own, so that it can check this one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, Ints, Tokens

_UFUNCS: dict[str, Any] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.remainder,
    "**": lambda base, exponent: np.power(base, np.maximum(exponent, 0)),
    "ilog": lambda x, _: np.searchsorted(2 ** np.arange(1, 63), x, "right"),
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "!=": np.not_equal,
    ">=": np.greater_equal,
    ">": np.greater,
}


@dataclass(frozen=True)
class Pairs:
    """The pairs to evaluate on: `queries[query]` against `keys[key]`. The two indices broadcast."""

    queries: Tokens
    keys: Tokens
    query: Any  # any numpy index
    key: Any
    tables: Mapping[str, Ints]
    linked: Callable[[ir.Condition], Any] | None = None  # the value of `Links` and `Random` on these pairs


def on_tokens(node: ir.Node, tokens: Tokens, tables: Mapping[str, Ints]) -> Ints:
    """Returns the value, for each token, of a node that reads only the query or only the key."""
    everything = slice(None)
    pairs = Pairs(tokens, tokens, everything, everything, tables)
    return np.broadcast_to(evaluate(node, pairs), len(tokens))


def constant(node: ir.Node, tables: Mapping[str, Ints] | None = None) -> int:
    """Returns the value of a node that reads no variable."""
    no_tokens = cast(Tokens, None)
    return int(evaluate(node, Pairs(no_tokens, no_tokens, None, None, tables or {})))


def constant_on_head(node: ir.Expr, head: int) -> int:
    """Returns the value of a node that reads no variable but `h`."""
    return constant(ir.at_head(node, head))


def block_on_head(size: ir.Expr, head: int) -> int:
    """Returns a block's size on that head. One out of range is clamped, since it is reported as a fault."""
    return min(max(constant_on_head(size, head), 1), MAX_TOKENS)


def evaluate(node: ir.Node, pairs: Pairs) -> Any:
    """Returns the node's value on the pairs, as a scalar or an array that broadcasts to them."""
    with np.errstate(all="ignore"):
        return _value(node, pairs)


def _value(node: ir.Node, pairs: Pairs) -> Any:
    match node:
        case ir.Const(value):
            return np.int64(value)
        case ir.Truth(value):
            return np.bool_(value)
        case ir.Var("i"):
            return pairs.queries.position[pairs.query]
        case ir.Var("j"):
            return pairs.keys.position[pairs.key]
        case ir.Var("n"):
            return pairs.queries.length[pairs.query]
        case ir.Var("b"):
            return pairs.queries.row[pairs.query]
        case ir.Slot("i"):
            return pairs.queries.column[pairs.query]
        case ir.Slot("j"):
            return pairs.keys.column[pairs.key]
        case ir.Checked(index):
            return _value(index, pairs)
        case ir.Element(name, indices):
            table = pairs.tables[name]
            if not table.size:
                return np.int64(0)
            at = (
                np.clip(_value(index, pairs), 0, size - 1)
                for index, size in zip(indices, table.shape, strict=True)
            )
            return table[tuple(at)].astype(np.int64)
        case ir.Lookup(name, "i"):
            return pairs.queries.values[name][pairs.query]
        case ir.Lookup(name, "j"):
            return pairs.keys.values[name][pairs.key]
        case ir.Arith("%", left, ir.Const(divisor)) if divisor > 0:
            dividend = _value(left, pairs)
            return dividend - dividend // divisor * divisor  # numpy vectorises //, but not %
        case ir.Arith(op, left, right) | ir.Compare(op, left, right):
            return _UFUNCS[op](_value(left, pairs), _value(right, pairs))
        case ir.Abs(operand):
            return np.abs(_value(operand, pairs))
        case ir.Select(test, then, otherwise):
            return np.where(_value(test, pairs), _value(then, pairs), _value(otherwise, pairs))
        case ir.And(terms) | ir.Or(terms):
            join = np.logical_and if isinstance(node, ir.And) else np.logical_or
            result = np.bool_(isinstance(node, ir.And))
            for term in terms:
                result = join(result, _value(term, pairs))
            return result
        case ir.Not(term):
            return ~_value(term, pairs)
        case ir.Overflows(ir.Abs(operand)):
            return _value(operand, pairs) == ir.INT64_MIN
        case ir.Overflows(ir.Arith(op, left, right)):
            a, b = _value(left, pairs), _value(right, pairs)
            # A wrapped result is at least 2**64 from the true one, far more than floats can err.
            error = np.abs(_UFUNCS[op](a.astype(float), b.astype(float)) - _UFUNCS[op](a, b))
            return (error > 2.0**63) & (b != 0)
        case ir.Links() | ir.Random() if pairs.linked is not None:
            return pairs.linked(node)
    raise TypeError(f"cannot evaluate {node!r}")
