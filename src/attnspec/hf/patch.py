"""Putting a pattern into a transformers model, and taking it out again.

`apply` finds the model's **bodies**, which are its stacks of layers (`discover.py`), fits the caller's
layouts to them (`layouts.py`), and tries the model out (`trial.py`). Then it **patches** each body: it names
our attention implementation in the config, numbers the attention modules, and adds hooks (`hooks.py`).
"""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel

from attnspec import checkpoint, stored
from attnspec.checkpoint import StoredPattern
from attnspec.compiler.layout import Layout
from attnspec.hf import compat, context, discover, layouts, trial
from attnspec.hf.adapters import relative_bias, spans
from attnspec.hf.discover import CROSS, DECODER, ENCODER, Part, outermost
from attnspec.hf.families.registry import family_of
from attnspec.hf.hooks import Hooks, after_head, before_head, before_inner
from attnspec.hf.layouts import PatternSource
from attnspec.module import Stack
from attnspec.runtime.cache import files

AnyModel = TypeVar("AnyModel", bound=nn.Module)
Attribute = tuple[nn.Module, str, Any]  # a module, and the name and value of an attribute that we give it

# An attribute of a model that was built with a stored pattern. It is True until somebody chooses a pattern.
_LOADED = "attnspec_has_loaded_pattern"


@stored.storable
@dataclass(frozen=True)
class _Patch:
    """What `remove` needs to restore a body. It is that body's attribute `attnspec_patch`."""

    calls: Hooks
    hooks: list[RemovableHandle]
    implementation: str | None  # of attention, before ours
    classes: list[tuple[nn.Module, type[nn.Module]]]  # modules that have a subclass of ours, and their own
    attributes: list[Attribute]


def apply(
    model: AnyModel,
    layout: PatternSource | None = None,
    *,
    encoder: PatternSource | None = None,
    decoder: PatternSource | None = None,
    cross: PatternSource | None = None,
    streaming: bool = False,
    backend: str | Sequence[str] = "auto",
) -> AnyModel:
    """Makes a transformers model attend by a pattern, in place of any earlier one, and returns that model.

    Args:
        model: A transformers model, or a wrapper around one, such as PEFT's. It is changed in place.
        layout: A layout, a layer or their text, which is cycled to the model's depth. None gives the
            model its own pattern.
        encoder, decoder, cross: The same for each part of an encoder-decoder.
        streaming: Whether rotary positions count cache slots, as in StreamingLLM.
        backend: A backend's name, or one for each layer.

    Raises:
        TypeError: If `model` holds no transformers model.
        ValueError: If the model can take no pattern, or not this one. It is then as it was.

    >>> from transformers import GPT2Config, GPT2Model
    >>> from attnspec.hf import from_config
    >>> model = apply(GPT2Model(GPT2Config(n_layer=3, n_head=2, n_embd=8)), "local(4); global")
    >>> [str(layer) for layer in from_config(model.config)]
    ['local(4)', 'global', 'local(4)']
    >>> str(from_config(remove(model).config)[0])
    'global'
    """
    parts = discover.find_parts(model)
    top = outermost(model)
    by_keyword = {ENCODER: encoder, DECODER: decoder, CROSS: cross}
    sources = layouts.sources_by_part(parts, layout, by_keyword, type(top).__name__)
    fitted = layouts.fit_to_parts(parts, sources, top.config, _has_spans(model, parts))
    layouts.check_against_own(parts, {name: fitted[name] for name in sources}, top.config)
    hooks = _new_hooks(model, parts, fitted, bool(streaming), backend)

    def patch_for_trial() -> None:
        dense = {name: layouts.dense(layout) for name, layout in fitted.items()}
        _copy_configs(model)
        _patch(model, parts, _new_hooks(model, parts, dense, False, backend))

    trial.try_model(model, parts, patch_for_trial, lambda: remove(model))
    _copy_configs(model)
    _patch(model, parts, hooks)
    keep_pattern(model)
    checkpoint.write(top.config, _as_stored(hooks.values()))
    return model


def remove(model: AnyModel) -> AnyModel:
    """Gives the model its own attention back, if it has a pattern, and returns it. `apply` has an example."""
    if _hooks_in(model):
        _copy_configs(model)
        _unpatch(model)
        keep_pattern(model)
        for config in _configs_in(model):
            checkpoint.erase(config)
    return model


def new_cache(model: nn.Module, rollback: int = 0) -> Cache:
    """Returns an empty `PatternCache` for a model; for an encoder-decoder, an `EncoderDecoderCache` of one.

    Args:
        model: A model that has a pattern. Any other raises ValueError.
        rollback: How many tokens `crop` must be able to take back.

    >>> from transformers import GPT2Config, GPT2Model
    >>> new_cache(apply(GPT2Model(GPT2Config(n_layer=1, n_head=2, n_embd=8)), "local(4)"), rollback=2)
    PatternCache(length=0, nbytes=0)
    """
    decoder = _decoder_hooks(model)
    return decoder.with_cross_cache(decoder.new_cache(rollback), {})


def load_cache(model: nn.Module, path: files.FilePath) -> Cache:
    """Returns the cache that `PatternCache.save` wrote, in the form of `new_cache`. It runs no code.

    It lies on the model's device. For a model that spans several, each layer's keys go where they were.

    Raises:
        ValueError: If the model has no pattern, or the file is damaged or has the cache of another pattern.
        OSError: If the file cannot be read.

    >>> import tempfile, torch
    >>> from transformers import GPT2Config, GPT2Model
    >>> model = apply(GPT2Model(GPT2Config(n_layer=1, n_head=2, n_embd=8)).eval(), "local(4)")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model(torch.arange(10)[None]).past_key_values.save(f"{folder}/prompt.safetensors")
    ...     load_cache(model, f"{folder}/prompt.safetensors").length
    10
    """
    decoder = _decoder_hooks(model)
    devices = {weight.device for weight in model.parameters()}
    device = devices.pop() if len(devices) == 1 else None
    return decoder.with_cross_cache(decoder.new_cache().load(path, device), {})


def _decoder_hooks(model: nn.Module) -> Hooks:
    """Returns the hooks of the part of a model that has a cache."""
    all_hooks = _hooks_in(model).values()
    if not all_hooks:
        raise ValueError("this model has no pattern: call attnspec.hf.apply first")
    return max(all_hooks, key=lambda hooks: hooks.layout.causal)


def apply_stored(model: nn.Module, pattern: StoredPattern) -> None:
    """Gives a model that is being built its checkpoint's pattern, and runs nothing.

    The model keeps its config object, which the model around it shares.
    """
    parts = discover.find_parts(model)
    # It may be the encoder alone, or the decoder.
    sources = {name: layout for name, layout in pattern.by_part.items() if name in parts}
    if not sources and not pattern.has_parts:
        sources = {next(iter(parts)): pattern.layout}  # to be refused for its direction
    top = outermost(model)
    fitted = layouts.fit_to_parts(parts, sources, top.config, has_spans=False)
    _patch(model, parts, _new_hooks(model, parts, fitted, pattern.streaming, "auto"))
    vars(top)[_LOADED] = True
    checkpoint.write(top.config, pattern)


def was_loaded_with_pattern(model: nn.Module) -> bool:
    """Returns whether the model's checkpoint has a pattern, whatever the model runs now."""
    return bool(_loaded_models(model))


def has_only_loaded_pattern(model: nn.Module) -> bool:
    """Returns whether the model has its pattern only from its checkpoint. An adapter's may replace that."""
    return {vars(loaded)[_LOADED] for loaded in _loaded_models(model)} == {True}


def keep_pattern(model: nn.Module) -> None:
    """Notes that the model's attention has been chosen, so that no adapter's pattern replaces it."""
    for loaded in _loaded_models(model):
        vars(loaded)[_LOADED] = False


def _loaded_models(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _LOADED in vars(module)]


def find(model: nn.Module) -> StoredPattern | None:
    """Returns the pattern that the model runs, if it has one."""
    all_hooks = _hooks_in(model).values()
    return _as_stored(all_hooks) if all_hooks else None


def decoder_stack(model: nn.Module) -> Stack:
    """Returns the modules that a patterned model's causal layers attend by."""
    return next(hooks.stacks[0] for hooks in _hooks_in(model).values() if hooks.layout.causal)


def record_in_config(model: nn.Module) -> StoredPattern | None:
    """Makes the config say what the model runs, and returns that. Raises if no checkpoint could say it.

    The config may be out of date, if `apply` or `remove` was given a model within this one.
    """
    top = outermost(model)
    pattern = find(model)
    for body, hooks in _hooks_in(model).items():
        hooks.check_layers(body)
    if pattern is not None:
        bodies = {part.body for part in discover.find_parts(model).values()}
        if _hooks_in(model).keys() - bodies:
            raise ValueError(
                f"{type(top).__name__} cannot store the pattern of a tower: call attnspec.hf.remove on that "
                "tower, or save it by itself"
            )
    if top is not None and checkpoint.read(top.config) != pattern:
        top.config = copy.deepcopy(top.config)  # other models may share it
        checkpoint.erase(top.config)
    if pattern is not None:
        checkpoint.write(top.config, pattern)
    return pattern


def hook_head(module: nn.Module, is_outermost: bool = True) -> None:
    """Adds the hooks of a model around a body. It holds their handles, as it may die before the body."""
    before = before_head if is_outermost else before_inner
    vars(module)["attnspec_hooks"] = context.install_hooks(module, before, after_head, is_first=True)


def _hooks_in(model: nn.Module) -> dict[nn.Module, Hooks]:
    """Returns the hooks of each patched body."""
    return {
        body: vars(body)["attnspec_patch"].calls for body in model.modules() if "attnspec_patch" in vars(body)
    }


def _as_stored(all_hooks: Collection[Hooks]) -> StoredPattern:
    by_part = {name: layout for hooks in all_hooks for name, layout in hooks.layouts.items()}
    streaming = any(hooks.is_streaming for hooks in all_hooks)
    return StoredPattern(by_part if len(by_part) > 1 else next(iter(by_part.values())), streaming)


def _has_spans(model: nn.Module, parts: Mapping[str, Part]) -> bool:
    """Returns whether the decoder's masks may have images or a prefix, whose tokens all see each other."""
    if DECODER not in parts:
        return False
    body = parts[DECODER].body
    return any(
        discover.mentions(module, spans.IDS) for module in (*discover.models_around(model, body), body)
    )


def _new_hooks(
    model: nn.Module,
    parts: Mapping[str, Part],
    fitted: Mapping[str, Layout],
    streaming: bool,
    backend: str | Sequence[str],
) -> dict[str, Hooks]:
    """Returns hooks for the encoder and for the decoder, whose own serve cross-attention too.

    Whatever refuses a pattern does so here, before the model is changed.
    """
    hooks = {}
    for name, part in parts.items():
        if name == CROSS:
            continue
        family = family_of(part.body.config.model_type)
        needed = [compat.ATTENTION_IMPLEMENTATION, *family.private_names]
        if family.subclasses and getattr(outermost(model), "hf_device_map", None):
            needed.append(compat.HOOKED_FORWARD)
        compat.require(f"a pattern in {type(part.body).__name__}", *needed)
        cross = (parts[CROSS], fitted[CROSS]) if name == DECODER and CROSS in parts else None
        hooks[name] = Hooks(part, fitted[name], backend, streaming, _has_spans(model, parts), cross)
        if ENCODER in parts and DECODER in parts:
            declared = frozenset(input_name for layout in fitted.values() for input_name in layout.inputs)
            hooks[name].encoder_decoder_inputs = declared
        _self_attention_attributes(part, hooks[name])  # only since a family may refuse the pattern there
    return hooks


def _patch(model: nn.Module, parts: Mapping[str, Part], hooks: Mapping[str, Hooks]) -> None:
    _unpatch(model)
    bodies = [parts[name].body for name in hooks]
    # Bodies may share a config, so each notes its implementation before any is changed.
    implementations = [getattr(body.config, compat.ATTENTION_IMPLEMENTATION.name) for body in bodies]
    for name, implementation in zip(hooks, implementations, strict=True):
        _patch_body(parts[name], parts.get(CROSS) if name == DECODER else None, hooks[name], implementation)
    for module in dict.fromkeys([model, *discover.models_around(model, *bodies)]):
        # Any other wrapper may be of one of torch's own classes, which are not ours to change.
        if module not in bodies and (isinstance(module, PreTrainedModel) or _is_peft(module)):
            hook_head(module, is_outermost=module in (model, outermost(model)))
    for module in model.modules():
        if isinstance(module, GenerationMixin) and DECODER in hooks:
            vars(module)[compat.PREPARE_CACHE.name] = hooks[DECODER].prepare_generation


def _patch_body(part: Part, cross: Part | None, hooks: Hooks, implementation: str | None) -> None:
    body = part.body
    hooks.config = body.config  # it has been copied since the hooks were made
    patch = _Patch(hooks, [], implementation, [], _self_attention_attributes(part, hooks))
    _set_implementation(body, checkpoint.NAME)
    cross_attention = {} if cross is None else cross.attention
    for number, module in cross_attention.items():
        patch.attributes.extend([(module, "attnspec_layer", number), (module, "attnspec_cross", True)])
        if hasattr(module, "has_relative_attention_bias"):
            patch.hooks.append(module.register_forward_pre_hook(relative_bias.skip_zeros, with_kwargs=True))
    for module, name, value in patch.attributes:
        vars(module)[name] = value
    subclasses = family_of(body.config.model_type).subclasses
    for module in body.modules():
        if type(module).__name__ in subclasses:
            patch.classes.append((module, type(module)))
            _set_class(module, pkgutil.resolve_name(subclasses[type(module).__name__]))
    patch.hooks.extend(context.install_hooks(body, hooks.before, hooks.after, is_first=False))
    body.attnspec_patch = patch


def _unpatch(model: nn.Module) -> None:
    for module in model.modules():
        context.uninstall(module)
        for handle in vars(module).pop("attnspec_hooks", ()):
            handle.remove()
        if isinstance(getattr(vars(module).get(compat.PREPARE_CACHE.name), "__self__", None), Hooks):
            del vars(module)[compat.PREPARE_CACHE.name]
        patch = vars(module).pop("attnspec_patch", None)
        if patch is None:
            continue
        for handle in patch.hooks:
            handle.remove()
        for changed, stock_class in patch.classes:
            _set_class(changed, stock_class)
        for changed, name, _ in patch.attributes:
            vars(changed).pop(name, None)  # the trial does not restore a layer that has left the model
        _set_implementation(module, patch.implementation)


def _self_attention_attributes(part: Part, hooks: Hooks) -> list[Attribute]:
    """Returns what each attention module gets: its layer's number, and whatever its family needs."""
    family_function = family_of(part.body.config.model_type).attributes
    of_family = family_function and pkgutil.resolve_name(family_function)(part.body.config, hooks.stacks[0])
    by_module: dict[nn.Module, dict[str, Any]] = {}
    for number, module in part.attention.items():
        is_shared = module in by_module  # then a step counts its calls
        by_module[module] = {"attnspec_layer": None if is_shared else number}
        by_module[module] |= of_family[number] if of_family else relative_bias.attributes(module)
    return [(module, name, value) for module, values in by_module.items() for name, value in values.items()]


def _is_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _set_class(module: Any, module_class: type[nn.Module]) -> None:
    module.__class__ = module_class
    if compat.HOOKED_FORWARD.name in vars(module):
        vars(module)[compat.HOOKED_FORWARD.name] = module_class.forward.__get__(module)


def _configs_in(model: nn.Module) -> list[PreTrainedConfig]:
    configs = [vars(module).get("config") for module in model.modules()]
    return [config for config in configs if isinstance(config, PreTrainedConfig)]


def _copy_configs(model: nn.Module) -> None:
    """Gives the model configs of its own, as others that were built from the same object share them."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _set_implementation(body: PreTrainedModel, name: str | None) -> None:
    """Names the attention implementation of the body's layers. A tower inside the body keeps its own."""
    for config in _configs_in(body):
        if type(config) is type(body.config):
            setattr(config, compat.ATTENTION_IMPLEMENTATION.name, {"": name})
