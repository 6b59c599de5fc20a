"""Finds the pattern that equals one of transformers' mask functions.

A mask function says whether query `i` sees key `j`, at any length. We ask it how far a token sees, and
compare it with each pattern of that width, wherever they could differ. `trace.py` gets the functions.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnspec.compiler.batch import MAX_TOKENS
from attnspec.hf.adapters.spans import IMAGE, PREFIX
from attnspec.hf.attention import INDICES
from attnspec.hf.importer.trace import AttentionCall, MaskFunction

_WIDEST_WITH_TYPES = 2**22  # that run has an array of twice as many tokens


class TextPattern(NamedTuple):
    """A layer's mask on plain text."""

    text: str
    causal: bool
    width: int  # of its window or chunk; 0 if it has none
    mask_function: MaskFunction


def text_pattern(function: MaskFunction) -> TextPattern:
    """Returns `global`, the window or the chunks that the function shows, or raises ValueError.

    >>> text_pattern(lambda row, head, i, j: (j <= i) & (i - j < 5)).text
    'local(5)'
    """
    # From how far on the first token is seen, and how far ahead it sees.
    distances = range(1, MAX_TOKENS)
    back = bisect_left(distances, True, key=lambda d: not _seen(function, torch.tensor(d), torch.tensor(0)))
    ahead = bisect_left(distances, True, key=lambda d: not _seen(function, torch.tensor(0), torch.tensor(d)))
    causal = ahead == 0
    width = back + 1 if back < len(distances) else 0
    j = _around(0, back, ahead, 2 * width, 3 * width, *(2**power for power in range(3, 24)))
    j = j[j < MAX_TOKENS]
    i = j[:, None]
    candidates = {"global": (i >= 0) & (j >= 0)}
    if width:
        if causal:
            window = f"local({width})"
        elif ahead == back:
            window = f"local({2 * back})"
        else:
            window = f"window({back}, {ahead})"
        candidates[window] = (i - j <= back) & (j - i <= ahead)
        candidates[f"chunked({width})"] = i // width == j // width
    seen = _seen(function, i, j)
    for text, pairs in candidates.items():
        if torch.equal(seen, pairs & (j <= i) if causal else pairs):
            return TextPattern(text, causal, width, function)
    raise ValueError("its mask is neither global, nor a window, nor chunks")


def indices_are_causal(call: AttentionCall) -> bool:
    """Returns whether a layer with an indexer is causal. Raises unless it sees just the keys it picks."""
    indices = call.keywords[INDICES]
    n = call.k.shape[2]
    if indices.ndim != 3 or indices.is_meta:
        raise ValueError("its indexer does not give one list of keys for each query")
    slots = torch.where((indices[0] >= 0) & (indices[0] < n), indices[0], n).long()
    picked = torch.zeros(len(slots), n + 1, dtype=torch.bool).scatter_(1, slots, True)[:, :n]
    mask = call.mask
    if mask is not None:
        seen = mask if mask.dtype == torch.bool else mask == 0
        if mask.is_meta or not bool((seen == picked).all()):
            raise ValueError("its layers see other keys than those that their indexer picks")
    return bool(getattr(call.module, "is_causal", True))


def token_types(width: int) -> Tensor:
    """Returns token types to probe a mask with: runs of 0 and 1 longer than the window, and short ones."""
    if width > _WIDEST_WITH_TYPES:
        raise ValueError(f"its window is {width:,}; with token types the limit is {_WIDEST_WITH_TYPES:,}")
    return torch.tensor([0, 1, 0, 1, 0]).repeat_interleave(torch.tensor([width + 4, width + 4, 3, 3, 3]))


def span_terms(plain: TextPattern, function: MaskFunction, types: Tensor) -> tuple[str | None, str]:
    """Returns the input and the terms that a pattern gains if `function` is its mask under `types`."""
    starts = types.diff(prepend=types[:1] - 1) != 0
    j = _around(*starts.nonzero()[:, 0].tolist(), plain.width, len(types))
    j = j[j < len(types)]
    i = j[:, None]
    seen = _seen(function, i, j)
    on_text = _seen(plain.mask_function, i, j)
    if torch.equal(seen, on_text):
        return None, ""
    for name, numbers in _spans(types, starts):
        span = f"same({name}) & where({name}[i] > 0)"
        pairs = (numbers[i] == numbers[j]) & (numbers[i] > 0)
        if torch.equal(seen, on_text | pairs & (j > i)):
            return name, f" | ahead({span})"
        if torch.equal(seen, on_text | pairs):
            return name, f" | {span} | ahead({span})"
    raise ValueError("its mask depends on token types, and marks neither images nor a prefix")


def _spans(types: Tensor, starts: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields what the types may mark, as an input's name and values: images, or a prefix of 1 or of 0."""
    yield IMAGE, starts.cumsum(0) * types
    yield PREFIX, types
    yield PREFIX, 1 - types


def _around(*positions: int) -> Tensor:
    """Returns the positions within 3 of any of these."""
    return (torch.tensor(positions)[:, None] + torch.arange(-3, 4)).clamp(min=0).unique()


def _seen(function: MaskFunction, i: Tensor, j: Tensor) -> Tensor:
    zero = torch.tensor(0)
    with _EndlessConstants():
        return function(zero, zero, *torch.broadcast_tensors(i, j))


class _EndlessConstants(TorchFunctionMode):
    """Lets a mask function read past the end of an array that has one value for all of a run's tokens."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and args[0].ndim == 2 and len(args[0].unique()) == 1:
            array, (row, position) = args
            return array[row, position.clamp(max=array.shape[1] - 1)]
        return function(*args, **(kwargs or {}))
