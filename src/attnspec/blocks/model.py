"""The module that `attnspec.build` returns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from attnspec.backends import arguments
from attnspec.blocks import mamba
from attnspec.blocks.block import AttentionBlock, MambaBlock, new_norm
from attnspec.blocks.history import History
from attnspec.blocks.positions import Count
from attnspec.blocks.rotary import Rotation
from attnspec.blocks.sizes import Sizes
from attnspec.compiler.batch import read_batch
from attnspec.compiler.layout import Layout
from attnspec.module import Stack
from attnspec.runtime import dispatch
from attnspec.runtime.cache import Cache
from attnspec.sharding.stack import ShardedStack


class BlocksCache(Cache):
    """The layers' states, and under a number that no layer has, the count of each row's tokens."""

    COUNT = -1

    def __init__(self, layout: Layout, rollback: int) -> None:
        super().__init__(layout, rollback)
        self.layout = layout
        self.has_documents = False

    def count(self, hidden: Tensor, has_documents: bool) -> History:
        """The count so far, once it is sure that `hidden` can follow what the cache holds."""
        if len({state.length for state in self.states.values()} | {self._counted}) > 1:
            raise ValueError("an earlier call failed after some layers had cached it: start a new cache")
        if not self._counted:
            self.states.clear()
            self.has_documents = has_documents
            return History(Count.start(len(hidden), hidden.device), self.depth)
        history = cast(History, self.states[self.COUNT])
        if history.batch_size != len(hidden):
            raise ValueError(f"got a batch of {len(hidden)}; the cache holds {history.batch_size} rows")
        if has_documents and not self.has_documents:
            raise ValueError("got document_ids, but the cached tokens came without: give them from the start")
        return history

    def keep_count(self, history: History, count: Count) -> None:
        length = count.tokens.shape[1]
        kept = range(max(length - self.depth - 1, 0), length)
        history.advance(length, [tuple(part[:, slot, None].clone() for part in count) for slot in kept])
        self.states[self.COUNT] = history

    def mamba(self, number: int, block: nn.Module, hidden: Tensor) -> History:
        if number not in self.states:
            self.states[number] = History(mamba.empty_state(block.mixer, hidden), self.depth)
        return cast(History, self.states[number])

    @property
    def _counted(self) -> int:
        return self.states[self.COUNT].length if self.COUNT in self.states else 0


class Blocks(nn.Module):
    """`blocks` and a last `norm` hold the weights; `stack` holds the compiled layers."""

    def __init__(
        self, stack: Stack, sizes: Sizes, rotary: Sequence[bool], rotary_base: float, dropout_p: float
    ) -> None:
        super().__init__()
        layout = stack.layout
        self.rotary = tuple(on and not layer.is_mamba for on, layer in zip(rotary, layout, strict=True))
        if any(self.rotary) and sizes.head_dim % 2:
            raise ValueError(f"the head size is {sizes.head_dim}; rotary positions need an even one")
        if not 0 < rotary_base < math.inf:
            raise ValueError(f"rotary_base is {rotary_base}; expected a positive number")
        arguments.check_dropout(dropout_p)
        self.sizes, self.rotary_base, self.dropout_p = sizes, rotary_base, dropout_p
        self.stack = stack
        self.blocks = nn.ModuleList(
            MambaBlock(sizes) if layer.is_mamba else AttentionBlock(sizes, layer.options.sink_logits)
            for layer in layout
        )
        self.norm = new_norm(sizes)

    def new_cache(self, rollback: int = 0) -> Cache:
        """An empty cache of keys, values and Mamba states, which can take back up to `rollback` tokens."""
        return BlocksCache(self.stack.layout, rollback)

    def forward(
        self,
        hidden: Tensor,
        *,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        inputs: Mapping[str, Tensor] | None = None,
        cache: Cache | None = None,
        sharded: ShardedStack | None = None,
    ) -> Tensor:
        """Hidden states of the same shape, zero at padding. The keywords mean what they do for a layer.

        With `sharded = attnspec.context_parallel(model.stack, n)`, `hidden` is this rank's share.
        """
        if sharded is None:
            self._check_hidden(hidden)
            rows, length = hidden.shape[:2]
        else:
            with sharded.agreement("the model"):
                self._check_hidden(hidden)
                if sharded.layout != self.stack.layout or cache is not None:
                    raise ValueError("sharded must come from this model's stack, and takes no cache")
                if hidden.shape[1] != len(sharded.positions):
                    raise ValueError(
                        f"got {hidden.shape[1]} tokens; expected this rank's {len(sharded.positions)}, "
                        "as in hidden[:, sharded.positions]"
                    )
            rows, length = len(hidden), sharded.n
            attention_mask, document_ids = sharded.whole(rows, attention_mask, document_ids)
        mask = _per_token("attention_mask", attention_mask, (rows, length), hidden.device)
        ids = _per_token("document_ids", document_ids, (rows, length), hidden.device)
        if cache is not None or self.stack[0].layer.is_mamba:
            self._check_early(hidden, mask, ids, inputs)
        cache = self._own(cache) if hidden.numel() else None
        history = None if cache is None else cache.count(hidden, ids is not None)

        real = None if mask is None else mask != 0
        start = Count.start(1, hidden.device) if history is None else Count(*history.latest)
        count = start.onward(length, real, None if ids is None else ids.long())
        positions = count.tokens - 1 if real is None else (count.tokens - 1).where(real, -1)
        if sharded is not None:
            positions = positions[:, sharded.positions]
        if real is not None:  # padding may hold NaN, which would reach the weights' gradients
            hidden = hidden.masked_fill(positions[..., None] < 0, 0)
        rotation = None
        if any(self.rotary):
            rotation = Rotation.at(positions, self.sizes.head_dim, self.rotary_base, hidden.dtype)
        is_plain = mask is None and ids is None and cache is None
        call = {"attention_mask": mask, "document_ids": ids, "inputs": inputs, "cache": cache}

        layers: Iterable[Any] = self.stack if sharded is None else sharded
        for block, layer, rotary in zip(self.blocks, layers, self.rotary, strict=True):
            if layer.layer.is_mamba:
                state = None if cache is None else cache.mamba(layer.layer.number, block, hidden)
                hidden = block(hidden, None if is_plain else positions.expand(rows, -1), state)
            else:
                attend = partial(layer, dropout_p=self.dropout_p if self.training else 0.0, **call)
                hidden = block(hidden, attend, rotation if rotary else None)
        if cache is not None and history is not None:
            cache.keep_count(history, count)
        return self.norm(hidden)

    def _check_hidden(self, hidden: Tensor) -> None:
        if not isinstance(hidden, Tensor):
            raise TypeError(f"got a {type(hidden).__name__}; expected a tensor of hidden states")
        if hidden.ndim != 3 or hidden.shape[2] != self.sizes.d_model or not hidden.is_floating_point():
            raise ValueError(
                f"got {tuple(hidden.shape)} of {hidden.dtype}; expected floating-point hidden states, "
                f"(batch, length, {self.sizes.d_model})"
            )

    def _check_early(
        self, hidden: Tensor, mask: Tensor | None, ids: Tensor | None, inputs: Mapping[str, Tensor] | None
    ) -> None:
        """What attention would refuse, before a Mamba layer uses it or any layer caches it."""
        if mask is None and ids is None and not inputs and not self.stack[0].layer.inputs:
            return
        arrays = {name: dispatch.to_numpy(torch.as_tensor(x)) for name, x in dict(inputs or {}).items()}
        for layer in {layer.input_names: layer for layer in self.stack.layout}.values():
            read_batch(
                layer,
                hidden.shape[1],
                heads=self.sizes.heads,
                batch_size=len(hidden),
                attention_mask=dispatch.to_numpy(mask),
                document_ids=dispatch.to_numpy(ids),
                inputs=arrays,
            )

    def _own(self, cache: Cache | None) -> BlocksCache | None:
        if cache is not None and not (isinstance(cache, BlocksCache) and cache.layout == self.stack.layout):
            raise ValueError("this cache is not from this model: use model.new_cache()")
        return cache


def _per_token(name: str, value: Any, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if value is None:
        return None
    tensor = torch.as_tensor(value, device=device)
    if tensor.shape != shape and tensor.shape != (1, shape[1]):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (batch, length) = {shape}")
    return tensor
