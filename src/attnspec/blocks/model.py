"""The module that `attnspec.build` returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.backends import arguments
from attnspec.backends.links import check_table
from attnspec.backends.upload import to_device
from attnspec.blocks.block import AttentionBlock, MambaBlock, new_norm
from attnspec.blocks.cache import BuiltCache
from attnspec.blocks.inputs import read_by, split_inputs
from attnspec.blocks.rotary import Rotation
from attnspec.blocks.sizes import Sizes
from attnspec.compiler.batch import read_arrays
from attnspec.compiler.inputs import CallSizes, check_shape
from attnspec.module import Stack
from attnspec.runtime.batch import PreparedBatch, by_name, read_keywords
from attnspec.runtime.cache import Cache
from attnspec.runtime.tracing import outside_graph
from attnspec.sharding.stack import ShardedStack

Tables = Mapping[str, Tensor]  # the inputs that are not in the batch: of scores, and of links


@stored.storable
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
        return BuiltCache(self.stack.layout, rollback)

    def forward(
        self,
        hidden: Tensor,
        *,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        inputs: Mapping[str, Tensor] | None = None,
        batch: PreparedBatch | None = None,
        cache: Cache | None = None,
        sharded: ShardedStack | None = None,
    ) -> Tensor:
        """Hidden states of the same shape, zero at padding. The keywords mean what they do for a layer.

        With `sharded = attnspec.context_parallel(model.stack, n)`, `hidden` is this rank's share.
        """
        read = partial(self._read, batch, attention_mask, document_ids, inputs)
        if sharded is not None:
            batch, tables, positions = outside_graph(self._agree, hidden, read, sharded, cache)
            return self._run(hidden, batch, tables, positions, sharded, None)
        self._check_hidden(hidden)
        batch, tables = read()
        if cache is not None and not (isinstance(cache, BuiltCache) and cache.layout == self.stack.layout):
            raise ValueError("this cache is not from this model: use model.new_cache()")
        if cache is not None or (self.stack[0].layer.is_mamba and not torch.compiler.is_compiling()):
            self._check_arrays(hidden, batch, tables, None if cache is None else cache.length)
        if cache is not None and hidden.numel():
            return outside_graph(self._run_cached, hidden, batch, tables, cache)
        is_plain = batch.attention_mask is None and batch.document_ids is None
        positions = None if is_plain else batch.positions(*hidden.shape[:2])
        return self._run(hidden, batch, tables, positions, self.stack, None)

    def _read(
        self, batch: PreparedBatch | None, attention_mask: Any, document_ids: Any, inputs: Any
    ) -> tuple[PreparedBatch, Tables]:
        shared, tables = split_inputs(
            self.stack, inputs, batch.inputs if isinstance(batch, PreparedBatch) else {}
        )
        return read_keywords(batch, by_name(attention_mask, document_ids), shared), tables

    def _run_cached(self, hidden: Tensor, batch: PreparedBatch, tables: Tables, cache: BuiltCache) -> Tensor:
        positions, last_tokens = cache.number(batch, *hidden.shape[:2])
        try:
            cache.last_tokens.advance(hidden.shape[1], last_tokens)
            return self._run(hidden, batch, tables, positions, self.stack, cache)
        except BaseException:
            cache.failure = "a call of the model"
            raise

    def _run(
        self,
        hidden: Tensor,
        batch: PreparedBatch,
        tables: Tables,
        positions: Tensor | None,
        layers: Iterable[Any],
        cache: BuiltCache | None,
    ) -> Tensor:
        """`positions` is (batch or 1, length), with -1 at padding; None if each row is one whole document."""
        rotation = None
        if positions is not None:
            positions = to_device(positions, hidden.device).expand(len(hidden), -1)
        if positions is not None and batch.attention_mask is not None:
            hidden = hidden.masked_fill(positions[..., None] < 0, 0)  # NaN there would reach the weights
        if any(self.rotary):
            at = torch.arange(hidden.shape[1], device=hidden.device)[None] if positions is None else positions
            rotation = Rotation.at(at, self.sizes.head_dim, self.rotary_base, hidden.dtype)
        for block, module, layer, rotary in zip(self.blocks, self.stack, layers, self.rotary, strict=True):
            if layer.layer.is_mamba:
                state = None if cache is None else cache.mamba(layer.layer.number, block, hidden)
                hidden = block(hidden, positions, state)
            else:
                dropout_p = self.dropout_p if self.training else 0.0
                inputs = read_by(module.pattern, tables)
                attend = partial(layer, batch=batch, inputs=inputs, cache=cache, dropout_p=dropout_p)
                hidden = block(hidden, attend, rotation if rotary else None)
        return self.norm(hidden)

    def _check_hidden(self, hidden: Tensor) -> None:
        if not isinstance(hidden, Tensor):
            raise TypeError(f"got a {type(hidden).__name__}; expected a tensor of hidden states")
        if hidden.ndim != 3 or hidden.shape[2] != self.sizes.d_model or not hidden.is_floating_point():
            raise ValueError(
                f"got {tuple(hidden.shape)} of {hidden.dtype}; expected floating-point hidden states, "
                f"(batch, length, {self.sizes.d_model})"
            )

    def _agree(
        self,
        hidden: Tensor,
        read: Callable[[], tuple[PreparedBatch, Tables]],
        sharded: ShardedStack,
        cache: Cache | None,
    ) -> tuple[PreparedBatch, Tables, Tensor]:
        """The arrays and this rank's positions. If one rank's arguments are bad, every rank raises."""
        with sharded.agreement("the model"):
            self._check_hidden(hidden)
            batch, tables = read()
            if sharded.layout != self.stack.layout or cache is not None:
                raise ValueError("sharded must come from this model's stack, and takes no cache")
            if hidden.shape[1] != len(sharded.positions):
                raise ValueError(
                    f"got {hidden.shape[1]} tokens; expected this rank's {len(sharded.positions)}, "
                    "as in hidden[:, sharded.positions]"
                )
        return batch, tables, sharded.positions_in_documents(batch, len(hidden))

    def _check_arrays(self, hidden: Tensor, batch: PreparedBatch, tables: Tables, cached: int | None) -> None:
        """What attention would refuse, before a Mamba layer runs or any layer caches the call."""
        (rows, count, _), heads = hidden.shape, self.sizes.heads
        sizes = CallSizes(rows, heads, count, (cached or 0) + count, self.sizes.kv_heads, cached is not None)
        keywords, given = batch.keywords(list(batch.inputs)), {**batch.inputs, **tables}
        patterns = (module.pattern for module in self.stack if module.pattern.inputs)
        keywords |= {"heads": heads, "batch_size": rows, "cached": cached, "for_kernels": True}
        for pattern in {tuple(pattern.inputs.items()): pattern for pattern in patterns}.values():
            read_arrays(pattern.layer, count, **keywords)
            for name in pattern.link_inputs:
                check_table(name, given[name], hidden.new_empty(rows, heads, 0))
            for name, axes in pattern.input_axes.items():
                if name in tables or not pattern.inputs[name].is_per_token:
                    check_shape(name, axes, given[name].shape, sizes)
