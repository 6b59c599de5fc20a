"""The hooks around each call of a patterned stack of layers: its arguments are checked, and become a step."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from attnspec import dsl
from attnspec.compiler import ir
from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.layout import Layout
from attnspec.hf import (
    checkpoint,
    documents,
    generation,
    heads,
    inputs,
    interface,
    latent,
    layouts,
    own_states,
    relative_bias,
    spans,
    structure,
)
from attnspec.hf.cache import CACHE_NAMES, DeferredCache, PatternCache, self_attention_cache
from attnspec.hf.families import family_of
from attnspec.hf.heads import after_head, before_head  # noqa: F401 (release 0.1's pickles look for them here)
from attnspec.hf.step import KEYWORD, Mask, PlainStep, Step, running
from attnspec.hf.streaming import Streaming, StreamingStep, split
from attnspec.hf.structure import Part
from attnspec.module import Stack, compile
from attnspec.runtime.batch import prepare
from attnspec.runtime.tracing import outside_graph


class _Current(threading.local):
    cache: PatternCache | None = None
    checkpointing_paused: Sequence[Any] = ()
    deferred: Any = None  # under torch.compile: the arguments of a call whose cache is filled later


_current = _Current()


class Hooks:
    """The hooks of one body. They hold no reference to it, so it is copied, pickled and freed as before."""

    # Release 0.1's pickles lack these.
    cross_layout: Layout | None = None
    cross: Stack | None = None
    is_text, has_spans, is_latent, takes_keywords = True, False, False, False
    other_inputs: frozenset[str] | None = None  # in an encoder-decoder: those of the other body's files

    def __init__(
        self,
        part: Part,
        layout: Layout,
        backend: str | Sequence[str],
        streaming: bool,
        has_spans: bool,
        cross: tuple[Part, Layout] | None = None,
    ) -> None:
        body = part.body
        self.config, self.layout, self.has_spans = body.config, layout, has_spans
        # Gemma 3's text layers, without the model that would make their masks, read the token types.
        self.has_images = body.config.model_type == "gemma3_text" and inputs.IMAGE in layout.inputs
        to_run = layouts.to_run(layout, part)
        files, slots = split(to_run) if streaming else ([to_run], ())
        self.streaming = Streaming(body, slots) if streaming else None
        self.stacks = [compile(file, backend) for file in files]
        if cross is not None:
            self.cross_layout, self.cross = cross[1], compile(layouts.to_run(cross[1], cross[0]), backend)
        self.signature = f"{layout}{' (streaming)' * streaming}"
        parameters = inspect.signature(body.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in parameters), None)
        self.is_text = structure.TEXT in parameters
        self.takes_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.is_latent = any(map(latent.is_latent, part.attention.values()))
        self.own_layers = own_states.empty_layers(body.config) if layout.causal else {}

    def __getstate__(self) -> dict[str, Any]:
        texts = {"layout": str(self.layout), "cross_layout": self.cross_layout and str(self.cross_layout)}
        return vars(self) | texts | {"own_layers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cross = state.get("cross_layout")
        vars(self).update(
            state, layout=dsl.as_layout(state["layout"]), cross_layout=cross and dsl.parse(cross)
        )
        self.own_layers = own_states.empty_layers(self.config) if self.layout.causal else {}
        if "is_text" not in state and self.config._attn_implementation == checkpoint.NAME:
            # Release 0.1 did not.
            checkpoint.write(self.config, checkpoint.Stored(self.layout, self.streaming is not None))

    @property
    def layouts(self) -> dict[str, Layout]:
        """By the parts' names."""
        own = {structure.DECODER if self.layout.causal else structure.ENCODER: self.layout}
        return own if self.cross_layout is None else own | {structure.CROSS: self.cross_layout}

    def new_cache(self, rollback: int = 0, for_encoder: bool = False) -> Any:
        cache = PatternCache(self.stacks, self.signature, rollback, self.own_layers)
        has_encoder = for_encoder or self.other_inputs is not None
        return EncoderDecoderCache(cache, DynamicCache()) if has_encoder else cache

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = heads.by_name(module, args, kwargs)
        if torch.compiler.is_compiling() and self._is_traceable(module, given):
            return self._begin(module, given)
        return outside_graph(self._begin, module, given)  # it reads values on the host

    def after(self, module: Any, args: Any, output: Any) -> None:
        """`output` is None if the call raised."""
        if _current.cache is not None:
            _current.cache.end_call(id(self), succeeded=output is not None)
        if _current.deferred is not None and output is not None and self.cache_name is not None:
            output[self.cache_name] = DeferredCache(partial(self._replay, *_current.deferred))
        _end_step()

    def prepare_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> None:
        """Stands in for the step of `generate` that makes the cache."""
        has_encoder = self.other_inputs is not None
        mask = model_kwargs.get("decoder_attention_mask" if has_encoder else "attention_mask")
        generation.check_settings(generation_config, mask)
        if (named := model_kwargs.get("attnspec_inputs")) is not None:
            model_kwargs["attnspec_inputs"] = generation.WholeInputs(named)
        if self.cache_name is None:
            return
        if (cache := model_kwargs.get(self.cache_name)) is not None:
            # `generate` drops a mask without padding, and notes its length.
            length = getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]
            generation.leave_a_token_to_run(self._adopt(cache), None if has_encoder else length)
        elif generation_config.use_cache is not False:
            for_encoder = model_kwargs.get("encoder_hidden_states") is not None
            model_kwargs[self.cache_name] = cache = self.new_cache(for_encoder=for_encoder)
            if generation_config.is_assistant:
                cache.activate_past_recording(recurrent_states_to_keep=generation_config.num_assistant_tokens)

    def _is_traceable(self, module: Any, given: dict[str, Any]) -> bool:
        if not self.is_text:
            return True
        if self.streaming is not None or any(given.get(name) is not None for name in CACHE_NAMES):
            return False
        can_defer = not (self.own_layers or self.is_latent or self.cross is not None)
        return can_defer or not self._makes_cache(module, given)

    def _begin(self, module: Any, given: dict[str, Any]) -> Any:
        mask = given.get("attention_mask")
        masks = list(mask.values()) if isinstance(mask, dict) else [mask]
        if masks and all(isinstance(x, Step) for x in masks):
            return None  # in release 0.1's pickles of Gemma 3, the model around this one has made the step
        _end_step()  # Ctrl-C skips `after`
        given, types = heads.with_dropped(given), {**heads.seen.arguments, **given}
        if self.is_text and self.other_inputs is None:
            heads.seen.arguments = {}
        self._refuse_what_is_unsupported(given)
        if not self.is_text:
            named = self._own_inputs(given.pop("attnspec_inputs", None) or {}, self.cross_layout)
            inputs.split(self.stacks[0], named, ())
            running.step = PlainStep(self.stacks[0], named, frozenset(given))
            return (), given | ({KEYWORD: running.step} if self.takes_keywords else {})
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is None:
            return None  # the model says what is missing
        if tokens is given.get("input_ids") and tokens.ndim != 2:
            raise ValueError(f"input_ids has shape {tuple(tokens.shape)}; expected (batch, length)")
        made_outside = [x for x in masks if isinstance(x, Mask)]
        if made_outside:
            given["attention_mask"] = made_outside[0].padding
        if torch.compiler.is_compiling():
            if self._makes_cache(module, given):
                _current.deferred = dict(given), tokens.detach(), []
            given |= {"use_cache": False} if self.cache_name else {}
        else:
            _current.cache = self._choose_cache(module, given)
        running.step = step = self._make_step(given, _current.cache, tokens)
        if _current.deferred is not None:
            step.recorded = _current.deferred[2]
            _current.deferred = (*_current.deferred, step)
        step.typed = next((types[x].shape[-1] for x in heads.TOKEN_TYPES if types.get(x) is not None), None)
        for each in made_outside:
            interface.read_mask(step, each.request)
        if made_outside and isinstance(mask, dict):
            given["attention_mask"] = {name: step if isinstance(x, Mask) else x for name, x in mask.items()}
        shares_keys = getattr(self.config, "num_kv_shared_layers", 0)
        if shares_keys and "logits_to_keep" in inspect.signature(module.forward).parameters:
            # Given a count, such layers cut their queries out of the mask. The head picks the logits anyway.
            given["logits_to_keep"] = torch.arange(tokens.shape[1], device=tokens.device)
        return (), given | ({KEYWORD: step} if self.takes_keywords else {})

    def _replay(self, given: dict[str, Any], tokens: Tensor, calls: list[Any], traced: Step) -> PatternCache:
        """The cache that a compiled call would have filled."""
        cache = self.new_cache()
        step = replace(self._make_step(given, cache, tokens), batch=traced.batch)
        with torch.no_grad():
            for number, query_heads, k, v, own, scoring in calls:
                q = k[:, :1].expand(-1, query_heads, -1, -1)  # the outputs are not wanted
                step.attend(number, q, k, v, own, **scoring | {"dropout_p": 0.0})
        cache.end_call(id(self), succeeded=True)
        return cache

    def _refuse_what_is_unsupported(self, given: dict[str, Any]) -> None:
        if self.config._attn_implementation != checkpoint.NAME:
            raise ValueError(
                f"the attention implementation was changed to {self.config._attn_implementation!r} after "
                "attnspec.hf.apply: call attnspec.hf.remove(model) first"
            )
        if _setting(given, self.config, "output_attentions"):
            raise ValueError("output_attentions is not supported: attnspec never forms the attention weights")
        if given.get("return_shared_kv_states"):
            raise ValueError("return_shared_kv_states is not supported: the keys stay in the pattern's cache")
        if given.get("encoder_hidden_states") is not None and self.cross is None:
            raise ValueError("got encoder_hidden_states, but the model has no cross-attention")

    def _adopt(self, given: Any) -> PatternCache:
        """An empty DynamicCache becomes ours in place, as the caller may go on with that object."""
        cache = self_attention_cache(given)
        if type(cache) is DynamicCache and not cache.offloading and not cache.get_seq_length():
            cache.__class__ = PatternCache
            PatternCache.__init__(cache, self.stacks, self.signature, 0, self.own_layers)
        if not isinstance(cache, PatternCache):
            raise ValueError(
                f"got a {type(cache).__name__}, which would keep the wrong keys for the pattern: pass no cache, "
                "an empty DynamicCache, the one that the model returned, or attnspec.hf.new_cache(model)"
            )
        if cache.signature != self.signature:
            raise ValueError("this cache was made for another pattern: start a new one")
        cache.check_usable()
        return cache

    def _makes_cache(self, module: Any, given: dict[str, Any]) -> bool:
        """If it is given none. With a cache, latent attention takes more products, which training is spared."""
        if self.cache_name is None or not self.layout.causal:
            return False
        is_spared = module.training and (self.is_latent or bool(_checkpointed(module)))
        return bool(_setting(given, self.config, "use_cache")) and not is_spared

    def _choose_cache(self, module: Any, given: dict[str, Any]) -> PatternCache | None:
        passed = [cache for name in CACHE_NAMES if (cache := given.pop(name, None)) is not None]
        if self.cache_name is None or not self.layout.causal:
            if any(self_attention_cache(cache).get_seq_length() for cache in passed):
                raise ValueError(f"got a cache with tokens in it, but {type(module).__name__} takes none")
            given |= {"use_cache": False} if self.cache_name else {}
            return None
        cache = passed[0] if passed else None
        if cache is None and self._makes_cache(module, given):
            cache = self.new_cache(for_encoder=given.get("encoder_hidden_states") is not None)
        given[self.cache_name], given["use_cache"] = cache, cache is not None
        if cache is None:
            return None
        ours = self._adopt(cache)
        if checkpointed := _checkpointed(module):
            if torch.is_grad_enabled():
                raise ValueError("gradient checkpointing cannot use a cache: call .eval(), or pass no cache")
            # Without gradients, as in `generate`, all that it would do is hide the cache from the layers.
            _current.checkpointing_paused = checkpointed
            for part in checkpointed:
                part.gradient_checkpointing = False
        return ours

    def _own_inputs(self, named: Mapping[str, Any], beside: Layout | None) -> dict[str, Any]:
        """Less those that only the model's other files declare."""
        others = {*(self.other_inputs or ()), *(() if beside is None else beside.inputs)}
        named = by_lower_case_name(named)
        return {name: x for name, x in named.items() if name in self.layout.inputs or name not in others}

    def _mixes_documents(self, given: dict[str, Any]) -> str | None:
        """The error for packed documents, if anything but self-attention would reach across them."""
        name = self.config.model_type
        has_encoder = self.other_inputs is not None or given.get("encoder_hidden_states") is not None
        has_mixers = self.own_layers or not all(layer.attends for layer in self.layout)
        if family_of(name).packs and not has_encoder and not has_mixers:
            return None
        return f"the arguments pack several documents into a row, which {name}'s layers would mix"

    def _make_step(self, given: dict[str, Any], cache: PatternCache | None, tokens: Tensor) -> Step:
        shape = rows, count = tokens.shape[0], tokens.shape[1]
        start, stack = 0 if cache is None else cache.length, self.stacks[0]
        read = documents.traced if torch.compiler.is_compiling() else documents.read
        text = read(
            given, shape, cache, self._mixes_documents(given), relative_bias.TABLE in stack[0].layer.inputs
        )

        are_whole = isinstance(given.get("attnspec_inputs"), generation.WholeInputs)
        everything = inputs.named_inputs(given, self.config.model_type)
        named = self._own_inputs(everything, self.cross_layout)
        named = generation.inputs_of_step(named, stack, rows, start, count) if are_whole else named
        span_input = spans.input_of(self.layout) if self.has_spans or self.has_images else None
        if span_input in named:
            span_input = ""
        elif span_input is not None:
            named[span_input] = torch.zeros(1, count, dtype=torch.int64, device="cpu")
            if self.has_images and (types := given.get("token_type_ids")) is not None:
                named[span_input] = spans.numbers(
                    spans.from_token_types(types[:, -count:]), start, count, count
                )
        # Such a family's layers are given their inputs by the model.
        is_carried = family_of(self.config.model_type).inputs is not None
        brought = (relative_bias.TABLE, *([interface.INDICES] if self.own_layers else ()))
        shared, tables = ({}, {}) if is_carried else inputs.split(stack, named, brought)
        batch = prepare(attention_mask=text.mask, document_ids=text.document_ids, inputs=shared)
        cross = None
        if given.get("encoder_hidden_states") is not None:
            cross = self._make_cross_step(given, everything, are_whole, text, rows, start)
        if self.streaming is not None:
            given["position_ids"] = torch.zeros(1, count, dtype=torch.int64, device=tokens.device)
        if cache is not None:
            cache.caller = cache.caller or id(self)
            cache.begin_call(text.real, text.progress)
        return Step(
            stacks=self.stacks,
            causal=self.layout.causal,
            caches=None if cache is None else cache.stores,
            start=start,
            count=count,
            real=text.real,
            batch=batch,
            tables=tables,
            streaming=None if self.streaming is None else StreamingStep(self.streaming, text.positions),
            arguments=frozenset(given),
            cross=cross,
            span_input=span_input,
        )

    def _make_cross_step(
        self,
        given: dict[str, Any],
        named: Mapping[str, Any],
        are_whole: bool,
        text: Any,
        rows: int,
        start: int,
    ) -> PlainStep:
        assert self.cross is not None and self.cross_layout is not None
        if start and any(_counts_queries(module.layer.pattern) for module in self.cross):
            raise ValueError(
                "a cross pattern whose `links` or `random` count the queries cannot go on from cached tokens: "
                "pass use_cache=False, or use links(table, by_slot=true)"
            )
        named = {name: x for name, x in by_lower_case_name(named).items() if name in self.cross_layout.inputs}
        named = (
            generation.inputs_of_step(named, self.cross, rows, 0, 0, are_keys=False) if are_whole else named
        )
        inputs.split(self.cross, named, [layouts.QUERY_POSITION])
        named[layouts.QUERY_POSITION] = text.positions.clamp(min=0)
        return PlainStep(self.cross, named, frozenset(given), text.mask)


Calls = Hooks  # its name in release 0.1's pickles


def _counts_queries(pattern: Any) -> bool:
    nodes = ir.walk(pattern)
    return any(isinstance(x, ir.Random) or (isinstance(x, ir.Links) and not x.by_slot) for x in nodes)


def _checkpointed(module: Any) -> list[Any]:
    parts = module.modules() if module.training else ()
    return [part for part in parts if getattr(part, "gradient_checkpointing", False)]


def _end_step() -> None:
    for part in _current.checkpointing_paused:
        part.gradient_checkpointing = True
    running.step, _current.cache, _current.checkpointing_paused, _current.deferred = None, None, (), None


def _setting(given: dict[str, Any], config: Any, name: str) -> Any:
    return getattr(config, name, None) if given.get(name) is None else given[name]
