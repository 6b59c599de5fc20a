"""Every private name of torch that the runtime uses. Any release of torch may drop one.

If a name is missing, a message says what is lost, and a stand-in takes its place, so attention itself still
works. Where the name exists, ours is the very same object: Dynamo knows torch's functions by identity.
"""

from __future__ import annotations

import logging
import pkgutil
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

MISSING: list[str] = []  # the names that this torch lacks


def _find(name: str, loss: str, stand_in: Any = None) -> Any:
    """Returns the object named `module:attribute`. Without it, logs the loss and returns the stand-in."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        logging.getLogger("attnspec").warning(
            "torch %s has no %s, so %s. Upgrade attnspec", torch.__version__, name.replace(":", "."), loss
        )
        return stand_in


# SDPA's fused kernels. Unlike its public function, they give the log-sum-exp.
_NO_SDPA = "attnspec's own kernels take the calls that SDPA's would"
_ATEN = "torch:ops.aten._scaled_dot_product"
sdpa_kernels = SimpleNamespace(
    flash=_find(f"{_ATEN}_flash_attention", _NO_SDPA),
    flash_backward=_find(f"{_ATEN}_flash_attention_backward", _NO_SDPA),
    flash_for_cpu=_find(f"{_ATEN}_flash_attention_for_cpu", _NO_SDPA),
    flash_for_cpu_backward=_find(f"{_ATEN}_flash_attention_for_cpu_backward", _NO_SDPA),
    cudnn=_find(f"{_ATEN}_cudnn_attention", _NO_SDPA),
    cudnn_backward=_find(f"{_ATEN}_cudnn_attention_backward", _NO_SDPA),
)
sdpa_choice = _find("torch:_fused_sdp_choice", _NO_SDPA)
HAS_SDPA_KERNELS = sdpa_choice is not None and None not in vars(sdpa_kernels).values()

# Dispatch modes, such as fake tensors and the FLOP counter, which see each op that runs under them.
_NO_FLOPS = "FlopCounterMode miscounts attention"
count_dispatch_modes = _find(
    "torch._C:_len_torch_dispatch_stack", "every call goes through torch's dispatcher, slowly", lambda: 1
)
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", _NO_FLOPS, list)
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", _NO_FLOPS, nullcontext)

# Autograd's bookkeeping, by which refills.py dates an array's contents.
_NO_REFILLS = "an array that is filled again under activation checkpointing may go unnoticed"
_PROXY_MODE = _find("torch._C:_TorchDispatchModeKey.PROXY", _NO_REFILLS)
_dispatch_mode_of = _find("torch._C:_get_dispatch_mode", _NO_REFILLS)
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled", _NO_REFILLS, lambda: True)
running_node = _find("torch._C:_current_autograd_node", _NO_REFILLS, lambda: None)  # None outside backward
next_node_number = _find("torch.autograd:_get_sequence_nr", _NO_REFILLS)
_HAS_NODE_NUMBERS = _find("torch.autograd.graph:Node._sequence_nr", _NO_REFILLS) is not None
_HAS_VERSIONS = _find("torch:Tensor._version", _NO_REFILLS) is not None
CAN_DATE_CALLS = _HAS_NODE_NUMBERS and next_node_number is not None

is_transformed = _find(
    "torch._C:_are_functorch_transforms_active", "torch.func's transforms refuse attention", lambda: False
)
is_profiling = _find("torch.autograd:_profiler_enabled", "the profiler misses some calls", lambda: False)
_HAS_DUAL_LEVEL = _find("torch.autograd.forward_ad:_current_level", "calls take a little longer") is not None


def _unknown_backward_pass() -> int:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"torch {torch.__version__} has no torch._C._current_graph_task_id, by which attnspec knows a "
            "call that activation checkpointing runs again: run under torch.no_grad(), or upgrade attnspec"
        )
    return -1


# The number of the backward pass that is running, or -1.
running_backward_pass = _find(
    "torch._C:_current_graph_task_id", "diffusers models cannot be trained", _unknown_backward_pass
)


# Has a function called when the running backward pass ends.
after_backward_pass = _find(
    "torch.autograd:Variable._execution_engine.queue_callback",
    "sharded layers may miss ranks that run reentrant checkpoints in different orders",
    lambda function: None,
)


def may_be_in_make_fx() -> bool:
    """Returns whether `make_fx` is recording the ops, or True if that cannot be known."""
    return _PROXY_MODE is None or _dispatch_mode_of is None or _dispatch_mode_of(_PROXY_MODE) is not None


def may_have_tangents() -> bool:
    """Returns whether forward-mode differentiation is on, or True if that cannot be known."""
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def node_number(node: torch.autograd.graph.Node) -> int:
    """Returns the node's place in the order in which its thread made nodes. It needs `CAN_DATE_CALLS`."""
    return node._sequence_nr()


def write_count(tensor: Tensor) -> int:
    """Returns how often torch has written to the tensor in place."""
    return tensor._version if _HAS_VERSIONS else 0


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules
