"""`parents=` in a call of a patterned model: its tokens' positions, and what a cache keeps of them.

A model learns where a token stands from `position_ids` alone, and these default to the tokens' depths. After
cached tokens they go on from the last real one. `documents.py` reads all other calls, and defines the terms.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from attnspec.compiler.batch import Bools, Ints
from attnspec.hf import discover, documents
from attnspec.hf.context import Arguments
from attnspec.hf.documents import CachedText, Progress, Text
from attnspec.runtime.batch import as_tensor, prepare


def check_head_arguments(keywords: Arguments) -> None:
    """Raises ValueError if a head is to compute its own loss on a tree."""
    if keywords.get("labels") is not None and keywords.get("shift_labels") is None:
        raise ValueError(
            "got labels beside parents: the model would have each slot predict the next, which in a tree may "
            "not be its child. Compute the loss from the logits, each token's at its parent's slot"
        )


def first_position_id(body: nn.Module) -> int:
    """Returns the id that the model gives a text's first token. Raises ValueError if it takes no such ids."""
    if not discover.argument_named(body, "position_ids"):
        raise ValueError(f"got parents, but {type(body).__name__} takes no position_ids to place a tree by")
    embeddings = getattr(body, "embeddings", None)
    counts_from_padding = hasattr(embeddings, "create_position_ids_from_input_ids")  # as RoBERTa does
    return embeddings.padding_idx + 1 if counts_from_padding else 0  # type: ignore[union-attr]


def read(arguments: Arguments, tokens: Tensor, cache: CachedText | None, first_id: int) -> Text:
    """Returns what `documents.read` does for a tree. It takes `parents` out of the arguments.

    It also gives them `position_ids`, unless they have some. A text's first token has the id `first_id`.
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
    root_ids: Tensor | int = first_id
    if cache is not None and cache.length:
        before = cache.progress
        positions = torch.where(depths < 0, -1, depths + torch.from_numpy(before.position + 1))
        # Where the model has made the ids itself, the cache has counted them from 0.
        is_from_zero = (before.first_position_id < first_id * documents.UNIT) | (before.position < 0)
        root_ids = torch.from_numpy(before.position_id // documents.UNIT + 1 + is_from_zero * first_id)
    if arguments.get("position_ids") is None:
        arguments["position_ids"] = (depths.clamp(min=0) + root_ids).to(tokens.device)
    return text._replace(positions=positions, parents=parents, position_ids=arguments["position_ids"])


def kept(before: Progress, position_ids: Tensor, slots: Ints) -> Progress:
    """Returns the progress over those slots, (batch, count), of a tree with these position ids."""
    is_real: Bools = slots >= 0
    if position_ids.ndim == 3:  # Qwen-VL has several axes, and the text's is the first
        position_ids = position_ids[0]
    ids = np.take_along_axis(documents.fixed_point(position_ids), slots.clip(0), 1)
    count = is_real.cumsum(1)
    latest_id, first_id = documents.ids_so_far(before, ids, is_real, is_real & (before.position + count == 0))
    fields = latest_id[:, 1:], first_id, before.label, before.document_id, before.position + count
    return Progress(*np.broadcast_arrays(*fields))
