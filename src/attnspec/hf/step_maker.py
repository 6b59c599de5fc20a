"""The compiled patterns of one stack of layers, and how a call's arguments become a step for them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from attnspec import dsl
from attnspec.compiler import ir
from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.layout import Layout
from attnspec.hf import (
    alibi,
    checkpoint,
    discover,
    documents,
    generation,
    inputs,
    interface,
    layouts,
    own_states,
)
from attnspec.hf.adapters import latent, relative_bias, spans
from attnspec.hf.adapters.streaming import Streaming, StreamingStep, split
from attnspec.hf.cache import CACHE_NAMES, PatternCache, is_empty_dynamic, self_attention_cache
from attnspec.hf.discover import Part
from attnspec.hf.families.registry import family_of
from attnspec.hf.step import Mask, PlainStep, Step
from attnspec.module import Stack, compile
from attnspec.runtime.batch import prepare


class StepMaker:
    """It holds no reference to the model, which is thus copied, pickled and freed as before."""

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
        self.is_text = discover.TEXT in parameters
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
        own = {discover.DECODER if self.layout.causal else discover.ENCODER: self.layout}
        return own if self.cross_layout is None else own | {discover.CROSS: self.cross_layout}

    def new_cache(self, rollback: int = 0, given: Mapping[str, Any] | None = None) -> Any:
        """`given` are the arguments of the call that it is for."""
        cache = PatternCache(self.stacks, self.signature, rollback, self.own_layers)
        return self._with_cross_cache(cache, given or {})

    def _with_cross_cache(self, cache: Any, given: Mapping[str, Any]) -> Any:
        if isinstance(cache, EncoderDecoderCache) or not self._has_encoder(given):
            return cache
        return EncoderDecoderCache(cache, DynamicCache())

    def _adopt(self, given: Any) -> PatternCache:
        """An empty DynamicCache becomes ours in place, as the caller may go on with that object."""
        cache = self_attention_cache(given)
        if hasattr(cache, "attnspec_left_empty"):
            raise ValueError(
                "the call that made this cache left it empty, as it was compiled or in training: pass that "
                "call attnspec.hf.new_cache(model), or go on with use_cache=False"
            )
        if is_empty_dynamic(cache):
            cache.__class__ = PatternCache
            PatternCache.__init__(cache, self.stacks, self.signature, 0, self.own_layers)
        if not isinstance(cache, PatternCache):
            raise ValueError(
                f"got a {type(cache).__name__}, which would keep the wrong keys for the pattern: pass no "
                "cache, an empty DynamicCache, one that the model returned, or attnspec.hf.new_cache(model)"
            )
        if cache.signature != self.signature:
            raise ValueError("this cache was made for another pattern: start a new one")
        cache.check_usable()
        return cache

    def _own_inputs(self, named: Mapping[str, Any], beside: Layout | None) -> dict[str, Any]:
        """Less those that only the model's other files declare."""
        others = {*(self.other_inputs or ()), *(() if beside is None else beside.inputs)}
        named = by_lower_case_name(named)
        return {name: x for name, x in named.items() if name in self.layout.inputs or name not in others}

    def _has_encoder(self, given: Mapping[str, Any]) -> bool:
        return self.other_inputs is not None or given.get("encoder_hidden_states") is not None

    def _mixes_documents(self, given: dict[str, Any]) -> str | None:
        """The error for packed documents, if anything but self-attention would reach across them."""
        name = self.config.model_type
        has_mixers = self.own_layers or not all(layer.attends for layer in self.layout)
        if family_of(name).packs and not self._has_encoder(given) and not has_mixers:
            return None
        return f"the arguments pack several documents into a row, which {name}'s layers would mix"

    def _make_step(
        self,
        given: dict[str, Any],
        cache: PatternCache | None,
        tokens: Tensor,
        masks: Sequence[Mask] = (),
        typed: int | None = None,
    ) -> Step:
        """`masks` are those that a model around the layers has made, from `typed` token types."""
        shape = rows, count = tokens.shape[0], tokens.shape[1]
        start, stack = 0 if cache is None else cache.length, self.stacks[0]
        if isinstance(ids := given.get("document_ids"), generation.WholeDocuments):
            given["document_ids"] = ids.of_step(rows, start, count)
        read = documents.traced if torch.compiler.is_compiling() else documents.read
        text = read(
            given, shape, cache, self._mixes_documents(given), relative_bias.TABLE in stack[0].layer.inputs
        )
        given.pop("document_ids", None)  # the model's own code does not know it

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
        if layouts.IS_REAL in stack[0].layer.inputs:
            named[layouts.IS_REAL], text = text.positions >= 0, text._replace(mask=None)
        # Such a family's layers are given their inputs by the model.
        is_carried = family_of(self.config.model_type).inputs is not None
        brought = (relative_bias.TABLE, *([interface.INDICES] if self.own_layers else ()))
        shared, tables = ({}, {}) if is_carried else inputs.split(stack, named, brought)
        batch = prepare(attention_mask=text.mask, document_ids=text.document_ids, inputs=shared)
        cross = None
        if self.cross is not None and self._has_encoder(given):
            cross = self._make_cross_step(given, everything, are_whole, text, rows, start)
        if self.streaming is not None:
            given["position_ids"] = torch.zeros(1, count, dtype=torch.int64, device=tokens.device)
        step = Step(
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
            typed=typed,
            expanded=set() if cache is None else cache.expanded,
        )
        for each in masks:
            interface.read_mask(step, each.request)
        if cache is not None:  # nothing can refuse the arguments any more
            cache.caller = cache.caller or id(self)
            cache.begin_call(text.real, text.progress)
        return step

    def _make_cross_step(
        self,
        given: dict[str, Any],
        named: Mapping[str, Any],
        are_whole: bool,
        text: documents.Text,
        rows: int,
        start: int,
    ) -> PlainStep:
        assert self.cross is not None and self.cross_layout is not None
        if start and any(_counts_queries(module.layer.pattern) for module in self.cross):
            raise ValueError(
                "a cross pattern whose `links` or `random` count the queries cannot go on from cached "
                "tokens: pass use_cache=False, or use links(table, by_slot=true)"
            )
        named = {name: x for name, x in by_lower_case_name(named).items() if name in self.cross_layout.inputs}
        named = (
            generation.inputs_of_step(named, self.cross, rows, 0, 0, are_keys=False) if are_whole else named
        )
        inputs.split(self.cross, named, [layouts.QUERY_POSITION, alibi.SLOPES])
        named[layouts.QUERY_POSITION] = text.positions.clamp(min=0)
        return PlainStep(self.cross, named, frozenset(given), text.mask)

    def _replay(
        self,
        given: dict[str, Any],
        tokens: Tensor,
        traced: Step,
        own_layers: dict[int, Any],
        autocast: torch.dtype | None,
    ) -> PatternCache:
        """The cache that a compiled call would have filled."""
        cache = PatternCache(self.stacks, self.signature, 0, self.own_layers)
        cache.take_own_states(own_layers)
        step = self._make_step(given, cache, tokens)
        step.batch = traced.batch
        cache.expanded.update(traced.expanded)
        with torch.no_grad(), torch.autocast(tokens.device.type, autocast, enabled=autocast is not None):
            for number, query_heads, k, v, own, heads, scoring in traced.recorded or ():
                q = k[:, :1].expand(-1, query_heads, -1, -1)  # the outputs are not wanted
                if number in traced.latents and number not in traced.expanded:
                    v = k[..., : v.shape[3]]  # a graph may have copied it
                step.attend(number, q, k, v, own, heads, **scoring | {"dropout_p": 0.0})
        cache.end_call(id(self), succeeded=True)
        return cache


def _counts_queries(pattern: Any) -> bool:
    nodes = ir.walk(pattern)
    return any(isinstance(x, ir.Random) or (isinstance(x, ir.Links) and not x.by_slot) for x in nodes)
