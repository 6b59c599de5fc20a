"""Checks that hold a user's own code to a pattern: an attention function, or FlexAttention's two mods.

`check_attention` runs the same checks as `attnspec.verify` does, through `runner.py`. A `mask_mod` or a
`score_mod` is evaluated on pairs directly, with no kernel, and compared with the reference's mask or score.
A pattern's **constants** are the sizes that it measures positions against, such as a window's width.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from attnspec.analysis import oracle
from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints, TableNeeded, by_lower_case_name, check_input_names
from attnspec.compiler.inputs import CallSizes, Use, check_shape
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer
from attnspec.testing.case import (
    PAST,
    Case,
    axis_length,
    boundary_lengths,
    constants,
    lengths_past_constants,
    sampled_rows,
    tested_heads,
)
from attnspec.testing.comparison import (
    Difference,
    Expected,
    absolute_errors,
    mask_difference,
)
from attnspec.testing.runner import require_tested, run_tasks
from attnspec.testing.subject import DTYPES, SampleCall, Subject
from attnspec.testing.tasks import function_tasks
from attnspec.testing.tolerance import allowed_score_errors
from attnspec.testing.verify import Coverage, read_seed

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_UNSAMPLED_LENGTH = 2100  # up to which a mask_mod is compared on every pair
_PRODUCTS = (0.375, -1.25, 0.0, 7.5, -42.0, 130.0)  # given to a score_mod; the last bend any usual softcap


def check_attention(
    function: Callable[..., Tensor],
    pattern: Layout | Layer | str,
    *,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    gradients: bool = True,
    padding: bool = False,
    documents: bool = False,
    fewer_queries: bool = False,
    own_queries: bool = False,
    trees: bool = False,
    max_length: int = 4200,
    examples: int = 20,
    seed: int | None = None,
) -> Coverage:
    """Checks that `function(q, k, v)` is attention with the pattern, and returns what was covered.

    Args:
        function: Takes and returns tensors of (batch, heads, length, head_dim). It also gets `inputs=` and
            `sink_logits=` if the pattern has them.
        pattern: One layer, or its text.
        heads: The query heads of every call. The default passes each head that the pattern names.
        kv_heads: The heads of k and v, by default `heads`.
        head_dim: The size of a head.
        dtype: That of q, k and v.
        device: Where the function's tensors lie.
        gradients: Whether the function has a backward pass.
        padding: Whether some calls bring `attention_mask=`, and for a `cross` file `query_mask=`.
        documents: Whether some bring `document_ids=`, and for a `cross` file `query_document_ids=`.
        fewer_queries: Whether some calls have only their last queries.
        own_queries: Whether some bring `query_mask=`, and with `documents` also `query_document_ids=`.
        trees: Whether some bring `parents=`, in the place of `document_ids=`.
        max_length: The longest call.
        examples: How many cases to draw, besides those at the pattern's constants and at tile edges.
        seed: Repeats a run. The default is a new one each time.

    Raises:
        AssertionError: If the function differs. The message has the smallest failing case.
        ValueError: If the sizes do not fit together, or `max_length` does not pass the pattern's constants.
        PatternError: If the pattern itself raises, or no case can test it.

    >>> def causal(q, k, v):
    ...     return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    >>> check_attention(causal, "global", max_length=16, examples=1, seed=0).checks
    ('mask', 'values', 'gradients', 'future')
    """
    layer = as_layer(pattern)
    seed = read_seed(seed, examples)
    heads = max(_default_heads(layer), kv_heads or 0) if heads is None else heads
    kv_heads = heads if kv_heads is None else kv_heads
    if min(heads, kv_heads, head_dim) < 1 or heads % kv_heads:
        raise ValueError(
            f"got heads={heads}, kv_heads={kv_heads}, head_dim={head_dim}; expected sizes of 1 or more, "
            "and KV heads that divide the heads"
        )
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name not in DTYPES:
        raise ValueError(f"got dtype {dtype}; expected one of {', '.join(DTYPES)}")
    needed = max(constants(layer), default=0) + PAST
    if needed > max_length:
        raise ValueError(
            f"max_length={max_length} does not pass the pattern's constants; raise it to {needed}"
        )

    tasks = function_tasks(
        layer,
        examples,
        seed,
        Case(max_length, None, 1, heads, kv_heads, head_dim, head_dim, dtype_name),
        gradients=gradients,
        padding=padding,
        documents=documents,
        fewer_queries=fewer_queries,
        own_queries=own_queries,
        trees=trees,
    )
    outcomes = list(run_tasks([Subject.of(function, device)], tasks))
    for outcome in outcomes:
        if outcome.failure:
            raise AssertionError(f"{outcome.failure}\n\n(seed {seed})")
    require_tested(outcomes)
    return Coverage.of(outcomes)[0]


def _default_heads(layer: Layer) -> int:
    """Returns at least two, so that code which wrongly depends on the head shows it."""
    return max(tested_heads(layer), 2)


def check_mask_mod(
    mask_mod: MaskMod,
    pattern: Layout | Layer | str,
    *,
    lengths: Sequence[int] | None = None,
    heads: int | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """Checks that `mask_mod(b, h, q_idx, kv_idx)` is exactly the pattern's mask.

    Args:
        mask_mod: As for FlexAttention.
        pattern: One layer, or its text.
        lengths: The default is either side of each of the pattern's constants. For a `mask_mod` that holds
            one sequence's tensors, give that one length.
        heads: The default is that of `inputs`, or else passes each head that the pattern names.
        document_ids: (length,), as the `mask_mod` holds them.
        inputs: The pattern's inputs as the `mask_mod` holds them, with no batch axis.
        device: Where the tensors of the `mask_mod` lie.

    Raises:
        AssertionError: If the masks differ. The message names and draws a pair.
        ValueError: If `lengths` is needed and missing, or the pattern has `top`, whose mask needs q and k.

    >>> check_mask_mod(lambda b, h, i, j: (j <= i) & (i - j < 4), "local(4)", lengths=[10])
    """
    layer = as_layer(pattern)
    if layer.tops:
        raise TableNeeded(layer.tops[0])
    if heads is None:
        heads = axis_length(layer, by_lower_case_name(inputs), "h") or _default_heads(layer)
    if lengths is None and (document_ids is not None or layer.inputs_for(Use.PATTERN)):
        raise ValueError("with inputs or document_ids, give their length too, as in lengths=[1024]")
    lengths = boundary_lengths(layer) if lengths is None else sorted(lengths)
    if min([heads, *lengths]) < 1 or not lengths:
        raise ValueError(
            f"got heads={heads} and lengths={lengths}; expected one length or more, all positive"
        )
    for length in lengths:
        case = Case(length, heads=heads)
        rows = np.arange(length) if length <= _UNSAMPLED_LENGTH else sampled_rows(layer, case)
        got = _evaluate_mask_mod(mask_mod, rows, case, device)[0]
        for head in range(heads):
            if head == 0 or layer.heads_may_differ:
                seen = oracle.mask(
                    layer, length, head, heads=heads, rows=rows, document_ids=document_ids, inputs=inputs
                )
            _require_mask(got[head], seen, rows, f" (head {head}, length {length})")


def _evaluate_mask_mod(mask_mod: MaskMod, rows: Ints, case: Case, device: torch.device | str) -> Bools:
    """Returns the mod's mask for the queries in `rows`, as (batch, heads, rows, keys)."""
    queries = torch.as_tensor(rows, device=device)

    def on_rows(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return mask_mod(batch, head, queries[row], key)

    mask = create_mask(on_rows, case.batch, case.heads, len(rows), case.length, queries.device)
    if mask.dtype != torch.bool:
        raise AssertionError(f"the mask_mod returns {mask.dtype}; expected torch.bool")
    return mask.cpu().numpy()


def _require_mask(got: Bools, seen: Bools, rows: Ints, where: str) -> None:
    if (got != seen).any():
        raise mask_difference(got.astype(np.int64), seen, rows, where)


def check_score_mod(
    score_mod: ScoreMod,
    pattern: Layout | Layer | str,
    *,
    mask_mod: MaskMod | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    document_ids: ArrayLike | None = None,
    lengths: Sequence[int] | None = None,
    batch: int | None = None,
    heads: int | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """Checks that `score_mod(score, b, h, q_idx, kv_idx)` is the pattern's softcap, ALiBi and `score`.

    The mod runs in float32, on a few values of `score`, and only on pairs that the pattern sees.

    Args:
        score_mod: As for FlexAttention.
        pattern: One layer, or its text.
        mask_mod: If given, it is held to the pattern's mask on the same rows.
        inputs: The pattern's inputs as the mods hold them, shaped as in a call.
        document_ids: (batch or 1, length), as the mods hold them.
        lengths: The default is the length of those arrays, or else one past each of the pattern's constants.
        batch: The default is that of those arrays, or else 2.
        heads: The default is the file's, that of `inputs`, or else passes each head that the pattern names.
        device: Where the mods' tensors lie.

    Raises:
        AssertionError: If a mod differs. The message names the first such pair.
        ValueError: If an input is missing or has the wrong shape, or a pattern with `top` gets a `mask_mod`.

    >>> check_score_mod(lambda score, b, h, i, j: 30 * torch.tanh(score / 30), "global with softcap=30")
    """
    layer = as_layer(pattern)
    if layer.tops and mask_mod is not None:
        raise TableNeeded(layer.tops[0])
    # With a `with score`, even the bare `qk`, the softcap and ALiBi are evaluated as a part of it.
    layer = replace(layer, options=replace(layer.options, score=layer.options.score or ir.PRODUCT))
    user_inputs = by_lower_case_name(inputs)
    names = layer.inputs_for(Use.ANY)
    check_input_names(layer, names, user_inputs)
    arrays = {name: _to_numpy(user_inputs[name]) for name in names}
    ids = None if document_ids is None else np.atleast_2d(_to_numpy(document_ids))
    ids_batch, ids_length = (None, None) if ids is None else ids.shape[:2]
    if batch is None:
        batch = axis_length(layer, arrays, "b") or ids_batch or 2
    if heads is None:
        heads = layer.model.heads or axis_length(layer, arrays, "h") or _default_heads(layer)
    if lengths is None:
        held_length = ids_length or axis_length(layer, arrays, "ij")
        lengths = [held_length] if held_length else lengths_past_constants(layer)
    if min([batch, heads, *lengths]) < 1 or not lengths:
        raise ValueError(
            f"got batch={batch}, heads={heads} and lengths={lengths}; "
            "expected one length or more, and positive sizes"
        )
    keywords = {"document_ids": ids, "inputs": arrays}
    for length in sorted(lengths):
        for name, axes in layer.input_axes.items():
            check_shape(name, axes, arrays[name].shape, CallSizes(batch, heads, length, length))
        case = Case(length, batch=batch, heads=heads, head_dim=1, value_dim=1, seed=1)
        expected = Expected(SampleCall.of(layer, case, keywords), gradients=False)
        expected.raise_faults()
        if mask_mod is not None:
            got = _evaluate_mask_mod(mask_mod, expected.rows, case, device)
            for row, head in np.ndindex(batch, heads):
                seen = expected.seen(head)[row % expected.batch.rows]
                where = f" (batch row {row}, head {head}, length {length})"
                _require_mask(got[row, head], seen, expected.rows, where)
        for head in range(heads):
            _require_scores(score_mod, expected, head, device)


def _to_numpy(value: ArrayLike) -> NDArray[Any]:
    """Returns an array, with a floating tensor in float32, as a score_mod reads it."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _require_scores(score_mod: ScoreMod, expected: Expected, head: int, device: torch.device | str) -> None:
    """Raises `Difference` unless the mod gives the pattern's score on each pair that the head sees."""
    case = expected.call.case
    seen = torch.from_numpy(expected.seen(head)).expand(case.batch, -1, -1)
    if not seen.any():
        return
    batch_rows, rows, keys = seen.nonzero(as_tuple=True)
    queries = torch.from_numpy(expected.rows)[rows]
    pairs = torch.stack([batch_rows, torch.full_like(keys, head), queries, keys])
    for product in _PRODUCTS:
        value, allowed = allowed_score_errors(expected.score(head), product, seen)
        got = _evaluate_score_mod(score_mod, product, pairs.to(device))
        is_wrong = absolute_errors(got, value) > allowed
        if is_wrong.any():
            first = int(is_wrong.int().argmax())
            row, _, query, key = pairs[:, first].tolist()
            pair = f"query {query} and key {key} (batch row {row}, head {head}, length {case.length})"
            figures = f"{got[first]:.8g}; expected {value[first]:.8g} ± {allowed[first]:.2g}"
            raise Difference("values", f"{pair}: from {product}, the score_mod gives {figures}", query, key)


def _evaluate_score_mod(score_mod: ScoreMod, product: float, pairs: Tensor) -> Tensor:
    """Returns the mod's score for each column of `pairs`, which holds a batch row, a head, a query and a key.

    On any other pair, a right `score_mod` may read past its table.
    """
    scores = pairs.new_full(pairs.shape[1:], product, dtype=torch.float32)
    arguments = scores, *pairs

    def on_pair(batch: Tensor, head: Tensor, query: Tensor, pair: Tensor) -> Tensor:
        return score_mod(*(argument[pair] for argument in arguments))

    # `create_mask` maps a function over indices as FlexAttention does. Here its keys number the pairs.
    with torch.no_grad():
        return create_mask(on_pair, 1, 1, 1, len(scores), pairs.device).reshape(-1).cpu().double()
