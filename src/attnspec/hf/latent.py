"""Latent attention, as in DeepSeek-V3: the cache holds the latent, and not each head's keys and values.

Those are linear in the latent. So the keys' matrix moves over to the queries, the values' to the output, and
all heads attend to the latent itself. Its values are a view of its keys, which the cache holds once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def is_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def attend(
    attend_to: Callable[[Tensor, Tensor, Tensor], Tensor],
    module: Any,
    q: Tensor,
    latent: Tensor,
    rotary: Tensor,
) -> Tensor:
    """`latent` and `rotary` are what the model would have cached: (batch, 1, new tokens, size)."""
    rank, plain = latent.shape[3], q.shape[3] - rotary.shape[3]
    matrices = _matrix(module.kv_b_proj, latent).unflatten(0, (q.shape[1], -1))
    absorbed = torch.einsum("bhnd,hdr->bhnr", q[..., :plain], matrices[:, :plain])
    q = torch.cat([absorbed, q[..., plain:].to(absorbed.dtype)], 3)
    k = torch.cat([latent, rotary], 3).to(q.dtype)
    if k.shape[3] == rank:  # the cache shares only values that are narrower than their keys
        q, k = (nn.functional.pad(x, (0, 8)) for x in (q, k))
    return torch.einsum("bhnr,hdr->bhnd", attend_to(q, k, k[..., :rank]), matrices[:, plain:])


def _matrix(projection: nn.Module, latent: Tensor) -> Tensor:
    """A quantized, offloaded or adapted layer has its matrix nowhere, so it is run on the identity."""
    is_plain = type(projection) is nn.Linear and "forward" not in vars(projection)
    if is_plain and type(projection.weight) is nn.Parameter and not projection._forward_hooks:
        return projection.weight
    return projection(torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device)).T
