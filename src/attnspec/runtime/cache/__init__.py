"""The KV cache of a stack. What it keeps is derived from each layer's pattern. Start reading at cache.py."""

from attnspec.runtime.cache.cache import MODEL_CALL, Cache, History, State, Transaction, cache_of

__all__ = ["MODEL_CALL", "Cache", "History", "State", "Transaction", "cache_of"]
