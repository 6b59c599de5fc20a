"""Opens what earlier releases pickled. Importing attnspec installs this, and loads nothing heavy.

Releases 0.1 and 0.2 named each class by its module. `_OLD_NAMES` lists those names. Where the name is gone,
importing its module gives a stand-in that looks it up there. An entry is either a kind of `stored.py`, if
only the name has changed, or a class of this module that turns the old state into today's object.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnspec import stored
from attnspec.compiler.layout import Layer, Layout
from attnspec.extras import after_import


class _Fields:
    """Only receives an old object's fields, for the migration of the object that holds it."""


class _Unused:
    """Stands for an old named tuple that today's objects never read."""

    def __new__(cls, *fields: object) -> _Unused:
        return super().__new__(cls)


class _BlockMask02:
    """Release 0.2's did not know its layer, and had one mask for all batch rows: as if it read no `b`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, "block mask", state | {"_layer": Layer(0, None)})


class _ShardedAttention01:
    """Release 0.1's sequence did not know its layers, so each layer makes it anew for those read so far."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from attnspec.sharding.sequence import restore

        layer = _become(self, "sharded attention", state)
        old = state["sequence"]
        layers = vars(old).setdefault("layers", [])
        layers.append(layer)
        sequence = restore(old.team.group, Layout(tuple(each.layer for each in layers)), old.assignment)
        for each in layers:
            each.sequence = sequence


def _become(instance: Any, kind: str, state: dict[str, Any]) -> Any:
    """Turns a stand-in into today's object with that state, in place, as other objects point to it."""
    instance.__class__ = stored.find(kind)
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance


_OLD_NAMES: dict[str, dict[str, Any]] = {
    # Release 0.1.
    "attnspec.distributed.layer": {"ShardedAttention": _ShardedAttention01},
    "attnspec.distributed.sequence": {"SharedSequence": _Fields},
    "attnspec.distributed.stack": {"ShardedStack": "sharded stack"},
    "attnspec.distributed.team": {"Team": _Fields},
    "attnspec.sharding.assignment": {"Assignment": "assignment"},
    # Release 0.2, and for some 0.1 too.
    "attnspec.analysis.comparison": {"Comparison": "comparison", "Pair": "pair"},
    "attnspec.analysis.costs": {"Cost": "cost", "Figures": "cost figures"},
    "attnspec.analysis.influence": {"Hop": "hop"},
    "attnspec.analysis.sizes": {"Sizes": "cost sizes"},
    "attnspec.backends.cache": {"CacheTables": "cache tables", "Means": "cache means"},
    "attnspec.blocks.block": {
        "AttentionBlock": "built attention block",
        "MambaBlock": "built mamba block",
        "SelfAttention": "built attention",
        "SwiGLU": "built mlp",
    },
    "attnspec.blocks.cache": {"BlocksCache": "built cache"},
    "attnspec.blocks.history": {"History": "built history"},
    "attnspec.blocks.mamba_mixer": {"Mixer": "built mamba", "TimeStepProjection": "built time step"},
    "attnspec.blocks.model": {"Blocks": "built model"},
    "attnspec.blocks.sizes": {"Sizes": "built sizes"},
    "attnspec.compiler.batch.tokens": {"Batch": "batch", "Tokens": "tokens"},
    "attnspec.compiler.plan": {"Pass": "pass", "BitMask": "bit mask"},
    "attnspec.compiler.plan.bands": {"Bands": "bands"},
    "attnspec.masks.export": {"BlockMask": _BlockMask02},
    "attnspec.masks.lookup": {"Lookup": _Unused},
    "attnspec.runtime.batch": {"PreparedBatch": "prepared batch"},
    "attnspec.runtime.cache": {"Cache": "cache"},
    "attnspec.runtime.cache.contents": {"Needs": "cache needs", "_restored": "cache contents"},
    "attnspec.runtime.cache.layer": {"LayerCache": "cache layer"},
    "attnspec.runtime.cache.pool": {"Pool": "cache pool", "Slab": "cache slab"},
    "attnspec.runtime.cache.steps": {"StepBinder": "cache step binder"},
    "attnspec.runtime.cache.store": {"Store": "cache block table"},
    "attnspec.runtime.pattern": {"pattern_of": "pattern"},
    "attnspec.sharding.layer": {"ShardedAttention": "sharded attention"},
    "attnspec.sharding.sequence": {"_restore": "shared sequence"},
    "attnspec.sharding.stack": {"ShardedStack": "sharded stack"},
    "attnspec.hf.big_bird": {"PatternedBigBirdAttention": "hf big_bird attention"},
    "attnspec.hf.cache": {"PatternCache": "hf cache", "_Layer": "hf cache layer"},
    "attnspec.hf.calls": {
        "Hooks": "hf hooks",
        "Calls": "hf hooks",
        "after_head": "hf after head",
        "before_head": "hf before head",
    },
    "attnspec.hf.deferred": {"DeferredCache": "hf deferred cache"},
    "attnspec.hf.documents": {"Progress": "hf progress"},
    "attnspec.hf.evaluation.figures": {"Figures": "fitted figures", "Intervals": "fitted intervals"},
    "attnspec.hf.fitter.job": {"Fitted": "fitted"},
    "attnspec.hf.gpt_neo": {"PatternedGPTNeoAttention": "hf gpt_neo attention"},
    "attnspec.hf.heads": {
        "before_head": "hf before head",
        "before_inner": "hf before inner",
        "after_head": "hf after head",
    },
    "attnspec.hf.jamba": {"ContinuingJambaMixer": "hf jamba mixer"},
    "attnspec.hf.longformer": {"PatternedLongformerAttention": "hf longformer attention"},
    "attnspec.hf.own_states": {"OwnStates": "hf own states"},
    "attnspec.hf.patch": {"_Patch": "hf patch"},
    "attnspec.hf.recomputing": {"under_one_step": "hf under one step"},
    "attnspec.hf.relative_bias": {"_by_distance": "hf bias by distance", "skip_zeros": "hf skip zeros"},
    "attnspec.hf.streaming": {"Streaming": "hf streaming"},
}


def install() -> None:
    """Makes every name of `_OLD_NAMES` importable."""
    sys.meta_path.append(_OldModules())  # last, so it is asked only for modules that do not exist
    for name in _OLD_NAMES:
        after_import(name, _add_old_names)


def _add_old_names(module: ModuleType) -> None:
    module.__getattr__ = partial(_old_attribute, module.__name__)  # type: ignore[method-assign]


def _old_attribute(module: str, name: str) -> Any:
    entry = _OLD_NAMES.get(module, {}).get(name)
    if entry is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return stored.find(entry) if isinstance(entry, str) else entry


class _OldModules:
    """An import finder and loader for the modules of `_OLD_NAMES` that are gone, and their packages."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not any(f"{old}.".startswith(f"{name}.") for old in _OLD_NAMES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)
