"""Conditions mean what Python says they do, errors included, to the reference and to the planner."""

import ast

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnspec
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.simplify.liveness import head_classes, may_be_seen
from tests.compiler.coverage import plan_of, times_covered
from tests.modes import examples

SMALL = st.integers(-3, 9).map("({})".format)
HUGE = st.sampled_from([2**31, 2**53 + 1, 2**59, 2**62, 2**63 - 1, -(2**62)]).map("({})".format)
VARIABLES = st.sampled_from(["i", "j", "i", "j", "(i - j)", "(i + j)", "h", "x[i]", "x[j]"])
ORDERS = st.sampled_from(["<", "<=", "==", "!=", ">=", ">"])


def grow(inner):
    return st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%", "*", "**"]), st.integers(1, 6)),
        st.builds("(2 ** {})".format, inner),
        st.builds("abs({})".format, inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
        st.builds("({} if {} {} {} else {})".format, inner, VARIABLES, ORDERS, inner, inner),
    )


def conditions(*leaves):
    number = st.recursive(st.one_of(VARIABLES, VARIABLES, SMALL, *leaves), grow, max_leaves=4)
    comparison = st.builds("{} {} {}".format, number, ORDERS, number)
    joined = st.sampled_from(["({} and {})", "({} or {})", "({} and not {})"])
    return st.recursive(comparison, lambda inner: st.builds(str.format, joined, inner, inner), max_leaves=3)


def fit(value):
    if isinstance(value, float) or not -(2**63) <= value < 2**63:
        raise OverflowError
    return value


def power(base, exponent):
    if exponent < 0 or (abs(base) > 1 and exponent > 64):
        raise OverflowError
    return base**exponent


class CheckEachStep(ast.NodeTransformer):
    def visit_BinOp(self, node):
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow):
            node = ast.Call(ast.Name("power", ast.Load()), [node.left, node.right], [])
        return ast.Call(ast.Name("fit", ast.Load()), [node], [])

    def visit_Call(self, node):
        return ast.Call(ast.Name("fit", ast.Load()), [self.generic_visit(node)], [])


def python_mask(condition, causal, x, h):
    tree = ast.fix_missing_locations(CheckEachStep().visit(ast.parse(condition, mode="eval")))
    code, n = compile(tree, "<condition>", "eval"), len(x)
    names = {"fit": fit, "power": power, "x": x, "h": h, "n": n}
    return [
        [(j <= i or not causal) and eval(code, names, {"i": i, "j": j}) for j in range(n)] for i in range(n)
    ]


def tokens(values):
    return st.lists(values, min_size=1, max_size=24).flatmap(lambda x: st.sampled_from([x, sorted(x)]))


@settings(max_examples=examples(250))
@given(st.data(), st.booleans(), st.booleans())
def test_conditions_evaluate_as_in_python(data, causal, huge):
    condition = data.draw(conditions(*[HUGE] * huge, *[st.just("n")] * (not causal)))
    x = data.draw(tokens(st.integers(-(2**63), 2**63 - 1) if huge else st.integers(-3, 9)))
    text = f"{'' if causal else 'bidirectional;'} input x; where({condition})"
    n, arrays = len(x), {"inputs": {"x": x}}
    try:
        expected = [python_mask(condition, causal, x, head) for head in range(2)]
    except (ZeroDivisionError, OverflowError):
        with pytest.raises(attnspec.PatternError):
            plan_of(text, n, heads=2, **arrays)
        with pytest.raises(attnspec.PatternError):
            [attnspec.mask(text, n, head, **arrays) for head in range(2)]
        return
    np.testing.assert_array_equal([attnspec.mask(text, n, head, **arrays) for head in range(2)], expected)
    np.testing.assert_array_equal(times_covered(plan_of(text, n, heads=2, **arrays), n, n)[0], expected)
    if causal:
        layer = attnspec.parse(text)[0]
        alive = may_be_seen(*head_classes([(layer, 2)], 1), read_sequence(layer, n, **arrays).keys, n // 2)
        assert alive[np.any(expected, axis=0)[n // 2 :].any(axis=0)].all()


@pytest.mark.parametrize(
    "condition, message",
    [
        ("i % j == 0", "division by zero in `i % j` at i=0, j=0"),
        ("8 // (i - j - 3) > 0", "division by zero"),
        ("2 ** (j - 1) > 0", "a negative power"),
        ("2 ** (i - j) > 0", "overflow of 64 bits"),
        ("i * 2 ** 60 > j", "overflow of 64 bits"),
    ],
)
def test_an_error_names_its_cause_and_pair(condition, message):
    for make in (plan_of, attnspec.mask):
        with pytest.raises(attnspec.PatternError, match=message):
            make(f"where({condition})", 70)


@pytest.mark.parametrize("condition", ["j > 0 and i % j == 0", "8 // (i - j + 1) > 1", "j + 2 ** 62 > i"])
def test_what_is_not_evaluated_does_not_raise(condition):
    mask = python_mask(condition, True, [0] * 70, 0)
    np.testing.assert_array_equal(times_covered(plan_of(f"where({condition})", 70), 70, 70)[0, 0], mask)
