"""The KV cache of a stack. What it keeps is derived from each layer's pattern. Start reading at cache.py."""

from attnspec.runtime.cache.cache import Cache, LayerState, cache_of

__all__ = ["Cache", "LayerState", "cache_of"]
