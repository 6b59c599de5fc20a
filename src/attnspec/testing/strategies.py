"""`patterns`: the hypothesis strategy that draws pattern text from the whole language.

Text is made from **forms**: fragments of the language with blanks, so that "local({s})" may become
"local(7)". The tables below list the forms by kind. A kind is drawn first and then one of its forms, so a
kind that is listed twice is drawn twice as often. `call_strategies.py` draws the calls.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hypothesis import strategies as st

Forms = tuple[str, ...]  # of one kind

# In a pattern, {s} is a size from 1 up, {k} a count from 0 up, {m} a small modulus and {op} a comparison.
_BUILT_IN = (
    "local({s})",
    "global",
    "sinks({s})",
    "strided({s})",
    "chunked({s})",
    "chunked({s}, shift={k})",
    "window({k}, {k})",
    "local({s}, dilation={m})",
    "fixed({m} + 3, {m} - 1)",
    "global_tokens({m})",
    "causal",
    "full",
)
# Conditions for `where`, by the kind of plan that they lead to.
_RANGES = (
    "i - j {op} {k}",
    "j {op} {k}",
    "j + {s} > i",
    "abs(i - j) {op} {k}",
    "{m} * j {op} i + {k}",
    "j // {s} {op} i // {s}",
    "i + j {op} {s} + {s}",
    "i - {s} <= j < i - {k} + {s}",
    "max(j, {k}) {op} min(i, {s})",
    "(j - i) // {m} {op} -{m}",
    "j {op} i % {s}",
)
_FILTERS = ("i {op} {k}", "i % {m} {op} 1", "j % {m} {op} 1", "j // {m} % 2 == 0", "j in ({k}, {k}, {k})")
_CLASSES = (
    "i % 4 == j % 4",
    "i % {m} == j % {m}",
    "i % {m} != j % {m}",
    "(i + j) % {m} == 0",
    "(i - j) % {m} != 1",
    "i // {s} == j % {s}",
)
_BANDS = (
    "(i - j) % {s} < {m}",
    "(i - j) % ({s} + 20) {op} {k}",
    "(i - j) // {m} % {m} == 0",
    "abs(i % {s} - j % {s}) <= {m}",
    "abs(i // 8 - j // 8) < {m} and abs(i % 8 - j % 8) < {m}",
)
_WINDOWS = (
    "(i - j) ** 2 % ({s} + 3) < {m}",
    "ilog2(abs(i - j) + 1) % 2 == 0",
    "(i // 8 - j // 8) ** 2 + (i % 8 - j % 8) ** 2 < {s}",
)
_UNSTRUCTURED = ("(i * j) % 7 {op} {m}", "(i + j ** 2) % {m} == 0", "i % (j + 1) == 0")
_PER_HEAD = ("h {op} 1", "h in (0, 3)", "h % 2 == 0", "i - j < {s} * (h + 1)", "(i - j) % (h + 1) == 0")
_LENGTH = ("j >= n - {s}", "i >= n - {s}", "i + j {op} n - 1", "j {op} n // 2")
_TAGGED = (
    "tag[j] != 0",
    "tag[i] {op} 1",
    "tag[i] {op} tag[j]",
    "i - j <= tag[i] * {m}",
    "j + tag[j] {op} i",
    "abs(tag[i] - tag[j]) <= {k}",
)
# Calls that read the per-token input `tag`, or the links in `table`.
_INPUTS = (
    "same(tag)",
    "global_tokens(tag)",
    "along(tag, local({s}))",
    "links(table)",
    "links(table, block={s})",
    "links(table, block={s}, query_block={s})",
)
# Conditions, and then calls, on inputs with any indices.
_INDEXED = (
    "i - j < width[h]",
    "(i - j) % step[h] == 0",
    "keep[b, h, i // {s}, j // {s}] != 0",
    "shown[b, i, j] != 0",
    "group[b, h, i] {op} group[b, h, j]",
    "offset[h, min(abs(i - j), {k})] {op} 1",
    "abs(i - j) <= span[h, i]",
    "allow[sort[i], sort[j]] != 0",
    "j < prefix[b]",
    "mark[b, j // {m}] {op} mark[b, i]",
    "i - j < {s} * (b + 1)",
)
_INDEXED_CALLS = ("local(width[h])", "strided(step[h])", "chunked(step[h])", "sinks(prefix[b])")
# Windows on a line or on an axis of a grid; the grids; and patterns on their coordinates.
_NEAREST = ("nearest({m})", "nearest({m}, dilation=2)", "nearest({m} + 1, stride=3)")
_ALONG = ("local({m})", "window({m}, 0)", "chunked({m}, shift=1)", "strided({m})", "where(i + j {op} n)")
_GRIDS = ("grid y={m} + 3, x={m} * 2", "grid t={m}, y={m}, x={m} + 1")
_AXES = ("same(y)", "same(x)", "where(y[i] < 0 or y[j] < 0)", "where(abs(x[i] - x[j]) {op} y[i] - y[j])")
# Links that kernels follow at run time, and what they may be confined to.
_RANDOM = ("random({m})", "random({m}, block={s})", "random(1, block={m}, seed={k})")
_TOPS = ("top({m}, block={m})", "top(1, block={s})", "top({k})", "top({m}, block={s})")
_TOPS_PER_HEAD = ("top(h, block={m})", "top(2, block={m} + h % 2)")
_TABLES = (
    "links(picks, by_slot=true)",
    "links(picks, block={s}, by_slot=true)",
    "links(table, block={s}, query_block=1)",
    "links(table, block={m}, by_slot=true)",
    "links(table, block={s})",
)
_WITHIN = ("~local({s})", "~sinks({s})", "local({s} + 20)", "where(j {op} {k})", "where(j // {m} % 2 == 0)")
# The spellings of each option.
_OPTIONS = (("softcap=50", "softcap=1.5"), ("scale=0.25", "scale=1"), ("alibi",), ("sink_logits",))

# In a score, {x} is a smaller expression, {t} a test, {s} a size from 1 up and {d} a decimal. The steps are
# written so as to stay finite.
_WHOLE_SCORES = (
    "qk + {x}",
    "{x}",
    "qk * {x}",
    "qk + {x} - {x}",
    "qk + {x} if {t} else -inf",
    "qk + {x} + (-inf if {t} else 0)",
    "qk + log(max({x} + qk, 0))",
)
_SCORE_STEPS = (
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
    "erf({x})",
    "{x} / (1 + ilog2(abs(i - j) + 1))",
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
_SCORE_TESTS = (
    "{x} < {x}",
    "{x} >= {d}",
    "{x} == {x}",
    "qk > 0 and not {x} > 1",
    "{x} != 0 or i == j",
    "i - j < {s}",
    "(i + j) % 3 != 1",
    "h == 1 or j > {s}",
)
_SCORE_NUMBERS = (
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
_SCORE_READS = (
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
def patterns(
    draw: st.DrawFn,
    *,
    causal: bool | None = None,
    cross: bool = False,
    inputs: bool = True,
    options: bool = True,
    per_head: bool = True,
    random: bool = True,
    ahead: bool = True,
    unstructured: bool = True,
    grids: bool = True,
    indexed: bool = False,
    scores: bool = False,
    run_time: bool = False,
    bits: bool = False,
    max_terms: int = 4,
    max_size: int = 20,
) -> str:
    """Draws the text of a one-layer file that parses, and that evaluates without error at any length.

    That holds on the inputs that `inputs()` or a `Case` makes up. Each switch allows a part of the language.

    Args:
        causal: The direction. None draws both.
        cross: Makes it a `cross` file, which cannot be causal.
        inputs: The per-token input `tag`, and tables of links.
        options: `with softcap`, `scale`, `alibi` and `sink_logits`.
        per_head: `h`. Note that `random` also differs by head.
        random: Links from `random`.
        ahead: `ahead`, in a causal file.
        unstructured: Conditions that are written to need a bit mask.
        grids: Grids of up to 150 tokens.
        indexed: `b`, and inputs with any indices, in conditions.
        scores: Gives most layers a `with score`.
        run_time: Adds one or two terms that kernels follow: `top`, `random` or `links`, also by slot.
        bits: Gives most layers `key_bits` or `value_bits`.
        max_terms: The most terms that `|` and `&` join.
        max_size: About the largest window, stride or block.

    >>> from attnspec import parse
    >>> from hypothesis import find
    >>> text = find(patterns(causal=False, max_terms=1), lambda text: True)
    >>> parse(text).causal
    False
    """
    if cross and causal:
        raise ValueError("got cross=True and causal=True; a cross file is not causal")
    if causal is None:
        causal = not (cross or draw(st.booleans()))
    conditions = _allowed(
        (True, [_RANGES, _FILTERS, _CLASSES, _BANDS]),
        (unstructured, [_UNSTRUCTURED, _WINDOWS]),
        (per_head, [_PER_HEAD]),
        (inputs, [_TAGGED]),
        (not causal, [_LENGTH]),
        (indexed, 4 * [_usable(_INDEXED, per_head)]),
    )
    if cross:  # an axis as long as the queries may be too short for an index from the keys
        conditions = [tuple(form for form in forms if "mark[" not in form) for forms in conditions]
    calls = _allowed(
        (True, 3 * [_BUILT_IN]),
        (inputs, [_INPUTS]),
        (random, [_RANDOM]),
        (not causal, [_NEAREST]),
        (indexed, [_usable(_INDEXED_CALLS, per_head)]),
    )
    writer = _PatternWriter(draw, conditions, calls, max_size)
    if grids and writer.one_in(3):
        writer.grid = writer.fill(_GRIDS) + draw(st.sampled_from(["", " from 3"]))

    text = writer.pattern(draw(st.integers(1, max_terms)))
    if run_time:
        links = _allowed(
            (True, 2 * [_TOPS]), (per_head, [_TOPS_PER_HEAD]), (inputs, 2 * [_TABLES]), (random, [_RANDOM])
        )
        text = writer.with_links(text, links)
    if not causal and "local" in text:
        text = text.replace("causal", "where(j <= i)")  # the language refuses the two together
    if causal and ahead and writer.one_in(6):
        text += f" | ahead({writer.pattern(draw(st.integers(1, 2)))})"
    settings = []
    if options and draw(st.booleans()):
        settings = [draw(st.sampled_from(spellings)) for spellings in _OPTIONS if draw(st.booleans())]
    if scores and not writer.one_in(5):
        settings.append(f"score = {draw(_scores(inputs, per_head))}")
    for name in ("key_bits", "value_bits") if bits else ():
        if not writer.one_in(4):
            settings.append(f"{name}={draw(st.sampled_from([8, 4]))}")
    if settings:
        text += f" with {', '.join(settings)}"
    if cross:  # `x[i]` becomes `query_x[i]`: each side has its own inputs, except in `same` and the like
        text = re.sub(r"\b(\w\w+)\[((?:[bh], )*i)\]", r"query_\1[\2]", text)

    lines = []
    if not causal:
        lines.append("cross" if cross else "bidirectional")
    if writer.grid:
        lines.append(writer.grid)
    names = [name for name in ("tag", "table", "picks") if name in text] + re.findall(r"(\w\w+)\[", text)
    return "; ".join([*lines, *(f"input {name}" for name in dict.fromkeys(names)), text])


def _allowed(*choices: tuple[bool, Sequence[Forms]]) -> list[Forms]:
    """Returns the kinds of form whose switch is on."""
    return [forms for is_on, kinds in choices if is_on for forms in kinds]


def _usable(forms: Forms, per_head: bool) -> Forms:
    """Returns the forms, but unless `per_head` only those with no `h`."""
    return tuple(form for form in forms if per_head or not re.search(r"\bh\b", form))


def _fill_blanks(form: str, text_for: Callable[[str], object]) -> str:
    """Returns the form with each blank filled, from left to right. `text_for` takes the blank's name."""
    return re.sub(r"{(\w+)}", lambda blank: str(text_for(blank[1])), form)


@dataclass
class _PatternWriter:
    """Draws the parts of one pattern. Hypothesis shrinks each draw towards the simpler part."""

    draw: st.DrawFn
    conditions: list[Forms]  # the kinds that may stand in `where`
    calls: list[Forms]
    max_size: int
    grid: str = ""  # the file's `grid` line, if it has one

    def one_in(self, count: int) -> bool:
        return self.draw(st.integers(0, count - 1)) == count - 1

    def fill(self, *kinds: Forms) -> str:
        """Returns a form of one of these kinds, with its blanks filled."""
        blanks: dict[str, st.SearchStrategy[object]] = {
            "s": st.integers(1, self.max_size),
            "k": st.integers(0, self.max_size),
            "m": st.integers(2, 5),
            "op": st.sampled_from(["<", "<=", "==", "!=", ">=", ">"]),
        }
        form = self.draw(st.sampled_from(self.draw(st.sampled_from(kinds))))
        return _fill_blanks(form, lambda blank: self.draw(blanks[blank]))

    def pattern(self, terms: int) -> str:
        sign = "~" if self.one_in(6) else ""
        if terms == 1 and self.grid and not self.one_in(3):
            return sign + (self.fill(_AXES) if self.one_in(4) else self.grid_window())
        if terms == 1 and not self.draw(st.booleans()):
            return sign + self.fill(*self.calls)
        if terms == 1 or self.one_in(6):
            return f"{sign}where({self.condition(terms)})"
        left_terms = self.draw(st.integers(1, terms - 1))
        left = self.pattern(left_terms)
        operator = self.draw(st.sampled_from("||&"))
        return f"{sign}({left} {operator} {self.pattern(terms - left_terms)})"

    def condition(self, terms: int) -> str:
        if terms == 1:
            return self.fill(*self.conditions)
        operator = self.draw(st.sampled_from(["or", "and", "and not", "or not"]))
        return f"{self.fill(*self.conditions)} {operator} ({self.condition(terms - 1)})"

    def grid_window(self) -> str:
        """Returns a window along most of the grid's axes."""
        axes = [axis for axis in "tyx" if f"{axis}=" in self.grid and not self.one_in(6)]
        sides = [f"along({axis}, {self.fill(_NEAREST, _ALONG)})" for axis in axes]
        return f"({' & '.join(sides)})" if sides else self.fill(_AXES)

    def with_links(self, pattern: str, kinds: list[Forms]) -> str:
        """Returns the union of one or two terms of links and, most times, the pattern."""
        terms = [] if self.one_in(5) else [pattern]
        for _ in range(self.draw(st.integers(1, 2))):
            links = self.fill(*kinds)
            terms.append(f"{links} & {self.fill(_WITHIN)}" if self.one_in(3) else links)
        return " | ".join(self.draw(st.permutations(terms)))


@st.composite
def _scores(draw: st.DrawFn, inputs: bool, per_head: bool) -> str:
    """Draws what may follow `with score =`, in parentheses."""

    def fill(forms: Forms, depth: int) -> str:
        """Returns one of the forms, whose blanks may nest `depth` more steps."""
        form = draw(st.sampled_from(_usable(forms, per_head)))
        return f"({_fill_blanks(form, lambda blank: text_for(blank, depth))})"

    def text_for(blank: str, depth: int) -> object:
        if blank == "s":
            return draw(st.integers(1, 12))
        if blank == "d":
            return draw(st.sampled_from(["0.5", "0.3", "1.0", "2.5"]))
        if blank == "t":
            return fill(_SCORE_TESTS, min(depth, 1))
        if depth and draw(st.integers(0, 3)):
            return fill(_SCORE_STEPS, depth - 1)
        return fill(_SCORE_READS if inputs and draw(st.booleans()) else _SCORE_NUMBERS, 0)

    return fill(_WHOLE_SCORES, 2)
