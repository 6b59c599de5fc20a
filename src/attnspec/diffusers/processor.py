"""An attention processor that runs the model's own, and takes over its call of PyTorch's attention.

Each family projects, normalizes, rotates and joins its tokens in its own way, and all end in that one call.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from diffusers import AttentionBackendName
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from attnspec.diffusers.layer import ImageLayer


def wrap(own: Any, layer: ImageLayer) -> PatternProcessor:
    return _class_for(own.__class__)(own, layer)


@cache
def _class_for(own: Any) -> type[PatternProcessor]:
    """An attention module drops the keywords that are not in the signature of its processor's `__call__`."""

    class Patterned(PatternProcessor):
        @wraps(own.__call__, assigned=())
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.run(*args, **kwargs)

    return Patterned


class PatternProcessor:
    def __init__(self, own: Any, layer: ImageLayer) -> None:
        self.own = own
        self.layer = layer
        self._native = copy.copy(own)
        if hasattr(own, "_attention_backend"):
            self._native._attention_backend = AttentionBackendName.NATIVE
        self._parameters = list(inspect.signature(own.__call__).parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self.own, self.layer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        image, text = given[self._parameters[1]], given.get("encoder_hidden_states")
        mode = _TakeOverAttention(self.layer, image, None if text is image else text)
        with mode:
            output = self._native(*args, **kwargs)
        if not mode.has_seen_attention:
            raise ValueError(
                f"{self.layer.name}'s {type(self.own).__name__} does not call scaled_dot_product_attention, "
                "so it cannot take a pattern"
            )
        return output


class _TakeOverAttention(TorchFunctionMode):
    """One call of a processor. `image` holds the text too, if the model has joined them already."""

    def __init__(self, layer: ImageLayer, image: Tensor, text: Tensor | None) -> None:
        super().__init__()
        self.layer = layer
        self.own_tokens = image.shape[1] if image.ndim == 3 else None
        self.has_text = text is not None
        self.text_tokens = text.shape[-2] if isinstance(text, Tensor) else None
        self.from_text = [text] if self.has_text and layer.order.seen is None else []
        self.has_seen_attention = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            self.has_seen_attention = True
            return self._attend(*args, **kwargs or {})
        if func is Tensor.unflatten:  # Dynamo cannot trace the method from a mode
            func = torch.unflatten
        result = func(*args, **kwargs or {})
        if self.from_text:
            self._follow_text(func, args, result)
        return result

    def _follow_text(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        """Finds on which side of the image the text is joined. Sizes cannot tell, as both may be equal."""
        parts = args[0] if func is torch.cat and args else args
        are_text = [any(part is known for known in self.from_text) for part in parts]
        if func is torch.cat and are_text in ([True, False], [False, True]):
            self.layer.order.see("first" if are_text[0] else "last")
            self.from_text = []
        elif any(are_text):
            self.from_text.extend(result if isinstance(result, tuple) else [result])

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
        if self.has_text and queries == self.own_tokens and keys == self.text_tokens:  # cross-attention
            return scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if is_causal or queries != keys:
            kind = "causally" if is_causal else f"with {queries:,} queries to {keys:,} keys"
            raise ValueError(f"{self.layer.name} attends {kind}; a pattern needs plain self-attention")
        image_tokens = self.own_tokens if self.has_text else None
        return self.layer.attend(query, key, value, attn_mask, image_tokens, scale=scale, dropout_p=dropout_p)
