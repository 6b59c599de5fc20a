"""The context of one call of a patterned model: the only place where it is opened and closed.

A **body** is a stack of layers that has a pattern, such as a `LlamaModel`. A **head** is a model around it,
such as `LlamaForCausalLM` or PEFT's wrapper. `hooks.py` gives each a hook before and a hook after its call:

    model(ids)          the head's hook opens a context, and notes the caller's arguments
      model.model(ids)  the body's hook opens one within it, and gives that a step (see `attention.py`)
        each layer      attends by the step
      ...               the hooks after each call close its context

torch skips hooks when `forward` is called directly, as sentence-transformers and PEFT do, and skips the
second on Ctrl-C. So the module's class also gets wrappers of `forward` and `__call__`, which see to both.
An attribute of the module would not do: it would tie the module in a cycle of references, and DataParallel's
replicas would call the original. Other models of the class pass through the wrappers untouched.

Dynamo traces all of this under `fullgraph=True`.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import UserDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from attnspec import stored
from attnspec.hf import compat

if TYPE_CHECKING:
    from attnspec.hf.attention import LayerCall, MaskRequest, PlainStep, Step, TextCall
    from attnspec.hf.kv_cache import PatternCache

Arguments = dict[str, Any]  # those of a model's `forward`, by name
Function = Callable[..., Any]

_ENTRY = "attnspec_entry"  # a module's attribute
_IS_WRAPPER = "attnspec_wrapper"  # a function's attribute


class CallerNotes:
    """What the heads were given, which the body needs to know and may not be passed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.keywords: Arguments = {}
        self.gave_no_cache = False  # then a cache that reaches the body is of the model's own making
        self.gave_no_position_ids = False  # likewise, and noted only in a call with `parents`
        self.packs_text = False  # then `document_ids` or `parents` is for the text layers, not for a tower


class ForwardContext:
    """What is under way in one call of a head or a body. `outer` is the context of the head around it."""

    def __init__(self, module: nn.Module, outer: ForwardContext | None) -> None:
        self.module = module
        self.outer = outer
        self.caller: CallerNotes = CallerNotes() if outer is None else outer.caller
        self.step: Step | PlainStep | None = None  # only a body has one
        self.change_output: Function | None = None  # a compiled call puts its cache in with this
        self._caches: list[PatternCache] = []
        self._paused: list[Any] = []

    def claim(self, cache: PatternCache) -> None:
        """Ends the cache's call with this one, unless a head has claimed it: that can still fail later."""
        cache.caller = cache.caller or id(self.module)
        self._caches.append(cache)

    def pause_checkpointing(self, layers: list[Any]) -> None:
        """Switches gradient checkpointing off in those modules until this call ends."""
        self._paused = layers
        for layer in layers:
            layer.gradient_checkpointing = False

    def finish(self, output: Any) -> Any:
        """Returns the call's output, which is None if it raised, and lets go of what the call holds."""
        for cache in self._caches:
            cache.end_call(id(self.module), output)
        for layer in self._paused:
            layer.gradient_checkpointing = True
        if output is None or self.change_output is None:
            return output
        return self.change_output(output)


class Adapter:
    """A part of a call of text layers that only some models need. `adapters/` has the subclasses.

    `apply` chooses a body's adapters once, and they are pickled with it. Each default here does nothing.
    """

    allows_gaps = True  # whether padding may lie between a row's tokens
    caches_in_training = True  # whether a call in training mode makes a cache that nobody passed
    brings: tuple[str, ...] = ()  # the inputs that `take_inputs` gives

    def can_trace(self, has_token_types: bool) -> bool:
        """Returns whether a call can be part of one `torch.compile` graph."""
        return True

    def begin(self, call: TextCall) -> Adapter:
        """Returns the adapter for this call: a new one, if it has state. It may add to the call's inputs."""
        return self

    def read_mask(self, step: Step, request: MaskRequest) -> bool:
        """Returns whether it has seen to a mask that the model asked for, so that no check is needed."""
        return False

    def take_inputs(self, keywords: Arguments) -> dict[str, Tensor]:
        """Returns inputs of the pattern, which it takes out of the keywords of one layer's attention."""
        return {}

    def attend(self, step: Step, module: nn.Module, call: LayerCall) -> Tensor | None:
        """Returns one layer's output, or None to leave the layer to `step.attend`."""
        return None


def anchor_of(owner: object) -> Tensor:
    """Returns a tensor with a weak reference to the object, which an op cannot take as it is."""
    anchor = torch.empty(0, device="cpu")
    anchor.attnspec_owner = weakref.ref(owner)  # type: ignore[attr-defined]
    return anchor


def anchored(anchor: Any) -> Any:
    """Returns the object of an anchor, or None within the graph that made the anchor."""
    return anchor.attnspec_owner() if hasattr(anchor, "attnspec_owner") else None


class _Innermost:
    """Holds a thread's innermost open context. Dynamo loses writes to a thread-local, but not to this."""

    def __init__(self) -> None:
        self.context: ForwardContext | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.innermost = _Innermost()


_thread = _Thread()


def open_context(module: nn.Module) -> ForwardContext:
    """Returns a new context for a call of the module, which is the innermost from now on."""
    close_context(module, None)  # an earlier call may have been cut short where no wrapper saw it
    context = ForwardContext(module, _thread.innermost.context)
    _thread.innermost.context = context
    return context


def close_context(module: nn.Module, output: Any) -> Any:
    """Closes the module's context, if it is open, and returns the output. None says that the call failed."""
    innermost = _thread.innermost
    while innermost.context is not None and _is_open(module):
        context = innermost.context
        innermost.context = context.outer
        if context.module is module:
            return context.finish(output)
        context.finish(None)
    return output


def current_step() -> Step | PlainStep | None:
    """Returns the step of the body whose layers this thread is running, if there is one."""
    context = _thread.innermost.context
    return None if context is None else context.step


def _is_open(module: nn.Module) -> bool:
    context = _thread.innermost.context
    while context is not None and context.module is not module:
        context = context.outer
    return context is not None


def install_hooks(
    module: nn.Module, before: Function, after: Function, is_first: bool
) -> list[RemovableHandle]:
    """Registers `before(module, args, kwargs)` and `after(module, args, kwargs, output)` for every call.

    `before` opens a context and may return other arguments. `after` closes it, and its `output` is None if
    the call raised. With `is_first`, `before` runs ahead of the hooks that the module has.
    """
    vars(module)[_ENTRY] = Entry(type(module), before, after)
    wrapper: Any = type(module).forward
    hooked_forward = vars(module).get(compat.HOOKED_FORWARD.name)
    if getattr(hooked_forward, "__func__", None) is wrapper.__wrapped__:
        vars(module)[compat.HOOKED_FORWARD.name] = wrapper.__get__(module)
    return [
        module.register_forward_pre_hook(before, with_kwargs=True, prepend=is_first),
        module.register_forward_hook(after, with_kwargs=True, always_call=True),
    ]


def uninstall(module: nn.Module) -> None:
    """Undoes `install_hooks` and `keep_step`, but for the hooks' handles, which the caller removes."""
    close_context(module, None)
    vars(module).pop(_ENTRY, None)
    checkpoint: Any = vars(module).get(compat.CHECKPOINT_FUNCTION.name)
    if getattr(checkpoint, "func", None) is under_one_step:
        setattr(module, compat.CHECKPOINT_FUNCTION.name, checkpoint.args[0])


class Entry:
    """A module's two hooks, for the wrappers. Making one wraps the module's class, so unpickling does too."""

    def __init__(self, module_class: type[nn.Module], before: Function, after: Function) -> None:
        self.module_class = module_class
        self.before = before
        self.after = after
        for name, wrap in ("__call__", _wrap_call), ("forward", _wrap_forward):
            method = getattr(module_class, name)
            # The mark is the wrapper itself, since another library's wrapper would copy a plain True.
            if getattr(method, _IS_WRAPPER, None) is not method:
                wrapper = functools.wraps(method)(wrap(method))
                setattr(wrapper, _IS_WRAPPER, wrapper)
                setattr(module_class, name, wrapper)

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("hf entry", self.module_class, self.before, self.after)


def _wrap_call(call: Function) -> Function:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _ENTRY not in module.__dict__:
            return call(module, *args, **kwargs)
        if type(kwargs.get("attnspec_inputs")) is dict:
            # FSDP's hook comes before ours, and casts the floats in any dict to the weights' type.
            kwargs["attnspec_inputs"] = UserDict(kwargs["attnspec_inputs"])
        try:
            return call(module, *args, **kwargs)
        finally:
            close_context(module, None)  # it is closed already, unless Ctrl-C has skipped the hook

    return __call__


def _wrap_forward(stock_forward: Function) -> Function:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        entry = module.__dict__.get(_ENTRY)
        if entry is None or _is_open(module):  # it has no pattern, or torch has run the hook
            return stock_forward(module, *args, **kwargs)
        try:
            args, kwargs = entry.before(module, args, kwargs) or (args, kwargs)
            return entry.after(module, args, kwargs, stock_forward(module, *args, **kwargs))
        finally:
            close_context(module, None)

    return forward


def keep_step(layer: nn.Module) -> None:
    """Makes gradient checkpointing run the layer again in the context that it first ran in.

    Layers of text need none of this: their step reaches them among their arguments, which are replayed.
    """
    checkpoint = layer.__dict__.get(compat.CHECKPOINT_FUNCTION.name)
    if checkpoint is None:
        compat.require("gradient checkpointing of images or sound", compat.CHECKPOINT_FUNCTION)
    elif getattr(checkpoint, "func", None) is not under_one_step:
        setattr(layer, compat.CHECKPOINT_FUNCTION.name, functools.partial(under_one_step, checkpoint))


@stored.StorableFunction
def under_one_step(checkpoint: Function, layer: Function, *args: Any, **kwargs: Any) -> Any:
    """Returns `checkpoint(layer, …)`, whose second run in the backward pass finds the present step."""
    return checkpoint(functools.partial(_run_in, _thread.innermost.context, layer), *args, **kwargs)


def _run_in(context: ForwardContext | None, layer: Function, *args: Any, **kwargs: Any) -> Any:
    innermost = _thread.innermost
    previous = innermost.context
    if previous is context:  # Dynamo allows no change of state within a checkpoint
        return layer(*args, **kwargs)
    innermost.context = context
    try:
        return layer(*args, **kwargs)
    finally:
        innermost.context = previous
