"""Putting a pattern into a model, and taking it out again."""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from attnspec import stored
from attnspec.compiler.layout import Layout
from attnspec.hf import checkpoint, discover, entry, heads, interface, layouts, recomputing, trial
from attnspec.hf.adapters import relative_bias, spans
from attnspec.hf.calls import Hooks
from attnspec.hf.discover import CROSS, DECODER, ENCODER, Part, outermost
from attnspec.hf.families.registry import family_of
from attnspec.hf.layouts import Source
from attnspec.module import Stack

Model = TypeVar("Model", bound=nn.Module)


@stored.storable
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
    layout: Source | None = None,
    *,
    encoder: Source | None = None,
    decoder: Source | None = None,
    cross: Source | None = None,
    streaming: bool = False,
    backend: str | Sequence[str] = "auto",
) -> Model:
    """Make the model attend by the layout, cycled to its depth, in place. Returns the model.

    An encoder-decoder takes one for each part. What is left out gets the model's own pattern. With
    `streaming`, rotary positions count cache slots, as in StreamingLLM. A pattern that the model has
    already is replaced. If this raises, the model is as it was.
    """
    parts = discover.find_parts(model)
    top, named = outermost(model), {ENCODER: encoder, DECODER: decoder, CROSS: cross}
    files = layouts.name_files(parts, layout, named, type(top).__name__)
    fitted = layouts.fit(parts, files, top.config, _has_spans(model, parts))
    layouts.check_against_own(parts, {name: fitted[name] for name in files}, top.config)
    hooks = _new_hooks(model, parts, fitted, bool(streaming), backend)

    def patch_for_trial() -> None:
        dense = {name: layouts.dense(layout) for name, layout in fitted.items()}
        _copy_configs(model)
        _patch(model, parts, _new_hooks(model, parts, dense, False, backend))

    trial.try_model(model, parts, patch_for_trial, lambda: remove(model))
    _copy_configs(model)
    _patch(model, parts, hooks)
    checkpoint.write(top.config, _stored(hooks.values()))
    return model


def apply_stored(model: nn.Module, stored: checkpoint.Stored) -> None:
    """For a model that is being built. It keeps its config, which the model around it shares."""
    parts = discover.find_parts(model)
    if stored.has_parts:  # it may be the encoder alone, or the decoder
        files = {name: layout for name, layout in stored.layout.items() if name in parts}
    else:
        files = {DECODER if stored.layout.causal else ENCODER: stored.layout}
        files = files if files.keys() <= parts.keys() else {next(iter(parts)): stored.layout}
    config = outermost(model).config
    fitted = layouts.fit(parts, files, config, has_spans=False)
    _patch(model, parts, _new_hooks(model, parts, fitted, stored.streaming, "auto"))
    checkpoint.write(config, stored)


def _has_spans(model: nn.Module, parts: Mapping[str, Part]) -> bool:
    bodies = [parts[DECODER].body] if DECODER in parts else []
    return any(discover.mentions(x, spans.IDS) for x in (*discover.models_around(model, *bodies), *bodies))


def _new_hooks(
    model: nn.Module,
    parts: Mapping[str, Part],
    fitted: Mapping[str, Layout],
    streaming: bool,
    backend: str | Sequence[str],
) -> dict[str, Hooks]:
    """For the encoder and the decoder, whose hooks serve cross-attention too."""
    hooks = {}
    for name in (name for name in parts if name != CROSS):
        cross = (parts[CROSS], fitted[CROSS]) if name == DECODER and CROSS in parts else None
        hooks[name] = Hooks(parts[name], fitted[name], backend, streaming, _has_spans(model, parts), cross)
        if ENCODER in parts and DECODER in parts:
            hooks[name].other_inputs = frozenset(x for layout in fitted.values() for x in layout.inputs)
        _new_attributes(parts[name], hooks[name])  # it may refuse the pattern
    return hooks


def _patch(model: nn.Module, parts: Mapping[str, Part], hooks: Mapping[str, Hooks]) -> None:
    _unpatch(model)
    bodies = {name: parts[name].body for name in hooks}
    # Bodies may share a config, so each notes its implementation before any is changed.
    implementations = {name: body.config._attn_implementation for name, body in bodies.items()}
    for name, body in bodies.items():
        calls = hooks[name]
        calls.config = body.config
        patch = _Patch(calls, [], implementations[name], [], _new_attributes(parts[name], calls))
        _set_implementation(body, interface.NAME)
        for number, module in parts[CROSS].attention.items() if calls.cross is not None else ():
            patch.attributes.extend([(module, "attnspec_layer", number), (module, "attnspec_cross", True)])
            if hasattr(module, "has_relative_attention_bias"):
                patch.hooks.append(
                    module.register_forward_pre_hook(relative_bias.skip_zeros, with_kwargs=True)
                )
        for module, attribute, value in patch.attributes:
            vars(module)[attribute] = value
        subclasses = family_of(body.config.model_type).subclasses
        for module in body.modules():
            if (path := subclasses.get(type(module).__name__)) is not None:
                patch.classes.append((module, type(module)))
                _set_class(module, pkgutil.resolve_name(path))
        patch.hooks.extend(entry.install(body, calls.before, calls.after, is_first=False))
        body.attnspec_patch = patch
    for module in dict.fromkeys([model, *discover.models_around(model, *bodies.values())]):
        # Any other wrapper may be of one of torch's own classes, which are not ours to change.
        if module not in bodies.values() and (isinstance(module, PreTrainedModel) or _is_peft(module)):
            hook_head(module, is_outermost=module in (model, outermost(model)))
    for module in model.modules():
        if isinstance(module, GenerationMixin) and DECODER in hooks:
            vars(module)["_prepare_cache_for_generation"] = hooks[DECODER].prepare_generation


def remove(model: Model) -> Model:
    """Give the model its own attention back, if it had a pattern. Returns the model."""
    if find(model) is not None:
        _copy_configs(model)
        _unpatch(model)
        for module in model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                checkpoint.erase(config)
    return model


def hook_head(module: nn.Module, is_outermost: bool = True) -> None:
    """For a module around the body. It holds its own handles, as a wrapper may die before the body."""
    before = heads.before_head if is_outermost else heads.before_inner
    vars(module)["attnspec_hooks"] = entry.install(module, before, heads.after_head, is_first=True)


def _is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def find(model: nn.Module) -> checkpoint.Stored | None:
    """What the model runs, if it has a pattern."""
    return _stored(hooks) if (hooks := _hooks_in(model).values()) else None


def decoder_stack(model: nn.Module) -> Stack:
    """The modules that a patterned model's causal layers attend by."""
    return next(calls.stacks[0] for calls in _hooks_in(model).values() if calls.layout.causal)


def _hooks_in(model: nn.Module) -> dict[nn.Module, Hooks]:
    return {
        module: patch.calls for module in model.modules() if (patch := vars(module).get("attnspec_patch"))
    }


def _stored(hooks: Collection[Hooks]) -> checkpoint.Stored:
    named = {name: layout for calls in hooks for name, layout in calls.layouts.items()}
    streaming = any(calls.streaming is not None for calls in hooks)
    return checkpoint.Stored(named if len(named) > 1 else next(iter(named.values())), streaming)


def record_in_config(model: nn.Module) -> checkpoint.Stored | None:
    """Make the config say what the model runs. It may not, if `apply` or `remove` was given an inner part."""
    top, stored = outermost(model), find(model)
    if stored is not None and _hooks_in(model).keys() - {x.body for x in discover.find_parts(model).values()}:
        raise ValueError(
            f"{type(top).__name__} cannot store the pattern of a tower: call attnspec.hf.remove on that "
            "tower, or save it by itself"
        )
    if top is not None and checkpoint.read(top.config) != stored:
        top.config = copy.deepcopy(top.config)  # other models may share it
        checkpoint.erase(top.config)
    if stored is not None:
        checkpoint.write(top.config, stored)
    return stored


def _unpatch(model: nn.Module) -> None:
    for module in model.modules():
        recomputing.undo(module)
        entry.uninstall(module)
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


def new_cache(model: nn.Module, rollback: int = 0) -> Any:
    """An empty cache for a patterned model, which `crop` can take up to `rollback` tokens back from.

    It is a `PatternCache`; for an encoder-decoder, an `EncoderDecoderCache` around one.
    """
    if not (hooks := _hooks_in(model).values()):
        raise ValueError("this model has no pattern: call attnspec.hf.apply first")
    return max(hooks, key=lambda calls: calls.layout.causal).new_cache(rollback)


def _set_class(module: Any, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's device hook holds the method that it wraps
        module._old_forward = kind.forward.__get__(module)


def _new_attributes(found: Part, calls: Hooks) -> list[tuple[nn.Module, str, Any]]:
    path = family_of(found.body.config.model_type).attributes
    own = path and pkgutil.resolve_name(path)(found.body.config, calls.stacks[0])
    attributes: dict[nn.Module, dict[str, Any]] = {}
    for place, module in found.attention.items():
        number = None if module in attributes else place  # a step counts a shared one's calls
        attributes[module] = {"attnspec_layer": number} | (
            own[place] if own else relative_bias.attributes(module)
        )
    return [(module, name, value) for module, each in attributes.items() for name, value in each.items()]


def _copy_configs(model: nn.Module) -> None:
    """Models built from one config object share it, and it names the implementation and the pattern."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _set_implementation(body: Any, name: str | None) -> None:
    """A tower inside the body keeps its own."""
    for module in body.modules():
        if type(config := vars(module).get("config")) is type(body.config):
            config._attn_implementation = {"": name}
