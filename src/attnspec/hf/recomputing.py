"""Gradient checkpointing, for layers that are passed neither a mask nor keywords to carry their step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from attnspec import stored
from attnspec.hf.step import running

_FUNCTION = "_gradient_checkpointing_func"


def keep_step(module: nn.Module) -> None:
    """From now on, the module runs again under the step that it first ran under."""
    function = module.__dict__.get(_FUNCTION)
    if function is not None and getattr(function, "func", None) is not under_one_step:
        setattr(module, _FUNCTION, partial(under_one_step, function))


def undo(module: nn.Module) -> None:
    if getattr(function := vars(module).get(_FUNCTION), "func", None) is under_one_step:
        setattr(module, _FUNCTION, function.args[0])  # type: ignore[union-attr]


@stored.StorableFunction
def under_one_step(
    checkpoint: Callable[..., Any], layer: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(partial(_under, running().step, layer), *args, **kwargs)


def _under(step: Any, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    now = running()
    if now.step is step:  # Dynamo allows no change of state within a checkpoint
        return layer(*args, **kwargs)
    before, now.step = now.step, step
    try:
        return layer(*args, **kwargs)
    finally:
        now.step = before
