"""Patterns in transformers models: `from_config` reads a model's own, `fit` finds one, `apply` runs it."""

from attnspec.extras import require

require("transformers")

from attnspec.hf import generation, refusals, saving  # noqa: E402
from attnspec.hf.cache import PatternCache  # noqa: E402
from attnspec.hf.fitter import fit  # noqa: E402
from attnspec.hf.fitter.job import Fitted  # noqa: E402
from attnspec.hf.importer.layout import from_config  # noqa: E402
from attnspec.hf.patch import apply, new_cache, remove  # noqa: E402

saving.install()
generation.install()
refusals.install()

__all__ = ["Fitted", "PatternCache", "apply", "fit", "from_config", "new_cache", "remove"]
