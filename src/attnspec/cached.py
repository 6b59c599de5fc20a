"""A layer's call with a cache, as torch sees it. `runtime/cache/` does the work.

Such a call changes Python objects, which no tracer can follow. Under `torch.compile` it is one op, which
finds the cache by the number in its `handle`. Where that op cannot serve, the call is a graph break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnspec import op, weights
from attnspec.runtime import tracing
from attnspec.runtime.cache import Cache, cache_of
from attnspec.runtime.call import Call, Pattern, Results, empty_results

# It counts as writing to the handle, so a compiler neither drops nor reorders it. A graph that inductor
# captured would not know when the cache has no more room.
torch.library.define(
    "attnspec::cached",
    f"(Tensor(a!) cache, {op.SCHEMA}) -> (Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)


def attend(cache: Cache, pattern: Pattern, read: Callable[[], Call]) -> Results:
    """Returns the results of the call that `read` gives.

    The arguments are read only once the cache knows of the layer, so that it notices if they are refused.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"cache is a {type(cache).__name__}; expected one from stack.new_cache()")
    if torch.compiler.is_compiling() and not (tracing.is_exporting() or tracing.is_transformed()):
        call = read()
        # An op that writes can have no gradient, and a tracer cannot know how many keys the weights have.
        if not tracing.needs_gradient(*call.differentiable) and call.weights is None:
            arguments = op.Arguments.of(call)._replace(layer=pattern.layer.number)
            cache.traced.add([pattern.layer.number], call.q.shape[2] if call.batch.parents is None else 0)
            return torch.ops.attnspec.cached(cache.handle, *arguments)
        return tracing.outside_graph(_attend, cache, pattern, lambda: call)
    return tracing.outside_graph(_attend, cache, pattern, read)


def _attend(cache: Cache, pattern: Pattern, read: Callable[[], Call]) -> Results:
    cache.admit(pattern)
    return cache.attend(read(), weights.attend)


@torch.library.impl("attnspec::cached", "default")
def _cached(handle: Tensor, *arguments: Any) -> Results:
    """Runs the op. After the cache's handle come the fields of `op.Arguments`."""
    call = op.Arguments(*arguments).call(cached=True)
    out, lse = _attend(cache_of(handle), call.pattern, lambda: call)
    return out.contiguous(), lse  # as its fake says, though SDPA may have taken a first call


@torch.library.register_fake("attnspec::cached")
def _empty_results(handle: Tensor, *arguments: Any) -> Results:
    named = op.Arguments(*arguments)
    return empty_results(named.q, named.v)
