"""The hooks of the models around the patterned layers, such as one with a head or a vision tower."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import Cache

from attnspec import stored
from attnspec.hf import discover, inputs
from attnspec.hf.cache import PatternCache, self_attention_cache
from attnspec.hf.families.registry import family_of
from attnspec.hf.step import running

# Some heads accept any keyword and pass none on.
_EASILY_DROPPED = ("attnspec_inputs", "cu_seq_lens_q", "seq_idx", "document_ids", "parents")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
GOT_NO_CACHE = "attnspec_got_no_cache"  # then a cache that reaches the layers is of the model's own making
TAKES_TEXT = "attnspec_takes_text"  # then `document_ids` is not meant for a tower


@stored.StorableFunction
def before_head(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # This also clears what Ctrl-C has left, which skips `after_head`.
    running().head_arguments = {
        GOT_NO_CACHE: not any(isinstance(x, Cache) for x in (*args, *kwargs.values()))
    }
    return before_inner(module, args, kwargs)


@stored.StorableFunction
def before_inner(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call can fail after the layers have cached it, so it ends only with the outermost module's."""
    model_type = getattr(getattr(module, "config", None), "model_type", "")
    if "attnspec_inputs" in kwargs and family_of(model_type).inputs:
        args, kwargs = (), by_name(module, args, kwargs)
        inputs.named_inputs(kwargs, model_type)  # before the head fills in a default of its own
    kept = {name: kwargs[name] for name in (*_EASILY_DROPPED, *TOKEN_TYPES) if name in kwargs}
    if "document_ids" in kept and discover.main_input(module) == discover.TEXT:
        kept[TAKES_TEXT] = True
    running().head_arguments = {**running().head_arguments, **kept}
    for cache in _caches_among(*args, *kwargs.values()):
        cache.caller = cache.caller or id(module)
    return args, kwargs


@stored.StorableFunction
def after_head(module: Any, args: tuple[Any, ...], *kwargs_and_output: Any) -> None:
    running().head_arguments = {}
    *kwargs, output = kwargs_and_output  # torch may leave out the keywords when the call has raised
    for cache in _caches_among(*args, *dict(*kwargs).values()):
        cache.end_call(id(module), succeeded=output is not None)


def with_dropped(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the layers, and those that a model around them did not pass on."""
    return {name: x for name, x in running().head_arguments.items() if name in _EASILY_DROPPED} | given


def count_token_types(given: dict[str, Any]) -> int | None:
    """In each row, if the layers or a model around them got any."""
    both = {**running().head_arguments, **given}
    return next((both[name].shape[-1] for name in TOKEN_TYPES if both.get(name) is not None), None)


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(module.forward).parameters) if args else ()
    return dict(zip(names, args, strict=False)) | kwargs


def _caches_among(*values: Any) -> list[PatternCache]:
    return [cache for cache in map(self_attention_cache, values) if isinstance(cache, PatternCache)]
