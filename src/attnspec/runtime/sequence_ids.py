"""From FlashAttention's `cu_seqlens` to document ids, checked. It is an op, so tracers see no values."""

from __future__ import annotations

import torch
from torch import Tensor

from attnspec.runtime.tracing import is_transformed, needs_dispatcher


def sequence_ids(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, queries: int, keys: int
) -> tuple[Tensor, Tensor]:
    """Each token's sequence on both sides: (1, tokens), on the CPU."""
    is_watched = is_transformed() or needs_dispatcher(cu_seqlens_q, cu_seqlens_k)
    return (torch.ops.attnspec.sequence_ids if is_watched else _sequence_ids)(
        cu_seqlens_q, cu_seqlens_k, queries, keys
    )


# Exported programs store this name and schema.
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
