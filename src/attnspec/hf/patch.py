"""Putting a pattern into a model, and taking it out again."""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from attnspec import dsl
from attnspec.compiler.layout import Layer, Layout
from attnspec.hf import checkpoint, inputs, interface, structure
from attnspec.hf.cache import PatternCache
from attnspec.hf.calls import Hooks, after_head, before_head
from attnspec.hf.families import family_of

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class _Patch:
    """What `remove` needs. It lives on the model's body."""

    calls: Hooks
    hooks: list[RemovableHandle]
    implementation: str | None
    classes: list[tuple[nn.Module, type[nn.Module]]]
    attributes: list[tuple[nn.Module, str, Any]]


def apply(
    model: Model,
    layout: Layout | Layer | str,
    *,
    streaming: bool = False,
    backend: str | Sequence[str] = "auto",
) -> Model:
    """Make the model attend by the layout, cycled to its depth, in place. Returns the model.

    With `streaming`, rotary positions count cache slots, as in StreamingLLM. A pattern that the model
    has already is replaced. If this raises, the model is as it was.
    """
    _apply(model, layout, bool(streaming), backend, copy_configs=True)
    return model


def apply_stored(model: nn.Module, stored: checkpoint.Stored) -> None:
    """For a model that is being built. It keeps its config, which the model around it shares."""
    _apply(model, stored.layout, stored.streaming, "auto", copy_configs=False)


def _apply(
    model: nn.Module,
    layout: Layout | Layer | str,
    streaming: bool,
    backend: str | Sequence[str],
    copy_configs: bool,
) -> None:
    found = structure.find_attention(model)
    body = found.body
    layout = _fit_to_model(layout, found)
    # Gemma 3 learns where its images are one level above its text layers.
    outer = [module for module in model.modules() if type(module).__name__ == "Gemma3Model"]
    if outer:
        layout = inputs.with_image_spans(layout)
    has_images = body.config.model_type == "gemma3_text" and inputs.IMAGE in layout.inputs
    calls = Hooks(body, layout, backend, streaming, has_images)
    attributes = _new_attributes(found, calls)

    if copy_configs:
        _copy_configs(model)
    _unpatch(model)
    calls.config = body.config
    patch = _Patch(calls, [], body.config._attn_implementation, [], attributes)
    _set_implementation(body, interface.NAME)
    for module, name, value in attributes:
        vars(module)[name] = value
    subclasses = family_of(body.config.model_type).subclasses
    for module in body.modules():
        if (path := subclasses.get(type(module).__name__)) is not None:
            patch.classes.append((module, type(module)))
            _set_class(module, pkgutil.resolve_name(path))
    for module in dict.fromkeys([model, _outermost(model)]):
        if module is not body:
            hook_head(module)
    for module in (*outer, body):
        patch.hooks.append(module.register_forward_pre_hook(calls.before, with_kwargs=True))
        patch.hooks.append(module.register_forward_hook(calls.after, always_call=True))
    for module in model.modules():
        if isinstance(module, GenerationMixin) and layout.causal:
            vars(module)["_prepare_cache_for_generation"] = calls.prepare_generation
    body.attnspec_patch = patch
    checkpoint.write(_outermost(model).config, calls.stored)


def remove(model: Model) -> Model:
    """Give the model its own attention back, if it had a pattern. Returns the model."""
    if find(model) is not None:
        _copy_configs(model)
        _unpatch(model)
        checkpoint.erase(_outermost(model).config)
    return model


def hook_head(module: nn.Module) -> None:
    """For a module around the body. It holds its own handles, as a wrapper may die before the body."""
    vars(module)["attnspec_hooks"] = [
        module.register_forward_pre_hook(before_head, with_kwargs=True, prepend=True),
        module.register_forward_hook(after_head, with_kwargs=True, always_call=True),
    ]


def find(model: nn.Module) -> _Patch | None:
    return next((patch for module in model.modules() if (patch := vars(module).get("attnspec_patch"))), None)


def record_in_config(model: nn.Module) -> checkpoint.Stored | None:
    """Make the config say what the model runs. It may not, if `apply` or `remove` was given an inner part."""
    top, patch = _outermost(model), find(model)
    stored = None if patch is None else patch.calls.stored
    if top is not None and checkpoint.read(top.config) != stored:
        top.config = copy.deepcopy(top.config)  # other models may share it
        checkpoint.erase(top.config)
    if stored is not None:
        checkpoint.write(top.config, stored)
    return stored


def _outermost(model: nn.Module) -> Any:
    """The transformers model, which a wrapper may hold."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _unpatch(model: nn.Module) -> None:
    for module in model.modules():
        for hook in vars(module).pop("attnspec_hooks", ()):
            hook.remove()
        if isinstance(getattr(vars(module).get("_prepare_cache_for_generation"), "__self__", None), Hooks):
            del vars(module)["_prepare_cache_for_generation"]
        if (patch := vars(module).pop("attnspec_patch", None)) is None:
            continue
        for hook in patch.hooks:
            hook.remove()
        for part, kind in patch.classes:
            _set_class(part, kind)
        for part, name, _ in patch.attributes:
            del vars(part)[name]
        _set_implementation(module, patch.implementation)


def new_cache(model: nn.Module, rollback: int = 0) -> PatternCache:
    """An empty cache for a patterned model, which `crop` can take up to `rollback` tokens back from."""
    if (patch := find(model)) is None:
        raise ValueError("this model has no pattern: call attnspec.hf.apply first")
    return patch.calls.new_cache(rollback)


def _fit_to_model(layout: Layout | Layer | str, found: structure.Structure) -> Layout:
    name, depth = type(found.body).__name__, found.body.config.num_hidden_layers
    layout = dsl.cycled(layout, depth)
    if layout.cross:
        raise ValueError(f"the pattern is `cross`, but {name}'s layers attend within one sequence")
    if found.causal and not layout.causal:
        raise ValueError(f"the pattern is bidirectional, but {name} is a causal decoder")
    if layout.causal and not found.causal:
        raise ValueError(f"the pattern is causal, but {name} is an encoder: start it with `bidirectional`")
    for layer in layout:
        module = found.attention.get(layer.number)
        if layer.is_mamba != (module is None):
            kind = "a mamba" if module is None else "an attention"
            raise ValueError(
                f"layer {layer.number} is `{layer}` in the pattern, but {kind} layer in {name}. "
                "Start from the model's own pattern, attnspec.hf.from_config(model.config)"
            )
        if layer.options.sink_logits and getattr(module, "sinks", None) is None:
            raise ValueError(f"layer {layer.number} is declared `with sink_logits`, but {name} has none")
    return layout


def _set_class(module: Any, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's device hook holds the method that it wraps
        module._old_forward = kind.forward.__get__(module)


def _new_attributes(found: structure.Structure, calls: Hooks) -> list[tuple[nn.Module, str, Any]]:
    if found.body.config.model_type != "longformer":
        return [(module, "attnspec_layer", number) for number, module in found.attention.items()]
    from attnspec.hf.longformer import split_rows

    pairs = zip(found.attention.values(), calls.stacks[0], strict=True)
    return [(module, "attnspec_rows", split_rows(ours.layer, ours.backend)) for module, ours in pairs]


def _copy_configs(model: nn.Module) -> None:
    """Models built from one config object share it, and it names the implementation and the pattern."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _set_implementation(body: nn.Module, name: str | None) -> None:
    for module in body.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._attn_implementation = name
