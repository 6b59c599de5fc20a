"""Builds a config's model without weights, runs it, and records what its layers ask of attention.

The model is built on the meta device, with an attention function that only notes its calls. `trace_part`
picks out the calls of one **part** (an encoder, a decoder or its cross-attention) and numbers them by layer.
`layers.py` reads the result.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from attnspec import checkpoint
from attnspec.extras import one_line
from attnspec.hf import compat
from attnspec.hf.attention import INDICES
from attnspec.hf.discover import CROSS, DECODER, ENCODER, TEXT, argument_named, find_layers, sample_inputs

NO_INTERFACE = "does not use transformers' attention interface"
_IMPLEMENTATION = "attnspec_recording"
_DTYPE = torch.bfloat16  # so that a state in float32 shows itself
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
_TOKENS = 8
_DECODER_TOKENS = 3
_WHOLE_BLOCKS = 384  # tokens, for an indexer that keeps one key for each block
# For images and spectrograms, the keys of which a config must have one, for its shape to be known.
_SHAPE_KEYS = {
    "pixel_values": ("image_size",),
    "input_features": ("num_mel_bins", "input_feat_per_channel"),
}

MaskFunction = Callable[..., Tensor]  # transformers' own: (row, head, query, key) to whether it is seen


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """One recorded call of attention. q, k and v have shapes and no values."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    keywords: dict[str, Any]
    module: nn.Module

    @property
    def mask_function(self) -> MaskFunction:
        """The function that says which pairs the call sees, at any length."""
        if self.mask is None:
            causal = self.keywords.get("is_causal", getattr(self.module, "is_causal", False))
            return causal_mask_function if causal else bidirectional_mask_function
        is_one_row = not self.mask.is_meta and self.mask.shape[-2] == 1 and self.mask.is_floating_point()
        if is_one_row and not self.mask.any():
            return bidirectional_mask_function  # it is for padding only: one row for all queries
        function = getattr(self.mask, "mask_function", None)
        if function is None:
            raise ValueError("its layers compute masks of their own")
        return function


@dataclass
class Recording:
    """What one call of a model did."""

    calls: list[AttentionCall] = field(default_factory=list)
    cache: Cache | None = None  # the one that it returned
    # Before the first call: the shape of each convolution's output, and the lengths of sequences joined.
    convolved: list[torch.Size] = field(default_factory=list)
    joined: list[list[int]] = field(default_factory=list)


_current: ContextVar[Recording] = ContextVar("recording")  # that of the call which is running


@dataclass(frozen=True)
class TracedPart:
    """One part of a model, as a run showed it."""

    model: nn.Module
    run: Recording
    calls: dict[int, AttentionCall]  # by layer number
    layers: Sequence[nn.Module | None]  # None where the model keeps no list of them
    cache_layers: list[Any]
    left_out: list[nn.Module]  # attention in those layers that is another part's


def build(config: PreTrainedConfig, implementation: str) -> PreTrainedModel:
    """Returns the config's model on the meta device, without any pattern that has been applied."""
    compat.require("reading a pattern from a config", compat.BUILD_MODEL, compat.MODEL_CLASSES)
    config = copy.deepcopy(config)
    checkpoint.erase(config)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    try:
        with torch.device("meta"):
            from_config = getattr(_model_class(config), compat.BUILD_MODEL.name)
            model = from_config(config, dtype=_DTYPE, **options)
    except KeyError as error:  # from a table of the model's own attention classes
        if error.args == (implementation,):
            raise ValueError(f"it {NO_INTERFACE}") from error
        raise
    _skip_experts(model)
    return model.eval()


def _skip_experts(model: nn.Module) -> None:
    """Makes experts only note how many of them a token picks. Routing needs values, and changes no shape."""

    def forward(experts: nn.Module, hidden: Tensor, *routing: Any, **_: Any) -> Tensor:
        for picks in routing:
            if isinstance(picks, Tensor) and picks.ndim == 2 and not picks.is_floating_point():
                vars(experts)["top_k"] = picks.shape[1]
        return hidden

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            vars(module)["forward"] = partial(forward, module)


def mixer_states(cache_layer: object) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the states of convolutions in one layer of a cache, and the recurrent ones."""

    def tensors(name: str) -> list[Tensor]:
        held = getattr(cache_layer, name, None)
        return [x for x in (held.values() if isinstance(held, dict) else [held]) if x is not None]

    return tensors("conv_states"), tensors("recurrent_states")


def tokens(count: int) -> Tensor:
    """Returns `input_ids` for one row."""
    return torch.full((1, count), _TOKEN)


def trace_part(config: PreTrainedConfig, name: str | None) -> TracedPart:
    """Runs the model, and returns the part of that name. None stands for its only one, or its text layers."""
    has_cross_attention = config.is_encoder_decoder or getattr(config, "add_cross_attention", False)
    config = config if has_cross_attention else _mask_maker(config)
    model = build(config, _IMPLEMENTATION)
    if argument_named(model, "decoder_input_ids"):
        # A model of one half keeps the config of the whole.
        name = name or (DECODER if getattr(config, "is_decoder", False) else ENCODER)
    try:
        run = _run(model, _arguments(model, config, _TOKENS))
    except ValueError as error:
        if not any(map(_knows_interface, model.modules())):
            raise ValueError(f"it {NO_INTERFACE}") from error
        raise
    cache_layers = _cache_layers(run, name)
    index_keys = (keys for layer in cache_layers for keys in getattr(layer, "compressed_states", {}).values())
    pools_index_keys = any(keys.shape[1] != _TOKENS for keys in index_keys)
    if pools_index_keys and any(INDICES in call.keywords for call in run.calls):
        run = _run(model, _arguments(model, config, _WHOLE_BLOCKS))
        cache_layers = _cache_layers(run, name)

    calls = [call for call in run.calls if name in (None, _part_of(call))]
    if name in (DECODER, CROSS) and _TOKENS + _DECODER_TOKENS in (call.k.shape[2] for call in run.calls):
        raise ValueError("its decoder attends to its own tokens and to the encoder's in one softmax")
    if not calls and not any(any(mixer_states(layer)) for layer in cache_layers):
        subject = f"its {name} part" if name else "it"
        raise ValueError(f"{subject} {NO_INTERFACE}")
    _check_shapes(calls, name == CROSS)
    modules = [call.module for call in calls]
    if name == CROSS:
        return TracedPart(model, run, dict(enumerate(calls)), modules, cache_layers, [])
    depth = None if name else getattr(config.get_text_config(), "num_hidden_layers", None)
    layers = find_layers(model, modules, depth or len(calls))
    if layers is None:
        raise ValueError(f"it calls attention {len(calls)} times for its {depth} layers")
    for number, count in Counter(layers.numbers).items():
        if count > 1:
            raise ValueError(f"its layer {number} calls attention {count} times")
    by_layer = dict(zip(layers.numbers, calls, strict=True))
    others = [call.module for call in run.calls if call not in calls]
    return TracedPart(model, run, by_layer, layers.modules, cache_layers, others)


def _run(model: nn.Module, arguments: dict[str, Any]) -> Recording:
    """Returns `record`'s result, or raises a ValueError that blames the arguments."""
    for name, parameter in inspect.signature(model.forward).parameters.items():
        is_required = (
            parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        )
        if is_required and name not in arguments:
            raise ValueError(f"it takes {name}, whose shape its config does not give")
    try:
        return record(model, **arguments)
    except Exception as error:  # the model's own code may raise anything
        name = next(iter(arguments))
        raise ValueError(
            f"it does not run on the {name} that its config suggests ({one_line(error)})"
        ) from error


def _arguments(model: nn.Module, config: PreTrainedConfig, count: int) -> dict[str, Any]:
    """Returns arguments for a call on `count` tokens, or on one image or sound."""
    encoder = getattr(config, "encoder", None) or getattr(config, "encoder_config", config)
    name = _main_input(model, encoder)
    decoder_ids = tokens(_DECODER_TOKENS) if argument_named(model, "decoder_input_ids") else None
    arguments = next(sample_inputs(name, encoder, tokens(count), decoder_ids, _DTYPE, "meta"))
    if name == TEXT and decoder_ids is None and getattr(config, "add_cross_attention", False):
        width = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
        states = torch.empty(1, count, width, dtype=_DTYPE, device="meta")
        arguments = {TEXT: tokens(_DECODER_TOKENS), "encoder_hidden_states": states}
    # An encoder-decoder that does not name the argument would pass it on to its encoder.
    names = ("use_cache",) if config.is_encoder_decoder else ("use_cache", "cache", "past_key_values")
    return arguments | ({"use_cache": True} if argument_named(model, *names) else {})


def _knows_interface(module: nn.Module) -> bool:
    return hasattr(inspect.getmodule(type(module)), "ALL_ATTENTION_FUNCTIONS")


def _cache_layers(run: Recording, name: str | None) -> list[Any]:
    """Returns the layers of the part's cache."""
    cache = run.cache
    if isinstance(cache, transformers.EncoderDecoderCache):
        cache = cache.cross_attention_cache if name == CROSS else cache.self_attention_cache
    return [] if name == ENCODER else list(getattr(cache, "layers", ()))


def _check_shapes(calls: list[AttentionCall], cross: bool) -> None:
    if any(call.q.ndim != 4 or len(call.q) != 1 for call in calls):
        raise ValueError("its layers cut the sequence into windows themselves")
    if not cross and any(call.k.shape[2] != call.q.shape[2] for call in calls):
        raise ValueError("its layers have other keys than one for each token")
    if len({(call.q.shape[2], call.k.shape[2]) for call in calls}) > 1:
        raise ValueError("its layers work on sequences of different lengths")


def _part_of(call: AttentionCall) -> str:
    """Returns the part that made the call, which its lengths tell."""
    if call.q.shape[2] != _DECODER_TOKENS:
        return ENCODER
    return DECODER if call.k.shape[2] == _DECODER_TOKENS else CROSS


def _main_input(model: PreTrainedModel, config: PreTrainedConfig) -> str:
    """Returns the name of the argument to run the model on."""
    name = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    # Only a shape that the config gives will do, since the layout's grid is read from it.
    is_stated = any(getattr(config, key, None) is not None for key in _SHAPE_KEYS.get(name, ()))
    if is_stated or name == "input_values":  # a waveform may have any length
        return name
    if argument_named(model, TEXT):
        return TEXT
    raise ValueError(f"it takes {name}, whose shape its config does not give")


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    for auto in _AUTO_CLASSES:
        by_config = getattr(getattr(transformers, auto), compat.MODEL_CLASSES.name)
        with suppress(ValueError):  # a table may name a class that the package does not export
            if classes := by_config.get(type(config), None):
                return classes[0] if isinstance(classes, tuple) else classes
    # The tower of a larger model may be in no table, but its class stands in the file beside its config's.
    code = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    for name, candidate in vars(code).items():
        is_model = name.endswith("Model") and not name.endswith("PreTrainedModel")
        if is_model and getattr(candidate, "config_class", None) is type(config):
            return candidate
    raise ValueError(f"transformers has no model of its own for a {type(config).__name__}")


def _mask_maker(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns the config of the outermost model that makes masks. Other towers need not be built."""
    text = config.get_text_config()
    children = [getattr(config, name, None) for name in config.sub_configs]
    around_text = [child for child in children if child is not None and child.get_text_config() is text]
    for candidate in (config, *around_text):
        if candidate is not text and _makes_masks(candidate):
            return candidate
    return text


def _makes_masks(config: PreTrainedConfig) -> bool:
    try:
        model = _model_class(config)
    except ValueError:
        return False
    names = (*inspect.unwrap(model.forward).__code__.co_names, *vars(model))
    return any(map(_MAKES_MASK.search, names))


def record(model: nn.Module, **arguments: Any) -> Recording:
    """Calls a model that `trace_part` has built, and returns what it did."""
    recording = Recording()
    if argument_named(model, "lang_ids"):  # picks an adapter, and has no default
        arguments["lang_ids"] = torch.zeros(1, dtype=torch.int64)
    previous = _current.set(recording)
    try:
        with torch.no_grad(), torch.device("cpu"), _ShapesOnly(recording):
            outputs = model(**arguments)
    finally:
        _current.reset(previous)
    values = outputs.values() if isinstance(outputs, dict) else ()
    recording.cache = next((value for value in values if isinstance(value, Cache)), None)
    return recording


class _ShapesOnly(TorchFunctionMode):
    """Keeps what depends on weights on the meta device. The rest, such as positions and masks, has values."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == Tensor.device.__get__:
            return torch.device("cpu")  # so that the model makes those there
        if not any(tensor.is_meta for tensor in _tensors((*args, *kwargs.values()))):
            return function(*args, **kwargs)
        if function in (torch.topk, Tensor.topk):  # a router or an indexer needs some choice
            return function(torch.zeros(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        if function is Tensor.to or function is Tensor.type_as:
            # Only the type changes: the tensor must stay on the meta device.
            targets = (getattr(x, "dtype", x) for x in (*args[1:], *kwargs.values()))
            dtype = next((x for x in targets if isinstance(x, torch.dtype)), args[0].dtype)
            return args[0] if hasattr(args[0], "mask_function") else args[0].to(dtype)
        if function is Tensor.__getitem__ and args[0].is_meta:  # the values of an index may set the shape
            part = function(*args)
            is_whole = part.shape == args[0].shape and not _tensors(args[1])
            return args[0] if is_whole else part  # a mask must keep its function
        kwargs = {key: "meta" if key == "device" else _to_meta(value) for key, value in kwargs.items()}
        result = function(*_to_meta(args), **kwargs)
        if not self._recording.calls:
            self._note_tokens(function, args, result)
        return result

    def _note_tokens(self, function: Any, args: Any, result: Any) -> None:
        """Notes how an image becomes patches, and which other tokens are joined to them."""
        if function in (torch.conv2d, torch.conv3d):
            self._recording.convolved.append(result.shape)
        elif function in (torch.cat, torch.concat) and result.ndim == 3 and args:
            self._recording.joined.append([part.shape[1] for part in args[0] if part.ndim == 3])


def _tensors(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _to_meta(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_to_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value


def _mask(*, q_length: int, kv_length: int, mask_function: MaskFunction, **_: Any) -> Tensor:
    """Returns a mask that takes no memory. Whatever the model makes from it lacks the function."""
    mask = torch.empty(1, 1, q_length, kv_length, dtype=_DTYPE, device="meta")
    vars(mask)["mask_function"] = mask_function
    return mask


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    recording = _current.get()
    call = AttentionCall(query, key, value, attention_mask, keywords, module)
    if recording.calls and (last := recording.calls[-1]).q is query and last.k is key:
        # The same scores on more values, as in differential attention.
        call = replace(recording.calls.pop(), v=torch.cat([last.v, value], dim=3))
    recording.calls.append(call)
    return value.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
