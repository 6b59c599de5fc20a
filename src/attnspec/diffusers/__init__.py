"""Patterns in diffusers' image and video transformers: `apply` puts one in, and `remove` takes it out.

- `patch` has those two functions, and finds the attention modules that they change.
- Each call of the model first goes through `latents`, which checks the pattern's grid against the image, and
  keeps what it finds for the layers.
- `processor` takes over each module's call of PyTorch's attention, and hands it to `layer`.
- `saving` stores the pattern with the model, and `compat` lists what all this needs of diffusers' insides.
"""

from attnspec.extras import require

require("diffusers")

from attnspec.diffusers import saving  # noqa: E402
from attnspec.diffusers.patch import apply, remove  # noqa: E402

saving.install()

__all__ = ["apply", "remove"]
