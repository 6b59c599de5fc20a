"""What a transformers model is made of, found without running it, and small inputs to run it on.

A **body** is a stack of layers without a head or a vision tower, such as `LlamaModel`. A **part** is the
self-attention or the cross-attention of one body, and takes one layout. `find_parts` refuses a model whose
attention we cannot replace. It reads only modules and their code's names, since it runs while a checkpoint
loads. The importer also describes models that take no pattern, so it finds their attention modules by a run
(`importer/trace.py`). Both give the modules their layers' numbers by `find_layers`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from attnspec.hf.families.registry import family_of

ENCODER = "encoder"
DECODER = "decoder"
CROSS = "cross"
TEXT = "input_ids"
_MAIN_INPUTS = (TEXT, "pixel_values", "pixel_values_videos", "input_features", "input_values")

_CROSS_NAME = re.compile(r"cross|encoder_attn|encoder_decoder|EncDec")
_FRAMES = 128  # of a spectrogram
_SAMPLES = 16000  # of a waveform


class Layers(NamedTuple):
    """A model's list of layers, and where in it some attention modules lie."""

    path: str | None  # of the list in the model. None if there is none, as when layers share their modules
    modules: list[nn.Module | None]  # the layers, or None for each if there is no list
    numbers: list[int]  # for each attention module, that of its layer


@dataclass(frozen=True)
class Part:
    """The self-attention or the cross-attention of one body."""

    body: PreTrainedModel
    attention: dict[int, nn.Module]  # by layer number
    layers: Layers

    @property
    def depth(self) -> int:
        """The number of layers, those without attention included."""
        return len(self.layers.modules)

    @property
    def elsewhere(self) -> list[int]:
        """The layers that only hold a place, as pipeline parallelism runs them in another process."""
        return [number for number, layer in enumerate(self.layers.modules) if isinstance(layer, nn.Identity)]


def find_parts(model: nn.Module) -> dict[str, Part]:
    """Returns the model's parts by the names "encoder", "decoder" and "cross", or raises ValueError.

    `model` may also be a wrapper around a transformers model, as PEFT's are.
    """
    top = outermost(model) if isinstance(model, nn.Module) else None
    if top is None:
        raise TypeError(f"expected a transformers model, but got {type(model).__name__}")
    name = type(top).__name__
    encoder = top.get_encoder()
    decoder = top.get_decoder()
    if encoder in decoder.modules() and isinstance(decoder, PreTrainedModel):  # it is a whole text model
        decoder = decoder.get_decoder()
    if not top.config.is_encoder_decoder or top in (encoder, decoder) or encoder is decoder:
        return _parts_of_one_body(top, name)
    encoder_parts = _parts_of_one_body(encoder, name)
    decoder_parts = _parts_of_one_body(decoder, name)
    if list(encoder_parts) != [ENCODER] or list(decoder_parts) != [DECODER, CROSS]:
        raise ValueError(
            f"{name} is not supported: expected an encoder, and a causal decoder with a "
            "module for self-attention and one for cross-attention in each layer"
        )
    return encoder_parts | decoder_parts


def find_layers(model: nn.Module, attention: Sequence[nn.Module], depth: int | None) -> Layers | None:
    """Returns the model's `depth` layers that hold these attention modules, or None if it has none such.

    The modules are in the order in which they run. A depth of None admits a list of any length.

    >>> first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    >>> blocks = nn.ModuleList([nn.Sequential(first), nn.Identity(), nn.Sequential(second)])
    >>> layers = find_layers(nn.ModuleDict({"blocks": blocks}), [first, second], depth=3)
    >>> layers.path, layers.numbers
    ('blocks', [0, 2])
    """
    lists = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and depth in (None, len(module))
        and set(attention) <= set(module.modules())
    }
    if not lists:
        has_one_each = attention and len(attention) == depth
        return Layers(None, [None] * len(attention), list(range(len(attention)))) if has_one_each else None
    path = max(lists, key=lambda path: count_weights(lists[path]))  # and not, say, a list of norms
    contents = [set() if layer is None else set(layer.modules()) for layer in lists[path]]
    numbers = []
    number = -1
    for module in attention:
        # A module that several layers share runs next in the first of them that has not had its turn.
        holders = [place for place, held in enumerate(contents) if module in held]
        number = next((place for place in holders if place > number), holders[0])
        numbers.append(number)
    return Layers(path, list(lists[path]), numbers)


def count_weights(module: nn.Module) -> int:
    """Returns how many numbers the module's parameters hold."""
    return sum(weight.numel() for weight in module.parameters())


def outermost(model: nn.Module) -> PreTrainedModel:
    """Returns the transformers model that this is, or that it wraps. None if there is none."""
    return next(_models_in(model), None)


def models_around(model: nn.Module, *bodies: nn.Module) -> list[PreTrainedModel]:
    """Returns the transformers models that hold one of the bodies, the outermost first."""
    heads = [head for head in _models_in(model) if head not in bodies]
    return [head for head in heads if any(module in bodies for module in head.modules())]


def _models_in(root: nn.Module) -> Iterator[PreTrainedModel]:
    return (module for module in root.modules() if isinstance(module, PreTrainedModel))


def argument_named(model: nn.Module, *names: str) -> str | None:
    """Returns the first of the names that the model's `forward` takes."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in names if name in parameters), None)


def main_input(model: nn.Module) -> str | None:
    """Returns the name of the argument by which the model takes text, or else images, or else sound."""
    return argument_named(model, *_MAIN_INPUTS)


def mentions(module: nn.Module, name: str) -> bool:
    """Returns whether the code of its `forward` has that name for a global, a variable or a keyword."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return False
    keywords = [word for constant in code.co_consts if isinstance(constant, tuple) for word in constant]
    return name in (*code.co_names, *code.co_varnames, *code.co_consts, *keywords)


def _parts_of_one_body(root: nn.Module, name: str) -> dict[str, Part]:
    """Returns the parts of the text layers in `root`, or of its only body. `name` is for errors."""
    config = root.config.get_text_config() if isinstance(root, PreTrainedModel) else None
    if getattr(config, "alibi", False):
        raise ValueError(f"{name} is not supported with alibi=True: it adds its slopes to the mask")
    models = [
        model
        for model in _models_in(root)
        if type(model.config) is type(config) and _attention_modules(model)
    ]
    if not models:
        raise ValueError(f"{name} is not supported: it does not use transformers' attention interface")
    bodies = [model for model in models if main_input(model)]
    if not bodies:
        raise ValueError(f"{name} is not supported: its layers take neither text, nor images, nor sound")
    body = bodies[-1]  # the innermost
    modules = _attention_modules(body)
    if outside := len(_attention_modules(models[0])) - len(modules):
        raise ValueError(
            f"{name} is not supported: {outside} of its attention modules lie outside its layers"
        )

    cross = {path: module for path, module in modules.items() if _CROSS_NAME.search(path)}
    self_attention = {path: module for path, module in modules.items() if path not in cross}
    if not self_attention:
        raise ValueError(f"{name} is not supported: it has no self-attention")
    causal = _is_causal(body, list(self_attention.values())) or bool(cross and _decodes_only(body))
    parts = {DECODER if causal else ENCODER: _numbered(body, self_attention, name)}
    if cross and not (causal and len(cross) == len(self_attention)):
        raise ValueError(f"{name} is not supported: only a decoder may have cross-attention, in every layer")
    if cross:
        parts[CROSS] = _numbered(body, cross, name)
    return parts


def _decodes_only(body: PreTrainedModel) -> bool:
    return mentions(body, "create_causal_mask") and not hasattr(body.config, "is_decoder")


def _numbered(body: PreTrainedModel, modules: dict[str, nn.Module], name: str) -> Part:
    """Returns the part that gives each of these attention modules its layer's number."""
    depth = getattr(body.config, "num_hidden_layers", None)
    attention = list(modules.values())
    if depth and getattr(body.config, "num_hidden_groups", None) == len(modules):  # layers share them in turn
        attention = [attention[number * len(modules) // depth] for number in range(depth)]
    layers = find_layers(body, attention, depth) if depth else None
    if layers is None and _has_two_depths(body.config):
        layers = find_layers(body, attention, None)
    if layers is None or len(set(layers.numbers)) < len(attention):
        raise ValueError(
            f"{name} is not supported: it has {len(modules)} attention modules for {depth} layers; "
            "expected at most one in each"
        )
    return Part(body, dict(zip(layers.numbers, attention, strict=True)), layers)


def _has_two_depths(config: PreTrainedConfig) -> bool:
    """Returns whether a decoder's layers are counted apart, and perhaps not by `num_hidden_layers`."""
    return any("decoder" in key and "layers" in key for key in vars(config))


def _attention_modules(body: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the body's attention modules by their paths, but not those of a tower inside it."""
    family = family_of(body.config.model_type)
    if family.own_attention:
        class_names = {*family.subclasses, *(path.split(":")[1] for path in family.subclasses.values())}
        return {path: module for path, module in body.named_modules() if type(module).__name__ in class_names}
    return {
        path: module
        for path, module in body.named_modules()
        if type(getattr(module, "config", None)) is type(body.config)  # a tower's is of another class
        and mentions(module, "ALL_ATTENTION_FUNCTIONS")
    }


def _is_causal(body: PreTrainedModel, modules: list[nn.Module]) -> bool:
    if getattr(body.config, "is_causal", None) is not None:
        return bool(body.config.is_causal)
    sees_ahead = mentions(body, "create_bidirectional_mask") or mentions(body, "use_bidirectional_attention")
    if mentions(body, "create_causal_mask") and not sees_ahead:
        return True  # CLIP's modules say that they are not, and are told otherwise in each call
    is_decoder = getattr(body.config, "is_decoder", False)
    directions = {bool(getattr(module, "is_causal", is_decoder)) for module in modules}
    if len(directions) != 1:
        raise ValueError(f"{body.config.model_type} is not supported: its layers do not agree on `is_causal`")
    return directions.pop()


def sample_inputs(
    name: str,
    config: PreTrainedConfig,
    ids: Tensor,
    decoder_ids: Tensor | None,
    dtype: torch.dtype,
    device: torch.device | str,
) -> Iterator[dict[str, Any]]:
    """Yields guesses at the arguments of a model whose main input is called `name`, the likeliest first.

    A model of text gets `ids`. Any other gets one blank image, video or sound, with that type and device.

    >>> guesses = sample_inputs("pixel_values", PreTrainedConfig(image_size=32), None, None, None, "meta")
    >>> [tuple(arguments["pixel_values"].shape) for arguments in guesses]
    [(1, 3, 32, 32), (1, 2, 3, 32, 32)]
    """
    for_decoder = {} if decoder_ids is None else {"decoder_input_ids": decoder_ids}
    if name == TEXT:
        yield {name: ids} | for_decoder
        return
    for shape in _sample_shapes(name, config):
        yield {name: torch.zeros(shape, dtype=dtype, device=device)} | for_decoder


def _sample_shapes(name: str, config: PreTrainedConfig) -> list[tuple[int, ...]]:
    """Returns the shapes to try. Configs name sizes in many ways, and common values stand in for the rest."""

    def setting(*keys: str, default: Any) -> Any:
        return next((getattr(config, key) for key in keys if getattr(config, key, None)), default)

    if name.startswith("pixel_values"):
        size = setting("image_size", "crop_size", default=224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        image = (1, setting("num_channels", default=3), *sides)
        video = (1, setting("num_frames", "frames_per_clip", default=2), *image[1:])
        return [video, image] if setting("num_frames", default=None) else [image, video]

    has_mel_bins = hasattr(config, "num_mel_bins")
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    channels = setting("input_channels", default=1) if hasattr(config, "input_feat_per_channel") else 1
    frames = setting("max_length", default=_FRAMES) if name == "input_values" else _FRAMES
    by_frame = (1, frames, bins * channels)
    by_bin = (1, bins, 2 * setting("max_source_positions", default=_FRAMES // 2))
    if name != "input_values":
        # Whisper's kind takes a fixed number of frames, channels first.
        is_fixed = has_mel_bins and hasattr(config, "max_source_positions")
        return [by_bin, by_frame] if is_fixed else [by_frame, by_bin]
    is_spectrogram = has_mel_bins and hasattr(config, "max_length")
    return [by_frame, (1, _SAMPLES), by_bin] if is_spectrogram else [(1, _SAMPLES), by_frame, by_bin]
