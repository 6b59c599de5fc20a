"""Where the documents of a packed row start, from the arguments of a model's call.

If `document_ids` or `seq_idx` is given, a document starts at each change of it, and nowhere else. Otherwise
one starts where `position_ids` go back to 0 or to where the row began, and at each inner bound of
`cu_seq_lens_q`. Any other fall of the positions could as well be a branch of a tree, so it raises.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.batch import Arrays, Bools, Ints, LastTokens, number_tokens, per_token
from attnspec.hf import inputs

_MARKERS = "position_ids", "seq_idx", "cu_seq_lens_q", "document_ids"
_UNKNOWN = np.iinfo(np.int64).max
_UNIT = 2**16  # position ids are kept in fixed point, as interpolated ones have fractions


@stored.storable
class Progress(NamedTuple):
    """Where each row stands after each of some columns. Arrays are (batch or 1, columns).

    A cache keeps the last columns, so that it does not matter how a text is cut into calls.
    """

    position_id: Ints  # of the last real token
    first_position_id: Ints  # of the row's first real token
    label: Ints  # the last real token's `document_ids` or `seq_idx`
    document_id: Ints  # 0 for a row's first document
    position: Ints  # a pattern's `i` for the last real token; -1 before the first

    def then(self, later: Progress, keep: int) -> Progress:
        """The last `keep` columns of both."""
        rows = max(len(self.position), len(later.position))
        both = (np.broadcast_to(x, (len(x), rows, x.shape[2])) for x in map(np.stack, (self, later)))
        return Progress(*np.concatenate(list(both), 2)[..., -keep:].copy())


START = Progress(*np.array([-_UNIT, _UNKNOWN, _UNKNOWN, 0, -1])[:, None, None])


class Text(NamedTuple):
    """What a call's arguments say of its tokens. A mask is None if there is no padding."""

    mask: Any  # of the new tokens
    document_ids: Any  # None if no document starts among them
    positions: Tensor  # in their documents, and -1 for padding: (batch or 1, new tokens)
    real: Bools | None = None  # the mask with the cached tokens
    progress: Progress = START


def read(
    arguments: Mapping[str, Any], shape: tuple[int, int], cache: Any, no_packing: str | None, no_gaps: bool
) -> Text:
    """`no_packing` is the error for several documents. With `no_gaps`, padding may not lie within one."""
    start, so_far = (0, START) if cache is None else (cache.length, cache.progress)
    real = inputs.real_tokens(arguments.get("attention_mask"), shape[0], start + shape[1])
    if start:
        cache.check_call(shape[0], real)
    if no_gaps and real is not None and (np.diff(real.view(np.int8), prepend=0) > 0).sum(1).max() > 1:
        raise ValueError(
            "attention_mask has padding between tokens. This model's bias counts columns, and a pattern "
            "counts real tokens: pad at the ends only"
        )
    new = None if real is None or real[:, start:].all() else real[:, start:]
    progress, ids = advance(so_far, start, _with_text_positions(arguments), new, shape)
    if ids is not None and no_packing:
        raise ValueError(no_packing)
    return Text(
        new,
        ids,
        torch.from_numpy(np.where(True if new is None else new, progress.position, -1)),
        real,
        progress,
    )


def traced(
    arguments: Mapping[str, Any], shape: tuple[int, int], cache: object, no_packing: str | None, no_gaps: bool
) -> Text:
    """As `read`, for a tracer: values are looked at in an op."""
    mask, markers = arguments.get("attention_mask"), [arguments.get(name) for name in _MARKERS]
    if mask is None and all(x is None for x in markers):
        return Text(None, None, torch.arange(shape[1], device="cpu")[None])
    if mask is not None:
        inputs.check_mask(mask, *shape)
    *others, labels = markers
    real, ids, positions = torch.ops.attnspec.documents(mask, *others, *shape, no_packing, no_gaps, labels)
    return Text(None if mask is None else real, None if all(x is None for x in markers) else ids, positions)


torch.library.define(
    "attnspec::documents",
    "(Tensor? attention_mask, Tensor? position_ids, Tensor? seq_idx, Tensor? cu_seq_lens_q, "
    "SymInt batch_size, SymInt length, str? no_packing, bool no_gaps, Tensor? document_ids=None) "
    "-> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)


@torch.library.impl("attnspec::documents", "default")
def _documents(*arguments: Any) -> tuple[Tensor, ...]:
    rows, length, no_packing, no_gaps = arguments[4:8]
    # The dispatcher leaves out a last argument that has its default.
    given = dict(zip(("attention_mask", *_MARKERS), (*arguments[:4], *arguments[8:]), strict=False))
    text = read(given, (rows, length), None, no_packing, no_gaps)
    results = True if text.mask is None else text.mask, text.progress.document_id, text.positions.numpy()
    return tuple(torch.from_numpy(np.broadcast_to(x, (rows, length)).copy()) for x in results)


@torch.library.register_fake("attnspec::documents")
def _empty_documents(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(
        torch.empty(arguments[4:6], dtype=x, device="cpu") for x in (torch.bool, torch.int64, torch.int64)
    )


def _with_text_positions(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """An image's axes fall and rise within a document. Qwen-VL puts the text's before its three."""
    positions = arguments.get("position_ids")
    if getattr(positions, "ndim", 0) != 3:
        return arguments
    return {
        **arguments,
        "position_ids": arguments["position_ids"][0] if len(arguments["position_ids"]) == 4 else None,
    }


def advance(
    so_far: Progress, start: int, arguments: Mapping[str, Any], real: Bools | None, shape: tuple[int, int]
) -> tuple[Progress, Ints | None]:
    """The progress over the columns from `start`, and their document ids if a document starts among them."""
    before = Progress(*(x[:, -1:] for x in so_far))
    is_real = np.ones((1, shape[1]), bool) if real is None else real
    count = is_real.cumsum(1)
    may_start = is_real & (before.position + count > 0)  # a row's first token opens no second document

    if arguments.get("position_ids") is None:
        given = before.position_id + count * _UNIT
    else:
        scaled = _array(arguments["position_ids"], torch.float64) * _UNIT
        given = per_token("position_ids", scaled.astype(np.int64), shape)
    position_id = _carried(given, is_real, before.position_id)
    first_id = _carried(given, is_real & ~may_start, before.first_position_id)[:, 1:]

    label, starts = _labelled_starts(arguments, before.label, is_real, may_start, shape)
    if starts is None:
        starts = _inner_bounds(arguments.get("cu_seq_lens_q"), is_real, shape)
        previous = position_id[:, :-1]
        is_origin = (given == 0) | (given == first_id)
        goes_back = (given < previous) | ((given == previous) & is_origin)
        goes_back = goes_back & may_start & ~((count == 1) & _counts_anew(before, start, given))
        _refuse_other_falls(goes_back & ~is_origin & ~starts, previous, given, start)
        starts = starts | goes_back

    ids = before.document_id + starts.cumsum(1)
    last = (
        np.broadcast_to(x[:, 0], len(ids)) for x in (before.position, before.position, before.document_id)
    )
    tokens = number_tokens(Arrays(shape[1], real, ids), len(ids), LastTokens(*last))
    positions = np.zeros_like(ids)
    positions[tokens.row, tokens.slot] = tokens.position
    positions = _carried(positions, is_real, before.position)[:, 1:]
    progress = Progress(*np.broadcast_arrays(position_id[:, 1:], first_id, label, ids, positions))
    return progress, ids if starts.any() else None


def _carried(values: Ints, counts: Bools, first: Any) -> Ints:
    """Returns `first`, and then for each column the last value up to it that counts.

    [7, 8, 9] where [1, 0, 1] count, after 5, gives [5, 7, 7, 9].
    """
    values, columns, first = np.broadcast_arrays(values, counts * np.arange(1, counts.shape[1] + 1), first)
    values = np.concatenate([first[:, :1], values], 1)
    latest = np.take_along_axis(values, np.maximum.accumulate(columns, 1), 1)
    return np.concatenate([first[:, :1], latest], 1)


def _labelled_starts(
    arguments: Mapping[str, Any], before: Ints, is_real: Bools, may_start: Bools, shape: tuple[int, int]
) -> tuple[Ints, Bools | None]:
    """Returns each column's label, and where `document_ids` or `seq_idx` change: None if neither is given."""

    def changes(name: str, first: Any) -> tuple[Ints, Bools]:
        labels = _carried(per_token(name, _array(arguments[name]), shape), is_real, first)
        return labels[:, 1:], (labels[:, 1:] != labels[:, :-1]) & (labels[:, :-1] != _UNKNOWN) & may_start

    if arguments.get("document_ids") is None:
        return (before, None) if arguments.get("seq_idx") is None else changes("seq_idx", before)
    if arguments.get("seq_idx") is not None:
        by_ids, by_seq_idx = (changes(name, _UNKNOWN)[1] for name in ("document_ids", "seq_idx"))
        if (by_ids != by_seq_idx).any():
            raise ValueError("document_ids and seq_idx start documents in different places: pass one of them")
    # As in a layer's cache, tokens that came without an id have 0.
    return changes("document_ids", np.where(before == _UNKNOWN, 0, before))


def _inner_bounds(ends: Tensor | None, is_real: Bools, shape: tuple[int, int]) -> Bools:
    """Returns the tokens at which `cu_seq_lens_q` starts a sequence within a row."""
    if ends is None:
        return np.zeros_like(is_real)
    numbers = _sequence_numbers(_array(ends), np.broadcast_to(is_real, shape))
    previous = _carried(numbers, is_real, -1)[:, :-1]
    return (numbers != previous) & (previous >= 0) & is_real


def _counts_anew(before: Progress, start: int, given: Ints) -> Bools:
    """Returns where a position only counts the same row in another way than the cached tokens' did.

    A model's own ids count columns, and those of `generate` real tokens. So after two columns of padding and
    three tokens, 4 is followed by 3. Both kinds begin at 0, or both at 1.
    """
    origin = before.position_id - (start - 1) * _UNIT
    follows = given == origin + (before.position + 1) * _UNIT
    return np.isin(origin, (0, _UNIT)) & follows & (before.document_id == 0)


def _refuse_other_falls(falls: Bools, previous: Ints, given: Ints, start: int) -> None:
    if falls.any():
        row, column = np.argwhere(falls)[0]
        old, new = (np.broadcast_to(x, falls.shape)[row, column] / _UNIT for x in (previous, given))
        raise ValueError(
            f"position_ids fall from {old:.10g} to {new:.10g} in row {row}, column {start + column}, which "
            "is neither 0 nor where the row began. That may start a document or a branch of a tree. Pass "
            "document_ids= to say where documents start: all zeros for none, with a tree's pairs in the "
            "pattern, as parents= is not supported"
        )


def _sequence_numbers(ends: Ints, real: Bools) -> Ints:
    """The bounds run through all rows, and count either every column or the real tokens only."""
    is_list = ends.ndim == 1 and ends.dtype.kind in "iu" and len(ends) > 1
    if not is_list or ends[0] or (ends[1:] < ends[:-1]).any() or ends[-1] not in (real.size, real.sum()):
        raise ValueError(
            f"cu_seq_lens_q is {np.array2string(ends, threshold=8)}; expected integers that rise from 0 to "
            f"the number of new tokens, {real.sum()}"
        )
    index = np.arange(real.size) if ends[-1] == real.size else real.cumsum() - 1
    return np.searchsorted(ends, index, "right").reshape(real.shape)


def _array(value: Any, dtype: torch.dtype | None = None) -> Any:
    return torch.as_tensor(value, dtype=dtype, device="cpu").detach().numpy()
