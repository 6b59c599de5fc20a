"""Longformer, which does not call transformers' attention interface, so `apply` gives it this subclass.

Its global tokens (**hubs**) attend through projections of their own. So each layer is split in two, by
whether the query is a hub, and takes two calls.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

from attnspec import stored
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer
from attnspec.hf.families.registry import HUB
from attnspec.module import Attention, Stack


@stored.storable
class PatternedLongformerAttention(LongformerSelfAttention):
    """Attends by the model's own masks of padding and hubs, and so needs no step."""

    attnspec_rows: tuple[Attention, Attention]  # the layer for ordinary queries, and that for hubs

    def forward(
        self,
        hidden_states: Tensor,
        is_index_masked: Tensor,
        is_index_global_attn: Tensor,
        is_global_attn: bool,
        **others: Any,
    ) -> tuple[Tensor]:
        if others.get("output_attentions"):
            raise ValueError(
                "output_attentions is not supported for Longformer, whose attention weights come in the "
                "shape of its own window: call attnspec.hf.remove(model) first"
            )

        def attend(rows: Attention, *projections: nn.Module) -> Tensor:
            q, k, v = (
                project(hidden_states).unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
                for project in projections
            )
            out = rows(
                q,
                k,
                v,
                attention_mask=~is_index_masked,
                inputs={HUB: is_index_global_attn},
                scale=self.head_dim**-0.5,
                dropout_p=self.dropout if self.training else 0.0,
            )
            return out.transpose(1, 2).flatten(2)

        plain, hubs = self.attnspec_rows
        out = attend(plain, self.query, self.key, self.value)
        if is_global_attn:
            of_hubs = attend(hubs, self.query_global, self.key_global, self.value_global)
            out = torch.where(is_index_global_attn[..., None], of_hubs, out)
        return (out,)


def layer_attributes(config: PreTrainedConfig, layers: Stack) -> list[dict[str, tuple[Attention, Attention]]]:
    """Returns the attributes that each layer's module needs."""
    return [{"attnspec_rows": _split_rows(module.layer, module.backend)} for module in layers]


def _split_rows(layer: Layer, backend: str) -> tuple[Attention, Attention]:
    """Returns the layer's pairs whose query is an ordinary token, and those whose query is a global one."""
    if others := sorted(set(layer.input_specs) - {HUB}):
        raise ValueError(f"Longformer takes one input, `{HUB}`, its global_attention_mask; got {others}")

    def rows_where(test: ir.CompareOp) -> Attention:
        query = ir.Compare(test, ir.Lookup(HUB, "i"), ir.Const(0))
        pattern = layer.pattern and ir.all_of(layer.pattern, query)
        return Attention(replace(layer, pattern=pattern, inputs=(HUB,)), backend)

    return rows_where("=="), rows_where("!=")
