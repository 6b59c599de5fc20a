"""Reads a model's pattern and sizes from its transformers config, as a layout.

A config's keys may go unread, so `trace.py` runs the model's own code without weights. `layers.py` reads each
layer's pattern, sizes and mixer from that run, and this module writes them as one file. A few families
compute attention themselves, and are read from their configs. A model's **own** pattern is the one that it
has before any `apply`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from attnspec import checkpoint, dsl
from attnspec.compiler.layout import Grid, Layout, Model
from attnspec.dsl import limits, reading
from attnspec.extras import one_line
from attnspec.hf.attention import INDICES
from attnspec.hf.discover import CROSS, DECODER, ENCODER, argument_named, find_layers
from attnspec.hf.families.registry import HUB
from attnspec.hf.importer import layers, trace
from attnspec.hf.importer.trace import AttentionCall, TracedPart

_MODELS_OWN = {"position_ids", "position_bias"}  # like rotary positions, they stay whatever the pattern
_TEXT_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("sliding_window", "layer_types"),
)

# Families that compute attention themselves, so that there are no calls to record: (causal, layer).
_UNMASKED = {
    "bloom": (True, "global with alibi"),
    "codegen": (True, "global"),
    "gptj": (True, "global"),
    "deberta": (False, "global"),
    "deberta-v2": (False, "global"),
    "mpnet": (False, "global"),
}


def from_config(config: PreTrainedConfig, part: str | None = None) -> Layout:
    """Returns the pattern that models with this config run, their own or an applied one, with their sizes.

    Args:
        config: A transformers config. No weights are needed.
        part: "encoder", "decoder" or "cross" for a model with cross-attention, which must have one. For a
            vision-language model, "vision" gives its tower, and None its text layers.

    Raises:
        TypeError: If `config` is no transformers config.
        ValueError: If the model has no such part, or no pattern can describe its attention.

    `str` of the result is a pattern file, and it can be indexed by layer:

    >>> from transformers import MistralConfig
    >>> layout = from_config(MistralConfig(num_hidden_layers=2, sliding_window=16))
    >>> len(layout), str(layout[0]), layout.model.kv_heads
    (2, 'local(16)', 8)
    """
    return read_layout(config, part, is_to_run=True)


def read_layout(config: PreTrainedConfig, part: str | None, is_to_run: bool) -> Layout:
    """Returns what `from_config` does. Only with `is_to_run` does an own pattern with two readings raise.

    A caller that brings another pattern wants only the sizes, and need not care.
    """
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(
            f"expected a transformers config, such as model.config or AutoConfig.from_pretrained(name), "
            f"but got {type(config).__name__}"
        )
    _check_part(config, part)
    if part == "vision":
        config, part = config.vision_config, None
    applied = checkpoint.read(config, part)
    own = own_layout(config, part, is_to_run and applied is None)
    if applied is not None and applied.has_parts:  # a model of one half may have cross-attention too
        applied = checkpoint.read(config, DECODER if own.causal else ENCODER)
    if applied is None:
        return own
    return dsl.parse(str(reading.with_sizes_of(own, applied.layout, config.model_type)))


def own_layout(config: PreTrainedConfig, part: str | None = None, is_to_run: bool = False) -> Layout:
    """Returns the model's own pattern, whatever has been applied. The arguments are `read_layout`'s."""
    try:
        _check_text_sizes_are_read(config)
        depths = (getattr(holder, "num_hidden_layers", None) for holder in (config, config.get_text_config()))
        if any(isinstance(depth, int) and depth > limits.LAYERS for depth in depths):
            raise ValueError(limits.TOO_MANY_LAYERS)
        by_keys = _from_keys(config.get_text_config()) if part is None else None
        return by_keys or _from_trace(config, part, is_to_run)
    except Exception as error:  # the model's own code may raise anything
        raise ValueError(f"cannot import this {config.model_type} model: {one_line(error)}") from error


def _check_text_sizes_are_read(config: PreTrainedConfig) -> None:
    """Raises if the text model's sizes stand beside its config, which then has its class's defaults."""
    text = config.get_text_config()
    stated = vars(config)
    if text is config or not {"num_hidden_layers", "num_attention_heads"} <= stated.keys():
        return
    read = {name: getattr(text, name, None) for name in _TEXT_SIZES if name in stated}
    if lost := [name for name, size in read.items() if size != stated[name]]:
        defaults = type(text)()
        if all(size == getattr(defaults, name, None) for name, size in read.items()):
            raise ValueError(
                f"its config has {', '.join(lost)} at the top, but transformers reads the text model's "
                "sizes from a nested config such as `text_config`, and would run its defaults: "
                "move them there"
            )


def _check_part(config: PreTrainedConfig, part: str | None) -> None:
    parts: tuple[str | None, ...] = (None, "vision") if getattr(config, "vision_config", None) else (None,)
    if config.is_encoder_decoder:
        parts = (ENCODER, DECODER, CROSS, *parts[1:])
    elif getattr(config, "add_cross_attention", False):
        parts = (DECODER, CROSS)
    if part in parts:
        return
    names = " or ".join(repr(name) for name in parts if name)
    if part is None:
        raise ValueError(
            f"this {config.model_type} model has cross-attention, and a pattern for each of its parts: "
            f"give part (--part) as {names}"
        )
    expected = names
    if None in parts:
        expected = f"{names}, or none" if names else "none"
    raise ValueError(f"this {config.model_type} model has no part {part!r}; expected {expected}")


def _from_keys(config: PreTrainedConfig) -> Layout | None:
    """Returns the layout of a family that computes attention itself, or None for any other."""
    family = config.model_type
    depth = getattr(config, "num_hidden_layers", 0)
    if family == "gpt_neo":
        patterns = {"global": "global", "local": f"local({config.window_size})"}
        header = []
        statements = [f"{patterns[kind]} with scale=1" for kind in config.attention_layers]
    elif family == "longformer":
        windows = config.attention_window
        windows = [windows] * depth if isinstance(windows, int) else windows
        header = ["bidirectional", f"input {HUB}"]
        statements = [f"local({window}) | global_tokens({HUB})" for window in windows]
    elif family == "big_bird":
        header = [] if config.is_decoder else ["bidirectional"]
        statements = [_big_bird(config)] * depth
    elif family in _UNMASKED:
        causal, statement = _UNMASKED[family]
        header = [] if causal else ["bidirectional"]
        statements = [statement] * depth
    else:
        return None
    heads = config.num_attention_heads
    shared = Model(heads=heads, head_dim=config.hidden_size // heads, d_model=config.hidden_size)
    built = find_layers(trace.build(config, "eager"), [], depth)
    assert built is not None  # each of these families keeps its layers in a list
    weights = layers.layer_params(built.modules)
    return _layout(header, statements, [replace(shared, layer_params=count) for count in weights])


def _big_bird(config: PreTrainedConfig) -> str:
    if config.attention_type == "original_full":
        return "global"
    if config.is_decoder:
        raise ValueError("a BigBird decoder needs attention_type='original_full'")
    b = config.block_size
    last = f"(n - 1) // {b}"
    near_or_last = f"abs(i // {b} - j // {b}) <= 1 or i // {b} == {last} or j // {b} == {last}"
    return f"global_tokens({b}) | where({near_or_last}) | random({config.num_random_blocks}, block={b})"


def _from_trace(config: PreTrainedConfig, name: str | None, is_to_run: bool) -> Layout:
    """Returns the layout of the part `name`, from a run of the model's own code."""
    part = trace.trace_part(config, name)
    layer_config = _config_of(part, config)
    patterns, inputs, causal = _attention_patterns(part, name == CROSS)
    statements = []
    for number, module in enumerate(part.layers):
        cached = part.cache_layers[number] if number < len(part.cache_layers) else None
        if number not in patterns:
            mixer = layers.mixer_without_attention(number, module, cached, part.run.cache, layer_config)
            statements.append(str(mixer or "mamba"))
            continue
        # The cache also follows a stray key of the config, which says nothing of how the model was trained.
        window = hasattr(type(layer_config), "sliding_window") and getattr(cached, "sliding_window", None)
        if is_to_run and causal and patterns[number] == "global" and window:
            raise ValueError(
                f"layer {number}'s own pattern has two readings: its mask is `global`, and its cache keeps "
                f"only `local({window})`. Give a file that says which you mean"
            )
        mixer = layers.mixer_beside_attention(module, cached)
        pattern = f"{patterns[number]} | {mixer}" if mixer else patterns[number]
        statements.append(pattern + _options(part.calls[number]))

    header = []
    if not causal:
        header.append("cross" if name == CROSS else "bidirectional")
    grid = _grid(part) if name in (None, ENCODER) else None
    if grid:
        header.append(str(grid))
    header += [f"input {input_name}" for input_name in sorted(inputs)]
    return _layout(header, statements, _sizes_of_all_layers(part, layer_config))


def _sizes_of_all_layers(part: TracedPart, config: PreTrainedConfig) -> list[Model]:
    of_attention = layers.layer_sizes(part.calls, part.cache_layers, config)
    if of_attention:  # other layers take the first's heads, so that a file's `model` line can give them
        first = of_attention[min(of_attention)]
        of_others = replace(first, index_topk=None, index_dim=None, index_heads=None)
    else:
        of_others = Model(d_model=config.hidden_size)
    weights = layers.layer_params(part.layers, part.left_out)
    return [replace(of_attention.get(n, of_others), layer_params=count) for n, count in enumerate(weights)]


def _config_of(part: TracedPart, whole: PreTrainedConfig) -> PreTrainedConfig:
    """Returns the config of the part's layers. Each half of an encoder-decoder may have its own."""
    configs = (getattr(call.module, "config", None) for call in part.calls.values())
    return next((config for config in configs if hasattr(config, "hidden_size")), whole.get_text_config())


def _attention_patterns(part: TracedPart, cross: bool) -> tuple[dict[int, str], set[str], bool]:
    """Returns each attention layer's pattern, the inputs that they read, and whether they are causal."""
    calls = part.calls
    indexed = {number for number, call in calls.items() if call.keywords.get(INDICES) is not None}
    read_mask = cache(layers.text_pattern)  # layers share their mask functions
    masked = {
        number: read_mask(call.mask_function) for number, call in calls.items() if number not in indexed
    }
    directions = {mask.causal for mask in masked.values()}
    directions |= {layers.indices_are_causal(calls[number]) for number in indexed}
    if len(directions) > 1:
        raise ValueError("some of its layers are causal and others are not")
    causal = directions != {False}
    if cross and causal:
        raise ValueError("its cross-attention has a causal mask")

    patterns = {number: mask.text for number, mask in masked.items()}
    patterns |= dict.fromkeys(indexed, f"links({INDICES}, by_slot=true)")
    inputs = {INDICES} if indexed else set()
    # A second run, with token types, shows whether images or a prefix change the masks.
    types_name = argument_named(part.model, "mm_token_type_ids", "token_type_ids")
    if causal and masked and types_name and len(calls) == len(part.run.calls):
        types = layers.token_types(max(mask.width for mask in masked.values()))
        typed = trace.record(part.model, input_ids=trace.tokens(len(types)), **{types_name: types[None]})
        for number, call in zip(calls, typed.calls, strict=True):
            if number in masked:
                name, terms = layers.span_terms(masked[number], call.mask_function, types)
                patterns[number] += terms
                if name:
                    inputs.add(name)
    return patterns, inputs, causal


def _grid(part: TracedPart) -> Grid | None:
    """Returns the grid of an image's patches, if they stand together among the tokens."""
    if part.model.main_input_name != "pixel_values" or not (part.run.convolved and part.calls):
        return None
    shape = tuple(part.run.convolved[-1][2:])
    patches = math.prod(shape)
    tokens = part.calls[min(part.calls)].q.shape[2]
    # Lengths of [1, 196] were joined where a class token precedes the patches: they start at 1.
    joins = [lengths for lengths in part.run.joined if sum(lengths) == tokens and lengths.count(patches) == 1]
    starts = {0} if patches == tokens else {sum(lengths[: lengths.index(patches)]) for lengths in joins}
    return Grid(("t", "y", "x")[-len(shape) :], shape, starts.pop()) if len(starts) == 1 else None


def _options(call: AttentionCall) -> str:
    """Returns the `with …` of the call's layer, or an empty text."""
    tensors = {
        key
        for key, value in call.keywords.items()
        if isinstance(value, Tensor) and (value.is_meta or value.ndim > 2)
    }
    if unknown := sorted(tensors - {"s_aux", INDICES, *_MODELS_OWN}):
        raise ValueError(f"its attention takes {', '.join(unknown)}, which cannot be imported")
    options = []
    if softcap := call.keywords.get("softcap"):
        options.append(f"softcap={softcap}")
    scale = call.keywords.get("scaling")
    # A layer that passes 1 may have scaled its queries beforehand, by the usual amount.
    whole: Any = getattr(call.module, "scaling", scale) if scale == 1 else scale
    if scale is not None and not math.isclose(whole, call.q.shape[3] ** -0.5, rel_tol=1e-12):
        options.append(f"scale={scale}")
    if "s_aux" in tensors:
        options.append("sink_logits")
    return " with " + ", ".join(options) if options else ""


def _layout(header: list[str], statements: list[str], layer_sizes: list[Model]) -> Layout:
    """Returns the layout of those lines, with each layer's sizes, as its own text would give it."""
    layout = dsl.parse("\n".join([*header, *statements]))
    sized = (replace(layer, model=model) for layer, model in zip(layout, layer_sizes, strict=True))
    return dsl.parse(str(Layout(tuple(sized))))
