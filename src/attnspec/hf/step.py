"""One call of a model's layers. It travels to them in the mask's place, so a checkpointed layer keeps it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from attnspec.backends.upload import to_device
from attnspec.blocks.inputs import read_by
from attnspec.compiler.batch import Bools
from attnspec.hf import alibi
from attnspec.hf.adapters import tensor_parallel
from attnspec.hf.adapters.streaming import StreamingStep
from attnspec.hf.adapters.tensor_parallel import RankHeads
from attnspec.hf.patches import ADVICE
from attnspec.module import Attention, Stack
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.cache import Cache
from attnspec.runtime.tracing import outside_graph

KEYWORD = "attnspec_step"  # it goes down as a keyword too, for layers that get no mask, or one of their own

Record = TypeVar("Record")


def _opaque(record: type[Record]) -> type[Record]:
    """Hides that a class is a dataclass: FSDP copies any among a layer's arguments, and casts its floats."""
    delattr(record, "__dataclass_fields__")
    return record


@_opaque
@dataclass(eq=False)
class Step:
    """For self-attention over text."""

    stacks: Sequence[Stack]  # the layout; for StreamingLLM, its windows and then its sinks
    causal: bool
    caches: Sequence[Cache] | None  # one for each stack
    start: int  # cached tokens
    count: int  # new ones
    real: Bools | None  # which of both are no padding; None for all, and under a tracer
    batch: PreparedBatch  # the new tokens' padding, documents and inputs
    tables: Mapping[str, Tensor]  # the other inputs: of scores, and of links
    streaming: StreamingStep | None
    arguments: frozenset[str]  # the model hands the caller's keywords down to each layer
    cross: PlainStep | None = None
    calls: int = 0  # so far, of modules that layers share
    span_input: str | None = None  # the input that the model's masks fill in
    typed: int | None = None  # how many token types the caller gave
    to_cache: tuple[Tensor, Tensor] | None = None  # what the running layer gave the cache
    latents: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    expanded: set[int] = field(default_factory=set)  # latent layers that cache keys and values instead
    recorded: list[tuple[Any, ...]] | None = None  # the layers' calls, for a cache that is filled later

    def attend(
        self,
        number: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        own: Mapping[str, Tensor] | None = None,
        heads: RankHeads | None = None,
        **scoring: Any,
    ) -> Tensor:
        """Layer `number`'s output, (batch, heads, new tokens, value size). `own` are the model's inputs.

        `heads` says which heads q has, if tensor parallelism has given others to other ranks.
        """
        if q.shape[2] != self.count or k.shape[2] != self.count:
            raise ValueError(
                f"layer {number} has {q.shape[2]} queries and {k.shape[2]} keys for {self.count} new tokens: "
                "a model that adds keys of its own is not supported"
            )
        if self.caches is not None and cached_tokens(self.caches[0], number) != self.start:
            raise ValueError(
                f"layer {number} runs twice in a call, or not in every call: pass use_cache=False"
            )
        if self.recorded is not None:
            self.recorded.append((number, q.shape[1], k.detach(), v.detach(), own, heads, scoring))
        layers = []
        for stack, cache in zip(self.stacks, self.caches or (None, None), strict=False):
            if cache is not None and heads is not None and heads.first is not None and not self.start:
                outside_graph(_expect_heads, cache, stack, number, heads.first)
            layer = _bind(stack[number], q, heads, self.batch, self.tables, own or {})
            layers.append(partial(layer, cache=cache))
        if self.streaming is not None:
            return self.streaming.attend(layers, number, q, k, v, **scoring)
        return layers[0](q, k, v, **scoring)

    def links(self, columns: Tensor) -> Tensor:
        """An indexer's picks as a table of links. It counts columns, and a pattern counts real tokens."""
        is_valid = (columns >= 0) & (columns < self.start + self.count)
        real = self.batch.attention_mask if self.real is None else torch.from_numpy(self.real)
        if real is not None:
            real = to_device(real, columns.device, torch.bool).expand(len(columns), -1)
            positions = torch.where(real, real.cumsum(1) - 1, -1).to(columns.dtype)
            columns = positions.gather(1, (columns * is_valid).flatten(1).long()).view(columns.shape)
        table = torch.where(is_valid, columns, -1)
        return table[:, None] if table.ndim == 3 else table


@_opaque
@dataclass(eq=False)
class PlainStep:
    """For cross-attention, and for images and sound. It has no cache, and the mask has the padding."""

    stack: Stack
    inputs: Mapping[str, Tensor]
    arguments: frozenset[str]
    query_mask: Tensor | None = None
    calls: int = 0

    def attend(
        self,
        number: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        padding: Tensor | None,
        heads: RankHeads | None = None,
        **scoring: Any,
    ) -> Tensor:
        layer, count = self.stack[number].layer, k.shape[2]
        if layer.grid and not layer.cross and not 0 <= count - layer.grid.end < layer.grid.shape[-1]:
            raise ValueError(
                f"layer {number} has {count} keys, but `{layer.grid}` ends at {layer.grid.end}: {ADVICE}"
            )
        attend = _bind(self.stack[number], q, heads, None, self.inputs, {})
        return attend(q, k, v, attention_mask=padding, query_mask=self.query_mask, **scoring)


@_opaque
@dataclass(eq=False)
class Mask:
    """What a model gets in place of any other mask than its text layers' own.

    If a model around those layers makes their masks, it gets this too: their call has not begun.
    """

    step: Step | PlainStep | None
    padding: Tensor | None
    request: dict[str, Any]  # the other arguments of transformers' mask interface
    ndim = 4  # as a finished mask's


def cached_tokens(cache: Cache, number: int) -> int:
    """What layer `number` has taken so far. Within a call, layers differ."""
    return cache.states[number].length if number in cache.states else 0


def _bind(
    attention: Attention,
    q: Tensor,
    heads: RankHeads | None,
    batch: PreparedBatch | None,
    tables: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
) -> Callable[..., Any]:
    """Returns the layer for q's heads, with its batch and inputs. The model made `own` for those heads."""
    inputs = read_by(attention.pattern, tables) or {}
    if (attention.layer.options.alibi and heads is not None) or alibi.SLOPES in attention.layer.inputs:
        inputs[alibi.SLOPES] = alibi.slopes(q.shape[1] if heads is None else heads.total, q)
    arrays: dict[str, Any] = {"batch": batch}
    if heads is not None and heads.first is None:
        tensor_parallel.check_heads_are_alike(attention, heads, inputs)
    elif heads is not None and heads.first is not None:
        layer = tensor_parallel.rank_layer(attention, heads.first)
        if batch is not None and batch.inputs:  # these may have an axis of heads too
            inputs |= read_by(attention.pattern, batch.inputs) or {}
            arrays = dict(batch.arrays)
        attention = layer.attention
        inputs = tensor_parallel.cut_inputs(layer, heads, inputs)
    inputs |= read_by(attention.pattern, own) or {}
    # A model may span devices.
    inputs = {name: x.to(q.device) if x.is_floating_point() else x for name, x in inputs.items()}
    return partial(attention, inputs=inputs or None, **arrays)


def _expect_heads(cache: Cache, stack: Stack, number: int, first: int) -> None:
    """Tells a new cache the patterns of a rank's heads, for a layer and for those that read its keys."""
    for attention in stack:
        if number in (attention.layer.number, attention.layer.model.kv_from):
            cache.replace_layer(tensor_parallel.rank_layer(attention, first).attention.layer)


@dataclass
class Running:
    """What one thread's call of a model has under way."""

    step: Step | PlainStep | None = None
    head_arguments: Mapping[str, Any] = field(default_factory=dict)  # those that the layers may not be passed
    open_modules: tuple[nn.Module, ...] = ()  # those whose calls are under way, and have run their hooks
    cache: Any = None
    checkpointing_paused: Sequence[Any] = ()
    deferred: Any = None  # under torch.compile: the call whose cache is filled later
    observer: Callable[..., None] | None = None  # hears of each attention call in `apply`'s trial


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running = Running()  # an object of its own, as Dynamo loses writes to a thread-local


_thread = _Thread()


def running() -> Running:
    return _thread.running


NO_STEP = (
    "attnspec's attention was reached without the call's padding and cache. Call the model that "
    "attnspec.hf.apply was given, and not one of its layers"
)


def expect_step(mask: object) -> Step:
    if not isinstance(mask, Step):
        raise ValueError(NO_STEP)
    return mask
