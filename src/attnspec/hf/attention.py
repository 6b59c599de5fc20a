"""How a patterned model's layers attend: the two functions that transformers calls, and what they go by.

Under `attn_implementation="attnspec"`, a model calls `mask` for its attention mask, and each layer calls
`attention`. What `mask` returns is no tensor but the call's **step**: its compiled patterns, padding,
inputs and cache, which `patterns.py` has gathered. So the step travels to each layer in the mask's place, and
a layer that gradient checkpointing runs again gets the same one. `context.py` defines a body and an adapter.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnspec.backends.upload import to_device
from attnspec.checkpoint import NAME
from attnspec.compiler.batch import Bools
from attnspec.compiler.heads import SLOPES
from attnspec.hf.adapters import relative_bias, tensor_parallel
from attnspec.hf.adapters.tensor_parallel import RankHeads
from attnspec.hf.context import Adapter, Arguments, Function, current_step
from attnspec.module import Attention, Stack
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.cache import Cache
from attnspec.runtime.call import read_by
from attnspec.runtime.tracing import outside_graph

STEP_KEYWORD = "attnspec_step"  # the step goes down as a keyword too, for layers that get no mask of ours
OBSERVER = "attnspec_observer"  # a module's attribute in `apply`'s trial: a function that hears of its calls
INDICES = "indices"  # an indexer's picks, as a keyword of the model's and as a pattern's input
GRID_ADVICE = "the grid must be that of this image's patches"
NO_STEP = (
    "attnspec's attention was reached without the call's padding and cache. Call the model that "
    "attnspec.hf.apply was given, and not one of its layers"
)
# Tensors that a model may hand its attention function, and that change nothing there.
_UNUSED_TENSORS = frozenset({"position_ids", "cache_position"})

MaskRequest = dict[str, Any]  # the arguments of transformers' mask interface, such as `mask_function`
Record = TypeVar("Record")


def _opaque(record: type[Record]) -> type[Record]:
    """Hides that a class is a dataclass: FSDP copies any among a layer's arguments, and casts its floats."""
    delattr(record, "__dataclass_fields__")
    return record


@dataclass
class TextCall:
    """What an adapter learns of a body's call, before there is a step. It may change the first two."""

    arguments: Arguments  # of the body's `forward`
    inputs: dict[str, Any]  # of the pattern
    start: int  # the number of cached tokens
    count: int  # the number of new ones
    positions: Tensor  # of the new tokens in their documents, and -1 for padding
    token_types: int | None  # how many the caller gave for each row
    expanded: set[int]  # the layers whose cache holds keys and values, though they have a latent
    device: torch.device


@dataclass
class LayerCall:
    """One layer's call of attention. q, k and v are (batch, heads, new tokens, size)."""

    number: int
    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Arguments  # such as `scale` and `dropout_p`
    heads: RankHeads | None = None  # those that q has, if tensor parallelism has given others to other ranks
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # that the model made, for q's heads
    is_latent: bool = False  # then v is a view of k, and a cache holds them once
    weights: Tensor | None = None  # a result, which `run` leaves here

    def run(self, layer: Function, wants_weights: bool, **keywords: Any) -> Tensor:
        """Returns the layer's output on this call, and keeps its attention weights if they are wanted."""
        if not wants_weights:
            return layer(self.q, self.k, self.v, **self.scoring, **keywords)
        out, self.weights = layer(self.q, self.k, self.v, **self.scoring, **keywords, return_weights=True)
        return out

    def with_tensors(self, q: Tensor, k: Tensor, v: Tensor) -> LayerCall:
        return LayerCall(self.number, q, k, v, self.scoring, self.heads, self.inputs, self.is_latent)


@_opaque
@dataclass(eq=False)
class Step:
    """What self-attention over text needs in one call of a body."""

    stacks: Sequence[Stack]  # the compiled layout; for StreamingLLM, its windows and then its sinks
    caches: Sequence[Cache] | None  # one for each stack
    causal: bool
    start: int  # the number of cached tokens
    count: int  # the number of new ones
    real: Bools | None  # which of both are no padding; None for all, and under a tracer
    batch: PreparedBatch  # the new tokens' padding, documents and inputs
    tables: Mapping[str, Tensor]  # the other inputs: of scores, and of links
    arguments: frozenset[str]  # the caller's keywords, which the model hands down to each layer
    adapters: Sequence[Adapter]
    cross: PlainStep | None = None
    wants_weights: bool = False  # the model is to output its attentions
    shared_calls: int = 0  # so far, of modules that layers share
    to_cache: tuple[Tensor, Tensor] | None = None  # what the running layer gave to `cache.update`
    # In a compiled call, each layer's number of query heads and its call, to fill the cache from later.
    recorded: list[tuple[int, LayerCall]] | None = None

    def attend(self, call: LayerCall) -> Tensor:
        """Returns the layer's output, (batch, heads, new tokens, value size)."""
        return call.run(self.layers_for(call)[0], self.wants_weights)

    def layers_for(self, call: LayerCall) -> list[Function]:
        """Returns the call's layer of each stack, as a function of q, k, v and the scoring."""
        number = call.number
        heads = call.heads
        if call.q.shape[2] != self.count or call.k.shape[2] != self.count:
            raise ValueError(
                f"layer {number} has {call.q.shape[2]} queries and {call.k.shape[2]} keys for {self.count} "
                "new tokens: a model that adds keys of its own is not supported"
            )
        if self.caches is not None and self.caches[0].length_of(number) != self.start:
            raise ValueError(
                f"layer {number} runs twice in a call, or not in every call: pass use_cache=False"
            )
        if self.recorded is not None:
            # Copies, since AOTAutograd fails to rebuild an output that is a detached view.
            keys, values = (x.detach().clone() for x in (call.k, call.v))
            # The keys stand in for q too, which no cache needs.
            self.recorded.append((call.q.shape[1], call.with_tensors(keys, keys, values)))
        layers: list[Function] = []
        for index, stack in enumerate(self.stacks):
            cache = None if self.caches is None else self.caches[index]
            if cache is not None and heads is not None and heads.first is not None and not self.start:
                outside_graph(tensor_parallel.prepare_cache, cache, stack, number, heads.first)
            layers.append(partial(_bind(stack[number], call, self.batch, self.tables), cache=cache))
        return layers

    def links(self, columns: Tensor) -> Tensor:
        """Returns an indexer's picks as a table of links. They count columns, and a pattern real tokens."""
        is_valid = (columns >= 0) & (columns < self.start + self.count)
        real = self.batch.attention_mask if self.real is None else torch.from_numpy(self.real)
        if real is not None:
            real = to_device(real, columns.device, torch.bool).expand(len(columns), -1)
            positions = torch.where(real, real.cumsum(1) - 1, -1).to(columns.dtype)
            columns = positions.gather(1, (columns * is_valid).flatten(1).long()).view(columns.shape)
        table = torch.where(is_valid, columns, -1)
        return table[:, None] if table.ndim == 3 else table


@_opaque
@dataclass(eq=False)
class PlainStep:
    """The step of cross-attention, or of images or sound. It has no cache, and a `Mask` has the padding."""

    stack: Stack
    inputs: Mapping[str, Tensor]
    arguments: frozenset[str]
    query_mask: Bools | Tensor | None = None  # the decoder's padding, in cross-attention
    wants_weights: bool = False
    shared_calls: int = 0

    def attend(self, call: LayerCall, padding: Tensor | None) -> Tensor:
        """Returns the layer's output. `padding` is the keys' mask."""
        module = self.stack[call.number]
        grid = module.layer.grid
        keys = call.k.shape[2]
        # A few tokens, such as registers, may follow the grid. A whole row more is another image size.
        if grid and not module.layer.cross and not 0 <= keys - grid.end < grid.shape[-1]:
            raise ValueError(
                f"layer {call.number} has {keys} keys, but `{grid}` ends at {grid.end}: {GRID_ADVICE}"
            )
        layer = _bind(module, call, None, self.inputs)
        return call.run(layer, self.wants_weights, attention_mask=padding, query_mask=self.query_mask)


@_opaque
@dataclass(eq=False)
class Mask:
    """What a model gets in place of any other mask than its text layers' own.

    If a head makes the masks of those layers, it gets this too, with no step: their call has not begun.
    """

    step: Step | PlainStep | None
    padding: Tensor | None
    request: MaskRequest
    ndim = 4  # as a finished mask's, so that transformers passes it on


def expect_step(mask: object) -> Step:
    """Returns what a layer got as its mask, which must be a step."""
    if not isinstance(mask, Step):
        raise ValueError(NO_STEP)
    return mask


def _bind(
    layer: Attention, call: LayerCall, batch: PreparedBatch | None, tables: Mapping[str, Tensor]
) -> Function:
    """Returns the layer for the call's heads, with its batch and its inputs filled in."""
    q = call.q
    heads = call.heads
    if heads is None and not layer.pattern.inputs:
        return partial(layer, batch=batch)
    inputs = read_by(layer.pattern, tables) or {}
    if (layer.layer.options.alibi and heads is not None) or SLOPES in layer.layer.inputs:
        inputs[SLOPES] = relative_bias.slopes(q.shape[1] if heads is None else heads.total, q)
    padding: Arguments = {"batch": batch}
    if heads is not None and heads.first is None:
        tensor_parallel.check_heads_are_alike(layer, heads, inputs)
    elif heads is not None and heads.first is not None:
        rank_layer = tensor_parallel.rank_layer(layer, heads.first)
        if batch is not None and batch.inputs:  # these may have an axis of heads too
            inputs |= read_by(layer.pattern, batch.inputs) or {}
            padding = dict(batch.arrays)
        layer = rank_layer.attention
        inputs = tensor_parallel.cut_inputs(rank_layer, heads, inputs)
    inputs |= read_by(layer.pattern, call.inputs) or {}
    # A model may span devices.
    inputs = {name: x.to(q.device) if x.is_floating_point() else x for name, x in inputs.items()}
    return partial(layer, inputs=inputs or None, **padding)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention function. Returns the output, (batch, tokens, heads, size), and any weights."""
    step = _find_step(module, attention_mask, keywords)
    scoring = {"scale": scaling, "softcap": softcap, "sink_logits": s_aux, "dropout_p": dropout}
    if OBSERVER in module.__dict__:
        module.__dict__[OBSERVER](module, query, key, value, attention_mask, scoring, keywords)
    # Without a mask, transformers goes by this flag.
    if attention_mask is None and query.shape[2] > 1 and not hasattr(module, "attnspec_cross"):
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        if bool(is_causal) != (isinstance(step, Step) and step.causal):
            raise ValueError("whether its layers are causal depends on whether they are given a mask")

    number = _layer_number(module, step)
    inputs = _take_model_inputs(module, number, step, keywords)
    for name, argument in keywords.items():
        if isinstance(argument, Tensor) and name not in _UNUSED_TENSORS and name not in step.arguments:
            raise ValueError(f"{type(module).__name__} attends with `{name}`, which attnspec cannot apply")

    heads = tensor_parallel.find_heads(module, query.shape[1], key.shape[1])
    call = LayerCall(number, query, key, value, scoring, heads, inputs)
    if isinstance(step, PlainStep):
        out = step.attend(call, attention_mask.padding if isinstance(attention_mask, Mask) else None)
    else:
        out = _attend_to_text(step, module, call)
    return out.transpose(1, 2).contiguous(), call.weights


def _attend_to_text(step: Step, module: nn.Module, call: LayerCall) -> Tensor:
    for adapter in step.adapters:
        out = adapter.attend(step, module, call)
        if out is not None:
            return out
    return step.attend(call)


def _find_step(module: nn.Module, mask: object, keywords: Arguments) -> Step | PlainStep:
    """Returns the module's step: that of its mask if it got one, or else of its keywords or the context."""
    step = keywords.pop(STEP_KEYWORD, None) or current_step()
    if isinstance(mask, Step):
        step = mask
    elif isinstance(mask, Mask):
        step = mask.step
    elif mask is not None and keywords.get(INDICES) is None:  # an indexer makes its picks a mask as well
        raise ValueError("the model makes attention masks of its own, which attnspec cannot read")
    # A decoder's two kinds of attention must each have got their own kind of mask.
    if isinstance(step, Step) and hasattr(module, "attnspec_cross"):
        step = None if mask is step else step.cross
    elif isinstance(step, Step) and isinstance(mask, Mask):
        step = None
    if step is None or not hasattr(module, "attnspec_layer"):
        raise ValueError(NO_STEP)
    return step


def _layer_number(module: Any, step: Step | PlainStep) -> int:
    """Returns which layer is running. Where layers share their module, as in ALBERT, calls are counted."""
    if module.attnspec_layer is not None:
        return module.attnspec_layer
    number = step.shared_calls
    if number == len(step.stacks[0] if isinstance(step, Step) else step.stack):
        raise ValueError(
            "a layer ran again after its call, as under activation checkpointing. This model's layers share "
            "one module, so nothing tells which of them that is: checkpoint the model as a whole"
        )
    step.shared_calls += 1
    return number


def _take_model_inputs(
    module: nn.Module, number: int, step: Step | PlainStep, keywords: Arguments
) -> dict[str, Tensor]:
    """Returns the pattern's inputs that the model itself has made, which it takes out of the keywords."""
    inputs: dict[str, Tensor] = {}
    if isinstance(step, PlainStep):
        if hasattr(module, "attnspec_cross") and not getattr(module, "has_relative_attention_bias", True):
            keywords.pop("position_bias", None)  # zeros
        return inputs
    picks = keywords.pop(INDICES, None)
    if picks is not None and INDICES in step.stacks[0][number].pattern.inputs:
        inputs[INDICES] = step.links(picks)
    for adapter in step.adapters:
        inputs |= adapter.take_inputs(keywords)
    return inputs


def mask(*, attention_mask: Any = None, **request: Any) -> Step | Mask | Tensor:
    """transformers' mask function. Returns the step for text layers, and a `Mask` for any others."""
    step = current_step()
    if request["config"].model_type == "longformer" and step is not None:
        # It reads one row of a mask, where padding is negative.
        return attention_mask[:, None, None].to(request["dtype"]) - 1
    # A decoder's bidirectional mask is for its cross-attention.
    if isinstance(step, Step) and not (step.causal and "allow_is_bidirectional_skip" in request):
        read_mask(step, request)
        return step
    if step is not None and request.get("use_vmap"):
        raise _unreadable_mask(request)
    return Mask(step, attention_mask, request)


def read_mask(step: Step, request: MaskRequest) -> None:
    """Shows the adapters a mask that the model has asked for. Raises if the pattern cannot stand for it."""
    for adapter in step.adapters:
        if adapter.read_mask(step, request):
            return
    if request.get("use_vmap"):  # set where a model adds a mask function, but not for spans
        raise _unreadable_mask(request)
    if not step.causal or step.count <= 1:
        return
    if torch.compiler.is_compiling():
        torch._assert_async(~looks_ahead(request), "the model's mask looks ahead, and its pattern does not")
    elif looks_ahead(request):
        raise _unreadable_mask(request)


def looks_ahead(request: MaskRequest) -> Tensor:
    """Returns whether the model's own mask lets a new token see the next, as in a prefix or an image."""
    first = request["q_offset"]
    device = request["device"]
    rows = torch.arange(request["batch_size"], device=device)[:, None]
    i = first + torch.arange(request["q_length"] - 1, device=device)
    return request["mask_function"](rows, rows * 0, i, i + 1).any()


def _unreadable_mask(request: MaskRequest) -> ValueError:
    family = request["config"].model_type
    return ValueError(f"{family} adds a mask function of its own, which attnspec cannot read")


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
