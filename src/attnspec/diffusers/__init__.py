"""Patterns in diffusers' image and video transformers: `apply` puts one in, and `remove` takes it out."""

from attnspec.extras import require

require("diffusers")

from attnspec.diffusers import saving  # noqa: E402
from attnspec.diffusers.patch import apply, remove  # noqa: E402

saving.install()

__all__ = ["apply", "remove"]
