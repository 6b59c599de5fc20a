"""Reads a row's padding, and where its documents start, from the arguments of a model's call.

If `document_ids` or `seq_idx` is given, a document starts at each change of it, and nowhere else. Otherwise
one starts where `position_ids` go back to 0 or to where the row began, and at each inner bound of
`cu_seq_lens_q`. Any other fall of the positions could as well be a branch of a tree, so it raises.

    position_ids   0 1 2 0 1 9      the model's own, which may jump ahead
    document_id    0 0 0 1 1 1
    position       0 1 2 0 1 2      a pattern's `i` and `j`

A **column** is a place in a row, counted from the first cached token. It holds a **real** token or padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from attnspec.compiler.batch import Arrays, Bools, Ints, LastTokens, number_tokens, per_token, real_tokens
from attnspec.runtime.batch import to_numpy

MARKERS = "position_ids", "seq_idx", "cu_seq_lens_q", "document_ids"
_UNKNOWN = np.iinfo(np.int64).max  # a row has had no token yet, or no label
_UNLABELLED = _UNKNOWN - 1  # the label of a document that positions or bounds have started
UNIT = 2**16  # position ids are kept in fixed point, as interpolated ones have fractions


class Progress(NamedTuple):
    """Where each row stands after each of some columns. Arrays are (batch or 1, columns).

    A cache keeps the last columns in a `History`, so that it does not matter how a text is cut into calls.
    """

    position_id: Ints  # of the last real token
    first_position_id: Ints  # of the row's first real token
    label: Ints  # the last real token's `document_ids` or `seq_idx`
    document_id: Ints  # 0 for a row's first document
    position: Ints  # a pattern's `i` for the last real token; -1 before the first


# Before the first token.
START = Progress(*np.array([-UNIT, _UNKNOWN, _UNKNOWN, 0, -1])[:, None, None])


class Text(NamedTuple):
    """What a call's arguments say of its tokens. A mask is None if there is no padding."""

    mask: Bools | Tensor | None  # of the new tokens
    document_ids: Ints | Tensor | None  # None if no document starts among them
    positions: Tensor  # in their documents, and -1 for padding: (batch or 1, new tokens)
    real: Bools | None = None  # the mask with the cached tokens
    progress: Progress = START
    parents: Tensor | None = None  # of a tree, which `trees.py` reads
    position_ids: Tensor | None = None  # of such a tree


class CachedText(Protocol):
    """What `read` needs of a cache."""

    @property
    def progress(self) -> Progress: ...

    @property
    def length(self) -> int: ...

    def check_call(self, batch_size: int, real: Bools | None) -> None: ...


def read(
    arguments: Mapping[str, Any],
    shape: tuple[int, int],
    cache: CachedText | None,
    no_packing: str | None,
    no_gaps: bool,
) -> Text:
    """Returns what the arguments say of (rows, new tokens) that follow those of the cache.

    `no_packing` is the text of the error to raise if a row has several documents, or None if it may.
    With `no_gaps`, padding between real tokens raises.
    """
    rows, count = shape
    start = 0 if cache is None else cache.length
    real = _real_columns(arguments.get("attention_mask"), rows, start + count)
    if cache is not None and start:
        cache.check_call(rows, real)
    if no_gaps and real is not None and _has_gaps(real):
        raise ValueError(
            "attention_mask has padding between tokens. This model's bias counts columns, and a pattern "
            "counts real tokens: pad at the ends only"
        )
    mask = None if real is None or real[:, start:].all() else real[:, start:]
    before = START if cache is None else cache.progress
    of_text = {**arguments, "position_ids": text_position_ids(arguments.get("position_ids"))}
    progress, ids = _advance(before, start, of_text, mask, shape)
    if ids is not None and no_packing:
        raise ValueError(no_packing)
    positions = np.where(True if mask is None else mask, progress.position, -1)
    return Text(mask, ids, torch.from_numpy(positions), real, progress)


def read_traced(
    arguments: Mapping[str, Any], shape: tuple[int, int], cache: object, no_packing: str | None, no_gaps: bool
) -> Text:
    """Returns what `read` does, for a tracer: the op below looks at the values.

    It takes `cache` only to have the signature of `read`. No traced call follows cached tokens.
    """
    mask = arguments.get("attention_mask")
    markers = [arguments.get(name) for name in MARKERS]
    has_markers = any(marker is not None for marker in markers)
    if mask is None and not has_markers:
        return Text(None, None, torch.arange(shape[1], device="cpu")[None], progress=START)
    if mask is not None:
        _check_mask(mask, *shape)
    *others, labels = markers  # `document_ids` come last in the op's schema
    real, ids, positions = torch.ops.attnspec.documents(mask, *others, *shape, no_packing, no_gaps, labels)
    return Text(None if mask is None else real, ids if has_markers else None, positions, progress=START)


def _real_columns(mask: Tensor | None, batch_size: int, length: int) -> Bools | None:
    """Returns which of `length` columns, the cached ones included, are real, or None for all."""
    if mask is None:
        return None
    _check_mask(mask, batch_size, length)
    real = real_tokens(to_numpy(mask), (batch_size, length))
    return None if real.all() else real


def _has_gaps(real: Bools) -> bool:
    """Returns whether some row has more than one run of real tokens."""
    starts_run = np.diff(real.view(np.int8), prepend=0) > 0
    return starts_run.sum(1).max() > 1


def _check_mask(mask: object, batch_size: int, length: int) -> None:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        got = f"a {mask.ndim}-D tensor" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask is {got}; expected a 2-D padding mask. The pattern says which pairs are seen. "
            "If a model around these layers made that mask, call attnspec.hf.apply on that model instead"
        )
    if mask.shape != (batch_size, length):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected (batch, cached + new tokens) = "
            f"{(batch_size, length)}"
        )


# It returns the mask, the document ids and the positions, each (batch_size, length).
torch.library.define(
    "attnspec::documents",
    "(Tensor? attention_mask, Tensor? position_ids, Tensor? seq_idx, Tensor? cu_seq_lens_q, "
    "SymInt batch_size, SymInt length, str? no_packing, bool no_gaps, Tensor? document_ids=None) "
    "-> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)


@torch.library.impl("attnspec::documents", "default")
def _documents(
    mask: Tensor | None,
    position_ids: Tensor | None,
    seq_idx: Tensor | None,
    cu_seq_lens_q: Tensor | None,
    rows: int,
    length: int,
    no_packing: str | None,
    no_gaps: bool,
    document_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Runs the op: `read`, with every result as a tensor of (rows, length)."""
    markers = zip(MARKERS, (position_ids, seq_idx, cu_seq_lens_q, document_ids), strict=True)
    text = read(dict(markers, attention_mask=mask), (rows, length), None, no_packing, no_gaps)
    results = True if text.mask is None else text.mask, text.progress.document_id, text.positions.numpy()
    return tuple(torch.from_numpy(np.broadcast_to(x, (rows, length)).copy()) for x in results)


@torch.library.register_fake("attnspec::documents")
def _empty_documents(*arguments: Any) -> tuple[Tensor, ...]:
    shape = arguments[4:6]  # batch_size and length
    return tuple(torch.empty(shape, dtype=x, device="cpu") for x in (torch.bool, torch.int64, torch.int64))


def text_position_ids(position_ids: Any) -> Any:
    """Returns a call's position ids, or None if they are of images, which fall and rise within a document."""
    if getattr(position_ids, "ndim", 0) != 3:
        return position_ids
    # Qwen-VL puts the text's before its three axes.
    return position_ids[0] if len(position_ids) == 4 else None


def _advance(
    before: Progress, start: int, arguments: Mapping[str, Any], real: Bools | None, shape: tuple[int, int]
) -> tuple[Progress, Ints | None]:
    """Returns the progress over the columns from `start`, and their document ids if a document starts.

    `before` is the progress at the one column before them.
    """
    if real is None and (progress := _going_on(before, arguments, shape)):
        return progress, None
    is_real = np.ones((1, shape[1]), bool) if real is None else real
    count = is_real.cumsum(1)  # of this call's real tokens, up to each column
    may_start = is_real & (before.position + count > 0)  # a row's first token opens no second document

    if arguments.get("position_ids") is None:
        position_ids = before.position_id + count * UNIT
    else:
        position_ids = per_token("position_ids", fixed_point(arguments["position_ids"]), shape)
    latest_id, first_id = ids_so_far(before, position_ids, is_real, is_real & ~may_start)

    label, starts = _labelled_starts(arguments, before.label, is_real, may_start, shape)
    if starts is None:  # with no labels, the bounds and the positions say where documents start
        starts = _inner_bounds(arguments.get("cu_seq_lens_q"), is_real, shape)
        previous = latest_id[:, :-1]
        is_origin = (position_ids == 0) | (position_ids == first_id)
        goes_back = (position_ids < previous) | ((position_ids == previous) & is_origin)
        goes_back = goes_back & may_start & ~((count == 1) & _counts_anew(before, start, position_ids))
        _refuse_other_falls(goes_back & ~is_origin & ~starts, previous, position_ids, start)
        starts = starts | goes_back
        label = np.where(starts.cumsum(1) > 0, _UNLABELLED, label)

    # Each token's position in its document is counted as a layer will count it.
    ids = before.document_id + starts.cumsum(1)
    position = np.broadcast_to(before.position[:, 0], len(ids))
    last = LastTokens(position, position, np.broadcast_to(before.document_id[:, 0], len(ids)))
    arrays = Arrays(shape[1], real, ids)
    positions = last.after_each_slot(arrays, number_tokens(arrays, len(ids), last)).position
    progress = Progress(*np.broadcast_arrays(latest_id[:, 1:], first_id, label, ids, positions))
    return progress, ids if starts.any() else None


def _going_on(before: Progress, arguments: Mapping[str, Any], shape: tuple[int, int]) -> Progress | None:
    """Returns the progress over real tokens if it is plain that no document starts, as in most calls."""
    if any(arguments.get(name) is not None for name in MARKERS[1:]):
        return None
    count = np.arange(1, shape[1] + 1)
    ids = before.position_id + count * UNIT
    if arguments.get("position_ids") is not None:
        given = per_token("position_ids", fixed_point(arguments["position_ids"]), shape)
        if (given != ids).any():
            return None
    first_id = np.where(before.position < 0, ids[:, :1], before.first_position_id)
    same = np.zeros_like(ids)
    return Progress(
        ids, first_id + same, before.label + same, before.document_id + same, before.position + count
    )


def fixed_point(position_ids: object) -> Ints:
    """Returns a caller's position ids on the host, as `Progress` keeps them."""
    return (_array(position_ids, torch.float64) * UNIT).astype(np.int64)


def ids_so_far(before: Progress, position_ids: Ints, is_real: Bools, is_first: Bools) -> tuple[Ints, Ints]:
    """Returns the last real token's id before and after each column, and the first's after each."""
    latest_id = _carried(position_ids, is_real, before.position_id)
    return latest_id, _carried(position_ids, is_first, before.first_position_id)[:, 1:]


def _carried(values: Ints, is_taken: Bools, first: Ints | int) -> Ints:
    """Returns, for each row, `first` and then the last value that was taken up to each column.

    >>> _carried(np.array([[7, 8, 9]]), np.array([[True, False, True]]), first=5).tolist()
    [[5, 7, 7, 9]]
    """
    numbers = is_taken * np.arange(1, is_taken.shape[1] + 1)  # 0 stands for `first`
    values, numbers, first = np.broadcast_arrays(values, numbers, first)
    values = np.concatenate([first[:, :1], values], 1)
    latest = np.take_along_axis(values, np.maximum.accumulate(numbers, 1), 1)
    return np.concatenate([first[:, :1], latest], 1)


def _labelled_starts(
    arguments: Mapping[str, Any], before: Ints, is_real: Bools, may_start: Bools, shape: tuple[int, int]
) -> tuple[Ints, Bools | None]:
    """Returns each column's label, and where `document_ids` or `seq_idx` change: None if neither is given."""

    def changes(name: str, first: Ints | int) -> tuple[Ints, Bools]:
        """Returns those results for one argument. `first` is the label before the call's first column."""
        if np.any(before == _UNLABELLED):
            raise ValueError(
                f"got {name}, but position_ids or cu_seq_lens_q started the cached tokens' last document, so "
                f"nothing says whether these ids continue it: pass {name} in every call of this cache"
            )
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


def _counts_anew(before: Progress, start: int, position_ids: Ints) -> Bools:
    """Returns where a position only counts the same row in another way than the cached tokens' did.

    A model's own ids count columns, and those of `generate` real tokens. So after two columns of padding and
    three tokens, 4 is followed by 3. Both kinds begin at 0, or both at 1.
    """
    origin = before.position_id - (start - 1) * UNIT
    follows = position_ids == origin + (before.position + 1) * UNIT
    return np.isin(origin, (0, UNIT)) & follows & (before.document_id == 0)


def _refuse_other_falls(falls: Bools, previous: Ints, position_ids: Ints, start: int) -> None:
    if falls.any():
        row, column = np.argwhere(falls)[0]
        old, new = (np.broadcast_to(x, falls.shape)[row, column] / UNIT for x in (previous, position_ids))
        raise ValueError(
            f"position_ids fall from {old:.10g} to {new:.10g} in row {row}, column {start + column}, which "
            "is neither 0 nor where the row began. That may start a document or a branch of a tree. Pass "
            "document_ids= to say where documents start, or parents= for a tree"
        )


def _sequence_numbers(ends: Ints, real: Bools) -> Ints:
    """Returns each column's sequence. Bounds run through all rows, and count columns or real tokens."""
    is_list = ends.ndim == 1 and ends.dtype.kind in "iu" and len(ends) > 1
    if not is_list or ends[0] or (ends[1:] < ends[:-1]).any() or ends[-1] not in (real.size, real.sum()):
        raise ValueError(
            f"cu_seq_lens_q is {np.array2string(ends, threshold=8)}; expected integers that rise from 0 to "
            f"the number of new tokens, {real.sum()}"
        )
    index = np.arange(real.size) if ends[-1] == real.size else real.cumsum() - 1
    return np.searchsorted(ends, index, "right").reshape(real.shape)


def _array(value: object, dtype: torch.dtype | None = None) -> np.ndarray:
    return torch.as_tensor(value, dtype=dtype, device="cpu").detach().numpy()
