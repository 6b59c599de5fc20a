"""Each layer's sizes, from the tensors that a model holds, attends with and caches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from attnspec.compiler.layout import Model
from attnspec.hf.recording import INDICES, AttentionCall


def layer_sizes(calls: Mapping[int, AttentionCall], cached: Sequence[Any], config: Any) -> dict[int, Model]:
    """`calls` are by layer number, and `cached` are the layers of the cache that they filled."""
    stored = {
        number: (layer.keys.shape, layer.values.shape)
        for number, layer in enumerate(cached)
        if getattr(layer, "keys", None) is not None
    }
    sizes = {}
    for number, call in calls.items():
        (_, heads, _, head_dim), kv_heads, value_dim = call.q.shape, call.k.shape[1], call.v.shape[3]
        own = Model(heads, kv_heads, head_dim, getattr(config, "hidden_size", None))
        if number in stored:
            keys, values = stored[number]
            if len(keys) != 4:
                raise ValueError(f"its layer {number} caches keys in a form of its own")
            if (keys[3], values[3]) == (head_dim, value_dim) and keys[1] == values[1]:
                own = replace(own, kv_heads=keys[1])  # a model may repeat its KV heads after the cache
            else:
                own = replace(own, latent_dim=keys[1] * keys[3] + values[1] * values[3])
        elif stored:
            owners = [other for other in stored if calls[other].k is call.k and calls[other].v is call.v]
            if not owners:
                raise ValueError(f"its layer {number} neither caches keys nor reads another layer's")
            own = replace(own, kv_from=owners[0])
        if (indices := call.keywords.get(INDICES)) is not None:
            own = replace(own, index_topk=indices.shape[-1])
        if streams := number < len(cached) and getattr(cached[number], "compressed_states", None):
            if indices is None:
                raise ValueError(f"its layer {number} has an indexer, but passes attention no `{INDICES}`")
            own = replace(own, index_dim=_index_dim(streams.values(), call), index_heads=_index_heads(config))
        sizes[number] = own if value_dim == head_dim else replace(own, value_dim=value_dim)
    if all(own.kv_heads == own.heads for own in sizes.values()):
        sizes = {number: replace(own, kv_heads=None) for number, own in sizes.items()}
    return sizes


def _index_dim(streams: Iterable[Tensor], call: AttentionCall) -> int:
    values, tokens = sum(stream.numel() for stream in streams), call.k.shape[2]
    if values % tokens or not values:
        raise ValueError("its indexer caches no fixed number of values for a token")
    return values // tokens


def _index_heads(config: Any) -> int | None:
    return getattr(config, "index_n_heads", None) or getattr(config, "indexer_n_heads", None)


def layer_params(
    layers: Sequence[nn.Module | None], left_out: Collection[nn.Module] = ()
) -> list[int | None]:
    """The weights that a token meets in each layer: of the experts, only those that it is routed to."""

    def count(layer: nn.Module) -> int | None:
        active = _active_params(layer)
        return active and active - sum(params(module) for module in layer.modules() if module in left_out)

    return [None if layer is None else count(layer) or None for layer in layers]


def skip_experts(model: nn.Module) -> None:
    """Routing needs values, and changes no shape. Experts only note how many of them a token picks."""

    def forward(experts: nn.Module, hidden: Tensor, *routing: Any, **_: Any) -> Tensor:
        for picks in routing:
            if isinstance(picks, Tensor) and picks.ndim == 2 and not picks.is_floating_point():
                vars(experts)["top_k"] = picks.shape[1]
        return hidden

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            vars(module)["forward"] = partial(forward, module)


def _active_params(layer: nn.Module) -> int | None:
    """None for a layer with a router whose share of the weights is unclear."""
    picks = {k for module in layer.modules() if isinstance(k := getattr(module, "top_k", None), int)}
    experts = [
        module
        for name, module in layer.named_modules()
        if type(module).__name__.endswith("Experts")
        or (name.endswith("experts") and isinstance(module, Sized))
    ]
    if not experts:
        return None if picks else params(layer)
    total = params(layer)
    for module in experts:
        count = len(module) if isinstance(module, Sized) else getattr(module, "num_experts", None)
        if not count or len(picks) != 1:
            return None
        total -= params(module) * (count - min(picks)) // count
    return total


def params(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
