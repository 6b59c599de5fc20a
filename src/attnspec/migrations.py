"""Opens what earlier releases pickled. Importing attnspec installs this, and loads nothing heavy.

Releases 0.1 and 0.2 named each class by its module. `_OLD_NAMES` lists those names. Where the name is gone,
importing its module gives a stand-in that looks it up there. An entry is either a kind of `stored.py`, if
only the name has changed, or a class of this module that turns the old state into today's object.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from attnspec import stored
from attnspec.compiler.layout import Layer, Layout, Model
from attnspec.extras import after_import

if TYPE_CHECKING:
    from attnspec.compiler.batch import Ints, Tokens


class _Fields:
    """Only receives an old object, for the migration of the one that holds it, if that needs it at all."""

    arguments: tuple[Any, ...]  # of its constructor, such as a named tuple's fields

    def __new__(cls, *arguments: object) -> _Fields:
        old = super().__new__(cls)
        old.arguments = arguments
        return old


class _BlockMask02:
    """Release 0.2's did not know its layer, and had one mask for all batch rows: as if it read no `b`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_lookups", None)  # tables that it made on first use
        _become(self, "block mask", state | {"_layer": Layer(0, None)})


class _BlockTable02:
    """Release 0.2's did not note whether a call had brought a mask or ids, so one may have."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        del state["is_writing"]  # the cache's `failure` says whether a write was cut short
        _become(self, "cache block table", {"has_had_arrays": True} | state)


class _ShardedAttention01:
    """Release 0.1's sequence did not know its layers, so each layer makes it anew for those read so far."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from attnspec.sharding.sequence import restore

        old = state["sequence"]
        modules = vars(old).setdefault("modules", [])
        modules.append(_become(self, "sharded attention", state))
        layout = Layout(tuple(module.layer for module in modules))
        sequence = restore(old.team.group, layout, old.assignment)
        for module in modules:
            module.sequence = sequence


class _LayerCache01:
    """Release 0.1 listed a layer's tokens in a ledger, and kept the same keys for all heads.

    Their keys and values are copied to a new block table, as those of a prompt would be.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        import numpy as np
        import torch

        from attnspec.backends.interface import Scoring
        from attnspec.runtime.batch import NO_ARRAYS
        from attnspec.runtime.cache.decode import bits_of
        from attnspec.runtime.call import Call

        _refuse_unread_tensors()
        old_layer, *_ = state["pattern"].arguments
        pattern = stored.call("pattern", state["text"], old_layer.number)
        _, key_pages, value_pages = state["pages"].arguments  # each is (batch, KV heads, slots, head size)
        k = torch.cat(key_pages, dim=2)
        v = torch.cat(value_pages, dim=2)
        tokens = _ledger_tokens(state["ledger"], len(k), state["length"])
        history = _last_tokens_by_column(tokens, len(k), state["floor"], state["length"])

        store = stored.call("cache block table", [(pattern.layer, state["heads"])], k, v)
        # A token without a slot has no key. It is listed only since it may look ahead, or is a row's last.
        has_key = tokens.slot >= 0
        inputs = {name: tokens.values[name] for name in store.inputs}
        new = replace(tokens, slot=-1 - np.maximum(tokens.slot, 0), values=inputs)
        listed = [new[has_key] if heads else new for heads in store.table_heads]
        fill = store.filled(listed, history, (), k, v, state["length"])
        fill()
        store.advance(state["length"], depth=state["length"] - state["floor"])
        store.input_bits = {name: bits_of(x.min(initial=0), x.max(initial=0)) for name, x in inputs.items()}
        store.has_had_arrays = True

        call = Call(pattern, k, k, v, NO_ARRAYS, Scoring(scale=1.0), "auto")  # with no floating input
        _become(self, "cache layer", vars(stored.call("cache layer", pattern, call.batch_inputs, store)))


def _refuse_unread_tensors() -> None:
    """Raises within `torch.load` of its old format, which fills the tensors only after all is unpickled."""
    if any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None)):
        raise ValueError(
            "this cache of release 0.1 is in torch's old file format, in which its keys cannot be converted: "
            "with that release, save it again without _use_new_zipfile_serialization=False"
        )


def _ledger_tokens(ledger: Any, rows: int, length: int) -> Tokens:
    """Returns the tokens in a ledger's first `length` columns, with their document ids as `#document`."""
    import numpy as np

    from attnspec.compiler.batch import Tokens

    old = vars(ledger.tokens)
    values = dict(old["values"])
    if not ledger.has_documents:  # tokens that came without an id had -1, and have 0 today
        values["#document"] = np.zeros_like(old["row"])
    tokens = Tokens(**old | {"column": values.pop("#column"), "values": values})
    tokens = tokens[tokens.column < length]  # it may list later ones, foreseen or rolled back
    if ledger.rows == rows:
        return tokens
    return Tokens.concatenate(*(replace(tokens, row=tokens.row + row) for row in range(rows)))  # all alike


def _last_tokens_by_column(tokens: Tokens, rows: int, first: int, last: int) -> Ints:
    """Returns a block table's `history` for lengths `first` to `last`. A ledger lists all that needs."""
    import numpy as np

    fields = np.stack([tokens.ordinal, tokens.position, tokens.values["#document"]], axis=1)
    history = np.empty((last + 1 - first, rows, 3), np.int64)
    for row in range(rows):
        in_row = tokens.row == row
        counts = np.searchsorted(tokens.column[in_row], np.arange(first, last + 1))
        history[:, row] = np.vstack([[-1, -1, 0], fields[in_row]])[counts]
    return history


class _Cache01:
    """Release 0.1's cache held its layers as trees, and did not follow the steps of its layers."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, "cache", _cache_fields(state))


def _cache_fields(state: dict[str, Any]) -> dict[str, Any]:
    layers = {
        number: stored.call("parsed layer", str(Layout((layer,))), number)
        for number, layer in state["_layers"].items()
    }
    called = [number for number in state["states"] if number in layers and layers[number].attends]
    return {
        "depth": state["depth"],
        "states": state["states"],
        "failure": None,
        "_layers": layers,
        "_in_use": dict.fromkeys(called),
        "_step_start": min((state["states"][number].length for number in called), default=0),
    }


class _BuiltCache01:
    """Release 0.1 counted the tokens of each row's document, where today's has the last one's position."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _refuse_unread_tensors()
        fields = _cache_fields(state)
        fields["layout"] = Layout(tuple(fields["_layers"].values()))
        counts = state["states"].get(-1)
        lengths = {layer.length for layer in state["states"].values()} | {counts.length if counts else 0}
        if len(lengths) > 1:
            fields["failure"] = "a call of the model"
        if counts is not None:
            counts._states = [(count[:, 0].cpu() - 1, ids[:, 0].cpu()) for count, ids in counts._states]
        _become(self, "built cache", fields)


class _Hooks02:
    """A body's hooks had flags where they now have adapters. Release 0.1's lack most fields."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from attnspec import checkpoint

        streaming = state["streaming"]
        cross_layout = state.get("cross_layout")
        fields = {name: state[name] for name in ("config", "stacks", "signature", "cache_name")} | {
            "layout": str(state["layout"]),
            "cross_layout": cross_layout and str(cross_layout),
            "cross": state.get("cross"),
            "adapters": [] if streaming is None else [streaming],
            "encoder_decoder_inputs": state.get("other_inputs"),
            "takes_keywords": state.get("takes_keywords", False),
            "is_text": state.get("is_text", True),
            "layer_list": None,
        }
        hooks = _become(self, "hf body hooks", fields)
        hooks.add_adapters(*(state.get(flag, False) for flag in ("has_spans", "has_images", "is_latent")))
        if "is_text" not in state and hooks.config._attn_implementation == checkpoint.NAME:
            # Release 0.1 left no trace of the pattern in the config.
            checkpoint.write(hooks.config, checkpoint.StoredPattern(hooks.layout, streaming is not None))


class _OldPatternCache:
    """A transformers model's cache once had `unfinished` for `failure`, and a `progress` for its `history`.

    Release 0.2's cached every latent as one, so no layer was `expanded`. Release 0.1's had fewer fields yet.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        import numpy as np

        from attnspec.hf.documents import START
        from attnspec.runtime.cache import History

        if "is_packed" in state:
            state = _pattern_cache_fields(state)
        progress = state.pop("progress")
        failure = state.pop("unfinished")
        store = state["stores"][0]
        history = History((), store.depth)
        if store.length and failure is None:
            rows = next(iter(store.states.values())).batch_size
            history = History.of_integers(np.ravel(START), rows, store.depth)
            history.advance_integers(progress)
            history.length = store.length  # `progress` has only the last columns
        _become(self, "hf cache 2", {"expanded": set(), "failure": failure, "history": history} | state)


def _pattern_cache_fields(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that a transformers model's cache had after release 0.2, from release 0.1's."""
    from attnspec.module import compile

    stores = state["stores"]
    for store in stores:  # today a model's layers run without the file's `model` statement
        store._layers = {number: replace(layer, model=Model()) for number, layer in store._layers.items()}
    mamba = {
        number: layer for number, layer in enumerate(state["layers"]) if stores[0]._layers[number].is_mamba
    }
    empty_mamba = {number: type(layer)(layer.number_of_states) for number, layer in mamba.items()}
    own = stored.call("hf own states", {}, 0)
    own.layers = mamba
    if any(layer.record_past for layer in mamba.values()):
        own.record(stores[0].depth, 0)
    if not mamba:  # one token is reserved for `generate` from now on
        for store in stores:
            store.depth = max(store.depth, 1)
    kept = {name: value for name, value in state.items() if name not in ("is_packed", "_mamba")}
    return kept | {
        "stacks": [compile(Layout(tuple(store._layers.values()))) for store in stores],
        "own_layers": empty_mamba,
        "own": own,
        "unfinished": None,
        "caller": None,
        "real": None if state["real"] is None else state["real"].numpy(force=True),
        "progress": _progress_of(stores[0]),
        "expanded": set(stores[0].states),  # it cached keys and values, and never a latent
    }


def _progress_of(store: Any) -> Any:
    """Returns where each row stands. Release 0.1 kept no position ids, so they count from 0 in a document."""
    import numpy as np

    from attnspec.hf.documents import _UNKNOWN, START, UNIT

    if not store.length:
        return START
    _, position, document_id = next(iter(store.states.values())).store.history().T
    return START._replace(
        position_id=position * UNIT,
        first_position_id=np.where(position < 0, _UNKNOWN, 0),
        label=np.full_like(position, _UNKNOWN),
        document_id=document_id,
        position=position,
    )


class _DiffusersProcessor02:
    """Release 0.2's processors held a diffusers model's pattern. `_DiffusersHook02` takes it from them."""

    def __init__(self, original: object, layer: Any) -> None:
        self.original = original
        self.layer = layer

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise ValueError("this part of a model was pickled by release 0.2 without the model: pickle it whole")


class _DiffusersHook02:
    """The forward hook with which release 0.2 checked the calls of a diffusers model."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module_names = state.get("patterned", [])  # empty once the model has been upgraded
        _upgrade_diffusers_models()

    def upgrade(self, model: Any) -> None:
        from attnspec.diffusers import patch

        names, self.module_names = self.module_names, []
        layers = {}

        def take_layer(processor: Any) -> Any:
            if not isinstance(processor, _DiffusersProcessor02):
                return processor
            layers[processor.layer.name] = processor.layer
            return processor.original

        # Fusing the projections had put the processors aside.
        put_aside = getattr(model, "original_attn_processors", None) or {}
        put_aside.update({name: take_layer(processor) for name, processor in put_aside.items()})
        for module in map(model.get_submodule, names):
            module.processor = take_layer(module.processor)
        if layers.keys() >= set(names):
            patch.install(model, [layers[name] for name in names], check_grid=True)
            vars(model).pop("attnspec_hook").remove()
        else:
            vars(model)["attnspec"] = self  # marks the pattern as lost, until `apply` or `remove`

    def __call__(self, model: Any, *_: object) -> None:
        if vars(model).get("attnspec") is self:
            raise ValueError(
                "the model was pickled after its processors were replaced, and its pattern with them: "
                "call attnspec.diffusers.apply again, or `remove`"
            )
        vars(model).pop("attnspec_hook").remove()


@cache
def _upgrade_diffusers_models() -> None:
    """Makes each diffusers model that is unpickled from now on look for an old hook, once it is whole."""
    from attnspec.diffusers import compat

    def set_state(original: Any, model: Any, state: dict[str, Any]) -> None:
        original(model, state)
        for hook in list(model._forward_pre_hooks.values()):
            if isinstance(hook, _DiffusersHook02) and hook.module_names:
                hook.upgrade(model)

    compat.UNPICKLE_MODEL.wrap(set_state)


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
    "attnspec.backends.interface": {"Pages": _Fields},
    "attnspec.cache": {"Cache": _Cache01},
    "attnspec.cache.layer": {"LayerCache": _LayerCache01},
    "attnspec.cache.ledger": {"Ledger": _Fields},
    "attnspec.compiler.batch": {"Tokens": "tokens"},
    "attnspec.dispatch": {"Pattern": _Fields},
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
    "attnspec.blocks.model": {"Blocks": "built model", "BlocksCache": _BuiltCache01},
    "attnspec.blocks.sizes": {"Sizes": "built sizes"},
    "attnspec.compiler.batch.tokens": {"Batch": "batch", "Tokens": "tokens"},
    "attnspec.compiler.plan": {"Pass": "pass", "BitMask": "bit mask"},
    "attnspec.compiler.plan.bands": {"Bands": "bands"},
    "attnspec.diffusers.layer": {"ImageLayer": "diffusers layer", "Order": "diffusers text order"},
    "attnspec.diffusers.patch": {"_CheckCall": _DiffusersHook02},
    "attnspec.diffusers.processor": {"wrap": _DiffusersProcessor02},
    "attnspec.masks.export": {"BlockMask": _BlockMask02},
    "attnspec.masks.lookup": {"Lookup": _Fields},
    "attnspec.runtime.batch": {"PreparedBatch": "prepared batch"},
    "attnspec.runtime.cache": {"Cache": "cache"},
    "attnspec.runtime.cache.contents": {"Needs": "cache needs", "_restored": "cache contents"},
    "attnspec.runtime.cache.layer": {"LayerCache": "cache layer"},
    "attnspec.runtime.cache.pool": {"Pool": "cache pool", "Slab": "cache slab"},
    "attnspec.runtime.cache.sharing": {"SharedStep": "cache shared step"},
    "attnspec.runtime.cache.steps": {"StepBinder": "cache step binder"},
    "attnspec.runtime.cache.store": {"Store": _BlockTable02},
    "attnspec.runtime.pattern": {"pattern_of": "pattern"},
    "attnspec.sharding.layer": {"ShardedAttention": "sharded attention"},
    "attnspec.sharding.sequence": {"_restore": "shared sequence"},
    "attnspec.sharding.stack": {"ShardedStack": "sharded stack"},
    "attnspec.hf.big_bird": {"PatternedBigBirdAttention": "hf big_bird attention"},
    "attnspec.hf.cache": {
        "PatternCache": "hf cache",
        "_Layer": "hf cache layer",
        "_AttentionLayer": "hf cache layer",
    },
    "attnspec.hf.calls": {
        "Hooks": _Hooks02,
        "Calls": _Hooks02,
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
