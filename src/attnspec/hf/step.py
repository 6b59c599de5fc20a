"""One call of a model. It travels to the layers in the mask's place, so a checkpointed layer keeps it."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from attnspec.blocks.inputs import read_by
from attnspec.hf.streaming import StreamingStep
from attnspec.module import Stack
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.cache import Cache


@dataclass(frozen=True, eq=False)
class Step:
    stacks: Sequence[Stack]  # the layout; for StreamingLLM, its windows and then its sinks
    causal: bool
    caches: Sequence[Cache] | None  # one for each stack
    start: int  # cached tokens
    positions: Tensor  # of the new tokens in their documents, -1 for padding: (batch or 1, new tokens)
    batch: PreparedBatch  # the new tokens' padding, documents and inputs
    tables: Mapping[str, Tensor]  # the other inputs: of scores, and of links
    streaming: StreamingStep | None
    arguments: frozenset[str]  # the model hands the caller's keywords down to each layer

    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        """Layer `number`'s output, (batch, heads, new tokens, value size)."""
        count = self.positions.shape[1]
        if q.shape[2] != count or k.shape[2] != count:
            raise ValueError(
                f"layer {number} has {q.shape[2]} queries and {k.shape[2]} keys for {count} new tokens: "
                "a model that adds keys of its own is not supported"
            )
        if self.caches is not None and cached_tokens(self.caches[0], number) != self.start:
            raise ValueError(
                f"layer {number} runs twice in a call, or not in every call: pass use_cache=False"
            )
        inputs = read_by(self.stacks[0][number].pattern, self.tables)
        if inputs:  # a model may span devices
            inputs = {name: x.to(q.device) if x.is_floating_point() else x for name, x in inputs.items()}
        layers = [
            partial(stack[number].forward, cache=cache, batch=self.batch, inputs=inputs)
            for stack, cache in zip(self.stacks, self.caches or (None, None), strict=False)
        ]
        if self.streaming is not None:
            return self.streaming.attend(layers, number, q, k, v, **scoring)
        return layers[0](q, k, v, **scoring)


def cached_tokens(cache: Cache, number: int) -> int:
    """What layer `number` has taken so far. Within a call, layers differ."""
    return cache.states[number].length if number in cache.states else 0


class _Running(threading.local):
    step: Step | None = None


running = _Running()


def expect_step(mask: object) -> Step:
    if not isinstance(mask, Step):
        raise ValueError(
            "attnspec's attention was reached without the call's padding and cache. Call the model that "
            "attnspec.hf.apply was given as model(...); one that makes attention masks of its own is not "
            "supported"
        )
    return mask
