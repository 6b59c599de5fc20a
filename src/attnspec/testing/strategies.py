"""Hypothesis strategies for pattern text, and for the shapes, padding, documents and inputs of a call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from hypothesis import strategies as st

from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Layer
from attnspec.dsl import as_layer
from attnspec.testing import score_strategy
from attnspec.testing.case import Case, DocumentStart, Padding, QueryDocument, ids_from, mask_without

HEADS = ((1, 1), (2, 1), (6, 2), (2, 2), (3, 1), (3, 3))  # 6 on 2 shows a swap that 4 on 2 hides
HEAD_DIMS = (
    (16, 16),
    (8, 8),
    (64, 64),
    (31, 31),
    (1, 1),
    (24, 7),
    (80, 80),
    (192, 128),
    (256, 256),
    (576, 512),
)

_SEEDS = st.integers(0, 9999)

# Each {s} is a size from 1 up, {k} a count from 0 up, {m} a small modulus and {op} a comparison.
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
_INPUTS = (
    "same(tag)",
    "global_tokens(tag)",
    "along(tag, local({s}))",
    "links(table)",
    "links(table, block={s})",
    "links(table, block={s}, query_block={s})",
)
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
_NEAREST = ("nearest({m})", "nearest({m}, dilation=2)", "nearest({m} + 1, stride=3)")
_ALONG = ("local({m})", "window({m}, 0)", "chunked({m}, shift=1)", "strided({m})", "where(i + j {op} n)")
_GRIDS = ("grid y={m} + 3, x={m} * 2", "grid t={m}, y={m}, x={m} + 1")
_AXES = ("same(y)", "same(x)", "where(y[i] < 0 or y[j] < 0)", "where(abs(x[i] - x[j]) {op} y[i] - y[j])")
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
_OPTIONS = (("softcap=50", "softcap=1.5"), ("scale=0.25", "scale=1"), ("alibi",), ("sink_logits",))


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
    max_terms: int = 4,
    max_size: int = 20,
) -> str:
    """The text of a one-layer file that parses, and that evaluates without error at any length.

    `causal=None` draws both directions. Each other switch, when off, leaves that part of the language
    out: `inputs` (the per-token `tag` and the links `table`), `options` (`with …`), `per_head` (`h`;
    `random` also differs by head), `unstructured` (conditions that are written to need a bit mask) and
    `grids` (of up to 150 tokens). Windows, strides and blocks go up to about `max_size`.

    `cross` gives a `cross` file. `indexed` adds `b` and inputs with any indices to the conditions, and
    `scores` gives most layers a `with score`. Neither raises on the inputs of `inputs()` or of a `Case`.
    `run_time` adds one or two terms that kernels follow: `top`, `random` or `links`, also by slot.
    """
    if cross and causal:
        raise ValueError("got cross=True and causal=True; a cross file is not causal")
    causal = not (cross or draw(st.booleans())) if causal is None else causal
    conditions: list[tuple[str, ...]] = [_RANGES, _FILTERS, _CLASSES, _BANDS]
    conditions += [_UNSTRUCTURED] * unstructured + [_PER_HEAD] * per_head
    conditions += [_TAGGED] * inputs + [_LENGTH] * (not causal)
    calls: list[tuple[str, ...]] = [_BUILT_IN, _BUILT_IN, _BUILT_IN]
    calls += [_INPUTS] * inputs + [_RANDOM] * random + [_NEAREST] * (not causal)
    if indexed:
        forms = [
            each if per_head else score_strategy.without_heads(each) for each in (_INDEXED, _INDEXED_CALLS)
        ]
        conditions += [forms[0]] * 4
        calls += [forms[1]]
    if cross:  # an axis as long as the queries may be too short for an index from the keys
        conditions = [tuple(form for form in forms if "mark[" not in form) for forms in conditions]
    blanks: dict[str, st.SearchStrategy[object]] = {
        "s": st.integers(1, max_size),
        "k": st.integers(0, max_size),
        "m": st.integers(2, 5),
        "op": st.sampled_from(["<", "<=", "==", "!=", ">=", ">"]),
    }

    def filled(kinds: Sequence[tuple[str, ...]]) -> str:
        text, *rest = draw(st.sampled_from(draw(st.sampled_from(kinds)))).split("{")
        for part in rest:
            blank, _, after = part.partition("}")
            text += f"{draw(blanks[blank])}{after}"
        return text

    grid = (
        filled([_GRIDS]) + draw(st.sampled_from(["", " from 3"]))
        if grids and draw(st.integers(0, 2)) == 2
        else ""
    )

    def window() -> str:
        axes = [axis for axis in "tyx" if f"{axis}=" in grid and draw(st.integers(0, 5)) < 5]
        sides = (f"along({axis}, {filled([_NEAREST, _ALONG])})" for axis in axes)
        return f"({' & '.join(sides)})" if axes else filled([_AXES])

    def condition(terms: int) -> str:
        if terms == 1:
            return filled(conditions)
        joint = draw(st.sampled_from(["or", "and", "and not", "or not"]))
        return f"{filled(conditions)} {joint} ({condition(terms - 1)})"

    def pattern(terms: int) -> str:
        sign = "~" if draw(st.integers(0, 5)) == 5 else ""
        if terms == 1 and grid and draw(st.integers(0, 2)) < 2:
            return sign + (window() if draw(st.integers(0, 3)) < 3 else filled([_AXES]))
        if terms == 1 and not draw(st.booleans()):
            return sign + filled(calls)
        if terms == 1 or draw(st.integers(0, 5)) == 5:
            return f"{sign}where({condition(terms)})"
        left = draw(st.integers(1, terms - 1))
        return f"{sign}({pattern(left)} {draw(st.sampled_from('||&'))} {pattern(terms - left)})"

    text = pattern(draw(st.integers(1, max_terms)))
    if run_time:
        links: list[tuple[str, ...]] = [_TOPS, _TOPS]
        links += [_TOPS_PER_HEAD] * per_head + [_TABLES] * 2 * inputs + [_RANDOM] * random
        terms = [text] * (draw(st.integers(0, 4)) < 4)
        for _ in range(draw(st.integers(1, 2))):
            terms.append(filled(links) + (f" & {filled([_WITHIN])}" if draw(st.integers(0, 2)) == 2 else ""))
        text = " | ".join(draw(st.permutations(terms)))
    if not causal and "local" in text:
        text = text.replace("causal", "where(j <= i)")  # the language refuses the two together
    if causal and ahead and draw(st.integers(0, 5)) == 5:
        text += f" | ahead({pattern(draw(st.integers(1, 2)))})"
    chosen = []
    if options and draw(st.booleans()):
        chosen = [draw(st.sampled_from(spellings)) for spellings in _OPTIONS if draw(st.booleans())]
    if scores and draw(st.integers(0, 4)) < 4:
        chosen.append(f"score = {draw(score_strategy.scores(inputs=inputs, per_head=per_head))}")
    text += f" with {', '.join(chosen)}" if chosen else ""
    if cross:  # each side has inputs of its own, but for the tag of `same` and the like
        text = re.sub(r"\b(\w\w+)\[((?:[bh], )*i)\]", r"query_\1[\2]", text)
    names = [name for name in ("tag", "table", "picks") if name in text] + re.findall(r"(\w\w+)\[", text)
    header = ["cross" if cross else "bidirectional"] * (not causal) + [grid] * bool(grid)
    return "; ".join([*header, *(f"input {name}" for name in dict.fromkeys(names)), text])


def lengths(max_length: int = 80) -> st.SearchStrategy[int]:
    """Lengths from 1 up, often beside a multiple of 16."""
    edges = [edge + step for edge in range(16, max_length, 16) for step in (-1, 0, 1)]
    anywhere = st.integers(1, max_length)
    return anywhere | st.sampled_from(edges) if edges else anywhere


@st.composite
def _padding(draw: st.DrawFn, batch: int, length: int) -> tuple[Padding, ...]:
    spans = []
    for row in range(batch if length else 0):
        kind = draw(st.sampled_from(["left", "right", "none", "holes", "left", "both", "all"]))
        if kind in ("left", "both"):
            spans.append((row, 0, draw(st.integers(1, max(length * 2 // 3, 1)))))
        if kind in ("right", "both"):
            spans.append((row, length - draw(st.integers(1, max(length // 2, 1))), length))
        if kind == "holes":
            starts = draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=4, unique=True))
            spans += [(row, at, min(at + draw(st.integers(1, 5)), length)) for at in sorted(starts)]
        if kind == "all":
            spans.append((row, 0, length))
    return tuple(spans)


def _starts(batch: int, length: int) -> st.SearchStrategy[tuple[DocumentStart, ...]]:
    if length < 2 or not batch:
        return st.just(())
    start = st.tuples(st.integers(0, batch - 1), st.integers(1, length - 1))
    return st.lists(start, min_size=1, max_size=3 * batch).map(lambda starts: tuple(sorted(set(starts))))


@st.composite
def _query_documents(draw: st.DrawFn, case: Case) -> tuple[tuple[QueryDocument, ...], int]:
    """Runs of queries in any order, some with no keys, and how many slots they take."""
    runs, count = [], 1
    for row in range(case.batch):
        starts = [0, *(slot for at, slot in case.documents if at == row)]
        sizes = [*(stop - start for start, stop in pairwise([*starts, case.length])), 2]
        slot = 0
        for number in draw(st.permutations(range(len(sizes)))):
            keys = sizes[number]
            size = draw(st.sampled_from([keys, 1, 0, keys + 3]) | st.integers(1, keys))
            runs += [(row, slot, number)] * (size > 0)
            slot += size
        count = max(count, slot)
    return tuple(runs), count


def attention_masks(batch: int, length: int) -> st.SearchStrategy[Bools | None]:
    """None, or (batch, length) with each row padded left, right, in holes, wholly or not at all."""
    return st.none() | _padding(batch, length).map(lambda spans: mask_without(spans, batch, length))


def document_ids(batch: int, length: int) -> st.SearchStrategy[Ints | None]:
    """None, or (batch, length) with a few documents a row."""
    return st.none() | _starts(batch, length).map(lambda starts: ids_from(starts, batch, length))


def inputs(
    layer: Layer | str, batch: int, length: int, heads: int = 1, kv_heads: int = 1, queries: int | None = None
) -> st.SearchStrategy[dict[str, Any]]:
    """An array for each input that the layer's pattern or score reads, in any shape that it may have."""
    parsed = as_layer(layer)
    return _SEEDS.map(
        lambda seed: synthetic_inputs(
            parsed, batch, length, heads, kv_heads, seed, scores=True, queries=queries
        )
    )


@st.composite
def cases(
    draw: st.DrawFn,
    *,
    max_length: int = 80,
    max_batch: int = 3,
    heads: Sequence[tuple[int, int]] = HEADS,
    head_dims: Sequence[tuple[int, int]] = HEAD_DIMS,
    dtypes: Sequence[str] = ("float32",),
    padding: bool = True,
    documents: bool = True,
    fewer_queries: bool = True,
    dropout: bool = False,
    cross: bool = False,
    own_queries: bool = False,
) -> Case:
    """A call that fits any layer. `heads` lists (query, KV) counts, and `head_dims` (key, value) sizes.

    `own_queries` gives some cases a `query_mask`, and with `documents` also `query_document_ids`. `cross`
    draws the number of queries freely, and their padding and documents where the keys may have some.
    """

    def sometimes(allowed: bool, one_in: int) -> bool:
        return allowed and draw(st.integers(1, one_in)) == one_in

    length, batch = draw(lengths(max_length)), draw(st.integers(1, max_batch))
    query_heads, kv_heads = draw(st.sampled_from(heads))
    head_dim, value_dim = draw(st.sampled_from(head_dims))
    case = Case(
        length,
        queries=draw(st.integers(1, length - 1)) if sometimes(fewer_queries and length > 1, 4) else None,
        batch=batch,
        heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=draw(st.sampled_from(dtypes)),
        padding=draw(_padding(batch, length)) if sometimes(padding, 2) else (),
        documents=draw(_starts(batch, length)) if sometimes(documents, 3) else (),
        dropout_p=draw(st.sampled_from([0.1, 0.5])) if sometimes(dropout, 4) else 0.0,
        strided=sometimes(True, 3),
        seed=draw(_SEEDS),
    )
    if not (cross or sometimes(own_queries, 2)):
        return case
    if sometimes(documents, 2) or (cross and case.documents):
        case = replace(case, documents=case.documents or draw(_starts(batch, length)))
        runs, count = draw(_query_documents(case))
        case = replace(case, query_documents=runs or ((0, 0, 0),))
    else:
        count = draw(lengths(max_length) | st.just(length))
    if sometimes(padding or not cross, 2) or not (cross or case.query_documents):
        case = replace(case, query_padding=draw(_padding(batch, count)))
    return replace(case, queries=None if count == length else count)
