"""Puts a pattern into a diffusers transformer, and takes it out again.

A model keeps its **blocks** in one or more `ModuleList`s, and each block is one layer of the pattern. Within
a block the pattern goes to the modules of self-attention over the **latents**, which are the image's or the
video's tokens. diffusers does not mark those, so names tell them from attention over text or audio.

Two things must change. Each of those modules needs a stand-in for its **processor**, the object that holds
its code (`processor.py`). And the model's `forward` needs a check of each call (`latents.py`).

But diffusers and accelerate replace `processor` and `forward` themselves, and later put back what they saved.
So the pattern lies in neither. It is an attribute of the model and of those modules, and for as long as that
attribute is there, whatever is assigned to the two names gets wrapped.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

from diffusers import ModelMixin
from torch import Tensor, nn

from attnspec import stored
from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.layout import Layer, Layout
from attnspec.diffusers import compat, latents
from attnspec.diffusers.latents import CallHistory, ModelCall
from attnspec.diffusers.layer import ImageLayer, Side, TextOrder
from attnspec.diffusers.processor import ATTRIBUTE, ModulePatch, PatternProcessor, original_of, stand_in_for
from attnspec.dsl import reading
from attnspec.extras import wrap

# Lists of blocks that see no latents, or not all of them.
_SIDE_BLOCKS = re.compile(r"refiner|text|txt|audio|temporal")
# Modules within a block that attend to a sequence of their own, beside the latents'.
_SIDE_MODULES = re.compile(r"audio")

Model = TypeVar("Model", bound=nn.Module)


@stored.storable
@dataclass
class ModelPatch:
    """A model's pattern, with what is needed to read the arguments of its calls."""

    layers: list[ImageLayer]  # one for each module of self-attention, so a block may have several
    check_grid: bool
    parameters: list[str]  # the names of the parameters of `forward`, in order
    defaults: dict[str, int]  # their integer defaults, as a model may take its patch size as an argument
    calls: CallHistory = field(default_factory=CallHistory)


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
    """Makes a diffusers transformer attend by a pattern, in place, and returns it.

    An earlier pattern is replaced. If this raises, the model is as it was.

    Args:
        model: The transformer, such as `pipeline.transformer`.
        layout: A `bidirectional` pattern, or its text. Its layers are cycled to the number of blocks. Its
            grid, if it has one, is the latents' size in patches.
        blocks: The names of the model's lists of blocks. By default, all that see the latents.
        text: The side of the image on which the model has its text. It is needed only if no block joins them.
        inputs: The pattern's inputs by name, which are the same in every call.
        check_grid: False vouches for the grid, for a model whose arguments do not show the latents' size.
        backend: As in `attnspec.compile`.

    Raises:
        TypeError: If the model is not one of diffusers'.
        ValueError: If the pattern does not fit the model. A call with latents of another size raises too.

    >>> import diffusers, torch
    >>> model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=8, num_layers=2)
    >>> model = apply(model, "bidirectional; grid y=4, x=4; same(y) | same(x)")
    >>> step = label = torch.tensor([1])
    >>> model(torch.randn(1, 4, 8, 8), step, label).sample.shape  # in patches of 2×2
    torch.Size([1, 4, 8, 8])
    >>> model(torch.randn(1, 4, 6, 6), step, label)
    Traceback (most recent call last):
    ValueError: `grid y=4, x=4` ends in 4 rows of 4 tokens, but the latents have 3 rows of 3. ...
    """
    if not isinstance(model, ModelMixin):
        raise TypeError(
            f"expected a diffusers model, such as pipeline.transformer; got {type(model).__name__}"
        )
    if text not in (None, "first", "last"):
        raise ValueError(f"text is {text!r}; expected 'first', 'last' or None")
    if not isinstance(check_grid, bool):
        raise ValueError(f"check_grid is {check_grid!r}; expected True or False")
    compat.require_for_patterns()
    names_by_block = _find_blocks(model, blocks)
    layout = reading.to_model(layout, [True] * len(names_by_block), causal=False, name=type(model).__name__)
    inputs = by_lower_case_name(inputs)
    _check_layout(layout, inputs)
    order = TextOrder(text)
    layers = [
        ImageLayer(name, layer, backend, inputs, order)
        for layer, names in zip(layout, names_by_block, strict=True)
        for name in names
    ]
    for layer in layers:
        _checked_processor(model, layer.name)
    install(model, layers, check_grid)
    return model


def remove(model: Model) -> Model:
    """Gives a model its own attention back, in place, and returns it. One without a pattern is left alone.

    >>> import diffusers
    >>> model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=8, num_layers=1)
    >>> attention = model.transformer_blocks[0].attn1
    >>> processor = attention.processor
    >>> model = remove(apply(model, "bidirectional; local(4)"))
    >>> attention.processor is processor
    True
    """
    for module in model.modules():
        if vars(module).pop(ATTRIBUTE, None) is not None:
            _rewrap(module)
    return model


def find(model: object) -> ModelPatch | None:
    """Returns the model's pattern, if it has one."""
    patch = vars(model).get(ATTRIBUTE)
    return patch if isinstance(patch, ModelPatch) else None


def restore(model: nn.Module) -> None:
    """Finishes a model that has been unpickled or copied, perhaps in a process that is new to its classes."""
    patch = find(model)
    if patch is not None:
        for module in (model, *(model.get_submodule(layer.name) for layer in patch.layers)):
            _watch_assignments(cast(type, type(module)))
        _rewrap(model)  # a shallow copy has the original's `forward`


def install(model: nn.Module, layers: list[ImageLayer], check_grid: bool) -> None:
    """Gives the model those layers in place of any earlier pattern. They have been checked already."""
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    names = [parameter.name for parameter in parameters]
    defaults = {
        parameter.name: parameter.default for parameter in parameters if isinstance(parameter.default, int)
    }
    patch = ModelPatch(layers, check_grid, names, defaults)
    patches: dict[nn.Module, ModelPatch | ModulePatch] = {model: patch}
    for layer in layers:
        patches[model.get_submodule(layer.name)] = ModulePatch(layer, patch.calls)
    remove(model)
    for module, its_patch in patches.items():
        vars(module)[ATTRIBUTE] = its_patch
        _watch_assignments(cast(type, type(module)))
        _rewrap(module)


def _rewrap(module: nn.Module) -> None:
    """Assigns the module's own `forward` or `processor` anew, which wraps or unwraps it."""
    name = "forward" if isinstance(module, ModelMixin) else "processor"
    setattr(module, name, getattr(module, name))


@cache  # so that it changes each class once
def _watch_assignments(module_class: type) -> None:
    """Makes a class of modules wrap what is assigned to `processor` and `forward`, if they have a pattern."""
    wrap(module_class, "__setattr__", _set_attribute)


def _set_attribute(original: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
    if name == "forward" and isinstance(module, ModelMixin):
        _set_forward(module, value)
        return
    if name == "processor":
        value = original_of(value)
        # A processor with weights must stay a submodule. The next call refuses it.
        if ATTRIBUTE in vars(module) and not isinstance(value, nn.Module):
            value = stand_in_for(value)
    original(module, name, value)


def _set_forward(model: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives the model that `forward`, behind the check of each call if it has a pattern."""
    of_class = MethodType(type(model).forward, model)
    if isinstance(forward, partial) and forward.func is _checked_forward:
        forward = forward.args[1] or of_class  # it is wrapped already, perhaps for the model's original
    custom = None if forward == of_class else forward
    if find(model) is not None:
        vars(model)["forward"] = update_wrapper(partial(_checked_forward, model, custom), forward)
    elif custom is None:
        vars(model).pop("forward", None)
    else:
        vars(model)["forward"] = custom


@stored.StorableFunction
def _checked_forward(model: Any, forward: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Checks a call, and runs `forward`. None stands for the class's, which users may replace at any time."""
    patch = getattr(model, ATTRIBUTE, None)
    if patch is not None:  # a hook may hold on to this function after `remove`
        passed = dict(zip(patch.parameters, args, strict=False)) | kwargs
        # The latents come first, and most models call them `hidden_states`.
        first = args[0] if args else kwargs.get("hidden_states", kwargs.get(patch.parameters[0]))
        arguments = patch.defaults | passed | {"hidden_states": first}
        _begin_call(model, patch, arguments)
        # The check of coordinates returns a copy, and a compiler would drop it if that were not used.
        for name in passed.keys() & latents.COORDINATES:
            if name in kwargs:
                kwargs[name] = arguments[name]
            else:
                index = patch.parameters.index(name)
                args = (*args[:index], arguments[name], *args[index + 1 :])
    if forward is None:
        return type(model).forward(model, *args, **kwargs)
    return forward(*args, **kwargs)


def _begin_call(model: Any, patch: ModelPatch, arguments: dict[str, Any]) -> None:
    """Raises unless the pattern fits this call, and notes for the layers what the arguments show."""
    for layer in patch.layers:
        if not isinstance(_checked_processor(model, layer.name), PatternProcessor):
            raise ValueError(
                f"{layer.name} was replaced, and its pattern with it: call attnspec.diffusers.apply again"
            )
    if compat.is_parallel(model):
        raise ValueError("a pattern does not run under diffusers' enable_parallelism")
    image = arguments["hidden_states"]
    text = arguments.get("encoder_hidden_states")
    rows = len(image) if isinstance(image, Tensor | list) else None
    call = ModelCall(latents.Latents(is_counted=True), rows)  # with `check_grid=False`, the user vouches
    grid = patch.layers[0].grid
    if grid is not None and patch.check_grid:
        call = call._replace(latents=latents.check(grid, model.config, arguments))
        if isinstance(text, Tensor):
            call = call._replace(tokens=grid.end - grid.start + call.latents.references + text.shape[1])
    patch.calls.begin(call)


def _checked_processor(model: nn.Module, name: str) -> object:
    """Returns the processor of the module with that name. Raises if it has weights."""
    processor = model.get_submodule(name).processor
    if isinstance(processor, nn.Module):
        raise ValueError(f"{name} has a processor with weights, {type(processor).__name__}: not supported")
    return processor


def _check_layout(layout: Layout, inputs: Mapping[str, Tensor]) -> None:
    """Raises for an input that the pattern lacks, or an option that no model of diffusers has."""
    if unknown := sorted(set(inputs) - set(layout.inputs)):
        raise ValueError(f"got inputs {unknown}, which the pattern does not declare")
    for layer in layout:
        if layer.mixer or layer.options.sink_logits:
            raise ValueError(f"layer {layer.number} is `{layer}`, but the model's has plain attention only")


def _find_blocks(model: nn.Module, list_names: Sequence[str] | None) -> list[list[str]]:
    """Returns the names of the modules of self-attention in each block that has any: [["blocks.0.attn1"], …].

    `list_names` says which lists of blocks to search, in order. None stands for all that see the latents.
    """
    lists = {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}
    if list_names is None:
        list_names = [name for name in lists if not _SIDE_BLOCKS.search(name)]
    elif isinstance(list_names, str) or len(set(list_names) & set(lists)) != len(list_names):
        raise ValueError(f"blocks is {list_names!r}; expected a list of different names out of {list(lists)}")
    blocks = [
        [
            f"{list_name}.{number}.{name}".removesuffix(".")  # a block may itself be the module
            for name, module in block.named_modules()
            if _is_self_attention(module) and not _SIDE_MODULES.search(name)
        ]
        for list_name in list_names
        for number, block in enumerate(lists[list_name])
    ]
    if not any(blocks):
        raise ValueError(f"{type(model).__name__} has no blocks with a processor of self-attention")
    return [modules for modules in blocks if modules]


def _is_self_attention(module: nn.Module) -> bool:
    return hasattr(module, "processor") and not getattr(module, "is_cross_attention", False)
