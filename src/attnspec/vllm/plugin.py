"""Hooks into vLLM's start-up: finds the pattern, and refuses what cannot be served.

vLLM runs `register` in each of its processes, for every model. So this module loads nothing heavy, and
without a pattern each wrapper only calls vLLM's own method, which is its first argument.

The pattern is that of `--additional-config '{"attnspec": FILE}'`, or else the checkpoint's. Either way its
text ends up under that key, in the form of a checkpoint's entry, and travels to the workers with the config.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from attnspec import checkpoint
from attnspec.checkpoint import NAME, StoredPattern
from attnspec.compiler.layout import Layout
from attnspec.vllm import compat

Method = Callable[..., Any]

_EXPECTED = """expected --additional-config '{"attnspec": "FILE"}' or '{"attnspec": {"pattern": "TEXT"}}'"""


@cache
def register() -> None:
    """Wraps the methods of vLLM through which a pattern takes effect."""
    compat.FINISH_CONFIG.wrap(_finish_config)
    compat.READ_ADAPTER.wrap(_read_adapter)
    if compat.installed_version() == compat.VERSION:
        compat.BUILD_ATTENTION.wrap(_build_attention)
        compat.GROUP_LAYERS.wrap(_group_layers)


def _option(config: compat.VllmConfig | None) -> Any:
    """Returns our entry in the config's `additional_config`, or None."""
    options = getattr(config, "additional_config", None)
    return options.get(NAME) if isinstance(options, dict) else None


def _refuse_near_misses(config: compat.VllmConfig) -> None:
    """Raises for an entry that was meant for us and would be passed over: vLLM checks no key of these."""
    options = getattr(config, "additional_config", None)
    for key, value in options.items() if isinstance(options, dict) else ():
        is_similar = difflib.get_close_matches(str(key).lower(), [NAME], cutoff=0.8)
        if is_similar and (key != NAME or value is None):
            raise ValueError(f"got {key!r}: {value!r:.200} in additional_config; {_EXPECTED}")


def _has_stored_pattern(model: object) -> bool:
    """Returns whether a ModelConfig, of any release of vLLM, is that of a checkpoint with a pattern."""
    hf_config = getattr(model, "hf_config", None)
    return hf_config is not None and checkpoint.text_config_with_pattern(hf_config) is not None


def _finish_config(original: Method, config: compat.VllmConfig, *args: Any, **kwargs: Any) -> None:
    """Settles the pattern, before any weights are loaded."""
    _refuse_near_misses(config)
    model = getattr(config, "model_config", None)
    draft = getattr(getattr(config, "speculative_config", None), "draft_model_config", None)
    if draft is not model and _has_stored_pattern(draft):
        raise ValueError("attnspec cannot serve a draft model that has a pattern")
    option = _option(config)
    if option is None:
        option = getattr(model, NAME, None)  # an earlier config has settled this model's pattern
    has_pattern = option is not None or _has_stored_pattern(model)
    # The config of a model's part is a copy of one that is settled.
    if model is None or not has_pattern or getattr(model, "is_submodel_config", False):
        original(config, *args, **kwargs)
        return

    if compat.installed_version() != compat.VERSION:
        raise ValueError(
            f"attnspec serves patterns in vLLM {compat.VERSION} only, and this is "
            f"{compat.installed_version()}: run `pip install vllm=={compat.VERSION}`"
        )
    if config.attention_config.backend is not None or config.attention_config.backend_per_kind:
        raise ValueError("attnspec cannot serve a pattern with --attention-backend, as it has its own")
    _check_settings(config)
    entry = StoredPattern(_read_layout(model, option), streaming=False).to_json()
    config.additional_config = config.additional_config | {NAME: entry}
    setattr(model, NAME, entry)
    _lift_guards(model)
    original(config, *args, **kwargs)
    _check_settings(config)  # again, since vLLM has now turned on what other options imply


def _lift_guards(model: compat.ModelConfig) -> None:
    """Makes the config a stock model's, since vLLM builds some models with transformers."""
    checkpoint.erase(model.hf_config)
    for guard in compat.LOADED_GUARDS:
        if getattr(model.hf_text_config, guard, None) in (NAME, checkpoint.ADVICE):
            setattr(model.hf_text_config, guard, None)


def _check_settings(config: compat.VllmConfig) -> None:
    """Raises for a kind of model, or a feature of vLLM, that would not give the pattern's results."""
    model = config.model_config
    parallel = config.parallel_config
    unsupported = {
        "a pooling model": model.runner_type != "generate",
        "an encoder-decoder": model.is_encoder_decoder,
        "attention that is not causal": model.is_diffusion or config.attention_config.use_non_causal,
        "images whose tokens see each other: pass --language-model-only": model.is_mm_prefix_lm,
        "latent attention (MLA)": model.use_mla,
        "a model with mixers or other layers that do not attend": (
            model.is_hybrid or model.is_attention_free or model.has_noops
        ),
        "speculative decoding": config.speculative_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        "micro-batches": parallel.use_ubatching,
        # vLLM names a block by its tokens alone, so it would take one that another pattern had computed.
        "KV transfer or offloading": config.kv_transfer_config is not None,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--disable-hybrid-kv-cache-manager": config.scheduler_config.disable_hybrid_kv_cache_manager,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"attnspec cannot serve a pattern with {feature}")


def _read_layout(model: compat.ModelConfig, option: object) -> Layout:
    """Returns the option's or the checkpoint's pattern, cycled to the model's layers as `hf.apply` does."""
    from attnspec.analysis.serving import check_can_be_served, raise_any_fault
    from attnspec.dsl.reading import to_model

    stored = checkpoint.read(model.hf_config) if option is None else _read_option(option)
    assert stored is not None
    if stored.has_parts or stored.streaming:
        raise ValueError("attnspec cannot serve a pattern with cross-attention, or with streaming=True")
    check_can_be_served(stored.layout)
    layout = to_model(stored.layout, [True] * model.get_total_num_hidden_layers(), True, model.model)
    check_can_be_served(layout)  # at another depth, `layer` may pick other terms

    # A fault at some position would stop the engine in mid-service.
    raise_any_fault(layout, model.model_arch_config.total_num_attention_heads, model.max_model_len)
    return layout


def _read_option(option: object) -> StoredPattern:
    """Returns the pattern that our entry in `additional_config` names or holds."""
    from attnspec.dsl import load, parse

    match option:
        case str() | os.PathLike():
            if not os.path.exists(option):
                raise FileNotFoundError(f"attnspec found no file '{option}'; {_EXPECTED}")
            return StoredPattern(load(option), streaming=False)
        case {"pattern": str(text), **others} if others.keys() <= {"streaming"}:
            return StoredPattern(parse(text), others.get("streaming", False) is not False)
    raise ValueError(f"got {option!r:.200} for attnspec; {_EXPECTED}")


def _build_attention(original: Method, attention: compat.Attention, *args: Any, **kwargs: Any) -> None:
    config = compat.get_current_vllm_config_or_none()
    if _option(config) is None:
        original(attention, *args, **kwargs)
        return
    from attnspec.vllm.attention import build

    build(original, attention, config, _option(config)["pattern"], *args, **kwargs)


def _group_layers(
    original: Method, builder: object, config: compat.VllmConfig, layers: dict[str, compat.KVCacheLayerConfig]
) -> list[compat.KVCacheGroup]:
    if _option(config) is None:
        return original(builder, config, layers)
    from attnspec.vllm.blocks import make_groups

    return make_groups(config, layers)


def _read_adapter(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Refuses a LoRA adapter that stores a pattern, or that removes its base's. vLLM would drop the entry."""
    if any(isinstance(argument, dict) and NAME in argument for argument in (*args, *kwargs.values())):
        raise ValueError(
            "attnspec cannot serve an adapter that was saved with a pattern, or after `remove`: "
            "merge it into its model, and serve that"
        )
    return original(*args, **kwargs)
