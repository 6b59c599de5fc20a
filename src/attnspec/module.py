"""The PyTorch modules that a layout compiles to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from attnspec import op
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer, as_layout, cycled
from attnspec.runtime import dispatch, sdpa
from attnspec.runtime.cache import Cache
from attnspec.runtime.call import Call, read_call


class Attention(nn.Module):
    """One layer. It has no parameters; a `mamba` layer only keeps its place."""

    def __init__(self, layer: Layer, backend: str = "auto") -> None:
        super().__init__()
        dispatch.check_backend(backend)
        self.backend = backend
        self.text = str(Layout((layer,)))
        self._adopt(layer)

    def _adopt(self, layer: Layer) -> None:
        self.layer = layer
        self.input_names = layer.input_names
        self._uses_random = layer.uses_random
        self._plain = sdpa.plainness(layer)

    # A checkpoint holds the pattern as text, whose meaning is fixed, and none of the IR's classes.
    def __getstate__(self) -> dict[str, Any]:
        derived = ("layer", "input_names", "_uses_random", "_plain")
        state = {name: value for name, value in super().__getstate__().items() if name not in derived}
        return state | {"number": self.layer.number}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "number"})
        self._adopt(replace(as_layout(self.text)[0], number=state["number"]))

    def extra_repr(self) -> str:
        return f"{self.layer}, backend={self.backend!r}"

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        inputs: Mapping[str, Tensor] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: bool = False,
        cache: Cache | None = None,
    ) -> Any:
        """The output (batch, heads, queries, value_dim), and with `return_lse` the log-sum-exp too."""
        call = read_call(
            self, q, k, v, attention_mask, document_ids, inputs, scale, softcap, sink_logits, dropout_p
        )
        if cache is not None:
            out, lse = self._attend_cached(call, cache)
        elif self.backend == "auto" and not return_lse and sdpa.suits(self._plain, call):
            return sdpa.attend(self._plain, call)
        else:
            out, lse = self._attend(call)
        return (out, lse) if return_lse else out

    def _attend(self, call: Call) -> tuple[Tensor, Tensor]:
        q, k, v, mask, ids, inputs, sinks, scale, softcap, dropout_p, backend = call
        seed = op.draw_seed(q.device) if dropout_p else None
        # Layers that differ in nothing but their number can then share one compiled graph.
        number = 0 if torch.compiler.is_compiling() and not self._uses_random else self.layer.number
        tensors = (q, k, v, sinks, seed, mask, ids, list(inputs.values()))
        return op.attend(*tensors, self.text, number, backend, scale, softcap, dropout_p)

    def _attend_cached(self, call: Call, cache: Cache) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            from attnspec.runtime.tracing import outside_graph

            return outside_graph(cache.attend, self.text, self.layer.number, call, self._attend)
        if not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__}; expected one from stack.new_cache()")
        return cache.attend(self.text, self.layer.number, call, self._attend)


class Stack(nn.ModuleList):
    """One `Attention` for each layer of a layout."""

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Any: ...
        def __iter__(self) -> Iterator[Attention]: ...

    @property
    def layout(self) -> Layout:
        return Layout(tuple(module.layer for module in self))

    def new_cache(self, rollback: int = 0) -> Cache:
        """An empty KV cache, which can take back up to `rollback` tokens."""
        return Cache(self.layout, rollback)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a stack is not called whole: call a layer of it, as in stack[0](q, k, v)")


def compile(
    layout: Layout | Layer | str, backend: str | Sequence[str] = "auto", layers: int | None = None
) -> Stack:
    """A module for each layer. `layers` cycles the listed layers to that depth, as `layers N` does."""
    layout = as_layout(layout) if layers is None else cycled(layout, layers)
    names = [backend] * len(layout) if isinstance(backend, str) else list(backend)
    if len(names) != len(layout):
        raise ValueError(
            f"got {len(names)} backends for {len(layout)} layers; expected one name, or one a layer"
        )
    return Stack(Attention(layer, name) for layer, name in zip(layout, names, strict=True))


def attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Layout | Layer | str, *, backend: str = "auto", **keywords: Any
) -> Any:
    """One layer, one call. It takes the keywords of `Attention.forward`, and always applies `dropout_p`."""
    if torch.compiler.is_compiling():
        from attnspec.runtime.tracing import made_once

        return made_once(_module, pattern, backend).forward(q, k, v, **keywords)
    return _cached_module(pattern, backend).forward(q, k, v, **keywords)


def _module(pattern: Layout | Layer | str, backend: str) -> Attention:
    return Attention(as_layer(pattern), backend)


_cached_module = lru_cache(maxsize=256)(_module)
