"""Putting a pattern into a diffusers transformer, and taking it out again.

diffusers and accelerate replace a module's `processor` and a model's `forward`, and later put back what they
saved. So the pattern lies in neither. It is an attribute of the modules, and whatever is assigned to those
two names is wrapped for as long as the attribute is there.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar

from diffusers import ModelMixin
from torch import Tensor, nn

from attnspec import dsl
from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.layout import Layer, Layout
from attnspec.diffusers import latents
from attnspec.diffusers.blocks import find_blocks
from attnspec.diffusers.calls import Call, Calls
from attnspec.diffusers.layer import ImageLayer, Order, Side
from attnspec.diffusers.processor import ATTRIBUTE, Patterned, PatternProcessor, unwrap, wrap

Model = TypeVar("Model", bound=nn.Module)

_watched: set[type] = set()


@dataclass
class Patch:
    """A model's pattern."""

    layers: list[ImageLayer]  # one for each module of self-attention, so a block may have several
    check_grid: bool
    parameters: list[str]  # the names of those of `forward`
    defaults: dict[str, int]  # a model may take its patch size as an argument
    calls: Calls = field(default_factory=Calls)


def apply(
    model: Model,
    layout: Layout | Layer | str,
    *,
    blocks: Sequence[str] | None = None,
    text: Side | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    check_grid: bool = True,
    backend: str = "auto",
) -> Model:
    """Make the model's blocks attend by the layout, cycled to their number, in place. Returns the model.

    `blocks` names the model's lists of blocks, and `text` the side of the image on which it joins the text,
    where that is not found. `check_grid=False` vouches for the grid, where the model's arguments do not show
    the latents' size. An earlier pattern is replaced. If this raises, the model is as it was.
    """
    if not isinstance(model, ModelMixin):
        raise TypeError(
            f"expected a diffusers model, such as pipeline.transformer; got {type(model).__name__}"
        )
    if text not in (None, "first", "last"):
        raise ValueError(f"text is {text!r}; expected 'first', 'last' or None")
    if not isinstance(check_grid, bool):
        raise ValueError(f"check_grid is {check_grid!r}; expected True or False")
    names_by_block = find_blocks(model, blocks)
    layout = dsl.cycled(layout, len(names_by_block))
    inputs = by_lower_case_name(inputs)
    _check_layout(layout, inputs)
    order = Order(text)
    layers = [
        ImageLayer(name, layer, backend, inputs, order)
        for layer, names in zip(layout, names_by_block, strict=True)
        for name in names
    ]
    for layer in layers:
        _check_processor(model, layer.name)
    _install(model, layers, check_grid)
    return model


def remove(model: Model) -> Model:
    """Give the model its own attention back, if it had a pattern. Returns the model."""
    for module in model.modules():
        if vars(module).pop(ATTRIBUTE, None) is not None:
            _rewrap(module)
        if (old_hook := vars(module).pop("attnspec_hook", None)) is not None:
            old_hook.remove()
    return model


def find(model: object) -> Patch | None:
    patch = vars(model).get(ATTRIBUTE)
    return patch if isinstance(patch, Patch) else None


def restore(model: nn.Module) -> None:
    """Finishes a model that has been unpickled or copied, perhaps in a process that is new to its classes."""
    if (patch := find(model)) is not None:
        for module in (model, *(model.get_submodule(layer.name) for layer in patch.layers)):
            _watch(type(module))
        _rewrap(model)  # a shallow copy has the original's `forward`
    for hook in list(model._forward_pre_hooks.values()):
        if isinstance(hook, _CheckCall):
            hook.upgrade(model)


def _install(model: nn.Module, layers: list[ImageLayer], check_grid: bool) -> None:
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    names = [parameter.name for parameter in parameters]
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, int)}
    patch = Patch(layers, check_grid, names, defaults)
    states: dict[nn.Module, Patch | Patterned] = {model: patch}
    for layer in layers:
        states[model.get_submodule(layer.name)] = Patterned(layer, patch.calls)
    remove(model)
    for module, state in states.items():
        vars(module)[ATTRIBUTE] = state
        _watch(type(module))
        _rewrap(module)


def _rewrap(module: nn.Module) -> None:
    """Assigns the module's own `forward` or `processor` anew, which wraps or unwraps it."""
    name = "forward" if isinstance(module, ModelMixin) else "processor"
    setattr(module, name, getattr(module, name))


def _watch(kind: type) -> None:
    """Makes a class of modules wrap what is assigned to `processor` and `forward`, if they have a pattern."""
    if kind in _watched:
        return
    _watched.add(kind)
    set_attribute: Callable[..., None] = kind.__setattr__

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and isinstance(module, ModelMixin):
            _set_forward(module, value)
            return
        if name == "processor":
            value = unwrap(value)
            # A processor with weights must stay a submodule. The next call refuses it.
            if ATTRIBUTE in vars(module) and not isinstance(value, nn.Module):
                value = wrap(value)
        set_attribute(module, name, value)

    kind.__setattr__ = __setattr__  # type: ignore[method-assign, assignment]


def _set_forward(model: nn.Module, forward: Any) -> None:
    """Gives the model that `forward`, behind the check of each call if it has a pattern."""
    of_class = MethodType(type(model).forward, model)
    if isinstance(forward, partial) and forward.func is _checked_forward:
        forward = forward.args[1] or of_class
    custom = None if forward == of_class else forward
    if find(model) is not None:
        vars(model)["forward"] = update_wrapper(partial(_checked_forward, model, custom), forward)
    elif custom is None:
        vars(model).pop("forward", None)
    else:
        vars(model)["forward"] = custom


def _checked_forward(model: Any, forward: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Checks a call, and runs `forward`. None stands for the class's, which users may replace at any time."""
    patch = getattr(model, ATTRIBUTE, None)
    if patch is not None:  # a hook may hold on to this function after `remove`
        given = dict(zip(patch.parameters, args, strict=False)) | kwargs
        first = args[0] if args else kwargs.get("hidden_states", kwargs.get(patch.parameters[0]))
        arguments = patch.defaults | given | {"hidden_states": first}
        _begin_call(model, patch, arguments)
        # The check of coordinates returns a copy, and a compiler would drop it if that were not used.
        for name in given.keys() & latents.COORDINATES:
            if name in kwargs:
                kwargs[name] = arguments[name]
            else:
                index = patch.parameters.index(name)
                args = (*args[:index], arguments[name], *args[index + 1 :])
    if forward is None:
        return type(model).forward(model, *args, **kwargs)
    return forward(*args, **kwargs)


def _begin_call(model: Any, patch: Patch, arguments: dict[str, Any]) -> None:
    for layer in patch.layers:
        _check_processor(model, layer.name)
        if not isinstance(model.get_submodule(layer.name).processor, PatternProcessor):
            raise ValueError(
                f"{layer.name} was replaced, and its pattern with it: call attnspec.diffusers.apply again"
            )
    if model._parallel_config is not None:
        raise ValueError("a pattern does not run under diffusers' enable_parallelism")
    first, text = arguments["hidden_states"], arguments.get("encoder_hidden_states")
    call = Call(latents.Latents(is_counted=True), len(first) if isinstance(first, Tensor | list) else None)
    grid = patch.layers[0].grid
    if grid is not None and patch.check_grid:
        call = call._replace(latents=latents.check(grid, model.config, arguments))
        if isinstance(text, Tensor):
            call = call._replace(tokens=grid.end - grid.start + call.latents.references + text.shape[1])
    patch.calls.begin(call)


def _check_processor(model: nn.Module, name: str) -> None:
    processor = model.get_submodule(name).processor
    if isinstance(processor, nn.Module):
        raise ValueError(f"{name} has a processor with weights, {type(processor).__name__}: not supported")


def _check_layout(layout: Layout, inputs: Mapping[str, Tensor]) -> None:
    if layout.cross:
        raise ValueError("the pattern is `cross`, but cross-attention stays the model's own")
    if layout.causal:
        raise ValueError("the pattern is causal, but the model is not: start it with `bidirectional`")
    if unknown := sorted(set(inputs) - set(layout.inputs)):
        raise ValueError(f"got inputs {unknown}, which the pattern does not declare")
    for layer in layout:
        if not layer.attends or layer.mixer or layer.options.sink_logits:
            raise ValueError(f"layer {layer.number} is `{layer}`, but the model's has plain attention only")


class _CheckCall:
    """The hook that a model has in a pickle of release 0.2, where the processors hold the pattern."""

    patterned: list[str]

    def upgrade(self, model: Any) -> None:
        # Fusing the projections had put those processors aside.
        saved = getattr(model, "original_attn_processors", None) or {}
        processors = [*saved.values(), *(model.get_submodule(name).processor for name in self.patterned)]
        old_layers = [getattr(processor, "old_layer", None) for processor in processors]
        by_name = {layer.name: layer for layer in old_layers if layer is not None}
        if by_name.keys() >= set(self.patterned):
            _install(model, [by_name[name] for name in self.patterned], check_grid=True)

    def __call__(self, *_: object) -> None:
        raise ValueError(
            "the model was pickled after its processors were replaced, and its pattern with them: "
            "call attnspec.diffusers.apply again, or `remove`"
        )
