"""Patterns in transformers models: `from_config` reads a model's own, and `apply` gives it another."""

from attnspec.extras import require

require("transformers")

from attnspec.hf import saving  # noqa: E402
from attnspec.hf.cache import PatternCache  # noqa: E402
from attnspec.hf.importing import from_config  # noqa: E402
from attnspec.hf.patch import apply, new_cache, remove  # noqa: E402

saving.install()

__all__ = ["PatternCache", "apply", "from_config", "new_cache", "remove"]
