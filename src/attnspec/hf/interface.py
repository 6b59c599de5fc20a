"""The two functions that transformers calls under `attn_implementation="attnspec"`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from attnspec.hf.checkpoint import NAME
from attnspec.hf.step import expect_step, running

# Tensors that a model may hand its attention function, and that change nothing there.
_UNUSED_TENSORS = frozenset({"position_ids", "cache_position"})


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    step = expect_step(attention_mask)
    if is_causal is not None and is_causal != step.causal:
        direction = "causal" if step.causal else "bidirectional"
        raise ValueError(f"the model asks for is_causal={is_causal}, but its pattern is {direction}")
    for name, given in others.items():
        if isinstance(given, Tensor) and name not in _UNUSED_TENSORS and name not in step.arguments:
            raise ValueError(f"{type(module).__name__} attends with `{name}`, which attnspec cannot apply")
    out = step.attend(
        module.attnspec_layer,
        query,
        key,
        value,
        scale=scaling,
        softcap=softcap,
        sink_logits=s_aux,
        dropout_p=dropout,
    )
    return out.transpose(1, 2).contiguous(), None


def mask(*, config: Any, attention_mask: Any = None, use_vmap: bool = False, **others: Any) -> Any:
    step = expect_step(running.step)
    if config.model_type == "longformer":  # it reads one row of a mask, where padding is negative
        return attention_mask[:, None, None].to(others["dtype"]) - 1
    causal = step.causal and getattr(config, "is_causal", True)  # `attention` refuses a mismatch by name
    # `use_vmap` is set where a model adds a mask function, but not for spans. Gemma 3's are in its pattern.
    if config.model_type != "gemma3_text" and (use_vmap or (causal and _looks_ahead(**others))):
        raise ValueError(f"{config.model_type} adds a mask function of its own, which attnspec cannot read")
    return step


def _looks_ahead(
    mask_function: Any, batch_size: int, q_length: int, q_offset: int, device: Any, **_: Any
) -> bool:
    """Whether the model's own mask lets a new token see the next, as in a prefix or an image."""
    if q_length == 1:
        return False
    rows = torch.arange(batch_size, device=device)[:, None]
    i = torch.arange(q_offset, q_offset + q_length - 1, device=device)
    return bool(mask_function(rows, rows * 0, i, i + 1).any())


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask)
