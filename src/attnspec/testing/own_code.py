"""Checks that hold your own attention function, or your FlexAttention `mask_mod`, to a pattern."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from attnspec.analysis import oracle
from attnspec.compiler.batch import TableNeeded, by_lower_case_name
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer
from attnspec.testing import boundaries, strategies
from attnspec.testing.case import Case, axis_length
from attnspec.testing.checks import CHECKS, difference
from attnspec.testing.checks.expected import UNTELLING
from attnspec.testing.checks.subject import DTYPES, Subject
from attnspec.testing.runner import read_seed
from attnspec.testing.runner.execution import run_tasks
from attnspec.testing.runner.report import Coverage
from attnspec.testing.runner.tasks import Task, draw, ragged

_ALL_ROWS = 2100  # the length up to which a mask_mod is compared on every pair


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
    max_length: int = 4200,
    examples: int = 20,
    seed: int | None = None,
) -> Coverage:
    """Raise AssertionError, with the smallest failing case, unless `function(q, k, v)` is the pattern.

    Tensors are (batch, heads, length, head_dim). The function also gets `inputs=` and `sink_logits=` if the
    pattern has them, and in some calls `attention_mask=` if `padding` and `document_ids=` if `documents`.
    With `own_queries` it gets `query_mask=`, and `query_document_ids=` if `documents`; for a `cross` file
    those two come with `padding` and with `documents`.
    A constant of the pattern that `max_length` does not pass raises ValueError. Returns what was covered.
    """
    layer, seed = as_layer(pattern), read_seed(seed, examples)
    heads = max(boundaries.tested_heads(layer), 2, kv_heads or 0) if heads is None else heads
    kv_heads = heads if kv_heads is None else kv_heads
    if min(heads, kv_heads, head_dim) < 1 or heads % kv_heads:
        raise ValueError(
            f"got heads={heads}, kv_heads={kv_heads}, head_dim={head_dim}; expected sizes of 1 or more, "
            "and KV heads that divide the heads"
        )
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name not in DTYPES:
        raise ValueError(f"got dtype {dtype}; expected one of {', '.join(DTYPES)}")
    if (needed := max(boundaries.constants(layer), default=0) + boundaries.PAST) > max_length:
        raise ValueError(
            f"max_length={max_length} does not pass the pattern's constants; raise it to {needed}"
        )

    drawn = strategies.cases(
        max_length=min(max_length, 80),
        heads=[(heads, kv_heads)],
        head_dims=[(head_dim, head_dim)],
        dtypes=[dtype_name],
        padding=padding,
        documents=documents,
        fewer_queries=fewer_queries,
        cross=layer.cross,
        own_queries=own_queries,
    )
    plain = Case(1, None, 1, heads, kv_heads, head_dim, head_dim, dtype_name)
    checks = tuple(check for check in CHECKS if gradients or check != "gradients")
    cases = [replace(case, strided=False) for case in draw(drawn, examples, seed)]
    short = replace(plain, length=min(max_length, 40))
    cases += [replace(short, padding=((0, 0, 5),))] * padding
    cases += [replace(short, documents=((0, short.length // 3),))] * documents
    cases += [replace(short, queries=2)] * fewer_queries
    cases += [replace(short, queries=9, query_padding=((0, 2, 5),))] * (
        own_queries or (layer.cross and padding)
    )
    cases += [ragged(plain, 20)] * (documents and (own_queries or layer.cross) and max_length >= 36)
    past = {size + boundaries.PAST for size in (128, *boundaries.tested_constants(layer))}
    lengths = {length for length in boundaries.boundary_lengths(layer) if length <= 300} | past
    cases += [replace(plain, length=length) for length in lengths if length <= max_length]
    if layer.cross:
        few = min(max_length, 37)
        sides = ((few, length) for length in lengths if length <= max_length and length != few)
        cases += [replace(plain, length=n, queries=m) for pair in sides for n, m in (pair, pair[::-1])]
    # A function that wraps attnspec would refuse these without a query_mask.
    cases = [replace(case, queries=None) if case.needs_query_mask(layer) else case for case in cases]
    tasks = [
        Task(layer, case.for_layer(layer), checks) for case in sorted(cases, key=lambda case: case.longest)
    ]

    outcomes = list(run_tasks([Subject.of(function, device)], tasks))
    for outcome in outcomes:
        if outcome.failure:
            raise AssertionError(f"{outcome.failure}\n\n(seed {seed})")
    refused = [outcome for outcome in outcomes if outcome.refusal]
    if len(refused) == len(outcomes) or not all(outcome.may_be_our_inputs for outcome in refused):
        raise PatternError(refused[0].refusal)
    if not any("values" in outcome.checks for outcome in outcomes):
        raise PatternError(f"layer {layer.number} cannot be tested: {UNTELLING}")
    return Coverage.of(outcomes)[0]


def check_mask_mod(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    pattern: Layout | Layer | str,
    *,
    lengths: Sequence[int] | None = None,
    heads: int | None = None,
    document_ids: Any = None,
    inputs: Mapping[str, Any] | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """Raise AssertionError, naming a pair, unless `mask_mod(b, h, q_idx, kv_idx)` is the pattern's mask.

    `lengths` defaults to either side of the pattern's constants. For a `mask_mod` that holds one sequence's
    tensors, give that length, and the same `document_ids` and `inputs` with no batch axis.
    """
    layer = as_layer(pattern)
    if layer.tops:
        raise TableNeeded(layer.tops[0])
    if heads is None:
        heads = axis_length(layer, by_lower_case_name(inputs), "h") or max(boundaries.tested_heads(layer), 2)
    if lengths is None and (document_ids is not None or layer.inputs_for(Use.PATTERN)):
        raise ValueError("with inputs or document_ids, give their length too, as in lengths=[1024]")
    lengths = boundaries.boundary_lengths(layer) if lengths is None else sorted(lengths)
    if min([heads, *lengths]) < 1 or not lengths:
        raise ValueError(
            f"got heads={heads} and lengths={lengths}; expected one length or more, all positive"
        )
    given = {"document_ids": document_ids, "inputs": inputs, "heads": heads}
    for n in lengths:
        rows = np.arange(n) if n <= _ALL_ROWS else boundaries.sampled_rows(layer, Case(n))
        got = evaluate_mask_mod(mask_mod, torch.as_tensor(rows, device=device), Case(n, heads=heads))[0]
        for head in range(heads):
            if not head or layer.heads_may_differ:
                seen = oracle.mask(layer, n, head, rows=rows, **given)
            if (got[head] != seen).any():
                raise difference.of_masks(
                    got[head].astype(np.int64), seen, rows, f" (head {head}, length {n})"
                )


def evaluate_mask_mod(mask_mod: Callable[..., Tensor], rows: Tensor, case: Case) -> Any:
    """(batch, heads, rows, keys)."""

    def on_rows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask_mod(batch, head, rows[query], key)

    mask = create_mask(on_rows, case.batch, case.heads, len(rows), case.length, rows.device)
    if mask.dtype != torch.bool:
        raise AssertionError(f"the mask_mod returns {mask.dtype}; expected torch.bool")
    return mask.cpu().numpy()
