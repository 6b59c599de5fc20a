"""What `torch.compile` must not look into. Imported only once Dynamo is, which is slow to load."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

_made = SimpleNamespace()


def made_once(make: Callable[..., Any], *arguments: Any) -> Any:
    """`make(*arguments)`, run while tracing. Dynamo takes a name as a constant, but not a module."""
    return getattr(_made, _make(make, *arguments))


@torch.compiler.assume_constant_result
def constant(function: Callable[..., bool], *arguments: Any) -> bool:
    """`function(*arguments)`, run while tracing."""
    return function(*arguments)


@torch.compiler.assume_constant_result
def _make(make: Callable[..., Any], *arguments: Any) -> str:
    name = f"object_{len(vars(_made))}"
    setattr(_made, name, make(*arguments))
    return name


@torch.compiler.disable(
    reason="attnspec cannot trace a call with a cache or token types for spans, nor streaming=True. "
    "Leave out fullgraph=True, or pass no cache: the call still returns one, unless use_cache=False"
)
def untraced_model_call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.disable
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
