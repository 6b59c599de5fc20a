"""Catches an attention module's call of PyTorch's attention, and hands it to the pattern (`layer.py`).

In diffusers, an attention module holds the weights, and its **processor** holds the code. Each family's
projects, normalizes, rotates and joins its tokens in its own way, but all end in a call of
`scaled_dot_product_attention`. So a `PatternProcessor` runs the model's own processor under a
`TorchFunctionMode`, which sees every torch function that it calls, and takes over just that one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from attnspec import stored
from attnspec.diffusers import compat
from attnspec.diffusers.latents import CallHistory
from attnspec.diffusers.layer import AttentionSite, ImageLayer

# The attribute that holds an attention module's `ModulePatch`, and a model's `patch.ModelPatch`.
ATTRIBUTE = "attnspec"

Processor = Callable[..., Any]  # diffusers' processors have no common base class


@stored.storable
class ModulePatch(NamedTuple):
    """An attention module's pattern. It lies on the module, since diffusers swaps and saves processors."""

    layer: ImageLayer
    calls: CallHistory


def stand_in_for(original: Processor) -> PatternProcessor:
    """Returns a processor that runs the original under the pattern of whichever module calls it."""
    original_class: type = original.__class__
    return _stand_in_class(original_class)(original)


def original_of(processor: Processor) -> Processor:
    """Undoes `stand_in_for`. Any other processor is returned as it is."""
    return processor.original if isinstance(processor, PatternProcessor) else processor


@cache
def _stand_in_class(original: Any) -> type[PatternProcessor]:
    """Returns a class of stand-ins that looks to diffusers like that class of processors."""

    class StandIn(PatternProcessor):
        # A module passes only the keywords that are in its processor's signature.
        @wraps(original.__call__, assigned=())
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.run(*args, **kwargs)

    # diffusers' messages print the class.
    StandIn.__module__ = original.__module__
    StandIn.__qualname__ = original.__qualname__
    compat.skip_layers_alike(StandIn, original)
    return StandIn


class PatternProcessor:
    """Stands in for a processor, whose attributes can be read and set through it."""

    def __init__(self, original: Processor) -> None:
        # Through `vars`, since `__setattr__` would pass these on.
        vars(self).update(
            original=original,
            _native=compat.with_native_backend(original),
            _parameters=list(inspect.signature(original).parameters),
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as `__deepcopy__`, which would copy the processor without this
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)
        if name != compat.ATTENTION_BACKEND.name:
            setattr(self._native, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("diffusers processor", self.original)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the processor. Its first arguments are the attention module and the image's tokens."""
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        module = arguments[self._parameters[0]]
        image = arguments[self._parameters[1]]
        patch = getattr(module, ATTRIBUTE, None)
        if patch is None:
            return self.original(*args, **kwargs)
        text = arguments.get("encoder_hidden_states")
        mode = _TakeOverAttention(module, patch, image, None if _is_same(text, image) else text)
        with mode:
            output = self._native(*args, **kwargs)
        if not mode.has_seen_attention and not mode.has_skipped_attention():
            raise ValueError(
                f"{patch.layer.name}'s {type(self.original).__name__} does not call "
                "scaled_dot_product_attention, so it cannot take a pattern"
            )
        return output


def _is_same(text: object, image: Tensor) -> bool:
    """Returns whether the model has passed the image as the text too, which means self-attention."""
    if text is image:
        return True
    if torch.compiler.is_compiling() or not isinstance(text, Tensor):
        return False
    return text.shape == image.shape and torch.equal(text, image)  # a hook may have copied either


class _TakeOverAttention(TorchFunctionMode):
    """Watches one call of a processor. `image` holds the text too, if the model has joined them already."""

    def __init__(self, module: nn.Module, patch: ModulePatch, image: Tensor, text: Tensor | None) -> None:
        super().__init__()
        self.module = module
        self.layer = patch.layer
        self.calls = patch.calls
        self.rows = image.shape[0]
        self.image_tokens = image.shape[1] if image.ndim == 3 else None
        self.has_text = text is not None
        self.text_tokens = text.shape[-2] if isinstance(text, Tensor) else None
        # The text is followed until its side is known. With as many tokens as the image it always is, as
        # sizes then cannot tell attention over both from cross-attention.
        must_follow = self.layer.order.seen is None or self.text_tokens == self.image_tokens
        self.from_text = [text] if self.has_text and must_follow else []  # it, and what was made of it
        self.rows_done = 0
        self.has_joined = False  # whether the text has been seen to join the image
        self.has_queries = False
        self.has_values = False
        self.has_seen_attention = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            self.has_seen_attention = True
            return self._attend(*args, **kwargs or {})
        if func is Tensor.unflatten:  # Dynamo cannot trace the method from a mode
            func = torch.unflatten
        if func is linear and len(args) > 1 and not self.has_queries:
            self.has_queries = args[1] is self._weight("to_q")
            self.has_values = self.has_values or args[1] is self._weight("to_v")
        result = func(*args, **kwargs or {})
        if self.from_text:
            self._follow_text(func, args, result)
        return result

    def has_skipped_attention(self) -> bool:
        """Returns whether the processor made values and no queries, as some do to perturb attention."""
        # A projection that is quantized while the other is not may run unseen.
        are_alike = type(self._weight("to_q")) is type(self._weight("to_v"))
        return are_alike and self.has_values and not self.has_queries

    def _weight(self, projection: str) -> Tensor | None:
        return getattr(getattr(self.module, projection, None), "weight", None)

    def _follow_text(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        """Traces the text through one function, to find on which side `torch.cat` joins it to the image."""
        parts = args[0] if func is torch.cat and args else args
        are_text = [any(part is known for known in self.from_text) for part in parts]
        if func is torch.cat and are_text in ([True, False], [False, True]):
            self.layer.order.see("first" if are_text[0] else "last")
            self.has_joined = True
            self.from_text = []
        elif any(are_text):
            results = result if isinstance(result, tuple | list) else [result]
            # Not the text's sizes: equal small integers are one object, so the image's would pass for them.
            self.from_text.extend(part for part in results if isinstance(part, Tensor))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Stands for `scaled_dot_product_attention`. Cross-attention to the text goes through unchanged."""
        queries = query.shape[-2]
        keys = key.shape[-2]
        is_cross = not self.has_joined and queries == self.image_tokens and keys == self.text_tokens
        if not is_cross:
            if is_causal or queries != keys:
                kind = "causally" if is_causal else f"with {queries:,} queries to {keys:,} keys"
                raise ValueError(f"{self.layer.name} attends {kind}; a pattern needs plain self-attention")
            site = AttentionSite(self.image_tokens if self.has_text else None, self.rows, self.rows_done)
            self.rows_done += query.shape[0]
            attend = partial(self.layer.attend, mask=attn_mask, site=site, calls=self.calls)
            attn_mask = _PatternAsMask(attend)  # type: ignore[assignment]
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


class _PatternAsMask:
    """Is passed to PyTorch's attention in place of the mask, and then runs the pattern instead.

    PyTorch asks an argument's `__torch_function__` only after every active mode. So a mode that changes
    attention, as perturbed-attention guidance does, acts as it does without a pattern.
    """

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Tensor:
        query, key, value, self, dropout_p, _ = args  # as `_TakeOverAttention._attend` passed them
        return self.attend(query, key, value, scale=kwargs["scale"], dropout_p=dropout_p)
