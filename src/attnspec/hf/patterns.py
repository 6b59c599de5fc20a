"""The compiled patterns of one body, and how the arguments of its call become a step for them.

A body is a model's stack of layers, and a step is what those layers attend by in one call (`attention.py`).
`hooks.py` decides when to make a step, and with which cache.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, EncoderDecoderCache

from attnspec import dsl
from attnspec.compiler import ir
from attnspec.compiler.batch import by_lower_case_name, check_takes_trees
from attnspec.compiler.heads import SLOPES
from attnspec.compiler.layout import Layout
from attnspec.hf import discover, documents, generation, layouts, trees
from attnspec.hf.adapters import latent, relative_bias, spans, streaming
from attnspec.hf.attention import INDICES, Mask, PlainStep, Step, TextCall, read_mask
from attnspec.hf.context import Adapter, Arguments, anchor_of
from attnspec.hf.discover import Part
from attnspec.hf.families.registry import family_of
from attnspec.hf.kv_cache import (
    CACHE_NAMES,
    PatternCache,
    StockLayers,
    is_empty_dynamic,
    self_attention_cache,
    stateful_layers,
)
from attnspec.module import Stack, compile
from attnspec.runtime.batch import prepare
from attnspec.runtime.call import split_inputs


class BodyPatterns:
    """A body's layouts, compiled, and what its calls need to know of the model.

    It holds no reference to the body, so a model is copied, pickled and freed as it was without a pattern.
    The names of its fields are a stored format (see `stored.py`).
    """

    def __init__(
        self,
        part: Part,
        layout: Layout,
        backend: str | Sequence[str],
        is_streaming: bool,
        has_spans: bool,
        cross: tuple[Part, Layout] | None,
    ) -> None:
        """`has_spans` says that the model's masks have images or a prefix. `cross` is for a decoder."""
        body = part.body
        self.config = body.config
        self.layout = layout
        self.adapters: list[Adapter] = []
        layouts_to_run = [layouts.to_run(layout, part)]
        if is_streaming:
            layouts_to_run, slots = streaming.split(layouts_to_run[0])
            self.adapters.append(streaming.Streaming(body, slots))
        self.stacks = [compile(to_run, backend) for to_run in layouts_to_run]
        # Gemma 3's text layers, without the model that would make their masks, read the token types.
        reads_token_types = body.config.model_type == "gemma3_text" and spans.IMAGE in layout.inputs
        is_latent = any(map(latent.is_latent, part.attention.values()))
        self.add_adapters(has_spans, reads_token_types, is_latent)

        self.cross_layout: Layout | None = None
        self.cross: Stack | None = None
        if cross is not None:
            cross_part, self.cross_layout = cross
            self.cross = compile(layouts.to_run(self.cross_layout, cross_part), backend)
        # In an encoder-decoder, `apply` sets this to the inputs that any of its parts declares.
        self.encoder_decoder_inputs: frozenset[str] | None = None

        self.signature = f"{layout} (streaming)" if is_streaming else str(layout)  # a cache must have ours
        parameters = inspect.signature(body.forward).parameters.values()
        self.takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.cache_name = discover.argument_named(body, *CACHE_NAMES)
        self.layer_list = part.layers.path  # a path in the body
        self.is_text = discover.main_input(body) == discover.TEXT
        self.own_layers = stateful_layers(body.config) if layout.causal else {}
        self.anchor = anchor_of(self)

    def add_adapters(self, has_spans: bool, reads_token_types: bool, is_latent: bool) -> None:
        """Adds the adapters that the model needs under any pattern."""
        span_input = spans.input_of(self.layout)
        if span_input is not None and (has_spans or reads_token_types):
            self.adapters.append(spans.Spans(span_input, reads_token_types))
        if relative_bias.TABLE in self.stacks[0][0].layer.inputs:
            self.adapters.append(relative_bias.RelativeBias())
        if is_latent:
            self.adapters.append(latent.Latent())

    def __getstate__(self) -> dict[str, Any]:
        texts = {"layout": str(self.layout), "cross_layout": self.cross_layout and str(self.cross_layout)}
        return vars(self) | texts | {"own_layers": None, "anchor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.layout = dsl.parse(state["layout"])
        self.cross_layout = state["cross_layout"] and dsl.parse(state["cross_layout"])
        self.own_layers = stateful_layers(self.config) if self.layout.causal else {}
        self.anchor = anchor_of(self)

    @property
    def is_streaming(self) -> bool:
        return any(isinstance(adapter, streaming.Streaming) for adapter in self.adapters)

    @property
    def rounds_latents(self) -> bool:
        """Whether the model has latent attention, and its pattern has `key_bits` or `value_bits`."""
        has_latents = any(isinstance(adapter, latent.Latent) for adapter in self.adapters)
        return has_latents and any(module.pattern.is_rounded for module in self.stacks[0])

    @property
    def layouts(self) -> dict[str, Layout]:
        """The layouts by their parts' names: "encoder", or "decoder" and perhaps "cross"."""
        by_part = {discover.DECODER if self.layout.causal else discover.ENCODER: self.layout}
        if self.cross_layout is not None:
            by_part[discover.CROSS] = self.cross_layout
        return by_part

    def check_layers(self, body: nn.Module) -> None:
        """Raises if layers have been added, removed or moved since they got their numbers."""
        if self.layer_list is None:
            return
        layers: Any = body.get_submodule(self.layer_list)
        is_in_place = all(_number_of(layer) in (None, place) for place, layer in enumerate(layers))
        if len(layers) != len(self.layout) or not is_in_place:
            raise ValueError(
                f"the layers of {type(body).__name__} have changed since it got its pattern: call "
                "attnspec.hf.apply again, with a pattern for the layers that it has now"
            )

    def new_cache(self, rollback: int = 0) -> PatternCache:
        """Returns an empty cache for self-attention."""
        return PatternCache(self.stacks, self.signature, rollback, self.own_layers)

    def with_cross_cache(self, cache: Cache, arguments: Arguments) -> Cache:
        """Returns the cache, paired with one for the encoder's keys if such a call has any."""
        if isinstance(cache, EncoderDecoderCache) or not self._has_encoder(arguments):
            return cache
        return EncoderDecoderCache(cache, DynamicCache())

    def adopt(self, whole_cache: Cache) -> PatternCache:
        """Returns the self-attention part of a caller's cache, and raises unless it can be used.

        An empty DynamicCache becomes a PatternCache in place, as the caller may go on with that object.
        """
        cache = self_attention_cache(whole_cache)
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

    def without_other_parts_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the inputs, less those that only other parts declare. A typo stays, to be refused."""
        elsewhere = set(self.encoder_decoder_inputs or ())
        if self.cross_layout is not None:
            elsewhere.update(self.cross_layout.inputs)
        inputs = by_lower_case_name(inputs)
        return {name: x for name, x in inputs.items() if name in self.layout.inputs or name not in elsewhere}

    def check_takes_trees(self, arguments: Arguments) -> None:
        """Raises ValueError unless the call can have `parents`, as far as its layers go."""
        if self._mixes_outside_self_attention(arguments):
            raise ValueError(
                f"got parents, but {self.config.model_type}'s layers would mix a tree's branches"
            )
        for module in self.stacks[0]:
            check_takes_trees(module.layer)

    def make_step(
        self,
        arguments: Arguments,
        cache: PatternCache | None,
        tokens: Tensor,
        masks: Sequence[Mask] = (),
        token_types: int | None = None,
        numbering: trees.Numbering | None = None,
    ) -> Step:
        """Returns the step of a call on text, and begins the cache's call. Our keywords leave the arguments.

        `tokens` are the ids or the embeddings. `masks` are those that a model around the body has made, from
        `token_types` types for each row. `numbering` is for a call with `parents`.
        """
        rows, count = tokens.shape[:2]
        start = 0 if cache is None else cache.length
        if cache is not None and cache.has_kept_padding:
            trees.skip_kept_padding(arguments, tokens, cache)
        if arguments.get("parents") is None:
            text = self._read_text(arguments, cache, rows, start, count)
        else:
            text = trees.read(arguments, tokens, cache, numbering or trees.Numbering())
        for name in "document_ids", "parents":  # the model's own code does not know them
            arguments.pop(name, None)

        is_generating = isinstance(arguments.get("attnspec_inputs"), generation.WholeInputs)
        all_inputs = take_named_inputs(arguments, self.config.model_type)
        inputs = self.without_other_parts_inputs(all_inputs)
        if is_generating:
            inputs = generation.inputs_of_step(inputs, self.stacks[0], rows, start, count)
        expanded = set() if cache is None else cache.expanded
        call = TextCall(arguments, inputs, start, count, text.positions, token_types, expanded, tokens.device)
        adapters = [adapter.begin(call) for adapter in self.adapters]

        padding = text.mask
        if layouts.IS_REAL in self.stacks[0][0].layer.inputs:  # the pattern itself hides the padding
            inputs[layouts.IS_REAL] = text.positions >= 0
            padding = None
        batch_inputs, tables = self._split_inputs(inputs)
        step = Step(
            stacks=self.stacks,
            caches=None if cache is None else cache.stores,
            causal=self.layout.causal,
            start=start,
            count=count,
            real=text.real,
            batch=prepare(
                attention_mask=padding,
                document_ids=text.document_ids,
                parents=text.parents,
                inputs=batch_inputs,
            ),
            tables=tables,
            arguments=frozenset(arguments),
            adapters=adapters,
        )
        if self.cross is not None and self._has_encoder(arguments):
            cross_inputs = self._cross_inputs(all_inputs, is_generating, text.positions, rows, start)
            step.cross = PlainStep(self.cross, cross_inputs, step.arguments, padding)
        for mask in masks:
            read_mask(step, mask.request)
        if cache is not None:  # nothing can refuse the arguments any more
            cache.begin_call(rows, text, has_ids=arguments.get("position_ids") is not None)
        return step

    def _read_text(
        self, arguments: Arguments, cache: PatternCache | None, rows: int, start: int, count: int
    ) -> documents.Text:
        """Returns the call's padding and documents."""
        for name in generation.DOCUMENT_LABELS:
            labels = arguments.get(name)
            if isinstance(labels, generation.WholeDocuments):
                arguments[name] = labels.of_step(rows, start, count)
            elif isinstance(labels, Tensor) and labels.ndim == 3 and len(labels) * labels.shape[1] == rows:
                arguments[name] = labels.flatten(0, 1)  # as a multiple-choice head has done with the ids
        read = documents.read_traced if torch.compiler.is_compiling() else documents.read
        no_gaps = not all(adapter.allows_gaps for adapter in self.adapters)
        no_packing = None
        if self._mixes_outside_self_attention(arguments):
            name = self.config.model_type
            no_packing = f"the arguments pack several documents into a row, which {name}'s layers would mix"
        return read(arguments, (rows, count), cache, no_packing, no_gaps)

    def _has_encoder(self, arguments: Arguments) -> bool:
        return self.encoder_decoder_inputs is not None or arguments.get("encoder_hidden_states") is not None

    def _mixes_outside_self_attention(self, arguments: Arguments) -> bool:
        """Returns whether anything but self-attention would reach across a row's documents or branches."""
        has_mixers = bool(self.own_layers) or not all(layer.attends for layer in self.layout)
        return has_mixers or self._has_encoder(arguments) or not family_of(self.config.model_type).packs

    def _split_inputs(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        if family_of(self.config.model_type).inputs is not None:
            return {}, {}  # such a family's layers are given their inputs by the model
        brought = [name for adapter in self.adapters for name in adapter.brings]
        if self.own_layers:  # an indexer keeps its keys in such a layer
            brought.append(INDICES)
        return split_layer_inputs(self.stacks[0], inputs, brought)

    def _cross_inputs(
        self, inputs: Mapping[str, Any], is_generating: bool, positions: Tensor, rows: int, start: int
    ) -> dict[str, Any]:
        """Returns the inputs of cross-attention, which include the decoder's positions."""
        assert self.cross is not None and self.cross_layout is not None
        if start and any(_counts_queries(module.layer.pattern) for module in self.cross):
            raise ValueError(
                "a cross pattern whose `links` or `random` count the queries cannot go on from cached "
                "tokens: pass use_cache=False, or use links(table, by_slot=true)"
            )
        declared = {
            name: x for name, x in by_lower_case_name(inputs).items() if name in self.cross_layout.inputs
        }
        if is_generating:
            declared = generation.inputs_of_step(declared, self.cross, rows, 0, 0, cuts_tokens=False)
        split_layer_inputs(self.cross, declared, [layouts.QUERY_POSITION, SLOPES])  # a check
        declared[layouts.QUERY_POSITION] = positions.clamp(min=0)
        return declared

    def replay(
        self,
        arguments: Arguments,
        tokens: Tensor,
        traced: Step,
        own_layers: StockLayers,
        autocast: torch.dtype | None,
    ) -> PatternCache:
        """Returns the cache that a compiled call would have filled, from what its step has recorded."""
        cache = self.new_cache()
        cache.take_own_states(own_layers)
        cache.caller = id(self)
        step = self.make_step(arguments, cache, tokens)
        step.batch = traced.batch
        with torch.no_grad(), torch.autocast(tokens.device.type, autocast, enabled=autocast is not None):
            for query_heads, recorded in traced.recorded or ():
                q = recorded.k[:, :1].expand(-1, query_heads, -1, -1)  # the outputs are not wanted
                call = recorded.with_tensors(q, recorded.k, recorded.v)
                call.scoring = call.scoring | {"dropout_p": 0.0}
                if call.is_latent:
                    call.v = call.k[..., : call.v.shape[3]]  # a graph may have copied the view
                else:
                    cache.expanded.add(call.number)
                step.attend(call)
        cache.end_call(id(self), cache)
        return cache


def take_named_inputs(arguments: Arguments, model_type: str) -> dict[str, Any]:
    """Takes `attnspec_inputs` out of a call's arguments, and returns them.

    A family whose `forward` has arguments for its inputs, as Longformer's, gets them there instead.
    """
    inputs = dict(arguments.pop("attnspec_inputs", None) or {})
    carriers = family_of(model_type).inputs
    if carriers is None:
        return inputs
    for name, value in inputs.items():
        argument = carriers.get(str(name).lower())
        if argument is None:
            raise ValueError(
                f"got attnspec_inputs {list(inputs)}, but {model_type} takes {list(carriers)} only"
            )
        if arguments.get(argument) is not None:
            raise ValueError(f"got `{name}` twice: in attnspec_inputs, and as {argument}")
        tokens = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
        shape = tuple(tokens.shape[:2])
        marks = torch.as_tensor(value, device=tokens.device) != 0
        if marks.shape not in (shape, (1, shape[1]), shape[1:]):
            raise ValueError(f"`{name}` has shape {tuple(marks.shape)}; expected (batch, length) = {shape}")
        arguments[argument] = marks.long().expand(shape)
    return {}


def split_layer_inputs(
    stack: Stack, inputs: Mapping[str, Any], brought: Iterable[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the inputs that go into the prepared batch, and the tables that each layer gets by itself.

    Raises if one is unknown or missing. `brought` names those that the model's layers will supply.
    """
    declared: dict[str, Any] = {name: None for name in brought if name in stack[0].layer.inputs}
    if twice := [name for name in declared if name in inputs]:
        raise ValueError(f"got attnspec_inputs {twice}, which the model's layers bring themselves")
    return split_inputs([module.pattern for module in stack], inputs, declared)


def _number_of(layer: nn.Module) -> int | None:
    """Returns the number that `apply` gave the layer's attention, if it has one."""
    for module in layer.modules():
        if "attnspec_layer" in module.__dict__:
            return module.__dict__["attnspec_layer"]
    return None


def _counts_queries(pattern: Any) -> bool:
    """Returns whether the pattern has links whose rows go by a query's place in the call."""
    return any(
        isinstance(node, ir.Random) or (isinstance(node, ir.Links) and not node.by_slot)
        for node in ir.walk(pattern)
    )
