"""From a transformers config to a layout."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from attnspec import dsl
from attnspec.compiler.layout import Grid, Layout, Model
from attnspec.dsl import limits, reading
from attnspec.hf import checkpoint, own_mixers, recording
from attnspec.hf.importer import masks, trace
from attnspec.hf.importer import sizes as own_sizes
from attnspec.hf.importer.trace import Part
from attnspec.hf.inputs import HUB
from attnspec.hf.loading import one_line
from attnspec.hf.recording import INDICES, AttentionCall

_MODELS_OWN = {"position_ids", "position_bias"}  # as rotary positions, they stay whatever the pattern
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
    """The pattern that models with this config run, their own or an applied one, and their sizes.

    `str` of it is a pattern file. An encoder-decoder needs `part`: "encoder", "decoder" or "cross".
    A vision-language model gives its text layers, or with "vision" its vision tower.
    """
    return read_layout(config, part, is_to_run=True)


def read_layout(config: Any, part: str | None, is_to_run: bool) -> Layout:
    """As `from_config`. With `is_to_run` it raises if the model's own pattern has two readings.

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
        applied = checkpoint.read(config, "decoder" if own.causal else "encoder")
    if applied is None:
        return own
    return dsl.parse(str(reading.with_sizes_of(own, applied.layout, config.model_type)))


def own_layout(config: Any, part: str | None = None, is_to_run: bool = False) -> Layout:
    """As `read_layout`, whatever has been applied."""
    try:
        _check_text_sizes_are_read(config)
        depths = (getattr(each, "num_hidden_layers", None) for each in (config, config.get_text_config()))
        if any(isinstance(depth, int) and depth > limits.LAYERS for depth in depths):
            raise ValueError(limits.TOO_MANY_LAYERS)
        return (part is None and _known(config.get_text_config())) or _recorded(config, part, is_to_run)
    except Exception as error:  # the model's own code may raise anything
        raise ValueError(f"cannot import this {config.model_type} model: {one_line(error)}") from error


def _check_text_sizes_are_read(config: Any) -> None:
    """Raises if the text model's sizes stand beside its config, which then has its class's defaults."""
    text, stated = config.get_text_config(), vars(config)
    if text is config or not {"num_hidden_layers", "num_attention_heads"} <= stated.keys():
        return
    sizes = {name: getattr(text, name, None) for name in _TEXT_SIZES if name in stated}
    if lost := [name for name, size in sizes.items() if size != stated[name]]:
        defaults = type(text)()
        if all(size == getattr(defaults, name, None) for name, size in sizes.items()):
            raise ValueError(
                f"its config has {', '.join(lost)} at the top, but transformers reads the text model's "
                "sizes from a nested config such as `text_config`, and would run its defaults: "
                "move them there"
            )


def _check_part(config: Any, part: str | None) -> None:
    parts: tuple[str | None, ...] = (None, "vision") if getattr(config, "vision_config", None) else (None,)
    if config.is_encoder_decoder:
        parts = ("encoder", "decoder", "cross", *parts[1:])
    elif getattr(config, "add_cross_attention", False):
        parts = ("decoder", "cross")
    if part in parts:
        return
    names = " or ".join(repr(each) for each in parts if each)
    if part is None:
        raise ValueError(
            f"this {config.model_type} model has cross-attention, and a pattern for each of its parts: "
            f"give part (--part) as {names}"
        )
    expected = ", or ".join(filter(None, (names, "none" * (None in parts))))
    raise ValueError(f"this {config.model_type} model has no part {part!r}; expected {expected}")


def _known(config: Any) -> Layout | None:
    family, count = config.model_type, getattr(config, "num_hidden_layers", 0)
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
    modules = trace.build(config, "eager").modules()
    stacks: list[Any] = [each for each in modules if isinstance(each, nn.ModuleList) and len(each) == count]
    weights = own_sizes.layer_params(list(max(stacks, key=own_sizes.params)))
    header = [*([] if causal else ["bidirectional"]), *(f"input {name}" for name in inputs)]
    return _layout(header, layers, [replace(sizes, layer_params=each) for each in weights])


def _big_bird(config: Any) -> str:
    if config.attention_type == "original_full":
        return "global"
    if config.is_decoder:
        raise ValueError("a BigBird decoder needs attention_type='original_full'")
    b = config.block_size
    last = f"(n - 1) // {b}"
    near_or_last = f"abs(i // {b} - j // {b}) <= 1 or i // {b} == {last} or j // {b} == {last}"
    return f"global_tokens({b}) | where({near_or_last}) | random({config.num_random_blocks}, block={b})"


def _recorded(config: Any, name: str | None, is_to_run: bool) -> Layout:
    """Keys of a config may go unread, so run the model's own code and see what it does."""
    part = trace.run_part(config, name)
    text = _config_of(part, config)
    statements, inputs, causal = _attention_statements(part, name == "cross")
    layers = []
    for number, module in enumerate(part.layers):
        cached = part.cache_layers[number] if number < len(part.cache_layers) else None
        if number not in statements:
            mixer = own_mixers.in_place_of_attention(number, module, cached, part.run.cache, text)
            layers.append(str(mixer or "mamba"))
            continue
        # The cache also follows a stray key of the config, which says nothing of how the model was trained.
        window = hasattr(type(text), "sliding_window") and getattr(cached, "sliding_window", None)
        if is_to_run and causal and statements[number] == "global" and window:
            raise ValueError(
                f"layer {number}'s own pattern has two readings: its mask is `global`, and its cache keeps "
                f"only `local({window})`. Give a file that says which you mean"
            )
        mixer = own_mixers.beside_attention(module, cached)
        layers.append(statements[number] + (f" | {mixer}" if mixer else "") + _options(part.calls[number]))

    found = own_sizes.layer_sizes(part.calls, part.cache_layers, text)
    # Other layers take the first's heads, so that a file's `model` line can give them.
    other = (
        replace(found[min(found)], index_topk=None, index_dim=None, index_heads=None)
        if found
        else Model(d_model=text.hidden_size)
    )
    weights = own_sizes.layer_params(part.layers, part.left_out)
    sizes = [replace(found.get(k, other), layer_params=count) for k, count in enumerate(weights)]
    header = [] if causal else ["cross" if name == "cross" else "bidirectional"]
    header += [str(grid)] if name in (None, "encoder") and (grid := _grid(part)) else []
    return _layout([*header, *(f"input {each}" for each in sorted(inputs))], layers, sizes)


def _config_of(part: Part, whole: Any) -> Any:
    """Each half of an encoder-decoder may have its own."""
    configs = (getattr(call.module, "config", None) for call in part.calls.values())
    return next((each for each in configs if hasattr(each, "hidden_size")), whole.get_text_config())


def _attention_statements(part: Part, cross: bool) -> tuple[dict[int, str], set[str], bool]:
    """Each attention layer's pattern, the inputs that the layers read, and whether they are causal."""
    calls = part.calls
    indexed = {number for number, call in calls.items() if call.keywords.get(INDICES) is not None}
    read = cache(masks.text_pattern)
    plain = {number: read(call.mask_function) for number, call in calls.items() if number not in indexed}
    directions = {each.causal for each in plain.values()}
    directions |= {masks.indices_are_causal(calls[number]) for number in indexed}
    if len(directions) > 1:
        raise ValueError("some of its layers are causal and others are not")
    causal = directions != {False}
    if cross and causal:
        raise ValueError("its cross-attention has a causal mask")

    statements = {number: each.text for number, each in plain.items()}
    statements |= dict.fromkeys(indexed, f"links({INDICES}, by_slot=true)")
    inputs = {INDICES} if indexed else set()
    types_name = recording.argument_named(part.model, "mm_token_type_ids", "token_type_ids")
    if causal and plain and types_name and len(calls) == len(part.run.calls):
        types = masks.token_types(max(each.width for each in plain.values()))
        ids = trace.tokens(len(types))
        typed = recording.record(part.model, input_ids=ids, **{types_name: types[None]}).calls
        for number, call in zip(calls, typed, strict=True):
            if number in plain:
                name, terms = masks.span_terms(plain[number], call.mask_function, types)
                statements[number] += terms
                inputs |= {name} if name else set()
    return statements, inputs, causal


def _grid(part: Part) -> Grid | None:
    """That of an image's patches, if they stand together among the tokens."""
    if part.model.main_input_name != "pixel_values" or not (part.run.convolved and part.calls):
        return None
    shape, n = tuple(part.run.convolved[-1][2:]), part.calls[min(part.calls)].q.shape[2]
    patches = math.prod(shape)
    joins = [each for each in part.run.joined if sum(each) == n and each.count(patches) == 1]
    starts = {0} if patches == n else {sum(each[: each.index(patches)]) for each in joins}
    return Grid(("t", "y", "x")[-len(shape) :], shape, starts.pop()) if len(starts) == 1 else None


def _options(call: AttentionCall) -> str:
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


def _layout(header: list[str], layers: list[str], sizes: list[Model]) -> Layout:
    layout = dsl.parse("\n".join([*header, *layers]))
    sized = (replace(layer, model=own) for layer, own in zip(layout, sizes, strict=True))
    return dsl.parse(str(Layout(tuple(sized))))
