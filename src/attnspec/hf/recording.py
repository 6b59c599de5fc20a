"""Run a transformers model without weights, and record what each layer asks of attention and of its cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "attnspec_recording"

MaskFunction = Callable[..., Tensor]  # transformers' own: (row, head, query, key) to whether it is seen


@dataclass(frozen=True, eq=False)
class AttentionCall:
    q: Tensor
    k: Tensor
    v: Tensor
    mask_function: MaskFunction
    keywords: dict[str, Any]
    module: nn.Module


def record(model: nn.Module, modules: Iterable[nn.Module], n: int, **arguments: Any) -> list[AttentionCall]:
    """Each module's call on `n` tokens. The model is on the meta device, and built for `IMPLEMENTATION`."""
    calls: list[list[AttentionCall]] = []
    for module in modules:
        calls.append(vars(module).setdefault("attnspec_calls", []))
        calls[-1].clear()
    if argument_named(model, "lang_ids"):  # picks an adapter, and has no default
        arguments["lang_ids"] = torch.zeros(1, dtype=torch.int64)
    with torch.no_grad(), torch.device("cpu"), _ShapesOnly():
        model(input_ids=torch.full((1, n), 7), **arguments)
    if any(len(each) != 1 for each in calls):
        raise ValueError("its layers do not call attention once each")
    return [call for (call,) in calls]


def argument_named(model: nn.Module, *names: str) -> str | None:
    """The first of the names that the model's `forward` takes."""
    return next((name for name in names if name in inspect.signature(model.forward).parameters), None)


class _ShapesOnly(TorchFunctionMode):
    """What depends on weights stays on the meta device. The rest, as positions and masks, has values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == Tensor.device.__get__:
            return torch.device("cpu")
        if not any(tensor.is_meta for tensor in _tensors((*args, *kwargs.values()))):
            return function(*args, **kwargs)
        if function in (torch.topk, Tensor.topk):  # a router needs some choice of experts
            return function(torch.zeros(args[0].shape), *args[1:], **kwargs)
        if function is Tensor.to or function is Tensor.type_as:
            return args[0]
        if function is Tensor.__getitem__ and args[0].is_meta:  # the values of an index may set the shape
            part = function(*args)
            is_whole = part.shape == args[0].shape and not _tensors(args[1])
            return args[0] if is_whole else part  # a mask must keep its function
        kwargs = {key: "meta" if key == "device" else _to_meta(value) for key, value in kwargs.items()}
        return function(*_to_meta(args), **kwargs)


def _tensors(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _to_meta(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_to_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value


def _mask(*, q_length: int, kv_length: int, mask_function: MaskFunction, **_: Any) -> Tensor:
    """A mask that takes no memory. Whatever the model makes from it lacks the function."""
    mask = torch.empty(1, 1, q_length, kv_length, device="meta")
    vars(mask)["mask_function"] = mask_function
    return mask


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    if attention_mask is None:
        causal = keywords.get("is_causal", getattr(module, "is_causal", True))
        function: Any = lambda row, head, i, j: (j <= i) | (not causal)  # noqa: E731
    elif (function := getattr(attention_mask, "mask_function", None)) is None:
        raise ValueError("its layers compute masks of their own")
    if key.shape[2] != query.shape[2]:
        raise ValueError("its layers have other keys than one for each token")
    call = AttentionCall(query, key, value, function, keywords, module)
    vars(module).get("attnspec_calls", []).append(call)
    return query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
