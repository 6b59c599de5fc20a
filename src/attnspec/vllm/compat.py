"""All that the plug-in imports from vLLM or wraps in it. None of it is stable, so one release is pinned.

A name such as `compat.AttentionSpec` is imported when it is first used.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from attnspec.extras import Member

VERSION = "0.36.0"  # as in the `vllm` extra

# These two are wrapped in any release, so that it refuses a pattern and does not ignore it.
FINISH_CONFIG = Member("vllm.config:VllmConfig", "__post_init__")
READ_ADAPTER = Member("vllm.lora.peft_helper:PEFTHelper", "from_dict")

BUILD_ATTENTION = Member("vllm.model_executor.layers.attention.attention:Attention", "__init__")
GROUP_LAYERS = Member("vllm.v1.core.kv_cache_planning:", "get_kv_cache_groups_from_builder")

# Where a config of transformers keeps a checkpoint's guards, once it is loaded.
LOADED_GUARDS = "_attn_implementation", "_experts_implementation"

HOMES = {
    "Attention": "model_executor.layers.attention.attention",
    "AttentionBackend": "v1.attention.backend",
    "AttentionCGSupport": "v1.attention.backend",
    "AttentionImpl": "v1.attention.backend",
    "AttentionLayerBase": "model_executor.layers.attention_layer_base",
    "AttentionMetadataBuilder": "v1.attention.backend",
    "AttentionSpec": "v1.kv_cache_interface",
    "CommonAttentionMetadata": "v1.attention.backend",
    "KVCacheBlock": "v1.core.kv_cache_utils",
    "KVCacheGroup": "v1.kv_cache_interface",
    "KVCacheLayerConfig": "v1.kv_cache_interface",
    "KVCacheLayout": "v1.kv_cache_interface",
    "ManagerConfig": "v1.kv_cache_interface",
    "ModelConfig": "config",
    "SingleTypeKVCacheManager": "v1.core.single_type_kv_cache_manager",
    "VllmConfig": "config",
    "extract_layer_index": "model_executor.models.utils",
    "get_current_vllm_config_or_none": "config",
    "get_forward_context": "forward_context",
    "get_tensor_model_parallel_rank": "distributed",
    "init_logger": "logger",
    "register_backend": "v1.attention.backends.registry",
    "resolve_block_hashes": "v1.core.kv_cache_utils",
}


def installed_version() -> str:
    """Returns vLLM's version, without a suffix such as "+cpu"."""
    return str(import_module("vllm").__version__).partition("+")[0]


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"vllm.{HOMES[name]}"), name)
    return globals()[name]
