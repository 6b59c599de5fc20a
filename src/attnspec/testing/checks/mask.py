"""Which keys a subject really sees. With q = 0 every weight is equal, so the output is the mean of V.

Up to `ONE_HOT` keys V is one-hot, and the output is the mask. Past that, V holds each key's digits, one-hot
in base 64, and the output counts the keys seen by digit. One or two wrong keys always change a count.
The keys are numbered in a random order, so more than two have no way to line up and cancel.

With q = 0 all the products of `top` tie. Another probe shrinks q by a power of two, which leaves its choice.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attnspec.testing.checks import difference
from attnspec.testing.checks.difference import Difference
from attnspec.testing.checks.expected import Expected
from attnspec.testing.checks.subject import CallArguments, Subject

ONE_HOT = 256
_BASE = 64
_TINY = 2.0**-40
_SLACK = 0.1  # of one key; a wrong key moves a count by a half or more


def check_mask(subject: Subject, expected: Expected) -> bool:
    """Raise Difference for a key that is wrongly seen or missed. False if the subject cannot be probed."""
    if (call := subject.without_options(expected.call)) is None:
        return False
    even = replace(call, q=torch.zeros_like(call.q))
    if not call.layer.tops:
        _probe(subject, even, expected)
        return True
    tied = Expected(even, gradients=False)
    _probe(subject, even, tied)
    if call.q.dtype == torch.float16:  # it has no such small numbers
        if not subject.is_backend:
            return True
        call = replace(call, q=call.q.float(), k=call.k.float())
    tiny = replace(call, q=call.q * _TINY)
    _probe(subject, tiny, expected)
    if subject.is_backend and call.layer.causal:  # whole blocks of one key have equal means, and must tie
        _probe(subject, replace(tiny, k=call.k[:, :, :1].expand_as(call.k).contiguous()), tied)
    return True


def _probe(subject: Subject, call: CallArguments, expected: Expected) -> None:
    case = call.case
    if case.length > ONE_HOT and subject.is_backend:  # counts need more bits than half precision has
        call = replace(call, q=call.q.float(), k=call.k.float())
    code = _code(case.length)
    means = _means(subject, call, code, expected)
    for head in range(case.heads):
        seen = torch.from_numpy(expected.seen(head)).float()
        counts = seen @ code
        error = means[:, head] * seen.sum(-1, keepdim=True).clamp(min=1) - counts
        wrong = ~(error.abs() <= _SLACK + 2 * torch.finfo(call.q.dtype).eps * counts).all(-1)
        if wrong.any():
            row, query = wrong.nonzero()[0].tolist()
            raise _locate(subject, call, expected, row, head, query)


def _code(length: int) -> Tensor:
    if length <= ONE_HOT:
        return torch.eye(length, dtype=torch.float32, device="cpu")
    number = np.random.default_rng(length).permutation(length)
    places = _BASE ** np.arange(-(-(length - 1).bit_length() // 6))
    digits = number[:, None] // places % _BASE
    return torch.from_numpy((digits[:, :, None] == np.arange(_BASE)).reshape(length, -1)).float()


def _means(subject: Subject, call: CallArguments, code: Tensor, expected: Expected) -> Tensor:
    """The output on the expected rows when V is `code`, in as many calls as its width takes."""
    width = call.case.value_dim
    if subject.is_backend:  # few distinct sizes, since a GPU compiles a kernel for each
        width = min(max(1 << (code.shape[1] - 1).bit_length(), _BASE), ONE_HOT)
    parts = []
    for columns in code.split(width, dim=1):
        v = torch.nn.functional.pad(columns, (0, width - columns.shape[1])).to(call.q.dtype)
        out = subject.run(replace(call, v=v.expand(*call.k.shape[:3], -1).contiguous()))
        difference.require_like("the output", out, (*call.q.shape[:3], width), call.q.dtype)
        parts.append(out[:, :, expected.rows, : columns.shape[1]].float())
    return torch.cat(parts, dim=3)


def _locate(
    subject: Subject, call: CallArguments, expected: Expected, row: int, head: int, query: int
) -> Difference:
    """Name a wrong pair, by one-hot values for each page of keys in turn."""
    slots = torch.arange(call.case.length, device="cpu")
    pages = ((slots[:, None] == page).float() for page in slots.split(ONE_HOT))
    weights = np.concatenate([_means(subject, call, page, expected)[row, head].numpy() for page in pages], 1)
    # A key that is counted once has the least weight in its row.
    unit = np.where(weights > 0, weights, np.inf).min(axis=1, keepdims=True)
    times = np.rint(np.nan_to_num(weights / unit, posinf=0)).clip(0, 99).astype(np.int64)
    seen, queries = expected.seen(head)[row % expected.batch.rows], expected.queries
    where = f" (batch row {row}, head {head})"
    if np.isfinite(weights[query]).all() and (times != seen).any():
        return difference.of_masks(times, seen, queries, where)
    total, wanted = weights[query].sum(), int(seen[query].any())
    message = f"query {queries[query]} has weights that sum to {total:.4g}; expected {wanted}{where}"
    return Difference("mask", message, int(queries[query]))
