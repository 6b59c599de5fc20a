"""Whether torch is looking at a call: autograd, a tracer, a dispatch mode, `torch.func` or the profiler.

A call that nothing looks at goes straight to its kernel. Any other must go through the registered op of
op.py, where those can see it. Here too are ways to hide code from Dynamo, `torch.compile`'s tracer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.onnx
from torch import Tensor
from torch.autograd import forward_ad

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


class TracedTokens:
    """Counts the tokens that a cache's layers take within the graph that Dynamo is tracing.

    The cache itself learns of them only as that graph runs, so a read of its length must add these. They hang
    on a tensor, since Dynamo sets a new tensor's attributes only once its graph has run, and so tells the two
    times apart.
    """

    def __init__(self) -> None:
        self._keep({})

    def _keep(self, counts: dict[int, int]) -> None:
        mark: Any = torch.empty(0, device="cpu")
        mark.counts = counts
        self._mark = mark

    def by_layer(self) -> dict[int, int]:
        if not torch.compiler.is_dynamo_compiling() or constant(_has_run, self._mark):
            return {}
        return self._mark.counts

    def add(self, layers: Iterable[int], tokens: int) -> None:
        counts = self.by_layer()
        self._keep({**counts, **{number: counts.get(number, 0) + tokens for number in layers}})

    def settle(self) -> None:
        """Ends the graph here if it has counted any, so that the cache is up to date."""
        if self.by_layer():
            outside_graph(tuple)


def _has_run(mark: Tensor) -> bool:
    return hasattr(mark, "counts")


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
