"""The hooks around each call of a patterned stack of layers: its arguments are checked, and become a step."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnspec import stored
from attnspec.hf import checkpoint, deferred, generation, heads, inputs, patches, recomputing
from attnspec.hf.adapters import spans
from attnspec.hf.cache import CACHE_NAMES, PatternCache, is_empty_dynamic, self_attention_cache
from attnspec.hf.step import KEYWORD, Mask, PlainStep, Step, running
from attnspec.hf.step_maker import StepMaker
from attnspec.runtime.tracing import outside_graph


@stored.storable
class Hooks(StepMaker):
    """The hooks of one body."""

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = heads.by_name(module, args, kwargs)
        if not torch.compiler.is_compiling():
            return outside_graph(self._begin, module, given)  # it reads values on the host
        if self._is_traceable(given):
            return self._begin(module, given)
        from attnspec.runtime.dynamo import untraced_model_call

        return untraced_model_call(self._begin, module, given)

    def after(self, module: Any, args: Any, *kwargs_and_output: Any) -> Any:
        """The output is None if the call raised. torch may then leave out the keywords."""
        output = kwargs_and_output[-1]
        if running().cache is not None:
            running().cache.end_call(id(self), succeeded=output is not None)
        if running().deferred is not None and output is not None:
            traced, fill = running().deferred
            output = deferred.with_cache(output, traced, deferred.DeferredCache(fill))
        _end_step()
        return output

    def prepare_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> None:
        """Stands in for the step of `generate` that makes the cache."""
        has_encoder = self.other_inputs is not None
        mask = model_kwargs.get("decoder_attention_mask" if has_encoder else "attention_mask")
        generation.check_settings(generation_config, mask)
        if (named := model_kwargs.get("attnspec_inputs")) is not None:
            model_kwargs["attnspec_inputs"] = generation.WholeInputs(named)
        if (ids := model_kwargs.get("document_ids")) is not None:
            model_kwargs["document_ids"] = generation.WholeDocuments(ids)
        if self.cache_name is None:
            return
        if has_encoder and is_empty_dynamic(model_kwargs.get(self.cache_name)):
            # It has no place for the encoder's keys, and Whisper passes it again for each segment.
            del model_kwargs[self.cache_name]
        if (cache := model_kwargs.get(self.cache_name)) is not None:
            # `generate` drops a mask without padding, and notes its length.
            length = getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]
            generation.leave_a_token_to_run(self._adopt(cache), None if has_encoder else length)
        elif generation_config.use_cache is not False:
            model_kwargs[self.cache_name] = cache = self.new_cache(given=model_kwargs)
            if generation_config.is_assistant:
                cache.activate_past_recording(recurrent_states_to_keep=generation_config.num_assistant_tokens)

    def _is_traceable(self, given: dict[str, Any]) -> bool:
        if not self.is_text:
            return True
        reads_types = (self.has_spans or self.has_images) and spans.input_of(self.layout) is not None
        if reads_types and heads.count_token_types(given) is not None:
            return False
        return self.streaming is None and not _has_callers_cache(given)

    def _begin(self, module: Any, given: dict[str, Any]) -> Any:
        mask = given.get("attention_mask")
        masks = list(mask.values()) if isinstance(mask, dict) else [mask]
        if masks and all(isinstance(x, Step) for x in masks):
            return None  # in release 0.1's pickles of Gemma 3, the model around this one has made the step
        _end_step()  # Ctrl-C skips `after`
        has_callers_cache = _has_callers_cache(given)
        given, typed = heads.with_dropped(given), heads.count_token_types(given)
        is_for_text = running().head_arguments.get(heads.TAKES_TEXT)
        if self.is_text and self.other_inputs is None:
            running().head_arguments = {}
        self._refuse_what_is_unsupported(given)
        if not self.is_text:
            if given.pop("document_ids", None) is not None and not is_for_text:
                raise ValueError(f"got document_ids, but {type(module).__name__} takes no text to pack")
            named = self._own_inputs(given.pop("attnspec_inputs", None) or {}, self.cross_layout)
            inputs.split(self.stacks[0], named, ())
            patches.check_shape(self.stacks[0].layout.grid, given.get("pixel_values"), self.config)
            for part in _checkpointed(module):
                recomputing.keep_step(part)
            running().step = PlainStep(self.stacks[0], named, frozenset(given))
            return (), given | ({KEYWORD: running().step} if self.takes_keywords else {})
        tokens: Any = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if not isinstance(tokens, torch.Tensor):
            return None  # the model says what is missing
        if given.get("input_ids") is not None and tokens.ndim != 2:
            raise ValueError(f"input_ids has shape {tuple(tokens.shape)}; expected (batch, length)")
        made_outside = [x for x in masks if isinstance(x, Mask)]
        if isinstance(mask, dict) and (dense := [x for x in masks if getattr(x, "ndim", 0) == 4]):
            given["attention_mask"] = dense[0]  # the caller's own, to be refused by its shape
        if made_outside:
            given["attention_mask"] = made_outside[0].padding
        needs_cache = has_callers_cache or self._makes_cache(module, given)
        defers = needs_cache and torch.compiler.is_compiling()
        if needs_cache and not defers:
            running().cache = self._choose_cache(module, given)
        else:
            self._drop_cache(given)
        arguments = dict(given)
        running().step = step = self._make_step(given, running().cache, tokens, made_outside, typed)
        if defers:
            given |= self._defer_cache(arguments, tokens, step)
        if made_outside and isinstance(mask, dict):
            given["attention_mask"] = {name: step if isinstance(x, Mask) else x for name, x in mask.items()}
        shares_keys = getattr(self.config, "num_kv_shared_layers", 0)
        if shares_keys and "logits_to_keep" in inspect.signature(module.forward).parameters:
            # Given a count, such layers cut their queries out of the mask. The head picks the logits anyway.
            given["logits_to_keep"] = torch.arange(tokens.shape[1], device=tokens.device)
        return (), given | ({KEYWORD: step} if self.takes_keywords else {})

    def _drop_cache(self, given: dict[str, Any]) -> None:
        for name in CACHE_NAMES:
            if (unused := given.pop(name, None)) is not None and self.layout.causal:
                self_attention_cache(unused).attnspec_left_empty = True  # the model around may return it
        given |= {"use_cache": False} if self.cache_name else {}

    def _defer_cache(self, given: dict[str, Any], tokens: Tensor, step: Step) -> dict[Any, Any]:
        """The arguments under which a compiled call records what its cache will need."""
        step.recorded = []
        traced = deferred.TracedCache(self.config, len(self.stacks[0]), list(self.own_layers))
        device = tokens.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        cache = self._with_cross_cache(traced, given)
        running().deferred = cache, partial(self._replay, given, tokens.detach(), step, traced.own, autocast)
        return {self.cache_name: cache, "use_cache": True}

    def _refuse_what_is_unsupported(self, given: dict[str, Any]) -> None:
        if self.config._attn_implementation != checkpoint.NAME:
            raise ValueError(
                f"the attention implementation was changed to {self.config._attn_implementation!r} after "
                "attnspec.hf.apply: call attnspec.hf.remove(model) first"
            )
        if _setting(given, self.config, "output_attentions"):
            raise ValueError("output_attentions is not supported: attnspec never forms the attention weights")
        if _setting(given, self.config, "is_causal") not in (None, self.layout.causal):
            direction = "causal" if self.layout.causal else "bidirectional"
            raise ValueError(
                f"the model asks for is_causal={not self.layout.causal}, but its pattern is {direction}"
            )
        if given.get("parents") is not None:
            raise ValueError(
                "parents= is not supported: give a tree's pairs in the pattern, and pass document_ids= of "
                "zeros, so that its falling position_ids start no documents"
            )
        if given.get("return_shared_kv_states"):
            raise ValueError("return_shared_kv_states is not supported: the keys stay in the pattern's cache")
        if given.get("encoder_hidden_states") is not None and self.cross is None:
            raise ValueError("got encoder_hidden_states, but the model has no cross-attention")

    def _makes_cache(self, module: Any, given: dict[str, Any]) -> bool:
        """If the caller gives none. Training is spared the products that a cached latent takes."""
        if self.cache_name is None or not self.layout.causal:
            return False
        is_spared = module.training and (self.is_latent or bool(_checkpointed(module)))
        return bool(_passed_caches(given) or _setting(given, self.config, "use_cache")) and not is_spared

    def _choose_cache(self, module: Any, given: dict[str, Any]) -> PatternCache | None:
        passed = [cache for name in CACHE_NAMES if (cache := given.pop(name, None)) is not None]
        if self.cache_name is None or not self.layout.causal:
            if passed and self.other_inputs is None:  # `generate` gives an encoder the decoder's too
                raise ValueError(
                    f"got a cache, but {type(module).__name__} can use none: pass use_cache=False"
                )
            given |= {"use_cache": False} if self.cache_name else {}
            return None
        cache = passed[0] if passed else self.new_cache()
        ours = self._adopt(cache)
        given[self.cache_name], given["use_cache"] = self._with_cross_cache(cache, given), True
        if checkpointed := _checkpointed(module):
            if torch.is_grad_enabled():
                raise ValueError("gradient checkpointing cannot use a cache: call .eval(), or pass no cache")
            # Without gradients, as in `generate`, all that it would do is hide the cache from the layers.
            running().checkpointing_paused = checkpointed
            for part in checkpointed:
                part.gradient_checkpointing = False
        return ours


def _passed_caches(given: dict[str, Any]) -> list[Any]:
    return [given[name] for name in CACHE_NAMES if given.get(name) is not None]


def _has_callers_cache(given: dict[str, Any]) -> bool:
    """Some models make an empty one before they call their layers, which counts as none."""
    passed = _passed_caches(given)
    if running().head_arguments.get(heads.GOT_NO_CACHE):
        return not all(is_empty_dynamic(self_attention_cache(cache)) for cache in passed)
    return bool(passed)


def _checkpointed(module: Any) -> list[Any]:
    parts = module.modules() if module.training else ()
    return [part for part in parts if part.__dict__.get("gradient_checkpointing")]


def _end_step() -> None:
    now = running()
    for part in now.checkpointing_paused:
        part.gradient_checkpointing = True
    now.step, now.cache, now.checkpointing_paused, now.deferred = None, None, (), None


def _setting(given: dict[str, Any], config: Any, name: str) -> Any:
    return getattr(config, name, None) if given.get(name) is None else given[name]
