"""An attention processor that runs the model's own, and takes over its call of PyTorch's attention.

Each family projects, normalizes, rotates and joins its tokens in its own way, and all end in that one call.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from diffusers import AttentionBackendName
from diffusers.hooks._helpers import AttentionProcessorRegistry
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from attnspec.diffusers.calls import Calls
from attnspec.diffusers.layer import ImageLayer, Place

# The attribute of an attention module that holds its `Patterned`, and of a model that holds its `Patch`.
ATTRIBUTE = "attnspec"


class Patterned(NamedTuple):
    """An attention module's pattern. It lies on the module, since diffusers swaps and saves processors."""

    layer: ImageLayer
    calls: Calls


def wrap(own: Any, old_layer: ImageLayer | None = None) -> PatternProcessor:
    """Returns a processor that runs `own` under the pattern of whichever module calls it.

    Pickles of release 0.2 pass `old_layer`, which `patch.restore` moves to the module.
    """
    return _class_for(own.__class__)(own, old_layer)


def unwrap(processor: Any) -> Any:
    return processor.own if isinstance(processor, PatternProcessor) else processor


@cache
def _class_for(own: Any) -> type[PatternProcessor]:
    """diffusers picks a processor's keywords by its signature, and how to skip its layer by its class."""

    class StandIn(PatternProcessor):
        @wraps(own.__call__, assigned=())
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.run(*args, **kwargs)

    # diffusers' messages print the class.
    StandIn.__module__ = own.__module__
    StandIn.__qualname__ = own.__qualname__
    with suppress(ValueError):  # diffusers cannot skip the layers of every class of processor
        AttentionProcessorRegistry.register(StandIn, AttentionProcessorRegistry.get(own))
    return StandIn


class PatternProcessor:
    """Stands in for a processor, whose attributes can be read and set through it."""

    def __init__(self, own: Any, old_layer: ImageLayer | None) -> None:
        native = own
        if hasattr(own, "_attention_backend"):
            native = copy.copy(own)
            native._attention_backend = AttentionBackendName.NATIVE
        parameters = list(inspect.signature(own).parameters)
        vars(self).update(own=own, old_layer=old_layer, _native=native, _parameters=parameters)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as `__deepcopy__`, which would copy the processor without this
            raise AttributeError(name)
        return getattr(self.own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.own, name, value)
        if name != "_attention_backend":
            setattr(self._native, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self.own,)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        module, image = given[self._parameters[0]], given[self._parameters[1]]
        patterned = getattr(module, ATTRIBUTE, None)
        if patterned is None:
            return self.own(*args, **kwargs)
        text = given.get("encoder_hidden_states")
        mode = _TakeOverAttention(module, patterned, image, None if _is_same(text, image) else text)
        with mode:
            output = self._native(*args, **kwargs)
        if not mode.has_seen_attention and not mode.has_skipped_attention():
            raise ValueError(
                f"{patterned.layer.name}'s {type(self.own).__name__} does not call "
                "scaled_dot_product_attention, so it cannot take a pattern"
            )
        return output


def _is_same(text: object, image: Tensor) -> bool:
    """Some models pass the image as the text too, to mean self-attention. A hook may have copied either."""
    if text is image:
        return True
    if torch.compiler.is_compiling() or not isinstance(text, Tensor):
        return False
    return text.shape == image.shape and torch.equal(text, image)


class _TakeOverAttention(TorchFunctionMode):
    """One call of a processor. `image` holds the text too, if the model has joined them already."""

    def __init__(self, module: nn.Module, patterned: Patterned, image: Tensor, text: Tensor | None) -> None:
        super().__init__()
        self.module = module
        self.layer = patterned.layer
        self.calls = patterned.calls
        self.rows = image.shape[0]
        self.own_tokens = image.shape[1] if image.ndim == 3 else None
        self.has_text = text is not None
        self.text_tokens = text.shape[-2] if isinstance(text, Tensor) else None
        must_follow = self.layer.order.seen is None or self.text_tokens == self.own_tokens
        self.from_text = [text] if self.has_text and must_follow else []
        self.rows_done = 0
        self.has_joined = False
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
        """Whether the processor made values and no queries, as some do for perturbed-attention guidance."""
        # A projection that is quantized while the other is not may run unseen.
        are_alike = type(self._weight("to_q")) is type(self._weight("to_v"))
        return are_alike and self.has_values and not self.has_queries

    def _weight(self, projection: str) -> Tensor | None:
        return getattr(getattr(self.module, projection, None), "weight", None)

    def _follow_text(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        """Finds on which side of the image the text is joined. Sizes cannot tell, as both may be equal."""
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
        queries, keys = query.shape[-2], key.shape[-2]
        is_cross = not self.has_joined and queries == self.own_tokens and keys == self.text_tokens
        if not is_cross:
            if is_causal or queries != keys:
                kind = "causally" if is_causal else f"with {queries:,} queries to {keys:,} keys"
                raise ValueError(f"{self.layer.name} attends {kind}; a pattern needs plain self-attention")
            place = Place(self.own_tokens if self.has_text else None, self.rows, self.rows_done)
            self.rows_done += query.shape[0]
            attn_mask = _PatternAsMask(self.layer, self.calls, place, attn_mask)  # type: ignore[assignment]
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


class _PatternAsMask:
    """Takes over the call of PyTorch's attention that it is passed to.

    PyTorch asks it only after every active mode. So a mode that changes attention, as perturbed-attention
    guidance does, acts as it does without a pattern.
    """

    def __init__(self, layer: ImageLayer, calls: Calls, place: Place, mask: Tensor | None) -> None:
        self.layer = layer
        self.calls = calls
        self.place = place
        self.mask = mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Tensor:
        query, key, value, self, dropout_p, _ = args
        return self.layer.attend(
            query, key, value, self.mask, self.place, self.calls, scale=kwargs["scale"], dropout_p=dropout_p
        )
