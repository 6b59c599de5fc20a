"""Reads what each layer of a model is from a traced run (`trace.py`): its pattern, sizes and mixer.

The pattern comes from one of transformers' **mask functions**, which says whether query `i` sees key `j`, at
any length. We ask it how far a token sees, and compare it with each pattern of that width, wherever they
could differ.

The sizes come from the tensors that the model holds, attends with and caches, and not from its config's keys.
A **mixer** is whatever else mixes a layer's tokens: a convolution, a scan or linear attention.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache, PreTrainedConfig

from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.layout import Mixer, Model
from attnspec.hf.adapters.spans import IMAGE, PREFIX
from attnspec.hf.attention import INDICES
from attnspec.hf.discover import count_weights
from attnspec.hf.importer.trace import NO_INTERFACE, AttentionCall, MaskFunction, mixer_states

_WITHOUT_MIXER = ("mlp", "moe")  # transformers' `layer_types`
_WIDEST_WITH_TYPES = 2**22  # that run has an array of twice as many tokens


class TextPattern(NamedTuple):
    """A layer's mask on plain text."""

    text: str
    causal: bool
    width: int  # of its window or chunk; 0 if it has none
    mask_function: MaskFunction


def text_pattern(function: MaskFunction) -> TextPattern:
    """Returns `global`, the window or the chunks that the function shows, or raises ValueError.

    >>> text_pattern(lambda row, head, i, j: (j <= i) & (i - j < 5)).text
    'local(5)'
    """
    # `back` is the last query that sees token 0, and `ahead` the last key that token 0 sees.
    distances = range(1, MAX_TOKENS)
    back = bisect_left(distances, True, key=lambda d: not _seen(function, torch.tensor(d), torch.tensor(0)))
    ahead = bisect_left(distances, True, key=lambda d: not _seen(function, torch.tensor(0), torch.tensor(d)))
    causal = ahead == 0
    width = back + 1 if back < len(distances) else 0
    j = _around(0, back, ahead, 2 * width, 3 * width, *(2**power for power in range(3, 24)))
    j = j[j < MAX_TOKENS]
    i = j[:, None]
    candidates = {"global": (i >= 0) & (j >= 0)}
    if width:
        if causal:
            window = f"local({width})"
        elif ahead == back:
            window = f"local({2 * back})"  # a bidirectional `local` sees half its width on each side
        else:
            window = f"window({back}, {ahead})"
        candidates[window] = (i - j <= back) & (j - i <= ahead)
        candidates[f"chunked({width})"] = i // width == j // width
    seen = _seen(function, i, j)
    for text, pairs in candidates.items():
        if torch.equal(seen, pairs & (j <= i) if causal else pairs):
            return TextPattern(text, causal, width, function)
    raise ValueError("its mask is neither global, nor a window, nor chunks")


def indices_are_causal(call: AttentionCall) -> bool:
    """Returns whether a layer with an indexer is causal. Raises unless it sees just the keys it picks."""
    indices = call.keywords[INDICES]
    n = call.k.shape[2]
    if indices.ndim != 3 or indices.is_meta:
        raise ValueError("its indexer does not give one list of keys for each query")
    slots = torch.where((indices[0] >= 0) & (indices[0] < n), indices[0], n).long()
    picked = torch.zeros(len(slots), n + 1, dtype=torch.bool).scatter_(1, slots, True)[:, :n]
    mask = call.mask
    if mask is not None:
        seen = mask if mask.dtype == torch.bool else mask == 0
        if mask.is_meta or not bool((seen == picked).all()):
            raise ValueError("its layers see other keys than those that their indexer picks")
    return bool(getattr(call.module, "is_causal", True))


def token_types(width: int) -> Tensor:
    """Returns token types to probe a mask with: runs of 0 and 1 longer than the window, and short ones."""
    if width > _WIDEST_WITH_TYPES:
        raise ValueError(f"its window is {width:,}; with token types the limit is {_WIDEST_WITH_TYPES:,}")
    return torch.tensor([0, 1, 0, 1, 0]).repeat_interleave(torch.tensor([width + 4, width + 4, 3, 3, 3]))


def span_terms(plain: TextPattern, function: MaskFunction, types: Tensor) -> tuple[str | None, str]:
    """Returns the input and the terms that a pattern gains if `function` is its mask under `types`."""
    starts = types.diff(prepend=types[:1] - 1) != 0
    j = _around(*starts.nonzero()[:, 0].tolist(), plain.width, len(types))
    j = j[j < len(types)]
    i = j[:, None]
    seen = _seen(function, i, j)
    on_text = _seen(plain.mask_function, i, j)
    if torch.equal(seen, on_text):
        return None, ""
    for name, numbers in _spans(types, starts):
        span = f"same({name}) & where({name}[i] > 0)"
        pairs = (numbers[i] == numbers[j]) & (numbers[i] > 0)
        if torch.equal(seen, on_text | pairs & (j > i)):
            return name, f" | ahead({span})"
        if torch.equal(seen, on_text | pairs):
            return name, f" | {span} | ahead({span})"
    raise ValueError("its mask depends on token types, and marks neither images nor a prefix")


def _spans(types: Tensor, starts: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields what the types may mark, as an input's name and values: images, or a prefix of 1 or of 0."""
    yield IMAGE, starts.cumsum(0) * types
    yield PREFIX, types
    yield PREFIX, 1 - types


def _around(*positions: int) -> Tensor:
    """Returns the positions within 3 of any of these."""
    return (torch.tensor(positions)[:, None] + torch.arange(-3, 4)).clamp(min=0).unique()


def _seen(function: MaskFunction, i: Tensor, j: Tensor) -> Tensor:
    zero = torch.tensor(0)
    with _EndlessConstants():
        return function(zero, zero, *torch.broadcast_tensors(i, j))


class _EndlessConstants(TorchFunctionMode):
    """Lets a mask function read past the end of an array that has one value for all of a run's tokens."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and args[0].ndim == 2 and len(args[0].unique()) == 1:
            array, (row, position) = args
            return array[row, position.clamp(max=array.shape[1] - 1)]
        return function(*args, **(kwargs or {}))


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
            owners = [
                other for other in cached_shapes if calls[other].k is call.k and calls[other].v is call.v
            ]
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
    counts = []
    for layer in layers:
        count = None if layer is None else _active_params(layer)
        if layer is not None and count:
            count -= sum(count_weights(module) for module in layer.modules() if module in left_out)
        counts.append(count or None)
    return counts


def _active_params(layer: Any) -> int | None:
    """Returns the layer's weights, with only the experts that a token is routed to. None if unclear."""
    top_ks = {module.top_k for module in layer.modules() if isinstance(getattr(module, "top_k", None), int)}
    experts = [
        module
        for name, module in layer.named_modules()
        if type(module).__name__.endswith("Experts")
        or (name.endswith("experts") and isinstance(module, Sized))
    ]
    if not experts:
        return None if top_ks else count_weights(layer)
    total = count_weights(layer)
    for module in experts:
        count = len(module) if isinstance(module, Sized) else getattr(module, "num_experts", None)
        if not count or len(top_ks) != 1:
            return None
        total -= count_weights(module) * (count - min(top_ks)) // count
    return total


def mixer_beside_attention(layer: nn.Module | None, cached: object) -> Mixer | None:
    """Returns the mixer that an attention layer has too, if any. `cached` is its layer of the cache."""
    convolutions, recurrent = mixer_states(cached)
    if convolutions or recurrent:
        return _mixer(convolutions, recurrent)
    modules = () if layer is None else layer.modules()
    convs = [module for module in modules if isinstance(module, nn.Conv1d)]
    span = _span([conv.dilation[0] * (conv.kernel_size[0] - 1) + 1 for conv in convs])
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
    in_cache_dtype = sum(x.numel() for x in states) - in_float32
    return Mixer(span, in_cache_dtype or None, in_float32 or None)


def _span(widths: list[int]) -> int:
    """Returns how many tokens convolutions in a row reach: widths 3 and 4 give 6."""
    return sum(width - 1 for width in widths) + 1
