"""Run a transformers model without weights, and record what its layers ask of attention and of the cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, Cache

IMPLEMENTATION = "attnspec_recording"
INDICES = "indices"  # an indexer's table of links, named as transformers' attention takes it
NO_INTERFACE = "does not use transformers' attention interface"
DTYPE = torch.bfloat16  # so that a state in float32 shows itself

MaskFunction = Callable[..., Tensor]  # transformers' own: (row, head, query, key) to whether it is seen


@dataclass(frozen=True, eq=False)
class AttentionCall:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    keywords: dict[str, Any]
    module: nn.Module
    within: tuple[nn.Module, ...]  # the members of module lists that were running, outermost first

    @property
    def mask_function(self) -> MaskFunction:
        if self.mask is None:
            causal = self.keywords.get("is_causal", getattr(self.module, "is_causal", False))
            return _causal if causal else _unmasked
        if (
            not self.mask.is_meta
            and self.mask.shape[-2] == 1
            and self.mask.is_floating_point()
            and not self.mask.any()
        ):
            return _unmasked  # it is for padding only: one row for all queries
        if (function := getattr(self.mask, "mask_function", None)) is None:
            raise ValueError("its layers compute masks of their own")
        return function


@dataclass
class Recording:
    calls: list[AttentionCall] = field(default_factory=list)
    cache: Any = None
    # Before the first call: the shape of each convolution's output, and the lengths of sequences joined.
    convolved: list[torch.Size] = field(default_factory=list)
    joined: list[list[int]] = field(default_factory=list)
    running: list[nn.Module] = field(default_factory=list)


_current: ContextVar[Recording] = ContextVar("recording")


def record(model: nn.Module, **arguments: Any) -> Recording:
    """One call of a model that is on the meta device, and built for `IMPLEMENTATION`."""
    recording = Recording()
    if argument_named(model, "lang_ids"):  # picks an adapter, and has no default
        arguments["lang_ids"] = torch.zeros(1, dtype=torch.int64)
    listed = {member for each in model.modules() if isinstance(each, nn.ModuleList) for member in each}
    with ExitStack() as stack, torch.no_grad(), torch.device("cpu"), _ShapesOnly(recording):
        stack.callback(_current.reset, _current.set(recording))
        for member in listed - {None}:
            stack.enter_context(member.register_forward_pre_hook(partial(_enter, recording)))
            stack.enter_context(member.register_forward_hook(partial(_leave, recording)))
        outputs = model(**arguments)
    values = outputs.values() if isinstance(outputs, dict) else ()
    recording.cache = next((value for value in values if isinstance(value, Cache)), None)
    return recording


def argument_named(model: nn.Module, *names: str) -> str | None:
    """The first of the names that the model's `forward` takes."""
    return next((name for name in names if name in inspect.signature(model.forward).parameters), None)


def _enter(recording: Recording, module: nn.Module, *_: Any) -> None:
    recording.running.append(module)


def _leave(recording: Recording, *_: Any) -> None:
    recording.running.pop()


class _ShapesOnly(TorchFunctionMode):
    """What depends on weights stays on the meta device. The rest, as positions and masks, has values."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == Tensor.device.__get__:
            return torch.device("cpu")
        if not any(tensor.is_meta for tensor in _tensors((*args, *kwargs.values()))):
            return function(*args, **kwargs)
        if function in (torch.topk, Tensor.topk):  # a router or an indexer needs some choice
            return function(torch.zeros(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        if function is Tensor.to or function is Tensor.type_as:
            given = (getattr(each, "dtype", each) for each in (*args[1:], *kwargs.values()))
            dtype = next((each for each in given if isinstance(each, torch.dtype)), args[0].dtype)
            return args[0] if hasattr(args[0], "mask_function") else args[0].to(dtype)
        if function is Tensor.__getitem__ and args[0].is_meta:  # the values of an index may set the shape
            part = function(*args)
            is_whole = part.shape == args[0].shape and not _tensors(args[1])
            return args[0] if is_whole else part  # a mask must keep its function
        kwargs = {key: "meta" if key == "device" else _to_meta(value) for key, value in kwargs.items()}
        result = function(*_to_meta(args), **kwargs)
        if not self._recording.calls:
            self._note_tokens(function, args, result)
        return result

    def _note_tokens(self, function: Any, args: Any, result: Any) -> None:
        if function in (torch.conv2d, torch.conv3d):
            self._recording.convolved.append(result.shape)
        elif function in (torch.cat, torch.concat) and result.ndim == 3 and args:
            self._recording.joined.append([part.shape[1] for part in args[0] if part.ndim == 3])


def _tensors(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _to_meta(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_to_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value


def _causal(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _unmasked(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return torch.ones_like(i, dtype=torch.bool)


def _mask(*, q_length: int, kv_length: int, mask_function: MaskFunction, **_: Any) -> Tensor:
    """A mask that takes no memory. Whatever the model makes from it lacks the function."""
    mask = torch.empty(1, 1, q_length, kv_length, dtype=DTYPE, device="meta")
    vars(mask)["mask_function"] = mask_function
    return mask


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    recording = _current.get()
    call = AttentionCall(query, key, value, attention_mask, keywords, module, tuple(recording.running))
    if recording.calls and (last := recording.calls[-1]).q is query and last.k is key:
        # The same scores on more values, as in differential attention.
        call = replace(recording.calls.pop(), v=torch.cat([last.v, value], dim=3))
    recording.calls.append(call)
    return value.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
