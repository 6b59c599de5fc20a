"""The meaning of a pattern's predicate: what Python would evaluate, on a block of pairs at once.

This is the standard for the planner, and shares no code with it. It walks the tree as parsed, with a numpy
array for each node. Python stops at a short circuit, so a division by zero or an index out of range raises
only on pairs that evaluation really reaches.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnspec.compiler import ir
from attnspec.compiler.batch import (
    NODE,
    OWN_SLOT,
    Batch,
    Bools,
    CallQueries,
    Tokens,
    draw_links,
    head_links,
    table_rows,
)
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer
from attnspec.compiler.printer import expression_text

OPERATORS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "ilog": lambda x, _: sum((x >= 2**exponent).astype(np.int64) for exponent in range(1, 63)),
    "min": np.minimum,
    "max": np.maximum,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


def visible(layer: Layer, batch: Batch, queries: Tokens, keys: Tokens, head: int) -> Bools:
    """Returns which queries see which keys, as (queries, keys) booleans, for tokens of one document."""
    shape = (len(queries), len(keys))
    if not all(shape):
        return np.zeros(shape, bool)
    on_path: Any = np.True_
    if keys.forest is not None:
        on_path = keys.forest.is_on_path(queries.values[NODE][:, None], keys.values[NODE])
    with np.errstate(all="ignore"):
        block = Block(layer, batch, queries, keys, head, int(queries.row[0]))
        return np.broadcast_to(block.holds(layer.predicate, on_path) & on_path, shape)


@dataclass(frozen=True)
class Block:
    """Evaluates nodes on some queries by some keys, for one head and batch row.

    Each method takes `reached`, the pairs on which Python would evaluate the node; only those can raise.
    """

    layer: Layer
    batch: Batch
    queries: Tokens
    keys: Tokens
    head: int
    row: int

    def holds(self, node: ir.Condition, reached: Any) -> Any:
        """Returns a condition's truth, as booleans that broadcast to (queries, keys)."""
        match node:
            case ir.Truth(value):
                return np.bool_(value)
            case ir.Named(_, body):
                return self.holds(body, reached)
            case ir.Not(term):
                return ~self.holds(term, reached)
            case ir.And(terms):
                for term in terms:
                    reached = reached & self.holds(term, reached)
                return reached
            case ir.Or(terms):
                for term in terms:
                    reached = reached & ~self.holds(term, reached)
                return ~reached
            case ir.Compare(op, left, right):
                return OPERATORS[op](self.value(left, reached), self.value(right, reached))
            case ir.Links(_, block, query_block):
                if isinstance(node, ir.Top):
                    negative = self.value(node.count, reached) < 0
                    self._refuse(negative, reached, "a negative number of links", node.count)
                size = self._size(block, reached)
                query_size = self._size(query_block, reached)
                table = head_links(node, self.batch, self.head)
                rows = table_rows(node, query_size, table.shape[1], self.queries, CallQueries.of(self.batch))
                return self._linked(table[self.row if len(table) > 1 else 0, rows].T, size)
            case ir.Random(count, block, seed, first_head):
                links = self.value(count, reached)
                size = self._size(block, reached)
                self._refuse(links < 0, reached, "a negative number of links", count)
                rows = self.queries.position // size
                blocks = rows + 1 if self.layer.causal else (self.queries.length - 1) // size + 1
                seed_value = self.value(seed, reached).item()
                drawn = draw_links(
                    seed_value, self.layer.number, first_head + self.head, rows, blocks, links.item()
                )
                return self._linked(drawn, size)
        raise TypeError(f"cannot evaluate {node!r}")

    def value(self, node: ir.Expr, reached: Any) -> Any:
        """Returns an integer expression's value, as int64 that broadcasts to (queries, keys)."""
        match node:
            case ir.Const(value):
                return np.full((1, 1), value, np.int64)
            case ir.Var("i"):
                return self.queries.position[:, None]
            case ir.Var("j"):
                return self.keys.position[None, :]
            case ir.Var("h"):
                return np.full((1, 1), self.head, np.int64)
            case ir.Var("n"):
                return self.queries.length[:1, None]
            case ir.Var("b"):
                return np.full((1, 1), self.row, np.int64)
            case ir.Element(name):
                table = self.batch.tables[name]
                return self.read(table, self.indices(node, table.shape, reached)).astype(np.int64)
            case ir.Lookup(name, "i"):
                return self.queries.values[name][:, None]
            case ir.Lookup(name, "j"):
                return self.keys.values[name][None, :]
            case ir.Select(test, then, otherwise):
                chosen = self.holds(test, reached)
                return np.where(
                    chosen, self.value(then, reached & chosen), self.value(otherwise, reached & ~chosen)
                )
            case ir.Abs(operand):
                value = self.value(operand, reached)
                self._refuse(value == ir.INT64_MIN, reached, "overflow of 64 bits", node)
                return np.abs(value)
            case ir.Arith(_, left, right):
                return self.arithmetic(node, self.value(left, reached), self.value(right, reached), reached)
        raise TypeError(f"cannot evaluate {node!r}")

    def indices(self, node: ir.Element, shape: tuple[int, ...], reached: Any) -> tuple[Any, ...]:
        """Returns the indices at which the node reads its input.

        They are within the shape on the pairs that reach the node, and 0 where they would not be.
        """
        indices = []
        for axis, (index, size) in enumerate(zip(node.indices, shape, strict=True)):
            if index == ir.Slot("i"):
                at = self.queries.column[:, None]
                in_call = self.batch.query_slots
                # An axis that `i` alone reads may have an entry only for each query of the call.
                if size == len(in_call) and self.layer.input_axes[node.name][axis] == {"i"}:
                    at = self.queries.values.get(OWN_SLOT, self.queries.column - in_call.start)[:, None]
            elif index == ir.Slot("j"):
                at = self.keys.column[None, :]
            elif index == ir.HEAD:  # groups of heads may share an entry
                at = np.full((1, 1), self.head // (self.batch.heads // size))
            else:  # an axis of size 1 under `b` serves all batch rows
                at = self.value(index, reached) * (index != ir.ROW or size > 1)
            if at.dtype.kind == "f":
                raise ValueError(
                    f"index `{expression_text(index)}` of input '{node.name}' is not an integer: "
                    "it reads a floating-point input"
                )
            outside = (at < 0) | (at >= size)
            cause = f"an index out of range (axis {axis} of input '{node.name}' has size {size})"
            self._refuse(outside, reached, cause, index)
            indices.append(np.where(outside, 0, at))
        return tuple(indices)

    @staticmethod
    def read(table: Any, indices: tuple[Any, ...]) -> Any:
        """Returns the entries. No pair that is reached reads an empty table, so that gives 0."""
        return table[indices] if table.size else np.zeros((1, 1), table.dtype)

    def arithmetic(self, node: ir.Arith, a: Any, b: Any, reached: Any) -> Any:
        """Returns the node's operator on the integers `a` and `b`. It raises where 64 bits would not do."""
        operation = OPERATORS[node.op]
        if node.op in ("//", "%"):
            self._refuse(b == 0, reached, "division by zero", node)
            b = np.where(b == 0, 1, b)
        elif node.op == "**":
            self._refuse(b < 0, reached, "a negative power", node)
            b = np.maximum(b, 0)
        elif node.op == "ilog":
            self._refuse(a < 1, reached, "the logarithm of a number below 1", node)
        if node.op == "**" or not all(x.min() > -(2**31) and x.max() < 2**31 for x in (a, b)):
            size = np.abs(operation(a.astype(float), b.astype(float)))
            overflows = size > 2.0**64
            close = (size > 2.0**62) & ~overflows & reached
            if close.any():  # Python's own integers decide
                exact = operation(*(np.broadcast_to(x, close.shape)[close].astype(object) for x in (a, b)))
                close[close] = (exact < ir.INT64_MIN) | (exact > ir.INT64_MAX)
            self._refuse(overflows | close, reached, "overflow of 64 bits", node)
        return operation(a, b)

    def _size(self, node: ir.Expr, reached: Any) -> int:
        """Returns the value of a block size."""
        size = self.value(node, reached)
        self._refuse(size < 1, reached, "a block size below 1", node)
        return max(size.item(), 1)

    def _linked(self, links: Any, size: int) -> Any:
        """Returns which keys lie in the queries' blocks. `links` has their numbers: (links, queries)."""
        linked = np.zeros((len(self.queries), len(self.keys)), bool)
        for blocks in links:
            linked |= blocks[:, None] == self.keys.position // size
        return linked

    def _refuse(self, fails: Any, reached: Any, cause: str, node: ir.Expr) -> None:
        """Raises PatternError if a pair that is reached fails, and names the first."""
        if fails.any() and (fails := fails & reached).any():
            query, key = np.argwhere(fails)[0]
            raise PatternError(
                f"layer {self.layer.number}: {cause} in `{expression_text(node)}` "
                f"at i={self.queries.position[query]}, j={self.keys.position[key]}, h={self.head}"
            )
