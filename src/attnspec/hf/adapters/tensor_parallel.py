"""Tensor parallelism, where each rank attends with only some of a layer's heads.

A pattern speaks of the whole model's heads, and a kernel counts those that it gets from 0. So a rank runs
the layer rewritten for its own heads. With heads 4 to 7 of 8, `local(w[h]) | where(h == 5)` becomes
`local(w[h]) | where(h + 4 == 5)`, and gets `w[4:8]`.

A model may be split after `apply`, so this is no `Adapter`: `attention.py` asks `find_heads` in each call.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnspec.compiler import ir
from attnspec.compiler.heads import alibi_as_score, renumbered
from attnspec.compiler.layout import Layer
from attnspec.module import Attention, Stack
from attnspec.runtime.cache import Cache
from attnspec.runtime.call import pattern_of

_HEAD_COUNT_NAMES = "num_heads", "num_attention_heads", "n_heads"


class RankHeads(NamedTuple):
    """The query heads that this rank holds: `held` of the layer's `total`, from `first` on."""

    first: int | None  # None if the model does not say
    held: int
    total: int
    kv_total: int  # the KV heads of the whole layer
    groups: tuple[dist.ProcessGroup, ...] = ()  # along these lie the ranks with the other heads


class HeadInput(NamedTuple):
    """An input of a rewritten layer: the caller's input `source`, cut to the rank's heads along `axes`."""

    name: str
    source: str
    axes: tuple[int, ...]


class RankLayer(NamedTuple):
    """A layer that is rewritten for one rank's heads, and its inputs."""

    attention: Attention
    inputs: tuple[HeadInput, ...]


def find_heads(module: nn.Module, held: int, kv_held: int) -> RankHeads | None:
    """Returns which heads an attention module holds, given how many arrived. None if it has them all."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    total = _stated_count(module, *_HEAD_COUNT_NAMES)
    if held >= total or total % held:
        return None
    ranks = total // held
    kv_total = kv_held * ranks
    if kv_held == 1:  # several ranks may hold the same one
        kv_total = _stated_count(module, "num_key_value_heads") or kv_total

    # The rank's place is that along the axis of the device mesh which cuts a projection's rows.
    for submodule in module.modules():
        # A projection that FSDP shards by itself has gone back to its shard, along the mesh's first axes.
        is_resharded = submodule is not module and hasattr(submodule, "reshard")
        for weight in submodule.parameters(recurse=False):
            axes = [
                axis
                for axis, placement in enumerate(getattr(weight, "placements", ()))
                if not placement.is_replicate()
            ]
            if is_resharded:
                axes = axes[1:]
            if not axes:
                continue
            sharded: Any = weight
            mesh = sharded.device_mesh
            axis = axes[-1]
            if sharded.placements[axis].is_shard(0) and mesh.size(axis) == ranks:
                # Any later axis holds replicas of the same heads, which share out their gradient.
                groups = tuple(mesh.get_group(later) for later in range(axis, mesh.ndim))
                return RankHeads(mesh.get_local_rank(axis) * held, held, total, kv_total, groups)
    return RankHeads(None, held, total, kv_total)


def _stated_count(module: nn.Module, *names: str) -> int:
    """Returns the number that the module or its config has under one of the names, or else 0."""
    for holder in module, getattr(module, "config", None):
        for name in names:
            count = getattr(holder, name, None)
            if isinstance(count, int):
                return count
    return 0


def check_heads_are_alike(attention: Attention, heads: RankHeads, inputs: Mapping[str, Tensor]) -> None:
    """Raises unless the layer means the same whichever heads the rank holds."""
    layer = attention.layer
    score_reads_head = layer.options.score is not None and ir.HEAD in ir.walk(layer.options.score)
    needs_gradient = any(x.requires_grad for x in inputs.values())
    if layer.heads_may_differ or layer.options.alibi or score_reads_head or needs_gradient:
        raise ValueError(
            f"layer {layer.number} got {heads.held} of its {heads.total} heads, and `{layer}` needs to know "
            "which. Its weights do not say: shard them as DTensors, as transformers' tensor parallelism does"
        )


def rank_layer(attention: Attention, first: int) -> RankLayer:
    """Returns the layer rewritten for a rank whose heads start at `first`."""
    arguments = attention.pattern.text, attention.layer.number, attention.backend, first
    if torch.compiler.is_compiling():
        from attnspec.runtime.dynamo import made_once

        return made_once(_rank_layer, *arguments)
    return _cached_rank_layer(*arguments)


def prepare_cache(cache: Cache, stack: Stack, number: int, first: int) -> None:
    """Tells a new cache the patterns of a rank's heads, for a layer and for those that read its keys."""
    for attention in stack:
        if number in (attention.layer.number, attention.layer.model.kv_from):
            cache.replace_layer(rank_layer(attention, first).attention.layer)


def _rank_layer(text: str, number: int, backend: str, first: int) -> RankLayer:
    layer = alibi_as_score(pattern_of(text, number).layer)
    inputs = _head_inputs(layer)

    def rank_input(read: ir.Element) -> ir.Element:
        return replace(read, name=inputs[read.name, _head_axes(read)].name)

    score = layer.options.score and renumbered(layer.options.score, [first], rank_input)
    layer = replace(
        layer,
        pattern=renumbered(layer.pattern, [first], rank_input),
        options=replace(layer.options, score=score),
        inputs=tuple(dict.fromkeys([*layer.inputs, *(x.name for x in inputs.values())])),
    )
    return RankLayer(Attention(layer, backend), tuple(inputs.values()))


_cached_rank_layer = lru_cache(maxsize=1024)(_rank_layer)


def _head_axes(read: ir.Element) -> tuple[int, ...]:
    """Returns the axes that a bare `h` indexes."""
    return tuple(axis for axis, index in enumerate(read.indices) if index == ir.HEAD)


def _head_inputs(layer: Layer) -> dict[tuple[str, tuple[int, ...]], HeadInput]:
    """Returns what stands for each way of reading an input, by its name and the axes under a bare `h`.

    In `w[h] - w[0]`, the first read needs the rank's part of `w` and the second all of it: two inputs.
    """
    reads: set[tuple[str, tuple[int, ...]]] = set()
    for tree in filter(None, (layer.pattern, layer.options.score)):
        reads |= {(node.name, _head_axes(node)) for node in ir.walk(tree) if isinstance(node, ir.Element)}
        reads |= {(node.name, ()) for node in ir.walk(tree) if isinstance(node, ir.Lookup)}
    inputs = {}
    for source, axes in sorted(reads):
        is_only_read = sum(name == source for name, _ in reads) == 1
        name = source if is_only_read or not axes else "_".join(["attnspec", source, *map(str, axes)])
        inputs[source, axes] = HeadInput(name, source, axes)
    return inputs


def cut_inputs(layer: RankLayer, heads: RankHeads, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a rewritten layer's inputs from the whole one's, which get their gradients from all ranks."""
    whole = {name: _with_summed_gradient(x, heads) for name, x in inputs.items()}
    cut = dict(whole)
    for name, source, axes in layer.inputs:
        if source in whole:
            cut[name] = _cut(source, whole[source], axes, heads)
    specs = layer.attention.pattern.inputs
    for name in [name for name in whole if name in specs and specs[name].is_links]:
        table = whole[name]
        if table.ndim == 4:  # (batch, heads, rows, links), where any divisor of the heads will do
            divides = table.shape[1] > 0 and heads.total % table.shape[1] == 0
            cut[name] = _cut(name, table, (1,), heads._replace(kv_total=table.shape[1]) if divides else heads)
    return cut


def _cut(name: str, x: Tensor, axes: tuple[int, ...], heads: RankHeads) -> Tensor:
    """Returns the rank's part of axes with an entry for each query head, each KV head, or one for all."""
    assert heads.first is not None
    for axis in (axis for axis in axes if axis < x.ndim):  # the layer reports a missing axis
        if x.shape[axis] not in (1, heads.total, heads.kv_total):
            raise ValueError(
                f"input '{name}' has shape {tuple(x.shape)}, and `h` reads axis {axis}; expected the whole "
                f"model's {heads.total} query heads, its {heads.kv_total} KV heads, or 1"
            )
        group = heads.total // x.shape[axis]
        if heads.held % group and group % heads.held:  # the rank's heads end within a group
            x = x.repeat_interleave(group, axis)
            group = 1
        x = x.narrow(axis, heads.first // group, max(heads.held // group, 1))
    return x


def _with_summed_gradient(x: Tensor, heads: RankHeads) -> Tensor:
    for group in heads.groups if x.requires_grad else ():
        x = _SumGradient.apply(x, group)
    return x


class _SumGradient(torch.autograd.Function):
    """The identity, whose gradient is summed over ranks: each has only its own heads' share of it."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total, None
