"""Where a transformers model keeps its attention, and which models have none that we can replace."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from attnspec.hf.families.registry import family_of

ENCODER, DECODER, CROSS = PARTS = "encoder", "decoder", "cross"
TEXT = "input_ids"
MAIN_INPUTS = (TEXT, "pixel_values", "pixel_values_videos", "input_features", "input_values")

_CROSS_NAME = re.compile(r"cross|encoder_attn|encoder_decoder|EncDec")


@dataclass(frozen=True)
class Part:
    """The self-attention or the cross-attention of one stack of layers."""

    body: Any  # that stack, without a head or a vision tower
    attention: dict[int, nn.Module]  # by layer number
    depth: int  # layers without attention included

    @property
    def attends(self) -> list[bool]:
        return [number in self.attention for number in range(self.depth)]


def find_parts(model: nn.Module) -> dict[str, Part]:
    """By their names in `PARTS`. `model` may also be a wrapper around a transformers model, as PEFT's are."""
    top = outermost(model) if isinstance(model, nn.Module) else None
    if top is None:
        raise TypeError(f"expected a transformers model, but got {type(model).__name__}")
    encoder, decoder = top.get_encoder(), top.get_decoder()
    if encoder in decoder.modules() and isinstance(decoder, PreTrainedModel):  # it is a whole text model
        decoder = decoder.get_decoder()
    if not top.config.is_encoder_decoder or top in (encoder, decoder) or encoder is decoder:
        return _parts_of(top, type(top).__name__)
    first, second = (_parts_of(each, type(top).__name__) for each in (encoder, decoder))
    if list(first) != [ENCODER] or list(second) != [DECODER, CROSS]:
        raise ValueError(
            f"{type(top).__name__} is not supported: expected an encoder, and a causal decoder with a "
            "module for self-attention and one for cross-attention in each layer"
        )
    return first | second


def outermost(model: nn.Module) -> Any:
    """The transformers model, which a wrapper may hold."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def models_around(model: nn.Module, *bodies: nn.Module) -> list[Any]:
    """The transformers models that hold one of the bodies, the outermost first."""
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each not in bodies]
    return [each for each in models if any(module in bodies for module in each.modules())]


def main_input(model: nn.Module) -> str | None:
    """The first of `MAIN_INPUTS` that it takes."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in MAIN_INPUTS if name in parameters), None)


def mentions(module: nn.Module, name: str) -> bool:
    """Whether its `forward` has that name for a global, a variable or a keyword."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return False
    keywords = [word for each in code.co_consts for word in (each if isinstance(each, tuple) else [each])]
    return name in (*code.co_names, *code.co_varnames, *keywords)


def _parts_of(root: Any, name: str) -> dict[str, Part]:
    config = root.config.get_text_config() if isinstance(root, PreTrainedModel) else None
    if getattr(config, "alibi", False):
        raise ValueError(f"{name} is not supported with alibi=True: it adds its slopes to the mask")
    models: list[Any] = [each for each in root.modules() if isinstance(each, PreTrainedModel)]
    models = [each for each in models if type(each.config) is type(config) and _attention_modules(each)]
    if not models:
        raise ValueError(f"{name} is not supported: it does not use transformers' attention interface")
    if not (bodies := [each for each in models if main_input(each)]):
        raise ValueError(f"{name} is not supported: its layers take neither text, nor images, nor sound")
    body = bodies[-1]  # the innermost
    modules = _attention_modules(body)
    if outside := len(_attention_modules(models[0])) - len(modules):
        raise ValueError(
            f"{name} is not supported: {outside} of its attention modules lie outside its layers"
        )
    cross = {path: module for path, module in modules.items() if _CROSS_NAME.search(path)}
    own = {path: module for path, module in modules.items() if path not in cross}
    if not own:
        raise ValueError(f"{name} is not supported: it has no self-attention")
    causal = _is_causal(body, list(own.values())) or bool(cross and _decodes_only(body))
    parts = {DECODER if causal else ENCODER: _numbered(body, own, name)}
    if cross and not (causal and len(cross) == len(own)):
        raise ValueError(f"{name} is not supported: only a decoder may have cross-attention, in every layer")
    return parts | ({CROSS: _numbered(body, cross, name)} if cross else {})


def _decodes_only(body: Any) -> bool:
    return mentions(body, "create_causal_mask") and not hasattr(body.config, "is_decoder")


def _numbered(body: Any, modules: dict[str, nn.Module], name: str) -> Part:
    """A module's number is its place in the list of layers, unless every layer has attention."""
    depth = getattr(body.config, "num_hidden_layers", None)
    if depth == len(modules):
        return Part(body, dict(enumerate(modules.values())), depth)
    if depth and getattr(body.config, "num_hidden_groups", None) == len(modules):  # layers share them in turn
        shared = list(modules.values())
        return Part(body, {number: shared[number * len(shared) // depth] for number in range(depth)}, depth)
    places = [re.fullmatch(r"(\D+)\.(\d+)(\..*)?", path) for path in modules]
    if all(places) and len(lists := {place[1] for place in places if place}) == 1:
        layers = body.get_submodule(lists.pop())
        numbers = [int(place[2]) for place in places if place]
        if len(set(numbers)) == len(modules) and (len(layers) == depth or _has_two_depths(body.config)):
            return Part(body, dict(zip(numbers, modules.values(), strict=True)), len(layers))
    raise ValueError(
        f"{name} is not supported: it has {len(modules)} attention modules for {depth} layers; "
        "expected at most one in each"
    )


def _has_two_depths(config: Any) -> bool:
    """Then `num_hidden_layers` may be the other stack's."""
    return any("decoder" in key and "layers" in key for key in vars(config))


def _attention_modules(body: Any) -> dict[str, nn.Module]:
    """By their paths. A tower inside the body has a config of another class."""
    if (known := family_of(body.config.model_type)).own_attention:
        names = {*known.subclasses, *(path.split(":")[1] for path in known.subclasses.values())}
        return {path: module for path, module in body.named_modules() if type(module).__name__ in names}
    return {
        path: module
        for path, module in body.named_modules()
        if type(getattr(module, "config", None)) is type(body.config)
        and mentions(module, "ALL_ATTENTION_FUNCTIONS")
    }


def _is_causal(body: Any, modules: list[nn.Module]) -> bool:
    if getattr(body.config, "is_causal", None) is not None:
        return bool(body.config.is_causal)
    if mentions(body, "create_causal_mask") and not any(
        mentions(body, name) for name in ("create_bidirectional_mask", "use_bidirectional_attention")
    ):
        return True  # CLIP's modules say that they are not, and are told otherwise in each call
    is_decoder = getattr(body.config, "is_decoder", False)
    directions = {bool(getattr(module, "is_causal", is_decoder)) for module in modules}
    if len(directions) != 1:
        raise ValueError(f"{body.config.model_type} is not supported: its layers do not agree on `is_causal`")
    return directions.pop()
