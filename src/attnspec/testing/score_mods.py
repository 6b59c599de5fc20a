"""A check that holds your FlexAttention `score_mod` to a pattern's score."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from attnspec.compiler import ir
from attnspec.compiler.batch import TableNeeded, by_lower_case_name, check_input_names
from attnspec.compiler.inputs import CallSizes, Use, check_shape
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer
from attnspec.testing import boundaries
from attnspec.testing.case import Case, axis_length
from attnspec.testing.checks import difference
from attnspec.testing.checks.expected import Expected
from attnspec.testing.checks.subject import CallArguments
from attnspec.testing.own_code import evaluate_mask_mod

_PRODUCTS = (0.375, -1.25, 0.0, 7.5, -42.0, 130.0)  # the last ones bend any usual softcap
_SPREADS, _ULPS = 4, 8  # an equal formula may take other steps


def check_score_mod(
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor],
    pattern: Layout | Layer | str,
    *,
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    inputs: Mapping[str, Any] | None = None,
    document_ids: Any = None,
    lengths: Sequence[int] | None = None,
    batch: int | None = None,
    heads: int | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """Raise AssertionError, naming a pair, unless `score_mod(score, b, h, q_idx, kv_idx)` is the pattern's.

    That is its softcap, ALiBi and `score` together, on the pairs that it sees. `inputs` and `document_ids`
    are as in a call, and hold what the mods close over. The sizes default to theirs, and else to two rows,
    a few heads and a length past each of the pattern's constants.
    """
    layer = as_layer(pattern)
    if layer.tops and mask_mod is not None:
        raise TableNeeded(layer.tops[0])
    layer = replace(layer, options=replace(layer.options, score=layer.options.score or ir.PRODUCT))
    given, needed = by_lower_case_name(inputs), layer.inputs_for(Use.ANY)
    check_input_names(layer, needed, given)
    named = {name: _array(given[name]) for name in needed}
    ids = None if document_ids is None else np.atleast_2d(_array(document_ids))
    rows, length = (None, None) if ids is None else ids.shape[:2]
    if batch is None:
        batch = axis_length(layer, named, "b") or rows or 2
    if heads is None:
        heads = layer.model.heads or axis_length(layer, named, "h") or max(boundaries.tested_heads(layer), 2)
    if lengths is None:
        length = length or axis_length(layer, named, "ij")
        past = {size + boundaries.PAST for size in (128, *boundaries.tested_constants(layer))}
        lengths = [length] if length else [*past]
    if min([batch, heads, *lengths]) < 1 or not lengths:
        raise ValueError(
            f"got batch={batch}, heads={heads} and lengths={lengths}; "
            "expected one length or more, and positive sizes"
        )
    for n in sorted(lengths):
        for name, axes in layer.input_axes.items():
            check_shape(name, axes, named[name].shape, CallSizes(batch, heads, n, n))
        case = Case(n, batch=batch, heads=heads, head_dim=1, value_dim=1, seed=1)
        arrays = {"attention_mask": None, "document_ids": ids, "inputs": named}
        expected = Expected(CallArguments.of(layer, case, arrays), gradients=False)
        _ = expected.results  # raises if the pattern does, as at an index out of range
        if mask_mod is not None:
            _compare_masks(mask_mod, expected, device)
        for head in range(heads):
            _compare_scores(score_mod, expected, head, device)


def _array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _compare_masks(mask_mod: Callable[..., Tensor], expected: Expected, device: torch.device | str) -> None:
    case = expected.call.case
    got = evaluate_mask_mod(mask_mod, torch.as_tensor(expected.rows, device=device), case)
    for row, head in np.ndindex(case.batch, case.heads):
        if (got[row, head] != (seen := expected.seen(head)[row % expected.batch.rows])).any():
            where = f" (batch row {row}, head {head}, length {case.length})"
            raise difference.of_masks(got[row, head].astype(np.int64), seen, expected.rows, where)


def _compare_scores(
    score_mod: Callable[..., Tensor], expected: Expected, head: int, device: torch.device | str
) -> None:
    case = expected.call.case
    seen = torch.from_numpy(expected.seen(head)).expand(case.batch, -1, -1)
    if not seen.any():
        return
    rows, places, keys = seen.nonzero(as_tuple=True)
    pairs = torch.stack([rows, torch.full_like(rows, head), torch.from_numpy(expected.rows)[places], keys])
    for product in _PRODUCTS:
        dots = seen.new_full(seen.shape, product, dtype=torch.float64)
        spread = expected.score(head).spread(dots, torch.zeros_like(dots), torch.float32).score
        value, low, high = (each[seen] for each in spread)
        size = 1 + abs(product) + value.abs().nan_to_num(0, 0, 0)
        allowed = (
            _SPREADS * (high - low).nan_to_num(0, np.inf) + _ULPS * torch.finfo(torch.float32).eps * size
        )
        got = _evaluate(score_mod, product, pairs.to(device))
        if (wrong := difference.errors(got, value) > allowed).any():
            at = int(wrong.int().argmax())
            row, _, query, key = pairs[:, at].tolist()
            message = (
                f"query {query} and key {key} (batch row {row}, head {head}, length {case.length}): from "
                f"{product}, the score_mod gives {got[at]:.8g}; expected {value[at]:.8g} ± {allowed[at]:.2g}"
            )
            raise difference.Difference("values", message, query, key)


def _evaluate(score_mod: Callable[..., Tensor], product: float, pairs: Tensor) -> Tensor:
    """On just these pairs: on others, a right `score_mod` may read past its table."""
    scores = pairs.new_full(pairs.shape[1:], product, dtype=torch.float32)
    columns = scores, *pairs

    def on_pair(batch: Tensor, head: Tensor, query: Tensor, pair: Tensor) -> Tensor:
        return score_mod(*(column[pair] for column in columns))

    with torch.no_grad():
        return create_mask(on_pair, 1, 1, 1, len(scores), pairs.device).reshape(-1).cpu().double()
