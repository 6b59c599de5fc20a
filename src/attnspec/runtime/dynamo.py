"""Functions that Dynamo, `torch.compile`'s tracer, runs without looking into them.

Their decorators import Dynamo, which is slow to load. So callers, such as tracing.py, import this module only
once Dynamo is running.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

_made = SimpleNamespace()  # the results of `made_once`


def made_once(make: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `make(*arguments)`, which runs once, while Dynamo traces.

    Dynamo takes a string as a constant, but not a module. So the result is kept here under a new name.
    """
    return getattr(_made, _make(make, *arguments))


@torch.compiler.assume_constant_result
def constant(function: Callable[..., bool], *arguments: Any) -> bool:
    """Returns `function(*arguments)`, which runs while Dynamo traces and becomes a constant of the graph."""
    return function(*arguments)


@torch.compiler.assume_constant_result
def _make(make: Callable[..., Any], *arguments: Any) -> str:
    name = f"object_{len(vars(_made))}"
    setattr(_made, name, make(*arguments))
    return name


@torch.compiler.disable(
    reason="attnspec cannot trace token types for spans, nor streaming=True. It traces a call with a cache "
    "only for a plain decoder, in eval mode and under torch.no_grad(), if the cache is from an earlier call "
    "or attnspec.hf.new_cache. Leave out fullgraph=True, or pass no cache"
)
def untraced_model_call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Does what `untraced` does. Under `fullgraph=True`, its error tells a transformers user what to do."""
    return function(*arguments)


@torch.compiler.disable
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, which runs as plain Python at every call: a graph break."""
    return function(*arguments)
