"""`attnspec.mask` and `attnspec.reference`: what a layer means, computed the slow and plain way in numpy.

These are the oracle that `verify` and the tests hold every kernel to. This module only reads and checks a
caller's arguments. The arithmetic is in `backends/reference/`, which evaluates the pattern on every pair and
shares no code with the planner. Tensors are accepted, but torch is never imported.

A token's **slot** is its index on the length axis of the array that holds it (see `compiler/batch/`).
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.analysis.sequence import Inputs, heads_around, query_count
from attnspec.backends import rules
from attnspec.backends.reference.attention import Attention, Floats, mask_blocks, top_table
from attnspec.backends.rounding import rounded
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
from attnspec.compiler.inputs import CallSizes, Use, check_shape
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer

MAX_MASK_CELLS = 2**32


def mask(
    layer: Layer | Layout | str,
    n: int,
    head: int = 0,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Inputs | None = None,
    *,
    queries: int | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    heads: int | None = None,
    rows: ArrayLike | None = None,
) -> Bools:
    """Returns one head's mask for one sequence, as (queries, n): true where a query sees a key.

    The arrays may leave out their leading batch axis. `b` is 0, and a score plays no part.

    Args:
        layer: One layer, or its text.
        n: The number of keys.
        head: The query head.
        attention_mask: (n,). Zero or false marks padding.
        document_ids: (n,). Each run of equal ids is a document, and no pair crosses from one to another.
        inputs: The arrays that the pattern reads, by name.
        queries: The number of queries, by default `n`. Outside a `cross` file, fewer are the last tokens.
        query_mask, query_document_ids: (queries,). The same for the queries, if they have their own.
        parents: (n,), in the place of `document_ids`: each token's parent in a tree, or -1.
        heads: The number of query heads. It matters only to an input with one entry for each KV head. It
            defaults to the file's, and then to one head for each entry.
        rows: Picks some queries, for a result of (len(rows), n).

    Raises:
        ValueError: If an input is missing, an argument does not fit, the pattern has `top`, or the result
            would have more than 2³² cells.

    >>> mask("local(2)", 3).astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """
    layer = as_layer(layer)
    n = operator.index(n)
    head = operator.index(head)
    queries = query_count(n, queries)
    height = queries if rows is None else np.size(rows)
    if n * height > MAX_MASK_CELLS:
        raise ValueError(
            f"a dense mask of {height:,} × {n:,} tokens is past the limit of {MAX_MASK_CELLS:,} cells: "
            "pass rows=, or use block_mask"
        )
    batch = read_sequence(
        layer,
        n,
        queries=queries,
        query_mask=query_mask,
        query_document_ids=query_document_ids,
        heads=heads_around(layer, head, heads, inputs),
        attention_mask=attention_mask,
        document_ids=document_ids,
        parents=parents,
        inputs=inputs,
    )
    batch, row_slots = sample_rows(batch, rows, queries)
    seen = np.zeros((row_slots.max(initial=-1) + 1, n), bool)
    for block_queries, block_keys, block in mask_blocks(layer, batch, head):
        seen[np.ix_(block_queries.slot, block_keys.slot)] = block
    return seen if rows is None else seen[row_slots]


def reference(
    layer: Layer | Layout | str,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    inputs: Inputs | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: ArrayLike | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
    return_mass: bool = False,
    rows: ArrayLike | None = None,
) -> Any:
    """Returns a layer's attention as a float64 numpy array of (batch, heads, queries, value_dim).

    Arguments may be arrays or tensors. Those not listed here are as for a compiled layer's call.

    Args:
        layer: One layer, or its text.
        q: (batch, heads, queries, head_dim).
        k, v: (batch, kv_heads, keys, head_dim) and (batch, kv_heads, keys, value_dim).
        dropout_seed: Needed with `dropout_p`, since the reference draws nothing itself.
        return_lse, return_weights, return_mass: Return a tuple: the output, and then each of these.
        rows: Picks some queries, so that a long input can be checked. The result has only those.

    Raises:
        ValueError: If an input is missing, or an argument does not fit.

    >>> zeros = np.zeros((1, 1, 3, 1))  # equal scores, so each output is the mean of the values seen
    >>> reference("local(2)", zeros, zeros, np.reshape([2, 4, 8], (1, 1, 3, 1))).ravel().tolist()
    [2.0, 3.0, 6.0]
    """
    layer = as_layer(layer)
    are_float16 = [str(getattr(x, "dtype", "")) in ("float16", "torch.float16") for x in (k, v)]
    q, k, v = map(_floats, (q, k, v))
    sinks = None if sink_logits is None else _floats(sink_logits)
    rules.check_shapes(q.shape, k.shape, v.shape)
    sides = zip((k, v), layer.options.bits, are_float16, strict=True)
    k, v = (rounded(x, bits, is_float16) if bits else x for x, bits, is_float16 in sides)
    batch_size, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    rules.check_sink_logits(layer.options, None if sinks is None else sinks.shape, heads)
    rules.check_dropout(dropout_p)
    if dropout_p and dropout_seed is None:
        raise ValueError("the reference draws nothing itself: with dropout_p, pass dropout_seed")

    offered = by_lower_case_name(inputs)
    check_input_names(layer, layer.inputs_for(Use.ANY), offered)
    arrays = {name: _array(offered[name]) for name in layer.inputs_for(Use.ANY)}
    whole = read_batch(
        layer,
        keys,
        queries=queries,
        heads=heads,
        batch_size=batch_size,
        inputs=arrays,
        attention_mask=_on_host(attention_mask),
        document_ids=_on_host(document_ids),
        query_mask=_on_host(query_mask),
        query_document_ids=_on_host(query_document_ids),
        parents=_on_host(parents),
    )
    # The batch has checked the inputs with an integer for each token, and carries them. The rest are tables.
    on_tokens = {name for name, spec in layer.input_specs.items() if spec.is_per_token}
    on_tokens &= whole.keys.values.keys()
    sizes = CallSizes(batch_size, heads, queries, keys, kv_heads, cross=layer.cross)
    for name, axes in layer.input_axes.items():
        if name not in on_tokens:
            check_shape(name, axes, arrays[name].shape, sizes)
    score_tables = {name: arrays[name] for name in layer.inputs_for(Use.SCORE) if name not in on_tokens}

    batch, row_slots = sample_rows(whole, rows, queries)
    batch = with_links(batch, choices(layer, with_queries(whole, rows), q, k), batch_size)
    scale, softcap = rules.settle_options(layer.options, scale, softcap)
    attention = Attention(
        layer,
        batch,
        q if rows is None else q[:, :, np.unique(np.asarray(rows, np.int64))],
        k,
        v,
        head_dim**-0.5 if scale is None else scale,
        softcap,
        layer.options.alibi,
        sinks,
        dropout_p,
        dropout_seed or 0,
        layer.options.score,
        score_tables,
    )
    out, lse = attention.forward()
    results = [out[:, :, row_slots]]
    if return_lse:
        results.append(lse[:, :, row_slots].sum(-1))
    if return_weights:
        results.append(attention.weights(lse, keys)[:, :, row_slots])
    if return_mass:
        results.append(attention.weights(lse, keys, is_summed=True)[:, :, 0])
    return tuple(results) if len(results) > 1 else results[0]


def choices(layer: Layer, batch: Batch, q: ArrayLike, k: ArrayLike) -> dict[str, Ints]:
    """Returns the blocks that each `top` of the layer chooses from q and k, as a table of links by name."""
    return {top.table: top_table(top, layer, batch, _floats(q), _floats(k)) for top in layer.tops}


def with_queries(batch: Batch, rows: ArrayLike | None) -> Batch:
    """Returns the batch with only the queries in the slots `rows`. None keeps them all."""
    return batch if rows is None else replace(batch, queries=batch.queries[np.isin(batch.queries.slot, rows)])


def sample_rows(batch: Batch, rows: ArrayLike | None, count: int) -> tuple[Batch, Ints]:
    """Returns the batch with only those of its `count` queries, moved to the slots 0, 1, and so on.

    It also returns the slot that each of `rows` went to: rows [9, 3, 9] go to [1, 0, 1].
    """
    if rows is None:
        return batch, np.arange(count)
    if np.size(rows) and (np.ndim(rows) != 1 or np.asarray(rows).dtype.kind not in "iu"):
        raise ValueError(f"rows is {rows!r}; expected a list of query numbers")
    wanted, row_slots = np.unique(np.asarray(rows, np.int64), return_inverse=True)
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < count:
        raise ValueError(f"rows run from {wanted[0]} to {wanted[-1]}; expected 0 to {count - 1}")
    queries = with_queries(batch, wanted).queries
    return replace(batch, queries=replace(queries, slot=np.searchsorted(wanted, queries.slot))), row_slots


def _is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def _on_host(value: Any) -> Any:
    """Returns a tensor on the CPU and outside autograd, and anything else as it is."""
    return value.detach().cpu() if _is_tensor(value) else value


def _array(value: Any) -> NDArray[Any]:
    """Returns an input as a numpy array. Integers stay integers."""
    return _floats(value) if _is_tensor(value) and value.is_floating_point() else np.asarray(_on_host(value))


def _floats(value: Any) -> Floats:
    """Returns a float64 array. A tensor widens before it converts, since numpy has no bfloat16."""
    return _on_host(value).double().numpy() if _is_tensor(value) else np.asarray(value, np.float64)
