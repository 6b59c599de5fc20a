"""What a layer means, in numpy: its mask, its attention and that attention's gradients."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.sequence import heads_around, query_count
from attnspec.backends import arguments
from attnspec.backends.reference.attention import Attention, Floats, mask_blocks
from attnspec.backends.reference.top import top_table
from attnspec.compiler.batch import (
    Batch,
    Bools,
    Ints,
    by_lower_case_name,
    check_input_names,
    read_batch,
    read_sequence,
    with_links,
)
from attnspec.compiler.inputs import CallSizes, Use, check_shape, is_per_token
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer

MAX_MASK_CELLS = 2**32


class ReferenceGradients(NamedTuple):
    q: Floats
    k: Floats
    v: Floats
    sink_logits: Floats | None
    inputs: dict[str, Floats]  # of each floating input, by its name


def mask(
    layer: Layer | Layout | str,
    n: int,
    head: int = 0,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    queries: int | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    heads: int | None = None,
    rows: ArrayLike | None = None,
) -> Bools:
    """(queries, n), true where the query of a row sees the key of a column, for one sequence.

    `queries` defaults to `n`, the keys. Outside a `cross` file, fewer are the last positions.
    `rows` picks some queries, for a result of (len(rows), n). `heads` matters only to an input with
    one entry for each KV head; it defaults to the file's `model heads`, and then to one head an entry.
    A leading batch axis may be left out, `b` is 0, and a score plays no part.
    """
    layer, n, head = as_layer(layer), operator.index(n), operator.index(head)
    count = query_count(n, queries)
    if n * (height := count if rows is None else np.size(rows)) > MAX_MASK_CELLS:
        raise ValueError(
            f"a dense mask of {height:,} × {n:,} tokens is past the limit of {MAX_MASK_CELLS:,} cells: "
            "pass rows=, or use block_mask"
        )
    batch = read_sequence(
        layer,
        n,
        queries=count,
        query_mask=query_mask,
        query_document_ids=query_document_ids,
        heads=heads_around(layer, head, heads, inputs),
        attention_mask=attention_mask,
        document_ids=document_ids,
        inputs=inputs,
    )
    batch, order = sample_rows(batch, rows, count)
    seen = np.zeros((order.max(initial=-1) + 1, n), bool)
    for seeing, keys, block in mask_blocks(layer, batch, head):
        seen[np.ix_(seeing.slot, keys.slot)] = block
    return seen if rows is None else seen[order]


def reference(
    layer: Layer | Layout | str,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: bool = False,
    rows: ArrayLike | None = None,
    **keywords: Any,
) -> Any:
    """Attention in float64, from arrays or tensors. It takes a compiled layer's keywords, but for `cache`.

    `rows` picks some queries, so that a long input can be checked. Dropout needs a `dropout_seed`.
    """
    attention, order = _attention(as_layer(layer), q, k, v, rows, **keywords)
    out, lse = (result[:, :, order] for result in attention.forward())
    return (out, lse.sum(-1)) if return_lse else out


def reference_gradients(
    layer: Layer | Layout | str,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    grad_out: ArrayLike,
    grad_lse: ArrayLike | None = None,
    **keywords: Any,
) -> ReferenceGradients:
    """The gradients of `reference`, given those of its output and of its log-sum-exp."""
    attention, _ = _attention(as_layer(layer), q, k, v, None, **keywords)
    out, lse = attention.forward()
    delta = attention.row_delta(out, _floats(grad_out), None if grad_lse is None else _floats(grad_lse))
    grad_q, grad_k, grad_v, of_inputs = attention.backward(lse, delta, _floats(grad_out))
    return ReferenceGradients(grad_q, grad_k, grad_v, attention.sink_gradient(lse, delta), of_inputs)


def _attention(
    layer: Layer,
    q: Any,
    k: Any,
    v: Any,
    rows: ArrayLike | None,
    *,
    attention_mask: Any = None,
    document_ids: Any = None,
    query_mask: Any = None,
    query_document_ids: Any = None,
    inputs: Mapping[str, Any] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Any = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
) -> tuple[Attention, Ints]:
    q, k, v = map(_floats, (q, k, v))
    sinks = None if sink_logits is None else _floats(sink_logits)
    arguments.check_shapes(q.shape, k.shape, v.shape)
    arguments.check_sink_logits(layer.options, None if sinks is None else sinks.shape, q.shape[1])
    arguments.check_dropout(dropout_p)
    if dropout_p and dropout_seed is None:
        raise ValueError("the reference draws nothing itself: with dropout_p, pass dropout_seed")
    named = {name: _on_host(value) for name, value in by_lower_case_name(inputs).items()}
    check_input_names(layer, layer.inputs_for(Use.ANY), named)
    named = {name: _array(named[name]) for name in layer.inputs_for(Use.ANY)}
    batch = read_batch(
        layer,
        k.shape[2],
        queries=q.shape[2],
        heads=q.shape[1],
        batch_size=len(q),
        attention_mask=_on_host(attention_mask),
        document_ids=_on_host(document_ids),
        query_mask=_on_host(query_mask),
        query_document_ids=_on_host(query_document_ids),
        inputs=named,
    )
    sizes = CallSizes(len(q), q.shape[1], q.shape[2], k.shape[2], k.shape[1], cross=layer.cross)
    for name, axes in layer.input_axes.items():
        if not (is_per_token(axes) and name in batch.keys.values):
            check_shape(name, axes, named[name].shape, sizes)
    whole, (batch, order) = batch, sample_rows(batch, rows, q.shape[2])
    batch = with_links(batch, choices(layer, with_queries(whole, rows), q, k), len(q))
    scale = arguments.settle_scale(layer.options, scale)
    attention = Attention(
        layer,
        batch,
        q if rows is None else q[:, :, np.unique(np.asarray(rows, np.int64))],
        k,
        v,
        q.shape[3] ** -0.5 if scale is None else scale,
        arguments.settle_softcap(layer.options, softcap),
        layer.options.alibi,
        sinks,
        dropout_p,
        dropout_seed or 0,
        layer.options.score,
        {
            x: named[x]
            for x in layer.inputs_for(Use.SCORE)
            if x not in batch.keys.values or not layer.input_specs[x].is_per_token
        },
    )
    return attention, order


def choices(layer: Layer, batch: Batch, q: Any, k: Any) -> dict[str, Ints]:
    """The table of each `top`."""
    return {top.table: top_table(top, layer, batch, _floats(q), _floats(k)) for top in layer.tops}


def with_queries(batch: Batch, rows: ArrayLike | None) -> Batch:
    """With only the queries in those slots."""
    return batch if rows is None else replace(batch, queries=batch.queries[np.isin(batch.queries.slot, rows)])


def sample_rows(batch: Batch, rows: ArrayLike | None, count: int) -> tuple[Batch, Ints]:
    """The batch with only those queries, in consecutive slots, and the slot that each of `rows` went to."""
    if rows is None:
        return batch, np.arange(count)
    if np.size(rows) and (np.ndim(rows) != 1 or np.asarray(rows).dtype.kind not in "iu"):
        raise ValueError(f"rows is {rows!r}; expected a list of query numbers")
    wanted, order = np.unique(np.asarray(rows, np.int64), return_inverse=True)
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < count:
        raise ValueError(f"rows run from {wanted[0]} to {wanted[-1]}; expected 0 to {count - 1}")
    queries = with_queries(batch, wanted).queries
    return replace(batch, queries=replace(queries, slot=np.searchsorted(wanted, queries.slot))), order


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "detach") else value


def _array(value: Any) -> Any:
    return _floats(value) if hasattr(value, "detach") and value.is_floating_point() else np.asarray(value)


def _floats(value: Any) -> Floats:
    """numpy has no bfloat16, so a tensor widens before it converts."""
    return _on_host(value).double().numpy() if hasattr(value, "detach") else np.asarray(value, np.float64)
