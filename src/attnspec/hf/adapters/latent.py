"""Latent attention, as in DeepSeek-V3: the cache holds the latent, and not each head's keys and values.

`kv_b_proj` makes those from the latent. If it is one matrix, the keys' part can move over to the queries and
the values' part to the output, and all heads attend to the latent itself. The latent's values are a view of
its keys, which the cache holds once. An adapter with a bias, one for each row, or a hook may be no such
matrix: then the layer caches keys and values, as any other does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_FLOAT32_TOLERANCE = 1e-5  # of a token's norm
_TF32_EPSILON = 2**-10
_QUANTIZED_EPSILON = 2**-4  # such layers may round their inputs to 8 bits too


def is_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def attend(
    attend_to: Callable[[Tensor, Tensor, Tensor], Tensor],
    matrix: Tensor,
    q: Tensor,
    latent: Tensor,
    rotary: Tensor,
) -> Tensor:
    """`latent` and `rotary` are what the model would have cached: (batch, 1, new tokens, size)."""
    rank, plain = latent.shape[3], q.shape[3] - rotary.shape[3]
    matrices = matrix.unflatten(0, (q.shape[1], -1))
    absorbed = torch.einsum("bhnd,hdr->bhnr", q[..., :plain], matrices[:, :plain])
    q = torch.cat([absorbed, q[..., plain:].to(absorbed.dtype)], 3)
    k = torch.cat([latent, rotary], 3).to(q.dtype)
    if k.shape[3] == rank:  # the cache shares only values that are narrower than their keys
        q, k = (nn.functional.pad(x, (0, 8)) for x in (q, k))
    return torch.einsum("bhnr,hdr->bhnd", attend_to(q, k, k[..., :rank]), matrices[:, plain:])


def has_hooks(projection: nn.Module) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks for part in projection.modules())


def is_plain(projection: nn.Module) -> bool:
    """Returns whether a call of the projection is surely `nn.Linear`'s own, on a weight that is at hand."""
    if type(projection) is not nn.Linear or "forward" in vars(projection):
        return False
    return type(projection.weight) is nn.Parameter and not has_hooks(projection)


def find_matrix(projection: Any, latent: Tensor, rotary: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Returns the matrix by which the projection made this call's `k` and `v`, or None if none is found."""
    if is_plain(projection):
        return projection.weight if projection.bias is None else None
    if torch.compiler.is_compiling():
        return None  # a graph cannot choose by values

    # A quantized, sharded or adapted layer has its matrix nowhere, so it is run on the identity and on 0.
    rank = latent.shape[3]
    try:
        images = projection(torch.eye(rank + 1, rank, dtype=latent.dtype, device=latent.device))
    except Exception:  # a hook or an adapter may insist on the batch's shape
        return None
    matrix, bias = images[:rank].T, images[rank]
    with torch.no_grad():
        made = torch.cat([k[..., : k.shape[3] - rotary.shape[3]], v], 3).transpose(1, 2).flatten(2).float()
        errors = (nn.functional.linear(latent[:, 0], matrix.to(latent.dtype)) - made).norm(dim=2)
        is_off = errors > _tolerance(projection, k) * made.norm(dim=2)
        return None if (bias.any() | is_off.any()).item() else matrix


def _tolerance(projection: nn.Module, k: Tensor) -> float:
    """Returns how far rounding alone may take a token's keys and values, as a share of their norm."""
    if any(weight.element_size() == 1 for weight in projection.parameters()):
        return 2 * _QUANTIZED_EPSILON
    return max(2 * torch.finfo(k.dtype).eps, _FLOAT32_TOLERANCE if k.is_cpu else 2 * _TF32_EPSILON)
