"""Whether torch is looking at a call: autograd, a tracer, a dispatch mode, `torch.func` or the profiler.

A call that nothing looks at goes straight to its kernel. Any other must go through the registered op of
op.py, where those can see it. Here too are ways to hide code from Dynamo, `torch.compile`'s tracer.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.onnx
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from attnspec.backends.interface import Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import DeviceLinks, link_tiles
from attnspec.compiler.plan import Draws, LinkedPass
from attnspec.compiler.planner.build import Workload
from attnspec.runtime import compat

NO_FORWARD_MODE = "attnspec attention has no forward-mode derivative"
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_traced() -> bool:
    """Returns whether a tracer or a dispatch mode sees each op."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.count_dispatch_modes() > 0


def is_recorded() -> bool:
    """Returns whether a tracer is making a program of the ops. A mode that only watches does not count."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.may_be_in_make_fx()


def is_exporting() -> bool:
    """Returns whether `torch.export` is tracing. Torch 2.11's Dynamo answers torch's own test with True."""
    return constant(_asks_if_exporting)


def _asks_if_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_transformed() -> bool:
    """Returns whether this runs under `grad`, `vmap` or another transform of `torch.func`."""
    return compat.is_transformed()


def is_capturing(tensor: Tensor) -> bool:
    """Returns whether ops on the tensor go into a CUDA graph, and do not run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_memory(tensor: Tensor) -> bool:
    """Returns whether a kernel can read the tensor by its address: it is not fake, meta or a subclass."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_meta


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Returns whether an op on these tensors must go through torch's dispatcher.

    That takes as long as a small call does, so otherwise the op's function is called directly.
    """
    if is_traced() or compat.is_profiling() or torch.overrides.has_torch_function(tensors):
        return True
    tracks_gradients = torch.is_grad_enabled()
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN_TYPES or x.is_meta or x.is_neg() or (tracks_gradients and x.requires_grad):
            return True
    return False


def constant(function: Callable[..., bool], *arguments: object) -> bool:
    """Returns `function(*arguments)`, which Dynamo runs while it traces and does not look into."""
    if torch.compiler.is_dynamo_compiling():
        from attnspec.runtime import dynamo

        return dynamo.constant(function, *arguments)
    return function(*arguments)


def outside_graph(function: Callable[..., Any], *arguments: object) -> Any:
    """Returns `function(*arguments)`, which is a graph break under `torch.compile`."""
    # Dynamo may have given up on this frame, and would still trace the ones that it calls.
    if torch.compiler.is_compiling() or compat.is_dynamo_imported():
        from attnspec.runtime.dynamo import untraced

        return untraced(function, *arguments)
    return function(*arguments)


def refuse_transforms(what: str) -> None:
    """Raises under a transform of `torch.func`. `what` names the kind of call that takes none."""
    if is_transformed():
        raise NotImplementedError(f"{what} takes no torch.func transform")


def refuse_tangents(*tensors: Tensor | None) -> None:
    """Raises if a tensor has a forward-mode tangent, which a registered op would drop in silence."""
    if not compat.may_have_tangents() or is_transformed():  # under a transform, transforms.py refuses it
        return
    for x in tensors:
        if x is not None and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(NO_FORWARD_MODE)


def refuse_onnx() -> None:
    if torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "attnspec attention cannot be exported to ONNX, which has no operator for it: use torch.export"
        )


_UNWATCHED = nullcontext()
_PAIRS_AT_ONCE = 2**20


def flops_per_pair(q: Tensor, v: Tensor, backward: bool = False) -> int:
    """Returns the FLOPs of one pair of a query and a key.

    Backward forms the scores again, and then the gradients of the weights, of V, of Q and of K.
    """
    return 2 * (3 * q.shape[3] + 2 * v.shape[3] if backward else q.shape[3] + v.shape[3])


def count_pairs(work: Workload, q: Tensor, v: Tensor, scoring: Scoring) -> int:
    """Returns the pairs that a call sees over all rows and heads. A fake table of links counts as full."""
    copies = len(q) if work.batch.rows == 1 else 1  # one planned row may stand for all
    total = work.plan.pairs * copies
    if not all(map(has_memory, scoring.links.values())):
        return total + copies * sum(_most_pairs(linked, scoring) for linked in work.plan.linked)
    with compat.without_dispatch_modes():
        device = next((x.device for x in scoring.links.values()), torch.device("cpu"))
        like = torch.empty(1, device=device).expand(q.shape)  # q itself may be fake
        for links in bind_links(work, like, v, scoring):
            for tiles in link_tiles(DeviceLinks(work, links, device), len(q), 0, _PAIRS_AT_ONCE):
                total += int(tiles.seen.sum()) * tiles.head.shape[1]
    return total


def _most_pairs(linked: LinkedPass, scoring: Scoring) -> int:
    """Returns the most pairs that the pass could have, whatever its links are."""
    source = linked.source
    links = source.links if isinstance(source, Draws) else int(scoring.links[source.table].shape[-1])
    allowed = (linked.hi - linked.lo).sum(axis=0, dtype=np.int64)
    return int(np.minimum(allowed, links * linked.block).sum()) * len(linked.heads)


def is_counting() -> bool:
    """Returns whether a `FlopCounterMode` is on. The mode that it pushes is of a private class beside it."""
    return is_traced() and any(
        type(mode).__module__ == FlopCounterMode.__module__ for mode in compat.dispatch_modes()
    )


def counted(
    work: Workload, q: Tensor, v: Tensor, scoring: Scoring, backward: bool = False
) -> AbstractContextManager[object]:
    """Reports the FLOPs of a cached or sharded call's kernel, and returns a context to run the kernel in."""
    if not is_traced():
        return _UNWATCHED
    seen = count_pairs(work, q, v, scoring)
    torch.ops.attnspec.flops(seen * flops_per_pair(q, v, backward))
    return uncounted()


def uncounted() -> AbstractContextManager[object]:
    """Returns a context that hides a backend's torch ops from the counter, so that all count alike."""
    return compat.without_dispatch_modes() if is_traced() else _UNWATCHED


torch.library.define("attnspec::flops", "(int count) -> ()")
torch.library.impl("attnspec::flops", "default", lambda count: None)


@register_flop_formula(torch.ops.attnspec.flops, get_raw=True)
def _reported(count: int, **_: object) -> int:
    return count
