"""Latent attention, as in DeepSeek-V3: the cache holds the latent, and not each head's keys and values.

A layer's `expand_kv` makes keys and values from the latent, by its projection `kv_b_proj`. If that is one
matrix, the keys' part of it can move over to the queries and the values' part to the output:

    softmax(q (c Wk)ᵀ) (c Wv)  =  (softmax((q Wkᵀ) cᵀ) c) Wv

So all heads attend to the latent `c` itself. Its values are a view of its keys, which the cache holds once.
An adapter with a bias, one for each row, or a hook may be no such matrix. Then the layer is **expanded**:
it caches keys and values, as any other does.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.backends.rounding import GROUP
from attnspec.hf.attention import LayerCall, Step, TextCall
from attnspec.hf.context import Adapter
from attnspec.runtime.tracing import outside_graph

_FLOAT32_TOLERANCE = 1e-5  # of a token's norm
_TF32_EPSILON = 2**-10
_QUANTIZED_EPSILON = 2**-4  # such layers may round their inputs to 8 bits too


def is_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


@stored.storable
class Latent(Adapter):
    """The adapter of a model that has latent attention."""

    caches_in_training = False  # attending to the latent takes more products

    def begin(self, call: TextCall) -> Adapter:
        return _LatentsOfCall(call.expanded)


class _LatentsOfCall(Adapter):
    def __init__(self, expanded: set[int]) -> None:
        self.expanded = expanded  # the cache's own set: its first call decides for each layer
        # Each layer's latent and rotary key, (batch, 1, new tokens, size). Later layers may share them.
        self.latents: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, step: Step, module: nn.Module, call: LayerCall) -> Tensor | None:
        has_cache = step.caches is not None or step.recorded is not None
        if not has_cache or not is_latent(module) or call.number in self.expanded:
            return None
        matrix = self._matrix(step, module, call)
        if matrix is None:
            self.expanded.add(call.number)
            return None
        return _attend_to_latent(step, call, matrix, *self.latents[call.number])

    def _matrix(self, step: Step, module: Any, call: LayerCall) -> Tensor | None:
        """Returns the matrix that expands the layer's latent, or None if it may cache keys and values."""
        number = call.number
        owners = [attention.layer.model.kv_from for attention in step.stacks[0]]
        owner = owners[number]
        is_shared = owner is not None or number in owners
        is_rounded = step.stacks[0][number].pattern.is_rounded  # what is rounded must not change with a hook
        needs_latent = step.start > 0 or is_shared or is_rounded
        if _has_hooks(module.kv_b_proj) and not needs_latent:
            return None
        assert step.to_cache is not None
        self.latents[number] = step.to_cache if owner is None else self.latents[owner]
        find = partial(_find_matrix, module, *self.latents[number], call.k, call.v)
        # Values decide whether a layer that is not plain will do, which a graph cannot wait for.
        matrix = outside_graph(find) if needs_latent and not _is_plain(module) else find()
        if matrix is None and needs_latent:
            remedy = "pass use_cache=False" if is_shared else "start a new cache"
            if is_rounded:
                remedy = "leave out key_bits and value_bits"
            raise ValueError(
                f"the cache holds layer {number}'s latent, but its kv_b_proj is not one matrix for all "
                f"tokens, as with a hook, a bias or an adapter for each row: {remedy}"
            )
        return matrix


def _attend_to_latent(step: Step, call: LayerCall, matrix: Tensor, latent: Tensor, rotary: Tensor) -> Tensor:
    rank = latent.shape[3]
    unrotated = call.q.shape[3] - rotary.shape[3]  # the channels of a key that the matrix makes
    matrices = matrix.unflatten(0, (call.q.shape[1], -1))  # for each head: the keys' rows, then the values'
    absorbed = torch.einsum("bhnd,hdr->bhnr", call.q[..., :unrotated], matrices[:, :unrotated])
    q = torch.cat([absorbed, call.q[..., unrotated:].to(absorbed.dtype)], 3)
    k = torch.cat([latent, rotary], 3).to(q.dtype)
    if k.shape[3] == rank:  # the cache shares only values that are narrower than their keys
        is_rounded = step.stacks[0][call.number].pattern.is_rounded
        spare = GROUP // 2 if is_rounded else 8  # fewer would be rounded together with the values
        q, k = (nn.functional.pad(x, (0, spare)) for x in (q, k))
    latent_call = call.with_tensors(q, k, k[..., :rank])
    latent_call.is_latent = True
    if call.scoring["scale"] is None:
        latent_call.scoring = call.scoring | {"scale": call.q.shape[3] ** -0.5}
    out = step.attend(latent_call)
    call.weights = latent_call.weights
    return torch.einsum("bhnr,hdr->bhnd", out, matrices[:, unrotated:])


def _has_hooks(projection: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in projection.modules())


def _is_plain(module: Any) -> bool:
    """Returns whether keys and values surely come from transformers' own code and a weight at hand."""
    expand = type(module).expand_kv
    is_stock = expand.__module__.startswith("transformers.") and not hasattr(expand, "__wrapped__")
    projection = module.kv_b_proj
    if not is_stock or "expand_kv" in vars(module):
        return False
    if type(projection) is not nn.Linear or "forward" in vars(projection):
        return False
    has_global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return type(projection.weight) is nn.Parameter and not _has_hooks(projection) and not has_global_hooks


def _find_matrix(module: Any, latent: Tensor, rotary: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """Returns the matrix by which the module made this call's `k` and `v`, or None if none is found."""
    projection = module.kv_b_proj
    if _is_plain(module):
        return projection.weight if projection.bias is None else None
    if torch.compiler.is_compiling():
        return None  # a graph cannot choose by values

    # A quantized, sharded or adapted layer has its matrix nowhere, so it is run on the identity and on 0.
    rank = latent.shape[3]
    try:
        images = projection(torch.eye(rank + 1, rank, dtype=latent.dtype, device=latent.device))
    except Exception:  # a hook or an adapter may insist on the batch's shape
        return None
    matrix = images[:rank].T
    bias = images[rank]
    with torch.no_grad():
        unrotated = k.shape[3] - rotary.shape[3]
        arrived = torch.cat([k[..., :unrotated], v], 3).transpose(1, 2).flatten(2).float()
        errors = (nn.functional.linear(latent[:, 0], matrix.to(latent.dtype)) - arrived).norm(dim=2)
        is_off = (errors > _tolerance(projection, k) * arrived.norm(dim=2)).any()
        is_rotary_off = (k[..., unrotated:] != rotary.to(k.dtype)).any()  # each head gets a plain copy
        return None if (bias.any() | is_off | is_rotary_off).item() else matrix


def _tolerance(projection: nn.Module, k: Tensor) -> float:
    """Returns how far rounding alone may take a token's keys and values, as a share of their norm."""
    if any(weight.element_size() == 1 for weight in projection.parameters()):
        return 2 * _QUANTIZED_EPSILON
    return max(2 * torch.finfo(k.dtype).eps, _FLOAT32_TOLERANCE if k.is_cpu else 2 * _TF32_EPSILON)
