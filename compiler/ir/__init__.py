"""Predicates over a query `i` and a key `j`, as immutable trees.

They evaluate as in Python: left to right, with short circuits, and with `//` and `%` flooring.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

Axis = Literal["i", "j"]
ArithOp = Literal["+", "-", "*", "//", "%", "**", "min", "max"]
CompareOp = Literal["<", "<=", "==", "!=", ">=", ">"]


@dataclass(frozen=True)
class Node:
    """Any part of a predicate."""


@dataclass(frozen=True)
class Expr(Node):
    """A 64-bit integer."""


@dataclass(frozen=True)
class Condition(Node):
    """A set of (query, key) pairs."""


@dataclass(frozen=True)
class Const(Expr):
    value: int


@dataclass(frozen=True)
class Var(Expr):
    """`layer` is not among these: the parser puts each layer's number in its place."""

    name: Literal["i", "j", "h", "n"]


@dataclass(frozen=True)
class Lookup(Expr):
    """`name[i]` or `name[j]`, for a per-token input."""

    name: str
    axis: Axis


@dataclass(frozen=True)
class Arith(Expr):
    op: ArithOp
    left: Expr
    right: Expr


@dataclass(frozen=True)
class Abs(Expr):
    operand: Expr


@dataclass(frozen=True)
class Select(Expr):
    """`then if test else otherwise`; also how a condition is used as a number."""

    test: Condition
    then: Expr
    otherwise: Expr
    text: str = ""  # how it prints, if it is a coordinate such as `y[i]`


@dataclass(frozen=True)
class Truth(Condition):
    value: bool


@dataclass(frozen=True)
class Compare(Condition):
    op: CompareOp
    left: Expr
    right: Expr


@dataclass(frozen=True)
class And(Condition):
    terms: tuple[Condition, ...]


@dataclass(frozen=True)
class Or(Condition):
    terms: tuple[Condition, ...]


@dataclass(frozen=True)
class Not(Condition):
    term: Condition


@dataclass(frozen=True)
class Links(Condition):
    """`j // block` is in row `i // query_block` of an input table. Sizes may use `h` and `n` only."""

    table: str
    block: Expr
    query_block: Expr


@dataclass(frozen=True)
class Random(Condition):
    """Links drawn by `random_links.draw`. Its arguments may use `h` and `n` only."""

    count: Expr
    block: Expr
    seed: Expr


@dataclass(frozen=True)
class Ahead(Condition):
    """`j > i` and the term. Only the pattern itself, or a term of its outermost `Or`."""

    term: Condition


@dataclass(frozen=True)
class Named(Condition):
    """A call of a built-in pattern. It means `body`; `call` is how it prints, such as `local(1024)`."""

    call: str
    body: Condition


@dataclass(frozen=True)
class Overflows(Condition):
    """The last step of `operation` leaves 64 bits. The planner makes these; no pattern holds one."""

    operation: Arith | Abs


TRUE, FALSE = Truth(True), Truth(False)
QUERY, KEY, HEAD, LENGTH = Var("i"), Var("j"), Var("h"), Var("n")

AnyNode = TypeVar("AnyNode", bound=Node)


def children(node: Node) -> Iterator[Node]:
    for value in vars(node).values():
        if isinstance(value, Node):
            yield value
        elif isinstance(value, tuple):
            yield from value


def walk(node: Node) -> Iterator[Node]:
    """The node and everything under it, parents first."""
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed([*children(node)]))


def map_children(node: AnyNode, change: Callable[[Any], Node]) -> AnyNode:
    changed: dict[str, Any] = {}
    for field in fields(node):
        value = getattr(node, field.name)
        if isinstance(value, Node):
            changed[field.name] = change(value)
        elif isinstance(value, tuple):
            changed[field.name] = tuple(map(change, value))
    return replace(node, **changed) if changed else node


def substitute(node: AnyNode, old: Node, new: Any) -> AnyNode:
    return new if node == old else map_children(node, lambda child: substitute(child, old, new))


def axes(node: Node) -> frozenset[str]:
    """Which of "i" and "j" the node's value depends on."""
    found: set[str] = set()
    for part in walk(node):
        if isinstance(part, Var) and part.name in "ij":
            found.add(part.name)
        elif isinstance(part, Lookup):
            found.add(part.axis)
        elif isinstance(part, Links | Random | Ahead):
            return frozenset("ij")
    return frozenset(found)


def negate(term: Condition) -> Condition:
    if isinstance(term, Truth):
        return Truth(not term.value)
    return term.term if isinstance(term, Not) else Not(term)


def all_of(*terms: Condition) -> Condition:
    return _connect(And, TRUE, terms)


def any_of(*terms: Condition) -> Condition:
    return _connect(Or, FALSE, terms)


def _connect(kind: type[And] | type[Or], neutral: Truth, terms: tuple[Condition, ...]) -> Condition:
    """Flatten, and drop what a constant or a repeat settles. A dropped term no longer raises."""
    flat = dict.fromkeys(
        part for term in terms for part in (term.terms if isinstance(term, kind) else (term,))
    )
    flat.pop(neutral, None)
    if negate(neutral) in flat:
        return negate(neutral)
    return kind(tuple(flat)) if len(flat) > 1 else next(iter(flat), neutral)
