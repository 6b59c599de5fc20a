"""The PyTorch modules that a layout compiles to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from attnspec import cached, op, stored, transforms
from attnspec.backends.lse import whole_lse
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer, as_layout, cycled
from attnspec.runtime import dispatch, plans, sdpa, tracing
from attnspec.runtime.batch import PreparedBatch, as_tensor, sequence_ids, shared_padding
from attnspec.runtime.cache import Cache
from attnspec.runtime.call import Call, Pattern, pattern_of, read_call


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over all the parts' keys, which must be disjoint. It has gradients.

    Each log-sum-exp has its output's shape without the last axis. Where it is -inf the output is not read.
    """
    outs, lses = list(outs), list(lses)
    shapes = [tuple(x.shape) for x in outs], [tuple(x.shape) for x in lses]
    if not outs or shapes != ([shapes[0][0]] * len(outs), [shapes[0][0][:-1]] * len(outs)):
        raise ValueError(
            f"got outputs of {shapes[0]} and log-sum-exps of {shapes[1]}; expected one or more outputs of "
            "one shape, each with a log-sum-exp of that shape less its last axis"
        )
    dtype = reduce(torch.promote_types, [x.dtype for x in outs])
    stacked = torch.stack(lses)
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    outs = [out.masked_fill((lse == -torch.inf)[..., None], 0) for out, lse in zip(outs, lses, strict=True)]
    unseen = (stacked == -torch.inf).all(0)
    stacked = stacked.masked_fill(unseen, 0)  # else such a row's weights and gradients would be NaN
    # Not `logsumexp`, whose gradient gives each part a weight of 1 where all are near -1e9.
    top = stacked.detach().amax(0)
    shifted = stacked - top
    lse = top + shifted.logsumexp(0)
    weights = shifted.softmax(0)[..., None]
    total = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:], strict=True):
        total = total.addcmul(out, weight)
    return total.to(dtype), lse.masked_fill(unseen, -torch.inf)


@stored.storable
class Attention(nn.Module):
    """One layer. It has no parameters; one without attention only keeps its place."""

    def __init__(self, layer: Layer, backend: str = "auto") -> None:
        super().__init__()
        dispatch.check_backend(backend)
        self.backend = backend
        self._adopt(Pattern(layer))

    def _adopt(self, pattern: Pattern) -> None:
        self.pattern = pattern
        numbers = {pattern.layer.number, pattern.traced_number}
        self._last_plans = [plans.keep_last(pattern.text, number) for number in numbers]

    @property
    def layer(self) -> Layer:
        return self.pattern.layer

    # A checkpoint holds the pattern as text, whose meaning is fixed, and none of the IR's classes.
    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: x for name, x in super().__getstate__().items() if name not in ("pattern", "_last_plans")
        }
        return state | {"text": self.pattern.text, "number": self.layer.number}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: x for name, x in state.items() if name not in ("text", "number")})
        self._adopt(pattern_of(state["text"], state["number"]))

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
        query_mask: Tensor | None = None,
        query_document_ids: Tensor | None = None,
        inputs: Mapping[str, Tensor] | None = None,
        batch: PreparedBatch | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: bool = False,
        cache: Cache | None = None,
    ) -> Any:
        """The output (batch, heads, queries, value_dim), and with `return_lse` the log-sum-exp too."""

        def read() -> Call:
            return read_call(
                self.pattern,
                self.backend,
                q,
                k,
                v,
                attention_mask=attention_mask,
                document_ids=document_ids,
                query_mask=query_mask,
                query_document_ids=query_document_ids,
                inputs=inputs,
                batch=batch,
                scale=scale,
                softcap=softcap,
                sink_logits=sink_logits,
                dropout_p=dropout_p,
                training=self.training,
                cached=cache is not None,
            )

        if cache is not None:
            out, lse = cached.attend(cache, self.pattern, read)
        elif tracing.is_transformed():
            out, lse = tracing.outside_graph(transforms.attend, read())
        else:
            call = read()
            if not return_lse and sdpa.may_attend(call):
                if (fused := sdpa.attend(call)) is not None:
                    return fused
                # With the backend named, the op does not ask SDPA again.
                call = call._replace(backend_name=dispatch.fastest(call.q.device, call.q.dtype, q.shape[3]))
            out, lse = op.attend(call)
        return (out, whole_lse(lse)) if return_lse else out


@stored.storable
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
    return module_of(pattern, backend).forward(q, k, v, **keywords)


def module_of(pattern: Layout | Layer | str, backend: str) -> Attention:
    """Returns the module that serves single calls of that layer, under `torch.compile` too."""
    if torch.compiler.is_compiling():
        from attnspec.runtime.dynamo import made_once

        return made_once(_module, pattern, backend)
    return _cached_module(pattern, backend)


def _module(pattern: Layout | Layer | str, backend: str) -> Attention:
    module = Attention(as_layer(pattern), backend)
    module._last_plans = []  # it outlives its caller, so it may keep no plan
    return module


_cached_module = lru_cache(maxsize=256)(_module)


_INSTEAD = {
    **dict.fromkeys(("document_ids", "query_document_ids", "batch"), "the cu_seqlens give the documents"),
    **dict.fromkeys(("causal", "window_size", "alibi_slopes"), "the pattern says that"),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k", "deterministic"), "leave it out"),
    **dict.fromkeys(("seqused_q", "seqused_k"), "query_mask and attention_mask say which tokens are real"),
    "softmax_scale": "write scale",
    "return_attn_probs": "return_lse gives the log-sum-exp",
}


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Layout | Layer | str,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    **keywords: Any,
) -> Any:
    """Attention on (tokens, heads, head_dim) tensors. Sequence `s` has tokens `cu_seqlens[s]` up to the next.

    It takes the keywords of `attention`, for a batch of one row. The log-sum-exp is (tokens, heads).
    """
    if not all(isinstance(x, Tensor) and x.ndim == 3 for x in (q, k, v)):
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (q, k, v)]
        raise ValueError(f"got q, k and v of {found}; expected tensors of (tokens, heads, head_dim)")
    if name := next((name for name in keywords if name in _INSTEAD), None):
        raise TypeError(f"varlen takes no {name}: {_INSTEAD[name]}")
    if keywords.get("cache") is not None:
        raise ValueError("varlen takes no cache: call a layer with the new tokens and their document_ids")
    starts = as_tensor(cu_seqlens_q), as_tensor(cu_seqlens_k)
    if starts[0] is None or starts[1] is None:
        raise TypeError("varlen needs cu_seqlens_q and cu_seqlens_k: for self-attention, pass one twice")
    query_ids, key_ids = sequence_ids(*starts, q.shape[0], k.shape[0])
    module = module_of(pattern, keywords.pop("backend", "auto"))
    mask = keywords.get("attention_mask")
    if mask is not None and keywords.get("query_mask") is None and not module.layer.cross:
        # Queries that have ids of their own would all count as real, and so move to other positions.
        keywords["query_mask"] = shared_padding(as_tensor(mask), query_ids, key_ids)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    results = module.forward(q, k, v, query_document_ids=query_ids, document_ids=key_ids, **keywords)
    if isinstance(results, tuple):
        return tuple(x[0].transpose(0, 1).contiguous() for x in results)
    return results[0].transpose(0, 1).contiguous()
