"""Runs a patterned model's hooks around every call of it, as `model(...)` or as `model.forward(...)`.

torch skips hooks when `forward` is called directly, which sentence-transformers and PEFT do. So the model's
class gets a wrapper that runs them then. An attribute of the model would not do: it would tie the model in a
cycle of references, and DataParallel's replicas would call the original. Other models of the class pass
through the wrapper untouched.
"""

from __future__ import annotations

import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from attnspec import stored
from attnspec.hf.step import running

_ATTRIBUTE = "attnspec_entry"
_IS_WRAPPER = "attnspec_wrapper"

Hook = Callable[..., Any]


class Entry:
    """A module's two hooks. Making one wraps the module's class, so unpickling one does too."""

    def __init__(self, kind: type[nn.Module], before: Hook, after: Hook) -> None:
        self.kind = kind
        self.before = before
        self.after = after
        for name, wrap in ("__call__", _wrap_call), ("forward", _wrap_forward):
            if not _is_wrapper(method := getattr(kind, name)):
                wrapper = functools.wraps(method)(wrap(method))
                setattr(wrapper, _IS_WRAPPER, wrapper)
                setattr(kind, name, wrapper)

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("hf entry", self.kind, self.before, self.after)


def install(module: nn.Module, before: Hook, after: Hook, is_first: bool) -> list[RemovableHandle]:
    """Registers `before(module, args, kwargs)` and `after(module, args, kwargs, output)` for every call.

    `before` may return other arguments, and `after` another output. `output` is None if the call raised.
    With `is_first`, `before` runs ahead of the hooks that the module has.
    """
    vars(module)[_ATTRIBUTE] = Entry(type(module), before, after)
    wrapper: Any = type(module).forward
    held = vars(module).get("_old_forward")  # accelerate's device hook holds the method that it wraps
    if getattr(held, "__func__", None) is wrapper.__wrapped__:
        vars(module)["_old_forward"] = wrapper.__get__(module)
    return [
        module.register_forward_pre_hook(before, with_kwargs=True, prepend=is_first),
        module.register_forward_hook(after, with_kwargs=True, always_call=True),
    ]


def uninstall(module: nn.Module) -> None:
    """Leaves the module's calls to torch again. The caller removes the hooks' handles."""
    vars(module).pop(_ATTRIBUTE, None)


def _is_wrapper(method: Callable[..., Any]) -> bool:
    return getattr(method, _IS_WRAPPER, None) is method  # another's wrapper copies our attributes


def _wrap_call(call: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _ATTRIBUTE not in module.__dict__:
            return call(module, *args, **kwargs)
        if type(inputs := kwargs.get("attnspec_inputs")) is dict:
            # FSDP's hook comes before ours, and casts the floats in any dict to the weights' type.
            kwargs["attnspec_inputs"] = UserDict(inputs)
        return _while_open(module, call, args, kwargs)

    return __call__


def _wrap_forward(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        entry = module.__dict__.get(_ATTRIBUTE)
        if entry is None or any(module is other for other in running().open_modules):
            return own_forward(module, *args, **kwargs)
        try:
            args, kwargs = entry.before(module, args, kwargs) or (args, kwargs)
            output = _while_open(module, own_forward, args, kwargs)
        except BaseException:
            entry.after(module, args, kwargs, None)
            raise
        changed = entry.after(module, args, kwargs, output)
        return output if changed is None else changed

    return forward


def _while_open(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the method, and tells the wrappers within it that the module's hooks are seen to."""
    now = running()
    outer = now.open_modules
    now.open_modules = (*outer, module)
    try:
        return method(module, *args, **kwargs)
    finally:
        now.open_modules = outer
