"""The hypothesis strategies that draw calls: a whole `Case`, or its lengths, masks, ids and inputs.

Users draw from them in their own tests, and `tasks.py` does so with `draw`. `strategies.py` draws patterns.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import hypothesis
import numpy as np
from hypothesis import strategies as st

from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Layer
from attnspec.dsl import as_layer
from attnspec.testing.case import (
    Case,
    DocumentStart,
    Fork,
    Inputs,
    Padding,
    QueryDocument,
)

Value = TypeVar("Value")

# The numbers of query heads and of KV heads. 6 on 2 shows a swap that 4 on 2 hides.
HEADS = ((1, 1), (2, 1), (6, 2), (2, 2), (3, 1), (3, 3))
# The sizes of a key and of a value.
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


def lengths(max_length: int = 80) -> st.SearchStrategy[int]:
    """Draws lengths from 1 to `max_length`, often beside a multiple of 16, where a tile may end.

    >>> from hypothesis import find
    >>> find(lengths(20), lambda length: length > 19)
    20
    """
    edges = [edge + step for edge in range(16, max_length, 16) for step in (-1, 0, 1)]
    anywhere = st.integers(1, max_length)
    return anywhere | st.sampled_from(edges) if edges else anywhere


def attention_masks(batch: int, length: int) -> st.SearchStrategy[Bools | None]:
    """Draws None, or a mask of (batch, length) with each row padded left, right, in holes, wholly or not.

    >>> from hypothesis import find
    >>> find(attention_masks(1, 3), lambda mask: mask is not None).shape
    (1, 3)
    """
    return st.none() | _padding(batch, length).map(
        lambda spans: Case(length, batch=batch, padding=spans).attention_mask
    )


def document_ids(batch: int, length: int) -> st.SearchStrategy[Ints | None]:
    """Draws None, or ids of (batch, length) with a few documents in a row.

    >>> from hypothesis import find
    >>> find(document_ids(1, 3), lambda ids: ids is not None).shape
    (1, 3)
    """
    return st.none() | _document_starts(batch, length).map(
        lambda starts: Case(length, batch=batch, documents=starts).document_ids
    )


def inputs(
    layer: Layer | str, batch: int, length: int, heads: int = 1, kv_heads: int = 1, queries: int | None = None
) -> st.SearchStrategy[Inputs]:
    """Draws an array for each input that the layer reads, in any shape that a call of these sizes allows.

    `length` counts the keys, and `queries` is as many if it is None.

    >>> from hypothesis import find
    >>> find(inputs("input part; same(part)", 1, 5), lambda arrays: True)["part"].shape
    (1, 5)
    """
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
    trees: bool = False,
) -> Case:
    """Draws a `Case`: the shapes, dtype, padding and documents of a call that fits any layer.

    Args:
        max_length: The most keys.
        max_batch: The most rows.
        heads: The numbers of (query heads, KV heads) to draw from.
        head_dims: The sizes of (keys, values) to draw from.
        dtypes: The names of the dtypes to draw from.
        padding: Whether some cases have an `attention_mask`.
        documents: Whether some have `document_ids`.
        fewer_queries: Whether some have only their last queries.
        dropout: Whether some have dropout.
        cross: Draws the number of queries freely, and their padding and documents if the keys may have some.
        own_queries: Whether some have a `query_mask`, and with `documents` also `query_document_ids`.
        trees: Whether some have `parents`, for a layer that takes them.

    >>> from hypothesis import find
    >>> find(cases(dtypes=["float64"]), lambda case: True).dtype
    'float64'
    """

    def sometimes(allowed: bool, one_in: int) -> bool:
        return allowed and draw(st.integers(1, one_in)) == one_in

    length = draw(lengths(max_length))
    batch = draw(st.integers(1, max_batch))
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
        documents=draw(_document_starts(batch, length)) if sometimes(documents, 3) else (),
        dropout_p=draw(st.sampled_from([0.1, 0.5])) if sometimes(dropout, 4) else 0.0,
        strided=sometimes(True, 3),
        seed=draw(_SEEDS),
    )
    if sometimes(trees and not cross, 3):
        return replace(case, forks=draw(_forks(batch, length)))
    if not (cross or sometimes(own_queries, 2)):
        return case
    # The queries are placed apart from the keys: by ids of their own, by a mask, or by both.
    if sometimes(documents, 2) or (cross and case.documents):
        case = replace(case, documents=case.documents or draw(_document_starts(batch, length)))
        runs, count = draw(_query_documents(case))
        case = replace(case, query_documents=runs or ((0, 0, 0),))
    else:
        count = draw(lengths(max_length) | st.just(length))
    if sometimes(padding or not cross, 2) or not (cross or case.query_documents):
        case = replace(case, query_padding=draw(_padding(batch, count)))
    return replace(case, queries=None if count == length else count)


@st.composite
def _padding(draw: st.DrawFn, batch: int, length: int) -> tuple[Padding, ...]:
    """Draws the spans of padding in each row."""
    spans = []
    for row in range(batch if length else 0):
        kind = draw(st.sampled_from(["left", "right", "none", "holes", "left", "both", "all"]))
        if kind in ("left", "both"):
            spans.append((row, 0, draw(st.integers(1, max(length * 2 // 3, 1)))))
        if kind in ("right", "both"):
            spans.append((row, length - draw(st.integers(1, max(length // 2, 1))), length))
        if kind == "holes":
            starts = draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=4, unique=True))
            spans += [(row, start, min(start + draw(st.integers(1, 5)), length)) for start in sorted(starts)]
        if kind == "all":
            spans.append((row, 0, length))
    return tuple(spans)


def _document_starts(batch: int, length: int) -> st.SearchStrategy[tuple[DocumentStart, ...]]:
    if length < 2 or not batch:
        return st.just(())
    start = st.tuples(st.integers(0, batch - 1), st.integers(1, length - 1))
    return st.lists(start, min_size=1, max_size=3 * batch).map(lambda starts: tuple(sorted(set(starts))))


@st.composite
def _forks(draw: st.DrawFn, batch: int, length: int) -> tuple[Fork, ...]:
    """Draws each row's tree: a few long branches, many that lie mixed together, or a fork at every token."""
    rng = np.random.default_rng(draw(_SEEDS))
    slots = np.arange(length)
    forks = []
    for row in range(batch):
        prompt = draw(st.integers(1, length))
        earlier = {
            "few": np.where(rng.random(length) < 4 / length, rng.integers(slots + 1), slots) - 1,
            "answers": np.where(rng.random(length) < 0.1, np.minimum(prompt, slots), slots) - 1,
            "interleaved": np.where(slots < prompt, slots - 1, np.maximum(slots - 3, prompt - 1)),
            "binary": (slots - 1) // 2,
            "comb": (slots - 1) // 2 * 2,
            "any": rng.integers(slots + 1) - 1,
        }
        chosen = earlier[draw(st.sampled_from([*earlier]))].clip(-1)
        forks += [(row, int(slot), int(chosen[slot])) for slot in np.flatnonzero(chosen != slots - 1)]
    return tuple(forks) or ((0, 0, -1),)


@st.composite
def _query_documents(draw: st.DrawFn, case: Case) -> tuple[tuple[QueryDocument, ...], int]:
    """Draws a run of queries for most of the case's documents, in any order, and how many slots they take."""
    runs = []
    count = 1
    for row in range(case.batch):
        starts = [0, *(slot for its_row, slot in case.documents if its_row == row)]
        sizes = [stop - start for start, stop in pairwise([*starts, case.length])]
        sizes.append(2)  # a document that has no keys
        slot = 0
        for number in draw(st.permutations(range(len(sizes)))):
            keys = sizes[number]
            queries = draw(st.sampled_from([keys, 1, 0, keys + 3]) | st.integers(1, keys))
            if queries:
                runs.append((row, slot, number))
            slot += queries
        count = max(count, slot)
    return tuple(runs), count


def draw(strategy: st.SearchStrategy[Value], count: int, seed: int) -> list[Value]:
    """Returns up to `count` examples of a strategy, the same for the same seed."""
    drawn: list[Value] = []

    def collect() -> None:
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count + 1,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(strategy)
        def keep(example: Value) -> None:
            drawn.append(example)

        keep()

    # On a thread of its own, because hypothesis refuses to run inside the caller's own `@given` test.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(collect).result()
    return drawn[-count:]  # the first is always the simplest, which is among the boundary cases
