"""From a transformers config to a layout."""

from __future__ import annotations

import copy
import inspect
import math
import re
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForImageTextToText, DynamicCache, PreTrainedConfig
from transformers.models.auto import modeling_auto

from attnspec import dsl
from attnspec.compiler.layout import Layout, Model
from attnspec.dsl import limits
from attnspec.hf import checkpoint, own_masks, own_sizes, recording, structure
from attnspec.hf.inputs import HUB
from attnspec.hf.loading import one_line
from attnspec.hf.recording import AttentionCall

_AUTO_CLASSES = (
    (AutoModel, modeling_auto.MODEL_MAPPING),
    (AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
)
_MAKES_MASK = re.compile(r"(create|update|prepare|build|make)_\w*mask")
_TOKENS = 8  # enough to see every shape; the masks are functions, which reach any length

# Families that compute attention themselves, so that there are no calls to record: (causal, layer).
_UNMASKED = {
    "bloom": (True, "global with alibi"),
    "codegen": (True, "global"),
    "gptj": (True, "global"),
    "deberta": (False, "global"),
    "deberta-v2": (False, "global"),
    "mpnet": (False, "global"),
}


def from_config(config: PreTrainedConfig) -> Layout:
    """The pattern that models with this config run, their own or an applied one, and their sizes.

    `str` of it is a pattern file.
    """
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(
            f"expected a transformers config, such as model.config or AutoConfig.from_pretrained(name), "
            f"but got {type(config).__name__}"
        )
    text = structure.text_config(config)
    language_models = (
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )
    if text.model_type not in language_models:
        raise ValueError(f"{text.model_type!r} is not one of transformers' language models")
    applied = checkpoint.read(config)
    try:
        if text.num_hidden_layers > limits.LAYERS:
            raise ValueError(limits.TOO_MANY_LAYERS)
        layout, sizes = _known(text) or _recorded(config)
    except Exception as error:  # the model's own code may raise anything
        raise ValueError(f"cannot import this {config.model_type} model: {one_line(error)}") from error
    layout = layout if applied is None else dsl.cycled(applied.layout, len(sizes))
    layers = (replace(layer, model=own) for layer, own in zip(layout, sizes, strict=True))
    return dsl.parse(str(Layout(tuple(layers))))


def _known(config: Any) -> tuple[Layout, list[Model]] | None:
    family, count = config.model_type, config.num_hidden_layers
    inputs = []
    if family == "gpt_neo":
        patterns = {"global": "global", "local": f"local({config.window_size})"}
        causal, layers = True, [f"{patterns[kind]} with scale=1" for kind in config.attention_layers]
    elif family == "longformer":
        windows = config.attention_window
        windows = [windows] * count if isinstance(windows, int) else windows
        causal, inputs, layers = False, [HUB], [f"local({w}) | global_tokens({HUB})" for w in windows]
    elif family == "big_bird":
        causal, layers = config.is_decoder, [_big_bird(config)] * count
    elif family in _UNMASKED:
        causal, layers = _UNMASKED[family][0], [_UNMASKED[family][1]] * count
    else:
        return None
    heads, width = config.num_attention_heads, config.hidden_size
    sizes = Model(heads=heads, head_dim=width // heads, d_model=width)
    weights = own_sizes.layer_params(_build(AutoModel, config, "eager"), config)
    return _parse(causal, inputs, layers), [replace(sizes, layer_params=each) for each in weights]


def _big_bird(config: Any) -> str:
    if config.attention_type == "original_full":
        return "global"
    if config.is_decoder:
        raise ValueError("a BigBird decoder needs attention_type='original_full'")
    b = config.block_size
    last = f"(n - 1) // {b}"
    near_or_last = f"abs(i // {b} - j // {b}) <= 1 or i // {b} == {last} or j // {b} == {last}"
    return f"global_tokens({b}) | where({near_or_last}) | random({config.num_random_blocks}, block={b})"


def _recorded(config: Any) -> tuple[Layout, list[Model]]:
    """Keys of a config may go unread, so run the model's own code and see what it does."""
    text = structure.text_config(config)
    numbers = range(len(structure.layer_types(text)))
    model = _build(*_mask_maker(config), recording.IMPLEMENTATION)
    found = structure.find_attention(model)
    own_sizes.skip_experts(model)

    # Without a config, the cache has one kind of layer, whatever `layer_types` says.
    stored = DynamicCache(config=text if len(found.attention) < len(numbers) else None)
    cache_name = recording.argument_named(model, "cache", "past_key_values")
    arguments = {cache_name: stored, "use_cache": True} if cache_name else {}
    calls = recording.record(model, found.attention.values(), _TOKENS, **arguments)
    patterns = list(map(cache(own_masks.text_pattern), (call.mask_function for call in calls)))
    causal = patterns[0].causal
    if any(pattern.causal != causal for pattern in patterns):
        raise ValueError("some of its layers are causal and others are not")

    spans: list[tuple[str | None, str]] = [(None, "")] * len(calls)
    if causal and (types_name := recording.argument_named(model, "mm_token_type_ids", "token_type_ids")):
        types = own_masks.token_types(max(pattern.width for pattern in patterns))
        typed = recording.record(model, found.attention.values(), len(types), **{types_name: types[None]})
        spans = [
            own_masks.span_terms(a, b.mask_function, types) for a, b in zip(patterns, typed, strict=True)
        ]

    layers = ["mamba"] * len(numbers)
    for number, call, pattern, (_, terms) in zip(found.attention, calls, patterns, spans, strict=True):
        layers[number] = pattern.text + terms + _options(call)
    sizes = own_sizes.layer_sizes(found.body, text, dict(zip(found.attention, calls, strict=True)), stored)
    return _parse(causal, sorted({name for name, _ in spans if name}), layers), sizes


def _mask_maker(config: Any) -> tuple[Any, Any]:
    """The auto class and config of the outermost model that makes masks. Other towers need not be built."""
    text = config.get_text_config()
    parts = [getattr(config, name, None) for name in config.sub_configs]
    for part in (config, *(part for part in parts if part is not None and part.get_text_config() is text)):
        for auto, mapping in _AUTO_CLASSES:
            model: Any = mapping.get(type(part), None)
            if hasattr(model, "forward"):
                names = (*inspect.unwrap(model.forward).__code__.co_names, *vars(model))
                if any(map(_MAKES_MASK.search, names)):
                    return auto, part
                break
    return AutoModel, text


def _build(auto: Any, config: Any, implementation: str) -> nn.Module:
    config = copy.deepcopy(config)
    checkpoint.erase(config)
    with torch.device("meta"):
        model = auto.from_config(
            config, attn_implementation=implementation, experts_implementation="eager", dtype="float32"
        )
    return model.eval()


def _options(call: AttentionCall) -> str:
    tensors = {key for key, value in call.keywords.items() if isinstance(value, Tensor) and value.is_meta}
    if unknown := sorted(tensors - {"s_aux", "position_ids"}):
        raise ValueError(f"its attention takes {', '.join(unknown)}, which no pattern describes")
    options = []
    if softcap := call.keywords.get("softcap"):
        options.append(f"softcap={softcap}")
    scale = call.keywords.get("scaling")
    if scale == 1:  # the layer may have scaled its queries beforehand
        scale = getattr(call.module, "scaling", scale)
    if scale is not None and not math.isclose(scale, call.q.shape[3] ** -0.5, rel_tol=1e-12):
        options.append(f"scale={scale}")
    if "s_aux" in tensors:
        options.append("sink_logits")
    return " with " + ", ".join(options) if options else ""


def _parse(causal: bool, inputs: list[str], layers: list[str]) -> Layout:
    lines = [] if causal else ["bidirectional"]
    return dsl.parse("\n".join([*lines, *(f"input {name}" for name in inputs), *layers]))
