"""Hypothesis strategies for the shapes, padding, documents and inputs of a call."""

from __future__ import annotations

from collections.abc import Sequence

from hypothesis import strategies as st

from attnspec.analysis.made_up import made_up_inputs
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.layout import Layer
from attnspec.dsl import as_layer
from attnspec.testing.case import Case, Span, Start, ids_from, mask_without

HEADS = ((1, 1), (2, 1), (6, 2), (2, 2), (3, 1), (3, 3))  # 6 on 2 shows a swap that 4 on 2 hides
HEAD_DIMS = ((16, 16), (8, 8), (64, 64), (31, 31), (1, 1), (24, 7), (80, 80), (192, 128), (256, 256))

_SEEDS = st.integers(0, 9999)


def lengths(max_length: int = 80) -> st.SearchStrategy[int]:
    """Lengths from 1 up, often beside a multiple of 16."""
    edges = [edge + step for edge in range(16, max_length, 16) for step in (-1, 0, 1)]
    anywhere = st.integers(1, max_length)
    return anywhere | st.sampled_from(edges) if edges else anywhere


@st.composite
def _padding(draw: st.DrawFn, batch: int, length: int) -> tuple[Span, ...]:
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


def _starts(batch: int, length: int) -> st.SearchStrategy[tuple[Start, ...]]:
    if length < 2 or not batch:
        return st.just(())
    start = st.tuples(st.integers(0, batch - 1), st.integers(1, length - 1))
    return st.lists(start, min_size=1, max_size=3 * batch).map(lambda starts: tuple(sorted(set(starts))))


def attention_masks(batch: int, length: int) -> st.SearchStrategy[Bools | None]:
    """None, or (batch, length) with each row padded left, right, in holes, wholly or not at all."""
    return st.none() | _padding(batch, length).map(lambda spans: mask_without(spans, batch, length))


def document_ids(batch: int, length: int) -> st.SearchStrategy[Ints | None]:
    """None, or (batch, length) with a few documents a row."""
    return st.none() | _starts(batch, length).map(lambda starts: ids_from(starts, batch, length))


def inputs(
    layer: Layer | str, batch: int, length: int, heads: int = 1, kv_heads: int = 1
) -> st.SearchStrategy[dict[str, Ints]]:
    """An array for each input that the layer reads: (batch, length), or a table of links in any shape."""
    parsed = as_layer(layer)
    return _SEEDS.map(lambda seed: made_up_inputs(parsed, batch, length, heads, kv_heads, seed))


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
) -> Case:
    """A call that fits any layer. `heads` lists (query, KV) counts, and `head_dims` (key, value) sizes."""

    def sometimes(allowed: bool, one_in: int) -> bool:
        return allowed and draw(st.integers(1, one_in)) == one_in

    length, batch = draw(lengths(max_length)), draw(st.integers(1, max_batch))
    query_heads, kv_heads = draw(st.sampled_from(heads))
    head_dim, value_dim = draw(st.sampled_from(head_dims))
    return Case(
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
