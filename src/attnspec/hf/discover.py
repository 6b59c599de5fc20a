"""What a transformers model is made of, found without running it, and small inputs to run it on.

A **body** is a stack of layers without a head or a vision tower, such as `LlamaModel`. A **part** is the
self-attention or the cross-attention of one body, and takes one layout. `find_parts` refuses a model whose
attention we cannot replace. It reads only modules and their code's names, since it runs while a checkpoint
loads. (`importer/trace.py` describes models that have no such attention too, so it goes by a run instead.)
"""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import nn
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


@dataclass(frozen=True)
class Part:
    """The self-attention or the cross-attention of one body."""

    body: PreTrainedModel
    attention: dict[int, nn.Module]  # by layer number
    depth: int  # layers without attention included

    @property
    def layer_list(self) -> str | None:
        """The path of the body's list of layers, or None if no list has each layer at its number."""
        for path, layers in self.body.named_modules():
            is_candidate = isinstance(layers, nn.ModuleList) and len(layers) == self.depth
            if is_candidate and all(module in layers[n].modules() for n, module in self.attention.items()):
                return path
        return None

    @property
    def elsewhere(self) -> list[int]:
        """The layers that only hold a place, as pipeline parallelism runs them in another process."""
        path = self.layer_list
        layers = () if path is None else self.body.get_submodule(path)
        return [number for number, layer in enumerate(layers) if isinstance(layer, nn.Identity)]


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


def outermost(model: nn.Module) -> PreTrainedModel:
    """Returns the transformers model that this is, or that it wraps. None if there is none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def models_around(model: nn.Module, *bodies: nn.Module) -> list[PreTrainedModel]:
    """Returns the transformers models that hold one of the bodies, the outermost first."""
    heads = [x for x in model.modules() if isinstance(x, PreTrainedModel) and x not in bodies]
    return [head for head in heads if any(module in bodies for module in head.modules())]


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
    keywords = [word for x in code.co_consts for word in (x if isinstance(x, tuple) else [x])]
    return name in (*code.co_names, *code.co_varnames, *keywords)


def _parts_of_one_body(root: nn.Module, name: str) -> dict[str, Part]:
    """Returns the parts of the text layers in `root`, or of its only body. `name` is for errors."""
    config = root.config.get_text_config() if isinstance(root, PreTrainedModel) else None
    if getattr(config, "alibi", False):
        raise ValueError(f"{name} is not supported with alibi=True: it adds its slopes to the mask")
    models: list[Any] = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    models = [model for model in models if type(model.config) is type(config) and _attention_modules(model)]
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
    in_order = list(modules.values())
    if depth == len(modules):
        return Part(body, dict(enumerate(in_order)), depth)
    if depth and getattr(body.config, "num_hidden_groups", None) == len(modules):  # layers share them in turn
        return Part(
            body, {number: in_order[number * len(modules) // depth] for number in range(depth)}, depth
        )

    # Some layers have no attention, so the number is that in a path such as "layers.5.self_attn".
    places = [re.fullmatch(r"(\D+)\.(\d+)(\..*)?", path) for path in modules]
    list_paths = {place[1] for place in places if place}
    if all(places) and len(list_paths) == 1:
        layers = body.get_submodule(list_paths.pop())
        numbers = [int(place[2]) for place in places if place]
        if len(set(numbers)) == len(modules) and (len(layers) == depth or _has_two_depths(body.config)):
            return Part(body, dict(zip(numbers, in_order, strict=True)), len(layers))
    raise ValueError(
        f"{name} is not supported: it has {len(modules)} attention modules for {depth} layers; "
        "expected at most one in each"
    )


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


def sample_shapes(name: str, config: PreTrainedConfig) -> list[tuple[int, ...]]:
    """Returns shapes for one image, video or sound as the argument `name`, the likeliest first.

    Configs name their sizes in many ways, so these are guesses, with common values for what is not stated.

    >>> sample_shapes("pixel_values", PreTrainedConfig(image_size=32))
    [(1, 3, 32, 32), (1, 2, 3, 32, 32)]
    """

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
