"""The hooks before and after each call of a patterned model, and the one in `generate`.

A body (a stack of layers with a pattern) gets `Hooks.before`, which checks the call's arguments, chooses its
cache, and has `patterns.py` make its step. A head (a model around a body) gets `before_head` or
`before_inner`, which note what the caller gave. Each opens a context, which the hook after the call closes:
see `context.py`. Pickled models hold these hooks by their names.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from attnspec import checkpoint, stored
from attnspec.hf import compat, discover, documents, generation, layouts, trees
from attnspec.hf.attention import STEP_KEYWORD, Mask, PlainStep, Step
from attnspec.hf.context import (
    Arguments,
    CallerNotes,
    ForwardContext,
    anchored,
    close_context,
    keep_step,
    open_context,
)
from attnspec.hf.families.registry import family_of
from attnspec.hf.kv_cache import (
    CACHE_NAMES,
    PatternCache,
    is_empty_dynamic,
    self_attention_cache,
)
from attnspec.hf.patterns import BodyPatterns, split_layer_inputs, take_named_inputs
from attnspec.hf.traced_cache import TracedCache, begin_traced_step, with_callers_cache, with_deferred_cache
from attnspec.runtime.tracing import constant, is_exporting, outside_graph

# Some heads accept any keyword and pass none on, so the body gets these from the context.
EASILY_DROPPED = ("attnspec_inputs", "cu_seq_lens_q", "seq_idx", "document_ids", "parents")
_OF_TEXT = ("document_ids", "parents")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")

NewArguments = tuple[tuple[Any, ...], Arguments] | None  # what a hook returns to torch: None changes nothing


@stored.StorableFunction
def before_head(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> NewArguments:
    """The hook of the outermost head, which alone can tell whether the caller passed a cache."""
    context = open_context(module)
    context.caller = CallerNotes()
    context.caller.gave_no_cache = not any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
    return _note_arguments(context, args, kwargs)


@stored.StorableFunction
def before_inner(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> NewArguments:
    """The hook of a head that lies within another."""
    return _note_arguments(open_context(module), args, kwargs)


@stored.StorableFunction
def after_head(module: nn.Module, *arguments_and_output: Any) -> Any:
    """The hook after a head's call. If that raised, the output is None, and torch may omit the keywords."""
    return close_context(module, arguments_and_output[-1])


def _note_arguments(context: ForwardContext, args: tuple[Any, ...], kwargs: Arguments) -> NewArguments:
    """Notes what the body needs of a head's arguments, and returns those that the head is to get."""
    model_type = getattr(getattr(context.module, "config", None), "model_type", "")
    if "attnspec_inputs" in kwargs and family_of(model_type).inputs:
        kwargs = _by_name(context.module, args, kwargs)
        args = ()
        take_named_inputs(kwargs, model_type)  # before the head fills in a default of its own
    caller = context.caller
    caller.keywords.update({name: kwargs[name] for name in EASILY_DROPPED + _TOKEN_TYPES if name in kwargs})
    if kwargs.get("parents") is not None:
        trees.note_head_arguments(caller, _by_name(context.module, args, kwargs))
    if any(name in kwargs for name in _OF_TEXT) and discover.main_input(context.module) == discover.TEXT:
        caller.packs_text = True
    for cache in map(self_attention_cache, (*args, *kwargs.values())):
        if isinstance(cache, PatternCache):
            context.claim(cache)
    return args, kwargs


@stored.storable
class Hooks(BodyPatterns):
    """The hooks of one body."""

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> NewArguments:
        """Opens the call's context, and returns the arguments that the body is to get."""
        context = open_context(module)
        arguments = _by_name(module, args, kwargs)
        if not torch.compiler.is_compiling():
            return outside_graph(self._begin, context, arguments)  # it reads values on the host
        if self._can_trace(module, context.caller, arguments):
            return self._begin(context, arguments)
        from attnspec.runtime.dynamo import untraced_model_call

        return untraced_model_call(self._begin, context, arguments)

    def after(self, module: nn.Module, *arguments_and_output: Any) -> Any:
        """Closes the call's context, as `after_head` does."""
        return close_context(module, arguments_and_output[-1])

    def prepare_generation(
        self, settings: GenerationConfig, arguments: Arguments, *_: Any, **__: Any
    ) -> None:
        """Stands in for the step of `generate` that puts a cache among the model's arguments."""
        has_encoder = self.encoder_decoder_inputs is not None
        mask = arguments.get("decoder_attention_mask" if has_encoder else "attention_mask")
        generation.check_settings(settings, mask)
        generation.mark_as_whole(arguments)
        if self.cache_name is None:
            return
        if has_encoder and is_empty_dynamic(arguments.get(self.cache_name)):
            # It has no place for the encoder's keys, and Whisper passes it again for each segment.
            del arguments[self.cache_name]
        cache = arguments.get(self.cache_name)
        if cache is not None:
            # `generate` drops a mask without padding, and notes its length.
            length = getattr(settings, compat.MASK_LENGTH.name, None) if mask is None else mask.shape[1]
            generation.leave_a_token_to_run(self.adopt(cache), None if has_encoder else length)
        elif settings.use_cache is not False:
            cache = self.with_cross_cache(self.new_cache(), arguments)
            arguments[self.cache_name] = cache
            if settings.is_assistant:
                cache.activate_past_recording(recurrent_states_to_keep=settings.num_assistant_tokens)

    def _can_trace(self, module: nn.Module, caller: CallerNotes, arguments: Arguments) -> bool:
        if not self.is_text:
            return True
        has_token_types = _count_token_types(caller, arguments) is not None
        if not all(adapter.can_trace(has_token_types) for adapter in self.adapters):
            return False
        return not _has_callers_cache(caller, arguments) or self._can_trace_step(module, caller, arguments)

    def _can_trace_step(self, module: nn.Module, caller: CallerNotes, arguments: Arguments) -> bool:
        """Returns whether a call on the caller's cache needs no more than the ops of traced_cache.py."""
        cache = _passed_caches(arguments)[0]
        if (
            not isinstance(cache, PatternCache)
            or cache.has_kept_padding
            or not self.cache_name
            or is_exporting()
        ):
            return False
        shares_keys = any(layer.model.kv_from is not None for layer in self.layout)
        if self.adapters or self.own_layers or shares_keys or self._has_encoder(arguments):
            return False
        if torch.is_grad_enabled() or module.training or self._setting(arguments, "output_attentions"):
            return False
        if torch.distributed.is_available() and torch.distributed.is_initialized():  # heads may be split
            return False
        arguments = caller.keywords | arguments
        arrays = [arguments.get(name) for name in ("attention_mask", *documents.MARKERS)]
        if arguments.get("parents") is not None or not all(isinstance(x, Tensor | None) for x in arrays):
            return False
        return constant(_has_owner, cache.anchor)

    def _begin(self, context: ForwardContext, arguments: Arguments) -> NewArguments:
        """Gives the context its step."""
        masks = _masks_among(arguments)
        if masks and all(isinstance(mask, Step) for mask in masks):
            context.step = masks[0]  # the hooks of a model around this one have made it
            return None
        dropped = {name: value for name, value in context.caller.keywords.items() if name in EASILY_DROPPED}
        arguments = dropped | arguments
        self._refuse_what_is_unsupported(arguments)
        self.check_layers(context.module)
        make_step = self._text_step if self.is_text else self._plain_step
        context.step = make_step(context, arguments)
        if context.step is None:
            return None
        if self._setting(arguments, "output_attentions"):
            context.step.wants_weights = True
            if isinstance(context.step, Step) and context.step.cross is not None:
                context.step.cross.wants_weights = True
        if self.takes_keywords:
            arguments[STEP_KEYWORD] = context.step
        return (), arguments

    def _plain_step(self, context: ForwardContext, arguments: Arguments) -> PlainStep:
        """Returns the step for images or sound, and takes our keywords out of the arguments."""
        for name in _OF_TEXT:
            if arguments.pop(name, None) is not None and not context.caller.packs_text:
                raise ValueError(f"got {name}, but {type(context.module).__name__} takes no text to pack")
        stack = self.stacks[0]
        inputs = self.without_other_parts_inputs(arguments.pop("attnspec_inputs", None) or {})
        split_layer_inputs(stack, inputs, ())  # only to check their names
        layouts.check_image_fits(stack.layout.grid, arguments.get("pixel_values"), self.config)
        for layer in _checkpointed(context.module):
            keep_step(layer)
        return PlainStep(stack, inputs, frozenset(arguments))

    def _text_step(self, context: ForwardContext, arguments: Arguments) -> Step | None:
        """Returns the step for text, and makes the arguments those that the body is to get."""
        has_callers_cache = _has_callers_cache(context.caller, arguments)
        token_types = _count_token_types(context.caller, arguments)
        numbering = None
        if arguments.get("parents") is not None:
            self.check_takes_trees(arguments)
            numbering = trees.Numbering.of(context.module, context.caller, arguments)
        if self.encoder_decoder_inputs is None:
            context.caller.clear()  # the notes were for this call; an encoder leaves them to the decoder
        has_ids = arguments.get("input_ids") is not None
        tokens = arguments.get("input_ids" if has_ids else "inputs_embeds")
        if not isinstance(tokens, Tensor):
            return None  # the model says what is missing
        if has_ids and tokens.ndim != 2:
            raise ValueError(f"input_ids has shape {tuple(tokens.shape)}; expected (batch, length)")

        # A head may have made the masks, in a dict with one for each type of layer.
        passed_mask = arguments.get("attention_mask")
        masks = _masks_among(arguments)
        heads_masks = [mask for mask in masks if isinstance(mask, Mask)]
        dense_masks = [mask for mask in masks if getattr(mask, "ndim", 0) == 4]
        if heads_masks:
            arguments["attention_mask"] = heads_masks[0].padding
        elif dense_masks:
            arguments["attention_mask"] = dense_masks[0]  # the caller's own, to be refused by its shape

        if has_callers_cache and torch.compiler.is_compiling():
            return self._traced_step(context, arguments, tokens)
        needs_cache = has_callers_cache or self._makes_cache(context.module, arguments)
        defers_cache = needs_cache and torch.compiler.is_compiling()
        cache = None
        if needs_cache and not defers_cache:
            cache = self._choose_cache(context, arguments)
        else:
            self._drop_cache(arguments)
        arguments_as_passed = dict(arguments)
        step = self.make_step(arguments, cache, tokens, heads_masks, token_types, numbering)
        if defers_cache:
            arguments_as_passed["position_ids"] = arguments.get("position_ids")  # a tree has got its own
            arguments.update(self._defer_cache(context, arguments_as_passed, tokens, step))

        if heads_masks and isinstance(passed_mask, dict):
            arguments["attention_mask"] = {
                name: step if isinstance(mask, Mask) else mask for name, mask in passed_mask.items()
            }
        shares_keys = getattr(self.config, "num_kv_shared_layers", 0)
        if shares_keys and discover.argument_named(context.module, "logits_to_keep"):
            # Given a count, such layers cut their queries out of the mask. The head picks the logits anyway.
            arguments["logits_to_keep"] = torch.arange(tokens.shape[1], device=tokens.device)
        return step

    def _traced_step(self, context: ForwardContext, arguments: Arguments, tokens: Tensor) -> Step:
        """Does the rest of `_text_step` for a compiled call on the caller's cache."""
        assert self.cache_name is not None
        cache = _passed_caches(arguments)[0]
        for name in CACHE_NAMES:
            arguments.pop(name, None)
        context.claim(cache)
        step, arguments[self.cache_name], cache.traced_inputs = begin_traced_step(
            self, cache, arguments, tokens
        )
        arguments["use_cache"] = True
        context.change_output = partial(with_callers_cache, cache)
        return step

    def _refuse_what_is_unsupported(self, arguments: Arguments) -> None:
        implementation = getattr(self.config, compat.ATTENTION_IMPLEMENTATION.name)
        if implementation != checkpoint.NAME:
            raise ValueError(
                f"the attention implementation was changed to {implementation!r} after "
                "attnspec.hf.apply: call attnspec.hf.remove(model) first"
            )
        if self._setting(arguments, "is_causal") not in (None, self.layout.causal):
            direction = "causal" if self.layout.causal else "bidirectional"
            raise ValueError(
                f"the model asks for is_causal={not self.layout.causal}, but its pattern is {direction}"
            )
        if arguments.get("return_shared_kv_states"):
            raise ValueError("return_shared_kv_states is not supported: the keys stay in the pattern's cache")
        if arguments.get("encoder_hidden_states") is not None and self.cross is None:
            raise ValueError("got encoder_hidden_states, but the model has no cross-attention")

    def _setting(self, arguments: Arguments, name: str) -> Any:
        """Returns the argument, or the config's setting of that name if the call has none."""
        return getattr(self.config, name, None) if arguments.get(name) is None else arguments[name]

    def _makes_cache(self, module: nn.Module, arguments: Arguments) -> bool:
        """Returns whether a call whose caller passed no cache is to return a new one."""
        if self.cache_name is None or not self.layout.causal:
            return False
        if self.rounds_latents:  # only a cache gets to see a latent
            return True
        if not (_passed_caches(arguments) or self._setting(arguments, "use_cache")):
            return False
        if not module.training:
            return True
        return all(adapter.caches_in_training for adapter in self.adapters) and not _checkpointed(module)

    def _choose_cache(self, context: ForwardContext, arguments: Arguments) -> PatternCache | None:
        """Returns the caller's cache or a new one, which it puts into the arguments. An encoder has none."""
        passed = _passed_caches(arguments)
        if self.cache_name is None or not self.layout.causal:
            if passed and self.encoder_decoder_inputs is None:  # `generate` gives an encoder the decoder's
                name = type(context.module).__name__
                raise ValueError(f"got a cache, but {name} can use none: pass use_cache=False")
            self._drop_cache(arguments)
            return None
        for name in CACHE_NAMES:
            arguments.pop(name, None)
        whole_cache = passed[0] if passed else self.new_cache()
        cache = self.adopt(whole_cache)
        context.claim(cache)
        arguments[self.cache_name] = self.with_cross_cache(whole_cache, arguments)
        arguments["use_cache"] = True
        checkpointed = _checkpointed(context.module)
        if checkpointed and torch.is_grad_enabled():
            raise ValueError("gradient checkpointing cannot use a cache: call .eval(), or pass no cache")
        # Without gradients, as in `generate`, all that it would do is hide the cache from the layers.
        context.pause_checkpointing(checkpointed)
        return cache

    def _drop_cache(self, arguments: Arguments) -> None:
        """Makes the arguments those of a call without a cache."""
        for name in CACHE_NAMES:
            unused = arguments.pop(name, None)
            if unused is not None and self.layout.causal:
                self_attention_cache(unused).attnspec_left_empty = True  # a head may return it all the same
        if self.cache_name:
            arguments["use_cache"] = False

    def _defer_cache(
        self, context: ForwardContext, arguments: Arguments, tokens: Tensor, step: Step
    ) -> Arguments:
        """Makes a compiled call record what its cache will need. Returns the arguments that it needs too."""
        assert self.cache_name is not None
        step.recorded = []
        traced = TracedCache(self.config, len(self.stacks[0]), list(self.own_layers))
        device = tokens.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        fill = partial(self.replay, arguments, tokens.detach(), step, traced.own, autocast)
        whole_cache = self.with_cross_cache(traced, arguments)
        context.change_output = partial(with_deferred_cache, whole_cache, fill)
        return {self.cache_name: whole_cache, "use_cache": True}


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    names = list(inspect.signature(module.forward).parameters) if args else ()
    return dict(zip(names, args, strict=False)) | kwargs


def _masks_among(arguments: Arguments) -> list[Any]:
    mask = arguments.get("attention_mask")
    return list(mask.values()) if isinstance(mask, dict) else [mask]


def _count_token_types(caller: CallerNotes, arguments: Arguments) -> int | None:
    """Returns how many token types each row has, if the body or a head got any."""
    both = caller.keywords | arguments
    return next((both[name].shape[-1] for name in _TOKEN_TYPES if both.get(name) is not None), None)


def _passed_caches(arguments: Arguments) -> list[Cache]:
    return [arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None]


def _has_callers_cache(caller: CallerNotes, arguments: Arguments) -> bool:
    """Returns whether the caller passed a cache. An empty one that a head has made does not count."""
    passed = _passed_caches(arguments)
    if caller.gave_no_cache:
        return not all(is_empty_dynamic(self_attention_cache(cache)) for cache in passed)
    return len(passed) > 0


def _has_owner(anchor: Tensor) -> bool:
    return anchored(anchor) is not None


def _checkpointed(body: nn.Module) -> list[nn.Module]:
    """Returns the modules in which gradient checkpointing is at work."""
    modules = body.modules() if body.training else ()
    return [module for module in modules if module.__dict__.get("gradient_checkpointing")]
