"""A hypothesis strategy for the text of a score."""

from __future__ import annotations

import re

from hypothesis import strategies as st

# Each {x} is a smaller expression, {t} a test, {s} a size from 1 up and {d} a decimal. They are kept finite.
_WHOLE = (
    "qk + {x}",
    "{x}",
    "qk * {x}",
    "qk + {x} - {x}",
    "qk + {x} if {t} else -inf",
    "qk + {x} + (-inf if {t} else 0)",
    "qk + log(max({x} + qk, 0))",
)
_STEPS = (
    "{x} + {x}",
    "{x} - {x}",
    "{x} * {x}",
    "-{x}",
    "abs({x})",
    "min({x}, {x})",
    "max({x}, {x})",
    "clamp({x}, -{d}, {d})",
    "tanh({x})",
    "sigmoid({x})",
    "exp(min({x}, 2))",
    "log(0.5 + abs({x}))",
    "sqrt(abs({x}) + {d})",
    "{x} / {s}",
    "{x} / (1 + abs({x}))",
    "{d} / (qk + {x})",
    "{x} // {d}",
    "{x} % {d}",
    "qk % (1 + abs({x}))",
    "{x} ** 2",
    "(1.5 + tanh({x})) ** -3",
    "0.5 ** abs({x})",
    "(0.5 + abs({x})) ** tanh({x})",
    "{x} if {t} else {x}",
)
_TESTS = (
    "{x} < {x}",
    "{x} >= {d}",
    "{x} == {x}",
    "qk > 0 and not {x} > 1",
    "{x} != 0 or i == j",
    "i - j < {s}",
    "(i + j) % 3 != 1",
    "h == 1 or j > {s}",
)
_NUMBERS = (
    "qk",
    "qk",
    "{d}",
    "(i - j) / {s}",
    "min(abs(i - j), 3)",
    "i % 3",
    "j // {s} % 2",
    "log(i + 2)",
    "2.0 ** -h",
    "b",
)
# Inputs are floating, but for those that an index reads.
_READS = (
    "relative[h, clamp(i - j, -7, 7) + 7]",
    "far[abs(i - j)]",
    "gate[b, h, i]",
    "gate[b, h, j]",
    "pair[b, h, i, j]",
    "slope[h]",
    "temperature[h, i]",
    "weight[j]",
    "weight[i]",
    "coarse[b, i // {s}, j // {s}]",
    "learned[h, bucket[min(abs(i - j), {s})]]",
    "learned[h, code[i, j]] + code[i, j] // 2",
    "mix[kind[i], kind[j]] * (kind[j] % 3)",
    "relative[h, i - j] if 0 <= i - j < 9 else 0",
)


@st.composite
def scores(draw: st.DrawFn, *, inputs: bool = True, per_head: bool = True, depth: int = 2) -> str:
    """What may follow `with score =`, in parentheses."""

    def filled(forms: tuple[str, ...], depth: int) -> str:
        form = draw(st.sampled_from(forms if per_head else without_heads(forms)))
        return re.sub(r"{(\w)}", lambda blank: fill(blank[1], depth), form)

    def fill(blank: str, depth: int) -> str:
        if blank == "s":
            return str(draw(st.integers(1, 12)))
        if blank == "d":
            return draw(st.sampled_from(["0.5", "0.3", "1.0", "2.5"]))
        if blank == "t":
            return f"({filled(_TESTS, min(depth, 1))})"
        if depth and draw(st.integers(0, 3)):
            return f"({filled(_STEPS, depth - 1)})"
        return f"({filled(_READS if inputs and draw(st.booleans()) else _NUMBERS, 0)})"

    return f"({filled(_WHOLE, depth)})"


def without_heads(forms: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(form for form in forms if not re.search(r"\bh\b", form))
