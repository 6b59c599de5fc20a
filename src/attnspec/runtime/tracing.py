"""Whether torch is looking at a call: autograd, a tracer, a mode or the profiler."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.onnx
from torch import Tensor
from torch.autograd import forward_ad

NO_FORWARD_MODE = "attnspec attention has no forward-mode derivative"
_PLAIN = Tensor, torch.nn.Parameter
_PROXY = torch._C._TorchDispatchModeKey.PROXY  # the mode of `make_fx`


def is_traced() -> bool:
    """Whether a tracer or a dispatch mode sees each op."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def is_recorded() -> bool:
    """Whether a tracer is making a program of the ops. A mode that only watches them does not count."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(_PROXY) is not None
    )


def is_exporting() -> bool:
    """Returns whether `torch.export` is tracing. Torch 2.11's Dynamo answers torch's own test with True."""
    return constant(_asks_if_exporting)


def _asks_if_exporting() -> bool:
    return torch.compiler.is_exporting()


def constant(function: Callable[..., bool], *arguments: Any) -> bool:
    """Returns `function(*arguments)`, which Dynamo runs while it traces and does not look into."""
    if torch.compiler.is_dynamo_compiling():
        from attnspec.runtime import dynamo

        return dynamo.constant(function, *arguments)
    return function(*arguments)


def has_memory(x: Tensor) -> bool:
    """Whether a kernel can read the tensor by its address."""
    return type(x) in _PLAIN and not x.is_meta


def is_capturing(x: Tensor) -> bool:
    """Whether ops on it go into a CUDA graph, and do not run."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Torch's dispatcher takes as long as a small call, so an op is called directly unless this holds."""
    if is_traced() or torch.autograd._profiler_enabled() or torch.overrides.has_torch_function(tensors):
        return True
    tracks = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN or x.is_meta or x.is_neg() or (tracks and x.requires_grad)
        ):
            return True
    return False


def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, as a graph break under `torch.compile`."""
    # Dynamo may have given up on this frame, and would still trace the ones that it calls.
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
        from attnspec.runtime.dynamo import untraced

        return untraced(function, *arguments)
    return function(*arguments)


def is_transformed() -> bool:
    """Whether it runs under `grad`, `vmap` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def refuse_transforms(taker: str) -> None:
    if is_transformed():
        raise NotImplementedError(f"{taker} takes no torch.func transform")


def refuse_tangents(*tensors: Tensor | None) -> None:
    """A registered op would drop one in silence. Under a transform, `transforms.py` refuses it."""
    for x in () if forward_ad._current_level < 0 or is_transformed() else tensors:
        if x is not None and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(NO_FORWARD_MODE)


def refuse_onnx() -> None:
    if torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "attnspec attention cannot be exported to ONNX, which has no operator for it: use torch.export"
        )
