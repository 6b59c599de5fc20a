"""Where a transformers model keeps its attention, and which models have none that we can replace."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from attnspec.hf.families import family_of

_MAMBA_TYPES = ("linear_attention", "mamba")
_ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Structure:
    body: Any  # the stack of text layers, without a head or a vision tower
    attention: dict[int, nn.Module]  # by layer number
    causal: bool


def text_config(config: Any) -> Any:
    """The config of the text layers. Raises ValueError if they attend to another sequence."""
    text = config.get_text_config()
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise ValueError(
            f"this {config.model_type} model has cross-attention "
            "(is_encoder_decoder or add_cross_attention); a pattern describes self-attention only"
        )
    return text


def layer_types(config: Any) -> list[str]:
    """For each layer, "mamba" or one of `_ATTENTION_TYPES`."""
    types = getattr(config, "layer_types", None)
    if types is None:
        # A config keeps any key of its file, also those that its family never reads.
        sliding = hasattr(type(config), "sliding_window") and config.sliding_window
        return ["sliding_attention" if sliding else "full_attention"] * config.num_hidden_layers
    known = _ATTENTION_TYPES + (_MAMBA_TYPES if config.model_type == "jamba" else ())
    if unknown := sorted(set(types) - set(known)):
        raise ValueError(f"{config.model_type} has layers of type {unknown}, which no pattern describes")
    return ["mamba" if kind in _MAMBA_TYPES else kind for kind in types[: config.num_hidden_layers]]


def find_attention(model: nn.Module) -> Structure:
    """`model` may also be a wrapper that holds a transformers model, as PEFT's do."""
    everything = model.modules() if isinstance(model, nn.Module) else ()
    parts: list[Any] = [module for module in everything if isinstance(module, PreTrainedModel)]
    if not parts:
        raise TypeError(f"expected a transformers model, but got {type(model).__name__}")
    config = text_config(parts[0].config)
    name, family = type(parts[0]).__name__, config.model_type
    if getattr(config, "alibi", False):
        raise ValueError(f"{name} is not supported with alibi=True: it adds its slopes to the mask")
    bodies = [part for part in parts if part.config is config and _attention_modules(part, family)]
    if not bodies:
        raise ValueError(f"{name} is not supported: it does not use transformers' attention interface")
    body = bodies[-1]  # the innermost
    if "input_ids" not in inspect.signature(body.forward).parameters:
        raise ValueError(f"{type(body).__name__} is not supported: it is not a model of text")
    modules = _attention_modules(body, family)
    numbers = [number for number, kind in enumerate(layer_types(config)) if kind != "mamba"]
    everywhere = {id(module) for part in bodies for module in _attention_modules(part, family)}
    if len(modules) != len(numbers) or (config is parts[0].config and len(everywhere) != len(modules)):
        raise ValueError(
            f"{name} is not supported: it has {len(everywhere)} attention modules for "
            f"{len(numbers)} attention layers; expected one in each"
        )
    return Structure(body, dict(zip(numbers, modules, strict=True)), _is_causal(config, modules))


def _attention_modules(model: nn.Module, family: str) -> list[nn.Module]:
    if (known := family_of(family)).own_attention:
        names = {*known.subclasses, *(path.split(":")[1] for path in known.subclasses.values())}
        return [module for module in model.modules() if type(module).__name__ in names]
    return [module for module in model.modules() if _calls_interface(type(module))]


def _calls_interface(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _is_causal(config: Any, modules: list[nn.Module]) -> bool:
    if config.model_type == "longformer":
        return False
    if getattr(config, "is_causal", None) is not None:
        return bool(config.is_causal)
    directions = {getattr(module, "is_causal", None) for module in modules}
    if directions not in ({True}, {False}):
        raise ValueError(f"{config.model_type} is not supported: its layers do not agree on `is_causal`")
    return bool(directions.pop())
