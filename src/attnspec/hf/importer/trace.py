"""A config's model without weights: building it, calling it, and telling its stacks of layers apart."""

from __future__ import annotations

import copy
import inspect
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import nn

from attnspec.hf import checkpoint, own_mixers, recording
from attnspec.hf.importer import sizes
from attnspec.hf.loading import one_line
from attnspec.hf.recording import INDICES, NO_INTERFACE, AttentionCall, Recording

_AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForCausalLM",
)
_MAKES_MASK = re.compile(r"(create|update|prepare|build|make)_\w*mask")
_TOKEN = 7  # no special one
# Enough to see every shape; the masks are functions, which reach any length. Lengths tell the parts apart.
_TOKENS, _DECODER_TOKENS, _FRAMES, _SAMPLES = 8, 3, 128, 16000
_WHOLE_BLOCKS = 384  # tokens, for an indexer that keeps one key for each block


@dataclass(frozen=True)
class Part:
    """One stack of layers, as a run of the model showed it."""

    model: nn.Module
    run: Recording
    calls: dict[int, AttentionCall]  # by layer number
    layers: list[nn.Module | None]  # None where the model keeps no list of them
    cache_layers: list[Any]
    left_out: list[nn.Module]  # attention in those layers that is another part's


def build(config: Any, implementation: str) -> nn.Module:
    config = copy.deepcopy(config)
    checkpoint.erase(config)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    try:
        with torch.device("meta"):
            model = _model_class(config)._from_config(config, dtype=recording.DTYPE, **options)
    except KeyError as error:  # from a table of the model's own attention classes
        if error.args == (implementation,):
            raise ValueError(f"it {NO_INTERFACE}") from error
        raise
    sizes.skip_experts(model)
    return model.eval()


def tokens(count: int) -> torch.Tensor:
    return torch.full((1, count), _TOKEN)


def run_part(config: Any, name: str | None) -> Part:
    """`name` is "encoder", "decoder" or "cross", or None for the only stack or that of the text."""
    has_two = config.is_encoder_decoder or getattr(config, "add_cross_attention", False)
    config = config if has_two else _mask_maker(config)
    model = build(config, recording.IMPLEMENTATION)
    if recording.argument_named(model, "decoder_input_ids"):
        # A model of one half keeps the config of the whole.
        name = name or ("decoder" if getattr(config, "is_decoder", False) else "encoder")
    try:
        run = _run(model, _arguments(model, config, _TOKENS))
    except ValueError as error:
        if not any(map(_knows_interface, model.modules())):
            raise ValueError(f"it {NO_INTERFACE}") from error
        raise
    cache_layers = _cache_layers(run, name)
    streams = (x for layer in cache_layers for x in getattr(layer, "compressed_states", {}).values())
    if any(stream.shape[1] != _TOKENS for stream in streams) and any(
        INDICES in x.keywords for x in run.calls
    ):
        run = _run(model, _arguments(model, config, _WHOLE_BLOCKS))
        cache_layers = _cache_layers(run, name)

    calls = [call for call in run.calls if name in (None, _part_of(call))]
    if name in ("decoder", "cross") and any(x.k.shape[2] == _TOKENS + _DECODER_TOKENS for x in run.calls):
        raise ValueError("its decoder attends to its own tokens and to the encoder's in one softmax")
    if not calls and not any(map(own_mixers.has_state, cache_layers)):
        raise ValueError(f"{f'its {name} part' if name else 'it'} {NO_INTERFACE}")
    _check_shapes(calls, name == "cross")
    if name == "cross":
        return Part(model, run, dict(enumerate(calls)), [call.module for call in calls], cache_layers, [])
    depth = None if name else getattr(config.get_text_config(), "num_hidden_layers", None)
    layers = _stack(model, calls, depth)
    others = [call.module for call in run.calls if call not in calls]
    return Part(model, run, _numbered(calls, layers), layers, cache_layers, others)


def _run(model: nn.Module, arguments: dict[str, Any]) -> Recording:
    for name, parameter in inspect.signature(model.forward).parameters.items():
        is_required = (
            parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        )
        if is_required and name not in arguments:
            raise ValueError(f"it takes {name}, whose shape its config does not give")
    try:
        return recording.record(model, **arguments)
    except Exception as error:  # the model's own code may raise anything
        name = next(iter(arguments))
        raise ValueError(
            f"it does not run on the {name} that its config suggests ({one_line(error)})"
        ) from error


def _arguments(model: nn.Module, config: Any, count: int) -> dict[str, Any]:
    encoder = getattr(config, "encoder", None) or getattr(config, "encoder_config", config)
    arguments = _main_input(model, encoder, count)
    if recording.argument_named(model, "decoder_input_ids"):
        arguments["decoder_input_ids"] = tokens(_DECODER_TOKENS)
    elif getattr(config, "add_cross_attention", False) and "input_ids" in arguments:
        width = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
        states = torch.empty(1, count, width, dtype=recording.DTYPE, device="meta")
        arguments = {"input_ids": tokens(_DECODER_TOKENS), "encoder_hidden_states": states}
    # An encoder-decoder that does not name the argument would pass it on to its encoder.
    names = ("use_cache",) if config.is_encoder_decoder else ("use_cache", "cache", "past_key_values")
    return arguments | ({"use_cache": True} if recording.argument_named(model, *names) else {})


def _knows_interface(module: nn.Module) -> bool:
    return hasattr(inspect.getmodule(type(module)), "ALL_ATTENTION_FUNCTIONS")


def _cache_layers(run: Recording, name: str | None) -> list[Any]:
    cache = run.cache
    if isinstance(cache, transformers.EncoderDecoderCache):
        cache = cache.cross_attention_cache if name == "cross" else cache.self_attention_cache
    return [] if name == "encoder" else list(getattr(cache, "layers", ()))


def _check_shapes(calls: list[AttentionCall], cross: bool) -> None:
    if any(call.q.ndim != 4 or len(call.q) != 1 for call in calls):
        raise ValueError("its layers cut the sequence into windows themselves")
    if not cross and any(call.k.shape[2] != call.q.shape[2] for call in calls):
        raise ValueError("its layers have other keys than one for each token")
    if len({(call.q.shape[2], call.k.shape[2]) for call in calls}) > 1:
        raise ValueError("its layers work on sequences of different lengths")


def _part_of(call: AttentionCall) -> str:
    if call.q.shape[2] != _DECODER_TOKENS:
        return "encoder"
    return "decoder" if call.k.shape[2] == _DECODER_TOKENS else "cross"


def _stack(model: nn.Module, calls: list[AttentionCall], depth: int | None) -> list[Any]:
    """The list of modules that the calls came from. `depth` is the config's, which shared layers may fill."""
    lists = [list(each) for each in model.modules() if isinstance(each, nn.ModuleList)]
    lists = [each for each in lists if all(any(x in each for x in call.within) for call in calls)]
    fitting = [each for each in lists if len(each) == (depth or len(calls))]
    if fitting:
        return max(fitting, key=lambda each: sum(map(sizes.params, filter(None, each))))
    if calls and len(calls) == (depth or len(calls)):
        return [None] * len(calls)
    raise ValueError(f"it calls attention {len(calls)} times for its {depth} layers")


def _numbered(calls: list[AttentionCall], layers: list[Any]) -> dict[int, AttentionCall]:
    if len(calls) == len(layers) and all(
        x in (None, *call.within) for x, call in zip(layers, calls, strict=True)
    ):
        return dict(enumerate(calls))
    numbers = [next(layers.index(x) for x in call.within if x in layers) for call in calls]
    for number, count in Counter(numbers).items():
        if count > 1:
            raise ValueError(f"its layer {number} calls attention {count} times")
    return dict(zip(numbers, calls, strict=True))


def _main_input(model: Any, config: Any, count: int) -> dict[str, Any]:
    name = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    shape: tuple[int, ...]
    if name == "pixel_values" and (size := getattr(config, "image_size", None)):
        frames = [config.num_frames] if getattr(config, "num_frames", None) else []
        sides = (size, size) if isinstance(size, int) else size
        shape = (1, *frames, getattr(config, "num_channels", 3), *sides)
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        # Whisper's kind takes a fixed number of frames, channels first; the others any number.
        is_fixed = hasattr(config, "max_source_positions")
        shape = (
            (1, config.num_mel_bins, 2 * config.max_source_positions)
            if is_fixed
            else (1, _FRAMES, config.num_mel_bins)
        )
    elif name == "input_features" and hasattr(config, "input_feat_per_channel"):
        shape = (1, _FRAMES, config.input_feat_per_channel * config.input_channels)
    elif name == "input_values":
        is_spectrogram = hasattr(config, "num_mel_bins") and hasattr(config, "max_length")
        shape = (1, config.max_length, config.num_mel_bins) if is_spectrogram else (1, _SAMPLES)
    elif recording.argument_named(model, "input_ids"):
        return {"input_ids": tokens(count)}
    else:
        raise ValueError(f"it takes {name}, whose shape its config does not give")
    return {name: torch.empty(shape, dtype=recording.DTYPE, device="meta")}


def _model_class(config: Any) -> Any:
    for auto in _AUTO_CLASSES:
        with suppress(ValueError):  # a table may name a class that the package does not export
            if found := getattr(transformers, auto)._model_mapping.get(type(config), None):
                return found[0] if isinstance(found, tuple) else found
    # The tower of a larger model may be in no table, but its class stands in the file beside its config's.
    code = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    for name, found in vars(code).items():
        is_model = name.endswith("Model") and not name.endswith("PreTrainedModel")
        if is_model and getattr(found, "config_class", None) is type(config):
            return found
    raise ValueError(f"transformers has no model of its own for a {type(config).__name__}")


def _mask_maker(config: Any) -> Any:
    """The config of the outermost model that makes masks. Other towers need not be built."""
    text = config.get_text_config()
    parts = [getattr(config, name, None) for name in config.sub_configs]
    for part in (config, *(part for part in parts if part is not None and part.get_text_config() is text)):
        if part is not text and _makes_masks(part):
            return part
    return text


def _makes_masks(config: Any) -> bool:
    try:
        model = _model_class(config)
    except ValueError:
        return False
    names = (*inspect.unwrap(model.forward).__code__.co_names, *vars(model))
    return any(map(_MAKES_MASK.search, names))
