"""Reads each layer's sizes, weights and mixer from a traced run of a model (`trace.py`).

They come from the tensors that the model holds, attends with and caches, and not from its config's keys. A
**mixer** is whatever else mixes a layer's tokens: a convolution, a scan or linear attention.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from attnspec.compiler.layout import Mixer, Model
from attnspec.hf.attention import INDICES
from attnspec.hf.importer.trace import NO_INTERFACE, AttentionCall, count_weights, mixer_states

_WITHOUT_MIXER = ("mlp", "moe")  # transformers' `layer_types`


def layer_sizes(
    calls: Mapping[int, AttentionCall], cache_layers: Sequence[Any], config: PreTrainedConfig
) -> dict[int, Model]:
    """Returns the sizes of each layer that called attention, by its number."""
    cached_shapes = {
        number: (layer.keys.shape, layer.values.shape)
        for number, layer in enumerate(cache_layers)
        if getattr(layer, "keys", None) is not None
    }
    by_layer = {}
    for number, call in calls.items():
        _, heads, _, head_dim = call.q.shape
        value_dim = call.v.shape[3]
        sizes = Model(heads, call.k.shape[1], head_dim, getattr(config, "hidden_size", None))
        if value_dim != head_dim:
            sizes = replace(sizes, value_dim=value_dim)

        if number in cached_shapes:
            keys, values = cached_shapes[number]
            if len(keys) != 4:
                raise ValueError(f"its layer {number} caches keys in a form of its own")
            if (keys[3], values[3]) == (head_dim, value_dim) and keys[1] == values[1]:
                sizes = replace(sizes, kv_heads=keys[1])  # a model may repeat its KV heads after the cache
            else:
                sizes = replace(sizes, latent_dim=keys[1] * keys[3] + values[1] * values[3])
        elif cached_shapes:
            owners = [x for x in cached_shapes if calls[x].k is call.k and calls[x].v is call.v]
            if not owners:
                raise ValueError(f"its layer {number} neither caches keys nor reads another layer's")
            sizes = replace(sizes, kv_from=owners[0])

        picks = call.keywords.get(INDICES)
        if picks is not None:
            sizes = replace(sizes, index_topk=picks.shape[-1])
        index_keys = number < len(cache_layers) and getattr(cache_layers[number], "compressed_states", None)
        if index_keys:
            if picks is None:
                raise ValueError(f"its layer {number} has an indexer, but passes attention no `{INDICES}`")
            index_heads = getattr(config, "index_n_heads", None) or getattr(config, "indexer_n_heads", None)
            sizes = replace(sizes, index_dim=_index_dim(index_keys.values(), call), index_heads=index_heads)
        by_layer[number] = sizes
    if all(sizes.kv_heads == sizes.heads for sizes in by_layer.values()):
        return {number: replace(sizes, kv_heads=None) for number, sizes in by_layer.items()}
    return by_layer


def _index_dim(index_keys: Iterable[Tensor], call: AttentionCall) -> int:
    """Returns how many values an indexer caches for each token."""
    values = sum(keys.numel() for keys in index_keys)
    tokens = call.k.shape[2]
    if values % tokens or not values:
        raise ValueError("its indexer caches no fixed number of values for a token")
    return values // tokens


def layer_params(
    layers: Sequence[nn.Module | None], left_out: Collection[nn.Module] = ()
) -> list[int | None]:
    """Returns how many weights a token meets in each layer, less those of the modules `left_out`."""

    def count(layer: nn.Module) -> int | None:
        active = _active_params(layer)
        return active and active - sum(
            count_weights(module) for module in layer.modules() if module in left_out
        )

    return [None if layer is None else count(layer) or None for layer in layers]


def _active_params(layer: Any) -> int | None:
    """Returns the layer's weights, with only the experts that a token is routed to. None if unclear."""
    picks = {module.top_k for module in layer.modules() if isinstance(getattr(module, "top_k", None), int)}
    experts = [
        module
        for name, module in layer.named_modules()
        if type(module).__name__.endswith("Experts")
        or (name.endswith("experts") and isinstance(module, Sized))
    ]
    if not experts:
        return None if picks else count_weights(layer)
    total = count_weights(layer)
    for module in experts:
        count = len(module) if isinstance(module, Sized) else getattr(module, "num_experts", None)
        if not count or len(picks) != 1:
            return None
        total -= count_weights(module) * (count - min(picks)) // count
    return total


def mixer_beside_attention(layer: nn.Module | None, cached: object) -> Mixer | None:
    """Returns the mixer that an attention layer has too, if any. `cached` is its layer of the cache."""
    convolutions, recurrent = mixer_states(cached)
    if convolutions or recurrent:
        return _mixer(convolutions, recurrent)
    modules = () if layer is None else layer.modules()
    widths = [x.dilation[0] * (x.kernel_size[0] - 1) + 1 for x in modules if isinstance(x, nn.Conv1d)]
    span = _span(widths)
    return Mixer(span) if span > 1 else None


def mixer_without_attention(
    number: int, layer: nn.Module | None, cached: object, cache: Cache | None, config: PreTrainedConfig
) -> Mixer | None:
    """Returns a layer's mixer, or None if it has the shapes of `mamba`. `cached` is its layer of `cache`."""
    convolutions, recurrent = mixer_states(cached)
    channels = 2 * config.hidden_size
    if [tuple(x.shape) for x in (*convolutions, *recurrent)] == [(1, channels, 4), (1, channels, 16)]:
        return None
    if convolutions or recurrent:
        return _mixer(convolutions, recurrent)
    if getattr(cached, "keys", None) is not None:
        raise ValueError(f"its layer {number} {NO_INTERFACE}")
    types = getattr(config, "layer_types", None)
    if types and types[number] in _WITHOUT_MIXER:
        return Mixer(span=1)
    if kept := _kept_elsewhere(number, layer, cache):
        return _mixer([], kept)
    raise ValueError(f"its layer {number} neither calls transformers' attention on text nor keeps a state")


def _kept_elsewhere(number: int, layer: nn.Module | None, cache: Any) -> list[Tensor]:
    """Returns states that an older model keeps on a module, or in a list of its own cache class."""
    held = [value for module in (() if layer is None else layer.modules()) for value in vars(module).values()]
    lists = [value for value in getattr(cache, "__dict__", {}).values() if isinstance(value, list)]
    held += [states[number] for states in lists if number < len(states)]
    return [x for x in held if isinstance(x, Tensor) and x.ndim > 1 and len(x) == 1]


def _mixer(convolutions: list[Tensor], recurrent: list[Tensor]) -> Mixer:
    """Returns the mixer with these states. A recurrent one reaches back without end, so it has no span."""
    states = (*convolutions, *recurrent)
    in_float32 = sum(x.numel() for x in states if x.dtype == torch.float32)
    span = None if recurrent else _span([x.shape[-1] for x in convolutions])
    return Mixer(span, sum(x.numel() for x in states) - in_float32 or None, in_float32 or None)


def _span(widths: list[int]) -> int:
    """Returns how many tokens convolutions in a row reach: widths 3 and 4 give 6."""
    return sum(width - 1 for width in widths) + 1
