"""`parents=` in a call of a patterned model: its tokens' positions, and what a cache keeps of them.

A model learns where a token stands from `position_ids` alone, and these default to the tokens' depths. After
cached tokens they go on from the last real one. `documents.py` reads all other calls, and defines the terms.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from attnspec.compiler.batch import Bools, Ints
from attnspec.hf import discover, documents
from attnspec.hf.context import Arguments, CallerNotes
from attnspec.hf.documents import CachedText, Progress, Text
from attnspec.hf.families.registry import family_of
from attnspec.runtime.batch import as_tensor, prepare


class CachedPaths(CachedText, Protocol):
    """What a tree's call needs of a cache."""

    real: Bools | None
    knows_ids: bool


def note_head_arguments(caller: CallerNotes, keywords: Arguments) -> None:
    """Notes whether the caller gave a tree its positions. Raises ValueError for a head's own loss."""
    caller.gave_no_position_ids |= keywords.get("position_ids") is None
    if keywords.get("labels") is not None and keywords.get("shift_labels") is None:
        raise ValueError(
            "got labels beside parents: a model's own loss may have each slot predict the next, which in a "
            "tree need not be its child. Compute the loss from the logits, or pass shift_labels too"
        )


class Numbering(NamedTuple):
    """How a tree's call comes by its `position_ids`."""

    first_id: int = 0  # that the model gives a text's first token
    are_by_slot: bool = False  # the call has some, but a model around the body made them, blind to the tree

    @staticmethod
    def of(body: Any, caller: CallerNotes, arguments: Arguments) -> Numbering:
        """Raises ValueError if the body places its tokens by anything but `position_ids`."""
        if (
            not discover.argument_named(body, "position_ids")
            or family_of(body.config.model_type).counts_slots
        ):
            raise ValueError(
                f"got parents, but {type(body).__name__} places tokens by their slots, and not by their ids"
            )
        # RoBERTa and its kin count on from the id of their padding.
        counting = [part for part in body.children() if hasattr(part, "create_position_ids_from_input_ids")]
        first_id = counting[0].padding_idx + 1 if counting else 0
        return Numbering(first_id, caller.gave_no_position_ids and arguments.get("position_ids") is not None)


def read(arguments: Arguments, tokens: Tensor, cache: CachedPaths | None, numbering: Numbering) -> Text:
    """Returns what `documents.read` does for a tree. It takes `parents` out of the arguments.

    It also gives them `position_ids`, unless the caller has.
    """
    for name in "document_ids", "seq_idx", "cu_seq_lens_q":
        if arguments.get(name) is not None:
            raise ValueError(f"got both {name} and parents: give each document a root of its own, with -1")
    rows, count = tokens.shape[:2]
    parents = as_tensor(arguments.pop("parents"))
    read_padding = documents.read_traced if torch.compiler.is_compiling() else documents.read
    text = read_padding(
        {"attention_mask": arguments.get("attention_mask")}, (rows, count), cache, None, False
    )
    depths = prepare(attention_mask=text.mask, parents=parents).positions(rows, count)
    positions = depths
    cached = cache if cache is not None and cache.length else None
    if cached is not None:
        positions = torch.where(depths < 0, -1, depths + torch.from_numpy(cached.progress.position + 1))
    root_ids: Tensor | int | None = None
    if numbering.are_by_slot and (cached is None or cached.real is None):
        root_ids = _first_of_consecutive(arguments["position_ids"]).cpu()
    elif numbering.are_by_slot or arguments.get("position_ids") is None:
        root_ids = numbering.first_id if cached is None else _next_ids(cached, numbering.first_id)
    elif cached is not None:
        _check_ids_go_on(arguments["position_ids"], depths, cached.progress)
    if root_ids is not None:
        arguments["position_ids"] = (depths.clamp(min=0) + root_ids).to(tokens.device)
    return text._replace(positions=positions, parents=parents, position_ids=arguments["position_ids"])


def skip_kept_padding(arguments: Arguments, tokens: Tensor, cache: CachedPaths) -> None:
    """Gives a call the mask and the ids that it lacks, since the model knows nothing of `keep`'s padding."""
    rows, count = tokens.shape[:2]
    if cache.real is None or len(cache.real) != rows:
        return
    if arguments.get("attention_mask") is None:
        real = np.pad(cache.real, ((0, 0), (0, count)), constant_values=True)
        arguments["attention_mask"] = torch.from_numpy(real).to(tokens.device)
    if arguments.get("position_ids") is None and arguments.get("parents") is None:
        text = documents.read(arguments, (rows, count), cache, None, False)
        is_real = torch.ones(rows, count) if text.mask is None else torch.as_tensor(text.mask)
        steps = (is_real.long().cumsum(1) - 1).clamp(min=0)
        arguments["position_ids"] = (steps + _next_ids(cache, 0)).to(tokens.device)


def _next_ids(cache: CachedPaths, first_id: int) -> Tensor:
    """Returns the id of a token that follows each row's cached ones. `first_id` is that of a text's first."""
    if cache.real is not None and not cache.knows_ids:
        raise ValueError(
            "the cache has padded tokens that came without position_ids, and some models number those by "
            "columns and others by real tokens: with trees, pass position_ids in a call that has padding"
        )
    before = cache.progress
    next_id = before.position_id // documents.UNIT + 1
    tokens = cache.length if cache.real is None else cache.real.sum(1, keepdims=True)
    # Where the model has made the ids itself, the cache has counted them from 0.
    is_from_zero = (next_id == tokens) & ((before.first_position_id == 0) | (before.position < 0))
    return torch.from_numpy(next_id + is_from_zero * first_id)


def _check_ids_go_on(position_ids: Tensor, depths: Tensor, before: Progress) -> None:
    """Raises ValueError if a root's id starts its row anew, as those of `prefix_tree` would."""
    text_ids = documents.text_position_ids(position_ids)
    if text_ids is None:
        return
    ids = documents.fixed_point(text_ids)
    restarts = (ids == 0) & (before.position >= 0) & (before.position_id >= 0)
    if (restarts & (depths.numpy() == 0)).any():
        raise ValueError(
            "position_ids give a root 0, but it follows the cached tokens: count on from those, or pass none"
        )


def _first_of_consecutive(position_ids: Tensor) -> Tensor:
    """Returns each row's first id. Raises unless they count up by one, as they do not across an image."""
    are_consecutive = (position_ids.diff() == 1).all()
    refusal = "got parents, but the model numbers these tokens in a way of its own: pass position_ids"
    if torch.compiler.is_compiling():
        torch._assert_async(are_consecutive, refusal)
    elif not are_consecutive:
        raise ValueError(refusal)
    return position_ids[..., :1]


def kept(before: Progress, position_ids: Tensor, slots: Ints) -> Progress:
    """Returns the progress over those slots, (batch, count), of a tree with these position ids."""
    is_real: Bools = slots >= 0
    count = is_real.cumsum(1)
    text_ids = documents.text_position_ids(position_ids)
    if text_ids is None:
        ids = before.position_id + count * documents.UNIT
    else:
        ids = np.take_along_axis(documents.fixed_point(text_ids), slots.clip(0), 1)
    latest_id, first_id = documents.ids_so_far(before, ids, is_real, is_real & (before.position + count == 0))
    fields = latest_id[:, 1:], first_id, before.label, before.document_id, before.position + count
    return Progress(*np.broadcast_arrays(*fields))
