"""Prints predicates, scores and lists of layers as text that parses to the same.

That is more than a convenience: a layer travels as its text into the torch op and into pickles. A condition
has two spellings: as a pattern, `local(8) | where(j < 4)`, and inside `where`, `i - j < 8 or j < 4`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from itertools import groupby

from attnspec.compiler import ir

_LONGEST_INNER_PERIOD = 64  # a search for every period at every layer would be quadratic


class _Binding(IntEnum):
    """How tightly an operator holds its operands, loosest first."""

    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    POWER = auto()
    ATOM = auto()


def pattern_text(pattern: ir.Condition) -> str:
    """Returns a condition as a pattern: `where(h < 4) & strided(64)`."""
    return _pattern(pattern, _Binding.OR)


def layer_text(pattern: ir.Condition) -> str:
    """Returns `pattern_text` for a whole layer, where a choice by head is written `a if h < 2 else b`."""
    match pattern:
        # The parser made `test & a | ~test & b` of it.
        case ir.Or([ir.And([test, *then]), ir.And([ir.Not(other), *otherwise])]) if then and otherwise:
            is_by_head = test == other and _fits_in_where(test) and not ir.axes(test)
            if is_by_head and not _fits_in_where(pattern):
                chosen, rest = (
                    ir.And(tuple(terms)) if terms[1:] else terms[0] for terms in (then, otherwise)
                )
                return f"{pattern_text(chosen)} if {_expression(test, _Binding.OR)} else {layer_text(rest)}"
    return pattern_text(pattern)


def expression_text(node: ir.Node) -> str:
    """Returns a number or a condition as it would stand inside `where`: `h < 4 and (i - j) % 64 == 0`."""
    return _expression(node, _Binding.CONDITIONAL)


def _fits_in_where(node: ir.Condition) -> bool:
    """Returns whether the condition holds no call of a pattern, such as `local(8)`."""
    if isinstance(node, ir.And | ir.Or):
        return all(map(_fits_in_where, node.terms))
    if isinstance(node, ir.Not):
        return _fits_in_where(node.term)
    return not isinstance(node, ir.Named | ir.AnyLinks | ir.Ahead)


def _pattern(node: ir.Condition, context: _Binding) -> str:
    """Returns the node as a pattern, in parentheses if it binds less tightly than its `context`."""
    if _fits_in_where(node):
        return f"where({expression_text(node)})"
    if isinstance(node, ir.Not):
        return "~" + _pattern(node.term, _Binding.NOT)
    if not isinstance(node, ir.And | ir.Or):
        return expression_text(node)
    symbol, binding = (" & ", _Binding.AND) if isinstance(node, ir.And) else (" | ", _Binding.OR)
    parts = []
    for is_plain, terms in groupby(node.terms, _fits_in_where):
        if is_plain:  # neighbours share one `where`
            parts.append(_pattern(type(node)(tuple(terms)), binding))
        else:
            for term in terms:
                parts.append(_pattern(term, binding))
    return symbol.join(parts) if binding >= context else f"({symbol.join(parts)})"


def _expression(node: ir.Node, context: int) -> str:
    """Returns the node's text, in parentheses if it binds less tightly than its `context`."""
    text, binding = _bare_expression(node)
    return text if binding >= context else f"({text})"


def _bare_expression(node: ir.Node) -> tuple[str, int]:
    """Returns the node's text without outer parentheses, and how tightly it binds."""
    match node:
        case ir.Const(value) | ir.Decimal(value):
            return str(value), _Binding.SIGN if str(value)[0] == "-" else _Binding.ATOM
        case ir.Checked(index):
            return _bare_expression(index)
        case ir.Arith("-", ir.Const(0), operand):
            return "-" + _expression(operand, _Binding.SIGN), _Binding.SIGN
        case ir.Arith("**", base, exponent):
            text = f"{_expression(base, _Binding.ATOM)} ** {_expression(exponent, _Binding.SIGN)}"
            return text, _Binding.POWER
        case ir.Arith("+" | "-" | "*" | "/" | "//" | "%" as op, left, right):
            binding = _Binding.SUM if op in "+-" else _Binding.PRODUCT
            return f"{_expression(left, binding)} {op} {_expression(right, binding + 1)}", binding
        case ir.Select(text=text) if text:
            return text, _Binding.ATOM
        case ir.Select(test, then, otherwise):
            text = f"{_expression(then, _Binding.OR)} if {_expression(test, _Binding.OR)}"
            return f"{text} else {expression_text(otherwise)}", _Binding.CONDITIONAL
        case ir.Compare(op, left, right):
            text = f"{_expression(left, _Binding.SUM)} {op} {_expression(right, _Binding.SUM)}"
            return text, _Binding.COMPARISON
        case ir.Not(term):
            return "not " + _expression(term, _Binding.NOT), _Binding.NOT
        case ir.And([term]) | ir.Or([term]):
            return _bare_expression(term)
        case ir.And([_, *_] as terms):
            return " and ".join([_expression(term, _Binding.AND) for term in terms]), _Binding.AND
        case ir.Or([_, *_] as terms):
            return " or ".join([_expression(term, _Binding.OR) for term in terms]), _Binding.OR
    return _atom(node), _Binding.ATOM


def _atom(node: ir.Node) -> str:
    """Returns the text of a node that never needs parentheses."""
    match node:
        case ir.Var(name) | ir.Slot(name):
            return name
        case ir.Product():
            return "qk"
        case ir.Element(name, indices):
            return f"{name}[{', '.join(map(expression_text, indices))}]"
        case ir.Function(name, operand):
            return f"{name}({expression_text(operand)})"
        case ir.Lookup(name, axis):
            return f"{name}[{axis}]"
        case ir.Truth(True) | ir.And([]):
            return "true"
        case ir.Truth(False) | ir.Or([]):
            return "false"
        case ir.Abs(operand):
            return f"abs({_bare_expression(operand)[0]})"
        case ir.Arith("ilog", operand):
            return f"ilog2({_bare_expression(operand)[0]})"
        case ir.Arith(op, left, right):
            return f"{op}({_bare_expression(left)[0]}, {_bare_expression(right)[0]})"
        case ir.Named(call):
            return call
        case ir.Ahead(term):
            return f"ahead({pattern_text(term)})"
        case ir.Top(table):
            return table
        case ir.Links(table, block, _, True):
            return f"links({table}{_keyword('block', block, ir.Const(1))}, by_slot=true)"
        case ir.Links(table, block, query_block):
            sizes = _keyword("block", block, ir.Const(1)) + _keyword("query_block", query_block, block)
            return f"links({table}{sizes})"
        case ir.Random(count, block, seed, first_head):
            keywords = _keyword("block", block, ir.Const(1)) + _keyword("seed", seed, ir.Const(0))
            keywords += _keyword("first_head", ir.Const(first_head), ir.Const(0))
            return f"random({expression_text(count)}{keywords})"
        case ir.Overflows(operation):
            return f"overflows({expression_text(operation)})"
    raise TypeError(f"cannot print {node!r}")


def top_text(count: ir.Expr, block: ir.Expr) -> str:
    """Returns the text of a `top`, which is also the name of its table."""
    return f"top({expression_text(count)}{_keyword('block', block, ir.Const(1))})"


def _keyword(name: str, value: ir.Expr, default: ir.Expr) -> str:
    """Returns ", name=value", or nothing if the value is the default."""
    return "" if value == default else f", {name}={expression_text(value)}"


def shortest_period(items: Sequence[str]) -> int:
    """Returns the least p with items[k] == items[k + p] throughout, from the Knuth-Morris-Pratt borders."""
    borders = [0]
    for item in items[1:]:
        border = borders[-1]
        while border and items[border] != item:
            border = borders[border - 1]
        borders.append(border + (items[border] == item))
    return len(items) - borders[-1]


def fold_repeats(statements: Sequence[str]) -> Iterator[str]:
    """Yields the statements in a short form, with repeats folded.

    >>> list(fold_repeats(["a", "a", "b", "a", "a", "b", "c"]))
    ['(a x2; b) x2', 'c']
    """
    start = 0
    while start < len(statements):
        period, count = _longest_repeat(statements, start)
        unit = statements[start]
        if period > 1:
            unit = f"({'; '.join(fold_repeats(statements[start : start + period]))})"
        yield unit if count == 1 else f"{unit} x{count}"
        start += period * count


def _longest_repeat(items: Sequence[str], start: int) -> tuple[int, int]:
    """Returns the period and the count of the repeat at `start` that covers the most items."""
    periods = list(range(1, min(_LONGEST_INNER_PERIOD, (len(items) - start) // 2) + 1))
    if start == 0:
        periods.append(shortest_period(items))
    best_period, best_count = 1, 1
    for period in periods:
        unit = items[start : start + period]
        count = 1
        while items[start + count * period : start + (count + 1) * period] == unit:
            count += 1
        if count > 1 and period * count > best_period * best_count:
            best_period, best_count = period, count
    return best_period, best_count
