"""The two functions that transformers calls under `attn_implementation="attnspec"`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from attnspec.hf.adapters import latent, relative_bias, spans, tensor_parallel
from attnspec.hf.checkpoint import NAME
from attnspec.hf.step import KEYWORD, NO_STEP, Mask, PlainStep, Step, running
from attnspec.runtime.batch import prepare
from attnspec.runtime.tracing import outside_graph

INDICES = "indices"  # an indexer's picks, as a keyword of the model's and as a pattern's input

# Tensors that a model may hand its attention function, and that change nothing there.
_UNUSED_TENSORS = frozenset({"position_ids", "cache_position"})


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
    **others: Any,
) -> tuple[Tensor, None]:
    step = _step_of(module, attention_mask, others)
    scoring: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sink_logits": s_aux,
        "dropout_p": dropout,
    }
    if (observer := running().observer) is not None:
        observer(module, query, key, value, attention_mask, scoring, others)
    # Without a mask, transformers goes by this flag.
    if attention_mask is None and query.shape[2] > 1 and not hasattr(module, "attnspec_cross"):
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        if bool(is_causal) != (isinstance(step, Step) and step.causal):
            raise ValueError("whether its layers are causal depends on whether they are given a mask")
    number = module.attnspec_layer
    if number is None:  # layers share the module, as in ALBERT
        number = _count_call(step)
    own = _take_own_inputs(module, number, step, others)
    for name, given in others.items():
        if isinstance(given, Tensor) and name not in _UNUSED_TENSORS and name not in step.arguments:
            raise ValueError(f"{type(module).__name__} attends with `{name}`, which attnspec cannot apply")
    heads = tensor_parallel.find_heads(module, query.shape[1])
    if isinstance(step, PlainStep):
        padding = attention_mask.padding if isinstance(attention_mask, Mask) else None
        out = step.attend(number, query, key, value, padding, heads, **scoring)
    elif (matrix := _latent_matrix(module, number, step, key, value)) is not None:
        scoring["scale"] = query.shape[3] ** -0.5 if scaling is None else scaling
        attend = partial(step.attend, number, own=own, heads=heads, **scoring)
        out = latent.attend(attend, matrix, query, *step.latents[number])
    else:
        out = step.attend(number, query, key, value, own, heads, **scoring)
    return out.transpose(1, 2).contiguous(), None


def _count_call(step: Step | PlainStep) -> int:
    """Returns the number of the layer that is running, in a model whose layers share their module."""
    number = step.calls
    if number == len(step.stacks[0] if isinstance(step, Step) else step.stack):
        raise ValueError(
            "a layer ran again after its call, as under activation checkpointing. This model's layers share "
            "one module, so nothing tells which of them that is: checkpoint the model as a whole"
        )
    step.calls += 1
    return number


def _latent_matrix(module: Any, number: int, step: Step, key: Tensor, value: Tensor) -> Tensor | None:
    """Returns the matrix that expands the layer's latent, if the latent is what this call caches.

    The first call of a cache decides that for each layer.
    """
    if (step.caches is None and step.recorded is None) or not latent.is_latent(module):
        return None
    owners = [attention.layer.model.kv_from for attention in step.stacks[0]]
    owner = owners[number]
    is_bound = step.start > 0 or owner is not None or number in owners
    if number in step.expanded or (latent.has_hooks(module.kv_b_proj) and not is_bound):
        matrix = None
    else:
        assert step.to_cache is not None
        step.latents[number] = step.to_cache if owner is None else step.latents[owner]
        # Values decide whether a projection that is not plain will do, which a graph cannot wait for.
        find = partial(latent.find_matrix, module.kv_b_proj, *step.latents[number], key, value)
        matrix = outside_graph(find) if is_bound and not latent.is_plain(module.kv_b_proj) else find()
    if matrix is None and is_bound and number not in step.expanded:
        raise ValueError(
            f"the cache holds layer {number}'s latent, but its kv_b_proj is not one matrix for all tokens, "
            "as with a hook, a bias or an adapter for each row: "
            + ("start a new cache" if owner is None and number not in owners else "pass use_cache=False")
        )
    if matrix is None:
        step.expanded.add(number)
    return matrix


def _step_of(module: Any, mask: object, keywords: dict[str, Any]) -> Step | PlainStep:
    step = keywords.pop(KEYWORD, None) or running().step
    if isinstance(mask, Step | Mask):
        step = mask if isinstance(mask, Step) else mask.step
    elif mask is not None and keywords.get(INDICES) is None:  # an indexer makes its picks a mask as well
        raise ValueError("the model makes attention masks of its own, which attnspec cannot read")
    if isinstance(step, Step) and hasattr(module, "attnspec_cross"):
        step = None if mask is step else step.cross
    elif isinstance(step, Step) and isinstance(mask, Mask):
        step = None
    if step is None or not hasattr(module, "attnspec_layer"):
        raise ValueError(NO_STEP)
    return step


def _take_own_inputs(
    module: Any, number: int, step: Step | PlainStep, keywords: dict[str, Any]
) -> dict[str, Tensor]:
    """Takes what the model's layers bring out of their keywords, and gives it as the pattern reads it."""
    own: dict[str, Tensor] = {}
    if isinstance(step, PlainStep):
        if hasattr(module, "attnspec_cross") and not getattr(module, "has_relative_attention_bias", True):
            keywords.pop("position_bias", None)  # zeros
        return own
    names = step.stacks[0][number].pattern.inputs
    if (picks := keywords.pop(INDICES, None)) is not None and INDICES in names:
        own[INDICES] = step.links(picks)
    if relative_bias.TABLE in names:
        own[relative_bias.TABLE] = relative_bias.table(keywords.pop("position_bias", None))
    return own


def mask(*, attention_mask: Any = None, **request: Any) -> Any:
    step = running().step
    if request["config"].model_type == "longformer" and step is not None:
        # It reads one row of a mask, where padding is negative.
        return attention_mask[:, None, None].to(request["dtype"]) - 1
    # A decoder's bidirectional mask is for its cross-attention.
    if isinstance(step, Step) and not (step.causal and "allow_is_bidirectional_skip" in request):
        return read_mask(step, request)
    if step is not None and request.get("use_vmap"):
        raise ValueError(_own_function(request))
    return Mask(step, attention_mask, request)


def read_mask(step: Step, request: dict[str, Any]) -> Step:
    """Give the step the spans of a mask that the model has asked for. Raises if that has any other part."""
    may_have_spans = step.span_input is not None and (
        step.typed is not None or not torch.compiler.is_compiling()
    )
    if may_have_spans and outside_graph(_take_spans, step, request):
        return step
    if request.get("use_vmap"):  # set where a model adds a mask function, but not for spans
        raise ValueError(_own_function(request))
    if step.causal and step.count > 1:
        if torch.compiler.is_compiling():
            torch._assert_async(
                ~looks_ahead(request), "the model's mask looks ahead, and its pattern does not"
            )
        elif looks_ahead(request):
            raise ValueError(_own_function(request))
    return step


def looks_ahead(request: dict[str, Any]) -> Tensor:
    """Whether the model's own mask lets a new token see the next, as in a prefix or an image."""
    first, device = request["q_offset"], request["device"]
    rows = torch.arange(request["batch_size"], device=device)[:, None]
    i = torch.arange(first, first + request["q_length"] - 1, device=device)
    return request["mask_function"](rows, rows * 0, i, i + 1).any()


def _take_spans(step: Step, request: dict[str, Any]) -> bool:
    if (ids := spans.ids_in(request["mask_function"])) is None:
        return False
    if step.span_input:  # it is empty if the caller gives that input
        numbers = spans.numbers(ids, step.start, step.count, step.typed)
        step.batch = prepare(**step.batch.arrays, inputs=step.batch.inputs | {step.span_input: numbers})
    return True


def _own_function(request: dict[str, Any]) -> str:
    return f"{request['config'].model_type} adds a mask function of its own, which attnspec cannot read"


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
