"""Attention as users call it: `compile` and its modules, and the functions `attention`, `varlen` and `merge`.

`Attention.forward` checks its arguments into a `Call` (`runtime/call.py`), and then picks a route: cached.py
with a cache, transforms.py under `torch.func`, `runtime/sdpa.py` for a plain call, and otherwise op.py.
weights.py adds the attention weights, for a call that asks for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from attnspec import cached, op, stored, transforms, weights
from attnspec.backends import registry
from attnspec.backends.lse import whole_lse
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer, as_layout, cycled
from attnspec.runtime import plans, repeats, sdpa, tracing
from attnspec.runtime.batch import Array, PreparedBatch, as_tensor, sequence_ids, shared_padding
from attnspec.runtime.cache import Cache, files
from attnspec.runtime.call import Keywords, Pattern, WantedWeights, pattern_of, read_call


@stored.storable
class Attention(nn.Module):
    """One layer of a layout, in the place of `scaled_dot_product_attention`. `compile` makes them.

    It has no parameters. A layer without attention, such as `mamba`, only keeps its place in the stack.
    """

    def __init__(self, layer: Layer, backend: str = "auto") -> None:
        super().__init__()
        registry.check_backend(backend)
        self.backend = backend
        self._adopt(Pattern(layer))

    def _adopt(self, pattern: Pattern) -> None:
        self.pattern = pattern
        # These keep the layer's last plan alive. A compiled graph may call it under another number.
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
        attention_mask: Array | None = None,
        document_ids: Array | None = None,
        query_mask: Array | None = None,
        query_document_ids: Array | None = None,
        parents: Array | None = None,
        inputs: Mapping[str, Array] | None = None,
        batch: PreparedBatch | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: bool = False,
        return_weights: bool = False,
        return_mass: bool = False,
        cache: Cache | None = None,
    ) -> Any:
        """Returns the output, (batch, heads, queries, value_dim), or a tuple with what else is asked for.

        Args:
            q: (batch, heads, queries, head_dim), with any strides.
            k: (batch, kv_heads, length, head_dim). `kv_heads` divides `heads`.
            v: (batch, kv_heads, length, value_dim). All three have one floating dtype and one device.
            attention_mask: (batch, length): 1 for a real token, 0 for padding.
            document_ids: (batch, length) integers: each change starts a document.
            query_mask: (batch, queries): the queries' own padding.
            query_document_ids: (batch, queries): the queries' own documents.
            parents: (batch, length), in the place of `document_ids`: the slot of each token's parent, or -1
                for a root. A token then gives what it would on its own path from the root, alone. With a
                cache, roots follow the cached tokens, and `Cache.keep` must come next.
            inputs: A tensor for each `input` that the layer reads. A floating one gets a gradient.
            batch: The masks, ids and integer inputs from `attnspec.prepare`, in place of those keywords.
            scale: The factor of q·k; by default `head_dim ** -0.5`. If the file gives one, they must agree.
            softcap: Scores become `softcap * tanh(score / softcap)`. The same rule holds.
            sink_logits: (heads,): a logit that joins each softmax, and has no value.
            dropout_p: The probability of dropping a weight. A layer in eval mode drops none.
            return_lse: Also return the log-sum-exp, (batch, heads, queries). It is differentiable.
            return_weights: Then also the softmax before dropout, (batch, heads, queries, keys), in q's dtype.
                It is 0 where a pair is not seen. With a cache, `keys` counts all the tokens so far.
            return_mass: Then also each key's weights summed over the queries, (batch, heads, keys), in the
                log-sum-exp's dtype. That takes no memory for each pair. Both are differentiable.
            cache: From `Stack.new_cache`. Then q, k, v and the arrays have the new tokens only.

        Raises:
            ValueError: If the arguments do not fit each other, the pattern or the backend.
            TypeError: If an argument is of the wrong type.

        With equal scores, each query gets the mean of the values that it sees:

        >>> layer = compile("local(2)")[0]
        >>> zeros, v = torch.zeros(1, 1, 4, 1), torch.tensor([2.0, 4, 6, 8]).view(1, 1, 4, 1)
        >>> layer(zeros, zeros, v, document_ids=torch.tensor([[0, 0, 1, 1]])).flatten()
        tensor([2., 3., 6., 7.])
        """
        keywords = Keywords(
            attention_mask,
            document_ids,
            query_mask,
            query_document_ids,
            parents,
            inputs,
            batch,
            scale,
            softcap,
            sink_logits,
            dropout_p,
        )
        return self._attend(q, k, v, keywords, cache, return_lse, return_weights, return_mass)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keywords: Keywords,
        cache: Cache | None,
        return_lse: bool,
        return_weights: bool,
        return_mass: bool,
    ) -> Tensor | tuple[Tensor, ...]:
        """Reads the call, and sends it down the route that fits."""
        signature = None
        if not (return_lse or return_weights or return_mass):
            signature = repeats.signature(self.pattern, self.backend, q, k, v, keywords)
        if signature is not None and cache is None and (repeat := plans.repeats.get(signature)):
            return repeat(q, k, v)
        if signature is not None and isinstance(cache, Cache):
            repeated = cache.repeat(self.pattern, signature, q, k, v, keywords)
            if repeated is not None:
                return repeated
        wanted: WantedWeights = "each" if return_weights else "summed" if return_mass else None
        read = partial(
            read_call,
            self.pattern,
            self.backend,
            q,
            k,
            v,
            keywords,
            self.training,
            cache is not None,
            wanted,
            signature,
        )
        if wanted is not None:
            out, lse, by_key = (
                weights.attend(read()) if cache is None else cached.attend(cache, self.pattern, read)
            )
            results = [out, whole_lse(lse)] if return_lse else [out]
            if return_weights:
                results.append(by_key.to(out.dtype))
            if return_mass:
                results.append(by_key.sum(2) if return_weights else by_key[:, :, 0])
            return tuple(results)
        if cache is not None:
            out, lse = cached.attend(cache, self.pattern, read)
        elif tracing.is_transformed():
            out, lse = tracing.outside_graph(transforms.attend, read())
        else:
            call = read()
            if not return_lse and sdpa.may_attend(call):
                fused = sdpa.attend(call)
                if fused is not None:
                    return fused
                if sdpa.is_plain(call):  # SDPA may take the next such call
                    call = call._replace(signature=None)
                # With the backend named, the op does not ask SDPA again.
                call = call._replace(backend_name=registry.fastest(call.q.device, call.q.dtype, q.shape[3]))
            out, lse = op.attend(call)
        return (out, whole_lse(lse)) if return_lse else out


@stored.storable
class Stack(nn.ModuleList):
    """A list with one `Attention` for each layer of a layout. `compile` makes it; call its layers one by one.

    >>> stack = compile("local(64); global")
    >>> [str(module.layer) for module in stack]
    ['local(64)', 'global']
    >>> stack.new_cache().length
    0
    """

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Any: ...
        def __iter__(self) -> Iterator[Attention]: ...

    @property
    def layout(self) -> Layout:
        return Layout(tuple(module.layer for module in self))

    def new_cache(self, rollback: int = 0) -> Cache:
        """Returns an empty KV cache for all the layers, which can take back up to `rollback` tokens.

        Raises:
            ValueError: If the layers are bidirectional or cross layers, or `rollback` is negative.
        """
        return Cache(self.layout, rollback)

    def load_cache(self, path: files.FilePath, device: files.Device = None) -> Cache:
        """Returns the cache that `Cache.save` wrote, on `device` or else where it was. It runs no code.

        Raises:
            ValueError: If the file is damaged, or has the cache of another pattern.
            OSError: If it cannot be read.

        >>> import tempfile
        >>> stack = compile("local(4)")
        >>> cache, x = stack.new_cache(), torch.randn(1, 2, 10, 8)
        >>> _ = stack[0](x, x, x, cache=cache)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     cache.save(f"{folder}/prompt.safetensors")
        ...     stack.load_cache(f"{folder}/prompt.safetensors").length
        10
        """
        return self.new_cache().load(path, device)

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a stack is not called whole: call a layer of it, as in stack[0](q, k, v)")


def compile(
    layout: Layout | Layer | str, backend: str | Sequence[str] = "auto", layers: int | None = None
) -> Stack:
    """Returns a `Stack`: a module for each layer of the layout. Plans are made later, at the first calls.

    Args:
        layout: A parsed layout, one layer, or the text of a pattern file.
        backend: "auto", "cpu", "triton", "blocksparse" or "reference"; or one such name for each layer.
        layers: Cycles the listed layers to this depth, as the statement `layers N` does.

    Raises:
        PatternError: If the text does not parse.
        ValueError: If a backend is unknown, or there is not one for each layer.

    >>> stack = compile("local(16); global", layers=4)
    >>> x = torch.randn(1, 2, 100, 8)
    >>> len(stack), stack[2](x, x, x).shape
    (4, torch.Size([1, 2, 100, 8]))
    """
    layout = as_layout(layout) if layers is None else cycled(layout, layers)
    names = [backend] * len(layout) if isinstance(backend, str) else list(backend)
    if len(names) != len(layout):
        raise ValueError(
            f"got {len(names)} backends for {len(layout)} layers; expected one name, or one a layer"
        )
    return Stack(Attention(layer, name) for layer, name in zip(layout, names, strict=True))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Layout | Layer | str,
    *,
    backend: str = "auto",
    attention_mask: Array | None = None,
    document_ids: Array | None = None,
    query_mask: Array | None = None,
    query_document_ids: Array | None = None,
    parents: Array | None = None,
    inputs: Mapping[str, Array] | None = None,
    batch: PreparedBatch | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    return_weights: bool = False,
    return_mass: bool = False,
    cache: Cache | None = None,
) -> Any:
    """Returns the output of one layer for one call, or a tuple of it and what else is asked for.

    `pattern` is a layer, or a layout or text with one layer, and `backend` is as for `compile`. The other
    arguments, the shapes and the errors are those of `Attention.forward`, but `dropout_p` always applies.

    >>> zeros, v = torch.zeros(1, 1, 4, 1), torch.tensor([2.0, 4, 6, 8]).view(1, 1, 4, 1)
    >>> attention(zeros, zeros, v, "local(1) | sinks(1)").flatten()
    tensor([2., 3., 4., 5.])
    """
    keywords = Keywords(
        attention_mask,
        document_ids,
        query_mask,
        query_document_ids,
        parents,
        inputs,
        batch,
        scale,
        softcap,
        sink_logits,
        dropout_p,
    )
    return module_for(pattern, backend)._attend(
        q, k, v, keywords, cache, return_lse, return_weights, return_mass
    )


def module_for(pattern: Layout | Layer | str, backend: str) -> Attention:
    """Returns the module that serves single calls of that layer, under `torch.compile` too."""
    if torch.compiler.is_compiling():
        from attnspec.runtime.dynamo import made_once

        return made_once(_module, pattern, backend)
    return _cached_module(pattern, backend)


def _module(pattern: Layout | Layer | str, backend: str) -> Attention:
    """Returns a new module for single calls."""
    module = Attention(as_layer(pattern), backend)
    module._last_plans = []  # it outlives its caller, so it may keep no plan
    return module


_cached_module = lru_cache(maxsize=256)(_module)


# Keywords that `varlen` does not take, and what it says of each.
_INSTEAD = {
    **dict.fromkeys(("document_ids", "query_document_ids", "batch"), "the cu_seqlens give the documents"),
    "parents": "call attnspec.attention, with a root for each sequence",
    **dict.fromkeys(("causal", "window_size", "alibi_slopes"), "the pattern says that"),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k", "deterministic"), "leave it out"),
    **dict.fromkeys(("seqused_q", "seqused_k"), "query_mask and attention_mask say which tokens are real"),
    "softmax_scale": "write scale",
    "return_attn_probs": "write return_lse or return_weights",
}


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Layout | Layer | str,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    backend: str = "auto",
    attention_mask: Array | None = None,
    query_mask: Array | None = None,
    inputs: Mapping[str, Array] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    return_weights: bool = False,
    return_mass: bool = False,
    **refused: object,
) -> Any:
    """Returns attention on sequences of any lengths that lie end to end, as FlashAttention takes them.

    q, k, v and the output are (tokens, heads, head_dim). The log-sum-exp and the mass are (tokens, heads),
    and the weights (queries, heads, keys). Sequence `s` has the tokens from `cu_seqlens[s]` up to
    `cu_seqlens[s + 1]`. The keywords are those of `attention`, for a batch of one row.

    Raises:
        ValueError: If the `cu_seqlens` do not rise from 0 to the number of tokens, or as `attention` does.
        TypeError: For any other keyword. For one of FlashAttention's, it says what to write instead.

    >>> zeros, v = torch.zeros(4, 1, 1), torch.tensor([2.0, 4, 6, 8]).view(4, 1, 1)
    >>> varlen(zeros, zeros, v, "global", [0, 3, 4], [0, 3, 4]).flatten()
    tensor([2., 3., 4., 8.])
    """
    if not all(isinstance(x, Tensor) and x.ndim == 3 for x in (q, k, v)):
        shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (q, k, v)]
        raise ValueError(f"got q, k and v of {shapes}; expected tensors of (tokens, heads, head_dim)")
    _refuse_keywords(refused)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError("varlen needs cu_seqlens_q and cu_seqlens_k: for self-attention, pass one twice")
    query_ids, key_ids = sequence_ids(
        as_tensor(cu_seqlens_q), as_tensor(cu_seqlens_k), q.shape[0], k.shape[0]
    )
    module = module_for(pattern, backend)
    if attention_mask is not None and query_mask is None and not module.layer.cross:
        # Queries that have ids of their own would all count as real, and so move to other positions.
        query_mask = shared_padding(as_tensor(attention_mask), query_ids, key_ids)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    results = module.forward(
        q,
        k,
        v,
        document_ids=key_ids,
        query_document_ids=query_ids,
        attention_mask=attention_mask,
        query_mask=query_mask,
        inputs=inputs,
        scale=scale,
        softcap=softcap,
        sink_logits=sink_logits,
        dropout_p=dropout_p,
        return_lse=return_lse,
        return_weights=return_weights,
        return_mass=return_mass,
    )
    if isinstance(results, tuple):
        return tuple(x[0].transpose(0, 1).contiguous() for x in results)
    return results[0].transpose(0, 1).contiguous()


def _refuse_keywords(keywords: Mapping[str, object]) -> None:
    """Raises for the keywords that `varlen` does not have. `cache=None` says nothing, and passes."""
    for name, value in keywords.items():
        if name in _INSTEAD:
            raise TypeError(f"varlen takes no {name}: {_INSTEAD[name]}")
        if name != "cache":
            raise TypeError(f"varlen() got an unexpected keyword argument {name!r}")
        if value is not None:
            raise ValueError("varlen takes no cache: call a layer with the new tokens and their document_ids")


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp over all keys, from those over disjoint parts of the keys.

    It has gradients. (The cache and the backends merge in place, without them, in `backends/lse.py`.)

    Args:
        outs: Each part's output, all of one shape.
        lses: Each part's log-sum-exp, of that shape less its last axis. Where it is -inf, its output is
            not read.

    Raises:
        ValueError: If there is no part, or the shapes do not fit.

    A part with three times the weight of another:

    >>> out, lse = merge(torch.tensor([[0.0], [4.0]]), torch.tensor([1.0, 3.0]).log())
    >>> round(out.item(), 3), round(lse.exp().item(), 3)
    (3.0, 4.0)
    """
    outs, lses = list(outs), list(lses)
    out_shapes = [tuple(out.shape) for out in outs]
    lse_shapes = [tuple(lse.shape) for lse in lses]
    count = len(outs)
    if not outs or out_shapes != [out_shapes[0]] * count or lse_shapes != [out_shapes[0][:-1]] * count:
        raise ValueError(
            f"got outputs of {out_shapes} and log-sum-exps of {lse_shapes}; expected one or more outputs of "
            "one shape, each with a log-sum-exp of that shape less its last axis"
        )
    dtype = reduce(torch.promote_types, [out.dtype for out in outs])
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
