"""The workers' side: makes vLLM's common `Attention` layer run a pattern, through `attnspec.paged`.

The model keeps its layer, which gets our backend and so hands us its scale, softcap and sinks. The keys move
to the layer's **parts** (`analysis/serving.py`). To vLLM, each part is a layer with a cache of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from attnspec.analysis.serving import Part, split_heads
from attnspec.backends import rules
from attnspec.backends.rounding import stored_width
from attnspec.compiler.heads import SLOPES, alibi_as_score, renumbered
from attnspec.compiler.layout import Layer, Model
from attnspec.compiler.simplify.forms import head_forms
from attnspec.dsl import as_layout
from attnspec.paging import pack, paged
from attnspec.vllm import compat
from attnspec.vllm.blocks import Manager


class Step(NamedTuple):
    """The requests of one step of the engine, for one group of parts."""

    starts: Tensor  # (requests + 1,): where each one's new tokens begin
    lengths: Tensor  # (requests,), with the new tokens
    block_table: Tensor  # (requests, most blocks)
    slots: Tensor  # (tokens,): where in the pool each new token goes


def build(
    initialize: Callable[..., None],
    attention: compat.Attention,
    config: compat.VllmConfig,
    text: str,
    *args: Any,
    attn_backend: type | None = None,
    **kwargs: Any,
) -> None:
    """Initializes an `Attention` to run its layer of the pattern `text`, in the place of its own mask."""
    if type(attention) is not compat.Attention or attn_backend is not None:
        kind = (attn_backend or type(attention)).__name__
        raise ValueError(f"attnspec cannot serve a model that attends with {kind}")
    initialize(attention, *args, attn_backend=Backend, **kwargs)
    name = attention.layer_name
    if attention.kv_cache_torch_dtype != attention.dtype:
        raise ValueError(f"attnspec cannot serve a quantized KV cache: {name} has {attention.kv_cache_dtype}")

    ranks = config.parallel_config.tensor_parallel_size
    heads = attention.num_heads * ranks
    if heads != config.model_config.model_arch_config.total_num_attention_heads:
        raise ValueError(f"attnspec cannot tell which of the model's heads are the {heads} of {name}")
    layout = as_layout(text)
    number = compat.extract_layer_index(name)
    if number >= len(layout):
        raise ValueError(f"attnspec cannot serve {name}: the model's config says {len(layout)} layers")
    layer = layout[number]
    attention.impl.check_options(layer)

    kv_heads = attention.num_kv_heads * ranks  # copies count, as each serves other query heads
    parts = split_heads(layer, heads, kv_heads, config.model_config.max_model_len, ranks)
    attention.attnspec_parts = nn.ModuleList()
    for index, part in enumerate(parts):
        module = PartAttention(f"{name}.part_{index}", attention, layer, part)
        attention.attnspec_parts.append(module)
        config.compilation_config.static_forward_context[module.layer_name] = module
    # So vLLM gives the layer itself no cache.
    attention.kv_sharing_target_layer_name = attention.attnspec_parts[0].layer_name


class PartAttention(nn.Module, compat.AttentionLayerBase):
    """One part of a layer on this rank: its cache, and its call."""

    query_heads: Tensor  # among this rank's
    kv_heads: Tensor
    slopes: Tensor  # ALiBi's

    def __init__(self, name: str, attention: compat.Attention, layer: Layer, part: Part) -> None:
        super().__init__()
        rank = compat.get_tensor_model_parallel_rank()
        all_heads = attention.num_heads * len(part.kv_heads)
        group = attention.num_heads // attention.num_kv_heads
        kv_heads = part.kv_heads[rank]
        query_heads = [kv_head * group + offset for kv_head in kv_heads for offset in range(group)]
        in_model = [rank * attention.num_heads + head for head in query_heads]

        self.layer_name = name
        self.impl = attention.impl
        self.part = part
        self.layer = _layer_for_heads(layer, in_model, all_heads)
        self.dtype = attention.dtype
        key_bits, value_bits = layer.options.bits
        if value_bits:  # packed values do not show their size
            self.layer = replace(self.layer, model=Model(value_dim=attention.head_size_v))
        self.key_width = self._width(attention.head_size, key_bits)
        self.value_width = self._width(attention.head_size_v, value_bits)
        self.kv_cache = torch.tensor([])  # vLLM puts it here: (pages, KV heads, block size, key and value)
        self.register_buffer("query_heads", torch.tensor(query_heads), persistent=False)
        self.register_buffer("kv_heads", torch.tensor(kv_heads), persistent=False)
        slopes = torch.tensor(rules.alibi_slopes(all_heads)[in_model], dtype=torch.float32)
        self.register_buffer("slopes", slopes, persistent=False)

    def _width(self, dim: int, bits: int) -> int:
        """Returns a head's size for vLLM, to which a packed row is just fewer numbers of its dtype."""
        return stored_width(dim, bits) // self.dtype.itemsize if bits else dim

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, vllm_config: compat.VllmConfig) -> compat.KVCacheLayerConfig:
        block_size = vllm_config.cache_config.block_size
        spec = compat.AttentionSpec(
            block_size=block_size,
            num_kv_heads=len(self.kv_heads),
            dtype=self.dtype,
            head_size=self.key_width,
            head_size_v=self.value_width,
        )
        return Manager.layer_config(spec, lifetimes=self.part.lifetimes(block_size))

    def forward(self, q: Tensor, new: Tensor, step: Step) -> Tensor:
        """Stores this part's heads of the `new` keys and values, and returns its heads' output."""
        pages = self.kv_cache.transpose(1, 2)
        block_size = pages.shape[1]
        # Tokens that pad a CUDA graph's batch have slot -1. They go to the null block, which nobody reads.
        slots = step.slots.clamp(min=0)
        pages[slots // block_size, slots % block_size] = new.index_select(1, self.kv_heads)
        sides = zip(pages.split([self.key_width, self.value_width], 3), self.layer.options.bits, strict=True)
        k_pages, v_pages = (x.view(torch.uint8) if bits else x for x, bits in sides)
        sinks = self.impl.sinks
        return paged(
            q.index_select(1, self.query_heads),
            k_pages,
            v_pages,
            self.layer,
            step.starts,
            step.lengths,
            step.block_table,
            inputs={SLOPES: self.slopes} if self.layer.inputs else None,
            scale=self.impl.scale,
            softcap=self.impl.softcap,
            sink_logits=None if sinks is None else sinks.index_select(0, self.query_heads),
        )


def _layer_for_heads(layer: Layer, heads: list[int], all_heads: int) -> Layer:
    """Returns the layer for a call that gets only those of its heads."""
    forms = head_forms(layer, all_heads)
    if layer.uses_random or layer.tops or len({forms[head] for head in heads}) > 1:
        pattern = renumbered(layer.pattern, heads)
    else:  # with no `h` left in it, this part shares its plans with all that see the same pairs
        pattern = forms[heads[0]]
    options = replace(layer.options, score=layer.options.score and renumbered(layer.options.score, heads))
    number = layer.number if layer.uses_random else 0
    return alibi_as_score(Layer(number, pattern, options=options))


class Impl(compat.AttentionImpl):
    """What an `Attention` calls to attend. It runs each of that layer's parts."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,  # the pattern takes its place
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        unsupported = {
            "ALiBi of its own": alibi_slopes is not None,
            f"{attn_type} attention": attn_type != "decoder",
            "layers that share their keys": kv_sharing_target_layer_name is not None,
            **{f"`{name}` in its attention": value is not None for name, value in others.items()},
        }
        for feature, is_used in unsupported.items():
            if is_used:
                raise ValueError(f"attnspec cannot serve a model with {feature}")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.kv_cache_dtype = kv_cache_dtype
        self.scale = scale
        self.softcap = logits_soft_cap or None  # vLLM also writes 0 for none
        self.sinks = sinks

    def check_options(self, layer: Layer) -> None:
        """Raises if the layer's `with` contradicts the model."""
        if layer.options.sink_logits and self.sinks is None:
            raise ValueError(f"layer {layer.number} is declared `with sink_logits`, but the model has none")
        rules.settle_options(layer.options, self.scale, self.softcap)

    def forward(
        self,
        layer: compat.Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: None = None,  # only for a backend that offers to quantize its output
        output_block_scale: None = None,
    ) -> Tensor:
        """Fills `output`. It, `query`, `key` and `value` are (tokens, heads, size)."""
        if attn_metadata is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        steps = compat.get_forward_context().attn_metadata
        tokens = len(attn_metadata.slots)
        sides = zip((key[:tokens], value[:tokens]), layer.attnspec_parts[0].layer.options.bits, strict=True)
        new = torch.cat([pack(x, bits).view(x.dtype) if bits else x for x, bits in sides], dim=2)
        for part in layer.attnspec_parts:
            out = part(query[:tokens], new, steps[part.layer_name])
            output[:tokens].index_copy_(1, part.query_heads, out)
        return output


class Builder(compat.AttentionMetadataBuilder):
    """Makes each `Step`. That of single tokens has only views of vLLM's buffers, as a CUDA graph needs."""

    _cudagraph_support = compat.AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # it is abstract in vLLM's class
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: compat.CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        lengths = batch.seq_lens[: batch.num_reqs]
        if batch.max_query_len > 1:  # the host plans a prefill, and here it waits once for all the parts
            starts, lengths = starts.cpu(), lengths.cpu()
        table = batch.block_table_tensor[: batch.num_reqs]
        return Step(starts, lengths, table, batch.slot_mapping[: batch.num_actual_tokens])


class Backend(compat.AttentionBackend):
    """Names the classes above for vLLM."""

    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "ATTNSPEC"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[compat.KVCacheLayout, ...]:
        """Blocks are outermost, so that parts with different numbers of heads can lie side by side in one."""
        return (compat.KVCacheLayout.BLHNC,)


compat.register_backend(Backend.get_name(), f"{__name__}.Backend")
