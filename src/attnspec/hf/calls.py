"""The hooks around each call of a patterned model: its arguments are checked, and become a `Step`."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec import dsl
from attnspec.blocks.inputs import split_inputs
from attnspec.compiler.layout import Layout
from attnspec.hf import checkpoint, documents, inputs
from attnspec.hf.cache import CACHE_NAMES, PatternCache
from attnspec.hf.families import family_of
from attnspec.hf.step import Step, running
from attnspec.hf.streaming import Streaming, StreamingStep, split
from attnspec.module import compile
from attnspec.runtime.batch import prepare

# Some heads accept any keyword and pass none on.
_EASILY_DROPPED = ("attnspec_inputs", "cu_seq_lens_q", "seq_idx")


class _Current(threading.local):
    head_arguments: Mapping[str, Any] = {}
    cache: PatternCache | None = None
    checkpointing_paused: Sequence[Any] = ()


_current = _Current()


class Hooks:
    """The hooks of one model. They hold no reference to it, so it is copied, pickled and freed as before."""

    def __init__(
        self, body: Any, layout: Layout, backend: str | Sequence[str], streaming: bool, has_images: bool
    ) -> None:
        self.config = body.config
        self.layout = layout
        self.has_images = has_images
        parts, slots = split(layout) if streaming else ([layout], ())
        self.streaming = Streaming(body, slots) if streaming else None
        self.stacks = [compile(part, backend) for part in parts]
        self.signature = f"{layout}{' (streaming)' * streaming}"
        parameters = inspect.signature(body.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in parameters), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layout": str(self.layout)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layout=dsl.as_layout(state["layout"]))
        if self.config._attn_implementation == checkpoint.NAME:
            checkpoint.write(self.config, self.stored)  # release 0.1 did not

    @property
    def stored(self) -> checkpoint.Stored:
        return checkpoint.Stored(self.layout, self.streaming is not None)

    def new_cache(self, rollback: int = 0) -> PatternCache:
        return PatternCache(self.stacks, self.signature, rollback)

    @torch.compiler.disable  # it reads values on the host
    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _by_name(module, args, kwargs)
        mask = given.get("attention_mask")
        if isinstance(mask, dict) and mask and all(isinstance(x, Step) for x in mask.values()):
            return None  # the model around this one has made the step
        _end_step()  # Ctrl-C skips `after`
        given, _current.head_arguments = {**_current.head_arguments, **given}, {}
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is None:
            return None  # the model says what is missing
        self._refuse_what_is_unsupported(given)
        _current.cache = cache = self._choose_cache(module, given)
        running.step = self._make_step(given, cache, tokens)
        shares_keys = getattr(self.config, "num_kv_shared_layers", 0)
        if shares_keys and "logits_to_keep" in inspect.signature(module.forward).parameters:
            # Given a count, such layers cut their queries out of the mask. The head picks the logits anyway.
            given["logits_to_keep"] = torch.arange(tokens.shape[1], device=tokens.device)
        return (), given

    def after(self, module: Any, args: Any, output: Any) -> None:
        """`output` is None if the call raised."""
        if _current.cache is not None:
            _current.cache.end_call(id(self), succeeded=output is not None)
        _end_step()

    def prepare_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> None:
        """Stands in for the step of `generate` that makes the cache."""
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"got cache_implementation={generation_config.cache_implementation!r}, but the pattern needs "
                "its own cache: pass cache_implementation=None"
            )
        assert self.cache_name is not None
        cache, mask = model_kwargs.get(self.cache_name), model_kwargs.get("attention_mask")
        # It would number the new tokens on from the padding's position, and that fall starts a document.
        if isinstance(mask, Tensor) and not generation_config.is_assistant and not mask[:, -1].all():
            raise ValueError(
                "a prompt ends in padding: for `generate`, pad on the left (padding_side='left')"
            )
        if isinstance(cache, PatternCache):
            # `generate` drops a mask without padding, and notes its length.
            length = getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]
            self._leave_a_token_to_run(cache, length)
        elif cache is None and generation_config.use_cache is not False:
            model_kwargs[self.cache_name] = cache = self.new_cache()
            if generation_config.is_assistant:
                cache.activate_past_recording()

    def _leave_a_token_to_run(self, cache: PatternCache, prompt_length: int | None) -> None:
        """The first new token needs the logits of the prompt's last, which no cache holds."""
        self._check_cache(cache)
        if prompt_length is None or prompt_length > cache.length:
            return
        try:
            if prompt_length == cache.length:
                return cache.crop(-1)
        except ValueError:
            pass
        raise ValueError(
            f"the cache already holds {cache.length} tokens, and the whole prompt has {prompt_length}: "
            "give `generate` the cached tokens and at least one more"
        )

    def _refuse_what_is_unsupported(self, given: dict[str, Any]) -> None:
        if self.config._attn_implementation != checkpoint.NAME:
            raise ValueError(
                f"the attention implementation was changed to {self.config._attn_implementation!r} after "
                "attnspec.hf.apply: call attnspec.hf.remove(model) first"
            )
        if _setting(given, self.config, "output_attentions"):
            raise ValueError("output_attentions is not supported: attnspec never forms the attention weights")
        if given.get("encoder_hidden_states") is not None:
            raise ValueError("got encoder_hidden_states, but cross-attention is not supported")

    def _check_cache(self, cache: Any) -> None:
        if not isinstance(cache, PatternCache):
            raise ValueError(
                f"got a {type(cache).__name__}, which would keep the wrong keys for the pattern: pass no "
                "cache, the one that the model returned, or attnspec.hf.new_cache(model)"
            )
        if cache.signature != self.signature:
            raise ValueError("this cache was made for another pattern: start a new one")
        cache.check_usable()

    def _choose_cache(self, module: Any, given: dict[str, Any]) -> PatternCache | None:
        passed = [cache for name in CACHE_NAMES if (cache := given.pop(name, None)) is not None]
        cache = passed[0] if passed else None
        if cache is not None:
            self._check_cache(cache)
        if self.cache_name is None:
            return None
        if not self.layout.causal:
            given["use_cache"] = False
            return None
        parts = module.modules() if module.training else ()
        checkpointed = [part for part in parts if vars(part).get("gradient_checkpointing")]
        if cache is not None and checkpointed:
            if torch.is_grad_enabled():
                raise ValueError("gradient checkpointing cannot use a cache: call .eval(), or pass no cache")
            # Without gradients, as in `generate`, all that it would do is hide the cache from the layers.
            _current.checkpointing_paused = checkpointed
            for part in checkpointed:
                part.gradient_checkpointing = False
        use_cache = bool(_setting(given, self.config, "use_cache"))
        given["use_cache"] = use_cache and (cache is not None or not checkpointed)
        if cache is None and given["use_cache"]:
            cache = self.new_cache()
        given[self.cache_name] = cache
        return cache

    def _make_step(self, given: dict[str, Any], cache: PatternCache | None, tokens: Tensor) -> Step:
        if tokens is given.get("input_ids") and tokens.ndim != 2:
            raise ValueError(f"input_ids has shape {tuple(tokens.shape)}; expected (batch, length)")
        shape = batch_size, count = tokens.shape[0], tokens.shape[1]
        start, so_far = (0, documents.START) if cache is None else (cache.length, cache.progress)
        real = inputs.real_tokens(given.get("attention_mask"), batch_size, start + count)
        if cache is not None and start:
            cache.check_call(batch_size, real)
        new = None if real is None or real[:, start:].all() else real[:, start:]
        progress, ids = documents.advance(so_far, given, new, shape)
        if ids is not None and not family_of(name := self.config.model_type).packs:
            raise ValueError(
                f"the arguments pack several documents into a row, which {name}'s layers would mix"
            )
        named = inputs.named_inputs(given, self.config.model_type)
        if self.has_images:
            named[inputs.IMAGE] = inputs.image_numbers(given.get("token_type_ids"), start, count)
        # Such a family's layers are given their inputs by the model.
        is_carried = family_of(self.config.model_type).inputs is not None
        shared, tables = ({}, {}) if is_carried else split_inputs(self.stacks[0], named, {})
        batch = prepare(attention_mask=new, document_ids=ids, inputs=shared)
        positions = torch.from_numpy(np.where(True if new is None else new, progress.position, -1))
        if self.streaming is not None:
            given["position_ids"] = torch.zeros(1, count, dtype=torch.int64, device=tokens.device)
        if cache is not None:
            cache.caller = cache.caller or id(self)
            cache.begin_call(real, progress)
        return Step(
            stacks=self.stacks,
            causal=self.layout.causal,
            caches=None if cache is None else cache.stores,
            start=start,
            positions=positions,
            batch=batch,
            tables=tables,
            streaming=None if self.streaming is None else StreamingStep(self.streaming, positions),
            arguments=frozenset(given),
        )


Calls = Hooks  # its name in release 0.1's pickles


def before_head(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call can fail after the layers have cached it, so it ends only with the outermost module's."""
    model_type = getattr(getattr(module, "config", None), "model_type", "")
    if "attnspec_inputs" in kwargs and family_of(model_type).inputs:
        args, kwargs = (), _by_name(module, args, kwargs)
        inputs.named_inputs(kwargs, model_type)  # before the head fills in a default of its own
    _current.head_arguments = {name: kwargs[name] for name in _EASILY_DROPPED if name in kwargs}
    for cache in _caches_among(*args, *kwargs.values()):
        cache.caller = cache.caller or id(module)
    return args, kwargs


def after_head(module: Any, args: tuple[Any, ...], *kwargs_and_output: Any) -> None:
    _current.head_arguments = {}
    *kwargs, output = kwargs_and_output  # torch may leave out the keywords when the call has raised
    for cache in _caches_among(*args, *dict(*kwargs).values()):
        cache.end_call(id(module), succeeded=output is not None)


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(module.forward).parameters if args else ()
    return dict(zip(names, args, strict=False)) | kwargs


def _caches_among(*values: Any) -> list[PatternCache]:
    return [value for value in values if isinstance(value, PatternCache)]


def _end_step() -> None:
    for part in _current.checkpointing_paused:
        part.gradient_checkpointing = True
    running.step, _current.cache, _current.checkpointing_paused = None, None, ()


def _setting(given: dict[str, Any], config: Any, name: str) -> Any:
    return getattr(config, name, None) if given.get(name) is None else given[name]
