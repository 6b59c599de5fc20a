"""From FlashAttention's `cu_seqlens` to a layer's arrays, checked. These are ops: tracers see no values."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from attnspec.compiler.batch import real_tokens
from attnspec.runtime import refills
from attnspec.runtime.batch import to_numpy
from attnspec.runtime.tracing import is_transformed, needs_dispatcher


def sequence_ids(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, queries: int, keys: int
) -> tuple[Tensor, Tensor]:
    """Each token's sequence on both sides: (1, tokens), on the CPU."""
    is_watched = is_transformed() or needs_dispatcher(cu_seqlens_q, cu_seqlens_k)
    return (torch.ops.attnspec.sequence_ids if is_watched else _sequence_ids)(
        cu_seqlens_q, cu_seqlens_k, queries, keys
    )


def shared_padding(attention_mask: Tensor, query_ids: Tensor, key_ids: Tensor) -> Tensor:
    """Returns the `query_mask` of queries that share the padding of their sequence's last keys."""
    arrays = attention_mask.detach(), query_ids, key_ids
    is_watched = is_transformed() or needs_dispatcher(*arrays)
    return (torch.ops.attnspec.shared_padding if is_watched else _shared_padding)(*arrays)


# Exported programs store these names and schemas.
torch.library.define(
    "attnspec::shared_padding",
    "(Tensor attention_mask, Tensor query_ids, Tensor key_ids) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
torch.library.define(
    "attnspec::sequence_ids",
    "(Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt queries, SymInt keys) -> (Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)


def _sequence_ids(of_queries: Tensor, of_keys: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    ids = _ids("cu_seqlens_q", of_queries, queries), _ids("cu_seqlens_k", of_keys, keys)
    if len(of_queries) != len(of_keys):
        raise ValueError(
            f"cu_seqlens_q has {len(of_queries)} entries and cu_seqlens_k {len(of_keys)}; "
            "expected the same number, one more than there are sequences"
        )
    return ids


def _ids(name: str, given: Tensor, tokens: int) -> Tensor:
    if given.ndim != 1 or not len(given) or given.is_floating_point() or given.dtype == torch.bool:
        raise ValueError(
            f"{name} has shape {tuple(given.shape)} and {given.dtype}; expected a vector of integers"
        )
    starts = given.to("cpu", torch.int64)
    refills.watch(name, given, lambda: tuple(starts.tolist()))
    lengths = starts.diff()
    if starts[0] != 0:
        raise ValueError(f"{name} starts at {starts[0]}; expected 0, and then the running sum of the lengths")
    if len(falls := (lengths < 0).nonzero()):
        at = int(falls[0])
        raise ValueError(
            f"{name} falls from {starts[at]} to {starts[at + 1]}; expected a running sum of lengths"
        )
    if starts[-1] != tokens:
        raise ValueError(f"{name} ends at {starts[-1]}; expected the number of tokens, {tokens}")
    return torch.repeat_interleave(lengths, output_size=tokens)[None]


torch.library.impl("attnspec::sequence_ids", "default", _sequence_ids)


@torch.library.register_fake("attnspec::sequence_ids")
def _empty_ids(of_queries: Tensor, of_keys: Tensor, queries: int, keys: int) -> tuple[Tensor, ...]:
    device = "meta" if of_queries.is_meta else "cpu"
    return tuple(
        of_queries.new_empty((1, count), dtype=torch.int64, device=device) for count in (queries, keys)
    )


def _shared_padding(attention_mask: Tensor, query_ids: Tensor, key_ids: Tensor) -> Tensor:
    of_queries, of_keys = to_numpy(query_ids)[0], to_numpy(key_ids)[0]
    real = real_tokens(to_numpy(attention_mask), (1, len(of_keys)))[0]
    first_key, key_end = (np.searchsorted(of_keys, of_queries, side) for side in ("left", "right"))
    first_query, query_end = (np.searchsorted(of_queries, of_queries, side) for side in ("left", "right"))
    # The slot of the key under each query. A sequence with more queries than keys has none under its first.
    under = np.arange(len(of_queries)) + key_end - query_end
    has_key = under >= first_key
    is_padding = np.zeros(len(of_queries), bool)
    is_padding[has_key] = ~real[under[has_key]]

    # With other lengths, the caller may mean real queries on keys that fill only a part of their slots.
    real_before = np.append(0, np.cumsum(real))
    follows_real_key = real_before[np.maximum(under, first_key)] > real_before[first_key]
    extra_keys = (key_end - first_key) - (query_end - first_query)
    unclear = is_padding & ((extra_keys < 0) | ((extra_keys > 0) & follows_real_key))
    if unclear.any():
        raise ValueError(
            f"attention_mask has padding among the last keys of sequence {of_queries[unclear][0]}, which has "
            "another number of queries than keys. Pass query_mask, to say which of its queries are real"
        )
    return torch.from_numpy(~is_padding)[None]


torch.library.impl("attnspec::shared_padding", "default", _shared_padding)


@torch.library.register_fake("attnspec::shared_padding")
def _empty_mask(attention_mask: Tensor, query_ids: Tensor, key_ids: Tensor) -> Tensor:
    device = "meta" if attention_mask.is_meta else query_ids.device
    return query_ids.new_empty(query_ids.shape, dtype=torch.bool, device=device)
