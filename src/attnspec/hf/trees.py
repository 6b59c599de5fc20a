"""`parents=` in a call of a patterned model: its tokens' positions, and what a cache keeps of them.

A model learns where a token stands from `position_ids` alone, and these default to the tokens' depths. After
cached tokens they go on from the last real one. `documents.py` reads all other calls, and defines the terms.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.compiler.batch import Bools, Ints
from attnspec.hf import discover, documents
from attnspec.hf.context import Arguments, CallerNotes
from attnspec.hf.documents import CachedText, Progress, Text
from attnspec.hf.families.registry import family_of
from attnspec.runtime.batch import as_tensor, prepare


def note_head_arguments(caller: CallerNotes, keywords: Arguments) -> None:
    """Notes whether the caller gave a tree its positions. Raises ValueError for a head's own loss."""
    caller.gave_no_position_ids |= keywords.get("position_ids") is None
    if keywords.get("labels") is not None and keywords.get("shift_labels") is None:
        raise ValueError(
            "got labels beside parents: the model would have each slot predict the next, which in a tree may "
            "not be its child. Compute the loss from the logits, each token's at its parent's slot"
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


def read(arguments: Arguments, tokens: Tensor, cache: CachedText | None, numbering: Numbering) -> Text:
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
    first_id = numbering.first_id
    root_ids: Tensor | int = first_id
    if cache is not None and cache.length:
        before = cache.progress
        positions = torch.where(depths < 0, -1, depths + torch.from_numpy(before.position + 1))
        # Where the model has made the ids itself, the cache has counted them from 0.
        is_from_zero = (before.first_position_id < first_id * documents.UNIT) | (before.position < 0)
        root_ids = torch.from_numpy(before.position_id // documents.UNIT + 1 + is_from_zero * first_id)
    if numbering.are_by_slot:
        root_ids = _first_of_consecutive(arguments["position_ids"]).cpu()
    if numbering.are_by_slot or arguments.get("position_ids") is None:
        arguments["position_ids"] = (depths.clamp(min=0) + root_ids).to(tokens.device)
    return text._replace(positions=positions, parents=parents, position_ids=arguments["position_ids"])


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
