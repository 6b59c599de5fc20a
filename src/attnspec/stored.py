"""How attnspec's objects are pickled, so that no stored file depends on where a class lives.

A pickle normally names each class by its module. Ours name only `find`, `new` and `call` below, with a
**kind**: a short name that never changes. `_HOMES` says where each kind lives today, so a class may move or
be renamed by changing its line there. A layer is stored as its text, whose meaning is fixed.

The names of a stored object's fields are part of the format. To change them, give the class a new kind, and
let `migrations.py` open the old one.
"""

from __future__ import annotations

import copyreg
import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_HOMES = {
    "model sizes": "attnspec.compiler.layout:Model",
    "options": "attnspec.compiler.layout:Options",
    "mixer": "attnspec.compiler.layout:Mixer",
    "grid": "attnspec.compiler.layout:Grid",
    "batch": "attnspec.compiler.batch.tokens:Batch",
    "tokens": "attnspec.compiler.batch.tokens:Tokens",
    "forest": "attnspec.compiler.batch.trees:Forest",
    "pass": "attnspec.compiler.plan.passes:Pass",
    "bit mask": "attnspec.compiler.plan.passes:BitMask",
    "bands": "attnspec.compiler.plan.passes:Bands",
    "stencil": "attnspec.compiler.plan.passes:Stencil",
    "attention": "attnspec.module:Attention",
    "stack": "attnspec.module:Stack",
    "prefix tree": "attnspec.prefixes:PrefixTree",
    "prepared batch": "attnspec.runtime.batch:PreparedBatch",
    "cache": "attnspec.runtime.cache.cache:Cache",
    "cache layer": "attnspec.runtime.cache.layer:LayerCache",
    "cache block table": "attnspec.runtime.cache.block_table:BlockTable",
    "cache shared step": "attnspec.runtime.cache.block_table:SharedStep",
    "cache drafts": "attnspec.runtime.cache.drafts:Drafts",
    "cache draft keys": "attnspec.runtime.cache.drafts:DraftKeys",
    "cache needs": "attnspec.runtime.cache.allocator:Needs",
    "cache pool": "attnspec.runtime.cache.allocator:Pool",
    "cache slab": "attnspec.runtime.cache.allocator:Slab",
    "cache step binder": "attnspec.runtime.cache.decode:StepBinder",
    "cache tables": "attnspec.backends.interface:CacheTables",
    "cache means": "attnspec.backends.interface:Means",
    "assignment": "attnspec.sharding.partition:Assignment",
    "sharded attention": "attnspec.sharding.stack:ShardedAttention",
    "sharded stack": "attnspec.sharding.stack:ShardedStack",
    "built model": "attnspec.blocks.model:BuiltModel",
    "built sizes": "attnspec.blocks.layers:BlockSizes",
    "built attention block": "attnspec.blocks.layers:AttentionBlock",
    "built mamba block": "attnspec.blocks.layers:MambaBlock",
    "built attention": "attnspec.blocks.layers:SelfAttention",
    "built mlp": "attnspec.blocks.layers:SwiGLU",
    "built mamba": "attnspec.blocks.mamba:ResettableMambaMixer",
    "built time step": "attnspec.blocks.mamba:TimeStepProjection",
    "built cache": "attnspec.blocks.model:BuiltCache",
    "built history": "attnspec.runtime.cache.cache:History",
    "block mask": "attnspec.backends.block_mask.export:BlockMask",
    "cost": "attnspec.analysis.costs:Cost",
    "cost figures": "attnspec.analysis.costs:Figures",
    "cost sizes": "attnspec.analysis.costs:Sizes",
    "comparison": "attnspec.analysis.comparison:Comparison",
    "pair": "attnspec.analysis.comparison:Pair",
    "hop": "attnspec.analysis.influence:Hop",
    "layout": "attnspec.compiler.layout:Layout",
    "parsed layer": "attnspec.dsl:restore_layer",
    "pattern": "attnspec.runtime.call:pattern_of",
    "cache contents": "attnspec.runtime.cache.allocator:_restored",
    "shared sequence": "attnspec.sharding.sequence:_restore",
    "hf body hooks": "attnspec.hf.hooks:Hooks",
    "hf patch": "attnspec.hf.patch:_Patch",
    "hf cache 2": "attnspec.hf.kv_cache:PatternCache",
    "hf cache layer": "attnspec.hf.kv_cache:_LayerLength",
    "hf deferred cache 2": "attnspec.hf.traced_cache:DeferredCache",
    "hf progress": "attnspec.hf.documents:Progress",
    "hf own states": "attnspec.hf.kv_cache:OwnStates",
    "hf latent": "attnspec.hf.adapters.latent:Latent",
    "hf relative bias": "attnspec.hf.adapters.relative_bias:RelativeBias",
    "hf spans": "attnspec.hf.adapters.spans:Spans",
    "hf streaming": "attnspec.hf.adapters.streaming:Streaming",
    "hf big_bird attention": "attnspec.hf.families.big_bird:PatternedBigBirdAttention",
    "hf gpt_neo attention": "attnspec.hf.families.gpt_neo:PatternedGPTNeoAttention",
    "hf jamba mixer": "attnspec.hf.families.jamba:ContinuingJambaMixer",
    "hf longformer attention": "attnspec.hf.families.longformer:PatternedLongformerAttention",
    "fitted": "attnspec.hf.evaluate.fitting:Fitted",
    "fitted figures": "attnspec.hf.evaluate.measure:Metrics",
    "fitted intervals": "attnspec.hf.evaluate.measure:ErrorBars",
    "hf before head": "attnspec.hf.hooks:before_head",
    "hf before inner": "attnspec.hf.hooks:before_inner",
    "hf after head": "attnspec.hf.hooks:after_head",
    "hf under one step": "attnspec.hf.context:under_one_step",
    "hf bias by distance": "attnspec.hf.adapters.relative_bias:_by_distance",
    "hf skip zeros": "attnspec.hf.adapters.relative_bias:skip_zeros",
    "hf entry": "attnspec.hf.context:Entry",
    "diffusers patch": "attnspec.diffusers.patch:ModelPatch",
    "diffusers module patch": "attnspec.diffusers.processor:ModulePatch",
    "diffusers processor": "attnspec.diffusers.processor:stand_in_for",
    "diffusers forward": "attnspec.diffusers.patch:_checked_forward",
    "diffusers layer": "attnspec.diffusers.layer:ImageLayer",
    "diffusers text order": "attnspec.diffusers.layer:TextOrder",
    "diffusers calls": "attnspec.diffusers.latents:CallHistory",
    "diffusers call": "attnspec.diffusers.latents:ModelCall",
    "diffusers latents": "attnspec.diffusers.latents:Latents",
    "ir node": "attnspec.compiler.ir:restore_node",
    # Kinds whose fields have changed since.
    "hf cache": "attnspec.migrations:_OldPatternCache",
    "hf deferred cache": "attnspec.migrations:_OldPatternCache",
}
_KINDS = {home: kind for kind, home in _HOMES.items()}


def find(kind: str) -> Any:
    """Returns today's class or function of that kind. Stored files name this."""
    if kind not in _HOMES:
        raise ValueError(f"the file holds a {kind!r}, which is from a later release of attnspec: upgrade it")
    return pkgutil.resolve_name(_HOMES[kind])


def new(kind: str, *arguments: Any) -> Any:
    """Returns an object of that kind without its state, which pickle sets next. Stored files name this."""
    cls = find(kind)
    return cls.__new__(cls, *arguments)


def call(kind: str, *arguments: Any) -> Any:
    """Returns what the function or class of that kind makes of the arguments. Stored files name this."""
    return find(kind)(*arguments)


def storable(cls: Class) -> Class:
    """Makes pickles name the class by its kind, which must be in `_HOMES`. It does not cover subclasses."""
    kind = _KINDS[f"{cls.__module__}:{cls.__qualname__}"]

    def reduce(instance: object) -> tuple[Any, ...]:
        usual: Any = object.__reduce_ex__(instance, 2)
        _, (_, *arguments), *state = usual  # a function, the class with its arguments, and the state
        return new, (kind, *arguments), *state

    copyreg.pickle(cls, reduce)
    return cls


class StorableFunction:
    """A decorator for a function that stored objects hold, such as a hook. Pickles name it by its kind."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._kind = _KINDS[f"{function.__module__}:{function.__qualname__}"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return find, (self._kind,)
