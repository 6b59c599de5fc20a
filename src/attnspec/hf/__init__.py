"""Patterns in transformers models: `from_config` reads a model's own, `fit` finds one, `apply` runs it.

`patch.py` describes what `apply` does, and `context.py` a call of a patterned model. Importing this package
wraps methods of transformers and PEFT, so that they save, load and generate with a pattern: see `compat.py`.
"""

from attnspec.extras import require

require("transformers")

from attnspec.hf import generation, saving  # noqa: E402
from attnspec.hf.evaluate.fitting import Fitted, fit  # noqa: E402
from attnspec.hf.importer.layout import from_config  # noqa: E402
from attnspec.hf.kv_cache import PatternCache  # noqa: E402
from attnspec.hf.patch import apply, load_cache, new_cache, remove  # noqa: E402

saving.install()
generation.install()

__all__ = ["Fitted", "PatternCache", "apply", "fit", "from_config", "load_cache", "new_cache", "remove"]
