"""`attnspec.build`, the `BuiltModel` that it returns, and that model's cache.

The model has a block of `layers.py` for each layer of a pattern. It reads a call's padding, documents and
inputs once, into a `PreparedBatch` that all layers share. The **tables** are the inputs that stay out of that
batch (`split_inputs`). It also works out the **positions** that rotary embeddings and Mamba need: a token's
position counts the real tokens before it in its document.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.backends import rules
from attnspec.backends.links import check_table
from attnspec.backends.upload import to_device
from attnspec.blocks.layers import AttentionBlock, BlockSizes, MambaBlock, Rotation, new_norm
from attnspec.compiler.batch import Arrays, Ints, LastTokens, check_takes_trees, number_tokens, read_arrays
from attnspec.compiler.inputs import CallSizes, check_shape
from attnspec.compiler.layout import Layer, Layout, Model
from attnspec.module import Stack, compile
from attnspec.runtime.batch import PreparedBatch, by_name, read_keywords
from attnspec.runtime.cache import MODEL_CALL, Cache, History, State, Transaction, files
from attnspec.runtime.call import read_by, split_inputs
from attnspec.runtime.tracing import outside_graph
from attnspec.sharding.stack import ShardedStack

if TYPE_CHECKING:
    from attnspec.blocks.mamba import ResettableMambaMixer

Tables = Mapping[str, Tensor]

_LAST_TOKENS = -1  # its key among a cache's states: a number that no layer has


def build(
    layout: Layout | Layer | str,
    d_model: int | None = None,
    heads: int | None = None,
    *,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    d_ff: int | None = None,
    rotary: bool | Sequence[bool] = True,
    rotary_base: float = 10_000.0,
    dropout_p: float = 0.0,
    backend: str | Sequence[str] = "auto",
    layers: int | None = None,
) -> BuiltModel:
    """Returns a trainable model with a Llama-style block for each layer, and no embedding or head.

    It takes hidden states of (batch, length, d_model), and returns the same shape.

    Args:
        layout: A pattern's text, or what `attnspec.parse` or `attnspec.load` returns.
        d_model: The width. The default is that of the file's `model` line, as for the next three.
        heads: The number of query heads.
        kv_heads: The number of KV heads, which must divide `heads`. With none in the file, `heads`.
        head_dim: The size of a head. With none in the file, `d_model / heads`.
        d_ff: The MLP's inner width, by default `4 * d_model`.
        rotary: Whether q and k get rotary positions: one switch, or one for each layer.
        rotary_base: The base of the rotary frequencies.
        dropout_p: Attention dropout, in training mode.
        backend: As for `attnspec.compile`.
        layers: As for `attnspec.compile`.

    Raises:
        ValueError: If a size is missing or does not fit the others, or if the file has what these blocks
            lack: `cross`, a `mixer`, an indexer, latent or shared keys, or layers of several sizes.
        ImportError: If the file has a `mamba` layer, and transformers is not installed.

    >>> model = build("local(4); global", d_model=16, heads=2)
    >>> model(torch.randn(1, 10, 16)).shape
    torch.Size([1, 10, 16])
    """
    stack = compile(layout, backend, layers)
    if stack.layout.cross:
        raise ValueError("build's blocks attend within one sequence, and a `cross` file has two: use compile")
    sizes = _common_sizes(stack.layout, d_model, heads, kv_heads, head_dim, d_ff)
    switches = list(rotary) if isinstance(rotary, Sequence) else [rotary] * len(stack)
    if len(switches) != len(stack) or any(switch not in (True, False) for switch in switches):
        raise ValueError(f"rotary is {rotary!r}; expected True, False, or a list of {len(stack)} of them")
    return BuiltModel(stack, sizes, switches, rotary_base, dropout_p)


def _common_sizes(layout: Layout, *requested: int | None) -> BlockSizes:
    """Returns the sizes of every block. `requested` has `build`'s arguments, in the order of `BlockSizes`."""
    for layer in layout:
        if layer.mixer:
            raise ValueError(
                f"build cannot make layer {layer.number}: `mixer` only describes another model's part. "
                "Write `mamba` for a state-space layer"
            )
    distinct = set()
    for model in dict.fromkeys(layer.model for layer in layout):
        sizes = _layer_sizes(model, *requested)
        distinct.add(sizes)
        if model.index_dim:
            raise ValueError(f"build cannot make a layer with index_dim={model.index_dim}: it has no indexer")
        for name in ("latent_dim", "kv_from", "value_dim"):
            size = getattr(model, name)
            if size is not None and (name != "value_dim" or size != sizes.head_dim):
                raise ValueError(
                    f"build cannot make a layer with {name}={size}: its blocks have their own keys "
                    "and values, both of size head_dim"
                )
    if len(distinct) > 1:
        in_files = BlockSizes._fields[:-1]  # all but d_ff
        differing = [name for name in in_files if len({getattr(sizes, name) for sizes in distinct}) > 1]
        raise ValueError(f"build makes all layers one size, but they differ in {', '.join(differing)}")
    return distinct.pop()


def _layer_sizes(
    in_file: Model,
    d_model: int | None,
    heads: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    d_ff: int | None,
) -> BlockSizes:
    """Returns one layer's sizes: the arguments, and for any that is None, what the file says or implies.

    If the arguments resize the model, the file's `head_dim` is dropped and its `kv_heads` adapts.
    """
    for name, size in zip(BlockSizes._fields, (d_model, heads, kv_heads, head_dim, d_ff), strict=True):
        if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or size < 1):
            raise ValueError(f"{name} is {size!r}; expected a positive integer")
    file_width = in_file.d_model or (in_file.heads or 0) * (in_file.head_dim or 0)
    has_other_width = d_model and file_width and d_model != file_width
    has_other_heads = heads and in_file.heads and heads != in_file.heads
    if not (has_other_width or has_other_heads):
        head_dim = head_dim or in_file.head_dim
    heads = heads or in_file.heads
    d_model = d_model or file_width or (heads or 0) * (head_dim or 0)
    if not d_model or not heads:
        missing = " and ".join(name for name, size in (("d_model", d_model), ("heads", heads)) if not size)
        raise ValueError(f"build needs {missing}, as an argument or in the file's `model` line")
    if head_dim is None and d_model % heads:
        raise ValueError(f"heads={heads} does not divide d_model={d_model}: change one, or pass head_dim")
    head_dim = head_dim or d_model // heads
    kv_heads = kv_heads or math.gcd(heads, in_file.kv_heads or heads)
    if heads % kv_heads:
        raise ValueError(f"kv_heads={kv_heads} does not divide heads={heads}")
    return BlockSizes(*map(int, (d_model, heads, kv_heads, head_dim, d_ff or 4 * d_model)))


@stored.storable
class BuiltCache(Cache):
    """A `Cache` with two kinds of `History`: each Mamba layer's state, and each row's last real token."""

    _KIND = "a model of attnspec.build"

    def __init__(self, layout: Layout, rollback: int) -> None:
        super().__init__(layout, rollback)
        self.layout = layout  # by which a model knows a cache of its own

    def _last_tokens(self, rows: int) -> History:
        """Returns the history of the position and the document id of each row's last real token."""
        # A cache that was rolled back to nothing may take other rows.
        if not any(state.length for state in self.states.values()):
            self.states = {_LAST_TOKENS: History.of_integers((-1, 0), rows, self.depth)}
        history = cast(History, self.states[_LAST_TOKENS])
        if history.batch_size != rows:
            raise ValueError(f"got a batch of {rows}; the cache holds {history.batch_size} rows")
        return history

    def next_positions(self, arrays: Arrays, rows: int) -> tuple[Tensor, Callable[[], None]]:
        """Returns a call's positions, -1 at padding, and a function that counts its tokens as cached."""
        history = self._last_tokens(rows)
        position, document_id = (part.numpy() for part in history.latest)
        last = LastTokens(position, position, document_id)  # ordinals are not used, so any will do
        tokens = number_tokens(arrays, rows, last)
        positions = np.full((rows, arrays.length), -1)
        positions[tokens.row, tokens.slot] = tokens.position
        later = last.after_each_slot(arrays, tokens)
        return torch.from_numpy(positions), partial(history.advance_integers, [later.position, later.id])

    def _kept(self, slots: Ints) -> None:
        if slots.size:
            _, count_them = self.next_positions(Arrays(slots.shape[1], slots >= 0), len(slots))
            count_them()

    def mamba_history(self, layer_number: int, empty_state: Callable[[], State]) -> History:
        """Returns the history of a Mamba layer. On the layer's first call it starts from `empty_state()`."""
        if layer_number not in self.states:
            self.states[layer_number] = History(empty_state(), self.depth)
        return cast(History, self.states[layer_number])


@stored.storable
class BuiltModel(nn.Module):
    """The model that `build` returns. `blocks` and a last `norm` hold the weights; `stack` has the layers."""

    def __init__(
        self, stack: Stack, sizes: BlockSizes, rotary: Sequence[bool], rotary_base: float, dropout_p: float
    ) -> None:
        super().__init__()
        layout = stack.layout
        self.rotary = tuple(on and not layer.is_mamba for on, layer in zip(rotary, layout, strict=True))
        if any(self.rotary) and sizes.head_dim % 2:
            raise ValueError(f"the head size is {sizes.head_dim}; rotary positions need an even one")
        if not 0 < rotary_base < math.inf:
            raise ValueError(f"rotary_base is {rotary_base}; expected a positive number")
        rules.check_dropout(dropout_p)
        self.sizes = sizes
        self.rotary_base = rotary_base
        self.dropout_p = dropout_p
        self.stack = stack
        self.blocks = nn.ModuleList(
            MambaBlock(sizes) if layer.is_mamba else AttentionBlock(sizes, layer.options.sink_logits)
            for layer in layout
        )
        self.norm = new_norm(sizes)

    def new_cache(self, rollback: int = 0) -> Cache:
        """Returns an empty cache of keys, values and Mamba states, which can take back `rollback` tokens.

        >>> model = build("local(4)", d_model=16, heads=2)
        >>> cache = model.new_cache()
        >>> with torch.no_grad():
        ...     out = model(torch.randn(1, 10, 16), cache=cache)
        >>> cache.length
        10
        """
        return BuiltCache(self.stack.layout, rollback)

    def load_cache(self, path: files.FilePath) -> Cache:
        """Returns the cache that `Cache.save` wrote, on the model's device. It raises as a stack's does."""
        return self.new_cache().load(path, next(self.parameters()).device)

    def forward(
        self,
        hidden: Tensor,
        *,
        attention_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        parents: Tensor | None = None,
        inputs: Mapping[str, Tensor] | None = None,
        batch: PreparedBatch | None = None,
        cache: Cache | None = None,
        sharded: ShardedStack | None = None,
    ) -> Tensor:
        """Returns hidden states of the same shape, which are zero at padding.

        Args:
            hidden: (batch, length, d_model), in floating point.
            attention_mask: (batch, length), false or 0 at padding.
            document_ids: (batch, length). A change of id starts a document.
            parents: (batch, length), in the place of `document_ids`: each token's parent in a tree, or -1.
            inputs: An array for each input that the file declares.
            batch: What `attnspec.prepare` made of those, in their place.
            cache: From `new_cache`. The other arguments then cover the new tokens only.
            sharded: `attnspec.context_parallel(model.stack, n)`. Then `hidden` is this rank's share.

        Raises:
            ValueError: If a shape or an input does not fit, or `cache` or `sharded` is another model's, or
                a model with a `mamba` layer gets `parents`.
        """
        arrays = by_name(attention_mask, document_ids, None, None, parents)
        read_batch = partial(self._read_batch, batch, arrays, inputs)
        if sharded is not None:
            batch, tables, positions = outside_graph(self._read_sharded, hidden, read_batch, sharded, cache)
            return self._run(hidden, batch, tables, positions, sharded, None)
        self._check_hidden(hidden)
        batch, tables = read_batch()
        if cache is not None:
            if not (isinstance(cache, BuiltCache) and cache.layout == self.stack.layout):
                raise ValueError("this cache is not from this model: use model.new_cache()")
            self._check_arrays(hidden, batch, tables, cache.length)
            if hidden.numel():
                return outside_graph(self._run_cached, hidden, batch, tables, cache)
        elif self.stack[0].layer.is_mamba and not torch.compiler.is_compiling():
            self._check_arrays(hidden, batch, tables, None)
        positions = batch.positions(*hidden.shape[:2]) if batch.arrays else None
        return self._run(hidden, batch, tables, positions, self.stack, None)

    def _read_batch(
        self, batch: PreparedBatch | None, arrays: Mapping[str, Tensor], inputs: Mapping[str, Tensor] | None
    ) -> tuple[PreparedBatch, Tables]:
        """Returns the batch that all layers share, and the tables, from `forward`'s keywords."""
        prepared_inputs = batch.inputs if isinstance(batch, PreparedBatch) else {}
        shared, tables = split_inputs([module.pattern for module in self.stack], inputs, prepared_inputs)
        batch = read_keywords(batch, arrays, shared)
        for module in self.stack if batch.parents is not None else ():
            if module.layer.is_mamba:
                raise ValueError(
                    f"got parents, but layer {module.layer.number} is a mamba layer, whose scan would mix "
                    "a tree's branches"
                )
            check_takes_trees(module.layer)
        return batch, tables

    def _read_sharded(
        self,
        hidden: Tensor,
        read_batch: Callable[[], tuple[PreparedBatch, Tables]],
        sharded: ShardedStack,
        cache: Cache | None,
    ) -> tuple[PreparedBatch, Tables, Tensor]:
        """Returns the batch, the tables and this rank's positions. Bad arguments on one rank raise on all."""
        with sharded.agreement("the model"):
            self._check_hidden(hidden)
            batch, tables = read_batch()
            if sharded.layout != self.stack.layout or cache is not None:
                raise ValueError("sharded must come from this model's stack, and takes no cache")
            if hidden.shape[1] != len(sharded.positions):
                raise ValueError(
                    f"got {hidden.shape[1]} tokens; expected this rank's {len(sharded.positions)}, "
                    "as in hidden[:, sharded.positions]"
                )
        return batch, tables, sharded.positions_in_documents(batch, len(hidden))

    def _run_cached(self, hidden: Tensor, batch: PreparedBatch, tables: Tables, cache: BuiltCache) -> Tensor:
        """Runs the blocks on new tokens. An exception leaves the cache half changed, and so unusable."""
        rows, length, _ = hidden.shape
        cache.check_usable()
        positions, count_them = cache.next_positions(batch.documents(rows, length), rows)
        with Transaction(cache, MODEL_CALL):
            if batch.parents is None:  # drafts count only once they are kept
                count_them()
            return self._run(hidden, batch, tables, positions, self.stack, cache)

    def _run(
        self,
        hidden: Tensor,
        batch: PreparedBatch,
        tables: Tables,
        positions: Tensor | None,
        attentions: Stack | ShardedStack,
        cache: BuiltCache | None,
    ) -> Tensor:
        """Runs every block and the last norm, on arguments that have been read.

        `positions` is (batch or 1, length), with -1 at padding, or None if each row is one whole document.
        """
        if positions is not None:
            positions = to_device(positions, hidden.device).expand(len(hidden), -1)
            if batch.attention_mask is not None:
                hidden = hidden.masked_fill(positions[..., None] < 0, 0)  # NaN there would reach the weights
        rotation = self._rotation(hidden, positions) if any(self.rotary) else None
        dropout_p = self.dropout_p if self.training else 0.0
        parts = zip(self.blocks, self.stack, attentions, self.rotary, strict=True)
        for block, module, attention, is_rotary in parts:
            if module.layer.is_mamba:
                history = None
                if cache is not None:
                    mixer = cast("ResettableMambaMixer", block.mixer)
                    history = cache.mamba_history(module.layer.number, partial(mixer.empty_state, hidden))
                hidden = block(hidden, positions, history)
            else:
                inputs = read_by(module.pattern, tables)
                attend = partial(attention, batch=batch, inputs=inputs, cache=cache, dropout_p=dropout_p)
                hidden = block(hidden, attend, rotation if is_rotary else None)
        return self.norm(hidden)

    def _rotation(self, hidden: Tensor, positions: Tensor | None) -> Rotation:
        """Returns the rotary embeddings that all layers share. `positions` is as for `_run`."""
        if positions is None:
            positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        return Rotation.at(positions, self.sizes.head_dim, self.rotary_base, hidden.dtype)

    def _check_hidden(self, hidden: Tensor) -> None:
        if not isinstance(hidden, Tensor):
            raise TypeError(f"got a {type(hidden).__name__}; expected a tensor of hidden states")
        if hidden.ndim != 3 or hidden.shape[2] != self.sizes.d_model or not hidden.is_floating_point():
            raise ValueError(
                f"got {tuple(hidden.shape)} of {hidden.dtype}; expected floating-point hidden states, "
                f"(batch, length, {self.sizes.d_model})"
            )

    def _check_arrays(self, hidden: Tensor, batch: PreparedBatch, tables: Tables, cached: int | None) -> None:
        """Raises what attention would raise for these arrays, before Mamba runs or a layer caches the call.

        `cached` is the number of tokens in the cache, or None if there is no cache.
        """
        rows, length, _ = hidden.shape
        heads = self.sizes.heads
        keys = (cached or 0) + length
        sizes = CallSizes(rows, heads, length, keys, self.sizes.kv_heads, cached is not None)
        keywords = batch.keywords(list(batch.inputs))
        keywords |= {"heads": heads, "batch_size": rows, "cached": cached, "for_kernels": True}
        inputs = {**batch.inputs, **tables}
        patterns = (module.pattern for module in self.stack if module.pattern.inputs)
        # Layers that read their inputs alike need only one check.
        for pattern in {tuple(pattern.inputs.items()): pattern for pattern in patterns}.values():
            read_arrays(pattern.layer, length, **keywords)
            for name in pattern.link_inputs:
                check_table(name, inputs[name], hidden.new_empty(rows, heads, 0))
            for name, axes in pattern.input_axes.items():
                if name in tables or not pattern.inputs[name].is_per_token:
                    check_shape(name, axes, inputs[name].shape, sizes)
