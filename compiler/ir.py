"""Predicates and scores over a query `i` and a key `j`, as immutable trees.

A **predicate** is a `Condition`: it says which pairs a layer sees. A **score** is an `Expr`: it gives a
pair's logit. `dsl/` makes them, and the planner and the reference read them. They evaluate as in Python: left
to right, with short circuits, and with `//` and `%` flooring.

Pickles hold the names of these classes and of their fields, so neither may change.

>>> from attnspec.compiler.printer import expression_text
>>> window = Compare("<", Arith("-", QUERY, KEY), Const(4))
>>> expression_text(window), sorted(axes(window))
('i - j < 4', ['i', 'j'])
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import UnionType
from typing import Any, Literal, Self, TypeVar

from attnspec import stored


class PatternError(ValueError):
    """A pattern that attnspec refuses. The message names the cause."""


INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

Axis = Literal["i", "j"]
# "/" is for a score only. "ilog" is the floor of a logarithm, whose base, on the right, is always 2.
ArithOp = Literal["+", "-", "*", "/", "//", "%", "**", "min", "max", "ilog"]
CompareOp = Literal["<", "<=", "==", "!=", ">=", ">"]


@dataclass(frozen=True)
class Node:
    """Any part of a predicate or of a score."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("ir node", type(self).__name__, vars(self))


@dataclass(frozen=True)
class Expr(Node):
    """A 64-bit integer. In a score it is a real number wherever Python's would be a float."""


@dataclass(frozen=True)
class Condition(Node):
    """A set of (query, key) pairs."""


@dataclass(frozen=True)
class Const(Expr):
    """An integer constant."""

    value: int


@dataclass(frozen=True)
class Var(Expr):
    """The query's position `i`, the key's `j`, the head `h`, the document's length `n` or the batch row `b`.

    `layer` is not among these: the parser puts each layer's number in its place.
    """

    name: Literal["i", "j", "h", "n", "b"]


@dataclass(frozen=True)
class Lookup(Expr):
    """`name[i]` or `name[j]`, for a per-token input."""

    name: str
    axis: Axis


@dataclass(frozen=True)
class Element(Expr):
    """`name[a, b, …]`: any other read of an input. `compiler/inputs.py` explains its bare indices."""

    name: str
    indices: tuple[Expr, ...]


@dataclass(frozen=True)
class Slot(Expr):
    """A bare `i` or `j` as an index. It is the token's column, not its position: see `batch/tokens.py`."""

    axis: Axis


@dataclass(frozen=True)
class Checked(Expr):
    """An index that must be from 0 to `size - 1`. The compiler makes these; no pattern holds one."""

    index: Expr
    size: int


@dataclass(frozen=True)
class Parameter(Expr):
    """A number that comes with the call, so that a new value needs no new program. No file holds one."""

    name: Literal["cap", "first"]


@dataclass(frozen=True)
class Decimal(Expr):
    """A real constant, which only a score may hold."""

    value: float


@dataclass(frozen=True)
class Product(Expr):
    """`qk`: the scaled product of the query and the key, after any softcap and ALiBi."""


@dataclass(frozen=True)
class Function(Expr):
    """A real function, which only a score may hold."""

    name: Literal["exp", "log", "sqrt", "tanh", "sigmoid", "erf"]
    operand: Expr


@dataclass(frozen=True)
class Arith(Expr):
    """`left op right`, or `op(left, right)` for `min` and `max`."""

    op: ArithOp
    left: Expr
    right: Expr


@dataclass(frozen=True)
class Abs(Expr):
    """`abs(operand)`."""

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
    """`true` or `false`: all pairs or none."""

    value: bool


@dataclass(frozen=True)
class Compare(Condition):
    """`left op right`."""

    op: CompareOp
    left: Expr
    right: Expr


@dataclass(frozen=True)
class And(Condition):
    """Holds where all terms do. It stops at the first false one, and with no terms it is true."""

    terms: tuple[Condition, ...]


@dataclass(frozen=True)
class Or(Condition):
    """Holds where any term does. It stops at the first true one, and with no terms it is false."""

    terms: tuple[Condition, ...]


@dataclass(frozen=True)
class Not(Condition):
    """Holds where the term does not."""

    term: Condition


@dataclass(frozen=True)
class Links(Condition):
    """Holds if `j // block` is listed in row `i // query_block` of an input table. Sizes read no token."""

    table: str
    block: Expr
    query_block: Expr
    by_slot: bool = False  # the row is the query's slot instead, and `query_block` is 1


@dataclass(frozen=True)
class Top(Links):
    """Links by slot to the `count` best blocks. The call makes their table from q and k.

    No input has that table, so `table` is this node's own text, such as "top(2, block=64)".
    """

    count: Expr = Const(0)  # it and `block` may use `h` only


@dataclass(frozen=True)
class Random(Condition):
    """Links drawn by `draw_links`. Its arguments may use `h` and `n` only."""

    count: Expr
    block: Expr
    seed: Expr
    first_head: int = 0  # head `h` draws the links of head `first_head + h`


@dataclass(frozen=True)
class Ahead(Condition):
    """Holds where `j > i` and the term does. It is the whole pattern, or a term of its outermost `Or`."""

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
QUERY, KEY, HEAD, LENGTH, ROW = Var("i"), Var("j"), Var("h"), Var("n"), Var("b")
PRODUCT = Product()
CAP = Parameter("cap")  # the softcap
FIRST_QUERY = Parameter("first")  # the slot of the call's first query, among the keys

OTHER_SIDE: dict[str, Axis] = {"i": "j", "j": "i"}

AnyLinks = Links | Random  # `links`, `top` or `random`
AnyNode = TypeVar("AnyNode", bound=Node)


def restore_node(name: str, values: dict[str, Any]) -> Node:
    """Returns a node that was pickled, from the name of its class and its fields."""
    return globals()[name](**values)


def children(node: Node) -> list[Node]:
    """Returns the nodes directly under this one, in the order of its fields."""
    nodes = []
    for value in vars(node).values():
        if isinstance(value, Node):
            nodes.append(value)
        elif isinstance(value, tuple):
            nodes += value
    return nodes


def walk(node: Node) -> Iterator[Node]:
    """Yields the node and everything under it, parents first."""
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(children(node))


def find(tree: Node, kind: type[AnyNode]) -> Iterator[AnyNode]:
    """Yields the tree's nodes of that class, parents first."""
    return (node for node in walk(tree) if isinstance(node, kind))


def contains(tree: Node, kinds: type[Node] | UnionType) -> bool:
    """Returns whether the tree has a node of that class, or of any class of a union."""
    return any(isinstance(node, kinds) for node in walk(tree))


def map_children(node: AnyNode, change: Callable[[Any], Node]) -> AnyNode:
    """Returns the node with `change(child)` in the place of each child."""
    changed: dict[str, Any] = {}
    for name, value in vars(node).items():
        if isinstance(value, Node):
            changed[name] = change(value)
        elif isinstance(value, tuple):
            changed[name] = tuple(map(change, value))
    return replace(node, **changed) if changed else node


def substitute(node: AnyNode, old: Node, new: Any) -> AnyNode:
    """Returns the tree with `new` for each `old`. If it is to be printed, use `rewriting.rewrite`."""
    return new if node == old else map_children(node, lambda child: substitute(child, old, new))


def at_head(node: AnyNode, head: int) -> AnyNode:
    """Returns the tree with that number for `h`."""
    return substitute(node, HEAD, Const(head))


def swap_sides(node: Any) -> Any:
    """Returns the tree with the query in the key's place, and the key in the query's: `x[j]` gives `x[i]`."""
    match node:
        case Var("i" | "j" as axis):
            return Var(OTHER_SIDE[axis])
        case Lookup() | Slot():
            return replace(node, axis=OTHER_SIDE[node.axis])
        case Select(text=text) if text:  # it ends in "i]" or "j]"
            node = replace(node, text=f"{text[:-2]}{OTHER_SIDE[text[-2]]}]")
    return map_children(node, swap_sides)


@lru_cache(maxsize=4096)  # the planner asks it of the same few nodes for every batch
def axes(node: Node) -> frozenset[str]:
    """Returns which of "i" and "j" the node's value depends on: whether it reads the query, and the key."""
    sides: set[str] = set()
    for part in walk(node):
        if isinstance(part, Var) and part.name in "ij":
            sides.add(part.name)
        elif isinstance(part, Lookup | Slot):
            sides.add(part.axis)
        elif isinstance(part, AnyLinks | Ahead):
            return frozenset("ij")
    return frozenset(sides)


def is_mixed(node: Node) -> bool:
    """Returns whether the node reads both the query and the key."""
    return len(axes(node)) == 2


def has_reals(node: Node, floating: Container[str]) -> bool:
    """Returns whether a real number stands anywhere in the node. `floating` names the real inputs.

    Such an expression is real. So is a choice between integers that a real number decides.
    """
    for part in walk(node):
        match part:
            case Decimal() | Product() | Function() | Arith("/") | Parameter("cap"):
                return True
            case Lookup(name) | Element(name) if name in floating:
                return True
    return False


def as_element(lookup: Lookup) -> Element:
    """Returns `x[i]` written out, as `x[b, i]`."""
    return Element(lookup.name, (ROW, Slot(lookup.axis)))


def bare_name(index: Expr) -> str:
    """Returns which of "b", "h", "i" and "j" a bare index is, and "" for any other index."""
    match index:
        case Slot(name) | Var("b" | "h" as name):
            return name
    return ""


def negate(term: Condition) -> Condition:
    """Returns `not term`, without a double negation or a negated constant."""
    if isinstance(term, Truth):
        return Truth(not term.value)
    return term.term if isinstance(term, Not) else Not(term)


def all_of(*terms: Condition) -> Condition:
    """Returns the `And` of the terms, simplified as `_connect` says."""
    return _connect(And, TRUE, terms)


def any_of(*terms: Condition) -> Condition:
    """Returns the `Or` of the terms, simplified as `_connect` says."""
    return _connect(Or, FALSE, terms)


def _connect(kind: type[And] | type[Or], neutral: Truth, terms: tuple[Condition, ...]) -> Condition:
    """Joins terms flat, and drops what a constant or a repeat settles. A dropped term no longer raises."""
    parts = (part for term in terms for part in (term.terms if isinstance(term, kind) else (term,)))
    flat = dict.fromkeys(parts)
    flat.pop(neutral, None)
    if negate(neutral) in flat:
        return negate(neutral)
    return kind(tuple(flat)) if len(flat) > 1 else next(iter(flat), neutral)
