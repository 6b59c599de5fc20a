"""Putting a pattern into a diffusers transformer, and taking it out again."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from diffusers import ModelMixin
from torch import Tensor, nn

from attnspec import dsl
from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.layout import Grid, Layer, Layout
from attnspec.diffusers import latents
from attnspec.diffusers.layer import ImageLayer, Order, Side
from attnspec.diffusers.processor import PatternProcessor, wrap

Model = TypeVar("Model", bound=nn.Module)

# Lists of blocks that see no latents, or not all of them.
_SIDE_BLOCKS = re.compile(r"refiner|text|txt|audio|temporal")


def apply(
    model: Model,
    layout: Layout | Layer | str,
    *,
    blocks: Sequence[str] | None = None,
    text: Side | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    backend: str = "auto",
) -> Model:
    """Make the model's blocks attend by the layout, cycled to their number, in place. Returns the model.

    `blocks` names the model's lists of blocks, and `text` the side of the image on which it joins the text,
    where that is not found. An earlier pattern is replaced. If this raises, the model is as it was.
    """
    if not isinstance(model, ModelMixin):
        raise TypeError(
            f"expected a diffusers model, such as pipeline.transformer; got {type(model).__name__}"
        )
    if text not in (None, "first", "last"):
        raise ValueError(f"text is {text!r}; expected 'first', 'last' or None")
    found = _find_blocks(model, blocks)
    layout = dsl.cycled(layout, len(found))
    _check_layout(layout, named := by_lower_case_name(inputs))
    order, processors = Order(text), {}
    for layer, modules in zip(layout, found, strict=True):
        for name, module in modules.items():
            own = _own_processor(module)
            if isinstance(own, nn.Module):
                raise ValueError(f"{name} has a processor with weights, {type(own).__name__}: not supported")
            processors[name] = wrap(own, ImageLayer(name, layer, backend, named, order))
    remove(model)
    for name, processor in processors.items():
        _attention(model, name).processor = processor
    check = _CheckCall(layout[0].grid, list(processors), list(inspect.signature(model.forward).parameters))
    vars(model)["attnspec_hook"] = model.register_forward_pre_hook(check, with_kwargs=True)
    return model


def remove(model: Model) -> Model:
    """Give the model its own attention back, if it had a pattern. Returns the model."""
    module: Any
    for module in model.modules():
        if isinstance(vars(module).get("processor"), PatternProcessor):
            module.processor = module.processor.own
        if (hook := vars(module).pop("attnspec_hook", None)) is not None:
            hook.remove()
    return model


@dataclass(frozen=True)
class _CheckCall:
    grid: Grid | None
    patterned: list[str]
    parameters: list[str]

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name in self.patterned:
            if not isinstance(_attention(model, name).processor, PatternProcessor):
                raise ValueError(
                    f"the processor of {name} was replaced, as fuse_qkv_projections does, and the pattern "
                    "with it: call attnspec.diffusers.apply again, or `remove`"
                )
        if model._parallel_config is not None:
            raise ValueError("a pattern does not run under diffusers' enable_parallelism")
        if self.grid is not None:
            latents.check_shape(self.grid, dict(zip(self.parameters, args, strict=False)) | kwargs)


def _find_blocks(model: nn.Module, names: Sequence[str] | None) -> list[dict[str, nn.Module]]:
    """For each block that has any, its modules of self-attention by name."""
    lists = {name: part for name, part in model.named_children() if isinstance(part, nn.ModuleList)}
    if names is None:
        names = [name for name in lists if not _SIDE_BLOCKS.search(name)]
    elif isinstance(names, str) or len(set(names) & set(lists)) != len(names):
        raise ValueError(f"blocks is {names!r}; expected a list of different names out of {list(lists)}")
    found = [
        {
            name: module
            for name, module in block.named_modules(prefix=f"{list_name}.{number}")
            if hasattr(module, "processor") and not getattr(module, "is_cross_attention", False)
        }
        for list_name in names
        for number, block in enumerate(lists[list_name])
    ]
    if not any(found):
        raise ValueError(f"{type(model).__name__} has no blocks with a processor of self-attention")
    return [modules for modules in found if modules]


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


def _attention(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name)


def _own_processor(module: Any) -> Any:
    return module.processor.own if isinstance(module.processor, PatternProcessor) else module.processor
